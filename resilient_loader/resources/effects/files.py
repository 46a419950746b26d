"""Follow the files that a dataset writes, such as a download cache, so that half of one is never served."""

from __future__ import annotations

import contextlib
import dis
import io
import mmap
import os
import re
import shlex
import stat
import subprocess
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from resilient_loader.compat import cpython
from resilient_loader.retry.causes import causes
from resilient_loader.transport.effects import Effect, EffectKind, EffectTable

MAY_BE_A_LOG = " (may be a log)"  # ends the site of a file that does harm only if it is seen to be read
_END_UNSEEN = " (its end is not seen)"  # likewise, for one that is unfinished until its sample ends or reads it
IS_LOOKED_FOR = " (is looked for)"  # likewise, for one that the dataset is known to use if it exists
_MAX_UNSEEN = 64
_RAISE = dis.opmap["RAISE_VARARGS"]

Stamp = tuple[int, int]  # a task, and a position in it


class _OwnPath(str):
    """A folder that the loader lists, which is no use of it by the dataset."""


@dataclass(eq=False)
class _Write:
    path: str
    site: str  # the line that opened it
    stamp: Stamp
    opener: int  # the id of the frame that opened it
    entry: int | None
    writer: Callable[[], object]  # a weak reference to the file or the program
    closed: bool = False
    interrupted: bool = False  # closed by an exception on its way up
    reported: bool = False
    is_new: bool = False  # it has created the file, and nothing has read that since

    @property
    def effect(self) -> Effect:
        return Effect(EffectKind.UNFINISHED_FILE, *self.stamp, self.path, self.site)


@dataclass
class _Leftover:
    effect: Effect
    signature: object  # of the file as the failed work left it
    was_read: bool = False
    was_rewritten: bool = False
    has_successor: bool = False  # the same work has since created a file under a new name


