"""Get a dump of a worker's threads, and turn it into a stack that shows the user's lines."""

import linecache
import os
import re
import time
from collections.abc import Callable, Iterable

from resilient_loader.transport.status import WANTS_DUMP, StatusPage

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(linecache.__file__) + os.sep
_MAX_FRAMES, _MAX_THREADS = 25, 3
_MONITOR_SECONDS, _DUMP_SECONDS = 0.6, 1.5  # for the monitor thread to answer, and in all
_QUIET_SECONDS = 0.02  # A dump has no end mark, so it counts as complete when it has not grown for this long.

Frame = tuple[str, int, str]


class StackDump:
    """A dump that a worker is writing. Its monitor thread is asked first, and `insist` is called if that is silent.

    faulthandler's signal ends a wait in C, and may crash on the frames of a thread that runs. It is for a call that
    holds the GIL, so that none does. Without `status`, the worker cannot answer.
    """

    def __init__(self, status: StatusPage | None = None, insist: Callable[[], object] = lambda: None) -> None:
        self._status, self._insist, self._has_insisted, self._dump = status, insist, False, ""
        self._asked_at = self._grew_at = time.monotonic()
        if status:
            status.header[WANTS_DUMP] = 1

    def is_complete(self) -> bool:
        now = time.monotonic()
        if self._status is None:
            return True
        if self._has_insisted and (more := self._status.take_dump()):
            self._dump, self._grew_at = self._dump + more, now
        if not (self._dump or self._status.header[WANTS_DUMP]):
            self._dump = self._status.stacks()
            return True
        if not self._has_insisted and now - self._asked_at >= _MONITOR_SECONDS:
            self._has_insisted = True
            self._insist()
        return now - self._asked_at >= _DUMP_SECONDS or (bool(self._dump) and now - self._grew_at >= _QUIET_SECONDS)

    def text(self) -> str:
        return format_dump(self._dump)


def format_dump(dump: str) -> str:
    threads = [[(file, int(line), name) for file, line, name in _FRAME.findall(text)] for text in dump.split("\n\n")]
    return format_threads(reversed(threads))


def format_threads(threads: Iterable[list[Frame]]) -> str:
    """Each thread's frames, innermost first. Threads that wait inside the loader are left out."""
    threads = list(threads)
    stacks = [frames for frames in map(_users_part, threads) if frames] or threads[:1]
    distinct = list(dict.fromkeys(map(_format, stacks)))[:_MAX_THREADS]
    return "\n  and on another thread:\n".join(distinct)


def _users_part(frames: list[Frame]) -> list[Frame]:
    """What the loader has called, unless that is only the standard library."""
    ours = next((depth for depth, frame in enumerate(frames) if frame[0].startswith(_PACKAGE)), 0)
    return [] if all(_is_standard(file) for file, _, _ in frames[:ours]) else frames[:ours]


def _is_standard(file: str) -> bool:
    return file.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in file


def _format(frames: list[Frame]) -> str:
    lines = []
    for file, number, name in reversed(frames[:_MAX_FRAMES]):
        lines.append(f'  File "{file}", line {number}, in {name}')
        if source := linecache.getline(file, number).strip():
            lines.append(f"    {source}")
    return "\n".join(lines)
