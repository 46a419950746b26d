"""Decide, for a worker that has died or been killed, whether to restart it or to give up. No I/O, and no clock.

A worker finishes its tasks in order, and each result has the changes to its state. So whenever it ends, the state here
is the one after its last result, and a replacement that gets this state and the pending tasks does the same work.

Restarts are counted for each unit of work: a sample, a batch's collation, or start-up.
"""

from __future__ import annotations

import enum
import signal
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from resilient_loader.recovery import ladder
from resilient_loader.recovery.ladder import Finding, Trust
from resilient_loader.transport.effects import Effect, EffectKind
from resilient_loader.transport.messages import Attempts, RestartRequest, Task, TaskResult
from resilient_loader.transport.status import BOOT, IDLE, SETUP, WHOLE_BATCH, ThreadState
from resilient_loader.transport.worker_state import WorkerState

_FIRST_BACKOFF, _MAX_BACKOFF = 0.25, 10.0  # seconds
_CRASHES_IN_FORKS = 3  # before a fresh interpreter is tried, which takes seconds


class WorkUnit(NamedTuple):
    task: int
    position: int  # of a sample, or one of the status page's special positions


START_UP = WorkUnit(-1, SETUP)


class RestartVerdict(enum.Enum):
    """What becomes of the work that a worker was doing when it ended."""

    RETRY = enum.auto()  # The replacement does it again.
    FAIL_UNIT = enum.auto()  # The replacement treats it as failed, as `on_error` says.
    FAIL_TASK = enum.auto()  # The oldest task gets an error for its result.
    FAIL_EPOCH = enum.auto()  # So does every task of this worker in this epoch, because there is no way past.


@dataclass
class PoolFacts:
    """What the policies of one pool know in common."""

    forks: bool = False  # The workers start as forks, so a fresh interpreter is an alternative.
    shares_locks: bool = False  # The dataset holds multiprocessing locks or queues.
    may_lose_items: bool = False  # as `stream_recovery` may allow
    outline: Any = None  # of the dataset, for naming samples
    trust: Trust = field(default_factory=Trust)  # the errors whose retries need no new worker
    can_confirm: bool = True  # until a new worker has hung, or could not be checked
    lost_a_worker: bool = False
    failed_trials: int = 0  # in a row, of a new worker in the place of a slow one
    objection: str | None = None  # to a fresh interpreter, if one has been considered
    start_seconds: float | None = None  # the longest that a first worker has taken to deliver its first batch


