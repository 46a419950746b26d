"""A worker that dies or stalls is replaced, with the same bits."""

import multiprocessing
import multiprocessing.util
import os
import re
import signal
import socket
import sys
import threading
import time

import psutil
import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader, heartbeat, options
from resilient_loader.errors import WorkerError
from tests.support.faults import (
    Augmented,
    Faults,
    Indexed,
    is_gone,
    kill,
    notes,
    plain,
    reset,
    run,
    run_script,
    seed_all,
    segfault,
    stall,
    wait_for,
)

ARGS = {"batch_size": 4, "shuffle": True, "num_workers": 2}


@pytest.fixture
def quick_auto(monkeypatch):
    monkeypatch.setattr(options, "AUTO_SECONDS", 1.5)


def hold_the_gil():
    re.match(r"(a+)+b", "a" * 64)


def die_leaving_a_child():
    if os.fork() == 0:
        time.sleep(2)
        os._exit(0)
    kill()


def suspend():
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize(
    ("fault", "logged"),
    [
        (kill, "killed by SIGKILL on index 17;"),
        (segfault, "(?s)SIGSEGV.*ctypes.string_at"),
        (lambda: sys.exit(3), "exited with code 3"),
        (die_leaving_a_child, "SIGKILL"),
        (stall, r"(?s)no progress.*time\.sleep\(3600\)"),
        (hold_the_gil, "(?s)no progress.*in hold_the_gil"),
        (suspend, "no progress"),
    ],
)
def test_a_lost_worker_is_replaced_with_the_same_bits(fault, logged, tmp_path, caplog):
    events = []
    loader = DataLoader(Augmented(Faults(tmp_path, {17: fault})), watchdog_timeout=1, on_event=events.append, **ARGS)
    assert run(loader) == run(data.DataLoader(Augmented(), **ARGS))
    assert re.search(logged, caplog.text) and "index 17" in caplog.text
    assert [event.index for event in events if event.kind == "restart"] == [17]


@pytest.mark.slow
def test_unrelated_deaths_do_not_add_up(tmp_path):
    args = {**ARGS, "persistent_workers": True}
    loader = DataLoader(Augmented(Faults(tmp_path, dict.fromkeys(range(20), kill))), max_restarts=1, **args)
    assert run(loader, epochs=2) == run(data.DataLoader(Augmented(), **args), epochs=2)
    assert loader.stats.restarts == 20


def test_a_worker_killed_between_epochs_is_replaced():
    def two_epochs(cls, between):
        seed_all(0)
        loader = cls(Augmented(), persistent_workers=True, **ARGS)
        first = plain(list(loader))
        between(loader._iterator._workers[0].pid)
        return first, plain(list(loader))

    killed = two_epochs(DataLoader, lambda pid: (os.kill(pid, signal.SIGKILL), wait_for(lambda: is_gone(pid))))
    assert killed == two_epochs(data.DataLoader, lambda pid: None)


def test_when_restarts_run_out_the_batch_is_used_up():
    batches = iter(DataLoader(Indexed(6, lambda i: kill() if i == 3 else i), 2, num_workers=1, max_restarts=2))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(WorkerError, match=r"SIGKILL.* on index 3, and 2 restarts"):
        next(batches)
    assert plain(list(batches)) == [[4, 5]]


def test_a_worker_that_cannot_start_is_not_restarted_for_ever():
    loader = DataLoader(range(8), num_workers=1, worker_init_fn=lambda worker: kill())
    with pytest.raises(WorkerError, match="while starting"):
        list(loader)
    assert loader.stats.restarts == 3


def test_an_error_in_worker_init_fn_is_raised_at_once():
    loader = DataLoader(range(8), num_workers=2, worker_init_fn=lambda worker: {}["key"], on_error="skip")
    with pytest.raises(KeyError):
        list(loader)
    assert loader.stats.restarts == 0


