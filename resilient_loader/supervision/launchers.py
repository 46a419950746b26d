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
import threading
import warnings
from collections.abc import Iterator
from typing import Any, Protocol

import psutil

from resilient_loader.compat import forks, linux, multiprocessing_internals
from resilient_loader.compat.forks import register_at_fork
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.resources.environment import Environment, VariableChanges, current_variables
from resilient_loader.resources.isolation import Isolation
from resilient_loader.resources.manager import held_locks
from resilient_loader.resources.object_graph import Node, ObjectGraph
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
from resilient_loader.worker.template import TemplateArgs, blocked_in_template, run_template

_INTERPRETER_MAIN = (
    "import json, sys; sys.path[:], arguments = json.loads(sys.argv[1]); "
    "from resilient_loader.worker.main import serve_in_interpreter; serve_in_interpreter(*arguments)"
)

# `Popen` reads a pipe until the new program has closed it. A fork made meanwhile by another thread, as of a template,
# would keep that pipe open for as long as it lives. So every fork waits for this lock.
_no_forks = threading.RLock()
register_at_fork(before=_no_forks.acquire, after_in_parent=_no_forks.release, after_in_child=_no_forks.release)


_LOCK_SECONDS = 0.5

_this_thread = threading.local()
# Any earlier, and a system call would let another thread take a lock again.
register_at_fork(before=lambda: vars(_this_thread).pop("before_fork", int)())


class TemplateGone(Exception):
    """The template has been killed."""


class Launcher(Protocol):
    """Starts worker processes from one copy of the user's objects.

    It is made on the training loop's thread, so that the script is not changing the dataset meanwhile. `launch` is
    called on the slot's thread. `close` may wait, so it is called at shutdown or on the training loop's thread.
    """

    def launch(self, worker: int, endpoints: WorkerEndpoints, status: StatusPage) -> Process: ...

    def close(self) -> None: ...


class TemplateLauncher:
    """Forks the template when it is made, on the training loop's thread. The template then forks each worker.

    `launch` only sends it a message, so the supervisor's thread does not wait for the fork.
    """

    def __init__(
        self,
        context: Any,
        config: FetchConfig,
        user_objects: dict[str, Any],
        graph: ObjectGraph,
        modes: TorchModes,
        environment: Environment | None,
    ) -> None:
        options = config.options
        self.isolation = isolation = Isolation(graph, options.keep_shared) if options.isolate else None
        identities = [multiprocessing_internals.reserve_identity(context) for _ in range(config.num_workers)]
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            control, their_control = socket_pair()
            on_failure.enter_context(control)
            always.enter_context(their_control)
            self._lifeline, their_lifeline = socket_pair()
            on_failure.enter_context(self._lifeline)
            always.enter_context(their_lifeline)
            mask = always.enter_context(blocked(blocked_in_template()))
            args = TemplateArgs(context, config, user_objects, (graph, isolation), modes, environment, mask, identities)
            self.process = context.Process(
                target=run_template, args=(their_control, their_lifeline, args), name="Template", daemon=True
            )
            with _outside_critical_sections(graph) as self.held_locks:
                _fork(self.process)
            self.pid: int = self.process.pid
            linux.die_with_peer(their_lifeline, self.pid)
            on_failure.pop_all()
        self._control = Channel(control, blocking=False)
        self._has_launched = False

    def launch(self, worker: int, endpoints: WorkerEndpoints, status: StatusPage) -> Process:
        launched_before, self._has_launched = self._has_launched, True
        try:
            self._control.send(worker, endpoints.descriptors())
        except OSError as error:
            if not self.is_alive():
                self._release_descriptors()
            if not launched_before:
                raise  # This counts against max_restarts. Otherwise templates that die at once would be made for ever.
            raise TemplateGone from error
        return ForkedProcess(status, self)

    def is_alive(self) -> bool:
        """The lifeline socket shows a death even if the user's code reaps children or ignores SIGCHLD."""
        try:
            return bool(self.process.is_alive() and self._lifeline.recv(1, socket.MSG_DONTWAIT))
        except BlockingIOError:
            return True
        except (OSError, ValueError):  # It has been closed.
            return False

    def resume_if_stopped(self) -> None:
        """A stopped template neither forks nor reaps, and a new one would see a dataset that may have changed."""
        if self.is_alive() and linux.is_stopped(self.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGCONT)

    def kill(self) -> None:
        """Send SIGKILL to the template, without waiting. Its workers live on."""
        if self.is_alive():
            self.process.kill()

    def close(self) -> None:
        self._control.hang_up()
        wait_until(lambda: not self.is_alive() or linux.is_stopped(self.pid), 0.5)
        self.kill()
        # `join` would wait for the workers too, because they hold the template's sentinel.
        with contextlib.suppress(ValueError):  # The process object is closed already.
            wait_until(lambda: not self.process.is_alive() or not os.path.exists(f"/proc/{self.pid}"), 2)
        self._release_descriptors()

    def _release_descriptors(self) -> None:
        self._control.close()
        self._lifeline.close()
        with contextlib.suppress(ValueError):  # The process has not died yet.
            self.process.close()


