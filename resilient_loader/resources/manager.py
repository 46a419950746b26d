"""What the loader does with the handles that a survey finds: mend them after a fork, and renew them."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from resilient_loader.errors import describe
from resilient_loader.resources import per_worker
from resilient_loader.resources.cut_connections import CutConnections
from resilient_loader.resources.isolation import Isolation, Warn
from resilient_loader.resources.object_graph import Node, ObjectGraph
from resilient_loader.retry.transient import causes


class ResourceManager:
    """One process's view of what the dataset and the user's functions hold."""

    def __init__(self, roots: Mapping[str, Any], warn: Warn, *, in_worker: bool) -> None:
        self.roots, self.warn, self._in_worker = roots, warn, in_worker
        self.cut = CutConnections()

    def after_fork(self, graph: ObjectGraph, isolation: Isolation | None) -> None:
        if isolation is not None:
            isolation.apply_to_worker(self.warn)
            self.cut = CutConnections(isolation)
        for node in held_locks(graph, self.warn):
            message = f"{node.path} was held when the workers started, and has been freed in them"
            self.warn(node.path, f"{message}. What it guards may be half changed: finish that work before iterating")
        for node in graph.handles:
            replacement = call_adapter(node, "after_fork", self.warn)
            if replacement is not None:
                node.replace(replacement)

    def graph(self, error: BaseException | None = None) -> ObjectGraph:
        """Clients may be built at any time, and the frames of an error show some that nothing else leads to."""
        frames = [frame for link in causes(error) for frame in _frames(link)] if error else []
        clients = {f"self{depth}": frame.f_locals.get("self") for depth, frame in enumerate(frames) if _foreign(frame)}
        return ObjectGraph({**self.roots, **clients})

    def hooks(self, graph: ObjectGraph) -> list[Callable[[], object]]:
        """Inner datasets come before their wrappers, and `reinit_fn` last."""
        hooks = [node.obj.reinit_resources for node in reversed(graph.hooked)]
        reinit_fn = self.roots["reinit_fn"]
        return hooks if reinit_fn is None else [*hooks, lambda: reinit_fn(self.roots["dataset"])]

    def renew_pools(self, graph: ObjectGraph) -> None:
        for node in graph.handles:
            call_adapter(node, "renew", self.warn)

    def rebuild_per_worker_clients(self, graph: ObjectGraph, *, shared: bool) -> None:
        # In the main process, the others may belong to the training loop.
        ours = None if self._in_worker else [node.obj for node in graph.instances(per_worker.PerWorker)]
        per_worker.rebuild(ours, shared=shared)


def call_adapter(node: Node, action: str, warn: Warn, *args: object) -> Any:
    function = getattr(node.adapter, action)
    try:
        return function(node.obj, *args) if function else None
    except Exception as error:
        kind = type(node.obj).__name__
        message = f"{node.path} is left as it is: this version of {kind} is not known here ({describe(error)})"
        warn(f"{kind}.{action}", message)
        return None


def held_locks(graph: ObjectGraph, warn: Warn) -> list[Node]:
    """The user's own: a client's adapter answers for those inside it."""
    return [node for node in graph.handles if call_adapter(node, "held", warn) and not node.in_handle]


def waits_on_processes(handles: Iterable[Node]) -> bool:
    return any(node.adapter and node.adapter.between_processes and not node.in_handle for node in handles)


def _frames(error: BaseException) -> list[Any]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _foreign(frame: Any) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("resilient_loader", "tenacity")
