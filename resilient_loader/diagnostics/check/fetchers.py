"""The fetchers of a check. They read and collate as usual, and answer with a `BatchScan` in the place of the batch.

A sample that fails is a finding and not a loss, so no limit on losses ever sees it.
"""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from resilient_loader import random_state
from resilient_loader.diagnostics.check.causes import files_in_variables
from resilient_loader.diagnostics.check.draws import DrawWatcher, Mark
from resilient_loader.diagnostics.check.holdings import held_by_worker
from resilient_loader.diagnostics.check.memory import MemoryMeter, MemoryUse
from resilient_loader.diagnostics.check.report import Holding
from resilient_loader.diagnostics.check.shapes import Traits, traits_of
from resilient_loader.diagnostics.check.sharding import Fingerprinter, Fingerprints
from resilient_loader.errors import WorkerError
from resilient_loader.fetch.batch import BatchRequest, FetchedBatch, stream_label
from resilient_loader.fetch.fetcher import Fetcher
from resilient_loader.fetch.losses import Lost
from resilient_loader.fetch.map_style.fetcher import BulkFetcher
from resilient_loader.fetch.map_style.sample import SampleFetcher
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.fetch.scanner import Serialize
from resilient_loader.fetch.streams.reader import StreamSource
from resilient_loader.recovery.dataset_state import DatasetState
from resilient_loader.recovery.in_place import Origin
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.retry.policy import Failure, GaveUp
from resilient_loader.transport.exceptions import pack_error, unpack_error
from resilient_loader.transport.status import COLLATE, POSITION
from resilient_loader.transport.worker_state import WorkerState

_NOTICEABLE = 0.05  # seconds for one call of `__getitems__`
_STANDS_OUT = 4  # times the usual
_OUTAGE = 2  # samples in a row that run out of attempts


class FailedSample(NamedTuple):
    position: int
    name: str
    error: bytes


@dataclass
class BatchScan:
    """What a worker has found out about one batch. A position is one in the request, or in its share of a stream."""

    positions: list[int] = field(default_factory=list)  # of the samples that were read
    seconds: list[float] = field(default_factory=list)  # for each of them
    paths: list[Sequence[Any]] = field(default_factory=list)  # likewise, the files that it had opened
    traits: list[Traits] = field(default_factory=list)  # empty if `__getitems__` gives no list of samples
    failed: list[FailedSample] = field(default_factory=list)
    tried_once: int = 0  # of those, in an outage
    batch_error: bytes | None = None  # of reading the samples together
    collate_error: bytes | None = None
    fail_alone: dict[int, bytes] = field(default_factory=dict)  # those that `collate_fn` refuses even by themselves
    rest_collates: bool = False  # without those
    fingerprints: Fingerprints | None = None
    marks: list[Mark] = field(default_factory=list)
    memory: MemoryUse | None = None
    handles: list[Holding] = field(default_factory=list)  # after the worker's first batch
    ends_stream: bool = False

    def keep_first(self, count: int) -> None:
        """Drop what a stream has given past a number of samples."""
        if dropped := set(sorted([*self.positions, *(it.position for it in self.failed)])[count:]):
            self.failed = [it for it in self.failed if it.position not in dropped]
            self.positions = [position for position in self.positions if position not in dropped]
            self.seconds, self.traits = self.seconds[: len(self.positions)], []
            self.collate_error, self.ends_stream = None, False


@dataclass(frozen=True)
class Scanner:
    """The `Scanner` of a check. The fields describe the user's loader, which the one that is read differs from."""

    num_workers: int
    batched: bool
    batch_size: int | None
    drop_last: bool
    tells_worker_id: bool  # to the dataset, as `worker_init_fn` can

    def map_fetcher(self, *parts: Any, in_bulk: bool) -> Fetcher:
        return _MapScan(self, *parts, in_bulk=in_bulk)

    def stream_fetcher(
        self, make: Callable[[StreamSource, Serialize], Fetcher], source: StreamSource, serialize: Serialize
    ) -> Fetcher:
        return _StreamScan(self, make, source, serialize)

    def outcome_of(self, answer: object) -> object:
        if not isinstance(answer, BatchScan):
            return answer
        error = answer.failed[0].error if answer.failed else answer.batch_error
        return unpack_error(error) if error else repr(answer.traits)


