"""Forked workers get their own offsets and connections, and what must stay shared does."""

import contextlib
import errno
import fcntl
import functools
import logging
import logging.handlers
import os
import pickle
import signal
import socket
import socketserver
import struct
import subprocess
import tempfile
import threading
import time
import urllib.request
from multiprocessing.managers import SyncManager

import pytest
import torch

from resilient_loader import DataLoader
from resilient_loader.errors import ResourceError
from resilient_loader.supervision import launcher_selector
from tests.support.faults import Faults, Indexed, kill, wait_for
from tests.support.store import payload

COUNT, SIZE = 120, 9000
RECORDS = [payload(index, SIZE) for index in range(COUNT)]


def fetch_all(count, fetch, workers=3, **args):
    return list(DataLoader(Indexed(count, fetch), None, num_workers=workers, **args))


def read_record(file, index):
    file.seek(index * SIZE)
    time.sleep(0.001)  # room for another worker to move a shared offset
    return file.read(SIZE)


@pytest.fixture
def records(tmp_path):
    (tmp_path / "records").write_bytes(b"".join(RECORDS))
    return tmp_path / "records"


@pytest.mark.parametrize("mode", ["rb", "r+b", "a+b"])
def test_each_worker_has_its_own_offset(records, mode, tmp_path):
    faults = Faults(tmp_path, {50: kill})
    with open(records, mode) as file:
        records.unlink()
        file.seek(SIZE)
        assert fetch_all(COUNT, lambda index: faults(index) or read_record(file, index)) == RECORDS
        assert file.read(SIZE) == RECORDS[1]


def test_without_isolation_the_same_job_gets_wrong_bytes(records):
    with open(records, "rb") as file:
        assert fetch_all(COUNT, lambda index: read_record(file, index), isolate=False) != RECORDS


def test_a_descriptor_that_no_python_object_holds_is_isolated(records):
    fd = os.open(records, os.O_RDONLY)
    os.lseek(fd, SIZE, os.SEEK_SET)
    try:
        assert fetch_all(3, lambda index: os.read(fd, SIZE)) == [RECORDS[1]] * 3
    finally:
        os.close(fd)


def test_a_file_in_keep_shared_has_one_offset(records):
    with open(records, "rb", buffering=0) as file:
        assert sorted(fetch_all(6, lambda index: file.read(SIZE), keep_shared=[file])) == sorted(RECORDS[:6])


def test_a_log_keeps_every_line(tmp_path, caplog):
    with open(tmp_path / "log", "w+", buffering=1) as log:
        log.write("-2\n")
        fetch_all(100, lambda i: log.write(f"{i}\n") if i % 10 else subprocess.call(["echo", str(i)], stdout=log))
        log.write("-1\n")
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(-2, 100))
    assert not caplog.messages


def test_a_write_to_a_file_that_workers_read_is_reported(caplog):
    with tempfile.TemporaryFile() as cache:
        fetch_all(9, lambda index: (cache.seek(index), cache.write(bytes([index])), cache.flush()))
        assert os.pread(cache.fileno(), 9, 0) == bytes(range(9))
    assert len(caplog.messages) == 1 and "<cache>" in caplog.text


def test_a_worker_can_take_its_parents_flock_and_still_read_safely(records):
    with open(records, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert fetch_all(3, lambda index: fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB) or index) == [0, 1, 2]
        assert fetch_all(COUNT, lambda index: read_record(file, index)) == RECORDS


@pytest.mark.slow
def test_workers_start_while_another_thread_churns_descriptors():
    done = threading.Event()

    def churn():
        while not done.is_set():
            with open(__file__), socket.socket():
                [os.close(end) for end in os.pipe()]

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        assert all(fetch_all(4, int, workers=2) == [0, 1, 2, 3] for _ in range(8))
    finally:
        done.set()
        thread.join()


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            self.wfile.write(line)


def serve(handler):
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    return server


@pytest.fixture
def connection():
    with serve(Echo) as server, socket.create_connection(server.server_address) as client:
        assert ask(client, 1) == 1
        yield client
        server.shutdown()


def ask(connection, number):
    connection.sendall(b"%d\n" % number)
    return int(connection.recv(100))


@pytest.mark.parametrize("sigpipe", [signal.SIG_IGN, signal.SIG_DFL])
def test_a_bare_connection_gets_a_quick_error_with_the_remedy(connection, sigpipe):
    previous = signal.signal(signal.SIGPIPE, sigpipe)
    loader = DataLoader(Indexed(1, lambda index: ask(connection, index)), num_workers=1)
    try:
        with pytest.raises(ResourceError, match=r"<connection>.*per_worker.*keep_shared"):
            list(loader)
    finally:
        signal.signal(signal.SIGPIPE, previous)
    assert (loader.stats.retries, loader.stats.restarts) == (1, 0)
    assert ask(connection, 5) == 5


def test_reading_a_cut_connection_is_an_error_and_not_the_end_of_the_data(connection):
    with pytest.raises(ResourceError):
        fetch_all(1, lambda index: connection.recv(10), workers=1)


@pytest.mark.parametrize("name", [lambda end: end, lambda end: ("localhost", end.getpeername()[1])])
def test_a_connection_in_keep_shared_is_left_alone(connection, name):
    assert fetch_all(5, lambda index: ask(connection, index), workers=1, keep_shared=[name(connection)]) == [*range(5)]


