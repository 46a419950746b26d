"""What the supervisor's thread hands to the training loop's thread."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import torch

from resilient_loader.events import Event
from resilient_loader.supervision.launchers import Launcher
from resilient_loader.transport.messages import Task, TaskResult
from resilient_loader.transport.worker_state import WorkerState


class ReceivedResult(NamedTuple):
    worker: int
    result: TaskResult
    storages: list[torch.UntypedStorage]  # the shared buffers that the batch refers to
    state: WorkerState  # the worker's state after this batch
    pinned: list[Any] | None = None  # under `pin_memory`, a list of one: the batch, unpacked and pinned


class LauncherProblem(enum.Enum):
    FORKS_STALL = enum.auto()  # or crash
    TEMPLATE_GONE = enum.auto()
    UNPICKLING_FAILED = enum.auto()  # a new interpreter could not load the dataset


class LauncherRequest(NamedTuple):
    """A slot needs another launcher. Making one copies the dataset, which only the training loop's thread may do."""

    worker: int
    problem: LauncherProblem
    launcher: Launcher  # the one that has the problem
    task: Task | None = None  # the one that stalled
    at_start: bool = False  # The worker hung or crashed before it had delivered anything.
    error: bytes | None = None  # from unpickling


SlotOutput = ReceivedResult | Event | LauncherRequest

# An exception means that the supervisor has stopped.
Output = SlotOutput | Exception
