"""Fetch batches from an iterable dataset, and find the place again after an error, a death or a checkpoint.

An iterator that has raised is finished, so a new one is opened at an earlier snapshot and replayed from there. What it
gives must match the checksum of what was delivered, and it must hold the samples that the old one had read ahead. Each
`_Strategy` is tried in turn. After a first error the state is saved for every sample, so that one step back often does.
"""

from __future__ import annotations

import enum
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any, TypeVar

from resilient_loader import random_state
from resilient_loader.checksum import BY_VERSION, VERSION, checksum_of
from resilient_loader.errors import ReplayError, annotate, describe
from resilient_loader.fetch.batch import BatchRequest, FetchedBatch, WorkLabel
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.dataset_state import state_checksum
from resilient_loader.fetch.rollback import DatasetRollback, MutationDetector
from resilient_loader.fetch.snapshots import Snapshots
from resilient_loader.fetch.stream_reader import Outcome, ReplayMismatch, StreamReader, StreamSource, stream_label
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


class _Strategy(enum.Enum):
    """Where a replay begins."""

    PREVIOUS_SNAPSHOT = enum.auto()  # the latest but one, so that there is a batch to check
    OLDER_SNAPSHOT = enum.auto()  # so that a source which is seldom drawn from is checked too
    START = enum.auto()  # for a stream without `state_dict`, or whose state leaves out, say, a shuffle buffer
    ROLLED_BACK_START = enum.auto()  # after undoing what iterating did to the dataset, such as a shuffle in place
    LOADED_START = enum.auto()  # after loading the state from the start of the epoch
    UNCHECKED = enum.auto()  # the latest snapshot, with a warning: a stream with `state_dict` need not be repeatable


