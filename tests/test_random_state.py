import itertools
import random

import numpy as np
import pytest
import torch

from resilient_loader import DataLoader, random_state
from resilient_loader.compat import rng_memory
from resilient_loader.random_state import EVERY_GENERATOR
from tests.support.faults import seed_all

DRAWS = {
    "none": lambda: None,
    "one": lambda: torch.rand(1),
    "all of a twist": lambda: torch.rand(624),
    "past a twist": lambda: torch.rand(625),
    "half a pair of normals": lambda: (torch.randn(1), torch.randn(1, dtype=torch.float64)),
    "the other libraries": lambda: (random.gauss(0, 1), np.random.randn()),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_mark_gives_the_state_that_torch_gives(draw):
    assert rng_memory.copy_torch_memory is not rng_memory.official_torch_state
    torch.manual_seed(3)
    draw()
    mark, official, saved = EVERY_GENERATOR.mark(), torch.get_rng_state(), random_state.save()
    following = torch.randn(3), torch.randn(3, dtype=torch.float64)
    state = EVERY_GENERATOR.state_at(mark, random_state.save())
    assert state == saved
    assert state.torch == official.numpy().tobytes()
    random_state.restore(state)
    assert all(torch.equal(torch.randn(3, dtype=wanted.dtype), wanted) for wanted in following)


SOURCES = {"torch": lambda: torch.rand(1).item(), "python": random.random, "numpy": np.random.rand}


class NearFree:
    """It draws from one generator, and from `start` on from a second one too. One sample fails once after its draws."""

    def __init__(self, first, second, start, failures):
        self.first, self.second, self.start, self.failures = SOURCES[first], SOURCES[second], start, failures

    def __len__(self):
        return 4096

    def __getitem__(self, index):
        value = self.first() + (self.second() if index >= self.start else 0)
        if index == 3000 and self.failures:
            raise self.failures.pop()
        return value


@pytest.mark.parametrize("start", [0, 2990, 4096], ids=["always", "in the batch that fails", "never"])
@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(SOURCES, 2)))
def test_near_free_samples_keep_their_draws_through_a_retry(first, second, start):
    def epoch(cls, *failures):
        seed_all(5)
        return torch.cat(list(cls(NearFree(first, second, start, list(failures)), 64)))

    assert torch.equal(epoch(DataLoader, ConnectionResetError()), epoch(torch.utils.data.DataLoader))
