"""Gather the answers of a check's fetchers, in the main process, and make the report from them."""

from __future__ import annotations

import heapq
import statistics
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, default_collate

from resilient_loader.diagnostics.check.causes import classify
from resilient_loader.diagnostics.check.draws import DrawComparison
from resilient_loader.diagnostics.check.epoch import IndexSource
from resilient_loader.diagnostics.check.fetchers import BatchScan
from resilient_loader.diagnostics.check.holdings import Holdings
from resilient_loader.diagnostics.check.memory import MemoryGrowth
from resilient_loader.diagnostics.check.progress import QuietReporter
from resilient_loader.diagnostics.check.report import CheckReport, Failure, Holding, SlowSample
from resilient_loader.diagnostics.check.shapes import ShapeCensus, Traits, is_alike
from resilient_loader.diagnostics.check.sharding import ShardComparison
from resilient_loader.errors import describe
from resilient_loader.fetch.batch import BatchRequest
from resilient_loader.fetch.naming import name_sample
from resilient_loader.recovery.effects.opened import data_files
from resilient_loader.scrubbing import scrub
from resilient_loader.transport.exceptions import unpack_error

_SLOWEST = 10
_RARE = 1000  # Of the samples with one shape, only this many keep their files, in case the shape proves to be odd.
_STUCK_AFTER = 10_000  # equal errors in a row from one stream, whose iterator then probably fails to move on


class _Subject(NamedTuple):
    """A sample, a batch, or with None for an index, no particular one."""

    index: Any
    worker: int | None
    paths: Sequence[Any] = ()
    is_batch: bool = False


class _Batch(NamedTuple):
    worker: int | None
    indices: Sequence[Any]  # of the samples that were read
    paths: Sequence[Sequence[Any]]

    def sample(self, at: int) -> _Subject:
        return _Subject(self.indices[at], self.worker, self.paths[at] if self.paths else ())

    def whole(self) -> _Subject:
        return self.sample(0) if len(self.indices) == 1 else _Subject(list(self.indices), self.worker, is_batch=True)


