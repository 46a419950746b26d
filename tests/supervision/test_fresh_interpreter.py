"""When every fork deadlocks, the epoch ends with the right data or with an error, and the main process is unchanged."""

import contextlib
import decimal
import multiprocessing
import os
import random
import signal
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader, random_state
from resilient_loader.errors import ReplayError, WorkerError
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.options import Options
from resilient_loader.supervision.probe import Probe, Reading
from tests.support.faults import Faults, Indexed, is_gone, kill, run, wait_for

TABLE = None
SPLIT_AT_IMPORT = os.environ.get("SPLIT")


def library():
    """State that neither a pickle nor a walk over the dataset finds, like a C library's."""
    return vars(sys).setdefault("_library", {"lock": threading.Lock(), "shift": 0, "stuck_in_forks": False})


os.register_at_fork(after_in_child=lambda: library()["stuck_in_forks"] and library()["lock"].acquire(blocking=False))


@pytest.fixture(autouse=True)
def new_library():
    yield
    vars(sys).pop("_library", None)


class Ratios(data.Dataset):
    def __init__(self):
        self.generator, self.calls, self.seen = np.random.default_rng(0), 0, []

    def __len__(self):
        return 4

    def __getitem__(self, index):
        with library()["lock"]:
            self.calls += 1
            self.seen.append(index)
            ratio = decimal.Decimal(index + 1 + library()["shift"] + len(TABLE or ())) / 7
            return str(ratio), self.calls, self.generator.random(), torch.rand(()), random.random(), np.random.rand()


class RatioStream(data.IterableDataset):
    def __iter__(self):
        return map(Ratios().__getitem__, range(4))


def deadlocking(dataset):
    library()["stuck_in_forks"] = True
    return DataLoader(dataset, 2, num_workers=1, watchdog_timeout=1)


@pytest.mark.slow
def test_the_main_process_vouches_for_a_fresh_interpreter_and_is_left_as_it_was(caplog):
    with decimal.localcontext() as context:
        context.prec = 5
        expected = run(data.DataLoader(Ratios(), 2, num_workers=1))
        assert run(deadlocking(dataset := Ratios())) == expected
    assert "starts in a fresh interpreter" in caplog.text and "nothing gives a sample" not in caplog.text
    assert (dataset.calls, dataset.seen, dataset.generator.random()) == (0, [], Ratios().generator.random())


@pytest.mark.slow
@pytest.mark.timeout(60)
def test_another_threads_fork_does_not_hold_up_a_fresh_interpreter(monkeypatch):
    bystander = multiprocessing.get_context("fork").Process(target=signal.pause)
    forker, pipe = threading.Thread(target=bystander.start), os.pipe

    def pipe_then_fork():
        ends = pipe()
        if sys._getframe(1).f_globals["__name__"] == "subprocess" and forker.ident is None:
            forker.start()
            forker.join(1)  # It cannot end yet if the loader holds forks back.
        return ends

    expected = run(data.DataLoader(Ratios(), 2, num_workers=1))
    monkeypatch.setattr(os, "pipe", pipe_then_fork)
    try:
        assert run(deadlocking(Ratios())) == expected
        wait_for(bystander.is_alive)
    finally:
        bystander.kill()
        bystander.join()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Ratios, RatioStream])
def test_a_setting_that_a_fresh_interpreter_lacks_is_an_error(kind):
    library()["shift"] = 1
    with pytest.raises(WorkerError, match=r"other data than the main process.*spawn"):
        list(deadlocking(kind()))


@pytest.mark.slow
def test_with_nothing_to_compare_a_missing_global_is_an_error(monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", dict.fromkeys(range(1000), 1))
    with library()["lock"], pytest.raises(WorkerError, match=f"lacks the value that {__name__}.TABLE has"):
        list(deadlocking(Ratios()))


class Tickets(data.IterableDataset):
    def __init__(self, folder):
        self.folder = folder

    def __iter__(self):
        for number in range(99):
            with library()["lock"], contextlib.suppress(FileExistsError):
                (self.folder / str(number)).touch(exist_ok=False)
                yield number


@pytest.mark.slow
def test_a_stream_that_a_comparison_has_taken_from_is_an_error(tmp_path):
    with pytest.raises(ReplayError, match="may have used samples up"):
        list(deadlocking(Tickets(tmp_path)))


def probe_of(dataset):
    config = FetchConfig(Options(), 1, False, False, None, False, False)
    return Probe.of({"dataset": dataset, "collate_fn": lambda sample: sample}, config, [0, 1], 60)


def test_what_cannot_be_undone_is_not_read_in_the_main_process():
    numbers = (number for number in range(9))
    assert probe_of(Indexed(2, lambda index: next(numbers))).rehearse() is None


def test_a_reading_that_wakes_too_late_draws_nothing_and_frees_its_lock():
    before = random_state.save()
    with library()["lock"]:
        assert probe_of(Ratios()).repeat(Reading([0, 0], draws=True), 0.1) == []
    wait_for(lambda: all(thread.name != "resilient_loader.probe" for thread in threading.enumerate()))
    assert random_state.save() == before and not library()["lock"].locked()


class Surroundings:
    def __init__(self, folder):
        self.folder, self.faults = folder, Faults(folder, {1: kill})

    def __len__(self):
        return 2

    def __getitem__(self, index):
        wait_for(lambda: not index or (self.folder / "go").exists())
        self.faults(index)
        return [SPLIT_AT_IMPORT, os.environ.get("SPLIT"), os.environ.get("LATER"), os.getcwd()]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork", "fresh interpreter"])
def test_a_replacement_has_the_environment_of_the_first_worker(method, tmp_path, monkeypatch):
    monkeypatch.setenv("SPLIT", "train")
    context = multiprocessing.get_context("fork" if method == "fresh interpreter" else method)
    if method == "fresh interpreter":
        selector = "resilient_loader.supervision.launcher_selector.LauncherSelector"
        monkeypatch.setattr(f"{selector}.first_launcher", lambda self, graph: self._new_interpreter())
    batches = iter(DataLoader(Surroundings(tmp_path), None, num_workers=1, multiprocessing_context=context))
    first = next(batches)
    monkeypatch.setenv("SPLIT", "validation")
    monkeypatch.setenv("LATER", "set")
    monkeypatch.chdir(tmp_path)
    if (parent := psutil.Process(batches._workers[0].pid).parent()).pid != os.getpid():  # a template or a fork server
        parent.kill()
        wait_for(lambda: is_gone(parent.pid))
    (tmp_path / "go").touch()
    assert list(batches) == [first]
