"""Settings made at run time, which a fork inherits and a fresh interpreter would lose."""

from __future__ import annotations

import argparse
import contextlib
import enum
import importlib
import multiprocessing
import pathlib
import pickle
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from resilient_loader.checksum import checksum_of
from resilient_loader.resources.adapters import loaded_adapters
from resilient_loader.resources.edges import COLLECTIONS, attributes_of, layout_of, package_of
from resilient_loader.resources.environment import Environment
from resilient_loader.resources.named_code import is_followed, native_packages
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.torch_modes import TorchModes

_SIMPLE = (bool, bytes, complex, float, int, str, type(None), pathlib.PurePath, torch.dtype)
_NAMESPACES = (SimpleNamespace, argparse.Namespace)
_MAX_ITEMS, _MAX_DEPTH = 256, 4
_NO_MEMBERS: Mapping[str, Any] = {}
_DATA = (*_SIMPLE, list, tuple, np.ndarray, np.generic, torch.Tensor)
_SWITCH_TYPES = (bool, int, float, type(None))
_WITHOUT_SWITCHES = frozenset({"__main__", "resilient_loader", "torch", *sys.stdlib_module_names})

GlobalName = tuple[str, ...]  # a module, and the attributes that lead to a value
_Path = tuple[str, ...]  # a module, and the attributes or keys that lead to a value


@dataclass(frozen=True)
class ProcessSettings:
    """Captured in the main process, and applied in a worker that is not forked."""

    modes: TorchModes
    environment: Environment
    argv: list[str]
    authkey: bytes
    values: dict[_Path, bytes]

    @classmethod
    def capture(cls, graph: ObjectGraph, modes: TorchModes, environment: Environment) -> ProcessSettings:
        plain = dict(entry for module in _modules_in(graph) for entry in _settings_in(module, (module.__name__,)))
        authkey = bytes(multiprocessing.current_process().authkey)
        return cls(modes, environment, list(sys.argv), authkey, {**dict(_library_switches()), **plain})

    def apply_to_process(self) -> None:
        sys.argv[:] = self.argv
        multiprocessing.current_process().authkey = self.authkey
        self.modes.apply()
        self.environment.apply_settings()

    def apply_to_modules(self) -> None:
        """Repeat assignments such as `config.SCALE = 255`, in those modules that are imported here."""
        for (module, *steps, name), data in self.values.items():
            holder: Any = sys.modules.get(module)
            for step in steps:
                holder = _members(holder).get(step)
            members = _members(holder)
            if members is _NO_MEMBERS or not _is_plain(members.get(name), _MAX_DEPTH):
                continue  # not imported here, or a client or a lock that the module has built by now
            if name not in members or pickle.dumps(members[name]) != data:
                _assign(holder, name, pickle.loads(data))


def _members(holder: object) -> Mapping[str, Any]:
    """The names and values in a module, a dict, a namespace, or a class whose code is followed or an instance of it."""
    if isinstance(holder, dict):
        return holder
    cls = holder if isinstance(holder, type) else type(holder)
    if type(holder) in (ModuleType, *_NAMESPACES) or (is_followed(cls.__module__) and not issubclass(cls, enum.Enum)):
        return vars(holder) if holder is cls else attributes_of(holder)
    return _NO_MEMBERS


def _settings_in(holder: object, path: _Path) -> Iterator[tuple[_Path, bytes]]:
    for name, value in list(_members(holder).items()):
        if type(name) is not str or name.startswith("__"):
            continue
        if _is_plain(value, _MAX_DEPTH):
            with contextlib.suppress(Exception):
                yield (*path, name), pickle.dumps(value)
        elif len(path) < _MAX_DEPTH and type(value) is not ModuleType and len(_members(value)) <= _MAX_ITEMS:
            yield from _settings_in(value, (*path, name))


def _library_switches() -> Iterator[tuple[_Path, bytes]]:
    """Libraries offer settings as public numbers and flags in capitals, such as Pillow's `LOAD_TRUNCATED_IMAGES`."""
    for module_name, module in list(sys.modules.items()):
        if type(module) is ModuleType and module_name.partition(".")[0] not in _WITHOUT_SWITCHES:
            for name, value in list(vars(module).items()):
                if type(value) in _SWITCH_TYPES and type(name) is str and name.isupper() and name[0] != "_":
                    yield (module_name, name), pickle.dumps(value)


