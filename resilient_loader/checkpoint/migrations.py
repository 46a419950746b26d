"""Turn the body of a stored state into that of the next format. None of these may edit the body that it is given."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from typing import Any

import msgspec

Body = dict[str, Any]

_REPEATEDLY, _UNCARRIED = 1, 2  # as format 3 stores them
_NO_RNGS = dict.fromkeys(("torch", "python", "numpy", "gpus"))


def _extended(record: Body | None, **keys: Any) -> Body | None:
    return None if record is None else {**record, **keys}


def _with_workers(body: Body, migrate: Callable[[Body], Body | None]) -> Body:
    position = body["position"]
    return {**body, "position": position and _extended(position, workers=list(map(migrate, position["workers"])))}


def to_format_2(body: Body) -> Body:
    """Format 2 adds the GPUs' generators, the dataset's own state, what other ranks need, and more checksums."""

    def with_gpus(record: Body | None) -> Body | None:
        return record and _extended(record, rng=_extended(record["rng"], gpus=None))

    def worker(state: Body) -> Body | None:
        snapshots = {key: _extended(with_gpus(state[key]), attributes=None) for key in ("origin", "anchor", "latest")}
        if (progress := state["progress"]) is not None:
            detours = [[*place, _extended(rng, gpus=None)] for *place, rng in progress["detours"]]
            progress = _extended(progress, detours=detours, digest_version=1)
        return _extended(with_gpus(state), **snapshots, older=None, progress=progress, attributes=None)

    trail = _extended(body["trail"], digest_version=1, remainder=None)
    return {**_with_workers(body, worker), "trail": trail, "shard": None, "first_batch": None}


def to_format_3(body: Body) -> Body:
    """Format 3 has a checksum for each field, any plain value that fetching has changed, and the last batch."""
    unknown: Body = {"earlier": {"epochs": 0, "batches": 0}, "epoch_numbers": {}, "subsets": {}, "sampler_values": []}
    return {**_with_workers(body, _worker_in_format_3), **unknown, "prefetcher": None}


def _worker_in_format_3(state: Body) -> Body:
    attributes, progress = state["attributes"] or {}, state["progress"]
    recorded, carried = attributes.get("recorded", {}), _carried(attributes)
    first_uses = [_record(it["tuple"][1], it["tuple"][0]) for it in recorded.get("first_uses", ())]
    if attributes.get("seeded") and progress is None:  # A record without batches stands for the next one.
        first_uses.insert(0, _record(None, []))
    if recorded:
        lists = {path: {"list": items} for path, items in recorded["lists"].items()}
        last = _record(recorded["latest"], [], {**recorded["counters"], **lists})
        last = next(
            ({**last, **it, "start": last["start"]} for it in first_uses if it["batches"] == last["batches"]), last
        )
        carried["changed"] |= dict.fromkeys([*recorded["counters"], *lists], _REPEATEDLY)
        carried["changed"] |= {path: _UNCARRIED for record in first_uses for path in record["first_changed"]}
    if progress and msgspec.convert(progress["keeps_count"], bool) and not state["latest"]:
        carried["changed"]["dataset"] = _REPEATEDLY | _UNCARRIED
    return {
        **{key: _snapshot(state[key]) for key in ("origin", "older", "anchor", "latest")},
        "rng": state["rng"],
        "saved": state["saved"],
        "carried": {**carried, "is_whole": not recorded},
        "noise": [],
        "last": last if recorded else None,
        "first_uses": first_uses,
        "is_behind": False,
        "progress": progress and _progress(progress),
    }


def _carried(attributes: Body | None, more_values: Body | None = None) -> Body:
    """Of each variable that notes a seeding, format 2 has the `repr`. It has "pid" or None where that would not do."""
    attributes = attributes or {}
    values, changed = {**attributes.get("counters", {}), **(more_values or {})}, {}
    for path, mark in attributes.get("seeded", {}).items():
        changed[path] = _UNCARRIED
        with contextlib.suppress(AttributeError, ValueError):
            if isinstance(number := json.loads(mark.lower()), int | float):
                values[path], changed[path] = number, _REPEATEDLY
    generators = attributes.get("generators", {})
    return {"generators": generators, "values": values, "settings": {}, "changed": changed, "is_whole": True}


def _record(old: Body | None, first_changed: list[str], more_values: Body | None = None) -> Body:
    rng = dict(zip(_NO_RNGS, old["rng"]["tuple"], strict=True)) if old else None
    item = old and ({"list": old["item"]} if isinstance(old["item"], list) else old["item"])
    return {
        "start": {"rng": rng, "saved": None, "carried": _carried(old and old["attributes"], more_values)},
        "batches": [[item, None]] if old else [],
        "digests": old and {"": old["checksum"]},
        "digest_version": old["checksum_version"] if old else 2,
        "shared": 0,
        "first_changed": first_changed,
    }


def _snapshot(old: Body | None) -> Body | None:
    return old and {
        "batches": old["batches"],
        "samples": old["samples"],
        "digests": {"": old["digest"]},
        "point": {"rng": old["rng"], "saved": old["saved"], "carried": _carried(old["attributes"])},
    }


def _progress(old: Body) -> Body:
    return {
        **{key: old[key] for key in ("epoch", "batches", "ended", "digest_version")},
        "digests": {"": old["digest"]},
        "first_digests": {"": old["first_digest"]},
        "signature": old["first_digest"],
        "opening": [],
        "detours": [[batches, {"": digest}, rng] for batches, digest, rng in old["detours"]],
    }


# The first turns a body of format 1 into one of format 2, and so on.
MIGRATIONS: tuple[Callable[[Body], Body], ...] = (to_format_2, to_format_3)
