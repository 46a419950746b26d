"""Rung 2: do failed work again in the same process, and look for any sign that its result is not the right one.

Each retry undoes the failed attempt with the snapshot, and is watched. If it changes something that the snapshot does
not cover, or uses something that cannot be seen into, the work is done once more: that must change nothing further, and
must give the same data. `ladder` says what follows from each finding.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from resilient_loader import random_state
from resilient_loader.checksum import Checksums, checksum_of, differences
from resilient_loader.recovery import ladder, out_of_reach
from resilient_loader.recovery.effects.leftovers import Leftovers, paths_in_frames, without_bytecode
from resilient_loader.recovery.effects.second_try import SecondTry
from resilient_loader.recovery.effects.tracker import EffectTracker, NeedsNewWorker
from resilient_loader.recovery.holdings import Holdings
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.ladder import Finding, Step, Trust
from resilient_loader.recovery.out_of_reach import OutOfReach
from resilient_loader.recovery.own_failures import PlainRetry, may_count_failures
from resilient_loader.recovery.places import Change
from resilient_loader.recovery.snapshot import Snapshot, drop, redo
from resilient_loader.recovery.values import CacheEntries, FilePosition, RandomGenerator, Shared
from resilient_loader.resources.named_code import is_followed
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.retry.policy import Failure, Fatal
from resilient_loader.retry.transient import is_file_system_fault
from resilient_loader.transport.status import POSITION, has_read_a_file, has_used_network

T = TypeVar("T")


@dataclass
class Surroundings:
    """What all the retries of one process share."""

    holdings: Holdings
    effects: EffectTracker
    is_retryable: Callable[[BaseException], bool]
    can_replace: Callable[[], bool]
    verifies: bool
    quiet: Trust = field(default_factory=Trust)  # the errors whose retries have changed nothing out of reach


class Origin(NamedTuple):
    """The state that a piece of work began from."""

    snapshot: Snapshot | None = None  # None among other threads, whose changes must not be undone
    catch_up: Callable[[], object] | None = None  # If the snapshot is older, this does the work in between again.
    alone: Callable[[], contextlib.AbstractContextManager[Any]] | None = None  # This keeps those threads out.


def signature_of(error: BaseException) -> int | None:
    """The same for all network errors at one place in the dataset's code. None for a fault of a file system."""
    frames = traceback.walk_tb(error.__traceback__)
    path = [(frame.f_code.co_filename, line) for frame, line in frames if is_followed(frame.f_globals.get("__name__"))]
    # An error that is raised a second time keeps its earlier frames.
    return None if is_file_system_fault(error) else checksum_of(list(dict.fromkeys(path)))


