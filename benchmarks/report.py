"""Results as Markdown, and their place in docs/speed.md."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import chart
from benchmarks.loaders import OURS
from benchmarks.measure import Spread
from benchmarks.race import Entry


@dataclass(frozen=True)
class Goal:
    measure: str
    result: Spread
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    def cells(self) -> list[str]:
        median = self.result.median
        if self.at_least is not None:
            target, met = f"≥{self.at_least:g}", median >= self.at_least
        else:
            target, met = f"≤{self.at_most:g}", self.at_most is not None and median <= self.at_most
        return [self.measure, f"{median:.2f}{self.unit}", target + self.unit + ("" if met else ", **missed**")]


@dataclass(frozen=True)
class Section:
    caption: str
    table: str
    goals: Sequence[Goal]
    charted: Sequence[Entry] = ()

    def markdown(self, name: str) -> str:
        return "\n\n".join(filter(None, [f"### {name}", self.caption, self.table]))

    def best_ratios(self) -> dict[str, float]:
        """Each library's throughput in its best setting, torch's too, against torch's with our number of workers."""
        best: dict[str, float] = {}
        for entry in self.charted:
            library, baseline = entry.contender.library, self.charted[1]
            best[library] = max(best.get(library, 0), entry.ratio(baseline).median)
        return best

    def best_other(self) -> str:
        others = [(e.ratio(self.charted[1]).median, e.contender) for e in self.charted if e.contender.library != OURS]
        if not others:
            return ""
        ratio, contender = max(others, key=lambda other: other[0])
        return f"{ratio:.2f}x: {contender.name}"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def race_table(entries: Sequence[Entry]) -> str:
    head = ["Loader", "Samples/s", "Ratio", "Once running", "First batch, ms", "CPU, µs a sample"]
    head += ["Added memory, MB", "Mapped, MB"]
    rows = [
        [
            entry.contender.name + (f" ({entry.size:,} samples)" if entry.size != entries[0].size else ""),
            f"{entry.spread('rate'):,.0f}",
            f"{entry.ratio(entries[1]).median:.2f}",
            f"{entry.spread('running_rate').median:,.0f}",
            f"{entry.spread('first_batch', 1e-3):,.0f}",
            f"{entry.spread('cpu_per_sample', 1e-6).median:,.1f}",
            *(f"{size / 1e6:,.0f}" for size in entry.memory),
        ]
        for entry in entries
    ]
    return table(head, rows)


def summary(sections: Mapping[str, Section]) -> str:
    rows = [
        [name, *goal.cells(), section.best_other() if goal is section.goals[0] else ""]
        for name, section in sections.items()
        for goal in section.goals
    ]
    head = ["Workload", "Measure", "resilient_loader", "Target", "Fastest other loader"]
    return f"{table(head, rows)}\n\n{_machine()}"


def _machine() -> str:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchdata", "spdl_core", "grain", "numpy"))
    return (
        f"Measured on {len(os.sched_getaffinity(0))} logical cores of {model[1] if model else platform.machine()} "
        f"with {psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release().split('-')[0]}, "
        f"Python {platform.python_version()},\n{packages}."
    )


def write(sections: Mapping[str, Section], page: Path) -> None:
    """Replace what stands between the page's markers, and the chart beside it."""
    picture = page.with_suffix(".svg")
    block = f"![Throughput as a ratio to torch's loader]({picture.name})\n\n{summary(sections)}"
    text, begin, end = page.read_text(encoding="utf-8"), "<!-- begin summary -->", "<!-- end summary -->"
    text = f"{text[: text.index(begin)]}{begin}\n{block}\n{text[text.index(end) :]}"
    ratios = {name: section.best_ratios() for name, section in sections.items() if section.charted}
    picture.write_text(chart.draw(ratios), encoding="utf-8")
    page.write_text(text, encoding="utf-8")
