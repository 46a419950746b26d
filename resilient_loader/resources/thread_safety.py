"""Prepare a dataset's handles for the threads of `concurrency`: enlarge its pools, and refuse what is unsafe."""

from __future__ import annotations

import contextlib
import ctypes
import gzip
import io
import itertools
import mmap
import multiprocessing.managers
import queue
import socket
import subprocess
import tarfile
import time
from collections.abc import Callable, Mapping
from multiprocessing.synchronize import Lock, RLock
from typing import Any

from resilient_loader.resources import per_worker
from resilient_loader.resources.adapters.files import has_position
from resilient_loader.resources.adapters.packages import THREAD_SAFE_PACKAGES
from resilient_loader.resources.attachments import MAX_LENGTH, Attachments
from resilient_loader.resources.edges import CODE, attributes_of, layout_of, package_of
from resilient_loader.resources.file_offsets import Warn
from resilient_loader.resources.isolation import connection_of
from resilient_loader.resources.manager import call_adapter, waits_on_processes
from resilient_loader.resources.named_code import is_native_class
from resilient_loader.resources.object_graph import Node, ObjectGraph
from resilient_loader.resources.serial_calls import serialize_loaded_libraries

_WALKING_SHARE = 0.02  # of the time, at most, goes into walks for which there is no cause
_FEW_REFERENCES = 4096  # Looking at this many takes 0.2 ms.
_OR_ONE = ", or use concurrency=1"
_POINTERS = (ctypes.c_void_p, ctypes._Pointer)
_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper, gzip.GzipFile)


class ThreadSafety:
    """Checks the handles of the process that fetches.

    It checks before every batch, because a handle may appear at any time: in a hook, on first use, or from a
    `per_worker` factory.
    """

    def __init__(self, roots: Mapping[str, Any], threads: int, warn: Warn) -> None:
        self._roots, self._threads, self._warn = roots, threads, warn
        self._attachments: Attachments | None = None  # of the latest walk that has passed
        self._next_walk = 0.0
        self._allowance = 0.0  # seconds for looking through new objects, after which a walk would have cost less
        self._clients: list[tuple[per_worker.PerWorker, int]] = []  # each with the id of the client that was walked
        self._kept_file: Node | None = None
        self._buffers: list[Node] = []
        self._positions: dict[str, int] = {}
        self.unrepeatable: str | None = None  # what the dataset uses that no sample may use twice at once
        self.unknown: str | None = None  # what its threads would share, although nothing shows that they can

    def check(self) -> None:
        """Enlarge every pool to the number of threads. Raises ValueError for a handle that threads cannot share."""
        self._next_walk, began = 0.0, time.thread_time()
        serialize_loaded_libraries()
        graphs = [ObjectGraph({"dataset": self._roots["dataset"]}, width=MAX_LENGTH)]
        proxies = [node.obj for node in graphs[0].instances(per_worker.PerWorker)]
        clients = list(map(per_worker.shared_client, proxies))
        graphs += map(_graph_of, clients)
        self._clients = list(zip(proxies, map(id, clients), strict=True))
        self._widen(ObjectGraph(self._roots, stop_at=[self._roots["dataset"]]))
        for graph in graphs:
            self._check_graph(graph)
        if node := self._kept_file:
            raise _refusal(node)
        self._buffers = _buffers(graphs[0])
        self._refuse_moving_buffers()
        self._attachments, self._allowance = Attachments(graphs), time.thread_time() - began
        self._next_walk = time.monotonic() + self._allowance / _WALKING_SHARE

    def check_changes(self, *, has_opened: bool) -> None:
        """As `check`, but mostly without a walk. `has_opened`: a recent sample has opened a file or a connection."""
        has_new_client = any(id(per_worker.shared_client(proxy)) != walked for proxy, walked in self._clients)
        is_due = time.monotonic() > self._next_walk or self._allowance < 0
        if has_new_client or is_due or self.sees_new_handle(has_opened=has_opened):
            self.check()
        else:
            serialize_loaded_libraries()
            self._refuse_moving_buffers()

    def sees_new_handle(self, *, has_opened: bool) -> bool:
        """Whether one that calls for a walk has appeared. In a large dataset, it looks only if `has_opened`."""
        attachments = self._attachments
        if self._kept_file or attachments is None or not (has_opened or len(attachments) <= _FEW_REFERENCES):
            return self._kept_file is not None
        new, began = attachments.new_objects(), time.thread_time()
        if not new:
            return False
        graph = ObjectGraph({f"new{number}": obj for number, obj in enumerate(new)}, stop_at=[self._roots["dataset"]])
        self._allowance -= time.thread_time() - began
        pools = [node for node in graph.handles if node.adapter and node.adapter.widen]
        found = pools or _thread_unsafe(graph, self._warn) or _unrepeatable(graph)
        return bool(found) or not graph.has_all_datasets

    def note_opened(self, is_its_own: Callable[[object], bool]) -> None:
        """At a sample's end. One of its files that the dataset now holds may be closed again before the next check."""
        attachments = self._attachments
        for obj in attachments.new_objects() if attachments and len(attachments) <= _FEW_REFERENCES else ():
            file: Any = obj.fileobj if type(obj) is tarfile.TarFile else obj
            with contextlib.suppress(AttributeError, ValueError):  # It has no name, or has just been closed.
                if type(file) in _FILES and has_position(file) and is_its_own(file.name):
                    self._kept_file = Node(obj, f"the file {str(file.name)!r}, which it keeps open,", None)

    def check_client(self, client: object, per_thread: bool) -> None:
        """Check a client that a `per_worker` factory has just built."""
        if per_thread:
            self._note_unrepeatable(_graph_of(client))
        else:
            self._check_graph(_graph_of(client))

    def _check_graph(self, graph: ObjectGraph) -> None:
        self._widen(graph)
        refuse_thread_unsafe(graph, self._warn)
        self._note_unrepeatable(graph)
        if node := _unknown(graph):
            self.unknown = _describe(node)

    def _note_unrepeatable(self, graph: ObjectGraph) -> None:
        if node := _unrepeatable(graph):
            self.unrepeatable = _describe(node)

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
    if node := _thread_unsafe(graph, warn):
        raise _refusal(node)


