"""What reaches another interpreter. Where the process makes no difference, the pickle is loaded in this one."""

import contextlib
import datetime
import functools
import gc
import mmap
import multiprocessing
import os
import pickle
import random
import socket
import sqlite3
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import types
import zipfile

import botocore.credentials
import botocore.session
import h5py
import numpy as np
import pytest
import redis
import sqlalchemy
import torch
import trustme
import truststore

from resilient_loader.errors import ResourceError
from resilient_loader.resources.pickled_objects import PickledObjects, PickledPerProcess, unpack
from tests.support.handles import hdf5_in, lmdb_in, table_in
from tests.support.store import payload


def unpickled(pickled):
    return unpack(pickled.payload, [os.dup(fd) for fd in pickled.descriptors])["dataset"]


def round_trip(obj, main_by_value=True):
    with contextlib.closing(PickledObjects({"dataset": obj}, main_by_value=main_by_value)) as pickled:
        return unpickled(pickled)


def uncommitted(path):
    connection = table_in(path)
    connection.execute("delete from t")
    return connection


def with_function(path):
    connection = table_in(path)
    connection.create_function("lower", 1, str.casefold)
    return connection


def with_temporary_table(path):
    connection = table_in(path)
    connection.execute("create temp table t (id)")
    return connection


def with_listener(path):
    table_in(path).close()
    engine = sqlalchemy.create_engine(f"sqlite:///{path}")
    sqlalchemy.event.listen(engine, "connect", lambda *args: None)
    return engine


