"""What a dataset holds, by attribute, and whether that is safe under fork, spawn and `concurrency`."""

from __future__ import annotations

import io
import multiprocessing.pool
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import GeneratorType
from typing import Any

from resilient_loader.diagnostics.check.report import Holding
from resilient_loader.errors import ResourceError
from resilient_loader.fetch.config import UserObjects
from resilient_loader.options import Options
from resilient_loader.resources import per_worker
from resilient_loader.resources.edges import CODE, SCALARS, items_of, layout_of, package_of
from resilient_loader.resources.isolation import connection_of, descriptors_of
from resilient_loader.resources.manager import call_adapter
from resilient_loader.resources.object_graph import Node, ObjectGraph
from resilient_loader.resources.pickled_objects import PickledObjects
from resilient_loader.resources.pickler import PICKLING_METHODS

_SAFE, _UNKNOWN = "safe", "unknown"
_SHOWN_UNSEEN = 5
_ITEM = re.compile(r"\[[^\]]*\]")
_REFUSAL = re.compile(r"not forked: (.*)\. Let each worker", re.DOTALL)
_PLAIN_PACKAGES = frozenset(
    {"builtins", "collections", "datetime", "decimal", "functools", "itertools", "numpy", "operator", "re", "torch"}
    | {"types", "weakref", "_abc"}
)


class Holdings:
    """Looks at the user's objects in the main process, and changes none of them.

    Args:
        forks_unprotected: The loader is torch's own, and forks several workers.
    """

    def __init__(self, user_objects: UserObjects, options: Options, *, forks_unprotected: bool) -> None:
        graph = ObjectGraph(user_objects)
        self._kept = options.keep_shared
        nodes = [node for node in graph.instances(object) if not node.in_handle and _is_of_interest(node)]
        files = [node.path for node in graph.instances(io.FileIO) if _ask(node, "thread_unsafe")]
        alike: dict[tuple[str, type], list[Node]] = defaultdict(list)
        for node in nodes:
            if node.adapter or _is_bound_to_its_process(node) or _is_foreign(node) or _is(node, per_worker.PerWorker):
                alike[_ITEM.sub("[]", node.path), type(node.obj)].append(node)
        self.handles = tuple(replace(self._judge(group[0]), count=len(group)) for group in alike.values())
        self.unseen = list(_unseen(nodes))[:_SHOWN_UNSEEN]
        self.warnings = [
            f"torch's own workers would share the position of {path}, and could read each other's bytes. "
            "This check has kept them apart: train with resilient_loader's DataLoader too"
            for path in ({_ITEM.sub("[]", path): path for path in files}.values() if forks_unprotected else ())
        ]

    @property
    def can_be_forked(self) -> bool:
        return all(holding.fork in (_SAFE, _UNKNOWN) for holding in self.handles)

    def with_later(self, later: Sequence[Holding]) -> tuple[Holding, ...]:
        """`handles`, and those of `later` that were not there before fetching began."""
        known = {_ITEM.sub("[]", holding.path) for holding in self.handles}
        return *self.handles, *(holding for holding in later if _ITEM.sub("[]", holding.path) not in known)

    def _judge(self, node: Node) -> Holding:
        if _is(node, per_worker.PerWorker):
            return Holding(node.path, "per_worker", _SAFE, self._under_spawn(node), _SAFE)
        return _holding(node, self._under_fork(node), self._under_spawn(node))

    def _under_fork(self, node: Node) -> str:
        if (fd := connection_of(node)) >= 0 and fd not in descriptors_of(self._kept):
            has_addresses = any(isinstance(item, tuple) for item in self._kept)
            return _UNKNOWN if has_addresses else "workers would read each other's answers, so the connection is cut"
        if _is(node, GeneratorType):
            return _SAFE
        if _is_bound_to_its_process(node):
            return "its threads run only in the main process"
        return _SAFE if node.adapter else _UNKNOWN

    def _under_spawn(self, node: Node) -> str:
        if not node.path.startswith(("dataset", "collate_fn", "worker_init_fn", "reinit_fn")):
            return _SAFE  # A global is made anew when its module is imported.
        if node.adapter is None and _pickles_itself(type(node.obj)) and _is_foreign(node):
            return _UNKNOWN  # It may be gigabytes of data.
        try:
            PickledObjects({"it": node.obj}, main_by_value=False, keep_shared=self._kept, private_arrays=True).close()
        except ResourceError as error:
            if any(_pickles_itself(type(holder.obj)) for holder in _ancestors(node)):
                return _UNKNOWN  # That class may well leave it out.
            return match[1] if (match := _REFUSAL.search(str(error))) else str(error)
        return _SAFE


