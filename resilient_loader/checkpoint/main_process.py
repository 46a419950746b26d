"""Without workers, the script shares a dataset's generators and values, and may set them at any time."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from resilient_loader.checkpoint.records import Checkpoint, EpochPosition
from resilient_loader.fetch.config import collect_user_objects
from resilient_loader.iterators.context import IteratorContext
from resilient_loader.iterators.single_process import restore_at_once
from resilient_loader.recovery.change_kinds import How
from resilient_loader.recovery.holdings import Holdings
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.transport.worker_state import Carried, WorkerState


def with_current_values(loader: DataLoader[Any], context: IteratorContext, latest: EpochPosition) -> EpochPosition:
    """The training step may have drawn from one of the generators since the latest batch."""
    if loader.num_workers or context.history.state_of(loader.dataset).is_fetching or latest.workers[0].is_behind:
        return latest
    carried = _current(_holdings_of(loader, context), latest.workers[0].carried)
    return latest._replace(workers=(latest.workers[0]._replace(carried=carried),))


def load_at_once(loader: DataLoader[Any], context: IteratorContext, checkpoint: Checkpoint) -> bool:
    """Between epochs, load them now, so that the script's `set_epoch` or `seed` comes later, as it did before.

    Returns whether it has.
    """
    position = checkpoint.position
    if loader.num_workers or checkpoint.num_workers or position is None or not position.finished:
        return False
    state, holdings = position.workers[0], _holdings_of(loader, context)
    if (state.last and (state.carried.changed or state.is_behind)) or _has_objects_to_build(state, context):
        restore_at_once(loader, context, state)
    else:
        holdings.load(state.carried)
        holdings.adopt(state.carried)
        holdings.end(follows_script=True)
    return True


def as_loaded(loader: DataLoader[Any], context: IteratorContext, checkpoint: Checkpoint) -> Checkpoint:
    """After `load_at_once`: the checkpoint with the dataset as it is now, and with what is yet to be built."""
    assert checkpoint.position is not None
    state = checkpoint.position.workers[0]
    carried = _current(_holdings_of(loader, context), state.carried)
    if _has_objects_to_build(state, context):
        state = WorkerState(state.rng, noise=state.noise)
    first_uses = tuple(record for record in state.first_uses if not record.batches)
    state = state._replace(carried=carried, last=None, first_uses=first_uses, is_behind=False)
    return checkpoint._replace(position=checkpoint.position._replace(workers=(state,)))


def _has_objects_to_build(state: WorkerState, context: IteratorContext) -> bool:
    """Whether it is that of a stream with no state of its own, whose epochs have left more than plain values."""
    is_stateless = state.progress is not None and state.latest is None and context.options.stream_recovery == "exact"
    return is_stateless and any(how & How.UNCARRIED for how in state.carried.changed.values())


def _current(holdings: Holdings, earlier: Carried) -> Carried:
    """A generator that is built on first use may not exist yet."""
    if not (earlier.generators or earlier.values):
        return earlier
    with holdings.looked_at():
        carried = holdings.save()
    return carried._replace(generators={**earlier.generators, **carried.generators}, changed=earlier.changed)


def _holdings_of(loader: DataLoader[Any], context: IteratorContext) -> Holdings:
    holdings = context.history.state_of(loader.dataset).holdings
    user_objects = collect_user_objects(loader.dataset, loader.collate_fn, None, context.options)
    holdings.walk = lambda: ObjectGraph(user_objects)
    return holdings
