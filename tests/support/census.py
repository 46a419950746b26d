"""What a process holds, so that a leak shows as a difference."""

import contextlib
import os
import re
import sys
import time
from pathlib import Path

import psutil

from resilient_loader.compat import linux


def session_members(session):
    """The live processes of a session. Unlike a list of descendants, it includes orphans."""
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            if os.getsid(pid) == session and (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


def take_census():
    """Of a process that leads a session of its own."""
    assert os.getsid(0) == os.getpid()
    descriptors = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            descriptors.add(f"{fd}: {os.readlink(f'/proc/self/fd/{fd}')}")
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return {
        "processes": {process.pid for process in (*session_members(os.getpid()), *psutil.Process().children())},
        "threads": set(os.listdir("/proc/self/task")),
        "descriptors": descriptors,
        "shared mappings": {line for line in mappings if "/memfd:" in line or "/dev/shm/" in line},
    }


def left_behind(before, seconds):
    """What is new since an earlier census, and is still there after up to `seconds`."""
    deadline = time.monotonic() + seconds
    while True:
        late = time.monotonic() > deadline
        extra = {kind: found - before[kind] for kind, found in take_census().items() if found - before[kind]}
        if late and "processes" in extra:
            extra["processes"] = {pid: describe_process(pid) for pid in extra["processes"]}
            print(*extra["processes"].values(), sep="\n", file=sys.stderr)
        if late or not extra:
            return extra
        time.sleep(0.02)


def describe_process(pid):
    """What a process is, and what it is doing."""
    try:
        process = psutil.Process(pid)
        return (
            f"process {pid} {process.cmdline()}: {process.status()} in {Path(f'/proc/{pid}/wchan').read_text()!r}, "
            f"child of {process.ppid()}, {time.time() - process.create_time():.0f} s old, "
            f"{process.num_threads()} threads, mark {linux.set_mark(None, pid)}\n{_python_stack(process)}"
        )
    except (psutil.Error, OSError) as error:
        return f"process {pid}: {error!r}"


def _python_stack(process):
    """A worker that has set itself up answers a signal with its stack, in its status page. A stopped one is resumed."""
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    if not int(caught, 16) >> (linux.STACK_SIGNAL - 1) & 1:
        return "no stack: it has no handler for the signal that asks for one"
    descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
    pages = [fd for fd in descriptors if "memfd:resilient_loader" in os.path.realpath(fd)]  # One may have just closed.
    process.send_signal(linux.STACK_SIGNAL)
    process.resume()
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        time.sleep(0.05)
        for page in pages:
            if dump := re.search(rb"(Current thread|Thread) 0x[^\0]*", page.read_bytes()):
                return dump[0].decode(errors="replace")
    return "no stack: it did not answer"