def test_a_socket_handler_loses_no_record():
    received = []

    class Collector(socketserver.StreamRequestHandler):
        def handle(self):
            while header := self.rfile.read(4):
                received.append(pickle.loads(self.rfile.read(*struct.unpack(">L", header)))["msg"])

    logger = logging.Logger("remote")
    with serve(Collector) as server:
        logger.addHandler(handler := logging.handlers.SocketHandler(*server.server_address))
        logger.warning("-1")
        fetch_all(20, lambda index: logger.warning(str(index)))
        wait_for(lambda: len(received) == 21)
        handler.close()
        server.shutdown()
    assert sorted(map(int, received)) == list(range(-1, 20))


def test_a_manager_over_tcp_and_a_distributed_store_keep_working():
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    store.set("key", "7")
    with SyncManager(address=("127.0.0.1", 0)) as manager:
        shared = manager.dict({0: 1, 1: 2})
        assert shared[0] == 1
        assert fetch_all(2, lambda index: shared[index] * int(store.get("key")), workers=1) == [7, 14]


LOCK = threading.Lock()


@pytest.mark.slow
def test_a_lock_that_the_training_loop_holds_is_named(monkeypatch):
    monkeypatch.setattr(launcher_selector, "_LOCK_SECONDS", 0.1)

    def fetch(index):
        with LOCK:
            return index

    with LOCK, pytest.raises(ResourceError, match="LOCK has been held"):
        fetch_all(4, fetch, timeout=20)


def test_a_dataset_that_hides_the_error_of_a_cut_connection_gets_a_warning(connection, caplog):
    def fetch(index):
        try:
            return ask(connection, index)
        except OSError:
            return -1

    assert fetch_all(4, fetch, workers=1) == [-1] * 4
    assert len(caplog.records) == 1 and "<connection>" in caplog.text and "per_worker" in caplog.text


def test_another_broken_pipe_is_not_blamed_on_a_connection_that_was_cut(connection, tmp_path, caplog):
    def break_a_pipe():
        ours, theirs = socket.socketpair()
        theirs.close()
        with ours:
            ours.send(b"x")

    dataset = Indexed(2, Faults(tmp_path, {1: break_a_pipe}, times=3))
    dataset.unused = connection
    loader = DataLoader(dataset, None, num_workers=1, backoff=0)
    assert (list(loader), loader.stats.retries) == ([None, None], 3)


@pytest.mark.parametrize(("lock", "workers"), [(fcntl.flock, 1), (fcntl.lockf, 2)])
def test_a_worker_that_locks_a_file_keeps_its_lock(lock, workers, tmp_path):
    with open(tmp_path / "counter", "w+b", buffering=0) as counter:

        def count(index):
            lock(counter, fcntl.LOCK_EX)
            counter.seek(0)
            number = len(counter.read())
            time.sleep(0.02)
            counter.write(b"x")
            lock(counter, fcntl.LOCK_UN)
            return number

        assert sorted(fetch_all(8, count, workers=workers, timeout=20)) == list(range(8))


@pytest.mark.slow
@pytest.mark.parametrize("make_lock", [threading.Lock, threading.RLock])
@pytest.mark.parametrize("finishes", [True, False])
def test_what_a_held_lock_guards_is_waited_for_or_reported(make_lock, finishes, monkeypatch):
    lock, index, taken, done = make_lock(), [], threading.Event(), threading.Event()
    monkeypatch.setattr(launcher_selector, "_LOCK_SECONDS", 30 if finishes else 0.1)

    def build():
        with lock:
            taken.set()
            done.wait(0.5 if finishes else 30)
            index.append("built")

    def fetch(_):
        with lock:
            return len(index)

    threading.Thread(target=build).start()
    taken.wait()
    with contextlib.nullcontext() if finishes else pytest.raises(ResourceError, match="<lock> has been held"):
        assert fetch_all(2, fetch) == [1, 1]
    done.set()


@pytest.mark.slow
@pytest.mark.parametrize(("lock", "kind"), [(fcntl.flock, fcntl.LOCK_EX), (fcntl.lockf, fcntl.LOCK_SH)])
def test_a_lock_that_excludes_no_other_worker_does_not_keep_a_file_shared(lock, kind, records):
    with open(records, "r+b", buffering=0) as file:

        def fetch(index):
            lock(file, kind)
            file.seek(index * SIZE)
            time.sleep(0.001)
            record = file.read(SIZE)
            lock(file, fcntl.LOCK_UN)
            return record

        assert fetch_all(COUNT, fetch, timeout=20) == RECORDS


def test_a_response_that_the_parent_was_reading_gets_the_remedy(store):
    with urllib.request.urlopen(f"{store.url()}/data/0") as response:
        dataset = Indexed(1, lambda index: response.fp.raw.read(1))
        with pytest.raises(ResourceError, match="per_worker"):
            list(DataLoader(dataset, num_workers=1))


@pytest.mark.slow
def test_a_connection_in_keep_shared_reaches_a_spawned_worker(connection):
    options = {"keep_shared": [connection], "multiprocessing_context": "spawn"}
    assert fetch_all(3, functools.partial(ask, connection), workers=1, **options) == [0, 1, 2]


def test_a_lost_mount_is_not_blamed_on_a_connection_that_was_cut(connection, tmp_path):
    def lose_the_mount():
        raise OSError(errno.ENOTCONN, "Transport endpoint is not connected", "bucket/0.jpg")

    assert fetch_all(1, Faults(tmp_path, {0: lose_the_mount}, times=3), workers=1, backoff=0) == [None]


def test_a_file_in_keep_shared_is_refused_where_it_cannot_be_shared(records):
    with open(records, "rb") as file, pytest.raises(ResourceError, match="only forks can share"):
        fetch_all(1, file.read, keep_shared=[file], multiprocessing_context="spawn")
