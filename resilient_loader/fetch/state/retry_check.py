"""Check a retry whose failed attempt has changed something that cannot be rewound.

    url = self.pending.pop()
    return download(url)  # raises, and the retry takes the next one

The retry is watched: what it changes before it passes the place of the failure has now been changed twice. That may be
the next item, or only the next mirror or an entry in a log. Only the sample can tell, so it is fetched once more:

    It is the same      It does not depend on the change. Go on.
    It differs          Raise, unless nothing was taken and it differs without the change too, which leaves no telling.
"""

from __future__ import annotations

import copy
import functools
import io
import itertools
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset

from resilient_loader.checksum import checksum_of
from resilient_loader.compat.retrace import FailurePoint, Passage, following
from resilient_loader.compat.torch_internals import writes_to
from resilient_loader.fetch.batch import FetchedBatch
from resilient_loader.fetch.state.variables import NUMBERS, Variable, Variables, is_seeding
from resilient_loader.resources.edges import is_user_module
from resilient_loader.resources.object_graph import Node, ObjectGraph
from resilient_loader.transport.batches import PickledBatch

T = TypeVar("T")

FAILED = object()

_LISTS, _DICTS = (list, deque), (dict, defaultdict, Counter, OrderedDict)
_CONTAINERS = (*_LISTS, *_DICTS, set)
_WATCHED = (*_CONTAINERS, np.ndarray, torch.Tensor)
_MAX_WATCHED, _MAX_READ = 256, 1 << 16  # objects, and items of each
_CONTROLS = 6  # A coin that the dataset flips with no seed may fall the same way a few times.


class _Held:
    """Something that the user's objects hold, with a copy of it from before the retry unless it is large."""

    def __init__(self, path: str, obj: Any, variable: Variable | None = None) -> None:
        self.path, self.obj, self._variable = path, obj, variable
        self.name = re.findall(r"\w+", re.sub(r"\[.*?]", "", path))[-1]
        self.size, self._mark = _size(obj), _mark(obj)
        self.copy = _copy(obj) if self.size <= _MAX_READ else None

    def now(self) -> Any:
        return self._variable.get() if self._variable else self.obj

    def has_changed(self) -> bool:
        now = self.now()
        if type(now) in _DICTS and now is self.obj:  # One that only grows is a cache.
            return len(now) < self.size or _mark(now)[: len(self._mark)] != self._mark
        return type(now) is not type(self.obj) or _mark(now) != self._mark

    def has_shrunk(self) -> bool:
        return type(self.obj) in _CONTAINERS and _size(self.now()) < self.size

    def repeated_entries(self) -> int:
        """How many entries have been appended, if those are the same as the ones before them."""
        if type(self.obj) not in _LISTS or self.now() is not self.obj or (added := len(self.obj) - self.size) <= 0:
            return 0
        tail = list(itertools.islice(reversed(self.obj), 2 * added))
        return added if checksum_of(tail[:added]) == checksum_of(tail[added:]) else 0

    def restore(self) -> None:
        if self._variable:
            self._variable.set(self.obj)
        if type(self.obj) in _CONTAINERS:
            self.obj.clear()
            fill = self.obj.extend if type(self.obj) in _LISTS else self.obj.update
            fill(self.copy)
        elif type(self.obj) not in NUMBERS and _mark(self.obj) != self._mark:
            self.obj[...] = self.copy


