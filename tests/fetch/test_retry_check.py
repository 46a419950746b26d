"""A retry after the failed attempt has changed a container or an iterator. Torch's faultless run is the truth."""

import itertools
import os
import time
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader
from resilient_loader.errors import ResourceError

SIZE = 12


class Holder(data.Dataset):
    """`read` is the body of `__getitem__`. Its `download` is reset once, at the index `fails_at`."""

    def __init__(self, fails_at=None):
        self.faults = {fails_at: ConnectionResetError()}
        self.pending, self.queue, self.by_key = list(range(99)), deque(range(99)), {n: str(n) for n in range(99)}
        self.iterator, self.generator = iter(range(99)), (n for n in range(99))
        self.lazy_downloads = map(self.download, range(99))
        self.mirrors, self.pool, self.cache = itertools.cycle("ab"), [object(), object()], OrderedDict()
        self.history, self.mean, self.total, self.position = [], np.zeros(2), torch.zeros(2), 0

    def __len__(self):
        return SIZE

    def download(self, index, mirror=None):
        if index in self.faults:
            raise self.faults.pop(index)
        return index

    def take(self):
        return next(self.generator)


class TakesNext(Holder):
    def __getitem__(self, index):
        return next(self.iterator), self.download(index)


class TakesInAHelper(Holder):
    def __getitem__(self, index):
        item = self.take()
        return item, self.download(index)


class FailsInsideTheIterator(Holder):
    def __getitem__(self, index):
        return next(self.lazy_downloads)


class Pops(Holder):
    def __getitem__(self, index):
        return self.pending.pop(), self.download(index)


class PopsLeft(Holder):
    def __getitem__(self, index):
        queue = self.queue
        return queue.popleft(), self.download(index)


class PopsAKey(Holder):
    def __getitem__(self, index):
        return self.by_key.popitem()[0], self.download(index)


class Slices(Holder):
    def __getitem__(self, index):
        item, self.pending = self.pending[0], self.pending[1:]
        return item, self.download(index)


class PopsInBulk(Holder):
    def __getitems__(self, indices):
        return [(self.download(index), self.pending.pop()) for index in indices]


class ReadsItsHistory(Holder):
    def __getitem__(self, index):
        self.history.append(index)
        return self.download(index), self.history[-2:][0]


class KeepsAMean(Holder):
    def __getitem__(self, index):
        self.mean += (index - self.mean) / 2
        return self.download(index), self.mean.copy()


class KeepsATotal(Holder):
    def __getitem__(self, index):
        self.total.add_(index)
        return self.download(index), self.total.clone()


class KeepsAPosition(Holder):
    def __getitem__(self, index):
        self.position += 1
        return self.download(index), self.pending[self.position]


class TakesAfterwards(Holder):
    def __getitem__(self, index):
        return self.download(index), next(self.iterator), self.pending.pop()


class TakesAfterwardsInALoop(Holder):
    def __getitem__(self, index):
        return [(self.download(index + SIZE * part), self.pending.pop()) for part in range(3)]


class TakesAfterItsOwnError(Holder):
    def __getitem__(self, index):
        try:
            self.download(index)
        except OSError as error:
            raise TimeoutError from error
        return next(self.iterator)


class PutsItBack(Holder):
    def __getitem__(self, index):
        item = self.pending.pop()
        try:
            return item, self.download(index)
        except OSError:
            self.pending.append(item)
            raise


class RotatesMirrors(Holder):
    def __getitem__(self, index):
        return self.download(index, next(self.mirrors)), torch.rand(1)


class BorrowsFromAPool(Holder):
    def __getitem__(self, index):
        connection = self.pool.pop()
        sample = self.download(index, connection)
        self.pool.append(connection)
        return sample


class Caches(Holder):
    def __getitem__(self, index):
        if len(self.cache) > 2:
            self.cache.popitem(last=False)
        if index not in self.cache:
            self.cache[index] = self.download(index)
        return self.cache[index]


