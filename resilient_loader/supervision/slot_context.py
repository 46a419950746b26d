"""What the worker slots of one pool have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from resilient_loader.fetch.config import FetchConfig
from resilient_loader.reporting import Reporter
from resilient_loader.supervision.launchers import Launcher
from resilient_loader.supervision.outputs import SlotOutput
from resilient_loader.supervision.restart_policy import PoolFacts
from resilient_loader.supervision.worker_process import WorkerProcess


@dataclass
class SlotContext:
    config: FetchConfig
    launcher: Launcher
    reporter: Reporter
    facts: PoolFacts
    emit: Callable[[SlotOutput], None]
    disconnect: Callable[[WorkerProcess], None]  # stops watching a channel, which is about to be closed
    discard: Callable[[WorkerProcess, float], None]  # ends a worker that stood by, within so many seconds
