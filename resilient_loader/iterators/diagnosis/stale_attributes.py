"""Notice a change to the dataset between epochs that persistent workers, which have their own copies, will miss."""

from __future__ import annotations

import argparse
import contextlib
import enum
import functools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from resilient_loader.compat import bytecode
from resilient_loader.resources.edges import SCALARS, attributes_of, is_user_module, items_of, layout_of, package_of

_MAX_OBJECTS, _MAX_ATTRIBUTES, _MAX_ITEMS = 64, 128, 16
_VALUES: tuple[Any, ...] = (*SCALARS, range, np.number, np.bool_, enum.Enum, PurePath)
_HOLDERS = (Dataset, SimpleNamespace, argparse.Namespace)
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward", "transform")


class _Attribute(NamedTuple):
    owner: str  # the path of the object that has it
    name: str  # of the attribute that is, or holds, the value
    summary: object


class StaleAttributes:
    """Remembers the plain values in the objects nearest to some roots, as they were when the workers copied them.

    It reads a bounded number of objects and only the first items of a container. No property is run.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        walk = _Walk(roots)
        self._copied, self._walked = walk.attributes, set(walk.objects)

    def warning(self) -> str | None:
        """It names the nearest changed attribute that the workers' code reads, and does not keep up itself."""
        walk, copied = _Walk(self._roots), self._copied
        self._copied = walk.attributes  # so that each change is judged once
        # A new attribute counts, unless its object is one that the last walk did not get to.
        changed = [
            path
            for path, now in walk.attributes.items()
            if (copied[path] != now if path in copied else now.owner in self._walked)
        ]
        self._walked = set(walk.objects)
        names = _names_only_read([*walk.objects.values()]) if changed else ()
        for path in changed:
            if walk.attributes[path].name in names:
                return (
                    f"{path} has changed since the persistent workers started, but they have their own copies and "
                    "still use the old value. Set persistent_workers=False, or keep the value in shared memory, as in "
                    "multiprocessing.Value or torch.tensor(0).share_memory_()"
                )
        return None


class _Walk:
    """Breadth-first, through datasets, transforms, the user's own classes and the containers between them."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.attributes: dict[str, _Attribute] = {}  # by path
        self.objects: dict[str, Any] = {}  # likewise
        queue, seen = deque((path, "", root) for path, root in roots.items()), set(map(id, roots.values()))
        while queue and len(self.objects) < _MAX_OBJECTS:
            path, name, obj = queue.popleft()
            self.objects[path] = obj
            with contextlib.suppress(Exception):  # Another thread may be editing a container.
                for step, inner_name, value in _parts(obj, name):
                    self.attributes[path + step] = _Attribute(path, inner_name, _summary(value))
                    if _is_entered(value) and id(value) not in seen:
                        seen.add(id(value))
                        queue.append((path + step, inner_name, value))


def _parts(obj: Any, name: str) -> Iterator[tuple[str, str, object]]:
    """Each part's step in the path, the attribute that it belongs to, and its value."""
    cls = type(obj)
    if cls is MethodType:
        yield ".__self__", name, obj.__self__
    elif cls is functools.partial:
        yield from ((".args", name, obj.args), (".keywords", name, obj.keywords), (".func", name, obj.func))
    elif layout_of(cls).container:
        for key, item in zip(*items_of(obj, 0, _MAX_ITEMS), strict=True):
            if type(key) in SCALARS:
                yield f"[{key!r}]", name, item
    elif cls is not FunctionType:
        # Accelerate's shard notes the epoch, and passes it on to the stream, which is what counts.
        ignored = "epoch" if package_of(cls.__module__) == "accelerate" else None
        defaults = {key: value for key, value in vars(cls).items() if type(value) in SCALARS and key[:2] != "__"}
        for key, value in (defaults | dict(islice(attributes_of(obj).items(), _MAX_ATTRIBUTES))).items():
            if key != ignored:
                yield f".{key}", key, value
        for key, slot in layout_of(cls).slots:
            with contextlib.suppress(AttributeError):
                yield f".{key}", key, slot.__get__(obj)


def _is_entered(value: object) -> bool:
    cls = type(value)
    if issubclass(cls, (*_VALUES, type, ModuleType)) or (layout := layout_of(cls)).is_opaque:
        return False
    if layout.container:
        return bool(layout.container.__len__(value))
    return callable(value) or issubclass(cls, _HOLDERS) or is_user_module(cls.__module__)


def _summary(value: Any) -> object:
    """Equal for equal values. It leaves out what may lie in shared memory, where a change reaches the workers."""
    cls = type(value)
    if issubclass(cls, _VALUES):
        return "nan" if issubclass(cls, float | np.floating) and np.isnan(value) else value
    if cls is np.ndarray and value.flags.owndata:
        return value.shape, value.flat[:_MAX_ITEMS].tobytes()
    if cls is torch.Tensor and value.is_cpu and value.layout is torch.strided and not value.is_nested:
        return _TensorSummary.of(value)
    if container := layout_of(cls).container:
        return container, container.__len__(value)
    return value.__code__ if cls is FunctionType else id(cls)


class _TensorSummary:
    """A tensor's first values. One that is shared now equals any other: spawning a worker moves it to shared memory."""

    def __init__(self, values: str | None) -> None:
        self._values = values

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _TensorSummary:
        if tensor.is_shared():
            return cls(None)
        first = tensor[(0,) * (tensor.ndim - 1)][:_MAX_ITEMS] if tensor.ndim and tensor.numel() else tensor
        return cls(repr(first.tolist()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _TensorSummary):
            return NotImplemented
        return self._values == other._values or None in (self._values, other._values)


def _names_only_read(objects: list[Any]) -> set[str]:
    """The names that the code which makes samples uses, except those that it assigns: its caches and counters."""
    read, assigned = set[str](), set[str]()
    for code in _fetching_code(objects):
        read.update(code.co_names, (constant for constant in code.co_consts if type(constant) is str))
        assigned |= bytecode.stored_names(code, bytecode.STORE_ATTR) | bytecode.filled_names(code)
    return read - assigned


def _fetching_code(objects: list[Any]) -> Iterator[CodeType]:
    """That of the entry points, and of each method and each function of the user's that such code names."""
    classes = {id(base): base for obj in objects for base in type(obj).__mro__ if base is not torch.nn.Module}.values()

    def members(names: Iterable[str]) -> list[object]:
        return [vars(cls)[name] for name in names if name != "__init__" for cls in classes if name in vars(cls)]

    pending, seen = [*objects, *members(_ENTRY_POINTS)], set()
    while pending:
        function = _function_behind(pending.pop())
        if function is None or function in seen:
            continue
        seen.add(function)
        pending.append(vars(function).get("__wrapped__"))
        for code in bytecode.nested(function.__code__):
            yield code
            pending += members(code.co_names)
            if is_user_module(function.__module__):
                pending += [function.__globals__.get(name) for name in code.co_names]


def _function_behind(member: Any) -> FunctionType | None:
    if type(member) is property:
        member = member.fget
    elif type(member) in (MethodType, staticmethod, classmethod):
        member = member.__func__
    return member if type(member) is FunctionType else None