class FileWrites:
    """Is told of each file that the fetching threads open, and of each program that they start."""

    def __init__(self, table: EffectTable, on_side_effect: Callable[[Stamp], None]) -> None:
        self.has_started_programs = False
        self._table, self._on_side_effect = table, on_side_effect
        self._writes: list[_Write] = []
        self._unseen: dict[str, tuple[Effect, int | None]] = {}  # by path, each with its entry
        self._by_site: dict[str, deque[_Write]] = {}
        self._leftovers: dict[str, _Leftover] = {}
        self.abandoned: dict[str, Effect] = {}  # by an earlier iterator's workers
        self.abandoned_and_read: list[Effect] = []
        self._undelivered: deque[tuple[int, int | None]] = deque()  # tasks, each with an entry of the table
        self._random_names: deque[str] = deque(maxlen=64)

    def on_temporary_name(self, path: str | bytes) -> None:
        """Note a name that tempfile has made up. No later attempt can find that file, so it does no harm."""
        self._random_names.append(os.path.abspath(os.fsdecode(path)))

    def on_open(self, target: Any, mode: str | None, flags: int, frame: FrameType, stamp: Stamp) -> None:
        writes = bool(flags & (os.O_WRONLY | os.O_RDWR))
        if not flags & os.O_CREAT:
            self.on_use(target, reads=not writes)
            return
        path = _path_of(target)
        self._note_changes_to(path, anew=bool(flags & os.O_TRUNC))
        if not writes or not self._can_be_found(path):
            return
        is_new = not os.path.lexists(path)
        if mode is None:  # `os.open` gives no object whose closing could be seen.
            is_a_marker = frame.f_code.co_name == "touch" or "lock" in os.path.basename(path)
            if is_new and not is_a_marker:
                self._add_unseen(path, frame, stamp)
        elif file := cpython.file_being_opened():
            appends, site = bool(flags & os.O_APPEND), _site(frame)
            if appends and self._has_created(path, stamp):  # It is written piece by piece.
                self._add_unseen(path, frame, stamp)
            elif not appends:
                self._forget_unseen(path)
            for leftover in list(self._leftovers.values()) if flags & os.O_EXCL else ():
                _, task, position, name, old_site = leftover.effect
                leftover.has_successor |= name != path and (task, position) == stamp and old_site == site
            write = self._add(path, site + MAY_BE_A_LOG * appends, frame, stamp, file)
            write.is_new = is_new
            self._see_close(file, write)

    def on_use(self, target: Any, *, reads: bool = True) -> None:
        """Note that an existing file was opened, or a folder listed: the dataset may now have read a leftover."""
        if not (self._leftovers or self.abandoned or self._unseen or self._writes) or type(target) is _OwnPath:
            return
        path = _path_of(target)
        if (abandoned := self.abandoned.get(path)) and signature_of(path) == abandoned.detail:
            self.abandoned_and_read.append(abandoned)
        if not reads:
            return
        if leftover := self._leftovers.get(path):
            leftover.was_read = True
        self._forget_unseen(path)
        for write in self._writes[-_MAX_UNSEEN:]:
            write.is_new &= write.path != path

    def on_new_folder(self, target: Any, frame: FrameType, stamp: Stamp) -> None:
        self._note_changes_to(path := _path_of(target), anew=True)
        if not os.path.lexists(path) and self._can_be_found(path):
            self._add_unseen(path, frame, stamp)

    def on_map(self, fd: int, access: int, frame: FrameType, stamp: Stamp) -> None:
        """Keep a new file unfinished if it is mapped into memory, because it can then be written after `close`."""
        is_writable = access in (mmap.ACCESS_DEFAULT, mmap.ACCESS_WRITE)
        if self._writes and is_writable and self._has_created(path := _path_of(fd), stamp):
            self._add_unseen(path, frame, stamp)

    def on_program(self, arguments: Any, folder: Any, frame: FrameType, stamp: Stamp) -> None:
        """A path among a program's arguments that does not exist yet may be its output, as with `curl -o`."""
        self.has_started_programs = True
        program = frame.f_locals.get("self")
        if not isinstance(program, subprocess.Popen):
            return
        words = list(map(os.fsdecode, arguments))
        words = shlex.split(words[2]) if words[1:2] == ["-c"] and words[0].endswith("sh") else words[1:]
        names = (word.rpartition("=")[2] if word.startswith("-") else word for word in words)
        paths = {os.path.abspath(os.path.join(folder or "", name)) for name in names if "." in name or os.sep in name}
        outputs = [path for path in paths if os.path.isdir(os.path.dirname(path)) and not os.path.lexists(path)]
        writes = [self._add(path, _site(frame), frame, stamp, program) for path in outputs if self._can_be_found(path)]
        if writes:
            self._see_exit(program, writes)

    def unfinished(self, error: BaseException, is_held: Callable[[object], bool], *, transient: bool) -> list[Effect]:
        """The files that `error` may have cut short."""
        raiser = _explicit_raiser(error) if transient else None
        effects = []
        for write in [write for write in list(self._writes) if not write.reported]:
            if write.interrupted or write.opener == raiser:
                effects.append(write.effect)
            elif not write.closed and not is_held(writer := write.writer()):
                is_abandoned = any(raw_file(value) is writer for value in _locals_of(error))
                effects.append(write.effect._replace(detail=write.site + MAY_BE_A_LOG * (not is_abandoned)))
        named = {effect.name for effect in effects if not may_be_a_log(effect)}
        return [*effects, *(effect for effect, _ in list(self._unseen.values()) if effect.name not in named)]

    def suspect(self, effect: Effect) -> None:
        """Watch what the next attempt does with a file that the last one has left unfinished."""
        self._leftovers[effect.name] = _Leftover(effect, signature_of(effect.name))
        self._forget_unseen(effect.name)
        for write in list(self._writes):
            write.reported |= write.path == effect.name

    def is_harmless(self, effect: Effect, *, redone: bool) -> bool:
        """Whether no sample can have come, or can come, from the unfinished file. Ends the watch on it."""
        if not (harmless := self._judge(effect, self._leftovers.pop(effect.name, None), redone=redone)):
            self._list_until_delivered(effect)
        self._forget_closed(effect.name)
        return harmless

    def _judge(self, effect: Effect, leftover: _Leftover | None, *, redone: bool) -> bool:
        now = signature_of(effect.name)
        if leftover is None or now is None or now != leftover.signature or leftover.was_rewritten:
            return True
        if leftover.was_read or effect.detail.endswith(IS_LOOKED_FOR):
            return False
        if leftover.has_successor or has_unseen_end(effect) or os.path.isdir(effect.name):
            return True
        is_empty = os.path.getsize(effect.name) == 0
        if may_be_a_log(effect) or (is_empty and (not redone or "lock" in os.path.basename(effect.name))):
            return True
        # C code may have read it unseen, unless that line's other files are renamed later, or stay open as logs do.
        others = [write for write in list(self._by_site.get(effect.detail, ())) if write.path != effect.name]
        return any(not write.closed or not os.path.lexists(write.path) for write in others) or not (others or redone)

    def end_task(self, task: int, *, keep_open_files: bool) -> None:
        """Forget the writes of the tasks up to this one.

        `keep_open_files` is for a stream, which may write one file over many batches. In a map-style dataset, such a
        file belongs to no sample.
        """
        while self._undelivered and self._undelivered[0][0] < task:
            self._table.release(self._undelivered.popleft()[1])
        for write in list(self._writes):
            if write.stamp[0] <= task and (write.closed or not keep_open_files or write.writer() is None):
                if write.interrupted:
                    self._list_until_delivered(write.effect._replace(task=task))
                self._forget(write)
        for effect, _ in list(self._unseen.values()):
            if effect.task <= task:
                self._forget_unseen(effect.name)

    def _list_until_delivered(self, effect: Effect) -> None:
        """The worker may die before its error has reached the main process. Its replacement must then know."""
        entry = self._table.reserve(effect.name, effect.detail)
        self._table.set(entry, effect.kind, effect.task, effect.position)
        self._undelivered.append((effect.task, entry))

    def _note_changes_to(self, path: str, *, anew: bool) -> None:
        for name, leftover in list(self._leftovers.items()):
            leftover.was_rewritten |= (anew and path == name) or path.startswith(name + os.sep)

    def _has_created(self, path: str, stamp: Stamp) -> bool:
        return any(it.is_new and it.path == path and it.stamp == stamp for it in self._writes[-_MAX_UNSEEN:])

    def _add_unseen(self, path: str, frame: FrameType, stamp: Stamp) -> None:
        for old in [path, *list(self._unseen)[:-_MAX_UNSEEN]]:
            self._forget_unseen(old)
        effect = Effect(EffectKind.UNFINISHED_FILE, *stamp, path, _site(frame) + _END_UNSEEN)
        self._unseen[path] = effect, (entry := self._table.reserve(path, effect.detail))
        self._table.set(entry, effect.kind, *stamp)

    def _forget_unseen(self, path: str) -> None:
        self._table.release(self._unseen.pop(path, (None, None))[1])

    def _can_be_found(self, path: str) -> bool:
        is_special = os.path.exists(path) and not os.path.isfile(path)
        return os.path.isabs(path) and not is_special and not path.startswith(tuple(self._random_names))

    def _add(self, path: str, site: str, frame: FrameType, stamp: Stamp, writer: object) -> _Write:
        self._forget_closed(path)
        is_renamed = any(it.closed and not os.path.lexists(it.path) for it in list(self._by_site.get(site, ())))
        # A replacement may find the finished file, write nothing, and so never learn that this name is a passing one.
        is_passing = is_renamed or str(os.getpid()) in re.findall(r"(?<=[._-])\d+", os.path.basename(path))
        entry = self._table.reserve(path, site + MAY_BE_A_LOG * is_passing)
        write = _Write(path, site, stamp, id(frame), entry, weakref.ref(writer))
        self._table.set(write.entry, EffectKind.UNFINISHED_FILE, *stamp)
        self._writes.append(write)
        if not is_renamed:
            self._on_side_effect(stamp)  # A file that is renamed once it is whole can be begun any number of times.
        self._by_site.setdefault(site, deque(maxlen=2)).append(write)
        return write

    def _end(self, write: _Write, *, interrupted: bool) -> None:
        write.closed, write.interrupted = True, interrupted
        if not interrupted:
            self._release_entry(write)

    def _release_entry(self, write: _Write) -> None:
        entry, write.entry = write.entry, None
        self._table.release(entry)

    def _forget_closed(self, path: str) -> None:
        for write in list(self._writes):
            if write.path == path and write.closed:
                self._forget(write)

    def _forget(self, write: _Write) -> None:
        with contextlib.suppress(ValueError):  # another thread was quicker
            self._writes.remove(write)
        self._release_entry(write)
        if (writer := write.writer()) is not None:
            vars(writer).pop("close", None)

    def _see_close(self, file: Any, write: _Write) -> None:
        handled_before, pid = id(sys.exc_info()[1]), os.getpid()

        def close() -> None:
            vars(file).pop("close", None)
            if os.getpid() == pid:
                # `with` and `finally` close a file while the exception that ends them is being handled.
                handled = sys.exc_info()[1]
                self._end(write, interrupted=handled is not None and id(handled) != handled_before)
            file.close()

        file.close = close

    def _see_exit(self, program: Any, writes: list[_Write]) -> None:
        reference = weakref.ref(program)

        def wait(*args: Any, **kwargs: Any) -> Any:
            alive: Any = reference()
            code = type(alive).wait(alive, *args, **kwargs)
            for write in writes:
                self._end(write, interrupted=code != 0)
            return code

        program.wait = wait


