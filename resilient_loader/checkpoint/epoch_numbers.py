"""Tell whether the script has asked, by `set_epoch`, for a later epoch than the one that was saved."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from resilient_loader.checkpoint.records import Checkpoint
from resilient_loader.checkpoint.rng_registry import RngStates, epochs_in
from resilient_loader.checkpoint.sampler_replay import SamplerReplay
from resilient_loader.recovery.dataset_state import is_stateful
from resilient_loader.resources.edges import attributes_of

_MOST_OWNERS = 8


def numbers_of(dataset: Any, replay: SamplerReplay) -> dict[str, int]:
    """The integers, by path, in which some object's `set_epoch` may keep its number."""
    samplers = (("sampler." * depth, layer) for depth, layer in enumerate(replay.layers, start=1))
    numbers: dict[str, int] = {}
    for path, owner in (*itertools.islice(_datasets(dataset, "dataset."), _MOST_OWNERS), *samplers):
        if hasattr(type(owner), "set_epoch"):
            members = {**attributes_of(owner), "epoch": getattr(owner, "epoch", None)}  # That may be a property.
            numbers |= {path + name: it for name, it in members.items() if type(it) is int}
    return numbers


def _datasets(dataset: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, dataset
    for name, member in list(attributes_of(dataset).items()):
        member = member[0] if isinstance(dataset, ConcatDataset) and name == "datasets" else member
        if hasattr(type(member), "set_epoch") or issubclass(type(member), Subset | ConcatDataset):
            yield from _datasets(member, f"{path}{name}.")


def begins_a_later_epoch(
    checkpoint: Checkpoint,
    dataset: Any,
    replay: SamplerReplay,
    numbers_at_load: Mapping[str, int],
    rngs_at_load: RngStates,
) -> bool:
    """An `epoch` counts whenever it was set. Any other number, or a new seed, counts if it was set since the load."""
    trace, rngs = checkpoint.trace, replay.rngs.read()
    of_pass = trace.at_iter | (trace.rng_entries[0].rng_states if trace.rng_entries else {})
    of_pass = trace.remainder.rng_states if trace.remainder else of_pass
    saved, has_own_state = {**checkpoint.epoch_numbers, **epochs_in(of_pass)}, any(map(is_stateful, replay.layers))
    for path, number in numbers_of(dataset, replay).items():
        # The script may have loaded a sampler that counts its own epochs.
        is_loaded = has_own_state and number == checkpoint.rngs.get(path)
        is_set = number != numbers_at_load.get(path) or (path.endswith(".epoch") and not is_loaded)
        if is_set and number > saved.get(path, number):
            return True
    seeds_itself = not epochs_in(rngs) and any(hasattr(type(layer), "set_epoch") for layer in replay.layers)
    own = (name for name in of_pass if name.startswith("sampler.") and name in rngs)
    return seeds_itself and any(of_pass[name] != rngs[name] != rngs_at_load.get(name) for name in own)
