"""Fetch batches from an iterable dataset, and find the place again after an error, a death or a checkpoint.

An iterator that has raised is finished, so a new one is opened at an earlier snapshot and replayed from there. What it
gives must match the checksum of what was delivered, and it must hold the samples that the old one had read ahead. Each
`Strategy` is tried in turn. After a first error the state is saved for every sample, so that one step back often does.
"""

from __future__ import annotations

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
from resilient_loader.fetch.state.dataset_state import is_stateful, state_checksum
from resilient_loader.fetch.streams.attributes import StreamAttributes
from resilient_loader.fetch.streams.reader import Outcome, ReplayMismatch, StreamReader, StreamSource, stream_label
from resilient_loader.fetch.streams.rng_jumps import RngJumps
from resilient_loader.fetch.streams.rollback import DatasetRollback, MutationDetector
from resilient_loader.fetch.streams.snapshots import Snapshots, Strategy
from resilient_loader.fetch.streams.start_trial import StartTrial
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.retry.policy import Failure, Fatal, GaveUp
from resilient_loader.transport.messages import Advice, StreamProgress, StreamSnapshot, WorkerState

T = TypeVar("T")

_LONG_REPLAY = 1000  # samples
_SLOW_REPLAY = 5.0  # seconds
_COUNTS_EPOCHS = "may count its epochs, and has given nothing in this one to check a restart by"
_FROM_A_QUEUE = "holds a queue, and what it took from that is gone"
_INEXACT = 'If samples may be lost or repeated, pass stream_recovery="approximate", or "restart" for an endless stream'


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
        self._attributes = StreamAttributes(self._dataset_state.attributes, self._peek)
        self._inherited = state.attributes  # until this process has caught up with the one that saved them
        self._takes_over = state.progress is not None
        self._ships_attributes = config.persistent or not config.in_worker  # a later epoch goes on from them
        self._reader: StreamReader | None = None
        self._strategies: list[Strategy] = []  # not empty during a recovery
        self._untouched = True  # this process has not iterated the dataset
        self._interrupted = interrupted
        self._has_failed = False
        self._state_falls_short = False  # no replay from a saved state has passed its check
        self._error: Exception | None = None  # the one that is being recovered from
        self._partial_batch: tuple[int, int] | None = None  # the count and checksum of samples read before it
        self._furthest_sample = self._furthest_in_replay = 0
        self._mutations: MutationDetector | None = None
        self._rollback: DatasetRollback | None = None  # only without `state_dict`
        self._rng_jumps = RngJumps(state.progress.rng_jumps if state.progress else ())
        self._rng_at_fetch = self._rng_after_batch = random_state.save()
        if interrupted or state.progress is not None:
            self._rollback = None if self._dataset_state.save() else DatasetRollback(self._dataset_state.dataset)
        if state.progress is not None:
            self._snapshots = Snapshots(state.epoch_start, state.older, state.previous, state.latest)
            self._progress = state.progress
            self._mutations, self._rng_after_batch = self._watch_mutations(), state.rng or self._rng_after_batch

    def state(self) -> WorkerState:
        kept = self._snapshots
        is_own = self._ships_attributes and not self._takes_over
        attributes = self._dataset_state.attributes.save() if is_own else self._inherited
        return WorkerState(
            random_state.save(), None, kept.start, kept.previous, kept.latest, self._progress, attributes, kept.older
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
        saved = self._dataset_state.save()
        epoch_start = StreamSnapshot(0, 0, 0, random_state.save(), saved, self._attributes.begin_pass())
        self._rollback = None if epoch_start.saved else DatasetRollback(self._dataset_state.dataset)
        self._snapshots, self._partial_batch, self._error = Snapshots(epoch_start), None, None
        self._strategies, self._rng_jumps, self._furthest_sample, self._untouched = [], RngJumps(), 0, False

        attempts = itertools.count()
        try:
            self._reader = reader = self._with_retries(lambda: self._open(epoch_start, again=next(attempts) > 0))
        except Exception:
            self._progress = self._progress._replace(ended=True)
            raise
        reader.refuse_a_lingering_load()
        self._rng_after_batch = random_state.save()
        self._pause()

    def _open(self, epoch_start: StreamSnapshot, *, again: bool) -> StreamReader:
        try:
            if again:
                if (rollback := self._rollback) and rollback.may_have_moved():
                    self._check_start_repeats(rollback, epoch_start, doubtful=True)
                self._attributes.rewind(epoch_start, epoch_start, counters=False)
            else:  # nothing has failed, and the training loop may be drawing on another thread
                epoch_start = epoch_start._replace(rng=random_state.GlobalRngState(None, None, None))
            reader = StreamReader(self._source, epoch_start, load=False)
        except Exception:
            self._attributes.must_try_again(0, failed=True)
            raise
        return self._open(epoch_start, again=True) if self._attributes.must_try_again(0, failed=False) else reader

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
        self._pause()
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
                return self._retrier.retry(error, attempt, self._label, self._source.status_row, progress=self._headway)
        except Failure as failure:
            if isinstance(failure, GaveUp) and failure.exhausted:
                annotate(failure.error, f"Raised for {self._label().name}, which ends with it.")
            raise failure.error from failure.error.__cause__

    def _headway(self) -> int:
        """The attempts are counted anew whenever this grows, so errors all along a replay do not add up."""
        return self._furthest_sample + self._furthest_in_replay + self._attributes.proofs

    def _label(self) -> WorkLabel:
        return stream_label(self._furthest_sample)

    def _advance(self, *, only_catch_up: bool = False) -> Outcome:
        self._resume()
        while True:
            try:
                reader = self._catch_up()
                if only_catch_up and not self._progress.ended:
                    return None
                is_checked = self._strategies[:1] != [Strategy.UNCHECKED]
                outcome = reader.read_batch(self._partial_batch if is_checked else None)
                is_empty = outcome is None and self._error is not None and reader.samples == 0
                if is_empty and (self._rollback or DatasetRollback(self._dataset_state.dataset)).may_have_moved():
                    raise ReplayMismatch  # the pass that raised may have used it up
                if not self._attributes.must_try_again(reader.samples, failed=False):
                    return outcome
                self._reader = None
            except ReplayMismatch as mismatch:
                self._reader = None
                if not self._attributes.end_trial():
                    self._take_next_strategy(mismatch)
            except Exception as error:
                self._note_error(error)
                raise

    def _take_next_strategy(self, mismatch: ReplayMismatch) -> None:
        self._strategies = self._strategies[1:] if self._strategies else [Strategy.START]
        if not self._strategies:
            buffer = ", and its state_dict() leaves out a buffer" if self._snapshots.leaves_out_a_buffer() else ""
            raise self._replay_error(f"did not give the same samples again{buffer}", mismatch.__cause__) from None
        self._state_falls_short |= self._strategies[0] is Strategy.START

    def _pause(self) -> None:
        """Other code runs next: a hook or, without workers, the training loop. What that changes is never undone."""
        self._dataset_state.attributes.snapshot()
        if self._rollback:
            self._rollback.pause()

    def _resume(self) -> None:
        self._dataset_state.attributes.ignore_changes()
        if self._rollback:
            self._rollback.resume()

    def _note_error(self, error: Exception) -> None:
        self._has_failed, self._error = True, error
        self._pause()
        if (reader := self._reader) is not None:
            if reader.samples < self._furthest_sample:
                self._furthest_in_replay = max(self._furthest_in_replay, reader.samples)
            self._furthest_sample = max(self._furthest_sample, reader.samples)
            partial_batch = len(reader.partial_batch) if reader.batches == self._progress.batches else 0
            if partial_batch > (self._partial_batch or (0,))[0]:
                self._partial_batch = partial_batch, checksum_of(reader.partial_batch)
        if self._attributes.must_try_again(reader.samples if reader else 0, failed=True):
            self._reader = None

    def _catch_up(self) -> StreamReader:
        """A reader that stands after the last batch that was delivered."""
        reader = self._reader
        if reader is not None and not reader.broken and not self._strategies:
            return reader
        self._strategies = self._strategies or self._snapshots.strategies(
            self._progress.batches, can_roll_back=self._rollback is not None, repeats_from=self._rng_jumps.known_from
        )
        rewind = functools.partial(self._attributes.rewind, self._snapshots.opened_by(Strategy.START), counters=False)
        if reader is None or (reader.broken and not reader.step_back(rewind)):
            self._reader = None
            self._reader = reader = self._reopen(self._strategies[0])
        reader.saves_each_sample = self._has_failed and not self._state_falls_short and reader.save() is not None
        self._replay(reader, self._strategies[0])
        if not reader.tried:
            random_state.restore(self._rng_at_fetch)
            if self._takes_over and self._inherited is not None and reader.batches:
                self._dataset_state.attributes.snapshot()  # A later replay must undo what this one has changed.
                self._dataset_state.attributes.load(self._inherited)
        return reader

    def _replay(self, reader: StreamReader, strategy: Strategy) -> None:
        goal, latest, began = self._progress, self._snapshots.latest, time.monotonic()
        loaded = self._snapshots.opened_by(strategy)
        count = (goal.batches - reader.batches) * (self._source.batch_size or 1)
        while reader.batches < goal.batches:
            if (count >= _LONG_REPLAY and not loaded.batches) or time.monotonic() - began > _SLOW_REPLAY:
                cost = f"a stream is being replayed to find its place: about {count} samples are read again and dropped"
                remedy = f"{self._ask_for_a_state()}. {_INEXACT}"
                self._retrier.report(Advice("replay", f"{cost}, which takes as long as they first did. {remedy}"))
                count, began = 0, float("inf")
            self._rng_jumps.apply(reader)
            outcome = reader.read_batch()
            wanted = {1: goal.first_checksum, goal.batches: goal.checksum}.get(reader.batches, reader.checksum)
            if outcome is None or (strategy is not Strategy.UNCHECKED and reader.checksum != wanted):
                raise ReplayMismatch from outcome if isinstance(outcome, Exception) else None
            if latest is not None:
                reader.held.checksums()  # it learns which containers change
                if loaded.batches and reader.batches == latest.batches and reader.has_lost_samples(loaded, latest):
                    raise ReplayMismatch
        reader.checksum = goal.checksum

    def _reopen(self, strategy: Strategy) -> StreamReader:
        snapshot = self._snapshots.opened_by(strategy)
        # An epoch that has ended has nothing left to check, and `set_epoch` may have changed the stream since.
        if strategy is Strategy.UNCHECKED and not self._progress.ended:
            message = "a stream does not repeat itself, so it goes on from its state_dict() without a check"
            self._retrier.report(Advice("trust", message))
        try:
            if strategy is Strategy.ROLLED_BACK_START and self._rollback:
                self._rollback.restore(counters=True)
            counters = self._takes_over or strategy in (Strategy.ROLLED_BACK_START, Strategy.LOADED_START)
            start = self._snapshots.opened_by(Strategy.START)
            self._attributes.rewind(start, snapshot, counters=counters)
            load = strategy is not Strategy.START or snapshot.samples > 0 or self._start_needs_load(snapshot)
            self._attributes.rewind(start, snapshot, counters=counters)  # that check may have iterated the stream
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
            if self._untouched and state_checksum(self._dataset_state.save()) == state_checksum(epoch_start.saved):
                return False
            return not StartTrial(self._source, self._attributes, epoch_start).repeats()
        if self._rollback and not self._progress.batches and self._partial_batch is None and self._error is not None:
            self._check_start_repeats(self._rollback, epoch_start, doubtful=self._rollback.may_have_moved())
        return False

    def _check_start_repeats(self, rollback: DatasetRollback, epoch_start: StreamSnapshot, *, doubtful: bool) -> None:
        """With no sample to check a new start by, a stream that may have used something up must repeat itself."""
        if rollback.reads_a_queue:
            raise self._replay_error(_FROM_A_QUEUE)
        trial = StartTrial(self._source, self._attributes, epoch_start)
        while doubtful and not trial.repeats_after(rollback, in_new_process=self._untouched):
            if not self._attributes.end_trial():
                raise self._replay_error("does not start again when it is iterated again")

    def _peek(self) -> None:
        if self._rollback and self._rollback.reads_a_queue:
            return
        try:
            with random_state.preserved():
                next(iter(self._dataset_state.dataset), None)
        finally:
            if self._rollback:
                self._rollback.restore(counters=False)

    def _check_takeover(self) -> None:
        """When an epoch begins in a process that took over, none of its batches can show that the dataset is right."""
        if not self._untouched:
            return
        if self._inherited is not None:
            self._dataset_state.attributes.load(self._inherited)
        attributes = self._dataset_state.attributes.save() if self._takes_over else None
        if self._interrupted:
            rollback = self._rollback or DatasetRollback(self._dataset_state.dataset)
            epoch_start = StreamSnapshot(0, 0, 0, random_state.save(), None, attributes)
            doubtful = self._rollback is not None and rollback.shares_a_source
            with random_state.preserved():
                self._with_retries(lambda: self._check_start_repeats(rollback, epoch_start, doubtful=doubtful))
                if doubtful:  # The trial has moved the stream's own generators and counters.
                    self._with_retries(lambda: self._attributes.rewind(epoch_start, epoch_start, counters=True))
        if self._progress.counts_epochs:  # This copy of the dataset has missed an epoch, so it repeats that.
            if not self._progress.batches:
                raise self._replay_error(_COUNTS_EPOCHS)
            self._rng_at_fetch = random_state.save()
            with random_state.preserved():
                self._with_retries(lambda: self._advance(only_catch_up=True))
            self._dataset_state.attributes.load(attributes)
        elif attributes is not None:
            self._with_retries(lambda: self._attributes.take_over(attributes))
        self._takes_over = False

    def _record(self, outcome: Outcome) -> None:
        reader, progress, now = self._reader, self._progress, random_state.save()
        assert reader is not None
        self._strategies, self._partial_batch, self._error, self._furthest_sample = [], None, None, reader.samples
        self._takes_over, self._furthest_in_replay = False, 0
        rng_jumps = progress.rng_jumps
        if self._rng_at_fetch != self._rng_after_batch and self._rng_at_fetch != now:
            rng_jumps = self._rng_jumps.add(progress, self._rng_at_fetch.where_moved(now))
        self._rng_after_batch = now
        counts = progress.counts_epochs
        if self._serves_many_epochs and not counts and (outcome is None or reader.batches == 1):
            counts = self._mutations is None or self._has_changed_for_good(self._mutations)
        first = reader.checksum if reader.batches == 1 else progress.first_checksum
        place = reader.batches, reader.checksum, first, outcome is None
        self._progress = StreamProgress(progress.epoch, *place, counts, rng_jumps, progress.checksum_version)
        is_due = outcome is not None and reader.batches % self._snapshot_every == 0 and self._dataset_state.is_due
        if is_due and (snapshot := reader.snapshot(now)):
            self._snapshots.add(snapshot)

    def _has_changed_for_good(self, mutations: MutationDetector) -> bool:
        """Whether a new copy of the dataset lacks something that the saved attributes do not give it."""
        if self._rollback is None and self._dataset_state.attributes.save() is not None:
            return True  # `load_state_dict` may set more than the attributes show
        return mutations.has_changed(self._dataset_state.dataset, ignored=self._attributes.carried_paths())

    def _watch_mutations(self) -> MutationDetector | None:
        """A detector of whether the dataset counts its epochs. None if that cannot be seen, or does not matter."""
        if not self._serves_many_epochs:
            return None
        mutations = MutationDetector(ObjectGraph({"dataset": self._dataset_state.dataset}))
        return mutations if mutations.is_complete else None

    def _ask_for_a_state(self) -> str:
        if is_stateful(self._dataset_state.dataset) or self._snapshots.latest:
            return "Have the dataset's saved state cover its buffers too"
        return "Give the dataset state_dict() and load_state_dict()"

    def _replay_error(self, reason: str, cause: BaseException | None = None) -> Fatal:
        after = f" after {describe(self._error)}" if self._error else ""
        remedy = f"{self._ask_for_a_state()}, or make its order and content follow from the seed. {_INEXACT}"
        error = ReplayError(f"the stream cannot go on where it was{after}, because it {reason}. {remedy}")
        error.__cause__ = cause or self._error
        return Fatal(error)
