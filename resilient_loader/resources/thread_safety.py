"""Prepare a dataset's handles for the threads of `concurrency`: enlarge its pools, and refuse what is unsafe."""

from __future__ import annotations

import io
import mmap
from collections.abc import Mapping
from typing import Any

from resilient_loader.resources import per_worker
from resilient_loader.resources.file_offsets import Warn
from resilient_loader.resources.manager import call_adapter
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

    def check(self) -> None:
        """Enlarge every pool to the number of threads. Raises ValueError for a handle that threads cannot share."""
        self._widen(ObjectGraph(self._roots))
        graph = ObjectGraph({"dataset": self._roots["dataset"]})
        refuse_thread_unsafe(graph, self._warn)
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
        if not per_thread:
            self._widen(graph := ObjectGraph({"per_worker(...)": client}))
            refuse_thread_unsafe(graph, self._warn)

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


def _refusal(node: Node) -> ValueError:
    return ValueError(
        f"concurrency needs a dataset that threads can share, but {node.path} is a {type(node.obj).__name__}, "
        "which they cannot. Wrap it in resilient_loader.per_worker(lambda: ..., per_thread=True), or use concurrency=1"
    )
