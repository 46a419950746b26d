"""`max_worker_memory="auto"`: when the job's memory is nearly gone, replace the worker that has grown most."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from resilient_loader.compat import memory
from resilient_loader.reporting import Reporter
from resilient_loader.supervision.slot import WorkerSlot
from resilient_loader.supervision.worker_process import WorkerProcess

_RESERVE, _LARGEST_RESERVE = 0.1, 8 << 30  # Memory is nearly gone below this share of the limit, or so many bytes.
_LEAST_GROWTH = 0.1  # of the reserve. Replacing a smaller worker is of no use.
_LEAST_FREED = 0.25  # of the old worker's growth
_TOPIC = "memory is short"


class _Attempt(NamedTuple):
    slot: WorkerSlot
    worker: WorkerProcess
    grown: int


class MemoryGuard:
    """One for each pool, on the supervisor's thread. It replaces one worker at a time, until that is of no use."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._attempt: _Attempt | None = None
        self._has_stopped = False

    def check(self, slots: Sequence[WorkerSlot]) -> None:
        if self._attempt is not None:
            self._follow(self._attempt)
        if self._attempt is not None or self._has_stopped:
            return
        reserve = max(map(_missed_reserve, memory.budgets()), default=0)
        workers = [(slot, worker) for slot in slots if (worker := slot.connected_worker)] if reserve else []
        attempts = [
            _Attempt(slot, worker, worker.grown_bytes()) for slot, worker in workers if not slot.is_trying_another
        ]
        if (most := max(attempts, key=lambda it: it.grown, default=None)) and most.grown >= _LEAST_GROWTH * reserve:
            if most.slot.can_try_another(may_print=True):
                self._attempt, most.worker.must_stand_by = most, True
            else:
                self._stop(most, "a new one would need a long replay, or could repeat a write or a request")

    def _follow(self, attempt: _Attempt) -> None:
        slot, now = attempt.slot, attempt.slot.connected_worker
        if now is None or slot.is_trying_another or now.must_stand_by:
            return
        self._attempt = None
        if now is attempt.worker:
            self._stop(attempt, "a new one could not take over")
        elif now.size_as_replacement > (1 - _LEAST_FREED) * attempt.grown:
            self._stop(attempt, "a new one is at once as large")

    def _stop(self, attempt: _Attempt, reason: str) -> None:
        self._has_stopped = True
        self._reporter.advise(
            _TOPIC,
            f"memory is nearly gone, and worker {attempt.slot.id} has {attempt.grown >> 20} MB of its own. No more "
            f"workers are replaced for that, because {reason}. Use fewer workers, or keep less in the dataset",
        )


def _missed_reserve(budget: memory.Budget) -> float:
    reserve = min(_RESERVE * budget.limit, _LARGEST_RESERVE)
    return reserve if budget.available < reserve else 0
