"""Hold signals back while a process is being started."""

from __future__ import annotations

import contextlib
import inspect
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def blocked(signals: set[signal.Signals]) -> Iterator[set[Any]]:
    """Block signals in this thread and in the processes that it starts. Yields the mask from before."""
    if not hasattr(signal, "pthread_sigmask"):
        yield set()
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        yield set(mask)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def defer_interrupt() -> Iterator[None]:
    """Ctrl-C takes effect at the end. A mask would not do: any other thread can take the signal for the main one.

    Raised during a fork it would lose the new process, or be swallowed in a hook that then leaves its lock held.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(signal.SIGINT, inspect.currentframe())
