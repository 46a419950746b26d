"""One live iterator over a stream, cut into batches as torch cuts it."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from resilient_loader import random_state
from resilient_loader.checksum import checksum_of
from resilient_loader.errors import annotate
from resilient_loader.fetch.batch import FetchedBatch
from resilient_loader.fetch.dataset_state import DatasetState
from resilient_loader.fetch.losses import Streak, describe_loss
from resilient_loader.fetch.retrier import Retrier, WorkLabel
from resilient_loader.random_state import GlobalRngState
from resilient_loader.retry.policy import GaveUp
from resilient_loader.transport.messages import StreamSnapshot
from resilient_loader.transport.status import COLLATE, POSITION

_CANNOT_PASS = (
    "on_error cannot pass over it, because the stream ended when it raised, as a generator does. "
    "Catch the error inside __iter__."
)

Outcome = FetchedBatch | Exception | None  # a batch, the permanent error that used it up, or the end


class Mismatch(Exception):
    """The stream is not where it should be."""


@dataclass(frozen=True)
class Source:
    """A stream, and how to cut it."""

    own: DatasetState
    batch_size: int | None
    drop_last: bool
    collate: Callable[[Any], Any]
    retrier: Retrier
    status_row: memoryview


def stream_label(position: int) -> WorkLabel:
    return WorkLabel(f"index {position} of the stream", position)


class StreamReader:
    """Raises only transient errors and `Mismatch`. After a transient error it is `broken`."""

    def __init__(self, source: Source, snapshot: StreamSnapshot, *, load: bool) -> None:
        self._source = source
        self.batches, self.samples, self.checksum = snapshot.batches, snapshot.samples, snapshot.checksum
        self.in_hand: list[Any] = []
        self.tried = 0  # in this batch
        self.broken = False
        self.saves_each_sample = False
        self.after_first_draw: Callable[[], None] | None = None
        self._ended = False
        self._lost: list[tuple[int, Exception]] = []
        self._just_failed: Exception | None = None
        self._spare: list[Any] = []  # a good sample, for a batch that loses all of its own
        self._read_ahead: list[Any] = []
        self._trail: deque[tuple[bytes | None, GlobalRngState]] = deque(maxlen=2)
        self._open(snapshot.saved if load else None, snapshot.rng)

    def _open(self, saved: bytes | None, rng: GlobalRngState) -> None:
        own = self._source.own
        self._source.status_row[POSITION] = self.samples
        if saved is not None:
            own.load(saved)
        random_state.restore(rng)
        self.iterator = iter(own.dataset)
        if saved is not None:
            own.load_iterator(saved, self.iterator)
            self.after_first_draw = lambda: setattr(own, "echo", self.save() if self.samples > 1 else None)

    def save(self) -> bytes | None:
        return self._source.own.save(self.iterator)

    def repair(self) -> bool:
        """Go on from the last sample, if the saved state from before it gives that sample again."""
        if len(self._trail) < 2 or self._trail[0][0] is None or not self.in_hand or self._lost:
            return False
        (saved, rng), (_, rng_after) = self._trail
        self._open(saved, rng)
        again = next(self.iterator, self)
        self._first_drawn()
        random_state.restore(rng_after)
        self.broken = checksum_of(again) != checksum_of(self.in_hand[-1])
        return not self.broken

    def step(self, expected: tuple[int, int] | None = None) -> Outcome:
        """Finish the batch. `expected` is the count and checksum of samples that were in hand before an error."""
        outcome: Outcome
        try:
            outcome = self._collate() if self._fill(expected) else None
        except Mismatch:
            raise
        except StopIteration:
            outcome = None  # from the collate function, which ends torch's stream too
        except Exception as error:
            if self._source.retrier.policy.is_retryable(error):
                self.broken = True
                raise
            if expected is not None and len(self.in_hand) < expected[0]:
                raise Mismatch from error
            outcome = error
        self.in_hand, self.tried, self._lost = [], 0, []
        self._trail.clear()
        if outcome is not None:
            self.batches += 1
            self.checksum = checksum_of(outcome.batch if isinstance(outcome, FetchedBatch) else "error", self.checksum)
        return outcome

    def _fill(self, expected: tuple[int, int] | None) -> bool:
        size = self._source.batch_size or 1
        count, checksum = expected or (-1, 0)
        while self.tried < size and not self._ended:
            if self.saves_each_sample and not self._trail:
                self._trail.append((self.save(), random_state.save()))
            self._draw()
            if len(self.in_hand) == count and checksum_of(self.in_hand) != checksum:
                raise Mismatch
            if self.saves_each_sample:
                self._trail.append((self.save(), random_state.save()))
        if len(self.in_hand) < count:
            raise Mismatch
        return self.tried == size or (self.tried > 0 and not self._source.drop_last)

    def _draw(self) -> None:
        self._source.status_row[POSITION] = self.samples
        try:
            self.in_hand.append(self._read_ahead.pop() if self._read_ahead else next(self.iterator))
        except StopIteration:
            self._ended = True
            self._first_drawn()
            if self._just_failed is not None:
                annotate(self._just_failed, _CANNOT_PASS)
                raise self._just_failed from self._just_failed.__cause__
            return
        except Exception as error:
            self._lose(error)
        else:
            self._just_failed = None
        self.samples += 1
        self.tried += 1
        if self.after_first_draw is not None:
            self._first_drawn()

    def _first_drawn(self) -> None:
        check, self.after_first_draw = self.after_first_draw, None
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
        source, samples, losses = self._source, list(self.in_hand), []
        replace = source.retrier.options.on_error == "replace"
        stand_ins = self.in_hand or self._spare or self._look_ahead()
        for position, error in self._lost:
            if substituted := replace or not samples:
                samples.insert(position, stand_ins[position % len(stand_ins)])
            label = stream_label(self.samples - self.tried + position)
            fate = "replaced" if substituted else "skipped"
            losses.append(describe_loss(label, position, GaveUp(error, exhausted=False), fate))
        if source.retrier.options.on_error != "raise":
            self._spare = stand_ins[-1:]
        source.status_row[POSITION] = COLLATE
        try:
            batch = source.collate(samples if source.batch_size else samples[0])
        except Exception:
            self._trail.clear()  # the samples may have been edited
            self.in_hand = []
            raise
        return FetchedBatch(batch, self.tried, len(samples), tuple(losses))

    def _look_ahead(self) -> list[Any]:
        """The stream's very first batch lost all its samples."""
        error = self._lost[-1][1]
        streak = Streak()
        reason = next(filter(None, [streak.add(position, False) for position, _ in self._lost]), None)
        if reason is None:
            try:
                self._read_ahead.append(next(self.iterator))
                return list(self._read_ahead)
            except StopIteration:
                reason = _CANNOT_PASS
        annotate(error, reason)
        raise error
