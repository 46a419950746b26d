"""Tell what has changed in all that a dataset's threads would share, apart from the first building of a client."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from resilient_loader.checksum import checksums_of
from resilient_loader.fetch.ordering import _Ordered
from resilient_loader.recovery.change_kinds import fills
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.places import Change, Extent, Items, Members
from resilient_loader.recovery.snapshot import Snapshot, redo
from resilient_loader.recovery.values import CacheEntries, RandomGenerator, Shared
from resilient_loader.resources.edges import SCALARS, attributes_of, package_of
from resilient_loader.resources.named_code import native_packages
from resilient_loader.resources.object_graph import Node, ObjectGraph
from resilient_loader.resources.thread_safety import is_or_wraps_a_client

_NO_CHANGES = (RandomGenerator, CacheEntries, Shared)
_MOST_ARRAYS = 16


class Damage(enum.IntEnum):
    """What threads that have met a hazard may have spoilt."""

    SAMPLES = enum.auto()  # only those in flight
    COUNTS = enum.auto()  # numbers, and what has been added to containers
    DATASET = enum.auto()


class Hazard(NamedTuple):
    reason: str
    damage: Damage = Damage.SAMPLES


class DatasetChanges:
    """One thread at a time may use it."""

    def __init__(self, dataset: Any, graph: ObjectGraph) -> None:
        self._dataset, self._is_first = dataset, True
        self._found: list[Change] = []
        self._clients: set[tuple[str, Any]] = set()  # the attributes that have been given one
        self._begin(graph)

    def accept(self) -> None:
        """Take the objects as they are now for the starting point."""
        self._begin(ObjectGraph({"dataset": self._dataset}))

    def undo(self, fetch_again: Callable[[], object] | None) -> None:
        """All that `look` has found. With `fetch_again`, what that does not change too is the script's, and stays."""
        found, self._found = self._found, []
        self.snapshot.undo(reversed(found))
        self.accept()
        if found and fetch_again:
            fetch_again()
            by_the_script = self.snapshot.not_made_again(found)
            self.snapshot.restore()
            redo(by_the_script)
            self.accept()

    def _begin(self, graph: ObjectGraph) -> None:
        places, unshared = Places.of(graph), {id(node.obj) for node in graph.branches(_is_unshared)}
        shared = [place for place in places.all if place.address not in unshared]
        self.generators = places.only(place for place in shared if type(place) is RandomGenerator)
        self.snapshot = Snapshot(places.only(place for place in shared if type(place) not in _NO_CHANGES))
        arrays = [node for node in places.bulk if type(node.obj) in (np.ndarray, torch.Tensor) and node.is_shared]
        arrays = [node for node in arrays if type(node.obj) is not torch.Tensor or node.obj.is_cpu]
        self._opaque = [*arrays[:_MOST_ARRAYS], *(node for node in graph.handles if node.is_shared)]
        self._marks = list(map(_mark_of, self._opaque))
        self._own_packages = graph.own_packages

    def look(self) -> Hazard | None:
        """The worst change since the last look."""
        now, marks = Snapshot(self.snapshot.places), list(map(_mark_of, self._opaque))
        changes = self.snapshot.changes(now)
        edited = [node.path for node, old, new in zip(self._opaque, self._marks, marks, strict=True) if old != new]
        self.snapshot, self._marks = now, marks
        changes = [it for it in changes if not (it.place.is_global and self._sets_itself_up(package_of(it.path)))]
        self._is_first, others = False, [it for it in changes if not self._builds_a_client(it)]
        if len(others) < len(changes):  # There may be a note beside it of the process that has built it.
            others = [it for it in others if not _is_a_number(it)]
            self.accept()
        self._found += others
        found = [Hazard(f"its samples change {it.path}", _damage_of(it)) for it in others]
        found += [Hazard(f"its samples change {path}") for path in edited]
        return max(found, key=lambda it: it.damage, default=None)

    def _sets_itself_up(self, package: str) -> bool:
        """Any library does so at first, and a compiled one whenever it meets a new format."""
        return package in native_packages() or (self._is_first and package not in self._own_packages)

    def _builds_a_client(self, change: Change) -> bool:
        if isinstance(change.place, Members) and is_or_wraps_a_client(change.live):
            is_new = (key := (change.place.path, change.key)) not in self._clients
            self._clients.add(key)
            return is_new
        if type(change.place) is not Items or not fills(change):
            return False
        old = set(map(id, change.old))
        added = [live for held, live in zip(change.new, change.live, strict=False) if id(held) not in old]
        objects = [it for it in added if type(it) not in SCALARS and type(it) is not tuple]
        return bool(objects) and all(map(is_or_wraps_a_client, objects))


def _is_unshared(node: Node) -> bool:
    """What each thread has for itself, what an `lru_cache` keeps whole, and what `ordered` has threads use in turn."""
    is_ordered = node.parent is not None and type(node.parent.obj) is _Ordered
    return is_ordered or node.is_cached or bool(node.adapter and node.adapter.one_thread_per_part)


def _mark_of(node: Node) -> object:
    """Pieces from all along a large array, or what a client adds to each request."""
    try:
        if node.adapter is None:
            return dict(checksums_of(node.obj))
        settings: Any = map(attributes_of(node.obj).get, node.adapter.settings)
        return [list(it.items()) for it in settings if hasattr(it, "items")]
    except RuntimeError:  # Another thread is changing it.
        return object()


def _is_a_number(change: Change) -> bool:
    return type(change.new) in (bool, int, float)


def _damage_of(change: Change) -> Damage:
    has_grown = type(change.place) in (Items, Extent) and fills(change)
    return Damage.COUNTS if has_grown or _is_a_number(change) else Damage.DATASET
