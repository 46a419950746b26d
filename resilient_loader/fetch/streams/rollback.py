"""Put a stream without `state_dict` back as it was when its epoch began, as far as that is safe."""

from __future__ import annotations

import contextlib
import io
import multiprocessing.connection
import multiprocessing.managers
import multiprocessing.queues
import multiprocessing.sharedctypes
import operator
import queue
from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from resilient_loader.resources import per_worker
from resilient_loader.resources.edges import MAX_ITEMS_READ, SCALARS, attributes_of, edges_of
from resilient_loader.resources.object_graph import Node, ObjectGraph

_MAX_ITEMS = 1_000_000  # copied, from all the containers together
_QUEUES = (multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue)
_BETWEEN_PROCESSES = (
    multiprocessing.connection.Connection,
    multiprocessing.managers.BaseProxy,
    multiprocessing.sharedctypes.SynchronizedBase,
)


class MutationDetector:
    """Tells whether iterating has changed a dataset, by the numbers, strings and container sizes within its reach."""

    def __init__(self, graph: ObjectGraph) -> None:
        self._values: dict[str, list[tuple[str, object]]] = {}
        held = [node for node in graph.instances(object) if not node.in_handle]
        for node in held:
            if node.adapter is None and not node.is_per_thread:
                with contextlib.suppress(Exception):
                    edges = islice(edges_of(node.obj), MAX_ITEMS_READ)
                    values = [(step, obj) for step, obj, _, _ in edges if type(obj) in SCALARS and obj is not None]
                    self._values.setdefault(node.path, []).extend(values)
        self.is_complete = not any(map(_is_used_up_by_reading, held))

    def has_changed(self, dataset: Any, ignored: Collection[str] = ()) -> bool:
        """A cache or a client that has been built in the place of a None is no change. `ignored` has paths."""
        now = MutationDetector(ObjectGraph({"dataset": dataset}))

        def differs(path: str) -> bool:
            old, new = (
                [it for it in side._values.get(path, ()) if path + it[0] not in ignored] for side in (self, now)
            )
            return old != new

        return any(map(differs, self._values)) or (self.is_complete and not now.is_complete)


class DatasetRollback:
    """Restores what iterating commonly changes: counters, the order of lists, iterators and file positions.

    Only what a dataset holds itself is put back. Anything further away may belong to the training loop.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        graph = ObjectGraph({"dataset": dataset})
        self.mutations = MutationDetector(graph)
        self._restorers: list[Callable[[], object]] = []
        self._counters: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._unset: list[tuple[dict[str, Any], str]] = []  # attributes that were None
        self._at_pause: tuple[list[dict[str, Any]], list[int]] | None = None
        self._lists: list[tuple[Any, list[Any]]] = []
        self._probes: list[tuple[Callable[[], object], object]] = []
        self._items_left = _MAX_ITEMS
        held = [node for node in graph.instances(object) if not node.in_handle]
        self.reads_a_queue = any(_is(node, _QUEUES) for node in held)
        self.shares_a_source = any(_is(node, _BETWEEN_PROCESSES) or _is_pipe(node) for node in held)
        self._may_use_up = self.shares_a_source
        for node in held:
            remembered = False
            with contextlib.suppress(Exception):  # closed, or it cannot seek
                remembered = self._remember(node)
            self._may_use_up |= not remembered and _is_used_up_by_reading(node)

    def _remember(self, node: Node) -> bool:
        obj, parent = node.obj, node.parent
        is_stage = parent is not None and type(parent.obj) is list and _is(parent.parent, Dataset)
        if _is(node, Dataset) or (is_stage and node.adapter is None):
            live = attributes_of(obj)
            defaults = [item for base in reversed(type(obj).__mro__) for item in vars(base).items()]
            values = {**dict(defaults), **live}
            if counters := {key: value for key, value in values.items() if _is_counter(value)}:
                self._counters.append((live, counters))
            self._unset += [(live, key) for key, value in values.items() if value is None]
            return False
        if not _is(parent, Dataset):
            return False
        if _is(node, io.IOBase) and obj.readable():
            self._watch(obj.tell, obj.seek)
            return True
        if type(obj) in (list, deque) and len(obj) <= self._items_left:
            self._items_left -= len(obj)
            self._lists.append((obj, list(obj)))
        elif type(obj) is np.ndarray and obj.base is None and obj.flags.writeable and obj.size <= self._items_left:
            self._items_left -= obj.size
            self._restorers.append(partial(np.copyto, obj, obj.copy()))
            self._probes.append((lambda: obj.flat[:1024].tobytes(), obj.flat[:1024].tobytes()))
        return False

    def _watch(self, get: Callable[[], object], put: Callable[[Any], object]) -> None:
        self._restorers.append(partial(put, value := get()))
        self._probes.append((get, value))

    def pause(self) -> None:
        """Call this before other code runs: a hook or, without workers, the training loop."""
        self._at_pause = [dict(live) for live, _ in self._counters], [len(live) for live, _ in self._lists]

    def resume(self) -> None:
        """Stop restoring what has changed since `pause`: other code chose it, as a hook chooses the next mirror."""
        if self._at_pause is None:
            return
        (attributes, lengths), self._at_pause = self._at_pause, None
        for before, (live, values) in zip(attributes, self._counters, strict=True):
            for key in [key for key in values if live.get(key) is not before.get(key)]:
                del values[key]
        if lengths:
            self._lists = [entry for entry, length in zip(self._lists, lengths, strict=True) if len(entry[0]) == length]

    def may_have_moved(self) -> bool:
        try:
            moved = any(get() != value for get, value in self._probes)
        except (OSError, ValueError):  # a text file does not tell its position while it is iterated
            return True
        return moved or self._may_use_up or self.mutations.has_changed(self._dataset)

    def restore(self, *, counters: bool) -> None:
        """`counters` restores numbers, and lists that only grew, too. Those may count positions, or else errors."""
        for live, values in self._counters if counters else ():
            live.update({key: value for key, value in values.items() if key in live})
        for live, key in self._unset:  # A stream that keeps its pass's iterator would go on with that.
            cls = type(live.get(key))
            if issubclass(cls, Iterator) and not issubclass(cls, io.IOBase):
                live[key] = None
        for live_items, items in self._lists:
            if counters or len(live_items) < len(items) or any(map(operator.is_not, live_items, items)):
                live_items.clear()
                live_items.extend(items)
        for restorer in self._restorers:
            with contextlib.suppress(OSError, ValueError):  # a hook has closed the file
                restorer()


def _is(node: Node | None, kinds: type | tuple[type, ...]) -> bool:
    return node is not None and issubclass(type(node.obj), kinds)


def _is_counter(value: object) -> bool:
    return type(value) in (int, float, list, deque)


def _is_pipe(node: Node) -> bool:
    return _is(node, io.IOBase) and _is_used_up_by_reading(node) and not node.obj.seekable()


def _is_used_up_by_reading(node: Node) -> bool:
    if _is(node, io.IOBase):
        with contextlib.suppress(Exception):  # detached, or half built
            return not node.obj.closed and bool(node.obj.readable())
        return False
    if _is(node, per_worker.PerWorker):  # it has `__next__` whatever its client is
        return _is_used_up_by_reading(Node(per_worker.shared_client(node.obj), "", node))
    return _is(node, (Iterator, queue.Queue, queue.SimpleQueue))
