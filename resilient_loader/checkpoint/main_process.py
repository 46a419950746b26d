"""Without workers, the script shares a dataset's generators and counters, and may set them at any time."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from resilient_loader.checkpoint.records import Checkpoint, EpochPosition
from resilient_loader.compat import torch_internals
from resilient_loader.errors import describe
from resilient_loader.fetch.config import collect_user_objects
from resilient_loader.fetch.map_style.carry_check import restore_kept_draws
from resilient_loader.fetch.state.attribute_state import AttributeState
from resilient_loader.iterators.context import IteratorContext
from resilient_loader.reporting import log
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
        _restore_kept_draws(loader, attributes)
        attributes.expect_new_seeds()
    return True


def _restore_kept_draws(loader: DataLoader[Any], attributes: AttributeState) -> None:
    def fetch(item: Any) -> object:
        batched = loader.batch_sampler is not None
        return torch_internals.stock_fetch(loader.dataset, loader.collate_fn, is_stream=False, batched=batched)(item)

    try:
        restore_kept_draws(attributes, fetch)
    except Exception as error:  # The script may have yet to set the dataset up.
        log(f"what the dataset draws on first use may differ after this resume: a fetch raised {describe(error)}")


def without_attributes(checkpoint: Checkpoint) -> Checkpoint:
    assert checkpoint.position is not None
    workers = tuple(state._replace(attributes=None) for state in checkpoint.position.workers)
    return checkpoint._replace(position=checkpoint.position._replace(workers=workers))
