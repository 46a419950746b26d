"""The threads of `concurrency`."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence

from resilient_loader.compat.cuda import CurrentStream
from resilient_loader.torch_modes import TorchModes
from resilient_loader.transport.status import THREAD, set_thread_row

# It is called with its thread's row of the status page. False means that a rival has finished it, and ends the thread.
Work = Callable[[memoryview], bool]

_CLOSE_SECONDS = 1.0


class _FetchThread(threading.Thread):
    def __init__(self, serve: Callable[[memoryview, Work | None], None], row: memoryview, first: Work | None) -> None:
        super().__init__(target=serve, args=(row, first), name="resilient_loader.fetch", daemon=True)
        self.status_row = row


def thread_of(status_row: memoryview) -> int | None:
    """The id of the fetch thread that writes to this row, if one does."""
    threads = (thread for thread in threading.enumerate() if isinstance(thread, _FetchThread))
    return next((thread.ident for thread in threads if thread.status_row is status_row), None)


class FetchThreadPool:
    """Runs work in order, up to a limit at once. Each thread has a status row, and its maker's torch modes and GPU.

    They are daemons, unlike those of `ThreadPoolExecutor`: one that hangs must not keep the process from ending.
    """

    def __init__(self, status_rows: Sequence[memoryview], initializer: Callable[[], None]) -> None:
        self._modes, self._stream, self._initializer = TorchModes.capture(), CurrentStream(), initializer
        self._free_rows = list(reversed(status_rows))
        self._threads: set[_FetchThread] = set()
        self._queue: deque[Work] = deque()
        self._changed = threading.Condition()
        self._size = self._limit = self._running = 0
        self._is_closed = False

    @property
    def has_spare(self) -> bool:
        return bool(self._free_rows)

    def grow_to(self, size: int) -> None:
        while self._size < size and self._start_thread(None):
            self._size += 1

    def set_limit(self, limit: int) -> None:
        with self._changed:
            self._limit = limit
            self._changed.notify(max(min(limit - self._running, len(self._queue)), 0))

    def submit(self, work: Work) -> None:
        with self._changed:
            self._queue.append(work)
            if self._running < self._limit:
                self._changed.notify()

    def run_on_spare(self, rival: Work) -> bool:
        """Start a rival to work that is running. The thread that finishes the work stays in the pool."""
        try:
            return self._start_thread(rival)
        except RuntimeError:  # No thread can be had.
            return False

    def close(self, abandoned: Collection[int] = ()) -> None:
        """The work that has not begun is run too, and should end at once. `abandoned` threads are not waited for."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads.copy():
            # The garbage collector may close the pool from inside it.
            if thread.ident not in (None, threading.get_ident(), *abandoned):
                thread.join(max(deadline - time.monotonic(), 0))

    def _start_thread(self, first: Work | None) -> bool:
        if self._is_closed or not self._free_rows:
            return False
        self._threads = {thread for thread in self._threads if thread.is_alive()}
        self._threads.add(thread := _FetchThread(self._serve, self._free_rows.pop(), first))
        thread.start()
        return True

    def _serve(self, status_row: memoryview, work: Work | None) -> None:
        set_thread_row(status_row)
        self._modes.apply()
        self._stream.adopt_thread()
        self._initializer()
        work = work or self._take(finished=0)
        while work is not None and work(status_row):
            work = None  # or an idle thread would keep its last sample alive
            work = self._take(finished=1)
        status_row[THREAD] = 0
        self._free_rows.append(status_row)

    def _take(self, finished: int) -> Work | None:
        with self._changed:
            self._running -= finished
            while not (self._is_closed or (self._queue and self._running < self._limit)):
                self._changed.wait()
            self._running += 1
            return self._queue.popleft() if self._queue else None
