"""A DuckDB connection keeps one query's result at a time, so threads need a cursor each, or a lock."""

import threading
import time

import pytest
import torch

from resilient_loader import DataLoader

duckdb = pytest.importorskip("duckdb")


class Rows:
    connection = None

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.connection = self.connection or duckdb.connect(config={"threads": 1})
        time.sleep(0.01)  # the download
        return self.query(index)


class OnTheConnection(Rows):
    def query(self, index):
        result = self.connection.execute("select ?", [index])
        time.sleep(0.01)  # Another thread's query now comes in between, unless something prevents that.
        return result.fetchone()[0]


class OnCursors(Rows):
    def query(self, index):
        return self.connection.cursor().execute("select ?", [index]).fetchone()[0]


class UnderALock(OnTheConnection):
    lock = threading.Lock()

    def query(self, index):
        with self.lock:
            return super().query(index)


class OnlyForTheIndex(Rows):
    def __init__(self):
        self.connection = duckdb.connect(config={"threads": 1})
        self.index = self.read_index()

    def read_index(self):
        return self.connection.execute("select * from range(64)").fetchall()

    def query(self, index):
        return self.index[index][0]


def epoch(dataset, concurrency):
    return torch.cat(list(DataLoader(dataset, 8, num_workers=1, concurrency=concurrency))).tolist()


def test_a_shared_connection_is_refused():
    with pytest.raises(ValueError, match=r"one DuckDBPyConnection"):
        epoch(OnTheConnection(), 8)


def test_auto_stays_at_one(caplog):
    assert epoch(OnTheConnection(), "auto") == list(range(64))
    assert "stays at one" in caplog.text


@pytest.mark.parametrize("cls", [OnCursors, UnderALock, OnlyForTheIndex])
def test_a_connection_that_is_used_with_care_may_have_a_number(cls):
    assert epoch(cls(), 8) == list(range(64))
