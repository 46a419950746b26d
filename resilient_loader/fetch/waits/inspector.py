"""Show the watchdog what a slow sample is waiting for, and end its HTTP request when the watchdog says so."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Sequence
from types import FrameType

from resilient_loader.compat import cpython, tcp, thread_waits
from resilient_loader.fetch.map_style.thread_pool import thread_of
from resilient_loader.fetch.waits import stack_waits
from resilient_loader.recovery.effects.requests import RequestLog, package_of
from resilient_loader.resources.pending_requests import PendingRequest, coroutine_frames, requests_in, stack_of
from resilient_loader.transport.status import AWAITED, IDLE, ORDER, Awaited, RequestOrder, StatusPage, ThreadState

SILENCE_SECONDS = 1.0

# These wait for another process by sleeping in a loop.
_LOCK_MODULES = ("filelock", "fasteners", "portalocker", "torch.utils.file_baton")


class WaitInspector:
    """Runs on a watching thread beside the fetcher's: a worker's monitor, or the main process's watcher.

    Only a thread that has stood still since the last call is looked at, so healthy work costs nothing.
    """

    def __init__(self, status: StatusPage, *, is_stream: bool, in_worker: bool) -> None:
        self._status, self._is_stream, self._in_worker = status, is_stream, in_worker
        self._before: list[ThreadState] = []
        self._log: weakref.ref[RequestLog] | None = None
        self._silences: dict[int, stack_waits.SilenceClock] = {}  # by row
        self.all_wait_for_locks = False  # as far as the stacks show, if the kernel does not tell

    def follow(self, log: RequestLog) -> None:
        self._log = weakref.ref(log)

    def inspect(self, first_thread: int | None) -> bool:
        """`first_thread` writes the first row. Returns whether any thread stands still in the user's code."""
        before, self._before = self._before, self._status.thread_states()
        still = [old == new and new.position != IDLE for old, new in itertools.zip_longest(before, self._before)]
        log = self._log() if self._log else None
        if log and any(still):
            with cpython.thread_frames() as tops:
                self._show_waits(still, tops, log, first_thread)
        else:
            self._show_waits(still, {}, log, first_thread)
        return any(still)

    def _show_waits(
        self, still: list[bool], tops: dict[int, FrameType], log: RequestLog | None, first_thread: int | None
    ) -> None:
        self._silences = {row: clock for row, clock in self._silences.items() if still[row]}
        fetching: dict[int, Awaited] = {}
        for row, (status_row, thread_state) in enumerate(zip(self._status.status_rows, self._before, strict=True)):
            awaited, order = Awaited.UNKNOWN, RequestOrder(status_row[ORDER])
            if log and still[row]:
                stack = stack_of(tops.get(thread := thread_of(status_row) or first_thread or 0))
                requests = self._silent_requests(row, self._frames_at_work(stack, tops))
                awaited = self._classify(stack, requests, thread_state, log)
                fetching[thread] = awaited
                if order and awaited.is_response and ThreadState.of(status_row) == thread_state:
                    log.on_ended(thread_state[:2], give_up=order is RequestOrder.GIVE_UP)
                    for request in requests:
                        tcp.shut_down(request.socket.fileno())
                    awaited = Awaited.UNKNOWN
            status_row[AWAITED] = awaited
            if order:
                status_row[ORDER] = RequestOrder.NONE
        reads_stacks = bool(tops) and self._in_worker and not thread_waits.are_reported()
        self.all_wait_for_locks = reads_stacks and stack_waits.all_wait_for_locks(tops, fetching)

    def _silent_requests(self, row: int, frames: list[FrameType]) -> list[PendingRequest]:
        def seconds_quiet(request: PendingRequest) -> float:
            if facts := tcp.facts_of(request.socket.fileno()):
                return facts.seconds_quiet
            return self._silences.setdefault(row, stack_waits.SilenceClock()).seconds(frames)

        return [request for request in requests_in(frames) if seconds_quiet(request) >= SILENCE_SECONDS]

    def _frames_at_work(self, stack: list[FrameType], tops: dict[int, FrameType]) -> list[FrameType]:
        """A thread that waits on a lock has handed its request to another. In the main process, not any other."""
        if requests_in(own := [*stack, *coroutine_frames(stack)]):
            return own
        if not (self._in_worker and stack and package_of(stack[0]) == "threading"):
            return []
        fetching = {thread_of(status_row) for status_row in self._status.status_rows} | {threading.main_thread().ident}
        fetching.add(threading.get_ident())
        others = [frame for thread, top in tops.items() if thread not in fetching for frame in stack_of(top)]
        return [*others, *coroutine_frames(others)]

    def _classify(
        self, stack: list[FrameType], silent: Sequence[PendingRequest], thread_state: ThreadState, log: RequestLog
    ) -> Awaited:
        if any(str(frame.f_globals.get("__name__")).startswith(_LOCK_MODULES) for frame in stack):
            return Awaited.PROGRAM
        if stack and package_of(stack[0]) in ("subprocess", "selectors") and "subprocess" in map(package_of, stack):
            return Awaited.SUBPROCESS
        if not silent:
            may_wait = stack and not thread_waits.are_reported() and stack_waits.may_wait_for_a_program(stack[0])
            return Awaited.PROGRAM if may_wait else Awaited.UNKNOWN
        if log.is_polling or any(not each.is_repeatable or (each.is_endless and self._is_stream) for each in silent):
            return Awaited.PROGRAM
        return Awaited.RESPONSE_AFTER_SIDE_EFFECT if log.had_side_effect(thread_state[:2]) else Awaited.RESPONSE
