"""A page of shared memory where a worker says what it is doing. It costs one store, and survives the worker.

The page has a header, then a slot for each thread that runs user code. The rest of the file takes stack dumps.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import threading
import uuid
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from resilient_loader.compat import linux

# The header's cells.
PID, EXITED, EXIT_CODE, STARTED, TCP_BYTES, PROVEN, LEAVING = range(7)
_HEADER = 7
# A slot's cells.
TASK, POSITION, BEATS = range(3)
_ROW = 3
# A position is that of a sample in its batch or stream, or else one of these.
IDLE, BOOT, SETUP, WHOLE_BATCH, COLLATE = range(-1, -6, -1)

_DUMP_SPACE = 1 << 20

_own = threading.local()
_watched: weakref.WeakSet[StatusPage] = weakref.WeakSet()


class ThreadState(NamedTuple):
    """One slot's content. It stands still only when its thread does."""

    task: int
    position: int
    beats: int


def heartbeat() -> None:
    """Restart the watchdog's clock. Call it now and then from long, healthy work in a dataset."""
    status_row = getattr(_own, "slot", None)
    for beating in (
        [status_row]
        if status_row is not None
        else [status_row for status in list(_watched) for status_row in status.status_rows]
    ):
        beating[BEATS] += 1


def adopt_row(status_row: memoryview) -> None:
    """Make this thread's heartbeats count for it alone."""
    _own.status_row = status_row


@contextlib.contextmanager
def off_the_clock(status_row: memoryview) -> Iterator[None]:
    """While a thread waits for another, whose own clock is running."""
    position, status_row[POSITION] = status_row[POSITION], IDLE
    try:
        yield
    finally:
        status_row[BEATS] += 1
        status_row[POSITION] = position


class StatusPage:
    def __init__(self, memory: mmap.mmap | bytearray, threads: int) -> None:
        self._memory: mmap.mmap | bytearray = memory
        self._threads = threads
        self._dump_start = _cells_size(threads)
        self._bind()

    def _bind(self) -> None:
        self.header = memoryview(self._memory)[: _cells_size(self._threads)].cast("q")
        self.status_rows = [self.header[start : start + _ROW] for start in range(_HEADER, len(self.header), _ROW)]

    def _clear(self, first: int) -> StatusPage:
        for status_row in self.status_rows:
            status_row[POSITION] = IDLE
        self.status_rows[0][POSITION] = first
        return self

    @classmethod
    def private(cls, threads: int) -> StatusPage:
        status = cls(bytearray(_cells_size(threads)), threads)._clear(IDLE)
        _watched.add(status)
        return status

    @classmethod
    def create(cls, threads: int) -> tuple[StatusPage, int | str]:
        """A new page, and the descriptor (on Windows, the name) by which a worker attaches to it."""
        size = _cells_size(threads) + _DUMP_SPACE
        key = uuid.uuid4().hex if sys.platform == "win32" else linux.anonymous_file(size)
        try:
            return cls.attach(key, threads)._clear(BOOT), key
        except OSError:
            os.close(int(key))
            raise

    @classmethod
    def attach(cls, key: int | str, threads: int) -> StatusPage:
        size = _cells_size(threads) + _DUMP_SPACE
        if sys.platform == "win32":
            return cls(mmap.mmap(-1, size, tagname=key), threads)
        os.lseek(int(key), _cells_size(threads), os.SEEK_SET)
        return cls(mmap.mmap(int(key), size), threads)

    def make_own(self) -> None:
        """Direct this process's heartbeats here."""
        _watched.clear()
        _watched.add(self)
        with contextlib.suppress(AttributeError):
            del _own.status_row

    def thread_states(self) -> list[ThreadState]:
        return [ThreadState(*status_row) for status_row in self.status_rows]

    def take_dump(self) -> str:
        """What has been written since the last call."""
        end = self._memory.find(b"\0", self._dump_start)
        text = self._memory[self._dump_start : max(end, 0)]
        self._dump_start += len(text)
        return text.decode(errors="replace")

    def detach(self) -> None:
        """Keep the last values, and let go of the shared page."""
        self._memory = bytearray(self.header)
        self._bind()


def _cells_size(threads: int) -> int:
    return 8 * (_HEADER + _ROW * threads)
