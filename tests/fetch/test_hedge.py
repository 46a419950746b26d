"""`hedge` fetches a slow sample a second time, and the batches are those of a run without it."""

import contextlib
import ctypes
import gc
import itertools
import logging
import math
import multiprocessing
import os
import queue
import socket
import tempfile
import threading
import time
from pathlib import Path

import pytest
import urllib3
from torch.utils import data

from resilient_loader import DataLoader, ordered, per_worker
from resilient_loader.fetch import config
from resilient_loader.fetch.map_style import hedging
from resilient_loader.fetch.map_style.hedge_policy import HedgePolicy
from resilient_loader.fetch.map_style.race import RacingRun
from resilient_loader.fetch.retrying.hook_lock import HookLock
from resilient_loader.testing import FaultProxy
from tests.support.faults import NO_FAULTS, Faults, Indexed, augment, corrupt, reset, run, wait_for
from tests.support.store import payload

with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])
COUNT, SLOW = 320, 250
OPTIONS = {"concurrency": 4, "hedge": True}


class Straggler:
    """The first try at `SLOW` waits in `lag` until it is released, or for `seconds`. Any process may make it."""

    def __init__(self, folder, seconds=30):
        self._folder, self._seconds = folder, seconds

    def lag(self, index):
        if index != SLOW:
            return
        try:
            os.mkfifo(self._folder / "begun")  # A file would count as the try's own effect, and settle the race.
        except FileExistsError:
            return
        deadline = time.monotonic() + self._seconds
        while not (self._folder / "released").exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    def release(self):
        with contextlib.suppress(FileExistsError):
            os.mkfifo(self._folder / "released")


