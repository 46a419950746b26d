"""Where a process's time has gone: what a `Profiler` measures, a worker sends, and the main process adds up."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

_BUCKETS_PER_DOUBLING = 8
_SHORTEST = 1e-7  # seconds
_MAX_LINES = 100


class Line(NamedTuple):
    file: str
    number: int
    function: str
    is_collating: bool


class Usage(NamedTuple):
    """How a thread has spent some seconds of reading samples."""

    wall: float = 0.0
    cpu: float = 0.0
    blocked: float = 0.0  # neither running nor ready to run
    rivals: float = 0.0  # the most of `blocked` that can have been a wait for other threads' computing

    @property
    def io_share(self) -> float:
        return min(max((self.blocked - self.rivals) / self.wall, 0), 1) if self.wall else 0

    def plus(self, other: Usage, weight: float = 1) -> Usage:
        return Usage._make(ours + weight * theirs for ours, theirs in zip(self, other, strict=True))


@dataclass
class Timings:
    """Estimated totals, in seconds. Their size is bounded however many are added."""

    reading: float = 0.0
    collating: float = 0.0
    sending: float = 0.0
    idle: float = 0.0
    usage: Usage = field(default_factory=Usage)
    sample_times: Counter[int] = field(default_factory=Counter)  # a histogram, on a logarithmic scale
    lines: dict[Line, float] = field(default_factory=dict)
    resident: tuple[int, int] | None = None  # a worker's bytes after its first batch, and after its latest
    unshareable: bool = False  # The worker's dataset has opened something that threads cannot share.

    def add(self, other: Timings) -> None:
        self.reading += other.reading
        self.collating += other.collating
        self.sending += other.sending
        self.idle += other.idle
        self.usage = self.usage.plus(other.usage)
        self.unshareable |= other.unshareable
        self.sample_times.update(other.sample_times)
        self.add_lines(other.lines.items())

    def add_lines(self, seen: Iterable[tuple[Line, float]]) -> None:
        for line, seconds in seen:
            self.lines[line] = self.lines.get(line, 0) + seconds
        if len(self.lines) > 2 * _MAX_LINES:
            self.lines = dict(_largest_first(self.lines)[:_MAX_LINES])

    def line_shares(self) -> list[tuple[Line, float]]:
        """Each line's share of the time in samples and in `collate_fn`, the largest first.

        The sampler needs the GIL, so it sees too much of the places that release it. Clocks have timed the two phases,
        and it only divides each among its lines.
        """
        lines, shares = self.lines.copy(), {}
        for is_collating, seconds in (False, self.reading), (True, self.collating):
            seen = {line: each for line, each in lines.items() if line.is_collating == is_collating}
            if seen and seconds:
                scale = seconds / (self.reading + self.collating) / sum(seen.values())
                shares.update({line: each * scale for line, each in seen.items()})
        return _largest_first(shares)

    def add_sample_times(self, seconds: Iterable[float], weight: int) -> None:
        buckets = Counter([round(_BUCKETS_PER_DOUBLING * math.log2(max(each, _SHORTEST))) for each in seconds])
        self.sample_times.update({bucket: weight * count for bucket, count in buckets.items()})

    def sample_time(self, quantile: float) -> float:
        """Within 5%. It is 0 if no sample was timed."""
        buckets = sorted(self.sample_times.copy().items())
        left = quantile * sum(count for _, count in buckets)
        for bucket, count in buckets:
            if (left := left - count) <= 0:
                return float(2 ** (bucket / _BUCKETS_PER_DOUBLING))
        return 0.0


def _largest_first(lines: dict[Line, float]) -> list[tuple[Line, float]]:
    return sorted(lines.items(), key=lambda item: -item[1])
