"""Tell from Python's stacks what threads are waiting for. This is for kernels that do not tell, such as gVisor."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from types import FrameType

from resilient_loader.compat import thread_waits
from resilient_loader.compat.cpython import package_of
from resilient_loader.transport.status import Awaited

_WAITS_FOR_A_THREAD = ("threading", "concurrent")


def may_wait_for_a_program(top: FrameType) -> bool:
    """Whether a thread may be in a call that another program answers. A call into C has no frame to tell by."""
    return package_of(top) not in _WAITS_FOR_A_THREAD


def all_wait_for_locks(tops: Mapping[int, FrameType], fetching: Mapping[int, Awaited]) -> bool:
    """Whether the `fetching` threads wait for locks, and no thread can be using a connection on their behalf.

    `tops` has each thread's innermost frame. One that C code has started has none, and may be downloading.
    """
    sees_all = thread_waits.thread_count() == len(tops)

    def waits(thread: int, top: FrameType) -> bool:
        if package_of(top) in _WAITS_FOR_A_THREAD:  # With a timeout, it may be pausing between two requests.
            return thread not in fetching or (sees_all and top.f_locals.get("timeout") in (None, -1))
        is_ours = thread not in fetching and package_of(top) == "resilient_loader"
        return is_ours or thread == threading.get_ident()

    return all(waits(thread, top) for thread, top in tops.items())
