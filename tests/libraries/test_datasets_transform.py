"""A Hugging Face transform sees whole batches, under `concurrency` too."""

import pytest
from torch.utils import data

from resilient_loader import DataLoader
from tests.support.faults import run

datasets = pytest.importorskip("datasets")


def pad(batch):
    longest = max(map(len, batch["ids"]))
    return {"ids": [ids + [0] * (longest - len(ids)) for ids in batch["ids"]]}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("collate_fn", [None, list])
def test_a_transform_that_pads_each_batch_gives_torchs_batches(workers, collate_fn):
    rows = datasets.Dataset.from_dict({"ids": [[1] * (1 + index % 7) for index in range(50)]})
    args = {"batch_size": 4, "shuffle": True, "num_workers": workers, "collate_fn": collate_fn}
    dataset = data.Subset(rows.with_transform(pad), range(45))
    assert run(DataLoader(dataset, concurrency=4, **args)) == run(data.DataLoader(dataset, **args))
