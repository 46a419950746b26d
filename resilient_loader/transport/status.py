"""A page of shared memory where a worker says what it is doing. It costs one store, and survives the worker.

The page has a header, then a row for each thread that runs user code. Then come the `EffectTable` and stack dumps.
"""

from __future__ import annotations

import contextlib
import enum
import mmap
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from resilient_loader.compat import linux
from resilient_loader.compat.writes import Counters, counters_of
from resilient_loader.transport.effects import TABLE_SIZE, EffectTable, Stamp

# The header's cells.
_HEADER_CELLS = 23
(
    PID,
    EXITED,
    EXIT_CODE,
    FINAL_TIME,  # These three are the kernel's counters at its death, if they are known.
    FINAL_WRITTEN,
    FINAL_DIRTIED,
    VERDICT,  # a `Verdict` for a worker that stands by
    STARTED,  # set once the worker can dump its stacks
    WANTS_DUMP,  # set by the main process, until the monitor thread has shown the stacks
    FINISHED_A_TASK,
    FINISHED_A_SAMPLE,  # on one of the threads of `concurrency`, whose positions do not show that
    MONITOR_THREAD,  # the kernel's ids for the loader's own threads, which are no sign of life
    READER_THREAD,
    TCP_BYTES,  # These two are brought up to date while a thread stands still.
    AWAITS_ANSWER,
    ALL_WAIT_FOR_LOCKS,  # as the stacks show, where the kernel does not tell
    HIDES_WAITS,  # set by the main process, if the kernel does not tell it what the threads wait for
    MAY_TAKE_ITEMS,  # It has talked to something other than a store of objects, so a second try may lose items.
    HAS_WRITTEN,  # to a file or a folder, from Python
    HAS_ALARM,  # A timer's signal is due, whose handler may end any wait.
    WRITTEN_AT_START,  # bytes, by the main thread before any of the user's code
    HTTP_PORT,  # of its latest request
    MUST_STAND_BY,  # after its next batch, because memory is short
) = range(_HEADER_CELLS)
# A row's cells: the task's number, the position in it, a count of heartbeats, the kernel's id for its thread unless
# that is the main one, an `Awaited`, and its nanoseconds in `watchdog_paused`.
# Then come the latest positions that have used the network and opened a file to read it, and the kernel's counters as
# its sample began.
_ROW_CELLS = 11
TASK, POSITION, BEATS, THREAD, AWAITED, PAUSED, ON_NETWORK, IN_A_FILE, MARKED_AT, WRITTEN, DIRTIED = range(_ROW_CELLS)
# A position is that of a sample in its batch or stream, or else one of these.
IDLE, BOOT, SETUP, WHOLE_BATCH, COLLATE = range(-1, -6, -1)

EARLIER_TASK = -1  # in the place of a task's number, while a new worker fetches an earlier batch again

_DUMP_SPACE = 1 << 20

_this_thread = threading.local()
_heartbeat_pages: weakref.WeakSet[StatusPage] = weakref.WeakSet()


class ThreadState(NamedTuple):
    """A copy of one row. It stays the same only while its thread makes no progress."""

    task: int
    position: int
    beats: int

    @classmethod
    def of(cls, status_row: memoryview) -> ThreadState:
        return cls(*status_row[:THREAD])


class Awaited(enum.IntEnum):
    """What the stack of a thread that stands still shows it to be waiting for."""

    UNKNOWN = 0
    SUBPROCESS = 1
    PROGRAM = 2  # as for a file lock
    EVENT = 3  # of Python's, which is also a way to sleep


class Verdict(enum.IntEnum):
    """What a worker that stands by is told. If a new worker takes over, it is told nothing."""

    WAIT = 0
    GO_ON = 1
    TRUSTED = 2  # It need not ask again after the same errors.


def has_used_network(status_row: memoryview) -> bool:
    return status_row[ON_NETWORK] == status_row[POSITION] != IDLE


def has_read_a_file(status_row: memoryview) -> bool:
    return status_row[IN_A_FILE] == status_row[POSITION] != IDLE


def counters_in(status_row: memoryview) -> Counters:
    return Counters(*status_row[MARKED_AT:])


def note_final_counters(header: memoryview, pid: int) -> None:
    """Of a worker that has ended, and has not been reaped."""
    if not header[FINAL_TIME] and (counters := counters_of(pid)):
        header[FINAL_TIME], header[FINAL_WRITTEN], header[FINAL_DIRTIED] = counters


def heartbeat() -> None:
    """Restart the watchdog's clock. Call it now and then from long, healthy work in a dataset."""
    own_row = thread_row()
    if own_row is not None:
        own_row[BEATS] += 1
        return
    # A thread without a row may be working for any of the others, so its heartbeat counts for them all.
    for page in list(_heartbeat_pages):
        for status_row in page.status_rows:
            status_row[BEATS] += 1


def thread_row() -> memoryview | None:
    """This thread's row, if it is one of the threads of `concurrency`."""
    return getattr(_this_thread, "status_row", None)


def set_thread_row(status_row: memoryview) -> None:
    """Give this thread a row of its own, so that its heartbeats do not count for other threads."""
    _this_thread.status_row = status_row
    status_row[THREAD] = threading.get_native_id()


