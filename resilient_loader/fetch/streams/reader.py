"""One live iterator over a stream, cut into batches as torch cuts it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from resilient_loader import random_state
from resilient_loader.checksum import VERSION, Checksums, fold
from resilient_loader.diagnostics.timing.profiler import Profiler
from resilient_loader.errors import annotate
from resilient_loader.fetch.batch import FetchedBatch, stream_label
from resilient_loader.fetch.losses import Lost, limit_losses
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.random_state import GlobalRngState
from resilient_loader.recovery.dataset_state import DatasetState
from resilient_loader.retry.policy import Fatal, GaveUp
from resilient_loader.retry.transient import lacks_descriptors
from resilient_loader.transport.status import COLLATE, POSITION
from resilient_loader.transport.worker_state import Point, StreamSnapshot

_CANNOT_PASS = (
    "on_error cannot pass over it, because the stream ended when it raised, as a generator does. "
    "Catch the error inside __iter__."
)

Outcome = FetchedBatch | Exception | None  # a batch, the permanent error that used it up, or the end


class LingeringLoad(Exception):
    """A new epoch has begun from the last state that was loaded."""


@dataclass(frozen=True)
class StreamSource:
    """A stream, and how to cut it into batches."""

    dataset_state: DatasetState
    batch_size: int | None
    drop_last: bool
    collate: Callable[[Any], Any]
    retrier: Retrier
    status_row: memoryview
    profiler: Profiler
    first_rng: GlobalRngState | None  # In a worker, the global generators as its start-up leaves them.


class StreamReader:
    """One iterator over the stream, opened at a snapshot. With `load`, the snapshot's state is loaded first.

    It keeps running checksums of its batches. It raises only `LingeringLoad` and transient errors, after which it must
    not be read again. A permanent error is returned, as the outcome of the batch that it used up.
    """

    def __init__(self, source: StreamSource, snapshot: StreamSnapshot, *, load: bool, version: int = VERSION) -> None:
        self._source, self._version, self.opened_at = source, version, snapshot
        self.batches, self.samples, self.checksums = snapshot.batches, snapshot.samples, snapshot.checksums
        self.ended = False
        self._batch: list[Any] = []
        self._tried = 0  # in this batch
        self._last_fields: Checksums | None = None
        self._telling: set[str] | None = None
        self._after_first_sample: Callable[[], None] | None = None
        self._lost: list[tuple[int, Exception]] = []
        self._just_failed: Exception | None = None
        self._spare: list[Any] = []  # a good sample, for a batch that loses all of its own
        self._read_ahead: list[Any] = []
        dataset_state, saved = source.dataset_state, snapshot.point.saved if load else None
        source.status_row[POSITION] = self.samples
        source.retrier.effects.requests.forget_gets()
        if saved is not None:
            dataset_state.load(saved)
        random_state.restore(snapshot.point.rng or GlobalRngState(None, None, None))
        self.iterator = iter(dataset_state.dataset)
        if saved is not None:
            dataset_state.load_iterator(saved, self.iterator)
            self._after_first_sample = self._note_state_after_load

    @property
    def telling_fields(self) -> set[str]:
        """Those in which each batch so far has differed from the one before."""
        return self._telling or set()

    def _note_state_after_load(self) -> None:
        self._source.dataset_state.state_after_load = self.save() if self.samples > 1 else None

    def refuse_a_lingering_load(self) -> None:
        """Some streams start every later epoch from the last state that was loaded. That raises `LingeringLoad`."""
        dataset_state = self._source.dataset_state

        def check() -> None:
            state_after_load, dataset_state.state_after_load = dataset_state.state_after_load, None
            if self.save() == state_after_load:
                raise LingeringLoad

        if dataset_state.state_after_load is not None and self._after_first_sample is None:
            self._after_first_sample = check

    def save(self) -> bytes | None:
        return self._source.dataset_state.save(self.iterator)

    def snapshot(self, rng: GlobalRngState) -> StreamSnapshot | None:
        """None if the stream has no state to save."""
        if (saved := self.save()) is None:
            return None
        holdings = self._source.dataset_state.holdings
        holdings.note(by_fetching=True)
        return StreamSnapshot(self.batches, self.samples, self.checksums, Point(rng, saved, holdings.save()))

    def read_batch(self, *, is_replay: bool = False) -> Outcome:
        outcome: Outcome
        try:
            outcome = self._collate() if self._fill() else None
        except LingeringLoad:
            raise
        except StopIteration:
            outcome = None  # from the collate function, which ends torch's stream too
        except Exception as error:
            if self._source.retrier.policy.is_retryable(error) or lacks_descriptors(error):
                raise
            outcome = error
        self._batch, self._tried, self._lost = [], 0, []
        if outcome is not None:
            self.batches += 1
            batch = outcome.batch if isinstance(outcome, FetchedBatch) else "error"
            self.checksums, fields = fold(self.checksums, batch, self._version)
            if is_replay:
                self._note_telling_fields(fields)
        return outcome

    def _note_telling_fields(self, fields: Checksums) -> None:
        if self._last_fields is not None:
            changed = {field for field, _ in fields.items() - self._last_fields.items()}
            self._telling = changed if self._telling is None else self._telling & changed
        self._last_fields = fields

    def _fill(self) -> bool:
        size = self._source.batch_size or 1
        while self._tried < size and not self.ended:
            self._read_samples(size - self._tried if self._after_first_sample is None else 1)
        return self._tried == size or (self._tried > 0 and not self._source.drop_last)

    def _read_samples(self, count: int) -> None:
        """Stops early at the end of the stream, and after a sample that is lost."""
        status_row, batch, before = self._source.status_row, self._batch, len(self._batch)
        iterator, read_ahead, take = self.iterator, self._read_ahead, self._source.profiler.clocked_next()
        try:
            try:
                for position in range(self.samples, self.samples + count):
                    status_row[POSITION] = position
                    batch.append(read_ahead.pop() if read_ahead else take(iterator))
            finally:
                if read := len(batch) - before:
                    self.samples, self._tried, self._just_failed = self.samples + read, self._tried + read, None
        except StopIteration:
            self.ended = True
            self._run_first_sample_check()
            if self._just_failed is not None:
                annotate(self._just_failed, _CANNOT_PASS)
                raise self._just_failed from self._just_failed.__cause__
            return
        except Exception as error:
            self._lose(error)
            self.samples += 1
            self._tried += 1
        self._run_first_sample_check()

    def _run_first_sample_check(self) -> None:
        check, self._after_first_sample = self._after_first_sample, None
        if check is not None:
            check()

    def _lose(self, error: Exception) -> None:
        retrier = self._source.retrier
        if retrier.policy.is_retryable(error):
            raise error
        annotate(error, f"Raised for {stream_label(self.samples).name}.")
        if retrier.options.on_error == "raise" or inspect.isgenerator(self.iterator):
            if retrier.options.on_error != "raise":
                annotate(error, _CANNOT_PASS)
            self.samples += 1
            raise error
        self._just_failed = error
        self._lost.append((self._tried, error))

    def _collate(self) -> FetchedBatch:
        source, samples, losses = self._source, list(self._batch), []
        replace = source.retrier.options.on_error == "replace"
        replacements = self._batch or self._spare or self._look_ahead()
        for position, error in self._lost:
            replacement = [replacements[position % len(replacements)]] if replace or not samples else []
            samples[position:position] = replacement
            label = stream_label(self.samples - self._tried + position)
            losses.append(Lost(GaveUp(error, exhausted=False), replacement).report(label, position))
        if source.retrier.options.on_error != "raise":
            self._spare = replacements[-1:]
        source.status_row[POSITION] = COLLATE
        batch = source.collate(samples if source.batch_size else samples[0])
        return FetchedBatch(batch, self._tried, len(samples), tuple(losses))

    def _look_ahead(self) -> list[Any]:
        """The stream's very first batch lost all its samples, so the next sample has to replace them."""
        try:
            *_, last = limit_losses(Lost(GaveUp(error, exhausted=False)) for _, error in self._lost)
            self._read_ahead.append(next(self.iterator))
        except Fatal as failure:
            error = failure.error
        except StopIteration:
            annotate(error := last.failure.error, _CANNOT_PASS)
        else:
            return list(self._read_ahead)
        raise error