class _Examiner:
    """Does for each batch what is the same for all kinds of dataset."""

    def __init__(
        self,
        scanner: Scanner,
        dataset_state: DatasetState,
        retrier: Retrier,
        collate: Callable[[Any], Any],
        serialize: Serialize,
        *,
        is_stream: bool,
    ) -> None:
        self._scanner, self._retrier, self._collate_fn, self._serialize = scanner, retrier, collate, serialize
        self._memory = MemoryMeter()
        self._has_listed_handles = False
        self._draws = None
        if scanner.num_workers > 1:
            self._draws = DrawWatcher(retrier.resources.graph(), dataset_state.holdings, is_stream=is_stream)

    def collate(self, scan: BatchScan, samples: Any) -> None:
        """Raises only an error that is to be retried."""
        is_list = type(samples) is list and len(samples) == len(scan.positions)
        scan.traits = list(map(traits_of, samples)) if is_list else []
        if not scan.positions:
            return
        spare = _copies(samples) if is_list else []
        if (error := self._try(samples)) is None:
            return
        if self._retrier.policy.is_retryable(error):
            raise error
        scan.collate_error = pack_error(error)
        alone = {at: self._try([sample]) for at, sample in zip(scan.positions, _copies(spare), strict=False)}
        if not all(alone.values()):
            scan.fail_alone = {at: pack_error(it) for at, it in alone.items() if it and type(it) is type(error)}
            rest = [sample for at, sample in zip(scan.positions, spare, strict=True) if at not in scan.fail_alone]
            scan.rest_collates = bool(scan.fail_alone) and self._try(rest) is None
        elif self._scanner.drop_last and len(scan.positions) < (self._scanner.batch_size or 0):
            scan.collate_error, scan.traits = None, []  # It may rely on `drop_last` for batches of one size.

    def finish(self, scan: BatchScan) -> FetchedBatch:
        """Call this once the samples have been dropped."""
        tried = len(scan.positions) + len(scan.failed)
        scan.marks = self._draws.marks() if self._draws else []
        if scan.positions and not self._has_listed_handles:
            scan.handles, self._has_listed_handles = held_by_worker(self._retrier.resources.graph()), True
        scan.memory = self._memory.measure(tried)
        return FetchedBatch(self._serialize(scan), tried, len(scan.positions))

    def _try(self, samples: Any) -> Exception | None:
        try:
            batch = self._collate_fn(samples if self._scanner.batched else samples[0])
            if self._scanner.num_workers:
                self._serialize(batch)
        except Exception as error:
            return error
        return None


class _TriedOnce(GaveUp):
    """A transient error in an outage."""


class _Reader:
    """`[index]` gives a sample and the seconds that it took.

    A sample's retries take minutes. So in an outage each gets one attempt, until one succeeds.
    """

    def __init__(self, source: Any, retrier: Retrier) -> None:
        self._source, self._retrier = source, retrier
        self._exhausted = 0  # samples in a row

    @property
    def is_outage(self) -> bool:
        return self._exhausted >= _OUTAGE

    def note(self, outcome: Any) -> None:
        if type(outcome) is not Lost:
            self._exhausted = 0
        elif outcome.failure.exhausted and not isinstance(outcome.failure.error, WorkerError):
            self._exhausted += 1

    def __getitem__(self, index: Any) -> tuple[Any, float]:
        began = time.perf_counter()
        try:
            return self._source[index], time.perf_counter() - began
        except Exception as error:
            if self.is_outage and self._retrier.policy.is_retryable(error):
                raise _TriedOnce(error, exhausted=True) from None
            raise


