"""A worker's second thread: it shows what only this process can see, samples lines, and ends the worker."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import wait
from types import FrameType

from resilient_loader.compat import cpython, linux, tcp, torch_internals
from resilient_loader.diagnostics.timing.lines import EAGER_INTERVAL
from resilient_loader.fetch.waits.inspector import SILENCE_SECONDS
from resilient_loader.transport.endpoints import WorkerEndpoints
from resilient_loader.transport.status import (
    ALL_WAIT_FOR_LOCKS,
    AWAITS_ANSWER,
    HAS_ALARM,
    MONITOR_THREAD,
    TCP_BYTES,
    WANTS_DUMP,
    StatusPage,
)
from resilient_loader.worker.stopping import HangUp, StoppableWorker

_INTERVAL = 0.25  # seconds


def monitor(endpoints: WorkerEndpoints, status: StatusPage, workers: list[StoppableWorker]) -> None:
    """`workers` is empty until the user's objects have arrived."""
    status.header[MONITOR_THREAD] = threading.get_native_id()
    hang_up = HangUp(endpoints.lifeline, endpoints.channel)
    interval, inspected_at = EAGER_INTERVAL, time.monotonic()
    while not (hang_up.wait(interval) if linux.AVAILABLE else wait([endpoints.lifeline], interval)):
        if workers:
            lines = workers[0].profiler.lines
            lines.look(status, threading.main_thread().ident, interval)
            interval = EAGER_INTERVAL if lines.is_eager else _INTERVAL
        if workers and time.monotonic() - inspected_at > _INTERVAL - EAGER_INTERVAL / 2:
            inspected_at = time.monotonic()
            stands_still = workers[0].inspector.inspect(threading.main_thread().ident)
            status.header[ALL_WAIT_FOR_LOCKS] = workers[0].inspector.all_wait_for_locks
            if stands_still and linux.AVAILABLE:
                status.header[HAS_ALARM] = signal.getitimer(signal.ITIMER_REAL)[0] > 0
                with contextlib.suppress(OSError):
                    _show_connections(status)
        if status.header[WANTS_DUMP]:
            status.show_stacks(_dump_threads())
    if workers and linux.AVAILABLE:
        workers[0].stop()
    wait([endpoints.lifeline])
    os._exit(1)


def _show_connections(status: StatusPage) -> None:
    """A connection that the kernel tells nothing about counts as one that has talked, and may await an answer."""
    store = torch_internals.store_port()  # The main process talks on that connection, which a fork shares.
    facts = [tcp.facts_of(fd) for fd in tcp.connections() if linux.peer_of(fd)[1][1] != store]
    may_wait = not status.header[ALL_WAIT_FOR_LOCKS]
    status.header[TCP_BYTES] = sum(each.bytes_moved if each else 1 for each in facts)
    status.header[AWAITS_ANSWER] = any(
        (each.spoke_last and each.seconds_quiet >= SILENCE_SECONDS) if each else may_wait for each in facts
    )


def _dump_threads() -> str:
    """In faulthandler's format."""

    def lines(top: FrameType) -> Iterator[str]:
        for frame, number in traceback.walk_stack(top):
            yield f'  File "{frame.f_code.co_filename}", line {number} in {frame.f_code.co_name}\n'

    with cpython.thread_frames() as tops:
        return "".join("".join(lines(top)) + "\n" for top in tops.values())
