"""What `check` returns, as objects, as text and as JSON."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from resilient_loader.diagnostics.check.causes import FailureKind, gist
from resilient_loader.errors import describe
from resilient_loader.scrubbing import scrub

_SHOWN_CAUSES, _SHOWN_SAMPLES, _SHOWN_HOLDINGS = 10, 5, 12
_WORTH_SHOWING = 0.1  # seconds for one sample. A worker's first, or one that waits for a core, may take nearly that.
_VERBS = {"raised": "raised", "crashed": "crashed a worker", "hung": "hung", "collate": "failed in collate_fn"}


@dataclass(frozen=True, kw_only=True)
class Failure:
    """A sample that could not be read or collated."""

    index: Any
    """As the sampler gives it, or the position in a worker's share of a stream. Where no one sample is to blame, it is
    the list of a batch's indices, or None."""
    error: BaseException
    kind: FailureKind
    name: str
    """The index in words, with what it stands for inside `Subset` and `ConcatDataset`, and the files it had opened."""
    cause: str
    """What went wrong, in one line."""
    worker: int | None = None


@dataclass(frozen=True)
class SlowSample:
    """With `__getitems__`, a sample has an equal share of its batch's time, unless that batch was unusually slow."""

    index: Any
    seconds: float
    name: str


@dataclass(frozen=True)
class Holding:
    """A handle that the dataset holds. Each verdict is "safe", "unknown", or the reason why it is not safe."""

    path: str
    type: str
    fork: str
    spawn: str
    concurrency: str
    remedy: str = ""
    count: int = 1
    """How many like it there are among the items of a container."""


@dataclass(frozen=True, kw_only=True, repr=False)
class CheckReport:
    """What `check` has found. Print it, or save `to_json()`, which has every failure."""

    samples: int
    """How many were read, those that failed included."""
    seconds: float
    failures: tuple[Failure, ...]
    mistakes: tuple[str, ...]
    """An unsharded stream, augmentations that repeat, or memory that grows, each with its remedy."""
    warnings: tuple[str, ...]
    """Worth knowing, and no reason not to be `ok`."""
    slowest: tuple[SlowSample, ...]
    median_seconds: float
    holdings: tuple[Holding, ...]
    unseen: tuple[str, ...]
    """What the check could not look at."""

    @property
    def ok(self) -> bool:
        return not (self.failures or self.mistakes)

    @property
    def causes(self) -> list[list[Failure]]:
        """The failures, grouped by their cause. The largest group comes first."""
        groups: dict[object, list[Failure]] = defaultdict(list)
        for failure in self.failures:
            groups[failure.kind, gist(failure.cause)].append(failure)
        return sorted(groups.values(), key=len, reverse=True)

    def as_dict(self) -> dict[str, Any]:
        """The report as dicts, lists, strings and numbers."""
        report = {"ok": self.ok, **{field.name: getattr(self, field.name) for field in fields(self)}}
        report["failures"] = [{**vars(failure), "error": describe(failure.error)} for failure in self.failures]
        report["causes"] = [{"cause": group[0].cause, "indices": [it.index for it in group]} for group in self.causes]
        report["slowest"], report["holdings"] = list(map(vars, self.slowest)), list(map(asdict, self.holdings))
        return {key: _plain(value) for key, value in report.items()}

    def to_json(self) -> str:
        return json.dumps(self.as_dict(), indent=2)

    def __str__(self) -> str:
        return "\n".join(_printable(scrub(line)) for line in self._lines())

    __repr__ = __str__  # for a notebook or a prompt

    def _lines(self) -> Iterator[str]:
        found = [_count(len(it), noun) for it, noun in ((self.failures, "failure"), (self.mistakes, "mistake")) if it]
        verdict = "ok" if self.ok else f"not ok, {' and '.join(found)}"
        yield f"Checked {_count(self.samples, 'sample')} in {_duration(self.seconds)}: {verdict}"
        causes = self.causes
        for group in causes[:_SHOWN_CAUSES]:
            heading = f"{len(group):,} {_VERBS[group[0].kind]}: {group[0].cause}"
            yield from _section(heading, [failure.name for failure in group], _SHOWN_SAMPLES)
        if rest := causes[_SHOWN_CAUSES:]:
            yield from ("", f"{sum(map(len, rest)):,} more, of {_count(len(rest), 'other cause')}: see report.causes")
        yield from _section("Mistakes", self.mistakes)
        yield from _section("Warnings", self.warnings)
        slowest = [f"{_duration(it.seconds):>8}  {it.name}" for it in self.slowest if it.seconds >= _WORTH_SHOWING]
        yield from _section(f"Slowest (the median is {_duration(self.median_seconds)})", slowest[:_SHOWN_SAMPLES])
        yield from _section("The dataset holds", list(map(_describe_holding, self.holdings)), _SHOWN_HOLDINGS)
        yield from _section("Not seen", self.unseen)


def _section(heading: str, entries: Sequence[str | list[str]], shown: int | None = None) -> Iterator[str]:
    if entries:
        yield from ("", heading)
    for entry in entries[:shown]:
        yield from (f"  {line}" for line in ([entry] if isinstance(entry, str) else entry))
    if shown and len(entries) > shown:
        yield f"  and {len(entries) - shown:,} more"


def _describe_holding(holding: Holding) -> list[str]:
    verdicts = {"fork": holding.fork, "spawn": holding.spawn, "concurrency": holding.concurrency}
    safe = [mode for mode, verdict in verdicts.items() if verdict == "safe"]
    others = f", and {holding.count - 1:,} more like it" if holding.count > 1 else ""
    title = f"{holding.path} ({holding.type}{others})" + (f": safe under {_enumerate(safe)}" if safe else "")
    details = [f"  under {mode}: {verdict}" for mode, verdict in verdicts.items() if mode not in safe]
    return [title, *details, *([f"  {holding.remedy}"] if holding.remedy else [])]


def _enumerate(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def _printable(line: str) -> str:
    """A file's name may hold a terminal's escape sequences, or bytes that are no text."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)


def _plain(value: Any) -> Any:
    """An index may be any object."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if value is None or isinstance(value, int | float) else scrub(str(value))
