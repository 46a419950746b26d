"""A `TensorDataset` is read with one gather, which must give what torch's loader does."""

import numpy as np
import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader
from resilient_loader.fetch.map_style import fetcher
from tests.support.resuming import rest_of, saved_after

WHOLE = data.TensorDataset(torch.arange(240.0).reshape(20, 3, 2, 2), torch.arange(20), torch.arange(20) % 2 == 0)


class Doubled(data.TensorDataset):
    def __getitem__(self, index):
        return 2 * self.tensors[0][index]


def described(loader):
    torch.manual_seed(0)
    return [(type(batch), [(it.tolist(), it.dtype, it.stride(), it.requires_grad) for it in batch]) for batch in loader]


@pytest.mark.parametrize(
    ("dataset", "arguments", "is_gathered"),
    [
        (WHOLE, {"shuffle": True}, True),
        (data.Subset(data.Subset(WHOLE, np.arange(3, 20)), [7, 7, 0, -1, 5]), {}, True),
        (data.Subset(WHOLE, torch.tensor([4, 2, 9])), {"num_workers": 1}, None),
        (WHOLE, {"sampler": [0, -1, -20]}, False),
        (WHOLE, {"sampler": [torch.tensor([1]), torch.tensor([2])]}, False),
        (WHOLE, {"collate_fn": lambda samples: samples[0]}, False),
        (Doubled(*WHOLE.tensors), {}, False),
        (data.TensorDataset(WHOLE.tensors[0].to(memory_format=torch.channels_last)), {}, False),
        (data.TensorDataset(torch.ones(8, 2, requires_grad=True)), {}, False),
    ],
)
def test_batches_are_torchs(dataset, arguments, is_gathered, monkeypatch):
    results, gather = [], fetcher.gather
    monkeypatch.setattr(fetcher, "gather", lambda *args: results.append(gather(*args)) or results[-1])
    assert described(DataLoader(dataset, 4, **arguments)) == described(data.DataLoader(dataset, 4, **arguments))
    assert is_gathered in (None, any(results))


def test_a_patch_of_torchs_class_is_called(monkeypatch):
    monkeypatch.setattr(data.TensorDataset, "__getitem__", lambda self, index: -index)
    assert next(iter(DataLoader(WHOLE, 3))).tolist() == [0, -1, -2]


def test_a_bad_index_is_that_samples_error():
    loader = DataLoader(WHOLE, 3, sampler=[1, 99, 2], on_error="skip")
    assert next(iter(loader))[1].tolist() == [1, 2] and loader.stats.failures[0].index == 99


@pytest.mark.parametrize("workers", [0, 1])
def test_it_resumes(workers):
    def loader():
        return StatefulDataLoader(WHOLE, 3, num_workers=workers)

    head, state = saved_after(loader(), 2)
    assert head + rest_of(loader(), state) == saved_after(loader(), 7)[0]
