"""The body of a stored state in the current format: each stored key, the record's field for it, and its codec.

Users have stored the keys on the left, so they change only with a step in `migrations`. The fields may be renamed.
These are stored too, and are as fixed as the keys:

- The names of generators. The global ones are "torch", "random" and "numpy.random". Any other has its `ObjectGraph`
  path from "generator" or "sampler", and the value given to `set_epoch` has a name such as "sampler.epoch".
- The numbers under each "digest" or "digests" key, which `checksum` computes in the version under "digest_version".
- The attribute paths under "carried", with their values in the form of `recovery.plain`.
- The shape of the user's own states: `[dataset, iterator]` for a dataset, and `{"samplers": [...], "iterators": [...]}`
  for a sampler, with "shuffle" in an epoch taken over from torchdata. They stand there as the objects that they are,
  because a pickle inside would get past `weights_only`.
"""

from __future__ import annotations

import base64
import functools
import math
import pickle
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from resilient_loader.checkpoint.dealing import Remainder, Shard
from resilient_loader.checkpoint.records import Checkpoint, Earlier, EpochPosition, FirstBatch, LoaderSpec
from resilient_loader.checkpoint.sampler_replay import RngEntry, SamplerPosition, SamplerTrace
from resilient_loader.checksum import VERSION, WHOLE
from resilient_loader.random_state import GlobalRngState
from resilient_loader.recovery import plain
from resilient_loader.recovery.dataset_state import dump_state
from resilient_loader.transport.batches import unpack
from resilient_loader.transport.messages import Payload
from resilient_loader.transport.worker_state import Carried, Point, Record, StreamProgress, StreamSnapshot, WorkerState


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
    each = Codec(lambda values: list(map(codec.dump, values)), lambda data: tuple(map(codec.load, data)))
    return _checked(each, _is_list, "a list")


def _checked(codec: Codec, is_valid: Callable[[Any], bool], expected: str) -> Codec:
    def load(data: Any) -> Any:
        if not is_valid(data):
            raise ValueError(f"it has {reprlib.repr(data)} in the place of {expected}")
        return codec.load(data)

    return Codec(codec.dump, load)


