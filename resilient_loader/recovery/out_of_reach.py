"""Watch, during one retry, what its snapshot leaves out. This shows a change, and cannot undo it."""

from __future__ import annotations

import gc
import io
import itertools
import operator
import stat
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from resilient_loader import random_state
from resilient_loader.checksum import checksum_of
from resilient_loader.compat import linux
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.places import CacheSize, Items, RandomGenerator, Shared
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.resources.edges import CODE, GENERATORS, SCALARS, layout_of, package_of
from resilient_loader.resources.isolation import descriptors_of
from resilient_loader.resources.named_code import is_followed
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.retry.causes import causes
from resilient_loader.retry.transient import is_file_system_fault

_MAX_REFERENCES, _MAX_BYTES = 1_000_000, 256 << 20
_ALSO_ENTERED = frozenset({"builtins", "collections", "pandas", "types"})


class OutOfReach:
    """All that a new walk finds, and `covered` does not have. Among threads nothing is covered."""

    def __init__(self, graph: ObjectGraph, covered: Snapshot | None) -> None:
        self._graph, self.places = graph, Places.of(graph)
        known = {(id(place.node.obj), type(place)) for place in covered.places.all} if covered else set()
        ignored = (CacheSize, Shared) if covered else (CacheSize, Shared, RandomGenerator)
        others = (it for it in self.places.all if (id(it.node.obj), type(it)) not in known and type(it) not in ignored)
        self._snapshot = Snapshot(self.places.only(others))
        self._nodes = {id(node.obj) for node in graph.nodes}
        self._bulk = [(node, _length_of(node.obj)) for node in self.places.bulk]
        # Where a container has been copied, only what lies below its items is read here.
        copied = (place for place in self.places.all if type(place) is Items and place.node.unread_from is not None)
        self._items = {id(place.node.obj): place.read() for place in copied}
        self._readings = [self._read(node.obj, length) for node, length in self._bulk]

    @property
    def is_whole(self) -> bool:
        """False if something is too large even for this."""
        return self._graph.has_all_datasets and all(reading.is_whole for reading in self._readings)

    def changed(self) -> list[str]:
        """The paths of what has changed. Items that have been added to the end of a large container are left out."""
        pairs = zip(self._bulk, self._readings, strict=True)
        in_bulk = [node.path for (node, length), old in pairs if old.differs_from(self._read(node.obj, length))]
        return [change.path for change in self._snapshot.changes()] + in_bulk

    def shard_at_fault(self, error: BaseException) -> str | None:
        """Words for a dataset in the failed frames, if it is one of too many to have had a place in the snapshot."""
        shards = set(map(id, self._graph.shards_put_aside))
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__)) if shards else ()
        at_fault = (it for frame in frames for it in frame.f_locals.values() if id(it) in shards)
        return next((f"one of its many {type(shard).__name__} objects, perhaps" for shard in at_fault), None)

    def _read(self, top: Any, length: int | None) -> _Reading:
        """All below an object, a level at a time."""
        most, room = max(_MAX_REFERENCES // len(self._bulk), 1000), _MAX_BYTES // len(self._bulk)
        level = [top] if length is None else self._items.get(id(top)) or _first_items(top, min(length, most + 1))
        references, checksums, seen = list[Any](), list[Any](), set[int]()
        while level and len(references) <= most and room >= 0:
            references += level
            objects = {id(obj): obj for obj in level if type(obj) not in SCALARS}
            new = [obj for key, obj in objects.items() if key not in seen and (key not in self._nodes or obj is top)]
            seen |= objects.keys()
            level = []
            for obj in new:
                if (cls := type(obj)) is dict or cls is list or cls is tuple:
                    level += gc.get_referents(obj)
                elif issubclass(cls, GENERATORS):
                    checksums.append(random_state.state_of(obj) if random_state.is_own(obj) else None)
                elif cls is np.ndarray and obj.dtype.hasobject:
                    level += obj.flat[: most + 1].tolist()
                elif issubclass(cls, torch.Tensor) or (issubclass(cls, np.ndarray) and obj.flags.writeable):
                    room -= obj.numel() * obj.element_size() if issubclass(cls, torch.Tensor) else obj.nbytes
                    checksums.append(checksum_of(obj) if room >= 0 else None)
                elif _is_entered(cls):
                    level += gc.get_referents(obj)
        return _Reading(references, checksums, not level and room >= 0 and (length or 0) <= most)


class _Reading(NamedTuple):
    references: list[Any]
    checksums: list[Any]
    is_whole: bool

    def differs_from(self, other: _Reading) -> bool:
        if len(self.references) != len(other.references) or self.checksums != other.checksums:
            return True
        return any(map(operator.is_not, self.references, other.references))


def readers_at_fault(walk: Callable[[], ObjectGraph], error: BaseException) -> set[tuple[str, int]]:
    """After a failed read: the path and id of each native object that may read a file through a buffer of its own."""
    if not is_file_system_fault(error) or any(getattr(link, "filename", None) for link in causes(error)):
        return set()
    graph = walk()
    in_python = set(descriptors_of(node.obj for node in graph.instances(io.FileIO)))
    files = (fd for fd, info in linux.open_descriptors() if stat.S_ISREG(info.st_mode) and info.st_nlink and fd > 2)
    if linux.AVAILABLE and all(fd in in_python or linux.is_write_only(fd) for fd in files):
        return set()
    handles = [node for node in graph.handles if package_of(type(node.obj).__module__) == "h5py"]
    return {(node.path, id(node.obj)) for node in (*handles, *Places.of(graph).opaque)}


def _length_of(obj: Any) -> int | None:
    base = layout_of(type(obj)).container
    return None if base is None else int(base.__len__(obj))


def _first_items(container: Any, count: int) -> list[Any]:
    base = layout_of(type(container)).container
    return list(itertools.islice(dict.values(container) if base is dict else base.__iter__(container), count))


def _is_entered(cls: type) -> bool:
    return not issubclass(cls, CODE) and (is_followed(cls.__module__) or package_of(cls.__module__) in _ALSO_ENTERED)
