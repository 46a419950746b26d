"""Handles on worker processes, with `multiprocessing.Process`'s interface, which other code expects of `_workers`."""

from __future__ import annotations

import abc
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from typing import Protocol

import psutil

from resilient_loader.transport.status import EXIT_CODE, EXITED, PID, StatusPage

UNKNOWN_EXIT = 255


class Process(Protocol):
    @property
    def pid(self) -> int | None: ...

    @property
    def exitcode(self) -> int | None: ...

    def is_alive(self) -> bool: ...

    def join(self, timeout: float | None = None) -> None: ...

    def terminate(self) -> None: ...

    def kill(self) -> None: ...


class Template(Protocol):
    def is_alive(self) -> bool: ...

    def resume_if_stopped(self) -> None: ...


def poll_interval(waited: float) -> float:
    """Short at first, so that a quick event is seen soon, and longer as the wait goes on."""
    return min(max(waited / 10, 0.0002), 0.02)


def wait_until(condition: Callable[[], object], timeout: float | None) -> bool:
    """Sleep until the condition holds, and say whether it did. The supervisor's loop must not call this."""
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        if timeout is not None and waited >= timeout:
            return False
        time.sleep(poll_interval(waited))
    return True


class _PolledProcess(abc.ABC):
    daemon = True

    @property
    @abc.abstractmethod
    def exitcode(self) -> int | None: ...

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        wait_until(lambda: not self.is_alive(), timeout)


class ForkedProcess(_PolledProcess):
    """A child of the template, which writes its pid and exit code on its status page.

    `pid`, `join` and `kill` may wait for the template, so they are for the user's code. The supervisor uses the rest.
    """

    def __init__(self, status: StatusPage, template: Template) -> None:
        self._status, self._template = status, template
        self._psutil_process: psutil.Process | None = None
        self._exitcode: int | None = None

    @property
    def pid(self) -> int | None:
        wait_until(lambda: self._status.header[PID] or not self.is_alive(), 10)
        return self._status.header[PID] or None

    @property
    def exitcode(self) -> int | None:
        if self._exitcode is None:
            self._template.resume_if_stopped()
            orphaned = not self._template.is_alive()
            header = self._status.header
            if header[EXITED]:
                self._exitcode = header[EXIT_CODE]
            elif orphaned and not self.is_running():
                self._exitcode = UNKNOWN_EXIT
        return self._exitcode

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        if self.pid:
            self.send_signal(signal.SIGKILL)

    def is_running(self) -> bool:
        """Whether the template has forked it and it has not died. `is_alive` is also true before and just after."""
        try:
            self._psutil_process = self._psutil_process or psutil.Process(self._status.header[PID] or -1)
            return self._psutil_process.is_running() and self._psutil_process.status() != psutil.STATUS_ZOMBIE
        except (psutil.Error, ValueError):
            return False
        except OSError:  # This process is out of descriptors.
            return os.path.exists(f"/proc/{self._status.header[PID]}")

    def send_signal(self, number: int) -> None:
        if self.is_alive() and (pid := self._status.header[PID]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


class InterpreterProcess(_PolledProcess):
    def __init__(self, popen: subprocess.Popen[bytes]) -> None:
        self._popen = popen
        self.pid, self.terminate, self.kill = popen.pid, popen.terminate, popen.kill

    @property
    def exitcode(self) -> int | None:
        return self._popen.poll()


def process_tree(pid: int) -> list[psutil.Process]:
    """A process and its descendants: a dataset may wait on ffmpeg or curl."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except (psutil.Error, OSError):
        return []
