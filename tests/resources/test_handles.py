"""A dataset that holds open handles gives right data under every start method, and the parent's still work."""

import contextlib
import multiprocessing
import os
import sqlite3
import subprocess
import sys
import threading
import traceback
from types import SimpleNamespace

import lmdb
import pytest

from resilient_loader import DataLoader, per_worker
from resilient_loader.errors import ResourceError
from tests.support.faults import Faults, Indexed, reset
from tests.support.handles import COUNT, KINDS, lmdb_in
from tests.support.store import Store, payload

STARTS = [*multiprocessing.get_all_start_methods(), *["fresh"] * hasattr(os, "fork")]
SLOW_STARTS = {"forkserver": pytest.mark.slow, "fresh": pytest.mark.slow}


def hidden_lock():
    """Hidden from `ObjectGraph`, as a lock in a C library is."""
    return vars(sys).setdefault("_hidden_test_lock", threading.Lock())


@contextlib.contextmanager
def started_by(start):
    if start != "fresh":
        yield {"multiprocessing_context": start}
        return
    with hidden_lock():
        yield {"multiprocessing_context": "fork", "watchdog_timeout": 1}


class Everything:
    """Sample `n` comes from one handle. An error is returned, so that it neither hides others nor is retried away."""

    def __init__(self, readers, barrier=None):
        self.readers, self.barrier = readers, barrier

    def __len__(self):
        return COUNT * len(KINDS)

    def __getitem__(self, number):
        place, index = divmod(number, COUNT)
        name = list(KINDS)[place]
        if self.barrier:
            self.barrier.wait(30)
        with hidden_lock():
            try:
                return name, self.readers[name](index)
            except Exception:
                return name, traceback.format_exc()


@pytest.fixture(scope="module", params=[pytest.param(start, marks=SLOW_STARTS.get(start, ())) for start in STARTS])
def epoch(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("handles")
    with Store(tls=True) as store:
        readers = {name: build(folder / name, store) for name, build in KINDS.items()}
        for read in readers.values():
            read(0)
        bodies = {name: [] for name in KINDS}
        # Forks that share a handle go wrong only if they use it at the same moment.
        barrier = multiprocessing.get_context("fork").Barrier(2) if request.param == "fork" else None
        dataset = Everything(readers, barrier)
        with started_by(request.param) as options:
            for batch in DataLoader(dataset, batch_size=4, num_workers=2, collate_fn=list, **options):
                for name, body in batch:
                    bodies[name].append(body)
        yield SimpleNamespace(readers=readers, bodies=bodies, folder=folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_workers_read_right_data_and_the_parents_handle_still_works(epoch, name):
    for index, body in enumerate(epoch.bodies[name]):
        assert not isinstance(body, str), body
        assert body == payload(index)
    assert len(epoch.bodies[name]) == COUNT
    assert epoch.readers[name](17) == payload(17)


@pytest.mark.parametrize("name", ["sqlite_connection", "sqlite_wal"])
def test_database_stays_intact_and_writable(epoch, name):
    with contextlib.closing(sqlite3.connect(epoch.folder / name)) as connection, connection:
        assert connection.execute("pragma integrity_check").fetchall() == [("ok",)]
        connection.execute("insert into t values (?, ?)", (COUNT, b"later"))
    assert epoch.readers[name](COUNT) == b"later"


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("way", ["per_worker", "reinit_fn"])
def test_lmdb_can_be_opened_again_in_a_worker_and_before_a_retry(tmp_path, way, num_workers):
    def connect():
        return lmdb.open(str(tmp_path / "db"), readonly=True)

    def read(index):
        with held.environment.begin() as transaction:
            faults(index)
            return transaction.get(b"%d" % index)

    lmdb_in(tmp_path / "db").close()
    faults = Faults(tmp_path, {5: reset})
    held = SimpleNamespace(environment=per_worker(connect) if way == "per_worker" else connect())
    options = {"reinit_fn": lambda dataset: setattr(held, "environment", connect())} if way == "reinit_fn" else {}
    assert read(0) == payload(0)
    loader = DataLoader(Indexed(COUNT, read), batch_size=None, num_workers=num_workers, **options)
    assert list(loader) == [payload(index) for index in range(COUNT)]
    assert loader.stats.retries == 1


@pytest.mark.parametrize(("mode", "record"), [("w+b", b"abcd"), ("w+", "abcd")])
def test_parents_unflushed_writes_are_read_by_workers_and_written_once(tmp_path, mode, record):
    with (tmp_path / "file").open(mode) as file:
        file.write(record * 8)
        dataset = Indexed(8, lambda index: (file.seek(4 * index), file.read(4))[1])
        assert list(DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork")) == [record] * 8
    assert (tmp_path / "file").read_bytes() == b"abcd" * 8


NOTEBOOK = """
import dataclasses, sys, threading
from random import uniform
from resilient_loader import DataLoader

@dataclasses.dataclass
class Sample:
    value: int
    draw: float
    seen = []

class Odd(Exception):
    pass

class Numbers:
    def __init__(self, transform):
        self.transform = transform
    def __len__(self):
        return 5
    def __getitem__(self, index):
        with vars(sys).setdefault("_hidden_test_lock", threading.Lock()):
            Sample.seen = ["a worker's"]
            if index == 4:
                raise Odd(index)
            return Sample(self.transform(index), uniform(0, 1))

SCALE, start, initializer = 10, sys.argv[1], Sample.__init__
options = {"multiprocessing_context": start}
if start == "fresh":
    options = {"multiprocessing_context": "fork", "watchdog_timeout": 1}
    vars(sys).setdefault("_hidden_test_lock", threading.Lock()).acquire()
batches = iter(DataLoader(Numbers(lambda n: n * SCALE), num_workers=2, collate_fn=lambda b: b[0], **options))
samples = [next(batches) for _ in range(4)]
assert [(type(sample), sample.value) for sample in samples] == [(Sample, n * 10) for n in range(4)]
assert len({sample.draw for sample in samples}) == 4, "the workers draw alike"
try:
    next(batches)
except Odd:
    assert Sample.seen == [] and Sample.__init__ is initializer, "the class was overwritten"
else:
    raise AssertionError("nothing was raised")
"""


@pytest.mark.slow
@pytest.mark.parametrize("start", [start for start in STARTS if start != "fork"])
def test_classes_and_lambdas_of_a_notebook_travel_and_come_back(start):
    subprocess.run([sys.executable, "-c", NOTEBOOK, start], check=True, timeout=90)


def test_what_cannot_travel_is_named_by_its_path():
    dataset = Everything(SimpleNamespace(conn=(n for n in ())))
    with pytest.raises(ResourceError, match=r"dataset\.readers\.conn \(generator\).*per_worker"):
        list(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
