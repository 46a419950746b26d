"""Bring a new worker or a resumed job to where a map-style dataset was, and check that it has got there.

The batches in which something first changed are fetched again, which repeats each first use: a client, a seed, a kept
draw. Then the last batch is fetched from the state before it, and must give what was delivered.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from resilient_loader import random_state
from resilient_loader.checksum import VERSION, Checksums, differences
from resilient_loader.errors import WorkerError, describe
from resilient_loader.fetch.batch import BatchRequest, FetchedBatch, list_indices
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.map_style.recording import FirstFetch, RecordingFetcher
from resilient_loader.fetch.replay_log import replayed_batches
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.recovery import check
from resilient_loader.recovery.change_kinds import How, pattern_of, uncarried
from resilient_loader.recovery.check import Mismatched
from resilient_loader.recovery.dataset_state import DatasetState
from resilient_loader.recovery.ladder import TrialPlan
from resilient_loader.recovery.out_of_reach import OutOfReach
from resilient_loader.recovery.places import ABSENT
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.transport.batches import unpack
from resilient_loader.transport.exceptions import pack_error, unpack_error
from resilient_loader.transport.messages import Advice, Payload
from resilient_loader.transport.status import EARLIER_TASK, TASK
from resilient_loader.transport.trials import Mismatch, Trial, Way
from resilient_loader.transport.worker_state import Point, Record, WorkerState

Takes = Callable[[str], bool]  # whether to load the values with a pattern

_OTHER_DATA = Advice(
    "other data",
    "the last batch before the checkpoint now has other data than it had. If the dataset or its transforms were not "
    "changed on purpose, the same indices may stand for other samples, as after another order of os.listdir()",
)


class _Refetched(NamedTuple):
    checksums: Checksums
    error: Exception | None
    changed: set[str]  # patterns, also those that have come back to where they were
    values: Mapping[str, Any]  # by path, as it has left them
    draws: Snapshot

    def moved_since(self, earlier: _Refetched) -> set[str]:
        moved = (path for path, value in self.values.items() if earlier.values.get(path, ABSENT) != value)
        return self.changed.intersection(map(pattern_of, moved))


class CheckedRestore:
    """Goes on from `state`. A worker makes the one `trial` that it is given, and the main process makes them all.

    Args:
        is_interrupted: An earlier worker may have begun the first request.
        share: For a replay, all the batches that this worker's predecessors have delivered.
    """

    def __init__(
        self,
        state: WorkerState,
        dataset_state: DatasetState,
        config: FetchConfig,
        retrier: Retrier,
        trial: Trial | None,
        *,
        is_interrupted: bool = False,
        share: Iterable[BatchRequest] = (),
    ) -> None:
        self._state, self._dataset_state, self._holdings = state, dataset_state, dataset_state.holdings
        self._config, self._retrier, self._trial = config, retrier, trial
        self._is_interrupted, self._share = is_interrupted, share
        self._made_here: set[str] = set()

    def __call__(self, recorder: RecordingFetcher, request: BatchRequest | None) -> FirstFetch | None:
        self._recorder, self._request, state = recorder, request, self._state
        if state.state_dict_error is not None:
            cause = unpack_error(state.state_dict_error)
            message = f"a new worker cannot go on without the dataset's state_dict(), which raised {describe(cause)}"
            raise WorkerError(message) from cause
        self._first_saved = self._dataset_state.save(quietly=True)
        status_row = self._retrier.effects.row()
        task, status_row[TASK] = status_row[TASK], EARLIER_TASK
        try:
            self._attempt(self._trial) if self._trial else self._in_this_process()
        finally:
            status_row[TASK] = task
        needs_control = (
            self._is_interrupted and self._config.options.verify and not (state.last and state.last.checksums)
        )
        return self._fetch_as_a_control if needs_control else None

    def _in_this_process(self) -> None:
        state, undo_changes = self._state, self._holdings.undoer()
        plan = TrialPlan(check.ways_for_batches(state, self._config.options), state.noise, is_resume=True)

        def undo() -> None:
            undo_changes()
            self._made_here.clear()

        with random_state.preserved():
            mismatch = check.in_this_process(plan, self._attempt, undo)
        if mismatch is not None:
            raise check.refusal(state, mismatch, is_stream=False)

    def _attempt(self, trial: Trial) -> None:
        state = self._state
        if trial.way is Way.REPLAY:
            with self._watch(trial) as is_repeatable:
                checksums = self._replay()
            trial = self._compare(trial, Mismatch(checksums=checksums), is_repeatable)
            self._recorder.latest = self._recorder.latest._replace(noise=tuple(sorted(trial.noise)))
            return
        takes: Takes = _no_values if trial.way is Way.NO_VALUES else self._all_values
        with self._watch(trial) as is_repeatable:
            self._repeat_first_uses(trial.way)
            if state.last and trial.way is Way.COUNTERS:
                takes, found = self._find_counters(state.last, trial)
            elif state.last and (trial.way is not Way.UNCHECKED or state.is_behind or state.last.first_changed):
                found = _mismatch_of(self._fetch_again(state.last, takes))
        if trial.way is not Way.UNCHECKED:
            trial = self._compare(trial, found, is_repeatable)
        elif trial.control and trial.control.is_stateless and not trial.control.has_other_shared_memory:
            self._retrier.report(_OTHER_DATA)
        if not state.is_behind:
            self._load(state.point, takes)
        self._holdings.adopt(state.carried)
        if state.last is None:  # It has been loaded already, or there is no more to it.
            records = self._dataset_state.records
            state = state._replace(last=records.last, first_uses=records.first_uses or state.first_uses)
        self._recorder.latest = state._replace(noise=tuple(sorted(trial.noise)), rng=state.rng or self._own_rng())

    def _own_rng(self) -> random_state.GlobalRngState | None:
        return random_state.save() if self._config.in_worker else None

    def _compare(self, trial: Trial, found: Mismatch, is_repeatable: Callable[[], bool]) -> Trial:
        last = self._state.last
        assert last is not None
        found = found._replace(has_other_shared_memory=last.shared != self._holdings.shared_checksum())
        trial = check.compare(trial, last.checksums, found, is_repeatable)
        found = found._replace(checksums=None, noise=trial.noise)
        if trial.noise and trial.way is not Way.REPLAY and uncarried(self._state.carried, How.USED_UP):
            raise Mismatched(found._replace(keeps_state=True))  # The noise may hide that iterator's items.
        if found.needs_replay:
            raise Mismatched(found)
        return trial

    def _watch(self, trial: Trial) -> contextlib.AbstractContextManager[Callable[[], bool]]:
        return check.watch_control(trial, self._retrier.surroundings, is_thrown_away=self._config.in_worker)

    def _how(self, pattern: str) -> int:
        return self._state.carried.changed.get(pattern, How.REPEATEDLY)

    def _all_values(self, pattern: str) -> bool:
        """What has changed only once, and has done so here too, may be this process's own, as its id is."""
        return bool(self._how(pattern) & How.REPEATEDLY) or pattern not in self._made_here

    def _repeat_first_uses(self, way: Way) -> None:
        takes = _no_values if way in (Way.COUNTERS, Way.NO_VALUES) else self._all_values
        for record in self._state.first_uses:
            is_needed = (
                not all(self._how(it) & How.REPEATEDLY for it in record.first_changed) or not record.first_changed
            )
            if is_needed and record != self._state.last:
                self._fetch_again(record, takes)

    def _find_counters(self, last: Record, trial: Trial) -> tuple[Takes, Mismatch]:
        """A counter moves on when the same batch is fetched again. A note on what has been loaded ends as before."""
        carried, known, counters = self._state.carried, self._state.carried.changed, set[str]()

        def takes(pattern: str) -> bool:
            return pattern in counters or pattern not in known

        def fetch_last() -> _Refetched:
            """If it has first uses, it makes them each time."""
            before.undo(change for change in before.changes() if pattern_of(change.path) in last.first_changed)
            return self._fetch_again(last, takes)

        before = Snapshot(self._holdings.all_places())
        cold, is_strict = fetch_last(), trial.can_replay or not self._reads_each_record_once()
        view = self._holdings.view
        rest = OutOfReach(self._holdings.walk(), Snapshot(view.places)) if view.has_bulk and is_strict else None
        warm, edits_again = fetch_last(), bool(rest and rest.changed_in_bulk())
        moving = {pattern for pattern, how in known.items() if how & (How.REPEATEDLY | How.USED_UP)}
        pairs, untouched = [(cold, warm)], moving - cold.changed
        for record in self._state.first_uses:
            if untouched.intersection(record.first_changed):
                pairs.append((self._fetch_again(record, takes), self._fetch_again(record, takes)))
        counters.update(*(second.moved_since(first) for first, second in pairs))
        counters -= {pattern for pattern, how in known.items() if how & How.UNCARRIED or not how & How.REPEATEDLY}
        keeps_state = edits_again or not all(first.draws.has_same_draws(second.draws) for first, second in pairs)
        final, pairs = warm, [pair for pair in pairs if not counters & pair[1].changed]
        if counters or untouched:
            again = None if carried.is_whole and not uncarried(carried, How.REPEATEDLY) else fetch_last()
            with self._holdings.unnoted():  # A number that stands for data would pass with that of these fetches.
                before.undo(before.changes())
            pairs.append((final := fetch_last(), again or final))
        unsteady = frozenset().union(*(differences(one.checksums, other.checksums) for one, other in pairs))
        has_state = self._state.saved or any(how & (How.REPEATEDLY | How.ALTERED) for how in known.values())
        is_stateless = not (has_state or keeps_state) and unsteady.issubset(self._state.noise)
        on_a_miss = (cold.changed - warm.changed) & moving & set(map(pattern_of, carried.values))
        counts_misses = bool(on_a_miss) and any(how & How.UNCARRIED for how in known.values())
        found = _mismatch_of(final)._replace(
            keeps_state=keeps_state, is_stateless=is_stateless, counts_misses=counts_misses
        )
        return takes, found if self._reads_each_record_once() else found._replace(unsteady=unsteady)

    def _reads_each_record_once(self) -> bool:
        """A worker that lives for one epoch loses nothing with the edits that its predecessor has made to records."""
        is_by_record = all("[]" in pattern for pattern in uncarried(self._state.carried, How.REPEATEDLY, How.USED_UP))
        return self._config.in_worker and not self._config.persistent and is_by_record

    def _replay(self) -> Checksums:
        self._recorder.latest = WorkerState(random_state.save())
        share = list(self._share)
        for done in replayed_batches(len(share), self._retrier.report):
            self._recorder.inner.submit(request := dataclasses.replace(share[done], number=EARLIER_TASK))
            with contextlib.suppress(Exception):  # So it did the first time, or the comparison will show.
                self._recorder.record(request)
        last = self._recorder.latest.last
        return (last and last.checksums) or {}

    def _fetch_again(self, record: Record, takes: Takes) -> _Refetched:
        """A record without batches stands for the next one: format 2 did not keep those that had seeded generators."""
        fetcher, error = self._recorder.inner, None
        upcoming = ((self._request.item, None),) if self._request else ()
        with self._holdings.as_the_script_had_set(record.start.carried):
            self._load(record.start._replace(saved=record.start.saved or self._first_saved), takes)
            fetcher.checksum_version, fetcher.checksums = record.checksum_version, None
            try:
                for item, rng in record.batches or upcoming:
                    item = unpack(item) if type(item) is Payload else item.copy() if type(item) is list else item
                    random_state.restore(rng or random_state.GlobalRngState(None, None, None))
                    fetcher.submit(
                        request := BatchRequest(EARLIER_TASK, item, list_indices(item, self._config.batched))
                    )
                    fetcher.fetch(request)
            except Exception as raised:
                error, fetcher.checksums = raised, None
            finally:
                fetcher.checksum_version = VERSION
            changed = set(self._holdings.note(by_fetching=True))
        self._made_here |= changed
        return _Refetched(fetcher.checksums or {}, error, changed, self._holdings.save().values, self._holdings.draws())

    def _load(self, point: Point, takes: Takes) -> None:
        self._holdings.load(point.carried, takes)
        if point.saved is not None:
            self._dataset_state.load(point.saved)
        if point.rng is not None:
            random_state.restore(point.rng)

    def _fetch_as_a_control(self, request: BatchRequest) -> FetchedBatch:
        """With no batch to go by, two new workers must agree on the next."""
        trial, recorder = self._trial, self._recorder
        assert trial is not None
        with self._watch(trial) as is_repeatable:
            fetched = recorder.record(request)
        self._retrier.effects.end_task(request.number, has_finished=True)
        if (checksums := recorder.inner.checksums) is not None:
            noise = check.compare(
                trial, None, Mismatch(checksums=checksums, has_judged_files=True), is_repeatable
            ).noise
            recorder.latest = recorder.latest._replace(noise=tuple(sorted(noise)))
        return fetched


def _no_values(pattern: str) -> bool:
    return False


def _mismatch_of(refetched: _Refetched) -> Mismatch:
    return Mismatch(checksums=refetched.checksums, error=pack_error(refetched.error) if refetched.error else None)
