"""The places that hold no other objects: arrays, generators, and positions in files and iterators."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any

import numpy as np
import torch

from resilient_loader import random_state
from resilient_loader.compat import cpython
from resilient_loader.recovery.places import ABSENT, CannotWrite, Change, Place
from resilient_loader.recovery.plain import MAX_BYTES
from resilient_loader.resources.edges import CACHED_FUNCTION, attributes_of
from resilient_loader.resources.named_code import is_followed
from resilient_loader.resources.object_graph import Node

_PROBED_BYTES = 256  # at the start of a large array, which show a shuffle
_INNER_ITERATORS = 8


class Array(Place):
    """A contiguous array or tensor in this process's own memory. Of a large one, only the start is watched."""

    def __init__(self, node: Node, *, is_whole: bool) -> None:
        super().__init__(node)
        self.is_whole, self._latest, self._most = is_whole, b"", None if is_whole else _PROBED_BYTES

    def read(self) -> bytes:
        if (array := self.get()) is not None:
            self._latest = bytes_of(array, self._most)
        return self._latest

    def write(self, key: Any, state: bytes) -> None:
        if (array := self.get()) is None or not self.is_whole or len(state) != array.nbytes:
            raise CannotWrite
        ctypes.memmove(int(array.data_ptr() if type(array) is torch.Tensor else array.ctypes.data), state, len(state))

    def value(self, key: Any) -> Any:
        return self.get()

    def load(self, key: Any, value: Any) -> None:
        if type(value) is not type(obj := self.get()) or (value.dtype, value.shape) != (obj.dtype, obj.shape):
            raise CannotWrite
        self.write(None, bytes_of(value))


class Shared(Array):
    """Memory that other processes may write to."""

    is_only_watched = True

    def __init__(self, node: Node) -> None:
        super().__init__(node, is_whole=False)
        self._most = MAX_BYTES


def bytes_of(array: Any, most: int | None = None) -> bytes:
    if type(array) is torch.Tensor:  # `numpy()` would mark the storage as one that can never be resized.
        return ctypes.string_at(array.data_ptr(), array.nbytes if most is None else min(array.nbytes, most))
    return bytes(np.ndarray.tobytes(array) if most is None else np.frombuffer(array, np.uint8)[:most].tobytes())


class RandomGenerator(Place):
    is_edited = False

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.generator, (holder, key) = node.obj, node.holders[0]
        vars(self)["read"] = random_state.state_reader(node.obj)
        # One that a class holds goes by that class, because an instance may have its own under the same name.
        self.name = f"{holder.__module__}.{holder.__qualname__}.{key}" if issubclass(type(holder), type) else self.path

    def write(self, key: Any, state: Any) -> None:
        random_state.write_state(self.generator, state)


class Position(Place):
    """How far a file has been read, or an iterator advanced."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.path += ".<position>"

    def value(self, key: Any) -> Any:
        return position if type(position := self.read()) is int else ABSENT

    def load(self, key: Any, value: Any) -> None:
        self.write(None, value)


class FilePosition(Position):
    def read(self) -> int | bytes | None:
        """None if it is closed. A text file tells nothing in a loop over its lines, but its own memory changes."""
        try:
            return int((file := self.get()).tell())
        except OSError:
            self.is_only_watched = True
            return _memory_of(file)
        except (AttributeError, ValueError):
            return None

    def write(self, key: Any, state: int | bytes | None) -> None:
        if (file := self.get()) is not None and not file.closed:  # A hook may have closed it.
            if type(state) is not int:
                raise CannotWrite
            file.seek(state)


class _Replaceable(Position):
    """An iterator that may have to be replaced in order to go back."""

    is_edited = False

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._node = Node(node.obj, "", None, holders=node.holders)

    def _replace(self, new: Any) -> None:
        if any(holder is None or issubclass(type(holder), tuple) for holder, _ in self._node.holders):
            raise CannotWrite
        self._node.replace(new)
        self.address = id(new)


class IteratorPosition(_Replaceable):
    """An iterator over a list, a tuple or a range, by the number of items that are left."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._recipe = node.obj.__reduce__()

    def read(self) -> int:
        return int(self._node.obj.__length_hint__())

    def write(self, key: Any, state: int) -> None:
        build, arguments, *_ = self._recipe
        fresh = build(*arguments)
        if (taken := fresh.__length_hint__() - state) < 0:
            raise CannotWrite
        deque(itertools.islice(fresh, taken), maxlen=0)
        with contextlib.suppress(TypeError):
            self._node.obj.__setstate__(fresh.__reduce__()[2])
        if self.read() != state:  # One that has ended cannot go back, nor can one over a range since Python 3.12.
            self._replace(fresh)


