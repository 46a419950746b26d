"""Deliver batches from an iterable dataset, and record what is needed to find the place again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from resilient_loader import random_state
from resilient_loader.checksum import checksum_of
from resilient_loader.fetch.batch import BatchRequest, FetchedBatch, stream_label
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.streams.live_stream import LiveStream
from resilient_loader.fetch.streams.reader import Outcome, StreamSource
from resilient_loader.fetch.streams.retries import StreamRetries
from resilient_loader.fetch.streams.takeover import Takeover
from resilient_loader.transport.messages import SampleFailure
from resilient_loader.transport.trials import Trial
from resilient_loader.transport.worker_state import StreamProgress, WorkerState


class StreamFetcher:
    """A `Fetcher` for one process's share of a stream. It goes on from `state`, and the next batch finds the place.

    Args:
        trial: In a worker that takes over, the one trial that it is to make.
        is_interrupted: An earlier worker may have read on from `state`.
    """

    def __init__(
        self,
        source: StreamSource,
        config: FetchConfig,
        serialize: Callable[[Any], Any],
        state: WorkerState,
        trial: Trial | None,
        *,
        is_interrupted: bool,
    ) -> None:
        self._source, self._config, self._serialize = source, config, serialize
        self._dataset_state, self._retrier, self._options = source.dataset_state, source.retrier, config.options
        self._holdings = source.dataset_state.holdings
        self._stream = LiveStream(source, config, state, trial, is_lost=is_interrupted or state.progress is not None)
        self._retries = StreamRetries(self._stream, source, config)
        self._takeover = Takeover(self._stream, self._retries, source, config)
        self._is_interrupted, self._is_noted = is_interrupted, False
        self._rng_after_batch = self._stream.rng_at_fetch

    def state(self) -> WorkerState:
        return self._stream.state()

    def submit(self, request: BatchRequest) -> None:
        pass

    def close(self) -> None:
        self._stream.at_start = None

    def restore(self) -> None:
        """Leave the dataset as the epoch of the given state did."""
        if self._stream.inherited is not None:
            self._takeover.finish_inherited_epoch(self._stream.inherited)

    def begin_epoch(self, epoch: int) -> None:
        stream = self._stream
        if epoch == stream.progress.epoch:
            return
        try:
            self.restore()
            stream.begin_epoch(epoch, is_lost=self._is_interrupted)
            self._retries.count_from(0)
            self._retries.run(stream.open_epoch)
        except Exception:
            stream.progress = StreamProgress(epoch, ended=True)
            raise
        self._rng_after_batch = random_state.save()

    def fetch(self, request: BatchRequest) -> FetchedBatch | None:
        stream = self._stream
        if stream.progress.ended or (stream.restarts and stream.restarts.is_epoch_over(stream.progress.batches)):
            stream.progress = stream.progress._replace(ended=True)
            return None
        stream.rng_at_fetch = random_state.save()
        if self._config.for_checkpoints and not self._config.in_worker and self._is_noted:
            self._holdings.note(by_fetching=False)
        try:
            self._takeover.become_as_at_start()
            advance = self._takeover.advance_without_edits if self._dataset_state.may_lack_edits else stream.advance
            before_batch = None if self._config.in_worker else self._holdings.snapshot()
            outcome: Outcome = self._retries.run(advance, before_batch)
            if stream.restarts and isinstance(outcome, FetchedBatch):
                stream.progress = stream.restarts.follow(stream.progress, outcome.batch)
        except Exception:
            stream.progress = stream.progress._replace(ended=True)
            random_state.rewind(stream.rng_at_fetch)
            raise
        self._record(outcome)
        if not isinstance(outcome, Exception):
            return outcome and outcome._replace(batch=self._serialize(outcome.batch))
        try:
            raise outcome
        finally:
            del outcome

    def _record(self, outcome: Outcome) -> None:
        stream = self._stream
        reader, progress, now = stream.reader, stream.progress, random_state.save()
        assert reader is not None
        if stream.is_lost and self._options.stream_recovery != "exact" and (stream.error or stream.inherited):
            self._report_inexact_recovery()
        stream.is_lost = self._is_interrupted = self._dataset_state.may_lack_edits = False
        stream.inherited = stream.trial = stream.error = None
        self._retries.count_from(reader.samples)
        if stream.rng_at_fetch != self._rng_after_batch and stream.rng_at_fetch != now:
            progress = progress._replace(rng_jumps=stream.rng_jumps.add(progress, stream.rng_at_fetch.where_moved(now)))
        self._rng_after_batch = now
        if reader.batches == 1 and outcome is not None:
            signature = checksum_of(outcome.batch if isinstance(outcome, FetchedBatch) else "error")
            progress = progress._replace(first_checksums=reader.checksums, signature=signature)
        stream.progress = progress._replace(batches=reader.batches, checksums=reader.checksums, ended=outcome is None)
        is_due = outcome is not None and not reader.batches % self._config.snapshot_every and self._dataset_state.is_due
        is_due &= not (self._holdings.may_skip_note and stream.snapshots.latest and not self._config.may_lose_items)
        self._is_noted = True
        if is_due and not stream.restarts and (snapshot := reader.snapshot(now)):
            stream.snapshots.add(snapshot)
            stream.carried = snapshot.point.carried
        elif outcome is None or self._config.persistent or self._holdings.is_note_due:
            self._holdings.note(by_fetching=True)
            stream.carried = self._holdings.save()
        else:
            self._is_noted = False

    def _report_inexact_recovery(self) -> None:
        how = "from its latest state_dict()" if self._stream.snapshots.latest else "by reading as many samples again"
        how = "by starting anew" if self._stream.restarts else how
        label = stream_label(self._stream.progress.batches * (self._source.batch_size or 1))
        message = f"recovered at {label.name} {how}, unchecked: samples may be lost or repeated"
        self._retrier.report(SampleFailure(message, label.packed_index(), b"", kind="inexact"))
