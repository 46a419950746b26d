"""What each kind of hang costs on the defaults."""

from __future__ import annotations

import logging
import multiprocessing
import os
import resource
import socket
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils import data

from benchmarks.measure import RunFailed, check_order
from resilient_loader import DataLoader, options
from resilient_loader.errors import WorkerError

_SIZE, _STRUCK, _BATCH = 128, 70, 8
_QUICK_MINUTE = 2.0


def deadlock() -> None:
    threading.Event().wait()


def silent_request() -> None:
    def answer_the_second(server: socket.socket) -> None:
        with server.accept()[0], server.accept()[0] as second:
            second.recv(4096)
            second.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        threading.Thread(target=answer_the_second, args=[server]).start()
        opener.open(
            urllib.request.Request(f"http://127.0.0.1:{server.getsockname()[1]}/", headers={"Range": "bytes=0-"})
        )


def deadlock_beside_a_heartbeat() -> None:
    def beat() -> None:
        while Path(os.devnull).write_text("ping"):
            time.sleep(1)

    threading.Thread(target=beat, daemon=True).start()
    deadlock()


def retry_for_ever() -> None:
    while sum(range(100_000)):
        time.sleep(0.1)


def crash() -> None:
    os._exit(1)


def abort() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


@dataclass(frozen=True)
class Hang:
    name: str
    fault: Callable[[], None]
    target: float  # seconds
    in_every_fork: bool = False  # If not, it strikes once.
    is_stream: bool = False
    workers: int = 2
    open_files: int = 0
    holds: Callable[[], object] | None = None  # what no replacement can get past, so that the epoch ends in an error

    @property
    def only_waits(self) -> bool:
        """It takes a minute and next to no CPU time, so it may run beside others."""
        return self.target > 60

    @property
    def starts_interpreters(self) -> bool:
        return self.in_every_fork and self.holds is None


HANGS = [
    Hang("A deadlock", deadlock, 10),
    Hang("An HTTP request that is never answered", silent_request, 10),
    Hang("A deadlock, with 5,000 open files", deadlock, 10, open_files=5000),
    Hang("An unanswered request, with 5,000 open files", silent_request, 10, open_files=5000),
    Hang("A deadlock beside a heartbeat thread", deadlock_beside_a_heartbeat, 75),
    Hang("A loop that retries for ever", retry_for_ever, 75),
    Hang("A deadlock in a stream without `state_dict`", deadlock, 75, is_stream=True),
    Hang("An unanswered request, without workers", silent_request, 10, workers=0),
    Hang("Every fork hangs", deadlock, 20, in_every_fork=True),
    Hang("Every fork hangs, in a stream", deadlock, 20, in_every_fork=True, is_stream=True),
    Hang("Every fork aborts", abort, 20, in_every_fork=True),
    Hang(
        "Every fork hangs, and the dataset cannot be sent",
        deadlock,
        75,
        in_every_fork=True,
        holds=lambda: multiprocessing.Value("i"),
    ),
    Hang("A replacement waits at a barrier", crash, 75, is_stream=True, holds=lambda: multiprocessing.Barrier(2)),
]


class Numbers(data.Dataset[int]):
    def __init__(self, hang: Hang, marker: Path) -> None:
        self.fault, self.in_every_fork, self.marker = hang.fault, hang.in_every_fork, marker
        self.held: Any = hang.holds and hang.holds()

    def __len__(self) -> int:
        return _SIZE

    def __getitem__(self, index: int) -> int:
        if self.in_every_fork and "is_fork" in vars(sys):
            self.fault()
        if not self.in_every_fork and index == _STRUCK and not self.marker.exists():
            os.mkfifo(self.marker)  # A worker that has written a file would get no trial.
            self.fault()
        return index


class Stream(data.IterableDataset[int]):
    def __init__(self, numbers: Numbers) -> None:
        self.numbers = numbers

    def __iter__(self) -> Iterator[int]:
        if self.numbers.held:
            self.numbers.held.wait()
        worker = data.get_worker_info()
        mine = (index for index in range(_SIZE) if not worker or index // _BATCH % worker.num_workers == worker.id)
        return map(self.numbers.__getitem__, mine)


def seconds_lost(hang: Hang, quick: bool) -> float:
    """An epoch with the hang, less one without. It changes this process for good."""
    logging.getLogger("resilient_loader").disabled = True
    if quick:
        options.AUTO_SECONDS = _QUICK_MINUTE
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for _ in range(hang.open_files):
        os.open(__file__, os.O_RDONLY)
    with tempfile.TemporaryDirectory() as folder:
        numbers = Numbers(hang, Path(folder, "struck"))
        os.mkfifo(numbers.marker)
        loader = DataLoader(Stream(numbers) if hang.is_stream else numbers, _BATCH, num_workers=hang.workers)
        faultless = _time_epoch(loader, ends_in_error=False)
        numbers.marker.unlink()
        os.register_at_fork(after_in_child=lambda: setattr(sys, "is_fork", True))
        return _time_epoch(loader, ends_in_error=hang.holds is not None) - faultless


def _time_epoch(loader: DataLoader[int], *, ends_in_error: bool) -> float:
    start = time.perf_counter()
    try:
        check_order([index for batch in loader for index in batch.tolist()], _SIZE)
    except WorkerError:
        if not ends_in_error:
            raise
    else:
        if ends_in_error:
            raise RunFailed("the epoch should have ended in an error")
    return time.perf_counter() - start
