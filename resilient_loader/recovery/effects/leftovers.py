"""Judge the files that failed work has left, from what the second try does with them. None is ever deleted.

A leftover is harmless if the second try writes it anew or does not use it. Python's own files are known by name. Any
other file counts as a leftover if it changed while the failed sample ran, and the kernel's counters have room for it.
"""

from __future__ import annotations

import contextlib
import os
import stat
from dataclasses import dataclass

from resilient_loader.compat import writes
from resilient_loader.recovery.effects.files import IN_PLACE, METADATA_BYTES, signature_of
from resilient_loader.recovery.effects.second_try import Look
from resilient_loader.recovery.ladder import Finding
from resilient_loader.transport.effects import EffectKind, Writes

_HOLES = 16 << 10  # bytes by which a file may be larger than what was written to it


@dataclass
class _Leftover:
    signature: str
    is_whole: bool  # It was closed in good order, is empty, or is a log. Seeing that it exists then misleads nobody.
    is_named: bool = True
    is_used: bool = False
    is_appended_to: bool = False
    is_rewritten: bool = False


class Leftovers:
    """Those of one piece of work. Make it before the second try, and pass that try's looks to `on_look`."""

    def __init__(self, left: Writes) -> None:
        self.writes = left
        self._has_run_a_program = any(effect.kind is EffectKind.PROGRAM for effect in left.files)
        self._files: dict[str, _Leftover] = {}
        self._listed: set[str] = set()
        self._reads: writes.ReadWatch | None = None
        self._new: list[str] = []
        self._open: list[str] = []
        still_open = sum(self._add_named(it.name, it.kind, it.detail) for it in left.files)
        began, ended = left.began, left.ended or left.began
        self._logs, updated = writes.files_open_for_writing()
        has_logged = any(log.st_mtime_ns >= began.time for log in self._logs)
        self._unnamed = max(ended.written - began.written - still_open, 0)
        dirtied = ended.dirtied - began.dirtied - still_open - METADATA_BYTES * has_logged
        self.has_unnamed_file = self._unnamed > 0 and (dirtied > 0 or any(map(self._has_changed, updated)))

    def _add_named(self, path: str, kind: EffectKind, size_at_open: str) -> int:
        """Returns the bytes that have gone into it, if it has not been closed."""
        if kind is EffectKind.RENAMED_FILE or (signature := signature_of(path)) is None:
            return 0
        try:
            is_folder = stat.S_ISDIR((info := os.stat(path)).st_mode)
            if is_folder and os.listdir(path):
                return 0
        except OSError:  # It has just been removed, or no descriptor is left.
            return 0
        was_empty = size_at_open == "0"
        is_newer = info.st_ctime_ns > self.writes.ended_at  # Another try has written it since.
        if is_newer or (size_at_open == IN_PLACE and not self._has_changed(info)):
            return 0
        self._files[path] = _Leftover(signature, kind is EffectKind.CLOSED_FILE or not (was_empty and info.st_size))
        self._open += [path] if kind is EffectKind.OPEN_FILE else []
        self._new += [path] if was_empty and not is_folder else []
        return info.st_size - int(size_at_open) if kind is EffectKind.OPEN_FILE and size_at_open != IN_PLACE else 0

    def __bool__(self) -> bool:
        """Whether there is certain to be something to judge."""
        return bool(self._files) or self.has_unnamed_file

    @property
    def has_broken_file(self) -> bool:
        return self.has_unnamed_file or not all(file.is_whole for file in self._files.values())

    def begin(self) -> None:
        for path in self._open:  # It may have been flushed since.
            self._files[path].signature = signature_of(path) or ""
        self._reads = writes.ReadWatch()
        for path in self._new:
            self._reads.add(path)

    def end(self) -> None:
        for path in self._reads.close() if self._reads else ():
            self._files[path].is_used = True

    def on_look(self, path: str, look: Look, position: int) -> None:
        """Files' times are coarse. So only the same sample's looks lead to suspects, or its neighbour's files would."""
        is_same_sample = position == self.writes.position or min(position, self.writes.position) < 0
        if look is Look.LIST:
            self._listed.add(path)
        if is_same_sample and look is Look.LIST:
            self._search(path)
        if is_same_sample and path not in self._files and look in (Look.STAT, Look.READ):
            self._suspect(path, os.stat(path), is_sure_of_writer=self._has_run_a_program or self.writes.ended is None)
        if (file := self._files.get(path)) is None or file.is_rewritten:
            return
        # A program that cleans a cache up looks at each file that it lists.
        is_looked_for = look is Look.STAT and not file.is_whole and os.path.dirname(path) not in self._listed
        if look is Look.REWRITE:
            file.is_rewritten = True
        elif look is Look.APPEND:
            file.is_appended_to = True
        elif (is_looked_for or look is not Look.STAT) and (file.is_appended_to or signature_of(path) == file.signature):
            file.is_used = True
            file.is_appended_to |= look is Look.RENAME  # It lives on under another name.

    def verdict(self, second: Writes | None) -> tuple[Finding, str] | None:
        """`second` is what the second try has written, if it has finished."""
        self.end()
        for path, file in self._files.items():
            is_kept = not file.is_rewritten and (file.is_appended_to or signature_of(path) == file.signature)
            if file.is_used and is_kept and (second or not file.is_whole):  # A whole file may just be a corrupt one.
                return Finding.LEFTOVER_USED, path
        has_written = self.has_unnamed_file or not all(file.is_named for file in self._files.values())
        if has_written and second and second.ended and second.ended.written - second.began.written < self._unnamed:
            return Finding.WROTE_LESS, ""
        return None

    def _search(self, folder: str) -> None:
        """A C library may go on to read what has been listed."""
        if self._unnamed > 0 and os.stat(folder).st_mtime_ns >= self.writes.began.time:
            for entry in os.scandir(folder):
                with contextlib.suppress(OSError):
                    if entry.path not in self._files and self._suspect(
                        entry.path, entry.stat(), is_sure_of_writer=False
                    ):
                        self._files[entry.path].is_whole = True  # Listing it is no use of it.
                        if self._reads and self.has_unnamed_file:
                            self._reads.add(entry.path)

    def _suspect(self, path: str, info: os.stat_result, *, is_sure_of_writer: bool) -> bool:
        """A dead worker's programs are not in its counters, and the counters themselves may be unknown."""
        room = self._unnamed and self._unnamed + _HOLES
        has_room = is_sure_of_writer or 0 < min(info.st_size, 512 * getattr(info, "st_blocks", 1)) <= room
        is_log = any(os.path.samestat(info, log) for log in self._logs)
        is_its_own = stat.S_ISREG(info.st_mode) and has_room and self._has_changed(info)
        if is_its_own and not is_log and path not in self.writes.finished and (signature := signature_of(path)):
            self._files[path] = _Leftover(signature, is_whole=not info.st_size, is_named=False)
        return path in self._files

    def _has_changed(self, info: os.stat_result) -> bool:
        return self.writes.began.time <= info.st_ctime_ns <= self.writes.ended_at
