"""The parts of the user's objects that can change: attributes, globals, containers, arrays, generators and positions.

Each kind of place knows how to read itself in well under a microsecond, and how to write that back. None of the user's
code is run.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import itertools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator
from functools import partial
from types import CellType
from typing import Any, NamedTuple

import numpy as np
import torch

from resilient_loader import random_state
from resilient_loader.resources.edges import layout_of, package_of
from resilient_loader.resources.object_graph import Node

ABSENT: Any = object()

_PROBED_ITEMS, _PROBED_BYTES = 8, 256  # at the start of a large list or array, which show a shuffle
_CELL_CONTENTS = vars(CellType)["cell_contents"]


class CannotWrite(Exception):
    """The place cannot be put back."""


class Change(NamedTuple):
    """One attribute, or one whole place, with what it was and what it has become."""

    place: Place
    key: Any  # None for a whole place
    old: Any
    new: Any

    @property
    def path(self) -> str:
        return self.place.path if self.key is None else f"{self.place.path}.{self.key}"

    def undo(self) -> None:
        self.place.write(self.key, self.old)

    def redo(self) -> None:
        self.place.write(self.key, self.new)


class Place:
    """`read` gives a value to compare with `==`, unless `holds_objects`: then it gives a dict or a list of them."""

    holds_objects = False
    is_edited = True  # If not, it is used up, and a lost sample keeps what it has taken.
    read: Callable[[], Any]

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def path(self) -> str:
        return self.node.path

    def changes(self, old: Any, new: Any) -> Iterator[Change]:
        if old != new:
            yield Change(self, None, old, new)

    def write(self, key: Any, state: Any) -> None:
        raise CannotWrite

    def value(self, key: Any) -> Any:
        """What another process would need of it."""
        return ABSENT

    def load(self, key: Any, value: Any) -> None:
        """Take what `value` has given in another process."""
        raise CannotWrite


class Members(Place):
    """The attributes of an object, each of which changes by itself."""

    holds_objects = True

    def __init__(self, node: Node, members: dict[str, Any]) -> None:
        self.node, self._members, self.read = node, members, partial(dict.copy, members)

    def changes(self, old: dict[Any, Any], new: dict[Any, Any]) -> Iterator[Change]:
        for key in old | new:
            if old.get(key, ABSENT) is not new.get(key, ABSENT):
                yield Change(self, key, old.get(key, ABSENT), new.get(key, ABSENT))

    def write(self, key: Any, state: Any) -> None:
        if state is ABSENT:
            dict.pop(self._members, key, None)
        else:
            dict.__setitem__(self._members, key, state)

    def value(self, key: Any) -> Any:
        return self.read().get(key, ABSENT)

    def load(self, key: Any, value: Any) -> None:
        self.write(key, value)


class Named(Members):
    """The globals of a module, or the attributes of a class, that the code may use."""

    def __init__(self, owner: Any, names: Collection[str]) -> None:
        self._class = None if type(owner) is dict else owner
        self._members = members = vars(owner) if self._class else owner
        path = f"{owner.__module__}.{owner.__qualname__}" if self._class else owner.get("__name__", "__main__")
        self.node, names = Node(owner, path, None, package=package_of(path)), list(names)
        self.read = lambda: dict(zip(names, map(members.get, names, itertools.repeat(ABSENT)), strict=True))

    def write(self, key: Any, state: Any) -> None:
        if self._class is None:
            super().write(key, state)
        elif state is not ABSENT:
            type.__setattr__(self._class, key, state)


class Described(Members):
    """An object's slots, or the cells in which a function keeps its `nonlocal` variables."""

    def __init__(self, node: Node, members: dict[str, tuple[Any, Any]]) -> None:
        """Each member is a descriptor, and the object to give it."""
        self.node, self._members, self.read = node, members, partial(_read_described, members)

    @classmethod
    def cells(cls, node: Node) -> Described:
        cells = zip(node.obj.__code__.co_freevars, node.obj.__closure__, strict=True)
        return cls(node, {f"<{name}>": (_CELL_CONTENTS, cell) for name, cell in cells})

    def write(self, key: Any, state: Any) -> None:
        descriptor, owner = self._members[key]
        if state is ABSENT:
            descriptor.__delete__(owner)
        else:
            descriptor.__set__(owner, state)


