"""What is done for each sample of a map-style dataset, on whichever thread runs it."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from resilient_loader.checksum import checksums_of
from resilient_loader.errors import annotate
from resilient_loader.fetch.batch import BatchRequest, WorkLabel
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.losses import Lost, limit_losses
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.recovery.effects.tracker import EffectTracker
from resilient_loader.recovery.in_place import Origin
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.retry.policy import Fatal, GaveUp


class SampleRun:
    """The attempts at one sample, on the only thread that draws random numbers. An executor makes one for each."""

    began: float | None = None  # when the latest attempt began, if other threads fetch too

    def __init__(
        self, status_row: memoryview, origin: Origin, snapshot: Callable[[], Snapshot | None], effects: EffectTracker
    ) -> None:
        self.status_row, self.origin, self._snapshot, self._effects = status_row, origin, snapshot, effects

    def begin(self, position: int) -> None:
        self._effects.begin_sample(self.status_row, position)

    def read(self, source: Any, index: Any) -> Any:
        return source[index]

    def begin_another(self) -> None:
        """A sample that replaces a lost one begins from what that one has left."""
        self.origin = self.origin._replace(snapshot=self._snapshot(), catch_up=None)


class SampleFetcher:
    """Reads a sample, retries it, and applies `on_error` if it cannot be had. Any number of threads may share one."""

    def __init__(self, source: Any, config: FetchConfig, retrier: Retrier) -> None:
        self.source, self.retrier = source, retrier
        self.on_error = config.options.on_error
        self._has_batch_sampler = config.batch_size is None

    def fetch(self, request: BatchRequest, position: int, run: SampleRun) -> Any:
        """The sample, or `Lost`. Raises `GaveUp` under `on_error="raise"`."""
        return self._or_replacement(request, position, run, self._try(request, position, run))

    def recover(self, request: BatchRequest, position: int, run: SampleRun, error: Exception) -> Any:
        """Like `fetch`, for a sample whose first attempt has raised `error`."""
        return self._or_replacement(request, position, run, self._retry(request, position, run, error))

    def replacement(self, request: BatchRequest, position: int, lost: Lost, run: SampleRun) -> Any:
        """Another sample that the sampler gave, and the same one in every run."""
        count = len(request.indices)
        spares = [count + (position + step) % len(request.spares) for step in range(len(request.spares))]
        neighbours = [(position + step) % count for step in range(1, count)]
        # From outside the batch if possible, unless a batch sampler may have grouped samples by their shape.
        candidates = [*neighbours, *spares] if self._has_batch_sampler else [*spares, *neighbours]
        outcomes = (self._try(request, candidate, run) for candidate in candidates)
        for outcome in limit_losses(itertools.chain([lost], outcomes)):
            if type(outcome) is not Lost:
                return outcome
        annotate(lost.failure.error, "No other sample could be had in its place.")
        raise Fatal(lost.failure.error)

    def _or_replacement(self, request: BatchRequest, position: int, run: SampleRun, outcome: Any) -> Any:
        if type(outcome) is Lost and self.on_error == "replace":
            return Lost(outcome.failure, [self.replacement(request, position, outcome, run)])
        return outcome

    def _try(self, request: BatchRequest, position: int, run: SampleRun) -> Any:
        if position in request.failed:
            return self._lose(request.failure_at(position), request.label(position))
        run.begin(position)
        try:
            return run.read(self.source, request.index_at(position))
        except Exception as error:
            return self._retry(request, position, run, error)

    def _retry(self, request: BatchRequest, position: int, run: SampleRun, error: Exception) -> Any:
        def attempt() -> Any:
            self.retrier.effects.opened.forget((request.number, position))
            return run.read(self.source, request.index_at(position))

        redo = self.retrier.redo(run.origin, checksums_of).note_failure(error)
        try:
            return self.retrier.retry(error, attempt, redo, lambda: request.label(position), run.status_row, run.began)
        except GaveUp as failure:
            if self.on_error != "raise":
                run.begin_another()
            return self._lose(failure, request.label(position))

    def _lose(self, failure: GaveUp, label: WorkLabel) -> Lost:
        if self.on_error == "raise":
            raise labelled(failure, label) from None
        return Lost(labelled(failure, label))


def labelled(failure: GaveUp, label: WorkLabel) -> GaveUp:
    annotate(failure.error, f"Raised for {label.name}.")
    return failure
