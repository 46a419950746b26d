"""The steps that lead from one object to others, read without running any of the user's code."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import random
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from resilient_loader.resources.adapters import loaded_adapters

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
MAX_ITEMS_READ = 128  # items read from a container, unless they prove to hold handles
SCALARS = frozenset({bool, bytes, complex, float, int, str, type(None)})
_OPAQUE = (torch.Tensor, np.ndarray, np.generic, *GENERATORS)
_OPAQUE_PACKAGES = frozenset({"logging", "pandas", "pyarrow", "typing"})
COLLECTIONS = (list, tuple, set, frozenset, deque)
_CACHED_FUNCTION = type(functools.cache(int))
_MAX_ATTRIBUTES = 10_000

Edge = tuple[str, object, object, object]  # a step of the path, the object there, its holder, and its key in that


def attributes_of(obj: object) -> dict[str, Any]:
    try:
        getter = threading.local.__getattribute__ if issubclass(type(obj), threading.local) else object.__getattribute__
        attributes = getter(obj, "__dict__")  # type: ignore[arg-type]
    except (AttributeError, TypeError):
        return {}
    return attributes if isinstance(attributes, dict) else {}


@functools.cache
def is_user_module(module: object) -> bool:
    """Whether a module is the user's own, as opposed to Python's or an installed library's."""
    module = module or "__main__"
    if not isinstance(module, str):  # Cython's metaclasses have a descriptor there
        return False
    package = module.partition(".")[0]
    if package in ("resilient_loader", "torch") or package in sys.stdlib_module_names:
        return False
    file = vars(sys.modules[module]).get("__file__") if module in sys.modules else None
    return package == "__main__" or not any(folder in (file or "") for folder in ("site-packages", "dist-packages"))


def user_modules() -> list[ModuleType]:
    modules = list(sys.modules.items())
    return [
        module for name, module in modules if type(module) is ModuleType and is_user_module(name) and module.__spec__
    ]


def edges_of(obj: Any) -> Iterator[Edge]:
    """The objects that `obj` refers to directly."""
    cls = type(obj)
    if issubclass(cls, _OPAQUE) or str(cls.__module__).partition(".")[0] in _OPAQUE_PACKAGES:
        return
    if issubclass(cls, ModuleType):
        if is_user_module(obj.__name__):
            yield from _globals(vars(obj), [name for name in vars(obj) if name[:2] != "__"], include_code=False)
    elif issubclass(cls, type):
        yield from _class_edges(obj)
    elif cls is FunctionType:
        yield from _function_edges(obj)
    elif cls is FrameType:
        yield from ((name, value, None, None) for name, value in obj.f_locals.items())
        yield from _code_edges(obj.f_code, obj.f_globals)
    elif cls in (MethodType, BuiltinMethodType):
        yield ".__self__", obj.__self__, None, None
        yield "", getattr(obj, "__func__", None), None, None
    elif cls is property:
        yield "", obj.fget, None, None
    elif cls is _CACHED_FUNCTION:
        yield from (("()", held, None, None) for held in gc.get_referents(obj)[:MAX_ITEMS_READ])
    else:
        yield from _instance_edges(obj)


def _instance_edges(obj: Any) -> Iterator[Edge]:
    cls: type = type(obj)
    attributes = attributes_of(obj)
    yield from (
        (f".{name}", value, attributes, name) for name, value in list(islice(attributes.items(), _MAX_ATTRIBUTES))
    )
    for name, slot in _slots(cls):
        with contextlib.suppress(AttributeError):
            yield f".{name}", slot.__get__(obj), obj, slot
    if cls.__module__ != "builtins":
        yield "", cls, None, None
    if issubclass(cls, dict):
        for key, value in dict.items(obj):
            yield f"[{key!r}]" if type(key) in SCALARS else "[...]", value, obj, key
    for base in COLLECTIONS:
        if issubclass(cls, base):
            yield "", base.__len__(obj), None, None
            yield from ((f"[{index}]", item, obj, index) for index, item in enumerate(base.__iter__(obj)))


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[tuple[str, MemberDescriptorType]]:
    members = [item for base in cls.__mro__ for item in vars(base).items()]
    return [(name, member) for name, member in members if type(member) is MemberDescriptorType and name != "__dict__"]


def _class_edges(cls: type) -> Iterator[Edge]:
    for base in cls.__mro__:
        if is_user_module(base.__module__):
            # Constructors ran long ago: a worker does not use the globals that only they name.
            members = [(name, value) for name, value in vars(base).items() if name != "__init__"]
            yield from ((f".{name}", value, base, name) for name, value in members if name[:5] != "_abc_")
        elif issubclass(base, Dataset) and not base.__module__.startswith("torch.") and base.__module__ in sys.modules:
            # A dataset from an installed package: its code is too much to follow, but its module may hold a client.
            namespace, handles = vars(sys.modules[base.__module__]), tuple(loaded_adapters())
            yield from _globals(namespace, [name for name, v in namespace.items() if issubclass(type(v), handles)])


def _function_edges(function: FunctionType) -> Iterator[Edge]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield f".<{name}>", cell.cell_contents, cell, "cell_contents"
    yield ".__defaults__", function.__defaults__, None, None
    yield ".__kwdefaults__", function.__kwdefaults__, None, None
    yield from ((f".{name}", value, vars(function), name) for name, value in list(vars(function).items()))
    yield from _code_edges(function.__code__, function.__globals__)


def _code_edges(code: CodeType, namespace: dict[str, Any]) -> Iterator[Edge]:
    """The globals that the user's code names: in its own module, and in the user's modules that it names."""
    if not is_user_module(namespace.get("__name__")):
        return
    names = _names(code)
    modules = [namespace, *(vars(sys.modules[name]) for name in names if name in sys.modules and is_user_module(name))]
    for module in modules:
        for edge in _globals(module, names):
            yield edge
            target = edge[1]
            if (
                type(target) is ModuleType
                and is_user_module(target.__name__)
                and all(m is not vars(target) for m in modules)
            ):
                modules.append(vars(target))


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for inner in code.co_consts if inspect.iscode(inner) for name in _names(inner))]


def _globals(namespace: dict[str, Any], names: Iterable[str], include_code: bool = True) -> Iterator[Edge]:
    for name in names:
        value = namespace.get(name)
        if value is not None and (include_code or not issubclass(type(value), FunctionType | ModuleType | type)):
            yield f"{namespace.get('__name__', '__main__')}.{name}", value, namespace, name