@pytest.fixture
def markers():
    """A folder in memory. On a disk a new name may dirty a page, and a write keeps samples from being hedged."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def straggler(markers):
    before = set(threading.enumerate())
    yield (straggler := Straggler(markers))
    straggler.release()
    gc.collect()
    wait_for(lambda: set(threading.enumerate()) <= before)


def read(dataset, workers=0, **options):
    """The samples, and the indices that were hedged."""
    events = []
    loader = DataLoader(dataset, 8, num_workers=workers, collate_fn=list, on_event=events.append, **OPTIONS, **options)
    samples = [sample for batch in loader for sample in batch]
    hedged = [event.index for event in events if event.kind == "hedge"]
    assert loader.stats.hedges == len(hedged) and loader.stats.stalls == loader.stats.restarts == 0
    return samples, hedged


@pytest.mark.slow
@with_and_without_workers
def test_a_loser_that_never_returns_holds_up_nothing_and_is_no_hang(workers, straggler, markers, caplog):
    later_fault, began = Faults(markers, {300: reset}), time.monotonic()
    dataset = Indexed(COUNT, lambda index: straggler.lag(index) or later_fault(index) or index)
    samples, hedged = read(dataset, workers, reinit_fn=len, watchdog_timeout=1, backoff=2.5)
    assert samples == list(range(COUNT)) and SLOW in hedged
    assert time.monotonic() - began < 20
    assert ["trying again" in record.message for record in caplog.records] == [True]


@with_and_without_workers
def test_batches_keep_their_bits_under_ordered_although_the_loser_comes_back(workers, straggler, caplog):
    transform, args = ordered(augment), {"batch_size": 8, "num_workers": workers}

    def fetch(index):
        straggler.lag(index)
        if index == SLOW + 48:
            straggler.release()
            time.sleep(0.05)
        return transform(index, NO_FAULTS)

    loader = DataLoader(Indexed(COUNT, fetch), **args, **OPTIONS)
    assert run(loader) == run(data.DataLoader(Indexed(COUNT, lambda index: augment(index, NO_FAULTS)), **args))
    assert loader.stats.hedges and not caplog.records


@pytest.mark.parametrize("failing", ["first", "second"])
def test_a_try_that_fails_gives_way_to_its_rival(failing):
    tries, has_second, has_failed = [], threading.Event(), threading.Event()

    def fetch(index):
        if index == SLOW:
            tries.append(me := "second" if tries else "first")
            has_second.set() if me == "second" else has_second.wait(20)
            if me == failing:
                has_failed.set()
                corrupt()
            has_failed.wait(20)
            time.sleep(0.1)
        return index

    assert read(Indexed(COUNT, fetch))[0] == list(range(COUNT))
    assert tries == ["first", "second"]


def test_an_error_of_both_tries_is_the_samples():
    def fetch(index):
        return time.sleep(0.3) or corrupt() if index == SLOW else index

    samples, hedged = read(Indexed(COUNT, fetch), on_error="skip")
    assert samples == [index for index in range(COUNT) if index != SLOW] and SLOW in hedged


def test_a_hook_that_waits_for_the_slow_sample_does_not_keep_its_second_try_out(straggler, markers):
    fault, began = Faults(markers, {SLOW + 1: reset}), time.monotonic()
    dataset = Indexed(COUNT, lambda index: straggler.lag(index) or fault(index) or index)
    assert read(dataset, reinit_fn=len, backoff=0)[0] == list(range(COUNT))
    assert time.monotonic() - began < 20


def test_a_hook_that_waits_for_the_slow_sample_does_not_hold_up_an_earlier_batch(monkeypatch):
    has_first, has_second, has_hook, exclusive = *(threading.Event() for _ in range(3)), HookLock.exclusive
    gave_up = []

    def fetch(index):
        if index == SLOW and has_first.is_set():
            has_second.set()
        elif index == SLOW:
            has_first.set()
            gave_up.append(not has_second.wait(10))
        elif index == SLOW + 1 and not has_hook.is_set() and has_first.wait(10):
            reset()
        return index

    monkeypatch.setattr(HookLock, "exclusive", lambda *args: has_hook.set() or exclusive(*args))
    samples = []
    for batch in DataLoader(Indexed(COUNT, fetch), 8, collate_fn=list, reinit_fn=len, backoff=0, **OPTIONS):
        samples += batch
        if SLOW - 16 in batch:
            assert has_hook.wait(10)
    assert samples == list(range(COUNT)) and not any(gave_up)


def test_an_older_sample_that_has_not_begun_does_not_hide_the_slow_one(monkeypatch):
    tries, has_second, begin = itertools.count(), threading.Event(), RacingRun.read

    def begin_late(run, source, index):  # as behind a hook that waits for the slow sample
        assert index != SLOW - 1 or has_second.wait(10)
        return begin(run, source, index)

    def fetch(index):
        if index == SLOW:
            has_second.set() if next(tries) else has_second.wait(20)
        return index

    monkeypatch.setattr(RacingRun, "read", begin_late)
    samples, hedged = read(Indexed(COUNT, fetch))
    assert samples == list(range(COUNT)) and SLOW in hedged


@pytest.mark.parametrize("how", ["open", "append", "folder"])
def test_a_sample_that_is_writing_its_cache_is_never_given_half_of_it(how, tmp_path):
    def fetch(index):
        path = tmp_path / str(index)
        if index != SLOW:
            return "whole"
        if how == "folder":
            if not path.exists():
                path.mkdir()
                time.sleep(0.4)
                (path / "whole").touch()
            return "".join(file.name for file in path.iterdir())
        if not path.exists() and how == "open":
            with path.open("w") as file:
                time.sleep(0.4)
                file.write("whole")
        elif not path.exists():
            for piece in ("who", "le"):
                with path.open("a") as file:
                    file.write(piece)
                time.sleep(0.2)
        return path.read_text()

    assert read(Indexed(COUNT, fetch))[0] == ["whole"] * COUNT


@pytest.mark.parametrize("unseen", ["writer", "reader"])
@pytest.mark.parametrize("lag", ["before", "within"])
def test_a_cache_that_the_sample_does_not_write_itself_is_never_read_in_part(unseen, lag, tmp_path):
    """As when fsspec's thread, or a client's C code, does the download. It lags before or in its writing."""
    libc, path, tries = ctypes.CDLL(None), tmp_path / "cache", itertools.count()

    def download(is_first):
        time.sleep(0.4 if is_first and lag == "before" else 0)
        fd = (
            libc.creat(bytes(path), 0o600)
            if unseen == "writer"
            else os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        )
        os.write(fd, b"who")
        time.sleep(0.6 if is_first else 0)
        os.write(fd, b"le")
        os.close(fd)

    def fetch(index):
        if index != SLOW:
            return b"whole"
        if not path.exists():
            (helper := threading.Thread(target=download, args=[next(tries) == 0])).start()
            helper.join()
        if unseen == "writer":
            return path.read_bytes()
        with open(libc.open(bytes(path), os.O_RDONLY), "rb") as file:
            return file.read()

    assert read(Indexed(COUNT, fetch))[0] == [b"whole"] * COUNT
    assert not any("download" in thread.name for thread in threading.enumerate())  # It would spoil the cache later.


@pytest.mark.slow
def test_a_loser_that_catches_everything_and_tries_again_does_not_spin(straggler):
    refusals, is_over = [], threading.Event()

    def fetch(index):
        straggler.lag(index)
        while not is_over.is_set():
            try:
                return ordered(int)(index)
            except BaseException:
                refusals.append(time.monotonic())

    assert read(Indexed(COUNT, fetch))[0] == list(range(COUNT))
    straggler.release()
    wait_for(lambda: refusals and refusals[-1] - refusals[0] > 0.3)
    is_over.set()
    assert len(refusals) < 50


def test_a_loser_does_not_write_the_cache_again(straggler, tmp_path):
    writers, returned = [], threading.Semaphore(0)

    def fetch(index):
        straggler.lag(index)
        if index == SLOW:
            try:
                Path(tmp_path, "cache").write_text("whole")
                writers.append(threading.get_ident())
            finally:
                returned.release()
        return index

    assert SLOW in read(Indexed(COUNT, fetch))[1]
    straggler.release()
    assert returned.acquire(timeout=20) and returned.acquire(timeout=20) and len(writers) == 1


@pytest.mark.parametrize("make", [queue.Queue, multiprocessing.SimpleQueue])
def test_no_item_of_a_queue_is_lost_to_a_second_try(make, markers, caplog):
    items, straggler = make(), Straggler(markers, 0.4)
    for item in range(COUNT + 20):
        items.put(item)

    def fetch(index):
        return (items.get(), straggler.lag(index))[0]

    samples, hedged = read(Indexed(COUNT, fetch))
    assert (sorted(samples), hedged) == (list(range(COUNT)), [])
    assert "hedge has no effect" in caplog.text


def test_no_item_of_a_list_is_lost_to_a_second_try(markers, caplog):
    straggler = Straggler(markers, 0.4)
    dataset = Indexed(COUNT, lambda index: (dataset.items.pop(0), straggler.lag(index))[0])
    dataset.items = list(range(COUNT + 20))
    assert sorted(read(dataset)[0]) == list(range(COUNT))
    assert "hedge has no effect" in caplog.text and "dataset.items" in caplog.text


def test_a_loser_does_not_edit_the_row_that_the_dataset_keeps_and_has_returned(markers, caplog):
    rows, straggler, transform = [{} for _ in range(COUNT)], Straggler(markers, 0.4), ordered(str)

    def fetch(index):
        rows[index]["image"] = straggler.lag(index) or index
        rows[index]["image"] = transform(rows[index]["image"])
        return rows[index]

    samples, _ = read(Indexed(COUNT, fetch))
    wait_for(lambda: all(thread.name != "resilient_loader.fetch" for thread in threading.enumerate()))
    assert samples == [{"image": str(index)} for index in range(COUNT)]
    assert "hedge has no effect" in caplog.text


def test_samples_that_are_new_dicts_are_hedged(straggler):
    assert SLOW in read(Indexed(COUNT, lambda index: {"image": straggler.lag(index)}))[1]


@pytest.mark.parametrize("kept", [False, True])
def test_a_sample_with_a_connection_of_its_own_is_not_run_twice(kept, markers, caplog):
    straggler = Straggler(markers, 0.4)
    with socket.create_server(("127.0.0.1", 0), backlog=2 * COUNT) as server:
        address = server.getsockname()
        own = per_worker(lambda: socket.create_connection(address), per_thread=True)

        def fetch(index):
            own.sendall(b"?") if kept else socket.create_connection(address).close()
            return straggler.lag(index) or index

        assert read(Indexed(COUNT, fetch)) == (list(range(COUNT)), [])
    assert "hedge has no effect" in caplog.text


def test_a_sample_that_has_posted_is_not_run_twice(store, markers):
    http, straggler = urllib3.PoolManager(), Straggler(markers, 0.4)

    def fetch(index):
        if index == SLOW:
            http.request("POST", f"{store.url()}/data/0", retries=False)
        return straggler.lag(index) or index

    assert SLOW not in read(Indexed(COUNT, fetch))[1]


@pytest.mark.parametrize("retried_by", ["the loader", "the client"])
def test_nothing_is_hedged_while_the_server_throttles(retried_by, store, markers):
    retries = urllib3.Retry(0 if retried_by == "the loader" else 1, status_forcelist=[503])
    http, straggler = urllib3.PoolManager(retries=retries), Straggler(markers, 0.4)
    store.fail(200)

    def fetch(index):
        if index == 200:
            http.request("GET", f"{store.url()}/data/{index}")
        return straggler.lag(index) or index

    assert SLOW not in read(Indexed(COUNT, fetch), retry_on=urllib3.exceptions.MaxRetryError, backoff=0)[1]


def test_more_requests_may_hang_than_there_are_spare_threads_and_none_is_left(store, monkeypatch):
    monkeypatch.setattr(config, "_HEDGE_THREADS", 1)
    monkeypatch.setattr(hedging, "_SILENCE_SECONDS", 0.1)
    url, http, untried = store.url(), urllib3.PoolManager(), {index: threading.Lock() for index in (150, 200, 250)}
    with FaultProxy(int(url.rpartition(":")[2]), stall=1, at="start") as proxy:
        silent = f"http://127.0.0.1:{proxy.port}"

        def fetch(index):
            hangs = index in untried and untried[index].acquire(blocking=False)
            return http.request("GET", f"{silent if hangs else url}/data/{index}").data

        samples, hedged = read(Indexed(256, fetch), watchdog_timeout=None)
        assert samples == list(map(payload, range(256))) and {150, 200, 250} <= set(hedged)
        wait_for(lambda: all(thread.name != "resilient_loader.fetch" for thread in threading.enumerate()))


def test_a_hedge_is_logged_but_is_no_warning(straggler, caplog):
    caplog.set_level(logging.INFO, "resilient_loader")
    read(Indexed(COUNT, lambda index: straggler.lag(index) or index))
    assert {record.levelname for record in caplog.records} == {"INFO"} and "a second time" in caplog.text


def test_what_is_slow_is_learnt_and_learnt_anew():
    policy = HedgePolicy()
    assert policy.slow_after == math.inf
    for usual in (0.05, 2.0, 0.05):
        for sample in range(300):
            policy.add_sample(0, 100 if sample % 100 == 0 else usual)
        assert not policy.allows(0, 2 * usual) and policy.allows(0, 4 * usual)


def test_at_most_one_sample_in_twenty_is_hedged():
    policy, hedges = HedgePolicy(), 0
    for samples in range(1, 2001):
        policy.add_sample(0, 0.05)
        while policy.allows(0, 10):
            policy.add_hedge()
            hedges += 1
        assert hedges <= 0.05 * samples
    assert hedges == 100


def test_hedging_goes_on_after_the_throttling_has_passed():
    policy = HedgePolicy()
    for _ in range(100):
        policy.add_sample(0, 0.05)
    policy.add_throttling(0, 10)
    assert not policy.allows(0, 11) and policy.allows(0, 20)
