"""What the kernel tells about the cores, and about a thread's use of them."""

from __future__ import annotations

import functools
import math
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

from resilient_loader.compat import linux

if sys.platform == "linux":
    import resource


class ThreadCounters(NamedTuple):
    """The calling thread's totals so far, in seconds."""

    wall: float
    cpu: float
    process_cpu: float
    queued: float  # ready to run, without a core
    sleeps: int | None  # how often it has given up its core, if the kernel tells


def thread_counters() -> ThreadCounters:
    fields = linux.read_holding_gil(b"/proc/thread-self/schedstat").split()
    queued, sleeps = (
        (int(fields[1]) / 1e9, resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw) if fields else (0, None)
    )
    return ThreadCounters(time.perf_counter(), time.thread_time(), time.process_time(), queued, sleeps)


def crowding() -> float:
    """The machine's runnable threads for each of its cores, right now. At least 1."""
    fields = linux.read_holding_gil(b"/proc/loadavg").split()
    return max(int(fields[3].partition(b"/")[0]) / _machine_cores(), 1) if fields else 1


def usable_cores() -> int:
    """This process's share: within its affinity and its container's quota, among the ranks on its machine."""
    cores: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else _machine_cores()
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    shared = min(_machine_cores(), _quota()) / max(int(ranks) if ranks.isdigit() else 1, 1)
    return max(int(min(cores, shared)), 1)


def _quota() -> float:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):  # There is none, or it says "max".
        return math.inf


@functools.cache
def _machine_cores() -> int:
    return os.cpu_count() or 1
