"""The calls that only Linux has. Where `AVAILABLE` is false, the loader neither forks nor shares buffers."""

import contextlib
import ctypes
import functools
import io
import mmap
import operator
import os
import re
import signal
import socket
import struct
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator
from typing import Any

# These are imported at once, because a job that drops its privileges may be unable to read them later.
if sys.platform != "win32":
    import fcntl
    import termios

AVAILABLE = sys.platform == "linux" and os.path.isdir("/proc/self/fd")

# Asks a worker for its stack. SIGUSR1 and SIGUSR2 belong to job schedulers.
STACK_SIGNAL: int | None = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGINFO", None)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length and pid
MEMFD_NAME = b"resilient_loader"
_MFD_CLOEXEC = 1
_ShortText = ctypes.c_char * 256
_MADV_REMOVE, _MADV_POPULATE_WRITE = 9, 23


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


def anonymous_file(size: int) -> int:
    """The descriptor of a new file without a name. A memfd does not count against the size of /dev/shm."""
    if (fd := _memfd()) >= 0:
        try:
            os.ftruncate(fd, size)
        except BaseException:
            os.close(fd)
            raise
        return fd
    with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        file.truncate(size)
        if size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)  # A full disk then raises here, and not SIGBUS at a write.
        return os.dup(file.fileno())


def _memfd() -> int:
    """A new memfd, or -1. It goes through libc, because conda's builds of Python lack `os.memfd_create`."""
    create = getattr(_libc(), "memfd_create", None) if sys.platform == "linux" else None
    return create(MEMFD_NAME, _MFD_CLOEXEC) if create else -1


def map_shared(fd: int, size: int) -> ctypes.Array[ctypes.c_char]:
    """Map a file until the result is gone. Unlike `mmap.mmap`, this keeps no descriptor."""
    address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), f"cannot map {size} bytes of shared memory")
    memory = (ctypes.c_char * size).from_address(address)
    vars(memory)["unmapper"] = _Unmapper(address, size)
    return memory


def populate(address: int, size: int) -> None:
    """Get the pages of a mapping in one call, and not by a fault for each. Kernels before 5.14 ignore this."""
    _libc().madvise(address, size, _MADV_POPULATE_WRITE)


def free_pages(address: int, size: int) -> None:
    """Free the pages of a shared mapping, even if other processes have mapped them too."""
    _libc().madvise(address, size, _MADV_REMOVE)


class _Unmapper:
    """Unmaps memory when it is collected.

    `weakref.finalize` would not do: making one on a background thread during exit stops all the others from running.
    """

    def __init__(self, address: int, size: int) -> None:
        self._unmap = functools.partial(_libc().munmap, address, size)

    # This runs no Python code. A KeyboardInterrupt raised inside a `__del__` written in Python would be swallowed.
    __del__ = property(operator.attrgetter("_unmap"))


def keep_freed_memory() -> None:
    """Have glibc reuse one batch's memory for the next. Handing it back costs a page fault for every 4 KB."""
    if not any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ):
        with contextlib.suppress(AttributeError):
            _libc().mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            _libc().mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def release_freed_memory() -> None:
    if AVAILABLE:
        with contextlib.suppress(AttributeError):
            _libc().malloc_trim(0)


def hides_shared_pages() -> bool:
    """Whether the kernel says that this process shares no page, which is never so: it has mapped libraries."""
    return read_proc("self/statm").split()[2:3] == [b"0"]


def anonymous_bytes() -> int:
    """This process's resident memory that no file is behind."""
    return 1024 * sum(map(int, re.findall(rb"Anonymous: +(\d+)", read_proc("self/smaps"))))


def bytes_moved(pid: int) -> int:
    """The bytes read from and written to files. psutil fails on older gVisors, which say "char" for "rchar"."""
    return sum(map(int, re.findall(rb"(?:char|read_bytes): (\d+)", read_proc(f"{pid}/io"))))


def die_with_peer(lifeline: socket.socket, pid: int) -> None:
    """Have the kernel kill a process, even stopped or holding the GIL, when the socket's other end closes.

    PR_SET_PDEATHSIG would not do: it follows the forking thread, and a worker's parent is the template.
    """
    with contextlib.suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, pid)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)


_RLIMIT_LOCKS, _RLIMIT_RSS = 10, 5  # The kernel has not enforced these limits since Linux 2.4.


@functools.cache
def _marking_limit() -> int:
    """gVisor cannot set the first, and Slurm caps the second."""
    import resource

    try:
        resource.prlimit(0, _RLIMIT_LOCKS, resource.getrlimit(_RLIMIT_LOCKS))
    except (OSError, ValueError):
        return _RLIMIT_RSS
    return _RLIMIT_LOCKS


def mark_for(lifeline: socket.socket, status: int) -> int:
    """A number that stands for one worker, which every process with these two descriptors can work out."""
    return 1 << 62 | os.fstat(lifeline.fileno()).st_ino % (1 << 32) << 30 | os.fstat(status).st_ino % (1 << 30)


