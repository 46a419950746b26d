"""The state that a dataset, and a stream's iterator, keep for themselves and offer through `state_dict`."""

from __future__ import annotations

import functools
import itertools
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle
import torch
from torch.utils.data import Dataset, IterableDataset

from resilient_loader import random_state
from resilient_loader.checksum import checksum_of
from resilient_loader.errors import WorkerError, annotate, describe
from resilient_loader.fetch.state.attribute_state import AttributeState
from resilient_loader.resources.attribute_snapshot import ABSENT, AttributeSnapshot, assign
from resilient_loader.resources.edges import attributes_of
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.transport.exceptions import pack_error, unpack_error
from resilient_loader.transport.messages import Advice, WorkerState

_CHEAP = 0.005  # seconds of computing for one `state_dict` that are not worth sparing
_SAVING_SHARE = 0.1  # of a worker's time, at most, goes into one that costs more


def is_stateful(obj: object) -> bool:
    """A Module's `state_dict` is its weights. A wrapper's `__getattr__` would give the state of what it wraps."""
    save = getattr(type(obj), "state_dict", None)
    offers = callable(save) and callable(getattr(type(obj), "load_state_dict", None))
    return offers and not isinstance(obj, torch.nn.Module) and not _needs_arguments(save)


def _needs_arguments(method: Any) -> bool:
    code = getattr(method, "__code__", None)
    return code is not None and code.co_argcount - len(method.__defaults__ or ()) > 1


def _inner_stateful_datasets(wrapper: object, seen: set[int]) -> Iterator[Any]:
    """The outermost datasets with a state inside `Subset`, `ConcatDataset` and the like.

    The order is depth-first, and saved states depend on it. A chain of datasets may be too long for recursion.
    """
    stack = [_member_datasets(wrapper)]
    while stack:
        member = next(stack[-1], None)
        if member is None:
            stack.pop()
        elif id(member) not in seen:
            seen.add(id(member))
            if is_stateful(member):
                yield member
            else:
                stack.append(_member_datasets(member))


def _may_hold_a_state(graph: ObjectGraph) -> bool:
    """This spares a search through thousands of shards, in which a worker would copy each page that it touches."""
    classes = {id(cls := type(node.obj)): cls for node in graph.nodes}.values()
    bases = (base for cls in classes if not issubclass(cls, torch.nn.Module) for base in cls.__mro__)
    return not graph.has_all_datasets or any("load_state_dict" in vars(base) for base in bases)


def _member_datasets(wrapper: object) -> Iterator[Any]:
    for value in list(attributes_of(wrapper).values()):
        cls = type(value)
        members = value.values() if cls is dict else value if cls is list or cls is tuple else [value]
        yield from itertools.takewhile(_is_map_style, members)


def _is_map_style(obj: object) -> bool:
    looks_like_one = issubclass(type(obj), Dataset) or (hasattr(type(obj), "__getitem__") and is_stateful(obj))
    return looks_like_one and not issubclass(type(obj), IterableDataset)


