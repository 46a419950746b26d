"""How the samples of a batch are run: in turn here, or on threads in `thread_executor`."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from resilient_loader import random_state
from resilient_loader.fetch.batch import BatchRequest
from resilient_loader.fetch.map_style.sample import SampleFetcher, SampleRun
from resilient_loader.recovery.dataset_state import DatasetState
from resilient_loader.recovery.in_place import Origin
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.transport.status import POSITION

_WATCHED_SAMPLES, _FIRST_SAMPLES = 64, 4
_BATCHES_PER_LOOK = 8  # at which generators are drawn from. One that is missed only makes a retry fetch more again.
_WORTH_A_SNAPSHOT = 500e-6  # seconds: beside a quicker sample, one would show
_WORTH_A_MARK = 30e-6  # likewise, for the microsecond of noting the global generators


class Executor(Protocol):
    """For each request, in order: `submit`, and later `begin`, `run` once or more, and `end`."""

    @property
    def concurrency(self) -> int:
        """The number that "auto" has come to, or else 0."""

    @property
    def has_stray_draws(self) -> bool:
        """Whether threads have drawn in whatever order they ran, so that no batch can be fetched the same again."""

    def submit(self, request: BatchRequest) -> None: ...

    def begin(self, request: BatchRequest) -> Snapshot:
        """Returns the state as the batch finds it."""

    def run(self, request: BatchRequest, before: Snapshot) -> Iterable[Any]:
        """Each sample or its `Lost`, in order. It is a list only if no sample is lost, and lazy otherwise."""

    def run_in_bulk(self, read: Callable[[], Any]) -> Any:
        """In the place of `run`: what `__getitems__` gives. `read` calls that on the caller's thread."""

    def new_run(self) -> SampleRun:
        """A run for a sample that is fetched on the caller's thread."""

    def snapshot(self) -> Snapshot:
        """Of all that the caller's thread may put back."""

    def end(self, request: BatchRequest) -> None: ...

    def close(self) -> None: ...


class SerialExecutor:
    """Runs samples in turn, on the caller's thread.

    A retry needs a snapshot from just before its sample. Quick samples share that of their batch, and have only the
    global generators noted. If such a sample fails after the dataset has changed, those before it are fetched again.
    """

    concurrency, has_stray_draws = 0, False

    def __init__(self, samples: SampleFetcher, dataset_state: DatasetState, status_row: memoryview) -> None:
        self._samples, self._status_row, self._effects = samples, status_row, samples.retrier.effects
        self.holdings, self.seen = dataset_state.holdings, dataset_state.seen
        self._batches = 0
        self._verifies = samples.retrier.options.verify

    def submit(self, request: BatchRequest) -> None:
        pass

    def begin(self, request: BatchRequest) -> Snapshot:
        self._before = self.snapshot()
        self._effects.files.mark_batch(self._status_row)
        self._began = time.perf_counter()
        return self._before

    def run(self, request: BatchRequest, before: Snapshot) -> Iterable[Any]:
        seen = self.seen
        is_slow = seen.sample_seconds > max(_WORTH_A_SNAPSHOT, 10 * self.holdings.cost)
        if request.failed or is_slow or seen.samples < _WATCHED_SAMPLES or self._effects.has_inherited_writes:
            return self._run_from(request, 0)
        return self._run_quickly(request, before)

    def run_in_bulk(self, read: Callable[[], Any]) -> Any:
        return read()

    def new_run(self) -> SampleRun:
        return SampleRun(self._status_row, Origin(self.snapshot()), self.snapshot, self._effects)

    def snapshot(self) -> Snapshot:
        if not self._verifies:
            return self.holdings.draws()
        return self.holdings.snapshot(random_state.save(), seconds=self.seen.sample_seconds)

    def end(self, request: BatchRequest) -> None:
        seen, count = self.seen, len(request.indices)
        seen.sample_seconds = (time.perf_counter() - self._began) / (count or 1)
        seen.samples += count
        self._batches += 1
        if self._before.rng is not None and self._batches % _BATCHES_PER_LOOK == 1:
            seen.drawn |= random_state.moved_since(self._before.rng)
        del self._before

    def close(self) -> None:
        pass

    def _run_from(self, request: BatchRequest, start: int) -> Iterable[Any]:
        for position in range(start, len(request.indices)):
            is_due = self.seen.samples + position < _FIRST_SAMPLES or self.holdings.is_note_due
            if position and is_due and self._verifies:
                self.holdings.note_within_batch()
            yield self._samples.fetch(request, position, self.new_run())

    def _run_quickly(self, request: BatchRequest, before: Snapshot) -> Iterable[Any]:
        """The first attempt is made inline, because each call here shows beside near-free samples."""
        source, status_row, samples, seen = self._samples.source, self._status_row, list[Any](), self.seen
        marker = (
            random_state.EVERY_GENERATOR if seen.sample_seconds > _WORTH_A_MARK else random_state.marker_for(seen.drawn)
        )
        take_mark, mark = marker and marker.mark, None
        try:
            for position, index in enumerate(request.indices):
                status_row[POSITION] = position
                if take_mark and position:
                    mark = take_mark()
                samples.append(source[index])
            return samples
        except Exception as error:
            origin = self._origin_of(request.indices[: len(samples)], before, marker, mark)
            run = SampleRun(status_row, origin, self.snapshot, self._effects)
            samples.append(self._samples.recover(request, len(samples), run, error))
        return itertools.chain(samples, self._run_from(request, len(samples)))

    def _origin_of(
        self, earlier: Iterable[Any], before: Snapshot, marker: random_state.Marker | None, mark: Any
    ) -> Origin:
        assert before.rng is not None
        rng = marker.state_at(mark, before.rng) if marker and mark else before.rng
        has_all_draws = random_state.moved_since(rng).issubset(marker.names if marker else ())
        if not self._status_row[POSITION] or (has_all_draws and not before.changes()):
            return Origin(before.with_rng(rng))
        return Origin(before, functools.partial(_fetch_all, self._samples.source, earlier))


def _fetch_all(source: Any, indices: Iterable[Any]) -> None:
    for index in indices:
        source[index]
