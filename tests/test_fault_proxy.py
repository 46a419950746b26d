import contextlib
import http.client
import multiprocessing
import os
import random
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time

import psutil
import pytest

from resilient_loader.testing import FaultProxy
from tests.support.services import free_ports
from tests.support.store import Store, payload


@pytest.fixture
def proxy(store):
    with FaultProxy(store.port) as proxy:
        yield proxy


def connect(proxy, store=None, timeout=30):
    if store is not None and store.tls:
        context = ssl.create_default_context(cafile=store.ca_file)
        return contextlib.closing(
            http.client.HTTPSConnection("127.0.0.1", proxy.port, timeout=timeout, context=context)
        )
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.port, timeout=timeout))


def ask(connection, key=0):
    connection.request("GET", f"/data/{key}")
    return connection.getresponse()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def failures(proxy, count):
    failed = []
    with connect(proxy) as connection:
        for index in range(count):
            try:
                assert ask(connection, index).read() == payload(index)
            except (OSError, http.client.HTTPException):
                failed.append(index)
                connection.close()
    return failed


@pytest.mark.parametrize("tls", [False, True])
def test_without_faults_one_connection_carries_everything(tls):
    sizes = [0, 1, 2048, 3_000_000]
    objects = {str(size): payload(size, size) for size in sizes}
    with Store(objects, tls=tls) as store, FaultProxy(store.port) as proxy, connect(proxy, store) as connection:
        assert {key: ask(connection, key).read() for key in objects} == objects
    assert (proxy.connections, proxy.faults) == (1, {})


def test_reset_is_a_reset_and_cut_is_an_orderly_close(proxy):
    proxy.fail_next("reset")
    proxy.fail_next("cut")
    with connect(proxy) as connection, pytest.raises(ConnectionResetError) as caught:
        ask(connection)
    assert caught.type is ConnectionResetError
    with connect(proxy) as connection, pytest.raises(http.client.RemoteDisconnected):
        ask(connection)
    assert proxy.faults == {"reset": 1, "cut": 1}


@pytest.mark.parametrize("size", [20, 500_000])
@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("fault", ["reset", "cut"])
def test_fault_in_the_body_lets_the_handshake_and_the_headers_through(fault, tls, size):
    with Store({"0": payload(0, size)}, tls=tls) as store, FaultProxy(store.port) as proxy:
        proxy.fail_next(fault, at="body")
        with connect(proxy, store) as connection:
            response = ask(connection)
            assert response.headers["Content-Length"] == str(size)
            with pytest.raises((OSError, http.client.IncompleteRead)):
                response.read()


def test_garble_changes_one_byte_of_a_plain_body(proxy):
    proxy.fail_next("garble", at="body")
    with connect(proxy) as connection:
        assert sum(a != b for a, b in zip(ask(connection).read(), payload(0), strict=True)) == 1
        assert ask(connection).read() == payload(0)


@pytest.mark.parametrize("at", ["start", "body"])
def test_garble_breaks_a_tls_record(tls_store, at):
    with FaultProxy(tls_store.port) as proxy, connect(proxy, tls_store) as connection:
        ask(connection).read()
        proxy.fail_next("garble", at=at)
        with pytest.raises(ssl.SSLError, match=r"(?i)bad.record.mac|record.layer.failure"):
            ask(connection).read()


@pytest.mark.parametrize("at", ["start", "body"])
@pytest.mark.parametrize("fault", ["stall", "delay"])
def test_held_response_holds_up_no_other(store, fault, at):
    with FaultProxy(store.port, delay_seconds=600) as proxy:
        proxy.fail_next(fault, at=at)
        with connect(proxy, timeout=0.3) as held:
            with pytest.raises(TimeoutError):
                ask(held).read()
            wait_until(lambda: proxy.faults)
            assert failures(proxy, 3) == []


def test_delayed_responses_arrive_whole(store):
    with FaultProxy(store.port, delay=1, delay_seconds=0.01) as proxy:
        assert failures(proxy, 6) == []
    assert (proxy.connections, proxy.faults) == (1, {"delay": 6})


@pytest.mark.slow
def test_seed_decides_which_responses_fail(store):
    def run(seed):
        with FaultProxy(store.port, reset=0.1, cut=0.1, at="start", seed=seed) as proxy:
            failed = failures(proxy, 200)
        assert proxy.faults.total() == len(failed)
        return failed

    state = random.getstate()
    failed = run(1)
    assert 20 < len(failed) < 60
    assert run(1) == failed != run(2)
    assert random.getstate() == state


