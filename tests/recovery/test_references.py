"""A job keeps alive nothing that it would not on torch's loader."""

import gc
import itertools
import weakref

import lmdb
import numpy as np
import pytest

from resilient_loader import DataLoader, StatefulDataLoader
from tests.recovery.datasets import Base
from tests.support.faults import AugmentedStream, Faults, reset, wait_for

pytestmark = [
    pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader]),
    pytest.mark.parametrize("workers", [0, 1]),
]


class Reader:
    def __init__(self, content):
        self.content = content


KEEPERS = {"attribute": lambda it: it, "list": lambda it: [it], "dict": lambda it: {0: it}, "object": Reader}


@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_a_shard_that_is_dropped_is_freed_at_once(cls, workers, keep):
    class Swaps(Base):
        def compute(self, index):
            self.shard = None
            alive = sum(shard() is not None for shard in shards)
            self.shard = keep(rows := np.zeros(1 << 20))
            shards.append(weakref.ref(rows))
            return alive

    shards = []
    assert not any(alive.any() for alive, _ in cls(Swaps(), 3, num_workers=workers))


@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_an_lmdb_shard_that_is_dropped_can_be_opened_again(cls, workers, keep, tmp_path):
    class Shards(Base):
        def compute(self, index):
            self.shard = None
            self.shard = keep(lmdb.open(str(tmp_path / str(index % 2))))
            return index

    assert len(list(cls(Shards(), 3, num_workers=workers))) == 8


def test_a_finished_job_keeps_no_closure_of_its_dataset(cls, workers, tmp_path):
    def job():
        table = np.arange(8)

        class Local(Base):
            def compute(self, index):
                return table[index % 8]

        assert len(list(cls(Local(Faults(tmp_path, {4: reset})), 3, num_workers=workers, backoff=0))) == 8
        return weakref.ref(table)

    table = job()
    gc.collect()
    assert table() is None


def test_a_stream_that_has_used_up_its_attempts_is_not_kept_alive(cls, workers):
    stream = AugmentedStream(Faults(None, {5: reset}, times=None))
    with pytest.raises(ConnectionResetError):
        list(cls(stream, 4, num_workers=workers, max_attempts=2, backoff=0))
    stream = weakref.ref(stream)
    wait_for(lambda: gc.collect() >= 0 and stream() is None, seconds=5)


def test_a_dataset_that_keeps_an_error_is_not_kept_alive_after_a_break(cls, workers):
    class KeepsAnError:
        def __getitem__(self, index):
            try:
                reset()
            except ConnectionResetError as error:
                self.error = error  # Its traceback leads to the iterator.
            return index

    list(itertools.islice(cls(dataset := KeepsAnError(), 64, sampler=range(999), num_workers=workers), 3))
    dataset = weakref.ref(dataset)
    wait_for(lambda: gc.collect() >= 0 and dataset() is None, seconds=5)
