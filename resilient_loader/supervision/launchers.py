"""The three ways to start a worker. Each takes its copy of the dataset once, when it is made."""

from __future__ import annotations

import contextlib
import json
import multiprocessing.reduction
import multiprocessing.resource_tracker
import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback
import warnings
from typing import Any, Protocol

from resilient_loader.compat import linux
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.resources.isolation import Isolation
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.resources.pickled_objects import PickledObjects, PickledPerProcess
from resilient_loader.resources.process_settings import ProcessSettings
from resilient_loader.supervision.process_handles import ForkedProcess, InterpreterProcess, Process, wait_until
from resilient_loader.supervision.signals import blocked
from resilient_loader.torch_modes import TorchModes
from resilient_loader.transport.channel import Channel, socket_pair
from resilient_loader.transport.endpoints import WorkerEndpoints
from resilient_loader.transport.status import StatusPage
from resilient_loader.worker.fork_server import ServerIsolation
from resilient_loader.worker.main import serve_pickled
from resilient_loader.worker.template import TemplateArgs, held_signals, run_template

_FRESH_MAIN = (
    "import json, sys; sys.path[:], arguments = json.loads(sys.argv[1]); "
    "from resilient_loader.worker.main import serve_fresh; serve_fresh(*arguments)"
)


class LauncherGone(Exception):
    """The template has been killed."""


class Launcher(Protocol):
    def launch(self, worker: int, endpoints: WorkerEndpoints, status: StatusPage) -> Process: ...

    def close(self) -> None: ...


class TemplateLauncher:
    def __init__(
        self, context: Any, config: FetchConfig, user_objects: dict[str, Any], graph: ObjectGraph, modes: TorchModes
    ) -> None:
        options = config.options
        isolation = Isolation(graph, options.keep_shared) if options.isolate else None
        identities = [context.Process()._identity for _ in range(config.num_workers)]
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            control, their_control = socket_pair()
            on_failure.enter_context(control)
            always.enter_context(their_control)
            self._lifeline, their_lifeline = socket_pair()
            on_failure.enter_context(self._lifeline)
            always.enter_context(their_lifeline)
            mask = always.enter_context(blocked(held_signals()))
            args = TemplateArgs(context, config, user_objects, (graph, isolation), modes, mask, identities)
            self.process = context.Process(
                target=run_template, args=(their_control, their_lifeline, args), name="Template", daemon=True
            )
            _fork(self.process)
            self.pid: int = self.process.pid
            linux.die_with_peer(their_lifeline, self.pid)
            on_failure.pop_all()
        self._control = Channel(control, blocking=False)
        self._asked = False

    def launch(self, worker: int, endpoints: WorkerEndpoints, status: StatusPage) -> Process:
        asked_before, self._asked = self._asked, True
        try:
            self._control.send(worker, endpoints.descriptors())
        except OSError as error:
            if not self.is_alive():
                self.close()
            if not asked_before:
                raise  # this counts against max_restarts, or templates that die at birth would be made for ever
            raise LauncherGone from error
        return ForkedProcess(status, self)

    def is_alive(self) -> bool:
        """The lifeline tells even if the user's code reaps children, or ignores SIGCHLD."""
        try:
            return bool(self.process.is_alive() and self._lifeline.recv(1, socket.MSG_DONTWAIT))
        except BlockingIOError:
            return True
        except (OSError, ValueError):  # closed
            return False

    def rouse(self) -> None:
        """Stopped, it would neither fork nor reap. Any other template would see a dataset that has changed since."""
        if self.is_alive() and linux.is_stopped(self.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGCONT)

    def kill(self) -> None:
        """Its workers live on."""
        if self.is_alive():
            self.process.kill()
            wait_until(lambda: not self.is_alive(), 1)  # `join` would wait for the workers, which hold its sentinel

    def close(self) -> None:
        self._control.hang_up()
        wait_until(lambda: not self.is_alive() or linux.is_stopped(self.pid), 0.5)
        self.kill()
        self._control.close()
        self._lifeline.close()
        with contextlib.suppress(ValueError):  # it is closed already, or would not die
            wait_until(lambda: not self.process.is_alive() or not os.path.exists(f"/proc/{self.pid}"), 1)
            self.process.close()


