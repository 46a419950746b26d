"""A change between epochs that persistent workers never see gets one warning, and one that they do see gets none."""

import functools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, Subset

from resilient_loader import DataLoader


class Shifted(Dataset):
    def __init__(self, transform=int):
        self.epoch, self.transform, self.order = 0, transform, list(range(100))
        self.array, self.tensor = np.arange(100), torch.arange(100)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(self.order[index] + self.array[index] + self.tensor[index] + self._shift)

    @property
    def _shift(self):
        return self.epoch + getattr(self, "extra", 0)


class Scale:
    factor = 1

    def __call__(self, value):
        return int(value) * self.factor


class Compose:
    def __init__(self, *steps):
        self.steps = list(steps)

    def __call__(self, value):
        return functools.reduce(lambda value, step: step(value), self.steps, value)


class ShiftedStream(IterableDataset):
    epoch = 0

    def __iter__(self):
        yield self.epoch


class Shared(Dataset):
    def __init__(self):
        self.value, self.tensor = multiprocessing.Value("i", 0), torch.tensor(0).share_memory_()
        self.view = torch.zeros(2).share_memory_().numpy()
        self.last_set = 0  # No sample reads it.

    def set_epoch(self, epoch):
        self.last_set = self.value.value = self.view[0] = epoch
        self.tensor.fill_(epoch)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.value.value + int(self.tensor) + int(self.view[0])


class Caching(Dataset):
    def __init__(self):
        self.cache, self.log, self.calls, self.table, self.missing = {}, [], 0, None, float("nan")

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.calls += 1
        self.log.append(self.missing)
        if index not in self.cache:
            self.cache[index] = self._load()[index]
        return self.cache[index]

    def _load(self):
        self.table = self.table or [1, 2, 3, 4]
        return self.table


def epochs(dataset, change, persistent=True):
    """The samples of three epochs, with `change(dataset, epoch)` before the later ones."""
    loader = DataLoader(dataset, None, num_workers=1, persistent_workers=persistent)
    seen = [list(loader)]
    for epoch in 1, 2:
        change(dataset, epoch)
        seen.append(list(loader))
    return seen


MISSED = {
    "dataset.epoch": (Shifted, Shifted.set_epoch),
    "dataset.extra": (Shifted, lambda data, n: setattr(data, "extra", n)),
    "dataset.dataset.epoch": (lambda: Subset(Shifted(), [1, 2]), lambda data, n: data.dataset.set_epoch(n)),
    "dataset.datasets[1].epoch": (lambda: Shifted() + Shifted(), lambda data, n: data.datasets[1].set_epoch(n)),
    "dataset.transform.steps[1].factor": (
        lambda: Shifted(Compose(int, Scale())),
        lambda data, n: setattr(data.transform.steps[1], "factor", n + 1),
    ),
    "dataset.transform ": (lambda: Shifted(lambda x: int(x)), lambda data, n: setattr(data, "transform", Scale())),
    "dataset.order": (Shifted, lambda data, n: random.Random(n).shuffle(data.order)),
    "dataset.array": (Shifted, lambda data, n: np.random.default_rng(n).shuffle(data.array)),
    "dataset.tensor": (Shifted, lambda data, n: data.tensor.add_(n)),
    "dataset.epoch ": (ShiftedStream, lambda data, n: setattr(data, "epoch", n)),
}


@pytest.mark.parametrize("path", MISSED)
def test_a_change_that_the_workers_miss_is_named_once(path, caplog):
    make, change = MISSED[path]
    first, *later = epochs(make(), change)
    assert later == [first, first]
    [record] = caplog.records
    assert record.levelname == "WARNING" and record.message.startswith(path)
    assert "persistent_workers=False" in record.message


@pytest.mark.parametrize(("make", "persistent"), [(Shared, True), (Shifted, False)])
def test_a_change_that_the_workers_see_is_no_alarm(make, persistent, caplog):
    first, second, third = epochs(make(), make.set_epoch, persistent)
    assert first != second != third and not caplog.records


def test_reading_a_sample_in_the_main_process_is_no_alarm(caplog):
    epochs(Caching(), lambda data, epoch: data[epoch])
    assert not caplog.records


def test_an_equal_value_is_no_alarm(caplog):
    epochs(Shifted(Scale()), lambda data, epoch: data.__init__(Scale()))
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_hugging_faces_set_epoch_is_no_alarm(sharded, caplog):
    stream = pytest.importorskip("datasets").Dataset.from_dict({"x": list(range(32))}).to_iterable_dataset(4).shuffle(0)
    if sharded:
        stream = pytest.importorskip("accelerate.data_loader").IterableDatasetShard(stream)
    first, second, _ = epochs(stream, lambda data, epoch: data.set_epoch(epoch))
    assert first != second and not [record for record in caplog.records if record.name == "resilient_loader"]
