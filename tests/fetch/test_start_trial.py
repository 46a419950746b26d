"""A new worker tries the start of a stream that talks to another process, and that leaves no trace in the batches."""

import itertools
import random

import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader
from resilient_loader.errors import ReplayError
from tests.support.faults import NO_FAULTS, Faults, kill
from tests.support.peers import helper_program


class OwnGenerator:
    def __init__(self):
        self.rng = random.Random(1)

    def __call__(self):
        return self.rng.random()


class LazyGenerator:
    rng = None

    def __call__(self):
        if self.rng is None:
            self.rng = random.Random(1)
        return self.rng.random()


class GlobalGenerator:
    def __call__(self):
        return random.random()


class Counter:
    def __init__(self):
        self.step = 0

    def __call__(self):
        self.step += 1
        return self.step


class Asks(data.IterableDataset):
    def __init__(self, program, transform, faults):
        self.program, self.transform, self.faults = program, transform, faults
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        for index in range(6):
            self.program.stdin.write(b"%d\n" % index)
            sample = self.program.stdout.read(9), self.transform()
            self.faults((self.epoch, index))
            yield sample


def read(loader_class, transform, faults, persistent):
    with helper_program(bufsize=0) as program:
        try:
            options = {"persistent_workers": persistent, "generator": torch.Generator().manual_seed(0)}
            loader = loader_class(Asks(program, transform(), faults), 2, num_workers=1, collate_fn=list, **options)
            return [list(loader) for _ in range(3)]
        finally:
            program.kill()


@pytest.mark.parametrize(
    ("transform", "persistent", "epoch"),
    [
        *itertools.product([OwnGenerator, LazyGenerator, Counter, GlobalGenerator], [False, True], [1]),
        *itertools.product([OwnGenerator, Counter, GlobalGenerator], [True], [2]),
    ],
)
def test_a_kill_before_the_first_batch_changes_no_sample(transform, persistent, epoch, tmp_path):
    faults = Faults(tmp_path, {(epoch, 1): kill})
    assert read(DataLoader, transform, faults, persistent) == read(data.DataLoader, transform, NO_FAULTS, persistent)
    assert faults.struck() == 1


def test_a_later_epoch_whose_lazy_generator_cannot_be_replayed_raises(tmp_path):
    with pytest.raises(ReplayError, match="did not give the same samples again"):
        read(DataLoader, LazyGenerator, Faults(tmp_path, {(2, 1): kill}), persistent=True)
