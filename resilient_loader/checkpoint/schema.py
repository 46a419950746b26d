"""The body of a stored state in the current format: each stored key, the record's field for it, and its codec.

Users have stored the keys on the left, so they change only with a migration in `format`. The fields may be renamed.
These are stored too, and are as fixed as the keys:

- The names of generators. The global ones are "torch", "random" and "numpy.random". Any other has its `ObjectGraph`
  path from "generator" or "sampler", and the value given to `set_epoch` has a name such as "sampler.epoch".
- The numbers under each "digest" key, which `checksum` computes in the version under "digest_version".
- The shape of the user's own states: `[dataset, iterator]` for a dataset, and `{"samplers": [...], "iterators": [...]}`
  for a sampler. They stand there as the objects that they are, because a pickle inside would get past `weights_only`.
"""

from __future__ import annotations

import base64
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from resilient_loader.checkpoint.records import Checkpoint, EpochPosition, LoaderSpec
from resilient_loader.checkpoint.sampler_replay import RngEntry, SamplerPosition, SamplerTrace
from resilient_loader.fetch.dataset_state import dump_state
from resilient_loader.random_state import GlobalRngState
from resilient_loader.transport.messages import HeldChecksums, StreamProgress, StreamSnapshot, WorkerState


class Codec(NamedTuple):
    dump: Callable[[Any], Any]  # to plain data
    load: Callable[[Any], Any]  # and back


def _record(cls: Any, layout: Mapping[str, tuple[str, Codec]], not_stored: tuple[str, ...] = ()) -> Codec:
    """A record as a dict with the keys of `layout`."""
    fields = [*(field for field, _ in layout.values()), *not_stored]
    assert sorted(fields) == sorted(cls._fields), f"{cls} has a field that is not stored"
    return Codec(
        lambda record: {key: codec.dump(getattr(record, field)) for key, (field, codec) in layout.items()},
        lambda data: cls(**{field: codec.load(data[key]) for key, (field, codec) in layout.items()}),
    )


def _optional(codec: Codec) -> Codec:
    return Codec(
        lambda value: None if value is None else codec.dump(value),
        lambda data: None if data is None else codec.load(data),
    )


def _each(codec: Codec) -> Codec:
    return Codec(lambda values: list(map(codec.dump, values)), lambda data: tuple(map(codec.load, data)))


