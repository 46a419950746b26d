"""Find a database cursor on which a dataset's threads would fetch each other's rows. DuckDB's connection is one."""

from __future__ import annotations

import multiprocessing.synchronize
import threading
from collections.abc import Sequence
from types import FunctionType

from resilient_loader.resources.edges import is_user_module, names_in
from resilient_loader.resources.object_graph import Node, ObjectGraph

_LOCKS = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Condition,
    threading.Semaphore,
    multiprocessing.synchronize.SemLock,
)


def cursors_in(graph: ObjectGraph) -> list[Node]:
    """Libraries' objects with `fetchone`. One in a container is left out, because it may belong to one thread."""
    classes = {id(type(node.obj)): type(node.obj) for node in graph.nodes}
    cursors = {key for key, cls in classes.items() if any(map(_is_cursor, cls.__mro__))}
    return [node for node in graph.nodes if id(type(node.obj)) in cursors and node.is_shared and "[" not in node.path]


def shared_cursor(graphs: Sequence[ObjectGraph]) -> Node | None:
    """One on which samples run queries, with neither a lock nor a `cursor()` of their own."""
    cursor = next((node for graph in graphs for node in cursors_in(graph)), None)
    if cursor is None or any(node.is_shared for graph in graphs for node in graph.instances(_LOCKS)):
        return None
    names = _named_by_samples(graphs)
    makes_cursors = "cursor" in names and cursor.step != ".cursor"
    return cursor if "execute" in names and not makes_cursors else None


def _is_cursor(cls: type) -> bool:
    return "fetchone" in vars(cls) and not is_user_module(cls.__module__)


def _named_by_samples(graphs: Sequence[ObjectGraph]) -> set[str]:
    """The names in `__getitem__` and in the functions that it may call, which are matched by their names alone."""
    functions = [node for graph in graphs for node in graph.nodes if type(node.obj) is FunctionType]
    names = {"__getitem__", "__getitems__", "__call__"}
    while called := [node for node in functions if node.obj.__name__ in names or node.step[1:] in names]:
        functions = [node for node in functions if node not in called]
        names.update(*(names_in(node.obj.__code__) for node in called))
    return names
