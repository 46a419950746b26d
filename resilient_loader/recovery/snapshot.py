"""The one snapshot: shallow copies of all that a walk has found, and the states of the generators.

before = Snapshot(Places.of(graph), random_state.save())
...
before.restore()
"""

from __future__ import annotations

import contextlib
import operator
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from resilient_loader import random_state
from resilient_loader.random_state import GlobalRngState
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.places import ABSENT, CannotWrite, Change, Place
from resilient_loader.resources.edges import package_of


class Snapshot:
    """Some places at one moment. `rng` has the global generators, if those are to be put back too."""

    __slots__ = ("_copies", "_values", "modules", "places", "rng")

    def __init__(self, places: Places, rng: GlobalRngState | None = None) -> None:
        self.places, self.rng, self.modules = places, rng, len(sys.modules)
        of_objects, of_values = places.readers
        self._copies, self._values = [read() for read in of_objects], [read() for read in of_values]

    def with_rng(self, rng: GlobalRngState) -> Snapshot:
        other = object.__new__(Snapshot)
        other.places, other.modules, other._copies, other._values = (
            self.places,
            self.modules,
            self._copies,
            self._values,
        )
        other.rng = rng
        return other

    def changes(self, later: Snapshot | None = None) -> list[Change]:
        """What has changed since. `later` must be of the same places, and have been taken just now."""
        later, changes = later or Snapshot(self.places), list[Change]()
        if any(map(operator.is_not, self._copies, later._copies)):
            changes += _changes(self.places.with_objects, self._copies, later._copies)
        if self._values != later._values:
            changes += _changes(self.places.with_values, self._values, later._values)
        return changes

    def not_made_again(self, changes: Sequence[Change]) -> list[Change]:
        """Those of some earlier changes whose places are now as this snapshot found them."""
        present = {(it.place.address, it.key) for it in self.changes()} if changes else set()
        return [it for it in changes if (it.place.address, it.key) not in present]

    def has_same_draws(self, other: Snapshot) -> bool:
        assert self.rng and other.rng
        return self.rng.has_same_draws(other.rng) and (self.places is not other.places or self._values == other._values)

    def restore(self, *, sparing: Iterable[Change] = ()) -> list[Change]:
        """Returns the changes that stay. `sparing` has those that may be made again."""
        if self.rng is not None:
            random_state.rewind(self.rng)
        return self.undo(self.changes(), sparing=sparing)

    def go_to(self, changes: Sequence[Change], rng: GlobalRngState, *, sparing: Iterable[Change] = ()) -> None:
        """To a later state, which had these changes and these global generators."""
        self.undo(self.changes(), sparing=[*changes, *sparing])
        redo(changes)
        random_state.rewind(rng)

    def undo(self, changes: Iterable[Change], *, sparing: Iterable[Change] = ()) -> list[Change]:
        """Returns those that stay. An import cannot be undone, so neither is what it may have registered."""
        imported = set(map(package_of, list(sys.modules)[self.modules :])) if len(sys.modules) > self.modules else ()
        left, spared = [], {id(change.live) for change in sparing}
        for change in changes:
            if not (change.place.is_global and package_of(change.path) in imported):
                try:
                    change.undo()
                except CannotWrite:
                    left.append(change)
                if id(change.live) not in spared:
                    drop(change)
        return left


def redo(changes: Iterable[Change]) -> None:
    for change in changes:
        with contextlib.suppress(CannotWrite):  # Then it has not been undone either.
            change.redo()


def drop(change: Change) -> None:
    """It has been undone for good. Unlike a connection, a helper program that it has set does not end by itself."""
    if type(program := change.live) is not subprocess.Popen or not (change.old is None or change.old is ABSENT):
        return
    for pipe in filter(None, (program.stdin, program.stdout)):
        with contextlib.suppress(OSError):
            pipe.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        program.wait(1)


def _changes(changed: Sequence[Place], old: list[Any], new: list[Any]) -> Iterator[Change]:
    for place, was, now in zip(changed, old, new, strict=True):
        if was is not now:
            yield from place.changes(was, now)