def test_forced_faults_strike_as_often_as_asked(proxy):
    proxy.fail_next(times=3)
    assert failures(proxy, 6) == [0, 1, 2]


def test_outage_ends_old_connections_and_new_ones(proxy):
    with connect(proxy) as old:
        ask(old).read()
        proxy.start_outage()
        assert failures(proxy, 3) == [0, 1, 2]
        proxy.end_outage()
        with pytest.raises(ConnectionError):
            ask(old)
    assert failures(proxy, 3) == []


def test_server_that_is_down_shows_as_a_reset():
    with FaultProxy(*free_ports(1)) as proxy, connect(proxy) as connection, pytest.raises(ConnectionError):
        ask(connection)


def test_forked_child_keeps_neither_a_connection_nor_the_port_alive(store):
    child = multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True)
    try:
        with FaultProxy(store.port) as proxy, connect(proxy) as connection:
            ask(connection).read()
            child.start()
            proxy.fail_next("reset")
            with pytest.raises(ConnectionResetError):
                ask(connection)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", proxy.port))
    finally:
        child.kill()
        child.join()


def test_forked_child_can_neither_steer_nor_stop_the_proxy(proxy):
    def meddle():
        with pytest.raises(RuntimeError, match="only the process that started"):
            proxy.fail_next()
        proxy.__exit__(None, None, None)

    child = multiprocessing.get_context("fork").Process(target=meddle)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert failures(proxy, 1) == []


@pytest.mark.slow
def test_hundreds_of_connections_at_once_and_none_leaks(store):
    others = set(psutil.Process().children())
    with FaultProxy(store.port) as proxy:
        (process,) = set(psutil.Process().children()) - others
        idle = process.num_fds()
        proxy.fail_next("stall", times=20)
        with contextlib.ExitStack() as stack:
            for _ in range(20):
                stack.enter_context(connect(proxy)).request("GET", "/data/0")
            wait_until(lambda: proxy.faults["stall"] == 20)
            connections = [stack.enter_context(connect(proxy)) for _ in range(250)]
            for index, connection in enumerate(connections):
                connection.request("GET", f"/data/{index}")
            assert [connection.getresponse().read() for connection in connections] == list(map(payload, range(250)))
        assert proxy.connections == 270
        wait_until(lambda: process.num_fds() == idle)


def test_nothing_is_left_behind_or_printed(capfd):
    def holdings():
        return set(psutil.Process().children()), set(threading.enumerate()), set(os.listdir("/dev/fd"))

    before = holdings()
    with Store() as store, FaultProxy(store.port, reset=0.5, at="start") as proxy:
        failures(proxy, 20)
    assert all(now <= then for now, then in zip(holdings(), before, strict=True))
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_proxy_ends_with_its_killed_owner_though_a_fork_lives_on():
    script = """
import os, sys
from resilient_loader.testing import FaultProxy
with FaultProxy(int(sys.argv[1])) as proxy:
    if os.fork():
        print(proxy.port, flush=True)
    sys.stdin.read()
"""
    command = [sys.executable, "-c", script, str(*free_ports(1))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        port = int(owner.stdout.readline())
        owner.kill()

        def refused():
            with socket.socket() as sock:
                return sock.connect_ex(("127.0.0.1", port)) != 0

        wait_until(refused)


@pytest.mark.parametrize(
    ("options", "error", "name"),
    [
        ({"upstream_port": "127.0.0.1:80"}, TypeError, "upstream_port"),
        ({"upstream_port": 0}, ValueError, "upstream_port"),
        ({"reset": 5}, ValueError, "reset"),
        ({"cut": float("nan")}, ValueError, "cut"),
        ({"stall": True}, TypeError, "stall"),
        ({"reset": 0.6, "garble": 0.6}, ValueError, "the sum"),
        ({"at": "end"}, ValueError, "at"),
        ({"delay_seconds": -1}, ValueError, "delay_seconds"),
        ({"seed": None}, TypeError, "seed"),
    ],
)
def test_bad_option_is_named(options, error, name):
    with pytest.raises(error, match=f"^{name} "):
        FaultProxy(**{"upstream_port": 8000, **options})


def test_misuse_is_explained(proxy, store):
    with pytest.raises(ValueError, match="fault must be one of 'reset'"):
        proxy.fail_next("explode")
    with pytest.raises(RuntimeError, match="already running"), proxy:
        pass
    with pytest.raises(RuntimeError, match="with FaultProxy"):
        _ = FaultProxy(store.port).port
    with pytest.raises(RuntimeError, match="not running"):
        FaultProxy(store.port).fail_next()
