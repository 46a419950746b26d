"""Several loaders on one dataset: a run of each to check the data and weigh it, then timed runs in turn."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.datasets import Samples
from benchmarks.loaders import Contender
from benchmarks.measure import RunFailed, Scales, Spread, Timing, Weight, apart, checksums, time_epoch
from benchmarks.training import Training


@dataclass(frozen=True)
class Race:
    description: str
    dataset: Callable[..., Samples]
    size: int
    batch_size: int
    workers: int
    contenders: Sequence[Contender]
    """Ours, then the one that it is compared with, then the rest."""
    rounds: int = 5
    other_rounds: int = 3
    checked_share: float = 0.25
    reference: Callable[..., Samples] | None = None
    """A dataset with the same samples, where `dataset` is too slow to read one by one."""
    trains: bool = False

    def size_for(self, share: float) -> int:
        """Whole batches, and at least two for each worker."""
        return self.batch_size * max(round(self.size * share / self.batch_size), 2 * max(self.workers, 1))


@dataclass
class Entry:
    contender: Contender
    size: int
    memory: Weight
    timings: list[Timing] = field(default_factory=list)

    def spread(self, measure: str, unit: float = 1) -> Spread:
        return Spread.of(getattr(timing, measure) / unit for timing in self.timings)

    def ratio(self, other: Entry, measure: str = "rate") -> Spread:
        """Round by round, so that the machine's drift cancels."""
        pairs = zip(self.timings, other.timings, strict=False)
        return Spread.of(getattr(mine, measure) / getattr(theirs, measure) for mine, theirs in pairs)


def run(race: Race) -> list[Entry]:
    truth = functools.cache(lambda size: apart(lambda: _read_serially(race, size)))
    entries = [Entry(each, race.size_for(each.share), _check(race, each, truth)) for each in race.contenders]
    for number in range(race.rounds):
        starters = entries if number < race.other_rounds else entries[:2]
        for entry in reversed(starters) if number % 2 else starters:
            entry.timings.append(apart(functools.partial(_time, race, entry)))
    return entries


def _dataset(race: Race, contender: Contender, size: int) -> Samples:
    options = {"opening": contender.opening} if contender.opening else {}
    return race.dataset(size, contender.convert, **options)


def _read_serially(race: Race, size: int) -> dict[int, int]:
    dataset = (race.reference or race.dataset)(size, np.asarray)
    return checksums(dataset[index] for index in range(size))


def _check(race: Race, contender: Contender, truth: Callable[[int], dict[int, int]]) -> Weight:
    """Compare every byte with what the dataset gives without a loader. Returns the run's peak memory."""
    size, scales = race.size_for(min(race.checked_share, contender.share)), Scales()

    def read() -> tuple[dict[int, int], Weight]:
        batches = contender.load(_dataset(race, contender, size), race.batch_size)
        return checksums(scales.weighing(batches, size // race.batch_size)), scales.peak

    sums, memory = apart(read)
    if sums != truth(size):
        raise RunFailed(f"{contender.name} gave wrong data")
    return memory


def _time(race: Race, entry: Entry) -> Timing:
    dataset = _dataset(race, entry.contender, entry.size)
    through: Callable[[Any], Any] = Training().on if race.trains else iter
    return time_epoch(lambda: through(entry.contender.load(dataset, race.batch_size)), entry.size, max(race.workers, 1))