class StreamFetcher:
    """A `Fetcher` for one process's share of a stream. It goes on from `state`, and the next batch finds the place."""

    def __init__(
        self,
        source: StreamSource,
        config: FetchConfig,
        serialize: Callable[[Any], Any],
        state: WorkerState,
        *,
        interrupted: bool,
    ) -> None:
        self._source, self._dataset_state, self._retrier = source, source.dataset_state, source.retrier
        self._serialize, self._snapshot_every = serialize, config.snapshot_every
        self._serves_many_epochs = config.persistent if config.in_worker else self._dataset_state.iterators > 1
        self._progress = StreamProgress(epoch=-1)
        self._snapshots = Snapshots()
        self._reader: StreamReader | None = None
        self._strategies: list[_Strategy] = []  # not empty during a recovery
        self._untouched = True  # this process has not iterated the dataset
        self._interrupted = interrupted
        self._has_failed = False
        self._state_falls_short = False  # no replay from a saved state has passed its check
        self._error: Exception | None = None  # the one that is being recovered from
        self._partial_batch: tuple[int, int] | None = None  # the count and checksum of samples read before it
        self._furthest_sample = 0
        self._mutations: MutationDetector | None = None
        self._rollback: DatasetRollback | None = None  # only without `state_dict`
        # Without workers, the training loop draws from the same generators between batches. A replay must draw what
        # the stream drew, so this keeps the checksum and the generators before each batch that follows such draws.
        self._rng_jumps: dict[int, tuple[int, GlobalRngState]] = {}
        self._rng_at_fetch = self._rng_after_batch = random_state.save()
        if interrupted or state.progress is not None:
            self._rollback = None if self._dataset_state.save() else DatasetRollback(self._dataset_state.dataset)
        if state.progress is not None:
            self._snapshots = Snapshots(state.epoch_start, state.older, state.previous, state.latest)
            self._progress = state.progress
            self._rng_jumps = {batches: (checksum, rng) for batches, checksum, rng in state.progress.rng_jumps}
            self._mutations, self._rng_after_batch = self._watch_mutations(), state.rng or self._rng_after_batch

    def state(self) -> WorkerState:
        kept = self._snapshots
        return WorkerState(
            random_state.save(), None, kept.start, kept.previous, kept.latest, self._progress, older=kept.older
        )

    def submit(self, request: BatchRequest) -> None:
        pass

    def close(self) -> None:
        pass

    def begin_epoch(self, epoch: int) -> None:
        if epoch == self._progress.epoch:
            return
        try:
            self._check_takeover()
        except Exception as error:
            self._progress = StreamProgress(epoch, ended=True, counts_epochs=self._progress.counts_epochs)
            raise error.error if isinstance(error, Fatal) else error from None
        self._mutations = self._watch_mutations()
        self._progress = StreamProgress(epoch, counts_epochs=self._progress.counts_epochs, checksum_version=VERSION)
        epoch_start = StreamSnapshot(0, 0, 0, random_state.save(), self._dataset_state.save())
        self._rollback = None if epoch_start.saved else DatasetRollback(self._dataset_state.dataset)
        self._snapshots, self._partial_batch, self._error = Snapshots(epoch_start), None, None
        self._strategies, self._rng_jumps, self._furthest_sample, self._untouched = [], {}, 0, False

        attempts = itertools.count()

        def open_stream() -> StreamReader:
            if next(attempts) and (rollback := self._rollback) and rollback.may_have_moved():
                self._check_start_repeats(rollback, epoch_start, doubtful=True)
            return StreamReader(self._source, epoch_start, load=False)

        try:
            self._reader = reader = self._with_retries(open_stream)
        except Exception:
            self._progress = self._progress._replace(ended=True)
            raise
        if self._dataset_state.state_after_load is not None:
            reader.after_first_sample = lambda: self._check_load_does_not_linger(reader)
        self._rng_after_batch = random_state.save()
        if self._rollback:
            self._rollback.pause()

    def fetch(self, request: BatchRequest) -> FetchedBatch | None:
        if self._progress.ended:
            return None
        self._rng_at_fetch = random_state.save()
        try:
            outcome: Outcome = self._with_retries(self._advance)
        except Exception:
            self._progress = self._progress._replace(ended=True)
            random_state.restore(self._rng_at_fetch)
            raise
        self._record(outcome)
        if self._rollback:
            self._rollback.pause()
        if not isinstance(outcome, Exception):
            return outcome and outcome._replace(batch=self._serialize(outcome.batch))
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
                    error, attempt, self._label, self._source.status_row, progress=lambda: self._furthest_sample
                )
        except Failure as failure:
            if isinstance(failure, GaveUp) and failure.exhausted:
                annotate(failure.error, f"Raised for {self._label().name}, which ends with it.")
            raise failure.error from failure.error.__cause__

    def _label(self) -> WorkLabel:
        return stream_label(self._furthest_sample)

    def _advance(self, *, only_catch_up: bool = False) -> Outcome:
        if self._rollback:
            self._rollback.resume()
        while True:
            try:
                reader = self._catch_up()
                if only_catch_up and not self._progress.ended:
                    return None
                outcome = reader.read_batch(
                    None if self._strategies[:1] == [_Strategy.UNCHECKED] else self._partial_batch
                )
                is_empty = outcome is None and self._error is not None and reader.samples == 0
                if is_empty and (self._rollback or DatasetRollback(self._dataset_state.dataset)).may_have_moved():
                    raise ReplayMismatch  # the pass that raised may have used it up
                return outcome
            except ReplayMismatch as mismatch:
                self._reader, self._strategies = None, self._strategies[1:] if self._strategies else [_Strategy.START]
                if not self._strategies:
                    raise self._replay_error(self._why_no_replay(), mismatch.__cause__) from None
                self._state_falls_short |= self._strategies[0] is _Strategy.START
            except Exception as error:
                self._note_error(error)
                raise

    def _why_no_replay(self) -> str:
        buffered = ", and its state_dict() leaves out a buffer of samples"
        return f"did not give the same samples again{buffered * self._snapshots.latest_leaves_out_a_buffer()}"

    def _note_error(self, error: Exception) -> None:
        self._has_failed, self._error = True, error
        if self._rollback:
            self._rollback.pause()
        if (reader := self._reader) is not None:
            self._furthest_sample = max(self._furthest_sample, reader.samples)
            partial_batch = len(reader.partial_batch) if reader.batches == self._progress.batches else 0
            if partial_batch > (self._partial_batch or (0,))[0]:
                self._partial_batch = partial_batch, checksum_of(reader.partial_batch)

    def _catch_up(self) -> StreamReader:
        """A reader that stands after the last batch that was delivered."""
        reader = self._reader
        if reader is not None and not reader.broken and not self._strategies:
            return reader
        self._strategies = self._strategies or self._list_strategies()
        if reader is None or (reader.broken and not reader.step_back()):
            self._reader = None
            self._reader = reader = self._reopen(self._strategies[0])
        reader.saves_each_sample = self._has_failed and not self._state_falls_short and reader.save() is not None
        self._replay(reader, self._strategies[0])
        if not reader.tried:
            random_state.restore(self._rng_at_fetch)
        return reader

    def _replay(self, reader: StreamReader, strategy: _Strategy) -> None:
        goal, latest, began = self._progress, self._snapshots.latest, time.monotonic()
        loaded = self._snapshot_for(strategy)
        count = (goal.batches - reader.batches) * (self._source.batch_size or 1)
        while reader.batches < goal.batches:
            if (count >= _LONG_REPLAY and not loaded.batches) or time.monotonic() - began > _SLOW_REPLAY:
                cost = f"a stream is being replayed to find its place: about {count} samples are read again and dropped"
                remedy = "state_dict() and load_state_dict() that cover all of its state would avoid that"
                self._retrier.report(Advice("replay", f"{cost}, which takes as long as they first did. {remedy}"))
                count, began = 0, float("inf")
            if not reader.tried and reader.batches in self._rng_jumps:
                self._apply_rng_jump(reader)
            outcome = reader.read_batch()
            wanted = {1: goal.first_checksum, goal.batches: goal.checksum}.get(reader.batches, reader.checksum)
            if outcome is None or (strategy is not _Strategy.UNCHECKED and reader.checksum != wanted):
                raise ReplayMismatch from outcome if isinstance(outcome, Exception) else None
            if latest is not None:
                reader.held.checksums()  # it learns which containers change
                if loaded.batches and reader.batches == latest.batches and reader.has_lost_samples(loaded, latest):
                    raise ReplayMismatch
        reader.checksum = goal.checksum

    def _apply_rng_jump(self, reader: StreamReader) -> None:
        checksum, rng = self._rng_jumps[reader.batches]
        random_state.restore(rng)
        if len(self._rng_jumps) >= _SHIPPED_RNG_JUMPS and reader.batches == next(iter(self._rng_jumps)):
            reader.checksum = checksum  # earlier jumps may be forgotten, so the check begins again here

    def _list_strategies(self) -> list[_Strategy]:
        kept = self._snapshots
        start, older, previous = kept.start, kept.older, kept.previous
        assert start is not None
        # A replay that begins before the jumps that are still known draws other numbers, and so can prove nothing.
        known_from = next(iter(self._rng_jumps)) if len(self._rng_jumps) >= _SHIPPED_RNG_JUMPS else 0
        can_go_further = (older or start).batches >= known_from
        possible = {
            _Strategy.PREVIOUS_SNAPSHOT: previous and (not can_go_further or kept.previous_tests_all()),
            _Strategy.OLDER_SNAPSHOT: older and previous and older.batches < previous.batches,
            _Strategy.START: start,
            _Strategy.ROLLED_BACK_START: self._rollback,
            _Strategy.LOADED_START: start.saved,
            _Strategy.UNCHECKED: (kept.latest and not kept.latest_leaves_out_a_buffer())
            or (start.saved and not self._progress.batches),
        }
        return [strategy for strategy, means in possible.items() if means]

    def _snapshot_for(self, strategy: _Strategy) -> StreamSnapshot:
        kept = self._snapshots
        assert kept.start is not None
        later = {
            _Strategy.PREVIOUS_SNAPSHOT: kept.previous,
            _Strategy.OLDER_SNAPSHOT: kept.older,
            _Strategy.UNCHECKED: kept.latest,
        }
        return later.get(strategy) or kept.start

    def _reopen(self, strategy: _Strategy) -> StreamReader:
        snapshot = self._snapshot_for(strategy)
        if strategy is _Strategy.UNCHECKED:
            message = "a stream does not repeat itself, so it goes on from its state_dict() without a check"
            self._retrier.report(Advice("trust", message))
        try:
            if strategy is _Strategy.ROLLED_BACK_START and self._rollback:
                self._rollback.restore(counters=True)
            load = strategy is not _Strategy.START or self._start_needs_load(snapshot)
            return StreamReader(self._source, snapshot, load=load, fold=BY_VERSION[self._progress.checksum_version])
        except Exception as error:
            if isinstance(error, Fatal) or self._retrier.policy.is_retryable(error):
                raise
            raise ReplayMismatch from error
        finally:
            self._untouched = False

    def _start_needs_load(self, epoch_start: StreamSnapshot) -> bool:
        """A state taken before `__iter__` ran may be left from an earlier pass, so load it only if need be."""
        self._dataset_state.undo_loads()
        if epoch_start.saved is not None:
            as_it_was = self._untouched and state_checksum(self._dataset_state.save()) == state_checksum(
                epoch_start.saved
            )
            return not as_it_was and not self._rewinds_itself(epoch_start)
        if self._rollback and not self._progress.batches and self._partial_batch is None and self._error is not None:
            self._check_start_repeats(self._rollback, epoch_start, doubtful=self._rollback.may_have_moved())
        return False

    def _check_start_repeats(self, rollback: DatasetRollback, epoch_start: StreamSnapshot, *, doubtful: bool) -> None:
        """With no sample to check a new start by, a stream that may have used something up must repeat itself."""
        if rollback.reads_a_queue:
            raise self._replay_error(_FROM_A_QUEUE)
        if not doubtful:
            return
        repeats = self._rewinds_itself(epoch_start, functools.partial(rollback.restore, counters=False))
        working = DatasetRollback(self._dataset_state.dataset)
        try:
            repeats = self._rewinds_itself(epoch_start, functools.partial(rollback.restore, counters=True))
        except Exception:
            if not repeats:
                raise
            working.restore(counters=True)  # the error came back with the counters, so they count attempts
        if not repeats:
            raise self._replay_error("does not start again when it is iterated again")

    def _rewinds_itself(self, epoch_start: StreamSnapshot, restore: Callable[[], None] = lambda: None) -> bool:
        def peek() -> int | None:
            restore()
            reader = StreamReader(self._source, epoch_start, load=False)
            sample = next(reader.iterator, ReplayMismatch)
            return None if sample is ReplayMismatch else checksum_of(sample, state_checksum(reader.save()))

        repeats = (first := peek()) is not None and first == peek()
        restore()
        return repeats

    def _check_takeover(self) -> None:
        """When an epoch begins in a process that took over, there is no delivered batch to check it by."""
        if not self._untouched:
            return
        if self._interrupted:
            rollback = self._rollback or DatasetRollback(self._dataset_state.dataset)
            epoch_start = StreamSnapshot(0, 0, 0, random_state.save(), None)
            doubtful = self._rollback is not None and rollback.shares_a_source
            with random_state.preserved():
                self._with_retries(lambda: self._check_start_repeats(rollback, epoch_start, doubtful=doubtful))
        if self._progress.counts_epochs:  # and this copy of the dataset has missed the earlier epochs
            if self._snapshots.latest is None:
                raise self._replay_error(_COUNTS_EPOCHS)
            self._rng_at_fetch = random_state.save()
            with random_state.preserved():
                self._with_retries(lambda: self._advance(only_catch_up=True))

    def _check_load_does_not_linger(self, reader: StreamReader) -> None:
        """Some streams start every later epoch from the last state that was loaded."""
        state_after_load, self._dataset_state.state_after_load = self._dataset_state.state_after_load, None
        if reader.save() == state_after_load:
            raise ReplayMismatch

    def _record(self, outcome: Outcome) -> None:
        reader, progress, now = self._reader, self._progress, random_state.save()
        assert reader is not None
        self._strategies, self._partial_batch, self._error, self._furthest_sample = [], None, None, reader.samples
        rng_jumps = progress.rng_jumps
        if self._rng_at_fetch != self._rng_after_batch and self._rng_at_fetch != now:
            self._rng_jumps[progress.batches] = rng_jump = progress.checksum, self._rng_at_fetch.where_moved(now)
            rng_jumps = (*rng_jumps, (progress.batches, *rng_jump))[-_SHIPPED_RNG_JUMPS:]
            if len(self._rng_jumps) > _MAX_RNG_JUMPS:
                del self._rng_jumps[next(iter(self._rng_jumps))]
        self._rng_after_batch = now
        counts = progress.counts_epochs
        if self._serves_many_epochs and not counts and (outcome is None or reader.batches == 1):
            counts = self._mutations is None or self._mutations.has_changed(self._dataset_state.dataset)
        first = reader.checksum if reader.batches == 1 else progress.first_checksum
        self._progress = StreamProgress(
            progress.epoch,
            reader.batches,
            reader.checksum,
            first,
            outcome is None,
            counts,
            rng_jumps,
            progress.checksum_version,
        )
        is_due = outcome is not None and reader.batches % self._snapshot_every == 0 and self._dataset_state.is_due
        if is_due and (snapshot := reader.snapshot(now)):
            self._snapshots.add(snapshot)

    def _watch_mutations(self) -> MutationDetector | None:
        """None if there is no telling whether the dataset counts its epochs, or no need."""
        mutations = (
            MutationDetector(ObjectGraph({"dataset": self._dataset_state.dataset}))
            if self._serves_many_epochs
            else None
        )
        return mutations if mutations and mutations.is_complete else None

    def _replay_error(self, reason: str, cause: BaseException | None = None) -> Fatal:
        after = f" after {describe(self._error)}" if self._error else ""
        error = ReplayError(f"the stream cannot go on where it was{after}, because it {reason}. {_REMEDY}")
        error.__cause__ = cause or self._error
        return Fatal(error)
