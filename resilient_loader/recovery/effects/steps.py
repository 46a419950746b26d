"""Let a thread hear of each step that its sample is about to take outside itself, and refuse it."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable
from typing import Any

from resilient_loader.compat.forks import register_at_fork


class Step(enum.Enum):
    READ = enum.auto()  # with the file's path
    WRITE = enum.auto()  # to a file, or by starting a program
    CONNECT = enum.auto()
    REQUEST = enum.auto()  # with the method
    RESPONSE = enum.auto()  # with the status
    SET_GLOBAL = enum.auto()  # a global generator's state, or the working directory


Listener = Callable[[Step, Any], None]


class _Current(threading.local):
    listener: Listener | None = None


_current = _Current()


def listen(listener: Listener | None) -> Listener | None:
    """Returns the listener before. What a listener raises comes out of the step, which is then not taken."""
    earlier, _current.listener = _current.listener, listener
    return earlier


def tell(step: Step, detail: object = None) -> None:
    if (listener := _current.listener) is not None:
        listener(step, detail)


register_at_fork(after_in_child=lambda: vars(_current).clear())
