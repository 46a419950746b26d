"""Fetch one batch of a map-style dataset, retrying only the sample that failed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch.utils.data import Subset

from resilient_loader import random_state
from resilient_loader.errors import WorkerError, annotate
from resilient_loader.fetch.batch import BatchIndices, FetchedBatch
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.losses import Streak, describe_loss
from resilient_loader.fetch.retrier import Retrier, WorkLabel
from resilient_loader.fetch.rng_rewind import DrawWatch, Rewind
from resilient_loader.random_state import GlobalRngState
from resilient_loader.retry.policy import Failure, Fatal, GaveUp
from resilient_loader.transport.messages import SampleFailure
from resilient_loader.transport.status import COLLATE, POSITION, WHOLE_BATCH


class Lost(NamedTuple):
    """In the place of a sample that could not be had."""

    failure: GaveUp
    substitutes: list[Any]  # one sample, or none


class _FirstDraw(Exception):
    """A sample failed in the batch where the dataset first drew random numbers, so only the batch can be redone."""


class MapFetcher:
    """`finish` turns a list of samples (without batching, the one sample) into what the caller wants."""

    def __init__(
        self, dataset: Any, config: FetchConfig, finish: Callable[[Any], Any], retrier: Retrier, status_row: memoryview
    ) -> None:
        self._dataset, self._config, self._batched, self._finish = dataset, config, config.batched, finish
        self._retrier, self._status_row = retrier, status_row
        self._on_error = retrier.options.on_error
        getitems = getattr(dataset, "__getitems__", None) if config.batched else None
        self._in_bulk = bool(getitems) and not _is_plain_subset(dataset) and retrier.options.concurrency == 1
        self._samples = _OneAtATime(dataset) if getitems and not _indexes_alike(dataset) else dataset
        self._draws = DrawWatch()

    def fetch(self, batch: BatchIndices) -> FetchedBatch:
        """Raises the user's error, with a note that names the sample."""
        start = self._draws.begin_batch()
        try:
            return self.settle(batch, start, lambda: self._attempt(batch, start))
        finally:
            self._draws.end_batch(len(batch.indices))

    def settle(
        self, batch: BatchIndices, start: GlobalRngState, first_attempt: Callable[[], FetchedBatch]
    ) -> FetchedBatch:
        try:
            try:
                return first_attempt()
            except Failure:
                raise
            except Exception as error:
                return self._redo(batch, start, error.args[0] if isinstance(error, _FirstDraw) else error)
        except Failure as failure:
            error_to_raise = failure.error
        except KeyboardInterrupt:
            random_state.restore(start)  # without workers, the next call fetches this batch again
            raise
        try:
            raise as_users_error(error_to_raise)
        finally:
            del error_to_raise  # or the traceback would keep its own error, and the iterator, alive

    def _redo(self, batch: BatchIndices, start: GlobalRngState, first: Exception) -> FetchedBatch:
        """A collate function may read what the samples left open, or edit them, so they are fetched again too."""

        def again() -> FetchedBatch:
            random_state.restore(start)
            try:
                return self._attempt(batch, start)
            except GaveUp as failure:
                raise Fatal(failure.error) from None

        try:
            return self._retrier.retry(first, again, batch.label, self._status_row)
        except GaveUp as failure:
            annotate(failure.error, f"Raised while collating or sending {batch.label().name}.")
            raise

    def _attempt(self, batch: BatchIndices, start: GlobalRngState) -> FetchedBatch:
        if reasons := [reason for position, reason in batch.failed.items() if position < 0]:
            raise Fatal(WorkerError(reasons[0]))
        if self._in_bulk:
            return self._fetch_in_bulk(batch, start)
        if batch.failed or self._on_error != "raise":
            positions = range(len(batch.indices))
            return self.assemble(
                batch, (self.fetch_sample(batch, position, self._status_row) for position in positions)
            )
        return self._collate(self._fetch_all(batch, start), len(batch.indices), len(batch.indices))

    def _fetch_all(self, batch: BatchIndices, start: GlobalRngState) -> list[Any]:
        """The usual case, where no sample may be lost. Every call in this loop shows beside near-free samples."""
        source, status_row, samples = self._samples, self._status_row, []
        saving, before = self._draws.saves_each_sample, start
        for position, index in enumerate(batch.indices):
            status_row[POSITION] = position
            if saving and position:
                before = random_state.save()
            try:
                samples.append(source[index])
            except Exception as error:
                unsaved = position and not saving and random_state.save() != start
                if unsaved and self._retrier.policy.is_retryable(error):
                    self._draws.saves_each_sample = True
                    raise _FirstDraw(error) from None
                samples.append(self._retry(batch, position, status_row, error, Rewind(before)))
        return samples

    def _fetch_in_bulk(self, batch: BatchIndices, start: GlobalRngState) -> FetchedBatch:
        """`__getitems__` may return anything that the collate function takes, so its result is not taken apart."""

        def call(item: Any) -> Any:
            random_state.restore(start.where_moved(random_state.save()))
            self._status_row[POSITION] = WHOLE_BATCH
            return self._dataset.__getitems__(item.copy() if type(item) is list else item)  # it may edit the list

        def call_with_retries(item: Any) -> Any:
            try:
                return call(item)
            except Exception as error:
                return self._retrier.retry(error, lambda: call(item), batch.label, self._status_row)

        count = len(batch.indices)
        if not batch.failed and not batch.one_at_a_time:
            try:
                return self._collate(call_with_retries(batch.item), count, count)
            except GaveUp as failure:
                if self._on_error == "raise":
                    raise _named(failure, self._culprit(batch, failure)) from None
        # Find out which samples can be had, one at a time, and then ask for those together.
        finder = MapFetcher(_Indices(self._dataset), self._config, list, self._retrier, self._status_row)
        node = finder.assemble(
            batch, (finder.fetch_sample(batch, position, self._status_row) for position in range(count))
        )
        try:
            return self._collate(call_with_retries(node.batch), count, node.samples, node.losses)
        except GaveUp as failure:
            raise _named(failure, batch.label()) from None

    def _culprit(self, batch: BatchIndices, failure: GaveUp) -> WorkLabel:
        if not failure.exhausted and len(batch.indices) > 1:
            with random_state.preserved():
                for position, index in enumerate(batch.indices):
                    try:
                        self._status_row[POSITION] = position
                        self._dataset.__getitems__([index])
                    except Exception as error:
                        if type(error) is type(failure.error):
                            return batch.label(position)
        return batch.label()

    def fetch_sample(
        self, batch: BatchIndices, position: int, status_row: memoryview, rewind: Rewind | None = None
    ) -> Any:
        """The sample, or `Lost`."""
        rewind = rewind or Rewind(random_state.save())
        try:
            return self._get_with_retries(batch, position, status_row, rewind)
        except GaveUp as failure:
            if self._on_error == "raise":
                raise
            rewind.undo_draws()
            wanted = self._on_error == "replace"
            return Lost(failure, [self._substitute(batch, position, failure, status_row, rewind)] if wanted else [])

    def _get_with_retries(self, batch: BatchIndices, position: int, status_row: memoryview, rewind: Rewind) -> Any:
        if position in batch.failed:
            raise _named(GaveUp(WorkerError(batch.failed[position]), exhausted=True), batch.label(position))
        status_row[POSITION] = position
        try:
            return rewind.fetch(self._samples, batch.index_at(position))
        except Exception as error:
            return self._retry(batch, position, status_row, error, rewind)

    def _retry(
        self, batch: BatchIndices, position: int, status_row: memoryview, error: Exception, rewind: Rewind
    ) -> Any:
        def again() -> Any:
            rewind.undo_draws()
            return rewind.fetch(self._samples, batch.index_at(position))

        try:
            return self._retrier.retry(error, again, lambda: batch.label(position), status_row, rewind.began)
        except GaveUp as failure:
            raise _named(failure, batch.label(position)) from None

    def _substitute(
        self, batch: BatchIndices, lost: int, failure: GaveUp, status_row: memoryview, rewind: Rewind
    ) -> Any:
        """Another sample that the sampler gave, and the same one in every run."""
        count = len(batch.indices)
        spares = [count + (lost + step) % len(batch.spares) for step in range(len(batch.spares))]
        neighbours = [(lost + step) % count for step in range(1, count)]
        # From outside the batch if possible, unless a batch sampler may have grouped samples by their shape.
        candidates = [*neighbours, *spares] if self._config.batch_size is None else [*spares, *neighbours]
        streak = Streak()
        reason = streak.add(0, failure.exhausted)
        for tried, position in enumerate(candidates, start=1):
            try:
                return self._get_with_retries(batch, position, status_row, rewind)
            except GaveUp as other:
                rewind.undo_draws()
                if reason := streak.add(tried, other.exhausted):
                    break
        annotate(failure.error, reason or "No other sample could be had in its place.")
        raise Fatal(failure.error)

    def assemble(self, batch: BatchIndices, outcomes: Iterable[Any]) -> FetchedBatch:
        samples, losses, streak, last = [], [], Streak(), None
        for position, outcome in enumerate(outcomes):
            if type(outcome) is not Lost:
                samples.append(outcome)
                continue
            last = outcome.failure
            if reason := streak.add(position, last.exhausted):
                annotate(last.error, reason)
                raise Fatal(last.error)
            samples += outcome.substitutes
            fate = "replaced" if outcome.substitutes else "skipped"
            losses.append(describe_loss(batch.label(position), position, last, fate))
        if last is not None and not samples:  # a rank with fewer batches than the others would deadlock them
            samples.append(self._substitute(batch, 0, last, self._status_row, Rewind(random_state.save())))
        return self._collate(samples, len(batch.indices), len(samples), tuple(losses))

    def _collate(self, samples: Any, tried: int, count: int, losses: tuple[SampleFailure, ...] = ()) -> FetchedBatch:
        self._status_row[POSITION] = COLLATE
        with self._retrier.away_from_hooks(self._status_row):
            return FetchedBatch(self._finish(samples if self._batched else samples[0]), tried, count, losses)


