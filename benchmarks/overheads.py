"""Jobs whose samples cost next to nothing, so that the safeguards show. They use what only a `DataLoader` has."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import data

import resilient_loader
from benchmarks.datasets import Rows
from benchmarks.measure import RunFailed, Spread, apart
from resilient_loader.checksum import checksum_of


class TextRows(data.IterableDataset[dict[str, Any]]):
    def __init__(self, size: int) -> None:
        self.size = size

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = data.get_worker_info()
        for start in range(worker.id, self.size, worker.num_workers) if worker else range(self.size):
            yield {"tokens": list(range(start, start + 512)), "text": "word " * 180}


class Noise(data.Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.rand(8), index


class Manifest(data.Dataset[int]):
    def __init__(self, shard: int) -> None:
        self.files = [(f"{shard}/{row}.bin", row) for row in range(150)]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> int:
        return self.files[index][1]


class Ballast(Noise):
    """It makes the process that forks the workers large, in the small pages that Python objects lie in."""

    def __init__(self, megabytes: int) -> None:
        super().__init__(256)
        self.blocks = [bytearray(b"x") * 65_536 for _ in range(16 * megabytes)]


def _shards(count: int) -> data.Dataset[int]:
    return data.ConcatDataset(map(Manifest, range(count)))


@dataclass(frozen=True)
class Job:
    name: str
    description: str
    dataset: Callable[[int], Any]
    size: int
    target: float
    epochs: int = 1
    arguments: dict[str, Any] = field(default_factory=dict)


JOBS = [
    Job(
        "python_stream",
        "A stream of 512 tokens in a list and a text, with 2 workers",
        TextRows,
        24_000,
        target=1,
        arguments={"batch_size": 16, "collate_fn": list, "num_workers": 2},
    ),
    Job(
        "stream_no_workers",
        "The same without workers",
        TextRows,
        24_000,
        target=0.8,
        arguments={"batch_size": 16, "collate_fn": list},
    ),
    Job(
        "draws_no_workers",
        "Each sample is one `torch.rand(8)`, without workers",
        Noise,
        64_000,
        target=0.7,
        arguments={"batch_size": 64},
    ),
    Job(
        "tiny_epochs",
        "400 epochs of 150 tabular rows, without workers",
        partial(Rows, convert=torch.from_numpy),
        150,
        target=0.8,
        epochs=400,
        arguments={"batch_size": 32},
    ),
    Job(
        "many_shards",
        "3 epochs of 800 samples from a `ConcatDataset` of 5,000, with 2 workers",
        _shards,
        5000,
        target=0.8,
        epochs=3,
        arguments={"batch_size": 8, "sampler": range(800), "num_workers": 2},
    ),
    Job(
        "large_parent",
        "5 epochs of 4 batches, with 2 workers forked from a process of 2 GB",
        Ballast,
        2000,
        target=1,
        epochs=5,
        arguments={"batch_size": 64, "num_workers": 2},
    ),
]


def compare(job: Job, size: int, rounds: int) -> tuple[Spread, Spread, Spread]:
    """Our seconds for an epoch, torch's, and the ratio of the throughputs."""
    dataset = job.dataset(size)
    ours, theirs = (cls(dataset, **job.arguments) for cls in (resilient_loader.DataLoader, data.DataLoader))
    if apart(partial(_checksum, ours)) != apart(partial(_checksum, theirs)):
        raise RunFailed(f"{job.name} gave other batches than torch's")
    seconds: dict[Any, list[float]] = {ours: [], theirs: []}
    for number in range(rounds):
        for loader in (theirs, ours) if number % 2 else (ours, theirs):
            seconds[loader].append(_time(loader, job.epochs))
    return Spread.of(seconds[ours]), Spread.of(seconds[theirs]), Spread.of(np.divide(seconds[theirs], seconds[ours]))


def _checksum(loader: data.DataLoader[Any]) -> int:
    torch.manual_seed(0)
    running = 0
    for batch in loader:
        running = checksum_of(batch, running)
    return running


def _time(loader: data.DataLoader[Any], epochs: int) -> float:
    start = time.perf_counter()
    for _ in range(epochs):
        for _ in loader:
            pass
    return (time.perf_counter() - start) / epochs