def test_a_batch_that_cannot_be_pickled_is_an_error():
    with pytest.raises(TypeError, match="pickle") as caught:
        list(DataLoader(Indexed(4, lambda i: threading.Lock()), num_workers=1, collate_fn=list))
    assert "index 0" in notes(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_epoch_survives_the_loss_of_the_template(number):
    seed_all(0)
    expected = plain(list(data.DataLoader(Augmented(), **ARGS)))
    seed_all(0)
    context = "fork" if number == signal.SIGSTOP else None  # Nothing resumes a fork server that has been stopped.
    batches = iter(DataLoader(Augmented(), **ARGS, multiprocessing_context=context))
    head = [next(batches), next(batches)]
    worker = psutil.Process(batches._workers[0].pid)
    worker.parent().send_signal(number)
    worker.kill()
    assert plain(head + list(batches)) == expected


@pytest.mark.slow
def test_heartbeats_backoffs_and_a_slow_loop_are_no_stall(tmp_path):
    faults = Faults(tmp_path, {1: reset})

    def fetch(index):
        for _ in range(40 if index == 0 else 0):
            time.sleep(0.05)
            heartbeat()
        return faults(index) or index

    loader = DataLoader(Indexed(4, fetch), None, num_workers=1, watchdog_timeout=1, backoff=2)
    assert [index for index in loader if index != 2 or not time.sleep(1.5)] == [0, 1, 2, 3]
    assert (loader.stats.stalls, loader.stats.retries) == (0, 1)


@pytest.mark.slow
def test_slow_work_gets_twice_the_time_when_it_is_tried_again():
    loader = DataLoader(Indexed(2, lambda i: time.sleep(1.7 * i) or i), None, num_workers=1, watchdog_timeout=1.2)
    assert (list(loader), loader.stats.stalls) == ([0, 1], 1)


def compute():
    until = time.monotonic() + 3
    while time.monotonic() < until:
        pass


def download_slowly():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        sender, _ = server.accept()
        threading.Thread(target=lambda: [time.sleep(0.2) or sender.send(b"x") for _ in range(15)]).start()
        client.recv(15, socket.MSG_WAITALL)


@pytest.mark.slow
@pytest.mark.parametrize("work", [compute, download_slowly])
def test_auto_only_logs_a_busy_worker(work, quick_auto, caplog):
    loader = DataLoader(Indexed(1, lambda i: work() or i), None, num_workers=1)
    assert (list(loader), loader.stats.stalls, loader.stats.restarts) == ([0], 0, 0)
    assert "has been busy" in caplog.text and work.__name__ in caplog.text


def poll_for_ever():
    while True:
        time.sleep(0.1)


@pytest.mark.slow
def test_auto_replaces_an_idle_worker(quick_auto, tmp_path):
    loader = DataLoader(Augmented(Faults(tmp_path, {9: poll_for_ever})), **ARGS)
    assert run(loader) == run(data.DataLoader(Augmented(), **ARGS))


@pytest.mark.slow
def test_auto_spares_a_worker_that_cannot_be_killed_safely(quick_auto, tmp_path, caplog):
    go = tmp_path / "go"
    dataset = Augmented(Faults(tmp_path, {2: lambda: [time.sleep(0.2) for _ in iter(go.exists, True)]}), length=4)
    dataset.jobs = multiprocessing.Queue()
    loader = DataLoader(dataset, num_workers=1, on_event=lambda event: go.touch())
    assert (len(list(loader)), loader.stats.stalls, loader.stats.restarts) == (4, 1, 0)
    assert "It is not replaced" in caplog.text


@pytest.mark.slow
def test_a_stall_without_workers_is_logged_with_its_stack(caplog):
    def the_slow_one(index):
        return wait_for(lambda: "index 7" in caplog.text) if index == 7 else index

    loader = DataLoader(Indexed(9, the_slow_one), 3, watchdog_timeout=0.3)
    assert len(list(loader)) == 3
    assert "index 7" in caplog.text and "the_slow_one" in caplog.text


@pytest.mark.slow
def test_a_worker_over_its_memory_limit_is_replaced_between_batches(caplog):
    def loader(cls, **args):
        leak = []
        return cls(Indexed(48, lambda i: leak.append(b"x" * 8_000_000) or torch.rand(1)), 2, num_workers=1, **args)

    ours = loader(DataLoader, max_worker_memory=150e6)
    assert run(ours) == run(loader(data.DataLoader))
    assert 1 <= ours.stats.restarts <= 4 and "max_worker_memory" in caplog.text


def test_a_worker_that_lingers_in_a_finalizer_holds_up_no_other(tmp_path):
    lingering, released, finished = (tmp_path / name for name in ("lingering", "released", "finished"))
    leak = []

    def linger():
        lingering.touch()
        wait_for(released.exists)
        finished.touch()

    def fetch(index):
        if index == 0:
            multiprocessing.util.Finalize(None, linger, exitpriority=0)
            leak.append(b"x" * 200_000_000)
        if index == 1:
            wait_for(lingering.exists)
        return finished.exists() if index == 2 else index

    batches = iter(DataLoader(Indexed(4, fetch), None, num_workers=2, max_worker_memory=150e6))
    assert [next(batches), next(batches)] == [0, 1]
    released.touch()
    # The first worker was still there to finish its finalizer, and its replacement started only after that.
    assert list(batches) == [True, 3]


class Counting(Augmented):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return super().__getitem__(index), self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def test_a_datasets_own_state_survives_a_restart(tmp_path):
    assert run(DataLoader(Counting(Faults(tmp_path, {30: kill})), **ARGS)) == run(data.DataLoader(Counting(), **ARGS))


DEADLOCKED_FORKS = """
    import logging, sys, threading, types, torch
    import config
    from resilient_loader import DataLoader

    logging.basicConfig()
    print("main ran")
    config.SCALE, config.hidden.shift = 10, int(sys.argv[1])
    torch.set_default_dtype(torch.float64)
    epoch = torch.zeros(()).share_memory_()

    class Sample:
        def __init__(self, value):
            self.value = value

    class Numbers:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            with sys.__dict__.setdefault("c_librarys_lock", threading.Lock()):
                return Sample(torch.tensor(0.1) + config.SCALE * index + config.hidden.shift + epoch)

    lock = sys.__dict__.setdefault("c_librarys_lock", threading.Lock())
    lock.acquire()
    loader = DataLoader(Numbers(), None, num_workers=1, watchdog_timeout=1)
    for number in range(2):
        epoch.fill_(number)
        batches = iter(loader)
        if config.hidden.shift and lock.locked():
            lock.release()
        samples = list(batches)
        assert all(type(sample) is Sample for sample in samples)
        expected = [0.1 + 10 * index + config.hidden.shift + number for index in range(4)]
        assert [sample.value.item() for sample in samples] == expected
    assert loader.stats.stalls == 1, loader.stats
"""


@pytest.mark.slow
@pytest.mark.parametrize(("shift", "logged"), [(0, "starts in a fresh interpreter"), (5, "gives other data")])
def test_a_fresh_interpreter_cures_deadlocked_forks_unless_it_changes_the_data(shift, logged, tmp_path):
    (tmp_path / "config.py").write_text("SCALE = 1\ndef hidden(): ...\nhidden.shift = 0\n")
    output, errors = run_script(tmp_path, DEADLOCKED_FORKS, shift)
    assert output == "main ran\n"
    assert logged in errors and "c_librarys_lock" in errors


@pytest.mark.slow
def test_spawn_finds_a_class_defined_under_the_main_guard(tmp_path):
    source = """
        from resilient_loader import DataLoader

        if __name__ == "__main__":
            class Squares:
                __len__ = lambda self: 3
                __getitem__ = lambda self, index: index**2

            print(list(DataLoader(Squares(), None, num_workers=1, multiprocessing_context="spawn")))
    """
    assert run_script(tmp_path, source) == ("[0, 1, 4]\n", "")
