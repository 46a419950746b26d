"""Handles on worker processes, with `multiprocessing.Process`'s interface, which other code expects of `_workers`."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from typing import Protocol

import psutil

from resilient_loader.supervision.watchdog import Activity
from resilient_loader.transport.status import EXIT_CODE, EXITED, PID, StatusPage

_UNKNOWN_EXIT = 255
_TEMPLATE_SECONDS = 5.0  # a busy machine must not cost the template: another would see a dataset that has changed


class Process(Protocol):
    @property
    def pid(self) -> int | None: ...

    @property
    def exitcode(self) -> int | None: ...

    def is_alive(self) -> bool: ...

    def join(self, timeout: float | None = None) -> None: ...

    def terminate(self) -> None: ...

    def kill(self) -> None: ...


class Parent(Protocol):
    def is_alive(self) -> bool: ...

    def rouse(self) -> None: ...

    def kill(self) -> None: ...


def wait_until(condition: Callable[[], object], timeout: float | None) -> bool:
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        if timeout is not None and waited >= timeout:
            return False
        time.sleep(min(max(waited / 10, 0.0002), 0.02))
    return True


class ForkedProcess:
    """A child of the template, which writes its pid and exit code on its status page."""

    daemon = True

    def __init__(self, status: StatusPage, template: Parent) -> None:
        self._status, self._template = status, template
        self._identity: psutil.Process | None = None
        self._exitcode: int | None = None

    @property
    def pid(self) -> int | None:
        wait_until(lambda: self._status.header[PID] or not self.is_alive(), 10)
        return self._status.header[PID] or None

    @property
    def exitcode(self) -> int | None:
        if self._exitcode is None:
            self._template.rouse()
            orphaned = not self._template.is_alive()
            header = self._status.header
            if header[EXITED]:
                self._exitcode = header[EXIT_CODE]
            elif orphaned and not self._is_running():
                self._exitcode = _UNKNOWN_EXIT
        return self._exitcode

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        wait_until(lambda: not self.is_alive(), timeout)

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        def is_dead() -> bool:
            self._signal(signal.SIGKILL)  # again and again, since the template may not have forked it yet
            return not self.is_alive()

        if wait_until(is_dead, 0.5) or self._is_running():
            return
        if not wait_until(is_dead, _TEMPLATE_SECONDS):
            self._template.kill()  # it neither forks nor reaps, so it is stuck
            self._signal(signal.SIGKILL)

    def _is_running(self) -> bool:
        try:
            self._identity = self._identity or psutil.Process(self._status.header[PID] or -1)
            return self._identity.is_running() and self._identity.status() != psutil.STATUS_ZOMBIE
        except (psutil.Error, ValueError):
            return False
        except OSError:  # out of descriptors
            return os.path.exists(f"/proc/{self._status.header[PID]}")

    def _signal(self, number: int) -> None:
        if self.is_alive() and (pid := self._status.header[PID]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


class InterpreterProcess:
    daemon = True

    def __init__(self, popen: subprocess.Popen[bytes]) -> None:
        self._popen = popen
        self.pid, self.terminate, self.kill = popen.pid, popen.terminate, popen.kill

    @property
    def exitcode(self) -> int | None:
        return self._popen.poll()

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        wait_until(lambda: not self.is_alive(), timeout)


def family(pid: int) -> list[psutil.Process]:
    """A process and its descendants: a dataset may wait on ffmpeg or curl."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except (psutil.Error, OSError):
        return []


def measure_activity(pid: int, tcp_bytes: int) -> Activity:
    cpu, moved = 0.0, tcp_bytes
    for process in family(pid) if pid else ():
        with contextlib.suppress(psutil.Error, OSError, AttributeError, ValueError):
            cpu += sum(process.cpu_times()[:4])
            counters = process.io_counters()
            moved += sum(getattr(counters, name, 0) for name in ("read_chars", "write_chars", "read_bytes"))
    return Activity(cpu, moved)


def describe_exit(code: int | None, size: int) -> str:
    if code is None or code == _UNKNOWN_EXIT:
        return "died"
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    if name != "SIGKILL":
        return f"was killed by {name}"
    return "was killed by SIGKILL, probably out of memory" + (f" (last known size {size >> 20} MB)" if size else "")