class RestartPolicy:
    """One worker id's pending tasks, state and restart counts, and the decisions that follow from them."""

    def __init__(
        self,
        worker_state: WorkerState,
        *,
        max_restarts: int,
        is_stream: bool,
        tolerates_losses: bool,
        threaded: bool = False,
        facts: PoolFacts | None = None,
    ) -> None:
        self.worker_state = worker_state
        self.pending: deque[Task] = deque()
        self._max_restarts, self._is_stream, self._tolerates_losses = max_restarts, is_stream, tolerates_losses
        self._threaded, self.facts = threaded, facts or PoolFacts()
        self._io_errors: Counter[WorkUnit] = Counter()
        self._restart_counts: Counter[WorkUnit] = Counter()
        self._stalls: dict[WorkUnit, list[float]] = {}  # the seconds of each
        self.attempts: tuple[Attempts, ...] = ()  # of the workers that asked to be replaced
        self.left_behind: list[Effect] = []  # by dead workers, for the next to check
        self.has_delivered = False
        self.stays_at_one = False  # Its workers get no threads, whatever "auto" would choose.
        self._epoch = 0
        self._epoch_failed = False
        self._epoch_error: bytes | None = None

    def add_task(self, task: Task) -> None:
        if self._epoch_failed and task.epoch != self._epoch:
            self._epoch_failed = False
            self._restart_counts.clear()
            self._stalls.clear()
            self._io_errors.clear()
        self._epoch = task.epoch
        self.pending.append(task)

    def add_result(self, result: TaskResult) -> None:
        task = self.pending.popleft()
        assert task.number == result.number
        self.has_delivered |= result.batch is not None
        if result.changes:
            self.worker_state = self.worker_state.with_changes(result.changes)
        if self.left_behind:
            self.left_behind = [effect for effect in self.left_behind if effect.task > task.number]
        if self.attempts:
            self.attempts = tuple(work for work in self.attempts if work.task > task.number)
        for counts in (self._restart_counts, self._stalls, self._io_errors):
            for unit in [unit for unit in counts if unit.task <= task.number] if counts else ():
                del counts[unit]

    def task(self, number: int) -> Task | None:
        return next((task for task in self.pending if task.number == number), None)

    def unit_at(self, thread_state: ThreadState) -> WorkUnit:
        if thread_state.position in (BOOT, SETUP) or not self.pending:
            return START_UP
        if thread_state.position == IDLE or self.task(thread_state.task) is None:
            return WorkUnit(self.pending[0].number, IDLE)
        return WorkUnit(thread_state.task, thread_state.position)

    def stalls_at(self, thread_state: ThreadState) -> list[float]:
        """For how long each earlier worker has stalled on the work that a thread is doing."""
        return self._stalls.get(self.unit_at(thread_state), [])

    def restarts_for(self, unit: WorkUnit) -> int:
        """A stream counts by the batch, because a replay that runs out of memory ends at another sample each time."""
        if self._is_stream:
            return sum(count for other, count in self._restart_counts.items() if other.task == unit.task)
        return self._restart_counts[unit]

    def backoff_seconds(self, unit: WorkUnit) -> float:
        """The pause before the next launch, after a failure of the main process's own."""
        return min(_FIRST_BACKOFF * 2.0 ** min(self.restarts_for(unit), 10), _MAX_BACKOFF)

    def obstacle_to_restart(self, effects: list[Effect], threads: list[ThreadState]) -> tuple[Finding, str] | None:
        """What a replacement cannot get past, among the effects of a worker whose threads are at `threads`."""
        return ladder.obstacle_among(self.undelivered(effects, threads), may_lose_items=self.facts.may_lose_items)

    def inherit(self, effects: list[Effect], threads: list[ThreadState]) -> None:
        """Keep the pipes that a dead worker's replacement must check, and the files of the samples that it was on."""
        self.left_behind += [it for it in self.undelivered(effects, threads) if it.kind is EffectKind.SHARED_ANSWER]
        units = [unit for unit in map(self.unit_at, threads) if unit.position >= 0 and not self._is_stream]
        opened = [Effect(EffectKind.OPENED_FILE, *unit, "") for unit in units]  # These ask it to note their files.
        opened += [it for it in effects if it.kind is EffectKind.OPENED_FILE and it.stamp in units]
        self.left_behind += [effect for effect in opened if effect not in self.left_behind]

    def undelivered(self, effects: list[Effect], threads: list[ThreadState]) -> list[Effect]:
        """The effects of work that will be done again. A stream may be read again from its start."""
        progress, busy = self.worker_state.progress, {(thread.task, thread.position) for thread in threads}
        replays = self._is_stream and not (progress and progress.ended and progress.epoch == self._epoch)
        return [
            # A sample that has ended has had its answer, even if that was read unseen.
            effect._replace(kind=EffectKind.SHARED_ANSWER)
            if effect.kind is EffectKind.SHARED_QUESTION and effect.stamp not in busy
            else effect
            for effect in effects
            if (replays or self.task(effect.task)) and (replays or effect.stamp in busy or not effect.is_a_write)
        ]

    def judge_restart_request(self, unit: WorkUnit, request: RestartRequest) -> RestartVerdict:
        """A worker that leaves in order to retry uses up no restart. Its replacement goes on counting attempts."""
        self.attempts = tuple(work for work in request.attempts if work.error is None)
        for work in request.attempts:
            if work.error is not None:
                self.mark_failed(WorkUnit(work.task, work.position), work.error)
        self.stays_at_one |= request.stays_at_one
        return self._give_up_on(unit) if request.gave_up else RestartVerdict.RETRY

    def needs_fresh_interpreter(self, thread_state: ThreadState, *, stopped: bool, stuck_at_start: bool) -> bool:
        """Whether a stall points to something that every fork inherits. Ask before `judge_failure` counts it."""
        return self.facts.forks and not stopped and (stuck_at_start or bool(self.stalls_at(thread_state)))

    def every_fork_crashes(self, suspects: list[ThreadState], exit_code: int | None) -> bool:
        """Whether a crash points to a library that aborts in a fork. Ask before `judge_failure` counts it."""
        crashed = self.facts.forks and exit_code is not None and exit_code < 0 and exit_code != -signal.SIGKILL
        unit = self._culprit(suspects)
        if len(suspects) > 1 or (self.pending and unit.task > self.pending[0].number):
            return False  # Threads read ahead, so the first samples may be sound. One at a time will show.
        is_due = self.restarts_for(unit) == min(_CRASHES_IN_FORKS, self._max_restarts) - 1
        # After two samples that crash a fresh interpreter as well, asking again would only cost seconds for each.
        return crashed and is_due and not self.has_delivered and sum(len(task.failed) for task in self.pending) < 2

    def _culprit(self, suspects: list[ThreadState]) -> WorkUnit:
        return min(map(self.unit_at, suspects), default=START_UP)

    def judge_failure(self, suspects: list[ThreadState], *, stalled_for: float = 0) -> tuple[WorkUnit, RestartVerdict]:
        """Count a worker's end against one unit of work. `suspects` are its busy threads, or none if it never ran."""
        self.facts.lost_a_worker |= bool(suspects)
        unit = self._culprit(suspects)
        if stalled_for:
            self._stalls.setdefault(unit, []).append(stalled_for)
        # A thread may run on for a moment after its sample has doomed the process, so one suspect proves little.
        in_doubt = self._threaded and not stalled_for and unit != START_UP and self._restart_counts[unit] > 0
        if len(suspects) > 1 or in_doubt or (unit.position == WHOLE_BATCH and self._tolerates_losses):
            # Several samples were in flight. Fetching them one at a time shows which of them is at fault.
            tasks = {unit.task, *(thread_state.task for thread_state in suspects)}
            unclear = tasks & {task.number for task in self.pending if not task.one_at_a_time}
            if unclear and (self._max_restarts or self._tolerates_losses):
                self.pending = deque(task._replace(one_at_a_time=True) for task in self.pending)
                return unit, RestartVerdict.RETRY
        self._restart_counts[unit] += 1
        if self.restarts_for(unit) <= self._max_restarts:
            return unit, RestartVerdict.RETRY
        return unit, self._give_up_on(unit)

    def count_io_error(self, suspects: list[ThreadState]) -> int:
        """A SIGBUS is an I/O error under a mapped file. Returns how many this work has had. They are no restarts."""
        self.facts.lost_a_worker = True
        self._io_errors[unit := self._culprit(suspects)] += 1
        return self._io_errors[unit]

    def _give_up_on(self, unit: WorkUnit) -> RestartVerdict:
        if unit == START_UP or self._is_stream:
            return RestartVerdict.FAIL_EPOCH
        return RestartVerdict.FAIL_TASK if unit.position == IDLE else RestartVerdict.FAIL_UNIT

    def mark_failed(self, unit: WorkUnit, error: bytes) -> None:
        self.pending = deque(
            task._replace(failed=(*task.failed, (unit.position, error))) if task.number == unit.task else task
            for task in self.pending
        )

    def fail_epoch(self, error: bytes) -> None:
        """From now until a task of another epoch comes, `failed_result` stands in for the worker."""
        self._epoch_failed, self._epoch_error = True, error

    def failed_result(self) -> TaskResult | None:
        """The oldest task's result, if the epoch has failed. A stream raises once and then ends, like a generator."""
        if not (self._epoch_failed and self.pending):
            return None
        task = self.pending[0]
        result = TaskResult(task.number, {}, error=self._epoch_error)
        if self._is_stream and task.epoch == self._epoch:
            self._epoch_error = None
        return result
