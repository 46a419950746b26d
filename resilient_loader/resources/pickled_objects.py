"""Send objects to another interpreter: pickled once, together with the descriptors that they need."""

import functools
import os
import sys
import weakref
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass

from resilient_loader.compat import cpython
from resilient_loader.errors import ResourceError
from resilient_loader.resources import pickler
from resilient_loader.resources.adapters import shared_memory

_received: ContextVar[list[int]] = ContextVar("received")


class PickledObjects:
    """Some named objects as they are now, for any number of workers.

    With `main_by_value`, what `__main__` defines is sent whole, for a worker that will not run `__main__`. Raises
    `ResourceError`, with the attribute path, for anything that cannot be sent. That includes a connected socket,
    unless `keep_shared` has it or its `(host, port)`. With `private_arrays`, a worker's edits to an array do not reach
    the file that it maps.

    On Windows a handle is duplicated for one particular child, so multiprocessing's locks and queues cannot be pickled
    ahead of time. There, pass `PickledPerProcess(roots, ...)` among the arguments of each new process instead.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        *,
        main_by_value: bool,
        keep_shared: Collection[object] = (),
        private_arrays: bool = False,
    ) -> None:
        self.descriptors: list[int] = []
        self._keep_alive: list[object] = [dict(roots)]  # a named semaphore is unlinked when its object goes
        self._close = weakref.finalize(self, _close_all, self.descriptors)
        try:
            with (
                cpython.spawning(_DescriptorCollector(self.descriptors)),
                shared_memory.arrays_made_private(private_arrays),
            ):
                self.payload = pickler.dumps(
                    roots, main_by_value=main_by_value, keep_shared=keep_shared, alive=self._keep_alive
                )
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._close()
        self._keep_alive.clear()


def unpack(payload: bytes, descriptors: list[int]) -> dict[str, object]:
    """In a worker: load a `PickledObjects.payload`. `descriptors` are this process's copies, and are closed here."""
    token = _received.set(descriptors)
    try:
        return pickler.loads(payload)
    finally:
        _received.reset(token)
        _close_all(list(descriptors))


class PickledPerProcess:
    """Pickles the objects anew for each process that multiprocessing starts, and arrives there as their dict."""

    def __init__(
        self, roots: Mapping[str, object], *, main_by_value: bool, keep_shared: Collection[object] = ()
    ) -> None:
        self._dumps = functools.partial(
            pickler.dumps, roots, main_by_value=main_by_value, keep_shared=keep_shared, alive=[]
        )

    def __reduce__(self) -> tuple[object, ...]:
        with shared_memory.arrays_made_private(True):
            return pickler.loads, (self._dumps(),)


@dataclass(frozen=True)
class _Descriptor:
    index: int

    def detach(self) -> int:
        return os.dup(_received.get()[self.index])


class _DescriptorCollector:
    """Plays the new process for multiprocessing's reducers, and collects the descriptors that they pass to it."""

    DupFd = _Descriptor

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = descriptors

    def duplicate_for_child(self, fd: int) -> int:
        if sys.platform == "win32":
            raise ResourceError("on Windows, a handle can be sent only to a process that is starting")
        self._descriptors.append(os.dup(fd))
        return len(self._descriptors) - 1


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
