"""The loader with real HTTP and S3 clients."""

import functools
import io
import ssl
import time
import types
import urllib.error
import urllib.request

import botocore.exceptions
import httpx
import httpx2
import numpy as np
import pytest
import requests
import smart_open
import urllib3
from PIL import Image
from torch.utils.data import Dataset, Subset

from resilient_loader import DataLoader
from resilient_loader.testing import FaultProxy
from tests.support.faults import notes
from tests.support.store import Store, payload

MODULE_CLIENT = None


def make_client(library, store, port=None):
    context = ssl.create_default_context(cafile=store.ca_file) if store.tls else False
    match library:
        case "requests":
            return requests.Session()
        case "urllib3":
            retries = urllib3.Retry(0, status_forcelist=[503])
            return urllib3.PoolManager(ca_certs=store.ca_file, retries=retries)
        case "httpx":
            return httpx.Client(verify=context, timeout=60)
        case "httpx2":
            return httpx2.Client(verify=context, timeout=60)
        case "boto3":
            return store.client(port)


def download(client, url, ca_file):
    if hasattr(client, "get_object"):
        return client.get_object(Bucket="data", Key=url.rpartition("/")[2])["Body"].read()
    if isinstance(client, urllib3.PoolManager):
        return client.request("GET", url).data
    if client is None:
        return urllib.request.urlopen(url).read()
    response = client.get(url, verify=ca_file or True) if isinstance(client, requests.Session) else client.get(url)
    response.raise_for_status()
    return response.content


class Remote(Dataset):
    def __init__(self, client, store, count, port=None):
        self.client = client
        self.urls = [store.object_url(str(index), port) for index in range(count)]
        self.ca_file = store.ca_file

    def __len__(self):
        return len(self.urls)

    def __getitem__(self, index):
        return download(self.client, self.urls[index], self.ca_file)


class Nested(Remote):
    def __init__(self, client, *args):
        super().__init__(None, *args)
        self.reader = types.SimpleNamespace(clients={"main": [client]})

    def __getitem__(self, index):
        return download(self.reader.clients["main"][0], self.urls[index], self.ca_file)


class ModuleLevel(Remote):
    def __getitem__(self, index):
        return download(MODULE_CLIENT, self.urls[index], self.ca_file)


@pytest.fixture
def dataset_with(monkeypatch):
    def build(place, client, store, count):
        if place == "module":
            monkeypatch.setitem(globals(), "MODULE_CLIENT", client)
            return ModuleLevel(None, store, count)
        if place == "nested":
            return Subset(Nested(client, store, count), range(count))
        return Remote(client, store, count)

    return build


def load(dataset, num_workers, **options):
    context = "fork" if num_workers else None
    options = {"batch_size": 4, "backoff": 0.001, **options}
    return DataLoader(dataset, num_workers=num_workers, multiprocessing_context=context, collate_fn=list, **options)


def epoch(loader):
    return [sample for batch in loader for sample in batch]


def payloads(count):
    return [payload(index) for index in range(count)]


LIBRARIES = ["requests", "urllib3", "httpx", "httpx2", "boto3"]
each_library = pytest.mark.parametrize("library", LIBRARIES)
with_and_without_workers = pytest.mark.parametrize("num_workers", [0, 2])


@each_library
@pytest.mark.parametrize("tls", [False, True])
def test_each_worker_keeps_one_connection_of_its_own_and_the_parent_keeps_its(dataset_with, library, tls):
    with Store(tls=tls) as store:
        dataset = dataset_with("module", make_client(library, store), store, 96)
        assert dataset[0] == payload(0)
        assert epoch(load(dataset, 3, max_attempts=1)) == payloads(96)
        assert dataset[0] == payload(0)
    before, *in_workers, after = (request.connection for request in store.requests)
    assert before == after
    assert before not in in_workers
    assert (len(in_workers), len(set(in_workers))) == (96, 3)


@each_library
@with_and_without_workers
@pytest.mark.parametrize("place", ["dataset", "nested", "module"])
def test_retry_arrives_on_a_new_connection(store, dataset_with, library, place, num_workers):
    store.fail(2, 503)  # leaves the connection open, so the client itself has no reason to drop it
    loader = load(dataset_with(place, make_client(library, store), store, 8), num_workers)
    assert epoch(loader) == payloads(8)
    failed, *_, retried = store.connections_for(2)  # A new worker may have confirmed it.
    assert store.connections_for(1)[0] == failed
    assert store.connections_for(3)[-1] == retried
    assert store.connections_for(2).count(failed) == 1
    assert loader.stats.retries == 1


@each_library
@with_and_without_workers
def test_epoch_is_whole_through_resets_cuts_and_garbled_records(tls_store, library, num_workers):
    with FaultProxy(tls_store.port, reset=0.04, cut=0.04, garble=0.04) as proxy:
        loader = load(Remote(make_client(library, tls_store, proxy.port), tls_store, 48, proxy.port), num_workers)
        assert epoch(loader) == payloads(48)
    assert 0 < loader.stats.retries <= proxy.faults.total()
    assert loader.stats.restarts <= loader.stats.retries // 6  # Six faults in a row move the retries to a new worker.


@with_and_without_workers
def test_epoch_outlasts_an_outage(store, num_workers):
    def end_after_some_retries(event):
        if loader.stats.retries >= 4:
            proxy.end_outage()

    with FaultProxy(store.port) as proxy:
        dataset = Remote(requests.Session(), store, 16, proxy.port)
        loader = load(dataset, num_workers, backoff=0.01, on_event=end_after_some_retries)
        proxy.start_outage()
        assert epoch(loader) == payloads(16)


