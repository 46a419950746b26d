"""Fetch batches from an iterable dataset under `stream_recovery="approximate"` or `"restart"`.

After an error, a death or a checkpoint, a new iterator is opened and trusted. Nothing is checked, so a stream need not
repeat itself, and samples may be lost or come twice. Each such recovery is an event.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from resilient_loader import random_state
from resilient_loader.checksum import VERSION, checksum_of
from resilient_loader.compat import torch_internals
from resilient_loader.errors import annotate
from resilient_loader.fetch.batch import BatchRequest, FetchedBatch, WorkLabel
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.state.dataset_state import state_checksum
from resilient_loader.fetch.streams.attributes import StreamAttributes
from resilient_loader.fetch.streams.reader import Outcome, ReplayMismatch, StreamReader, StreamSource, stream_label
from resilient_loader.fetch.streams.start_trial import StartTrial
from resilient_loader.retry.policy import Failure, GaveUp
from resilient_loader.transport.messages import SampleFailure, StreamProgress, StreamSnapshot, WorkerState

T = TypeVar("T")

_AS_THEY_ARE = random_state.GlobalRngState(None, None, None)


class InexactStreamFetcher:
    """A `Fetcher` for one process's share of a stream. It reads and writes the same state as `StreamFetcher`."""

    def __init__(
        self, source: StreamSource, config: FetchConfig, serialize: Callable[[Any], Any], state: WorkerState
    ) -> None:
        self._source, self._config, self._serialize = source, config, serialize
        self._dataset_state, self._retrier = source.dataset_state, source.retrier
        self._attributes = StreamAttributes(self._dataset_state.attributes, self._peek)
        self._progress = state.progress or StreamProgress(epoch=-1)
        self._start, self._latest, self._inherited = state.epoch_start, state.latest, state.attributes
        if state.latest and state.previous and state.latest.samples % (source.batch_size or 1):
            self._latest = state.previous  # "exact" takes a snapshot after a short last batch too: see `_record`.
        self._reader: StreamReader | None = None
        self._takes_over = self._is_recovering = state.progress is not None
        self._restarts_anew = config.options.stream_recovery == "restart"
        self._restarts = self._furthest_sample = 0

    def state(self) -> WorkerState:
        attributes = self._inherited if self._takes_over else self._dataset_state.attributes.save()
        return WorkerState(random_state.save(), None, self._start, None, self._latest, self._progress, attributes)

    def submit(self, request: BatchRequest) -> None:
        pass

    def close(self) -> None:
        pass

    def begin_epoch(self, epoch: int) -> None:
        if epoch == self._progress.epoch:
            return
        if self._takes_over:
            if self._latest and not self._restarts_anew:
                self._with_retries(self._end_inherited_pass)
            self._attributes.take_over(self._inherited)
        saved = self._dataset_state.save()
        self._start = StreamSnapshot(0, 0, 0, random_state.save(), saved, self._attributes.begin_pass())
        self._progress, self._latest, self._reader = StreamProgress(epoch, checksum_version=VERSION), None, None
        self._takes_over = self._is_recovering = False
        self._furthest_sample = 0
        self._with_retries(self._current_reader)

    def fetch(self, request: BatchRequest) -> FetchedBatch | None:
        if self._progress.ended or self._has_had_its_length():
            self._progress = self._progress._replace(ended=True)
            return None
        self._dataset_state.attributes.ignore_changes()
        outcome = self._with_retries(self._read_batch)
        self._record(outcome)
        if isinstance(outcome, Exception):
            try:
                raise outcome
            finally:
                del outcome
        return outcome and outcome._replace(batch=self._serialize(outcome.batch))

    def _with_retries(self, attempt: Callable[[], T]) -> T:
        def label() -> WorkLabel:
            return stream_label(self._furthest_sample)

        try:
            try:
                return attempt()
            except Exception as error:
                status_row = self._source.status_row
                return self._retrier.retry(error, attempt, label, status_row, progress=lambda: self._furthest_sample)
        except Failure as failure:
            self._progress = self._progress._replace(ended=True)
            if isinstance(failure, GaveUp) and failure.exhausted:
                annotate(failure.error, f"Raised for {label().name}, which ends with it.")
            raise failure.error from failure.error.__cause__

    def _read_batch(self) -> Outcome:
        try:
            reader = self._current_reader()
            try:
                return reader.read_batch()
            except ReplayMismatch:  # An earlier epoch's load has lingered into this one.
                self._dataset_state.undo_loads()
                self._reader = self._open_here() if self._restarts_anew else self._approximate()
                return self._reader.read_batch()
        except Exception:
            self._furthest_sample = max(self._furthest_sample, self._reader.samples if self._reader else 0)
            self._reader, self._is_recovering = None, True
            raise

    def _current_reader(self) -> StreamReader:
        if self._reader is None and not self._is_recovering:
            self._reader = reader = self._open_here()
            reader.refuse_a_lingering_load()
        elif self._reader is None:
            self._reader = self._restart() if self._restarts_anew else self._approximate()
        return self._reader

    def _open_here(self) -> StreamReader:
        """A new iterator over the dataset as it is, whose batches count on from those delivered."""
        batches, checksum = self._progress.batches, self._progress.checksum
        samples = batches * (self._source.batch_size or 1)
        return StreamReader(self._source, StreamSnapshot(batches, samples, checksum, _AS_THEY_ARE, None), load=False)

    def _restart(self) -> StreamReader:
        if self._takes_over:
            self._attributes.take_over(self._inherited)
        self._restarts += 1
        if (worker := torch.utils.data.get_worker_info()) is not None:
            # A stream that takes its seed from `get_worker_info` would otherwise give the same samples again.
            place = [self._config.base_seed, self._progress.epoch, self._progress.batches, self._restarts]
            torch_internals.become_worker(worker.id, worker.num_workers, checksum_of(place) % 2**62, worker.dataset)
        return self._open_here()

    def _approximate(self) -> StreamReader:
        """From the latest snapshot, or else from the start. The batches since then are read again and dropped."""
        assert self._start is not None
        snapshot, delivered, rng = self._latest or self._start, self._progress.batches, random_state.save()
        self._attributes.rewind(self._start, snapshot, counters=self._takes_over)
        try:
            load = snapshot.saved is not None and (snapshot.samples > 0 or self._start_needs_load(snapshot))
            self._reader = reader = StreamReader(self._source, snapshot, load=load)
            while reader.batches < delivered and reader.read_batch() is not None:
                pass
        finally:
            if not self._config.in_worker:  # The training loop's draws since the snapshot must not be made again.
                random_state.restore(rng)
        return reader

    def _start_needs_load(self, start: StreamSnapshot) -> bool:
        """A state from before `__iter__` ran may be the end of the pass before, and would leave this epoch empty."""
        self._dataset_state.undo_loads()
        if state_checksum(self._dataset_state.save()) == state_checksum(start.saved):
            return False
        starts_over = StartTrial(self._source, self._attributes, start, compares_samples=False).repeats()
        self._attributes.rewind(start, start, counters=self._takes_over)
        return not starts_over

    def _end_inherited_pass(self) -> None:
        """Leave the dataset as another process's last epoch did, since the next one may go on from its state."""
        with random_state.preserved():
            self._approximate().read_batch()

    def _peek(self) -> None:
        with random_state.preserved():
            next(iter(self._dataset_state.dataset), None)

    def _has_had_its_length(self) -> bool:
        """A restart must not lengthen an epoch that webdataset's `with_epoch` has fixed: ranks that differ deadlock."""
        length = vars(self._dataset_state.dataset).get("nsamples") if self._is_webdataset() else None
        size, batches = self._source.batch_size or 1, self._progress.batches
        if not self._restarts_anew or not isinstance(length, int) or length <= 0:
            return False
        return (batches + 1) * size > length if self._source.drop_last else batches * size >= length

    def _is_webdataset(self) -> bool:
        return any(cls.__module__.startswith("webdataset.") for cls in type(self._dataset_state.dataset).__mro__)

    def _record(self, outcome: Outcome) -> None:
        reader, progress = self._reader, self._progress
        assert reader is not None
        if self._is_recovering:
            self._report_recovery()
        self._takes_over = self._is_recovering = False
        self._furthest_sample = reader.samples
        first = reader.checksum if reader.batches == 1 else progress.first_checksum
        self._progress = progress._replace(
            batches=reader.batches, checksum=reader.checksum, first_checksum=first, ended=outcome is None
        )
        is_due = reader.batches % self._config.snapshot_every == 0 and self._dataset_state.is_due
        # After a short last batch the stream may have rewound itself, and that state would give the epoch again.
        if is_due and outcome is not None and not reader.ended and not self._restarts_anew:
            self._latest = reader.snapshot(random_state.save(), with_held=False) or self._latest
        self._dataset_state.attributes.snapshot()

    def _report_recovery(self) -> None:
        if self._restarts_anew:
            how = "by starting anew"
        else:
            how = "from its latest state_dict()" if self._latest else "by reading as many samples again"
        label = stream_label(self._progress.batches * (self._source.batch_size or 1))
        message = f"recovered at {label.name} {how}, unchecked: samples may be lost or repeated"
        self._retrier.report(SampleFailure(message, label.packed_index(), b"", kind="inexact"))
