"""Remember which object an attribute had, without keeping alive what the dataset means to be rid of.

Dropping a file flushes it, dropping an LMDB environment lets it be opened again, and dropping a shard frees memory.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container
from enum import Enum
from itertools import count, islice
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from resilient_loader.resources.edges import (
    GENERATORS,
    SCALARS,
    attribute_edges,
    attributes_of,
    items_of,
    layout_of,
    package_of,
)
from resilient_loader.resources.named_code import is_followed

_LIGHT_BYTES, _LIGHT_ITEMS = 1 << 20, 4096
_SEEN_ITEMS, _DEPTH = 4, 3
_ALWAYS_LIGHT = (type, FunctionType, ModuleType, Enum, range, slice, np.generic, np.dtype, torch.dtype, *GENERATORS)
_OF_VALUES = frozenset({"datetime", "decimal", "fractions", "pathlib", "re", "uuid"})


class Unheld:
    """Stands for an object. Without a weak reference, its address and its first items have to identify it."""

    __slots__ = ("_address", "_outline", "get")

    def __init__(self, obj: object) -> None:
        self._address, self._outline = id(obj), _outline_of(obj)
        self.get: Callable[[], Any] = weakref.ref(obj) if can_be_weak(obj) else type(None)

    def stands_for(self, obj: object) -> bool:
        if (held := self.get()) is not None or can_be_weak(obj):
            return held is obj
        return (id(obj), _outline_of(obj)) == (self._address, self._outline)


def can_be_weak(obj: object) -> bool:
    return type(obj).__weakrefoffset__ != 0


def reference_to(obj: object) -> Callable[[], Any]:
    return weakref.ref(obj) if can_be_weak(obj) else lambda: obj


def reference_by_attribute(owner: object, name: str) -> Callable[[], Any]:
    """To whatever `owner` has under that name."""
    get_owner = weakref.ref(owner)
    return lambda: None if (obj := get_owner()) is None else attributes_of(obj).get(name)


def is_light(obj: Any, *, of_any_size: bool = False, alive: Container[int] = (), depth: int = _DEPTH) -> bool:
    """Whether nobody could notice that it lives a little longer. A container is judged by its first items.

    `alive` has the addresses of objects that count for nothing inside another, as a dataset does in its cache's keys.
    """
    cls = type(obj)
    if cls in SCALARS:
        return of_any_size or cls not in (bytes, str) or len(obj) <= _LIGHT_BYTES
    if cls is object or cls is count or issubclass(cls, _ALWAYS_LIGHT) or package_of(cls.__module__) in _OF_VALUES:
        return True
    if cls is np.ndarray or cls is torch.Tensor:
        whole = obj.base if cls is np.ndarray else obj._base
        size = 0 if of_any_size else obj.nbytes if cls is np.ndarray else obj.numel() * obj.element_size()
        return size <= _LIGHT_BYTES and (whole is None or is_light(whole, of_any_size=of_any_size))
    base = layout_of(cls).container
    if base is not None and (of_any_size or base.__len__(obj) <= _LIGHT_ITEMS):
        parts = items_of(obj, 0, _SEEN_ITEMS)[1]
    elif base is None and (is_followed(cls.__module__) or cls is SimpleNamespace):
        parts = list(attributes_of(obj).values()) or _in_a_link(obj)
    else:
        return False
    if hasattr(cls, "__del__") or not (parts or base):
        return False
    return all(
        id(it) in alive or (depth > 0 and is_light(it, of_any_size=of_any_size, alive=alive, depth=depth - 1))
        for it in parts
    )


def _in_a_link(obj: object) -> list[Any]:
    """What the slots of a linked list's node hold, apart from its neighbours. For any other object, nothing."""
    slots = [it for _, it, holder, _ in attribute_edges(obj) if holder is obj]
    return [it for it in slots if type(it) is not type(obj)] if type(obj) in map(type, slots) else []


def _outline_of(obj: Any) -> object:
    if type(obj) in (bytes, str):
        return len(obj), obj[:64], obj[-64:]
    if (base := layout_of(type(obj)).container) is None:
        return type(obj).__name__
    return [it if type(it) is int else id(it) for it in islice(base.__iter__(obj), 1)]
