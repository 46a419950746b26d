"""The steps that lead from one object to others, read without running any of the user's code."""

from __future__ import annotations

import contextlib
import functools
import gc
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from types import (
    BuiltinMethodType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch

from resilient_loader.class_cache import per_class
from resilient_loader.compat.cpython import cache_table, is_bounded_cache

_NUMPY_GENERATORS = (np.random.RandomState, np.random.Generator, np.random.BitGenerator, np.random.SeedSequence)
GENERATORS = (random.Random, *_NUMPY_GENERATORS, torch.Generator)
MAX_ITEMS_READ = 128  # items read from a container, unless they prove to hold handles
LARGE_CONTAINER = 32  # One with more items than this is probably data.
HOOK = "reinit_resources"
INTO_A_CACHE = "()"  # the step from an `lru_cache` to what it holds
SCALARS = frozenset({bool, bytes, complex, float, int, str, type(None)})
SCALAR_IDS = frozenset(map(id, SCALARS))  # Classes go by id, because a metaclass's hash is the user's code.
_OPAQUE = (torch.Tensor, np.ndarray, np.generic, *GENERATORS)
_OPAQUE_PACKAGES = frozenset({"logging", "pandas", "pyarrow", "typing"})
COLLECTIONS = (list, tuple, set, frozenset, deque)
CACHED_FUNCTION = type(functools.cache(int))
CODE = (ModuleType, type, FunctionType, FrameType, MethodType, BuiltinMethodType, property, CACHED_FUNCTION)
_MAX_ATTRIBUTES = 10_000

Edge = tuple[str, object, object, object]  # a step of the path, the object there, its holder, and its key in that


class Layout(NamedTuple):
    """How to read the instances of a class past whatever it overrides."""

    is_opaque: bool
    get_dict: Callable[[Any], Any] | None
    slots: list[tuple[str, MemberDescriptorType]]
    container: Any  # the built-in container that it derives from, or None


def layout_of(cls: type) -> Layout:
    """A class whose metaclass has a hash of its own is not cached, because that is the user's code."""
    if type(cls) is type or type(cls).__hash__ is type.__hash__:
        return _layout(cls)
    return _read_layout(cls)


def _read_layout(cls: type) -> Layout:
    members = [item for base in cls.__mro__ for item in vars(base).items()]
    slots = [(name, member) for name, member in members if type(member) is MemberDescriptorType and name != "__dict__"]
    built_in = (GetSetDescriptorType, MemberDescriptorType)  # A proxy may have a property of this name.
    get_dict = next((it.__get__ for name, it in members if name == "__dict__" and type(it) in built_in), None)
    if issubclass(cls, threading.local):
        get_dict = _dict_of_this_thread
    return Layout(
        is_opaque=issubclass(cls, _OPAQUE) or package_of(cls.__module__) in _OPAQUE_PACKAGES,
        get_dict=None if issubclass(cls, type) else get_dict,
        slots=slots,
        container=next((base for base in (dict, *COLLECTIONS) if issubclass(cls, base)), None),
    )


_layout = per_class(_read_layout)


def _dict_of_this_thread(local: threading.local) -> Any:
    return threading.local.__getattribute__(local, "__dict__")


def attributes_of(obj: object) -> dict[str, Any]:
    cls = type(obj)
    get_dict = (_layout(cls) if type(cls) is type else layout_of(cls)).get_dict
    try:
        attributes: Any = get_dict(obj) if get_dict else None
    except (AttributeError, TypeError):
        return {}
    return attributes if issubclass(type(attributes), dict) else {}


def package_of(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def items_of(container: Any, start: int, stop: int) -> tuple[Sequence[Any], Sequence[Any]]:
    """Some of a container's keys or indices, and their items."""
    base = layout_of(type(container)).container
    if base is dict:
        pairs = list(islice(dict.items(container), start, stop))
        return [key for key, _ in pairs], [item for _, item in pairs]
    items = list(islice(base.__iter__(container), start, stop))
    return range(start, start + len(items)), items


def item_edges(container: Any, keys: Sequence[Any], items: Sequence[Any]) -> Iterator[Edge]:
    for key, item in zip(keys, items, strict=True):
        yield f"[{key!r}]" if type(key) in SCALARS else "[...]", item, container, key


def attribute_edges(obj: Any) -> Iterator[Edge]:
    """The objects that `obj` refers to directly. A container's items, and all that `named_code` finds, are left out."""
    cls = type(obj)
    layout = layout_of(cls)
    if layout.is_opaque or issubclass(cls, ModuleType | type):
        return
    if cls is FunctionType:
        yield from _function_edges(obj)
    elif cls is FrameType:
        yield from ((name, value, None, None) for name, value in obj.f_locals.items())
    elif cls is MethodType or cls is BuiltinMethodType:
        yield ".__self__", obj.__self__, None, None
        yield "", getattr(obj, "__func__", None), None, None
    elif cls is property:
        yield "", obj.fget, None, None
    elif cls is CACHED_FUNCTION:
        yield from ((INTO_A_CACHE, held, None, None) for held in _held_by_cache(obj)[:MAX_ITEMS_READ])
    else:
        yield from _instance_edges(obj, layout)


def _held_by_cache(function: Any) -> list[Any]:
    """Without the table of a bounded one, which must not be written to."""
    table = cache_table(function) if is_bounded_cache(function) else None
    return [it for it in gc.get_referents(function) if it is not table]


def _instance_edges(obj: Any, layout: Layout) -> Iterator[Edge]:
    attributes = attributes_of(obj)
    for name, value in list(islice(dict.items(attributes), _MAX_ATTRIBUTES)):
        yield f".{name}", value, attributes, name
    for name, slot in layout.slots:
        with contextlib.suppress(AttributeError):
            yield f".{name}", slot.__get__(obj), obj, slot
    if type(obj).__module__ != "builtins":
        yield "", type(obj), None, None


def _function_edges(function: FunctionType) -> Iterator[Edge]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield f".<{name}>", cell.cell_contents, cell, "cell_contents"
    yield ".__defaults__", function.__defaults__, None, None
    yield ".__kwdefaults__", function.__kwdefaults__, None, None
    yield from ((f".{name}", value, vars(function), name) for name, value in list(vars(function).items()))