def _dump_rng(value: Any) -> Any:
    """A generator's state may have bytes and tuples anywhere, and JSON has neither."""
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, dict):
        return {key: _dump_rng(item) for key, item in value.items()}
    if isinstance(value, list):
        return [item if type(item) is int else _dump_rng(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [item if type(item) is int else _dump_rng(item) for item in value]}
    return value


def _load_rng(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(_load_rng, data))
    if not isinstance(data, dict):
        return data
    if data.keys() == {"base64"}:
        return base64.b64decode(data["base64"], validate=True)
    if data.keys() == {"tuple"}:
        return tuple(map(_load_rng, data["tuple"]))
    return {key: _load_rng(item) for key, item in data.items()}


_PLAIN = Codec(lambda value: value, lambda data: data)
_RNG = Codec(_dump_rng, _load_rng)
_USER_STATE = _optional(Codec(pickle.loads, dump_state))
_ATTRIBUTES = _optional(Codec(lambda saved: _dump_rng(pickle.loads(saved)), lambda data: dump_state(_load_rng(data))))

_GLOBAL_RNGS = _record(GlobalRngState, {"torch": ("torch", _RNG), "python": ("python", _RNG), "numpy": ("numpy", _RNG)})
_RNG_JUMP = Codec(
    lambda jump: [*jump[:2], _GLOBAL_RNGS.dump(jump[2])],
    lambda data: (*data[:2], _GLOBAL_RNGS.load(data[2])),
)
_HELD = _record(HeldChecksums, {key: (key, _each(_PLAIN)) for key in ("samples", "buffers", "sets")})
_STREAM_SNAPSHOT = _record(
    StreamSnapshot,
    {
        "batches": ("batches", _PLAIN),
        "samples": ("samples", _PLAIN),
        "digest": ("checksum", _PLAIN),
        "rng": ("rng", _GLOBAL_RNGS),
        "saved": ("saved", _USER_STATE),
        "attributes": ("attributes", _ATTRIBUTES),
        "held": ("held", _HELD),
    },
)
_STREAM_PROGRESS = _record(
    StreamProgress,
    {
        "epoch": ("epoch", _PLAIN),
        "batches": ("batches", _PLAIN),
        "digest": ("checksum", _PLAIN),
        "first_digest": ("first_checksum", _PLAIN),
        "ended": ("ended", _PLAIN),
        "keeps_count": ("counts_epochs", _PLAIN),
        "detours": ("rng_jumps", _each(_RNG_JUMP)),
        "digest_version": ("checksum_version", _PLAIN),
    },
)
_WORKER_STATE = _record(
    WorkerState,
    {
        "rng": ("rng", _optional(_GLOBAL_RNGS)),
        "saved": ("saved", _USER_STATE),
        "origin": ("epoch_start", _optional(_STREAM_SNAPSHOT)),
        "older": ("older", _optional(_STREAM_SNAPSHOT)),
        "anchor": ("previous", _optional(_STREAM_SNAPSHOT)),
        "latest": ("latest", _optional(_STREAM_SNAPSHOT)),
        "progress": ("progress", _optional(_STREAM_PROGRESS)),
        "attributes": ("attributes", _ATTRIBUTES),
    },
    not_stored=("state_dict_error", "unsaved"),
)
_SAMPLER_POSITION = _record(
    SamplerPosition,
    {
        "taken": ("taken", _PLAIN),
        "digest": ("checksum", _PLAIN),
        "saved": ("saved", _USER_STATE),
        "digest_before": ("checksum_before", _PLAIN),
        "saved_before": ("saved_before", _USER_STATE),
    },
)
_RNG_ENTRY = _record(
    RngEntry,
    {
        "taken": ("taken", _PLAIN),
        "digest": ("checksum", _PLAIN),
        "faces": ("rng_states", _RNG),
        "after_gap": ("after_gap", _PLAIN),
    },
)
_SAMPLER_TRACE = _record(
    SamplerTrace,
    {
        "saved": ("saved", _USER_STATE),
        "at_iter": ("at_iter", _RNG),
        "draws": ("rng_entries", _each(_RNG_ENTRY)),
        "asked": ("asked", _PLAIN),
        "digest": ("checksum", _PLAIN),
        "digest_version": ("checksum_version", _PLAIN),
    },
)
_LOADER_SPEC = _record(
    LoaderSpec,
    {
        "kind": ("kind", _PLAIN),
        "dataset_length": ("dataset_length", _PLAIN),
        "batch_size": ("batch_size", _PLAIN),
        "drop_last": ("drop_last", _PLAIN),
        "world_size": ("world_size", _PLAIN),
        "sampler_length": ("sampler_length", _PLAIN),
    },
)
_EPOCH_POSITION = _record(
    EpochPosition,
    {
        "epoch": ("epoch", _PLAIN),
        "base_seed": ("base_seed", _PLAIN),
        "workers": ("workers", _each(_WORKER_STATE)),
        "next_worker": ("next_worker", _PLAIN),
        "batches": ("batches", _PLAIN),
        "pull": ("sampler_position", _SAMPLER_POSITION),
        "beyond": ("delivered_out_of_order", _each(_PLAIN)),
        "finished": ("finished", _PLAIN),
    },
)
CHECKPOINT = _record(
    Checkpoint,
    {
        "rank": ("rank", _PLAIN),
        "num_workers": ("num_workers", _PLAIN),
        "shape": ("spec", _LOADER_SPEC),
        "dice": ("rngs", _RNG),
        "trail": ("trace", _SAMPLER_TRACE),
        "sampler": ("sampler", _USER_STATE),
        "position": ("position", _optional(_EPOCH_POSITION)),
        "ahead": ("rngs_before_prefetch", _RNG),
    },
)