def _require_descriptors() -> None:
    """Raise now if `Process.start` would run out of them midway. It would leak a pipe, or crash the fork server."""
    with contextlib.ExitStack() as probe:
        for _ in range(3):  # It needs two pipes, and a socket to reach a fork server.
            for end in os.pipe():
                probe.callback(os.close, end)


@contextlib.contextmanager
def _outside_critical_sections(graph: ObjectGraph) -> Iterator[list[Node]]:
    """Have this thread's next fork wait a moment for other threads to release the user's locks. Gives those still held.

    Acquiring them would be surer, but would deadlock with a user's own at-fork handler.
    """
    held: list[Node] = []

    def wait() -> None:
        wait_until(lambda: not held_locks(graph), _LOCK_SECONDS)
        held[:] = held_locks(graph)

    _this_thread.before_fork = wait
    try:
        yield held
    finally:
        vars(_this_thread).clear()


def _fork(process: Any) -> None:
    _require_descriptors()
    with warnings.catch_warnings():
        # Python 3.12 warns that other threads may hold locks. The loader renews the dataset's locks in each worker.
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        forks.start(process)


class SpawnLauncher:
    """Starts workers by multiprocessing's spawn or forkserver. It pickles the dataset on the training loop's thread.

    `launch` runs on the supervisor's thread. The dataset travels in a file, so what `Process.start` writes to the new
    process fits a pipe's buffer and needs no reader. It does wait for a fork server's reply, and on Windows, where the
    dataset goes through the pipe, for the new process to read it.
    """

    def __init__(
        self,
        context: Any,
        config: FetchConfig,
        user_objects: dict[str, Any],
        environment: Environment,
        *,
        main_by_value: bool,
    ) -> None:
        self._environment = environment
        self._server_variables: dict[int, dict[str, str]] = {}  # of each fork server so far, by pid
        self._context, self._config, self.main_by_value = context, config.plain, main_by_value
        self._files: list[int] = []
        kept = config.options.keep_shared
        from_server = linux.AVAILABLE and context.get_start_method() == "forkserver"
        self._server = ServerIsolation.of(config.options) if from_server else None
        if sys.platform == "win32":
            self._payload_args: tuple[Any, Any] = (
                PickledPerProcess(user_objects, main_by_value=main_by_value, keep_shared=kept),
                [],
            )
            return
        # Starting the tracker unblocks SIGINT, so it must not be left to `launch`, which blocks that signal.
        multiprocessing.resource_tracker.ensure_running()
        self._pickled = PickledObjects(user_objects, main_by_value=main_by_value, keep_shared=kept, private_arrays=True)
        self._files.append(_file_with(self._pickled.payload))
        self._pickled.payload = b""
        self._payload_args = (
            _PassedDescriptor(self._files[0]),
            [_PassedDescriptor(fd) for fd in self._pickled.descriptors],
        )

    def launch(self, worker: int, endpoints: WorkerEndpoints, status: StatusPage) -> Process:
        if isinstance(endpoints.status, int):
            endpoints = endpoints._replace(status=_PassedDescriptor(endpoints.status))
        args = endpoints, self._config, self._server, *self._payload_args
        process: Any = self._context.Process(target=serve_pickled, args=args, daemon=True)
        # Until a new interpreter has its handler, Ctrl-C would print its traceback. A fork server would keep the mask.
        with (
            self._in_first_environment(),
            blocked({signal.SIGINT} if self._context.get_start_method() == "spawn" else set()),
        ):
            _require_descriptors()
            process.start()
        return process  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def _in_first_environment(self) -> Iterator[None]:
        """Undo, for a process that starts in this block, what the script has changed since the first workers did."""
        present, wanted, server = current_variables(), self._environment.variables, None
        if self._context.get_start_method() == "forkserver":
            # A worker has its server's variables. A server that replaces a dead one has those of its own time.
            server = multiprocessing_internals.fork_server_pid()
            wanted = next(iter(self._server_variables.values()), present)
            present = self._server_variables.get(server, present)
        overrides: dict[str, object] = {}
        if changes := VariableChanges(present, wanted):
            overrides["variables"] = changes
        if (directory := self._environment.existing_directory) not in (None, os.getcwd()):
            overrides["dir"] = directory
        with multiprocessing_internals.preparation_overrides(**overrides) if overrides else contextlib.nullcontext():
            yield
        if server is not None and server not in self._server_variables:
            with contextlib.suppress(psutil.Error, OSError):
                self._server_variables[server] = psutil.Process(server).environ()

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())
            self._pickled.close()


