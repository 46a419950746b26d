"""Prepare a dataset's handles for the threads of `concurrency`: enlarge its pools, and refuse what is unsafe."""

from __future__ import annotations

import io
import mmap
import multiprocessing.managers
import queue
import subprocess
from collections.abc import Mapping
from multiprocessing.synchronize import Lock, RLock
from typing import Any

from resilient_loader.resources import per_worker
from resilient_loader.resources.file_offsets import Warn
from resilient_loader.resources.isolation import connection_of
from resilient_loader.resources.manager import call_adapter, waits_on_processes
from resilient_loader.resources.object_graph import Node, ObjectGraph


class ThreadSafety:
    """Checks the handles of the process that fetches.

    It checks again and again, because a handle may appear at any time: in a hook, on first use, or from a `per_worker`
    factory.
    """

    def __init__(self, roots: Mapping[str, Any], threads: int, warn: Warn) -> None:
        self._roots, self._threads, self._warn = roots, threads, warn
        self._batches = 0
        self._positions: dict[str, int] = {}
        self.unrepeatable: str | None = None  # what the dataset uses that no sample may use twice at once

    def check(self) -> None:
        """Enlarge every pool to the number of threads. Raises ValueError for a handle that threads cannot share."""
        self._widen(ObjectGraph(self._roots))
        graph = ObjectGraph({"dataset": self._roots["dataset"]})
        refuse_thread_unsafe(graph, self._warn)
        self._note_unrepeatable(graph)
        self._refuse_moving_buffers(graph)
        for node in graph.instances(per_worker.PerWorker):
            self.check_client(per_worker.shared_client(node.obj), per_thread=False)

    def check_periodically(self) -> None:
        """Review before batches 1, 2, 4, 8 and so on, because the walk is slow. After a refusal, review every time."""
        next_is_power_of_two = self._batches & (self._batches + 1) == 0
        if next_is_power_of_two:
            self.check()
        self._batches += 1

    def check_client(self, client: object, per_thread: bool) -> None:
        """Check a client that a `per_worker` factory has just built."""
        self._note_unrepeatable(graph := ObjectGraph({"per_worker(...)": client}))
        if not per_thread:
            self._widen(graph)
            refuse_thread_unsafe(graph, self._warn)

    def _note_unrepeatable(self, graph: ObjectGraph) -> None:
        """Look for a queue, a pipe, a helper program or a bare connection. A client's own parts do not count."""
        proxies = graph.instances(multiprocessing.managers.BaseProxy)
        found = [
            *graph.instances((queue.Queue, queue.SimpleQueue, subprocess.Popen)),
            *(node for node in proxies if hasattr(type(node.obj), "put_nowait")),
            *(node for node in graph.handles if waits_on_processes([node]) or connection_of(node) >= 0),
        ]
        # A lock, as around a shared counter, only makes the second try wait for the first.
        if node := next((it for it in found if not it.in_handle and not isinstance(it.obj, (Lock, RLock))), None):
            self.unrepeatable = f"{node.path}, a {type(node.obj).__name__}"

    def _refuse_moving_buffers(self, graph: ObjectGraph) -> None:
        """Refuse an in-memory file whose position has moved: threads may slice one, but not `seek` and `read` it.

        One that lies in a container is allowed, because it may serve a single sample.
        """
        for node in graph.instances((io.BytesIO, mmap.mmap)):
            if not (node.in_handle or node.is_per_thread or node.obj.closed or "[" in node.path):
                position = node.obj.tell()
                if self._positions.setdefault(node.path, position) != position:
                    self._positions[node.path] = -1
                    raise _refusal(node)

    def _widen(self, graph: ObjectGraph) -> None:
        for node in graph.handles:
            call_adapter(node, "widen", self._warn, self._threads)


def refuse_thread_unsafe(graph: ObjectGraph, warn: Warn) -> None:
    graph.follow_installed_datasets()
    for node in graph.handles:
        if not node.in_handle and not node.is_per_thread and call_adapter(node, "thread_unsafe", warn):
            raise _refusal(node)


def stays_at_one(refusal: ValueError) -> tuple[str, str]:
    """The topic and the text of the warning that "auto" gives where a number would raise `refusal`."""
    return "stays at one", f'concurrency="auto" stays at one sample at a time, because {refusal}'


def _refusal(node: Node) -> ValueError:
    return ValueError(
        f"concurrency needs a dataset that threads can share, but {node.path} is a {type(node.obj).__name__}, "
        "which they cannot. Wrap it in resilient_loader.per_worker(lambda: ..., per_thread=True), or use concurrency=1"
    )
