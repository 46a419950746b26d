"""What is not mended, and for how long the rest is."""

import http.client
import itertools
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request

import pytest
import requests

from resilient_loader import DataLoader, diagnose
from resilient_loader.errors import ReplayError
from tests.downloads.reading import CLIENTS, FILES, Rows, by_requests, lines, read_all, whole
from tests.support.faults import AugmentedStream, Faults, Indexed, kill, notes, reset, run
from tests.support.file_server import FileServer, cut, hang_up, silent_after, status


def replace_after(at):
    def answer(request):
        request.send_file(at)
        request.server.files = {name: body.replace(b" ", b"0") for name, body in FILES.items()}
        hang_up(request)

    return answer


@pytest.mark.parametrize("client", ["lines", "by_requests", "httpx", "aiohttp"])
@pytest.mark.parametrize(
    "kind", [{}, {"validators": False}, {"ranges": False}, {"headers": {"ETag": 'W/"1"'}}], ids=str
)
def test_two_versions_of_an_object_are_never_joined(client, kind):
    read = CLIENTS[client]()
    with FileServer(FILES, {"0": [replace_after(3000)]}, **kind) as server:
        (body,) = DataLoader(Indexed(1, lambda index: b"".join(read(f"{server.url}/0"))), None, backoff=0.001)
    assert body == FILES["0"].replace(b" ", b"0")


def test_a_range_that_a_signature_forbids_is_not_asked_for_twice():
    def refuse_a_range(request):
        request.send(403) if request.headers["Range"] else request.send_file()

    plan = {name: [cut(3000), refuse_a_range, refuse_a_range] for name in FILES}
    with FileServer(FILES, plan) as server:
        read_all(Rows(lines, server.url))
    assert list(server.requests.values()) == [3, 2, 2, 2, 2, 2]


def test_progress_restores_the_attempts():
    with FileServer(FILES, {"1": [cut(1000)] * 15}) as server:
        assert read_all(Rows(lines, server.url), max_attempts=2).retries == 15


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("answers", [[cut(1000), *[cut(0)] * 50], [status(503)] * 50], ids=["body", "head"])
def test_max_attempts_holds_for_both_rungs_together(answers, workers):
    def fetch(index):
        return whole(f"{server.url}/{index}")

    with FileServer(FILES, {"1": answers}) as server, pytest.raises(Exception, match="Gave up after 4 attempts"):
        list(DataLoader(Indexed(2, fetch), None, num_workers=workers, max_attempts=4, backoff=0.001))
    assert server.requests["1"] == 4


def test_a_post_is_not_sent_again():
    def fetch(index):
        return requests.post(f"{server.url}/{index}", data=b"x").status_code

    with FileServer(FILES, {"1": [status(503)]}) as server:
        assert list(DataLoader(Indexed(3, fetch), None)) == [200, 503, 200]


def test_the_training_loop_is_left_alone_and_the_patches_go():
    before = http.client.HTTPConnection.send, subprocess.Popen.__init__, threading.Thread.start
    with FileServer(FILES, {"5": [status(503)]}) as server:
        for index in DataLoader(Indexed(2, lambda index: whole(f"{server.url}/{index}") and index), None):
            assert requests.get(f"{server.url}/5").status_code == [503, 200][index]
    assert (http.client.HTTPConnection.send, subprocess.Popen.__init__, threading.Thread.start) == before


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_handles_its_dead_links_waits_for_one_of_them(workers, monkeypatch):
    monkeypatch.setattr("resilient_loader.downloads.download.HEAD_SECONDS", 0.1)

    def fetch(index):
        return requests.get(f"{server.url}/{index}").status_code

    with FileServer(FILES, {name: itertools.repeat(status(503)) for name in "135"}) as server:
        loader = DataLoader(Indexed(6, fetch), None, num_workers=workers)
        assert [*loader, *loader] == [200, 503] * 6
    assert server.requests["1"] > 2 and (server.requests["3"], server.requests["5"]) == (2, 2)


def test_a_host_that_has_never_answered_is_not_tried_again():
    def fetch(index):
        try:
            return whole(f"http://127.0.0.1:{unheard.getsockname()[1]}/")
        except urllib.error.URLError:
            return -1

    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert list(loader := DataLoader(Indexed(3, fetch), None)) == [-1] * 3
    assert loader.stats.retries == 0


def test_an_outage_is_waited_out_while_what_had_worked_fails_too(monkeypatch):
    monkeypatch.setattr("resilient_loader.downloads.download.HEAD_SECONDS", 0.01)
    plan = {"0": [status_ok, *[status(503)] * 20], "1": [status(503)] * 6}
    with FileServer(FILES, plan) as server:
        assert read_all(Rows(by_requests, server.url), backoff=0.005).retries == 6


def status_ok(request):
    request.send_file()


@pytest.mark.parametrize(
    "header",
    [{"Retry_After": 1}, {"RateLimit": '"api";r=0;t=1'}, {"x_ms_retry_after_ms": 1000}, {"x_amz_retry_after": 1000}],
)
def test_a_stated_window_is_waited_out(header, monkeypatch):
    slept, now = [], time.monotonic
    monkeypatch.setattr(time, "sleep", slept.append)
    monkeypatch.setattr(time, "monotonic", lambda: now() + sum(slept))
    with FileServer(FILES, {"1": [status(429, **header)]}) as server:
        events = []
        read_all(Rows(lines, server.url), max_backoff=0.1, on_event=events.append, watchdog_timeout=None)
    assert ["trying again in 1.00 s" in event.message for event in events] == [True]


