"""Open a held file again by its path, after its mount has gone and come back."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterable

from resilient_loader.compat import linux
from resilient_loader.resources.file_offsets import replace_descriptor
from resilient_loader.retry.clients.stdlib import FILE_SYSTEM_ERRNOS

_STALE = {*FILE_SYSTEM_ERRNOS, errno.ENOTCONN, errno.ECONNABORTED}


class HeldFiles:
    """Notes the read-only files among `descriptors`, while they can still be asked what they are."""

    def __init__(self, descriptors: Iterable[int] = ()) -> None:
        self._files: dict[int, tuple[str, tuple[int, int]]] = {}
        for fd in descriptors if linux.AVAILABLE else ():
            with contextlib.suppress(OSError):
                if stat.S_ISREG((info := os.fstat(fd)).st_mode) and linux.is_read_only(fd):
                    self._files[fd] = _path_of(fd), _version_of(info)

    def reopen_stale(self) -> None:
        """A new mount has another device and perhaps other inodes, so a file is known by its size and its time."""
        for fd, (path, version) in self._files.items():
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # The mount is not back yet.
                if _is_stale(fd) and path.endswith(
                    _path_of(fd).removesuffix(" (deleted)")
                ):  # An unmounted one is relative.
                    stack.callback(os.close, new := os.open(path, os.O_RDONLY))
                    if _version_of(os.fstat(new)) == version:
                        os.lseek(new, linux.offset_in(os.getpid(), fd), os.SEEK_SET)
                        replace_descriptor(new, fd)


def _path_of(fd: int) -> str:
    return os.readlink(f"/proc/self/fd/{fd}")


def _version_of(info: os.stat_result) -> tuple[int, int]:
    return info.st_size, info.st_mtime_ns


def _is_stale(fd: int) -> bool:
    try:
        os.pread(fd, 1, linux.offset_in(os.getpid(), fd))
        os.close(linux.reopen(fd))  # That byte may have come from the cache.
    except OSError as error:
        return error.errno in _STALE
    except ValueError:  # It has been closed.
        pass
    return False
