"""The check of a retry neither alters a job that was right without it, nor makes it raise."""

import itertools
import os
import sys

import numpy as np
import pytest
from torch.utils import data

from resilient_loader import DataLoader
from resilient_loader.errors import ResourceError
from tests.fetch.test_retry_check import SIZE, BorrowsFromAPool, Holder, NeverGetsOne, epoch


class RemembersAfterwards(Holder):
    def __getitem__(self, index):
        self.history.append(self.download(index, next(self.mirrors)))
        return self.history[min(index, 7)] if index > 7 else index


class PopsAfterwards(Holder):
    def __getitem__(self, index):
        return self.download(index, next(self.mirrors)), self.pending.pop()


class AveragesAfterwards(Holder):
    def __getitem__(self, index):
        self.mean += (self.download(index, next(self.mirrors)) - self.mean) / 2
        return self.mean.copy()


class CountsRequests(Holder):
    def __getitem__(self, index):
        self.total += 1
        return self.download(index), next(self.iterator)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [RemembersAfterwards, PopsAfterwards, AveragesAfterwards, CountsRequests])
def test_a_change_after_the_failing_step_is_made_once(dataset, workers):
    assert epoch(DataLoader, dataset(fails_at=6), workers, backoff=0) == epoch(data.DataLoader, dataset(), workers)


def noise():
    return np.random.default_rng().random()


class AugmentsFromMirrors(Holder):
    def __getitem__(self, index):
        return self.download(index, next(self.mirrors)), noise()


class AugmentsFromAShard(Holder):
    shard = None

    def __getitem__(self, index):
        self.total.add_(1)
        if self.shard != index // 2:
            self.mean[:] = self.download(index), index + 1
            self.shard = index // 2
        return int(self.mean[index % 2]), noise()


class AugmentsAndLogs(Holder):
    def __getitem__(self, index):
        self.log.write(",".join(str(part) for part in (index, "begun")))
        return self.download(index), noise()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [AugmentsFromMirrors, AugmentsFromAShard, AugmentsAndLogs])
def test_augmentation_with_no_seed_gets_the_right_samples(kind, workers):
    dataset = kind(fails_at=6)
    with open(os.devnull, "w") as dataset.log:
        samples = DataLoader(dataset, batch_size=None, num_workers=workers, backoff=0)
        assert [sample[0] for sample in samples] == list(range(SIZE))


def test_augmentation_with_no_seed_does_not_hide_a_label_that_is_lost_from_a_cycle():
    class Labelled(Holder):
        def __getitem__(self, index):
            return next(self.mirrors), self.download(index), noise()

    with pytest.raises(ResourceError, match=r"dataset\.mirrors"):
        epoch(DataLoader, Labelled(fails_at=6), backoff=0)


def test_the_dataset_keeps_its_own_cycle():
    dataset = AugmentsFromMirrors(fails_at=6)
    epoch(DataLoader, dataset, backoff=0)
    assert type(dataset.mirrors) is itertools.cycle


def test_a_skipped_sample_may_lose_connections_from_a_pool():
    dataset = type("Both", (NeverGetsOne, BorrowsFromAPool), {})()
    dataset.pool = [object() for _ in range(8)]
    samples = DataLoader(dataset, batch_size=4, collate_fn=list, on_error="skip", max_attempts=3, backoff=0)
    assert list(itertools.chain(*samples)) == [index for index in range(SIZE) if index != 6]


def test_a_tracer_such_as_coverages_sees_a_return_for_each_call():
    stack, strays = [], []

    def tracer(frame, event, _):
        if event == "call":
            stack.append(frame)
        elif event == "return" and (not stack or stack.pop() is not frame):
            strays.append(frame.f_code.co_name)
        return tracer

    outer = sys.gettrace()
    sys.settrace(tracer)
    try:
        epoch(DataLoader, PopsAfterwards(fails_at=6), backoff=0)
    finally:
        sys.settrace(outer)
    assert (stack, strays) == ([], [])
