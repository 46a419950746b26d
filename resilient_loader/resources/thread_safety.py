"""Prepare a dataset's handles for the threads of `concurrency`: enlarge its pools, and refuse what is unsafe."""

from __future__ import annotations

import io
import mmap
import multiprocessing.managers
import queue
import subprocess
import time
from collections.abc import Mapping
from multiprocessing.synchronize import Lock, RLock
from types import FunctionType
from typing import Any

from resilient_loader.compat import bytecode
from resilient_loader.resources import per_worker
from resilient_loader.resources.attachments import Attachments
from resilient_loader.resources.edges import is_user_module
from resilient_loader.resources.file_offsets import Warn
from resilient_loader.resources.isolation import connection_of
from resilient_loader.resources.manager import call_adapter, waits_on_processes
from resilient_loader.resources.object_graph import Node, ObjectGraph
from resilient_loader.resources.serial_calls import serialize_loaded_libraries

_WALKING_SHARE = 0.02  # of the time, at most, goes into walks for which there is no cause
# With more new objects than both of these, one walk costs less than looking through them for each batch.
_FEW_NEW_OBJECTS, _NEW_SHARE = 256, 0.02


class ThreadSafety:
    """Checks the handles of the process that fetches.

    It checks before every batch, because a handle may appear at any time: in a hook, on first use, or from a
    `per_worker` factory.
    """

    def __init__(self, roots: Mapping[str, Any], threads: int, warn: Warn) -> None:
        self._roots, self._threads, self._warn = roots, threads, warn
        self._attachments: Attachments | None = None  # None unless the latest walk has passed
        self._next_walk = 0.0
        self._buffers: list[Node] = []
        self._positions: dict[str, int] = {}
        self.unrepeatable: str | None = None  # what the dataset uses that no sample may use twice at once

    def check(self) -> None:
        """Enlarge every pool to the number of threads. Raises ValueError for a handle that threads cannot share."""
        self._attachments, began = None, time.thread_time()
        serialize_loaded_libraries()
        graph = ObjectGraph({"dataset": self._roots["dataset"]})
        graph.follow_installed_datasets()
        attachments = Attachments(graph)
        self._widen(graph)
        self._widen(ObjectGraph(self._roots, stop_at=[self._roots["dataset"]]))
        refuse_thread_unsafe(graph, self._warn)
        self._note_unrepeatable(graph)
        self._buffers = _buffers(graph)
        self._refuse_moving_buffers()
        for node in graph.instances(per_worker.PerWorker):
            self.check_client(per_worker.shared_client(node.obj), per_thread=False)
        self._attachments = attachments
        self._next_walk = time.monotonic() + (time.thread_time() - began) / _WALKING_SHARE

    def check_changes(self) -> None:
        """As `check`, but without a walk if nothing that calls for one has been attached to the dataset."""
        if self._attachments is None or time.monotonic() > self._next_walk or self._has_news(self._attachments):
            self.check()
        else:
            serialize_loaded_libraries()
            self._refuse_moving_buffers()

    def _has_news(self, attachments: Attachments) -> bool:
        if not (new := attachments.new_objects()):
            return False
        if len(new) > max(_FEW_NEW_OBJECTS, _NEW_SHARE * len(attachments)):
            return True
        graph = ObjectGraph({f"new{number}": obj for number, obj in enumerate(new)}, stop_at=[self._roots["dataset"]])
        pools = [node for node in graph.handles if node.adapter and node.adapter.widen]
        return bool(pools or _thread_unsafe(graph, self._warn) or _cursors(graph) or _unrepeatable(graph)) or any(
            type(obj) is io.BytesIO for obj in new
        )

    def check_client(self, client: object, per_thread: bool) -> None:
        """Check a client that a `per_worker` factory has just built."""
        self._note_unrepeatable(graph := ObjectGraph({"per_worker(...)": client}))
        if not per_thread:
            self._widen(graph)
            refuse_thread_unsafe(graph, self._warn)

    def _note_unrepeatable(self, graph: ObjectGraph) -> None:
        if node := _unrepeatable(graph):
            self.unrepeatable = f"{node.path}, a {type(node.obj).__name__}"

    def _refuse_moving_buffers(self) -> None:
        """Refuse an in-memory file whose position has moved: threads may slice one, but not `seek` and `read` it."""
        for node in self._buffers:
            if not node.obj.closed and self._positions.setdefault(node.path, node.obj.tell()) != node.obj.tell():
                self._positions[node.path] = -1
                raise _refusal(node)

    def _widen(self, graph: ObjectGraph) -> None:
        for node in graph.handles:
            call_adapter(node, "widen", self._warn, self._threads)


