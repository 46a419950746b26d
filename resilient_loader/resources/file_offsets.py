"""Give a forked worker an offset of its own in each data file, and leave logs and lock files shared.

A file that is open for both reading and writing may be any of these. Sharing a data file gives wrong bytes, and
reopening a log loses lines. So the file is judged as it stands, and the worker's first use corrects that wherever the
use can be seen, which is in Python and not in a C library.

    the file                                 at first   until
    held by the dataset as a Python file     shared     it is read, or seeks
    empty, or at the end of lines of text    shared     `os.lseek`
    small and locked                         shared     `os.lseek`
    at the end of other data                 reopened   `os.write` at that same offset
    any other                                reopened
"""

from __future__ import annotations

import errno
import functools
import os
import re
import stat
from collections.abc import Callable
from typing import Any

from resilient_loader.compat import file_locks, linux
from resilient_loader.resources.object_graph import Node

Warn = Callable[[str, str], None]

_MAX_LOCK_FILE = 1024  # bytes
_TAIL = 4096  # bytes
_NOT_TEXT = re.compile(rb"[\x00-\x06\x0e-\x1a\x1c-\x1f]")


def plan_offset(fd: int, offset: int, held: Node | None) -> Callable[[Warn], None] | None:
    """Judge a file before any worker has written to it. Returns what each worker must do, if anything.

    `held` is the `io.FileIO` by which the dataset holds the descriptor, if it does.
    """
    if linux.is_write_only(fd) or (held is not None and (held.obj.closed or not held.obj.readable())):
        return None
    reopen_now, is_small = functools.partial(_reopen, fd, offset), os.fstat(fd).st_size <= _MAX_LOCK_FILE
    if linux.is_read_only(fd) and held is None and not is_small:
        return reopen_now
    is_locked = file_locks.holds_lock(fd)

    def reopen_later(warn: Warn) -> None:
        if not is_locked:
            file_locks.unlock(fd)  # A worker's flock on the shared file would never be released.
        reopen_now(warn)

    def reopen_at_seek(warn: Warn) -> None:
        _before_first_seek(fd, lambda: reopen_later(warn))

    if linux.is_read_only(fd) and not is_locked:
        return reopen_now
    if held is not None:
        return lambda warn: _reopen_when_read(held, lambda: reopen_later(warn), warn)
    if is_locked and is_small:
        return reopen_at_seek
    if linux.appends(fd) or not _is_at_its_end(fd):
        return reopen_now
    return reopen_at_seek if _looks_like_a_log(fd) else functools.partial(_reopen_until_written, fd, offset)


def replace_descriptor(new: int, fd: int) -> None:
    os.dup2(new, fd, inheritable=os.get_inheritable(fd))  # close() would free a number that its owner still uses


def _is_at_its_end(fd: int) -> bool:
    info = os.fstat(fd)  # This comes first, because another process may be writing.
    return stat.S_ISREG(info.st_mode) and os.lseek(fd, 0, os.SEEK_CUR) >= info.st_size


def _looks_like_a_log(fd: int) -> bool:
    try:
        tail = os.pread(fd, _TAIL, max(os.fstat(fd).st_size - _TAIL, 0))
    except OSError:  # O_DIRECT, for one, refuses this read.
        return False
    return not tail or ((b"\n" in tail or b"\r" in tail) and not _NOT_TEXT.search(tail))


def _reopen(fd: int, offset: int, warn: Warn) -> None:
    try:
        new_fd = linux.reopen(fd)
        try:
            os.lseek(new_fd, offset, os.SEEK_SET)
            replace_descriptor(new_fd, fd)
        finally:
            os.close(new_fd)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        name = os.readlink(f"/proc/self/fd/{fd}")
        if not name.startswith("/proc/"):  # a monitor on another thread was reading about a process that has ended
            warn(name, f"workers share one offset in {name}, because it cannot be opened again ({error.strerror})")


def _reopen_when_read(node: Node, reopen: Callable[[], None], warn: Warn) -> None:
    file = node.obj
    readers = ("read", "readall", "readinto", "seek")

    def write(data: Any) -> Any:
        del file.write
        advice = "other workers may overwrite it or miss it. Give each worker a file of its own with per_worker()"
        warn(node.path, f"a worker wrote to {node.path}, which workers also read: {advice}")
        return file.write(data)

    def before_reading() -> None:
        if "read" in vars(file) and not file.closed and not file_locks.excludes_others(file.fileno()):
            for reader in readers:
                delattr(file, reader)
            file.write = write
            reopen()

    def hook(name: str) -> Callable[..., Any]:
        def first_call(*args: Any) -> Any:
            if (name, args) != ("seek", (0, os.SEEK_CUR)):  # every flush does this, and it moves nothing
                before_reading()
            return getattr(type(file), name)(file, *args)

        return first_call

    vars(file).update({name: hook(name) for name in readers})
    _before_first_seek(file.fileno(), before_reading)


def _before_first_seek(fd: int, action: Callable[[], None]) -> None:
    def before_lseek(position: int, whence: int) -> bool:
        moves = position != 0 or whence == os.SEEK_SET  # A log's writer may ask for its position, or go to the end.
        if not moves or file_locks.excludes_others(fd):
            return False
        action()
        return True

    _watch("lseek", fd, before_lseek)


def _reopen_until_written(fd: int, offset: int, warn: Warn) -> None:
    def before_write(_: object) -> bool:
        if os.lseek(fd, 0, os.SEEK_CUR) == offset and not file_locks.excludes_others(fd):
            replace_descriptor(shared, fd)
        return True

    shared = os.dup(fd)  # It is never closed, because that would drop the worker's POSIX locks on the file.
    _reopen(fd, offset, warn)
    _watch("write", fd, before_write)


def _watch(name: str, fd: int, callback: Callable[..., bool]) -> None:
    """Call `callback` with the other arguments before each `os.<name>(fd, ...)`, until it returns True."""
    _watchers(name)[fd] = os.fstat(fd), callback


@functools.cache
def _watchers(name: str) -> dict[int, tuple[os.stat_result, Callable[..., bool]]]:
    """Wraps a function of `os`, in this worker. It raises no audit event, so there is no other way to see the call."""
    watchers: dict[int, tuple[os.stat_result, Callable[..., bool]]] = {}
    original = getattr(os, name)

    @functools.wraps(original)
    def watched(fd: int, /, *args: Any) -> Any:
        if (watcher := watchers.get(fd)) is not None:
            file, callback = watcher
            if not os.path.samestat(file, os.fstat(fd)) or callback(*args):
                watchers.pop(fd, None)
        return original(fd, *args)

    watched.__module__ = "os"  # for pickle
    setattr(os, name, watched)
    return watchers
