"""Errors are provoked with the real clients, on real sockets, wherever that can be done on loopback."""

import asyncio
import contextlib
import errno
import io
import os
import shutil
import socket
import ssl
import subprocess
import sys
import tarfile
import time
import urllib.request
from email.utils import formatdate

import aiohttp
import botocore
import fsspec
import httpx
import httpx2
import psycopg
import pytest
import redis
import requests
import smart_open
import smart_open.s3
import sqlalchemy
import trustme
import urllib3
from botocore.retries.standard import ThrottledRetryableChecker, TransientRetryableChecker
from packaging.version import Version
from PIL import Image

from examples.s3_endpoint import Response, s3_client
from resilient_loader.retry.causes import causes
from resilient_loader.retry.transient import is_expired_token, is_transient, retry_after
from resilient_loader.testing import FaultProxy
from tests.support.faults import CHECKOUT
from tests.support.services import free_ports
from tests.support.store import Store, payload


def with_urllib(url, ca_file, timeout):
    context = ssl.create_default_context(cafile=ca_file) if ca_file else None
    with urllib.request.urlopen(f"{url}/data/0", timeout=timeout, context=context) as response:
        return response.read()


def with_urllib3(url, ca_file, timeout):
    retries = urllib3.Retry(0, status_forcelist=range(400, 600))
    with urllib3.PoolManager(ca_certs=ca_file, timeout=timeout, retries=retries) as pool:
        return pool.request("GET", f"{url}/data/0").data


def with_requests(url, ca_file, timeout):
    response = requests.get(f"{url}/data/0", verify=ca_file or True, timeout=timeout)
    response.raise_for_status()
    return response.content


def with_httpx(url, ca_file, timeout, library=httpx):
    verify = ssl.create_default_context(cafile=ca_file) if ca_file else False
    return library.get(f"{url}/data/0", verify=verify, timeout=timeout).raise_for_status().content


def with_httpx2(url, ca_file, timeout):
    return with_httpx(url, ca_file, timeout, httpx2)


def with_aiohttp(url, ca_file, timeout):
    async def get():
        context = ssl.create_default_context(cafile=ca_file) if ca_file else True
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout), raise_for_status=True) as session,
            session.get(f"{url}/data/0", ssl=context) as response,
        ):
            return await response.read()

    return asyncio.run(get())


def with_boto3(url, ca_file, timeout):
    with contextlib.closing(s3_client(url, ca_file, read_timeout=timeout, connect_timeout=timeout)) as client:
        return client.get_object(Bucket="data", Key="0")["Body"].read()


CLIENTS = [with_urllib, with_urllib3, with_requests, with_httpx, with_httpx2, with_aiohttp, with_boto3]
each_client = pytest.mark.parametrize("get", CLIENTS)
PATIENT = 30


