"""Fetch batches from an iterable dataset, and find the place again after an error, a death or a checkpoint.

An iterator that has raised is finished, so a recovery opens a new one at an earlier snapshot and runs it forward. What it
gives on the way must match the checksum of what was delivered. These ways back are tried in turn:

1. One sample back, by `state_dict`. Only after a first error, because it means saving the state after every sample.
2. The anchor: the latest saved state but one, so that there is a batch to check.
3. The start of the epoch. This is the way for a stream without `state_dict`, and for one whose state
   leaves something out, such as a shuffle buffer.
4. The same, after undoing what iterating did to the dataset, such as a shuffle in place. See `DatasetRollback`.
5. The latest saved state, on trust and with a warning: a stream with `state_dict` need not be repeatable.
"""

from __future__ import annotations

import enum
import functools
import itertools
import time
from collections.abc import Callable
from typing import TypeVar

from resilient_loader import random_state
from resilient_loader.checksum import checksum_of
from resilient_loader.errors import ReplayError, annotate, describe
from resilient_loader.fetch.batch import FetchedBatch
from resilient_loader.fetch.dataset_state import content_of
from resilient_loader.fetch.retrier import WorkLabel
from resilient_loader.fetch.rollback import DatasetRollback, MutationDetector
from resilient_loader.fetch.stream_reader import Mismatch, Outcome, Source, StreamReader, stream_label
from resilient_loader.random_state import GlobalRngState
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.retry.policy import Failure, Fatal, GaveUp
from resilient_loader.transport.messages import Advice, StreamProgress, StreamSnapshot, WorkerState

T = TypeVar("T")

_LONG_REPLAY = 1000  # samples
_SLOW_REPLAY = 5.0  # seconds
_MAX_RNG_JUMPS, _SHIPPED_RNG_JUMPS = 4096, 4
_COUNTS_EPOCHS = "may count its epochs, and has given nothing in this one to check a restart by"
_FROM_A_QUEUE = "holds a queue, and what it took from that is gone"
_REMEDY = "Give the dataset state_dict() and load_state_dict(), or make its order and content follow from the seed"


class _Way(enum.Enum):
    ANCHOR, START, REWOUND, LOADED_START, TRUST = range(5)


