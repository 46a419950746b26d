"""Decide when slow work is worth a backup, and what the backup proves. No I/O, and no clock.

No timer can tell a hang from slow, healthy work. A backup can: a second worker gets the same state and the same task,
while the first is left alone. If the first finishes, nothing has happened. If the backup overtakes it, the stall is
proved. The backup's own results are never used, and it stops before any side effect.
"""

from __future__ import annotations

from collections.abc import Sequence

from resilient_loader.supervision.stalls.condition import Condition
from resilient_loader.supervision.stalls.watchdog import Alarm
from resilient_loader.transport.status import BOOT, IDLE, SETUP, ThreadState

_LEAD = 1 / 20  # of the watchdog's limit


class BackupPolicy:
    """Decides on backups for one worker of a map-style dataset, under "auto"."""

    def __init__(self, limit: float) -> None:
        self._limit, self._lead = limit, 0.0
        self._tried: set[ThreadState] = set()
        self.suspect: Alarm | None = None  # the work that a backup is doing

    def choose(self, thread_states: Sequence[ThreadState], alarm: Alarm | None) -> Alarm | None:
        """The work to start a backup for, if any."""
        self._tried.intersection_update(thread_states)
        if self.suspect or not alarm or alarm.stalled or alarm.condition not in (Condition.WORKING, Condition.IDLE):
            return None
        if alarm.thread_state in self._tried or alarm.thread_state.position in (IDLE, BOOT, SETUP):
            return None
        self._tried.add(alarm.thread_state)
        self.suspect, self._lead = alarm, 0.0
        return alarm

    def is_needless(self, thread_states: Sequence[ThreadState]) -> bool:
        """Whether the suspect has moved on by itself."""
        return self.suspect is None or thread_states[self.suspect.row] != self.suspect.thread_state

    def proof(self, elapsed: float, clocks: Sequence[float]) -> Alarm | None:
        """Call at each tick once the backup has passed the suspect. Both may have been waiting for the same thing."""
        self._lead += elapsed
        if (suspect := self.suspect) is None or self._lead < _LEAD * self._limit:
            return None
        self.suspect = None
        return suspect._replace(seconds=clocks[suspect.row], stalled=True, overtaken=True)
