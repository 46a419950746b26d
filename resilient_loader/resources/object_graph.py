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
    GENERATORS,
    GLANCE,
    SCALARS,
    SEQUENCES,
    Edge,
    attributes_of,
    edges_of,
    is_users,
)

_BUDGET = 10_000  # objects visited; each find buys a few more
_BULK = 32  # a container with more items is probably data, and waits until all else has been seen


@dataclass(eq=False, slots=True)
class Node:
    """An object, and the shortest way to it."""

    obj: Any
    step: str
    parent: Node | None
    adapter: Adapter | None = None
    holders: list[tuple[Any, Any]] = field(default_factory=list)
    unread: Iterator[Edge] | None = None
    finds: int = 0
    in_bulk: bool = False

    @property
    def path(self) -> str:
        """How the user would name it: `dataset.reader.conn`, or `module.name` for a global."""
        path, outer = self.step, self.parent
        while outer is not None and not path[:1].isidentifier():
            path, outer = outer.step + path, outer.parent
        return path

    @property
    def in_handle(self) -> bool:
        """Whether it is a part of another handle, which then answers for it."""
        return any(not adapter.lends_parts for adapter in self._outer_adapters())

    @property
    def lent(self) -> bool:
        """Whether it lies in a `threading.local` or a queue, so that only one thread has it at a time."""
        return any(adapter.lends_parts for adapter in self._outer_adapters())

    def _outer_adapters(self) -> Iterator[Adapter]:
        outer = self.parent
        while outer is not None:
            if outer.adapter is not None:
                yield outer.adapter
            outer = outer.parent

    def replace(self, new: object) -> None:
        """Put `new` wherever the survey saw this object, tuples and sets aside."""
        for holder, key in self.holders:
            if isinstance(holder, dict | list):
                holder[key] = new
            elif isinstance(holder, CellType | type):
                setattr(holder, key, new)
            elif isinstance(key, MemberDescriptorType):
                key.__set__(holder, new)
        self.obj = new


class ObjectGraph:
    """Everything within reach of some named roots."""

    def __init__(self, roots: Mapping[str, object], stop_at: Iterable[object] = ()) -> None:
        self.handles: list[Node] = []
        self.hooked: list[Node] = []
        self.generators: list[Node] = []
        self._adapters = loaded_adapters()
        self._seen = {id(obj): Node(obj, "", None) for obj in stop_at}
        self._queue: deque[Node] = deque()
        self._bulk: deque[Node] = deque()
        self._budget = _BUDGET
        self._follow(None, [(name, obj, None, None) for name, obj in roots.items()])
        while (self._queue or self._bulk) and self._budget > 0:
            self._budget -= 1
            # Another thread may be editing a container, and a handle may be closed or of an unknown version.
            with contextlib.suppress(Exception):
                self._visit((self._queue or self._bulk).popleft())

    def instances(self, cls: type | tuple[type, ...]) -> list[Node]:
        return [node for node in self._seen.values() if issubclass(type(node.obj), cls)]

    def path_of(self, obj: object) -> str | None:
        node = self._seen.get(id(obj))
        return node.path if node else None

    def _follow(self, parent: Node | None, edges: Iterable[Edge], in_bulk: bool = False) -> None:
        in_bulk = in_bulk or (parent is not None and parent.in_bulk)
        for step, obj, holder, key in edges:
            if type(obj) in SCALARS:
                continue
            node = self._seen.get(id(obj))
            if node is None:
                node = self._seen[id(obj)] = Node(obj, step, parent, in_bulk=in_bulk)
                (self._bulk if in_bulk else self._queue).append(node)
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
            self._read_on_around(node)
        if node.adapter:
            if node.adapter.thread_unsafe and node.lent:
                node.adapter = replace(node.adapter, thread_unsafe=None)
            self.handles.append(node)
            parts = node.adapter.parts(obj) if node.adapter.parts else ()
            self._follow(node, [("", part, None, None) for part in parts])
            if not is_users(cls.__module__):
                return
        edges = edges_of(obj)
        if issubclass(cls, (dict, *SEQUENCES)):
            head, node.unread = list(islice(edges, GLANCE)), edges
            self._follow(node, head, in_bulk=len(head) > _BULK)
        else:
            self._follow(node, edges)

    def _read_on_around(self, node: Node) -> None:
        """Two finds in the head of a container suggest a list of shards or datasets, which is worth reading whole."""
        self._budget += 32
        outer = node.parent
        while outer is not None:
            outer.finds += 1
            if outer.finds > 1 and outer.unread is not None:
                rest, outer.unread = list(islice(outer.unread, 10 * _BUDGET)), None
                self._budget += len(rest)
                self._follow(outer, rest, in_bulk=True)
            outer = outer.parent


def _has_hook(obj: object) -> bool:
    name = "reinit_resources"
    return name in attributes_of(obj) or any(name in vars(base) for base in type(obj).__mro__)
