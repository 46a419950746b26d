"""One worker process, as the supervisor sees it."""

from __future__ import annotations

import contextlib
import os

import psutil

from resilient_loader.compat import linux
from resilient_loader.supervision.launchers import Launcher, TemplateLauncher
from resilient_loader.supervision.process_handles import family, measure_activity, wait_until
from resilient_loader.supervision.stacks import format_dump
from resilient_loader.supervision.watchdog import Activity
from resilient_loader.transport.buffers import BufferMap
from resilient_loader.transport.channel import Channel, socket_pair
from resilient_loader.transport.endpoints import WorkerEndpoints
from resilient_loader.transport.status import IDLE, PID, PROVEN, STARTED, TCP_BYTES, StatusPage, ThreadState


class WorkerProcess:
    def __init__(self, launcher: Launcher, worker: int, status_rows: int) -> None:
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            ours, theirs = socket_pair()
            on_failure.enter_context(ours)
            always.enter_context(theirs)
            self._lifeline, their_lifeline = socket_pair()
            on_failure.enter_context(self._lifeline)
            always.enter_context(their_lifeline)
            self.status, key = StatusPage.create(status_rows)
            on_failure.callback(self.status.detach)
            if isinstance(key, int):
                always.callback(os.close, key)
            self.process = launcher.launch(worker, WorkerEndpoints(theirs, their_lifeline, key), self.status)
            if linux.AVAILABLE and not isinstance(launcher, TemplateLauncher) and self.process.pid:
                linux.die_with_peer(their_lifeline, self.process.pid)  # it takes seconds to import torch and do this
            on_failure.pop_all()
        self.launcher = launcher
        self.channel = Channel(ours, blocking=False)
        self.buffers = BufferMap()
        self.size = 0  # resident bytes, when last measured

    @property
    def pid(self) -> int:
        """0 until the worker has started."""
        return self.status.header[PID]

    @property
    def boot_seconds(self) -> float:
        """How long it may neither compute nor read while it starts."""
        return 3.0 if isinstance(self.launcher, TemplateLauncher) else 15.0

    def suspects(self) -> list[ThreadState]:
        thread_states = self.status.thread_states()
        return [thread_state for thread_state in thread_states if thread_state.position != IDLE] or thread_states[:1]

    def activity(self) -> Activity:
        # Before it says who it is, a spawned interpreter imports torch, and a template may have a lot to fork.
        pid = self.pid or (self.launcher.pid if isinstance(self.launcher, TemplateLauncher) else self.process.pid or 0)
        return measure_activity(pid, self.status.header[TCP_BYTES])

    def measure_size(self) -> None:
        with contextlib.suppress(psutil.Error, OSError):
            if self.pid:
                self.size = psutil.Process(self.pid).memory_info().rss or self.size

    def is_stopped(self) -> bool:
        return linux.is_stopped(
            self.pid or (0 if isinstance(self.launcher, TemplateLauncher) else self.process.pid or 0)
        )

    def was_born_deadlocked(self) -> bool:
        """It waits on a lock, and has not fetched a sample yet."""
        fresh = not self.status.header[PROVEN] and all(
            thread_state.position <= 0 for thread_state in self.status.thread_states()
        )
        return fresh and linux.waits_on_lock(self.pid)

    def stack(self) -> str:
        """faulthandler answers from a signal handler, so this works while a hang holds the GIL."""
        if linux.STACK_SIGNAL is None or not self.status.header[STARTED] or self.is_stopped():
            return ""
        pieces: list[str] = []

        def is_complete() -> bool:
            pieces.append(self.status.take_dump())
            return any(pieces) and not any(pieces[-8:])

        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, linux.STACK_SIGNAL)
            wait_until(is_complete, 1)
        return format_dump("".join(pieces))

    def crash_stack(self) -> str:
        """The stack that faulthandler wrote if the worker crashed."""
        return format_dump(self.status.take_dump().partition("Fatal Python error")[2])

    def kill(self) -> None:
        if self.process.is_alive():
            descendants = family(self.pid)[1:] if self.pid else []
            self.process.kill()
            for descendant in descendants:
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
            self.process.join(1)

    def close(self) -> None:
        self.kill()
        self.channel.close()
        self._lifeline.close()
        self.status.detach()
        self.buffers = BufferMap()
