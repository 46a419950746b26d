"""The private and undocumented names of CPython that the loader uses. Check them against each new release."""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import pathlib
import pickle
import random
import sys
import threading
import traceback
from collections.abc import Collection, Iterator, Sequence
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from types import FrameType
from typing import Any

import numpy as np

from resilient_loader.compat.forks import register_at_fork

# The generators behind `random.random` and numpy's `numpy.random.rand`, each as a module and an attribute's name.
RANDOM_GENERATOR = (random, "_inst")
NUMPY_GENERATOR = (np.random.mtrand, "_rand")


def logging_handlers() -> list[logging.Handler]:
    """Every live handler, including those that are attached to no logger."""
    handlers = [reference() for reference in list(logging._handlerList)]  # type: ignore[attr-defined]
    return [handler for handler in handlers if handler is not None]


def multiprocessing_reducers() -> dict[type, Any]:
    """The reducers that have been registered with multiprocessing, such as torch's for tensors."""
    return ForkingPickler._extra_reducers  # type: ignore[attr-defined,no-any-return]


@contextlib.contextmanager
def spawning(popen: object) -> Iterator[None]:
    """Make multiprocessing believe that this thread is starting the process `popen`.

    Its locks and queues can be pickled only then. They pass their descriptors to `popen.duplicate_for_child`, and wrap
    the result in `popen.DupFd`.
    """
    previous = context.get_spawning_popen()
    context.set_spawning_popen(popen)  # type: ignore[arg-type]
    try:
        yield
    finally:
        context.set_spawning_popen(previous)


class TracingPickler(pickle._Pickler):
    """Pickles by the rules of `model`, slowly. After a failure, `stack` has the objects that it was inside of.

    The outermost object comes first. Instances of the `ignored` types are not pickled at all.
    """

    def __init__(self, model: Any, ignored: Collection[object]) -> None:
        super().__init__(io.BytesIO(), pickle.DEFAULT_PROTOCOL)
        vars(self).update(reducer_override=model.reducer_override, dispatch_table=model.dispatch_table)
        self._ignored = ignored
        self.stack: list[object] = []

    def save(self, obj: object, save_persistent_id: bool = True) -> None:
        if type(obj) not in self._ignored:
            self.stack.append(obj)
            super().save(obj, save_persistent_id)  # type: ignore[misc]
            self.stack.pop()


class _CollectorPause:
    """Before Python 3.12, a collection can begin in the middle of a call into C, and let another thread in.

    No automatic one begins while any thread is inside this context.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._resumes = threading.RLock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if sys.version_info < (3, 12) and gc.isenabled():
                self._resumes = True
                gc.disable()

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._resume()

    def after_fork(self) -> None:
        self._lock, self._users = threading.RLock(), 0
        self._resume()

    def _resume(self) -> None:
        if self._resumes:
            gc.enable()
            self._resumes = False


_collector_pause = _CollectorPause()
register_at_fork(after_in_child=_collector_pause.after_fork)


@contextlib.contextmanager
def thread_frames() -> Iterator[dict[int, FrameType]]:
    """Each thread's innermost frame, by its `ident`. Read `f_back` and `f_locals` only inside this context.

    In Python 3.11 both use freed memory if the frame's thread returns during a collection that they have begun.
    """
    with _collector_pause:
        tops = sys._current_frames()
        try:
            yield tops
        finally:
            tops.clear()  # or this frame would keep itself, and so all the others, alive


def stack_of(top: FrameType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(top)] if top else []


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


# Python 3.10's pathlib has its own references to the functions of `os`, on this object.
PATHLIB_CALLS = getattr(pathlib, "_normal_accessor", None)


def cache_table(function: Any) -> dict[Any, Any]:
    """The dict of an `lru_cache`, oldest first. Never write to a bounded one's, which is tied to a list in C."""
    return next(it for it in reversed(gc.get_referents(function)) if type(it) is dict and it is not vars(function))


def is_bounded_cache(function: Any) -> bool:
    return type(function).cache_info(function).maxsize is not None


def cached_arguments(key: Any, *, is_typed: bool) -> tuple[Sequence[Any], dict[str, Any]]:
    """A key has the positional arguments, then a mark and the others with their names, and then the types of all."""
    parts = key if type(key) is tuple else (key,)
    if (mark := next((at for at, part in enumerate(parts) if type(part) is object), None)) is None:
        return parts[: len(parts) // (1 + is_typed)], {}
    named = parts[mark + 1 :][: 2 * ((len(parts) - mark - 1 - mark * is_typed) // (2 + is_typed))]
    return parts[:mark], dict(zip(named[::2], named[1::2], strict=True))
