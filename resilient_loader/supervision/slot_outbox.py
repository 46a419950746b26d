"""What a worker slot tells the training loop: results, errors for the work that is given up, and events."""

from __future__ import annotations

from typing import Any

import torch

from resilient_loader.errors import WorkerError
from resilient_loader.events import Event, Kind
from resilient_loader.supervision import wording
from resilient_loader.supervision.launchers import SpawnLauncher
from resilient_loader.supervision.outputs import ReceivedResult
from resilient_loader.supervision.restart_policy import START_UP, RestartPolicy, RestartVerdict, WorkUnit
from resilient_loader.supervision.slot_context import SlotContext
from resilient_loader.supervision.succession import Succession
from resilient_loader.transport.batches import unpack
from resilient_loader.transport.exceptions import pack_error, unpack_error
from resilient_loader.transport.messages import SampleFailure, TaskResult


class SlotOutbox:
    """Sees that each of a slot's tasks gets one result, in order, whether from a worker or in its place."""

    def __init__(self, worker_id: int, policy: RestartPolicy, succession: Succession, context: SlotContext) -> None:
        self._succession = succession
        self._id, self._policy, self._context = worker_id, policy, context

    def deliver(self, result: TaskResult, storages: list[torch.UntypedStorage]) -> None:
        self._succession.add_result(self._policy.pending[0], result)
        self._policy.add_result(result)
        self._context.emit(ReceivedResult(self._id, result, storages, self._policy.worker_state))

    def deliver_failed_results(self) -> None:
        while result := self._policy.failed_result():
            self.deliver(result, [])

    def fail(self, unit: WorkUnit, verdict: RestartVerdict, error: bytes) -> None:
        if verdict is RestartVerdict.FAIL_EPOCH:
            self._policy.fail_epoch(error)
            self.deliver_failed_results()
        elif verdict is RestartVerdict.FAIL_UNIT:
            self._policy.mark_failed(unit, error)
        else:
            self.deliver(TaskResult(unit.task, {}, error=error), [])

    def fail_epoch(self, error: BaseException) -> None:
        self.fail(START_UP, RestartVerdict.FAIL_EPOCH, pack_error(error))

    def give_up(self, unit: WorkUnit, verdict: RestartVerdict, incident: wording.Incident) -> None:
        """Fail work that has no restart left."""
        reason = incident.out_of_restarts(
            max(self._policy.restarts_for(unit) - 1, 0),
            objection=self._context.facts.objection,
            in_stream=self._context.config.is_stream and unit.position >= 0,
            while_spawning=unit == START_UP and isinstance(self._context.launcher, SpawnLauncher),
        )
        if verdict is not RestartVerdict.FAIL_EPOCH:
            self.record("restart", incident.given_up(), incident.sample)
        self.fail(unit, verdict, pack_error(WorkerError(reason)))

    def describe(self, what: str, unit: WorkUnit, stack: str = "") -> wording.Incident:
        where, index = wording.locate(unit, self._policy, self._context.config)
        return wording.Incident(f"worker {self._id} {what} {where}", index, stack)

    def record(
        self, kind: Kind, message: str, index: Any = None, error: BaseException | None = None, backoff: float = 0
    ) -> None:
        event = Event(kind=kind, message=message, worker=self._id, index=index, error=error)
        self._context.emit(self._context.reporter.record(event, backoff))

    def record_failure(self, failure: SampleFailure) -> None:
        index, error = unpack(failure.sample), unpack_error(failure.error) if failure.error else None
        self.record(failure.kind, f"worker {self._id}: {failure.message}", index, error, failure.delay)
