"""Small jobs that use what only a `DataLoader` has. Most samples cost next to nothing, so the safeguards show."""

from __future__ import annotations

import copy
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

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


class LazyShard(data.Dataset[int]):
    rows: Any = None

    def __len__(self) -> int:
        return 10

    def __getitem__(self, index: int) -> Any:
        if self.rows is None:
            self.rows = np.arange(10)
        return self.rows[index]


class Annotations(Noise):
    boxes = tuple({"box": [1.0] * 4, "outline": [[0.5] * 40]} for _ in range(8))

    def __getitem__(self, index: int) -> Any:
        return len(copy.deepcopy(self.boxes)), index


class Uneven(Noise):
    def __getitem__(self, index: int) -> Any:
        time.sleep(0.3 if random.Random(index).random() < 0.01 else 0.001)
        return index


class Logged(Noise):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.folder = tempfile.TemporaryDirectory()

    def __getitem__(self, index: int) -> Any:
        with open(os.path.join(self.folder.name, "log"), "a") as log:
            log.write(f"{index}\n")
        return super().__getitem__(index)


@dataclass
class Row:
    tokens: list[int]
    label: int


class Made(data.IterableDataset[Any]):
    def __init__(self, size: int, make: Callable[[int], Any]) -> None:
        self.size, self.make = size, make

    def __iter__(self) -> Iterator[Any]:
        return map(self.make, range(self.size))


def _with_a_constant(size: int) -> Made:
    constant = torch.ones(512, 512)
    return Made(size, lambda index: {"row": torch.full([16], index), "constant": constant})


def _hugging_face(size: int) -> Any:
    import datasets

    return datasets.Dataset.from_dict({"tokens": [list(range(64))] * size}).to_iterable_dataset(4)


def _split(size: int) -> Any:
    return data.random_split(data.TensorDataset(torch.randn(size, 32), torch.arange(size)), [0.8, 0.2])[0]


def _lazy_shards(count: int) -> data.Dataset[int]:
    return data.ConcatDataset([LazyShard() for _ in range(count)])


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
    options: dict[str, Any] = field(default_factory=dict)  # that torch's loader lacks
    saves: bool = False  # a state after each batch, which is compared with torchdata's loader


_rows = partial(Rows, convert=torch.from_numpy)
_LISTS = {"batch_size": 16, "collate_fn": list}

JOBS = [
    Job(
        "tensor_dataset",
        "A shuffled split of a `TensorDataset`",
        _split,
        60_000,
        4,
        1,
        {"batch_size": 64, "shuffle": True},
    ),
    Job(
        "uneven_samples",
        "One sample in 100 takes 300 times as long, 8 workers",
        Uneven,
        1200,
        1.5,
        1,
        {"batch_size": 8, "num_workers": 8},
    ),
    Job(
        "lazy_shards",
        "30,000 shards that load on first use, 2 workers",
        _lazy_shards,
        30_000,
        0.7,
        1,
        {"batch_size": 32, "sampler": range(0, 3000, 2), "num_workers": 2},
    ),
    Job("copies_annotations", "Each sample is a `deepcopy`", Annotations, 2000, 0.9, 1, {"batch_size": 8}),
    Job("skip", 'Tabular rows with `on_error="skip"`', _rows, 48_000, 0.8, 1, {"batch_size": 64}, {"on_error": "skip"}),
    Job("batches_of_one", "Tabular rows with `batch_size=1`", _rows, 8000, 0.8),
    Job("unbatched", "Tabular rows with `batch_size=None`", _rows, 8000, 0.8, 1, {"batch_size": None}),
    Job(
        "saves_each_step",
        "Tabular rows and `state_dict()`, against torchdata",
        _rows,
        16_000,
        0.8,
        1,
        {"batch_size": 64},
        saves=True,
    ),
    Job("log", "Each sample opens a log and appends to it", Logged, 8000, 0.8, 1, {"batch_size": 32}),
    Job("hugging_face", "A Hugging Face stream from memory", _hugging_face, 4000, 0.8, 1, {"batch_size": 16}),
    Job(
        "dataclasses",
        "A stream of dataclasses",
        lambda size: Made(size, lambda i: Row([i] * 128, i)),
        16_000,
        0.8,
        1,
        _LISTS,
    ),
    Job("constant", "A stream whose samples share a large tensor", _with_a_constant, 16_000, 0.8, 1, _LISTS),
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
        arguments=_LISTS,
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
        _rows,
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
    ours = (resilient_loader.StatefulDataLoader if job.saves else resilient_loader.DataLoader)(
        dataset, **job.arguments, **job.options
    )
    theirs = (StatefulDataLoader if job.saves else data.DataLoader)(dataset, **job.arguments)
    if apart(partial(_checksum, ours)) != apart(partial(_checksum, theirs)):
        raise RunFailed(f"{job.name} gave other batches than torch's")
    seconds: dict[Any, list[float]] = {ours: [], theirs: []}
    for number in range(rounds):
        for loader in (theirs, ours) if number % 2 else (ours, theirs):
            seconds[loader].append(_time(loader, job))
    return Spread.of(seconds[ours]), Spread.of(seconds[theirs]), Spread.of(np.divide(seconds[theirs], seconds[ours]))


def _checksum(loader: data.DataLoader[Any]) -> int:
    torch.manual_seed(0)
    running = 0
    for batch in loader:
        running = checksum_of(batch, running)
    return running


def _time(loader: Any, job: Job) -> float:
    start = time.perf_counter()
    for _ in range(job.epochs):
        for _ in loader:
            if job.saves:
                loader.state_dict()
    return (time.perf_counter() - start) / job.epochs