def _read_described(members: dict[str, tuple[Any, Any]]) -> dict[str, Any]:
    values = {}
    for name, (descriptor, owner) in members.items():
        try:
            values[name] = descriptor.__get__(owner)
        except (AttributeError, ValueError):  # It is not set.
            continue
    return values


class Items(Place):
    """What a list, a deque, a set or a dict holds. A dict is read as its keys, followed by its values."""

    holds_objects = True

    def __init__(self, node: Node) -> None:
        self.node, self._base = node, _base_of(obj := node.obj)
        if issubclass(base := self._base, dict):
            self.read = lambda: [*base.__iter__(obj), *base.values(obj)]
        else:
            self.read = partial(list.copy, obj) if base is list else lambda: list(base.__iter__(obj))

    def changes(self, old: list[Any], new: list[Any]) -> Iterator[Change]:
        if len(old) != len(new) or any(map(operator.is_not, old, new)):
            yield Change(self, None, old, new)

    def write(self, key: Any, state: list[Any]) -> None:
        self._base.clear(self.node.obj)
        _extend(self.node.obj, self._entries(state))

    def rebuilt(self, state: list[Any]) -> Any:
        """A container with what `read` has given."""
        return self._base(self._entries(state))

    def _entries(self, state: list[Any]) -> list[Any]:
        half = len(state) // 2
        return list(zip(state[:half], state[half:], strict=False)) if self._is_dict else state

    def value(self, key: Any) -> Any:
        return self.node.obj

    def load(self, key: Any, value: Any) -> None:
        if not isinstance(value, self._base):
            raise CannotWrite
        self.write(None, [*value, *value.values()] if self._is_dict else list(value))

    @property
    def _is_dict(self) -> bool:
        return issubclass(self._base, dict)


class Extent(Place):
    """A container that is too large to copy. What has been added at its end can be taken away again."""

    def __init__(self, node: Node) -> None:
        self.node, self._base = node, _base_of(obj := node.obj)
        length, first = partial(self._base.__len__, obj), partial(list.__getitem__, obj, slice(_PROBED_ITEMS))
        self.read = (lambda: (length(), *map(id, first()))) if self._base is list else lambda: (length(),)

    def changes(self, old: tuple[int, ...], new: tuple[int, ...]) -> Iterator[Change]:
        """A change has the length to keep, and the items that follow. Those are None unless it has only grown."""
        if old == new:
            return
        if old[1:] != new[1:] or new[0] < old[0] or self._base is set:
            yield Change(self, None, (old[0], None), (new[0], None))
            return
        obj, base = self.node.obj, self._base
        latest = reversed(base.items(obj)) if issubclass(base, dict) else base.__reversed__(obj)
        yield Change(self, None, (old[0], []), (old[0], list(itertools.islice(latest, new[0] - old[0]))[::-1]))

    def write(self, key: Any, state: tuple[int, list[Any] | None]) -> None:
        (length, rest), obj, base = state, self.node.obj, self._base
        if rest is None:
            raise CannotWrite
        while base.__len__(obj) > length:
            (base.popitem if issubclass(base, dict) else base.pop)(obj)
        _extend(obj, rest)


def _base_of(container: Any) -> Any:
    """An OrderedDict keeps its order apart from the dict that it is."""
    return OrderedDict if issubclass(type(container), OrderedDict) else layout_of(type(container)).container


def _extend(container: Any, items: list[Any]) -> None:
    if issubclass(base := _base_of(container), dict):
        for key, item in items:
            base.__setitem__(container, key, item)
    else:
        (base.extend if base in (list, deque) else base.update)(container, items)


class Array(Place):
    """A contiguous array or tensor in this process's own memory. Of a large one, only the start is watched."""

    def __init__(self, node: Node, *, is_whole: bool) -> None:
        self.node, self.is_whole = node, is_whole
        self.read = partial(bytes_of, node.obj, None if is_whole else _PROBED_BYTES)

    def write(self, key: Any, state: bytes) -> None:
        if not self.is_whole or len(state) != self.node.obj.nbytes:
            raise CannotWrite
        ctypes.memmove(_address_of(self.node.obj), state, len(state))

    def value(self, key: Any) -> Any:
        return self.node.obj

    def load(self, key: Any, value: Any) -> None:
        if type(value) is not type(obj := self.node.obj) or (value.dtype, value.shape) != (obj.dtype, obj.shape):
            raise CannotWrite
        self.write(None, bytes_of(value))


