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


def end_gently(marks: Collection[int]) -> None:
    """Give the marked processes time to finish, then SIGTERM, then SIGKILL. This waits, so it is for shutdown."""
    if wait_until(lambda: not _signal(marks, 0), _FINISH_SECONDS):
        return
    _signal(marks, signal.SIGTERM)
    if not wait_until(lambda: not _signal(marks, 0), _FINISH_SECONDS):
        wait_until(lambda: not kill(marks), _FINISH_SECONDS)


def kill(marks: Collection[int], spared: Collection[int] = ()) -> bool:
    """Send SIGKILL to the marked processes, and say whether there may be any left. One may have forked meanwhile."""
    return bool(marks) and _signal(marks, signal.SIGKILL, spared)


def _signal(marks: Collection[int], number: int, spared: Collection[int] = ()) -> bool:
    """Signal the live processes that have one of these marks. False means that there are none."""
    found = False
    try:
        for pid in linux.marked_processes(marks):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if pid not in spared and _is_running(process) and not _is_cleaner(process):
                    process.send_signal(number)
                    found = True
    except OSError:  # This process is out of descriptors, so it cannot tell.
        return True
    return found


def _is_running(process: psutil.Process) -> bool:
    return bool(process.status() != psutil.STATUS_ZOMBIE)


def _is_cleaner(process: psutil.Process) -> bool:
    return any(cleaner in argument for argument in process.cmdline() for cleaner in _CLEANERS)