class RetryCheck:
    """Watches one retry with `run`. If there are `suspects` after that, call `confirm`."""

    def __init__(self, variables: Variables, failures: list[FailurePoint]) -> None:
        self._variables, self._failures = variables, failures
        nodes = [node for node in ObjectGraph(variables.roots()).nodes if _is_the_users(node)]
        self._iterators = [_Held(node.path, node.obj) for node in nodes if self._is_iterator(node.obj)]
        advanced = [*variables.counters()[1], *filter(self._is_recomputed, variables.by_path.values())]
        held = {it.path: _Held(it.path, it.get(), it) for it in advanced}
        for node in itertools.islice((node for node in nodes if _can_be_watched(node.obj)), _MAX_WATCHED):
            if node.path not in held:
                held[node.path] = _Held(node.path, node.obj)
        self._held = list(held.values())
        self._taken: dict[_Held, None] = {}  # the iterators that the retry has advanced, in order
        self._changed_by: dict[FailurePoint, dict[_Held, int]] = {}  # each with its repeated entries
        self.suspects: dict[_Held, int] = {}

    def run(self, work: Callable[[], T]) -> T:
        if not (self._held or self._iterators):
            return work()
        passages = {point: Passage(point, functools.partial(self._look, point)) for point in self._failures}
        with following(list(passages.values()), is_users_frame, self._note_take):
            result = work()
        for point, passage in passages.items():
            if not passage.has_passed:
                self._look(point)
            for held, entries in self._changed_by[point].items():
                if self._may_matter(held) and not (held.name in point.handled and held not in self._taken):
                    self.suspects[held] = self.suspects.get(held, 0) + entries
        return result

    def confirm(self, result: Any, again: Callable[[], Any]) -> Any:
        """What to deliver, or `FAILED` if `result` depends on the suspects. `again` may give `FAILED` too.

        It is the latest result, because a run may reuse the buffers of the one before.
        """
        expected = _checksum(result)
        has_taken = bool(self._taken) or any(held.has_shrunk() for held in self.suspects)
        if is_mended := all(self.suspects.values()):  # Only a later sample might notice an entry that is there twice.
            for held, entries in self.suspects.items():
                for _ in range(min(len(held.obj) - held.size + entries, len(held.obj))):
                    held.obj.pop()
        outcome = again()
        if outcome is not FAILED and _checksum(outcome) == expected:
            return outcome
        changed = [held for held in self._held if held.has_changed()]
        if has_taken or any(held.copy is None for held in changed):
            return FAILED
        counts_faults = is_mended and outcome is FAILED  # The entries are how the dataset gets past the fault.
        for _ in range(_CONTROLS):
            for held in changed:
                held.restore()
            outcome = again()
            if counts_faults or _checksum(outcome) != expected:
                return outcome
        return FAILED

    def used_up(self, error: BaseException) -> list[str]:
        """After a retry that has raised `error` too: the paths from which it has taken an item that is now gone."""
        endless = (itertools.cycle, itertools.count)
        lists = [held for held in self._held if type(held.obj) in _LISTS and held.has_shrunk()]
        lists = [held for held in lists if not any(item is error for item in held.copy or ())]
        return [held.path for held in (*lists, *self._taken) if type(held.obj) not in endless]

    def _look(self, point: FailurePoint) -> None:
        changed = (held for held in self._held if held.has_changed())
        self._changed_by[point] = {**dict.fromkeys(self._taken, 0), **{it: it.repeated_entries() for it in changed}}

    def _note_take(self, frame: FrameType, name: str) -> None:
        for held in self._iterators:
            if held.name == name or frame.f_locals.get(name) is held.obj:
                self._taken[held] = None

    def _may_matter(self, held: _Held) -> bool:
        """Not a log, and not a pool, which is as it was once the work is done."""
        return held in self._taken or (held.has_changed() and not self._variables.is_a_log(held.name))

    def _is_recomputed(self, variable: Variable) -> bool:
        return _can_be_watched(variable.get()) and bool(variable.name) and not is_seeding(variable)

    def _is_iterator(self, obj: object) -> bool:
        """The user's own class has its position in attributes, and a file is taken to be read by position."""
        if issubclass(type(obj), io.IOBase) and self._variables.mentions("seek"):
            return False
        return any("__next__" in vars(base) and not is_user_module(base.__module__) for base in type(obj).__mro__)


def is_users_frame(frame: FrameType) -> bool:
    """Also a method of a dataset from an installed package."""
    module, code = frame.f_globals.get("__name__"), frame.f_code
    if type(module) is not str or module.startswith(("resilient_loader.", "torch.")):
        return False
    is_read = code.co_name in ("__getitem__", "__getitems__")
    return is_user_module(module) or (is_read and issubclass(type(frame.f_locals.get("self")), Dataset))


def _is_the_users(node: Node) -> bool:
    """Whether a dataset or the user's own code holds it, perhaps inside other containers."""
    if node.in_handle or node.deferred:
        return False
    holder = next((it.obj for it in _ancestors(node) if type(it.obj) not in (*_CONTAINERS, tuple)), None)
    owner = holder if type(holder) is FunctionType or issubclass(type(holder), type) else type(holder)
    return node.step[:1].isidentifier() or issubclass(type(holder), Dataset) or is_user_module(owner.__module__)


def _ancestors(node: Node) -> Iterator[Node]:
    while node.parent is not None:
        yield (node := node.parent)


def _can_be_watched(obj: Any) -> bool:
    if type(obj) is torch.Tensor:
        return obj.layout is torch.strided and obj.is_cpu and not (obj.requires_grad or obj.is_inference())
    return any(type(obj) is cls for cls in _WATCHED)


def _checksum(result: Any) -> int:
    if type(result) is not FetchedBatch or type(result.batch) is not PickledBatch:
        return checksum_of(result.batch if type(result) is FetchedBatch else result)
    buffers = [torch.empty(0, dtype=torch.uint8).set_(it.storage)[:size] for it, size in result.batch.buffers]
    return checksum_of([result.batch.data, buffers])


def _size(obj: Any) -> int:
    if type(obj) is np.ndarray or type(obj) is torch.Tensor:
        return int(np.prod(obj.shape))
    return len(obj) if type(obj) in _CONTAINERS else 0


def _copy(obj: Any) -> Any:
    return obj.clone() if type(obj) is torch.Tensor else copy.copy(obj) if _can_be_watched(obj) else obj


def _mark(obj: Any) -> list[Any]:
    """Differs after a change. Of a large container it has the size and the first items."""
    if type(obj) is torch.Tensor:
        return [id(obj), writes_to(obj)]
    if type(obj) is np.ndarray:
        return [obj.flat[:_MAX_READ].tobytes()]
    if type(obj) in _DICTS:  # An entry that is no number is a cache's, even if it is replaced.
        return [it for it in list(itertools.islice(obj.values(), _MAX_READ)) if type(it) in NUMBERS and it == it]
    if type(obj) in _CONTAINERS:
        return [len(obj), *map(id, list(itertools.islice(obj, _MAX_READ)))]
    return [repr(obj)] if type(obj) in NUMBERS else []
