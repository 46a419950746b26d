"""Run the user's script or module as `python` would. runpy would restore `__main__` while threads still need it."""

from __future__ import annotations

import builtins
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any


class NotFound(Exception):
    """There is no such script or module."""


class Script:
    """`python path`. It puts the script's folder on the path."""

    def __init__(self, path: str) -> None:
        if not os.path.isfile(path):
            raise NotFound(f"cannot open {path!r}: no such file")
        self._argv0, self._path = path, os.path.abspath(path)
        self.command = [self._path]  # what follows `python` when it starts itself again
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = os.path.dirname(os.path.realpath(path))

    def run(self, args: list[str]) -> None:
        sys.argv[:] = [self._argv0, *args]
        loader = SourceFileLoader("__main__", self._path)
        code = loader.source_to_code(loader.get_data(self._path), self._path)
        exec(code, _new_main(__file__=self._path, __cached__=None, __loader__=loader))


class Module:
    """`python -m name`. It imports the packages above the module."""

    def __init__(self, name: str) -> None:
        spec = _find(name)
        self._spec = spec if spec.submodule_search_locations is None else _find(f"{name}.__main__")
        self.command = ["-m", self._spec.name]

    def run(self, args: list[str]) -> None:
        spec: Any = self._spec
        sys.argv[:] = [spec.origin, *args]
        origin = {"__file__": spec.origin, "__cached__": spec.cached, "__loader__": spec.loader}
        exec(spec.loader.get_code(spec.name), _new_main(**origin, __spec__=spec, __package__=spec.parent))


def _find(name: str) -> ModuleSpec:
    try:
        spec = importlib.util.find_spec(name) if name[:1] not in ("", ".") else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # The package was found, and one of its own imports failed.
            raise
        spec = None
    if spec is None:
        raise NotFound(f"no module named {name!r}")
    return spec


def _new_main(**attributes: object) -> dict[str, Any]:
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(attributes, __builtins__=builtins)
    return vars(module)
