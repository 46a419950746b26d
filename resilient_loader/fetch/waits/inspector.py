"""Show the watchdog what the stack of a slow sample says that it is waiting for."""

from __future__ import annotations

import itertools
from types import FrameType

from resilient_loader.compat import cpython
from resilient_loader.compat.cpython import package_of, stack_of
from resilient_loader.fetch.map_style.thread_pool import thread_of
from resilient_loader.fetch.waits import stack_waits
from resilient_loader.transport.status import AWAITED, HIDES_WAITS, IDLE, Awaited, StatusPage, ThreadState

SILENCE_SECONDS = 1.0

# These wait for another process by sleeping in a loop.
_LOCK_MODULES = ("filelock", "fasteners", "portalocker", "torch.utils.file_baton")


class WaitInspector:
    """Runs on a worker's monitor thread. Only a thread that has stood still since the last call is looked at."""

    def __init__(self, status: StatusPage) -> None:
        self._status, self._before = status, list[ThreadState]()
        self.all_wait_for_locks = False  # as far as the stacks show, if the kernel does not tell

    def inspect(self, first_thread: int | None) -> bool:
        """`first_thread` writes the first row. Returns whether any thread stands still in the user's code."""
        before, self._before = self._before, self._status.thread_states()
        still = [old == new and new.position != IDLE for old, new in itertools.zip_longest(before, self._before)]
        if any(still):
            with cpython.thread_frames() as tops:
                self._show_waits(still, tops, first_thread)
        else:
            self._show_waits(still, {}, first_thread)
        return any(still)

    def _show_waits(self, still: list[bool], tops: dict[int, FrameType], first_thread: int | None) -> None:
        fetching: dict[int, Awaited] = {}
        reads_stacks = bool(tops and self._status.header[HIDES_WAITS])
        for is_still, status_row in zip(still, self._status.status_rows, strict=True):
            awaited = Awaited.UNKNOWN
            if is_still:
                thread = thread_of(status_row) or first_thread or 0
                awaited = fetching[thread] = _classify(stack_of(tops.get(thread)), reads_stacks)
            status_row[AWAITED] = awaited
        self.all_wait_for_locks = reads_stacks and stack_waits.all_wait_for_locks(tops, fetching)


def _classify(stack: list[FrameType], reads_stacks: bool) -> Awaited:
    if any(str(frame.f_globals.get("__name__")).startswith(_LOCK_MODULES) for frame in stack):
        return Awaited.PROGRAM
    if stack and package_of(stack[0]) in ("subprocess", "selectors") and "subprocess" in map(package_of, stack):
        return Awaited.SUBPROCESS
    if stack and package_of(stack[0]) == "threading":
        return Awaited.EVENT
    may_wait = stack and reads_stacks and stack_waits.may_wait_for_a_program(stack[0])
    return Awaited.PROGRAM if may_wait else Awaited.UNKNOWN
