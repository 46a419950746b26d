"""Follow what fetching changes in the user's objects, and give another process the part that can be carried.

That part is the generators, and the plain values: numbers, positions, and small containers and arrays of them. Only
what has changed is saved, under its attribute path. The rest is the script's to set, and a new worker gets it from its
own set-up.
"""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from resilient_loader import random_state
from resilient_loader.checksum import checksum_of
from resilient_loader.random_state import GlobalRngState
from resilient_loader.recovery import plain
from resilient_loader.recovery.change_kinds import How, attaches, detaches, fills, pattern_of, uncarried
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.places import ABSENT, Change, Items
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.recovery.values import Array, CacheEntries, Numbers, OtherIterator, RandomGenerator, Shared
from resilient_loader.recovery.view import NUMBERS, View
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.transport.worker_state import Carried

_FEW = 64  # places. If reading them has taken long, the machine was busy.
_FREE_WALKS = 4  # after a new object has been attached; later ones must be paid for by the time that has passed
_SHARE = 0.03  # of the time, at most, goes into walks, and as much into snapshots that could be spared
_CHEAP_NOTE = 200e-6  # seconds
_ORDINAL = re.compile(r"#\d+")
_NO_STATE = How.REPEATEDLY  # for what comes and goes: it is no first use, and no other process misses it
_GOES_ON = How.REPEATEDLY | How.UNCARRIED | How.ALTERED | How.USED_UP  # for an iterator that cannot be watched
_UNSET = object()  # the first value of an attribute that did not exist


