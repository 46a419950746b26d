"""`concurrency="auto"` in a loader. Its decisions are in test_tuning.py."""

import contextlib
import io
import signal
import sqlite3
import sys
import threading
import time
import urllib.error

import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader, ordered
from tests.support.faults import NO_FAULTS, Augmented, AugmentedStream, Faults, Indexed, augment, kill, run, seed_all
from tests.support.resuming import rest_of, saved_after

with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


class Crowd:
    """Each sample is the number of samples that were in flight when it began."""

    def __init__(self, length, throttles_above=1000):
        self.length, self.throttles_above, self.inside = length, throttles_above, threading.Semaphore(0)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.inside.release()
        try:
            if (count := self.inside._value) > self.throttles_above:
                raise urllib.error.HTTPError("http://127.0.0.1/", 429, "Too Many Requests", {}, None)
            time.sleep(0.03)
            return count
        finally:
            self.inside.acquire()


def remote(seconds=0.01, wrap=ordered, faults=NO_FAULTS):
    transform = wrap(augment)
    return Indexed(120, lambda index: time.sleep(seconds) or transform(index, faults))


@pytest.mark.slow
@with_and_without_workers
def test_it_grows_past_the_first_window_and_begins_the_next_epoch_there(workers):
    loader = DataLoader(Crowd(1000 * (workers or 1)), 8, num_workers=workers, concurrency="auto")
    first = torch.cat(list(loader))
    assert first[0] == 1 and first.max() > 24
    assert next(iter(loader)).max() > 4


def test_one_large_batch_is_not_read_serially_to_its_end():
    assert next(iter(DataLoader(Crowd(100), 100, concurrency="auto"))).max() > 1


@pytest.mark.slow
def test_it_backs_off_when_the_server_throttles():
    loader = DataLoader(Crowd(300, throttles_above=5), 8, concurrency="auto", backoff=0.001, max_attempts=100)
    assert len(torch.cat(list(loader))) == 300
    assert 0 < loader.stats.retries < 40


@pytest.mark.slow
@with_and_without_workers
def test_samples_that_compute_get_no_threads_and_keep_torchs_bits(workers, caplog):
    def compute(index):
        until = time.thread_time() + 0.002
        while time.thread_time() < until:
            pass
        return augment(index, NO_FAULTS), threading.current_thread() is threading.main_thread()

    args = {"dataset": Indexed(160, compute), "batch_size": 8, "shuffle": True, "num_workers": workers}
    assert run(DataLoader(**args, concurrency="auto")) == run(data.DataLoader(**args))
    assert not caplog.records


def test_the_sampler_is_read_no_further_ahead_than_the_level_needs():
    drawn = []
    batch_sampler = (drawn.append(start) or [start] for start in range(800))
    batches = iter(DataLoader(range(800), batch_sampler=batch_sampler, concurrency="auto"))
    assert len([next(batches) for _ in range(5)]) == len(drawn)


@pytest.mark.slow
@with_and_without_workers
@pytest.mark.parametrize("batch_size", [2, 30])
def test_ordered_keeps_torchs_bits_when_the_threads_take_over(workers, batch_size, caplog):
    args = {"batch_size": batch_size, "shuffle": True, "num_workers": workers}
    loader = DataLoader(remote(), concurrency="auto", hedge=True, **args)
    assert run(loader, epochs=2) == run(data.DataLoader(remote(0), **args), epochs=2)
    assert not caplog.records


@pytest.mark.slow
def test_a_killed_worker_is_replaced_with_the_same_bits(tmp_path):
    loader = DataLoader(remote(faults=Faults(tmp_path, {70: kill})), 4, num_workers=2, concurrency="auto")
    assert run(loader) == run(data.DataLoader(remote(0), 4, num_workers=2))
    assert loader.stats.restarts == 1


def test_draws_outside_ordered_get_the_warning_once_there_are_threads(caplog):
    run(DataLoader(remote(wrap=lambda transform: transform), 4, concurrency="auto"))
    assert len(caplog.records) == 1 and "ordered()" in caplog.text


@with_and_without_workers
def test_a_checkpoint_resumes_with_the_same_bits(workers):
    def loader():
        return StatefulDataLoader(remote(), 4, shuffle=True, num_workers=workers, concurrency="auto")

    seed_all(7)
    head, state = saved_after(loader(), 12)
    seed_all(7)
    unbroken, _ = saved_after(StatefulDataLoader(remote(0), 4, shuffle=True, num_workers=workers), 30)
    assert head + rest_of(loader(), state) == unbroken


@with_and_without_workers
def test_a_stream_stays_at_one_and_says_so(workers, caplog):
    args = {"dataset": AugmentedStream(), "batch_size": 4, "num_workers": workers}
    assert run(DataLoader(**args, concurrency="auto", hedge=True), epochs=2) == run(data.DataLoader(**args), epochs=2)
    assert len(caplog.records) == 1 and "stays at one" in caplog.text


class OpensDatabase(Augmented):
    database = None

    def __getitem__(self, index):
        self.database = self.database or sqlite3.connect(":memory:")  # It refuses other threads.
        time.sleep(0.005)
        return self.database.execute("select ?", [index]).fetchone()[0]


@with_and_without_workers
def test_a_handle_that_is_opened_on_first_use_keeps_it_at_one(workers, caplog):
    loader = DataLoader(OpensDatabase(), 4, num_workers=workers, concurrency="auto")
    assert [torch.cat(list(loader)).tolist() for _ in range(2)] == [list(range(60))] * 2
    assert len(caplog.records) == 1 and "stays at one" in caplog.text and "dataset.database" in caplog.text


@pytest.mark.parametrize(
    ("value", "error"), [("Auto", ValueError), (0, ValueError), (1025, ValueError), (True, TypeError), (2.0, TypeError)]
)
def test_other_values_are_refused(value, error):
    with pytest.raises(error, match='from 1 to 1024, or "auto"'):
        DataLoader(range(4), concurrency=value)


def set_a_handler():
    signal.signal(signal.SIGUSR2, signal.getsignal(signal.SIGUSR2))


def silence_a_library():
    with contextlib.redirect_stdout(io.StringIO()):
        time.sleep(0.001)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(("work", "words"), [(set_a_handler, "fail on other threads"), (silence_a_library, "redirect")])
def test_samples_that_need_the_process_to_themselves_keep_it_at_one(work, words, on_error, caplog):
    dataset, stdout = Indexed(48, lambda index: time.sleep(0.005) or work() or index), sys.stdout
    assert torch.cat(list(DataLoader(dataset, 8, concurrency="auto", on_error=on_error))).tolist() == list(range(48))
    assert words in caplog.text and sys.stdout is stdout