def pixels(index):
    return np.frombuffer(payload(index, 64 * 64 * 3), np.uint8).reshape(64, 64, 3)


def png(index):
    buffer = io.BytesIO()
    Image.fromarray(pixels(index)).save(buffer, "PNG")
    return buffer.getvalue()


class Objects(Dataset):
    def __init__(self, client, count):
        self.client = client
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.client.get_object(Bucket="data", Key=str(index))["Body"].read()


class LazyImages(Objects):
    def __getitem__(self, index):
        file = smart_open.open(f"s3://data/{index}", "rb", transport_params={"client": self.client})
        return np.array(Image.open(file).convert("RGB"))


@pytest.mark.slow
@with_and_without_workers
def test_smart_open_with_lazy_pillow_survives_broken_bodies(num_workers, monkeypatch):
    # smart_open sleeps for half a minute between its own tries before it gives up.
    monkeypatch.setattr("smart_open.s3.time", types.SimpleNamespace(sleep=lambda seconds: None))
    with Store({str(index): png(index) for index in range(12)}, tls=True) as store, FaultProxy(store.port) as proxy:
        loader = load(LazyImages(store.client(proxy.port), 12), num_workers)
        proxy.fail_next("reset", at="body", times=8)
        proxy.fail_next("cut", at="body", times=8)
        np.testing.assert_array_equal(epoch(loader), [pixels(index) for index in range(12)])
    assert loader.stats.retries > 0


@with_and_without_workers
@pytest.mark.parametrize(
    ("library", "error_type", "status_of"),
    [
        ("urllib", urllib.error.HTTPError, lambda error: error.code),
        ("requests", requests.HTTPError, lambda error: error.response.status_code),
        ("httpx", httpx.HTTPStatusError, lambda error: error.response.status_code),
        ("httpx2", httpx2.HTTPStatusError, lambda error: error.response.status_code),
        ("boto3", botocore.exceptions.ClientError, lambda error: error.response["ResponseMetadata"]["HTTPStatusCode"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_missing_object_is_raised_at_once_as_the_clients_own_error(store, library, error_type, status_of, num_workers):
    del store.objects["5"]
    batches = iter(load(Remote(make_client(library, store), store, 12), num_workers))
    assert next(batches) == payloads(4)
    with pytest.raises(error_type) as caught:
        next(batches)
    assert status_of(caught.value) == 404
    assert "index 5" in notes(caught.value)
    assert len(store.connections_for(5)) == 1
    assert list(batches) == [payloads(12)[8:]]


@with_and_without_workers
def test_no_such_key_is_caught_by_the_clients_own_class(store, num_workers):
    del store.objects["0"]
    client = store.client()
    with pytest.raises(client.exceptions.NoSuchKey):
        epoch(load(Remote(client, store, 4), num_workers))


@with_and_without_workers
def test_untrusted_certificate_is_raised_at_once(tls_store, num_workers):
    dataset = Remote(requests.Session(), tls_store, 4)
    dataset.ca_file = None
    loader = load(dataset, num_workers)
    with pytest.raises(requests.exceptions.SSLError):
        epoch(loader)
    assert loader.stats.retries == 0


@with_and_without_workers
@pytest.mark.parametrize(("status", "code", "tries"), [(503, "SlowDown", 4), (400, "ExpiredToken", 2)])
def test_error_that_stays_is_raised_when_its_tries_run_out(store, status, code, tries, num_workers):
    store.fail(1, status, code=code, times=100)
    with pytest.raises(botocore.exceptions.ClientError, match=code):
        epoch(load(Remote(store.client(), store, 4), num_workers, max_attempts=4))
    assert [len(store.connections_for(key)) for key in (0, 1)] == [1, tries]


class Throttled(Store):
    """Turns key 0 away until the time that its Retry-After header named has come."""

    @functools.cached_property
    def opens_at(self):
        return time.monotonic() + 1

    def respond(self, request):
        if request.key == "0" and time.monotonic() < self.opens_at:
            self.fail(0, 429, retry_after=1)
        return super().respond(request)


@pytest.mark.slow
@pytest.mark.parametrize(("library", "num_workers"), [("requests", 0), ("boto3", 2)])
def test_retry_after_is_honoured(library, num_workers):
    with Throttled() as store:
        assert epoch(load(Remote(make_client(library, store), store, 4), num_workers, max_attempts=2)) == payloads(4)


def test_retry_after_is_capped_by_max_backoff(store):
    store.fail(0, 503, retry_after=86400)
    assert epoch(load(Remote(requests.Session(), store, 4), 2, max_backoff=0.01, timeout=60)) == payloads(4)


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True])
def test_seaweedfs_through_faults(seaweedfs, tls):
    uploader = seaweedfs.client()
    for index in range(64):
        uploader.put_object(Bucket=seaweedfs.bucket, Key=str(index), Body=png(index))
    with FaultProxy(seaweedfs.tls_port if tls else seaweedfs.port, reset=0.05, cut=0.05) as proxy:
        loader = load(Objects(seaweedfs.client(proxy.port, tls=tls), 64), 2)
        assert epoch(loader) == [png(index) for index in range(64)]
    assert loader.stats.retries > 0