class Holdings:
    """The user's objects in one process. Only one thread may use this at a time.

        holdings.note(by_fetching=True)  # after a batch
        carried = holdings.save()

    Without workers one of these serves all epochs. Between them it holds none of the objects.
    """

    def __init__(self, walk: Callable[[], ObjectGraph]) -> None:
        self.walk = walk
        self.changed: dict[str, How] = {}  # by pattern
        self.cost = self._latest_cost = 0.0  # the seconds that a `note` takes
        self._values: dict[str, Any] = {}  # the paths of the carried values, each with its first value if that is plain
        self._generators: dict[str, Any] = {}  # likewise
        self._settings: dict[str, None] = {}
        self._numbers_at_end: dict[str, Any] = {}
        self._noted: dict[str, bool] = {}
        self._saved = Carried()
        self._view: View | None = None
        self._walks, self._next_walk, self._next_note = 0, 0.0, 0.0

    @property
    def view(self) -> View:
        return self._view or self.begin(self.walk())

    def begin(self, graph: ObjectGraph) -> View:
        """Take the objects as they are now for the starting point. `graph` must show them as they are now."""
        self._view = view = View(graph)
        numbers, self._numbers_at_end = self._numbers_at_end, {}
        self._settings |= {path: None for path, number in numbers.items() if view.value_at(path) != number}
        return view

    def end(self, *, follows_script: bool = False) -> None:
        """Let go of the objects. With `follows_script`, the next `begin` sees which numbers the script has changed."""
        if self._view and follows_script:
            self._numbers_at_end = dict(self._view.numbers())
        self._view = None

    @contextlib.contextmanager
    def looked_at(self) -> Iterator[None]:
        """Between batches or between epochs, after the script has run."""
        was_open = self._view is not None
        self.note(by_fetching=False)
        try:
            yield
        finally:
            if not was_open:
                self.end(follows_script=True)

    def snapshot(self, rng: GlobalRngState | None = None, *, seconds: float = 0.0) -> Snapshot:
        """Before work that takes `seconds`. Of a large graph, quick work gets the nearest places and the busiest."""
        view = self.view
        return Snapshot(view.places if self.cost <= _SHARE * seconds else view.near, rng)

    def all_places(self) -> Places:
        """As of the latest `note`, whatever a walk costs. Two trials must not differ by when the last one was made."""
        if self.view.is_stale:
            self._walk_again()
        return self.view.places

    def draws(self) -> Snapshot:
        """A snapshot of the generators alone."""
        return Snapshot(self.view.only_generators, random_state.save())

    def shared_checksum(self) -> int:
        shared = self.view.shared
        return checksum_of([place.read() for place in shared]) if shared else 0

    @property
    def may_skip_note(self) -> bool:
        """Whether one after this batch would show beside it."""
        return self.cost > _CHEAP_NOTE and len(self.view.places) > _FEW and not self.is_note_due

    @property
    def is_note_due(self) -> bool:
        return time.perf_counter() >= self._next_note

    @contextlib.contextmanager
    def unnoted(self) -> Iterator[None]:
        """For the loader's own changes, which are neither fetching's nor the script's."""
        self.note_within_batch()
        try:
            yield
        finally:
            view, now = self.view, Snapshot(self.view.places)
            changes, view.baseline = view.baseline.changes(now), now
            view.is_stale = view.is_stale or any(map(attaches, changes)) or any(map(detaches, changes))

    def undoer(self) -> Callable[[], None]:
        """What puts all the objects back as they are now, and forgets what has been noted since."""
        before = Snapshot(Places.of(self.walk(), deep=True))
        books = dict(self.changed), dict(self._values), dict(self._generators)

        def undo() -> None:
            with self.unnoted():
                before.restore()
            self.changed, self._values, self._generators = map(dict, books)
            self._noted = {}

        return undo

    def note_within_batch(self) -> None:
        """So that the next snapshot covers what the samples have built. The next `note` returns these changes too."""
        self._noted = self.note(by_fetching=True)

    def note(self, *, by_fetching: bool) -> dict[str, bool]:
        """Take in the changes since the last note. Returns their patterns, each with whether it is a first use."""
        view, began = self.view, time.perf_counter()
        now = Snapshot(view.places)
        changes, view.baseline = view.baseline.changes(now), now
        noted, self._noted = self._noted, {}
        for change in changes:
            if by_fetching:
                self._note_fetched(change, noted)
            elif type(change.new) in NUMBERS and change.key is not None:
                self._settings[view.path_of(change)] = None
            view.is_stale = view.is_stale or attaches(change)
        ended = time.perf_counter()
        # The lesser of two, since the thread may have lost its core. Asking for its own time would invite that.
        self.cost, self._latest_cost = min(ended - began, self._latest_cost), ended - began
        self._next_note = ended + self.cost / (_SHARE if noted else _SHARE / 3)
        if view.is_stale:
            self._walk_again(if_due=True)
        elif noted:
            view.note_busy(changes)
        return noted

    def _note_fetched(self, change: Change, noted: dict[str, bool]) -> None:
        view, place = self.view, change.place
        if type(place) is RandomGenerator:
            self._generators.setdefault(view.generator_paths[place], change.old)
            return
        if type(place) is Shared:
            return
        pattern = pattern_of(path := view.path_of(change))
        if type(place) is CacheEntries:  # Another process has to make the entries, which may be changed later.
            if pattern not in self.changed or not change.old[0]:
                self.changed[pattern], noted[pattern] = How.UNCARRIED, True
            elif change.new[0] <= change.old[0]:  # It evicts, so its first entries are no first use.
                self.changed[pattern] = _NO_STATE
            return
        if type(place) is Numbers or place.is_cached:
            self._note_hidden(change, _ORDINAL.sub("", pattern), noted)
            return
        how, only_fills = self.changed.get(pattern, How.ONCE), fills(change)
        # The script may have emptied it since, as `set_epoch` does to ask for a new draw.
        is_first = noted.get(
            pattern, pattern not in self.changed or (only_fills and change.old is None and path == pattern)
        )
        how |= (How.ONCE if is_first else How.REPEATEDLY) | (How.ONCE if only_fills else How.ALTERED)
        how |= How.USED_UP if type(place) is OtherIterator else How.ONCE
        if not how & How.UNCARRIED and (path in self._values or _frozen(place.value(change.key)) is not ABSENT):
            self._values.setdefault(path, _first_value(change))
        else:
            how |= How.UNCARRIED
        self.changed[pattern], noted[pattern] = how, is_first

    def _note_hidden(self, change: Change, pattern: str, noted: dict[str, bool]) -> None:
        """No other process can be given this. An edit may be state, and so may a number, unless it is set back too."""
        is_number = type(change.old) is type(change.new) is int
        if is_number and change.new < change.old:
            self.changed[pattern] = _NO_STATE
        elif is_number or (type(change.place) in (Array, Items) and not fills(change)):
            self.changed.setdefault(pattern, How.UNCARRIED)
            noted[pattern] = False

    def _walk_again(self, *, if_due: bool = False) -> None:
        """A generator or an iterator that fetching has built counts as changed."""
        if if_due and self._walks >= _FREE_WALKS and time.perf_counter() < self._next_walk:
            return
        began, old = time.thread_time(), self.view
        self._view = view = View(self.walk(), earlier=old)
        known = {place.address for place in old.generator_paths}
        for place, path in view.generator_paths.items():
            if place.address not in known:
                self._generators.setdefault(path, ABSENT)
        self._note_iterators(view, {place.address for place in old.places.with_values})
        self._walks, self._next_walk = self._walks + 1, time.perf_counter() + (time.thread_time() - began) / _SHARE

    def _note_iterators(self, view: View, known: Container[int]) -> None:
        """The batch that has opened one has also advanced it."""
        self.changed |= dict.fromkeys(map(pattern_of, view.unfollowed), _GOES_ON)
        for path, place in view.iterators().items():
            if place.address in known or place.is_cached or place.is_global:
                continue
            if is_carried := place.value(None) is not ABSENT:
                self._values.setdefault(path, ABSENT)
            how = How.ONCE if is_carried else How.UNCARRIED | How.USED_UP
            self.changed[pattern_of(path)] = self.changed.get(pattern_of(path), How.ONCE) | how

    def save(self) -> Carried:
        """As of the latest `note`. While nothing changes, this returns the same object."""
        view = self.view
        values = {}
        for path in list(self._values):
            if (frozen := _frozen(view.value_at(path))) is ABSENT:  # It has grown too large, or is an object now.
                self.changed[pattern_of(path)] |= How.UNCARRIED
                del self._values[path]
            else:
                values[path] = frozen
        generators = {path: view.generators[path].read() for path in self._generators if path in view.generators}
        settings = {path: number for path in self._settings if type(number := view.value_at(path)) in NUMBERS}
        changed = {pattern: int(how) for pattern, how in self.changed.items()}
        carried = Carried(generators, values, settings, changed, view.is_whole and not view.is_stale)
        self._saved = self._saved if carried == self._saved else carried
        return self._saved

    def load(self, carried: Carried, takes: Callable[[str], bool] = lambda _: True, *, resets: bool = True) -> None:
        """Set the generators, and the values whose patterns `takes` accepts. It `resets` what `carried` lacks."""
        self.note(by_fetching=True)
        self.all_places()
        with self.unnoted():
            self._load(carried, takes, resets=resets)

    def _load(self, carried: Carried, takes: Callable[[str], bool], *, resets: bool) -> None:
        view = self.view
        for path, frozen in sorted({**(self._values if resets else {}), **carried.values}.items()):
            is_unknown = frozen is ABSENT or (path in carried.changed and path not in carried.values)
            if not is_unknown and takes(pattern := pattern_of(path)):
                first = _first(view.value_at(path))
                if view.load_at(path, ABSENT if frozen is _UNSET else plain.thaw(frozen)):
                    self._values.setdefault(path, first)
                    self.changed.setdefault(pattern, How.ONCE)
        for path, state in {**(self._generators if resets else {}), **carried.generators}.items():
            if state is not ABSENT and (place := view.generator_at(path)):
                self._generators.setdefault(view.generator_paths[place], place.read())
                with contextlib.suppress(Exception):  # It is of another kind now, which a check will show.
                    place.write(None, state)

    def lacking(self, carried: Carried) -> set[str]:
        """The patterns of the generators, values and iterators that a first use has yet to build."""
        paths = [path for path in carried.generators if not self.view.generator_at(path)]
        paths += [path for path in carried.values if not self.view.has_place(path)]
        iterators = set(uncarried(carried, How.USED_UP))
        return {*map(pattern_of, paths), *(iterators and iterators - self.view.iterator_patterns())}

    def adopt(self, carried: Carried) -> None:
        """After a restore: what the earlier process has seen counts, and what the trials have changed does not."""
        self.note(by_fetching=True)
        once = {pattern: how & ~How.REPEATEDLY for pattern, how in self.changed.items()}
        self.changed.update({**once, **{pattern: How(how) for pattern, how in carried.changed.items()}})
        self._settings |= dict.fromkeys(carried.settings)
        self._values |= {path: ABSENT for path in carried.values if path not in self._values}
        self._values = {path: first for path, first in self._values.items() if pattern_of(path) in self.changed}

    @contextlib.contextmanager
    def as_the_script_had_set(self, carried: Carried) -> Iterator[None]:
        """Give the dataset the settings under which an earlier batch was fetched, such as its epoch."""
        now = {path: self.view.value_at(path) for path in carried.settings.keys() - carried.values.keys()}
        now = {path: number for path, number in now.items() if type(number) in NUMBERS or number is ABSENT}
        try:
            self._set({path: carried.settings[path] for path in now})
            yield
        finally:
            self._set(now)

    def _set(self, numbers: Mapping[str, Any]) -> None:
        with self.unnoted():
            for path, number in numbers.items():
                self.view.load_at(path, number)


def _frozen(value: Any) -> Any:
    try:
        return plain.freeze(value)
    except (plain.NotPlain, RuntimeError):  # Another thread may be changing it.
        return ABSENT


def _first_value(change: Change) -> Any:
    return _first(change.place.rebuilt(change.old) if type(change.place) is Items else change.old)


def _first(value: Any) -> Any:
    return _UNSET if value is ABSENT else _frozen(value)
