"""The threads of `concurrency`."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Sequence

from resilient_loader.compat.cuda import CurrentStream
from resilient_loader.torch_modes import TorchModes
from resilient_loader.transport.status import set_thread_row

Work = Callable[[memoryview], None]  # is called with its thread's row of the status page

_CLOSE_SECONDS = 1.0


class _FetchThread(threading.Thread):
    def __init__(self, serve: Work, status_row: memoryview) -> None:
        super().__init__(target=serve, args=(status_row,), name="resilient_loader.fetch", daemon=True)
        self.status_row = status_row


def thread_of(status_row: memoryview) -> int | None:
    """The id of the fetch thread that writes to this row, if one does."""
    threads = (thread for thread in threading.enumerate() if isinstance(thread, _FetchThread))
    return next((thread.ident for thread in threads if thread.status_row is status_row), None)


class FetchThreadPool:
    """One thread for each status row, with the torch modes and the GPU of the thread that made the pool.

    They are daemons, unlike those of `ThreadPoolExecutor`: one that hangs must not keep the process from ending.
    """

    def __init__(self, status_rows: Sequence[memoryview], initializer: Callable[[], None]) -> None:
        self._queue: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._modes, self._stream, self._initializer = TorchModes.capture(), CurrentStream(), initializer
        self._threads = [_FetchThread(self._serve, row) for row in status_rows]
        for thread in self._threads:
            thread.start()

    def submit(self, work: Work) -> None:
        self._queue.put(work)

    def close(self) -> None:
        for _ in self._threads:
            self._queue.put(None)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector may close the pool from inside it
                thread.join(max(deadline - time.monotonic(), 0))

    def _serve(self, status_row: memoryview) -> None:
        set_thread_row(status_row)
        self._modes.apply()
        self._stream.adopt_thread()
        self._initializer()
        while (work := self._queue.get()) is not None:
            work(status_row)
            del work  # or an idle thread would keep its last sample alive
