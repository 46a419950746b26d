"""What broken downloads cost a stream of shards."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import random
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import requests
import torch
from torch.utils import data

from benchmarks.measure import RunFailed

ROWS, ROW_BYTES, DELAY_MS, WORKERS = 256, 4096, 20, 2
_BODY = b"".join(row.to_bytes(4, "little") * (ROW_BYTES // 4) for row in range(ROWS))


class Pass(NamedTuple):
    rate: float
    late_against_early: float  # the rate in the second half of the epoch, against that in the first
    bytes_sent: int


class Shards(data.IterableDataset[Any]):
    """With `tries`, it has the retry that torch's users write: get the whole shard again."""

    def __init__(self, url: str, count: int, tries: int) -> None:
        self.url, self.count, self.tries = url, count, tries

    def __iter__(self) -> Iterator[Any]:
        worker, session = data.get_worker_info(), requests.Session()
        assert worker is not None
        session.trust_env = False
        for shard in range(worker.id, self.count, worker.num_workers):
            for tries_left in reversed(range(self.tries)):
                with contextlib.suppress(*[requests.RequestException] * bool(tries_left)):
                    body = session.get(f"{self.url}/{shard}").content
                    break
            for row in range(ROWS):
                yield shard * ROWS + int.from_bytes(body[(row + 1) * ROW_BYTES - 4 : (row + 1) * ROW_BYTES], "little")


def read(loader_class: Callable[..., Any], count: int, *, fault_rate: float, tries: int = 1, seed: int = 0) -> Pass:
    logging.getLogger("resilient_loader").disabled = True
    with _serve(fault_rate, seed) as (url, bytes_sent):
        batches, times = [], [time.perf_counter()]
        for batch in loader_class(Shards(url, count, tries), ROWS, num_workers=WORKERS):
            batches.append(batch)
            times.append(time.perf_counter())
    if not torch.equal(torch.cat(batches), torch.arange(count * ROWS)):
        raise RunFailed("rows were lost, repeated or wrong")
    start, middle, end = times[0], times[count // 2], times[-1]
    return Pass(count / (end - start), (middle - start) / (end - middle), bytes_sent.value)


@contextlib.contextmanager
def _serve(fault_rate: float, seed: int) -> Iterator[tuple[str, Any]]:
    context, dice = multiprocessing.get_context("fork"), random.Random(seed)
    bytes_sent = context.Value("q")

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self) -> None:
            time.sleep(DELAY_MS / 1000)
            start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
            self.send_response(206 if start else 200)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Length", str(len(_BODY) - start))
            if start:
                self.send_header("Content-Range", f"bytes {start}-{len(_BODY) - 1}/{len(_BODY)}")
            self.end_headers()
            self.close_connection = dice.random() < fault_rate
            end = dice.randrange(start, len(_BODY)) if self.close_connection else len(_BODY)
            with bytes_sent.get_lock():
                bytes_sent.value += end - start
            self.wfile.write(memoryview(_BODY)[start:end])

        def log_message(self, *args: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        (process := context.Process(target=server.serve_forever)).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}", bytes_sent
    finally:
        process.kill()
        process.join()