class _MapScan(BulkFetcher):
    def __init__(self, scanner: Scanner, *parts: Any, in_bulk: bool) -> None:
        super().__init__(*parts)
        self._examiner = _Examiner(
            scanner, self._dataset_state, self._retrier, self._collate_fn, self._serialize, is_stream=False
        )
        self._in_bulk, self._usual_seconds = in_bulk, 0.0
        source = _InLists(self._dataset_state.dataset) if in_bulk else self._samples.source
        self._samples.source = self._reader = _Reader(source, self._retrier)
        self._scan = BatchScan()

    def fetch(self, request: BatchRequest) -> FetchedBatch:
        self._scan = BatchScan()
        try:
            super().fetch(request)
        except Exception as error:
            self._scan.batch_error = pack_error(error)
        return self._examiner.finish(self._scan)._replace(concurrency=self._executor.concurrency)

    def state(self) -> WorkerState:
        """No batch is used, so a replacement need not have the dataset's own state."""
        return WorkerState(random_state.save())

    def _attempt(self, request: BatchRequest, before: Snapshot) -> FetchedBatch:
        self._scan = scan = BatchScan()
        if self._in_bulk:
            samples = self._read_in_bulk(request, before)
        else:
            samples = self._sort(request, self._executor.run(request, before))
        for position in request.failed:
            if position < 0:  # Workers have died on the batch as a whole.
                raise request.failure_at(position)
        self._status_row[POSITION] = COLLATE
        with self._retrier.hook_lock.shared(self._status_row):
            self._examiner.collate(scan, samples)
        return FetchedBatch(None, len(request.indices), len(scan.positions))

    def _read_in_bulk(self, request: BatchRequest, before: Snapshot) -> Any:
        """The samples of a batch that fails, or is unusually slow, are also read one at a time."""
        samples = None
        if not (request.failed or request.one_at_a_time or self._reader.is_outage):
            began = time.perf_counter()
            try:
                samples = self._read_together(request, request.item, before)
            except Failure:
                pass
            else:
                seconds, count = time.perf_counter() - began, len(request.indices)
                stands_out = seconds > max(_NOTICEABLE, _STANDS_OUT * self._usual_seconds)
                self._usual_seconds = (self._usual_seconds + seconds) / 2
                if count < 2 or not stands_out:
                    self._scan.positions, self._scan.seconds = list(range(count)), [seconds / max(count, 1)] * count
                    return samples
        self._sort(request, self._one_by_one(request, 0))
        if samples is not None and not self._scan.failed:
            return samples
        indices = [request.indices[position] for position in self._scan.positions]
        is_given_up = min(request.failed, default=0) < 0
        return self._read_together(request, indices, before) if indices and not is_given_up else []

    def _one_by_one(self, request: BatchRequest, start: int) -> Iterable[Any]:
        samples: SampleFetcher = self._samples
        return (samples.fetch(request, at, self._executor.new_run()) for at in range(start, len(request.indices)))

    def _sort(self, request: BatchRequest, outcomes: Iterable[Any]) -> list[Any]:
        """Note each outcome in the scan, and return the samples. An error that would end the batch ends one sample."""
        scan, samples, remaining = self._scan, [], iter(outcomes)
        for position in range(len(request.indices)):
            try:
                outcome = next(remaining)
            except Failure as failure:
                outcome = Lost(GaveUp(failure.error, exhausted=False))
                remaining = iter(self._one_by_one(request, position + 1))
            self._reader.note(outcome)
            if type(outcome) is Lost:
                error = outcome.failure.error
                name = request.label(position).name + files_in_variables(error, request.paths_at(position))
                scan.failed.append(FailedSample(position, name, pack_error(error)))
                scan.tried_once += isinstance(outcome.failure, _TriedOnce)
            else:
                samples.append(outcome[0])
                scan.positions.append(position)
                scan.seconds.append(outcome[1])
                scan.paths.append(list(map(os.fspath, request.paths_at(position))))
        return samples


class _InLists:
    """`[index]` asks `__getitems__` for one sample."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        return self._dataset.__getitems__([index])


class _StreamScan:
    """Has the usual fetcher read one sample at a time, so that an error costs one sample and not its batch."""

    def __init__(
        self,
        scanner: Scanner,
        make: Callable[[StreamSource, Serialize], Fetcher],
        source: StreamSource,
        serialize: Serialize,
    ) -> None:
        self._source = source
        self._fetcher = make(replace(source, batch_size=None, drop_last=False, collate=_unchanged), _unchanged)
        self._examiner = _Examiner(
            scanner, source.dataset_state, source.retrier, source.collate, serialize, is_stream=True
        )
        self._fingerprinter = Fingerprinter(was_told=scanner.tells_worker_id) if scanner.num_workers > 1 else None
        self.begin_epoch, self.submit = self._fetcher.begin_epoch, self._fetcher.submit
        self.state, self.close = self._fetcher.state, self._fetcher.close

    def fetch(self, request: BatchRequest) -> FetchedBatch | None:
        progress = self._fetcher.state().progress
        if progress and progress.ended:
            return None
        return self._examiner.finish(self._scan(request, progress.batches if progress else 0))

    def _scan(self, request: BatchRequest, first: int) -> BatchScan:
        scan, samples = BatchScan(), []
        for position in range(first, first + (self._source.batch_size or 1)):
            began = time.perf_counter()
            try:
                fetched = self._fetcher.fetch(request)
            except Exception as error:
                scan.failed.append(FailedSample(position, stream_label(position).name, pack_error(error)))
                continue
            if fetched is None:
                scan.ends_stream = True
                break
            scan.seconds.append(time.perf_counter() - began)
            scan.positions.append(position)
            samples.append(fetched.batch)
        if self._fingerprinter:
            scan.fingerprints = self._fingerprinter.take(samples, first)
        self._collate(scan, samples)
        return scan

    def _collate(self, scan: BatchScan, samples: Sequence[Any]) -> None:
        def attempt() -> None:
            self._source.status_row[POSITION] = COLLATE
            with random_state.preserved():  # A replay of the stream does not collate.
                self._examiner.collate(scan, list(samples))

        try:
            attempt()
        except Exception as error:
            try:
                retrier, label = self._source.retrier, stream_label(scan.positions[0])
                redo = retrier.redo(Origin(), None).note_failure(error)
                retrier.retry(error, attempt, redo, lambda: label, self._source.status_row, may_be_lost=False)
            except Failure as failure:
                scan.batch_error = pack_error(failure.error)


def _copies(samples: list[Any]) -> list[Any]:
    """A collate function may pop what it takes from a sample."""
    return [copy.copy(sample) if type(sample) in (dict, list) else sample for sample in samples]


def _unchanged(sample: Any) -> Any:
    return sample
