"""Find the objects that have been attached to a dataset since it was walked, in far less time than another walk."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from resilient_loader.resources.edges import LARGE_CONTAINER, SCALARS, attributes_of, is_user_module, layout_of
from resilient_loader.resources.object_graph import ObjectGraph

_MAX_LENGTH = 1024  # A longer container is data, of which a walk reads only the start.
_SHARD_DEPTH = 4
_SCALAR_IDS = frozenset(map(id, SCALARS))
_address = object.__hash__  # Unlike `id`, it calls no audit hook.


class Attachments:
    """Watches what the objects of a graph refer to, except inside handles. None of the user's code is run."""

    def __init__(self, graph: ObjectGraph) -> None:
        nodes = [node for node in graph.nodes if not (node.adapter or node.in_handle or node.is_per_thread)]
        objects = [*(node.obj for node in nodes), *_parts_of_shards(graph.shards_put_aside)]
        self._holders = list({id(it): it for obj in objects for it in _holders_of(obj)}.values())
        self._containers = [(base.__len__, obj) for obj in objects if (base := layout_of(type(obj)).container)]
        self._addresses = list(map(_address, self._referents()))
        self._known = set(self._addresses)

    def __len__(self) -> int:
        return len(self._addresses)

    def new_objects(self) -> list[object]:
        """Those that the graph's objects refer to now and did not before, without numbers, text and arrays."""
        referents = self._referents()
        if list(map(_address, referents)) == self._addresses:
            return []
        return [obj for obj in referents if _address(obj) not in self._known and not _is_leaf(obj)]

    def _referents(self) -> list[object]:
        short = [container for length, container in self._containers if length(container) <= _MAX_LENGTH]
        return gc.get_referents(*self._holders, *short)


def _is_leaf(obj: object) -> bool:
    return id(type(obj)) in _SCALAR_IDS or layout_of(type(obj)).is_opaque


def _holders_of(obj: Any) -> Iterator[object]:
    """Where code can store something that `obj` then leads to, apart from a container's items."""
    cls, layout = type(obj), layout_of(type(obj))
    if layout.is_opaque:
        return
    if issubclass(cls, type):
        yield from gc.get_referents(*(vars(base) for base in obj.__mro__ if is_user_module(base.__module__)))
    elif issubclass(cls, ModuleType):
        yield attributes_of(obj)
    elif cls is FunctionType:
        yield from (obj.__globals__, vars(obj), *(obj.__closure__ or ()))
    else:
        if layout.get_dict is not None:
            yield attributes_of(obj)
        if layout.container is None and (layout.slots or callable(obj)):  # `lru_cache` makes such a callable.
            yield obj


def _parts_of_shards(shards: Iterable[object]) -> Iterator[object]:
    """The shards, the objects that they hold, and the containers in those that may be a cache of handles."""
    level = list(shards)
    for _ in range(_SHARD_DEPTH):
        yield from level
        values = {id(value): value for obj in level for value in list(attributes_of(obj).values())}
        level = [value for value in values.values() if not _is_leaf(value) and not _is_data(value)]


def _is_data(obj: Any) -> bool:
    base = layout_of(type(obj)).container
    if base is None:
        return False
    return base.__len__(obj) > LARGE_CONTAINER if base is dict else next(base.__iter__(obj), None) is not None
