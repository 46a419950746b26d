"""What Linux tells about writes to files, whoever has made them: Python, a C library, or a program that has ended."""

from __future__ import annotations

import contextlib
import ctypes
import os
import stat
import struct
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from resilient_loader.compat import linux

if sys.platform == "linux":
    import fcntl
    import resource

_REALTIME_COARSE = 5  # the clock of files' times
_BLOCK = 512
_IN_ACCESS, _IN_CLOSE_NOWRITE = 0x1, 0x10
_EVENT = struct.Struct("iIII")  # watch, mask, cookie, and the length of a name


class Counters(NamedTuple):
    time: int = 0  # in nanoseconds
    written: int = 0  # bytes. This is exact, but counts TLS and pipes too.
    dirtied: int = 0  # bytes of whole pages on a disk. This misses tmpfs.


def counters_of(pid: int | str) -> Counters | None:
    """A process's totals, with those of the children that it has waited for. A zombie still has them."""
    fields = linux.read_holding_gil(f"/proc/{pid}/io".encode()).split()
    return Counters(time.clock_gettime_ns(_REALTIME_COARSE), int(fields[3]), int(fields[11])) if fields else None


def own_counters(*, is_alone: bool) -> Counters:
    """Unless this thread `is_alone` in the process, the pages that the others have dirtied are left out."""
    if (counters := counters_of("self")) is None or is_alone:
        return counters or Counters(time.time_ns())
    blocks = (resource.getrusage(who).ru_oublock for who in (resource.RUSAGE_THREAD, resource.RUSAGE_CHILDREN))
    return counters._replace(dirtied=_BLOCK * sum(blocks))


def reads_so_far() -> int:
    """This thread's calls to read a file or a pipe, those that have failed too."""
    fields = linux.read_holding_gil(b"/proc/thread-self/io").split()
    return int(fields[5]) if fields else 0


def files_open_for_writing() -> Iterator[tuple[str, os.stat_result, bool]]:
    """Those of this process, each with its path, and with whether it is a log: one that is only added to."""
    for fd, info in linux.open_descriptors() if linux.AVAILABLE else ():
        with contextlib.suppress(OSError):  # Another thread has closed it.
            flags = fcntl.fcntl(fd, fcntl.F_GETFL) if stat.S_ISREG(info.st_mode) else os.O_RDONLY
            if flags & os.O_ACCMODE != os.O_RDONLY:
                is_log = fd <= 2 or not info.st_nlink or flags & (os.O_WRONLY | os.O_APPEND)
                yield os.readlink(f"/proc/self/fd/{fd}"), info, bool(is_log)


class ReadWatch:
    """Tells which files have been read since they were added, by any code. It sees nothing without inotify."""

    def __init__(self) -> None:
        self._fd = -1
        self._paths: dict[int, str] = {}

    def add(self, path: str) -> None:
        if linux.AVAILABLE:
            libc = ctypes.CDLL(None)
            self._fd = self._fd if self._fd >= 0 else libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            self._paths[libc.inotify_add_watch(self._fd, os.fsencode(path), _IN_ACCESS | _IN_CLOSE_NOWRITE)] = path

    def close(self) -> set[str]:
        """Returns the paths."""
        fd, self._fd, events = self._fd, -1, b""
        if fd >= 0:
            with contextlib.suppress(BlockingIOError):
                events = os.read(fd, _EVENT.size << 12)
            os.close(fd)
        reads = (watch for watch, mask, _, _ in _EVENT.iter_unpack(events) if mask & (_IN_ACCESS | _IN_CLOSE_NOWRITE))
        return {self._paths[watch] for watch in reads if watch in self._paths}