def _fork(process: Any) -> None:
    try:
        with warnings.catch_warnings():
            # Python 3.12 warns of locks held by other threads, which is what this loader mends.
            warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
            process.start()
    except OSError as error:
        # multiprocessing makes two pipes and then forks. If a step fails, only its frame knows of the pipes so far.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            names = dict(frame.f_locals) if frame.f_code.co_name == "_launch" else {}
            if names and not hasattr(names["self"], "pid"):
                for end in names.keys() & {"parent_r", "child_w", "child_r", "parent_w"}:
                    os.close(names[end])
        raise


class SpawnLauncher:
    """multiprocessing's spawn or forkserver."""

    def __init__(self, context: Any, config: FetchConfig, user_objects: dict[str, Any], *, main_by_value: bool) -> None:
        self._context, self._config, self.main_by_value = context, config.plain, main_by_value
        self._files: list[int] = []
        kept = config.options.keep_shared
        from_server = linux.AVAILABLE and context.get_start_method() == "forkserver"
        self._server = ServerIsolation.of(config.options) if from_server else None
        if sys.platform == "win32":
            self._cargo: tuple[Any, Any] = (
                PickledPerProcess(user_objects, main_by_value=main_by_value, keep_shared=kept),
                [],
            )
            return
        multiprocessing.resource_tracker.ensure_running()  # starting it unblocks SIGINT, so not during `launch`
        self._pickled = PickledObjects(user_objects, main_by_value=main_by_value, keep_shared=kept, private_arrays=True)
        self._files.append(_file_with(self._pickled.payload))
        self._pickled.payload = b""
        self._cargo = _Passed(self._files[0]), [_Passed(fd) for fd in self._pickled.descriptors]

    def launch(self, worker: int, endpoints: WorkerEndpoints, status: StatusPage) -> Process:
        if isinstance(endpoints.status, int):
            endpoints = endpoints._replace(status=_Passed(endpoints.status))
        args = endpoints, self._config, self._server, *self._cargo
        process: Any = self._context.Process(target=serve_pickled, args=args, daemon=True)
        # Until a new interpreter has its handler, Ctrl-C would print its traceback. A fork server would keep the mask.
        with blocked({signal.SIGINT} if self._context.get_start_method() == "spawn" else set()):
            process.start()
        return process  # type: ignore[no-any-return]

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())
            self._pickled.close()


class InterpreterLauncher:
    """A new Python that does not run `__main__`. It cures what every fork inherits, such as a held lock."""

    def __init__(self, config: FetchConfig, user_objects: dict[str, Any], modes: TorchModes) -> None:
        self._pickled = PickledObjects(user_objects, main_by_value=True, keep_shared=config.options.keep_shared)
        self._files = [_file_with(pickle.dumps((config.plain, ProcessSettings.capture(modes))))]
        self._files.append(_file_with(self._pickled.payload))
        self._pickled.payload = b""

    def launch(self, worker: int, endpoints: WorkerEndpoints, status: StatusPage) -> Process:
        passed = [*self._files, *endpoints.descriptors(), *self._pickled.descriptors]
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        command = [sys.executable, *flags, "-c", _FRESH_MAIN, json.dumps([list(map(str, sys.path)), [worker, *passed]])]
        with blocked({signal.SIGINT}):
            return InterpreterProcess(subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=passed))

    def close(self) -> None:
        self._pickled.close()
        while self._files:
            os.close(self._files.pop())


class _Passed:
    """Arrives in a spawned process as that process's own descriptor."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (multiprocessing.reduction.DupFd(self._fd),)


def _received(duplicate: Any) -> int:
    fd: int = duplicate.detach()
    os.set_inheritable(fd, False)
    return fd


def _file_with(data: bytes) -> int:
    fd = linux.anonymous_file(0)
    with open(fd, "wb", closefd=False) as file:
        file.write(data)
    return fd
