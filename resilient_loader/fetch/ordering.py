"""`ordered`: under `concurrency`, samples take turns at the random generators."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

current = threading.local()  # a fetch thread's `take_turn`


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


class Unwanted(BaseException):
    """This sample's batch is no longer wanted. Not an Exception: many datasets catch those and try again for ever."""


class Turns:
    """A ticket's turn comes when all earlier tickets are done and its batch is the one being waited for."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next = self._open_until = 0
        self._done: set[int] = set()
        self._void: set[int] = set()
        self._waiting: dict[int, threading.Event] = {}
        self._abandoned = False

    def wait(self, ticket: int) -> None:
        with self._lock:
            self._waiting[ticket] = called = threading.Event()
            self._call_next()
        called.wait()
        if self._abandoned or ticket in self._void:
            raise Unwanted

    def finish(self, ticket: int) -> None:
        with self._lock:
            self._done.add(ticket)
            self._void.discard(ticket)
            while self._next in self._done:
                self._done.remove(self._next)
                self._next += 1
            self._call_next()

    def open_until(self, ticket: int) -> None:
        with self._lock:
            self._open_until = ticket
            self._call_next()

    def void(self, tickets: range) -> None:
        """Their batch has failed, and a serial run would not have reached them: they must not draw."""
        with self._lock:
            self._void.update(ticket for ticket in tickets if ticket >= self._next and ticket not in self._done)
            self._call_next()

    def abandon(self) -> None:
        with self._lock:
            self._abandoned = True
            self._call_next()

    def _call_next(self) -> None:
        turned_away = self._waiting if self._abandoned else self._void
        for ticket in [*turned_away, *([self._next] if self._next < self._open_until else [])]:
            if called := self._waiting.pop(ticket, None):
                called.set()
