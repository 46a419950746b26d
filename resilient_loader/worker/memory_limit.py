"""Measure a worker against `max_worker_memory`."""

import os
import time

import psutil

from resilient_loader.compat import linux


class MemoryLimit:
    """Made when a worker starts, and asked after each batch. A limit of None is never exceeded."""

    def __init__(self, limit: float | None) -> None:
        self._limit = limit
        self._process = psutil.Process(os.getpid()) if limit else None
        # gVisor calls every page private, even those of the main process. Only the growth is known there.
        self._at_start: int | None = None
        if limit and linux.hides_shared_pages():
            linux.release_freed_memory()  # Released later, the main process's free heap would hide as much growth.
            self._at_start = linux.anonymous_bytes()
        self._shared = 0  # resident bytes that were not private, when last measured
        self._next_measurement = 0.0
        self.was_within = False

    def excess(self) -> int:
        """The process's private bytes if they are past the limit, and otherwise 0."""
        if self._limit is None or self._process is None:
            return 0
        size = self._process.memory_info().rss
        # Private memory is costly to measure. It grows with the resident size, or slowly as inherited pages are copied.
        if size - self._shared > self._limit or (size > self._limit and time.monotonic() > self._next_measurement):
            began = time.thread_time()
            linux.release_freed_memory()
            private = self._private_bytes(self._process)
            self._shared = self._process.memory_info().rss - private
            self._next_measurement = time.monotonic() + 10 * (time.thread_time() - began)
            if private > self._limit:
                return private
        self.was_within = True
        return 0

    def _private_bytes(self, process: psutil.Process) -> int:
        if self._at_start is None:
            return int(process.memory_full_info().uss)
        return linux.anonymous_bytes() - self._at_start
