"""Decide when a worker has stalled. No I/O, and no clock: time comes in as ticks.

Adding up capped ticks, instead of reading a clock, keeps a suspended job from looking like a stalled worker.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from resilient_loader.transport.status import BOOT, IDLE, ThreadState

TICK = 0.1  # seconds

_CPU_FLOOR, _CPU_SHARE = 0.025, 0.01  # A polling loop uses less CPU than this, and does not count as activity.


class Activity(NamedTuple):
    cpu_seconds: float
    bytes_moved: int


class Alarm(NamedTuple):
    row: int
    thread_state: ThreadState
    seconds: float
    stalled: bool  # If false, the work is only slow, which is logged and no more.


class Watchdog:
    """Watches one process. With `patient`, as under "auto", a process that computes or does I/O has not stalled.

    Whatever the limit, a process that has not reached the user's code may be inactive for `boot_seconds`.
    """

    def __init__(self, limit: float, *, patient: bool, boot_seconds: float = 0.0) -> None:
        self._limit, self._patient, self._boot_limit = limit, patient, max(limit, boot_seconds)
        self._thread_states: Sequence[ThreadState] = ()
        self._clocks: list[float] = []
        self._next_alarm: list[float] = []
        self._stall_reported = False
        self._inactive = self._unmeasured = 0.0
        self._activity: Activity | None = None

    def tick(
        self,
        elapsed: float,
        thread_states: Sequence[ThreadState],
        *,
        has_work: bool,
        measure: Callable[[], Activity],
        earlier_stalls: Callable[[ThreadState], int] = lambda thread_state: 0,
    ) -> Alarm | None:
        elapsed = min(elapsed, 3 * TICK)
        if len(self._clocks) != len(thread_states) or not has_work:
            self._thread_states, self._clocks, self._next_alarm = (
                (),
                [0.0] * len(thread_states),
                [1.0] * len(thread_states),
            )
        for row, thread_state in enumerate(thread_states):
            still = bool(self._thread_states) and thread_state == self._thread_states[row]
            self._clocks[row] = self._clocks[row] + elapsed if still else 0.0
            self._next_alarm[row] = self._next_alarm[row] if still else 1.0
        if thread_states != self._thread_states:
            self._inactive, self._unmeasured, self._activity, self._stall_reported = 0.0, 0.0, None, False
        else:
            self._track_activity(elapsed, measure)
        self._thread_states = thread_states
        in_user_code = [row for row, thread_state in enumerate(thread_states) if thread_state.position != IDLE]
        alarms = (self._judge(row, earlier_stalls) for row in in_user_code or [0])
        return next(filter(None, alarms), None)

    def _track_activity(self, elapsed: float, measure: Callable[[], Activity]) -> None:
        self._inactive += elapsed
        self._unmeasured += elapsed
        if self._unmeasured < self._limit / 20:
            return
        self._unmeasured = 0.0
        before, now = self._activity, measure()
        if before is None:
            self._activity = now
        elif now.bytes_moved != before.bytes_moved or (
            abs(now.cpu_seconds - before.cpu_seconds) > _CPU_FLOOR + _CPU_SHARE * self._inactive
        ):
            self._activity, self._inactive = now, 0.0

    def _judge(self, row: int, earlier_stalls: Callable[[ThreadState], int]) -> Alarm | None:
        thread_state, seconds = self._thread_states[row], self._clocks[row]
        if seconds < self._limit:
            return None
        limit = (self._boot_limit if thread_state.position == BOOT else self._limit) * 2 ** earlier_stalls(thread_state)
        strict = not self._patient and thread_state.position not in (IDLE, BOOT)
        stalled = (seconds if strict else self._inactive) >= limit
        # A worker that is not replaced is reported again after twice the time.
        if (stalled and not self._stall_reported) or seconds >= limit * self._next_alarm[row]:
            if not stalled and (self._inactive > limit * 0.9 or thread_state.position == BOOT):
                return None
            self._stall_reported = self._stall_reported or stalled
            self._next_alarm[row] = 2 * seconds / limit
            return Alarm(row, thread_state, seconds, stalled)
        return None
