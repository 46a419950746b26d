"""What a worker tells of itself beside its times: its memory, and whether threads could share its dataset."""

from __future__ import annotations

import contextlib
from typing import Any

import psutil

from resilient_loader.fetch.config import FetchConfig
from resilient_loader.resources.thread_safety import threads_can_share
from resilient_loader.transport.timings import Timings

_IO_BEFORE_WALK = 0.2  # seconds


class Observations:
    """A dataset may open its files on first use, so the main process's copy does not show that threads cannot share it.

    The first worker looks, once, and only when it has waited for enough I/O that `concurrency` may be advised.
    """

    def __init__(self, dataset: Any, config: FetchConfig, worker: int) -> None:
        self._dataset = dataset
        self._will_walk = worker == 0 and config.num_threads == 1 and not config.is_stream
        self._io_seconds = 0.0
        self._process: psutil.Process | None = None
        self._first_size = 0

    def add_to(self, timings: Timings) -> Timings:
        with contextlib.suppress(psutil.Error, OSError):
            self._process = self._process or psutil.Process()
            size = self._process.memory_info().rss
            self._first_size = self._first_size or size
            timings.resident = self._first_size, size
        if self._will_walk and timings.usage.io_share > 0.5:
            self._io_seconds += timings.reading
            if self._io_seconds > _IO_BEFORE_WALK:
                self._will_walk, timings.unshareable = False, not threads_can_share(self._dataset)
        return timings
