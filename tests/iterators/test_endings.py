"""However a job or a loop ends, nothing is left behind and nothing stray is printed.

Each function that is not a test is a program, which `stage` runs in a session of its own.
"""

import contextlib
import ctypes
import gc
import itertools
import os
import re
import resource
import signal
import sys
import threading
import time
import weakref

import psutil
import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader
from tests.support.census import left_behind, session_members, take_census
from tests.support.faults import Augmented, Indexed, plain, run, seed_all, stall, wait_for
from tests.support.stage import Stage

PROMISED_SECONDS = 2
TROUBLES = {
    "healthy": lambda: None,
    "stalled": stall,
    "holding the GIL": lambda: re.match(r"(a+)+b", "a" * 64),
    "stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


@pytest.fixture(scope="module")
def stage():
    stage = Stage(__name__)
    yield stage
    stage.close()


class Images:
    """Large enough for shared buffers. The worker with the fourth batch gets into trouble."""

    def __init__(self, trouble="healthy", length=10**6):
        self.trouble, self.length = trouble, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == 6:
            os.write(1, b"ready\n")
            TROUBLES[self.trouble]()
        return torch.full((10_000,), index)


def assert_session_ends(program):
    wait_for(lambda: not session_members(program.pid), PROMISED_SECONDS)


def train_for_ever(trouble, args):
    loader = DataLoader(Images(trouble), 2, **{"num_workers": 2, **args})
    for _ in loader:
        time.sleep(0.01)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
@pytest.mark.parametrize(
    ("trouble", "args"),
    [*((trouble, {}) for trouble in TROUBLES), ("healthy", {"persistent_workers": True, "concurrency": 3})],
    ids=[*TROUBLES, "persistent"],
)
def test_a_signal_ends_the_whole_job(name, trouble, args, stage, tmp_path):
    with stage.start(tmp_path, train_for_ever, trouble, args) as program:
        wait_for(lambda: "ready" in program.output and len(session_members(program.pid)) == 4)
        number = signal.Signals[name]
        (os.killpg if name == "SIGINT" else os.kill)(program.pid, number)  # Ctrl-C goes to the whole group
        assert program.wait() == -number
        assert_session_ends(program)
        if name == "SIGINT":
            assert program.errors.count("Traceback") == 1 and program.errors.endswith("KeyboardInterrupt\n")
        else:
            assert program.errors == ""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_signal_ends_workers_that_are_still_importing(name, stage, tmp_path):
    def importing():
        with contextlib.suppress(psutil.NoSuchProcess):
            spawned = [p for p in session_members(program.pid) if "--multiprocessing-fork" in p.cmdline()]
            return any("libtorch" in region.path for process in spawned for region in process.memory_maps())

    args = {"multiprocessing_context": "spawn", "num_workers": 1}
    with stage.start(tmp_path, train_for_ever, "healthy", args) as program:
        wait_for(importing)
        (os.killpg if name == "SIGINT" else os.kill)(program.pid, signal.Signals[name])
        assert program.wait() == -signal.Signals[name]
        assert_session_ends(program)
        assert program.errors.count("Traceback") == (name == "SIGINT")


def exit_in_mid_epoch(how):
    loader = DataLoader(Images("stalled" if how == "stalled" else "healthy"), 2, num_workers=2, persistent_workers=True)
    batches = iter(loader)
    next(batches), next(batches)
    if how == "daemon thread":
        threading.Thread(target=lambda: [time.sleep(3600) for _ in batches], daemon=True).start()
    if how == "exception":
        raise ZeroDivisionError
    if how == "os._exit":
        os._exit(0)
    return loader, batches


@pytest.mark.slow
@pytest.mark.parametrize("how", ["return", "stalled", "daemon thread", "exception", "os._exit"])
def test_the_interpreter_exits_with_a_live_iterator(how, stage, tmp_path):
    with stage.start(tmp_path, exit_in_mid_epoch, how) as program:
        assert program.wait() == (how == "exception")
        assert_session_ends(program)
        if how == "exception":
            assert program.errors.count("Traceback") == 1 and program.errors.endswith("ZeroDivisionError\n")
        else:
            assert program.errors == ""


def exit_while_buffers_arrive():
    for _ in range(100_000):  # so that the exit takes a while to list them
        weakref.finalize(sys, int).atexit = False
    weakref.finalize(sys, print, "tidied up")
    batches = iter(DataLoader(Images(), 2, num_workers=2, prefetch_factor=1000))
    next(batches)
    sys.kept = batches


def test_batches_that_arrive_during_exit_leave_the_programs_finalizers_alone(stage, tmp_path):
    output, errors = stage.run(tmp_path, exit_while_buffers_arrive)
    assert errors == "" and "tidied up" in output


def leave_loops(args):
    def by_break(loader):
        for _ in loader:
            break

    def by_exception(loader):
        with pytest.raises(ZeroDivisionError):
            for _ in loader:
                raise ZeroDivisionError

    def by_interrupt(loader):
        loader.dataset.trouble = "stalled" if loader.num_workers else "healthy"
        try:
            for number, _ in enumerate(loader):
                if number == 2:
                    signal.setitimer(signal.ITIMER_REAL, 0.1)
        except KeyboardInterrupt as interrupt:
            loader = _ = None
            return interrupt  # a notebook keeps it, with its traceback

    def by_the_datasets_error(loader):
        loader.dataset.trouble = "a KeyError"
        with contextlib.suppress(KeyError):
            list(loader)
        if not loader.num_workers:
            gc.collect()  # the error's traceback is in a cycle, which holds the iterator and so its threads

    def by_dropping(loader):
        iter(loader)

    def by_finishing(loader):
        loader.dataset.length = 20
        batches = iter(loader)
        assert len(list(batches)) == 10
        return None if loader.persistent_workers else batches

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # no process may wait for the collector
    before = take_census()
    for leave in (by_break, by_exception, by_interrupt, by_the_datasets_error, by_dropping, by_finishing):
        loader = DataLoader(Images(), 2, **args)
        kept = leave(loader)
        if loader.persistent_workers:
            wait_for(lambda: len(take_census()["processes"] - before["processes"]) == 3)
            del loader
        assert not (leaks := left_behind(before, PROMISED_SECONDS)), (leave.__name__, kept, leaks)
    print("checked")


@pytest.mark.slow
@pytest.mark.parametrize(
    "args",
    [{"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}, {}, {"concurrency": 3}],
    ids=["workers", "persistent", "no workers", "threads"],
)
def test_a_loop_leaves_nothing_behind_however_it_is_left(args, stage, tmp_path):
    output, errors = stage.run(tmp_path, leave_loops, args)
    assert output.endswith("checked\n") and errors == ""


def start_with_few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    loader = DataLoader(range(8), 2, num_workers=2, max_restarts=0)
    list(loader)
    before, in_use = take_census(), len(os.listdir("/proc/self/fd"))
    for spare in itertools.count():
        resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + spare, limits[1]))
        try:
            batches = plain(list(loader))
        except (OSError, RuntimeError):
            batches = None
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        gc.collect()
        assert not (leaks := left_behind(before, PROMISED_SECONDS)), (spare, leaks)
        if batches is not None:
            assert spare, "no start was short of descriptors"
            return print(batches)


def start_while_the_second_pipe_fails():
    loader = DataLoader(range(8), 2, num_workers=2)
    list(loader)
    before, real, calls = take_census(), os.pipe, itertools.count()

    def fail_in_turn():
        if next(calls) == 1:
            raise OSError("no room")
        return real()

    os.pipe = fail_in_turn
    with pytest.raises(OSError, match="no room"):
        iter(loader)
    gc.collect()
    print(left_behind(before, PROMISED_SECONDS))


def test_a_start_with_room_for_only_one_pipe_leaves_no_pipe_behind(stage, tmp_path):
    assert stage.run(tmp_path, start_while_the_second_pipe_fails) == ("{}\n", "")


def test_a_start_without_descriptors_raises_and_leaves_nothing_behind(stage, tmp_path):
    assert stage.run(tmp_path, start_with_few_descriptors)[0] == "[[0, 1], [2, 3], [4, 5], [6, 7]]\n"


def shut_down_under_a_waiting_thread():
    batches, errors = iter(DataLoader(Indexed(1, lambda index: stall()), num_workers=1)), []

    def wait():
        with pytest.raises(RuntimeError) as caught:
            next(batches)
        errors.append(caught.value)

    (waiter := threading.Thread(target=wait, daemon=True)).start()
    wait_for(lambda: sys._current_frames()[waiter.ident].f_code.co_name == "wait" and batches.interruptible)
    batches._shutdown_workers()
    wait_for(lambda: errors)


def test_shutting_down_wakes_a_thread_that_waits_for_a_batch(stage, tmp_path):
    assert stage.run(tmp_path, shut_down_under_a_waiting_thread) == ("", "")


def be_suspended(folder, num_workers):
    def fetch(index):
        if index == 3:
            os.write(1, b"ready\n")
            wait_for(lambda: os.path.exists(f"{folder}/resumed"))
        return index

    loader = DataLoader(Indexed(8, fetch), None, num_workers=num_workers, watchdog_timeout=2)
    print(list(loader), loader.stats.stalls, loader.stats.restarts)


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 2])
def test_suspending_the_job_is_no_stall(num_workers, stage, tmp_path):
    with stage.start(tmp_path, be_suspended, str(tmp_path), num_workers) as program:
        wait_for(lambda: "ready" in program.output)
        time.sleep(0.3)  # the watchdog sees the sample before the suspension, and after it
        os.killpg(program.pid, signal.SIGSTOP)
        time.sleep(2.5)
        os.killpg(program.pid, signal.SIGCONT)
        time.sleep(0.3)
        (tmp_path / "resumed").touch()
        assert program.wait() == 0
        assert (program.output, program.errors) == (f"ready\n{list(range(8))} 0 0\n", "")


@pytest.mark.slow
def test_a_slow_step_and_a_long_validation_pass_are_no_stall():
    args = {"batch_size": 4, "num_workers": 2, "persistent_workers": True}
    loader = DataLoader(Augmented(), watchdog_timeout=1, **args)
    validation = DataLoader(Indexed(15, lambda index: time.sleep(0.1) or index), num_workers=1)
    seed_all(0)
    seen = []
    for batch in itertools.chain(loader, loader):
        seen.append(plain(batch))
        if len(seen) == 1:
            ctypes.PyDLL(None).usleep(1_500_000)  # a step that holds the GIL
        if len(seen) in (5, len(loader)):
            list(validation)
    assert seen == [batch for batch, *_ in run(data.DataLoader(Augmented(), **args), epochs=2, seed=0)]
    assert (loader.stats.stalls, loader.stats.restarts) == (0, 0)
