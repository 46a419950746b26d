"""The versions of the stored state, and the migrations between them.

    {"format": 2, "rank0": ({...},)}

It survives JSON and `torch.load(weights_only=True)`. torch.distributed.checkpoint takes dicts apart, loads only the
keys that a new loader's state has, and saves each key from any one rank. So there is one key for each rank, and a
tuple, which it leaves whole, around that rank's body. `schema` describes the body.

To change anything that is stored, add a migration, which raises `FORMAT`, and then add fixtures to tests/fixtures.
"""

from __future__ import annotations

import copyreg
from collections.abc import Callable, Mapping
from typing import Any

from resilient_loader.checkpoint import integrity, schema
from resilient_loader.checkpoint.records import Checkpoint
from resilient_loader.checkpoint.resume_policy import STREAM

Body = dict[str, Any]


def _to_format_2(body: Body) -> Body:
    """Format 2 adds the GPUs' generators, the dataset's own state, what other ranks need, and more checksums."""

    def extended(record: Body | None, **keys: Any) -> Body | None:
        return None if record is None else {**record, **keys}

    def with_gpus(record: Body | None) -> Body | None:
        return record and extended(record, rng=extended(record["rng"], gpus=None))

    def worker(state: Body) -> Body | None:
        held: Body = {"samples": [], "buffers": [], "sets": []}
        snapshots = {
            key: extended(with_gpus(state[key]), attributes=None, held=held) for key in ("origin", "anchor", "latest")
        }
        if (progress := state["progress"]) is not None:
            detours = [[*place, extended(rng, gpus=None)] for *place, rng in progress["detours"]]
            progress = extended(progress, detours=detours, digest_version=1)
        return extended(with_gpus(state), **snapshots, older=None, progress=progress, attributes=None)

    position = body["position"]
    if position is not None:
        position = extended(position, workers=list(map(worker, position["workers"])))
    trail = extended(body["trail"], digest_version=1, remainder=None)
    return {**body, "trail": trail, "position": position, "shard": None, "first_batch": None}


# The first turns a body of format 1 into one of format 2, and so on. None may edit the body that it is given.
_MIGRATIONS: tuple[Callable[[Body], Body], ...] = (_to_format_2,)

FORMAT = 1 + len(_MIGRATIONS)


def encode(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"format": FORMAT, f"rank{checkpoint.rank}": (integrity.sealed(schema.CHECKPOINT.dump(checkpoint)),)}


def decode(state: Mapping[str, Any], rank: int) -> Checkpoint:
    """This rank's part of the state, or else the first."""
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict needs the dict that state_dict() returned, but got {type(state).__name__}")
    version = state.get("format")
    if type(version) is not int or version < 1:
        raise ValueError(
            f"this is not a state of resilient_loader's: it has no format version, only the keys {list(state)[:8]}"
        )
    if version > FORMAT:
        raise ValueError(
            f"the state has format {version}, newer than this release reads ({FORMAT}): upgrade the package"
        )
    try:
        (body,) = state[own if (own := f"rank{rank}") in state else next(key for key in state if key[:4] == "rank")]
        if version > 1:
            integrity.check_seal(body)
        elif "seal" in body:
            raise ValueError("its format version is wrong")
        for migrate in _MIGRATIONS[version - 1 :]:
            body = migrate(body)
        checkpoint: Checkpoint = schema.CHECKPOINT.load(body)
        integrity.check_consistent(checkpoint, is_stream=checkpoint.spec.kind == STREAM)
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
        raise ValueError(f"the state is damaged or incomplete: {error!r}") from error
    return checkpoint


# A loader may be pickled while it holds a checkpoint. That pickle then has a format version too, and names no record.
copyreg.pickle(Checkpoint, lambda checkpoint: (decode, (encode(checkpoint), checkpoint.rank)))