class CountPosition(_Replaceable):
    """An `itertools.count` of integers."""

    def read(self) -> int:
        return self._arguments()[0]

    def write(self, key: Any, state: int) -> None:
        self._replace(itertools.count(state, *self._arguments()[1:]))

    def _arguments(self) -> list[int]:
        return [int(number) for number in repr(self._node.obj).removeprefix("count(").removesuffix(")").split(",")]


class OtherIterator(Place):
    """One that cannot go back. Its progress shows in its own memory, or in that of the iterators inside it."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.is_only_watched = type(node.obj) is not GeneratorType  # A generator that has raised is finished.

    def read(self) -> list[Any]:
        iterators, marks = [self.get()], list[Any]()
        for iterator in itertools.islice(iterators, _INNER_ITERATORS):
            frame = iterator.gi_frame if type(iterator) is GeneratorType else None  # Asking makes it one of the parts.
            parts = gc.get_referents(iterator, frame)  # In Python 3.10, it is the frame that holds the variables.
            if type(iterator) is GeneratorType:
                marks += frame and frame.f_lasti, *map(id, parts)
            elif iterator is not None:
                marks.append(_memory_of(iterator))
            parts += [it for part in parts if type(part) is tuple for it in part[:_INNER_ITERATORS]]
            iterators += filter(is_iterator, parts)
        return marks


def is_iterator(obj: object) -> bool:
    return "__next__" in vars(type(obj))


def _memory_of(obj: object) -> bytes:
    return ctypes.string_at(id(obj) + object.__basicsize__, type(obj).__basicsize__ - object.__basicsize__)


class CacheEntries(Place):
    """The size of a `functools.lru_cache`, and its newest key. It can only be emptied, and its entries are whole."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._table = cpython.cache_table(node.obj)
        self._newest: Callable[[], Any] = lambda: ABSENT  # A function is compared without any of the user's code.

    def read(self) -> tuple[int, Callable[[], Any]]:
        if self.get() is None:
            self._table = {}
        with contextlib.suppress(RuntimeError):  # Another thread is adding an entry.
            if (key := next(reversed(self._table), ABSENT)) is not self._newest():
                self._newest = lambda: key
        return len(self._table), self._newest

    def write(self, key: Any, state: tuple[int, Any]) -> None:
        if not state[0] and (function := self.get()) is not None:
            CACHED_FUNCTION.cache_clear(function)

    def compute_again(self, since: tuple[int, Callable[[], Any]]) -> None:
        """Call the function, past the cache, for each entry that has been added since that reading."""
        function = self.get()
        if function is None or not (is_followed(function.__module__) and cpython.is_bounded_cache(function)):
            return  # The table of an unbounded one is put back like any other dict.
        added = list(itertools.takewhile(lambda key: key is not since[1](), reversed(list(self._table))))
        for key in reversed(added):
            args, named = cpython.cached_arguments(key, is_typed=function.cache_parameters()["typed"])
            function.__wrapped__(*args, **named)


class Numbers(Place):
    """The numbers among the attributes of an object whose other contents are native."""

    is_only_watched = True

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.path += ".<numbers>"

    def read(self) -> dict[str, int]:
        return {name: it for name, it in list(attributes_of(self.get()).items()) if type(it) is int}

    def changes(self, old: dict[str, int], new: dict[str, int]) -> Iterator[Change]:
        return (Change(self, None, old[name], it) for name, it in new.items() if old.get(name, it) != it)
