"""Caches whose keys are the user's classes. A class that is defined in a function would keep its closure alive."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_HEAP_TYPE = 1 << 9
_with_local_classes: set[Callable[[], None]] = set()


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Like `functools.lru_cache`. If it has a class that no module holds, it lasts until the next `forget_classes`."""

    @functools.lru_cache(maxsize=1024)
    def cached(cls: type) -> T:
        is_built_in = not cls.__flags__ & _HEAP_TYPE
        if not (is_built_in or getattr(sys.modules.get(str(cls.__module__)), "__dict__", {}).get(cls.__name__) is cls):
            _with_local_classes.add(cached.cache_clear)
        return function(cls)

    return cached


def forget_classes() -> None:
    for clear in _with_local_classes.copy():
        _with_local_classes.discard(clear)
        clear()
