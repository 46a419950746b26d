"""Let a fetch thread hear of each step that its sample is about to take outside the process, and refuse it."""

from __future__ import annotations

import functools
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

REQUEST, RESPONSE = "request", "response"  # with the method, and with the status
CONNECTS = frozenset({"socket.connect", "socket.getaddrinfo"})
READS = frozenset({"open", "os.listdir", "os.scandir"})
REMOVALS = frozenset({"os.remove", "os.rmdir", "shutil.rmtree"})
CHANGES = frozenset(
    {"os.rename", "os.link", "os.symlink", "os.truncate", "os.system", "subprocess.Popen", "fcntl.flock", "fcntl.lockf"}
)
_STEPS = CONNECTS | READS | REMOVALS | CHANGES | {"os.mkdir"}

Listener = Callable[[str, tuple[Any, ...]], None]  # takes an audit event and its arguments


class _Current(threading.local):
    listener: Listener | None = None


_current = _Current()
_helper_wrote_at = -math.inf


def listen(listener: Listener | None) -> None:
    """Pass this thread's steps to `listener`. What that raises comes out of the step, which is then not taken."""
    _add_audit_hook()
    _current.listener = listener


def opens_for_writing(event: str, args: tuple[Any, ...]) -> bool:
    return event == "open" and bool(args[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT))


def helper_wrote_since(moment: float) -> bool:
    """Whether a helper thread, such as fsspec's, has opened a file for writing. Nothing tells for which sample."""
    return _helper_wrote_at >= moment


def tell(event: str, detail: object) -> None:
    if (listener := _current.listener) is not None:
        listener(event, (detail,))


def _audit(event: str, args: tuple[Any, ...]) -> None:
    global _helper_wrote_at
    if event not in _STEPS:
        return
    if (listener := _current.listener) is not None:
        listener(event, args)
    elif opens_for_writing(event, args) and threading.get_ident() != threading.main_thread().ident:
        _helper_wrote_at = time.monotonic()


@functools.cache
def _add_audit_hook() -> None:
    sys.addaudithook(_audit)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: vars(_current).clear())