def _modules_in(graph: ObjectGraph) -> list[ModuleType]:
    """Those whose code or globals the graph has, apart from `__main__`, which is sent by value."""
    names = {node.obj.__module__ for node in graph.nodes if issubclass(type(node.obj), FunctionType | type)}
    names |= {owner.get("__name__") for owner, _ in graph.namespaces.values() if type(owner) is dict}
    left_out = native_packages() - graph.own_packages
    kept = sorted(it for it in names - {"__main__", None} if is_followed(it) and package_of(it) not in left_out)
    return [it for it in map(sys.modules.get, kept) if type(it) is ModuleType and not _has_a_registry(it)]


def _has_a_registry(module: ModuleType) -> bool:
    """Whether imports fill it with code, as Pillow's plugins do. Its flags must then stay in step with those."""

    def holds_code(value: Any, depth: int) -> bool:
        base = layout_of(type(value)).container
        items = islice(dict.values(value) if base is dict else base.__iter__(value), 4) if base and depth else ()
        return any(issubclass(type(item), FunctionType | type) or holds_code(item, depth - 1) for item in items)

    members = list(vars(module).items())
    return any(type(value) in (dict, list) and holds_code(value, 2) for name, value in members if name[:2] != "__")


def globals_in(graph: ObjectGraph) -> list[GlobalName]:
    """The values in modules and classes that a graph reaches, which no pickle of it has."""
    modules = {module.__name__ for module in _modules_in(graph)}
    found: list[GlobalName] = []
    for owner, names in graph.namespaces.values():
        path = (
            (owner.get("__name__", ""),)
            if isinstance(owner, dict)
            else (owner.__module__, *owner.__qualname__.split("."))
        )
        found += [(*path, name) for name in names if path[0] in modules and not name.startswith("__")]
    for node in graph.instances(FunctionType):
        path = (node.obj.__module__, *node.obj.__qualname__.split("."))
        found += [(*path, name) for name in vars(node.obj) if path[0] in modules and not name.startswith("__")]
    handles = tuple(loaded_adapters())
    return [name for name in found if (value := _look_up(name)) is not None and not issubclass(type(value), handles)]


def fingerprint_of(name: GlobalName) -> int:
    """A checksum of a global's content if it is data, and otherwise of its type."""
    importlib.import_module(name[0])
    value = _look_up(name)
    items = value.values() if type(value) is dict else value if type(value) in COLLECTIONS else [value]
    is_data = all(issubclass(type(item), _DATA) for item in islice(items, _MAX_ITEMS))
    return checksum_of(value if is_data else type(value).__name__)


def _look_up(name: GlobalName) -> Any:
    value: Any = sys.modules[name[0]]
    for step in name[1:]:
        value = (vars(value) if issubclass(type(value), type) else attributes_of(value)).get(step)
    return value


def _is_plain(value: Any, depth: int) -> bool:
    if isinstance(value, _SIMPLE):
        is_standard_type = type(value).__module__ in ("builtins", "torch", pathlib.Path.__module__)
        return is_standard_type and not isinstance(value, enum.Enum)
    if isinstance(value, np.ndarray | np.generic):
        return value.size <= _MAX_ITEMS and not value.dtype.hasobject and value.base is None
    if type(value) in _NAMESPACES:
        value = vars(value)
    if type(value) not in (dict, list, tuple, set, frozenset) or len(value) > _MAX_ITEMS or not depth:
        return False
    return all(_is_plain(item, depth - 1) for item in (value.items() if type(value) is dict else value))


def _assign(holder: Any, name: str, value: Any) -> None:
    """Set a value, in place where possible, because other modules may have imported the same object by name."""
    members: Any = _members(holder)
    old = members.get(name)
    if type(old) is type(value) and type(value) in _NAMESPACES:
        old, value = vars(old), vars(value)
    if type(old) is type(value) and isinstance(old, dict | set):
        old.clear()
        old.update(value)
    elif type(old) is type(value) and isinstance(old, list):
        old[:] = value
    elif isinstance(holder, type):
        setattr(holder, name, value)
    else:
        members[name] = value
