"""Decide when work that makes no progress is worth an alarm. No I/O, and no clock: it adds up capped ticks.

With a number for the limit, any call that lasts so long has stalled. Under "auto", only one that is deadlocked, stopped
or long alone has. Any other alarm says that a call is slow, and comes again after twice the time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from resilient_loader.supervision.stalls.condition import Activity, Condition, diagnose
from resilient_loader.transport.status import BOOT, IDLE, Awaited, ThreadState

TICK = 0.1  # seconds
LONGEST_TICK = 3 * TICK

# A fork that waits for threads which it has not inherited is ALONE. So is code that sleeps by waiting on an event.
_SUSPECT_ALONE, _STALLED_ALONE = 0.1, 6  # times the limit
_LOOKS_PER_LIMIT, _DEADLOCK_LOOKS_PER_LIMIT = 20, 120
_DEADLOCK_PROOF = 3  # equal signatures in a row


class Alarm(NamedTuple):
    row: int
    thread_state: ThreadState
    seconds: float
    stalled: bool  # If false, the work is only slow so far.
    condition: Condition = Condition.IDLE


class Observer(Protocol):
    """Looks at the watched process. Only `awaited` is cheap enough to call at every tick."""

    def activity(self) -> Activity: ...

    def deadlock_signature(self) -> object: ...

    def thread_id(self, row: int) -> int: ...

    def awaited(self, row: int) -> Awaited: ...


class Watchdog:
    """Watches one process. `patient` is for "auto".

    Whatever the limit, a process that has not reached the user's code may be inactive for `boot_seconds`.
    """

    def __init__(
        self,
        limit: float,
        observer: Observer,
        *,
        patient: bool,
        sees_deadlocks: bool = False,
        boot_seconds: float = 0.0,
    ) -> None:
        self._limit, self._observer, self._boot_limit = limit, observer, max(limit, boot_seconds)
        self._patient, self._sees_deadlocks = patient, patient or sees_deadlocks
        self._thread_states: Sequence[ThreadState] = ()
        self.clocks: list[float] = []  # how long each thread has stood still
        self._next_alarm: list[float] = []  # in multiples of `limit`
        self._forget_evidence()

    def _forget_evidence(self) -> None:
        self._condition, self._reported = Condition.IDLE, set[Condition]()
        self._activity: Activity | None = None
        self._inactive = self._stopped = self._since_look = self._since_signature = 0.0
        self._since_work, self._was_alone = math.inf, False
        self._signatures: list[object] = []

    def tick(
        self,
        elapsed: float,
        thread_states: Sequence[ThreadState],
        *,
        has_work: bool,
        earlier_stalls: Callable[[ThreadState], Sequence[float]] = lambda thread_state: (),
    ) -> Alarm | None:
        """`earlier_stalls` gives the seconds of each stall that earlier workers had on a thread's work."""
        elapsed = min(elapsed, LONGEST_TICK)
        if len(self.clocks) != len(thread_states) or not has_work:
            self._thread_states = ()
            self.clocks, self._next_alarm = [0.0] * len(thread_states), [1.0] * len(thread_states)
        for row, thread_state in enumerate(thread_states):
            still = bool(self._thread_states) and thread_state == self._thread_states[row]
            self.clocks[row] = self.clocks[row] + elapsed if still else 0.0
            self._next_alarm[row] = self._next_alarm[row] if still else 1.0
        all_still, self._thread_states = thread_states == self._thread_states, thread_states
        rows = [row for row, thread_state in enumerate(thread_states) if thread_state.position != IDLE] or [0]
        oldest = max(rows, key=self.clocks.__getitem__)
        if not all_still:
            self._forget_evidence()
        elif self._sees_deadlocks and self._is_deadlocked(elapsed):
            return Alarm(oldest, thread_states[oldest], self.clocks[oldest], True, Condition.DEADLOCKED)
        else:
            self._look(elapsed, oldest)
        alarms = (self._judge(row, earlier_stalls) for row in ([oldest] if self._patient else rows))
        return next(filter(None, alarms), None)

    def _is_deadlocked(self, elapsed: float) -> bool:
        self._since_signature += elapsed
        if self._since_signature < self._limit / _DEADLOCK_LOOKS_PER_LIMIT:
            return False
        self._since_signature, signature = 0.0, self._observer.deadlock_signature()
        self._signatures = [*(seen for seen in self._signatures if seen == signature), signature] if signature else []
        return len(self._signatures) == _DEADLOCK_PROOF

    def _look(self, elapsed: float, row: int) -> None:
        self._inactive += elapsed
        self._stopped += elapsed
        self._since_work += elapsed
        self._since_look += elapsed
        if self._since_look < self._limit / _LOOKS_PER_LIMIT:
            return
        observer, before = self._observer, self._activity
        self._activity = now = observer.activity()
        if before is not None:
            thread, awaited = observer.thread_id(row), observer.awaited(row)
            self._condition = diagnose(before, now, self._since_look, thread, awaited)
            if self._condition is Condition.WORKING:
                self._since_work = 0.0
                self._inactive = 0.0
            if self._condition is not Condition.STOPPED:
                self._stopped = 0.0
            # The user's code may wait for another program as long as it likes, and the loader's own code may not.
            if self._condition is Condition.AWAITS_PROGRAM and self._thread_states[row].position not in (IDLE, BOOT):
                self._inactive = 0.0
        self._since_look = 0.0

    def _judge(self, row: int, earlier_stalls: Callable[[ThreadState], Sequence[float]]) -> Alarm | None:
        thread_state, seconds = self._thread_states[row], self.clocks[row]
        if self._sees_deadlocks and self._is_newly_alone(row, seconds):
            return Alarm(row, thread_state, seconds, not self._patient, Condition.ALONE)
        if seconds < self._limit:
            return None
        earlier = earlier_stalls(thread_state)
        limit = (self._boot_limit if thread_state.position == BOOT else self._limit) * 2 ** len(earlier)
        if thread_state.position in (IDLE, BOOT):
            stalled = self._inactive >= limit
        elif not self._patient:
            stalled = seconds >= limit
        else:
            is_alone = self._condition is Condition.ALONE and self._inactive >= _STALLED_ALONE * self._limit
            limit, stalled = self._limit, is_alone or self._stopped >= self._limit
        # Work that goes on is reported again after twice the time.
        is_news = stalled and self._condition not in self._reported
        if not is_news and (seconds < limit * self._next_alarm[row] or (not stalled and self._is_nearly(row, limit))):
            return None
        self._reported |= {self._condition} if stalled else set()
        self._next_alarm[row] = 2 * seconds / limit
        works_in_bursts = not stalled and self._since_work < self._limit / 2
        return Alarm(row, thread_state, seconds, stalled, Condition.WORKING if works_in_bursts else self._condition)

    def _is_newly_alone(self, row: int, seconds: float) -> bool:
        is_due = self._condition is Condition.ALONE and seconds >= _SUSPECT_ALONE * self._limit
        if not is_due or self._was_alone or self._thread_states[row].position in (IDLE, BOOT):
            return False
        self._was_alone = True
        return self._observer.awaited(row) is not Awaited.EVENT

    def _is_nearly(self, row: int, limit: float) -> bool:
        """Whether a stall is about to be reported, so that a line about slowness would only precede it."""
        position = self._thread_states[row].position
        return position == BOOT or 0.9 * limit < (self._inactive if position == IDLE else self._stopped) < limit