class Findings:
    """`indices` is None for a stream."""

    def __init__(self, loader: DataLoader[Any], indices: IndexSource | None, max_samples: int | None) -> None:
        self._loader, self._indices, self._max_samples = loader, indices, max_samples
        self.reporter = QuietReporter()
        self.samples = self.good_samples = self._unread = self._streak = self._tried_once = 0
        self.failures: dict[object, Failure] = {}  # A sampler may give a sample twice.
        self._seconds = array("f")
        self._slowest: list[tuple[float, int, _Subject]] = []  # a heap, in which the number settles ties
        self._census, self._shards = ShapeCensus(), ShardComparison()
        self._draws, self._memory = DrawComparison(), MemoryGrowth()
        self._uncollated: list[tuple[_Batch, BatchScan]] = []
        # By luck, a batch may hold only odd samples. torch's own function is known to refuse them beside others.
        self._would_mix = bool(indices and indices.mixes) and loader.collate_fn is default_collate
        self._uniform: dict[tuple[Any, ...], list[_Subject]] = defaultdict(list)
        self._latest_causes: dict[int | None, str] = {}  # of each worker's stream, if its latest sample failed
        self._unseen: list[str] = []
        self._handles: list[Holding] = []
        self.was_interrupted = False

    @property
    def wants_more(self) -> bool:
        is_cut = self._indices is None and self._max_samples is not None and self.samples >= self._max_samples
        return not is_cut and self._streak < _STUCK_AFTER

    def add(self, scan: BatchScan, worker: int | None, asked: Sequence[Any]) -> None:
        if self._indices is None and self._max_samples:
            scan.keep_first(self._max_samples - self.samples)
        index_at = asked.__getitem__ if self._indices else int
        batch = _Batch(worker, list(map(index_at, scan.positions)), scan.paths)
        self.samples += len(scan.positions) + len(scan.failed)
        self.good_samples += len(scan.positions)
        self._tried_once += scan.tried_once
        for position, name, error in scan.failed:
            self._fail(_Subject(index_at(position), worker), unpack_error(error), name=name if self._indices else None)
        if scan.batch_error:
            self._fail((batch if batch.indices else _Batch(worker, asked, ())).whole(), unpack_error(scan.batch_error))
        else:
            self._add_shapes(scan, batch)
        self._add_times(scan, batch)
        self._handles = self._handles or scan.handles
        self._draws.add(worker, scan.marks)
        if scan.memory:
            self._memory.add(scan.memory)
        if scan.fingerprints:
            self._shards.add(worker, scan.fingerprints)
        if self._indices is None:
            self._follow_stream(scan, worker)

    def add_error(self, error: BaseException, worker: int | None, asked: Sequence[Any]) -> None:
        """An error in the place of an answer: the worker cannot start, or cannot be replaced."""
        self._unread += len(asked)
        index = self.reporter.restarted_at.get(worker) if self._indices is None else None
        self._fail(_Subject(index, worker), error)
        if self._indices is None and worker is not None:
            self._unseen.append(f"the rest of {self._share(worker)}, which cannot go on past its failure")

    def report(self, seconds: float, holdings: Holdings) -> CheckReport:
        self._judge_shapes()
        if self._indices and self._indices.error:
            self._fail(_Subject(None, None), self._indices.error, name="the sampler")
        repeats = list(self._draws.mistakes())
        slowest = [SlowSample(it.index, took, self._name(it)) for took, _, it in sorted(self._slowest, reverse=True)]
        return CheckReport(
            samples=self.samples,
            seconds=seconds,
            failures=tuple(self.failures.values()),
            mistakes=(*self._shards.mistakes(), *repeats, *self._memory.mistakes()),
            warnings=(*self._warnings(has_repeats=bool(repeats)), *holdings.warnings),
            slowest=tuple(slowest),
            median_seconds=statistics.median(self._seconds or [0.0]),
            holdings=holdings.with_later(self._handles),
            unseen=(*self._not_read(), *holdings.unseen),
        )

    def _fail(self, subject: _Subject, error: BaseException, *, name: str | None = None, in_collate: str = "") -> None:
        """`in_collate` is the cause, for a failure of `collate_fn`."""
        index, worker = subject.index, subject.worker
        kind, cause = classify(error, in_collate)
        key = cause if index is None else (repr(index), None if self._indices else worker)
        if key not in self.failures:
            name, worker = name or self._name(subject), worker if self._loader.num_workers else None
            self.failures[key] = Failure(
                index=index, error=error, kind=kind, name=scrub(name), cause=scrub(cause), worker=worker
            )

    def _name(self, subject: _Subject) -> str:
        index, worker, paths, is_batch = subject
        if index is None:
            return "the loader as a whole" if self._indices or worker is None else self._share(worker)
        if self._indices is None:
            name = f"the batch that begins at index {index[0]}" if is_batch else f"index {index}"
            return f"{name} of {self._share(worker)}"
        if is_batch:
            return BatchRequest(0, index, index, dataset=self._loader.dataset).label().name
        return name_sample(index, self._loader.dataset, data_files(paths))

    def _share(self, worker: int | None) -> str:
        return f"worker {worker}'s share of the stream" if self._loader.num_workers > 1 else "the stream"

    def _add_times(self, scan: BatchScan, batch: _Batch) -> None:
        for at, seconds in enumerate(scan.seconds):
            self._seconds.append(seconds)
            if len(self._slowest) < _SLOWEST or seconds > self._slowest[0][0]:
                push = heapq.heappush if len(self._slowest) < _SLOWEST else heapq.heappushpop
                push(self._slowest, (seconds, len(self._seconds), batch.sample(at)))

    def _add_shapes(self, scan: BatchScan, batch: _Batch) -> None:
        self._census.add(scan.traits, was_collated=scan.collate_error is None)
        if scan.collate_error is not None:
            self._uncollated.append((batch, scan))
        elif self._would_mix and scan.traits and is_alike(scan.traits):
            alike = self._uniform[tuple(scan.traits[0].items())]
            alike += map((batch if len(alike) < _RARE else batch._replace(paths=())).sample, range(len(scan.traits)))

    def _judge_shapes(self) -> None:
        self._census.close()
        for batch, scan in self._uncollated:
            error, odd = unpack_error(scan.collate_error or b""), self._census.odd_ones(scan.traits)
            for at, position in enumerate(scan.positions):
                if position in scan.fail_alone:
                    own = unpack_error(scan.fail_alone[position])
                    self._fail(batch.sample(at), own, in_collate=odd.get(at) or describe(own))
                elif at in odd and not scan.rest_collates:
                    self._fail(batch.sample(at), error, in_collate=odd[at])
            if not (odd or scan.fail_alone):
                self._fail(batch.whole(), error, in_collate=describe(error))
        for items, samples in self._uniform.items():
            traits: Traits = dict(items)
            sizes = {trait for trait in traits if trait[1] not in ("type", "dtype", "keys")}
            if difference := self._census.difference(traits, sizes):
                error = RuntimeError(f"default_collate cannot stack this sample with the others: {difference}")
                for sample in samples:
                    self._fail(sample, error, in_collate=difference)

    def _follow_stream(self, scan: BatchScan, worker: int | None) -> None:
        if scan.failed and scan.failed[-1].position > max(scan.positions, default=-1):
            cause = self.failures[repr(scan.failed[-1].position), worker].cause
            is_repeated = not scan.positions and cause == self._latest_causes.get(worker)
            self._streak = self._streak + len(scan.failed) if is_repeated else 0
            self._latest_causes[worker] = cause
        elif scan.positions:
            self._streak = 0
            self._latest_causes.pop(worker, None)
        if scan.ends_stream and worker in self._latest_causes:
            remedy = "A generator ends when it raises: catch the error inside __iter__ to see more"
            self._unseen.append(f"whatever follows the last failure in {self._share(worker)}. {remedy}")

    def _warnings(self, *, has_repeats: bool) -> Iterator[str]:
        if not (self.samples or self.failures or self.was_interrupted):
            yield "the loader gives no samples"
        # With one worker, an own generator still repeats in each epoch, unless the script seeds it anew.
        repeats_epochs = self._loader.num_workers and not self._loader.persistent_workers and self._indices
        skipped = ["unsharded", "own generator"] if has_repeats or not repeats_epochs else ["unsharded"]
        yield from (message for topic, message in self.reporter.advice.items() if topic not in skipped)
        if self._loader.collate_fn is default_collate:
            yield from self._census.mixed_dtypes()
        yield from self._memory.warnings()
        events = self.reporter.events
        if events["retry"] or (events["restart"] and not self.failures):
            counts = f"{events['retry']:,} retries and {events['restart']:,} new workers"
            yield f"reading took {counts}. A sample that they got past is no failure"
        if self._tried_once:
            reason = "those before them had run out of attempts. If a server was down, check again"
            yield f"{self._tried_once:,} samples were tried only once, because {reason}"

    def _not_read(self) -> Iterator[str]:
        yield from self._unseen
        if self.was_interrupted:
            yield "the rest of the data, because the check was interrupted"
        if self._unread:
            yield f"{self._unread:,} samples, because their worker could not go on"
        if self._streak >= _STUCK_AFTER:
            yield f"the rest of the stream, which seems stuck: it has raised the same error {self._streak:,} times"
        elif self._indices.was_cut if self._indices else not self.wants_more:
            yield f"the samples past max_samples={self._max_samples}"
        if self._indices and not self._indices.was_copied:
            yield "the sampler, which cannot be copied. The dataset was read in order"