class StreamFetcher:
    """One process's share of a stream. `repeats` says that the same dataset will serve, or has served, other epochs."""

    def __init__(self, source: Source, *, repeats: bool, snapshot_every: int = 1) -> None:
        self._source, self._own, self._retrier = source, source.own, source.retrier
        self._repeats, self._snapshot_every = repeats, snapshot_every
        self._progress = StreamProgress(epoch=-1)
        self._epoch_start: StreamSnapshot | None = None
        self._previous: StreamSnapshot | None = None
        self._latest: StreamSnapshot | None = None
        self._reader: StreamReader | None = None
        self._ways: list[_Way] = []  # not empty during a recovery
        self._untouched = True  # this process has not iterated the dataset
        self._interrupted = self._troubled = False
        self._error: Exception | None = None
        self._in_hand: tuple[int, int] | None = None
        self._furthest = 0
        self._mutations: MutationDetector | None = None
        self._rollback: DatasetRollback | None = None  # only without `state_dict`
        # Without workers, the training loop draws from the same generators between batches. A replay must draw what
        # the stream drew, so this keeps the digest and the generators before each batch that they jumped to.
        self._rng_jumps: dict[int, tuple[int, GlobalRngState]] = {}
        self._entry = self._exit = random_state.save()

    @property
    def epoch(self) -> int:
        return self._progress.epoch

    def state(self, rng: GlobalRngState | None) -> WorkerState:
        return WorkerState(rng, None, self._epoch_start, self._previous, self._latest, self._progress)

    def resume(self, state: WorkerState, *, interrupted: bool = False) -> None:
        """Take over from another process, which may have read on. The next batch finds the place."""
        self._interrupted = interrupted
        if interrupted or state.progress is not None:
            self._rollback = None if self._own.save() else DatasetRollback(self._own.dataset)
        if state.progress is not None:
            self._epoch_start, self._previous, self._latest = state.epoch_start, state.previous, state.latest
            self._progress = state.progress
            self._rng_jumps = {batches: (checksum, rng) for batches, checksum, rng in state.progress.rng_jumps}
            self._mutations, self._exit = self._watch_mutations(), state.rng or self._exit

    def begin(self, epoch: int) -> None:
        try:
            self._check_takeover()
        except Exception as error:
            self._progress = StreamProgress(epoch, ended=True, counts_epochs=self._progress.counts_epochs)
            raise error.error if isinstance(error, Fatal) else error from None
        self._mutations = self._watch_mutations()
        self._progress = StreamProgress(epoch, counts_epochs=self._progress.counts_epochs)
        self._epoch_start = epoch_start = StreamSnapshot(0, 0, 0, random_state.save(), self._own.save())
        self._rollback = None if epoch_start.saved else DatasetRollback(self._own.dataset)
        self._previous = self._latest = self._in_hand = self._error = None
        self._ways, self._rng_jumps, self._furthest, self._untouched = [], {}, 0, False

        attempts = itertools.count()

        def open_stream() -> StreamReader:
            if next(attempts) and (rollback := self._rollback) and rollback.may_have_moved():
                self._prove_start(rollback, epoch_start, doubtful=True)
            return StreamReader(self._source, epoch_start, load=False)

        try:
            self._reader = reader = self._with_retries(open_stream)
        except Exception:
            self._progress = self._progress._replace(ended=True)
            raise
        if self._own.echo is not None:
            reader.after_first_draw = lambda: self._check_echo(reader)
        self._exit = random_state.save()
        if self._rollback:
            self._rollback.pause()

    def fetch(self) -> FetchedBatch | None:
        """The next batch, or None at the end."""
        if self._progress.ended:
            return None
        self._entry = random_state.save()
        try:
            outcome: Outcome = self._with_retries(self._advance)
        except Exception:
            self._progress = self._progress._replace(ended=True)
            random_state.restore(self._entry)
            raise
        self._record(outcome)
        if self._rollback:
            self._rollback.pause()
        if not isinstance(outcome, Exception):
            return outcome
        try:
            raise outcome
        finally:
            del outcome

    def _with_retries(self, attempt: Callable[[], T]) -> T:
        try:
            try:
                return attempt()
            except Exception as error:
                return self._retrier.retry(
                    error, attempt, self._label, self._source.status_row, progress=lambda: self._furthest
                )
        except Failure as failure:
            if isinstance(failure, GaveUp) and failure.exhausted:
                annotate(failure.error, f"Raised for {self._label().name}, which ends with it.")
            raise failure.error from failure.error.__cause__

    def _label(self) -> WorkLabel:
        return stream_label(self._furthest)

    def _advance(self, *, only_catch_up: bool = False) -> Outcome:
        if self._rollback:
            self._rollback.go_on()
        while True:
            try:
                reader = self._catch_up()
                if only_catch_up and not self._progress.ended:
                    return None
                outcome = reader.step(None if self._ways[:1] == [_Way.TRUST] else self._in_hand)
                is_empty = outcome is None and self._error is not None and reader.samples == 0
                if is_empty and (self._rollback or DatasetRollback(self._own.dataset)).may_have_moved():
                    raise Mismatch  # the pass that raised may have used it up
                return outcome
            except Mismatch as mismatch:
                self._reader, self._ways = None, self._ways[1:] if self._ways else [_Way.START]
                if not self._ways:
                    raise self._refusal("did not give the same samples again", mismatch.__cause__) from None
            except Exception as error:
                self._note_error(error)
                raise

    def _note_error(self, error: Exception) -> None:
        self._troubled, self._error = True, error
        if self._rollback:
            self._rollback.pause()
        if (reader := self._reader) is not None:
            self._furthest = max(self._furthest, reader.samples)
            in_hand = len(reader.in_hand) if reader.batches == self._progress.batches else 0
            if in_hand > (self._in_hand or (0,))[0]:
                self._in_hand = in_hand, checksum_of(reader.in_hand)

    def _catch_up(self) -> StreamReader:
        reader = self._reader
        if reader is not None and not reader.broken and not self._ways:
            return reader
        self._ways = self._ways or self._list_ways()
        if reader is None or (reader.broken and not reader.repair()):
            self._reader = None
            self._reader = reader = self._reopen(self._ways[0])
        reader.saves_each_sample = self._troubled and reader.save() is not None
        self._replay(reader, check=self._ways[0] is not _Way.TRUST)
        if not reader.tried:
            random_state.restore(self._entry)
        return reader

    def _replay(self, reader: StreamReader, *, check: bool) -> None:
        goal, began = self._progress, time.monotonic()
        count = (goal.batches - reader.batches) * (self._source.batch_size or 1)
        while reader.batches < goal.batches:
            if count >= _LONG_REPLAY or time.monotonic() - began > _SLOW_REPLAY:
                cost = f"a stream is being replayed to find its place: about {count} samples are read again and dropped"
                remedy = "state_dict() and load_state_dict() that cover all of its state would avoid that"
                self._retrier.tell(Advice("replay", f"{cost}, which takes as long as they first did. {remedy}"))
                count, began = 0, float("inf")
            if not reader.tried and reader.batches in self._rng_jumps:
                self._apply_rng_jump(reader)
            outcome = reader.step()
            wanted = {1: goal.first_checksum, goal.batches: goal.checksum}.get(reader.batches, reader.checksum)
            if outcome is None or (check and reader.checksum != wanted):
                raise Mismatch from outcome if isinstance(outcome, Exception) else None
        reader.checksum = goal.checksum

    def _apply_rng_jump(self, reader: StreamReader) -> None:
        checksum, rng = self._rng_jumps[reader.batches]
        random_state.restore(rng)
        if len(self._rng_jumps) >= _SHIPPED_RNG_JUMPS and reader.batches == next(iter(self._rng_jumps)):
            reader.checksum = checksum  # earlier detours may be forgotten, so the check begins again here

    def _list_ways(self) -> list[_Way]:
        possible = {
            _Way.ANCHOR: self._previous,
            _Way.START: self._epoch_start,
            _Way.REWOUND: self._rollback,
            _Way.LOADED_START: self._epoch_start and self._epoch_start.saved,
            _Way.TRUST: self._latest or (self._epoch_start and self._epoch_start.saved and not self._progress.batches),
        }
        return [way for way, means in possible.items() if means]

    def _reopen(self, way: _Way) -> StreamReader:
        assert self._epoch_start is not None
        snapshot = {_Way.ANCHOR: self._previous, _Way.TRUST: self._latest}.get(way) or self._epoch_start
        if way is _Way.TRUST:
            message = "a stream does not repeat itself, so it goes on from its state_dict() without a check"
            self._retrier.tell(Advice("trust", message))
        try:
            if way is _Way.REWOUND and self._rollback:
                self._rollback.go_back(counters=True)
            load = way is not _Way.START or self._start_needs_load(self._epoch_start)
            return StreamReader(self._source, snapshot, load=load)
        except Exception as error:
            if isinstance(error, Fatal) or self._retrier.policy.is_retryable(error):
                raise
            raise Mismatch from error
        finally:
            self._untouched = False

    def _start_needs_load(self, epoch_start: StreamSnapshot) -> bool:
        """A state taken before `__iter__` ran may be left from an earlier pass, so load it only if need be."""
        self._own.take_back_loads()
        if epoch_start.saved is not None:
            as_it_was = self._untouched and content_of(self._own.save()) == content_of(epoch_start.saved)
            return not as_it_was and not self._rewinds_itself(epoch_start)
        if self._rollback and not self._progress.batches and self._in_hand is None and self._error is not None:
            self._prove_start(self._rollback, epoch_start, doubtful=self._rollback.may_have_moved())
        return False

    def _prove_start(self, rollback: DatasetRollback, epoch_start: StreamSnapshot, *, doubtful: bool) -> None:
        """With no sample to check a new start by, a stream that may have used something up must repeat itself."""
        if rollback.reads_a_queue:
            raise self._refusal(_FROM_A_QUEUE)
        if not doubtful:
            return
        repeats = self._rewinds_itself(epoch_start, functools.partial(rollback.go_back, counters=False))
        working = DatasetRollback(self._own.dataset)
        try:
            repeats = self._rewinds_itself(epoch_start, functools.partial(rollback.go_back, counters=True))
        except Exception:
            if not repeats:
                raise
            working.go_back(counters=True)  # the error came back with the counters, so they count attempts
        if not repeats:
            raise self._refusal("does not start again when it is iterated again")

    def _rewinds_itself(self, epoch_start: StreamSnapshot, go_back: Callable[[], None] = lambda: None) -> bool:
        def peek() -> int | None:
            go_back()
            reader = StreamReader(self._source, epoch_start, load=False)
            sample = next(reader.iterator, Mismatch)
            return None if sample is Mismatch else checksum_of(sample, content_of(reader.save()))

        repeats = (first := peek()) is not None and first == peek()
        go_back()
        return repeats

    def _check_takeover(self) -> None:
        """When an epoch begins in a process that took over, there is no delivered batch to check it by."""
        if not self._untouched:
            return
        if self._interrupted:
            rollback, epoch_start = (
                self._rollback or DatasetRollback(self._own.dataset),
                StreamSnapshot(0, 0, 0, random_state.save(), None),
            )
            doubtful = self._rollback is not None and rollback.shares_a_source
            with random_state.preserved():
                self._with_retries(lambda: self._prove_start(rollback, epoch_start, doubtful=doubtful))
        if self._progress.counts_epochs:  # and this copy of the dataset has missed the earlier epochs
            if self._latest is None:
                raise self._refusal(_COUNTS_EPOCHS)
            self._entry = random_state.save()
            with random_state.preserved():
                self._with_retries(lambda: self._advance(only_catch_up=True))

    def _check_echo(self, reader: StreamReader) -> None:
        echo, self._own.echo = self._own.echo, None
        if reader.save() == echo:
            raise Mismatch

    def _record(self, outcome: Outcome) -> None:
        reader, progress, now = self._reader, self._progress, random_state.save()
        assert reader is not None
        self._ways, self._in_hand, self._error, self._furthest = [], None, None, reader.samples
        rng_jumps = progress.rng_jumps
        if self._entry != self._exit and self._entry != now:
            self._rng_jumps[progress.batches] = rng_jump = progress.checksum, self._entry.where_moved(now)
            rng_jumps = (*rng_jumps, (progress.batches, *rng_jump))[-_SHIPPED_RNG_JUMPS:]
            if len(self._rng_jumps) > _MAX_RNG_JUMPS:
                del self._rng_jumps[next(iter(self._rng_jumps))]
        self._exit = now
        counts = progress.counts_epochs
        if self._repeats and not counts and (outcome is None or reader.batches == 1):
            counts = self._mutations is None or self._mutations.has_changed(self._own.dataset)
        first = reader.checksum if reader.batches == 1 else progress.first_checksum
        self._progress = StreamProgress(
            progress.epoch, reader.batches, reader.checksum, first, outcome is None, counts, rng_jumps
        )
        if outcome is not None and reader.batches % self._snapshot_every == 0:
            self._save_snapshot(reader, now)

    def _save_snapshot(self, reader: StreamReader, rng: GlobalRngState) -> None:
        if self._own.is_due and (saved := reader.save()) is not None:
            self._previous, self._latest = (
                self._latest,
                StreamSnapshot(reader.batches, reader.samples, reader.checksum, rng, saved),
            )

    def _watch_mutations(self) -> MutationDetector | None:
        """None if there is no telling whether the dataset counts its epochs, or no need."""
        mutations = MutationDetector(ObjectGraph({"dataset": self._own.dataset})) if self._repeats else None
        return mutations if mutations and mutations.is_complete else None

    def _refusal(self, reason: str, cause: BaseException | None = None) -> Fatal:
        after = f" after {describe(self._error)}" if self._error else ""
        error = ReplayError(f"the stream cannot go on where it was{after}, because it {reason}. {_REMEDY}")
        error.__cause__ = cause or self._error
        return Fatal(error)
