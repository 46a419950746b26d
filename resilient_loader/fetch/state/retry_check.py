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
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, FunctionType
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset

from resilient_loader.checksum import checksum_of
from resilient_loader.compat.retrace import FailurePoint, Passage, follow
from resilient_loader.compat.torch_internals import writes_to
from resilient_loader.fetch.batch import FetchedBatch
from resilient_loader.fetch.state.variables import NUMBERS, Variable, Variables, is_seeding
from resilient_loader.resources.edges import attributes_of, is_user_module
from resilient_loader.resources.effects.files import raw_file
from resilient_loader.resources.object_graph import Node, ObjectGraph
from resilient_loader.transport.batches import PickledBatch

T = TypeVar("T")

FAILED = object()

_LISTS, _DICTS = (list, deque), (dict, defaultdict, Counter, OrderedDict)
_CONTAINERS = (*_LISTS, *_DICTS, set)
_WATCHED = (*_CONTAINERS, np.ndarray, torch.Tensor)
_ENDLESS = (itertools.cycle, itertools.count)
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

    def as_it_is(self) -> _Held:
        return _Held(self.path, self.now(), self._variable)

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
        iterators = {_Held(node.path, node.obj): node for node in nodes if self._is_iterator(node.obj)}
        self._iterators = {held: _attribute_at(node) for held, node in iterators.items()}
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
        result = follow(work, list(passages.values()), is_users_frame, self._note_take)
        for point, passage in passages.items():
            if not passage.has_passed:
                self._look(point)
            for held, entries in self._changed_by[point].items():
                if self._may_matter(held) and not (held.name in point.handled and held not in self._taken):
                    self.suspects[held] = self.suspects.get(held, 0) + entries
        return result

    def confirm(self, result: Any, again: Callable[[], Any]) -> Any:
        """What to deliver, or `FAILED` if `result` depends on the suspects. `again` may give `FAILED` too.

        What the further runs change is put back, so that later samples do not see it twice.
        """
        if any(held not in self.suspects for held in self._taken):  # Another run would lose an item of its own.
            return FAILED if any(held in self._taken or held.has_shrunk() for held in self.suspects) else result
        expected, is_mended = _checksums(result), all(self.suspects.values())
        as_retried = {held: held.as_it_is() for held in self._held}
        outcomes = []

        def run() -> list[int]:
            outcomes.append(_checksums(again()))
            return outcomes[-1]

        if self._is_the_same(expected, run):
            as_retried = {held: it for held, it in as_retried.items() if not (is_mended and held in self.suspects)}
        # If it fails without the repeated entries, those are how the dataset gets past the fault.
        elif not ((is_mended and not outcomes[0]) or self._varies_anyway(expected, outcomes[0], run)):
            return FAILED
        _restore(as_retried.values())
        if _checksums(result) != expected:  # A further run has reused its buffers.
            result = again()
            _restore(as_retried.values())
        return result

    def used_up(self, error: BaseException) -> list[str]:
        """After a retry that has raised `error` too: the paths from which it has taken an item that is now gone."""
        lent = FailurePoint(error, is_users_frame).appended_later
        lists = [held for held in self._held if type(held.obj) in _LISTS and held.has_shrunk()]
        lists = [held for held in lists if held.name not in lent and not any(it is error for it in held.copy or ())]
        return [held.path for held in (*lists, *self._taken) if type(held.obj) not in _ENDLESS]

    def _is_the_same(self, expected: list[int], run: Callable[[], list[int]]) -> bool:
        """Whether the sample stays the same while the suspects change again."""
        later = [held for held in self._held if held not in self.suspects and self._may_matter(held)]

        def repeats(undone: list[_Held]) -> bool:
            _restore(undone)
            if all(self.suspects.values()):  # Only a later sample might notice an entry that is there twice.
                for held, entries in self.suspects.items():
                    for _ in range(min(len(held.obj) - held.size + entries, len(held.obj))):
                        held.obj.pop()
            return run() == expected

        # It may depend on what it changes after the failing step. Two runs tell that from a cycle that has come round.
        return repeats([]) or (bool(later) and repeats(later) and repeats(later))

    def _varies_anyway(self, expected: list[int], got: list[int], run: Callable[[], list[int]]) -> bool:
        """Whether the sample differs with no change too, and no item is gone for good."""
        if any(held.has_shrunk() or held.copy is None for held in self.suspects):
            return False
        if self._taken:
            return self._varies_with_one_item(_differences(expected, got), run)
        for _ in range(_CONTROLS):
            _restore(self._held)
            if run() not in (expected, []):
                return True
        return False

    def _varies_with_one_item(self, parts: set[int], run: Callable[[], list[int]]) -> bool:
        """Whether each of these parts of the sample also varies while the endless iterators stand still."""
        endless = {it: held.obj for held in self._taken if (it := self._iterators[held]) and type(held.obj) in _ENDLESS}
        if len(endless) < len(self._taken):
            return False
        try:
            for variable, iterator in endless.items():
                variable.set(itertools.repeat(next(iterator)))
            first = run()
            for _ in range(_CONTROLS):
                if first and (other := run()) and not (parts := parts - _differences(first, other)):
                    return True
        finally:
            for variable, iterator in endless.items():
                variable.set(iterator)
        return False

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
        if type(file := raw_file(obj)) is io.FileIO and file.mode in ("wb", "ab", "xb"):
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


def _attribute_at(node: Node) -> Variable | None:
    namespace = attributes_of(node.parent.obj) if node.parent else {}
    is_plain = type(namespace) is dict and namespace.get(name := node.step[1:]) is node.obj
    return Variable(node.path, namespace, name, seeds=False) if is_plain else None


def _ancestors(node: Node) -> Iterator[Node]:
    while node.parent is not None:
        yield (node := node.parent)


def _can_be_watched(obj: Any) -> bool:
    if type(obj) is torch.Tensor:
        return obj.layout is torch.strided and obj.is_cpu and not (obj.requires_grad or obj.is_inference())
    return any(type(obj) is cls for cls in _WATCHED)


def _restore(copies: Iterable[_Held]) -> None:
    for held in copies:
        if held.copy is not None and held.has_changed():
            held.restore()


def _checksums(result: Any) -> list[int]:
    """One for each part of a sample, such as its image and its label. There are none for `FAILED`."""
    if result is FAILED:
        return []
    result = result.batch if type(result) is FetchedBatch else result
    if type(result) is PickledBatch:
        buffers = [torch.empty(0, dtype=torch.uint8).set_(it.storage)[:size] for it, size in result.buffers]
        result = (result.data, *buffers)
    parts = result.items() if type(result) is dict else result if type(result) in (tuple, list) else ()
    return [checksum_of(part) for part in parts or [result]]


def _differences(one: list[int], other: list[int]) -> set[int]:
    return {place for place, pair in enumerate(itertools.zip_longest(one, other)) if pair[0] != pair[1]}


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