def held_by_worker(graph: ObjectGraph) -> list[Holding]:
    """In a worker that has fetched. A handle that it has opened for itself is safe however the worker starts."""
    alike = {
        _ITEM.sub("[]", node.path): node
        for node in reversed(graph.handles)
        if not node.in_handle and _is_of_interest(node)
    }
    return [_holding(node, _SAFE, _SAFE) for node in alike.values()]


def _is_of_interest(node: Node) -> bool:
    """The globals that code names include many of a library's own. Those matter only if `concurrency` refuses them."""
    return not node.is_global or _ask(node, "thread_unsafe") or connection_of(node) >= 0


def _holding(node: Node, fork: str, spawn: str) -> Holding:
    cls, threads, remedy = type(node.obj), _under_concurrency(node), ""
    if {fork, spawn, threads} - {_SAFE, _UNKNOWN}:
        per_thread = "" if threads in (_SAFE, _UNKNOWN) else ", per_thread=True"
        remedy = f"To use it there, hold resilient_loader.per_worker(lambda: ...{per_thread}) in its place"
        if node.adapter and node.adapter.between_processes:
            remedy = 'To use it there, make it with multiprocessing.get_context("spawn")'
    name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.").removeprefix("_")
    return Holding(node.path, name, fork, spawn, threads, remedy)


def _under_concurrency(node: Node) -> str:
    if _is(node, GeneratorType) or (_ask(node, "thread_unsafe") and not node.is_per_thread):
        return "it serves one thread at a time"
    return _SAFE if node.adapter else _UNKNOWN


def _ask(node: Node, question: str) -> bool:
    return bool(node.adapter and call_adapter(node, question, lambda topic, message: None))


def _is(node: Node, kinds: Any) -> bool:
    return issubclass(type(node.obj), kinds)


def _is_bound_to_its_process(node: Node) -> bool:
    if _is(node, threading.Thread):
        return bool(node.obj.is_alive())
    is_process_pool = _is(node, (ProcessPoolExecutor, multiprocessing.pool.Pool))
    return _is(node, GeneratorType) or (is_process_pool and not _is(node, multiprocessing.pool.ThreadPool))


def _is_foreign(node: Node) -> bool:
    """Whether it is an object of a C extension that no adapter knows, and that keeps its content to itself."""
    cls = type(node.obj)
    layout = layout_of(cls)
    can_be_read = layout.is_opaque or layout.get_dict or layout.slots or layout.container or issubclass(cls, CODE)
    is_python = any("__slots__" in vars(base) for base in cls.__mro__)
    is_plain = package_of(cls.__module__) in _PLAIN_PACKAGES or callable(node.obj)
    return not (node.adapter or can_be_read or is_python or is_plain)


def _pickles_itself(cls: type) -> bool:
    return any(name in vars(base) for base in cls.__mro__ if base.__module__ != "builtins" for name in PICKLING_METHODS)


def _ancestors(node: Node) -> Iterator[Node]:
    while node.parent is not None:
        yield (node := node.parent)


def _unseen(nodes: list[Node]) -> Iterator[str]:
    for node in nodes:
        if node.unread_from is not None and node.matches_below < 2:
            size = layout_of(type(node.obj)).container.__len__(node.obj)
            if size > node.unread_from and not _is_plain_data(items_of(node.obj, 0, 1)[1][0]):
                yield f"handles past the first {node.unread_from} of the {size:,} items of {node.path}"


def _is_plain_data(value: Any, depth: int = 0) -> bool:
    layout = layout_of(type(value))
    if layout.container is not None and depth < 3:
        return all(_is_plain_data(item, depth + 1) for item in items_of(value, 0, 8)[1])
    return type(value) in SCALARS or layout.is_opaque or package_of(type(value).__module__) == "pathlib"