class InterpreterLauncher:
    """Starts each worker in a new Python that does not run `__main__`, free of what forks inherit, such as held locks.

    It pickles the dataset on the training loop's thread. `launch`, on the supervisor's, does not wait for the import.
    """

    def __init__(
        self, config: FetchConfig, user_objects: dict[str, Any], modes: TorchModes, environment: Environment
    ) -> None:
        self._environment = environment
        self._pickled = PickledObjects(user_objects, main_by_value=True, keep_shared=config.options.keep_shared)
        self._files = [
            _file_with(
                pickle.dumps((config.plain, ProcessSettings.capture(ObjectGraph(user_objects), modes, environment)))
            )
        ]
        self._files.append(_file_with(self._pickled.payload))
        self._pickled.payload = b""

    def launch(self, worker: int, endpoints: WorkerEndpoints, status: StatusPage) -> Process:
        passed = [*self._files, *endpoints.descriptors(), *self._pickled.descriptors]
        flags = multiprocessing_internals.interpreter_flags()
        command = [
            sys.executable,
            *flags,
            "-c",
            _INTERPRETER_MAIN,
            json.dumps([list(map(str, sys.path)), [worker, *passed]]),
        ]
        variables, cwd = self._environment.variables, self._environment.existing_directory
        # Inheriting keeps the variables that a C library has set, which `os.environ` does not show.
        env = None if variables == current_variables() else variables
        with _no_forks, blocked({signal.SIGINT}):
            popen = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=passed, env=env, cwd=cwd)
        return InterpreterProcess(popen)

    def close(self) -> None:
        self._pickled.close()
        while self._files:
            os.close(self._files.pop())


class _PassedDescriptor:
    """Arrives in a spawned process as that process's own descriptor."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_descriptor, (multiprocessing.reduction.DupFd(self._fd),)


def _receive_descriptor(duplicate: Any) -> int:
    fd: int = duplicate.detach()
    os.set_inheritable(fd, False)
    return fd


def _file_with(data: bytes) -> int:
    fd = linux.anonymous_file(0)
    with open(fd, "wb", closefd=False) as file:
        file.write(data)
    return fd
