"""The contenders. Each gives batches of torch tensors, in the order of the indices."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import grain
import numpy as np
import torch
from spdl.pipeline import PipelineBuilder
from torch.utils.data import BatchSampler, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import resilient_loader
from benchmarks.datasets import Convert, Opening, Samples

OURS, TORCH, TORCHDATA, SPDL, GRAIN = LIBRARIES = "resilient_loader", "torch", "torchdata", "SPDL", "Grain"


@dataclass(frozen=True)
class Contender:
    library: str
    setting: str
    load: Callable[[Samples, int], Iterable[Any]]
    """From a dataset and a batch size to one epoch."""
    convert: Convert = torch.from_numpy
    opening: Opening | None = None
    share: float = 1
    """The part of the epoch that it reads, for those that would take minutes over all of it."""

    @property
    def name(self) -> str:
        return f"{self.library}, {self.setting}"


def ours(workers: int, **options: Any) -> Contender:
    return _data_loader(OURS, resilient_loader.DataLoader, workers, **options)


def stock(workers: int, **options: Any) -> Contender:
    return _data_loader(TORCH, torch.utils.data.DataLoader, workers, **options)


def stateful(workers: int) -> Contender:
    return _data_loader(TORCHDATA, StatefulDataLoader, workers)


def _data_loader(library: str, cls: Callable[..., Iterable[Any]], workers: int, **options: Any) -> Contender:
    setting = ", ".join([_count(workers, "worker"), *(f"{name}={value}" for name, value in options.items())])
    return Contender(library, setting, lambda dataset, size: cls(dataset, size, num_workers=workers, **options))


def spdl_by_batch(threads: int) -> Contender:
    """For work that computes. A task is a whole batch, which spares the event loop a turn for each sample."""

    def load(dataset: Samples, batch_size: int) -> Iterator[Any]:
        def fetch(indices: list[int]) -> Any:
            return default_collate([dataset[index] for index in indices])

        builder = PipelineBuilder().add_source(BatchSampler(range(len(dataset)), batch_size, drop_last=False))
        return _run_spdl(builder.pipe(fetch, concurrency=threads, output_order="input"), threads)

    return Contender(SPDL, _count(threads, "thread"), load)


def spdl_by_sample(threads: int) -> Contender:
    """For work that waits: a wide stage for the requests, and a narrow one to collate."""

    def load(dataset: Samples, batch_size: int) -> Iterator[Any]:
        builder = PipelineBuilder().add_source(range(len(dataset)))
        builder = builder.pipe(dataset.__getitem__, concurrency=threads, output_order="input")
        return _run_spdl(builder.aggregate(batch_size).pipe(default_collate), threads + 1)

    return Contender(SPDL, _count(threads, "thread"), load)


def _run_spdl(builder: PipelineBuilder[Any, Any], threads: int) -> Iterator[Any]:
    pipeline = builder.add_sink(4).build(num_threads=threads, use_thread_output_queue=True)
    with pipeline.auto_stop():
        yield from pipeline


def grain_by_batch(*, threads: int = 0, workers: int = 0) -> Contender:
    """For work that computes. Grain advises no threads for data in memory, and processes for heavy transforms."""

    def load(dataset: Samples, batch_size: int) -> Iterator[Any]:
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        batches = grain.MapDataset.source(dataset).batch(batch_size).to_iter_dataset(options)
        if workers:
            batches = batches.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=2))
        return _run_grain(batches)

    return Contender(GRAIN, _count(workers, "worker") if workers else _count(threads, "thread"), load, np.asarray)


def grain_by_sample(threads: int) -> Contender:
    """For work that waits, with Grain's default buffer of 500 samples."""

    def load(dataset: Samples, batch_size: int) -> Iterator[Any]:
        samples = grain.MapDataset.source(dataset).to_iter_dataset(grain.ReadOptions(num_threads=threads))
        return _run_grain(samples.batch(batch_size))

    return Contender(GRAIN, _count(threads, "thread"), load, np.asarray)


def _run_grain(batches: grain.IterDataset[Any]) -> Iterator[Any]:
    with contextlib.closing(iter(batches)) as iterator:
        for batch in iterator:
            if isinstance(batch, dict):
                yield {name: torch.from_numpy(field) for name, field in batch.items()}
            else:
                yield [torch.from_numpy(field) for field in batch]


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'' if number == 1 else 's'}"
