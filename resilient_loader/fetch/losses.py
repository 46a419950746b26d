"""The rules for lost samples that hold whatever `on_error` says."""

from __future__ import annotations

from resilient_loader.errors import annotate, describe
from resilient_loader.fetch.retrier import WorkLabel
from resilient_loader.retry.policy import GaveUp
from resilient_loader.transport.exceptions import pack_error, unpack_error
from resilient_loader.transport.messages import SampleFailure

LOST_IN_A_ROW = 10
_EXHAUSTED_IN_A_ROW = 3
_ALWAYS_TOLERATED = 10


def describe_loss(label: WorkLabel, position: int, failure: GaveUp, outcome: str) -> SampleFailure:
    message = f"{label.name} was {outcome}: {describe(failure.error)}"
    return SampleFailure(message, label.packed(), pack_error(failure.error), position, failure.exhausted)


class Streak:
    """Losses with no success between them point to a bug or an outage, and not to bad samples."""

    def __init__(self) -> None:
        self._next = self._lost = self._exhausted = 0

    def add(self, position: int, exhausted: bool) -> str | None:
        """Count a loss, and give the reason to stop if there is one."""
        if position != self._next:
            self._lost = self._exhausted = 0
        self._next, self._lost, self._exhausted = position + 1, self._lost + 1, self._exhausted + exhausted
        if self._exhausted >= _EXHAUSTED_IN_A_ROW:
            return f"{self._exhausted} samples in a row ran out of attempts: on_error does not hide an outage."
        if self._lost >= LOST_IN_A_ROW:
            return f"{self._lost} samples in a row were lost: on_error does not hide a bug or an outage."
        return None


class LossBudget:
    """One epoch's losses, in the order of delivery."""

    def __init__(self, max_failure_rate: float) -> None:
        self._max_rate = max_failure_rate
        self._streak = Streak()
        self._tried = self._lost = 0

    def spend(self, tried: int, losses: tuple[SampleFailure, ...]) -> BaseException | None:
        """Count a batch, and give the error to raise in its place if it is one too many."""
        start, self._tried, self._lost = self._tried, self._tried + tried, self._lost + len(losses)
        if not losses:
            return None
        reasons = [self._streak.add(start + loss.position, loss.exhausted) for loss in losses]
        reason = next(filter(None, reasons), None)
        if reason is None and self._lost > max(_ALWAYS_TOLERATED, self._max_rate * self._tried):
            reason = f"{self._lost} of {self._tried} samples were lost, more than max_failure_rate={self._max_rate}."
        if reason is None:
            return None
        error = unpack_error(losses[-1].error)
        annotate(error, reason)
        return error
