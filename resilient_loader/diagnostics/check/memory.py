"""Notice memory that grows in each worker for as long as it reads."""

from __future__ import annotations

import bisect
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from resilient_loader.compat import linux

_MB = 1 << 20
_GROWTH = 16 * _MB  # after the first quarter of the samples
_MUCH_COPYING = 256 * _MB
_SPACING = 1.1  # A measurement takes milliseconds, so they get rarer by this factor.


class MemoryUse(NamedTuple):
    pid: int
    samples: int  # that the process had read
    allocated: int  # Pages of mapped files are left out, since the kernel takes them back.
    share: int  # Here a page that forks have in common counts in part, so this also grows as such pages are copied.


class MemoryMeter:
    """In a worker."""

    def __init__(self) -> None:
        self._samples, self._due = 0, 0.0

    def measure(self, new_samples: int) -> MemoryUse | None:
        self._samples += new_samples
        if self._samples < self._due:
            return None
        self._due = self._samples * _SPACING
        linux.release_freed_memory()
        sizes = dict(re.findall(rb"(Anonymous|Pss_Anon): +(\d+)", linux.read_proc("self/smaps_rollup")))
        if len(sizes) == 2:
            return MemoryUse(os.getpid(), self._samples, int(sizes[b"Anonymous"]) << 10, int(sizes[b"Pss_Anon"]) << 10)
        size = linux.anonymous_bytes() if linux.AVAILABLE else psutil.Process().memory_full_info().uss
        return MemoryUse(os.getpid(), self._samples, size, size)


class MemoryGrowth:
    """In the main process. Growth that levels off, as a bounded cache's does, is healthy."""

    def __init__(self) -> None:
        self._series: dict[int, list[MemoryUse]] = defaultdict(list)

    def add(self, use: MemoryUse) -> None:
        self._series[use.pid].append(use)

    def mistakes(self) -> Iterator[str]:
        leak, copying = self._growth("allocated"), self._growth("share")
        if leak[0]:
            yield (
                f"memory grows in each worker, {_rate(*leak)}: the dataset leaks, or is still filling a cache. "
                "Unless that cache has a bound which every worker can afford, bound it or set max_worker_memory"
            )
        elif copying[0] >= _MUCH_COPYING:
            yield _explain_copying(*copying)

    def warnings(self) -> Iterator[str]:
        if (copying := self._growth("share"))[0] and not any(self.mistakes()):
            yield _explain_copying(*copying)

    def _growth(self, measure: str) -> tuple[int, int]:
        """The most that a worker has steadily gained, and over how many samples."""
        return max((_steady_growth(series, measure) for series in self._series.values()), default=(0, 0))


def _steady_growth(series: list[MemoryUse], measure: str) -> tuple[int, int]:
    counts = [use.samples for use in series]
    marks = [series[bisect.bisect_left(counts, counts[-1] * quarter / 4)] for quarter in range(1, 5)]
    gains = [getattr(later, measure) - getattr(earlier, measure) for earlier, later in itertools.pairwise(marks)]
    is_steady = sum(gains) >= _GROWTH and min(gains) >= sum(gains) / 10
    return (sum(gains), marks[-1].samples - marks[0].samples) if is_steady else (0, 0)


def _rate(size: int, samples: int) -> str:
    return f"by {size // _MB:,} MB over {samples:,} samples"


def _explain_copying(size: int, samples: int) -> str:
    return (
        f"memory grows in each worker, {_rate(size, samples)}: it copies the main process's pages as it touches the "
        "Python objects on them. Keep long lists in numpy arrays, tensors or Arrow tables"
    )
