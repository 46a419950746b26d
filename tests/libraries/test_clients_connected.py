"""Clients that keep one connection: gRPC, MongoDB and SFTP. None of them runs in this process but paramiko."""

import functools
import os

import pytest

from resilient_loader import DataLoader, per_worker
from resilient_loader.testing import FaultProxy
from tests.libraries.servers import running
from tests.support.faults import Faults, Indexed, notes, reset, run_script
from tests.support.services import free_ports
from tests.support.store import payload


@pytest.fixture(scope="module")
def grpc_port():
    with running("grpc") as port:
        yield port


@pytest.fixture(scope="module")
def sftp_port():
    with running("sftp") as port:
        yield port


def refused_once(port, folder):
    """A function that gives `port`, but for its first call."""
    refusal, closed = Faults(folder, {0: reset}), free_ports(1)[0]

    def choose():
        try:
            return refusal(0) or port
        except ConnectionResetError:
            return closed

    return choose


def test_grpc_is_retried_while_it_is_unavailable(grpc_port, tmp_path):
    requests = [b"0", b"1 UNAVAILABLE", b"2 RESOURCE_EXHAUSTED", b"3 DEADLINE_EXCEEDED", b"4 PERMISSION_DENIED"]
    port = refused_once(grpc_port, tmp_path)

    def get(index):
        import grpc

        with grpc.insecure_channel(f"127.0.0.1:{port()}", options=[("grpc.enable_http_proxy", 0)]) as channel:
            return channel.unary_unary("/Store/Get")(requests[index])

    loader = DataLoader(Indexed(5, get), None, num_workers=1)
    batches = iter(loader)
    assert [next(batches) for _ in range(4)] == [payload(index) for index in range(4)]
    with pytest.raises(Exception, match="PERMISSION_DENIED"):
        next(batches)
    assert (loader.stats.retries, loader.stats.restarts) == (7, 0)


def test_an_inherited_grpc_channel_reconnects_or_points_to_per_worker(grpc_port, tmp_path, monkeypatch):
    script = """
        import sys
        import grpc
        from resilient_loader import DataLoader
        from tests.support.faults import Indexed, notes

        get = grpc.insecure_channel(sys.argv[1], options=[("grpc.enable_http_proxy", 0)]).unary_unary("/Store/Get")
        get(b"0")
        try:
            print(len(list(DataLoader(Indexed(4, lambda index: get(b"%d" % index)), num_workers=1, max_attempts=1))))
        except grpc.RpcError as error:
            print(notes(error))
    """
    assert run_script(tmp_path, script, f"127.0.0.1:{grpc_port}")[0] == "4\n"
    # These give the behaviour of releases that did not look after their channels in a fork.
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")
    monkeypatch.setenv(
        "GRPC_EXPERIMENTS", "-event_engine_client,-event_engine_for_all_other_endpoints,-pollset_alternative"
    )
    output, _ = run_script(tmp_path, script, f"127.0.0.1:{grpc_port}")
    assert "UNAVAILABLE" in output and "per_worker" in output


def test_pymongo_is_retried_without_a_server_or_a_primary(tmp_path):
    not_primary, network_timeout, unauthorized = 10107, 89, 13
    codes = [0, not_primary, network_timeout, unauthorized]

    @functools.cache
    def connect(port):
        import pymongo

        return pymongo.MongoClient("127.0.0.1", port, retryReads=False, serverSelectionTimeoutMS=1000).data.samples

    with running("mongo") as server_port:
        port, events = refused_once(server_port, tmp_path), []
        dataset = Indexed(4, lambda index: connect(port()).find_one({"index": index, "code": codes[index]})["content"])
        batches = iter(DataLoader(dataset, None, num_workers=1, on_event=events.append))
        assert [next(batches) for _ in range(3)] == [payload(index) for index in range(3)]
        with pytest.raises(Exception, match=f"'code': {unauthorized}"):
            next(batches)
    errors = {type(event.error).__name__ for event in events}
    assert errors == {"ServerSelectionTimeoutError", "NotPrimaryError", "OperationFailure"}
    assert {event.index for event in events} == {0, 1, 2}


def sftp(port):
    import paramiko

    transport = paramiko.Transport(("127.0.0.1", port))
    transport.connect(username="dummy", password="dummy")
    return transport.open_sftp_client()


def read(client, index):
    with client.open(str(index)) as file:
        return file.read()


def test_an_inherited_sftp_client_points_to_per_worker_which_cures_it(sftp_port):
    with sftp(sftp_port) as client:
        with pytest.raises(EOFError) as caught:
            list(DataLoader(Indexed(1, lambda index: read(client, index)), num_workers=1))
        assert "per_worker" in notes(caught.value) and "<client>" in notes(caught.value)
        assert read(client, 0) == payload(0)

        own = per_worker(lambda: sftp(sftp_port))
        batches = iter(DataLoader(Indexed(2, lambda index: read(own, [0, "missing"][index])), None, num_workers=2))
        assert next(batches) == payload(0)
        with pytest.raises(FileNotFoundError) as caught:
            next(batches)
        assert "per_worker" not in notes(caught.value)
        client.get_channel().get_transport().close()


def test_an_sftp_client_that_a_worker_built_and_lost_is_built_again(sftp_port):
    with FaultProxy(sftp_port) as proxy:
        port, connect = proxy.port, functools.cache(lambda pid: sftp(port))
        dataset = Indexed(8, lambda index: read(connect(os.getpid()), index))
        loader = DataLoader(dataset, None, num_workers=1, prefetch_factor=1, backoff=0.01)
        batches = iter(loader)
        samples = [next(batches)]
        proxy.fail_next("reset")
        assert [*samples, *batches] == [payload(index) for index in range(8)]
    assert loader.stats.restarts == 1
