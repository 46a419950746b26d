"""Fetch one batch of a map-style dataset."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from resilient_loader.checksum import VERSION, Checksums, checksums_of
from resilient_loader.errors import annotate
from resilient_loader.fetch.batch import BatchRequest, FetchedBatch, WorkLabel
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.losses import Lost, limit_losses
from resilient_loader.fetch.map_style.bulk import WholeBatches
from resilient_loader.fetch.map_style.executors import Executor
from resilient_loader.fetch.map_style.gathering import gather
from resilient_loader.fetch.map_style.sample import SampleFetcher, labelled
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.recovery.dataset_state import DatasetState
from resilient_loader.recovery.in_place import Origin, Redo
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.retry.policy import Failure, Fatal, GaveUp
from resilient_loader.transport.messages import SampleFailure
from resilient_loader.transport.status import COLLATE, POSITION, WHOLE_BATCH
from resilient_loader.transport.worker_state import WorkerState


class MapFetcher:
    """A `Fetcher` that has an executor run a batch's samples, and collates them on the caller's thread.

    A sample that fails is retried by itself. Only a failure outside the samples makes it fetch the batch again.
    """

    def __init__(
        self,
        dataset_state: DatasetState,
        config: FetchConfig,
        samples: SampleFetcher,
        executor: Executor,
        collate: Callable[[Any], Any],
        retrier: Retrier,
        status_row: memoryview,
        serialize: Callable[[Any], Any],
    ) -> None:
        self._dataset_state, self._config, self._samples, self._executor = dataset_state, config, samples, executor
        self._collate_fn, self._retrier, self._status_row = collate, retrier, status_row
        self._serialize, self._holdings = serialize, dataset_state.holdings
        self.takes_checksums, self.checksum_version = False, VERSION
        self.checksums: Checksums | None = None  # of the latest batch
        self.is_recorded = False  # If so, another fetcher takes note of the dataset's changes.

    def begin_epoch(self, epoch: int) -> None:
        pass

    def submit(self, request: BatchRequest) -> None:
        self._executor.submit(request)

    def fetch(self, request: BatchRequest) -> FetchedBatch:
        if not self.is_recorded and self._holdings.is_note_due:
            self._holdings.note(by_fetching=True)
        before, self.checksums = self._executor.begin(request), None
        try:
            try:
                return self._attempt(request, before)
            except Failure:
                raise
            except Exception as error:
                return self._retry_batch(request, before, error)
        except Failure as failure:
            users_error = failure.error
        except KeyboardInterrupt:
            before.restore()  # without workers, the next call fetches this batch again
            raise
        finally:
            self._executor.end(request)
        try:
            raise _without_stop_iteration(users_error)
        finally:
            del users_error  # or the traceback would keep its own error, and the iterator, alive

    def state(self) -> WorkerState:
        return WorkerState()

    def close(self) -> None:
        self._executor.close()

    def _retry_batch(self, request: BatchRequest, before: Snapshot, error: Exception) -> FetchedBatch:
        """A collate function may read what the samples left open, or edit them, so they are fetched again too."""

        def attempt() -> FetchedBatch:
            try:
                return self._attempt(request, self._executor.snapshot())
            except GaveUp as failure:
                raise Fatal(failure.error) from None

        redo: Redo[FetchedBatch] = self._retrier.redo(Origin(before), lambda _: self.checksums or {})
        redo.note_failure(error)
        took_checksums, self.takes_checksums = self.takes_checksums, True
        try:
            return self._retrier.retry(error, attempt, redo, request.label, self._status_row, may_be_lost=False)
        except GaveUp as failure:
            annotate(failure.error, f"Raised while collating or sending {request.label().name}.")
            raise
        finally:
            self.takes_checksums = took_checksums

    def _attempt(self, request: BatchRequest, before: Snapshot) -> FetchedBatch:
        for position in request.failed:
            if position < 0:  # the batch as a whole has used up its restarts
                raise Fatal(request.failure_at(position).error)
        samples, count, losses = self._read(request, before)
        self._status_row[POSITION] = COLLATE
        if self._retrier.has_threads:
            with self._retrier.hooks_kept_out(self._status_row):
                batch = self._collate(samples)
        else:
            batch = self._collate(samples)
        return FetchedBatch(batch, len(request.indices), count, losses, self._executor.concurrency)

    def _collate(self, samples: Any) -> Any:
        batch = self._collate_fn(samples if self._config.batched else samples[0])
        if self.takes_checksums and not self._executor.has_stray_draws:
            self.checksums = checksums_of(batch, self.checksum_version)
        return self._serialize(batch)

    def _read(self, request: BatchRequest, before: Snapshot) -> tuple[Any, int, tuple[SampleFailure, ...]]:
        """What the collate function is given, the number of samples in that, and the losses."""
        outcomes = self._executor.run(request, before)
        if type(outcomes) is list:
            return outcomes, len(outcomes), ()
        if self._samples.on_error == "raise":
            return list(outcomes), len(request.indices), ()
        return self._apply_losses(request, outcomes, self._samples)

    def _apply_losses(
        self, request: BatchRequest, outcomes: Iterable[Any], source: SampleFetcher
    ) -> tuple[list[Any], int, tuple[SampleFailure, ...]]:
        samples: list[Any] = []
        losses, last_lost = [], None
        for position, outcome in enumerate(limit_losses(outcomes)):
            if type(outcome) is Lost:
                samples += outcome.replacements
                losses.append(outcome.report(request.label(position), position))
                last_lost = outcome
            else:
                samples.append(outcome)
        if last_lost is not None and not samples:  # a rank with fewer batches than the others would deadlock them
            samples.append(source.replacement(request, 0, last_lost, self._executor.new_run()))
        return samples, len(samples), tuple(losses)


class GatheringFetcher(MapFetcher):
    """For a dataset that `may_gather` accepts. It runs none of the user's code, so it needs no snapshot."""

    def fetch(self, request: BatchRequest) -> FetchedBatch:
        self._status_row[POSITION] = WHOLE_BATCH
        is_plain = not (request.failed or request.one_at_a_time)
        if (batch := gather(self._dataset_state.dataset, request.indices) if is_plain else None) is None:
            return super().fetch(request)
        self.checksums = checksums_of(batch, self.checksum_version) if self.takes_checksums else None
        return FetchedBatch(self._serialize(batch), len(request.indices), len(request.indices))


