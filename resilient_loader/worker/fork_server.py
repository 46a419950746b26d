"""Isolate a worker from multiprocessing's fork server.

The server imports some modules once for all its workers, `__main__` among them on newer Pythons. What those open is
inherited as under fork. Unlike the template it runs none of our code, so each worker does the template's part too.
"""

from __future__ import annotations

import contextlib
import io
import os
import threading
from collections.abc import Collection
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from resilient_loader.compat import linux
from resilient_loader.options import Options
from resilient_loader.resources.isolation import Isolation, descriptors_of
from resilient_loader.resources.manager import call_adapter
from resilient_loader.resources.object_graph import Node, ObjectGraph
from resilient_loader.worker.loop import Inheritance


@dataclass(frozen=True)
class ServerIsolation:
    """`isolate` and `keep_shared` as plain data. The server's own handles are known by where they lead."""

    enabled: bool
    addresses: tuple[Any, ...]
    targets: frozenset[object]

    @classmethod
    def of(cls, options: Options) -> ServerIsolation:
        addresses = tuple(item for item in options.keep_shared if isinstance(item, tuple))
        return cls(options.isolate, addresses, frozenset(map(_target, descriptors_of(options.keep_shared))))

    def before_unpickling(self, passed: Collection[int]) -> set[int]:
        """A `__setstate__` or an import may use what was inherited. Returns the connections that were cut."""
        if (isolation := self._isolate(ObjectGraph({}), passed)) is None:
            return set()
        isolation.apply_to_worker(_ignore)  # what fails here fails again later, and is reported then
        return isolation.cut

    def inheritance(self, user_objects: dict[str, Any], passed: Collection[int], cut: set[int]) -> Inheritance:
        graph = ObjectGraph(user_objects)
        if (isolation := self._isolate(graph, passed)) is not None:
            isolation.cut |= cut
        # Nothing tells the server's globals from those that this worker made. Without threads, mending suits both.
        alone = all(thread.name.startswith(("MainThread", "resilient_loader.")) for thread in threading.enumerate())
        graph.handles = [node for node in graph.handles if alone and _is_global(node)]
        for node in graph.handles:
            if not isinstance(node.obj, io.IOBase):  # each worker would flush the same bytes
                call_adapter(node, "before_fork", _ignore)
        return graph, isolation

    def _isolate(self, graph: ObjectGraph, passed: Collection[int]) -> Isolation | None:
        if not self.enabled:
            return None
        own = {fd for fd, info in linux.open_descriptors() if not linux.parent_has(fd, info)}
        kept = {fd for fd, _ in linux.open_descriptors() if self.targets and _target(fd) in self.targets}
        isolation = Isolation(graph, self.addresses, spared={*own, *kept, *passed})
        isolation.apply_to_template()
        return isolation


def _target(fd: int) -> object:
    """A socket's peer, or a file's device and inode."""
    with contextlib.suppress(OSError):
        return linux.peer_of(fd)[1]
    info = os.fstat(fd)
    return info.st_dev, info.st_ino


def _is_global(node: Node) -> bool:
    """Whether code leads to it. All else was unpickled here."""
    outer = node.parent
    while outer is not None and not issubclass(type(outer.obj), type | FunctionType | ModuleType):
        outer = outer.parent
    return outer is not None


def _ignore(topic: str, message: str) -> None:
    pass