def refuse_thread_unsafe(graph: ObjectGraph, warn: Warn) -> None:
    graph.follow_installed_datasets()
    if node := _thread_unsafe(graph, warn) or _shared_cursor(graph):
        raise _refusal(node)


def _is_shared(node: Node) -> bool:
    return not node.in_handle and not node.is_per_thread


def _thread_unsafe(graph: ObjectGraph, warn: Warn) -> Node | None:
    return next((it for it in graph.handles if _is_shared(it) and call_adapter(it, "thread_unsafe", warn)), None)


def _buffers(graph: ObjectGraph) -> list[Node]:
    """The in-memory files. One that lies in a container is left out, because it may serve a single sample."""
    return [node for node in graph.instances((io.BytesIO, mmap.mmap)) if _is_shared(node) and "[" not in node.path]


def _cursors(graph: ObjectGraph) -> list[Node]:
    """Libraries' objects that keep a query's result for a later `fetchone`, as DuckDB's connection does."""
    classes = {id(type(node.obj)): type(node.obj) for node in graph.nodes}.items()
    cursors = {
        key
        for key, cls in classes
        if any("fetchone" in vars(base) and not is_user_module(base.__module__) for base in cls.__mro__)
    }
    return [node for node in graph.nodes if id(type(node.obj)) in cursors and _is_shared(node)]


def _shared_cursor(graph: ObjectGraph) -> Node | None:
    """One on which the dataset's code runs queries, with neither a lock nor a `cursor()` for each."""
    if not (cursors := _cursors(graph)):
        return None
    codes = [node.obj.__code__ for node in graph.nodes if type(node.obj) is FunctionType]
    names = {name for code in codes for inner in bytecode.nested(code) for name in inner.co_names}
    has_lock = any(_is_shared(node) and node.adapter and node.adapter.held for node in graph.handles)
    return cursors[0] if "execute" in names and "cursor" not in names and not has_lock else None


def _unrepeatable(graph: ObjectGraph) -> Node | None:
    """A queue, a pipe, a helper program or a bare connection. A client's own parts do not count."""
    proxies = graph.instances(multiprocessing.managers.BaseProxy)
    found = [
        *graph.instances((queue.Queue, queue.SimpleQueue, subprocess.Popen)),
        *(node for node in proxies if hasattr(type(node.obj), "put_nowait")),
        *(node for node in graph.handles if waits_on_processes([node]) or connection_of(node) >= 0),
    ]
    # A lock, as around a shared counter, only makes the second try wait for the first.
    return next((it for it in found if not it.in_handle and not isinstance(it.obj, (Lock, RLock))), None)


def stays_at_one(refusal: ValueError) -> tuple[str, str]:
    """The topic and the text of the warning that "auto" gives where a number would raise `refusal`."""
    return "stays at one", f'concurrency="auto" stays at one sample at a time, because {refusal}'


def _refusal(node: Node) -> ValueError:
    return ValueError(
        f"concurrency needs a dataset that threads can share, but {node.path} is a {type(node.obj).__name__}, "
        "which they cannot. Wrap it in resilient_loader.per_worker(lambda: ..., per_thread=True), or use concurrency=1"
    )
