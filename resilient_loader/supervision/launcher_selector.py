"""The choice among the ways to start a worker."""

from __future__ import annotations

import multiprocessing
import sys
from dataclasses import dataclass
from typing import Any

from resilient_loader.compat import linux
from resilient_loader.errors import describe
from resilient_loader.fetch.batch import list_indices
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.reporting import Reporter, log
from resilient_loader.resources.manager import call_adapter, held_locks
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.supervision.comparison import compare_launchers
from resilient_loader.supervision.launchers import InterpreterLauncher, Launcher, SpawnLauncher, TemplateLauncher
from resilient_loader.supervision.outputs import LauncherProblem, LauncherRequest
from resilient_loader.supervision.process_handles import wait_until
from resilient_loader.supervision.signals import defer_interrupt
from resilient_loader.torch_modes import TorchModes
from resilient_loader.transport.batches import unpack
from resilient_loader.transport.exceptions import unpack_error
from resilient_loader.transport.messages import Task

_COMPARED_SAMPLES = 32
_LOCK_SECONDS = 0.5  # for other threads to leave their critical sections before a fork


@dataclass
class LaunchHistory:
    """What a loader has learnt in earlier epochs."""

    forks_stall: bool = False
    main_by_value: bool = False  # Spawned workers must be sent the code that `__main__` defines.


class LauncherSelector:
    """Chooses, makes and owns a pool's launchers: the first one, and another whenever a slot has trouble with one.

    Making a launcher copies the dataset, so this runs on the training loop's thread. Only `close` may run on the
    supervisor's, at shutdown.
    """

    def __init__(
        self,
        config: FetchConfig,
        user_objects: dict[str, Any],
        context: Any,
        history: LaunchHistory,
        reporter: Reporter,
    ) -> None:
        self._config, self._user_objects, self._history, self._reporter = config, user_objects, history, reporter
        self._context = context or multiprocessing.get_context()
        self.forks: bool = self._context.get_start_method() == "fork" and linux.AVAILABLE
        self.delivered_item: Any = None  # a sampler's item that a worker has fetched
        self._modes = TorchModes.capture()
        self._launchers: list[Launcher] = []
        self._successors: dict[Launcher, Launcher] = {}
        self._after_stalls: Launcher | None = None
        self._forks_work = False  # If a comparison shows that they do, the next epoch forks again.

    def object_graph(self) -> ObjectGraph:
        return ObjectGraph(self._user_objects)

    def close(self, last_used: Launcher | None) -> None:
        if self.forks and isinstance(last_used, InterpreterLauncher):
            self._history.forks_stall = not self._forks_work
        while self._launchers:
            self._launchers.pop().close()
        self._user_objects = {}

    def _own(self, launcher: Launcher) -> Launcher:
        self._launchers.append(launcher)
        return launcher

    def _discard(self, launcher: Launcher) -> None:
        self._launchers.remove(launcher)
        launcher.close()

    def first_launcher(self, graph: ObjectGraph) -> Launcher:
        if self._context.get_start_method() != "fork":
            return self._new_spawner()
        if self._history.forks_stall or not self.forks:
            try:
                return self._new_interpreter()
            except Exception as error:
                if not self.forks:
                    raise
                self._history.forks_stall = False
                log(f"forking again, because the dataset cannot be sent to a fresh interpreter: {describe(error)}")
        return self._new_template(graph)

    def _new_template(self, graph: ObjectGraph | None = None) -> Launcher:
        graph = graph or self.object_graph()
        for node in graph.handles:
            call_adapter(node, "before_fork", self._reporter.advise)
        # Acquiring the locks would be surer than waiting, but would deadlock with a user's own at-fork handler.
        wait_until(lambda: not held_locks(graph, self._reporter.advise), _LOCK_SECONDS)
        with defer_interrupt():
            return self._own(TemplateLauncher(self._context, self._config, self._user_objects, graph, self._modes))

    def _new_interpreter(self) -> Launcher:
        return self._own(InterpreterLauncher(self._config, self._user_objects, self._modes))

    def _new_spawner(self) -> Launcher:
        by_value = self._history.main_by_value or not _main_is_run_again()
        return self._own(SpawnLauncher(self._context, self._config, self._user_objects, main_by_value=by_value))

    def replacement_for(
        self, request: LauncherRequest, current: Launcher, deadline: float | None
    ) -> Launcher | BaseException:
        """A launcher without the request's problem, or the error that says why there is none."""
        try:
            if request.problem is LauncherProblem.FORKS_STALL:
                return self._replace_stalling_forks(request, current, deadline)
            if request.launcher in self._successors:
                return self._successors[request.launcher]
            if request.problem is LauncherProblem.TEMPLATE_GONE:
                log("the workers' template process is gone. Forking a new one: it sees the dataset as it is now")
                successor = self._new_template()
            elif isinstance(request.launcher, SpawnLauncher) and not request.launcher.main_by_value:
                # The dataset's class may be defined under `if __name__ == "__main__":`, where a worker cannot find it.
                self._history.main_by_value = True
                successor = self._new_spawner()
            elif self.forks:
                log("forking again, because a fresh interpreter cannot load the dataset")
                successor = self._new_template()
            else:
                return unpack_error(request.error or b"")
        except TimeoutError:
            raise
        except Exception as error:
            return error
        self._successors[request.launcher] = successor
        return successor

    def _replace_stalling_forks(self, request: LauncherRequest, current: Launcher, deadline: float | None) -> Launcher:
        """A fresh interpreter, unless it would change the data. In that case, a new template."""
        if isinstance(current, InterpreterLauncher):
            return current
        if self._after_stalls is not None:  # Each template costs a copy of the main process, so one is enough.
            return self._after_stalls
        heading = "forked workers keep stalling"
        try:
            fresh = self._new_interpreter()
        except Exception as error:
            objection: str | None = f"the dataset cannot be sent to it ({describe(error)})"
        else:
            objection = self._compare(fresh, current, request, deadline)
            if objection is not None:
                self._discard(fresh)
        if objection is None:
            log(f"{heading}, so the next starts in a fresh interpreter")
            self._after_stalls = fresh
        else:
            log(f"{heading}. A fresh interpreter will not do, because {objection}. Forking from the main process now")
            self._after_stalls = self._new_template()
        return self._after_stalls

    def _compare(
        self, fresh: Launcher, current: Launcher, request: LauncherRequest, deadline: float | None
    ) -> str | None:
        """Compare a fresh interpreter's samples with a fork's, and return the reason not to use it, if any."""
        delivered = self.delivered_item is not None
        task: Task | None = request.task
        if self._config.is_stream or not (delivered or task):
            compared, objection = False, None
        else:
            item = self.delivered_item if delivered else unpack(task.indices)[0]  # type: ignore[union-attr]
            # A lost setting may change only some samples, so many are compared. Of the batch that stalled, only the
            # first is, because the rest may include the one that stalls.
            indices = list(list_indices(item, self._config.batched))[: _COMPARED_SAMPLES if delivered else 1]
            alive = isinstance(current, TemplateLauncher) and current.is_alive()
            reference = current if delivered and alive else self._new_template()
            compared, objection = compare_launchers(fresh, reference, self._config, indices, deadline)
            if reference is not current:
                self._discard(reference)
            self._forks_work = compared and not request.deadlocked_at_start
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
