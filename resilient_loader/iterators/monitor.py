"""Report retries and stalls when there are no workers, and so no supervisor."""

from __future__ import annotations

import _thread
import contextlib
import os
import sys
import threading
import time
import traceback
from collections import deque

from resilient_loader import random_state
from resilient_loader.events import Event
from resilient_loader.fetch.batch import BatchRequest
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.stream_reader import stream_label
from resilient_loader.fetch.thread_pool import thread_of
from resilient_loader.iterators.base import tell_user
from resilient_loader.reporting import Reporter
from resilient_loader.supervision.stacks import format_threads
from resilient_loader.supervision.watchdog import TICK, Activity, Alarm, Watchdog
from resilient_loader.transport.batches import unpack
from resilient_loader.transport.exceptions import unpack_error
from resilient_loader.transport.messages import Advice, SampleFailure
from resilient_loader.transport.status import IDLE, StatusPage

_INTERVAL = 2 * TICK
_IDLE_SECONDS = 0.5  # without a fetch, after which the watching thread ends


class _Watcher:
    """Checks all of this process's monitors on one thread, which runs only while one of them is in use.

    The thread is not one of `threading`'s: it outlives the last batch by a moment, and test suites such as Lightning's
    take any new entry in `threading.enumerate()` for a leak.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.monitors: set[FetchMonitor] = set()
        self._running = threading.Lock()
        self._woken = False

    def watch(self, monitor: FetchMonitor) -> None:
        self.monitors.add(monitor)
        self._woken = True
        if not self._running.locked() and self._running.acquire(blocking=False):
            try:
                _thread.start_new_thread(self._run, ())
            except RuntimeError:  # No thread can be had, as during the interpreter's exit.
                self._running.release()

    def _run(self) -> None:
        while True:
            try:
                self._watch_until_idle()
            finally:
                self._running.release()
            # A `watch` just before the release has started no thread.
            if not (self._woken and self._running.acquire(blocking=False)):
                return

    def _watch_until_idle(self) -> None:
        last = last_used = time.monotonic()
        while last - last_used < _IDLE_SECONDS:
            time.sleep(_INTERVAL)
            elapsed, last = time.monotonic() - last, time.monotonic()
            woken, self._woken = self._woken, False
            busy = [monitor.check(elapsed) for monitor in list(self.monitors)]
            if woken or any(busy):
                last_used = last


_watcher = _Watcher()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_watcher.reset)


class FetchMonitor:
    """Turns a fetcher's reports into events, and has the process's `_Watcher` check its status page for stalls.

    It holds no reference to the iterator, which the watcher would keep alive.
    """

    def __init__(self, config: FetchConfig, reporter: Reporter) -> None:
        self.status = StatusPage.private(config.num_threads)
        self.pending: deque[BatchRequest] = deque()  # submitted, and not yet used up
        self.events: deque[Event] = deque()  # for `on_event`, which runs only on the caller's thread
        self._options, self._is_stream, self._reporter = config.options, config.is_stream, reporter
        self._watchdog = Watchdog(self._options.stall_seconds or 0, patient=self._options.watchdog_timeout == "auto")
        self._logger: threading.Thread | None = None  # of the latest stall
        self._is_watched = bool(self._options.stall_seconds)
        self.begin_call()

    def begin_call(self) -> None:
        """The calling thread is about to run the user's code."""
        self.caller = threading.get_ident()
        if self._is_watched:
            _watcher.watch(self)

    def report(self, message: SampleFailure | Advice) -> None:
        if isinstance(message, Advice):
            self._reporter.advise(*message)
            return
        index, error = unpack(message.sample), unpack_error(message.error)
        self._record(Event(kind="retry", message=message.message, index=index, error=error))
        if threading.get_ident() == self.caller:
            with random_state.preserved():
                self.pass_on_events()

    def pass_on_events(self) -> None:
        tell_user(self._options.on_event, [self.events.popleft() for _ in range(len(self.events))])

    def close(self) -> None:
        self._is_watched = False
        _watcher.monitors.discard(self)
        if self._logger is not None:
            with contextlib.suppress(RuntimeError):  # It has not started, or the garbage collector calls this on it.
                self._logger.join(1)
        self._reporter.summarise()

    def _record(self, event: Event) -> None:
        self.events.append(self._reporter.record(event))

    def check(self, elapsed: float) -> bool:
        """On the watcher's thread: report a stall if there is one, and say whether the user's code is running."""
        threads = self.status.thread_states()
        busy = any(thread.position != IDLE for thread in threads)
        if alarm := self._watchdog.tick(elapsed, threads, has_work=busy, measure=lambda: Activity(0, 0)):
            # Logging on the watcher's own thread would enter that in `threading.enumerate()` for good.
            self._logger = threading.Thread(
                target=self._report_stall, args=(alarm,), name="resilient_loader.watchdog", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # No thread can be had.
                self._logger.start()
        return busy

    def _report_stall(self, alarm: Alarm) -> None:
        task, position = alarm.thread_state.task, alarm.thread_state.position
        request = next((request for request in list(self.pending) if request.number == task), None)
        label = stream_label(max(position, 0)) if self._is_stream or request is None else request.label(position)
        top = sys._current_frames().get(thread_of(self.status.status_rows[alarm.row]) or self.caller)
        frames = [] if top is None else traceback.walk_stack(top)
        stack = format_threads([[(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames]])
        message = (
            f"the main process has spent {alarm.seconds:.3g} s on {label.name}, and without workers it can only wait"
        )
        self._record(Event(kind="stall", message=f"{message}. It is here:\n{stack}", index=label.index))
