"""A worker waits while a new one confirms its retry, or is tried in its place, and goes on if that one fails."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from resilient_loader.checksum import differences
from resilient_loader.recovery.ladder import Trust
from resilient_loader.supervision.health import HealthCheck
from resilient_loader.supervision.worker_process import WorkerProcess
from resilient_loader.transport.messages import TaskResult
from resilient_loader.transport.status import Verdict
from resilient_loader.transport.worker_state import WorkerState


@dataclass
class Standby:
    """As it is, this stands for one that has finished a batch, and holds memory that the job needs."""

    worker: WorkerProcess
    health: HealthCheck | None
    last_task: int  # the number of the latest that it has been sent
    on_replaced: Callable[[], object] = field(default=int, kw_only=True)

    def stays(self, result: TaskResult, state: WorkerState) -> bool:
        """Whether it is to go on, given the new worker's first result. `state` is the one before that."""
        return result.error is not None

    def resume(self) -> None:
        self.worker.give_verdict(Verdict.GO_ON)

    def note_replaced(self, result: TaskResult, state: WorkerState) -> None:
        self.on_replaced()


@dataclass
class Slow(Standby):
    """It has been stopped by a signal, in a sample that may be healthy."""

    def stays(self, result: TaskResult, state: WorkerState) -> bool:
        return result.error is not None or bool(result.losses)

    def resume(self) -> None:
        self.worker.set_stopped(False)


@dataclass
class Retried(Standby):
    """It has retried a sample in place. Its result stands if the new worker cannot be checked, or fails too."""

    result: TaskResult
    storages: list[torch.UntypedStorage]
    trust: Trust

    def stays(self, result: TaskResult, state: WorkerState) -> bool:
        """A result that had to be retried itself counts only if it agrees."""
        has_failed = result.batch is None or len(result.losses) > len(self.result.losses)
        return has_failed or (result.doubt is not None and not self._agrees_with(result, state))

    def note_replaced(self, result: TaskResult, state: WorkerState) -> None:
        for signature in self.result.doubt.signatures if self.result.doubt else ():
            self.trust.add(signature, agreed=self._agrees_with(result, state))

    def _agrees_with(self, result: TaskResult, state: WorkerState) -> bool:
        old, new = state.with_changes(self.result.changes), state.with_changes(result.changes)
        if result.losses or old.last is None or new.last is None:
            return False
        return differences(old.last.checksums or {}, new.last.checksums or {}) <= set(new.noise)
