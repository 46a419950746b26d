"""One live iterator over a stream, cut into batches as torch cuts it."""

from __future__ import annotations

import inspect
import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from resilient_loader import random_state
from resilient_loader.checksum import Checksum, checksum_of
from resilient_loader.errors import annotate
from resilient_loader.fetch.batch import FetchedBatch, WorkLabel
from resilient_loader.fetch.losses import Lost, limit_losses
from resilient_loader.fetch.profiling.profiler import Profiler
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.fetch.state.dataset_state import DatasetState
from resilient_loader.fetch.streams.held_samples import HeldSamples
from resilient_loader.random_state import GlobalRngState
from resilient_loader.retry.policy import Fatal, GaveUp
from resilient_loader.transport.messages import StreamSnapshot
from resilient_loader.transport.status import COLLATE, POSITION

_CANNOT_PASS = (
    "on_error cannot pass over it, because the stream ended when it raised, as a generator does. "
    "Catch the error inside __iter__."
)

Outcome = FetchedBatch | Exception | None  # a batch, the permanent error that used it up, or the end


class ReplayMismatch(Exception):
    """A stream that was opened again does not give what it gave before."""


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


def stream_label(position: int) -> WorkLabel:
    return WorkLabel(f"index {position} of the stream", position)


class StreamReader:
    """One iterator over the stream, opened at a snapshot. With `load`, the snapshot's state is loaded first.

    It keeps a running checksum of its batches. It raises only transient errors, after which it is `broken`, and
    `ReplayMismatch`. A permanent error is returned, as the outcome of the batch that it used up.
    """

    def __init__(
        self, source: StreamSource, snapshot: StreamSnapshot, *, load: bool, fold: Checksum = checksum_of
    ) -> None:
        self._source, self._fold = source, fold
        self.batches, self.samples, self.checksum = snapshot.batches, snapshot.samples, snapshot.checksum
        self.partial_batch: list[Any] = []
        self.tried = 0  # in this batch
        self.broken = False
        self.saves_each_sample = False  # which lets `step_back` work
        self.after_first_sample: Callable[[], None] | None = None
        self.ended = False
        self._lost: list[tuple[int, Exception]] = []
        self._just_failed: Exception | None = None
        self._spare: list[Any] = []  # a good sample, for a batch that loses all of its dataset_state
        self._read_ahead: list[Any] = []
        self._recent_states: deque[StreamSnapshot | None] = deque(maxlen=2)
        self._open(snapshot.saved if load else None, snapshot.rng)

    def _open(self, saved: bytes | None, rng: GlobalRngState) -> None:
        dataset_state = self._source.dataset_state
        self._source.status_row[POSITION] = self.samples
        if saved is not None:
            dataset_state.load(saved)
        random_state.restore(rng)
        self.iterator = iter(dataset_state.dataset)
        self.held = HeldSamples(self.iterator)
        if saved is not None:
            dataset_state.load_iterator(saved, self.iterator)
            self.after_first_sample = self._note_state_after_load

    def _note_state_after_load(self) -> None:
        self._source.dataset_state.state_after_load = self.save() if self.samples > 1 else None

    def refuse_a_lingering_load(self) -> None:
        """Some streams start every later epoch from the last state that was loaded. That raises `ReplayMismatch`."""
        dataset_state = self._source.dataset_state

        def check() -> None:
            state_after_load, dataset_state.state_after_load = dataset_state.state_after_load, None
            if self.save() == state_after_load:
                raise ReplayMismatch

        if dataset_state.state_after_load is not None:
            self.after_first_sample = check

    def save(self) -> bytes | None:
        return self._source.dataset_state.save(self.iterator)

    def snapshot(self, rng: GlobalRngState, *, with_held: bool = True) -> StreamSnapshot | None:
        """None if the stream has no state to save."""
        if (saved := self.save()) is None:
            return None
        attributes = self._source.dataset_state.attributes.save()
        snapshot = StreamSnapshot(self.batches, self.samples, self.checksum, rng, saved, attributes)
        return snapshot._replace(held=self.held.checksums()) if with_held else snapshot

    def has_lost_samples(self, loaded: StreamSnapshot, here: StreamSnapshot) -> bool:
        """Whether the state of `loaded` has left out samples that the first iterator still held `here`."""
        return not self.held.has_kept(loaded.held, here.held, here.saved and pickle.loads(here.saved))

    def step_back(self, rewind: Callable[[StreamSnapshot], None]) -> bool:
        """Go on from the last sample, if the saved state from before it gives that sample again."""
        if len(self._recent_states) < 2 or not self.partial_batch or self._lost:
            return False
        before, after = self._recent_states
        if before is None or after is None:
            return False
        rewind(before)
        self._open(before.saved, before.rng)
        again = next(self.iterator, self)
        self._run_first_sample_check()
        random_state.restore(after.rng)
        self.broken = checksum_of(again) != checksum_of(self.partial_batch[-1]) or self.has_lost_samples(before, after)
        return not self.broken

    def read_batch(self, expected: tuple[int, int] | None = None) -> Outcome:
        """Finish the batch. `expected` is the count and checksum of the samples that it had before an error."""
        outcome: Outcome
        try:
            outcome = self._collate() if self._fill(expected) else None
        except ReplayMismatch:
            raise
        except StopIteration:
            outcome = None  # from the collate function, which ends torch's stream too
        except Exception as error:
            if self._source.retrier.policy.is_retryable(error):
                self.broken = True
                raise
            if expected is not None and len(self.partial_batch) < expected[0]:
                raise ReplayMismatch from error
            outcome = error
        self.partial_batch, self.tried, self._lost = [], 0, []
        self._recent_states.clear()
        if outcome is not None:
            self.batches += 1
            self.checksum = self._fold(outcome.batch if isinstance(outcome, FetchedBatch) else "error", self.checksum)
        return outcome

    def _fill(self, expected: tuple[int, int] | None) -> bool:
        size = self._source.batch_size or 1
        count, checksum = expected or (-1, 0)
        while self.tried < size and not self.ended:
            if self.saves_each_sample and not self._recent_states:
                self._recent_states.append(self.snapshot(random_state.save()))
            is_routine = expected is None and not self.saves_each_sample and self.after_first_sample is None
            self._read_samples(size - self.tried if is_routine else 1)
            if len(self.partial_batch) == count and checksum_of(self.partial_batch) != checksum:
                raise ReplayMismatch
            if self.saves_each_sample:
                self._recent_states.append(self.snapshot(random_state.save()))
        if len(self.partial_batch) < count:
            raise ReplayMismatch
        return self.tried == size or (self.tried > 0 and not self._source.drop_last)

    def _read_samples(self, count: int) -> None:
        """Stops early at the end of the stream, and after a sample that is lost."""
        status_row, batch, before = self._source.status_row, self.partial_batch, len(self.partial_batch)
        iterator, read_ahead, take = self.iterator, self._read_ahead, self._source.profiler.clocked_next()
        try:
            try:
                for position in range(self.samples, self.samples + count):
                    status_row[POSITION] = position
                    batch.append(read_ahead.pop() if read_ahead else take(iterator))
            finally:
                if read := len(batch) - before:
                    self.samples, self.tried, self._just_failed = self.samples + read, self.tried + read, None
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
            self.tried += 1
        self._run_first_sample_check()

    def _run_first_sample_check(self) -> None:
        check, self.after_first_sample = self.after_first_sample, None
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
        self._lost.append((self.tried, error))

    def _collate(self) -> FetchedBatch:
        source, samples, losses = self._source, list(self.partial_batch), []
        replace = source.retrier.options.on_error == "replace"
        replacements = self.partial_batch or self._spare or self._look_ahead()
        for position, error in self._lost:
            replacement = [replacements[position % len(replacements)]] if replace or not samples else []
            samples[position:position] = replacement
            label = stream_label(self.samples - self.tried + position)
            losses.append(Lost(GaveUp(error, exhausted=False), replacement).report(label, position))
        if source.retrier.options.on_error != "raise":
            self._spare = replacements[-1:]
        source.status_row[POSITION] = COLLATE
        try:
            batch = source.collate(samples if source.batch_size else samples[0])
        except Exception:
            self._recent_states.clear()  # the samples may have been edited
            self.partial_batch = []
            raise
        return FetchedBatch(batch, self.tried, len(samples), tuple(losses))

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
