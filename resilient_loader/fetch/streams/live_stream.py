"""One process's share of a stream: where it should stand, and the trials that bring it back there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeVar

from resilient_loader import random_state
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.streams import missing_edits
from resilient_loader.fetch.streams.earlier_changes import EarlierChanges
from resilient_loader.fetch.streams.reader import LingeringLoad, Outcome, StreamReader, StreamSource
from resilient_loader.fetch.streams.restarts import Restarts
from resilient_loader.fetch.streams.rng_jumps import RngJumps
from resilient_loader.fetch.streams.snapshots import Snapshots
from resilient_loader.fetch.streams.way_back import WayBack
from resilient_loader.recovery import check, ladder
from resilient_loader.recovery.check import Mismatched
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.ladder import Finding, Step, TrialPlan
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.retry.policy import Fatal
from resilient_loader.transport.status import TASK
from resilient_loader.transport.trials import Mismatch, Trial, Way
from resilient_loader.transport.worker_state import Point, StreamProgress, StreamSnapshot, WorkerState

T = TypeVar("T")

_AS_THEY_ARE = random_state.GlobalRngState(None, None, None)


class LiveStream:
    """It reads on with its `reader`. Once it `is_lost`, it first has to find the place that `progress` tells."""

    def __init__(
        self, source: StreamSource, config: FetchConfig, state: WorkerState, trial: Trial | None, *, is_lost: bool
    ) -> None:
        self._source, self._config, self._options = source, config, config.options
        self._dataset_state, self._retrier = source.dataset_state, source.retrier
        self._holdings, restarts_anew = source.dataset_state.holdings, config.options.stream_recovery == "restart"
        self.restarts = Restarts(source.dataset_state.dataset, config) if restarts_anew else None
        self.inherited = state if state.progress else None  # until this process has caught up
        self.progress, self.carried, self.noise = state.progress or StreamProgress(-1), state.carried, state.noise
        self.trial, self.is_lost = trial, is_lost
        self.reader: StreamReader | None = None
        self.at_start: Snapshot | None = None  # the dataset as this epoch found it
        self.earlier: EarlierChanges | None = None  # while a batch is being read again
        self.error: Exception | None = None  # the one that is being recovered from
        self.rng_at_fetch = state.rng or random_state.save()
        start = state.epoch_start or StreamSnapshot(0, 0, {}, Point(_AS_THEY_ARE, None, state.carried))
        self._set_snapshots(Snapshots(start, state.older, state.previous, state.latest))

    def state(self) -> WorkerState:
        kept = self.snapshots
        state = WorkerState(random_state.save(), None, self.carried, self.noise, progress=self.progress)
        return state._replace(epoch_start=kept.start, older=kept.older, previous=kept.previous, latest=kept.latest)

    def begin_epoch(self, epoch: int, *, is_lost: bool) -> None:
        """Keep what is needed to come back to this point."""
        if self.restarts:
            self.restarts.begin_epoch()
        self.progress, self.reader, self.error, self.is_lost = StreamProgress(epoch), None, None, is_lost
        self._holdings.note(by_fetching=self._config.in_worker)
        self.carried = self._holdings.save()
        start = Point(random_state.save(), self._dataset_state.save(quietly=True), self.carried)
        self._set_snapshots(Snapshots(StreamSnapshot(0, 0, {}, start)))
        self.at_start, self.rng_at_fetch = self.take_snapshot(), random_state.save()

    def lose_place(self) -> None:
        self.reader, self.is_lost = None, True

    def take_snapshot(self) -> Snapshot:
        """A first worker leaves after an error. It is spared the copies, which would unshare its parent's pages."""
        view = self._holdings.view
        is_deep = view.has_bulk and not self.leaves_after_an_error()
        return Snapshot(Places.of(self._holdings.walk(), deep=True) if is_deep else view.places)

    def leaves_after_an_error(self) -> bool:
        is_checked = not self._config.may_lose_items and self.trial is None
        return (
            is_checked
            and ladder.step_for(Finding.STREAM_ENDED, can_replace=self._retrier.can_replace()) is Step.NEW_WORKER
        )

    def open_epoch(self) -> None:
        """If anything has failed, the first batch opens the stream, and checks it."""
        if not self.is_lost or self.restarts:
            self.reader = self._open_here()
            self.reader.refuse_a_lingering_load()
        elif not self._config.in_worker:  # As on torch, `__iter__` has run before the training loop draws.
            self.reader = StreamReader(self._source, self.snapshots.start, load=False)
            self.rng_at_fetch = random_state.save()

    def advance(self) -> Outcome:
        if not self.is_lost and self.reader is not None:
            return self._read(self.reader)
        if self.restarts:
            if self.reader is None:
                self.restarts.add(self.progress)
                self.reader = self._open_here()
            return self._read(self.reader)
        if self.reader is not None and self.at_start is not None:
            self.at_start.restore()
        return self._by_trials(self._read_on)

    def run_to_the_end(self, *, is_checked: bool) -> None:
        reader = self._by_trials(self._come_back) if is_checked else self._come_back(Trial(Way.UNCHECKED))
        if self.progress.ended:
            reader.read_batch()

    def _set_snapshots(self, snapshots: Snapshots) -> None:
        self.snapshots, self.rng_jumps = snapshots, RngJumps(self.progress.rng_jumps)
        self.way_back = WayBack(self._source, snapshots, self.rng_jumps, in_worker=self._config.in_worker)

    def _open_here(self) -> StreamReader:
        """The global generators are left alone, because the training loop may be drawing on another thread."""
        progress = self.progress
        here = StreamSnapshot(
            progress.batches, progress.batches * (self._source.batch_size or 1), progress.checksums, Point(_AS_THEY_ARE)
        )
        return StreamReader(self._source, here, load=False, version=progress.checksum_version)

    def _read(self, reader: StreamReader) -> Outcome:
        with contextlib.suppress(LingeringLoad):
            return reader.read_batch()
        assert self.at_start is not None
        self.at_start.restore()
        self._dataset_state.undo_loads()
        self.at_start = self.take_snapshot()
        self.reader = StreamReader(self._source, self.snapshots.start, load=False)
        return self.reader.read_batch()

    def _by_trials(self, attempt: Callable[[Trial], T]) -> T:
        if self.trial is not None and self._retrier.can_replace():
            return attempt(self.trial)
        assert self.at_start is not None
        state, results = self.state(), list[T]()
        plan = TrialPlan(check.ways_for_stream(state, self._options), self.noise)
        mismatch = check.in_this_process(plan, lambda trial: results.append(attempt(trial)), self.at_start.restore)
        if mismatch is not None:
            raise Fatal(check.refusal(state, mismatch, is_stream=True, cause=self.error))
        return results[0]

    def _come_back(self, trial: Trial) -> StreamReader:
        self.reader = None
        self.reader, trial = self.way_back.follow(trial, self.progress)
        self.noise = tuple(sorted(trial.noise))
        self.trial = self.trial and self.trial._replace(noise=trial.noise)
        if self.earlier:
            self.earlier.put_back()
        return self.reader

    def _read_on(self, trial: Trial) -> Outcome:
        if not self.progress.batches and trial.way is not Way.UNCHECKED and (self.error or self._config.in_worker):
            return self._read_first_batch(trial)
        reader = self._come_back(trial)
        if self.inherited and self.at_start and trial.way is not Way.UNCHECKED:
            missing_edits.refuse_untried(
                self._holdings, self.at_start, self.snapshots.start.point, self.way_back.made_anew
            )
        self._holdings.adopt(self.carried)
        if self.progress.batches or not self._config.in_worker:
            random_state.restore(self.rng_at_fetch)
        if not self.progress.batches and not reader.samples:
            reader.refuse_a_lingering_load()
        return self._read(reader)

    def _read_first_batch(self, trial: Trial) -> Outcome:
        """With no batch to go by, two trials must agree, if the failed one may have used something up."""
        is_thrown_away = self.trial is not None and self._retrier.can_replace()
        with check.watch_control(
            trial, self._retrier.surroundings, is_thrown_away=is_thrown_away, always=True
        ) as is_repeatable:
            reader = self._come_back(trial._replace(control=None))
            if not self._config.in_worker:
                random_state.restore(self.rng_at_fetch)
            reader.refuse_a_lingering_load()
            outcome = self._read(reader)
        if isinstance(outcome, Exception) and is_thrown_away:  # A file that has been left may be the cause.
            self._retrier.effects.end_task(self._source.status_row[TASK], has_finished=False)
        if isinstance(outcome, Exception) and trial.way is not check.ways_for_stream(self.state(), self._options)[-1]:
            raise Mismatched(Mismatch())
        if not is_repeatable():
            if outcome is None and not is_thrown_away:
                raise Mismatched(Mismatch(is_unrepeatable=True))
            check.compare(trial, None, Mismatch(checksums=(self.reader or reader).checksums), is_repeatable)
        return outcome
