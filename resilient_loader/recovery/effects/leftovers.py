"""Judge the files that failed work has left, from what the second try does with them. None is ever deleted.

A leftover is harmless if the second try writes it anew or does not use it. Python's own files are known by name. Any
other file counts as a leftover if it changed while the failed sample ran, and the kernel's counters have room for it.
"""

from __future__ import annotations

import contextlib
import os
import pathlib
import stat
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass

from resilient_loader.compat import writes
from resilient_loader.recovery.effects.files import IN_PLACE, METADATA_BYTES, signature_of
from resilient_loader.recovery.effects.second_try import Look
from resilient_loader.recovery.ladder import Finding
from resilient_loader.transport.effects import EffectKind, Writes

_LONGEST_PATH = 4096
_HOLES = 16 << 10  # bytes by which a file may be larger than what was written to it


@dataclass
class _Leftover:
    signature: str
    is_whole: bool  # It was closed in good order, is empty, or is a log. Seeing that it exists then misleads nobody.
    is_named: bool = True
    counts_if_listed: bool = False
    is_used: bool = False
    is_appended_to: bool = False
    is_rewritten: bool = False


class Leftovers:
    """Those of one piece of work. Make it before the second try, and pass that try's looks to `on_look`."""

    def __init__(self, left: Writes, paths: Iterable[str] = ()) -> None:
        """`paths` may have been written, as those in the failed frames."""
        self.writes = left
        self._has_run_a_program = any(effect.kind is EffectKind.PROGRAM for effect in left.files)
        self._files: dict[str, _Leftover] = {}
        self._listed: set[str] = set()
        self._reads: writes.ReadWatch | None = None
        self._new: list[str] = []
        self._open: list[str] = []
        still_open = sum(self._add_named(it.name, it.kind, it.detail) for it in left.files)
        began, ended = left.began, left.ended or left.began
        changed = [file for file in writes.files_open_for_writing() if self._has_changed(file[1])]
        self._logs = [info for _, info, is_log in changed if is_log and info.st_size]
        self._unnamed = max(ended.written - began.written - still_open, 0)
        dirtied = ended.dirtied - began.dirtied - still_open - METADATA_BYTES * bool(self._logs)
        self.has_unnamed_file = self._unnamed > 0 and (dirtied > 0 or not all(is_log for *_, is_log in changed))
        for path, info, _ in changed:  # Its writer may flush it only when it is collected.
            self._open += [path] if not info.st_size and self._suspect(path, is_sure_of_writer=True) else []
        for path in paths:
            self._suspect(path, is_sure_of_writer=False)

    def once_more(self) -> Leftovers:
        """For a third try, after the second has failed too."""
        return Leftovers(self.writes, [path for path, file in self._files.items() if not file.is_named])

    def _add_named(self, path: str, kind: EffectKind, size_at_open: str) -> int:
        """Returns the bytes that have gone into it, if it has not been closed."""
        try:
            is_folder = stat.S_ISDIR((info := os.stat(path)).st_mode)
            has_files = is_folder and bool(os.listdir(path))
        except OSError:  # It has just been removed, or no descriptor is left.
            return 0
        signature = signature_of(path) or ""
        if kind is EffectKind.RENAMED_FILE or has_files:  # It is whole, but may be one of a set that is not.
            self._files[path] = _Leftover(signature, is_whole=True, counts_if_listed=True)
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
        return self.has_unnamed_file or not all(file.is_whole and file.is_named for file in self._files.values())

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
        if is_same_sample and look in (Look.LIST, Look.STAT, Look.READ):
            self._suspect(path, is_sure_of_writer=self._has_run_a_program or self.writes.ended is None)
        if (file := self._files.get(path)) is None or file.is_rewritten:
            return
        if file.counts_if_listed and self._listed.isdisjoint((path, os.path.dirname(path))):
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

    def verdict(self, second: int | None) -> tuple[Finding, str] | None:
        """`second` has the bytes that the second try has written to no named file, if it has finished."""
        self.end()
        for path, file in self._files.items():
            is_kept = not file.is_rewritten and (file.is_appended_to or signature_of(path) == file.signature)
            # If the try has failed, a whole file may just be a corrupt one.
            is_cut_short = not file.is_whole or ((path in self._open or not file.is_named) and _is_empty(path))
            if file.is_used and is_kept and (second is not None or is_cut_short):
                return Finding.LEFTOVER_USED, path
        has_written = self.has_unnamed_file or not all(it.is_named or it.is_whole for it in self._files.values())
        if has_written and second is not None and second < self._unnamed:
            return Finding.WROTE_LESS, ""
        return None

    def _suspect(self, path: str, *, is_sure_of_writer: bool) -> bool:
        """A dead worker's programs are not in its counters, and the counters themselves may be unknown."""
        try:
            if not stat.S_ISDIR((info := os.stat(path)).st_mode):
                if (file := self._files.get(path)) and not file.is_named and os.path.dirname(path) not in self._listed:
                    file.is_whole &= not info.st_size  # It may have been found through its folder first.
                return self._suspect_file(path, info, is_sure_of_writer=is_sure_of_writer)
            for entry in os.scandir(path) if self._unnamed and info.st_mtime_ns >= self.writes.began.time else ():
                if self._suspect_file(entry.path, entry.stat(), is_sure_of_writer=False):
                    self._files[entry.path].is_whole = True  # A look at its folder is no use of it.
        except (OSError, ValueError):
            pass
        return False

    def _suspect_file(self, path: str, info: os.stat_result, *, is_sure_of_writer: bool) -> bool:
        """Returns whether it is a new suspect."""
        room = self._unnamed + _HOLES if self.has_unnamed_file else 2 * self._unnamed
        has_room = is_sure_of_writer or min(info.st_size, 512 * getattr(info, "st_blocks", 1)) <= room
        is_known = path in self._files or path in self.writes.finished or self._is_log(info)
        if is_known or not (stat.S_ISREG(info.st_mode) and has_room and self._has_changed(info)):
            return False
        self._files[path] = _Leftover(signature_of(path) or "", is_whole=not info.st_size, is_named=False)
        self._new.append(path)
        if self._reads:
            self._reads.add(path)
        return True

    def _is_log(self, info: os.stat_result) -> bool:
        return any(os.path.samestat(info, log) for log in self._logs)

    def _has_changed(self, info: os.stat_result) -> bool:
        return self.writes.began.time <= info.st_ctime_ns <= self.writes.ended_at


def _is_empty(path: str) -> bool:
    with contextlib.suppress(OSError):
        return not os.path.getsize(path)
    return False


def paths_in_frames(error: BaseException) -> set[str]:
    """The values in the failed frames that may be paths."""
    values = [value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values()]
    texts = [str(value) for value in values if type(value) is str or issubclass(type(value), pathlib.PurePath)]
    return {os.path.abspath(text) for text in texts if 0 < len(text) < _LONGEST_PATH}


def without_bytecode(left: Writes, *, imported: int) -> Writes:
    """Leave out what Python has cached for the modules after the first so many, and their new access times."""
    began = left.began
    for module in list(sys.modules.values())[imported:]:
        with contextlib.suppress(KeyError, OSError, TypeError):
            if (info := os.stat(vars(module)["__cached__"])).st_mtime_ns >= began.time:
                began = began._replace(written=began.written + info.st_size, dirtied=began.dirtied + METADATA_BYTES)
            elif info.st_atime_ns >= began.time:
                began = began._replace(dirtied=began.dirtied + METADATA_BYTES)
    return left._replace(began=began)
