"""Idle workers read further ahead, but only where that changes nothing."""

import multiprocessing
import time

import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader
from resilient_loader.iterators import prefetching
from tests.support.faults import Indexed, run


def furthest_during_a_slow_sample(folder, seconds, dataset=Indexed, size=1, **arguments):
    """Sample 2 waits until the other worker has reached sample 21, or for so many seconds."""

    def fetch(index):
        (folder / str(index)).touch()
        time.sleep(0.01)
        deadline = time.monotonic() + seconds
        while index == 2 and not (folder / "21").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return max(int(path.name) for path in folder.iterdir()), torch.zeros(size)

    return list(DataLoader(dataset(24, fetch), None, num_workers=2, **arguments))[2][0]


class WithASharedEpoch(Indexed):
    def __init__(self, *args):
        super().__init__(*args)
        self.epoch = multiprocessing.Value("i")


def test_an_idle_worker_goes_on(tmp_path):
    assert furthest_during_a_slow_sample(tmp_path, 30) >= 21


@pytest.mark.parametrize(
    "arguments",
    [{"prefetch_factor": 2}, {"persistent_workers": True}, {"sampler": iter(range(24))}, {"dataset": WithASharedEpoch}],
)
def test_it_stays_at_torchs_depth_where_more_could_show(arguments, tmp_path):
    assert furthest_during_a_slow_sample(tmp_path, 0.3, **arguments) <= 5


def test_it_stays_within_its_budget_of_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(prefetching, "_BUDGET", 9 << 20)
    assert furthest_during_a_slow_sample(tmp_path, 0.5, size=1 << 19) <= 9


def test_the_bits_are_torchs():
    dataset = Indexed(64, lambda index: time.sleep(0.1 if index % 16 == 0 else 0.003) or torch.rand(()) + index)
    arguments = {"batch_size": 2, "shuffle": True, "num_workers": 3}
    assert run(DataLoader(dataset, **arguments), epochs=2) == run(data.DataLoader(dataset, **arguments), epochs=2)
