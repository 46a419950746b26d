"""Find what a dataset can reach: through attributes, containers, closures, and the globals that its code names.

The walk is breadth-first and bounded, so its cost does not grow with the data. It runs none of the user's code: no
property, no `__getattr__` and no overridden `__iter__`.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from types import CellType, MemberDescriptorType, ModuleType
from typing import Any

from torch.utils.data import Dataset

from resilient_loader.resources.adapters import Adapter, loaded_adapters
from resilient_loader.resources.edges import (
    COLLECTIONS,
    GENERATORS,
    MAX_ITEMS_READ,
    SCALARS,
    Edge,
    attributes_of,
    edges_of,
    is_user_module,
)

# The walk stops after this many objects. Each handle, hook or dataset that it meets allows a few more.
_MAX_VISITS = 10_000
# A container with more items than this is probably data, so its items are visited after everything else.
_LARGE_CONTAINER = 32


@dataclass(eq=False, slots=True)
class Node:
    """An object in the graph, and the shortest path to it."""

    obj: Any
    step: str  # how the parent leads to it, such as ".conn" or "[3]"
    parent: Node | None
    adapter: Adapter | None = None
    holders: list[tuple[Any, Any]] = field(default_factory=list)  # each container that has it, with its key
    unread_edges: Iterator[Edge] | None = None  # the rest of a container whose first items were read
    matches_below: int = 0  # handles, hooks and datasets that were reached through it
    deferred: bool = False  # it lies in a large container

    @property
    def path(self) -> str:
        """How the user would name it: `dataset.reader.conn`, or `module.name` for a global."""
        path, ancestor = self.step, self.parent
        while ancestor is not None and not path[:1].isidentifier():
            path, ancestor = ancestor.step + path, ancestor.parent
        return path

    @property
    def in_handle(self) -> bool:
        """Whether it is a part of another handle, whose adapter is then responsible for it."""
        return any(not adapter.one_thread_per_part for adapter in self._ancestor_adapters())

    @property
    def is_per_thread(self) -> bool:
        """Whether it lies in a `threading.local` or a queue, so that only one thread has it at a time."""
        return any(adapter.one_thread_per_part for adapter in self._ancestor_adapters())

    def _ancestor_adapters(self) -> Iterator[Adapter]:
        ancestor = self.parent
        while ancestor is not None:
            if ancestor.adapter is not None:
                yield ancestor.adapter
            ancestor = ancestor.parent

    def replace(self, new: object) -> None:
        """Put `new` wherever the graph has this object, except in tuples and sets."""
        for holder, key in self.holders:
            if isinstance(holder, dict | list):
                holder[key] = new
            elif isinstance(holder, CellType | type):
                setattr(holder, key, new)
            elif isinstance(key, MemberDescriptorType):
                key.__set__(holder, new)
        self.obj = new


class ObjectGraph:
    """The objects that can be reached from some named roots, as they are when the graph is made.

    `handles` has those with an adapter, `hooked` those with a `reinit_resources` method, and `generators` the random
    number generators. Any process or thread may make one. The objects in `stop_at` are not entered.

        graph = ObjectGraph({"dataset": dataset})
        [node.path for node in graph.handles]  # ["dataset.session", "dataset.index.file"]
    """

    def __init__(self, roots: Mapping[str, object], stop_at: Iterable[object] = ()) -> None:
        self.handles: list[Node] = []
        self.hooked: list[Node] = []
        self.generators: list[Node] = []
        self._adapters = loaded_adapters()
        self._seen = {id(obj): Node(obj, "", None) for obj in stop_at}
        self._queue: deque[Node] = deque()
        self._deferred: deque[Node] = deque()
        self._visits_left = _MAX_VISITS
        self._enqueue(None, [(name, obj, None, None) for name, obj in roots.items()])
        while (self._queue or self._deferred) and self._visits_left > 0:
            self._visits_left -= 1
            # Another thread may be editing a container, and a handle may be closed or of an unknown version.
            with contextlib.suppress(Exception):
                self._visit((self._queue or self._deferred).popleft())

    def instances(self, cls: type | tuple[type, ...]) -> list[Node]:
        return [node for node in self._seen.values() if issubclass(type(node.obj), cls)]

    def path_of(self, obj: object) -> str | None:
        node = self._seen.get(id(obj))
        return node.path if node else None

    def _enqueue(self, parent: Node | None, edges: Iterable[Edge], deferred: bool = False) -> None:
        deferred = deferred or (parent is not None and parent.deferred)
        for step, obj, holder, key in edges:
            if type(obj) in SCALARS:
                continue
            node = self._seen.get(id(obj))
            if node is None:
                node = self._seen[id(obj)] = Node(obj, step, parent, deferred=deferred)
                (self._deferred if deferred else self._queue).append(node)
            node.holders.append((holder, key))

    def _visit(self, node: Node) -> None:
        obj, cls = node.obj, type(node.obj)
        node.adapter = next((self._adapters[base] for base in cls.__mro__ if base in self._adapters), None)
        hooked = not issubclass(cls, type | ModuleType) and _has_hook(obj)
        if hooked:
            self.hooked.append(node)
        if issubclass(cls, GENERATORS):
            self.generators.append(node)
        if node.adapter or hooked or issubclass(cls, Dataset):
            self._extend_search(node)
        if node.adapter:
            if node.adapter.thread_unsafe and node.is_per_thread:
                node.adapter = replace(node.adapter, thread_unsafe=None)
            self.handles.append(node)
            parts = node.adapter.parts(obj) if node.adapter.parts else ()
            self._enqueue(node, [("", part, None, None) for part in parts])
            # Only a user's subclass can hold something that the adapter has not listed.
            if not is_user_module(cls.__module__):
                return
        edges = edges_of(obj)
        if issubclass(cls, (dict, *COLLECTIONS)):
            head, node.unread_edges = list(islice(edges, MAX_ITEMS_READ)), edges
            self._enqueue(node, head, deferred=len(head) > _LARGE_CONTAINER)
        else:
            self._enqueue(node, edges)

    def _extend_search(self, node: Node) -> None:
        """After a match, search further around it.

        Two matches among a container's first items suggest a list of shards or datasets, which is worth reading whole.
        """
        self._visits_left += 32
        ancestor = node.parent
        while ancestor is not None:
            ancestor.matches_below += 1
            if ancestor.matches_below > 1 and ancestor.unread_edges is not None:
                rest, ancestor.unread_edges = list(islice(ancestor.unread_edges, 10 * _MAX_VISITS)), None
                self._visits_left += len(rest)
                self._enqueue(ancestor, rest, deferred=True)
            ancestor = ancestor.parent


def _has_hook(obj: object) -> bool:
    name = "reinit_resources"
    return name in attributes_of(obj) or any(name in vars(base) for base in type(obj).__mro__)
