"""A worker's second thread: it tells the watchdog what only this process can see, and ends the worker."""

from __future__ import annotations

import contextlib
import os
import threading
from multiprocessing.connection import wait

from resilient_loader.compat import linux, tcp, torch_internals
from resilient_loader.fetch.wait_inspector import SILENCE_SECONDS
from resilient_loader.transport.endpoints import WorkerEndpoints
from resilient_loader.transport.status import AWAITS_ANSWER, MONITOR_THREAD, TCP_BYTES, StatusPage
from resilient_loader.worker.stopping import HangUp, StoppableWorker

_INTERVAL = 0.25  # seconds


def monitor(endpoints: WorkerEndpoints, status: StatusPage, workers: list[StoppableWorker]) -> None:
    """`workers` is empty until the user's objects have arrived."""
    status.header[MONITOR_THREAD] = threading.get_native_id()
    hang_up = HangUp(endpoints.lifeline, endpoints.channel)
    while not (hang_up.wait(_INTERVAL) if linux.AVAILABLE else wait([endpoints.lifeline], _INTERVAL)):
        if workers and workers[0].inspector.inspect(threading.main_thread().ident) and linux.AVAILABLE:
            with contextlib.suppress(OSError):
                _show_connections(status)
    if workers and linux.AVAILABLE:
        workers[0].stop()
    wait([endpoints.lifeline])
    os._exit(1)


def _show_connections(status: StatusPage) -> None:
    store = torch_internals.store_port()  # The main process talks on that connection, which a fork shares.
    facts = [tcp.facts_of(fd) for fd in tcp.connections() if linux.peer_of(fd)[1][1] != store]
    status.header[TCP_BYTES] = sum(each.bytes_moved for each in facts if each)
    status.header[AWAITS_ANSWER] = any(
        each is None or (each.spoke_last and each.seconds_quiet >= SILENCE_SECONDS) for each in facts
    )
