"""The warning about a dataset's own generator that every worker starts from the same state."""

import random

import numpy as np
import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader, random_state
from tests.support.faults import Indexed, plain


class Noisy(Indexed):
    def __init__(self, make, draw):
        super().__init__(8, lambda index: draw(self.rng))
        self.make, self.rng = make, make(0)


OWN_GENERATORS = [
    (random.Random, lambda rng: rng.random()),
    (np.random.RandomState, lambda rng: rng.rand()),
    (np.random.default_rng, lambda rng: rng.normal()),
    (lambda seed: torch.Generator().manual_seed(seed), lambda rng: torch.rand(3, generator=rng)),
]


@pytest.mark.parametrize(("make", "draw"), OWN_GENERATORS)
def test_a_datasets_own_generator_gets_one_warning(make, draw, caplog):
    loader = DataLoader(Noisy(make, draw), 2, num_workers=2)
    assert plain(list(loader)) == plain(list(loader))
    assert len(caplog.messages) == 1 and "dataset.rng" in caplog.text and "worker_init_fn" in caplog.text


@pytest.mark.parametrize(("make", "draw"), OWN_GENERATORS)
def test_a_generator_that_is_unused_or_seeded_anew_gets_none(make, draw, caplog):
    def seed_in_place(worker):
        info = data.get_worker_info()
        rng, seeded = info.dataset.rng, make(info.seed % 2**32)
        random_state.set_state_of(rng, random_state.state_of(seeded))

    list(DataLoader(Noisy(make, draw), 2, num_workers=2, worker_init_fn=seed_in_place))
    list(DataLoader(Noisy(make, lambda rng: 0), 2, num_workers=2))
    assert not caplog.messages


def test_an_own_generator_is_noticed_when_it_draws_late_and_much(caplog):
    generator = np.random.default_rng(0)
    list(DataLoader(Indexed(16, lambda index: index > 8 and generator.random(100_000)[0] > 2), num_workers=2))
    assert caplog.text.count("repeat their augmentations") == 1
