"""What `diagnose` returns, and how it prints."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass
from typing import Any

from resilient_loader.diagnostics.timing.bottleneck import CAUSES, Bottleneck, Finding
from resilient_loader.diagnostics.timing.loop_profile import LoopProfile
from resilient_loader.scrubbing import scrub
from resilient_loader.transport.timings import Line

_BAR_WIDTH, _SOURCE_WIDTH, _WORKERS_PER_ROW = 20, 60, 4
_MAX_LINES, _LEAST_LINE = 3, 0.05
_LABELS = {"io": "I/O", "compute": "computing", "collate": "collating", "transfer": "transfer", "idle": "idle"}


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Where a loader's time has gone. Shares are between 0 and 1."""

    bottleneck: Bottleneck
    setting: tuple[str, Any] | None  # the keyword to change, and its value
    advice: str
    batches: int
    seconds: float
    waiting: float  # the share of `seconds` that the loop waited
    num_workers: int
    shares: dict[str, float]  # of the workers' time: "io", "compute", "collate", "transfer" and "idle"
    delays: dict[str, float]  # the seconds of "backoff" and of "replay", which are part of those shares
    sample_seconds: tuple[float, float, float]  # the median, the 99th percentile and the longest
    lines: list[tuple[Line, float]]  # where the samples and `collate_fn` mostly stand, with each line's share
    memory: dict[int, tuple[int, int]]  # each worker's resident bytes after its first batch, and lately

    @classmethod
    def of(cls, profile: LoopProfile, finding: Finding) -> Diagnosis:
        timings, lines = profile.timings, profile.timings.line_shares()[:_MAX_LINES]
        return cls(
            bottleneck=finding.bottleneck,
            setting=finding.remedy.setting,
            advice=f"{finding.remedy.text}.",
            batches=profile.batches,
            seconds=profile.elapsed,
            waiting=min(profile.waited / profile.elapsed, 1.0) if profile.elapsed else 0.0,
            num_workers=profile.settings.num_workers,
            shares=finding.shares,
            delays=dict(profile.delays.seconds),
            sample_seconds=(timings.sample_time(0.5), timings.sample_time(0.99), timings.sample_time(1)),
            lines=[(line, share) for line, share in lines if share >= _LEAST_LINE],
            memory=dict(sorted(profile.memory.copy().items())),
        )

    def __repr__(self) -> str:
        median, slow, longest = map(_duration, self.sample_seconds)
        workers = {0: "No workers", 1: "1 worker"}.get(self.num_workers, f"{self.num_workers} workers")
        sizes = [f"{worker}: {_growth(*sizes)}" for worker, sizes in self.memory.items()]
        sections = {
            "Loop": [_bar("waiting", self.waiting) + f"  of {_duration(self.seconds)}, {self.batches:,} batches"],
            workers: [_bar(label, self.shares[name]) for name, label in _LABELS.items()],
            "Recovery": [f"{kind:<10}{_duration(seconds)}" for kind, seconds in self.delays.items() if seconds],
            "A sample": [f"median {median}, 99% within {slow}, longest {longest}"],
            "Mostly at": [f"{share:4.0%}  {_describe(line)}" for line, share in self.lines],
            "Memory": [", ".join(sizes[at : at + _WORKERS_PER_ROW]) for at in range(0, len(sizes), _WORKERS_PER_ROW)],
        }
        table = [f"{'' if at else title:<12}{row}" for title, rows in sections.items() for at, row in enumerate(rows)]
        return "\n".join([f"The bottleneck is {CAUSES[self.bottleneck]}.", *table, self.advice])


def _bar(label: str, share: float) -> str:
    """In ASCII, which every log and terminal can take."""
    return f"{label:<10}{'#' * round(share * _BAR_WIDTH):.<{_BAR_WIDTH}} {share:4.0%}"


def _duration(seconds: float) -> str:
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "us")
    )
    return f"{value:,.{int(value < 10)}f} {unit}"


def _growth(first: int, latest: int) -> str:
    grown = (latest - first) >> 20
    return f"{latest >> 20:,} MiB" + (f" ({grown:+,})" if grown > 0 else "")


def _describe(line: Line) -> str:
    source = scrub(linecache.getline(line.file, line.number).strip())
    source = source if len(source) <= _SOURCE_WIDTH else source[: _SOURCE_WIDTH - 3] + "..."
    text = f"{os.path.basename(line.file)}:{line.number} in {line.function}" + (f": {source}" if source else "")
    return "".join(character if character.isprintable() else "?" for character in text)
