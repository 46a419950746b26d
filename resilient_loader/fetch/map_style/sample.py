"""What is done for each sample of a map-style dataset, on whichever thread runs it."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

from torch.utils.data import Subset

from resilient_loader.errors import annotate
from resilient_loader.fetch.batch import BatchRequest, WorkLabel
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.losses import Lost, limit_losses
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.fetch.state.attribute_state import AttributeState
from resilient_loader.fetch.state.rewind import Rewind, RewindPoint, take_snapshot
from resilient_loader.retry.policy import Fatal, GaveUp
from resilient_loader.transport.status import POSITION


class SampleRun:
    """The attempts at one sample, on the only thread that draws random numbers. An executor makes one for each."""

    began: float | None = None  # when the latest attempt began, if other threads fetch too

    def __init__(self, status_row: memoryview, attributes: AttributeState, before: RewindPoint | None) -> None:
        self.status_row, self._attributes, self._before = status_row, attributes, before

    def read(self, source: Any, index: Any) -> Any:
        return source[index]

    def rewind(self) -> Rewind | None:
        """Right after a failed attempt, the way back to before it. None if there is nothing to undo."""
        return self._before and Rewind(self._attributes, self._before, one_sample=True)

    def begin_another(self) -> None:
        """A sample that replaces a lost one begins from what that one has left."""
        self._before = self._before and take_snapshot(self._attributes)


class SampleFetcher:
    """Reads a sample, retries it, and applies `on_error` if it cannot be had. Any number of threads may share one."""

    def __init__(self, source: Any, config: FetchConfig, retrier: Retrier) -> None:
        self.source, self.retrier = source, retrier
        self.on_error = config.options.on_error
        self._has_batch_sampler = config.batch_size is None

    def fetch(self, request: BatchRequest, position: int, run: SampleRun) -> Any:
        """The sample, or `Lost`. Raises `GaveUp` under `on_error="raise"`."""
        outcome = self._try(request, position, run)
        if type(outcome) is Lost and self.on_error == "replace":
            return Lost(outcome.failure, [self.replacement(request, position, outcome, run)])
        return outcome

    def retry(self, request: BatchRequest, position: int, run: SampleRun, error: Exception) -> Any:
        """The sample, whose first attempt raised `error`. Raises `GaveUp`."""
        rewind, read = run.rewind(), partial(run.read, self.source, request.index_at(position))

        def attempt() -> Any:
            nonlocal rewind
            self.retrier.effects.opened.forget((request.number, position))
            if rewind is not None:
                return rewind.redo(read, self.retrier.may_repeat)
            try:
                return read()
            except Exception:
                rewind = run.rewind()  # among threads, this attempt may be the first to get as far as its turn
                raise

        try:
            return self.retrier.retry(error, attempt, lambda: request.label(position), run.status_row, run.began)
        except GaveUp as failure:
            if rewind is not None and self.on_error != "raise":
                rewind.undo_global_draws()
                run.begin_another()
            raise labelled(failure, request.label(position)) from None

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

    def _try(self, request: BatchRequest, position: int, run: SampleRun) -> Any:
        try:
            if position in request.failed:
                raise labelled(request.failure_at(position), request.label(position))
            run.status_row[POSITION] = position
            try:
                return run.read(self.source, request.index_at(position))
            except Exception as error:
                return self.retry(request, position, run, error)
        except GaveUp as failure:
            if self.on_error == "raise":
                raise
            return Lost(failure)


def labelled(failure: GaveUp, label: WorkLabel) -> GaveUp:
    annotate(failure.error, f"Raised for {label.name}.")
    return failure


def has_bulk_read(dataset: Any) -> bool:
    """Whether `__getitems__` is more than a loop over samples. `Subset` has one even if its dataset has none."""
    if getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        return has_bulk_read(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None))