class _InnerDatasets:
    """Gives a wrapper without `state_dict` the states of the datasets inside it."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts

    def state_dict(self) -> list[Any]:
        return [part.state_dict() for part in self._parts]

    def load_state_dict(self, states: list[Any]) -> None:
        for part, state in zip(self._parts, states, strict=True):
            part.load_state_dict(state)


class DatasetState:
    """Saves and loads one dataset's state. It outlives an epoch, because a load may linger into the next.

    Hugging Face's streams, for one, start every later iteration from the last state that was loaded. The user asked
    for no load, so the loader has to notice that, by `state_after_load`, and undo the load.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.attributes = AttributeState(dataset)
        self.state_after_load: bytes | None = None  # the state one sample after the latest load
        self.iterators = 0  # how many the main process has made over this dataset
        self.error: bytes | None = None  # the one that the latest `save` met
        self._graph: ObjectGraph | None = None
        self._usable = True
        self._not_before = 0.0
        self._advice: Advice | None = None
        self._assigned: dict[tuple[int, str], tuple[dict[str, Any], Any, Any]] = {}

    def begin(self, graph: ObjectGraph) -> None:
        """Fetching is about to begin, and `graph` shows the objects as they are now."""
        self._graph = graph
        self.attributes.begin(graph)

    @functools.cached_property
    def _owner(self) -> Any:
        if is_stateful(self.dataset) or isinstance(self.dataset, IterableDataset):
            return self.dataset
        if self._graph is not None and not _may_hold_a_state(self._graph):
            return None
        parts = list(_inner_stateful_datasets(self.dataset, {id(self.dataset)}))
        return _InnerDatasets(parts) if parts else None

    @property
    def is_due(self) -> bool:
        """False for a while after a costly `save`."""
        return time.monotonic() >= self._not_before

    def save(self, iterator: object = None) -> bytes | None:
        owners = (self._owner, None if iterator is self.dataset else iterator)
        if not self._usable or not any(map(is_stateful, owners)):
            return None
        try:
            began = time.thread_time()
            saved = dump_state([owner.state_dict() if is_stateful(owner) else None for owner in owners])  # type: ignore[union-attr]
            cost = time.thread_time() - began
            self._not_before = time.monotonic() + cost / _SAVING_SHARE if cost > _CHEAP else 0.0
            self.error = None
            return saved
        except NotImplementedError:
            self._usable = False
        except Exception as error:
            if self.error is None:  # torch's loader never asks, so the job goes on until the state is needed
                self.error = pack_error(error)
                message = f"the dataset's state_dict() failed, so a checkpoint or a restart may too ({describe(error)})"
                self._advice = Advice("state_dict", message)
        return None

    def restore(self, state: WorkerState, *, is_last_chance: bool) -> None:
        """Load all that a map-style dataset keeps for itself."""
        if state.state_dict_error is not None:
            cause = unpack_error(state.state_dict_error)
            message = f"a new worker cannot go on without the dataset's state_dict(), which raised {describe(cause)}"
            raise WorkerError(message) from cause
        if state.attributes is not None:
            self.attributes.load(state.attributes)
            if is_last_chance:
                self.attributes.restart_tested_counters()
        if state.saved is not None:
            self.load(state.saved)

    def report_not_restored(self, state: WorkerState, report: Callable[[Advice], None]) -> None:
        if state.attributes is not None and state.saved is None:
            for path in self.attributes.not_restored(for_good=True):
                remedy = "If samples depend on it, give the dataset state_dict() and load_state_dict()"
                report(Advice(f"not carried: {path}", f"{path} starts over in a new worker or a resumed job. {remedy}"))

    def take_advice(self) -> Advice | None:
        advice, self._advice = self._advice, None
        return advice

    def load(self, saved: bytes) -> None:
        state = pickle.loads(saved)[0]
        if state is not None:
            before = AttributeSnapshot([node.obj for node in ObjectGraph({"dataset": self.dataset}).instances(object)])
            with random_state.preserved():  # it may hold the global generators, which the loader restores by itself
                self._owner.load_state_dict(state)
            for live, name, old, new in before.changes():
                original = self._assigned.get((id(live), name), (live, old, new))[1]
                self._assigned[id(live), name] = live, original, new

    def load_iterator(self, saved: bytes, iterator: Any) -> None:
        state = pickle.loads(saved)[1]
        if state is not None:
            iterator.load_state_dict(state)

    def undo_loads(self) -> None:
        """Undo the assignments of `load_state_dict` that nothing has overwritten since."""
        for (_, name), (live, original, loaded) in self._assigned.items():
            if live.get(name, ABSENT) is loaded:
                assign(live, name, original)
        self._assigned.clear()


def raise_if_incomplete(states: Iterable[WorkerState]) -> None:
    """Raises the error of a `state_dict` that is missing from one of them."""
    for state in states:
        if state.state_dict_error is not None:
            error = unpack_error(state.state_dict_error)
            annotate(error, "Raised by the dataset's state_dict(), without which the checkpoint would be incomplete.")
            raise error


def state_checksum(saved: bytes | None) -> int:
    """A checksum to compare states by: equal ones can have different pickles."""
    return 0 if saved is None else checksum_of(pickle.loads(saved))


def dump_state(states: object) -> bytes:
    try:
        return pickle.dumps(states)
    except (pickle.PicklingError, AttributeError, TypeError):
        return bytes(cloudpickle.dumps(states))
