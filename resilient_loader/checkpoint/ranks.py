"""What the ranks tell each other of their states, through the process group's store. None of it is a collective."""

from __future__ import annotations

import functools
import io
import json
import pickle
import time
from collections import Counter
from typing import Any

import torch.distributed

from resilient_loader.checkpoint.records import Checkpoint, EpochPosition
from resilient_loader.checkpoint.rng_registry import epochs_in
from resilient_loader.compat.torch_internals import default_store
from resilient_loader.errors import StateWouldBeLost
from resilient_loader.recovery.dataset_state import dump_state
from resilient_loader.reporting import log

_GATHER_SECONDS = 60.0
_PIECE_BYTES = 4 << 20  # A store refuses large values.

_loads = Counter[str]()


def compare_steps(checkpoint: Checkpoint) -> None:
    """The first rank that loads a state of this data says where it is, and each later one must be there too.

    Loaders that are cycled agree only in their totals, and one that a rank has peeked into only in the epoch's count.
    """
    if (store := default_store()) is None:
        return
    position = checkpoint.position or EpochPosition(0, 0, ())
    spec, epochs = checkpoint.spec, sorted(epochs_in(checkpoint.rngs).values())
    _loads[data := f"{spec.kind}/{spec.dataset_length}"] += 1
    batches = None if position.finished else position.batches
    own = [
        torch.distributed.get_rank(),
        spec.world_size,
        checkpoint.earlier.batches + position.batches,
        batches,
        epochs,
    ]
    key = f"resilient_loader/load/{data}/{_loads[data]}"
    rank, world_size, total, *place = json.loads(store.compare_set(key, "", json.dumps(own)))
    has_totals = checkpoint.earlier.epochs > 0 or not epochs  # Earlier formats count from the epoch's start.
    if world_size != spec.world_size or not (
        (total == own[2] and (has_totals or place[1] == epochs)) or place == own[3:]
    ):
        raise StateWouldBeLost(
            f"the ranks' states are not from one step: this one has delivered {own[2]} batches in a job of "
            f"{spec.world_size} ranks, and rank {rank}'s {total} in one of {world_size}. A file may be left from an "
            "earlier job: load rank 0's on every rank. If the ranks do not go in step, pass verify=False"
        )


def gather(state: dict[str, Any], name: str) -> dict[str, Any]:
    """On rank 0, the states of all ranks. Each must call this with the same `name`, and only rank 0 waits."""
    if (store := default_store()) is None:
        return state
    prefix = f"resilient_loader/save/{name}"
    if rank := torch.distributed.get_rank():
        pieces = list(iter(functools.partial(io.BytesIO(dump_state(state)).read, _PIECE_BYTES), b""))
        for number, piece in enumerate(pieces):
            store.set(f"{prefix}/{rank}/{number}", piece)
        store.set(f"{prefix}/{rank}", str(len(pieces)))
        return state
    others, deadline = (
        [f"{prefix}/{rank}" for rank in range(1, torch.distributed.get_world_size())],
        time.monotonic() + _GATHER_SECONDS,
    )
    while not store.check(others):
        if time.monotonic() > deadline:
            log("the other ranks are not saving, so this checkpoint has only rank 0's place in the data")
            return state
        time.sleep(0.002)
    for other in others:
        keys = [f"{other}/{number}" for number in range(int(store.get(other)))]
        state |= pickle.loads(b"".join(map(store.get, keys)))
        for key in (other, *keys):
            store.delete_key(key)
    return state