def with_client_certificate(path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trustme.CA().issue_cert("client.test").configure_cert(context)
    return context


def connected_socket(path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        server.accept()[0].close()
    return client


REFUSED = {
    "generator": lambda path: (n for n in range(3)),
    "open for writing": lambda path: path.open("w"),
    "HDF5 then admits": lambda path: h5py.File(path, "w"),
    "uncommitted": uncommitted,
    "lower": with_function,
    "temporary tables": with_temporary_table,
    "listeners": with_listener,
    "in memory": lambda path: sqlalchemy.create_engine("sqlite://"),
    "client certificate": with_client_certificate,
    "live connection": connected_socket,
    "anonymous shared memory": lambda path: mmap.mmap(-1, 16),
    "only a fork can share": lambda path: np.frombuffer(mmap.mmap(-1, 16)),
    "fork start method": lambda path: multiprocessing.get_context("fork").Value("i"),
    "hold the environment": lambda path: lmdb_in(path).begin(),
    "one process only": lambda path: threading.Thread(),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_travel_is_named_with_its_reason_and_the_remedy(reason, tmp_path):
    dataset = types.SimpleNamespace(fine=[1], reader=types.SimpleNamespace(conn=REFUSED[reason](tmp_path / "data")))
    with pytest.raises(ResourceError, match=rf"(?s)^dataset\.reader\.conn\S* \(.+\) .*{reason}.*per_worker"):
        round_trip(dataset)


def test_descriptors_are_released_by_close_and_by_failure():
    gc.collect()  # earlier tests' files must not be closed in the meantime
    with tempfile.TemporaryFile() as file:
        before = sorted(os.listdir("/dev/fd"))
        pickled = PickledObjects({"dataset": file}, main_by_value=False)
        assert [os.get_inheritable(fd) for fd in pickled.descriptors] == [False]
        unpickled(pickled).close()
        pickled.close()
        with pytest.raises(ResourceError):
            round_trip([file, (n for n in ())])
        assert sorted(os.listdir("/dev/fd")) == before


def test_sockets_that_are_meant_to_be_shared_travel():
    ours, theirs = socket.socketpair()
    round_trip(theirs).sendall(b"x")
    assert ours.recv(1) == b"x"
    kept = connected_socket(None)
    pickled = PickledObjects({"dataset": kept}, main_by_value=False, keep_shared=[kept])
    assert unpickled(pickled).getsockname() == kept.getsockname()


def test_roots_stay_aliased():
    dataset = types.SimpleNamespace(lock=threading.Lock())
    pickled = PickledObjects({"dataset": dataset, "hook": lambda: dataset}, main_by_value=False)
    roots = unpack(pickled.payload, [])
    assert roots["hook"]() is roots["dataset"] is not dataset


class Reopening(zipfile.ZipFile):
    def __reduce__(self):
        return str, ("the user's way",)


def test_users_own_pickling_wins(tmp_path):
    assert round_trip(Reopening(tmp_path / "a.zip", "w")) == "the user's way"


def test_each_copy_of_a_temporary_file_has_its_own_offset_and_cannot_write():
    with tempfile.TemporaryFile() as file:
        file.write(payload(0, 50_000))
        file.seek(3)
        pickled = PickledObjects({"dataset": file}, main_by_value=False)
        first, second = unpickled(pickled), unpickled(pickled)
        assert first.read() == second.read() == file.read() == payload(0, 50_000)[3:]
        with pytest.raises(OSError, match="write"):
            first.write(b"lost")


def test_file_replaced_after_pickling_is_noticed(tmp_path):
    (tmp_path / "a").write_text("old")
    with (tmp_path / "a").open() as file:
        pickled = PickledObjects({"dataset": file}, main_by_value=False)
        (tmp_path / "b").write_text("new")
        (tmp_path / "b").replace(tmp_path / "a")
        with pytest.raises(ResourceError, match="replaced"):
            unpickled(pickled)
        assert round_trip(file).read() == "old"


@pytest.mark.parametrize("newline", [None, "", "\n", "\r\n"])
def test_text_file_keeps_its_position_encoding_and_newlines(newline, tmp_path):
    (tmp_path / "a").write_bytes("head\r\né\rb\nc\r\n".encode("utf-16"))
    with (tmp_path / "a").open(encoding="utf-16", newline=newline) as file:
        file.readline()
        assert round_trip(file).readlines() == file.readlines()


@pytest.mark.parametrize("detect_types", [0, sqlite3.PARSE_DECLTYPES, sqlite3.PARSE_COLNAMES])
def test_sqlite_keeps_its_conversions_and_attached_databases(detect_types, tmp_path, monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "WORD", bytes.upper)
    connection = sqlite3.connect(tmp_path / "a", detect_types=detect_types)
    connection.executescript(
        f"attach '{tmp_path / 'b'}' as b; create table t (x); create table b.u (w word); insert into u values ('a')"
    )
    query = """select w, 'b' as "v [word]" from u"""
    assert round_trip(connection).execute(query).fetchall() == connection.execute(query).fetchall()


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs Connection.serialize")
def test_sqlite_in_memory_is_copied():
    assert round_trip(table_in(":memory:")).execute("select body from t where id = 7").fetchone() == (payload(7),)


def test_closed_handles_arrive_closed(tmp_path):
    with (tmp_path / "a").open("w") as file, hdf5_in(tmp_path / "b") as hdf5, mmap.mmap(-1, 1) as memory:
        pass
    file, hdf5, memory = round_trip((file, hdf5, memory))
    assert file.closed and not hdf5 and memory.closed


SHARED = {
    "memmap": lambda path: np.memmap(path, np.int32, "w+", shape=(2000,))[1500::2],
    "view of a memmap": lambda path: np.asarray(np.memmap(path, np.int32, "w+", shape=(4,))),
    "memmap of a deleted file": lambda path: (np.memmap(path, np.int32, "w+", shape=(4,)), path.unlink())[0],
    "RawArray": lambda path: multiprocessing.RawArray("i", 4),
    "view of a RawArray": lambda path: np.frombuffer(multiprocessing.RawArray("i", 4), np.int32)[1:],
    "Array": lambda path: multiprocessing.get_context("spawn").Array("i", 4),
    "view of a shared tensor": lambda path: torch.zeros(4).share_memory_()[1:].numpy()[1:],
}


@pytest.mark.parametrize("name", SHARED)
def test_shared_memory_stays_shared(name, tmp_path):
    original = SHARED[name](tmp_path / "data")
    copy = round_trip(original)
    original[1] = 7
    assert type(copy) is type(original) and list(copy[:2]) == [0, 7]


def test_memmap_is_found_by_name_where_there_is_no_proc(tmp_path, monkeypatch):
    monkeypatch.setattr("resilient_loader.resources.adapters.shared_memory._MAPS", str(tmp_path / "none"))
    original = np.memmap(tmp_path / "a", np.int32, "w+", offset=5000, shape=(8,))[2:]
    copy = round_trip(original)
    original[1] = 7
    assert list(copy[:2]) == [0, 7]


def test_private_changes_to_a_memmap_travel(tmp_path):
    (tmp_path / "a").write_bytes(bytes(4))
    original = np.memmap(tmp_path / "a", mode="c")
    original[1] = 7
    assert list(round_trip(original)) == [0, 7, 0, 0]


@pytest.mark.parametrize("make", [ssl.SSLContext, truststore.SSLContext])
def test_ssl_context_verifies_as_before(make):
    context = make(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=trustme.CA().cert_pem.bytes().decode())
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.set_ciphers("ECDHE+AESGCM")

    def settings(context):
        inner = getattr(context, "_ctx", context)
        names = ("verify_mode", "check_hostname", "verify_flags", "minimum_version", "options", "security_level")
        return [type(context), inner.get_ca_certs(), inner.get_ciphers(), *(getattr(inner, name) for name in names)]

    assert settings(round_trip(context)) == settings(context)


def test_boto3_client_keeps_its_settings_and_handlers_and_its_credentials_refresh(tls_store, tmp_path):
    def refresh():
        expiry = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=1)
        key = (tmp_path / "key").read_text()
        return {"access_key": key, "secret_key": "dummy", "token": "dummy", "expiry_time": expiry.isoformat()}

    (tmp_path / "key").write_text("first")
    session = botocore.session.get_session()
    session._credentials = botocore.credentials.RefreshableCredentials.create_from_metadata(refresh(), refresh, "test")
    config = tls_store.client(read_timeout=7).meta.config
    client = session.create_client("s3", endpoint_url=tls_store.url(), verify=tls_store.ca_file, config=config)
    client.meta.events.register("provide-client-params.s3.GetObject", lambda params, **_: params.update(Key="5"))
    copy = round_trip(client)
    (tmp_path / "key").write_text("second")
    assert "second" in copy.generate_presigned_url("head_bucket", {"Bucket": "data"})
    assert copy.get_object(Bucket="data")["Body"].read() == payload(5)
    assert copy.meta.config.read_timeout == 7


def test_unsigned_boto3_client_stays_unsigned(store):
    copy = round_trip(store.client(signature_version=botocore.UNSIGNED))
    assert "?" not in copy.generate_presigned_url("head_bucket", {"Bucket": "data"})


def test_database_clients_keep_their_options():
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://dummy:dummy@127.0.0.1/none",
        pool_size=3,
        json_deserializer=str,
        isolation_level="AUTOCOMMIT",
    )
    client = redis.Redis(host="127.0.0.1", db=3)
    engine_copy, client_copy = round_trip((engine, client))
    assert (engine_copy.url, engine_copy.pool.size(), engine_copy.dialect._json_deserializer) == (engine.url, 3, str)
    assert engine_copy.dialect._on_connect_isolation_level == "AUTOCOMMIT"
    for option in ("db", "socket_keepalive_options"):
        assert client_copy.get_connection_kwargs()[option] == client.get_connection_kwargs()[option]


def test_functions_of_the_global_generators_still_draw_from_them():
    state = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    draws = round_trip((random.random, random.uniform, np.random.rand))
    assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == state
    assert [draw.__self__ for draw in draws] == [random.random.__self__] * 2 + [np.random.rand.__self__]


def test_cached_local_function_travels():
    @functools.cache
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    assert round_trip(factorial)(5) == 120


def test_pickling_per_process_gives_the_objects():
    assert pickle.loads(pickle.dumps(PickledPerProcess({"dataset": lambda: 7}, main_by_value=False)))["dataset"]() == 7


@pytest.mark.slow
def test_many_strings_pickle_about_as_fast_as_plain_pickle():
    dataset = types.SimpleNamespace(names=[str(n) for n in range(1_000_000)])

    def seconds(pack):
        start = time.process_time()
        pack()
        return time.process_time() - start

    plain = min(seconds(lambda: pickle.dumps(dataset)) for _ in range(3))
    assert min(seconds(lambda: PickledObjects({"dataset": dataset}, main_by_value=True)) for _ in range(3)) < 2 * plain


@pytest.mark.slow
@pytest.mark.parametrize("strategy", sorted(torch.multiprocessing.get_all_sharing_strategies()))
def test_one_pickle_serves_many_workers_with_shared_tensors_locks_and_queues(strategy):
    script = """if True:
        import multiprocessing, os, sys, torch
        from resilient_loader.resources.pickled_objects import PickledObjects, unpack

        torch.multiprocessing.set_sharing_strategy(sys.argv[1])
        spawn = multiprocessing.get_context("spawn")
        manager = multiprocessing.get_context("fork").Manager()
        held = dict(tensor=torch.zeros(1), value=spawn.Value("i"), queue=spawn.SimpleQueue(), list=manager.list())
        pickled = PickledObjects(held, main_by_value=False)
        for number in range(3):
            if not os.fork():
                torch.multiprocessing.reductions.shared_cache.clear()
                copy = unpack(pickled.payload, pickled.descriptors)
                copy["tensor"] += 1
                copy["value"].value += 1
                copy["queue"].put(number)
                copy["list"].append(number)
                del copy
                os._exit(0)
            assert os.wait()[1] == 0 and held["queue"].get() == number
        assert (held["tensor"].item(), held["value"].value, list(held["list"])) == (3, 3, [0, 1, 2])
    """
    subprocess.run([sys.executable, "-c", script, strategy], check=True, timeout=60)


class Private:
    def __init__(self):
        self.read = self.__read

    def __read(self):
        return 7


def test_method_that_goes_by_another_name_travels():
    assert round_trip(Private(), main_by_value=False).read() == 7


def test_parents_numpy_view_of_a_tensor_stays_valid():
    tensor = torch.arange(4)
    view = tensor.numpy()
    assert round_trip(tensor).tolist() == [0, 1, 2, 3]
    assert tensor.data_ptr() == view.ctypes.data


def test_many_views_of_one_mapping_take_one_descriptor(tmp_path):
    rows = list(np.memmap(tmp_path / "a", mode="w+", shape=(500, 4)))
    (tmp_path / "a").unlink()
    assert len(PickledObjects({"dataset": rows}, main_by_value=False).descriptors) == 1