class Redo(Generic[T]):
    """The further attempts at one piece of work. Tell it of the first failure at once, before any hook runs.

    `checksums` takes a result. It is None if the work compares its own data with what was delivered, as a stream does.
    """

    def __init__(self, around: Surroundings, origin: Origin, checksums: Callable[[T], Checksums] | None) -> None:
        self._around, self._effects, self._row = around, around.effects, around.effects.row()
        self._before, self._catch_up, self._alone = origin
        self._checksums = checksums if around.verifies else None
        self._error: BaseException | None = None
        self._failed_at: tuple[int | None, int] | None = None  # that error's signature, and its sample's position
        self._changes: list[Change] = []  # by the latest attempt
        self._after: Snapshot | None = None  # that attempt
        self._has_used_network = self._has_read = self._has_changed_shared = self._has_retried = False
        self._left: list[str] = []  # the paths of what may not have been undone
        self._readers: set[tuple[str, int]] = set()  # that were held when a read failed
        self._plain: PlainRetry | None = None
        self.leftovers: list[Leftovers] = []  # that have yet to be judged
        self.signature: int | None = None
        self.finding = Finding.NOTHING

    @property
    def plain(self) -> PlainRetry | None:
        """Set if the dataset seems to cause its own failures."""
        return self._plain

    def note_failure(self, error: BaseException) -> Redo[T]:
        self._error, self.signature, before = error, signature_of(error), self._before
        self._failed_at = self.signature, self._row[POSITION]
        self._note_changes()
        self._has_changed_shared |= any(type(change.place) is Shared for change in self._changes)
        if self._around.verifies:
            left = self._effects.files.so_far(self._row)
            left = without_bytecode(left, imported=before.modules if before else len(sys.modules))
            self.leftovers.append(Leftovers(left, paths_in_frames(error)))
            self._has_used_network |= has_used_network(self._row) and not left.has_finished_a_file
            self._readers = out_of_reach.readers_at_fault(self._around.holdings.walk, error)
            has_moved_in_a_file = any(type(change.place) is FilePosition for change in self._changes)
            self._has_read |= has_read_a_file(self._row) or has_moved_in_a_file or bool(self._readers)
        return self

    def _note_changes(self) -> None:
        if self._before is not None:
            self._after = Snapshot(self._before.places)
            self._changes = self._before.changes(self._after)

    def attempt(self, work: Callable[[], T]) -> T:
        """Raises what `work` does, or `Fatal`, or `NeedsNewWorker`."""
        self._has_retried = True
        if self._plain is not None:
            return self._attempt_plainly(work, self._plain)
        if any(each.has_unnamed_file for each in self.leftovers):
            self._act_on(Finding.UNNAMED_FILE)
        if self._readers and self._error:  # A hook may have replaced them.
            for path, _ in sorted(
                self._readers & out_of_reach.readers_at_fault(self._around.holdings.walk, self._error)
            ):
                self._act_on(Finding.READ_FAILED, path)
        for change in self._undo():
            self._left.append(change.path)
            if not change.place.is_only_watched and self._checksums:
                self._act_on(Finding.CANNOT_UNDO, change.path)
        rest = self._watch_the_rest()
        try:
            result, tried = self._run(work, may_go_plain=True)
        except Exception:
            if self._plain is None:
                raise
            return self._attempt_plainly(work, self._plain)
        if self._checksums:
            self._look_for_signs(work, result, tried, rest)
        return result

    def give_up(self, work: Callable[[], T]) -> None:
        """Undo the failed attempt, so that other work can go on. What it has drawn or taken stays its own."""
        if not self._has_retried and any(each.has_broken_file for each in self.leftovers):
            self._undo()
            try:
                self._run(work)  # This shows whether the dataset would use such a file.
            except Failure:
                raise
            except Exception:
                pass
            else:
                self._changes = self._before.changes() if self._before else []
        kept = [change for change in self._changes if not change.place.is_edited]
        self._undo()
        redo(kept)

    def _undo(self) -> list[Change]:
        """Returns the changes that stay. What a hook has set since the failure stays too."""
        if (before := self._before) is None or self._after is None:
            return []
        by_hooks = {it[:2] for it in self._after.changes() if type(it.place) is not RandomGenerator}
        changes = [change for change in self._changes if change[:2] not in by_hooks]
        self._left += [change.path for change in self._changes if change.key is None and change[:2] in by_hooks]
        left, rng = before.undo(changes), before.rng
        cached = [change for change in changes if type(change.place) is CacheEntries and self._around.verifies]
        may_have_done_more = cached and (len(cached) < len(changes) or rng is None or random_state.moved_since(rng))
        if rng is not None:
            random_state.rewind(rng)
        if may_have_done_more:
            self._redo_cached_calls(cached)
        places = _with_new_objects(before.places, self._around.holdings.walk()) if by_hooks else before.places
        if self._catch_up is not None:
            self._catch_up()
            self._catch_up, rng, places = None, random_state.save(), Places.of(self._around.holdings.walk())
        self._before = self._after = Snapshot(places, rng)
        self._changes = []
        return left

    def _redo_cached_calls(self, cached: list[Change]) -> None:
        """An entry stays in its `lru_cache`, so what its call has changed must too. A draw cannot keep its place."""
        for change in cached:
            assert type(change.place) is CacheEntries
            draws = self._around.holdings.draws()
            try:
                change.place.compute_again(since=change.old)
            except Exception as error:
                if isinstance(error, Failure) or self._around.is_retryable(error):
                    raise  # Any other is from a call that works only once, as `lmdb.open` does.
            if not draws.has_same_draws(self._around.holdings.draws()):
                self._act_on(Finding.CANNOT_UNDO, f"the cache of {change.path}")

    def _run(self, work: Callable[[], T], *, may_go_plain: bool = False) -> tuple[T, SecondTry]:
        """One watched try. The files that earlier ones have left are judged by it."""
        self._effects.files.set_aside(self._row)
        self._effects.files.mark(self._row)
        written = self._effects.files.unnamed_bytes()
        try:
            with self._effects.watch(self.leftovers) as tried:
                result = work()
        except Failure:
            raise
        except Exception as error:
            self._judge_files(None)
            earlier = self._failed_at
            self.note_failure(error)
            may_go_plain &= earlier == self._failed_at and self._around.verifies
            if may_go_plain and self._before and self._around.is_retryable(error):
                is_self_made = may_count_failures(error, tried, self._before, self._changes)
                if is_self_made and not self._effects.channels.channels:
                    self._plain = PlainRetry(self._before, self._changes, tried, self._around.is_retryable)
            raise
        self._judge_files(self._effects.files.unnamed_bytes() - written)
        self._effects.files.forget_set_aside(self._row)
        return result, tried

    def _attempt_plainly(self, work: Callable[[], T], plain: PlainRetry) -> T:
        error = self._error
        assert error is not None
        plain.prepare()
        try:
            result, tried = self._run(work)
        except Exception as failure:
            if isinstance(failure, Failure) or self._around.is_retryable(failure):
                raise
        else:
            if plain.has_done_the_same(tried):
                result = plain.with_fewest_changes(work, result, leaves_an_iterator=self._checksums is None)
                if plain.is_needed:
                    self.finding = Finding.COUNTS_ITS_FAILURES
                    return result
                self._plain = self._failed_at = None  # Those runs are undone and checked, as failed ones are.
                self._note_changes()
                return self.attempt(work)
        self._plain = None
        self.note_failure(error)
        raise error

    def _judge_files(self, written: int | None) -> None:
        """`written` is None if the try has failed."""
        verdicts = [each.verdict(written) for each in self.leftovers]
        self.leftovers = [each.once_more() for each in self.leftovers if each and written is None]
        if verdict := next(filter(None, verdicts), None):
            self._act_on(*verdict)

    def _watch_the_rest(self) -> OutOfReach | None:
        if self._checksums is None or self.signature in self._around.quiet:
            return None
        rest = OutOfReach(self._around.holdings.walk(), self._before)
        if self._before and self._error and (shard := rest.shard_at_fault(self._error)):
            self._act_on(Finding.CANNOT_UNDO, shard)
        return rest

    def _look_for_signs(self, work: Callable[[], T], result: T, tried: SecondTry, rest: OutOfReach | None) -> None:
        assert self._checksums is not None
        if self._has_used_network and not tried.has_used_network:
            self._act_on(Finding.SKIPPED_FOR_SHARED if self._around.holdings.view.shared else Finding.SKIPPED_NETWORK)
        if self._has_read and self._around.holdings.view.shared and not (tried.has_read or tried.has_used_network):
            self._act_on(Finding.SKIPPED_FOR_SHARED)
        if (
            self._has_changed_shared
            and self._before
            and Shared not in (type(it.place) for it in self._before.changes())
        ):
            self._act_on(Finding.SKIPPED_FOR_SHARED)
        changed, unseen = rest.changed() if rest else [], self._what_may_change_unseen(tried, rest)
        if self._alone is None and (changed or unseen):
            self._do_once_more(work, self._checksums(result), self._before, unseen, changed)
        elif self._alone and rest and (changed or unseen):
            with self._alone():  # The changes may have been other threads', so two more tries are compared.
                draws, changed = self._around.holdings.draws(), []
                try:
                    self._do_once_more(work, self._checksums(work()), draws, unseen, [])
                finally:
                    draws.restore()
        if rest:
            self._around.quiet.add(self.signature, agreed=not changed)

    def _what_may_change_unseen(self, tried: SecondTry, rest: OutOfReach | None) -> str:
        changes = self._before.changes() if self._before else []
        names = self._left + [it.path for it in changes if type(it.place) is Shared]
        names += [it.path for it in (rest or self._around.holdings.view.places).opaque]
        names += ["the dataset"] * (rest is not None and not rest.is_whole)
        if not self._effects.channels.has_taken():  # Otherwise it is known that the failed attempt has taken nothing.
            names += ["a server or a program"] * (not tried.is_repeatable or self._around.holdings.view.shares)
        return next(iter(names), "")

    def _do_once_more(
        self, work: Callable[[], T], expected: Checksums, before: Snapshot | None, unseen: str, touched: list[str]
    ) -> None:
        """This leaves the dataset as it finds it, as far as `before` covers it.

        The retry has `touched` some things out of reach. It may have found them as the failed attempt left them, which
        shows if it differs from two later tries in a field on which those agree.
        """
        assert self._checksums is not None
        kept, rng = before.changes() if before else [], random_state.save()
        if before:
            before.restore(sparing=kept)
        rest = OutOfReach(self._around.holdings.walk(), before)
        try:
            differs = (second := self._checksums(self._run(work)[0])) != expected
            if differs and touched and before and not (unseen or rest.changed()):
                before.restore(sparing=kept)
                noise = differences(second, self._checksums(self._run(work)[0]))
                unseen = touched[0] if differences(second, expected) - noise else ""
        except Exception as error:
            if isinstance(error, Failure) or self._around.is_retryable(error):
                for change in kept:
                    drop(change)
                raise
            differs, unseen = True, unseen or "the dataset"
        if (changed := rest.changed()) and (differs or not self._alone):  # Among threads, counters are not put back.
            self._act_on(Finding.KEEPS_CHANGING, changed[0])
        if differs and unseen:
            self._act_on(Finding.OTHER_SAMPLE, unseen)
        if before:
            before.go_to(kept, rng)

    def _act_on(self, finding: Finding, name: str = "") -> None:
        step = ladder.step_for(finding, can_replace=self._around.can_replace())
        if step is Step.NEW_WORKER and self._error:
            raise NeedsNewWorker(self._error, finding, name, self._effects.stamp())
        if step is Step.RAISE:
            raise Fatal(self._effects.refusal(finding, name, self._error))


def _with_new_objects(old: Places, graph: ObjectGraph) -> Places:
    """After a hook. A generator that it has built again goes on where the one in its place was."""
    new, generators = Places.of(graph), {it.path: it for it in old.all if type(it) is RandomGenerator}
    for place in new.all:
        if (was := generators.get(place.path)) and type(was.get()) is type(place.get()):
            place.write(None, was.read())
    return new
