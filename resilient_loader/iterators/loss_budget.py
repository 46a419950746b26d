"""How many samples an epoch may lose. Only the main process sees all workers' batches, in their order."""

from __future__ import annotations

import math
from typing import Any

from resilient_loader.errors import annotate
from resilient_loader.fetch.losses import LossStreak
from resilient_loader.retry.policy import GaveUp

_ALWAYS_TOLERATED = 10
# The rival explanations of the losses: the odds of a loss are this many times those that the limit allows.
_ODDS_RATIOS = (1.05, 1.2, 1.5, 2, 4, 8, 32)
_EVIDENCE = 1000  # A dataset whose rate is at the limit gets this far in one epoch of a thousand, at most.


class LossBudget:
    """Ends an epoch whose rate of losses is over the limit beyond reasonable doubt.

    The rate so far depends on the shuffle, and passes the limit by chance even if the dataset's own is below it. So
    this is a sequential test: by Ville's inequality, a mean of likelihood ratios ever reaches `x` with a chance of at
    most `1 / x`, however often it is looked at. No test is needed once the limit's share of the whole dataset is lost.
    `dataset` is None for a stream.
    """

    def __init__(self, max_failure_rate: float, dataset: Any = None) -> None:
        self._max_rate, self._dataset = max_failure_rate, dataset
        self._streak = LossStreak()
        self._tried = self._lost = 0

    def count(self, tried: int) -> None:
        """Count a batch that has lost nothing."""
        self._tried += tried

    def spend(self, tried: int, losses: dict[int, GaveUp]) -> BaseException | None:
        """Count a batch, whose losses are given by position. Returns the error to raise in its place, if any."""
        first, self._tried, self._lost = self._tried, self._tried + tried, self._lost + len(losses)
        if not losses:
            return None
        verdicts = [self._streak.add(first + position, failure) for position, failure in losses.items()]
        error = next((verdict for verdict in verdicts if verdict is not None), None)
        if error is None and self._is_exceeded():
            error = losses[max(losses)].error
            share = f"{self._lost} of {self._tried} samples"
            annotate(error, f"{share} were lost, more than max_failure_rate={self._max_rate}.")
        return error

    def _is_exceeded(self) -> bool:
        if self._lost <= max(_ALWAYS_TOLERATED, self._max_rate * self._tried):
            return False
        return self._likelihood_ratio() >= _EVIDENCE or self._is_over_for_the_whole_dataset()

    def _likelihood_ratio(self) -> float:
        """How much better the higher rates explain the losses than the limit does."""
        logs = [self._lost * math.log(k) - self._tried * math.log1p((k - 1) * self._max_rate) for k in _ODDS_RATIOS]
        return sum(math.exp(min(log, 100)) for log in logs) / len(logs)

    def _is_over_for_the_whole_dataset(self) -> bool:
        try:
            size = len(self._dataset)
        except Exception:  # A dataset need not know its length.
            return False
        return self._tried <= size and self._lost > self._max_rate * size
