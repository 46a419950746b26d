"""Storage clients finish the epoch through passing faults, and raise the others at once.

Most run only in workers. Some cannot be forked once they have run, and GDAL would keep the GIL from the server.
"""

import functools
import io

import pytest

from resilient_loader import DataLoader, is_transient
from resilient_loader.retry.transient import is_expired_token
from tests.libraries import clients
from tests.libraries.clients import CLIENTS, KINDS, SIZE, Server, encoded, name
from tests.support.faults import Faults, Indexed, reset, run_script
from tests.support.services import free_ports
from tests.support.store import payload

each_client = pytest.mark.parametrize("client", CLIENTS)


@pytest.fixture
def server():
    with Server() as server:
        yield server


def downloads(client, names, url, **options):
    """`url(index)` is the endpoint. The worker builds one client for each."""
    connect = functools.cache(client)
    return DataLoader(Indexed(len(names), lambda i: connect(url(i))(names[i])), None, num_workers=1, **options)


def errors_of(loader):
    errors, batches = [], iter(loader)
    for _ in range(len(loader)):
        with pytest.raises(Exception) as caught:
            next(batches)
        errors.append(caught.value)
    return errors


@each_client
def test_the_epoch_finishes_through_passing_faults(client, server, tmp_path):
    faults, times = ["refused", "drop", "cut", "429", "500", "502", "503", "get429", "get500", "get503"], 3
    if client is clients.rasterio:
        faults = ["refused", "drop", "429", "500", "502", "503"]  # It reports the others as a corrupt image.
    if client is clients.s3torchconnector:
        faults, times = ["refused", "cut", "429", "500", "503"], 6  # It always makes a few slow retries of its own.
    names = [name(index, fault, times, KINDS.get(client, "bin")) for index, fault in enumerate(faults)]
    refusal, closed_port, events = Faults(tmp_path, {0: reset}), free_ports(1)[0], []

    def url(index):
        try:
            refusal(index)
        except ConnectionResetError:
            return server.url(closed_port)
        return server.url()

    loader = downloads(client, names, url, backoff=0.01, on_event=events.append)
    assert list(loader) == [payload(index, SIZE) for index in range(len(faults))]
    assert {(event.kind, faults[event.index]) for event in events} == {("retry", fault) for fault in faults}
    assert all(is_transient(event.error) for event in events)


@each_client
def test_mistakes_are_raised_at_once(client, server):
    faults = ["400", "401", "403", "404", "get401", "get403"]
    names = [name(0, fault, kind=KINDS.get(client, "bin")) for fault in faults]
    loader = downloads(client, names, lambda index: server.url(), max_attempts=2)
    errors = errors_of(loader)
    assert list(map(is_transient, errors)) == (expired := list(map(is_expired_token, errors)))
    assert loader.stats.retries == sum(expired) <= 2  # Azure's 401, or a bare 400 on S3's HEAD


@pytest.mark.parametrize("client", [c for c in CLIENTS if c not in (clients.pyav, clients.s3torchconnector)])
def test_mistakes_in_tls_setup_are_raised_at_once(client, server):
    with Server(tls=True) as untrusted:
        urls = [untrusted.url(), untrusted.url(server.port)]
        loader = downloads(client, [name(0, kind=KINDS.get(client, "bin"))] * 2, urls.__getitem__, max_attempts=2)
        errors_of(loader)
    assert loader.stats.retries == 0


