"""The parts of the user's objects that can change. Here are attributes and containers, and `values` has the rest.

Each kind of place knows how to read itself in about a microsecond, and how to write that back. None of the user's code
is run, and nothing is kept alive that `references` says must not be.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator
from types import CellType, FunctionType
from typing import Any, NamedTuple

from resilient_loader.recovery.references import Unheld, reference_to
from resilient_loader.resources.edges import attributes_of, layout_of, package_of
from resilient_loader.resources.object_graph import Node

ABSENT: Any = object()

_ALL_ABSENT = itertools.repeat(ABSENT)
_PROBED_ITEMS = slice(8)  # of a large list, which show a shuffle
_CELL_CONTENTS = vars(CellType)["cell_contents"]


class CannotWrite(Exception):
    """The place cannot be put back."""


class Change(NamedTuple):
    """One attribute, or one whole place, with what it was and what it has become."""

    place: Place
    key: Any  # None for a whole place
    old: Any
    new: Any
    live: Any = ABSENT  # `new` with the objects themselves, which `redo` needs after `undo` has let go of them

    @property
    def path(self) -> str:
        return self.place.path if self.key is None else f"{self.place.path}.{self.key}"

    def undo(self) -> None:
        self.place.write(self.key, self.old)

    def redo(self) -> None:
        self.place.write(self.key, self.new if self.live is ABSENT else self.live)


Keeps = Callable[[Any], bool]  # whether a snapshot may hold an object


class Place:
    """`read` gives a value to compare with `==`. That of `Contents` is the same object until something changes."""

    is_edited = True  # If not, it is used up, and a lost sample keeps what it has taken.
    is_whole = True  # If not, it is too large, and only some changes show.
    is_only_watched = False  # It is never put back, and a change need not reach the samples.

    def __init__(self, node: Node) -> None:
        self.path, self.is_global, self.address = node.path, node.is_global, id(node.obj)
        self.is_cached = node.is_cached
        self.get = reference_to(node.obj)  # This gives None once the object has gone.

    def read(self) -> Any:
        raise NotImplementedError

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


class Contents(Place):
    """It holds other objects, and is read as a list of them, or of an `Unheld` in the place of one."""

    def __init__(self, node: Node, keeps: Keeps) -> None:
        super().__init__(node)
        self._keeps = keeps
        self._latest: tuple[list[int], list[Any], list[int]] = [], [], []  # addresses, reading, where it has an Unheld

    def live(self, obj: Any) -> list[Any]:
        """A dict gives its keys, followed by its values."""
        raise NotImplementedError

    def read(self) -> list[Any]:
        addresses, reading, unheld = self._latest
        if (obj := self.get()) is None:
            return reading
        live = self.live(obj)
        if not unheld and len(live) == len(reading) and all(map(operator.is_, live, reading)):
            return reading
        now = list(map(id, live))
        if now == addresses:
            for at in unheld:
                if not reading[at].stands_for(live[at]):
                    break
            else:
                return reading
        known = dict(zip(addresses, reading, strict=True))
        reading = [it if known.get(id(it), ABSENT) is it else self._hold(it, known.get(id(it))) for it in live]
        self._latest = now, reading, [at for at, it in enumerate(reading) if type(it) is Unheld]
        return reading

    def _hold(self, obj: object, earlier: object) -> object:
        if type(earlier) is Unheld and earlier.stands_for(obj):
            return earlier
        return obj if self._keeps(obj) else Unheld(obj)

    def _object_for(self, held: Any) -> Any:
        if type(held) is not Unheld:
            return held
        if (obj := held.get()) is None and (obj := next(filter(held.stands_for, self.live(self.get())), None)) is None:
            raise CannotWrite
        return obj


class Members(Contents):
    """The attributes of an object, each of which changes by itself."""

    def members(self, obj: Any) -> dict[str, Any]:
        return attributes_of(obj)

    def live(self, obj: Any) -> list[Any]:
        members = dict.copy(self.members(obj))
        return [*members, *members.values()]

    def changes(self, old: list[Any], new: list[Any]) -> Iterator[Change]:
        was, now = dict(_pairs(old)), dict(_pairs(new))
        for key in was | now:
            if was.get(key, ABSENT) is not now.get(key, ABSENT):
                yield Change(self, key, was.get(key, ABSENT), now.get(key, ABSENT), self.value(key))

    def write(self, key: Any, state: Any) -> None:
        if (obj := self.get()) is not None:
            self._set(obj, key, self._object_for(state))

    def _set(self, obj: Any, key: Any, value: Any) -> None:
        if value is ABSENT:
            dict.pop(attributes_of(obj), key, None)
        else:
            dict.__setitem__(attributes_of(obj), key, value)

    def value(self, key: Any) -> Any:
        return ABSENT if (obj := self.get()) is None else self.members(obj).get(key, ABSENT)

    def load(self, key: Any, value: Any) -> None:
        self.write(key, value)


class Named(Members):
    """The globals of a module, or the attributes of a class, that the code may use."""

    def __init__(self, owner: Any, names: Collection[str], keeps: Keeps) -> None:
        path = owner.get("__name__", "__main__") if type(owner) is dict else f"{owner.__module__}.{owner.__qualname__}"
        super().__init__(Node(owner, path, None, package=package_of(path)), keeps)
        self._names = list(names)

    def members(self, obj: Any) -> dict[str, Any]:
        return dict(_pairs(self.live(obj)))

    def live(self, obj: Any) -> list[Any]:
        return [*self._names, *map((obj if type(obj) is dict else vars(obj)).get, self._names, _ALL_ABSENT)]

    def _set(self, obj: Any, key: Any, value: Any) -> None:
        if value is not ABSENT:
            (dict.__setitem__ if type(obj) is dict else type.__setattr__)(obj, key, value)


class Slots(Members):
    """An object's slots, or the cells in which a function keeps its `nonlocal` variables."""

    def __init__(self, node: Node, keeps: Keeps) -> None:
        super().__init__(node, keeps)
        self._cell_names = list(self.of(node.obj)) if type(node.obj) is FunctionType else []

    def live(self, obj: Any) -> list[Any]:
        if self._cell_names:
            try:
                return [*self._cell_names, *map(_CELL_CONTENTS.__get__, obj.__closure__)]
            except ValueError:  # One is not set.
                pass
        return super().live(obj)

    @staticmethod
    def of(obj: Any) -> dict[str, tuple[Any, Any]]:
        """Each is a descriptor, and the object to give it."""
        if type(obj) is FunctionType:
            cells = zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
            return {sys.intern(f"<{name}>"): (_CELL_CONTENTS, cell) for name, cell in cells}
        return {name: (it, obj) for name, it in layout_of(type(obj)).slots if "__slots__" in vars(it.__objclass__)}

    def members(self, obj: Any) -> dict[str, Any]:
        values = {}
        for name, (descriptor, owner) in self.of(obj).items():
            try:
                values[name] = descriptor.__get__(owner)
            except (AttributeError, ValueError):  # It is not set.
                continue
        return values

    def _set(self, obj: Any, key: Any, value: Any) -> None:
        descriptor, owner = self.of(obj)[key]
        descriptor.__delete__(owner) if value is ABSENT else descriptor.__set__(owner, value)


