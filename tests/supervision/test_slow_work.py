"""What the watchdog tries on slow work takes no item from a queue, and repeats no side effect, even in C code.

The clock is scaled as in `test_hangs`.
"""

import asyncio
import ctypes
import fcntl
import os
import queue
import select
import signal
import socket
import threading
import time

import aiohttp
import httpx
import numpy as np
import pytest
import requests
import torch

from resilient_loader import DataLoader, options
from tests.support.faults import Indexed, run_script
from tests.support.slow_server import SlowServer
from tests.support.store import payload


@pytest.fixture
def limit(monkeypatch):
    monkeypatch.setattr(options, "AUTO_SECONDS", 2.0)
    return 2.0


async def get_by_aiohttp(url):
    async with aiohttp.ClientSession() as session, session.get(f"{url}/next") as response:
        return await response.read()


TAKERS = {
    "httpx": lambda url, index: httpx.get(f"{url}/next", timeout=None, verify=False).content,
    "aiohttp": lambda url, index: asyncio.run(get_by_aiohttp(url)),
    "and another request": lambda url, index: (requests.get(f"{url}/next"), requests.get(f"{url}/9{index}"))[0].content,
}


@pytest.mark.slow
@pytest.mark.parametrize("client", TAKERS)
def test_no_item_of_a_queue_behind_a_get_is_lost(client, caplog):
    with SlowServer({5: [4]}) as server:
        loader = DataLoader(Indexed(8, lambda index: TAKERS[client](server.url, index)), None, num_workers=1)
        assert list(loader) == list(map(payload, range(8)))
    assert not caplog.text


@pytest.mark.slow
def test_no_new_worker_takes_an_item_while_one_is_being_worked_on(limit):
    def take(index):
        item, until = requests.get(f"{server.url}/next").content, time.monotonic() + 2 * limit * (index == 2)
        while time.monotonic() < until:
            pass
        return item

    with SlowServer() as server:
        assert list(DataLoader(Indexed(4, take), None, num_workers=1)) == list(map(payload, range(4)))


@pytest.mark.slow
def test_cold_first_reads_among_threads_are_left_alone(caplog):
    with SlowServer({0: [5], 1: [5]}) as server:
        dataset = Indexed(4, lambda index: requests.get(f"{server.url}/{index}").content)
        assert len(list(DataLoader(dataset, 2, num_workers=1, concurrency=2))) == 2
    assert set(server.requests.values()) == {1} and not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("effect", ["shared tensor", "memmap", "connection"])
def test_nothing_that_c_code_has_done_is_repeated(effect, limit, tmp_path):
    counter, mapped = torch.zeros(()).share_memory_(), np.memmap(tmp_path / "counter", np.int64, "w+", shape=1)
    libc = ctypes.CDLL(None)

    def connect():
        address = bytes(ctypes.c_ushort(socket.AF_INET)) + listener.getsockname()[1].to_bytes(2, "big") + b"\x7f\0\0\1"
        libc.connect(libc.socket(socket.AF_INET, 1, 0), address + bytes(8), 16)

    def count_connections():
        return sum(listener.accept()[0].close() or 1 for _ in iter(lambda: select.select([listener], [], [], 0)[0], []))

    listener = socket.create_server(("127.0.0.1", 0))
    act, count = {
        "shared tensor": (lambda: counter.add_(1), counter.item),
        "memmap": (lambda: np.add(mapped, 1, out=mapped), mapped.item),
        "connection": (connect, count_connections),
    }[effect]
    dataset = Indexed(4, lambda index: [act(), time.sleep(1.5 * limit * (index == 2)), index][2])
    with listener:
        assert list(DataLoader(dataset, 4, num_workers=1, collate_fn=list)) == [[0, 1, 2, 3]]
        assert count() == 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_a_wait_for_what_a_polling_thread_receives_is_never_ended(kind, limit):
    ours, theirs = socket.socketpair()
    items, started = kind(), []

    def receive():
        while True:
            if select.select([theirs], [], [], 0.5)[0]:
                items.put(theirs.recv(1))

    def take(index):
        started[:] = started or [threading.Thread(target=receive, daemon=True).start()]
        return items.get()

    with ours, theirs:
        ours.send(b"a")
        threading.Timer(4 * limit, ours.send, [b"bcd"]).start()
        assert list(DataLoader(Indexed(2, take), 2, num_workers=1, collate_fn=list)) == [[b"a", b"b"]]


IN_A_PROCESS_GROUP = """
    import os, pathlib, torch.distributed
    from resilient_loader import DataLoader, options
    from tests.support.faults import Faults, Indexed
    from tests.support.services import free_ports

    def spin():
        while True:
            pass

    options.AUTO_SECONDS = 2.0
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_ports(1)[0]), GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("gloo", rank=0, world_size=1)
    faults = Faults(".", {2: spin})
    print(list(DataLoader(Indexed(4, lambda index: faults(index) or index), None, num_workers=1, timeout=40)))
"""


@pytest.mark.slow
def test_the_connection_of_a_process_group_is_not_taken_for_the_datasets(tmp_path):
    assert run_script(tmp_path, IN_A_PROCESS_GROUP)[0] == "[0, 1, 2, 3]\n"


@pytest.mark.slow
@pytest.mark.parametrize("claim", ["mkdir", "rename", "flock", "write from C"])
def test_a_new_worker_does_not_run_into_the_claim_of_a_slow_one(claim, limit, tmp_path):
    def fetch(index):
        if index == 2:
            {
                "mkdir": (tmp_path / "mine").mkdir,
                "rename": lambda: path.rename(tmp_path / "taken"),
                "flock": lambda: fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB),
                "write from C": lambda: os.write(log, b"x"),
            }[claim]()
            threading.Event().wait(1.5 * limit)
        return index

    (path := tmp_path / "item").write_text("1")
    log = os.open(path, os.O_WRONLY | os.O_APPEND)
    events = []
    assert list(DataLoader(Indexed(4, fetch), None, num_workers=1, on_event=events.append)) == [0, 1, 2, 3]
    os.close(log)
    assert ["It is not replaced" in event.message for event in events] == [True]


@pytest.mark.slow
def test_a_wait_that_a_timers_signal_ends_is_no_deadlock():
    def fetch(index):
        signal.signal(signal.SIGALRM, lambda *_: rung.set())
        signal.alarm(3)
        return rung.wait()

    rung = threading.Event()
    assert list(loader := DataLoader(Indexed(1, fetch), None, num_workers=1)) == [True] and not loader.stats.restarts
