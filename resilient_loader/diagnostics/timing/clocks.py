"""Time single samples, and tell a thread's waits for I/O from its waits for a core or for the GIL."""

from __future__ import annotations

import operator
import sys
from collections import deque
from time import perf_counter
from typing import Any

from resilient_loader.compat import cpu
from resilient_loader.transport.status import PAUSED, thread_row
from resilient_loader.transport.timings import Usage

_PROBE_INTERVAL = 0.01  # seconds


def usage_since(before: cpu.ThreadCounters, *, others_help: bool = False, paused: float = 0.0) -> Usage:
    """The calling thread's. If `others_help`, whatever other threads compute is done for it.

    To the kernel, a wait for the GIL is a sleep like any other. But it lasts only while another thread runs or waits
    for a core, and the waiter wakes at every switch interval to ask again.
    """
    now = cpu.thread_counters()
    wall, own = now.wall - before.wall - paused, now.cpu - before.cpu
    blocked = wall - own - (now.queued - before.queued)
    rivals = (now.process_cpu - before.process_cpu - own) * cpu.crowding()
    if now.sleeps is None or before.sleeps is None:
        return Usage(wall, own, blocked, rivals)
    if now.sleeps == before.sleeps:  # It never slept. A hypervisor may have taken its core away.
        return Usage(wall, own)
    if not others_help:
        rivals = min(rivals, (now.sleeps - before.sleeps) * sys.getswitchinterval())
    return Usage(wall, own, blocked, min(rivals, blocked))


class ClockedSource:
    """Stands for a dataset, and adds the seconds of each `[index]` to `durations`."""

    def __init__(self, source: Any, durations: deque[float]) -> None:
        self.source, self._durations = source, durations

    def __getitem__(self, index: Any) -> Any:
        began = perf_counter()
        sample = self.source[index]
        self._durations.append(perf_counter() - began)
        return sample


class ThreadedSource(ClockedSource):
    """For the threads of `concurrency`. It also measures a sample's `Usage` now and then.

    A sample's wait for its turn at the generators is left out.
    """

    def __init__(self, source: Any, durations: deque[float], usages: deque[Usage], *, reads_batches: bool) -> None:
        super().__init__(source, durations)
        self._usages, self._reads_batches, self._next_probe = usages, reads_batches, 0.0

    def __getitem__(self, index: Any) -> Any:
        samples = max(operator.length_hint(index), 1) if self._reads_batches else 1
        began, paused, counters = perf_counter(), _seconds_paused(), None
        if began >= self._next_probe:
            self._next_probe, counters = began + _PROBE_INTERVAL, cpu.thread_counters()
        result = self.source[index]
        paused = _seconds_paused() - paused
        self._durations.append((perf_counter() - began - paused) / samples)
        if counters:
            self._usages.append(usage_since(counters, paused=paused))
        return result


def _seconds_paused() -> float:
    status_row = thread_row()
    return 0.0 if status_row is None else status_row[PAUSED] / 1e9
