"""A worker waits while a new one confirms its retry, or is tried in its place, and goes on if that one fails."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch

from resilient_loader.checksum import differences
from resilient_loader.supervision.health import HealthCheck
from resilient_loader.supervision.restart_policy import PoolFacts
from resilient_loader.supervision.stalls.watchdog import Alarm
from resilient_loader.supervision.worker_process import WorkerProcess
from resilient_loader.transport.messages import Task, TaskResult
from resilient_loader.transport.status import Verdict
from resilient_loader.transport.trials import Mismatch
from resilient_loader.transport.worker_state import WorkerState


def verdict_on_retry(result: TaskResult, facts: PoolFacts, standby: Standby | None) -> Verdict | None:
    """None if a new worker has to confirm it. `standby` is the one that this result has replaced."""
    assert result.doubt is not None
    if all(signature in facts.trust for signature in result.doubt.signatures):
        return Verdict.TRUSTED
    can_confirm = facts.can_confirm and not (isinstance(standby, Retried) or result.over_memory_limit)
    return None if can_confirm else Verdict.GO_ON


@dataclass
class Standby:
    """It decides from what the new worker does which of the two goes on. Its slot carries that out."""

    worker: WorkerProcess
    health: HealthCheck | None
    last_task: int  # the number of the latest that it has been sent
    facts: PoolFacts

    may_run_finalizers: ClassVar[bool] = False

    def ends_trial(self, alarm: Alarm | None, health: HealthCheck) -> bool:
        """Whether the new worker has had its time."""
        return alarm is not None

    def is_overtaken_by(self, successor: WorkerProcess) -> bool:
        return False

    def stays(self, result: TaskResult, state: WorkerState) -> bool:
        """Whether it is to go on, given the new worker's first result. `state` is the one before that."""
        return result.error is not None

    def stays_despite(self, mismatch: Mismatch) -> bool:
        """If not, the epoch fails."""
        return True

    def note_no_result(self) -> None:
        """The new worker has stalled, or has not found its place."""

    def note_replaced(self, successor: WorkerProcess, result: TaskResult, state: WorkerState) -> None:
        raise NotImplementedError

    def resume(self, pending: Iterable[Task]) -> None:
        for task in pending:
            if task.number > self.last_task:
                self.worker.channel.post(task)
        self._wake()

    def _wake(self) -> None:
        self.worker.give_verdict(Verdict.GO_ON)


@dataclass
class Grown(Standby):
    """It has finished a batch, and holds memory that the job needs."""

    report: Callable[[], object]

    may_run_finalizers = True

    def note_replaced(self, successor: WorkerProcess, result: TaskResult, state: WorkerState) -> None:
        self.report()
        successor.size_as_replacement = successor.grown_bytes()


@dataclass
class Slow(Standby):
    """It has been stopped by a signal, in a sample that may be healthy."""

    report: Callable[[], object]

    def ends_trial(self, alarm: Alarm | None, health: HealthCheck) -> bool:
        return alarm is not None or health.does_no_better()

    def is_overtaken_by(self, successor: WorkerProcess) -> bool:
        """It has got further than this one, and that cannot be taken back."""
        return successor.has_had_an_effect

    def stays(self, result: TaskResult, state: WorkerState) -> bool:
        return result.error is not None or bool(result.losses)

    def note_replaced(self, successor: WorkerProcess, result: TaskResult, state: WorkerState) -> None:
        self.facts.failed_trials = 0
        self.report()

    def _wake(self) -> None:
        self.facts.failed_trials += 1
        self.worker.set_stopped(False)


@dataclass
class Retried(Standby):
    """It has retried a sample in place. Its result stands if the new worker cannot be checked, or fails too."""

    result: TaskResult
    storages: list[torch.UntypedStorage]

    def stays(self, result: TaskResult, state: WorkerState) -> bool:
        """A result that had to be retried itself counts only if it agrees."""
        has_failed = result.batch is None or len(result.losses) > len(self.result.losses)
        return has_failed or (result.doubt is not None and not self._agrees_with(result, state))

    def stays_despite(self, mismatch: Mismatch) -> bool:
        return not mismatch.is_unrepeatable

    def note_no_result(self) -> None:
        self.facts.can_confirm = False

    def note_replaced(self, successor: WorkerProcess, result: TaskResult, state: WorkerState) -> None:
        for signature in self.result.doubt.signatures if self.result.doubt else ():
            self.facts.trust.add(signature, agreed=self._agrees_with(result, state))

    def _agrees_with(self, result: TaskResult, state: WorkerState) -> bool:
        old, new = state.with_changes(self.result.changes), state.with_changes(result.changes)
        if result.losses or old.last is None or new.last is None:
            return False
        return differences(old.last.checksums or {}, new.last.checksums or {}) <= set(new.noise)
