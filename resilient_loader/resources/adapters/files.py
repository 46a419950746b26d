"""Open files. Forks get their own offsets from descriptor isolation; another interpreter opens the file again."""

import gc
import io
import os
import stat
import tempfile
from dataclasses import dataclass
from multiprocessing import reduction
from typing import IO, Any

from resilient_loader.errors import ResourceError
from resilient_loader.resources.adapters.base import Adapter, Reduction, with_state

FD_DIRECTORY = "/proc/self/fd"


@dataclass(frozen=True)
class Location:
    """How another process finds an open file: by its path, or by a descriptor if it has no path any more."""

    path: str | None
    inode: int
    descriptor: Any = None

    @classmethod
    def of(cls, fd: int, name: object = None) -> "Location":
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode) and not stat.S_ISBLK(status.st_mode):
            raise ResourceError("it is a pipe or a device, which cannot be opened a second time")
        path = current_path(fd, name)
        if path is not None:
            return cls(path, status.st_ino)
        if not os.path.isdir(FD_DIRECTORY):
            raise ResourceError("its file has no path, and this system cannot open a descriptor anew")
        return cls(None, status.st_ino, reduction.DupFd(fd))

    def open(self, flags: int = os.O_RDONLY) -> int:
        """A new descriptor, with an offset of its own."""
        if self.path is None:
            shared = self.descriptor.detach()
            try:
                return os.open(f"{FD_DIRECTORY}/{shared}", flags)
            finally:
                os.close(shared)
        fd = os.open(self.path, flags | getattr(os, "O_BINARY", 0))
        if os.fstat(fd).st_ino != self.inode:
            os.close(fd)
            raise ResourceError(f"{self.path} was replaced by another file while the dataset had it open")
        return fd


def current_path(fd: int, name: object = None) -> str | None:
    """A path that leads to this very file. The name it was opened by may be relative, or another file's by now."""
    for path in (f"{FD_DIRECTORY}/{fd}", name):
        if isinstance(path, str | bytes | os.PathLike):
            real = os.fsdecode(os.path.realpath(path))
            if os.path.exists(real) and os.path.samestat(os.stat(real), os.fstat(fd)):
                return real
    return None


def has_position(file: IO[Any]) -> bool:
    return not file.closed and file.readable()


def reduce_closed() -> Reduction:
    return _closed_file, ()


def check_readable(file: IO[Any]) -> None:
    if not file.readable():
        raise ResourceError("it is open for writing, and the workers would overwrite each other")
    if not file.seekable():
        raise ResourceError("it is a stream, which only one process can read")


def _flush(file: IO[Any]) -> None:
    """Flush before the fork, or each worker's first read would write the parent's buffer once more."""
    if has_position(file) and file.writable() and file.seekable():
        file.flush()


def _closed_file() -> IO[bytes]:
    with open(os.devnull, "rb") as file:
        return file


def _reduce_raw(file: io.FileIO) -> Reduction:
    """A file that is writable too arrives read-only, so that a worker's write raises an error."""
    if file.closed:
        return reduce_closed()
    check_readable(file)
    return with_state(_open_raw, (type(file), Location.of(file.fileno(), file.name), file.tell()), dict(vars(file)))


def _open_raw(cls: type[io.FileIO], location: Location, position: int) -> io.FileIO:
    file = io.FileIO.__new__(cls)
    io.FileIO.__init__(file, location.open())
    io.FileIO.seek(file, position)
    return file


def _reduce_buffered(file: Any) -> Reduction:
    if file.closed:
        return reduce_closed()
    check_readable(file)
    cls = type(file)
    if isinstance(file, io.BufferedRandom):
        file.flush()
        cls = io.BufferedReader if cls is io.BufferedRandom else cls
    if not issubclass(cls, io.BufferedReader):
        raise ResourceError("it is open for writing, and the workers would overwrite each other")
    return with_state(_open_buffered, (cls, file.raw, file.tell()), dict(vars(file)))


def _open_buffered(cls: Any, raw: io.RawIOBase, position: int) -> object:
    file = io.BufferedReader.__new__(cls)
    raw.seek(position)
    io.BufferedReader.__init__(file, raw)
    return file


def _reduce_text(file: io.TextIOWrapper) -> Reduction:
    if file.closed:
        return reduce_closed()
    check_readable(file)
    try:
        position = file.tell()
    except OSError:
        raise ResourceError("a loop has read some of its lines, and its position is not known") from None
    settings = (file.encoding, file.errors, _newline(file))
    return with_state(_open_text, (type(file), file.buffer, settings, position), dict(vars(file)))


def _newline(file: io.TextIOWrapper) -> str | None:
    """The `newline` argument has no attribute. If it was given, it is the string that is held after the encoding."""
    second = [held for held in gc.get_referents(file) if type(held) is str][1]
    return second if second in ("", "\n", "\r", "\r\n") else None


def _open_text(cls: Any, buffer: IO[bytes], settings: tuple[Any, ...], position: int) -> object:
    file = io.TextIOWrapper.__new__(cls)
    io.TextIOWrapper.__init__(file, buffer, *settings)
    file.seek(position)
    return file


def _reduce_temporary(wrapper: Any) -> Reduction:
    return tempfile._TemporaryFileWrapper, (wrapper.file, wrapper.name, False)  # only the parent's deletes the file


ADAPTERS = (
    Adapter("io", "FileIO", reduce=_reduce_raw, thread_unsafe=has_position),
    *(
        Adapter(
            "io",
            name,
            parts=lambda file: [file.raw],
            before_fork=_flush,
            reduce=_reduce_buffered,
            thread_unsafe=has_position,
        )
        for name in ("BufferedReader", "BufferedRandom", "BufferedWriter")
    ),
    Adapter(
        "io",
        "TextIOWrapper",
        parts=lambda file: [file.buffer],
        before_fork=_flush,
        reduce=_reduce_text,
        thread_unsafe=has_position,
    ),
    Adapter(
        "tempfile",
        "_TemporaryFileWrapper",
        parts=lambda wrapper: [wrapper.file],
        reduce=_reduce_temporary,
        thread_unsafe=has_position,
    ),
)
