"""A worker that is told to stop finishes its sample and begins no other, and its subprocesses end with it."""

import os
import resource
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest

from resilient_loader import DataLoader
from resilient_loader.compat import linux
from resilient_loader.supervision import descendants, launcher_selector, supervisor
from tests.support.census import describe_process
from tests.support.faults import Faults, Indexed, is_gone, kill, reset, stall, wait_for


@pytest.mark.slow
@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_peek_lets_the_sample_in_hand_finish_and_begins_no_other(concurrency, tmp_path):
    def fetch(index):
        with open(tmp_path / str(index), "w") as file:
            time.sleep(2.5 * bool(index))
            file.write("whole")
        return index

    batches = iter(DataLoader(Indexed(9, fetch), None, num_workers=1, prefetch_factor=8, concurrency=concurrency))
    next(batches)
    wait_for(lambda: len(list(tmp_path.iterdir())) == 1 + concurrency)
    (worker,) = batches._workers
    del batches
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"] * (1 + concurrency)
    assert worker.exitcode == 0


def test_a_worker_that_is_stopped_while_it_starts_begins_no_batch(tmp_path):
    dataset = Indexed(4, lambda index: (tmp_path / "fetched").touch())
    batches = iter(DataLoader(dataset, None, num_workers=1, worker_init_fn=lambda worker: time.sleep(0.5)))
    time.sleep(0.1)
    del batches
    assert not list(tmp_path.iterdir())


def test_a_worker_that_is_stopped_in_a_backoff_tries_no_more(tmp_path):
    faults = Faults(tmp_path, {0: reset}, times=9)
    loader = DataLoader(Indexed(1, faults), None, num_workers=1, backoff=2)
    batches = iter(loader)
    wait_for(lambda: loader.stats.retries)
    (worker,) = batches._workers
    del batches
    assert (faults.struck(), worker.exitcode) == (1, 0)


def test_a_worker_that_does_not_finish_gets_sigterm_first(tmp_path, monkeypatch):
    def fetch(index):
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
        (tmp_path / "ready").touch()
        stall()

    monkeypatch.setattr(supervisor, "_EXIT_SECONDS", 1.0)
    batches = iter(DataLoader(Indexed(1, fetch), num_workers=1))
    wait_for((tmp_path / "ready").exists)
    (worker,) = batches._workers
    del batches
    assert worker.exitcode == 7


def test_after_ctrl_c_a_stuck_workers_stack_is_unwound(tmp_path):
    def fetch(index):
        try:
            os.kill(os.getpid(), signal.SIGINT)
            (tmp_path / "held").touch()
            stall()
        finally:
            (tmp_path / "held").unlink()

    batches = iter(DataLoader(Indexed(1, fetch), num_workers=1))
    wait_for((tmp_path / "held").exists)
    del batches
    assert not (tmp_path / "held").exists()


class StartsPrograms:
    """Each sample leaves a grandchild in a session of its own, and says which of the earlier ones still run."""

    def __init__(self, folder):
        self.pids, self.faults = Path(folder, "pids"), Faults(folder, {1: kill})
        self.pids.touch()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        running = [pid for pid in self.started() if not is_gone(pid)]
        subprocess.run(["/bin/sh", "-c", f"sleep 60 & echo $! >> {self.pids}"], env={}, start_new_session=True)
        self.faults(index)
        return running

    def started(self):
        return list(map(int, self.pids.read_text().split()))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver", "fresh interpreter"])
def test_a_workers_subprocesses_end_with_it_and_no_others_do(method, tmp_path, monkeypatch):
    if method == "fresh interpreter":
        method, selector = "fork", launcher_selector.LauncherSelector
        monkeypatch.setattr(selector, "first_launcher", lambda self, graph: self._new_interpreter())
    dataset = StartsPrograms(tmp_path)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as ours:
        assert list(DataLoader(dataset, None, num_workers=1, multiprocessing_context=method, verify=False)) == [[], []]
        assert [is_gone(pid) for pid in dataset.started()] == [True] * 3
        assert ours.poll() is None


def test_a_workers_helper_has_time_to_write_its_output(tmp_path):
    helpers = []

    def fetch(index):
        command = f"cat; sleep 0.2; echo done > {tmp_path}/output"
        helpers.append(subprocess.Popen(command, shell=True, stdin=subprocess.PIPE))
        return index

    assert list(DataLoader(Indexed(1, fetch), None, num_workers=1)) == [0]
    assert (tmp_path / "output").read_text() == "done\n"


def test_a_worker_whose_template_dies_before_it_writes_the_pid_is_not_left_behind(tmp_path, monkeypatch):
    main, fork, orphan = os.getpid(), os.fork, tmp_path / "orphan"

    def fork_and_die():
        if os.getpid() == main or orphan.exists():
            return fork()
        if pid := fork():
            wait_for(lambda: linux.is_stopped(pid))
            orphan.write_text(str(pid))
            kill()
        os.kill(os.getpid(), signal.SIGSTOP)
        return 0

    monkeypatch.setattr(os, "fork", fork_and_die)
    try:
        assert list(DataLoader(range(4), None, num_workers=1)) == [0, 1, 2, 3]
        assert is_gone(pid := int(orphan.read_text())), describe_process(pid)
    finally:
        if not is_gone(pid := int(orphan.read_text())):
            psutil.Process(pid).kill()


def test_a_shortage_of_descriptors_hides_no_subprocess():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    relief = threading.Timer(0.3, resource.setrlimit, (resource.RLIMIT_NOFILE, limits))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as orphan:
        linux.set_mark(mark := 1 << 61 | orphan.pid, orphan.pid)
        relief.start()
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            descendants.end_gently([mark])
        finally:
            relief.join()
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert orphan.poll() == -signal.SIGTERM


def test_the_census_shows_where_a_worker_is(tmp_path):
    def waits_for_the_test(index):
        (tmp_path / "ready").touch()
        return wait_for((tmp_path / "go").exists)

    batches = iter(DataLoader(Indexed(1, waits_for_the_test), None, num_workers=1))
    wait_for((tmp_path / "ready").exists)
    description = describe_process(batches._workers[0].pid)
    (tmp_path / "go").touch()
    assert "waits_for_the_test" in description and "child of" in description
