"""A fact that the kernel does not report means the cautious choice. `make test-gvisor` runs these in a real sandbox."""

import ctypes
import fcntl
import os
import socket
import subprocess
import threading
import time

import pytest
import requests

from resilient_loader import DataLoader, options
from tests.recovery.test_effects import TENFOLD, asker, samples
from tests.support import sandbox
from tests.support.faults import Faults, Indexed, is_gone, reset, wait_for
from tests.support.peers import AnswerServer
from tests.support.slow_server import NEVER_FINISHES, TRICKLES, SlowServer
from tests.support.store import payload

LIMIT = 1.5  # stands for the default's minute


@pytest.fixture(autouse=True)
def facts_are_hidden(monkeypatch):
    monkeypatch.setattr(options, "AUTO_SECONDS", LIMIT)
    if not sandbox.IS_GVISOR:
        sandbox.hide_facts(monkeypatch)
    yield
    sandbox.forget_probes()


def load(fetch, length=4, workers=1, **args):
    args = {"multiprocessing_context": "fork", "timeout": 60, **args} if workers else args
    return DataLoader(Indexed(length, fetch), None, num_workers=workers, **args)


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_a_worker_shares_its_parents_flock_and_never_releases_it(mode, tmp_path):
    (path := tmp_path / "data").write_bytes(bytes(range(4)))

    def fetch(index):
        index or fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return file.seek(index), file.read(1)

    with open(path, mode, buffering=0) as file, open(path) as other:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert list(load(fetch)) == [[index, bytes([index])] for index in range(4)]
        with pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)


def test_a_worker_keeps_its_posix_lock(tmp_path):
    def count(index):
        fcntl.lockf(counter, fcntl.LOCK_EX)
        counter.seek(0)
        number = len(counter.read())
        time.sleep(0.05)  # room for the other worker
        counter.write(b"x")
        fcntl.lockf(counter, fcntl.LOCK_UN)
        return number

    with open(tmp_path / "counter", "w+b", buffering=0) as counter:
        assert sorted(load(count, 8, workers=2)) == list(range(8))


@pytest.mark.parametrize(("leaked", "restarts"), [(0, 0), (60_000_000, 1)])
def test_only_a_workers_own_memory_counts_against_its_limit(leaked, restarts):
    inherited, leak = b"x" * 200_000_000, []
    loader = load(lambda index: leak.append(b"x" * leaked) or len(inherited), 3, max_worker_memory=100e6)
    assert (len(list(loader)), bool(loader.stats.restarts)) == (3, restarts)


def test_the_parents_free_heap_does_not_hide_a_workers_leak():
    blocks, leak = [b"x" * 50_000 for _ in range(4000)], []
    blocks = blocks[::100]  # The rest stays resident, between these.
    loader = load(lambda index: leak.append(b"x" * 60_000_000) or len(blocks), 3, max_worker_memory=100e6)
    assert len(list(loader)) == 3 and loader.stats.restarts


@pytest.mark.slow
def test_a_program_that_a_worker_left_in_the_background_ends():
    (pid,) = load(lambda _: int(subprocess.getoutput("sleep 60 >/dev/null 2>&1 & echo $!")), 1)
    wait_for(lambda: is_gone(pid), 10)


def test_a_late_answer_is_not_read_by_the_next_question(tmp_path):
    with AnswerServer(late={5: 0}) as server:
        assert samples(asker(server, between=Faults(tmp_path, {5: reset})), 1) == TENFOLD
        assert server.connections == 2


def holds_the_gil(url):
    def read(index):
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
            connection.sendall(b"GET /%d HTTP/1.0\r\n\r\n" % index)
            piece, answer = ctypes.create_string_buffer(1 << 16), b""
            while size := ctypes.PyDLL(None).recv(connection.fileno(), piece, len(piece), 0):
                answer += piece.raw[: max(size, 0)]  # The signal that asks for the stack may interrupt the call.
            return answer.partition(b"\r\n\r\n")[2]

    return read


def by_requests(url):
    return lambda index: requests.get(f"{url}/{index}").content


@pytest.mark.slow
@pytest.mark.parametrize(("reader", "delay"), [(by_requests, TRICKLES), (holds_the_gil, 3 * LIMIT)])
def test_a_slow_download_is_left_alone(reader, delay):
    with SlowServer({1: [delay] * 9}) as server:
        loader = load(reader(server.url), 2)
        assert list(loader) == [payload(0), payload(1)]
    assert (loader.stats.retries, loader.stats.restarts) == (0, 0)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_silent_download_is_mended(workers):
    with SlowServer({2: [NEVER_FINISHES]}) as server:
        loader = load(by_requests(server.url), workers=workers)
        assert list(loader) == list(map(payload, range(4)))


@pytest.mark.slow
@pytest.mark.parametrize("hides_own_waits", [True, False], ids=["gVisor", "Yama"])
def test_a_wait_on_a_pipe_is_left_alone(hides_own_waits, tmp_path, monkeypatch, caplog):
    if not hides_own_waits:
        monkeypatch.undo()
        monkeypatch.setattr(options, "AUTO_SECONDS", LIMIT)
        sandbox.hide_waits_of_children(monkeypatch)
    os.mkfifo(path := tmp_path / "fifo")

    def fetch(index):
        with open(path, "r+b", buffering=0) as pipe:
            return pipe.read(1)

    threading.Timer(3 * LIMIT, path.write_bytes, [b"x"]).start()
    loader = load(fetch, 1)
    assert (list(loader), loader.stats.restarts) == ([b"x"], 0)
    assert "it waits for another program" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("is_connected", [False, True])
def test_a_deadlock_ends(is_connected, tmp_path):
    faults, session = Faults(tmp_path, {2: threading.Event().wait}), requests.Session()

    def fetch(index):
        body = (
            session.get(f"{server.url}/{index}", headers={"Range": "bytes=0-"}).content
            if is_connected
            else payload(index)
        )
        return faults(index) or body

    with SlowServer() as server:
        loader = load(fetch)
        assert (list(loader), loader.stats.restarts) == (list(map(payload, range(4))), 1)
