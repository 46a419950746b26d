"""An iterator's workers, as the training loop's thread sees them."""

from __future__ import annotations

import contextlib
import queue
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, cast

from resilient_loader.compat.torch_internals import Pinner
from resilient_loader.events import Event
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.naming import outline
from resilient_loader.recovery.inventory import holds_shared_memory
from resilient_loader.reporting import Reporter
from resilient_loader.resources.manager import waits_on_processes
from resilient_loader.supervision.launcher_selector import LauncherSelector, LaunchHistory
from resilient_loader.supervision.launchers import TemplateLauncher
from resilient_loader.supervision.outputs import LauncherRequest, Output, ReceivedResult
from resilient_loader.supervision.process_handles import Process
from resilient_loader.supervision.restart_policy import PoolFacts
from resilient_loader.supervision.supervisor import Supervisor
from resilient_loader.transport.messages import Task
from resilient_loader.transport.worker_state import WorkerState

__all__ = ["LaunchHistory", "WorkerPool"]


class WorkerPool:
    """The iterator's handle on its workers: tasks go in, and results and events come out.

    It runs on the training loop's thread. It starts a `Supervisor`, which drives the workers from a thread of its own,
    and while it waits for a result, it has a `LauncherSelector` answer that supervisor's requests for a launcher.
    """

    def __init__(
        self,
        config: FetchConfig,
        user_objects: dict[str, Any],
        context: Any,
        launch_history: LaunchHistory,
        reporter: Reporter,
    ):
        self._config, self._reporter = config, reporter
        self._outline = outline(user_objects["dataset"])
        self._launchers = LauncherSelector(config, user_objects, context, launch_history, reporter)
        self._trust = launch_history.trust
        self._arrived: deque[Output] = deque()
        self._supervisor: Supervisor | None = None
        self.shares_with_the_loop = False  # The dataset holds a queue or memory that other processes may use.

    def start(self, states: Sequence[WorkerState], pinner: Pinner | None) -> None:
        graph = self._launchers.object_graph()
        launcher = self._launchers.first_launcher(graph)
        facts = PoolFacts(self._launchers.forks, waits_on_processes(graph.handles), self._config.may_lose_items)
        self.shares_with_the_loop = facts.shares_locks or holds_shared_memory(graph)
        facts.outline, facts.trust = self._outline, self._trust
        self._supervisor = Supervisor(
            self._config, launcher, self._reporter, states, pinner, facts=facts, after_stop=self._close_launchers
        )
        self._supervisor.start()

    def note_delivered(self, item: Any) -> None:
        """Remember a sampler's item that a worker has fetched. Launchers can be compared on its samples."""
        self._launchers.delivered_item = item

    def submit(self, worker: int, task: Task) -> None:
        assert self._supervisor is not None
        self._launchers.first_task = self._launchers.first_task or task
        self._supervisor.submit(worker, task)

    def end_epoch(self) -> None:
        assert self._supervisor is not None
        self._supervisor.end_epoch()

    @property
    def processes(self) -> list[Process]:
        slots = self._supervisor.slots if self._supervisor else []
        return [slot.latest_process for slot in slots if slot.latest_process]

    def wait(self, deadline: float | None) -> None:
        """Wait until there is something to receive, or raise TimeoutError. Ctrl-C here loses nothing."""
        assert self._supervisor is not None
        while True:
            if not self._arrived:
                if self._supervisor.outbox.empty():
                    self._supervisor.return_buffers()
                timeout = deadline and max(deadline - time.monotonic(), 0)
                try:
                    # Taken and stored within one call into C, so that no signal handler runs in between.
                    self._arrived.extend(map(self._supervisor.outbox.get, [True], [timeout]))
                except queue.Empty:
                    raise TimeoutError from None
            output = self._arrived[0]
            if isinstance(output, Exception):
                raise RuntimeError("the DataLoader's supervisor has stopped") from output
            if isinstance(output, ReceivedResult) and output.result.batch:
                self._launchers.productive_workers.add(output.worker)
            if not isinstance(output, LauncherRequest):
                return
            launcher = self._launchers.replacement_for(output, self._supervisor.context.launcher, deadline)
            self._supervisor.context.facts.objection = self._launchers.objection
            self._supervisor.set_launcher(output, launcher)
            self._arrived.popleft()

    def receive(self, deadline: float | None) -> ReceivedResult | Event:
        self.wait(deadline)
        return cast("ReceivedResult | Event", self._arrived.popleft())

    def close(self) -> list[Event]:
        """Stop the workers. Returns the events that nobody has received."""
        if self._supervisor is None:
            self._close_launchers()
            return []
        self._read_on_from_a_lone_worker(self._supervisor)
        self._supervisor.stop()
        outbox = self._supervisor.outbox
        left = list(self._arrived)
        with contextlib.suppress(queue.Empty):
            left.extend(iter(outbox.get_nowait, None))
        outbox.put(RuntimeError("the workers have been shut down"))  # This wakes any other thread in `wait`.
        return [output for output in left if isinstance(output, Event)]

    def _read_on_from_a_lone_worker(self, supervisor: Supervisor) -> None:
        """On torch's loader it shares the main process's offsets, so the next epoch's worker goes on from its place."""
        worker = supervisor.slots[0].worker if self._config.num_workers == 1 else None
        if worker and worker.pid and isinstance(worker.launcher, TemplateLauncher) and worker.launcher.isolation:
            worker.launcher.isolation.take_offsets_of(worker.pid)

    def _close_launchers(self) -> None:
        self._launchers.close(self._supervisor.context.launcher if self._supervisor else None)
