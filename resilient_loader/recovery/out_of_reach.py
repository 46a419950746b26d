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
from resilient_loader.recovery.places import Items
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.recovery.values import CacheEntries, RandomGenerator, Shared
from resilient_loader.resources.edges import CODE, GENERATORS, SCALARS, attributes_of, layout_of, package_of
from resilient_loader.resources.isolation import descriptors_of
from resilient_loader.resources.named_code import is_followed
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.retry.causes import causes
from resilient_loader.retry.transient import is_file_system_fault

_MAX_REFERENCES, _MAX_BYTES = 1_000_000, 256 << 20
_ALSO_ENTERED = frozenset({"builtins", "collections", "types"})

_Top = Callable[[int], list[Any]]  # gives at most so many objects to begin a reading with


class OutOfReach:
    """All that a new walk finds, and `covered` does not have. Among threads nothing is covered."""

    def __init__(self, graph: ObjectGraph, covered: Snapshot | None, *, deep: bool = False) -> None:
        places = Places.of(graph, deep=deep)
        known = {(place.address, type(place)) for place in covered.places.all} if covered else set()
        ignored = (CacheEntries, Shared) if covered else (CacheEntries, Shared, RandomGenerator)
        others = (it for it in places.all if (it.address, type(it)) not in known and type(it) not in ignored)
        self.opaque, self._snapshot = places.opaque, Snapshot(places.only(others))
        self._nodes, self._shards = {id(node.obj) for node in graph.nodes}, set(map(id, graph.shards_put_aside))
        # Where a container has been copied, only what lies below its items is read here.
        copied = {place.address: place for place in places.all if isinstance(place, Items)}
        self._bulk = {node.path: _top_of(node.obj, copied.get(id(node.obj))) for node in places.bulk}
        self._readings = list(map(self._read, self._bulk.values()))
        self.is_whole = graph.has_all_datasets and all(reading.is_whole for reading in self._readings)

    def changed(self) -> list[str]:
        """The paths of what has changed."""
        return [change.path for change in self._snapshot.changes()] + self.changed_in_bulk()

    def changed_in_bulk(self) -> list[str]:
        """Items that have been added to the end of a large container are left out."""
        pairs = zip(self._bulk.items(), self._readings, strict=True)
        return [path for (path, top), old in pairs if old.differs_from(self._read(top))]

    def shard_at_fault(self, error: BaseException) -> str | None:
        """Words for a dataset in the failed frames, if it is one of too many to have had a place in the snapshot."""
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__)) if self._shards else ()
        at_fault = (it for frame in frames for it in frame.f_locals.values() if id(it) in self._shards)
        return next((f"one of its many {type(shard).__name__} objects, perhaps" for shard in at_fault), None)

    def _read(self, top: _Top) -> _Reading:
        """All below an object, a level at a time."""
        most, room = max(_MAX_REFERENCES // len(self._bulk), 1000), _MAX_BYTES // len(self._bulk)
        level = top(most + 1)
        references, checksums, seen = list[Any](), list[Any](), set[int]()
        while level and len(references) <= most and room >= 0:
            references += level
            objects = {id(obj): obj for obj in level if type(obj) not in SCALARS}
            new = [
                obj
                for key, obj in objects.items()
                if key not in seen and (key not in self._nodes or len(references) == 1)
            ]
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
        return _Reading(references, checksums, not level and room >= 0 and len(references) <= most)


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
    return {(node.path, id(node.obj)) for node in handles} | set(Places.of(graph).opaque)


def _top_of(obj: Any, copied: Items | None) -> _Top:
    """Of a container, only the items that it has now. Of a table, only its columns, since pandas keeps caches."""
    if blocks := getattr(attributes_of(obj).get("_mgr"), "blocks", None):
        return lambda most: [block.values for block in obj._mgr.blocks[: len(blocks)]]
    if (base := layout_of(type(obj)).container) is None:
        return lambda most: [obj]
    items, length = copied and copied.live(obj), base.__len__(obj)
    iterate = dict.values if base is dict else base.__iter__
    return lambda most: items or list(itertools.islice(iterate(obj), min(length, most)))


def _is_entered(cls: type) -> bool:
    return not issubclass(cls, CODE) and (is_followed(cls.__module__) or package_of(cls.__module__) in _ALSO_ENTERED)
