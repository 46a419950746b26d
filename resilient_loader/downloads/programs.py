"""The seam for a program whose output a stream reads, such as `curl` or `gsutil cat`.

One that fails after giving bytes is run again, unless it has a pipe for input. webdataset's own pipes are known to be
downloads, so those are also run again if they are silent, or fail before their first byte.
"""

from __future__ import annotations

import contextlib
import io
import os
import select
import shlex
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from resilient_loader.compat.patches import Patch
from resilient_loader.downloads.download import Download
from resilient_loader.downloads.mender import Mender, active
from resilient_loader.retry.clients.native import CURL_CODES

Process = subprocess.Popen[Any]

_OUTPUT = "_resilient_output"  # in a process's attributes
_EXIT_SECONDS = 1.0  # after the end of its output
_REPORT_READS = 1000  # that an error report may take
_CALLERS = 8  # frames, among which webdataset's is if it has started the program
_NOT_RUN = (126, 127)  # a shell's codes
_ENDED_ON_PURPOSE = {getattr(signal, name, 0) for name in ("SIGINT", "SIGKILL", "SIGPIPE", "SIGTERM")}


class ProgramFailed(ConnectionError):
    """A program has ended with an error. Whether its download has broken off shows when it is run again."""

    code = 0


def patches() -> Iterator[Patch]:
    if hasattr(select, "poll"):
        yield Patch(subprocess.Popen, "__init__", _start)
        yield Patch(subprocess.Popen, "poll", _poll)
        yield Patch(subprocess.Popen, "send_signal", _send_signal)
        yield Patch(subprocess.Popen, "communicate", _communicate)


def _start(original: Callable[..., None], process: Process, *args: Any, **options: Any) -> None:
    original(process, *args, **options)
    has_input = len(args) > 2 or options.get("stdin") not in (None, subprocess.DEVNULL) or options.get("pass_fds")
    if (mender := active()) is None or not mender.is_stream or process.stdout is None or has_input:
        return
    output = vars(process)[_OUTPUT] = _Output(_ProgramDownload(mender, process, args, options))
    stdout: Any = process.stdout
    text = (stdout.encoding, stdout.errors) if isinstance(stdout, io.TextIOWrapper) else None
    binary: Any = stdout.detach() if text else stdout
    output.download.pipes[process] = binary.detach() if isinstance(binary, io.BufferedReader) else binary
    binary = output if type(binary) is io.FileIO else io.BufferedReader(output, 1 << 16)
    process.stdout = io.TextIOWrapper(binary, *text) if text else binary


def _poll(original: Callable[[Process], int | None], process: Process) -> int | None:
    """webdataset asks after each read, and would hear of a failure before it has come to the end of the output."""
    if original(process) and (output := vars(process).get(_OUTPUT)) and output.download.given:
        output.read_ahead()
    return process.returncode


def _send_signal(original: Callable[[Process, int], None], process: Process, sig: int) -> None:
    """However it ends now, the dataset has asked for that."""
    if output := vars(process).get(_OUTPUT):
        output.leave_alone()
    original(process, sig)


def _communicate(original: Callable[..., Any], process: Any, input: Any = None, timeout: float | None = None) -> Any:
    """With two pipes, the original would read through their descriptors."""
    if _OUTPUT not in vars(process) or process.stderr is None or timeout is not None:
        return original(process, input, timeout)
    with process.stderr, ThreadPoolExecutor(1) as pool, process.stdout:
        errors, output = pool.submit(process.stderr.read), process.stdout.read()
    process.wait()
    return output, errors.result()


