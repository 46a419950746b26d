"""On the default watchdog, a hang ends in a batch or an error, and slow, healthy work comes to no harm.

A test that takes `limit` runs on a scaled clock, where that many seconds stand for the default's minute. The others
run on the real defaults, with a `timeout` that a minute's wait would exceed.
"""

import ctypes
import itertools
import multiprocessing
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest
import requests
from torch.utils import data

from resilient_loader import DataLoader, options, ordered
from resilient_loader.errors import WorkerError
from tests.support.faults import (
    Augmented,
    AugmentedStream,
    Faults,
    Indexed,
    kill,
    run,
    run_script,
    share,
    stall,
)
from tests.support.slow_server import SlowServer
from tests.support.store import payload

SOON = {"timeout": 40}


@pytest.fixture
def limit(monkeypatch):
    monkeypatch.setattr(options, "AUTO_SECONDS", 2.0)
    return 2.0


def deadlock():
    threading.Event().wait()


def deadlock_among_many_files():
    files = [os.open(__file__, os.O_RDONLY) for _ in range(800)]
    deadlock()
    return files


def deadlock_in_a_pool():
    ThreadPoolExecutor(1).submit(deadlock).result()


def deadlock_beside_a_heartbeat():
    def beat():
        with open(os.devnull, "wb", buffering=0) as log:
            while log.write(b"ping"):
                time.sleep(0.05)

    threading.Thread(target=beat, daemon=True).start()
    deadlock()


def retry_for_ever():
    while True:
        sum(range(100_000))
        time.sleep(0.01)


def spin():
    while True:
        pass


@pytest.mark.parametrize(
    ("kind", "hang"),
    [(Augmented, deadlock_among_many_files), (Augmented, deadlock_in_a_pool), (AugmentedStream, deadlock)],
)
def test_a_deadlock_is_proved_and_ended_at_once(kind, hang, tmp_path, caplog):
    args = {"batch_size": 4, "num_workers": 2}
    assert run(DataLoader(kind(Faults(tmp_path, {37: hang})), **args, **SOON)) == run(data.DataLoader(kind(), **args))
    assert "is deadlocked" in caplog.text and hang.__name__ in caplog.text


@pytest.mark.slow
@pytest.mark.timeout(40)
def test_a_deadlock_in_a_sample_that_is_being_probed_is_proved_too(tmp_path, caplog):
    faults = Faults(tmp_path, {1: deadlock})
    loader = DataLoader(Indexed(8, lambda i: faults(i) or i), None, num_workers=1, concurrency=4, hedge=True, **SOON)
    assert list(loader) == list(range(8)) and "is deadlocked" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("hedge", [False, True])
def test_a_deadlock_among_threads_is_ended_too(hedge, tmp_path):
    faults, draw = Faults(tmp_path, {21: deadlock}), ordered(random.random)
    dataset = Indexed(60, lambda i: faults(i) or draw())
    loader = DataLoader(dataset, 4, num_workers=1, concurrency=4, hedge=hedge, **SOON)
    assert run(loader) == run(data.DataLoader(Indexed(60, lambda i: random.random()), 4, num_workers=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "hang"),
    [
        (Augmented, retry_for_ever),
        (Augmented, spin),
        (Augmented, stall),
        (Augmented, deadlock_beside_a_heartbeat),
        (AugmentedStream, stall),
    ],
)
def test_a_hang_that_looks_alive_is_ended(kind, hang, limit, tmp_path):
    args = {"batch_size": 4, "num_workers": 2}
    loader = DataLoader(kind(Faults(tmp_path, {37: hang})), **args, **SOON)
    assert run(loader) == run(data.DataLoader(kind(), **args))
    assert loader.stats.restarts == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Augmented, AugmentedStream])
def test_a_rate_limit_is_waited_out(kind, limit, caplog):
    until = time.monotonic() + 3.3 * limit
    waits = Faults(None, {37: lambda: time.sleep(max(until - time.monotonic(), 0))}, times=None)
    loader = DataLoader(kind(waits), 4, num_workers=1, **SOON)
    assert run(loader) == run(data.DataLoader(kind(), 4, num_workers=1))
    assert loader.stats.restarts <= 1 and "whether a new worker does better" in caplog.text


class Reading(data.IterableDataset):
    def __init__(self, read):
        self.read = read

    def __iter__(self):
        return map(self.read, share(8))


@pytest.mark.slow
@pytest.mark.parametrize("log_first", [False, True])
def test_a_slow_request_is_left_alone_and_nothing_is_done_twice(log_first, tmp_path, caplog):
    def note(index):
        with open(tmp_path / "log", "a") as log:
            log.write(f"{index}\n")

    def fetch(index):
        os.write(inherited, b"%d\n" % index)
        log_first and note(index)
        body = requests.get(f"{server.url}/{index}").content
        log_first or note(index)
        return body

    inherited = os.open(tmp_path / "inherited", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    with SlowServer({2: itertools.repeat(4)}) as server:
        assert list(DataLoader(Indexed(4, fetch), None, num_workers=1)) == list(map(payload, range(4)))
    os.close(inherited)
    assert (tmp_path / "log").read_text() == (tmp_path / "inherited").read_text() == "0\n1\n2\n3\n"
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("method", "kind"), [("GET", "map"), ("POST", "map"), ("POST", "stream")])
def test_a_wait_for_a_servers_next_item_is_never_ended(method, kind, limit, caplog):
    def take(index):
        return requests.request(method, f"{server.url}/next").content

    with SlowServer({5: [3 * limit]}) as server:
        dataset = Indexed(8, take) if kind == "map" else Reading(take)
        assert list(DataLoader(dataset, None, num_workers=1)) == list(map(payload, range(8)))
    assert "It is not replaced" in caplog.text and "set watchdog_timeout" in caplog.text


