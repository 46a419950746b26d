"""What one worker id still owes, what its replacement must know, and who is to blame for its end. No I/O.

A worker answers its tasks in order, each with the changes to its state. So whenever it ends, the state here is the one
after its last answer, and a replacement that is given that state and the tasks owed does exactly what it would have.

Restarts are counted for each piece of work: a sample, a batch's collation, or start-up.
"""

from __future__ import annotations

import enum
from collections import Counter, deque
from typing import NamedTuple

from resilient_loader.transport.messages import Task, TaskResult, WorkerState
from resilient_loader.transport.status import BOOT, IDLE, SETUP, WHOLE_BATCH, ThreadState


class WorkUnit(NamedTuple):
    task: int
    position: int


START_UP = WorkUnit(-1, SETUP)


class Verdict(enum.Enum):
    REISSUE = enum.auto()
    FAIL_UNIT = enum.auto()  # the replacement does without this piece, as `on_error` says
    FAIL_TASK = enum.auto()  # the oldest task is answered with an error
    FAIL_ALL = enum.auto()  # so is every task of this epoch: there is no way past


class RestartPolicy:
    def __init__(
        self, state: WorkerState, *, max_restarts: int, is_stream: bool, tolerant: bool, threaded: bool = False
    ) -> None:
        self._threaded = threaded
        self.state = state
        self.pending: deque[Task] = deque()
        self._max_restarts, self._is_stream, self._tolerant = max_restarts, is_stream, tolerant
        self.restart_counts: Counter[WorkUnit] = Counter()
        self.stalls: Counter[WorkUnit] = Counter()

    def issue(self, task: Task) -> None:
        self.pending.append(task)

    def settle(self, result: TaskResult) -> None:
        task = self.pending.popleft()
        assert task.number == result.number
        if result.changes:
            self.state = self.state._replace(**result.changes)
        for counts in (self.restart_counts, self.stalls):
            for unit in [unit for unit in counts if unit.task <= task.number]:
                del counts[unit]

    def task(self, number: int) -> Task | None:
        return next((task for task in self.pending if task.number == number), None)

    def unit_at(self, thread_state: ThreadState) -> WorkUnit:
        if thread_state.position in (BOOT, SETUP) or not self.pending:
            return START_UP
        if thread_state.position == IDLE or self.task(thread_state.task) is None:
            return WorkUnit(self.pending[0].number, IDLE)
        return WorkUnit(thread_state.task, thread_state.position)

    def blame(self, suspects: list[ThreadState], *, stalled: bool) -> tuple[WorkUnit, Verdict]:
        """The worker has ended, while its threads were at `suspects`."""
        unit = min(map(self.unit_at, suspects), default=START_UP)
        # A thread may run on for a moment after its sample has doomed the process, so one suspect proves little.
        in_doubt = self._threaded and not stalled and unit != START_UP and self.restart_counts[unit] > 0
        if len(suspects) > 1 or in_doubt or (unit.position == WHOLE_BATCH and self._tolerant):
            # Several samples were in flight. Fetched one at a time, the guilty one will show.
            tasks = {unit.task, *(thread_state.task for thread_state in suspects)}
            unclear = tasks & {task.number for task in self.pending if not task.one_at_a_time}
            if unclear and (self._max_restarts or self._tolerant):
                self.pending = deque(task._replace(one_at_a_time=True) for task in self.pending)
                return unit, Verdict.REISSUE
        self.restart_counts[unit] += 1
        self.stalls[unit] += stalled
        if self.restarts_for(unit) <= self._max_restarts:
            return unit, Verdict.REISSUE
        if unit == START_UP or self._is_stream:
            return unit, Verdict.FAIL_ALL
        return unit, Verdict.FAIL_TASK if unit.position == IDLE else Verdict.FAIL_UNIT

    def restarts_for(self, unit: WorkUnit) -> int:
        """In a stream, against its batch: a replay that runs out of memory ends at another sample each time."""
        if self._is_stream:
            return sum(count for other, count in self.restart_counts.items() if other.task == unit.task)
        return self.restart_counts[unit]

    def mark_failed(self, unit: WorkUnit, reason: str) -> None:
        self.pending = deque(
            task._replace(failed=(*task.failed, (unit.position, reason))) if task.number == unit.task else task
            for task in self.pending
        )
