"""The job that test_fewer_ranks.py launches twice: on three ranks, of which one is killed, and then on two."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DistributedSampler

from resilient_loader import StatefulDataLoader
from tests.support import faults
from tests.support.faults import Augmented
from tests.support.fitting import Model, fit

LENGTH, GLOBAL_BATCH = 48, 6


def sharded(ranks, rank):
    sampler = DistributedSampler(range(LENGTH), ranks, rank)
    return StatefulDataLoader(range(LENGTH), GLOBAL_BATCH // ranks, sampler=sampler, num_workers=1)


def report(name, value):
    Path(f"{name}-{dist.get_world_size()}-{dist.get_rank()}.json").write_text(json.dumps(value))


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return sorted(torch.cat(parts).tolist())


def with_lightning(ranks):
    """The batch size stays at 2, and Lightning inserts the sampler."""
    model, loader = (
        Model(".", [("batch", 0, 3)] if ranks == 3 else []),
        StatefulDataLoader(Augmented(length=LENGTH), 2, True),
    )
    resume = None if ranks == 3 else "batch-0-3.ckpt"
    fit(model, loader, devices=ranks, strategy="ddp", max_epochs=2, resume=resume)
    report("lightning", [batch[0] for batch, _ in model.seen])


def main():
    dist.init_process_group("gloo")
    ranks, rank = dist.get_world_size(), dist.get_rank()
    with_lightning(ranks)

    loader, steps = sharded(ranks, rank), []
    dcp.load({"loader": loader}, checkpoint_id="saved-on-1" if ranks == 3 else "saved-on-3")
    for epoch in 1, 2:
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            steps.append(gathered(batch))
            if ranks == 3 and len(steps) == 3:
                report("steps", steps)
                dcp.save({"loader": loader}, checkpoint_id="saved-on-3")
            if len(steps) == 4 and rank == 2:
                faults.kill()
    report("steps", steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