@pytest.mark.slow
def test_a_wait_for_a_file_lock_is_never_ended(limit, tmp_path):
    def fetch(index):
        with filelock.FileLock(tmp_path / "lock"):
            return index

    source = f"import filelock, sys\nwith filelock.FileLock({str(tmp_path / 'lock')!r}): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        threading.Timer(3 * limit, holder.communicate, [b"\n"]).start()
        loader = DataLoader(Indexed(2, fetch), None, num_workers=1)
        assert (list(loader), loader.stats.restarts) == ([0, 1], 0)


def test_asking_for_a_slow_samples_stack_sends_it_no_signal(limit, caplog):
    """That would end this wait, and its handler may crash on the frames of a thread that is running."""
    loader = DataLoader(Indexed(1, lambda _: ctypes.CDLL(None).usleep(int(1.75e6 * limit))), None, num_workers=1)
    assert list(loader) == [0] and "usleep" in caplog.text


def sleep_past_the_limit():
    time.sleep(1.6 * options.AUTO_SECONDS)


def compile_on_another_thread():
    until = time.monotonic() + 3 * options.AUTO_SECONDS
    ThreadPoolExecutor(1).submit(lambda: all(iter(lambda: time.monotonic() < until, False))).result()


@pytest.mark.slow
@pytest.mark.parametrize("work", [sleep_past_the_limit, compile_on_another_thread])
def test_slow_work_is_not_replaced_and_its_side_effect_happens_once(work, limit, tmp_path):
    def fetch(index):
        index == 1 and work()
        with open(tmp_path / "log", "a") as log:
            return log.write(f"{index}\n")

    loader = DataLoader(Indexed(3, fetch), None, num_workers=1)
    assert (len(list(loader)), loader.stats.restarts) == (3, 0)
    assert (tmp_path / "log").read_text() == "0\n1\n2\n"


@pytest.mark.slow
@pytest.mark.parametrize("barrier", ["multiprocessing", "files"])
def test_a_replacement_that_waits_at_a_barrier_is_an_error(barrier, limit, tmp_path):
    class Synchronized(AugmentedStream):
        def __iter__(self):
            if barrier == "multiprocessing":
                self.barrier.wait()
            else:
                (tmp_path / f"arrived-{os.getpid()}").touch()
                while len(list(tmp_path.glob("arrived-*"))) % 2:
                    time.sleep(0.05)
            return super().__iter__()

    dataset = Synchronized(Faults(tmp_path, {30: kill}))
    dataset.barrier = multiprocessing.Barrier(2) if barrier == "multiprocessing" else None
    with pytest.raises(WorkerError, match=r"died earlier|such as a barrier"):
        list(DataLoader(dataset, 2, num_workers=2, **SOON))


UNFORKABLE = """
    import logging, multiprocessing, os, resource, sys, threading, torch
    from resilient_loader import DataLoader, options

    logging.basicConfig()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.register_at_fork(after_in_child=lambda: setattr(sys, "lost_its_threads", True))
    fault, kind = sys.argv[1:]
    options.AUTO_SECONDS = 4 if fault == "poll" else 60

    def read(index):
        if hasattr(sys, "lost_its_threads"):
            while fault == "poll":  # as jax does
                threading.Event().wait(0.5)
            os.abort() if fault == "abort" else threading.Event().wait()
        return index

    class Numbers:
        __len__ = lambda self: 6
        __getitem__ = lambda self, index: read(index)

    class Stream(torch.utils.data.IterableDataset):
        __iter__ = lambda self: map(read, range(6))

    dataset = Stream() if kind == "stream" else Numbers()
    if kind == "unsendable":
        dataset.epoch = multiprocessing.Value("i")
    loader = DataLoader(dataset, None, num_workers=1, timeout=90)
    try:
        assert list(loader) == list(range(6))
    except RuntimeError as error:
        print(str(error).splitlines()[0])
    else:
        restarts = loader.stats.restarts
        assert list(loader) == list(range(6)) and loader.stats.restarts == restarts
"""


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "kind"), [("hang", "map"), ("abort", "map"), ("poll", "stream")])
def test_a_library_that_cannot_be_forked_is_cured_for_later_epochs_too(fault, kind, tmp_path):
    output, errors = run_script(tmp_path, UNFORKABLE, fault, kind)
    assert output == "" and "starts in a fresh interpreter" in errors


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["hang", "abort"])
def test_or_else_the_errors_first_line_names_the_attribute_and_the_remedy(fault, tmp_path):
    first_line, _ = run_script(tmp_path, UNFORKABLE, fault, "unsendable")
    assert "dataset.epoch" in first_line and "get_context('spawn')" in first_line
