"""Faults in the loader's own machinery: its template, its descriptors, and a lock that dies with a worker."""

import multiprocessing
import os
import resource
import signal

import psutil
import pytest
import torch

from resilient_loader import DataLoader, options
from resilient_loader.errors import WorkerError
from resilient_loader.supervision import launchers
from tests.support.faults import Faults, Indexed, is_gone, kill, run_script, stall, wait_for


@pytest.mark.slow
def test_a_lock_that_dies_with_a_worker_is_an_error_and_no_hang(monkeypatch, tmp_path):
    monkeypatch.setattr(options, "AUTO_SECONDS", 1.0)
    faults = Faults(tmp_path, {3: kill})

    def fetch(index):
        with dataset.counter.get_lock():
            return faults(index) or index

    dataset = Indexed(8, fetch)
    dataset.counter = multiprocessing.Value("i")
    with pytest.raises(WorkerError, match="died earlier may have held"):
        list(DataLoader(dataset, num_workers=2, timeout=20))


def test_a_stopped_template_still_gives_the_dataset_as_it_was():
    values = list(range(20))
    batches = iter(DataLoader(values, None, num_workers=1))
    head = [next(batches)]
    values.reverse()
    worker = psutil.Process(batches._workers[0].pid)
    worker.parent().suspend()
    worker.kill()
    assert [*head, *batches] == list(range(20))


def test_templates_that_die_at_birth_are_not_made_for_ever(monkeypatch):
    create = launchers.TemplateLauncher.__init__

    def create_and_kill(template, *args):
        create(template, *args)
        template.kill()
        wait_for(lambda: is_gone(template.pid))

    monkeypatch.setattr(launchers.TemplateLauncher, "__init__", create_and_kill)
    with pytest.raises(WorkerError, match="could not start"):
        list(DataLoader(range(4), num_workers=1, max_restarts=1, timeout=10))


def test_lost_templates_leave_no_descriptors_while_the_loader_lives():
    loader, counts = DataLoader(range(6), None, num_workers=1, persistent_workers=True), []
    for _ in range(4):
        assert list(loader) == list(range(6))
        counts.append(psutil.Process().num_fds())
        worker = psutil.Process(loader._iterator._workers[0].pid)
        for process in (worker.parent(), worker):
            process.kill()
            wait_for(lambda: is_gone(process.pid))  # noqa: B023
        wait_for(lambda: loader.stats.restarts == len(counts))
    assert counts[-1] <= counts[0]


@pytest.mark.slow
def test_a_shortage_of_descriptors_in_the_main_process_passes():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    def end_shortage(event):
        if "Too many open files" in event.message:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    batches = iter(DataLoader(range(20), None, num_workers=1, on_event=end_shortage))
    head, pid = [next(batches)], batches._workers[0].pid
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        os.kill(pid, signal.SIGKILL)
        assert [*head, *batches] == list(range(20))
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == limits
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


SHORTAGES_UNDER_A_FORK_SERVER = """
import contextlib, os, resource, signal
from resilient_loader import DataLoader

def end_shortage(event):
    if "Too many open files" in event.message:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

if __name__ == "__main__":
    import multiprocessing, psutil
    multiprocessing.set_forkserver_preload(["resilient_loader"])
    limits, servers = resource.getrlimit(resource.RLIMIT_NOFILE), set()
    args = {"num_workers": 1, "multiprocessing_context": "forkserver", "on_event": end_shortage}
    for spare in range(8):
        batches = iter(DataLoader(range(20), None, **args))
        head, worker = [next(batches)], psutil.Process(batches._workers[0].pid)
        servers.add(worker.ppid())
        with contextlib.ExitStack() as gaps:
            highest = max(map(int, os.listdir("/proc/self/fd")))
            while gaps.enter_context(open(os.devnull)).fileno() <= highest:
                pass
            resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 2 + spare, limits[1]))
            os.kill(worker.pid, signal.SIGKILL)
            assert [*head, *batches] == list(range(20))
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    print(len(servers))
"""


@pytest.mark.slow
def test_a_shortage_of_descriptors_does_not_end_the_fork_server(tmp_path):
    output, errors = run_script(tmp_path, SHORTAGES_UNDER_A_FORK_SERVER)
    assert output.split() == ["1"] and "Too many open files" in errors and "Traceback" not in errors, errors


@pytest.mark.slow
def test_a_worker_that_is_stopped_twice_is_still_forked(tmp_path):
    faults = Faults(tmp_path, {2: lambda: os.kill(os.getpid(), signal.SIGSTOP)}, times=2)
    loader = DataLoader(Indexed(4, lambda i: faults(i) or os.getppid()), None, num_workers=1, watchdog_timeout=1)
    assert os.getpid() not in list(loader)  # the parent of a fork is the template
    assert faults.struck() == 2


class Parents:
    def __init__(self, faults):
        self.faults = faults

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.faults(index)
        return index and os.getppid()


@pytest.mark.slow
def test_a_sample_that_stalls_twice_does_not_end_forking_for_later_epochs(tmp_path):
    dataset = Parents(Faults(tmp_path, {2: stall}, times=2))  # Its samples tell the launchers apart.
    loader = DataLoader(dataset, None, num_workers=1, watchdog_timeout=1, verify=False)
    assert list(loader)[-1] == os.getpid()
    assert list(loader)[-1] != os.getpid()


def test_a_worker_without_descriptors_still_delivers_large_batches():
    def fetch(index):
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        return torch.full((10_000,), index)

    batches = list(DataLoader(Indexed(8, fetch), 2, num_workers=1))
    assert torch.equal(torch.cat(batches), torch.arange(8)[:, None].expand(8, 10_000))
