"""Note what each sample writes to files, on the status page, so that it is known even after the worker's death.

The files that Python opens are known by name. The kernel's counters cover those of C libraries and of other programs.
Both begin anew at a rename, which is how a careful cache finishes a file.
"""

from __future__ import annotations

import contextlib
import io
import os
import stat
import sys
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any

from resilient_loader.compat import writes
from resilient_loader.transport.effects import Effect, EffectKind, EffectTable, Stamp, Writes
from resilient_loader.transport.status import (
    DIRTIED,
    IDLE,
    IN_A_FILE,
    MARKED_AT,
    ON_NETWORK,
    POSITION,
    TASK,
    WRITTEN,
    counters_in,
)

METADATA_BYTES = 64 << 10  # that making a file, or adding a line to a log, may dirty
IN_PLACE = "-1"  # in the place of the size of a file that is opened for an update

_QUIET_SECONDS = 0.002
_MAX_FILES = 32  # of one thread, the latest


@dataclass(eq=False)
class _Entry:
    effect: Effect
    slot: int | None  # in the table


class FileLog:
    """All of a fetcher's threads share one. Each passes its own row of the status page."""

    def __init__(self, table: EffectTable, *, is_stream: bool, is_alone: bool) -> None:
        self._table, self._is_stream, self.is_alone = table, is_stream, is_alone
        self._entries: dict[int, dict[str, _Entry]] = {}  # by row and by path, the latest last
        self._set_aside: dict[int, dict[str, _Entry]] = {}  # likewise
        self._lock = threading.RLock()
        self.has_run_programs = False
        self._named_bytes, self._quiet_until = 0, 0.0

    def mark(self, status_row: memoryview) -> None:
        """A sample begins."""
        status_row[ON_NETWORK] = status_row[IN_A_FILE] = IDLE
        status_row[MARKED_AT], status_row[WRITTEN], status_row[DIRTIED] = writes.own_counters(is_alone=self.is_alone)

    def mark_batch(self, status_row: memoryview) -> None:
        """While nothing is being written, batches in quick succession share a mark, as the samples of one do."""
        status_row[ON_NETWORK] = status_row[IN_A_FILE] = IDLE
        if (now := time.perf_counter()) >= self._quiet_until:
            before = status_row[WRITTEN]
            self.mark(status_row)
            self._quiet_until = now + _QUIET_SECONDS * (status_row[WRITTEN] == before)

    def on_write(self, status_row: memoryview, path: str, size: str, file: Any = None) -> None:
        """`size` is the file's as it was opened. `file` is its object, if it has one."""
        entry = self._add(status_row, EffectKind.OPEN_FILE, path, size)
        status_row[DIRTIED] += METADATA_BYTES
        if type(raw := raw_file(file)) is io.FileIO:
            self._see_close(raw, entry, status_row)

    def on_new_folder(self, status_row: memoryview, path: str) -> None:
        self._add(status_row, EffectKind.CLOSED_FILE, path)
        status_row[DIRTIED] += METADATA_BYTES

    def on_refusal(self, status_row: memoryview, path: str) -> None:
        """The worker may die before it has sent its error."""
        self._add(status_row, EffectKind.BROKEN_FILE, path)

    def on_program(self, status_row: memoryview) -> None:
        self.has_run_programs = True
        self._add(status_row, EffectKind.PROGRAM, "")

    def on_rename(self, status_row: memoryview, source: str, target: str) -> None:
        self._drop(status_row, lambda it: it.name == source or it.name.startswith(source + os.sep))
        self._add(status_row, EffectKind.RENAMED_FILE, target)
        self.mark(status_row)

    def on_read(self, status_row: memoryview, target: Any) -> None:
        """A sample that reads back a file which it has closed has finished with it, as if it had renamed it."""
        entries, stamp = self._entries.get(id(status_row)), (status_row[TASK], status_row[POSITION])
        if entries and (last := next(reversed(entries.values())).effect).stamp == stamp:
            path = os.path.abspath(os.fsdecode(target))
            if last == Effect(EffectKind.CLOSED_FILE, *stamp, path, "0"):
                self._add(status_row, EffectKind.RENAMED_FILE, path)

    def effects_of(self, status_row: memoryview) -> list[Effect]:
        return [entry.effect for entry in list(self._entries.get(id(status_row), {}).values())]

    def so_far(self, status_row: memoryview) -> Writes:
        """What this thread's sample has written."""
        stamp, now = (status_row[TASK], status_row[POSITION]), writes.own_counters(is_alone=self.is_alone)
        return Writes.of(stamp, self.effects_of(status_row), counters_in(status_row), now, is_stream=self._is_stream)

    def unnamed_bytes(self) -> int:
        """What this process has written so far, apart from the files that are known by name."""
        return writes.own_counters(is_alone=True).written - self._named_bytes

    def set_aside(self, status_row: memoryview) -> None:
        """A second try begins. The earlier writes stay on the page, in case the worker dies before they are judged."""
        with self._lock:
            aside = self._set_aside.setdefault(id(status_row), {})
            for path, entry in self._entries.pop(id(status_row), {}).items():
                if earlier := aside.pop(path, None):
                    self._release(earlier)
                aside[path] = entry
            for path in list(aside)[:-_MAX_FILES]:
                self._release(aside.pop(path))

    def forget_set_aside(self, status_row: memoryview) -> None:
        with self._lock:
            for entry in self._set_aside.pop(id(status_row), {}).values():
                self._release(entry)

    def _add(self, status_row: memoryview, kind: EffectKind, path: str, size: str = "0") -> _Entry:
        stamp: Stamp = status_row[TASK], status_row[POSITION]
        entry = _Entry(Effect(kind, *stamp, path, size), self._table.reserve(path, size))
        self._table.set(entry.slot, kind, *stamp)
        with self._lock:
            entries = self._entries.setdefault(id(status_row), {})
            if earlier := entries.pop(path, None):
                self._release(earlier)
            entries[path] = entry
            if len(entries) > _MAX_FILES:
                oldest = min(entries.values(), key=lambda it: it.effect.kind is EffectKind.OPEN_FILE)
                self._release(entries.pop(oldest.effect.name))
        return entry

    def _drop(self, status_row: memoryview, is_dropped: Any) -> None:
        with self._lock:
            entries = self._entries.get(id(status_row), {})
            for path in [path for path, entry in entries.items() if is_dropped(entry.effect)]:
                self._release(entries.pop(path))

    def _release(self, entry: _Entry) -> None:
        slot, entry.slot = entry.slot, None
        self._table.release(slot)

    def _see_close(self, file: io.FileIO, entry: _Entry, status_row: memoryview) -> None:
        handled_before, pid, reference = id(sys.exc_info()[1]), os.getpid(), weakref.ref(file)

        def close() -> None:
            if (raw := reference()) is None:  # It is being collected, which closes it.
                return
            del raw.close
            if os.getpid() == pid and not raw.closed:
                # `with` and `finally` close a file while the exception that ends them is being handled.
                is_broken = (handled := sys.exc_info()[1]) is not None and id(handled) != handled_before
                with contextlib.suppress(OSError), self._lock:
                    self._on_close(entry, status_row, os.fstat(raw.fileno()).st_size, is_broken=is_broken)
            raw.close()

        vars(file)["close"] = close

    def _on_close(self, entry: _Entry, status_row: memoryview, size: int, *, is_broken: bool) -> None:
        """What has gone into a named file is no longer counted among the unnamed writes."""
        effect, kind = entry.effect, EffectKind.BROKEN_FILE if is_broken else EffectKind.CLOSED_FILE
        added = 0 if effect.detail == IN_PLACE else size - int(effect.detail)
        self._named_bytes += added
        if effect.stamp == (status_row[TASK], status_row[POSITION]):
            status_row[WRITTEN] += added
            status_row[DIRTIED] += added
        entry.effect = Effect(kind, *effect[1:])
        self._table.set(entry.slot, kind, *effect.stamp)


def raw_file(file: Any) -> object:
    """The file below a text or buffered one."""
    buffered = file.buffer if type(file) is io.TextIOWrapper else file
    is_buffered = type(buffered) in (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
    return buffered.raw if is_buffered else buffered


def signature_of(path: str) -> str | None:
    """A text that changes when the file or folder is written to or replaced. None if `path` is neither."""
    try:
        info = os.stat(path)
    except (OSError, ValueError):
        return None
    is_special = not (stat.S_ISREG(info.st_mode) or stat.S_ISDIR(info.st_mode))
    return None if is_special else f"{info.st_ino} {info.st_size} {info.st_mtime_ns}"