class _Indices:
    """Gives back each index that the dataset can serve."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        self._dataset.__getitems__([index])
        return index


class _OneAtATime:
    """Single samples from a dataset that has `__getitems__`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        samples = self._dataset.__getitems__([index])
        if not isinstance(samples, list) or len(samples) != 1:
            raise Fatal(TypeError("concurrency needs __getitems__ to return a list with one sample for each index"))
        return samples[0]


def _is_plain_subset(dataset: Any) -> bool:
    """`Subset` always has `__getitems__`, but unless its dataset has one too, that is a loop over samples."""
    if getattr(type(dataset), "__getitems__", None) is not Subset.__getitems__:
        return False
    return not callable(getattr(dataset.dataset, "__getitems__", None)) or _is_plain_subset(dataset.dataset)


def _indexes_alike(dataset: Any) -> bool:
    """Whether `dataset[index]` is known to give what `__getitems__` would."""
    if type(dataset) is Subset:
        return _indexes_alike(dataset.dataset)
    return not callable(getattr(dataset, "__getitems__", None))


def _named(failure: GaveUp, label: WorkLabel) -> GaveUp:
    annotate(failure.error, f"Raised for {label.name}.")
    return failure


def as_users_error(error: BaseException) -> BaseException:
    if not isinstance(error, StopIteration):
        return error
    notes = " ".join(getattr(error, "__notes__", ()))
    wrapped = RuntimeError(f"StopIteration escaped from the dataset, and would have ended the epoch early. {notes}")
    wrapped.__cause__ = error
    return wrapped