def test_gdal_forgets_a_failed_s3_object_without_workers(server, tmp_path):
    script = """
        import sys
        import rasterio
        from resilient_loader import DataLoader
        from tests.support.faults import Indexed

        endpoint, *names = sys.argv[1:]
        with rasterio.Env(
            AWS_S3_ENDPOINT=endpoint, AWS_NO_SIGN_REQUEST="YES", AWS_HTTPS="NO", AWS_VIRTUAL_HOSTING="FALSE",
            GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR",
        ):
            images = Indexed(len(names), lambda i: rasterio.open("/vsis3/data/" + names[i]).read().tobytes().hex())
            print(*DataLoader(images, None, backoff=0))
    """
    names = [name(index, fault, 3, "tif") for index, fault in enumerate(["drop", "429", "500", "503"])]
    output, _ = run_script(tmp_path, script, f"127.0.0.1:{server.port}", *names)
    assert output.split() == [payload(index, SIZE).hex() for index in range(4)]


@pytest.mark.parametrize("as_source", [str, lambda path: f"file://{path}", lambda path: io.BytesIO(path.read_bytes())])
def test_corrupt_local_videos_are_skipped_without_a_retry(as_source, tmp_path):
    import av

    for index in range(8):
        (tmp_path / f"{index}.mkv").write_bytes(encoded(index, "mkv")[: 300 if 1 <= index <= 5 else None])

    def read(index):
        with av.open(as_source(tmp_path / f"{index}.mkv")):
            return index

    loader = DataLoader(Indexed(8, read), 8, num_workers=1, on_error="skip", max_attempts=2)
    assert [batch.tolist() for batch in loader] == [[0, 6, 7]]
    assert (loader.stats.retries, {event.error.errno for event in loader.stats.failures}) == (0, {5})


def test_a_401_that_s3fs_calls_eio_is_no_outage(server):
    connect, names = functools.cache(clients.s3fs), [name(0, "401")] * 5 + [name(0)]
    dataset = Indexed(6, lambda index: len(connect(server.url())(names[index])))
    loader = DataLoader(dataset, 6, num_workers=1, on_error="skip", max_attempts=2)
    assert [batch.tolist() for batch in loader] == [[SIZE]]
    assert (loader.stats.retries, {event.error.errno for event in loader.stats.failures}) == (0, {5})


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("client", [clients.gcs, clients.azure, clients.minio])
def test_a_client_that_the_main_process_has_used_serves_workers_and_threads(client, concurrency, server):
    get, names = client(server.url()), [name(index, "503" if index % 5 == 1 else "none", 1) for index in range(32)]
    get(names[0])
    loader = DataLoader(Indexed(32, lambda index: get(names[index])), None, num_workers=2, concurrency=concurrency)
    assert list(loader) == [payload(index, SIZE) for index in range(32)]


def test_polars_reads_through_passing_faults_and_raises_mistakes_at_once(server):
    def read(index):
        import polars

        options = {"endpoint": server.url(), "region": "us-east-1", "skip_signature": "true", "max_retries": 0}
        rows = polars.scan_parquet(f"s3://data/{names[index]}", storage_options=options, credential_provider=None)
        return rows.collect()["content"].item()

    faults, events = ["drop", "cut", "429", "503", "400", "403", "404"], []
    names = [name(index, fault, 8, "parquet") for index, fault in enumerate(faults)]
    options = {"backoff": 0, "on_error": "skip", "on_event": events.append}
    loader = DataLoader(Indexed(7, read), 7, num_workers=1, collate_fn=list, **options)
    assert list(loader) == [[payload(index, SIZE) for index in range(4)]]
    assert ({event.index for event in events if event.kind == "retry"}, loader.stats.restarts) == ({0, 1, 2, 3}, 0)


def test_azures_garbled_body_and_expired_token_are_transient_and_the_hubs_offline_mode_is_not():
    azure, hub = pytest.importorskip("azure.core.exceptions"), pytest.importorskip("huggingface_hub.errors")
    expired = azure.ClientAuthenticationError("expired")
    expired.status_code = 401
    assert is_transient(azure.AzureError("MD5 mismatch. Expected value is 'a', computed value is 'b'."))
    assert is_transient(expired) and not is_transient(azure.ClientAuthenticationError("no credential"))
    assert not is_transient(hub.OfflineModeIsEnabled("offline"))
