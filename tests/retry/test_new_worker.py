"""A failure that outlives its retries gets a new worker, within `max_attempts` and with the same bits."""

import itertools
import multiprocessing
import os
import random
import urllib.request

import numpy as np
import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader
from tests.support.faults import Faults, Indexed, augment, corrupt, notes, reset, run
from tests.support.services import free_ports
from tests.support.slow_server import SlowServer
from tests.support.store import payload


class Fragile:
    """A client that nothing renews. After one fault, every call runs `when_dead`. No snapshot sees its state."""

    def __init__(self, faults, when_dead=reset):
        self.faults, self.when_dead = faults, when_dead

    def __call__(self, index):
        if "CLIENT_IS_DEAD" in os.environ:
            self.when_dead()
        try:
            self.faults(index)
        except OSError:
            os.environ["CLIENT_IS_DEAD"] = "1"
            raise
        return index


class Samples:
    def __init__(self, client):
        self.client, self.rng = client, random.Random(1)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return self.rng.random(), augment(index, self.client)


class Stream(data.IterableDataset):
    def __init__(self, client):
        self.client = client

    def __iter__(self):
        return (augment(index, self.client) for index in range(32))


def logged(path, function):
    """Counts the calls of `function` in all processes. A file would count as an unfinished one, so it makes folders."""
    path.mkdir()

    def call(index):
        for count in itertools.count():
            if not (path / f"{index}-{count}").exists():
                (path / f"{index}-{count}").mkdir()
                return function(index)

    return call, lambda index: len(list(path.glob(f"{index}-*")))


@pytest.mark.slow
@pytest.mark.parametrize(("dataset", "when_dead"), [(Samples, reset), (Samples, corrupt), (Stream, reset)])
def test_a_client_that_stays_dead_costs_one_worker_and_no_bits(dataset, when_dead, tmp_path):
    args = {"batch_size": 4, "num_workers": 2, "persistent_workers": True}
    loader = DataLoader(dataset(Fragile(Faults(tmp_path, {10: reset, 21: reset}), when_dead)), **args)
    assert run(loader, epochs=2) == run(data.DataLoader(dataset(Fragile(Faults())), **args), epochs=2)
    assert loader.stats.restarts == (0 if dataset is Stream else 2)  # A stream's retry is always in a new worker.
    assert loader.stats.retries <= 8


@pytest.mark.slow
def test_threads_share_the_new_worker_which_is_not_given_the_dead_clients_flag(tmp_path):
    def fetch(index):
        flags["dead"] = flags["dead"] or (index == 10 and faults._take_turn(index))
        return reset() if flags["dead"] and index >= 10 else index

    faults, flags = Faults(tmp_path), {"dead": False}
    loader = DataLoader(Indexed(32, fetch), None, num_workers=1, concurrency=4)
    assert (list(loader), loader.stats.restarts) == (list(range(32)), 1)


@pytest.mark.slow
@pytest.mark.parametrize("max_attempts", [1, 2, 3, 5, 15])
def test_attempts_and_waits_count_on_in_the_new_worker(max_attempts, tmp_path):
    fetch, calls = logged(tmp_path / "calls", lambda index: reset())
    events, options = [], {"max_attempts": max_attempts, "backoff": 2**-15}
    loader = DataLoader(Indexed(1, fetch), num_workers=1, on_event=events.append, **options)
    with pytest.raises(ConnectionResetError) as caught:
        list(loader)
    assert calls(0) == max_attempts and f"Gave up after {max_attempts} attempt" in notes(caught.value)
    retries = [event.message for event in events if event.kind == "retry"]
    assert len(retries) == max_attempts - 1
    for attempt, message in enumerate(retries, 1):
        assert f"attempt {attempt} of" in message
        announced = float(message.partition("again in ")[2].partition(" s")[0])
        longest = 2 ** (attempt - 16)
        assert round(0.75 * longest, 2) <= announced <= round(longest, 2)  # The message has two decimals.
    assert bool(loader.stats.restarts) == (max_attempts > 2)


@pytest.mark.slow
def test_a_skipped_sample_that_kills_the_client_takes_no_other_along(tmp_path):
    fetch, calls = logged(tmp_path / "calls", Fragile(Faults(None, {1: reset, 5: reset}, None)))
    loader = DataLoader(Indexed(8, fetch), 8, num_workers=1, on_error="skip", backoff=0)
    assert [batch.tolist() for batch in loader] == [[0, 2, 3, 4, 6, 7]]
    assert [(event.index, calls(event.index)) for event in loader.stats.failures] == [(1, 15), (5, 15)]