@pytest.mark.parametrize("kind", ["answer", "feed"])
def test_a_queue_may_be_silent_for_as_long_as_it_likes(kind, monkeypatch):
    monkeypatch.setattr("resilient_loader.options.AUTO_SECONDS", 0.6)

    def late(request):
        time.sleep(0.3)
        request.send_file()

    def pausing(request):
        request.send_file(10, lambda _: time.sleep(0.3) or request.wfile.write(b"4567\r\n0\r\n\r\n"))

    plan = {
        "next": [
            lambda request: request.send(200, b"an object", {"ETag": '"1"'}),
            status_ok,
            late if kind == "answer" else pausing,
        ]
    }
    with FileServer(
        {"next": b"0123456" if kind == "answer" else b"01234564567"}, plan, validators=False, chunked=True
    ) as server:
        assert len(list(DataLoader(Indexed(4, lambda index: whole(f"{server.url}/next?{index}")), None))) == 4
    assert server.requests["next"] == 4


@pytest.mark.slow
def test_a_body_that_is_silent_for_good_ends_in_an_error(monkeypatch):
    monkeypatch.setattr("resilient_loader.options.AUTO_SECONDS", 0.24)
    with FileServer(FILES, {"0": itertools.repeat(silent_after(0))}) as server, pytest.raises(TimeoutError) as raised:
        list(DataLoader(Indexed(1, lambda index: whole(f"{server.url}/0")), None, backoff=0.001))
    assert "index 0" in notes(raised.value) and server.requests["0"] == 6


def test_a_dataset_with_a_hook_is_retried_as_a_whole():
    hooks = []
    with FileServer(FILES, {"1": [cut(2000)]}) as server:
        dataset = Indexed(2, lambda index: b"".join(lines(f"{server.url}/{index}")))
        assert list(DataLoader(dataset, None, reinit_fn=hooks.append)) == [FILES["0"], FILES["1"]]
    assert len(hooks) == 1


@pytest.mark.slow
def test_a_long_replay_is_logged_and_diagnosed(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("resilient_loader.fetch.replay_log._FIRST_SECONDS", 0.05)
    faults = Faults(tmp_path, {50: kill}, times=2)
    loader = DataLoader(AugmentedStream(lambda index: time.sleep(0.005) or faults(index)), 2, num_workers=1)
    assert len(list(loader)) == 30
    assert "of 25 batches again, with about 0 s left" in caplog.text
    assert diagnose(loader).delays["replay"] > 0.4


@pytest.mark.slow
def test_a_backoff_is_named_as_the_bottleneck():
    with FileServer(FILES, {"1": [status(503)]}) as server:
        list(loader := DataLoader(Rows(lines, server.url), 10, backoff=1.5))
    assert "The bottleneck is the backoff" in str(diagnose(loader))


@pytest.mark.parametrize("workers", [0, 1])
def test_faults_during_a_replay_use_up_the_attempts(workers, tmp_path):
    def fail_further_on_each_time(index):
        tries = len(list(tmp_path.iterdir()))
        if index == (tries or 50):
            (tmp_path / str(tries)).touch()
            reset()

    loader = DataLoader(AugmentedStream(fail_further_on_each_time), num_workers=workers, max_attempts=6, backoff=0)
    with pytest.raises((ConnectionResetError, ReplayError)):
        run(loader)
    assert len(list(tmp_path.iterdir())) <= 7


def test_several_ranges_in_one_body_are_asked_for_as_they_were():
    def parts(until=None, then=None):
        return lambda request: request.send(206, b"--part, of 0-5 and 90-95--", {"ETag": '"1"'}, until, then)

    asked = []
    with FileServer(
        {}, {"0": [parts(9, hang_up), lambda it: asked.append(it.headers["Range"]) or parts()(it)]}
    ) as server:
        request = urllib.request.Request(f"{server.url}/0", headers={"Range": "bytes=0-5,90-95"})
        (body,) = DataLoader(Indexed(1, lambda index: whole(request)[0]), None, backoff=0.001)
    assert body == b"--part, of 0-5 and 90-95--" and asked == ["bytes=0-5,90-95"]


def test_a_redirect_to_another_object_with_the_same_etag_is_not_joined():
    read, files = CLIENTS["aiohttp"](), {"a": b"a" * 9000, "b": b"b" * 9000}
    plan = {"latest": [status(302, Location="/a"), *[status(302, Location="/b")] * 9], "a": [cut(3000)]}
    with FileServer(files, plan, headers={"ETag": '"1"'}) as server:
        (body,) = DataLoader(Indexed(1, lambda index: b"".join(read(f"{server.url}/latest"))), None, backoff=0.001)
    assert body == files["b"]


def test_httpx_is_mended_after_a_redirect():
    httpx = pytest.importorskip("httpx")
    with FileServer(FILES, {"latest": [status(302, Location="/1")], "1": [cut(3000), status(503)]}) as server:
        dataset = Indexed(1, lambda index: httpx.get(f"{server.url}/latest", follow_redirects=True).content)
        assert list(DataLoader(dataset, None, backoff=0.001)) == [FILES["1"]]
