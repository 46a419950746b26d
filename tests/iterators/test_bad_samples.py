"""`on_error` passes over bad samples, and over nothing worse."""

import os
import signal

import numpy as np
import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader
from resilient_loader.errors import WorkerError
from tests.support.faults import Faults, Indexed, corrupt, kill, notes, plain, reset, segfault, share, stall


class InBulk(Indexed):
    def __getitems__(self, indices):
        return {"values": [self[index] for index in indices]}


def numbers(plan, length=1000, kind=Indexed):
    faults = Faults(None, plan, times=None)
    return kind(length, lambda index: faults(index) or index)


def lost(loader):
    return [failure.index for failure in loader.stats.failures]


@pytest.mark.parametrize("args", [{}, {"num_workers": 2}, {"num_workers": 2, "concurrency": 4}], ids=str)
class TestRaisingSamples:
    def test_skip_shortens_a_batch_and_never_drops_one(self, args):
        loader = DataLoader(numbers(dict.fromkeys([1, 3, 4, 5], corrupt), 9), 3, on_error="skip", **args)
        first, emptied, last = plain(list(loader))
        assert (first, last) == ([0, 2], [6, 7, 8])
        assert len(emptied) == 1 and emptied[0] in (0, 2, 6, 7, 8)
        assert (lost(loader), loader.stats.samples) == ([1, 3, 4, 5], 6)
        assert all(type(failure.error) is ValueError for failure in loader.stats.failures)

    @pytest.mark.parametrize("batch_size", [None, 1, 5])
    def test_replace_takes_from_the_sampler_repeatably(self, args, batch_size):
        dataset, sampler = numbers({100: corrupt, 117: corrupt}), range(100, 130)
        loader = DataLoader(dataset, batch_size, sampler=sampler, on_error="replace", **args)
        seen, again = (np.ravel(plain(list(loader))).tolist() for _ in range(2))
        assert [index for index, value in zip(sampler, seen, strict=True) if value != index] == [100, 117]
        assert set(seen) <= set(sampler) and seen == again

    @pytest.mark.slow
    @pytest.mark.parametrize(("on_error", "batch_size"), [("skip", 1), ("replace", 64)])
    def test_a_bug_is_raised_soon(self, args, on_error, batch_size):
        dataset = numbers(dict.fromkeys(range(20, 1000), corrupt))
        loader = DataLoader(dataset, batch_size, on_error=on_error, max_failure_rate=1, **args)
        with pytest.raises(ValueError, match="corrupt") as caught:
            list(loader)
        assert "in a row" in notes(caught.value) and len(lost(loader)) < 10

    def test_an_outage_is_raised_soon(self, args):
        dataset = numbers(dict.fromkeys(range(20, 1000), reset))
        loader = DataLoader(dataset, 2, on_error="replace", max_attempts=2, backoff=0, **args)
        with pytest.raises(ConnectionResetError) as caught:
            list(loader)
        assert "outage" in notes(caught.value) and len(lost(loader)) < 3

    @pytest.mark.slow
    def test_the_failure_rate_is_limited_in_each_epoch(self, args):
        dataset = numbers(dict.fromkeys(range(0, 1000, 20), corrupt))
        with pytest.raises(ValueError, match="corrupt") as caught:
            list(DataLoader(dataset, 10, on_error="skip", **args))
        assert "11 of 210" in notes(caught.value)
        loader = DataLoader(dataset, 10, sampler=range(200), on_error="skip", **args)
        assert [len(list(loader)) for _ in range(2)] == [20, 20]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind", "concurrency"),
    [(stall, Indexed, 1), (segfault, InBulk, 1), (lambda: os.kill(os.getpid(), signal.SIGTERM), Indexed, 4)],
)
def test_a_sample_that_always_ends_its_worker_is_found_and_its_neighbours_kept(fault, kind, concurrency):
    args = {"max_restarts": 0 if fault is stall else 1, "watchdog_timeout": 1, "concurrency": concurrency}
    collate = (lambda batch: batch["values"]) if kind is InBulk else list
    loader = DataLoader(numbers({6: fault}, 12, kind), 4, num_workers=2, on_error="skip", collate_fn=collate, **args)
    assert list(loader) == [[0, 1, 2, 3], [4, 5, 7], [8, 9, 10, 11]]
    assert lost(loader) == [6] and type(loader.stats.failures[0].error) is WorkerError


def test_a_dataset_that_always_crashes_is_raised():
    with pytest.raises(WorkerError) as caught:
        list(DataLoader(Indexed(1000, lambda index: kill()), 64, num_workers=1, on_error="skip", max_restarts=1))
    assert "in a row" in notes(caught.value)


class Generator(data.IterableDataset):
    def __iter__(self):
        return (corrupt() if index == 5 else index for index in range(9))


class Wrapped(Generator):
    def __iter__(self):
        return map(int, super().__iter__())


class Passable(data.IterableDataset):
    def __iter__(self):
        return map(lambda index: corrupt() if index in (0, 5) else index, share(9))  # noqa: C417


@pytest.mark.parametrize("workers", [0, 1])
class TestStreams:
    @pytest.mark.parametrize("kind", [Generator, Wrapped])
    def test_a_generator_cannot_pass_a_bad_sample_and_says_so(self, workers, kind):
        with pytest.raises(ValueError, match="corrupt") as caught:
            list(DataLoader(kind(), 3, num_workers=workers, on_error="skip"))
        assert "cannot pass" in notes(caught.value)

    def test_an_iterator_that_survives_its_error_can(self, workers):
        loader = DataLoader(Passable(), 3, num_workers=workers, on_error="skip")
        assert (plain(list(loader)), lost(loader)) == ([[1, 2], [3, 4], [6, 7, 8]], [0, 5])
        assert list(DataLoader(Passable(), None, num_workers=workers, on_error="replace")) == [
            1,
            1,
            2,
            3,
            4,
            4,
            6,
            7,
            8,
        ]


def test_an_unsharded_stream_gets_one_warning(caplog):
    class Unsharded(data.IterableDataset):
        def __iter__(self):
            return iter(range(20))

    loader = DataLoader(Unsharded(), 2, num_workers=2)
    assert len(list(loader)) == len(list(loader)) == 20
    assert len(caplog.messages) == 1 and "get_worker_info" in caplog.text


@pytest.mark.parametrize("batch_size", [1, 8, 9])
def test_nine_bad_samples_at_the_start_are_replaced(batch_size):
    loader = DataLoader(numbers(dict.fromkeys(range(9), corrupt), 72), batch_size, on_error="replace")
    assert torch.cat(list(loader)).min() == 9 and lost(loader) == list(range(9))


def test_a_batch_samplers_groups_are_kept_when_a_sample_is_replaced():
    dataset = Indexed(8, lambda index: corrupt() if index == 5 else torch.zeros(1 + index // 4))
    loader = DataLoader(dataset, batch_sampler=[range(4), range(4, 8)], on_error="replace")
    assert [batch.shape for batch in loader] == [(4, 1), (4, 2)]