@pytest.mark.slow
def test_an_outage_is_waited_out_in_the_same_worker(store, tmp_path):
    store.fail(0, 503, times=14)
    refusals, closed = Faults(tmp_path, {1: reset}, times=14), free_ports(1)[0]

    def fetch(index):
        try:
            port = refusals(index)
        except ConnectionResetError:
            port = closed
        with urllib.request.urlopen(store.object_url(str(index), port)) as response:
            return response.read()

    loader = DataLoader(Indexed(2, fetch), None, num_workers=1, backoff=0)
    assert list(loader) == [payload(0), payload(1)]
    assert (loader.stats.retries, loader.stats.restarts) == (28, 0)


def test_a_missing_object_after_a_fault_is_raised_by_the_same_worker(store):
    store.fail("missing", 503)
    loader = DataLoader(Indexed(1, lambda index: urllib.request.urlopen(store.object_url("missing"))), num_workers=1)
    with pytest.raises(OSError, match="404"):
        list(loader)
    assert (loader.stats.retries, loader.stats.restarts) == (1, 0)


def test_a_dead_client_behind_a_live_one_is_replaced_too(store, tmp_path):
    client = Fragile(Faults(tmp_path, {2: reset}))
    dataset = Indexed(4, lambda index: urllib.request.urlopen(store.object_url(str(index))).close() or client(index))
    loader = DataLoader(dataset, None, num_workers=1, backoff=0)
    assert (list(loader), loader.stats.retries, loader.stats.restarts) == ([0, 1, 2, 3], 7, 1)


@pytest.mark.slow
@pytest.mark.parametrize("obstacle", ["queue", "state_dict", "polling", "max_restarts"])
def test_retries_stay_in_the_worker_if_a_new_one_could_do_harm(obstacle, tmp_path):
    faults, queue = Faults(tmp_path, {2: reset}, times=14), multiprocessing.SimpleQueue()
    for number in range(4):
        queue.put(number)

    def poll():
        urllib.request.urlopen(f"{server.url}/next").close()

    class Unsaved(Indexed):
        def state_dict(self):
            corrupt()

        def load_state_dict(self, state):
            pass

    dataset = {
        "queue": Indexed(4, lambda index: faults(index) or (queue.get(), os.getpid())),
        "state_dict": Unsaved(4, lambda index: faults(index) or (index, os.getpid())),
        "polling": Indexed(4, lambda index: faults(index) or poll() or (index, os.getpid())),
        "max_restarts": Indexed(4, lambda index: faults(index) or (index, os.getpid())),
    }[obstacle]
    loader = DataLoader(dataset, None, num_workers=1, backoff=0, max_restarts=3 * (obstacle != "max_restarts"))
    with SlowServer() as server:
        values, pids = zip(*loader, strict=True)
    assert (values, len(set(pids)), loader.stats.retries) == ((0, 1, 2, 3), 1, 14)


class Remembers:
    """Each sample depends on the earlier ones, through something that a new worker lacks at first."""

    def __init__(self, faults):
        self.faults, self.previous, self.tensor, self.array = faults, None, torch.zeros(1), np.zeros(1)

    def __len__(self):
        return 16


class MixesWithPrevious(Remembers):
    def __getitem__(self, index):
        self.faults(index)
        other, _ = self.previous or (torch.zeros(1), 0)
        self.previous = torch.full([1], index), index
        return other + index


class AddsToTensor(Remembers):
    def __getitem__(self, index):
        self.faults(index)
        return self.tensor.add_(index).clone()


class AddsToArray(Remembers):
    def __getitem__(self, index):
        self.faults(index)
        self.array += index
        return self.array.copy()


class ReadsOn(Remembers):
    file = None

    def __getitem__(self, index):
        self.faults(index)
        self.file = self.file or open(__file__, "rb")  # noqa: SIM115
        return self.file.read(1)


class IgnoresItsIndex(ReadsOn):
    def __getitem__(self, index):
        if self.file is None:
            self.file = open(__file__, "rb")  # noqa: SIM115
            self.file.seek(0)
        self.faults(self.file.tell())
        return self.file.read(1)


@pytest.mark.parametrize("dataset", [MixesWithPrevious, AddsToTensor, AddsToArray, ReadsOn, IgnoresItsIndex])
def test_a_dataset_that_remembers_earlier_samples_keeps_its_bits(dataset, tmp_path):
    loader = DataLoader(dataset(Faults(tmp_path, {10: reset}, times=4)), 4, num_workers=1, backoff=0)
    assert run(loader) == run(data.DataLoader(dataset(Faults()), 4, num_workers=1))
    assert loader.stats.retries == 4