def _by_name(codec: Codec) -> Codec:
    def convert(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda mapping: {_TEXT.load(name): function(value) for name, value in mapping.items()}

    return Codec(convert(codec.dump), convert(codec.load))


def _is_list(data: object) -> bool:
    return isinstance(data, list | tuple)


def _is_pair(data: Any) -> bool:
    return _is_list(data) and len(data) == 2


def _dump_rng(value: Any) -> Any:
    """A generator's state may have bytes and tuples anywhere, and JSON has neither."""
    if isinstance(value, bytes):
        return {"base64": _in_base64(value)}
    if isinstance(value, dict):
        return {key: _dump_rng(item) for key, item in value.items()}
    if isinstance(value, list):
        return [item if type(item) is int else _dump_rng(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [item if type(item) is int else _dump_rng(item) for item in value]}
    return value


@functools.lru_cache(maxsize=64)
def _in_base64(state: bytes) -> str:
    """Most generators stand still from one checkpoint to the next."""
    return base64.b64encode(state).decode()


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
_INTEGER = _checked(
    _PLAIN, lambda data: isinstance(data, int | np.integer) and not isinstance(data, bool), "an integer"
)
_COUNT = _checked(_INTEGER, lambda data: data >= 0, "a count")
_FLAG = _checked(_PLAIN, lambda data: type(data) is bool, "True or False")
_TEXT = _checked(_PLAIN, lambda data: type(data) is str, "a string")
_VERSION = _checked(_INTEGER, lambda data: data in WHOLE, "a version of the checksum")
_FIELDS_VERSION = _checked(_INTEGER, lambda data: data in (*WHOLE, VERSION), "a version of the checksum")
_RNG = Codec(_dump_rng, _load_rng)
_RNG_STATES = _checked(_RNG, lambda data: isinstance(data, dict), "a dict of generator states")
_USER_STATE = Codec(pickle.loads, dump_state)
_DATASET_STATE = _optional(_checked(_USER_STATE, _is_pair, "a dataset's state"))
_SAMPLER_STATE = _optional(
    _checked(_USER_STATE, lambda data: _is_list(data["samplers"]) and _is_pair(data["iterators"]), "a sampler's state")
)

_GLOBAL_RNGS = _record(
    GlobalRngState,
    {"torch": ("torch", _RNG), "python": ("python", _RNG), "numpy": ("numpy", _RNG), "gpus": ("gpus", _RNG)},
)
_CHECKSUMS = _by_name(_COUNT)
_RNG_JUMP = Codec(
    lambda jump: [jump[0], dict(jump[1]), _GLOBAL_RNGS.dump(jump[2])],
    lambda data: (_COUNT.load(data[0]), _CHECKSUMS.load(data[1]), _GLOBAL_RNGS.load(data[2])),
)
_CARRIED = _record(
    Carried,
    {
        "generators": ("generators", _by_name(_RNG)),
        "values": ("values", _by_name(_PLAIN)),
        "settings": ("settings", _by_name(_PLAIN)),
        "changed": ("changed", _by_name(_COUNT)),
        "is_whole": ("is_whole", _FLAG),
    },
)
_POINT = _record(
    Point,
    {"rng": ("rng", _optional(_GLOBAL_RNGS)), "saved": ("saved", _DATASET_STATE), "carried": ("carried", _CARRIED)},
)
_BATCH = Codec(
    lambda batch: [_freeze_item(batch[0]), _optional(_GLOBAL_RNGS).dump(batch[1])],
    lambda data: (plain.thaw(data[0]), _optional(_GLOBAL_RNGS).load(data[1])),
)
_RECORD = _record(
    Record,
    {
        "start": ("start", _POINT),
        "batches": ("batches", _each(_BATCH)),
        "digests": ("checksums", _optional(_CHECKSUMS)),
        "digest_version": ("checksum_version", _FIELDS_VERSION),
        "shared": ("shared", _COUNT),
        "first_changed": ("first_changed", _each(_TEXT)),
    },
)


def _freeze_item(item: Any) -> Any:
    (frozen,) = plain.freeze([unpack(item) if type(item) is Payload else item], math.inf)["list"]
    return frozen


def _dump_if_plain(record: Record | None) -> Any:
    """A record is left out if its indices are objects, or text that may hold a secret."""
    try:
        return record and _RECORD.dump(record)
    except plain.NotPlain:
        return None


_STREAM_SNAPSHOT = _record(
    StreamSnapshot,
    {
        "batches": ("batches", _COUNT),
        "samples": ("samples", _COUNT),
        "digests": ("checksums", _CHECKSUMS),
        "point": ("point", _POINT),
    },
)
_STREAM_PROGRESS = _record(
    StreamProgress,
    {
        "epoch": ("epoch", _INTEGER),
        "batches": ("batches", _COUNT),
        "digests": ("checksums", _CHECKSUMS),
        "first_digests": ("first_checksums", _CHECKSUMS),
        "signature": ("signature", _COUNT),
        "opening": ("opening", _each(_CHECKSUMS)),
        "ended": ("ended", _FLAG),
        "detours": ("rng_jumps", _each(_RNG_JUMP)),
        "digest_version": ("checksum_version", _FIELDS_VERSION),
    },
)
_WORKER_STATE = _record(
    WorkerState,
    {
        "rng": ("rng", _optional(_GLOBAL_RNGS)),
        "saved": ("saved", _DATASET_STATE),
        "carried": ("carried", _CARRIED),
        "noise": ("noise", _each(_TEXT)),
        "last": ("last", Codec(_dump_if_plain, _optional(_RECORD).load)),
        "first_uses": ("first_uses", Codec(lambda it: [*filter(None, map(_dump_if_plain, it))], _each(_RECORD).load)),
        "is_behind": ("is_behind", _FLAG),
        "origin": ("epoch_start", _optional(_STREAM_SNAPSHOT)),
        "older": ("older", _optional(_STREAM_SNAPSHOT)),
        "anchor": ("previous", _optional(_STREAM_SNAPSHOT)),
        "latest": ("latest", _optional(_STREAM_SNAPSHOT)),
        "progress": ("progress", _optional(_STREAM_PROGRESS)),
    },
    not_stored=("state_dict_error",),
)

_SAMPLER_POSITION = _record(
    SamplerPosition,
    {
        "taken": ("taken", _COUNT),
        "digest": ("checksum", _COUNT),
        "saved": ("saved", _SAMPLER_STATE),
        "digest_before": ("checksum_before", _COUNT),
        "saved_before": ("saved_before", _SAMPLER_STATE),
    },
)
_RNG_ENTRY = _record(
    RngEntry,
    {
        "taken": ("taken", _COUNT),
        "digest": ("checksum", _COUNT),
        "faces": ("rng_states", _RNG_STATES),
        "after_gap": ("after_gap", _FLAG),
    },
)
_SHARD = _record(Shard, {"num_replicas": ("num_replicas", _INTEGER), "rank": ("rank", _INTEGER)})
_REMAINDER = _record(Remainder, {"used": ("used", _COUNT), "rng_states": ("rng_states", _RNG_STATES)})
_FIRST_BATCH = _record(
    FirstBatch,
    {
        "rng_states": ("rng_states", _RNG_STATES),
        "worker": ("worker", _COUNT),
        "digest": ("checksum", _optional(_COUNT)),
    },
)
_SAMPLER_TRACE = _record(
    SamplerTrace,
    {
        "saved": ("saved", _SAMPLER_STATE),
        "at_iter": ("at_iter", _RNG_STATES),
        "draws": ("rng_entries", _each(_RNG_ENTRY)),
        "asked": ("asked", _COUNT),
        "digest": ("checksum", _COUNT),
        "digest_version": ("checksum_version", _VERSION),
        "remainder": ("remainder", _optional(_REMAINDER)),
    },
)
_LOADER_SPEC = _record(
    LoaderSpec,
    {
        "kind": ("kind", _TEXT),
        "dataset_length": ("dataset_length", _optional(_COUNT)),
        "batch_size": ("batch_size", _optional(_COUNT)),
        "drop_last": ("drop_last", _FLAG),
        "world_size": ("world_size", _COUNT),
        "sampler_length": ("sampler_length", _optional(_COUNT)),
    },
)
_EPOCH_POSITION = _record(
    EpochPosition,
    {
        "epoch": ("epoch", _COUNT),
        "base_seed": ("base_seed", _INTEGER),
        "workers": ("workers", _each(_WORKER_STATE)),
        "next_worker": ("next_worker", _COUNT),
        "batches": ("batches", _COUNT),
        "pull": ("sampler_position", _SAMPLER_POSITION),
        "beyond": ("delivered_out_of_order", _each(_COUNT)),
        "finished": ("finished", _FLAG),
    },
)
CHECKPOINT = _record(
    Checkpoint,
    {
        "rank": ("rank", _INTEGER),
        "num_workers": ("num_workers", _COUNT),
        "shape": ("spec", _LOADER_SPEC),
        "dice": ("rngs", _RNG_STATES),
        "trail": ("trace", _SAMPLER_TRACE),
        "sampler": ("sampler", _SAMPLER_STATE),
        "position": ("position", _optional(_EPOCH_POSITION)),
        "ahead": ("rngs_before_prefetch", _optional(_RNG_STATES)),
        "shard": ("shard", _optional(_SHARD)),
        "first_batch": ("first_batch", _optional(_FIRST_BATCH)),
        "earlier": ("earlier", _record(Earlier, {"epochs": ("epochs", _COUNT), "batches": ("batches", _COUNT)})),
        "epoch_numbers": ("epoch_numbers", _by_name(_INTEGER)),
        "subsets": ("subsets", _by_name(_each(_COUNT))),
        "sampler_values": ("sampler_values", _each(_CARRIED)),
        "prefetcher": ("rngs_for_prefetcher", _optional(_RNG_STATES)),
    },
)
