"""An iterator's workers and their origins. Everything here runs on the training loop's thread."""

from __future__ import annotations

import contextlib
import multiprocessing
import queue
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from resilient_loader.compat import linux
from resilient_loader.compat.torch_internals import Pinner
from resilient_loader.errors import describe
from resilient_loader.events import Event
from resilient_loader.fetch.batch import list_indices
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.dataset_state import is_stateful
from resilient_loader.reporting import Reporter, log
from resilient_loader.resources.manager import call_adapter, held_locks, waits_on_processes
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.supervision.comparison import compare_launchers
from resilient_loader.supervision.launchers import InterpreterLauncher, Launcher, SpawnLauncher, TemplateLauncher
from resilient_loader.supervision.process_handles import Process, wait_until
from resilient_loader.supervision.signals import interrupt_put_off
from resilient_loader.supervision.slot import Need, ReceivedResult, Request
from resilient_loader.supervision.supervisor import Output, Supervisor
from resilient_loader.torch_modes import TorchModes
from resilient_loader.transport.batches import unpack
from resilient_loader.transport.exceptions import unpack_error
from resilient_loader.transport.messages import Task, WorkerState

_TRIAL_SAMPLES = 32

_LOCK_SECONDS = 0.5  # for other threads to leave their critical sections before a fork


@dataclass
class LaunchHistory:
    """What a loader has learnt in earlier epochs."""

    forks_stall: bool = False
    main_by_value: bool = False


