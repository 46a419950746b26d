"""How many samples an epoch may lose. Only the main process sees all workers' batches, in their order."""

from __future__ import annotations

from resilient_loader.errors import annotate
from resilient_loader.fetch.losses import LossStreak
from resilient_loader.retry.policy import GaveUp

_ALWAYS_TOLERATED = 10


class LossBudget:
    def __init__(self, max_failure_rate: float) -> None:
        self._max_rate = max_failure_rate
        self._streak = LossStreak()
        self._tried = self._lost = 0

    def spend(self, tried: int, losses: dict[int, GaveUp]) -> BaseException | None:
        """Count a batch, whose losses are given by position. Returns the error to raise in its place, if any."""
        first, self._tried, self._lost = self._tried, self._tried + tried, self._lost + len(losses)
        if not losses:
            return None
        verdicts = [self._streak.add(first + position, failure) for position, failure in losses.items()]
        error = next((verdict for verdict in verdicts if verdict is not None), None)
        if error is None and self._lost > max(_ALWAYS_TOLERATED, self._max_rate * self._tried):
            error = losses[max(losses)].error
            share = f"{self._lost} of {self._tried} samples"
            annotate(error, f"{share} were lost, more than max_failure_rate={self._max_rate}.")
        return error
