"""Notice a state that has been edited or damaged. Each function here raises ValueError for one.

From format 2 on, a body has a seal, which any change to the loader's own values breaks. For format 1, all that can be
checked is whether those values agree with each other.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from xxhash import xxh3_64_hexdigest

from resilient_loader.checkpoint.records import Checkpoint
from resilient_loader.resources.edges import SCALARS

# The dataset's and the sampler's own states are not sealed: storage may change their types, as JSON does a tuple's.
_USERS_KEYS = frozenset({"saved", "saved_before", "sampler"})


MAX_DEPTH = 100
_MAX_REPEATED = 2_000_000  # items and characters, by which shared parts may make a state larger when it is written out
_CONTAINERS = (Mapping, list, tuple, set, frozenset)


def check_shape(state: object) -> None:
    """This reads each part once, so it is quick for a state that every later step would read for ever."""
    measures: dict[int, tuple[int, int] | None] = {}  # each part's size and depth, or None while it is being read
    kept, repeated = [], 0

    def measure(part: Any, depth: int) -> tuple[int, int]:
        nonlocal repeated
        if id(part) not in measures and depth <= MAX_DEPTH:
            kept.append(part)
            measures[id(part)] = None
            inner = [measure(item, depth + 1) for item in _large_items(part)]
            measures[id(part)] = len(part) + sum(size for size, _ in inner), 1 + max((it for _, it in inner), default=0)
        elif known := measures.get(id(part)):
            repeated += known[0]
        elif id(part) in measures:
            raise ValueError("the state is cyclic")
        if (found := measures.get(id(part))) is None or depth + found[1] > MAX_DEPTH + 1:
            raise ValueError(f"the state is nested more than {MAX_DEPTH} levels deep")
        if repeated > _MAX_REPEATED:
            raise ValueError(f"the state is built of shared parts, which repeat over {_MAX_REPEATED:,} items")
        return found

    if isinstance(state, _CONTAINERS):
        measure(state, 1)


def _large_items(part: Any) -> Iterable[Any]:
    items = () if isinstance(part, str | bytes) else [*part, *part.values()] if isinstance(part, Mapping) else part
    return (it for it in items if isinstance(it, _CONTAINERS) or (isinstance(it, str | bytes) and len(it) > 1 << 16))


def sealed(body: dict[str, Any]) -> dict[str, Any]:
    return {**body, "seal": _seal_of(body)}


def check_seal(body: dict[str, Any]) -> None:
    if body["seal"] != _seal_of({key: value for key, value in body.items() if key != "seal"}):
        raise ValueError("it does not match its checksum")


def check_consistent(checkpoint: Checkpoint, *, is_stream: bool) -> None:
    if (position := checkpoint.position) is None:
        return
    workers, taken = max(checkpoint.num_workers, 1), position.sampler_position.taken
    if len(position.workers) != workers and (position.workers or not position.finished or not checkpoint.num_workers):
        raise ValueError(f"it has {len(position.workers)} of {workers} workers")
    if position.next_worker >= workers:
        raise ValueError("its next worker does not exist")
    if any(state.progress and not state.epoch_start and not state.progress.ended for state in position.workers):
        raise ValueError("it lacks the start of a stream")
    if not is_stream and (
        position.batches != taken + len(position.delivered_out_of_order) or taken > checkpoint.trace.asked
    ):
        raise ValueError("its counts of batches disagree")


def _seal_of(body: dict[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(_own_part(body), sort_keys=True, default=repr).encode())


def _own_part(data: Any) -> Any:
    if isinstance(data, dict):
        return {
            key: value is None if key in _USERS_KEYS else value if type(value) in SCALARS else _own_part(value)
            for key, value in data.items()
        }
    if isinstance(data, (list, tuple)) and data and isinstance(data[0], dict):
        return list(map(_own_part, data))
    return data
