"""Report retries and stalls when there are no workers, and so no supervisor."""

from __future__ import annotations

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


class FetchMonitor:
    """Turns a fetcher's reports into events, and watches its status page on a thread of its own.

    It holds no reference to the iterator, which its thread would keep alive.
    """

    def __init__(self, config: FetchConfig, reporter: Reporter) -> None:
        self.status = StatusPage.private(config.num_threads)
        self.pending: deque[BatchRequest] = deque()  # submitted, and not yet used up
        self.events: deque[Event] = deque()  # for `on_event`, which runs only on the caller's thread
        self.caller = threading.get_ident()
        self._options, self._is_stream, self._reporter = config.options, config.is_stream, reporter
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="resilient_loader.watchdog", daemon=True)
        if self._options.stall_seconds:
            self._thread.start()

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
        self._closed.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(1)
        self._reporter.summarise()

    def _record(self, event: Event) -> None:
        self.events.append(self._reporter.record(event))

    def _watch(self) -> None:
        watchdog = Watchdog(self._options.stall_seconds or 0, patient=self._options.watchdog_timeout == "auto")
        last = time.monotonic()
        while not self._closed.wait(2 * TICK):
            elapsed, last = time.monotonic() - last, time.monotonic()
            threads = self.status.thread_states()
            busy = any(thread.position != IDLE for thread in threads)
            if alarm := watchdog.tick(elapsed, threads, has_work=busy, measure=lambda: Activity(0, 0)):
                self._report_stall(alarm)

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
