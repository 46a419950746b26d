"""Decide whether a loader may resume from a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import torch.distributed
from torch.utils.data import DataLoader, IterableDataset

from resilient_loader.checkpoint.records import Checkpoint, LoaderSpec
from resilient_loader.checkpoint.rng_registry import RngStates, global_states
from resilient_loader.checkpoint.sampler_replay import SamplerReplay
from resilient_loader.reporting import current_rank

STREAM = "iterable"
_FIELD_LABELS = LoaderSpec._make(
    ("kind of dataset", "dataset length", "batch size", "drop_last", "world size", "sampler length")
)


def rank_of(sampler_replay: SamplerReplay) -> int:
    rank = current_rank()
    if rank is not None:
        return rank
    return sampler_replay.attribute("rank") or 0


def spec_of(loader: DataLoader[Any], sampler_replay: SamplerReplay) -> LoaderSpec:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        world_size = torch.distributed.get_world_size()
    else:
        world_size = sampler_replay.attribute("num_replicas") or int(os.environ.get("WORLD_SIZE") or 1)
    is_stream = isinstance(loader.dataset, IterableDataset)
    return LoaderSpec(
        kind=STREAM if is_stream else "map-style",
        dataset_length=_length(loader.dataset),
        batch_size=loader.batch_size or sampler_replay.attribute("batch_size"),
        drop_last=bool(loader.drop_last),
        world_size=world_size,
        sampler_length=None if is_stream or sampler_replay.is_adjustable else _length(loader.sampler),
    )


def check_compatible(checkpoint: Checkpoint, loader: DataLoader[Any], sampler_replay: SamplerReplay) -> None:
    for name, saved, here in zip(_FIELD_LABELS, checkpoint.spec, spec_of(loader, sampler_replay), strict=True):
        if saved != here:
            raise ValueError(f"the state does not fit this loader: its {name} is {saved}, and here it is {here}")
    try:
        for rng_states in _generator_states(checkpoint):
            sampler_replay.rngs.check(rng_states)
    except Exception as error:
        raise ValueError(f"the state is damaged, or is that of other generators: {error!r}") from error
    position, rank = checkpoint.position, rank_of(sampler_replay)
    if checkpoint.spec.kind != STREAM or position is None:
        return
    if position.finished and not any(state.latest for state in position.workers):
        return  # the stream has no state that the next epoch depends on
    if checkpoint.rank != rank:
        raise ValueError(
            f"the state is rank {checkpoint.rank}'s, and this is rank {rank}. "
            "Each rank reads its own part of a stream, so each must save and load its own state"
        )
    if checkpoint.num_workers != loader.num_workers:
        raise ValueError(
            f"the state has num_workers={checkpoint.num_workers}, and this loader {loader.num_workers}. "
            "Each worker reads its own part of a stream, so the number must stay the same"
        )


def _generator_states(checkpoint: Checkpoint) -> Iterator[RngStates]:
    yield from (checkpoint.rngs, checkpoint.rngs_before_prefetch or {}, checkpoint.trace.at_iter)
    yield from (entry.rng_states for entry in checkpoint.trace.rng_entries)
    for state in checkpoint.position.workers if checkpoint.position else ():
        snapshots = filter(None, (state.epoch_start, state.older, state.previous, state.latest))
        jumps = state.progress.rng_jumps if state.progress else ()
        rngs = (state.rng, *(snapshot.rng for snapshot in snapshots), *(rng for _, _, rng in jumps))
        yield from map(global_states, filter(None, rngs))


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
