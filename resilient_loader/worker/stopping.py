"""How a worker ends once the main process has hung up: it finishes what it has begun, and begins nothing else."""

from __future__ import annotations

import contextlib
import select
import signal
import socket
import threading
import time
from typing import Any

from resilient_loader.fetch.map_style.rng_turns import SampleCancelled
from resilient_loader.transport.messages import TaskResult
from resilient_loader.transport.status import IDLE, POSITION
from resilient_loader.worker.loop import Worker

_CTRL_C_SECONDS = 1.0  # for the batch in hand, when Ctrl-C has ended the loop
_POLL_SECONDS = 0.005


class HangUp:
    """Tells whether the other end of any of some sockets is closed, however much is unread. It is for one thread."""

    def __init__(self, *ends: socket.socket) -> None:
        self._poll = select.poll() if hasattr(select, "poll") else None
        for end in ends:
            if self._poll:
                self._poll.register(end, select.POLLHUP)

    def wait(self, seconds: float) -> bool:
        if self._poll is None:
            time.sleep(seconds)
        return bool(self._poll and self._poll.poll(1000 * seconds))


class StoppableWorker(Worker):
    """A worker that another thread can `stop`. It runs on the main thread, whose SIGINT handler it sets."""

    _stopping = _in_task = _saw_ctrl_c = False

    def run(self, *args: Any) -> None:
        self._hang_up, self._closing = HangUp(self._channel.socket), threading.Lock()
        signal.signal(signal.SIGINT, self._handle_interrupt)
        try:
            super().run(*args)
        except (KeyboardInterrupt, SampleCancelled):
            if not self._stopping:
                raise
        finally:
            self._in_task = False
            if self._config.num_threads > 1:
                self._begin_no_more()
                # The threads of `concurrency` are daemons, which the exit would cut off in mid-sample.
                while self._hang_up.wait(0) and not self._saw_ctrl_c and self._is_busy(first_row=1):
                    time.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        """Return once the main thread has no task, or has been interrupted in it."""
        self._stopping, began = True, time.monotonic()
        self._begin_no_more()
        while self._in_task:
            time.sleep(_POLL_SECONDS)
            # Under torch, Ctrl-C unwinds a worker's stack, which releases its locks and closes its files.
            out_of_patience = self._saw_ctrl_c and time.monotonic() - began > _CTRL_C_SECONDS
            waits_for_dropped_samples = self._config.num_threads > 1 and not self._is_busy(first_row=0)
            if self._in_task and (out_of_patience or waits_for_dropped_samples):
                with contextlib.suppress(OSError):
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
                return

    def _begin_no_more(self) -> None:
        if self._retrier:
            self._retrier.closed = True
        if self._fetcher and self._config.num_threads > 1 and self._closing.acquire(blocking=False):
            self._fetcher.close()

    def _is_busy(self, first_row: int) -> bool:
        return any(status_row[POSITION] != IDLE for status_row in self._status.status_rows[first_row:])

    def _handle_interrupt(self, *_: object) -> None:
        """Ctrl-C alone ends no worker: it reaches the whole process group, and a notebook's loop may go on."""
        if not self._stopping:
            self._saw_ctrl_c = True
        elif self._in_task:
            raise KeyboardInterrupt

    def _pause(self, seconds: float) -> None:
        if self._hang_up.wait(seconds):
            raise EOFError

    def _run_task(self, *args: Any) -> TaskResult:
        self._in_task, self._saw_ctrl_c = True, False
        try:
            if self._hang_up.wait(0):
                raise EOFError
            return super()._run_task(*args)
        finally:
            self._in_task = False
