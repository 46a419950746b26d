"""A backup worker's process. `backup_policy` says what it is for."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from resilient_loader.supervision.worker_process import WorkerProcess
from resilient_loader.transport.batches import pack, unpack
from resilient_loader.transport.messages import Task, TaskResult, WorkerInit
from resilient_loader.transport.status import COLLATE, REACHED_POSITION, REACHED_TASK, ThreadState


class Backup:
    """Has a new process do a worker's tasks, up to the sample that the worker is on. No method waits."""

    def __init__(
        self, process: WorkerProcess, init: WorkerInit, tasks: Sequence[Task], goal: ThreadState, *, batched: bool
    ) -> None:
        self.process, self._goal, self._has_finished = process, goal, False
        process.channel.post(init._replace(is_backup=True))
        for task in tasks:
            if task.number == goal.task and batched and goal.position >= 0:
                indices, spares = unpack(task.indices)
                task = task._replace(indices=pack((list(indices)[: goal.position + 1], spares)))
            if task.number <= goal.task:
                process.channel.post(task)
        process.channel.flush()

    def has_passed(self) -> bool:
        channel, header = self.process.channel, self.process.status.header
        channel.flush()
        with contextlib.suppress(EOFError, OSError):
            while (messages := channel.poll()) is not None:
                results = [message for message in messages if isinstance(message, TaskResult)]
                self._has_finished |= any(result.number == self._goal.task and result.batch for result in results)
        if header[REACHED_TASK] - 1 != self._goal.task:
            return self._has_finished
        # It halts before a side effect, and may not allocate the shared memory that a large batch is sent in.
        return self._has_finished or header[REACHED_POSITION] == COLLATE
