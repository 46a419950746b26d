"""What unfinished work has done outside its own process, kept where it survives the worker's death."""

from __future__ import annotations

import enum
import threading
import time
from typing import NamedTuple

from resilient_loader.compat.writes import Counters

_ENTRIES = 256
_KIND, _TASK, _POSITION, _TEXT_SIZE = range(4)
_CELLS, _TEXT_SPACE = 4, 4096
_CELL_SPACE = 8 * _CELLS * _ENTRIES

TABLE_SIZE = _CELL_SPACE + _TEXT_SPACE * _ENTRIES  # only the pages that are written to take memory


Stamp = tuple[int, int]  # a task, and a position in it


class EffectKind(enum.IntEnum):
    OPEN_FILE = enum.auto()  # a file is open for writing
    BROKEN_FILE = enum.auto()  # an exception has closed it
    CLOSED_FILE = enum.auto()  # it was closed in good order, or is a new folder
    RENAMED_FILE = enum.auto()  # it has been given this name
    PROGRAM = enum.auto()  # a program was started
    SHARED_QUESTION = enum.auto()  # a pipe that outlives this process still owes an answer
    SHARED_ANSWER = enum.auto()  # an answer was read from such a pipe, perhaps not to its end
    ITEM_TAKEN = enum.auto()  # an item was taken from a queue or a pipe, or is being waited for
    OPENED_FILE = enum.auto()  # a file was opened for reading, which does no harm, but helps to name the sample


class Effect(NamedTuple):
    kind: EffectKind
    task: int
    position: int
    name: str  # a file's path, or an object's attribute path
    detail: str = ""  # for a file, its size as it was opened

    @property
    def stamp(self) -> Stamp:
        return self.task, self.position

    @property
    def is_a_write(self) -> bool:
        return self.kind <= EffectKind.PROGRAM


class Writes(NamedTuple):
    """What one piece of work has written to files."""

    task: int
    position: int
    files: tuple[Effect, ...]
    began: Counters
    ended: Counters | None  # None if they are not known
    ended_at: int  # by the clock of files' times
    finished: frozenset[str] = frozenset()  # the files that it has renamed, or that the samples just before have closed
    has_used_network: bool = False
    has_read: bool = False  # a file

    @classmethod
    def of(
        cls, stamp: Stamp, effects: list[Effect], began: Counters, ended: Counters | None, *, is_stream: bool
    ) -> Writes:
        """A stream may write one file over many samples."""
        unfinished = (EffectKind.OPEN_FILE, EffectKind.BROKEN_FILE) if is_stream else ()
        broken = [it for it in effects if it.kind is EffectKind.BROKEN_FILE and it.task == stamp[0]]
        own = (it for it in effects if it.stamp == stamp or it.kind in unfinished or it in broken)
        files = tuple(it for it in own if it.is_a_write)
        closed = {it.name for it in effects if it.kind is EffectKind.CLOSED_FILE and it.stamp != stamp}
        renamed = {it.name for it in effects if it.kind is EffectKind.RENAMED_FILE}
        return cls(*stamp, files, began, ended, time.time_ns(), frozenset(closed | renamed))

    @property
    def has_finished_a_file(self) -> bool:
        """A second try may then have no need of the network."""
        return any(it.kind in (EffectKind.CLOSED_FILE, EffectKind.RENAMED_FILE) for it in self.files)

    def by_name_alone(self) -> Writes:
        return self._replace(ended=self.began, files=tuple(it for it in self.files if it.name))


class EffectTable:
    """The part of a status page that lists effects. The fetching threads write it, and the supervisor reads it.

    An entry's text is written once. After that, turning it on or off costs a few stores. Without `memory`, as in the
    main process, the table has no room for any entry.
    """

    def __init__(self, memory: memoryview | None) -> None:
        self._free = [] if memory is None else list(reversed(range(_ENTRIES)))
        memory = memory or memoryview(bytearray(8))
        self._cells, self._texts = memory[:_CELL_SPACE].cast("q"), memory[_CELL_SPACE:]
        self._lock = threading.RLock()  # a finalizer may close a file while its thread is in here

    def reserve(self, name: str, detail: str = "") -> int | None:
        """An entry that is turned off, or None if the table is full."""
        if not self._free:
            return None
        text = f"{detail}\0{name}".encode(errors="surrogatepass")
        with self._lock:
            entry = self._free.pop() if self._free and len(text) <= _TEXT_SPACE else None
        if entry is not None:
            self._texts[entry * _TEXT_SPACE : entry * _TEXT_SPACE + len(text)] = text
            self._cells[entry * _CELLS + _TEXT_SIZE] = len(text)
        return entry

    def set(self, entry: int | None, kind: EffectKind | None, task: int = 0, position: int = 0) -> None:
        if entry is not None:
            cells, start = self._cells, entry * _CELLS
            cells[start + _TASK], cells[start + _POSITION] = task, position
            cells[start + _KIND] = kind or 0  # last, so that a death in between leaves no half entry

    def release(self, entry: int | None) -> None:
        if entry is not None:
            self._cells[entry * _CELLS + _KIND] = 0
            self._free.append(entry)

    def effects(self) -> list[Effect]:
        return [self._read(entry) for entry, kind in enumerate(self._cells[_KIND::_CELLS]) if kind]

    def _read(self, entry: int) -> Effect:
        kind, task, position, size = self._cells[entry * _CELLS : (entry + 1) * _CELLS]
        text = bytes(self._texts[entry * _TEXT_SPACE : entry * _TEXT_SPACE + size])
        try:
            detail, name = text.decode(errors="surrogatepass").split("\0", 1)
        except ValueError:  # a live worker is reusing the entry
            name = detail = ""
        return Effect(EffectKind(kind or EffectKind.SHARED_ANSWER), task, position, name, detail)