class Items(Contents):
    """What a list, a deque, a set or a dict holds."""

    def __init__(self, node: Node, keeps: Keeps) -> None:
        super().__init__(node, keeps)
        self._base = _base_of(node.obj)
        self._is_dict = issubclass(self._base, dict)

    def live(self, obj: Any) -> list[Any]:
        return [*self._base.__iter__(obj), *(self._base.values(obj) if self._is_dict else ())]

    def changes(self, old: list[Any], new: list[Any]) -> Iterator[Change]:
        if (len(old) != len(new) or any(map(operator.is_not, old, new))) and (obj := self.get()) is not None:
            yield Change(self, None, old, new, self.live(obj))

    def write(self, key: Any, state: list[Any]) -> None:
        if (obj := self.get()) is not None:
            entries = self._entries(list(map(self._object_for, state)))
            self._base.clear(obj)
            _extend(obj, entries)

    def rebuilt(self, state: list[Any]) -> Any:
        """A container with what `read` has given."""
        return self._base(self._entries(state))

    def _entries(self, state: list[Any]) -> list[Any]:
        return _pairs(state) if self._is_dict else state

    def value(self, key: Any) -> Any:
        return self.get()

    def load(self, key: Any, value: Any) -> None:
        if not isinstance(value, self._base):
            raise CannotWrite
        self.write(None, self.live(value))


class Extent(Place):
    """A container that is too large to copy. What has been added at its end can be taken away again."""

    is_whole = False

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._base = _base_of(node.obj)

    def read(self) -> tuple[int, ...]:
        if (obj := self.get()) is None:
            return (0,)
        return self._base.__len__(obj), *map(id, list.__getitem__(obj, _PROBED_ITEMS) if self._base is list else ())

    def changes(self, old: tuple[int, ...], new: tuple[int, ...]) -> Iterator[Change]:
        """A change has the length to keep, and the items that follow. Those are None unless it has only grown."""
        if old == new or (obj := self.get()) is None:
            return
        if old[1:] != new[1:] or new[0] < old[0] or (base := self._base) is set:
            yield Change(self, None, (old[0], None), (new[0], None))
            return
        latest = reversed(base.items(obj)) if issubclass(base, dict) else base.__reversed__(obj)
        yield Change(self, None, (old[0], []), (old[0], list(itertools.islice(latest, new[0] - old[0]))[::-1]))

    def write(self, key: Any, state: tuple[int, list[Any] | None]) -> None:
        (length, rest), obj, base = state, self.get(), self._base
        if rest is None or obj is None:
            raise CannotWrite
        while base.__len__(obj) > length:
            (base.popitem if issubclass(base, dict) else base.pop)(obj)
        _extend(obj, rest)


def _pairs(keys_and_values: list[Any]) -> list[tuple[Any, Any]]:
    half = len(keys_and_values) // 2
    return list(zip(keys_and_values[:half], keys_and_values[half:], strict=False))


def _base_of(container: Any) -> Any:
    """An OrderedDict keeps its order apart from the dict that it is."""
    return OrderedDict if issubclass(type(container), OrderedDict) else layout_of(type(container)).container


def _extend(container: Any, items: list[Any]) -> None:
    if issubclass(base := _base_of(container), dict):
        for key, item in items:
            base.__setitem__(container, key, item)
    else:
        (base.extend if base in (list, deque) else base.update)(container, items)
