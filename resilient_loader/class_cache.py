"""Caches whose keys are the user's classes. A class that is defined in a function would keep its closure alive."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_clearers: list[Callable[[], None]] = []


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Like `functools.lru_cache`, until the next `forget_classes`."""
    cached = functools.lru_cache(maxsize=1024)(function)
    _clearers.append(cached.cache_clear)
    return cached


def forget_classes() -> None:
    for clear in _clearers:
        clear()
