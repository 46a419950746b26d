"""Fetch batches from an iterable dataset, and keep what is needed to find the place again.

After an error a worker leaves, and a new one comes back by the `Way` that its supervisor names. Without workers, and in
a new worker that fails too, the dataset is put back as the epoch found it, and the stream is opened again in place.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from resilient_loader import random_state
from resilient_loader.checksum import Checksums, checksum_of, differences
from resilient_loader.errors import annotate
from resilient_loader.fetch.batch import BatchRequest, FetchedBatch, WorkLabel, stream_label
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.streams.earlier_changes import EarlierChanges
from resilient_loader.fetch.streams.reader import LingeringLoad, Outcome, StreamReader, StreamSource
from resilient_loader.fetch.streams.restarts import Restarts
from resilient_loader.fetch.streams.rng_jumps import RngJumps
from resilient_loader.fetch.streams.snapshots import Snapshots
from resilient_loader.fetch.streams.way_back import WayBack
from resilient_loader.recovery import check, ladder
from resilient_loader.recovery.change_kinds import How, fills, uncarried
from resilient_loader.recovery.check import Mismatched
from resilient_loader.recovery.effects.tracker import NeedsNewWorker
from resilient_loader.recovery.in_place import Origin, Redo
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.ladder import Finding, Step, TrialPlan
from resilient_loader.recovery.out_of_reach import OutOfReach
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.retry.policy import Failure, Fatal, GaveUp
from resilient_loader.transport.messages import SampleFailure
from resilient_loader.transport.status import TASK
from resilient_loader.transport.trials import Mismatch, Trial, Way
from resilient_loader.transport.worker_state import Point, StreamProgress, StreamSnapshot, WorkerState

T = TypeVar("T")

_AS_THEY_ARE = random_state.GlobalRngState(None, None, None)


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
        self._source, self._config, self._serialize, self._trial = source, config, serialize, trial
        self._dataset_state, self._retrier, self._options = source.dataset_state, source.retrier, config.options
        self._holdings, restarts_anew = source.dataset_state.holdings, config.options.stream_recovery == "restart"
        self._restarts = Restarts(source.dataset_state.dataset, config) if restarts_anew else None
        self._inherited = state if state.progress else None  # until this process has caught up
        self._progress, self._carried, self._noise = state.progress or StreamProgress(-1), state.carried, state.noise
        self._reader: StreamReader | None = None
        self._at_start: Snapshot | None = None  # the dataset as this epoch found it
        self._earlier: EarlierChanges | None = None  # while a batch is being read again
        self._is_interrupted, self._is_noted = is_interrupted, False
        self._may_lack_edits = False  # that earlier epochs have made in another process, out of a snapshot's reach
        self._is_lost = is_interrupted or state.progress is not None  # It has to find its place.
        self._error: Exception | None = None  # the one that is being recovered from
        self._furthest_sample = self._furthest_kept = 0
        self._rng_at_fetch = self._rng_after_batch = state.rng or random_state.save()
        start = state.epoch_start or StreamSnapshot(0, 0, {}, Point(_AS_THEY_ARE, None, state.carried))
        self._set_snapshots(Snapshots(start, state.older, state.previous, state.latest))

    def state(self) -> WorkerState:
        kept = self._snapshots
        state = WorkerState(random_state.save(), None, self._carried, self._noise, progress=self._progress)
        return state._replace(epoch_start=kept.start, older=kept.older, previous=kept.previous, latest=kept.latest)

    def submit(self, request: BatchRequest) -> None:
        pass

    def close(self) -> None:
        self._at_start = None

    def begin_epoch(self, epoch: int) -> None:
        if epoch == self._progress.epoch:
            return
        try:
            if self._inherited is not None:
                self._finish_inherited_epoch(self._inherited)
            if self._restarts:
                self._restarts.begin_epoch()
            self._is_lost = self._is_interrupted
            self._progress, self._reader, self._error, self._furthest_sample = StreamProgress(epoch), None, None, 0
            self._holdings.note(by_fetching=self._config.in_worker)
            self._carried = self._holdings.save()
            start = Point(random_state.save(), self._dataset_state.save(quietly=True), self._carried)
            self._set_snapshots(Snapshots(StreamSnapshot(0, 0, {}, start)))
            self._at_start, self._rng_at_fetch = self._take_snapshot(), random_state.save()
            self._with_retries(self._open_epoch)
        except Exception:
            self._progress = StreamProgress(epoch, ended=True)
            raise
        self._rng_after_batch = random_state.save()

    def fetch(self, request: BatchRequest) -> FetchedBatch | None:
        if self._progress.ended or (self._restarts and self._restarts.is_epoch_over(self._progress.batches)):
            self._progress = self._progress._replace(ended=True)
            return None
        self._rng_at_fetch = random_state.save()
        if self._config.for_checkpoints and not self._config.in_worker and self._is_noted:
            self._holdings.note(by_fetching=False)
        try:
            self._become_as_at_start()
            advance = self._advance_without_edits if self._may_lack_edits else self._advance
            before_batch = None if self._config.in_worker else self._holdings.snapshot()
            outcome: Outcome = self._with_retries(advance, before_batch)
            if self._restarts and isinstance(outcome, FetchedBatch):
                self._progress = self._restarts.follow(self._progress, outcome.batch)
        except Exception:
            self._progress = self._progress._replace(ended=True)
            random_state.rewind(self._rng_at_fetch)
            raise
        self._record(outcome)
        if not isinstance(outcome, Exception):
            return outcome and outcome._replace(batch=self._serialize(outcome.batch))
        try:
            raise outcome
        finally:
            del outcome

    def _set_snapshots(self, snapshots: Snapshots) -> None:
        self._snapshots, self._rng_jumps = snapshots, RngJumps(self._progress.rng_jumps)
        self._way_back = WayBack(self._source, snapshots, self._rng_jumps, in_worker=self._config.in_worker)

    def _take_snapshot(self) -> Snapshot:
        """A first worker leaves after an error. It is spared the copies, which would unshare its parent's pages."""
        view = self._holdings.view
        is_deep = view.has_bulk and not self._leaves_after_an_error()
        return Snapshot(Places.of(self._holdings.walk(), deep=True) if is_deep else view.places)

    def _leaves_after_an_error(self) -> bool:
        is_checked = not self._config.may_lose_items and self._trial is None
        return (
            is_checked
            and ladder.step_for(Finding.STREAM_ENDED, can_replace=self._retrier.can_replace()) is Step.NEW_WORKER
        )

    def _become_as_at_start(self) -> None:
        """In a new process, whose dataset has not been iterated."""
        if self._at_start is None:
            carried = (
                self._inherited.carried if self._restarts and self._inherited else self._snapshots.start.point.carried
            )
            self._with_retries(lambda: self._way_back.load(carried))
            self._at_start = self._take_snapshot()

    def _finish_inherited_epoch(self, state: WorkerState) -> None:
        """Leave the dataset as another process's last epoch did, since the next one may go on from there."""
        may_replay = state.epoch_start is not None and not self._config.may_lose_items
        must_replay = may_replay and bool(uncarried(state.carried, How.REPEATEDLY, How.ALTERED))
        has_state = state.latest is not None and not self._restarts
        if not must_replay:
            must_replay = not self._with_retries(lambda: self._way_back.load(state.carried, lasts=True)) and may_replay
        # Through shared memory, `set_epoch` may have changed the stream since its state was taken.
        is_checked = must_replay and not (has_state and (self._holdings.view.shared or self._holdings.view.shares))
        if must_replay or has_state:
            self._become_as_at_start()
            with random_state.preserved(), self._holdings.as_the_script_had_set(self._snapshots.start.point.carried):
                self._with_retries(lambda: self._run_to_the_end(is_checked=is_checked))
            self._way_back.load_the_rest(state.carried, has_made_all=is_checked)
        self._may_lack_edits = may_replay and not is_checked
        self._holdings.adopt(state.carried)
        self._inherited = None

    def _run_to_the_end(self, *, is_checked: bool) -> None:
        reader = self._by_trials(self._come_back) if is_checked else self._come_back(Trial(Way.UNCHECKED))
        if self._progress.ended:
            reader.read_batch()

    def _with_retries(self, work: Callable[[], T], before_batch: Snapshot | None = None) -> T:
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
                    again = self._leave if self._leaves_after_an_error() else lambda: self._once_more(work)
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
            self._error = None  # Its traceback would keep the iterator alive.
            if isinstance(failure, GaveUp) and failure.exhausted:
                annotate(failure.error, f"Raised for {self._label().name}, which ends with it.")
            raise failure.error from failure.error.__cause__

    def _origin(self) -> Origin:
        return Origin(None if self._restarts or self._leaves_after_an_error() else self._at_start)

    @contextlib.contextmanager
    def _keeping_earlier_changes(self, before_batch: Snapshot | None) -> Iterator[None]:
        self._earlier = EarlierChanges(self._at_start, before_batch) if before_batch and self._at_start else None
        try:
            yield
        finally:
            earlier, self._earlier = self._earlier, None
            if earlier:
                earlier.put_all_back()

    def _leave(self) -> Any:
        assert self._error is not None
        raise NeedsNewWorker(self._error, Finding.STREAM_ENDED, "", self._retrier.effects.stamp())

    def _once_more(self, work: Callable[[], T]) -> T:
        """From the same place, also after a try that has succeeded."""
        self._reader, self._is_lost = None, True
        return self._noting_errors(lambda: self._with_a_control(work))

    def _with_a_control(self, work: Callable[[], T]) -> T:
        """If earlier work may have changed what no snapshot puts back, two tries must give the same batch."""
        at_start, earlier, noise = self._at_start, self._earlier, self._noise
        if at_start is None or self._config.may_lose_items:
            return work()
        rest = OutOfReach(self._holdings.walk(), at_start, deep=True) if self._holdings.view.has_bulk else None
        result, unclear = work(), earlier.missing_unclear() if earlier else []
        edited = rest.changed_in_bulk() if rest else []
        if (edited or unclear) and isinstance(result, FetchedBatch):
            first, self._reader, self._is_lost = self._checksums_so_far(), None, True
            at_start.restore()
            with earlier.including(unclear) if earlier else contextlib.nullcontext():
                result = work()
            if not differences(first, self._checksums_so_far()).issubset(noise if edited else self._noise):
                path = edited[0] if edited else unclear[0].path
                raise Fatal(self._retrier.effects.refusal(Finding.CANNOT_UNDO, path, self._error))
        return result

    def _checksums_so_far(self) -> Checksums:
        assert self._reader is not None
        return self._reader.checksums

    def _noting_errors(self, work: Callable[[], T]) -> T:
        self._retrier.effects.files.mark_batch(self._source.status_row)
        try:
            return work()
        except Exception as error:
            if (reader := self._reader or self._way_back.reader) is not None:
                self._furthest_kept = max(self._furthest_kept, self._way_back.kept_samples)
                delivered = self._progress.batches * (self._source.batch_size or 1)
                self._furthest_sample = max(self._furthest_sample, reader.samples, delivered)
            self._error, self._reader, self._way_back.reader, self._is_lost = error, None, None, True
            raise

    def _headway(self) -> int:
        """The attempts are counted anew whenever this grows, so a replay that begins anew each time comes to an end."""
        return self._furthest_sample + self._furthest_kept

    def _label(self) -> WorkLabel:
        return stream_label(self._furthest_sample)

    def _open_epoch(self) -> None:
        """If anything has failed, the first batch opens the stream, and checks it."""
        if not self._is_lost or self._restarts:
            self._reader = self._open_here()
            self._reader.refuse_a_lingering_load()
        elif not self._config.in_worker:  # As on torch, `__iter__` has run before the training loop draws.
            self._reader = StreamReader(self._source, self._snapshots.start, load=False)
            self._rng_at_fetch = random_state.save()

    def _open_here(self) -> StreamReader:
        """The global generators are left alone, because the training loop may be drawing on another thread."""
        progress = self._progress
        here = StreamSnapshot(
            progress.batches, progress.batches * (self._source.batch_size or 1), progress.checksums, Point(_AS_THEY_ARE)
        )
        return StreamReader(self._source, here, load=False, version=progress.checksum_version)

    def _advance(self) -> Outcome:
        if not self._is_lost and self._reader is not None:
            return self._read(self._reader)
        if self._restarts:
            if self._reader is None:
                self._restarts.add(self._progress)
                self._reader = self._open_here()
            return self._read(self._reader)
        if self._reader is not None and self._at_start is not None:
            self._at_start.restore()
        return self._by_trials(self._read_on)

    def _advance_without_edits(self) -> Outcome:
        """If this batch edits a large array or container, so did the epochs that this process has not run."""
        outcome = self._with_a_control(self._advance)
        partial = {place.address for place in self._holdings.view.places.all if not place.is_whole}
        for change in self._at_start.changes() if self._at_start else ():
            if change.place.address in partial and change.place.is_whole and not fills(change):
                raise Fatal(check.lacks_edits(change.path))
        return outcome

    def _read(self, reader: StreamReader) -> Outcome:
        with contextlib.suppress(LingeringLoad):
            return reader.read_batch()
        assert self._at_start is not None
        self._at_start.restore()
        self._dataset_state.undo_loads()
        self._at_start = self._take_snapshot()
        self._reader = StreamReader(self._source, self._snapshots.start, load=False)
        return self._reader.read_batch()

    def _by_trials(self, attempt: Callable[[Trial], T]) -> T:
        if self._trial is not None and self._retrier.can_replace():
            return attempt(self._trial)
        assert self._at_start is not None
        state, results = self.state(), list[T]()
        plan = TrialPlan(check.ways_for_stream(state, self._options), self._noise)
        mismatch = check.in_this_process(plan, lambda trial: results.append(attempt(trial)), self._at_start.restore)
        if mismatch is not None:
            raise Fatal(check.refusal(state, mismatch, is_stream=True, cause=self._error))
        return results[0]

    def _come_back(self, trial: Trial) -> StreamReader:
        self._reader = None
        self._reader, trial = self._way_back.follow(trial, self._progress)
        self._noise = tuple(sorted(trial.noise))
        self._trial = self._trial and self._trial._replace(noise=trial.noise)
        if self._earlier:
            self._earlier.put_back()
        return self._reader

    def _read_on(self, trial: Trial) -> Outcome:
        if not self._progress.batches and trial.way is not Way.UNCHECKED and (self._error or self._config.in_worker):
            return self._read_first_batch(trial)
        reader = self._come_back(trial)
        if self._inherited and self._at_start and trial.way is not Way.UNCHECKED:
            self._way_back.refuse_untried_edits(self._at_start)
        self._holdings.adopt(self._carried)
        if self._progress.batches or not self._config.in_worker:
            random_state.restore(self._rng_at_fetch)
        if not self._progress.batches and not reader.samples:
            reader.refuse_a_lingering_load()
        return self._read(reader)

    def _read_first_batch(self, trial: Trial) -> Outcome:
        """With no batch to go by, two trials must agree, if the failed one may have used something up."""
        is_thrown_away = self._trial is not None and self._retrier.can_replace()
        with check.watch_control(
            trial, self._retrier.surroundings, is_thrown_away=is_thrown_away, always=True
        ) as is_repeatable:
            reader = self._come_back(trial._replace(control=None))
            if not self._config.in_worker:
                random_state.restore(self._rng_at_fetch)
            reader.refuse_a_lingering_load()
            outcome = self._read(reader)
        if isinstance(outcome, Exception) and is_thrown_away:  # A file that has been left may be the cause.
            self._retrier.effects.end_task(self._source.status_row[TASK], has_finished=False)
        if isinstance(outcome, Exception) and trial.way is not check.ways_for_stream(self.state(), self._options)[-1]:
            raise Mismatched(Mismatch())
        if not is_repeatable():
            if outcome is None and not is_thrown_away:
                raise Mismatched(Mismatch(is_unrepeatable=True))
            check.compare(trial, None, Mismatch(checksums=(self._reader or reader).checksums), is_repeatable)
        return outcome

    def _record(self, outcome: Outcome) -> None:
        reader, progress, now = self._reader, self._progress, random_state.save()
        assert reader is not None
        if self._is_lost and self._options.stream_recovery != "exact" and (self._error or self._inherited):
            self._report_inexact_recovery()
        self._is_lost = self._is_interrupted = self._may_lack_edits = False
        self._inherited = self._trial = self._error = None
        self._furthest_sample, self._furthest_kept = reader.samples, 0
        if self._rng_at_fetch != self._rng_after_batch and self._rng_at_fetch != now:
            progress = progress._replace(rng_jumps=self._rng_jumps.add(progress, self._rng_at_fetch.where_moved(now)))
        self._rng_after_batch = now
        if reader.batches == 1 and outcome is not None:
            signature = checksum_of(outcome.batch if isinstance(outcome, FetchedBatch) else "error")
            progress = progress._replace(first_checksums=reader.checksums, signature=signature)
        self._progress = progress._replace(batches=reader.batches, checksums=reader.checksums, ended=outcome is None)
        is_due = outcome is not None and not reader.batches % self._config.snapshot_every and self._dataset_state.is_due
        is_due &= not (self._holdings.may_skip_note and self._snapshots.latest and not self._config.may_lose_items)
        self._is_noted = True
        if is_due and not self._restarts and (snapshot := reader.snapshot(now)):
            self._snapshots.add(snapshot)
            self._carried = snapshot.point.carried
        elif outcome is None or self._config.persistent or self._holdings.is_note_due:
            self._holdings.note(by_fetching=True)
            self._carried = self._holdings.save()
        else:
            self._is_noted = False

    def _report_inexact_recovery(self) -> None:
        how = "from its latest state_dict()" if self._snapshots.latest else "by reading as many samples again"
        how = "by starting anew" if self._restarts else how
        label = stream_label(self._progress.batches * (self._source.batch_size or 1))
        message = f"recovered at {label.name} {how}, unchecked: samples may be lost or repeated"
        self._retrier.report(SampleFailure(message, label.packed_index(), b"", kind="inexact"))
