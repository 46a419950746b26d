"""A process's surroundings when its workers first start, which a replacement must have too, whenever it starts."""

from __future__ import annotations

import csv
import decimal
import functools
import locale
import os
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

# How to read and to set what libraries keep out of sight, in C or in a context variable.
_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "csv": (csv.field_size_limit, csv.field_size_limit),
    "decimal": (lambda: decimal.getcontext().copy(), decimal.setcontext),
    "locale": (functools.partial(locale.setlocale, locale.LC_ALL), functools.partial(locale.setlocale, locale.LC_ALL)),
    "numpy": (np.geterr, lambda handling: np.seterr(**handling)),
    "recursion": (sys.getrecursionlimit, sys.setrecursionlimit),
    "socket": (socket.getdefaulttimeout, socket.setdefaulttimeout),
}


@dataclass(frozen=True)
class Environment:
    """The environment variables, the working directory and the standard libraries' settings."""

    variables: dict[str, str]
    directory: str | None  # None if it has been deleted
    settings: dict[str, Any]

    @classmethod
    def capture(cls) -> Environment:
        try:
            directory = os.getcwd()
        except OSError:
            directory = None
        return cls(current_variables(), directory, {name: read() for name, (read, _) in _SETTINGS.items()})

    @property
    def existing_directory(self) -> str | None:
        return self.directory if self.directory and os.path.isdir(self.directory) else None

    def apply(self) -> None:
        """Give all of it to a fork that was made too late to inherit it."""
        VariableChanges(current_variables(), self.variables).apply()
        if directory := self.existing_directory:
            os.chdir(directory)
        self.apply_settings()

    def apply_settings(self) -> None:
        for name, value in self.settings.items():
            _SETTINGS[name][1](value)


def current_variables() -> dict[str, str]:
    """A copy of `os.environ`, from which another thread may be deleting."""
    return {name: value for name in os.environ if (value := os.environ.get(name)) is not None}


class VariableChanges:
    """What turns one set of environment variables into another. Unpickling it makes those changes.

    Its pickle imports nothing, so it takes effect before a library that reads a variable is imported.
    """

    _SOURCE = "import os\nfor name in removed: os.environ.pop(name, None)\nos.environ.update(changed)"

    def __init__(self, present: Mapping[str, str], wanted: Mapping[str, str]) -> None:
        self._removed = [name for name in present if name not in wanted]
        self._changed = {name: value for name, value in wanted.items() if present.get(name) != value}

    def __bool__(self) -> bool:
        return bool(self._removed or self._changed)

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (self._SOURCE, {"removed": self._removed, "changed": self._changed})

    def apply(self) -> None:
        function, arguments = self.__reduce__()
        function(*arguments)
