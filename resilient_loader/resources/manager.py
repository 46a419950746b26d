"""Reset the handles that a dataset holds after a fork, and renew them before a retry."""

from __future__ import annotations

import functools
import io
import traceback
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.synchronize import Lock, RLock
from typing import Any

from resilient_loader.errors import describe
from resilient_loader.resources import per_worker
from resilient_loader.resources.cut_connections import CutConnections
from resilient_loader.resources.file_offsets import Warn
from resilient_loader.resources.held_files import HeldFiles
from resilient_loader.resources.isolation import Isolation, descriptors_of
from resilient_loader.resources.object_graph import Node, ObjectGraph
from resilient_loader.retry.causes import causes


class ResourceManager:
    """Looks after the handles that the dataset and the user's functions hold in one process.

    Each worker has one, and so has the main process with `num_workers=0`. A forked worker calls `after_fork` once,
    before it fetches. Before a retry, the thread that failed takes a new `graph`, and passes it to `renew_pools`,
    `rebuild_per_worker_clients` and `hooks`.
    """

    def __init__(self, user_objects: Mapping[str, Any], warn: Warn, *, in_worker: bool) -> None:
        self.user_objects, self.warn, self._in_worker = user_objects, warn, in_worker
        self.cut_connections, self.held_files = CutConnections(), HeldFiles()

    @functools.cached_property
    def first_graph(self) -> ObjectGraph:
        """The objects as they were when fetching began. A fork has it from its parent."""
        graph = self.graph()
        self.held_files = HeldFiles(descriptors_of(node.obj for node in graph.instances(io.FileIO)))
        return graph

    def after_fork(self, graph: ObjectGraph, isolation: Isolation | None, *, is_replacement: bool = False) -> None:
        """Make the inherited files, locks and clients safe to use in this worker."""
        self.first_graph = graph
        if isolation is not None:
            self.held_files = isolation.held_files
            if is_replacement:
                self.held_files.reopen_stale()
            isolation.apply_to_worker(self.warn)
            self.cut_connections = CutConnections(isolation)
        held = held_locks(graph)  # These stay so: what they guard may be half changed.
        for node in graph.handles:
            if node in held or node.parent in held:
                continue
            replacement = call_adapter(node, "after_fork", self.warn)
            if replacement is not None:
                node.replace(replacement)

    def graph(self, error: BaseException | None = None) -> ObjectGraph:
        """Walk the objects anew, because clients may be built at any time.

        The frames of `error` add the clients that nothing else leads to.
        """
        frames = [frame for link in causes(error) for frame in _frames(link)] if error else []
        clients = {
            f"self{depth}": frame.f_locals.get("self")
            for depth, frame in enumerate(frames)
            if _is_outside_loader(frame)
        }
        return ObjectGraph({**self.user_objects, **clients})

    def cut_connection_note(self, error: BaseException) -> str | None:
        return self.cut_connections.note_for(error, self.first_graph) if self._in_worker else None

    def hooks(self, graph: ObjectGraph) -> list[Callable[[], object]]:
        """The user's hooks, in the order to run them: inner datasets, then their wrappers, and `reinit_fn` last."""
        hooks = [node.obj.reinit_resources for node in reversed(graph.hooked)]
        reinit_fn = self.user_objects["reinit_fn"]
        return hooks if reinit_fn is None else [*hooks, lambda: reinit_fn(self.user_objects["dataset"])]

    def renew_pools(self, graph: ObjectGraph) -> None:
        for node in graph.handles:
            call_adapter(node, "renew", self.warn)

    def rebuild_per_worker_clients(self, graph: ObjectGraph, *, shared: bool) -> None:
        # A worker rebuilds all clients. In the main process, one outside the graph may belong to the training loop.
        proxies = None if self._in_worker else [node.obj for node in graph.instances(per_worker.PerWorker)]
        per_worker.rebuild(proxies, shared=shared)


def call_adapter(node: Node, action: str, warn: Warn, *args: object) -> Any:
    """Call the adapter's field `action` on the node's object, if it has one. A failure gives a warning and None."""
    function = getattr(node.adapter, action)
    try:
        return function(node.obj, *args) if function else None
    except Exception as error:
        type_name = type(node.obj).__name__
        message = f"{node.path} is left as it is: this version of {type_name} is not known here ({describe(error)})"
        warn(f"{type_name}.{action}", message)
        return None


def held_locks(graph: ObjectGraph) -> list[Node]:
    """The user's own locks that another thread holds. Locks inside a client are left to the client's adapter."""
    return [node for node in graph.handles if not node.in_handle and call_adapter(node, "held", lambda *_: None)]


def waits_on_processes(handles: Iterable[Node]) -> bool:
    """Whether there is a queue, pipe or lock among them that is shared with other processes."""
    return any(node.adapter and node.adapter.between_processes and not node.in_handle for node in handles)


def meets_other_processes(handles: Iterable[Node]) -> bool:
    """Like `waits_on_processes`, without the plain locks, which no worker holds between two batches."""
    return waits_on_processes(node for node in handles if not isinstance(node.obj, Lock | RLock))


def _frames(error: BaseException) -> list[Any]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _is_outside_loader(frame: Any) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("resilient_loader", "tenacity")
