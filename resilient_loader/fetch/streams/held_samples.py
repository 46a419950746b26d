"""Find the samples that a stream's iterator has read and not yet given, such as those in a shuffle buffer.

A `state_dict` that leaves them out loses them, and the next batches need not show that: the buffer may belong to a
source that is seldom drawn from. So a snapshot has a checksum for each container that the live iterator holds, and an
iterator that was loaded from a state is trusted only if it holds them too. A false alarm costs a longer replay.

None of the user's code is run, and the cost does not grow with the containers.
"""

from __future__ import annotations

import enum
import functools
import gc
import io
import sys
import time
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from itertools import islice
from types import CellType, FrameType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from resilient_loader.checksum import checksum_of
from resilient_loader.checksum.objects import attributes_in
from resilient_loader.resources.edges import SCALARS
from resilient_loader.transport.messages import HeldChecksums

_MAX_VISITS, _MAX_MEMBERS, _PROBES = 2000, 256, 64
_LISTS, _DICTS = (list, deque), (dict, defaultdict, OrderedDict)
_LIST_ITERATOR: type = type(iter([]))
_PAUSES = (0.0, 0.01, 0.1)  # seconds; a generator cannot be looked into while another thread runs it
# A list of floats is a log of times or losses more often than a buffer, and no replay repeats that.
_SAMPLE_TYPES = (int, str, bytes, dict, tuple, np.ndarray, np.generic, torch.Tensor)


class _Kind(enum.Enum):
    CONTAINER = enum.auto()
    ITERATOR = enum.auto()
    STREAM = enum.auto()
    HELPER = enum.auto()  # any other object with attributes, such as a buffer with a class of its own


class _Place(enum.Enum):
    """Where a container is, which decides when it counts and by which item."""

    ITERATOR = enum.auto()  # by its oldest item
    DATASET = enum.auto()  # by its newest, because it may be a log that began before this iterator
    NESTED = enum.auto()  # by its oldest, once it has changed: most of these are parts of a sample, or settings
    HELPER = enum.auto()  # by its newest, once it has changed


@dataclass(slots=True)
class _Watched:
    container: Any  # kept, so that no other takes its id
    length: int
    probes: list[int]
    has_changed: bool = False
    is_buffer: bool = False  # items have left it
    checksum: int | None = None
    index: int = 0  # of the item that `checksum` is of

    def look_again(self) -> None:
        length, probes = len(self.container), _probe(self.container)
        if length != self.length or probes != self.probes:
            self.is_buffer |= length <= self.length
            self.length, self.probes, self.has_changed, self.checksum = length, probes, True, None

    def checksum_at(self, index: int) -> int:
        """It is kept until the container changes: the item may be a whole shard."""
        if self.checksum is None or index != self.index:
            self.checksum, self.index = _checksum_at(self.container, index), index
        return self.checksum


class HeldSamples:
    """Watches the containers of one iterator, and of those that it draws from.

    Take `checksums` at a snapshot. Ask `has_kept` at the same place, of an iterator that was loaded from a state.
    """

    def __init__(self, iterator: object) -> None:
        self._iterator = iterator
        self._watched: dict[int, _Watched] = {}

    def checksums(self) -> HeldChecksums:
        containers, positions = _find_containers(self._iterator)
        before, self._watched = self._watched, {}
        samples, buffers, sets = set[int](), set[int](), set[int]()
        for container, place in containers:
            if watched := before.get(key := id(container)):
                watched.look_again()
            self._watched[key] = watched = watched or _Watched(container, len(container), _probe(container))
            if key in positions:
                samples.add(watched.checksum_at(positions[key]))
            elif _counts(watched, place):
                checksum = watched.checksum_at(-1 if place in (_Place.DATASET, _Place.HELPER) else 0)
                (sets if type(container) is set else samples).add(checksum)
                if watched.is_buffer and type(container) in _LISTS:
                    buffers.add(checksum)
        return HeldChecksums._make(tuple(sorted(checksums - {0})) for checksums in (samples, buffers, sets))

    def has_kept(self, at_load: HeldChecksums, now: HeldChecksums, saved_state: object) -> bool:
        """Whether this iterator holds what the first one held both at the snapshot that was loaded and `now`.

        The samples that left in between have been checked. What is in `saved_state` counts as held, because a source
        that has not been drawn from since the load keeps it there.
        """
        missing = ({*at_load.samples} & {*now.samples} | {*now.sets}) - checksums_in(saved_state)
        for pause in _PAUSES:
            if missing:
                time.sleep(pause)
                containers, positions = _find_containers(self._iterator)
                for container, _ in containers:
                    missing -= {_checksum_at(container, index) for index in {0, -1, positions.get(id(container), 0)}}
        return not missing


def checksums_in(state: object) -> set[int]:
    """Every checksum that `HeldSamples` could give for a container in a saved state."""
    todo: list[Any] = [state]
    found = set()
    for obj in islice(todo, _MAX_VISITS):
        if type(obj) in (*_LISTS, *_DICTS, tuple, set):
            found |= {_checksum_at(obj, 0), _checksum_at(obj, -1)}
            if type(obj) is list:  # it may stand for a set
                found.add(_checksum_of_size(obj))
            todo += [member for member in _first_members(obj) if type(member) not in SCALARS]
    return found


