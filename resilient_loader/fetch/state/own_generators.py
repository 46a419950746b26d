"""Find the random generators that the user's objects hold, as opposed to the three global ones."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from resilient_loader import random_state
from resilient_loader.resources.edges import GENERATORS, is_user_module
from resilient_loader.resources.object_graph import Node


class OwnGenerator:
    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self.read = random_state.state_reader(obj)
        self.read()  # A subclass may have no state to read.

    def write(self, state: Any) -> None:
        if self.read() != state:
            random_state.write_state(self.obj, state)


def is_own_generator(obj: object) -> bool:
    return issubclass(type(obj), GENERATORS) and random_state.is_own(obj)


def by_path(found: Iterable[tuple[str, Any]]) -> dict[str, OwnGenerator]:
    generators: dict[str, OwnGenerator] = {}
    for path, obj in found:
        with contextlib.suppress(Exception):
            generators[unique_path(path, generators)] = OwnGenerator(obj)
    return generators


def held_by(nodes: list[Node]) -> Iterator[tuple[str, Any]]:
    return ((node.path, node.obj) for node in nodes if is_own_generator(node.obj) and not node.in_handle)


def in_libraries(classes: Iterable[type]) -> Iterator[tuple[str, Any]]:
    """The graph does not enter a library's classes and modules. MONAI keeps a generator on a base class."""
    owners: dict[str, Any] = {}
    for cls in classes:
        if not is_user_module(cls.__module__):
            owners[f"{cls.__module__}.{cls.__qualname__}"] = cls
            if cls.__module__ in sys.modules:
                owners[cls.__module__] = sys.modules[cls.__module__]
    for path, owner in owners.items():
        for name in _generator_names(owner):
            if is_own_generator(obj := vars(owner).get(name)):
                yield f"{path}.{name}", obj


def unique_path(path: str, taken: dict[str, Any]) -> str:
    """A path that is the same in every process. A class and its instance may both have an attribute of one name."""
    path = candidate = path.replace("__mp_main__", "__main__")
    while candidate in taken:
        candidate = f"{path}#{len(taken)}" if candidate == path else f"{candidate}'"
    return candidate


@functools.lru_cache(maxsize=1024)
def _generator_names(owner: Any) -> list[str]:
    return [name for name, value in list(vars(owner).items()) if is_own_generator(value)]