class BulkFetcher(MapFetcher):
    """For a dataset with `__getitems__`. It may return whatever `collate_fn` takes, so it is retried whole."""

    def _read(self, request: BatchRequest, before: Snapshot) -> tuple[Any, int, tuple[SampleFailure, ...]]:
        if not request.failed and not request.one_at_a_time:
            try:
                read = partial(self._read_together, request, request.item, before)
                return self._executor.run_in_bulk(read), len(request.indices), ()
            except GaveUp as failure:
                if self._samples.on_error == "raise":
                    raise labelled(failure, self._find_culprit(request, failure)) from None
        # Find out which samples can be had, one at a time, and then ask for those together.
        probe = SampleFetcher(_ReadableIndices(self._dataset_state.dataset), self._config, self._retrier)
        outcomes = (
            probe.fetch(request, position, self._executor.new_run()) for position in range(len(request.indices))
        )
        indices, count, losses = self._apply_losses(request, outcomes, probe)
        before.restore()
        try:
            return self._read_together(request, indices, before), count, losses
        except GaveUp as failure:
            raise labelled(failure, request.label()) from None

    def _read_together(self, request: BatchRequest, indices: Any, before: Snapshot) -> Any:
        def read() -> Any:
            self._status_row[POSITION] = WHOLE_BATCH
            with self._retrier.hooks_kept_out(self._status_row):
                return WholeBatches(self._dataset_state.dataset)[indices]

        try:
            return read()
        except Exception as error:
            redo = self._retrier.redo(Origin(before), checksums_of).note_failure(error)
            return self._retrier.retry(error, read, redo, request.label, self._status_row)

    def _find_culprit(self, request: BatchRequest, failure: GaveUp) -> WorkLabel:
        """The first sample that raises the same error by itself, or else the whole batch."""
        if not failure.exhausted and len(request.indices) > 1:
            before = self._executor.snapshot()
            try:
                for position, index in enumerate(request.indices):
                    try:
                        self._status_row[POSITION] = position
                        with self._retrier.hooks_kept_out(self._status_row):
                            self._dataset_state.dataset.__getitems__([index])
                    except Exception as error:
                        if type(error) is type(failure.error):
                            return request.label(position)
            finally:
                before.restore()
        return request.label()


class _ReadableIndices:
    """`[index]` reads that sample, and gives the index back."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        self._dataset.__getitems__([index])
        return index


def _without_stop_iteration(error: BaseException) -> BaseException:
    if not isinstance(error, StopIteration):
        return error
    notes = " ".join(getattr(error, "__notes__", ()))
    wrapped = RuntimeError(f"StopIteration escaped from the dataset, and would have ended the epoch early. {notes}")
    wrapped.__cause__ = error
    return wrapped
