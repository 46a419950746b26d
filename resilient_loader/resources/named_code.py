"""Find the globals, class attributes and methods that code names, and so may use.

Only the lists of names are read, and a name counts only for what it leads to. Where a module is installed makes no
difference.
"""

from __future__ import annotations

import builtins
import ctypes
import functools
import sys
import types
from collections.abc import Collection, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from resilient_loader.resources.adapters.packages import CLIENT_PACKAGES
from resilient_loader.resources.edges import CACHED_FUNCTION, attributes_of, package_of

_NOT_FOLLOWED = CLIENT_PACKAGES | sys.stdlib_module_names | {"numpy", "pandas", "pyarrow", "resilient_loader", "torch"}

OF_PYTHON = {it for module in (builtins, types) for it in vars(module).values() if isinstance(it, type)}
CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__"})
_METHODS = (FunctionType, classmethod, staticmethod, property, functools.cached_property, CACHED_FUNCTION)

Namespace = dict[str, Any]

_modules_read: set[str] = set()
_native: set[str] = set()


def is_followed(module: object) -> bool:
    """Whether to follow the code of the module with this name. Cython's metaclasses have a descriptor for a name."""
    return module is None or (isinstance(module, str) and package_of(module) not in _NOT_FOLLOWED)


def native_packages() -> frozenset[str]:
    """Those with compiled code. Their globals say how far that code has been set up, and must stay in step with it."""
    return _native_among(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _native_among(count: int) -> frozenset[str]:
    """Each module is read once. In a fork, reading them all would copy their pages."""
    for name in sys.modules.copy().keys() - _modules_read:
        if str(attributes_of(sys.modules.get(name)).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES)):
            _native.add(package_of(name))
        _modules_read.add(name)
    return frozenset(_native)


@functools.lru_cache(maxsize=8192)
def names_in(code: CodeType) -> frozenset[str]:
    """With the strings that `getattr` could be given, and the names in nested functions."""
    inner = (names_in(constant) for constant in code.co_consts if type(constant) is CodeType)
    return frozenset(code.co_names).union(
        (constant for constant in code.co_consts if type(constant) is str and constant.isidentifier()), *inner
    )


def globals_named(code: CodeType, namespace: Namespace) -> Iterator[tuple[Namespace, str]]:
    """Those of its own module, and those of each followed module that it names or imports."""
    if not is_followed(namespace.get("__name__")):
        return
    names = names_in(code)
    imported = (sys.modules[name] for name in code.co_names if name in sys.modules and is_followed(name))
    namespaces = {id(it): it for it in (namespace, *map(attributes_of, imported))}
    todo = list(namespaces.values())
    for members in todo:
        for name in sorted(names.intersection(members) if len(members) < len(names) else members.keys() & names):
            if not issubclass(type(value := members.get(name)), ModuleType):
                yield members, name
            elif is_followed((inner := attributes_of(value)).get("__name__")) and id(inner) not in namespaces:
                todo.append(namespaces.setdefault(id(inner), inner))


def class_data(cls: type) -> list[str]:
    """The names of the values that a class defines, apart from its methods and what Python has put there."""
    members = list(vars(cls).items())
    not_data = (*_METHODS, MemberDescriptorType)
    return [
        name for name, it in members if not (issubclass(type(it), not_data) or str(name).startswith(("__", "_abc_")))
    ]


def methods_of(cls: type) -> Iterator[tuple[str, Any]]:
    for name, member in list(vars(cls).items()):
        if issubclass(type(member), classmethod | staticmethod):
            yield name, member.__func__
        elif type(member) is functools.cached_property:
            yield name, member.func
        elif type(member) is property:
            yield from ((name, accessor) for accessor in (member.fget, member.fset) if accessor)
        elif issubclass(type(member), _METHODS):
            yield name, member


def may_be_called(method: str, names: Collection[str]) -> bool:
    """Python calls the special methods without their being named. An object's constructor has run long ago."""
    return method in names or (method.startswith("__") and method not in CONSTRUCTORS)


def is_native_class(cls: type) -> bool:
    """Whether an extension's code keeps a part of each instance to itself, as the size of the instances shows."""
    extensions = (base for base in cls.__mro__ if is_followed(base.__module__) or base.__module__ == "builtins")
    return any(_adds_native_fields(base) for base in extensions if base not in OF_PYTHON)


def _adds_native_fields(cls: type) -> bool:
    pointers = len(vars(cls).get("__slots__", ())) + ("__dict__" in vars(cls)) + ("__weakref__" in vars(cls))
    return cls.__basicsize__ - (cls.__base__ or object).__basicsize__ > pointers * ctypes.sizeof(ctypes.c_void_p)
