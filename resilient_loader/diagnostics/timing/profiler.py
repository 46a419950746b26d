"""Time a batch now and then: every one if they are slow, and so few of the quick ones that it costs about 0.5%."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, Protocol, TypeVar

from resilient_loader.compat import cpu
from resilient_loader.diagnostics.timing.clocks import ClockedSource, ThreadedSource, usage_since
from resilient_loader.diagnostics.timing.lines import LineSampler
from resilient_loader.transport.timings import Timings, Usage

T = TypeVar("T")

_SPACING, _SPACING_PER_SAMPLE = 0.04, 200e-6  # seconds between timed batches: 200 times what the timing costs
_FIRST_BATCHES = 4  # are all timed
_MAX_DURATIONS = 4096
_NEAR_FREE = 100e-6  # seconds: beside a quicker sample, the threads' clock would show
_CLOCKS = (ClockedSource, ThreadedSource)


class _HasSource(Protocol):
    source: Any


class Profiler:
    """Follows the thread that asks a fetcher for batches. A timed batch stands for all since the last timed one.

        profiler.begin()
        batch = profiler.collate(collate_fn, read_samples())
        timings = profiler.finish(len(batch)) if profiler.is_timing else None

    What comes after the collating counts as sending. In a worker, so does `send`, and the time from there to the next
    `begin` is idleness. Those two are part of the next `Timings`.
    """

    def __init__(self, *, in_worker: bool) -> None:
        self.lines = LineSampler()
        self.is_timing = False
        self._in_worker, self._is_threaded, self._clock_stays = in_worker, False, False
        self._samples: Callable[[], _HasSource | None] = lambda: None
        self._durations: deque[float] = deque(maxlen=_MAX_DURATIONS)
        self._usages: deque[Usage] = deque(maxlen=_MAX_DURATIONS)
        self._timings = Timings()
        self._batches = self._timed_batches = 0  # the first counts from the last timed one
        self._weight = 1
        self._due = self._began = self._lap_began = 0.0
        self._counters: cpu.ThreadCounters | None = None
        self._is_idle = self._has_used_clock = False

    def follow(self, samples: _HasSource, *, is_threaded: bool, reads_batches: bool) -> None:
        """Have a clock around `samples.source` during timed batches.

        Threads fetch ahead of the batch that is asked for, so theirs stays on unless the samples are near-free.
        """
        if self.is_timing or self._clock_stays:
            self.is_timing = False
            self._remove_clock()
        self._is_threaded, self._clock_stays, self._samples = is_threaded, is_threaded, weakref.ref(samples)
        self._reads_batches = reads_batches
        if is_threaded:
            self._add_clock()

    def clocked_next(self) -> Callable[[Iterator[Any]], Any]:
        """`next` for a stream's samples, with a clock around it if this batch is timed."""
        return self._next if self.is_timing else next

    def begin(self, is_first: bool = False) -> None:
        """The pause before an epoch's first batch is no idleness."""
        self._batches += 1
        now = perf_counter()
        if self._is_idle:
            self._is_idle = False
            self._timings.idle += 0 if is_first else self._weight * (now - self._lap_began)
        if now >= self._due:
            self._start_timing(now)

    def collate(self, collate_fn: Callable[[Any], T], samples: Any) -> T:
        if not self.is_timing:
            return collate_fn(samples)
        self._end_reading()
        try:
            return collate_fn(samples)
        finally:
            self._timings.collating += self._lap()

    def finish(self, samples: int) -> Timings:
        """End a timed batch. Returns all that has been measured since the last one."""
        timings, weight = self._timings, self._weight
        timings.sending += self._lap()
        self.is_timing = False
        for usage in _drain(self._usages):
            timings.usage = timings.usage.plus(usage)
        if durations := list(_drain(self._durations)):
            self._has_used_clock = True
            timings.add_sample_times(durations, 1 if self._clock_stays else weight)
            self._clock_stays = self._is_threaded and sum(durations) > _NEAR_FREE * len(durations)
        elif samples and self._reads_alone:  # `__getitems__` has read them together.
            timings.add_sample_times([timings.reading / weight / samples], weight * samples)
        if not self._clock_stays:
            self._remove_clock()
        timings.add_lines(_drain(self.lines.seen))
        self._timed_batches += 1
        if self._timed_batches >= _FIRST_BATCHES:
            self._due = self._began + _SPACING + (0 if self._clock_stays else _SPACING_PER_SAMPLE * len(durations))
        self._batches, self._timings = 0, Timings()
        return timings

    def send(self, send: Callable[[T], None], result: T) -> None:
        """In a worker, for the result of a timed batch."""
        self._begin_lap()
        send(result)
        self._timings.sending += self._lap()
        self._is_idle = True

    @property
    def _reads_alone(self) -> bool:
        """Whether the caller's thread reads the samples. Under "auto" it does until the threads get some."""
        return not (self._is_threaded and (self._has_used_clock or self._durations))

    def _next(self, iterator: Iterator[T]) -> T:
        began = perf_counter()
        sample = next(iterator)
        self._durations.append(perf_counter() - began)
        return sample

    def _start_timing(self, now: float) -> None:
        """If the last timed batch has ended in an error, this one takes its place."""
        self._add_clock()
        self._began, self._weight = now, self._batches or 1
        self._begin_lap(with_counters=True)
        self.is_timing = True

    def _begin_lap(self, *, with_counters: bool = False) -> None:
        self._counters = cpu.thread_counters() if with_counters or self._is_threaded else None
        self._lap_began = perf_counter()

    def _end_reading(self) -> None:
        self._timings.reading += self._weight * (perf_counter() - self._lap_began)
        if self._counters and self._reads_alone:
            usage = usage_since(self._counters, others_help=self._in_worker)
            self._timings.usage = self._timings.usage.plus(usage, self._weight)
        self._begin_lap()

    def _lap(self) -> float:
        """The seconds that this lap stands for. A wait for the GIL, while fetch threads have it, goes to reading."""
        seconds = perf_counter() - self._lap_began
        for_gil = min(usage_since(self._counters).rivals, seconds) if self._counters and self._is_threaded else 0.0
        self._timings.reading += self._weight * for_gil
        self._begin_lap()
        return self._weight * (seconds - for_gil)

    def _add_clock(self) -> None:
        if (samples := self._samples()) is None or type(samples.source) in _CLOCKS:
            return
        if self._is_threaded:
            samples.source = ThreadedSource(
                samples.source, self._durations, self._usages, reads_batches=self._reads_batches
            )
        else:
            samples.source = ClockedSource(samples.source, self._durations)

    def _remove_clock(self) -> None:
        if (samples := self._samples()) is not None and type(source := samples.source) in _CLOCKS:
            samples.source = source.source


def _drain(items: deque[T]) -> Iterator[T]:
    """Other threads may go on adding to it, and one that has another iterator of the same loader may drain it too."""
    try:
        for _ in range(len(items)):
            yield items.popleft()
    except IndexError:
        return
