"""Each client's downloads are continued where they broke."""

import gzip

import pytest

from resilient_loader import DataLoader
from resilient_loader.testing import FaultProxy
from tests.downloads.reading import CLIENTS, FILES, Rows, by_requests, read_all, whole
from tests.support.faults import Augmented, Indexed, run
from tests.support.file_server import FileServer, cut, hang_up, silent_after, status, stay_silent
from tests.support.store import payload

FAULTS = {"1": [cut(3000), cut(1), cut(2000)], "2": [hang_up, status(503), cut(0)], "4": [status(429), cut(4000)]}
SILENCES = {"1": [silent_after(3000)], "3": [stay_silent]}


@pytest.mark.parametrize("client", CLIENTS)
def test_every_fault_is_mended_and_no_byte_is_sent_twice(client):
    with FileServer(FILES) as server:
        read_all(Rows(CLIENTS[client](), server.url))
        faultless = server.bytes_sent
    with FileServer(FILES, FAULTS) as server:
        stats = read_all(Rows(CLIENTS[client](), server.url))
    assert stats.retries in (7, 8) and not stats.restarts  # aiohttp itself asks again after one hang-up.
    assert server.bytes_sent <= 1.1 * faultless


@pytest.mark.parametrize("client", CLIENTS)
def test_a_silent_download_is_asked_for_again(client, monkeypatch):
    monkeypatch.setattr("resilient_loader.options.AUTO_SECONDS", 3.0)
    with FileServer(FILES, SILENCES) as server:
        assert read_all(Rows(CLIENTS[client](), server.url)).retries >= 2


@pytest.mark.parametrize("client", ["lines", "by_requests", "httpx", "aiohttp"])
@pytest.mark.parametrize("lack", [{"validators": False}, {"ranges": False}, {"chunked": True}], ids=str)
def test_without_ranges_the_bytes_that_were_given_are_dropped(client, lack):
    with FileServer(FILES, FAULTS, **lack) as server:
        read_all(Rows(CLIENTS[client](), server.url))


@pytest.mark.parametrize("client", ["by_requests", "httpx", "aiohttp"])
def test_a_compressed_body_is_continued_below_its_decoder(client):
    packed = {name: gzip.compress(body, compresslevel=0) for name, body in FILES.items()}
    with FileServer(packed, FAULTS, headers={"Content-Encoding": "gzip"}) as server:
        read_all(Rows(CLIENTS[client](), server.url))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_worker_mends_its_own_downloads(context):
    with FileServer(FILES, {name: FAULTS[name] for name in "24"}) as server:
        events = []
        stats = read_all(Rows(by_requests, server.url), 2, multiprocessing_context=context, on_event=events.append)
    assert (stats.retries, stats.restarts) == (5, 0)
    assert {event.worker for event in events} == {0} and "/bucket/4 after 4000 bytes" in events[-1].message


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"concurrency": 4}], ids=str)
def test_no_code_of_a_map_style_dataset_runs_twice(options, tmp_path):
    def fetch(index):
        (tmp_path / str(index)).touch(exist_ok=False)
        return whole(f"{server.url}/{index}")[0]

    with FileServer(FILES, {"1": FAULTS["1"], "4": FAULTS["4"]}) as server:
        events = []
        loader = DataLoader(Indexed(6, fetch), None, backoff=0.001, on_event=events.append, **options)
        assert list(loader) == list(FILES.values())
    assert sorted(event.index for event in events) == [1, 1, 1, 4, 4]


def test_a_mend_leaves_the_generators_alone():
    with FileServer(FILES, FAULTS) as server:
        dataset = Augmented(lambda index: whole(f"{server.url}/{index}"), 6)
        assert run(DataLoader(dataset, 2, backoff=0.001)) == run(DataLoader(dataset, 2))


@pytest.mark.slow
@pytest.mark.parametrize("secure", [False, True])
def test_signed_requests_to_a_real_server_through_a_faulty_proxy(seaweedfs, secure):
    size, direct = 300_000, seaweedfs.client()
    for number in range(20):
        direct.put_object(Bucket=seaweedfs.bucket, Key=f"mended/{number}", Body=payload(number, size))

    def fetch(index):
        number, start = divmod(index, 3)
        part = {"Range": f"bytes={start * 1000}-"} if start else {}
        body = s3.get_object(Bucket=seaweedfs.bucket, Key=f"mended/{number}", **part)["Body"].read()
        calls.append(index)
        return body == payload(number, size)[start * 1000 :]

    faults = {"reset": 0.1, "cut": 0.1, "garble": 0.1 * secure}
    with FaultProxy(seaweedfs.tls_port if secure else seaweedfs.port, at="body", seed=3, **faults) as proxy:
        s3, calls = seaweedfs.client(proxy.port, tls=secure), []
        loader = DataLoader(Indexed(60, fetch), None, backoff=0.001)
        assert list(loader) == [True] * 60
    assert sum(proxy.faults.values()) > 5 and calls == list(range(60))