def threads_can_share(dataset: object) -> bool:
    """As far as its objects show."""
    graph = ObjectGraph({"dataset": dataset})
    return not (_thread_unsafe(graph, lambda *advice: None) or _unknown(graph))


def is_or_wraps_a_client(obj: object) -> bool:
    return any(map(_is_known, (obj, *attributes_of(obj).values())))


def _is_known(obj: object) -> bool:
    return any(package_of(base.__module__) in THREAD_SAFE_PACKAGES for base in type(obj).__mro__)


def _unknown(graph: ObjectGraph) -> Node | None:
    """A native object, a queue or a bare connection. What a known client or another library holds is its own affair."""
    inside = graph.branches(lambda it: _is_known(it.obj) or (it.is_global and it.package not in graph.own_packages))
    natives = (node for node in graph.nodes if not node.adapter and node not in inside and _hides_its_state(node.obj))
    sockets = (node for node in graph.instances(socket.socket) if node not in inside and not _is_listening(node.obj))
    return next((node for node in itertools.chain(natives, sockets) if node.is_shared), None) or _unrepeatable(graph)


def _is_listening(server: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        return bool(server.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    return False


def _hides_its_state(obj: object) -> bool:
    cls = type(obj)
    is_plain = (
        issubclass(cls, CODE) or layout_of(cls).is_opaque or (cls.__module__ == "builtins" and "__next__" in vars(cls))
    )
    return issubclass(cls, _POINTERS) or (is_native_class(cls) and not is_plain)


def _describe(node: Node) -> str:
    return f"{node.path}, a {type(node.obj).__name__}"


def _graph_of(client: object) -> ObjectGraph:
    return ObjectGraph({"per_worker(...)": client})


def _thread_unsafe(graph: ObjectGraph, warn: Warn) -> Node | None:
    return next((it for it in graph.handles if it.is_shared and call_adapter(it, "thread_unsafe", warn)), None)


def _buffers(graph: ObjectGraph) -> list[Node]:
    """The in-memory files. One that lies in a container is left out, because it may serve a single sample."""
    return [node for node in graph.instances((io.BytesIO, mmap.mmap)) if node.is_shared and "[" not in node.path]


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


def stays_at_one(reason: object) -> tuple[str, str]:
    """The topic and the text of the warning that "auto" gives in the place of threads."""
    reason = str(reason).removesuffix(_OR_ONE)
    return "stays at one", f'concurrency="auto" stays at one sample at a time, because {reason}'


def _refusal(node: Node) -> ValueError:
    return ValueError(
        f"concurrency needs a dataset that threads can share, but {node.path} is a {type(node.obj).__name__}, "
        f"which they cannot. Wrap it in resilient_loader.per_worker(lambda: ..., per_thread=True){_OR_ONE}"
    )