def set_mark(mark: int | None, pid: int = 0) -> int | None:
    """Mark a process, and all that it starts from now on. Returns its earlier mark.

    The mark is the value of an unused resource limit. Unlike a parent, a process group or an environment variable,
    that survives the parent's death, `setsid` and `exec`, and it leaves the process in the terminal's job.
    """
    import resource

    with contextlib.suppress(OSError, ValueError, OverflowError):
        earlier, hard = resource.prlimit(pid, _marking_limit())
        if mark is not None:
            resource.prlimit(pid, _marking_limit(), (mark, hard))
        return earlier
    return None


def marked_processes(marks: Collection[int]) -> Iterator[int]:
    for pid in map(int, filter(str.isdigit, os.listdir("/proc") if marks else ())):
        if set_mark(None, pid) in marks:
            yield pid


def descriptors() -> Iterable[int]:
    """Some of them may be closed."""
    try:
        return map(int, os.listdir("/proc/self/fd"))
    except OSError:  # Listing them takes one, and none is left.
        return range(max(os.sysconf("SC_OPEN_MAX"), 1024))


def open_descriptors() -> Iterator[tuple[int, os.stat_result]]:
    for fd in descriptors():
        try:
            info = os.fstat(fd)
        except OSError:
            continue
        yield fd, info


def parent_has(fd: int, info: os.stat_result) -> bool:
    """Whether the parent process may have the same file or socket under the same number."""
    try:
        return os.path.samestat(info, os.stat(f"/proc/{os.getppid()}/fd/{fd}"))
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def offset_in(pid: int, fd: int) -> int:
    """Raises ValueError if the kernel does not tell."""
    return int(read_proc(f"{pid}/fdinfo/{fd}").partition(b"pos:")[2].partition(b"\n")[0])


def reopen(fd: int) -> int:
    """Open the same file, even a deleted one, with the same flags and an offset of its own."""
    flags = fcntl.fcntl(fd, fcntl.F_GETFL) & ~(os.O_NOFOLLOW | os.O_TMPFILE)
    return os.open(f"/proc/self/fd/{fd}", flags)


def is_read_only(fd: int) -> bool:
    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY


def is_write_only(fd: int) -> bool:
    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY


def appends(fd: int) -> bool:
    return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND)


def has_unread_output(end: socket.socket) -> bool:
    """Whether the peer of a Unix socket has yet to read something that was sent to it."""
    try:
        return any(fcntl.ioctl(end, termios.TIOCOUTQ, bytes(4)))
    except OSError:  # Some sandboxes lack this call.
        return False


@contextlib.contextmanager
def borrowed_socket(fd: int, family: int = socket.AF_INET) -> Iterator[socket.socket]:
    """A socket object for a descriptor that someone else owns, and that stays open afterwards."""
    # Without SOCK_NONBLOCK, Python would make the descriptor non-blocking whenever a default timeout is set.
    borrowed = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, fileno=fd)
    try:
        yield borrowed
    finally:
        borrowed.detach()


def peer_of(fd: int) -> tuple[int, Any]:
    """A socket's family and its peer's address. Raises OSError for anything but a connected socket."""
    with borrowed_socket(fd) as borrowed:
        family = borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN)
    with borrowed_socket(fd, family) as borrowed:
        return family, borrowed.getpeername()


def unread_bytes(fd: int) -> int:
    """The number of bytes that wait in a socket, or in a pipe, which tells at both of its ends."""
    with contextlib.suppress(NameError, OSError):  # Windows has no fcntl.
        return int(struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0])
    return 0


def lock_byte(fd: int, offset: int) -> bool:
    """Take a POSIX lock without waiting. A pipe can be locked too, and a death releases the lock."""
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)  # only these say that another process has it
    return True


def is_byte_locked(fd: int, offset: int) -> bool:
    """By another process."""
    found = fcntl.fcntl(fd, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0))
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


def unlock_byte(fd: int, offset: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.lockf(fd, fcntl.LOCK_UN, 1, offset)


def may_be_working(pid: int) -> bool:
    """Whether a process may be computing, on the disk or in a timed sleep, as opposed to waiting for input."""
    state, call = _state(pid), read_proc(f"{pid}/wchan")
    return state in (b"R", b"D", b"") or (state == b"S" and (b"nanosleep" in call or call in (b"", b"0")))


def seconds_queued(thread: str = "thread-self") -> float:
    """How long a thread, named by its folder in /proc, has been ready to run without a core."""
    fields = read_proc(f"{thread}/schedstat").split()
    return int(fields[1]) / 1e9 if fields else 0.0


def is_stopped(pid: int) -> bool:
    return _state(pid) == b"T"


def _state(pid: int) -> bytes:
    return read_proc(f"{pid}/stat").rpartition(b")")[2][1:2]


def read_proc(path: str) -> bytes:
    """A file under /proc, or nothing if it cannot be read."""
    try:
        with io.FileIO(f"/proc/{path}") as file:  # `open` may be patched to see what the dataset opens.
            return file.read()
    except OSError:
        return b""


def read_holding_gil(path: bytes) -> bytes:
    """A short file, or nothing. Python's own calls would let another thread in, and wait for the GIL three times."""
    if not AVAILABLE or (fd := (libc := _libc_holding_gil()).open(path, os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return b""
    try:
        text = _ShortText()
        libc.read(fd, text, ctypes.c_size_t(len(text) - 1))
        return text.value
    finally:
        libc.close(fd)


@functools.cache
def _libc_holding_gil() -> Any:
    return ctypes.PyDLL(None)
