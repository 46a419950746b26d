"""Undo a failed attempt's random draws, so that its retry draws the same numbers."""

from __future__ import annotations

import time
from typing import Any

from resilient_loader import random_state
from resilient_loader.random_state import GlobalRngState

_WATCHED_SAMPLES = 1024
_NEAR_FREE = 30e-6  # seconds: beside a cheaper sample, the 2 µs of saving the generators would show


class Rewind:
    """One sample's attempts, on the only thread that draws."""

    began: float | None = None

    def __init__(self, before: GlobalRngState | None) -> None:
        self._before = before

    def fetch(self, samples: Any, index: Any) -> Any:
        return samples[index]

    def undo_draws(self) -> None:
        if self._before is not None:
            random_state.restore(self._before.where_moved(random_state.save()))


class DrawWatch:
    """Decides whether the generators are saved before each sample, or only before each batch.

    They are saved before each, except while samples are near-free and none of the first thousand, or any since, has
    drawn a number.
    """

    def __init__(self) -> None:
        self.saves_each_sample = True
        self._has_drawn = False
        self._samples = 0

    def begin_batch(self) -> GlobalRngState:
        self._start, self._began = random_state.save(), time.perf_counter()
        return self._start

    def end_batch(self, samples: int) -> None:
        self._samples += samples
        self._has_drawn = self._has_drawn or random_state.save() != self._start
        slow = time.perf_counter() - self._began > _NEAR_FREE * samples
        self.saves_each_sample = self._has_drawn or slow or self._samples < _WATCHED_SAMPLES