class WorkerPool:
    def __init__(
        self,
        config: FetchConfig,
        user_objects: dict[str, Any],
        context: Any,
        launch_history: LaunchHistory,
        reporter: Reporter,
    ):
        self._config, self._user_objects, self._launch_history, self._reporter = (
            config,
            user_objects,
            launch_history,
            reporter,
        )
        self._context = context or multiprocessing.get_context()
        self._forks = self._context.get_start_method() == "fork" and linux.AVAILABLE
        self._modes = TorchModes.capture()
        self._launchers: list[Launcher] = []
        self._cure: Launcher | None = None
        self._forks_work = False  # as a trial has shown, so the next epoch need not risk a fresh interpreter
        self._successors: dict[Launcher, Launcher] = {}
        self._arrived: deque[Output] = deque()
        self._supervisor: Supervisor | None = None
        self.good_indices: Any = None  # of a batch that a worker has delivered

    def start(self, states: Sequence[WorkerState], pinner: Pinner | None) -> None:
        graph = ObjectGraph(self._user_objects)
        self._supervisor = Supervisor(
            self._config,
            self._first_launcher(graph),
            self._reporter,
            states,
            pinner,
            can_cure=self._forks,
            risky_to_kill=waits_on_processes(graph.handles),
            stateful=is_stateful(self._user_objects["dataset"]),
            after_stop=self._close_launchers,
        )
        self._supervisor.start()

    def submit(self, worker: int, task: Task) -> None:
        assert self._supervisor is not None
        self._supervisor.submit(worker, task)

    @property
    def processes(self) -> list[Process]:
        return [slot.process for slot in self._supervisor.slots if slot.process] if self._supervisor else []

    def wait(self, deadline: float | None) -> None:
        """Until there is something to receive. An interrupt here loses nothing. Raises TimeoutError at the deadline."""
        assert self._supervisor is not None
        while True:
            if not self._arrived:
                timeout = deadline and max(deadline - time.monotonic(), 0)
                try:
                    # Taken and stored within one call into C, so that no signal handler runs in between.
                    self._arrived.extend(map(self._supervisor.outbox.get, [True], [timeout]))
                except queue.Empty:
                    raise TimeoutError from None
            output = self._arrived[0]
            if isinstance(output, Exception):
                raise RuntimeError("the DataLoader's supervisor has stopped") from output
            if not isinstance(output, Request):
                return
            self._supervisor.supply(output, self._provide(output, deadline))
            self._arrived.popleft()

    def receive(self, deadline: float | None) -> ReceivedResult | Event:
        self.wait(deadline)
        return cast("ReceivedResult | Event", self._arrived.popleft())

    def close(self) -> list[Event]:
        """Stop the workers. Returns the events that nobody has received."""
        if self._supervisor is None:
            self._close_launchers()
            return []
        self._supervisor.stop()
        outbox = self._supervisor.outbox
        left = list(self._arrived)
        with contextlib.suppress(queue.Empty):
            left.extend(iter(outbox.get_nowait, None))
        outbox.put(RuntimeError("the workers have been shut down"))  # another thread may be waiting
        return [output for output in left if isinstance(output, Event)]

    def _close_launchers(self) -> None:
        if (
            self._supervisor is not None
            and self._forks
            and isinstance(self._supervisor.shared.launcher, InterpreterLauncher)
        ):
            self._launch_history.forks_stall = not self._forks_work
        while self._launchers:
            self._launchers.pop().close()
        self._user_objects = {}

    def _own(self, launcher: Launcher) -> Launcher:
        self._launchers.append(launcher)
        return launcher

    def _discard(self, launcher: Launcher) -> None:
        self._launchers.remove(launcher)
        launcher.close()

    def _first_launcher(self, graph: ObjectGraph) -> Launcher:
        if self._context.get_start_method() != "fork":
            return self._spawner()
        if self._launch_history.forks_stall or not self._forks:
            try:
                return self._interpreter()
            except Exception as error:
                if not self._forks:
                    raise
                self._launch_history.forks_stall = False
                log(f"forking again, because the dataset cannot be sent to a fresh interpreter: {describe(error)}")
        return self._template(graph)

    def _template(self, graph: ObjectGraph | None = None) -> Launcher:
        graph = graph or ObjectGraph(self._user_objects)
        for node in graph.handles:
            call_adapter(node, "before_fork", self._reporter.advise)
        # Taking them would be surer, but would deadlock with a user's own handler for forks.
        wait_until(lambda: not held_locks(graph, self._reporter.advise), _LOCK_SECONDS)
        with interrupt_put_off():
            return self._own(TemplateLauncher(self._context, self._config, self._user_objects, graph, self._modes))

    def _interpreter(self) -> Launcher:
        return self._own(InterpreterLauncher(self._config, self._user_objects, self._modes))

    def _spawner(self) -> Launcher:
        by_value = self._launch_history.main_by_value or not _main_is_run_again()
        return self._own(SpawnLauncher(self._context, self._config, self._user_objects, main_by_value=by_value))

    def _provide(self, request: Request, deadline: float | None) -> Launcher | BaseException:
        try:
            if request.need is Need.CURE:
                return self._find_cure(request, deadline)
            if request.failed in self._successors:
                return self._successors[request.failed]
            if request.need is Need.TEMPLATE:
                log("the workers' template process is gone. Forking a new one: it sees the dataset as it is now")
                successor = self._template()
            elif isinstance(request.failed, SpawnLauncher) and not request.failed.main_by_value:
                self._launch_history.main_by_value = True  # say, a class defined under `if __name__ == "__main__":`
                successor = self._spawner()
            elif self._forks:
                log("forking again, because a fresh interpreter cannot load the dataset")
                successor = self._template()
            else:
                return unpack_error(request.error or b"")
        except TimeoutError:
            raise
        except Exception as error:
            return error
        self._successors[request.failed] = successor
        return successor

    def _find_cure(self, request: Request, deadline: float | None) -> Launcher:
        """A fresh interpreter, unless it would change the data. Then, a fork of the main process as it is now."""
        assert self._supervisor is not None
        current = self._supervisor.shared.launcher
        if isinstance(current, InterpreterLauncher):
            return current
        if self._cure is not None:  # each template is a copy of the main process, so only one more is tried
            return self._cure
        heading = "forked workers keep stalling"
        try:
            fresh = self._interpreter()
        except Exception as error:
            objection: str | None = f"the dataset cannot be sent to it ({describe(error)})"
        else:
            objection = self._try_out(fresh, current, request, deadline)
            if objection is not None:
                self._discard(fresh)
        if objection is None:
            log(f"{heading}, so the next starts in a fresh interpreter")
            self._cure = fresh
        else:
            log(f"{heading}. A fresh interpreter will not do, because {objection}. Forking from the main process now")
            self._cure = self._template()
        return self._cure

    def _try_out(self, fresh: Launcher, current: Launcher, request: Request, deadline: float | None) -> str | None:
        proven = self.good_indices is not None
        task: Task | None = request.task
        if self._config.is_stream or not (proven or task):
            compared, objection = False, None
        else:
            item = self.good_indices if proven else unpack(task.indices)[0]  # type: ignore[union-attr]
            # One sample may well be untouched by a lost setting. An unproven batch has the one that stalls.
            indices = list(list_indices(item, self._config.batched))[: _TRIAL_SAMPLES if proven else 1]
            alive = isinstance(current, TemplateLauncher) and current.is_alive()
            reference = current if proven and alive else self._template()
            compared, objection = compare_launchers(fresh, reference, self._config, indices, deadline)
            if reference is not current:
                self._discard(reference)
            self._forks_work = compared and not request.born_deadlocked
        if not compared and objection is None:
            log(
                "no forked worker gives a sample to compare a fresh interpreter's with. Settings that the script made "
                "at run time, other than torch's and plain values, are missing there and could change the data"
            )
        return objection


def _main_is_run_again() -> bool:
    """Whether multiprocessing runs `__main__` in a spawned process. A notebook has no file to run."""
    main = sys.modules["__main__"]
    name = getattr(getattr(main, "__spec__", None), "name", None)
    return not name.endswith("__main__") if name else bool(getattr(main, "__file__", None))
