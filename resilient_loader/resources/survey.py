"""Learn quickly what kinds of object lie under many items of a container.

`ObjectGraph` spends microseconds on each object, which is too much for thousands of shards at the start of each epoch.
A survey follows the same attributes and items a level at a time, with its loops in C, and keeps no paths.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence, Set
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from resilient_loader.resources.edges import HOOK, LARGE_CONTAINER, SCALARS, layout_of

_MAX_DEPTH = 12
_MAX_OBJECTS = 50_000


class Survey(NamedTuple):
    classes: set[type] | None  # None if there is something that needs a closer look
    size: int  # how many references were read


def survey(items: Sequence[Any], width: int, known: Set[int], is_plain: Callable[[type, bool], bool]) -> Survey:
    """Read `width` items of each large container below `items`, and all of the rest.

    `known` has the ids of objects that need not be entered. `is_plain` is asked about each class, and is told whether
    some of its objects are not known.
    """
    classes: set[type] = set()
    entered: set[int] = set()
    level, size, has_skipped = items, 0, False
    for _ in range(_MAX_DEPTH):
        below: list[Any] = []
        size += len(level)
        is_sample, level_classes = has_skipped, set(map(type, level))
        for cls in level_classes - SCALARS:
            objects = level if len(level_classes) == 1 else [obj for obj in level if type(obj) is cls]
            size += len(level) // 8
            if cls is not tuple:  # Rows are mostly tuples, and no cycle is made of tuples alone.
                objects = _not_entered(objects, known, entered)
            if not is_plain(cls, bool(objects)) or size + len(below) > _MAX_OBJECTS or _have_hooks(cls, objects):
                return Survey(None, size)
            if objects and is_sample and issubclass(cls, Dataset):  # A list of datasets must be read whole.
                return Survey(None, size)
            if objects and not layout_of(cls).is_opaque:
                limits = _limits(cls, objects, width)
                has_skipped |= limits is not None
                below += _contents(cls, objects, limits)
            classes.update([cls] if objects else ())
        if not below:
            return Survey(classes, size)
        level = below
    return Survey(None, size)


def _not_entered(objects: Sequence[Any], known: Set[int], entered: set[int]) -> Sequence[Any]:
    ids = set(map(id, objects))
    if len(ids) < len(objects) or not (known.isdisjoint(ids) and entered.isdisjoint(ids)):
        objects = list({key: obj for obj in objects if (key := id(obj)) not in known and key not in entered}.values())
    entered |= ids
    return objects


def _have_hooks(cls: type, objects: Sequence[Any]) -> bool:
    get_dict = layout_of(cls).get_dict
    return get_dict is not None and any(map(dict.__contains__, map(get_dict, objects), repeat(HOOK)))


def _limits(cls: type, objects: Sequence[Any], width: int) -> list[int] | None:
    """How many items to read of each. None unless there are large containers among them."""
    base = layout_of(cls).container
    if base is None or max(sizes := list(map(base.__len__, objects))) <= LARGE_CONTAINER:
        return None
    return [size if size <= LARGE_CONTAINER else width for size in sizes]


def _contents(cls: type, objects: Sequence[Any], limits: list[int] | None) -> Iterable[Any]:
    layout = layout_of(cls)
    parts: list[Iterable[Any]] = []
    if layout.get_dict is not None:
        parts += map(dict.values, map(layout.get_dict, objects))
    for _, slot in layout.slots:
        for obj in objects:
            with contextlib.suppress(AttributeError):
                parts.append([slot.__get__(obj)])
    if (base := layout.container) is not None:
        items = objects if cls is base is not dict else map(dict.values if base is dict else base.__iter__, objects)
        parts += items if limits is None else map(islice, items, limits)
    return chain.from_iterable(parts)
