"""How the samples of a batch are run: in turn here, or on threads in `thread_executor`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from resilient_loader import random_state
from resilient_loader.fetch.batch import BatchRequest
from resilient_loader.fetch.map_style.sample import SampleFetcher, SampleRun
from resilient_loader.fetch.state.attribute_state import NOTHING, AttributeState
from resilient_loader.fetch.state.rewind import RewindPoint, take_snapshot
from resilient_loader.transport.status import POSITION

_WATCHED_SAMPLES = 1024
_NEAR_FREE = 30e-6  # seconds: beside a cheaper sample, the 1 µs of saving the generators would show


class Executor(Protocol):
    """For each request, in order: `submit`, and later `begin`, `run` once or more, and `end`."""

    @property
    def concurrency(self) -> int:
        """The number that "auto" has come to, or else 0."""

    def submit(self, request: BatchRequest) -> None: ...

    def begin(self, request: BatchRequest) -> RewindPoint:
        """Returns the generators and counters as the batch finds them."""

    def run(self, request: BatchRequest, before: RewindPoint) -> Iterable[Any]:
        """Each sample or its `Lost`, in order. The iterable is lazy where samples may be lost."""

    def run_in_bulk(self, read: Callable[[], Any]) -> Any:
        """In the place of `run`: what `__getitems__` gives. `read` calls that on the caller's thread."""

    def new_run(self) -> SampleRun:
        """A run for a sample that is fetched on the caller's thread."""

    def end(self, request: BatchRequest) -> None: ...

    def close(self) -> None: ...


class RedoBatch(Exception):
    """A sample failed, and the generators from before it were not saved. Its error is `args[0]`."""


class SerialExecutor:
    """Runs samples in turn, on the caller's thread.

    A retry needs a snapshot from just before its sample. One is taken before each, except while samples are near-free:
    after the first thousand, it then has only what samples have moved, of the global generators and the
    attributes. Thousands of attributes are left out too. A sample that lacks its snapshot is retried with its batch.
    """

    concurrency = 0

    def __init__(self, samples: SampleFetcher, attributes: AttributeState, status_row: memoryview) -> None:
        self._samples, self.attributes, self._status_row = samples, attributes, status_row
        self._seen, self._redoes_batch = attributes.seen, False

    def submit(self, request: BatchRequest) -> None:
        pass

    def begin(self, request: BatchRequest) -> RewindPoint:
        self._before = RewindPoint(random_state.save(), self.attributes.ignore_changes())
        self._began = time.perf_counter()
        return self._before

    def run(self, request: BatchRequest, before: RewindPoint) -> Iterable[Any]:
        if not request.failed and self._samples.on_error == "raise":
            return self._run_without_losses(request, before)
        return (self._samples.fetch(request, position, self.new_run()) for position in range(len(request.indices)))

    def run_in_bulk(self, read: Callable[[], Any]) -> Any:
        return read()

    def new_run(self) -> SampleRun:
        return SampleRun(self._status_row, self.attributes, take_snapshot(self.attributes))

    def end(self, request: BatchRequest) -> None:
        seen = self._seen
        seen.samples += len(request.indices)
        seen.drawn |= random_state.moved_since(self._before.rng)
        if self._before.attributes is not NOTHING:
            seen.moved_attributes |= self.attributes.has_moved_since(self._before.attributes)
        slow = time.perf_counter() - self._began > _NEAR_FREE * len(request.indices)
        seen.can_afford_saving, self._redoes_batch = slow or seen.samples < _WATCHED_SAMPLES, False

    def close(self) -> None:
        pass

    def _run_without_losses(self, request: BatchRequest, before: RewindPoint) -> list[Any]:
        """The usual case. The first attempt is made inline, because each call here shows beside near-free samples."""
        source, status_row, attributes, samples = self._samples.source, self._status_row, self.attributes, []
        seen = self._seen
        saves_all = seen.can_afford_saving or self._redoes_batch
        marker = random_state.EVERY_GENERATOR if saves_all else random_state.marker_for(seen.drawn)
        take_mark = marker and marker.mark
        saves_values = before.attributes is not NOTHING and (
            self._redoes_batch or (attributes.is_cheap and (seen.can_afford_saving or seen.moved_attributes))
        )
        (rng, values), mark = before, None
        for position, index in enumerate(request.indices):
            status_row[POSITION] = position
            if take_mark and position:
                mark = take_mark()
            if saves_values and position:
                values = attributes.snapshot()
            try:
                samples.append(source[index])
            except Exception as error:
                rng = marker.state_at(mark, rng) if marker and position else rng
                unsaved = position > 0 and not random_state.moved_since(rng).issubset(marker.names if marker else ())
                unsaved = unsaved or (position > 0 and not saves_values and attributes.has_moved_since(values))
                if unsaved and self._samples.retrier.policy.is_retryable(error):
                    self._redoes_batch = True
                    raise RedoBatch(error) from None
                run = SampleRun(status_row, attributes, RewindPoint(rng, values))
                samples.append(self._samples.retry(request, position, run, error))
        return samples
