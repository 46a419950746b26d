"""The checks that need a GPU. `make test-gpu` runs them, and fails if there is none."""

import itertools
import os

import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader
from tests.support.faults import NO_FAULTS, Augmented, Faults, kill, plain, reset, run

pytestmark = pytest.mark.skipif(not (os.environ.get("TEST_GPU") or torch.cuda.is_available()), reason="needs a GPU")


class Made(data.IterableDataset):
    def __init__(self, faults=NO_FAULTS):
        self.faults = faults

    def __iter__(self):
        return (self.faults(index) or torch.full((1000,), index, device="cuda") for index in range(24))


def test_pinned_batches_survive_a_kill(tmp_path):
    args = {"batch_size": 4, "num_workers": 2, "pin_memory": True}
    assert run(DataLoader(Augmented(Faults(tmp_path, {17: kill})), **args)) == run(data.DataLoader(Augmented(), **args))
    assert next(iter(DataLoader(Augmented(), **args)))[1].is_pinned()


def test_a_stream_does_not_synchronise_the_device():
    next(batches := iter(DataLoader(Made(), 2)))  # The first batch is read whole.
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(batches)) == 11
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("args", [{}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_a_stream_comes_back_after_a_reset(args, tmp_path):
    assert plain(list(DataLoader(Made(Faults(tmp_path, {13: reset})), 2, **args))) == plain(
        list(data.DataLoader(Made(), 2))
    )


def test_a_samplers_generator_is_saved_under_a_default_device():
    def make(seed):
        return StatefulDataLoader(range(40), 4, shuffle=True, generator=torch.Generator("cuda").manual_seed(seed))

    with torch.device("cuda"):
        loader, resumed = make(1), make(2)
        list(itertools.islice(batches := iter(loader), 3))
        resumed.load_state_dict(loader.state_dict())
        assert plain([*resumed, *resumed]) == plain([*batches, *loader])