def raw_file(file: Any) -> object:
    """The file below a text or buffered one."""
    buffered = file.buffer if type(file) is io.TextIOWrapper else file
    is_buffered = type(buffered) in (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
    return buffered.raw if is_buffered else buffered


def _path_of(target: Any) -> str:
    return os.readlink(f"/proc/self/fd/{target}") if type(target) is int else os.path.abspath(os.fsdecode(target))


def _locals_of(error: BaseException) -> list[object]:
    frames = [frame for link in causes(error) for frame, _ in traceback.walk_tb(link.__traceback__)]
    return [value for frame in frames for value in frame.f_locals.values()]


def _site(frame: FrameType) -> str:
    """The innermost line outside the standard library."""
    for caller, line in traceback.walk_stack(frame):
        if str(caller.f_globals.get("__name__")).partition(".")[0] not in sys.stdlib_module_names:
            return f"{caller.f_code.co_filename}:{line}"
    return ""


def _explicit_raiser(error: BaseException) -> int | None:
    """The id of the frame whose `raise` rejected its own result, as `urlretrieve` rejects a file that is too short."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or isinstance(error, ConnectionError | TimeoutError):
        return None
    return id(last.tb_frame) if last.tb_frame.f_code.co_code[last.tb_lasti] == _RAISE else None


def may_be_a_log(effect: Effect) -> bool:
    return effect.detail.endswith(MAY_BE_A_LOG)


def has_unseen_end(effect: Effect) -> bool:
    return effect.detail.endswith(_END_UNSEEN)


def without_markers(effects: Iterable[Effect]) -> list[Effect]:
    """An empty file or folder whose end is not seen is likely a marker. It is checked, but holds up no recovery."""
    return [effect for effect in effects if not (has_unseen_end(effect) and _is_empty(effect.name))]


def _is_empty(path: str) -> bool:
    try:
        return not (os.listdir(_OwnPath(path)) if os.path.isdir(path) else os.path.getsize(path))
    except OSError:
        return True


def signature_of(path: str) -> str | None:
    """A text that changes when the file or folder is written to or replaced. None if `path` is neither."""
    try:
        info = os.stat(path)
    except OSError:
        return None
    is_special = not (stat.S_ISREG(info.st_mode) or stat.S_ISDIR(info.st_mode))
    return None if is_special else f"{info.st_ino} {info.st_size} {info.st_mtime_ns}"
