"""tensordict sends a memory map without a name as its descriptor."""

import torch
from tensordict import TensorDict

from resilient_loader import DataLoader
from tests.support.faults import Faults, Indexed, kill, wait_for


def stack(rows):
    return torch.stack(rows).memmap()


def test_memory_mapped_batches_open_after_their_worker_is_replaced(tmp_path):
    faults = Faults(tmp_path, {4: kill})
    dataset = Indexed(8, lambda index: faults(index) or TensorDict({"x": torch.full((3,), index)}))
    loader = DataLoader(dataset, 2, num_workers=1, prefetch_factor=3, collate_fn=stack)
    batches = iter(loader)
    wait_for(lambda: loader.stats.restarts)
    assert torch.cat([batch["x"] for batch in batches]).tolist() == [[index] * 3 for index in range(8)]
