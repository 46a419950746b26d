"""Open a stream again, and bring it to the batch after the last that was delivered.

An iterator that has raised is finished, so a new one is opened at an earlier snapshot and read on from there. What it
gives on the way must match the checksums of what was delivered, unless the way is `Way.UNCHECKED`.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection

from resilient_loader import random_state
from resilient_loader.checksum.version_3 import FLOATS
from resilient_loader.fetch.replay_log import replayed_batches
from resilient_loader.fetch.streams.reader import StreamReader, StreamSource
from resilient_loader.fetch.streams.rng_jumps import RngJumps
from resilient_loader.fetch.streams.snapshots import Snapshots
from resilient_loader.recovery import check
from resilient_loader.recovery.change_kinds import How, attaches, lies_in, pattern_of, uncarried
from resilient_loader.recovery.check import Mismatched
from resilient_loader.recovery.dataset_state import state_checksum
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.resources.edges import INTO_A_CACHE
from resilient_loader.retry.policy import Failure
from resilient_loader.transport.exceptions import pack_error
from resilient_loader.transport.messages import Advice
from resilient_loader.transport.trials import Mismatch, Trial, Way
from resilient_loader.transport.worker_state import Carried, StreamProgress, StreamSnapshot

_LONG_REPLAY = 2 * check.LOOK_BACK  # samples
_SLOW_REPLAY = 5.0  # seconds


class WayBack:
    """For one epoch. Each call of `follow` must find the dataset as it was at the start of that epoch."""

    def __init__(self, source: StreamSource, snapshots: Snapshots, rng_jumps: RngJumps, *, in_worker: bool) -> None:
        self._source, self._snapshots, self._rng_jumps, self._in_worker = source, snapshots, rng_jumps, in_worker
        self._dataset_state, self._retrier = source.dataset_state, source.retrier
        self._holdings = source.dataset_state.holdings
        self.reader: StreamReader | None = None  # the latest
        self._shortcut: StreamSnapshot | None = None  # where to go on after an error in a replay
        self._takes_shortcuts = True
        self._own: set[str] = set()
        self.made_anew: set[str] = set()  # the patterns of the objects that each opening is known to replace

    @property
    def kept_samples(self) -> int:
        """Those that a replay which has failed need not read again."""
        return self._shortcut.samples if self._shortcut and self._takes_shortcuts else 0

    def follow(self, trial: Trial, goal: StreamProgress) -> tuple[StreamReader, Trial]:
        """A reader that stands at `goal`, and the trial with the noise that it has found. Raises `Mismatched`."""
        shortcut = self._shortcut if self._takes_shortcuts and trial.way is not Way.UNCHECKED else None
        try:
            with self._watch(trial) as is_repeatable:
                reader = self._open(trial.way, goal, shortcut)
                trial = self._replay(reader, trial, goal, is_repeatable)
            if trial.way is not Way.UNCHECKED and reader.batches > reader.opened_at.batches:
                trial = check.compare(trial, goal.checksums, Mismatch(goal.batches, reader.checksums), is_repeatable)
                _refuse_noise_in_the_order(trial, reader)
        except Mismatched:
            self._shortcut, self._takes_shortcuts = None, self._takes_shortcuts and shortcut is None
            raise
        reader.checksums, self._shortcut = goal.checksums, None
        return reader, trial

    def load(self, carried: Carried, *, lasts: bool = False, probes: bool = False) -> bool:
        """Give a new process the generators and values. Returns False if the stream has more state than that.

        What it sets on first use is its own, such as the id of the process that has built a client. If that `lasts`,
        because no trial will undo it, later loads leave it alone too. With `probes`, it looks for those in any case.
        """
        own, missing = set(self._own), set[str]()
        if (once := _changed_once(carried) - own) or probes or self._holdings.lacking(carried):
            first_uses, missing = self._make_first_uses(once, carried)
            own |= first_uses
        self._own = own if lasts else self._own
        if uncarried(carried, How.REPEATEDLY):  # A flag or a container may then stand for data that is missing here.
            numbers = {path: it for path, it in carried.values.items() if type(it) in (int, float)}
            carried = carried._replace(values=numbers)
        self._holdings.load(carried, lambda pattern: pattern not in own)
        return not missing

    def load_the_rest(self, carried: Carried, *, has_made_all: bool) -> None:
        """After a replay, which may have made all the first uses."""
        own = _changed_once(carried) if has_made_all else self._own
        self._holdings.load(carried, lambda pattern: pattern not in own, resets=False)

    def _without_sizes(self, carried: Carried) -> Carried:
        """A number beside a container may be its size, or a key in it."""
        lacking = (it for it, how in carried.changed.items() if how & How.UNCARRIED)
        owners = {it.rpartition(".")[0] for it in lacking if isinstance(self._holdings.view.value_at(it), Collection)}
        values = {path: it for path, it in carried.values.items() if path.rpartition(".")[0] not in owners}
        changed = {it: how for it, how in carried.changed.items() if it in values or it not in carried.values}
        return carried._replace(values=values, changed=changed)

    def _make_first_uses(self, once: set[str], carried: Carried) -> tuple[set[str], set[str]]:
        """Open the stream twice. Returns what only the first time changes, which stays, and the state that is missing.

        A first use does not stay if such state lies in it: these samples have moved that, which could pass a check.
        """
        self._holdings.note(by_fetching=False)
        before, first = Snapshot(self._holdings.all_places()), self._changed_by_a_sample()
        between, second = Snapshot(self._holdings.all_places()), self._changed_by_a_sample()
        # What an object has undergone in the batch that built it, the earlier process has not seen.
        unseen = {it for it in second - carried.changed.keys() if INTO_A_CACHE in it or lies_in(it, first - {it})}
        missing = unseen | {it for it in second if carried.changed.get(it, 0) & How.UNCARRIED}
        missing |= self._holdings.lacking(carried)
        lasting = (first - second) & {*once, *uncarried(carried, How.USED_UP)}
        own = {it for it in lasting if not any(lies_in(part, [it]) for part in missing)}
        self.made_anew |= {pattern_of(it.path) for it in between.changes() if it.key is not None and attaches(it)}
        with self._holdings.unnoted():
            between.restore()
            before.undo(change for change in before.changes() if pattern_of(change.path) not in own)
        return own, missing

    def _watch(self, trial: Trial) -> contextlib.AbstractContextManager[Callable[[], bool]]:
        return check.watch_control(
            trial, self._retrier.surroundings, is_thrown_away=self._in_worker and self._retrier.can_replace()
        )

    def _open(self, way: Way, goal: StreamProgress, shortcut: StreamSnapshot | None) -> StreamReader:
        kept = self._snapshots
        if way is Way.UNCHECKED:
            snapshot = kept.to_trust(self._source.batch_size or 1)
        else:
            snapshot = shortcut or (kept.to_check_from(self._rng_jumps.known_from) if way is Way.SAVED else kept.start)
        if snapshot is not kept.start:
            self.load(_within_the_epoch(snapshot, kept))
        elif way is Way.FEWER_VALUES:
            self.load(self._without_sizes(snapshot.point.carried))
        load = snapshot.samples > 0 or self._start_needs_load() != (way is Way.OTHER_START)
        self.reader = None
        try:
            self.reader = StreamReader(self._source, snapshot, load=load, version=goal.checksum_version)
        except Exception as error:
            if isinstance(error, Failure) or way is Way.UNCHECKED or self._retrier.policy.is_retryable(error):
                raise
            raise Mismatched(Mismatch(error=pack_error(error))) from None
        return self.reader

    def _start_needs_load(self) -> bool:
        """A state from before `__iter__` ran may be the end of the pass before, and would leave this epoch empty.

        So it is loaded unless the stream starts over by itself each time.
        """
        start = self._snapshots.start
        if state_checksum(start.point.saved) in (0, state_checksum(self._dataset_state.save(quietly=True))):
            return False
        before, states = Snapshot(Places.of(self._holdings.walk(), deep=True), random_state.save()), set[int]()
        try:
            for _ in range(2):
                self._holdings.load(start.point.carried, lambda pattern: False)
                reader = StreamReader(self._source, start, load=False)
                states.add(
                    state_checksum(reader.save()) if next(reader.iterator, reader) is not reader else len(states)
                )
        finally:
            before.restore()
        return len(states) > 1

    def _replay(
        self, reader: StreamReader, trial: Trial, goal: StreamProgress, is_repeatable: Callable[[], bool]
    ) -> Trial:
        count, began = (goal.batches - reader.batches) * (self._source.batch_size or 1), time.monotonic()
        is_checked, has_loaded = trial.way is not Way.UNCHECKED, reader.samples > 0
        # A shortcut is a load, and is put to the test by all that follows it. So the first must come early.
        self._shortcut = self._shortcut or (
            self._snapshots.previous and self._snapshots.to_check_from(self._rng_jumps.known_from)
        )
        for _ in replayed_batches(goal.batches - reader.batches, self._retrier.report):
            if count >= _LONG_REPLAY or time.monotonic() - began > _SLOW_REPLAY:
                self._retrier.report(_replay_advice(count, has_state=self._snapshots.latest is not None))
                count, began = 0, float("inf")
            self._rng_jumps.apply(reader)
            outcome = reader.read_batch(is_replay=True)
            if outcome is None and is_checked:
                raise Mismatched(Mismatch(noise=trial.noise))
            if outcome is None:
                break
            if reader.batches == 1 < goal.batches and is_checked:  # This spares a long replay that cannot pass.
                error = pack_error(outcome) if isinstance(outcome, Exception) else None
                trial = check.compare(
                    trial, goal.first_checksums, Mismatch(1, reader.checksums, error=error), is_repeatable
                )
                if trial.noise >= reader.checksums.keys():
                    raise Mismatched(Mismatch(is_unrepeatable=True))
            if has_loaded and is_checked and reader.batches < goal.batches:
                self._shortcut = reader.snapshot(random_state.save()) or self._shortcut
        return trial

    def _changed_by_a_sample(self) -> set[str]:
        try:
            with random_state.preserved():
                if self._source.first_rng:  # What it draws on first use is then what the first worker drew.
                    random_state.restore(self._source.first_rng)
                next(iter(self._dataset_state.dataset), None)
        except Exception as error:
            if isinstance(error, Failure) or self._retrier.policy.is_retryable(error):
                raise
        return set(self._holdings.note(by_fetching=True))


def _changed_once(carried: Carried) -> set[str]:
    return {pattern for pattern, how in carried.changed.items() if not how & How.REPEATEDLY}


def _within_the_epoch(snapshot: StreamSnapshot, kept: Snapshots) -> Carried:
    """A value that has stood still since `snapshot` is left as at the start: opening the stream may advance it."""
    carried, at_start = snapshot.point.carried, kept.start.point.carried
    other = next((it for it in (kept.latest, kept.older) if it and it.batches != snapshot.batches), snapshot)
    moving = {path: it for path, it in carried.values.items() if other.point.carried.values.get(path) != it}
    changed = {pattern: how if how & How.REPEATEDLY else How.REPEATEDLY for pattern, how in carried.changed.items()}
    return carried._replace(values={**at_start.values, **moving}, changed={**changed, **at_start.changed})


def _refuse_noise_in_the_order(trial: Trial, reader: StreamReader) -> None:
    """A shuffle with no seed looks like noise too. So labels, keys and tokens are none, and must tell batches apart."""
    if trial.noise and not (reader.telling_fields - trial.noise and all(it.endswith(FLOATS) for it in trial.noise)):
        raise Mismatched(Mismatch(is_unrepeatable=True))


def _replay_advice(count: int, *, has_state: bool) -> Advice:
    cost = f"a stream is being replayed to find its place: about {count} samples are read again and dropped"
    return Advice(
        "replay", f"{cost}, which takes as long as they first did. {check.stream_remedy(has_state=has_state)}"
    )
