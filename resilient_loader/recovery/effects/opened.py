"""Remember which files each sample has opened for reading, so that a message about it can name them.

A worker that dies takes this knowledge along. So the supervisor tells its replacement which samples it had been on, and
for those alone the files are also put on the status page, from where they reach the replacement after that.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

from resilient_loader.transport.effects import Effect, EffectKind, EffectTable, Stamp

_KEPT, _NAMED = 16, 3  # of one sample's files, the latest
_FETCHERS = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "fetch", "")
_NO_DATA = re.compile(r"^/(proc|sys|etc|dev(?!/shm)|usr/(lib|share))/|[/\\](site|dist)-packages[/\\]|\.pyc?$")


class OpenedFiles:
    """All of a fetcher's threads share one. `inherited` are the effects of the kind `OPENED_FILE` of dead workers."""

    def __init__(self, table: EffectTable, inherited: Iterable[Effect]) -> None:
        self._table = table
        self._paths: dict[Stamp, list[Any]] = {}
        self._entries: dict[Stamp, list[int | None]] = {}  # in the table, for each sample that a worker has died on
        for effect in inherited:
            self._entries[effect.task, effect.position] = []
            self._paths.setdefault((effect.task, effect.position), []).append(effect.name)

    def on_open(self, path: Any, frame: FrameType, stamp: Stamp) -> None:
        if stamp[1] < 0 or not _is_the_samples_own(frame):
            return
        paths = self._paths.setdefault(stamp, [])
        paths.append(path)
        del paths[:-_KEPT]
        if (entries := self._entries.get(stamp)) is not None and (found := data_files([path])):
            if len(entries) == _NAMED:
                self._table.release(entries.pop(0))
            entries.append(self._table.reserve(found[0]))
            self._table.set(entries[-1], EffectKind.OPENED_FILE, *stamp)

    def paths_of(self, stamp: Stamp) -> Sequence[Any]:
        """As they were given to `open`. Pass them to `data_files`."""
        return tuple(self._paths.get(stamp, ()))

    def is_only_opener(self, stamp: Stamp, path: object) -> bool:
        """Whether this sample has opened it once, and no other in flight has."""
        if str(path) not in map(str, self.paths_of(stamp)):
            return False
        return [str(it) for paths in list(self._paths.values()) for it in list(paths)].count(str(path)) == 1

    def forget(self, stamp: Stamp) -> None:
        """Call this before another attempt: what the hooks have opened in between is not the sample's."""
        self._paths.pop(stamp, None)

    def end_task(self, task: int) -> None:
        for stamp in [stamp for stamp in list(self._paths) if stamp[0] <= task] if self._paths else ():
            self._paths.pop(stamp, None)
        for stamp in [stamp for stamp in self._entries if stamp[0] <= task] if self._entries else ():
            for entry in self._entries.pop(stamp):
                self._table.release(entry)


def data_files(paths: Iterable[Any]) -> list[str]:
    """The latest few that exist, and are no part of the system or of a library."""
    absolute = dict.fromkeys(os.path.abspath(os.fsdecode(path)) for path in paths if os.path.isfile(path))
    return [path for path in absolute if not _NO_DATA.search(path)][-_NAMED:]


def _is_the_samples_own(frame: FrameType | None) -> bool:
    """False within an import, and on a thread that the loader has not called, which may be reading ahead."""
    while frame is not None and not (file := frame.f_code.co_filename).startswith("<frozen importlib"):
        if file.startswith(_FETCHERS):
            return True
        frame = frame.f_back
    return False
