"""The private and undocumented names of CPython that the loader uses. Check them against each new release."""

from __future__ import annotations

import ast
import contextlib
import gc
import io
import logging
import pickle
import random
import sys
from collections.abc import Collection, Iterator
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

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


def file_being_opened() -> io.FileIO | None:
    """Inside the "open" audit event, the file object whose constructor has raised it, which is the newest object."""
    for generation in (0, 1):  # a collection may have run as the hook was entered
        for candidate in reversed(gc.get_objects(generation)):
            if type(candidate) is io.FileIO and candidate.closed and "name" not in vars(candidate):
                return candidate
    return None


@contextlib.contextmanager
def no_collection_inside_calls() -> Iterator[None]:
    """Before Python 3.12, a collection can begin in the middle of a call into C, and let another thread in."""
    collects = sys.version_info < (3, 12) and gc.isenabled()
    if collects:
        gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


def parse(source: str) -> ast.Module:
    """`ast.parse` for any thread. In Python 3.11, two at once share a counter, and one of them raises SystemError."""
    with contextlib.suppress(SystemError), no_collection_inside_calls():
        return ast.parse(source)
    with no_collection_inside_calls():  # Another thread had switched the collector back on.
        return ast.parse(source)
