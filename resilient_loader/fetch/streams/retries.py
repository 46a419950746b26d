"""Do a stream's work again after an error.

A worker leaves, and a new one comes back by the `Way` that its supervisor names. Without workers, and in a new worker
that fails too, the dataset is put back as the epoch found it, and the stream is opened again in place.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from resilient_loader.checksum import Checksums, differences
from resilient_loader.errors import annotate
from resilient_loader.fetch.batch import FetchedBatch, WorkLabel, stream_label
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.streams.earlier_changes import EarlierChanges
from resilient_loader.fetch.streams.live_stream import LiveStream
from resilient_loader.fetch.streams.reader import StreamSource
from resilient_loader.recovery.effects.tracker import NeedsNewWorker
from resilient_loader.recovery.in_place import Origin, Redo
from resilient_loader.recovery.ladder import Finding
from resilient_loader.recovery.out_of_reach import OutOfReach
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.retry.policy import Failure, Fatal, GaveUp

T = TypeVar("T")


class StreamRetries:
    """Those of one process's share."""

    def __init__(self, stream: LiveStream, source: StreamSource, config: FetchConfig) -> None:
        self._stream, self._source, self._config = stream, source, config
        self._retrier, self._holdings = source.retrier, source.dataset_state.holdings
        self._furthest_sample = self._furthest_kept = 0

    def count_from(self, samples: int) -> None:
        """The stream stands after so many, with no failure behind it."""
        self._furthest_sample, self._furthest_kept = samples, 0

    def run(self, work: Callable[[], T], before_batch: Snapshot | None = None) -> T:
        second_try: Redo[T] | None = None
        if self._retrier.attempts.has_inherited:
            second_try = self._retrier.redo(self._origin(), None)
        try:
            try:
                return (
                    second_try.attempt(lambda: self._noting_errors(work)) if second_try else self._noting_errors(work)
                )
            except Failure:
                raise
            except Exception as error:
                second_try = second_try or self._retrier.redo(self._origin(), None).note_failure(error)
                with self._keeping_earlier_changes(before_batch):
                    again = self._leave if self._stream.leaves_after_an_error() else lambda: self._once_more(work)
                    return self._retrier.retry(
                        error,
                        again,
                        second_try,
                        self._label,
                        self._source.status_row,
                        progress=self._headway,
                        may_be_lost=False,
                    )
        except Failure as failure:
            self._stream.error = None  # Its traceback would keep the iterator alive.
            if isinstance(failure, GaveUp) and failure.exhausted:
                annotate(failure.error, f"Raised for {self._label().name}, which ends with it.")
            raise failure.error from failure.error.__cause__

    def with_a_control(self, work: Callable[[], T]) -> T:
        """If earlier work may have changed what no snapshot puts back, two tries must give the same batch."""
        at_start, earlier, noise = self._stream.at_start, self._stream.earlier, self._stream.noise
        if at_start is None or self._config.may_lose_items:
            return work()
        rest = OutOfReach(self._holdings.walk(), at_start, deep=True) if self._holdings.view.has_bulk else None
        result, unclear = work(), earlier.missing_unclear() if earlier else []
        edited = rest.changed_in_bulk() if rest else []
        if (edited or unclear) and isinstance(result, FetchedBatch):
            first = self._checksums_so_far()
            self._stream.lose_place()
            at_start.restore()
            with earlier.including(unclear) if earlier else contextlib.nullcontext():
                result = work()
            if not differences(first, self._checksums_so_far()).issubset(noise if edited else self._stream.noise):
                path = edited[0] if edited else unclear[0].path
                raise Fatal(self._retrier.effects.refusal(Finding.CANNOT_UNDO, path, self._stream.error))
        return result

    def _origin(self) -> Origin:
        return Origin(None if self._stream.restarts or self._stream.leaves_after_an_error() else self._stream.at_start)

    @contextlib.contextmanager
    def _keeping_earlier_changes(self, before_batch: Snapshot | None) -> Iterator[None]:
        at_start = self._stream.at_start
        self._stream.earlier = EarlierChanges(at_start, before_batch) if before_batch and at_start else None
        try:
            yield
        finally:
            earlier, self._stream.earlier = self._stream.earlier, None
            if earlier:
                earlier.put_all_back()

    def _leave(self) -> Any:
        assert self._stream.error is not None
        raise NeedsNewWorker(self._stream.error, Finding.STREAM_ENDED, "", self._retrier.effects.stamp())

    def _once_more(self, work: Callable[[], T]) -> T:
        """From the same place, also after a try that has succeeded."""
        self._stream.lose_place()
        return self._noting_errors(lambda: self.with_a_control(work))

    def _checksums_so_far(self) -> Checksums:
        assert self._stream.reader is not None
        return self._stream.reader.checksums

    def _noting_errors(self, work: Callable[[], T]) -> T:
        self._retrier.effects.files.mark_batch(self._source.status_row)
        try:
            return work()
        except Exception as error:
            if (reader := self._stream.reader or self._stream.way_back.reader) is not None:
                self._furthest_kept = max(self._furthest_kept, self._stream.way_back.kept_samples)
                delivered = self._stream.progress.batches * (self._source.batch_size or 1)
                self._furthest_sample = max(self._furthest_sample, reader.samples, delivered)
            self._stream.error, self._stream.way_back.reader = error, None
            self._stream.lose_place()
            raise

    def _headway(self) -> int:
        """The attempts are counted anew whenever this grows, so a replay that begins anew each time comes to an end."""
        return self._furthest_sample + self._furthest_kept

    def _label(self) -> WorkLabel:
        return stream_label(self._furthest_sample)
