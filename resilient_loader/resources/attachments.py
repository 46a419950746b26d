"""Find the objects that have been attached to a dataset since it was walked, in far less time than another walk."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from resilient_loader.resources.adapters import loaded_adapters
from resilient_loader.resources.edges import (
    CACHED_FUNCTION,
    LARGE_CONTAINER,
    SCALAR_IDS,
    attributes_of,
    layout_of,
)
from resilient_loader.resources.named_code import is_followed, names_in
from resilient_loader.resources.object_graph import ObjectGraph

MAX_LENGTH = 4096  # A longer container is taken for data.
_MAX_ITEMS = 16_384  # in all watched containers together, the shortest first
_SHARD_DEPTH = 4
_address = object.__hash__  # Unlike `id`, it calls no audit hook.


class Attachments:
    """Watches what the objects of some graphs refer to, except inside handles. None of the user's code is run."""

    def __init__(self, graphs: Iterable[ObjectGraph]) -> None:
        objects: list[Any] = []
        walked: set[int] = set()
        for graph in graphs:
            walked.update(_address(node.obj) for node in graph.nodes)
            objects += (node.obj for node in graph.nodes if node.is_shared and not node.adapter)
            objects += _parts_of_shards(graph.shards_put_aside)
        self._holders = [holder for obj in objects for holder in _holders_of(obj)]
        self._containers = [(length, obj) for obj in objects if (length := _length_of(obj))]
        self._containers.sort(key=lambda entry: entry[0]())
        self._globals = [(obj.__globals__, names_in(obj.__code__)) for obj in objects if type(obj) is FunctionType]
        referents, handles = self._referents(), tuple(loaded_adapters())
        # Another thread may have attached a handle during the walk. It stays new.
        missed = {_address(obj) for obj in referents if issubclass(type(obj), handles)} - walked
        self._addresses = [address for address in map(_address, referents) if address not in missed]
        self._known = set(self._addresses)

    def __len__(self) -> int:
        return len(self._addresses)

    def new_objects(self) -> list[object]:
        """Those that the graphs' objects refer to now and did not before, without numbers, text and arrays."""
        referents = self._referents()
        if list(map(_address, referents)) == self._addresses:
            return []
        return [obj for obj in referents if _address(obj) not in self._known and not _is_leaf(obj)]

    def _referents(self) -> list[object]:
        short, room = [], _MAX_ITEMS
        for length, container in self._containers:
            if (items := length()) <= min(MAX_LENGTH, room):
                short.append(container)
                room -= items
        referents = gc.get_referents(*self._holders, *short)
        for namespace, names in self._globals:
            referents += map(namespace.get, names)
        return referents


def _is_leaf(obj: object) -> bool:
    return id(type(obj)) in SCALAR_IDS or layout_of(type(obj)).is_opaque


def _holders_of(obj: Any) -> Iterator[object]:
    """Where code can store something that `obj` then leads to, apart from globals and a container's items."""
    cls, layout = type(obj), layout_of(type(obj))
    if issubclass(cls, type):
        yield from gc.get_referents(*(vars(base) for base in obj.__mro__ if is_followed(base.__module__)))
    elif issubclass(cls, ModuleType) and not is_followed(attributes_of(obj).get("__name__")):
        return
    elif layout.get_dict is not None and not layout.is_opaque:
        yield attributes_of(obj)
    if cls is FunctionType:
        yield from obj.__closure__ or ()
    elif layout.slots and layout.container is None and not layout.is_opaque:
        yield obj


def _length_of(obj: Any) -> Callable[[], int] | None:
    """For a container that may come to hold a handle. A list that begins with a number, a text or a tuple is data."""
    if type(obj) is CACHED_FUNCTION:
        return lambda: CACHED_FUNCTION.cache_info(obj).currsize
    base = layout_of(type(obj)).container
    if base in (None, tuple, frozenset):
        return None
    first = None if base is dict else _first_item(obj, base)
    return partial(base.__len__, obj) if first is None or not (_is_leaf(first) or type(first) is tuple) else None


def _first_item(container: object, base: Any) -> object:
    try:
        return next(base.__iter__(container), None)
    except RuntimeError:  # Another thread is changing it.
        return None


def _parts_of_shards(shards: Iterable[object]) -> Iterator[object]:
    """The shards, the objects that they hold, and the containers in those that may be a cache of handles."""
    level = list(shards)
    for _ in range(_SHARD_DEPTH):
        yield from level
        values = {id(value): value for obj in level for value in list(attributes_of(obj).values())}
        level = [value for value in values.values() if not _is_leaf(value) and not _is_data(value)]


def _is_data(obj: Any) -> bool:
    base: Any = layout_of(type(obj)).container
    if base is dict:
        return dict.__len__(obj) > LARGE_CONTAINER
    return base is not None and _first_item(obj, base) is not None
