"""What a check shows while it runs."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]

from resilient_loader.events import Event
from resilient_loader.reporting import Reporter, log


class ProgressBar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # Its thread would outlive the check.
    _lock = threading.RLock()  # Its own is multiprocessing's, and making that would fix the start method.


class QuietReporter(Reporter):
    """Keeps what the loader would log, and counts nothing towards the process's totals.

    Only the first stall and the first retry are logged, since they say why the progress bar stands still.
    """

    def __init__(self) -> None:
        super().__init__()
        self.advice: dict[str, str] = {}
        self.events: Counter[str] = Counter()
        self.restarted_at: dict[int | None, Any] = {}  # for each worker, the index on which it was last replaced

    def record(self, event: Event, backoff: float = 0) -> Event:
        self.events[event.kind] += 1
        if event.kind in ("stall", "retry") and self.events[event.kind] == 1:
            with ProgressBar.external_write_mode():
                log(event.message)
        if event.kind == "restart":
            self.restarted_at[event.worker] = event.index
        return event

    def advise(self, topic: str, message: str, level: int = logging.WARNING) -> None:
        self.advice.setdefault(topic, message)
