"""The choice among the ways to start a worker."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
from dataclasses import dataclass, field
from typing import Any

from resilient_loader.compat import linux
from resilient_loader.errors import ReplayError, ResourceError, WorkerError, describe
from resilient_loader.fetch.batch import list_indices
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.recovery.ladder import Trust
from resilient_loader.reporting import Reporter, log
from resilient_loader.resources.environment import Environment
from resilient_loader.resources.manager import call_adapter, held_locks, waits_on_processes
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.supervision.comparison import (
    Comparison,
    Finding,
    MainProcessComparison,
    compare_with_forks,
    gives_a_sample,
)
from resilient_loader.supervision.launchers import InterpreterLauncher, Launcher, SpawnLauncher, TemplateLauncher
from resilient_loader.supervision.outputs import LauncherProblem, LauncherRequest
from resilient_loader.supervision.process_handles import wait_until
from resilient_loader.supervision.signals import defer_interrupt
from resilient_loader.torch_modes import TorchModes
from resilient_loader.transport.batches import unpack
from resilient_loader.transport.exceptions import unpack_error
from resilient_loader.transport.messages import Task

_COMPARED_SAMPLES = 32
_LOCK_SECONDS = 60.0  # for another thread to finish what it does under a lock that the workers need
_FORKS_FAIL = "forked workers keep stalling or crashing"
_REMEDY = 'Pass multiprocessing_context="spawn", and make the settings that the dataset needs in worker_init_fn'
_USE_NO_LIBRARY = "Change that, or leave the library that cannot be forked unused in the main process"


@dataclass
class LaunchHistory:
    """What a loader has learnt in earlier epochs."""

    forks_stall: bool = False
    trust: Trust = field(default_factory=Trust)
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
        self.first_task: Task | None = None
        self.productive_workers: set[int] = set()  # those that have sent a batch
        self._modes, self._environment = TorchModes.capture(), Environment.capture()
        self._launchers: list[Launcher] = []
        self._successors: dict[Launcher, Launcher] = {}
        self._after_stalls: Launcher | None = None
        self.objection: str | None = None  # to a fresh interpreter, with the remedy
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
        """`graph` is given for the first one, which inherits the right environment."""
        environment, graph = (None, graph) if graph else (self._environment, self.object_graph())
        for node in graph.handles:
            call_adapter(node, "before_fork", self._reporter.advise)
        with defer_interrupt():
            return self._own(
                TemplateLauncher(self._context, self._config, self._user_objects, graph, self._modes, environment)
            )

    def _wait_for_locks(self, *, with_globals: bool) -> None:
        """A copy of the dataset that is made meanwhile would have its data half loaded."""
        graph = self.object_graph()

        def held() -> list[str]:
            return [node.path for node in held_locks(graph) if with_globals or not node.is_global]

        if not wait_until(lambda: not held(), 1.0):
            log(f"waiting for another thread to release {', '.join(held())}, before the workers copy the dataset")
            if not wait_until(lambda: not held(), _LOCK_SECONDS):
                raise ResourceError(
                    f"{', '.join(held())} has been held for {_LOCK_SECONDS:.0f} s, so a worker could see what it "
                    "guards half changed. Finish that work before iterating"
                )

    def _new_interpreter(self) -> Launcher:
        self._wait_for_locks(with_globals=False)
        return self._own(InterpreterLauncher(self._config, self._user_objects, self._modes, self._environment))

    def _new_spawner(self) -> Launcher:
        self._wait_for_locks(with_globals=False)
        by_value = self._history.main_by_value or not _main_is_run_again()
        return self._own(
            SpawnLauncher(self._context, self._config, self._user_objects, self._environment, main_by_value=by_value)
        )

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
        if isinstance(request.launcher, TemplateLauncher) and request.launcher.held_locks:  # The forks wait for those.
            if request.launcher not in self._successors:
                self._wait_for_locks(with_globals=True)
                self._successors[request.launcher] = self._new_template()
            return self._successors[request.launcher]
        blocks_again = request.launcher is self._after_stalls and request.at_start
        if self.objection and blocks_again and not self.productive_workers:
            raise WorkerError(f"every forked worker hangs or crashes. {self.objection}.")
        if self._after_stalls is not None:  # Each template costs a copy of the main process, so one is enough.
            return self._after_stalls
        try:
            fresh = self._new_interpreter()
        except Exception as error:
            return self._fork_again(f"the dataset cannot be sent to it ({describe(error)})", _USE_NO_LIBRARY)
        finding, difference = self._compare(fresh, current, request, deadline)
        if finding is Finding.DIFFERENT:
            self._discard(fresh)
            return self._fork_again(difference, _REMEDY)
        if finding is Finding.ALL_STALL:  # The fault lies with the sample or its source, and not with forks.
            self._discard(fresh)
            return current
        if finding is not Finding.SAME:
            log(
                "nothing gives a sample to compare a fresh interpreter's with. It has the globals that the dataset's "
                "code uses, but a setting that a library keeps for itself could be missing there"
            )
        log(f"{_FORKS_FAIL}, so the next starts in a fresh interpreter")
        self._after_stalls = fresh
        return fresh

    def _fork_again(self, reason: str, remedy: str) -> Launcher:
        self.objection = f"A fresh interpreter will not do, because {reason}. {remedy}"
        log(f"{_FORKS_FAIL}. A fresh interpreter will not do, because {reason}. Forking anew")
        self._after_stalls = self._new_template()
        return self._after_stalls

    def _compare(
        self, fresh: Launcher, current: Launcher, request: LauncherRequest, deadline: float | None
    ) -> Comparison:
        config = self._config
        if config.is_stream and request.worker in self.productive_workers:
            return Comparison(Finding.SAME)  # The replacement checks its stream against what was delivered.
        shares_a_source = waits_on_processes(self.object_graph().handles)
        indices = [] if config.is_stream and shares_a_source else self._indices_to_compare(request)
        with contextlib.closing(MainProcessComparison(self._user_objects, config, indices)) as with_main_process:
            if request.at_start and self.delivered_item is None:  # Then it is likely that no fork will give a sample.
                with_main_process.start()
            comparison = self._compare_with_forks(fresh, current, indices, deadline, at_start=request.at_start)
            if comparison.finding in (Finding.SAME, Finding.DIFFERENT):
                self._forks_work = comparison.finding is Finding.SAME and not request.at_start
                return comparison
            if comparison.finding is Finding.ALL_STALL and not request.at_start:
                return comparison
            if comparison.finding is Finding.UNREPEATABLE and config.is_stream and not config.may_lose_items:
                raise ReplayError(
                    f"{_FORKS_FAIL}, and the stream begins differently each time that it is read. A "
                    f"fresh interpreter cannot be checked on it, and the attempt may have used samples up. {_REMEDY}"
                )
            may_read = comparison.finding is Finding.NO_REFERENCE and not shares_a_source
            return with_main_process.finish(deadline, may_read=may_read)

    def _indices_to_compare(self, request: LauncherRequest) -> list[Any]:
        """A lost setting may change only some samples, so many are compared."""
        item, task = self.delivered_item, request.task or self.first_task
        if item is None:
            if task is None:
                return []
            item = unpack(task.indices)[0]
        return list(list_indices(item, self._config.batched))[:_COMPARED_SAMPLES]

    def _compare_with_forks(
        self, fresh: Launcher, current: Launcher, indices: list[Any], deadline: float | None, *, at_start: bool
    ) -> Comparison:
        if not indices:
            return Comparison(Finding.NO_REFERENCE)
        if self.delivered_item is not None and isinstance(current, TemplateLauncher) and current.is_alive():
            return compare_with_forks(fresh, current, self._config, indices, deadline)
        reference = self._new_template()
        # Of the batch that stalled, only the first sample is read, because the rest may include the one that stalls.
        indices = indices[:1] if self.delivered_item is None else indices
        comparison = Comparison(Finding.NO_REFERENCE)
        # A fresh interpreter takes seconds to start, so none is started here unless there is something to learn.
        if not at_start or self._config.is_stream or gives_a_sample(reference, self._config, indices, deadline):
            comparison = compare_with_forks(fresh, reference, self._config, indices, deadline)
        self._discard(reference)
        return comparison


def _main_is_run_again() -> bool:
    """Whether multiprocessing runs `__main__` in a spawned process. A notebook has no file to run."""
    main = sys.modules["__main__"]
    name = getattr(getattr(main, "__spec__", None), "name", None)
    return not name.endswith("__main__") if name else bool(getattr(main, "__file__", None))
