"""Under `concurrency`, a `__getitems__` that only loops has single samples in flight, and any other whole batches."""

import functools
import importlib
import threading

import pytest
import urllib3
from torch.utils import data

from resilient_loader import DataLoader, ordered
from tests.support.faults import NO_FAULTS, augment, run


class Base:
    def __init__(self, load=int, length=64):
        self.load, self.length = load, length

    def __len__(self):
        return self.length


class Comprehension(Base):
    def __getitems__(self, indices):
        """A docstring changes nothing."""
        return [self.load(index) for index in indices]


class Loop(Base):
    def __getitems__(self, indices):
        samples = []
        for index in indices:
            sample = self.load(index)
            samples.append(sample)
        return samples


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("cls", [Comprehension, Loop])
def test_the_samples_of_one_batch_are_in_flight_together_if_getitems_only_loops(cls, workers):
    window, transform = threading.Barrier(8, timeout=5), ordered(augment)

    def epoch(loader, wait, **options):
        dataset = data.Subset(cls(lambda index: (wait(), transform(index, NO_FAULTS))[1]), range(8, 56))
        return run(loader(dataset, 24, shuffle=True, num_workers=workers, **options))

    assert epoch(DataLoader, window.wait, concurrency=8) == epoch(data.DataLoader, int)


class UsesAll(Base):
    def __getitems__(self, indices):
        return [index + max(indices) for index in indices]


class Sorts(Base):
    def __getitems__(self, indices):
        return [index for index in sorted(indices, reverse=True)]  # noqa: C416


class Filters(Base):
    def __getitems__(self, indices):
        return [index for index in indices if index % 3]


class CountsItsSamples(Base):
    def __getitems__(self, indices):
        samples = []
        for index in indices:
            samples.append(index + len(samples))
        return samples


class KeepsTheFirst(Base):
    def __getitems__(self, indices):
        samples = []
        for index in indices:
            if index % 4 == 0:
                first = index
            samples.append(first)
        return samples


def reversing(method):
    @functools.wraps(method)
    def wrapper(self, indices):
        return method(self, indices)[::-1]

    return wrapper


class Decorated(Base):
    __getitems__ = reversing(Comprehension.__getitems__)


class ReversingSubset(data.Subset):
    def __init__(self):
        super().__init__(Comprehension(), range(64))

    def __getitems__(self, indices):
        return super().__getitems__(indices)[::-1]


@pytest.mark.parametrize("cls", [UsesAll, Sorts, Filters, CountsItsSamples, KeepsTheFirst, Decorated, ReversingSubset])
def test_a_getitems_that_does_more_than_loop_gets_whole_batches(cls):
    assert run(DataLoader(cls(), 4, concurrency=4)) == run(data.DataLoader(cls(), 4))


def test_source_that_was_edited_since_the_import_is_not_believed(tmp_path, monkeypatch):
    source = "class Rows(list):\n    def __getitems__(self, indices):\n        return [i for i in {}]\n"
    (path := tmp_path / "edited_rows.py").write_text(source.format("indices[::-1]"))
    monkeypatch.syspath_prepend(tmp_path)
    rows = importlib.import_module("edited_rows").Rows(range(16))
    path.write_text(source.format("indices"))
    assert run(DataLoader(rows, 4, concurrency=4)) == run(data.DataLoader(rows, 4))


@pytest.mark.parametrize(
    ("concurrency", "in_turn", "warns"), [(32, False, True), (2, True, True), (2, False, False)], ids=str
)
def test_whole_batches_that_keep_the_requests_from_running_together_get_a_warning(
    concurrency, in_turn, warns, store, caplog
):
    http, transform = urllib3.PoolManager(), ordered(len) if in_turn else len
    dataset = Decorated(lambda index: transform(http.request("GET", f"{store.url()}/data/{index}").data))
    assert len(list(DataLoader(dataset, 16, concurrency=concurrency))) == 4
    assert ["one after another" in record.message for record in caplog.records] == [True] * warns
