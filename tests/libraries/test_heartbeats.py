"""A real client's own threads hide no deadlock, and a wait for what they receive is not taken for one."""

import functools
import threading

import paramiko
import pymongo
import pytest
import redis
import zmq

from resilient_loader import DataLoader, options
from tests.support.faults import Faults, Indexed

LIMIT = 4.0  # It stands for the default's minute.


@pytest.fixture(autouse=True)
def scaled_clock(monkeypatch):
    monkeypatch.setattr(options, "AUTO_SECONDS", LIMIT)


def connect_by_ssh(port):
    transport = paramiko.Transport(("127.0.0.1", port))
    transport.connect(username="dummy", password="dummy")
    transport.set_keepalive(2)
    return transport


def connect_to_mongo(port):
    client = pymongo.MongoClient("127.0.0.1", port, heartbeatFrequencyMS=500)
    client.admin.command("ping")
    return client


def subscribe(server, handler, pause):
    subscription = redis.Redis.from_url(server.url(), health_check_interval=1, socket_timeout=None).pubsub()
    subscription.subscribe(news=handler)
    return subscription.run_in_thread(sleep_time=pause, daemon=True)


def wait_for_an_event():
    threading.Event().wait()


def lock_twice(lock=threading.Lock()):  # noqa: B008
    with lock, lock:
        pass


def check_deadlock_is_ended(connect, hang, folder):
    client, faults = functools.cache(connect), Faults(folder, {2: hang})
    loader = DataLoader(Indexed(4, lambda index: (client(), faults(index), index)[2]), None, num_workers=1, timeout=30)
    assert (list(loader), loader.stats.restarts) == ([0, 1, 2, 3], 1)


def check_no_item_is_lost(take, give):
    """A replacement would lose the first item, which has been taken but not delivered."""
    give(b"a")
    threading.Timer(3 * LIMIT, lambda: [give(item) for item in (b"b", b"c", b"d")]).start()
    assert list(DataLoader(Indexed(2, lambda index: take()), 2, num_workers=1, collate_fn=list)) == [[b"a", b"b"]]


def test_a_pause_in_a_redis_list_loses_no_item(redis_server):
    client = redis.Redis.from_url(redis_server.url(), socket_timeout=None)
    client.delete("items")
    check_no_item_is_lost(lambda: client.blpop("items")[1], lambda item: client.rpush("items", item))


def test_a_pause_in_a_zmq_pipeline_loses_no_item():
    @functools.cache
    def receiver():
        connection = zmq.Context().socket(zmq.PULL)
        connection.connect(f"tcp://127.0.0.1:{port}")
        return connection

    with zmq.Context() as context, context.socket(zmq.PUSH) as sender:
        sender.linger, port = 0, sender.bind_to_random_port("tcp://127.0.0.1")
        turn = threading.Lock()

        def send(item):
            with turn:
                sender.send(item)

        def give(item):
            thread = threading.Thread(target=send, args=(item,), daemon=True)
            thread.start()
            thread.join(0.1)  # The first blocks until the worker has connected.

        check_no_item_is_lost(lambda: receiver().recv(), give)
