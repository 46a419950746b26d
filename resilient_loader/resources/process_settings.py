"""Settings made at run time, which a fork inherits and a fresh interpreter would lose."""

from __future__ import annotations

import argparse
import contextlib
import enum
import multiprocessing
import pathlib
import pickle
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from resilient_loader.resources.edges import attributes_of, is_user_module, user_modules
from resilient_loader.torch_modes import TorchModes

_SIMPLE = (bool, bytes, complex, float, int, str, type(None), pathlib.PurePath, torch.dtype)
_NAMESPACES = (SimpleNamespace, argparse.Namespace)
_MAX_ITEMS, _MAX_DEPTH = 256, 4
_NO_MEMBERS: Mapping[str, Any] = {}

_Path = tuple[str, ...]  # a module, and the attributes or keys that lead to a value


@dataclass(frozen=True)
class ProcessSettings:
    """Captured in the main process, and applied in a worker that is not forked."""

    modes: TorchModes
    argv: list[str]
    authkey: bytes
    values: dict[_Path, bytes]

    @classmethod
    def capture(cls, modes: TorchModes) -> ProcessSettings:
        modules = [module for module in user_modules() if module.__name__ != "__main__"]
        plain = dict(entry for module in modules for entry in _settings_in(module, (module.__name__,)))
        return cls(modes, list(sys.argv), bytes(multiprocessing.current_process().authkey), plain)

    def apply_to_process(self) -> None:
        sys.argv[:] = self.argv
        multiprocessing.current_process().authkey = self.authkey
        self.modes.apply()

    def apply_to_modules(self) -> None:
        """Repeat assignments such as `config.SCALE = 255`, in those of the user's modules that are imported here."""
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
    """The names and values in a module, a dict, a namespace, or one of the user's classes or their instances."""
    if isinstance(holder, dict):
        return holder
    cls = holder if isinstance(holder, type) else type(holder)
    if type(holder) in (ModuleType, *_NAMESPACES) or (
        is_user_module(cls.__module__) and not issubclass(cls, enum.Enum)
    ):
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
