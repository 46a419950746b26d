"""A worker that has retried a sample in place, and waits while a new one fetches the batch again."""

from __future__ import annotations

from typing import NamedTuple

import torch

from resilient_loader.recovery.check import differences
from resilient_loader.supervision.stalls.health import HealthCheck
from resilient_loader.supervision.worker_process import WorkerProcess
from resilient_loader.transport.messages import TaskResult
from resilient_loader.transport.worker_state import WorkerState


class Standby(NamedTuple):
    worker: WorkerProcess
    health: HealthCheck | None
    result: TaskResult  # which stands if the new worker cannot be checked, or fails too
    storages: list[torch.UntypedStorage]
    last_task: int  # the number of the latest that it has been sent

    def agrees_with(self, result: TaskResult, state: WorkerState) -> bool:
        """Whether the new worker's result has the same batch. `state` is the one before either."""
        old, new = state.with_changes(self.result.changes), state.with_changes(result.changes)
        if result.losses or old.last is None or new.last is None:
            return False
        return differences(old.last.checksums or {}, new.last.checksums or {}) <= set(new.noise)

    def is_better_than(self, result: TaskResult, state: WorkerState) -> bool:
        """A result that had to be retried itself counts only if it agrees."""
        has_failed = result.batch is None or len(result.losses) > len(self.result.losses)
        return has_failed or (result.doubt is not None and not self.agrees_with(result, state))
