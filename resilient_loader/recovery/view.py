"""Find the places of one walk by paths that are the same in any process."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Iterator
from multiprocessing.connection import Connection
from multiprocessing.managers import BaseProxy
from multiprocessing.queues import Queue, SimpleQueue
from typing import Any

from resilient_loader.recovery.change_kinds import holds_objects, pattern_of
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.places import ABSENT, CannotWrite, Change, Members, Place
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.recovery.values import CacheEntries, OtherIterator, Position, RandomGenerator, Shared, is_iterator
from resilient_loader.resources.edges import SCALARS
from resilient_loader.resources.object_graph import ObjectGraph

NUMBERS = (bool, int, float)

_NEAR = 256  # places, which are in every snapshot
_SHARED = (BaseProxy, Connection, Queue, SimpleQueue)


class View:
    """It does not keep the graph, which holds every object."""

    def __init__(self, graph: ObjectGraph, earlier: View | None = None) -> None:
        lasting = earlier._lasting_now() if earlier else None
        found = Places.of(graph, lasting=lasting)
        self.places, self.has_bulk = found.only(found.all), bool(found.bulk)
        addresses = {place.address for place in found.all}
        # An iterator in a container gets no place, if that would keep a shard alive.
        unplaced = (node for node in found.bulk if id(node.obj) not in addresses and not node.is_global)
        self.unfollowed = [_in_any_process(node.path) for node in unplaced if is_iterator(node.obj)]
        self._lasting: set[int] = addresses if lasting is None else lasting & addresses
        hides_state = any(type(place) in (CacheEntries, OtherIterator) for place in found.all)
        self.is_whole = graph.is_whole and not (found.opaque or found.bulk or hides_state)
        # What goes through a queue, a pipe or a Manager's proxy is not seen.
        self.shares = any(issubclass(type(node.obj), _SHARED) and not node.in_handle for node in graph.handles)
        self.baseline, self.is_stale = Snapshot(self.places), False
        self.shared = [place for place in self.places.all if type(place) is Shared]
        self.generators: dict[str, Place] = {}
        for place in self.places.all:
            if isinstance(place, RandomGenerator):
                self.generators[_unique(_in_any_process(place.name), self.generators)] = place
        self.generator_paths = {place: path for path, place in self.generators.items()}
        self.only_generators = self.places.only(self.generator_paths)
        self._near = dict.fromkeys([*self.places.all[:_NEAR], *self.only_generators.all[:_NEAR]])
        self._changes = Counter[Place]()
        self.near = self.places if len(self.places) <= _NEAR else self.places.only(self._near)

    def note_busy(self, changes: list[Change]) -> None:
        if len(self.places) <= _NEAR:
            return
        self._changes.update(places := {change.place for change in changes})
        if busy := [it for it in places - self._near.keys() if self._changes[it] > 1 or type(it) is RandomGenerator]:
            self._near |= dict.fromkeys(busy)
            self.near = self.places.only(self._near)

    def iterators(self) -> dict[str, Place]:
        """And files, by path."""
        return {self._paths[it]: it for it in self.places.with_values if isinstance(it, Position | OtherIterator)}

    def iterator_patterns(self) -> set[str]:
        return set(map(pattern_of, (*self.iterators(), *self.unfollowed)))

    def has_place(self, path: str) -> bool:
        return path in self._whole or path.rpartition(".")[0] in self._members

    def path_of(self, change: Change) -> str:
        return self._paths[change.place] if change.key is None else f"{self._paths[change.place]}.{change.key}"

    def value_at(self, path: str) -> Any:
        owner, _, key = path.rpartition(".")
        members, whole = self._members.get(owner), self._whole.get(path)
        value = members.value(key) if members else ABSENT
        return whole.value(None) if value is ABSENT and whole else value

    def load_at(self, path: str, value: Any) -> bool:
        """A container is filled where it is, because other code may hold it too."""
        owner, _, key = path.rpartition(".")
        for place, name in (self._whole.get(path), None), (self._members.get(owner), key):
            with contextlib.suppress(AttributeError, CannotWrite, KeyError, TypeError):
                if place:
                    place.load(name, value)
                    self.is_stale |= type(value) not in SCALARS and (name is not None or holds_objects(value))
                    return True
        return False

    def generator_at(self, path: str) -> Place | None:
        """Format 2 names the generator of a class by the way to that class."""
        by_way = (place for place in self.generator_paths if _in_any_process(place.path) == path)
        return self.generators.get(path) or next(by_way, None)

    def numbers(self) -> Iterator[tuple[str, Any]]:
        for place in self.near.with_objects:
            if isinstance(place, Members) and (obj := place.get()) is not None:
                members = list(place.members(obj).items())
                yield from ((f"{self._paths[place]}.{key}", it) for key, it in members if type(it) in NUMBERS)

    def _lasting_now(self) -> set[int]:
        """The addresses of the first view's objects, and of the iterators that have been put in their place."""
        return self._lasting | {place.address for place in self.places.all if isinstance(place, Position)}

    @functools.cached_property
    def _paths(self) -> dict[Place, str]:
        paths: dict[Place, str] = {}
        taken: dict[type, dict[str, None]] = {}
        for place in self.places.all:
            of_kind = taken.setdefault(type(place), {})
            paths[place] = _unique(_in_any_process(place.path), of_kind)
            of_kind[paths[place]] = None
        return paths

    @functools.cached_property
    def _members(self) -> dict[str, Place]:
        return {path: place for place, path in self._paths.items() if isinstance(place, Members)}

    @functools.cached_property
    def _whole(self) -> dict[str, Place]:
        return {path: place for place, path in self._paths.items() if not isinstance(place, Members)}


def _in_any_process(path: str) -> str:
    return path.replace("__mp_main__", "__main__")


def _unique(path: str, taken: Collection[str]) -> str:
    return f"{path}#{len(taken)}" if path in taken else path
