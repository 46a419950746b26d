"""End the processes that workers have started. They are found by their mark, since their parent may be dead."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Collection

import psutil

from resilient_loader.compat import linux
from resilient_loader.supervision.process_handles import wait_until

_FINISH_SECONDS = 1.0  # for a helper to see the end of its input, and then to act on SIGTERM, and then on SIGKILL

# These remove shared memory once its users are gone, and then exit. Killing one would leave that memory behind.
_CLEANERS = ("multiprocessing.resource_tracker", "loky.backend.resource_tracker", "torch_shm_manager")


def marked(marks: Collection[int], spared: Collection[int] = ()) -> list[psutil.Process]:
    """The live processes that have one of these marks."""
    found = []
    for pid in linux.marked_processes(marks):
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if pid not in spared and _is_running(process) and not _is_cleaner(process):
                found.append(process)
    return found


def signal_all(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            process.send_signal(number)


def end_gently(marks: Collection[int]) -> None:
    """Give the marked processes time to finish, then SIGTERM, then SIGKILL. This waits, so it is for shutdown."""
    if wait_until(lambda: not marked(marks), _FINISH_SECONDS):
        return
    signal_all(marked(marks), signal.SIGTERM)
    if not wait_until(lambda: not marked(marks), _FINISH_SECONDS):
        wait_until(lambda: not kill(marks), _FINISH_SECONDS)


def kill(marks: Collection[int], spared: Collection[int] = ()) -> bool:
    """Send SIGKILL to the marked processes, and say whether there were any. One may have forked meanwhile."""
    if processes := marked(marks, spared):
        signal_all(processes, signal.SIGKILL)
    return bool(processes)


def _is_running(process: psutil.Process) -> bool:
    return bool(process.status() != psutil.STATUS_ZOMBIE)


def _is_cleaner(process: psutil.Process) -> bool:
    return any(cleaner in argument for argument in process.cmdline() for cleaner in _CLEANERS)
