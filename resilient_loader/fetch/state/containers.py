"""Notice when fetching changes a container or an iterator of the user's objects. The cost does not grow with them."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from types import GeneratorType
from typing import Any

import numpy as np

from resilient_loader.fetch.state.variables import Variables
from resilient_loader.resources.edges import attributes_of

_LISTS, _DICTS = (list, deque), (dict, defaultdict, Counter)
_ITERATORS = (itertools.count, itertools.cycle, GeneratorType)
_PLAIN = {bool, float, int, str}
_MAX_WATCHED, _PROBES, _MAX_COPIED = 16, 8, 1024


class Containers:
    """`changed` has the paths of those that fetching changes and also reads. A dict that only grows is a cache."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._nodes = {node.path: node for node in variables.members() if _can_be_watched(node.obj)}
        self._probes = {path: _probe(node.obj) for path, node in itertools.islice(self._nodes.items(), _MAX_WATCHED)}
        self.changed: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._nodes)

    def look(self) -> None:
        for path, before in list(self._probes.items()):
            node = self._nodes[path]
            now = _probe(node.obj)
            if now == before and type(node.obj) not in _ITERATORS:
                continue
            if type(node.obj) in _DICTS and now[: len(before)] == before:
                self._probes[path] = now
                continue
            del self._probes[path]
            if not self._variables.is_a_log(node.step[1:]):
                self.changed.add(path)

    def copy_lists(self) -> dict[str, list[Any]]:
        """The contents of the changed lists that are short and plain."""
        lists = self._lists(self.changed).items()
        return {path: list(it) for path, it in lists if len(it) <= _MAX_COPIED and {*map(type, it)} <= _PLAIN}

    def fill_lists(self, contents: dict[str, list[Any]]) -> None:
        for path, items in self._lists(contents).items():
            items.clear()
            items.extend(contents[path])

    def _lists(self, paths: Iterable[str]) -> dict[str, Any]:
        """As the attributes are now, because a list may have been replaced by another."""
        nodes = {path: self._nodes[path] for path in paths if path in self._nodes}
        now = {path: attributes_of(it.parent.obj).get(it.step[1:]) for path, it in nodes.items() if it.parent}
        return {path: items for path, items in now.items() if type(items) in _LISTS}


def _can_be_watched(obj: Any) -> bool:
    if type(obj) is np.ndarray:  # Only one that may be an order. The others are data, or room for it.
        return obj.ndim == 1 and obj.dtype.kind == "i"
    return type(obj) in (*_LISTS, *_DICTS, *_ITERATORS)


def _probe(obj: Any) -> list[Any]:
    if type(obj) in _ITERATORS:
        return []
    if type(obj) in _DICTS:  # An entry that is no number is a cache's, even if it is replaced.
        return [value for value in list(itertools.islice(obj.values(), _PROBES)) if type(value) is int]
    if type(obj) is deque:
        return [len(obj), *map(id, list(itertools.islice(obj, _PROBES)))]
    some = obj[:: len(obj) // _PROBES + 1]
    return [len(obj), *map(id, some)] if type(obj) is list else [some.tobytes()]
