"""A dormant copy of the main process, made when the workers first start, which forks every worker on request.

A replacement forked from the live main process would see a dataset that has changed since. It also means that the
training loop pays for one fork, however many workers there are.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from resilient_loader.compat import forks, linux, multiprocessing_internals
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.resources.environment import Environment
from resilient_loader.torch_modes import TorchModes
from resilient_loader.transport.channel import Channel, close_in_forks
from resilient_loader.transport.endpoints import WorkerEndpoints
from resilient_loader.transport.status import EXIT_CODE, EXITED, PID, StatusPage, note_final_counters
from resilient_loader.worker.loop import Inheritance
from resilient_loader.worker.main import serve
from resilient_loader.worker.stopping import HangUp

_POLL_SECONDS = 0.1  # Exits are polled too, because a worker's own child may hold its sentinel open.
_UNBLOCKED = {"SIGTERM", "SIGHUP", "SIGTSTP", "SIGTTIN", "SIGTTOU", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL"}


@dataclass
class TemplateArgs:
    context: Any
    config: FetchConfig
    user_objects: dict[str, Any]
    inheritance: Inheritance
    modes: TorchModes
    environment: Environment | None  # that of the first template, if this is a later one
    signal_mask: set[Any]
    identities: list[multiprocessing_internals.ProcessIdentity]


def blocked_in_template() -> set[signal.Signals]:
    """The signals that the template blocks, so that handlers which it inherits from the user's script never run."""
    return {number for number in signal.Signals if number.name not in _UNBLOCKED}


def run_template(control_end: socket.socket, lifeline: socket.socket, args: TemplateArgs) -> None:
    gc.freeze()  # Collecting would copy every inherited page, and might run the parent's finalizers.
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    linux.die_with_peer(lifeline, os.getpid())
    close_in_forks(control_end)
    close_in_forks(lifeline)
    args.modes.apply()
    if args.environment is not None:
        args.environment.apply()
    if (isolation := args.inheritance[1]) is not None:
        isolation.apply_to_template()
    multiprocessing_internals.allow_children()

    control: Channel | None = Channel(control_end, blocking=True)
    children: dict[Any, StatusPage] = {}
    while control or children:
        watched = [*(child.sentinel for child in children), *([control_end] if control else [])]
        ready = wait(watched, 0 if control and control.has_message else _POLL_SECONDS)
        if control and (control.has_message or control_end in ready):
            try:
                _fork(control.receive(), control, args, children)
            except (EOFError, OSError):
                control_end.close()  # The main process sees this, and makes another template if it needs one.
                control = None
        _reap(children, ready)


def _fork(worker: int, control: Channel, args: TemplateArgs, children: dict[Any, StatusPage]) -> None:
    endpoints = WorkerEndpoints.from_descriptors(*(control.descriptors.popleft() for _ in range(3)))
    with contextlib.closing(endpoints):
        status = StatusPage.attach(endpoints.status, args.config.num_threads)
        child = args.context.Process(target=_run_worker, args=(endpoints, args, control, children), daemon=True)
        # The worker gets the name and numbers that it would have as a child of the main process, like torch's.
        multiprocessing_internals.set_identity(child, args.identities[worker])
        # It is born with its mark, so the main process finds it even if this one is killed before it writes the pid.
        own_mark = linux.set_mark(linux.mark_for(endpoints.lifeline, endpoints.status))
        try:
            forks.start(child)
        finally:
            linux.set_mark(own_mark)
        status.header[PID] = child.pid
        linux.die_with_peer(endpoints.lifeline, child.pid)
        if HangUp(endpoints.lifeline).wait(0):  # The main process has given up on it, or has died.
            child.kill()
        children[child] = status


def _run_worker(
    endpoints: WorkerEndpoints, args: TemplateArgs, control: Channel, siblings: dict[Any, StatusPage]
) -> None:
    control.close()
    for status in siblings.values():
        status.detach()
    signal.pthread_sigmask(signal.SIG_SETMASK, {*args.signal_mask, signal.SIGINT})
    serve(endpoints, args.config, lambda: (args.user_objects, args.inheritance))


def _reap(children: dict[Any, StatusPage], ready: list[Any]) -> None:
    for child in list(children):
        header = children[child].header
        with contextlib.suppress(ChildProcessError):  # Starting another worker has reaped it.
            if not os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG * (child.sentinel not in ready)):
                continue
            note_final_counters(header, child.pid)
        if child.exitcode is not None:
            del children[child]
            header[EXIT_CODE] = child.exitcode
            header[EXITED] = 1
            child.close()
