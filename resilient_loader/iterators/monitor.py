"""Report retries and stalls, and sample lines, when there are no workers, and so no supervisor."""

from __future__ import annotations

import _thread
import contextlib
import functools
import threading
import time
import traceback
from collections import deque

from resilient_loader import random_state
from resilient_loader.compat import cpython
from resilient_loader.compat.forks import register_at_fork
from resilient_loader.diagnostics.timing.lines import EAGER_INTERVAL
from resilient_loader.diagnostics.timing.profiler import Profiler
from resilient_loader.events import Event
from resilient_loader.fetch.batch import BatchRequest, stream_label
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.map_style.thread_pool import thread_of
from resilient_loader.iterators.base import tell_user
from resilient_loader.reporting import Reporter
from resilient_loader.supervision.stacks import format_threads
from resilient_loader.supervision.stalls.condition import Activity
from resilient_loader.supervision.stalls.watchdog import TICK, Alarm, Watchdog
from resilient_loader.supervision.wording import Incident
from resilient_loader.transport.batches import unpack
from resilient_loader.transport.exceptions import unpack_error
from resilient_loader.transport.messages import Advice, Replaying, Report
from resilient_loader.transport.status import IDLE, Awaited, StatusPage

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
            self._sample_lines(until=last + _INTERVAL)
            elapsed, last = time.monotonic() - last, time.monotonic()
            woken, self._woken = self._woken, False
            busy = [monitor.check(elapsed) for monitor in list(self.monitors)]
            if woken or any(busy):
                last_used = last

    def _sample_lines(self, until: float) -> None:
        while (left := until - time.monotonic()) > 0:
            is_eager = any(monitor.profiler.lines.is_eager for monitor in list(self.monitors))
            time.sleep(interval := min(left, EAGER_INTERVAL) if is_eager else left)
            for monitor in list(self.monitors):
                monitor.profiler.lines.look(monitor.status, monitor.caller, interval)


_watcher = _Watcher()
register_at_fork(after_in_child=_watcher.reset)


class FetchMonitor:
    """Turns a fetcher's reports into events, and has the process's `_Watcher` check its status page for stalls.

    It holds no reference to the iterator, which the watcher would keep alive.
    """

    def __init__(self, config: FetchConfig, reporter: Reporter, profiler: Profiler) -> None:
        self.profiler = profiler
        self.status = StatusPage.private(config.num_threads)
        self.pending: deque[BatchRequest] = deque()  # submitted, and not yet used up
        self.events: deque[Event] = deque()  # for `on_event`, which runs only on the caller's thread
        self._options, self._is_stream, self._reporter = config.options, config.is_stream, reporter
        self._logger: threading.Thread | None = None  # of the latest stall
        self._is_watched = True
        self.caller = threading.get_ident()
        _watcher.watch(self)

    # It is made on the watcher's thread, which a short epoch never meets.
    @functools.cached_property
    def _watchdog(self) -> Watchdog:
        return Watchdog(self._options.stall_seconds or 0, _Unobserved(), patient=False)

    def begin_call(self) -> None:
        """The calling thread is about to fetch a batch."""
        self.caller = threading.get_ident()
        if self._is_watched:
            _watcher.watch(self)
        self.profiler.begin()

    def report(self, message: Report) -> None:
        if isinstance(message, Advice):
            self._reporter.advise(*message)
            return
        if isinstance(message, Replaying):
            self._reporter.note_replay(*message)
            return
        index, error = unpack(message.sample), unpack_error(message.error) if message.error else None
        self._record(Event(kind=message.kind, message=message.message, index=index, error=error), message.delay)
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

    def _record(self, event: Event, backoff: float = 0) -> None:
        self.events.append(self._reporter.record(event, backoff))

    def check(self, elapsed: float) -> bool:
        """On the watcher's thread: report a stall if there is one, and say whether the user's code is running."""
        threads = self.status.thread_states()
        busy = any(thread.position != IDLE for thread in threads)
        if not self._options.stall_seconds:
            return busy
        if alarm := self._watchdog.tick(elapsed, threads, has_work=busy):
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
        with cpython.thread_frames() as tops:
            top = tops.get(thread_of(self.status.status_rows[alarm.row]) or self.caller)
            frames = [] if top is None else list(traceback.walk_stack(top))
        stack = format_threads([[(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames]])
        incident = Incident(f"the main process has spent {alarm.seconds:.3g} s on {label.name}", label.index, stack)
        self._record(Event(kind="stall", message=incident.cannot_be_ended(), index=label.index))


class _Unobserved:
    """The main process's activity is the training loop's too, so it says nothing of a sample."""

    def activity(self) -> Activity:
        return Activity()

    def deadlock_signature(self) -> None:
        return None

    def thread_id(self, row: int) -> int:
        return 0

    def awaited(self, row: int) -> Awaited:
        return Awaited.UNKNOWN
