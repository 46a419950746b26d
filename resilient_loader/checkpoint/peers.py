"""Decide whether a checkpoint is this rank's own, even if another rank saved it.

Under tensor or pipeline parallelism several ranks read the same data. One of these peers saves, and all load its state
as their own. A rank that reads other data must not: it would get the saver's samples, or its random numbers.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from resilient_loader.checkpoint.records import NO_RANK, Checkpoint, FirstBatch
from resilient_loader.checkpoint.resume_policy import STREAM, rank_of, world_size_of
from resilient_loader.checkpoint.rng_registry import RngStates, changed
from resilient_loader.checkpoint.sampler_replay import SamplerReplay
from resilient_loader.checkpoint.takeover.tracker import Takeover
from resilient_loader.checkpoint.tracker import EpochTracker
from resilient_loader.iterators.context import IteratorContext, LoaderHistory
from resilient_loader.iterators.factory import make_iterator
from resilient_loader.options import Options
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.resources.object_graph import ObjectGraph


def expect_first_batch(loader: DataLoader[Any], sampler_replay: SamplerReplay) -> FirstBatch | None:
    """Before the first `iter()`: the record for the tracker to complete, if the loader may have peers that need it."""
    if world_size_of(sampler_replay) == 1 or sampler_replay.shard:
        return None
    return FirstBatch(sampler_replay.rngs.read())


def with_first_batch(takeover: Takeover, loader: DataLoader[Any], sampler_replay: SamplerReplay) -> Takeover:
    """A stream that goes on from a state of torchdata's never gives its first batch, so that is read now."""
    first_batch = expect_first_batch(loader, sampler_replay)
    if first_batch and any(state.saved for state in takeover.workers):
        first_batch = _read_first_batch(first_batch, loader, sampler_replay)
    return takeover._replace(first_batch=first_batch)


def assign_rank(
    checkpoint: Checkpoint,
    loader: DataLoader[Any],
    sampler_replay: SamplerReplay,
    own: FirstBatch | None,
    *,
    sent_to_all: bool,
) -> Checkpoint:
    """The checkpoint under this rank's number if it is of this rank's data, and otherwise under another.

    `own` is how this rank's stream began, if that is known. `sent_to_all` says that a framework gives this one state to
    every rank, whatever they read. Raises ValueError for the state of another stream.
    """
    rank, shard = rank_of(sampler_replay), sampler_replay.shard
    if checkpoint.rank == NO_RANK:
        return checkpoint
    if checkpoint.shard and shard:
        is_own = checkpoint.shard == shard
    elif checkpoint.rank == rank:
        is_own = True
    elif checkpoint.spec.kind == STREAM:
        if checkpoint.first_batch and checkpoint.first_batch.checksum is None:  # Nothing has been read yet.
            checkpoint = checkpoint._replace(position=None)
        is_own = checkpoint.holds_stream_position
        if is_own and (sent_to_all or not _reads_same_stream(checkpoint, own, loader, sampler_replay)):
            raise ValueError(
                f"the state is rank {checkpoint.rank}'s, and this is rank {rank}. Each rank that reads its own part of "
                "a stream must save and load its own state. Ranks can share one only if their streams begin with the "
                "same batch as the saved job's did, and not under Lightning"
            )
    else:
        is_own = not sent_to_all and _draws_same_order(checkpoint, loader, sampler_replay)
        if is_own:
            checkpoint = checkpoint._replace(rngs=_seeded_alike(checkpoint, sampler_replay))
    if is_own == (checkpoint.rank == rank):
        return checkpoint
    return checkpoint._replace(rank=rank if is_own else NO_RANK)


def _draws_same_order(checkpoint: Checkpoint, loader: DataLoader[Any], sampler_replay: SamplerReplay) -> bool:
    """Whether the order is torch's own, and this rank was seeded as the saver was."""
    rngs, position = sampler_replay.rngs, checkpoint.position
    return (
        type(sampler_replay.layers[-1]) in (SequentialSampler, RandomSampler)
        and sampler_replay.layers[-1] is loader.sampler
        and rngs.with_same_seed(checkpoint.rngs).keys() == rngs.read_torch().keys()
        # Any of these may set the ranks apart, and nothing shows whether it does.
        and not (loader.num_workers and loader.worker_init_fn)
        and not (
            position
            and any(state.saved or state.carried.generators or state.carried.values for state in position.workers)
        )
    )


def _seeded_alike(checkpoint: Checkpoint, sampler_replay: SamplerReplay) -> RngStates:
    """The saved states of torch's generators, and of those others that stand where the saver's did at its start."""
    at_start = checkpoint.first_batch.rng_states if checkpoint.first_batch else {}
    differing = changed(sampler_replay.rngs.read(), at_start).keys() - sampler_replay.rngs.read_torch().keys()
    return {name: rng_state for name, rng_state in checkpoint.rngs.items() if name not in differing}


def _reads_same_stream(
    checkpoint: Checkpoint, own: FirstBatch | None, loader: DataLoader[Any], sampler_replay: SamplerReplay
) -> bool:
    """This is judged without the saved state: a stream that loads it may take the saver's part with it."""
    if (saved := checkpoint.first_batch) is None or checkpoint.position is None:
        return False
    if own and own.checksum is not None and own.worker == saved.worker:
        return own.checksum == saved.checksum
    # The script may have called `set_epoch` already, and then the stream begins as the saved epoch did.
    progress = checkpoint.position.workers[saved.worker].progress
    known = {saved.checksum, progress.signature} if progress and progress.batches else {saved.checksum}
    return _read_first_batch(saved, loader, sampler_replay).checksum in known


def _read_first_batch(like: FirstBatch, loader: DataLoader[Any], sampler_replay: SamplerReplay) -> FirstBatch:
    """Begin an epoch on the side, and end it after the first batch of the worker that `like` names."""
    tracker = EpochTracker(loader, sampler_replay, None, same_rank=False, snapshot_every=1)
    before = Snapshot(Places.of(ObjectGraph({"dataset": loader.dataset}), deep=not loader.num_workers))
    try:
        with sampler_replay.rngs.preserved():
            sampler_replay.rngs.set(sampler_replay.rngs.with_same_seed(like.rng_states))
            for _ in make_iterator(
                loader, IteratorContext(replace(Options.of(loader), sync_ranks=False), LoaderHistory(), tracker)
            ):
                progress = tracker.history[-1].workers[like.worker].progress
                if progress and progress.batches:
                    return like._replace(checksum=progress.signature)
                if progress and progress.ended:
                    break
    finally:
        before.restore()
    return like._replace(checksum=0)
