"""The state that a dataset, and a stream's iterator, keep for themselves and offer through `state_dict`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch
from torch.utils.data import Dataset, IterableDataset

from resilient_loader import random_state
from resilient_loader.checksum import checksum_of
from resilient_loader.downloads.mender import Hosts
from resilient_loader.errors import annotate, describe
from resilient_loader.recovery.holdings import Holdings
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.places import CannotWrite, Change
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.resources.edges import attributes_of
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.transport.exceptions import pack_error, unpack_error
from resilient_loader.transport.messages import Advice
from resilient_loader.transport.worker_state import WorkerState

_CHEAP = 0.005  # seconds for one `state_dict` that are not worth sparing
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


@dataclass
class SeenOfSamples:
    """What a dataset's samples have done so far, which says what is worth saving before each of them."""

    samples: int = 0
    sample_seconds: float = 0.0  # in the latest batch
    drawn: set[str] = field(default_factory=set)  # the global generators, as fields of `GlobalRngState`
    has_refused_threads: bool = False


class DatasetState:
    """Saves and loads one dataset's state. It outlives an epoch, because a load may linger into the next.

    Hugging Face's streams, for one, start every later iteration from the last state that was loaded. The user asked
    for no load, so the loader has to notice that, by `state_after_load`, and undo the load.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.holdings = Holdings(lambda: ObjectGraph({"dataset": dataset}))
        self.seen, self.hosts = SeenOfSamples(), Hosts()
        self.records = WorkerState()  # Without workers, what the latest iterator has left for the next.
        self.unresumed = WorkerState()  # Likewise, a checkpoint's state that it had no batch to take over with.
        self.is_fetching = False
        self.may_lack_edits = False  # of an earlier process, out of a snapshot's reach, until a batch has been read
        self.state_after_load: bytes | None = None  # the state one sample after the latest load
        self.error: bytes | None = None  # the one that the latest `save` met
        self._usable = self._may_hold_a_state = True
        self._not_before = self._latest_seconds = 0.0
        self._advice: Advice | None = None
        self._assigned: dict[tuple[int, str], Change] = {}

    def begin(self, graph: ObjectGraph) -> None:
        """Fetching begins, with the objects as `graph` shows them."""
        self.holdings.begin(graph)
        self._may_hold_a_state = "_owner" in vars(self) or _may_hold_a_state(graph)

    @functools.cached_property
    def _owner(self) -> Any:
        if is_stateful(self.dataset) or isinstance(self.dataset, IterableDataset):
            return self.dataset
        if not self._may_hold_a_state:
            return None
        parts = list(_inner_stateful_datasets(self.dataset, {id(self.dataset)}))
        return _InnerDatasets(parts) if parts else None

    @property
    def is_due(self) -> bool:
        """False for a while after a costly `save`."""
        return time.monotonic() >= self._not_before

    @property
    def has_own(self) -> bool:
        return self._usable and is_stateful(self._owner)

    def save(self, iterator: object = None, *, quietly: bool = False) -> bytes | None:
        """`quietly` is for a state from before the first sample, which some datasets cannot give."""
        owners = (self._owner, None if iterator is self.dataset else iterator)
        if not self._usable or not any(map(is_stateful, owners)):
            return None
        try:
            began = time.perf_counter()
            saved = dump_state([owner.state_dict() if is_stateful(owner) else None for owner in owners])  # type: ignore[union-attr]
            seconds = time.perf_counter() - began
            cost, self._latest_seconds = min(seconds, self._latest_seconds), seconds
            self._not_before = time.monotonic() + cost / _SAVING_SHARE if cost > _CHEAP else 0.0
            self.error = None
            return saved
        except NotImplementedError:
            self._usable = False
        except Exception as error:
            if self.error is None and not quietly:  # torch's loader never asks, so the job goes on without it
                self.error = pack_error(error)
                message = f"the dataset's state_dict() failed, so a checkpoint or a restart may too ({describe(error)})"
                self._advice = Advice("state_dict", message)
        return None

    def take_advice(self) -> Advice | None:
        advice, self._advice = self._advice, None
        return advice

    def load(self, saved: bytes) -> None:
        state = pickle.loads(saved)[0]
        if state is not None:
            places = Places.of(ObjectGraph({"dataset": self.dataset}))
            before = Snapshot(places.only(place for place in places.all if not place.is_global))
            # It may hold the global generators, which the loader restores by itself.
            with random_state.preserved(), self.holdings.unnoted():
                self._owner.load_state_dict(state)
            for change in before.changes():
                if change.key is not None:
                    first = self._assigned.get(key := (change.place.address, change.key), change)
                    self._assigned[key] = change._replace(old=first.old)

    def load_iterator(self, saved: bytes, iterator: Any) -> None:
        state = pickle.loads(saved)[1]
        if state is not None:
            iterator.load_state_dict(state)

    def undo_loads(self) -> None:
        """Undo the assignments of `load_state_dict` that nothing has overwritten since."""
        with self.holdings.unnoted():
            for change in self._assigned.values():
                if change.place.value(change.key) is change.live:
                    with contextlib.suppress(CannotWrite):
                        change.undo()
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