def raised_by(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return error
    pytest.fail("nothing was raised")


@pytest.fixture(scope="module")
def stores():
    with Store() as plain, Store(tls=True) as tls:
        yield {"plain": plain, "tls": tls}


@each_client
@pytest.mark.parametrize(
    ("scheme", "fault", "at"),
    [
        ("plain", "reset", "start"),
        ("plain", "cut", "start"),
        ("plain", "garble", "start"),
        ("plain", "reset", "body"),
        ("plain", "cut", "body"),
        ("plain", "stall", "start"),
        ("plain", "stall", "body"),
        ("tls", "cut", "start"),
        ("tls", "cut", "body"),
        ("tls", "garble", "body"),
    ],
)
def test_broken_connection_is_transient(stores, get, scheme, fault, at):
    store = stores[scheme]
    with FaultProxy(store.port, **{fault: 1}, at=at) as proxy:
        error = raised_by(get, store.url(proxy.port), store.ca_file, 0.25 if fault == "stall" else PATIENT)
    assert is_transient(error), list(causes(error))


@each_client
def test_refused_connection_is_transient(get):
    assert is_transient(raised_by(get, f"http://127.0.0.1:{free_ports(1)[0]}", None, PATIENT))


@each_client
def test_no_dns_answer_is_transient(get, monkeypatch):
    def no_answer(*args, **kwargs):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    monkeypatch.setattr(socket, "getaddrinfo", no_answer)
    assert is_transient(raised_by(get, f"http://localhost:{free_ports(1)[0]}", None, PATIENT))


@each_client
def test_status_decides(store, get):
    verdicts = {}
    for status in (400, 401, 403, 404, 408, 429, 500, 501, 502, 503, 504, 505, 522):
        store.script(0, Response(status))
        verdicts[status] = is_transient(raised_by(get, store.url(), None, PATIENT))
    assert [status for status in verdicts if verdicts[status]] == [408, 429, 500, 502, 503, 504, 522]


@each_client
@pytest.mark.parametrize("mistake", ["unknown authority", "wrong name", "missing CA file", "TLS to a plain port"])
def test_mistake_in_tls_setup_is_permanent(stores, get, mistake, tmp_path):
    url, ca_file = stores["tls"].url(), stores["tls"].ca_file
    if mistake == "wrong name":
        url = url.replace("127.0.0.1", "localhost")
    elif mistake == "TLS to a plain port":
        url = stores["tls"].url(stores["plain"].port)
    else:
        ca_file = str(tmp_path / "ca.pem")
    if mistake == "unknown authority":
        trustme.CA().cert_pem.write_to_path(ca_file)
    error = raised_by(get, url, ca_file, PATIENT)
    assert not is_transient(error), list(causes(error))


@each_client
def test_unknown_scheme_is_permanent(store, get):
    assert not is_transient(raised_by(get, store.url().replace("http", "nonsense"), None, PATIENT))


@pytest.mark.parametrize("library", [httpx, httpx2])
def test_illegal_request_is_permanent(store, library):
    assert not is_transient(raised_by(library.get, store.object_url("0"), headers={"name": "two\nlines"}))


@each_client
def test_short_chunked_body_is_transient(store, get):
    store.script(0, Response(200, b"5\r\nhello\r\n", {"Transfer-Encoding": "chunked", "Connection": "close"}))
    assert is_transient(raised_by(get, store.url(), None, PATIENT))


@pytest.mark.parametrize(
    ("code", "transient", "expired"),
    [
        ("RequestTimeout", True, False),
        ("IDPCommunicationError", True, False),
        ("ExpiredToken", True, True),
        ("InvalidArgument", False, False),
    ],
)
def test_s3_code_counts_whatever_the_status(store, code, transient, expired):
    store.fail(0, 400, code=code)
    error = raised_by(smart_open.open, "s3://data/0", "rb", transport_params={"client": store.client()})
    assert (is_transient(error), is_expired_token(error)) == (transient, expired)


def test_every_code_that_botocore_retries_is_transient(store):
    client = store.client()
    for code in ThrottledRetryableChecker._THROTTLED_ERROR_CODES + TransientRetryableChecker._TRANSIENT_ERROR_CODES:
        store.fail(0, 400, code=code)
        assert is_transient(raised_by(client.get_object, Bucket="data", Key="0")), code


@pytest.mark.skipif(Version(botocore.__version__) < Version("1.36"), reason="this botocore checks no checksum unasked")
def test_wrong_checksum_is_transient(store):
    store.script(0, Response(200, payload(0), {"x-amz-checksum-crc32": "AAAAAA=="}))
    assert is_transient(raised_by(with_boto3, store.url(), None, PATIENT))


@pytest.mark.parametrize("get", [get for get in CLIENTS if get is not with_urllib3])
def test_retry_after_is_read_from_each_client(store, get):
    store.fail(0, retry_after=7)
    assert retry_after(raised_by(get, store.url(), None, PATIENT)) == 7


def test_retry_after_takes_dates_and_ignores_nonsense(store):
    def wait_for(header):
        store.fail(0, retry_after=header)
        return retry_after(raised_by(with_requests, store.url(), None, PATIENT))

    assert wait_for(formatdate(time.time() + 86400, usegmt=True)) == pytest.approx(86400, rel=0.01)
    assert wait_for(formatdate(0)) == wait_for(-5) == 0
    assert [wait_for(header) for header in (None, "", "soon", "nan", "inf")] == [None] * 5


def test_smart_open_giving_up_in_the_body_is_transient(store, monkeypatch):
    monkeypatch.setattr(smart_open.s3.time, "sleep", lambda seconds: None)
    with FaultProxy(store.port, cut=1, at="body") as proxy:
        file = smart_open.open("s3://data/0", "rb", transport_params={"client": store.client(proxy.port)})
        error = raised_by(file.read)
    assert list(causes(error)) == [error]
    assert is_transient(error)


def test_fsspec_file_not_found_depends_on_its_cause(store):
    files = fsspec.filesystem("http", skip_instance_cache=True)
    assert not is_transient(raised_by(files.open, store.object_url("missing")))
    store.fail(0, 503, times=2)
    error = raised_by(files.open, store.object_url("0"))
    assert isinstance(error, FileNotFoundError)
    assert is_transient(error)


def shard():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for index in range(4):
            member = tarfile.TarInfo(f"{index}.bin")
            member.size = 50_000
            archive.addfile(member, io.BytesIO(payload(index, member.size)))
    return buffer.getvalue()


def error_from_shard(url):
    import webdataset

    return raised_by(list, webdataset.WebDataset([url], shardshuffle=False))


@pytest.mark.skipif(not shutil.which("curl"), reason="webdataset downloads with curl")
@pytest.mark.parametrize(
    "source",
    [
        "{}",
        "pipe:curl -sf {}",
        pytest.param("pipe:curl -sf {}; status=$?; exec >&-; sleep 0.2; exit $status", id="EOF before the exit"),
    ],
)
def test_cut_shard_is_transient_and_a_bad_one_is_not(source):
    with Store({"good.tar": shard(), "short.tar": shard()[:70_000]}) as store, FaultProxy(store.port) as proxy:
        for fault in ("cut", "reset"):
            proxy.fail_next(fault, at="body")
            assert is_transient(error_from_shard(source.format(store.object_url("good.tar", proxy.port))))
        for key in ("short.tar", "missing.tar"):
            assert not is_transient(error_from_shard(source.format(store.object_url(key))))


def test_corrupt_local_files_are_permanent(tmp_path):
    (tmp_path / "short.tar").write_bytes(shard()[:70_000])
    assert not is_transient(error_from_shard(str(tmp_path / "short.tar")))
    assert not is_transient(raised_by(Image.open, io.BytesIO(payload(0))))


def with_psycopg(postgres, query="SELECT 1", **options):
    with psycopg.connect(postgres.dsn(**options)) as connection:
        connection.execute(query)


def with_sqlalchemy(postgres, query="SELECT 1", **options):
    with sqlalchemy.create_engine(postgres.sqlalchemy_url(**options), poolclass=sqlalchemy.NullPool).connect() as link:
        link.exec_driver_sql(query)


@pytest.mark.parametrize("run", [with_psycopg, with_sqlalchemy])
def test_postgres_mistakes_are_permanent(postgres, run):
    assert not is_transient(raised_by(run, postgres, password="wrong"))
    assert not is_transient(raised_by(run, postgres, 'SELECT * FROM "server closed the connection"'))
    assert not is_transient(raised_by(run, postgres, "SET statement_timeout = 1; SELECT pg_sleep(5)"))


@pytest.mark.parametrize("run", [with_psycopg, with_sqlalchemy])
def test_lost_postgres_is_transient(postgres, run):
    assert is_transient(raised_by(run, postgres, "SELECT pg_terminate_backend(pg_backend_pid())"))
    with FaultProxy(postgres.port, reset=1, at="start") as proxy:
        assert is_transient(raised_by(run, postgres, port=proxy.port))
    with contextlib.closing(psycopg.connect(postgres.dsn())) as connection:
        postgres.stop()
        assert is_transient(raised_by(connection.execute, "SELECT 1"))
        assert is_transient(raised_by(connection.execute, "SELECT 1"))
    assert is_transient(raised_by(run, postgres))
    assert is_transient(raised_by(run, postgres, unix=True))


def test_postgres_that_is_shutting_down_is_transient(postgres):
    with psycopg.connect(postgres.dsn()):  # a smart shutdown waits for this client, and turns new ones away
        postgres.process.terminate()
        with pytest.raises(psycopg.OperationalError, match="shutting down") as caught:
            while True:
                with_psycopg(postgres)
    postgres.stop()
    assert is_transient(caught.value)


@pytest.mark.parametrize("unix", [False, True])
def test_lost_redis_is_transient_and_mistakes_are_not(redis_server, unix):
    def client(**options):
        once = redis.retry.Retry(redis.backoff.NoBackoff(), 0)
        return redis.Redis.from_url(redis_server.url(unix=unix, **options), retry=once)

    assert not is_transient(raised_by(client(password="wrong").get, "key"))
    assert not is_transient(raised_by(client().execute_command, "NONSENSE"))
    redis_server.stop()
    assert is_transient(raised_by(client().get, "key"))


@pytest.mark.parametrize("name", ["ESTALE", "EIO", "ENOTCONN", "EPIPE", "ETIMEDOUT", "ENOENT", "EACCES", "ENOSPC"])
def test_errno_decides(name):
    code = getattr(errno, name)
    assert is_transient(OSError(code, os.strerror(code))) == (name not in ("ENOENT", "EACCES", "ENOSPC"))


def test_cause_counts_and_context_does_not():
    def handle(explicit):
        try:
            raise ConnectionResetError
        except OSError as error:
            if explicit:
                raise RuntimeError("could not load") from error
            return misspelt  # noqa: F821

    assert is_transient(raised_by(handle, explicit=True))
    assert not is_transient(raised_by(handle, explicit=False))


def test_interrupt_is_never_transient():
    assert not is_transient(KeyboardInterrupt(ConnectionResetError()))


def test_odd_errors_get_a_verdict():
    class Hostile(OSError):
        def __getattribute__(self, name):
            raise ZeroDivisionError

    class Endless(Exception):
        reason = property(lambda self: Endless())

    circular = ValueError()
    circular.reason = circular
    no_response = requests.HTTPError(response=None)
    odd_response = requests.HTTPError()
    odd_response.response = {"Error": {"Code": []}, "status_code": {}, "headers": 3}
    for error in (Hostile(), Endless(), circular, no_response, odd_response):
        assert (is_transient(error), is_expired_token(error), retry_after(error)) == (False, False, None)


def test_no_client_is_imported():
    """Without site-packages none can be. The package's own `__init__` is left out, because it imports torch."""
    script = """if True:
        import sys, types
        sys.modules["resilient_loader"] = package = types.ModuleType("resilient_loader")
        package.__path__ = sys.argv[1:]
        from resilient_loader.retry.transient import is_transient
        assert not is_transient(OSError())
    """
    subprocess.run([sys.executable, "-I", "-S", "-c", script, str(CHECKOUT / "resilient_loader")], check=True)
