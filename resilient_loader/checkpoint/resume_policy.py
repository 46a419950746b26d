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
from resilient_loader.resources.edges import package_of

STREAM = "iterable"
_DATA_FIELDS = {"kind": "kind of dataset", "dataset_length": "dataset length", "drop_last": "drop_last"}


def rank_of(sampler_replay: SamplerReplay) -> int:
    rank = current_rank()
    if rank is not None:
        return rank
    return sampler_replay.attribute("rank") or 0


def world_size_of(sampler_replay: SamplerReplay) -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return sampler_replay.attribute("num_replicas") or int(os.environ.get("WORLD_SIZE") or 1)


def spec_of(loader: DataLoader[Any], sampler_replay: SamplerReplay) -> LoaderSpec:
    is_stream = isinstance(loader.dataset, IterableDataset)
    return LoaderSpec(
        kind=STREAM if is_stream else "map-style",
        dataset_length=length_of(loader.dataset),
        batch_size=loader.batch_size or sampler_replay.attribute("batch_size"),
        drop_last=bool(loader.drop_last),
        world_size=world_size_of(sampler_replay),
        sampler_length=None if is_stream or sampler_replay.is_adjustable else length_of(loader.sampler),
    )


def misfit(name: str, saved: object, here: object) -> str:
    return f"the state does not fit this loader: its {name} is {saved}, and here it is {here}"


def check_compatible(checkpoint: Checkpoint, loader: DataLoader[Any], spec: LoaderSpec, replay: SamplerReplay) -> None:
    """Another world size or batch size is left to `resharding`, and another rank to `peers`."""
    fields = dict(_DATA_FIELDS)
    if (checkpoint.spec.world_size, checkpoint.spec.batch_size) == (spec.world_size, spec.batch_size):
        fields["sampler_length"] = "sampler length"
    for field, name in fields.items():
        if (saved := getattr(checkpoint.spec, field)) != (here := getattr(spec, field)):
            raise ValueError(misfit(name, saved, here))
    try:
        for rng_states in _generator_states(checkpoint):
            replay.rngs.check(rng_states)
    except Exception as error:
        raise ValueError(f"the state is damaged, or is that of other generators: {error!r}") from error
    if spec.kind == STREAM and checkpoint.holds_stream_position and checkpoint.num_workers != loader.num_workers:
        raise ValueError(
            f"the state has num_workers={checkpoint.num_workers}, and this loader {loader.num_workers}. "
            "Each worker reads its own part of a stream, so the number must stay the same"
        )


def check_own_epochs(checkpoint: Checkpoint, loader: DataLoader[Any], replay: SamplerReplay) -> None:
    """A subclass may cut its epochs from one endless iterator, and would take a whole one from the saved place."""
    has_own_loop = package_of(type(loader).__iter__.__module__) not in ("resilient_loader", "torch")
    if not (has_own_loop and checkpoint.position) or checkpoint.spec.kind == STREAM or length_of(replay.sampler):
        return
    if (length := length_of(loader)) and (batches := checkpoint.position.batches % length):
        raise ValueError(
            f"{type(loader).__qualname__} counts its own epochs, over a sampler without a length. So it would not end "
            f"the saved one after the {length - batches} batches that are left. Save at an epoch's end, or use a plain "
            "loader with persistent_workers=True. If the job counts only steps, pass verify=False"
        )


def _generator_states(checkpoint: Checkpoint) -> Iterator[RngStates]:
    yield from (checkpoint.rngs, checkpoint.trace.at_iter)
    yield from filter(None, (checkpoint.rngs_before_prefetch, checkpoint.rngs_for_prefetcher))
    yield from (entry.rng_states for entry in checkpoint.trace.rng_entries)
    for state in checkpoint.position.workers if checkpoint.position else ():
        snapshots = filter(None, (state.epoch_start, state.older, state.previous, state.latest))
        jumps = state.progress.rng_jumps if state.progress else ()
        rngs = (state.rng, *(snapshot.point.rng for snapshot in snapshots), *(rng for _, _, rng in jumps))
        yield from map(global_states, filter(None, rngs))


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
