"""Notice a change to the dataset between epochs that persistent workers, which have their own copies, will miss."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from resilient_loader.checksum import checksum_of
from resilient_loader.recovery.change_kinds import pattern_of
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.places import Change, Extent, Items, Members, Slots
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.recovery.values import Array
from resilient_loader.resources.edges import package_of
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.transport.worker_state import WorkerState

_MAX_PLACES = 512


class StaleAttributes:
    """Remembers the objects nearest to some roots, as they were when the workers copied them."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        graph = ObjectGraph(roots)
        places, self._names = Places.of(graph, holds_all=True), graph.names
        self._nodes = {id(node.obj): node for node in graph.nodes}
        own = (it for it in places.all if type(it) in (Members, Slots, Items, Extent, Array) and not it.is_global)
        self._copied = Snapshot(places.only(list(own)[:_MAX_PLACES]))

    def warning(self, workers: Iterable[WorkerState]) -> str | None:
        """It names the nearest change that the workers' code may read, and that they do not make themselves."""
        changes, self._copied = self._copied.changes(), Snapshot(self._copied.places)  # Each is judged once.
        kept_up = {pattern for state in workers for pattern in state.carried.changed}
        for change in changes:
            if pattern_of(change.path) not in kept_up and self._may_be_read(change) and _differs(change):
                return (
                    f"{change.path} has changed since the persistent workers started, but they have their own copies "
                    "and still use the old value. Set persistent_workers=False, or keep the value in shared memory, as "
                    "in multiprocessing.Value or torch.tensor(0).share_memory_()"
                )
        return None

    def _may_be_read(self, change: Change) -> bool:
        """The code of torch's own classes is not followed, so any of their attributes may be."""
        node = self._nodes.get(change.place.address)
        name = change.key
        while name is None and node is not None:
            name, node = node.step[1:] if node.step[:1] == "." else None, node.parent
        package = package_of(type(node.obj).__module__) if node else ""
        if package == "accelerate":  # Its shard notes the epoch, and passes it on to the stream, which is what counts.
            return False
        return str(name).strip("<>") in self._names or (package in ("torch", "functools") and name != "training")


def _differs(change: Change) -> bool:
    """Spawning a worker moves a tensor to shared memory, where a change reaches it."""
    obj: Any = change.place.get()
    if type(change.place) is Array:
        return not (hasattr(obj, "is_shared") and obj.is_shared())
    old, new = ((type(it), getattr(it, "__code__", None), checksum_of(it)) for it in (change.old, change.new))
    return old != new
