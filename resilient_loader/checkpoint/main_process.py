"""Without workers, the script shares a dataset's generators and counters, and may set them at any time."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from resilient_loader.checkpoint.records import Checkpoint, EpochPosition
from resilient_loader.fetch.config import collect_user_objects
from resilient_loader.iterators.context import IteratorContext
from resilient_loader.resources.object_graph import ObjectGraph


def with_current_attributes(loader: DataLoader[Any], context: IteratorContext, latest: EpochPosition) -> EpochPosition:
    """The training step may have drawn from one of the generators since the latest batch."""
    if loader.num_workers:
        return latest
    saved = context.history.state_of(loader.dataset).attributes.save_between_batches()
    return latest._replace(workers=(latest.workers[0]._replace(attributes=saved),)) if saved else latest


def load_attributes(loader: DataLoader[Any], context: IteratorContext, checkpoint: Checkpoint) -> bool:
    """Between epochs, load them at once, so that the script's `set_epoch` or `seed` comes later, as it did before.

    Returns whether it has.
    """
    position = checkpoint.position
    if loader.num_workers or checkpoint.num_workers or position is None or not position.finished:
        return False
    if (saved := position.workers[0].attributes) is not None:
        attributes = context.history.state_of(loader.dataset).attributes
        attributes.begin(ObjectGraph(collect_user_objects(loader.dataset, loader.collate_fn, None, context.options)))
        attributes.load(saved)
        attributes.expect_new_seeds()
    return True


def without_attributes(checkpoint: Checkpoint) -> Checkpoint:
    assert checkpoint.position is not None
    workers = tuple(state._replace(attributes=None) for state in checkpoint.position.workers)
    return checkpoint._replace(position=checkpoint.position._replace(workers=workers))