class ReadsItsHistoryLater(Holder):
    def __getitem__(self, index):
        self.history.append(index)
        return self.download(index), self.history[index // 2]


class RetriesByItsHistory(Holder):
    def __getitem__(self, index):
        self.history.append(index)
        if index in self.faults and self.history.count(index) < 2:
            raise ConnectionResetError
        return index


class NeverRepeatsItself(Holder):
    def __getitem__(self, index):
        self.history.append(time.perf_counter())
        return self.download(index), os.urandom(8), len(self.history) > 0


def epoch(cls, dataset, workers=0, **options):
    torch.manual_seed(0)
    return repr(list(cls(dataset, batch_size=4, num_workers=workers, collate_fn=list, **options)))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("dataset", "name"),
    [
        (TakesNext, "iterator"),
        (TakesInAHelper, "generator"),
        (FailsInsideTheIterator, "lazy_downloads"),
        (Pops, "pending"),
        (PopsLeft, "queue"),
        (PopsAKey, "by_key"),
        (Slices, "pending"),
        (PopsInBulk, "pending"),
        (ReadsItsHistory, "history"),
        (KeepsAMean, "mean"),
        (KeepsATotal, "total"),
        (KeepsAPosition, "position"),
    ],
)
def test_a_retry_that_would_lose_an_item_or_count_it_twice_names_the_attribute(dataset, name, workers):
    with pytest.raises(ResourceError, match=rf"had changed dataset\.{name}, on which .* only after the step"):
        epoch(DataLoader, dataset(fails_at=6), workers, backoff=0)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "dataset",
    [
        *(TakesAfterwards, TakesAfterwardsInALoop, TakesAfterItsOwnError, PutsItBack, RotatesMirrors),
        *(BorrowsFromAPool, Caches, ReadsItsHistoryLater, RetriesByItsHistory),
    ],
)
def test_a_change_that_does_no_harm_gives_torchs_batches(dataset, workers):
    assert epoch(DataLoader, dataset(fails_at=6), workers, backoff=0) == epoch(data.DataLoader, dataset(), workers)


def test_a_dataset_that_never_repeats_itself_may_keep_timings():
    samples = DataLoader(NeverRepeatsItself(fails_at=6), batch_size=None, backoff=0)
    assert [sample[0] for sample in samples] == list(range(SIZE))


def test_a_batch_that_is_fetched_again_for_collate_fn_names_the_attribute():
    faults = [ConnectionResetError()]

    def collate(samples):
        if faults:
            raise faults.pop()
        return samples

    with pytest.raises(ResourceError, match=r"dataset\.pending"):
        list(DataLoader(Pops(), batch_size=4, collate_fn=collate, backoff=0))


@pytest.mark.parametrize("width", [1, 100_000])
def test_a_workers_batch_that_is_fetched_again_may_use_other_mirrors(width):
    def batches(cls, faults):
        def collate(samples):
            if faults:
                raise faults.pop()
            return torch.tensor([index for index, _ in samples]).repeat(width)

        return torch.stack(list(cls(RotatesMirrors(), batch_size=4, num_workers=1, collate_fn=collate)))

    assert torch.equal(batches(DataLoader, [ConnectionResetError()]), batches(data.DataLoader, []))


class NeverGetsOne(Holder):
    def download(self, index, mirror=None):
        if index == 6:
            raise ConnectionResetError
        return index


def test_a_skipped_sample_whose_retries_took_other_samples_items_names_the_attribute():
    options = {"on_error": "skip", "max_attempts": 3, "backoff": 0}
    with pytest.raises(ResourceError, match=r"dataset\.pending"):
        epoch(DataLoader, type("Both", (NeverGetsOne, Pops), {})(), **options)
    assert epoch(DataLoader, type("Both", (NeverGetsOne, RotatesMirrors), {})(), **options).count("tensor") == SIZE - 1