class Shared(Place):
    """Memory that other processes may write to. So it is watched, and never put back."""

    def __init__(self, node: Node, memory: Any) -> None:
        self.node, self.read = node, partial(bytes_of, memory, _PROBED_BYTES)


def bytes_of(array: Any, most: int | None = None) -> bytes:
    if type(array) is torch.Tensor:  # `numpy()` would mark the storage as one that can never be resized.
        return ctypes.string_at(array.data_ptr(), min(array.nbytes, most or array.nbytes))
    return bytes(np.ndarray.tobytes(array) if most is None else np.frombuffer(array, np.uint8)[:most].tobytes())


def _address_of(array: Any) -> int:
    return int(array.data_ptr() if type(array) is torch.Tensor else array.ctypes.data)


class RandomGenerator(Place):
    is_edited = False

    def __init__(self, node: Node) -> None:
        self.node, self.read = node, random_state.state_reader(node.obj)

    def write(self, key: Any, state: Any) -> None:
        random_state.write_state(self.node.obj, state)


class Position(Place):
    """How far a file has been read, or an iterator advanced."""

    @property
    def path(self) -> str:
        return f"{self.node.path}.<position>"

    def value(self, key: Any) -> Any:
        return ABSENT if (position := self.read()) is None else position

    def load(self, key: Any, value: Any) -> None:
        self.write(None, value)


class FilePosition(Position):
    def __init__(self, node: Node) -> None:
        self.node, self.read = node, partial(_tell, node.obj)

    def write(self, key: Any, state: int | None) -> None:
        if not self.node.obj.closed:  # A hook may have closed it.
            if state is None:
                raise CannotWrite
            self.node.obj.seek(state)


def _tell(file: Any) -> int | None:
    """None if it is closed, and for a text file in the middle of a loop over its lines."""
    try:
        return int(file.tell())
    except (OSError, ValueError):
        return None


class IteratorPosition(Position):
    """An iterator over a list, a tuple or a range, by the number of items that are left."""

    is_edited = False

    def __init__(self, node: Node) -> None:
        self.node, self._recipe = node, node.obj.__reduce__()
        self.read = lambda: node.obj.__length_hint__()

    def write(self, key: Any, state: int) -> None:
        build, arguments, *_ = self._recipe
        fresh = build(*arguments)
        if (taken := fresh.__length_hint__() - state) < 0:
            raise CannotWrite
        deque(itertools.islice(fresh, taken), maxlen=0)
        with contextlib.suppress(TypeError):
            self.node.obj.__setstate__(fresh.__reduce__()[2])
        if self.read() != state:  # One that has ended cannot go back, nor can one over a range since Python 3.12.
            _replace(self.node, fresh)


class CountPosition(Position):
    """An `itertools.count` of integers."""

    is_edited = False

    def __init__(self, node: Node) -> None:
        self.node, (_, *self._step) = node, _arguments_of(node.obj)
        self.read = lambda: _arguments_of(node.obj)[0]

    def write(self, key: Any, state: int) -> None:
        _replace(self.node, itertools.count(state, *self._step))


def _arguments_of(count: Any) -> list[int]:
    return [int(number) for number in repr(count).removeprefix("count(").removesuffix(")").split(",")]


def _replace(node: Node, new: Any) -> None:
    if any(holder is None or issubclass(type(holder), tuple) for holder, _ in node.holders):
        raise CannotWrite
    node.replace(new)


class GeneratorFrame(Place):
    """A generator function's progress, which shows in its variables."""

    def __init__(self, node: Node) -> None:
        generator = node.obj
        self.node = node
        self.read = lambda: (generator.gi_frame and generator.gi_frame.f_lasti, *map(id, gc.get_referents(generator)))


class CacheSize(Place):
    """The size of a `functools.lru_cache`, which can only be emptied. Its entries are whole, so they stay."""

    def __init__(self, node: Node) -> None:
        info = node.obj.cache_info
        self.node, self.read = node, lambda: info().currsize

    def write(self, key: Any, state: int) -> None:
        if state == 0:
            self.node.obj.cache_clear()
