"""Which locks an open file has. Linux lists them in /proc. A sandbox such as gVisor does not, and must be asked."""

from __future__ import annotations

import functools
import os
import struct
import sys
from typing import Any

from resilient_loader.compat import linux

if sys.platform != "win32":
    import fcntl

_lock_requests: dict[int, bool] = {}  # by descriptor: whether its latest request was for an exclusive POSIX lock


def holds_lock(fd: int) -> bool:
    """Whether the open file may have a lock that belongs to it (flock, OFD), which a reopened one would lack.

    This drops the process's POSIX locks on the file, so it is for a new fork, which has none.
    """
    if _are_listed():
        return any(b"POSIX" not in line for line in _locks(fd))
    _follow_lock_requests()
    try:
        with open(linux.reopen(fd), "rb", buffering=0) as other:
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return True
    return False


def excludes_others(fd: int) -> bool:
    """Whether this process has an exclusive POSIX lock on the file, which closing any descriptor of it would drop.

    Ask `holds_lock` first, before the user's code runs.
    """
    return _lock_requests.get(fd, False) or any(b"POSIX" in line and b"WRITE" in line for line in _locks(fd))


def unlock(fd: int) -> None:
    fcntl.flock(fd, fcntl.LOCK_UN)


def _locks(fd: int) -> list[bytes]:
    return [line for line in linux.read_proc(f"self/fdinfo/{fd}").splitlines() if line.startswith(b"lock:")]


@functools.cache
def _are_listed() -> bool:
    fd = linux.anonymous_file(0)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        return bool(_locks(fd))
    except OSError:
        return False
    finally:
        os.close(fd)


@functools.cache
def _follow_lock_requests() -> None:
    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "fcntl.lockf":
            _lock_requests[args[0]] = bool(args[1] & fcntl.LOCK_EX)
        elif event == "fcntl.fcntl" and args[1] in (fcntl.F_SETLK, fcntl.F_SETLKW) and isinstance(args[2], bytes):
            _lock_requests[args[0]] = args[2].startswith(struct.pack("h", fcntl.F_WRLCK))

    sys.addaudithook(audit)
