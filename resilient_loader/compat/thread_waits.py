"""What each thread of a process is waiting for, from the system call that Linux says it is in."""

from __future__ import annotations

import contextlib
import enum
import os
import platform
from collections.abc import Collection
from typing import NamedTuple

from resilient_loader.compat.linux import read_proc, seconds_queued


class Wait(enum.Enum):
    NONE = enum.auto()  # It is running.
    LOCK = enum.auto()  # Only another thread of its process can wake it.
    TIMED_LOCK = enum.auto()  # The same, or the end of a timeout.
    TIMER = enum.auto()  # It sleeps.
    POLL = enum.auto()  # An event loop, or a short look at some descriptors.
    PIPE = enum.auto()  # A pipe, or a child's exit.
    PEER = enum.auto()  # A socket, or a lock between processes.
    UNKNOWN = enum.auto()  # Anything else, such as a disk. Also when the kernel does not tell.


class ThreadFacts(NamedTuple):
    wait: Wait
    cpu_seconds: float
    queued_seconds: float = 0.0  # ready to run, without a core


_NUMBERS = {
    "x86_64": {
        "futex": [202],
        "sleep": [34, 35, 230],
        "poll": [7],
        "select": [23, 270],
        "event loop": [232, 271, 281, 441],
        "child": [61, 247],
        "file lock": [72, 73],
        "transfer": [0, 1, 19, 20, 42, 43, 44, 45, 46, 47, 288],
    },
    "aarch64": {
        "futex": [98],
        "sleep": [101, 115],
        "ppoll": [73],
        "select": [72],
        "event loop": [22, 441],
        "child": [95, 260],
        "file lock": [25, 32],
        "transfer": [63, 64, 65, 66, 202, 203, 206, 207, 211, 212, 242],
    },
}
_CALLS = {number: name for name, numbers in _NUMBERS.get(platform.machine(), {}).items() for number in numbers}
_PLAIN = {"sleep": Wait.TIMER, "event loop": Wait.POLL, "child": Wait.PIPE, "file lock": Wait.PEER}
_FUTEX_PRIVATE = 128
_SHORT_POLL_MS = 2000


def threads_of(pid: int) -> dict[int, ThreadFacts]:
    return {
        thread: ThreadFacts(_wait(pid, thread), _cpu_seconds(pid, thread), seconds_queued(f"{pid}/task/{thread}"))
        for thread in _ids(pid)
    }


def are_reported(pid: int) -> bool:
    """If not, every wait is `UNKNOWN`. Yama may let a process read its own entry, and not that of a child."""
    return bool(_CALLS and read_proc(f"{pid}/syscall"))


def thread_count() -> int:
    """This process's, or 0 if the kernel does not tell."""
    return len(_ids(os.getpid()))


def deadlock_signature(pid: int, ignored: Collection[int]) -> object:
    """None, unless every thread waits for another. Two equal values show that none has woken in between."""
    threads = [thread for thread in _ids(pid) if thread not in ignored]
    if not threads or not all(_wait(pid, thread) is Wait.LOCK for thread in threads):
        return None
    return [(thread, read_proc(f"{pid}/task/{thread}/status").partition(b"\nvoluntary_")[2]) for thread in threads]


def _ids(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def _cpu_seconds(pid: int, thread: int) -> float:
    user_and_system = read_proc(f"{pid}/task/{thread}/stat").rpartition(b")")[2].split()[11:13]
    return sum(map(int, user_and_system)) / os.sysconf("SC_CLK_TCK")


def _wait(pid: int, thread: int) -> Wait:
    fields = read_proc(f"{pid}/task/{thread}/syscall").split()
    if len(fields) < 7:
        return Wait.NONE if fields == [b"running"] else Wait.UNKNOWN
    call, arguments = _CALLS.get(int(fields[0]), ""), [int(field, 16) for field in fields[1:7]]
    if call == "futex":
        return Wait.PEER if not arguments[1] & _FUTEX_PRIVATE else Wait.TIMED_LOCK if arguments[3] else Wait.LOCK
    if call == "poll":  # An endless timeout is -1, which shows here as a large number.
        return Wait.POLL if arguments[2] <= _SHORT_POLL_MS else Wait.PEER
    if call == "ppoll":
        return Wait.POLL if arguments[2] else Wait.PEER
    if call == "select":  # Without descriptors, it is `time.sleep` on Python 3.10.
        return Wait.TIMER if not arguments[0] else Wait.POLL if arguments[4] else Wait.PEER
    if call == "transfer":
        with contextlib.suppress(OSError):  # `stat` could block on the very file system that the thread is stuck on.
            if os.readlink(f"/proc/{pid}/fd/{arguments[0]}").startswith("socket:"):
                return Wait.PEER
        return Wait.PIPE if b"pipe" in read_proc(f"{pid}/task/{thread}/wchan") else Wait.UNKNOWN
    return _PLAIN.get(call, Wait.UNKNOWN)
