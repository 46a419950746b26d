"""Isolate a worker from multiprocessing's fork server.

The server imports some modules once for all its workers, `__main__` among them on newer Pythons. What those open is
inherited as under fork. The server runs none of our code, so each worker cuts the connections itself, as well as
reopening the files.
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
    """The options `isolate` and `keep_shared` as plain data, made in the main process and applied in a worker.

    The server opened its own handles, so those to keep shared are recognised by their peer, or their device and inode.
    """

    enabled: bool
    addresses: tuple[Any, ...]
    shared_identities: frozenset[object]

    @classmethod
    def of(cls, options: Options) -> ServerIsolation:
        addresses = tuple(item for item in options.keep_shared if isinstance(item, tuple))
        return cls(options.isolate, addresses, frozenset(map(_identity, descriptors_of(options.keep_shared))))

    def before_unpickling(self, passed: Collection[int]) -> set[int]:
        """Isolate now, since a `__setstate__` or an import may use an inherited handle. Returns the cut connections."""
        if (isolation := self._isolate(ObjectGraph({}), passed)) is None:
            return set()
        isolation.apply_to_worker(_ignore)  # what fails here fails again later, and is reported then
        return isolation.cut

    def inheritance(self, user_objects: dict[str, Any], passed: Collection[int], cut: set[int]) -> Inheritance:
        """After unpickling: the handles that this worker may have inherited, for `ResourceManager.after_fork`."""
        graph = ObjectGraph(user_objects)
        if (isolation := self._isolate(graph, passed)) is not None:
            isolation.cut |= cut
        # A global handle may come from the server, or from an import in this worker, and nothing tells which. Resetting
        # one of the worker's own is harmless unless a thread is using it. So if the user's code has started a thread
        # here, no handle is reset.
        no_other_threads = all(
            thread.name.startswith(("MainThread", "resilient_loader.")) for thread in threading.enumerate()
        )
        graph.handles = [node for node in graph.handles if no_other_threads and _is_global(node)]
        for node in graph.handles:
            if not isinstance(node.obj, io.IOBase):  # each worker would flush the same bytes
                call_adapter(node, "before_fork", _ignore)
        return graph, isolation

    def _isolate(self, graph: ObjectGraph, passed: Collection[int]) -> Isolation | None:
        if not self.enabled:
            return None
        opened_here = {fd for fd, info in linux.open_descriptors() if not linux.parent_has(fd, info)}
        keep_shared = {
            fd
            for fd, _ in linux.open_descriptors()
            if self.shared_identities and _identity(fd) in self.shared_identities
        }
        isolation = Isolation(graph, self.addresses, spared={*opened_here, *keep_shared, *passed})
        isolation.apply_to_template()
        return isolation


def _identity(fd: int) -> object:
    """A socket's peer, or a file's device and inode."""
    with contextlib.suppress(OSError):
        return linux.peer_of(fd)[1]
    info = os.fstat(fd)
    return info.st_dev, info.st_ino


def _is_global(node: Node) -> bool:
    """Whether its path goes through a class, a function or a module. Any other object was unpickled in this worker."""
    ancestor = node.parent
    while ancestor is not None and not issubclass(type(ancestor.obj), type | FunctionType | ModuleType):
        ancestor = ancestor.parent
    return ancestor is not None


def _ignore(topic: str, message: str) -> None:
    pass
