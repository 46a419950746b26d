"""Wrap other modules' functions for as long as someone needs that.

An audit hook would see the same calls. But Python cannot remove one, and it makes `copy.deepcopy` 2.5 times slower.
"""

from __future__ import annotations

import functools
import pkgutil
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from resilient_loader.compat.forks import register_at_fork

_ABSENT = object()
_PACKAGE = "resilient_loader."


class Patch(NamedTuple):
    holder: Any  # a module or a class, or None if its library has not been imported
    name: str
    hook: Callable[..., Any]  # It is called with the original, and then with that call's arguments.


class Patches:
    """They are in place from the first `apply` to the last `remove`. Any thread may call those."""

    def __init__(self, listed: Callable[[], Iterable[Patch]]) -> None:
        self._listed, self._users, self._lock = listed, 0, threading.RLock()
        self._applied: dict[tuple[Any, str], tuple[Any, Any]] = {}  # the original, and its wrapper
        self._wrappers: dict[tuple[Any, str], tuple[Any, Any]] = {}  # the latest of each, which a next epoch needs
        register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def apply(self) -> None:
        with self._lock:
            self._users += 1
            self.catch_up()

    def catch_up(self) -> None:
        """Patch the libraries that have been imported since."""
        with self._lock:
            for holder, name, hook in self._listed() if self._users else ():
                if (holder, name) not in self._applied and (original := getattr(holder, name, None)):
                    wrapped, wrapper = self._wrappers.get((holder, name), (None, None))
                    if wrapped is not original:
                        wrapper = _method(original, hook) if isinstance(holder, type) else _Function(original, hook)
                        self._wrappers[holder, name] = original, wrapper
                    self._applied[holder, name] = vars(holder).get(name, _ABSENT), wrapper
                    setattr(holder, name, wrapper)

    def remove(self) -> None:
        with self._lock:
            self._users -= 1
            for (holder, name), (original, wrapper) in [] if self._users else list(self._applied.items()):
                if vars(holder).get(name) is wrapper:  # Otherwise another patch lies on top, and calls ours.
                    del self._applied[holder, name]
                    setattr(holder, name, original) if original is not _ABSENT else delattr(holder, name)


def _method(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        try:
            return hook(original, *args, **kwargs)
        except Exception as error:
            _hide_frames(error)
            raise

    return method


def _hide_frames(error: BaseException) -> None:
    """The user's traceback stays as it would be without the patch. Python 3.10 puts the frames back."""
    while (entry := error.__traceback__) and entry.tb_frame.f_globals.get("__name__", "").startswith(_PACKAGE):
        error.__traceback__ = entry.tb_next


class _Function:
    """Passes for a built-in: it does not bind, equals the original in `os.supports_fd`, and pickles by name."""

    def __init__(self, original: Callable[..., Any], hook: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._hook = original, hook

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._hook(self._original, *args, **kwargs)
        except Exception as error:
            _hide_frames(error)
            raise

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self._original.__module__}:{self._original.__name__}",)
