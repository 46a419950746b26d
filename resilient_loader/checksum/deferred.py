"""Checksums that are worked out only when they are needed, so that a batch does not wait for its GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any


class Deferred(Mapping[str, int]):
    """One that builds on others settles those of two batches ago, whose copies have long arrived."""

    def __init__(self, compute: Callable[[], Mapping[str, int]], after: object = None) -> None:
        self._state: Callable[[], Mapping[str, int]] | Mapping[str, int] = compute
        self._after = after if isinstance(after, Deferred) else None
        if self._after is not None and self._after._after is not None:
            self._after._after._settle()

    def _settle(self) -> Mapping[str, int]:
        if callable(self._state):
            self._state, self._after = self._state(), None
        return self._state

    def __getitem__(self, path: str) -> int:
        return self._settle()[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._settle())

    def __len__(self) -> int:
        return len(self._settle())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self._settle()),)