@contextlib.contextmanager
def watchdog_paused(status_row: memoryview) -> Iterator[None]:
    """Stop the watchdog's clock for this row. Use it while waiting for another thread, whose own clock is running."""
    position, status_row[POSITION] = status_row[POSITION], IDLE
    began = time.perf_counter_ns()
    try:
        yield
    finally:
        status_row[PAUSED] += time.perf_counter_ns() - began
        status_row[BEATS] += 1
        status_row[POSITION] = position


class StatusPage:
    """What each thread of one worker is doing, in memory that the watchdog can read without the worker's help.

    The main process calls `create`, and the worker calls `attach` with the key. Each of the worker's threads writes to
    its own row, without a lock, and the supervisor's thread reads `thread_states`:

        page.status_rows[0][POSITION] = 3  # this thread is fetching the batch's fourth sample
    """

    def __init__(self, memory: mmap.mmap | bytearray, threads: int) -> None:
        self._memory: mmap.mmap | bytearray = memory
        self._threads = threads
        self._dump_start = _dump_offset(threads)
        self._make_views()

    def _make_views(self) -> None:
        memory, size = memoryview(self._memory), _cells_size(self._threads)
        self.header = cells = memory[:size].cast("q")
        self.status_rows = [cells[at : at + _ROW_CELLS] for at in range(_HEADER_CELLS, len(cells), _ROW_CELLS)]
        self.effects = EffectTable(memory[size : size + TABLE_SIZE] or None)

    def _reset_rows(self, first_position: int) -> StatusPage:
        for status_row in self.status_rows:
            status_row[POSITION] = status_row[ON_NETWORK] = status_row[IN_A_FILE] = IDLE
        self.status_rows[0][POSITION] = first_position
        return self

    @classmethod
    def private(cls, threads: int) -> StatusPage:
        """A page in ordinary memory, for `num_workers=0`. This process's heartbeats count on it."""
        status = cls(bytearray(_cells_size(threads)), threads)._reset_rows(IDLE)
        _heartbeat_pages.add(status)
        return status

    @classmethod
    def create(cls, threads: int) -> tuple[StatusPage, int | str]:
        """A new page, and the descriptor (on Windows, the name) by which a worker attaches to it."""
        size = _dump_offset(threads) + _DUMP_SPACE
        key = uuid.uuid4().hex if sys.platform == "win32" else linux.anonymous_file(size)
        try:
            return cls.attach(key, threads)._reset_rows(BOOT), key
        except OSError:
            os.close(int(key))
            raise

    @classmethod
    def attach(cls, key: int | str, threads: int) -> StatusPage:
        size = _dump_offset(threads) + _DUMP_SPACE
        if sys.platform == "win32":
            return cls(mmap.mmap(-1, size, tagname=key), threads)
        os.lseek(int(key), _dump_offset(threads), os.SEEK_SET)
        return cls(mmap.mmap(int(key), size), threads)

    def receive_heartbeats(self) -> None:
        """In a new worker: send this process's heartbeats to this page, and not to those inherited from the parent."""
        _heartbeat_pages.clear()
        _heartbeat_pages.add(self)
        with contextlib.suppress(AttributeError):
            del _this_thread.status_row

    def row(self) -> memoryview:
        """The calling thread's. A library's own thread works for the first."""
        return thread_row() or self.status_rows[0]

    def stamp(self) -> Stamp:
        row = self.row()
        return row[TASK], row[POSITION]

    def thread_states(self) -> list[ThreadState]:
        return list(map(ThreadState.of, self.status_rows))

    def awaited(self, row: int) -> Awaited:
        return Awaited(self.status_rows[row][AWAITED])

    def show_stacks(self, text: str) -> None:
        """In the worker, as the answer to `WANTS_DUMP`."""
        data, start = text.encode(errors="replace")[1 - _DUMP_SPACE :] + b"\0", _stacks_offset(self._threads)
        self._memory[start : start + len(data)] = data
        self.header[WANTS_DUMP] = 0

    def stacks(self) -> str:
        start = _stacks_offset(self._threads)
        return self._memory[start : self._memory.find(b"\0", start)].decode(errors="replace")

    @property
    def dumped_bytes(self) -> int:
        """The size of the dumps that have been taken."""
        return self._dump_start - _dump_offset(self._threads)

    def take_dump(self) -> str:
        """The stack dumps that faulthandler has written since the last call."""
        end = self._memory.find(b"\0", self._dump_start)
        text = self._memory[self._dump_start : max(end, 0)]
        self._dump_start += len(text)
        return text.decode(errors="replace")

    def detach(self) -> None:
        """Keep the last values, and let go of the shared page."""
        self._memory = bytearray(self.header)
        self._make_views()


def _cells_size(threads: int) -> int:
    return 8 * (_HEADER_CELLS + _ROW_CELLS * threads)


def _stacks_offset(threads: int) -> int:
    return _cells_size(threads) + TABLE_SIZE


def _dump_offset(threads: int) -> int:
    return _stacks_offset(threads) + _DUMP_SPACE