def _counts(watched: _Watched, place: _Place) -> bool:
    cls = type(watched.container)
    if cls in _DICTS:  # one that only grows is a cache
        return watched.is_buffer
    return watched.has_changed or (cls in _LISTS and place in (_Place.ITERATOR, _Place.DATASET))


def _probe(container: Any) -> list[int]:
    if type(container) is list:
        return list(map(id, container[:: len(container) // _PROBES + 1]))
    return list(map(id, list(islice(container, _PROBES))))


def _checksum_at(container: Any, index: int) -> int:
    """The checksum of one item, or 0 if there is no sample. A set, as of the keys seen so far, counts by its size."""
    if type(container) is set:
        return _checksum_of_size(container)
    try:
        if type(container) in _DICTS:
            container = list(islice(reversed(container.items()) if index else container.items(), 1))
        item = container[index]
        item = item[index] if type(item) in _LISTS else item
    except (IndexError, RuntimeError):  # another thread may be changing it
        return 0
    cls: type = type(item)
    if _kind_of(cls) is not _Kind.HELPER and not issubclass(cls, _SAMPLE_TYPES):
        return 0
    return checksum_of(item if cls in SCALARS else SimpleNamespace(item=item))  # an object is read within a budget


def _checksum_of_size(container: Any) -> int:
    return checksum_of(f"{len(container)} items") if container else 0


def _find_containers(iterator: object) -> tuple[list[tuple[Any, _Place]], dict[int, int]]:
    """The containers, and for each list that a loop is going through, the index of its next item."""
    cls: type = type(iterator)
    todo: list[tuple[Any, _Kind | None, _Place]] = [(iterator, _kind_of(cls), _Place.ITERATOR)]
    seen, containers, positions = {id(iterator)}, [], {}
    for obj, kind, place in islice(todo, _MAX_VISITS):
        if kind is _Kind.CONTAINER and type(obj) is not tuple:
            containers.append((obj, place))
        elif type(obj) is _LIST_ITERATOR and len(reduced := obj.__reduce__()) == 3:
            positions[id(reduced[1][0])] = int(reduced[2])
        members, place = _members(obj, kind, place)
        left_out = None if kind in (_Kind.ITERATOR, _Kind.STREAM) else _Kind.HELPER
        for member, member_kind in zip(members, map(_kind_of, map(type, members)), strict=True):
            if member_kind is not None and member_kind is not left_out and id(member) not in seen:
                seen.add(id(member))
                todo.append((member, member_kind, place))
    return containers, positions


def _members(obj: Any, kind: _Kind | None, place: _Place) -> tuple[list[Any], _Place]:
    cls: Any = type(obj)
    if kind is _Kind.CONTAINER:
        return _inner_members(obj), _Place.NESTED if place in (_Place.ITERATOR, _Place.NESTED) else _Place.HELPER
    if kind is not _Kind.ITERATOR:
        return list(attributes_in(obj).values()), _Place.DATASET if kind is _Kind.STREAM else _Place.HELPER
    if cls is FrameType and obj.f_back is not None:  # Python 3.10 keeps a generator's variables in its frame
        return [], place
    if cls.__dictoffset__:
        return list(attributes_in(obj).values()), _Place.ITERATOR
    return gc.get_referents(obj), _Place.DATASET if cls is CellType else _Place.ITERATOR  # a cell may be the script's


def _inner_members(container: Any) -> list[Any]:
    """Those that may be buckets or sources. A dict inside a container is a sample, a state or a setting."""
    cls = type(container)
    if cls is set or (cls is dict and "__builtins__" in container):
        return []
    if cls in _LISTS:
        first: type | None = next(map(type, container), None)
        if first in (None, dict, tuple) or _kind_of(first) in (None, _Kind.HELPER):
            return []
    return [member for member in _first_members(container) if type(member) is not dict]


def _first_members(container: Any) -> list[Any]:
    return list(islice(container.values() if type(container) in _DICTS else container, _MAX_MEMBERS))


@functools.lru_cache(maxsize=1024)
def _kind_of(cls: type) -> _Kind | None:
    if cls in (*_LISTS, *_DICTS, tuple, set):
        return _Kind.CONTAINER
    if IterableDataset in cls.__mro__:
        return _Kind.STREAM
    names = {name for base in cls.__mro__ for name in vars(base)}
    if cls in (FrameType, CellType) or "__next__" in names:
        return None if issubclass(cls, io.IOBase) else _Kind.ITERATOR  # a file's position covers what it reads ahead
    is_no_helper = "__call__" in names or issubclass(cls, (Dataset, *_SAMPLE_TYPES))
    is_standard = str(cls.__module__).partition(".")[0] in sys.stdlib_module_names
    return None if is_no_helper or is_standard or not {"__dict__", "__slots__"} & names else _Kind.HELPER