class _ProgramDownload(Download[Process]):
    def __init__(self, mender: Mender, process: Process, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        command: Any = process.args
        words = list(map(os.fsdecode, [command] if isinstance(command, str | bytes | os.PathLike) else command))
        name, _, rest = (words[0] if len(words) == 1 else shlex.join(words)).partition(" ")
        super().__init__(mender, mender.host(name), f" {rest}")
        self.reply = self.process = process
        self.pipes: dict[Process, Any] = {}
        errors = subprocess.DEVNULL if options.get("stderr") == subprocess.PIPE else options.get("stderr")
        self._args, self._options = args[:1], {**options, "stderr": errors, "bufsize": 0}
        frames = zip(range(_CALLERS), traceback.walk_stack(sys._getframe()), strict=False)
        self._is_download = any(frame.f_globals.get("__name__") == "webdataset.gopen" for _, (frame, _) in frames)
        self.host.has_answered |= self._is_download
        self._stopped_at, self.has_changed = -1, False
        self.begin_body(None)

    def ask(self, headers: dict[str, str]) -> Process:
        options = {name: it for name, it in self._options.items() if name not in _AS_TEXT}
        process = subprocess.Popen(*self._args, **options)
        self.pipes[process] = process.stdout
        return process

    def status_of(self, reply: Process) -> int:
        return 200

    def header_of(self, reply: Process, name: str) -> str | None:
        return None

    def read_from(self, reply: Process, size: int) -> bytes:
        if self._is_download and self.host.patience is not None:
            self._await_output(reply)
        if data := self.pipes[reply].read(size):
            self.host.is_down = self._fails_now if self._is_download else None
            return bytes(data)
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = reply.wait(_EXIT_SECONDS)
            if code and -code not in _ENDED_ON_PURPOSE and code - 128 not in _ENDED_ON_PURPOSE:
                failure = ProgramFailed(f"{self.host.name} ended with exit code {code}")
                failure.code = code
                raise failure
        return b""

    def _await_output(self, process: Process) -> None:
        """A program that computes, or moves data elsewhere, is not silent."""
        (waiting := select.poll()).register(self.pipes[process], select.POLLIN)
        work = None
        self.is_hurried, seconds = True, (self.host.patience or 0) * 2**self._silences
        while not waiting.poll(500 * seconds):
            if work == (work := _work_of(process)):
                raise TimeoutError(f"{self.host.name} has been silent for {seconds:.3g} s")

    def may_mend(self, error: Exception) -> bool:
        if not isinstance(error, ProgramFailed):
            return super().may_mend(error)
        code, stopped_at, self._stopped_at = error.code, self._stopped_at, self.given
        if self.given and stopped_at == self.given:  # So it would each time.
            self.host.fails_by_itself = not self._is_download
            return False
        # curl has one code for a 404 and a 503, which is worth trying again only if some download has worked.
        is_untried_curl = os.path.basename(self.host.name) == "curl" and self.host.is_down is None and not self.given
        if self.host.fails_by_itself or code in _NOT_RUN or (is_untried_curl and code not in CURL_CODES):
            return False
        return (self.given > 0 or self._is_download) and super().may_mend(error)

    def note_other_bytes(self, reply: Process) -> None:
        """If it soon fails again, it was reporting an error. Otherwise that run may have used something up."""
        try:
            all(self.read_from(reply, 1 << 16) for _ in range(_REPORT_READS))
            self.has_changed = True
        except ProgramFailed:
            self.host.fails_by_itself = not self._is_download

    def discard(self, reply: Process) -> None:
        self.pipes.pop(reply).close()
        if reply.returncode is None:
            for each in _tree_of(reply):
                with contextlib.suppress(psutil.Error):
                    each.kill()
            reply.wait()

    def mend_body(self, error: Exception) -> None:
        """The dataset's own object then stands for the new process."""
        super().mend_body(error)
        process, new = self.process, self.reply
        process.pid, process.returncode, new.returncode = new.pid, new.returncode, 0
        self.reply, self.pipes = process, {process: self.pipes[new]}

    def describe(self) -> str:
        return f"the output of {self.host.name}{self.target}" + (f" after {self.given} bytes" if self.given else "")


_AS_TEXT = ("text", "encoding", "errors", "universal_newlines")


class _Output(io.RawIOBase):
    """If the program cannot be mended, its output just ends, and its exit code is there for the dataset to see."""

    def __init__(self, download: _ProgramDownload) -> None:
        self.download, self._ahead, self._is_left_alone = download, b"", False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self.download.given and self.download.process.returncode is not None:  # The dataset has seen that code.
            self.leave_alone()
        data = self._ahead or self._read(len(buffer))
        data, self._ahead = data[: len(buffer)], data[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)

    def read_ahead(self) -> None:
        """The program has failed. Take what it has left in the pipe, and mend it."""
        process = self.download.process
        while process.returncode and not self._is_left_alone and (data := self._read(1 << 16)):
            self._ahead += data

    def _read(self, size: int) -> bytes:
        download, data = self.download, b""
        if self._is_left_alone:
            return pipe.read(size) or b"" if (pipe := download.pipes.get(download.process)) else b""
        try:
            data = download.read(size)
        except ProgramFailed:
            if download.has_changed:
                raise
        finally:
            if not data:
                self.leave_alone()
        return data

    def leave_alone(self) -> None:
        self._is_left_alone = True
        vars(self.download.process).pop(_OUTPUT, None)

    def fileno(self) -> int:
        """What is read through the descriptor is not counted."""
        self.leave_alone()
        return int(self.download.pipes[self.download.process].fileno())

    def close(self) -> None:
        self.leave_alone()
        for pipe in self.download.pipes.values():
            pipe.close()
        super().close()


def _tree_of(process: Process) -> list[psutil.Process]:
    try:
        top = psutil.Process(process.pid)
        return [top, *top.children(recursive=True)]
    except psutil.Error:
        return []


def _work_of(process: Process) -> float:
    """Rounded, because an idle program may wake now and then."""
    seconds = 0.0
    for each in _tree_of(process):
        with contextlib.suppress(psutil.Error):
            seconds += sum(each.cpu_times()[:4])
    return round(seconds, 1)
