"""The calls by which a dataset writes files, starts programs and connects. Each tells its thread's tracker.

They are wrapped in a worker, and in the main process while an iterator without workers is open. On any other thread of
the main process they do nothing else.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import operator
import os
import pathlib
import socket
import stat
import subprocess
import threading
from collections.abc import Callable
from typing import Any, Protocol

from resilient_loader.compat.cpython import PATHLIB_CALLS
from resilient_loader.compat.forks import register_at_fork
from resilient_loader.compat.patches import Patch, Patches
from resilient_loader.downloads.requests import RequestLog
from resilient_loader.recovery.effects import second_try, steps
from resilient_loader.recovery.effects.channels import ChannelUse
from resilient_loader.recovery.effects.files import IN_PLACE, FileLog
from resilient_loader.recovery.effects.second_try import Look
from resilient_loader.recovery.effects.steps import Step
from resilient_loader.transport.effects import Stamp

Call = Callable[..., Any]

_WRITES = os.O_WRONLY | os.O_RDWR
_MODES = {"w": os.O_WRONLY | os.O_TRUNC, "a": os.O_WRONLY | os.O_APPEND, "x": os.O_WRONLY | os.O_EXCL, "+": os.O_RDWR}


class Listener(Protocol):
    files: FileLog
    requests: RequestLog
    channels: ChannelUse

    def row(self) -> memoryview: ...

    def stamp(self) -> Stamp: ...

    def before_read(self) -> None: ...

    def on_read(self, target: Any) -> None: ...

    def on_write(self) -> None: ...

    def on_connect(self) -> None: ...


class _Current(threading.local):
    tracker: Listener | None = None


current = _Current()


def _open(original: Call, /, *args: Any, **kwargs: Any) -> Any:
    mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
    if current.tracker is None or type(mode) is not str:
        return original(*args, **kwargs)
    return _opened(original, args, kwargs, args[0] if args else kwargs.get("file"), _flags_of(mode))


@functools.lru_cache(maxsize=64)
def _flags_of(mode: str) -> int:
    return functools.reduce(operator.or_, (_MODES.get(letter, 0) for letter in mode), 0)


def _os_open(original: Call, /, *args: Any, **kwargs: Any) -> Any:
    if current.tracker is None or len(args) < 2 or type(args[1]) is not int or kwargs.get("dir_fd") is not None:
        return original(*args, **kwargs)
    return _opened(original, args, kwargs, args[0], args[1])


def _opened(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any, flags: int) -> Any:
    tracker = current.tracker
    if tracker is None or not isinstance(target, str | bytes | os.PathLike):
        return original(*args, **kwargs)
    if not flags & _WRITES and not flags & os.O_CREAT:
        steps.tell(Step.READ, target)
        second_try.on_path(target, Look.READ)
        tracker.before_read()
        opened = original(*args, **kwargs)
        tracker.on_read(target)
        return opened
    steps.tell(Step.WRITE)
    if not flags & os.O_EXCL:
        keeps = Look.APPEND if flags & os.O_APPEND else Look.READ
        second_try.on_path(target, Look.REWRITE if flags & os.O_TRUNC else keeps)
    opened = original(*args, **kwargs)
    with contextlib.suppress(AttributeError, OSError, TypeError, ValueError):  # Another patch may have given anything.
        info = os.fstat(opened if type(opened) is int else opened.fileno())
        if stat.S_ISREG(info.st_mode):
            second_try.on_effect()
            if type(opened) is not int or not flags & os.O_EXCL:  # That is a marker.
                tracker.on_write()
            size = IN_PLACE if info.st_size and not flags & os.O_APPEND else str(info.st_size)
            tracker.files.on_write(tracker.row(), _absolute(target), size, opened)
    return opened


def _rename(original: Call, /, *args: Any, **kwargs: Any) -> Any:
    if (tracker := current.tracker) is None or len(args) != 2:
        return original(*args, **kwargs)
    steps.tell(Step.WRITE)
    second_try.on_path(args[0], Look.RENAME)
    original(*args, **kwargs)
    _has_changed_a_folder(tracker)
    tracker.files.on_rename(tracker.row(), *map(_absolute, args))
    return None


def _mkdir(original: Call, /, *args: Any, **kwargs: Any) -> None:
    if current.tracker is not None and args and not _exists(args[0]):
        steps.tell(Step.WRITE)
    original(*args, **kwargs)
    if (tracker := current.tracker) is not None and args:
        _has_changed_a_folder(tracker)
        tracker.files.on_new_folder(tracker.row(), _absolute(args[0]))


def _remove(original: Call, /, *args: Any, **kwargs: Any) -> None:
    steps.tell(Step.WRITE)
    original(*args, **kwargs)
    if (tracker := current.tracker) is not None:
        _has_changed_a_folder(tracker)


def _has_changed_a_folder(tracker: Listener) -> None:
    second_try.on_effect()
    tracker.on_write()


def _run_program(original: Call, /, *args: Any, **kwargs: Any) -> Any:
    if (tracker := current.tracker) is not None:
        steps.tell(Step.WRITE)
        second_try.on_effect(is_repeatable=False)
        tracker.files.on_program(tracker.row())
        tracker.requests.on_other_than_an_object()
    return original(*args, **kwargs)


def _connect(original: Call, /, *args: Any, **kwargs: Any) -> Any:
    steps.tell(Step.CONNECT)
    second_try.on_connect()
    if (tracker := current.tracker) is not None:
        tracker.on_connect()
        if len(args) == 2 and isinstance(args[0], socket.socket):
            tracker.requests.on_connect(args[1][1] if isinstance(args[1], tuple) else 0)
    return original(*args, **kwargs)


def _exists(target: Any) -> bool:
    """Past the patches of a second try, which would take this for the dataset's own look."""
    return bool(getattr(os.access, "__wrapped__", os.access)(target, os.F_OK))


def _absolute(target: Any) -> str:
    path = os.fsdecode(target)
    return _normal(path) if path.startswith(os.sep) else os.path.abspath(path)


_normal = functools.lru_cache(maxsize=64)(os.path.abspath)


# `io.open` stays as it is, because pickle looks the original up there.
PATCHES = Patches(
    lambda: (
        Patch(builtins, "open", _open),
        Patch(pathlib.Path, "open", _open),
        Patch(os, "open", _os_open),
        *(Patch(holder, name, _rename) for holder in (os, PATHLIB_CALLS) for name in ("rename", "replace")),
        *(Patch(holder, name, _remove) for holder in (os, PATHLIB_CALLS) for name in ("remove", "unlink")),
        *(Patch(holder, "mkdir", _mkdir) for holder in (os, PATHLIB_CALLS)),
        Patch(os, "system", _run_program),
        Patch(subprocess.Popen, "__init__", _run_program),
        Patch(socket.socket, "connect", _connect),
        Patch(socket, "getaddrinfo", _connect),
    )
)


def _stop_following() -> None:
    """A fork shares its parent's status page, and must not write to it."""
    _Current.tracker = current.tracker = None


register_at_fork(after_in_child=_stop_following)
