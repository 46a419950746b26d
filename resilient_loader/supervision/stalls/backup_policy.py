"""Decide when slow work is worth a backup, and what the backup proves. No I/O, and no clock.

No timer can tell a hang from slow, healthy work. A backup can: a second worker gets the same state and the same task,
while the first is left alone. If the first finishes, nothing has happened. If the backup overtakes it, the stall is
proved. The backup's own results are never used, and it stops before any side effect.
"""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Callable, Sequence

from resilient_loader.supervision.stalls.condition import Condition
from resilient_loader.supervision.stalls.watchdog import Alarm
from resilient_loader.transport.status import BOOT, IDLE, SETUP, Awaited, RequestOrder, ThreadState

_FIRST_WAIT, _LEAD = 1 / 40, 1 / 120  # as shares of the watchdog's limit
_TIMES_THE_USUAL = 4
_GROWTH = 4  # of the suspect's wait, from one backup to the next


class BackupPolicy:
    """Decides on backups for one worker of a map-style dataset, under "auto"."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._least_wait = _FIRST_WAIT * limit  # for a silent request. It doubles after each needless backup.
        self._durations: deque[float] = deque([0.0], maxlen=9)  # of the latest samples that were seen to end
        self._clocks: Sequence[float] = ()
        self._tried: set[ThreadState] = set()
        self._lead = 0.0
        self.suspect: Alarm | None = None  # the work that a backup is doing

    def choose(
        self,
        thread_states: Sequence[ThreadState],
        clocks: Sequence[float],
        awaited: Callable[[int], Awaited],
        alarm: Alarm | None,
        *,
        has_peers: bool,
    ) -> Alarm | None:
        """The work to start a backup for, if any. Without peers to compare with, it may be a cold first read."""
        self._durations += [old for old, new in zip(self._clocks, clocks, strict=False) if new == 0]
        self._clocks = list(clocks)
        self._tried.intersection_update(thread_states)
        candidates = [alarm] if alarm and alarm.condition in (Condition.WORKING, Condition.IDLE) else []
        if has_peers and max(clocks) >= self._least_wait:
            unusual = max(self._least_wait, _TIMES_THE_USUAL * statistics.median(self._durations))
            candidates += [
                Alarm(row, thread_states[row], seconds, False, Condition.AWAITS_RESPONSE)
                for row, seconds in enumerate(clocks)
                if seconds >= unusual and awaited(row) is Awaited.RESPONSE
            ]
        for candidate in candidates if self.suspect is None else ():
            state = candidate.thread_state
            if not candidate.stalled and state not in self._tried and state.position not in (IDLE, BOOT, SETUP):
                self._tried.add(state)
                self.suspect, self._lead = candidate, 0.0
                return candidate
        return None

    def is_needless(self, thread_states: Sequence[ThreadState], awaited: Callable[[int], Awaited]) -> bool:
        """Whether the suspect has moved on by itself. If so, it is one no longer."""
        suspect = self.suspect
        assert suspect is not None
        answered = suspect.condition is Condition.AWAITS_RESPONSE and not awaited(suspect.row).is_response
        if not answered and thread_states[suspect.row] == suspect.thread_state:
            return False
        self.suspect, self._least_wait = None, 2 * self._least_wait
        return True

    def has_hung_too(self, clocks: Sequence[float], *, awaits_response: Callable[[], bool]) -> bool:
        """Whether the backup has met a silent request of its own, as it may on a bad day. If so, another follows."""
        suspect = self.suspect
        assert suspect is not None
        is_due = suspect.condition is Condition.AWAITS_RESPONSE and clocks[suspect.row] >= _GROWTH * suspect.seconds
        if not (is_due and awaits_response()):
            return False
        self.suspect = None
        self._tried.discard(suspect.thread_state)
        return True

    def proof(self, elapsed: float, clocks: Sequence[float]) -> Alarm | None:
        """Call at each tick once the backup has passed the suspect. Both may have been waiting for the same thing."""
        suspect = self.suspect
        assert suspect is not None
        self._lead += elapsed
        if self._lead < _LEAD * (self._limit if suspect.condition is Condition.AWAITS_RESPONSE else 6 * self._limit):
            return None
        self.suspect = None
        order = RequestOrder.END_REQUEST if suspect.condition is Condition.AWAITS_RESPONSE else RequestOrder.NONE
        return suspect._replace(seconds=clocks[suspect.row], stalled=True, overtaken=True, order=order)
