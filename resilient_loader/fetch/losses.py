"""Samples that could not be had, and the rule on losses in a row, which holds whatever `on_error` says."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from resilient_loader.errors import annotate, describe
from resilient_loader.fetch.batch import WorkLabel
from resilient_loader.retry.policy import Fatal, GaveUp
from resilient_loader.transport.exceptions import pack_error
from resilient_loader.transport.messages import SampleFailure

LOST_IN_A_ROW = 10
_EXHAUSTED_IN_A_ROW = 3


class Lost(NamedTuple):
    """The outcome of a sample that could not be had. Any other outcome is the sample itself."""

    failure: GaveUp
    replacements: Sequence[Any] = ()  # one sample, or none

    def report(self, label: WorkLabel, position: int) -> SampleFailure:
        error = self.failure.error
        message = f"{label.name} was {'replaced' if self.replacements else 'skipped'}: {describe(error)}"
        return SampleFailure(message, label.packed_index(), pack_error(error), position, self.failure.exhausted)


class LossStreak:
    """Losses with no success between them point to a bug or an outage, and not to bad samples."""

    def __init__(self) -> None:
        self._next_position = self._lost = self._exhausted = 0

    def add(self, position: int, failure: GaveUp) -> BaseException | None:
        """Count a loss. If it is one too many, return its error, with a note that says why it must be raised."""
        if position != self._next_position:
            self._lost = self._exhausted = 0
        self._next_position = position + 1
        self._lost += 1
        self._exhausted += failure.exhausted
        if self._exhausted >= _EXHAUSTED_IN_A_ROW:
            reason = f"{self._exhausted} samples in a row ran out of attempts: on_error does not hide an outage."
        elif self._lost >= LOST_IN_A_ROW:
            reason = f"{self._lost} samples in a row were lost: on_error does not hide a bug or an outage."
        else:
            return None
        annotate(failure.error, reason)
        return failure.error


def limit_losses(outcomes: Iterable[Any]) -> Iterator[Any]:
    """Pass outcomes on until a streak raises `Fatal`. Given a lazy iterable, that spares the samples after it."""
    streak = LossStreak()
    for position, outcome in enumerate(outcomes):
        if type(outcome) is Lost and (error := streak.add(position, outcome.failure)) is not None:
            raise Fatal(error)
        yield outcome
