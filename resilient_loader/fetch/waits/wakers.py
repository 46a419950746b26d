"""Find out whether another thread could wake one that waits on a lock, from the objects that each can reach.

A thread that receives samples for this one shares a queue or an event with it. A client's heartbeat shares nothing.
"""

from __future__ import annotations

import gc
import itertools
import linecache
import queue
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from resilient_loader.resources.edges import attributes_of
from resilient_loader.resources.effects.requests import package_of
from resilient_loader.transport.status import Awaited

_MUTEXES = (type(threading.Lock()), type(threading.RLock()))
_TAKES_A_MUTEX, _TAKES_AN_ITEM = re.compile(r"^\s*with |\.acquire\("), re.compile(r"\.get\(")
_NEARBY = 3  # references from a frame: to an object, its attributes, and one of them
_MAX_OBJECTS, _MAX_ITEMS = 100_000, 1000
_CONTAINERS: tuple[Any, ...] = (list, tuple, dict, set)


def classify_wait(stack: Sequence[FrameType], other_stacks: Iterable[Sequence[FrameType]]) -> Awaited:
    """`HANDOVER`, `PRIVATE_LOCK`, or `UNKNOWN`, which is also for a mutex that another thread may hold."""
    if not (awaited := _awaited_objects(stack[0])):
        return Awaited.UNKNOWN
    identities = set(map(id, awaited))
    for count, obj in enumerate(_reachable([frame for other in other_stacks for frame in other], _MAX_OBJECTS)):
        if id(obj) in identities:
            return Awaited.UNKNOWN if type(obj) in _MUTEXES else Awaited.HANDOVER
        if count == _MAX_OBJECTS:
            return Awaited.UNKNOWN
    return Awaited.PRIVATE_LOCK


def _awaited_objects(top: FrameType) -> list[object]:
    """A wait in C has no frame to show its object, so any that is near the caller and fits its line may be the one."""
    if package_of(top) == "threading" and top.f_code.co_name == "wait":
        return [top.f_locals["self"]]
    line = linecache.getline(top.f_code.co_filename, top.f_lineno or 0)
    nearby = itertools.islice(_reachable([top], _NEARBY), _MAX_OBJECTS)
    if _TAKES_A_MUTEX.search(line):
        return [obj for obj in nearby if type(obj) in _MUTEXES and repr(obj).startswith("<locked")]
    return [obj for obj in nearby if type(obj) is queue.SimpleQueue] if _TAKES_AN_ITEM.search(line) else []


def _reachable(roots: Iterable[object], depth: int) -> Iterator[object]:
    """The objects within `depth` references of `roots`, the nearest first."""
    seen: dict[int, object] = {}
    for _ in range(depth + 1):
        level = []
        for obj in roots:
            if id(obj) not in seen:
                seen[id(obj)] = obj
                level.append(obj)
                yield obj
        if not level:
            return
        roots = itertools.chain.from_iterable(map(_referents, level))


def _referents(obj: Any) -> Iterable[object]:
    """Through modules everything would reach everything, so only the globals that code names are followed."""
    if type(obj) is FrameType:
        return [*dict(obj.f_locals).values(), *_named(obj.f_code, obj.f_globals)]
    if type(obj) is FunctionType:
        return [obj.__closure__, obj.__defaults__, obj.__kwdefaults__, *_named(obj.__code__, obj.__globals__)]
    is_data = any(issubclass(type(obj), cls) and cls.__len__(obj) > _MAX_ITEMS for cls in _CONTAINERS)
    return () if is_data or issubclass(type(obj), ModuleType | type) else gc.get_referents(obj)


def _named(code: CodeType, namespace: dict[str, Any]) -> list[object]:
    """The globals that `code` names, and the attributes of modules and classes, as in `state.items`."""
    if str(namespace.get("__name__")).partition(".")[0] in sys.stdlib_module_names:  # `threading` lists every thread.
        return []
    values = [namespace.get(name) for name in code.co_names]
    holders = [vars(value) for value in values if issubclass(type(value), type)]
    holders += [attributes_of(value) for value in values if issubclass(type(value), ModuleType)]
    return [*values, *(holder.get(name) for holder in holders for name in code.co_names)]
