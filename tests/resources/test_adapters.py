"""Renewing and widening pools in a live process, and resetting locks after a fork."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import sqlalchemy

from resilient_loader.resources.adapters import ADAPTERS, loaded_adapters
from resilient_loader.resources.object_graph import ObjectGraph
from tests.support.handles import KINDS, lmdb_in, table_in
from tests.support.store import payload

POOLS = ["requests_session", "urllib3_manager", "urllib3_pool", "httpx_client", "httpx2_client", "boto3_client"]


def apply(action, dataset, *args):
    for node in ObjectGraph({"dataset": dataset}).handles:
        if function := getattr(node.adapter, action):
            replacement = function(node.obj, *args)
            if action == "after_fork" and replacement is not None:
                node.replace(replacement)


def passes_in_a_fork(dataset, check):
    def child():
        apply("after_fork", dataset)
        assert check()

    apply("before_fork", dataset)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(10)
    process.kill()
    return process.exitcode == 0


def test_every_row_of_an_installed_library_names_a_class():
    for adapter in ADAPTERS:
        if adapter.module.partition(".")[0] not in ("psycopg2", "pymysql"):
            __import__(adapter.module)
            assert adapter in loaded_adapters().values(), (adapter.module, adapter.name)


@pytest.mark.parametrize("name", [*POOLS, "http_connection", "boto3_resource"])
def test_renewed_client_connects_anew_and_keeps_that_connection(name, tmp_path, tls_store):
    read = KINDS[name](tmp_path / "data", tls_store)
    read(1), read(1)
    apply("renew", read)
    assert read(1) == read(1) == payload(1)
    assert tls_store.connections_for(1) == [1, 1, 2, 2]


def gather_in(store, count):
    """Hold each request until `count` have arrived."""
    barrier, respond = threading.Barrier(count, timeout=20), store.respond
    store.respond = lambda request: (barrier.wait(), respond(request))[1]


@pytest.mark.parametrize("name", POOLS)
def test_renewal_spares_a_request_in_flight(name, tmp_path, tls_store):
    read, respond = KINDS[name](tmp_path / "data", tls_store), tls_store.respond
    tls_store.respond = lambda request: (apply("renew", read), respond(request))[1]
    assert read(1) == payload(1)
    assert len(tls_store.requests) == 1


@pytest.mark.parametrize("name", POOLS)
def test_widened_pool_keeps_a_connection_for_each_thread(name, tmp_path, store, tls_store):
    store = tls_store if name == "urllib3_pool" else store
    read, threads = KINDS[name](tmp_path / "data", store), 24
    apply("widen", read, threads)
    gather_in(store, threads)
    with ThreadPoolExecutor(threads) as executor:
        for _ in range(2):
            assert list(executor.map(read, range(threads))) == list(map(payload, range(threads)))
    assert len({request.connection for request in store.requests}) == threads


def test_widened_engine_keeps_a_connection_for_each_thread(tmp_path):
    table_in(tmp_path / "a").close()
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path / 'a'}", pool_size=1, max_overflow=0, pool_timeout=1)
    apply("widen", engine, 4)
    for connection in [engine.connect() for _ in range(4)]:
        connection.close()
    assert (engine.pool.checkedin(), engine.pool.checkedout()) == (4, 0)


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock, threading.Condition, threading.BoundedSemaphore])
def test_fork_frees_what_another_thread_held(make):
    lock = make()
    with ThreadPoolExecutor(1) as other:
        other.submit(lock.acquire).result()
        assert passes_in_a_fork((lock,), lambda: lock.acquire(blocking=False))
        assert not lock.acquire(blocking=False)


def test_fork_frees_the_lock_of_a_cookie_jar(store):
    session = requests.Session()
    with ThreadPoolExecutor(1) as other:
        other.submit(session.cookies._cookies_lock.acquire).result()
        assert passes_in_a_fork(session, lambda: session.get(store.object_url("1")).content == payload(1))


def test_fork_leaves_an_rlock_to_the_thread_that_owns_it():
    lock = threading.RLock()
    with lock:
        assert passes_in_a_fork(lock, lambda: lock.release() is None)


@pytest.mark.parametrize("named", [False, True])
def test_held_lmdb_transaction_and_sub_database_work_in_a_fork_and_in_the_parent(named, tmp_path):
    environment = lmdb_in(tmp_path / "a")
    database = environment.open_db(b"named") if named else None
    transaction = environment.begin(db=database)

    def check():
        with environment.begin(db=database) as new:
            return new.get(b"3") == transaction.get(b"3") == payload(3)

    assert passes_in_a_fork(check, check) and check()
