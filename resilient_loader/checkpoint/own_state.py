"""Bring back what a dataset or a sampler keeps for itself, or refuse. None of it is dropped unless that is checked."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Subset, SubsetRandomSampler
from xxhash import xxh3_64_intdigest

from resilient_loader import random_state
from resilient_loader.checkpoint.records import Checkpoint
from resilient_loader.checkpoint.resume_policy import STREAM
from resilient_loader.checkpoint.sampler_replay import SamplerReplay
from resilient_loader.checkpoint.sampler_values import Moved
from resilient_loader.errors import StateWouldBeLost
from resilient_loader.recovery.change_kinds import How, pattern_of
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.transport.worker_state import Carried, Record, WorkerState

_OR_VOUCH = "To go on without it, pass verify=False"


def load_sampler_values(checkpoint: Checkpoint, replay: SamplerReplay) -> None:
    """In mid-epoch, those from the start of the pass, which is then replayed. Otherwise the latest."""
    if not (checkpoint.sampler_values and checkpoint.position and (values := replay.values)):
        return
    at_start, now = checkpoint.sampler_values
    if not checkpoint.between_epochs:
        moved = values.find_moved(now, checkpoint.trace.asked, replay.rngs) if at_start.values else Moved()
        values.load(at_start, moved, is_in_pass=True)
        return
    moved = values.find_moved(now, checkpoint.trace.asked, replay.rngs)
    if (
        moved.has_more and checkpoint.trace.remainder is None
    ):  # The last pass makes that again, or shows that it cannot.
        values.load(at_start, moved, is_in_pass=True)
        replay.reopen(checkpoint.trace, checkpoint.position.sampler_position)
    values.load(now, moved, is_in_pass=False)


def refuse_to_drop(saved: Checkpoint, replay: SamplerReplay, why: str, *, keeps_sampler: bool) -> None:
    """For a state whose workers are not this loader's, because of `why`."""
    workers = saved.position.workers if saved.position and saved.spec.kind != STREAM else ()
    if any(state.saved or (_moving(state.carried) and not state.last) for state in workers):
        raise StateWouldBeLost(
            f"the state is from {why}, so the dataset's own state cannot be restored. Resume as the job was, with each "
            f"rank's own state. {_OR_VOUCH}"
        )
    if not keeps_sampler and replay.values and saved.sampler_values:
        carried = saved.sampler_values[saved.between_epochs]
        if carried.values and replay.values.changes_order(carried, saved.trace.asked, replay.rngs):
            raise StateWouldBeLost(
                f"the state is from {why}, so the sampler's own place cannot be restored. {_OR_VOUCH}"
            )


def checked_start(workers: Sequence[WorkerState], seed: int) -> WorkerState:
    """For the first of some other workers: it has to give a saved one's last batch without that one's values."""
    state = next((state for state in workers if state.last and not state.saved and _moving(state.carried)), None)
    if state is None or state.last is None:
        return WorkerState()
    lost = set(map(pattern_of, state.carried.values)).intersection(_moving(state.carried))
    carried = Carried(changed={**state.carried.changed, **dict.fromkeys(lost, int(How.UNCARRIED | How.REPEATEDLY))})

    def without_values(record: Record) -> Record:
        start = record.start._replace(carried=record.start.carried._replace(values={}, changed=carried.changed))
        return record._replace(start=start, first_changed=tuple(it for it in record.first_changed if it not in lost))

    first_uses = tuple(it for it in map(without_values, state.first_uses) if it.first_changed)
    return WorkerState(random_state.seeded(seed), None, carried, state.noise, without_values(state.last), first_uses)


def _moving(carried: Carried) -> list[str]:
    return [pattern for pattern, how in carried.changed.items() if how & (How.REPEATEDLY | How.ALTERED | How.USED_UP)]


def subsets_of(dataset: Any, replay: SamplerReplay) -> dict[str, tuple[int, ...]]:
    """Checksums of the indices of each `Subset`, as `random_split` makes them."""
    owners = {node.path: node.obj for node in ObjectGraph({"dataset": dataset}).instances(Subset) if not node.is_global}
    if type(replay.layers[-1]) is SubsetRandomSampler:
        owners["sampler"] = replay.layers[-1]
    checksums: dict[str, tuple[int, ...]] = {}
    for path, owner in owners.items():
        with contextlib.suppress(AttributeError, OverflowError, RuntimeError, TypeError, ValueError):  # They are keys.
            indices = np.ascontiguousarray(owner.indices, np.int64)
            checksums[path] = tuple(xxh3_64_intdigest(it.data) >> 11 for it in (np.sort(indices), indices))
    return checksums


def check_subsets(checkpoint: Checkpoint, at_load: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Between epochs, their order does not matter, and the script may draw new ones after the load."""
    compared = 1 if checkpoint.between_epochs else 2
    for path, here in now.items():
        is_drawn_anew = checkpoint.between_epochs and here != at_load.get(path)
        if not is_drawn_anew and checkpoint.subsets.get(path, here)[:compared] != here[:compared]:
            raise StateWouldBeLost(
                f"{path} has other indices than in the saved job, so this job could train on its validation samples. "
                "Give random_split a generator with a fixed seed. If the change is meant, pass verify=False"
            )
