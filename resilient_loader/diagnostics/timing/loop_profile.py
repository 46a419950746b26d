"""Add up the time of one loader's training loop and of its workers, over its epochs."""

from __future__ import annotations

import math
from time import perf_counter
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from resilient_loader.diagnostics.timing.profiler import Profiler
from resilient_loader.options import Options
from resilient_loader.reporting import Delays
from resilient_loader.transport.timings import Timings

HINT_SECONDS = 60.0
_REVIEWS_PER_HINT = 12


class Settings(NamedTuple):
    """The loader's settings that bear on its speed."""

    num_workers: int
    concurrency: Any  # a number or "auto"
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool


class LoopProfile:
    """The totals for one `Settings`. The loop's thread writes them, and any thread may read them.

    Time counts from an epoch's `iter()` to its end, so that validation between two epochs is left out.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.profiler = Profiler(in_worker=False)  # Without workers, all epochs share it.
        self.timings, self.delays = Timings(), Delays()
        self.memory: dict[int, tuple[int, int]] = {}  # by worker, as in `Timings.resident`
        self.batches = self.epochs = 0
        self.elapsed = self.waited = 0.0
        # Parts of `waited`: at the start and end of the first epoch, at those of later epochs, for batches that a
        # worker has finished, and for the sampler.
        self.first_turnover = self.later_turnover = self.receiving = self.sampling = 0.0
        self.asked_at = 0.0  # when the loop last asked for a batch
        self._last = self._window_began = self._next_review = perf_counter()
        self._waited_before_window = 0.0
        self._start_seconds: float | None = None  # in `iter()`, until the epoch's first batch is counted

    @classmethod
    def of(cls, loader: DataLoader[Any], options: Options, earlier: LoopProfile | None) -> LoopProfile:
        """`earlier`, unless the settings have changed since."""
        now = loader.num_workers, options.concurrency, loader.prefetch_factor, loader.persistent_workers
        settings = (*now, loader.pin_memory)
        return earlier if earlier and earlier.settings == settings else cls(Settings._make(settings))

    @property
    def mostly_receives(self) -> bool:
        """Whether most of the waiting was for batches that a worker had finished."""
        return self.receiving > self.waited / 2

    def begin_epoch(self) -> None:
        self._last = perf_counter()

    def note_started(self) -> None:
        """`iter()` is returning. The loop has waited for that too."""
        self._start_seconds = perf_counter() - self._last

    def pause(self) -> None:
        """The epoch has ended, or raised. The step after its last batch counts too, and so does stopping workers."""
        last, self._last = self._last, perf_counter()
        waited = self._last - max(self.asked_at, last)
        self.elapsed += self._last - last
        self.waited += waited
        self._count_turnover(waited)

    def count(self, now: float) -> bool:
        """Count a batch. Returns True once, when the loop has mostly waited for `HINT_SECONDS`."""
        waited = now - self.asked_at
        if self._start_seconds is not None:
            waited, self._start_seconds = waited + self._start_seconds, None
            self.epochs += 1
            self._count_turnover(waited)
        self.batches += 1
        self.waited += waited
        self.elapsed += now - self._last
        self._last = now
        return now >= self._next_review and self._review(now)

    def add(self, timings: Timings, worker: int = 0) -> None:
        self.timings.add(timings)
        if timings.resident:
            self.memory[worker] = timings.resident

    def _count_turnover(self, waited: float) -> None:
        if self.epochs > 1:
            self.later_turnover += waited
        else:
            self.first_turnover += waited

    def _review(self, now: float) -> bool:
        """This goes by the wall clock: a loader that is used for a moment now and then does not hold the job up."""
        self._next_review = now + HINT_SECONDS / _REVIEWS_PER_HINT
        seconds = now - self._window_began
        mostly_waited = self.waited - self._waited_before_window > seconds / 2
        if not mostly_waited:
            self._window_began, self._waited_before_window = now, self.waited
        elif seconds >= HINT_SECONDS:
            self._next_review = math.inf
        return self._next_review == math.inf
