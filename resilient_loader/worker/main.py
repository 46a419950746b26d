"""From a new process, however it was started, to the worker's loop."""

from __future__ import annotations

import contextlib
import faulthandler
import mmap
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable
from typing import Any

from resilient_loader.compat import linux, memory
from resilient_loader.compat.writes import Counters, counters_of
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.resources import pickled_objects
from resilient_loader.resources.process_settings import ProcessSettings
from resilient_loader.transport.channel import Channel, close_in_forks
from resilient_loader.transport.endpoints import WorkerEndpoints
from resilient_loader.transport.exceptions import pack_error
from resilient_loader.transport.messages import UnpicklingFailed
from resilient_loader.transport.status import PID, STARTED, WRITTEN_AT_START, StatusPage
from resilient_loader.worker.fork_server import ServerIsolation
from resilient_loader.worker.loop import Inheritance
from resilient_loader.worker.monitor import monitor
from resilient_loader.worker.stopping import HangUp, StoppableWorker


def serve(
    endpoints: WorkerEndpoints, config: FetchConfig, receive: Callable[[], tuple[Any, Inheritance | None]]
) -> None:
    """Set the process up and run the worker. `receive` returns the user's objects, and what a fork has inherited."""
    status = StatusPage.attach(endpoints.status, config.num_threads)
    status.header[PID] = os.getpid()
    status.receive_heartbeats()
    _set_up_signals(endpoints)
    status.header[STARTED] = 1
    workers: list[StoppableWorker] = []  # empty until the user's objects have arrived
    threading.Thread(
        target=monitor, args=(endpoints, status, workers), name="resilient_loader.watch", daemon=True
    ).start()
    if linux.AVAILABLE:
        linux.keep_freed_memory()
        memory.become_first_victim()
        status.header[WRITTEN_AT_START] = (counters_of("thread-self") or Counters()).written
    close_in_forks(endpoints.channel)
    channel = Channel(endpoints.channel, blocking=True)
    with contextlib.suppress(EOFError, ConnectionError):  # The main process has closed the channel.
        try:
            user_objects, inheritance = receive()
        except Exception as error:
            channel.send(UnpicklingFailed(pack_error(error, "while a worker unpickled the dataset")))
        else:
            workers.append(StoppableWorker(config, user_objects, channel, status))
            workers[0].run(inheritance)


def serve_pickled(
    endpoints: WorkerEndpoints,
    config: FetchConfig,
    server: ServerIsolation | None,
    payload: Any,
    descriptors: list[int],
) -> None:
    """The target of spawn and forkserver. `payload` is a file's descriptor, or on Windows the objects themselves."""

    def receive() -> tuple[Any, Inheritance | None]:
        if server is None:
            return _unpack(payload, descriptors) if isinstance(payload, int) else payload, None
        cut = server.before_unpickling(descriptors)
        user_objects = _unpack(payload, descriptors)
        return user_objects, server.inheritance(user_objects, descriptors, cut)

    serve(endpoints, config, receive)


def serve_in_interpreter(worker: int, settings_file: int, payload: int, *descriptors: int) -> None:
    """The main function of a fresh interpreter."""
    endpoints = WorkerEndpoints.from_descriptors(*descriptors[:3])
    for fd in descriptors:
        os.set_inheritable(fd, False)
    with mmap.mmap(settings_file, 0, access=mmap.ACCESS_READ) as mapped:
        config, settings = pickle.loads(mapped)
    os.close(settings_file)
    multiprocessing.current_process().name = f"Process-{worker + 1}"

    def receive() -> tuple[Any, None]:
        assert isinstance(settings, ProcessSettings)
        settings.apply_to_process()
        user_objects = _unpack(payload, list(descriptors[3:]))
        settings.apply_to_modules()
        return user_objects, None

    serve(endpoints, config, receive)


def _unpack(payload: int, descriptors: list[int]) -> dict[str, Any]:
    with mmap.mmap(payload, 0, access=mmap.ACCESS_READ) as mapped:
        os.close(payload)
        return pickled_objects.unpack(mapped[:], descriptors)


def _set_up_signals(endpoints: WorkerEndpoints) -> None:
    # Ctrl-C reaches the whole process group, and a notebook's persistent workers must outlive it.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if linux.AVAILABLE:
        linux.set_mark(linux.mark_for(endpoints.lifeline, endpoints.status))
        linux.die_with_peer(endpoints.lifeline, os.getpid())
        if HangUp(endpoints.lifeline).wait(0):  # The kernel sends no signal for an end that was closed already.
            os._exit(1)
    if isinstance(endpoints.status, int):
        # If it is enabled already, `enable` installs no handlers, though a library may have replaced them since.
        faulthandler.disable()
        # Only the crashing thread is dumped, because reading one that still runs could crash the dump.
        faulthandler.enable(endpoints.status, all_threads=False)
        if linux.STACK_SIGNAL is not None:
            faulthandler.register(linux.STACK_SIGNAL, endpoints.status)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
