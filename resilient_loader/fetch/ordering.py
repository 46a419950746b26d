"""`ordered`, with which the user marks the part of a sample that draws random numbers."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

current = threading.local()  # on a fetch thread, `take_turn` waits for its sample's turn: see `rng_turns`


def ordered(transform: Callable[P, T]) -> Callable[P, T]:
    """Under `concurrency`, run `transform` in sample order, so that its random draws equal a serial run's.

    From its first call to its end, a sample has the turn: do the slow I/O before, and hold no lock that earlier
    samples need. Elsewhere it changes nothing.
    """
    if not callable(transform):
        raise TypeError(f"ordered needs a callable transform, but got {transform!r}")
    return _Ordered(transform)


class _Ordered:
    """Passes attributes on, and binds as a method if the transform does."""

    __slots__ = ("_ordered",)
    _ordered: Any

    def __init__(self, transform: Callable[..., Any]) -> None:
        object.__setattr__(self, "_ordered", transform)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if take_turn := getattr(current, "take_turn", None):
            take_turn()
        return self._ordered(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> _Ordered:
        binds = hasattr(type(self._ordered), "__get__")
        return _Ordered(self._ordered.__get__(instance, owner)) if binds else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self._ordered, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._ordered, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Ordered, (self._ordered,)

    def __repr__(self) -> str:
        return f"ordered({self._ordered!r})"
