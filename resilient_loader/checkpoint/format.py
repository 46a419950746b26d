"""The versions of the stored state, and the migrations between them.

    {"format": 3, "rank0": ({...},)}

It survives JSON and `torch.load(weights_only=True)`. torch.distributed.checkpoint takes dicts apart, loads only the
keys that a new loader's state has, and saves each key from any one rank. So there is one key for each rank, and a
tuple, which it leaves whole, around that rank's body. `schema` describes the body.

To change anything that is stored, add a step to `migrations`, which raises `FORMAT`, and add to tests/fixtures.
"""

from __future__ import annotations

import copyreg
from collections.abc import Mapping
from typing import Any

from resilient_loader.checkpoint import damage, schema
from resilient_loader.checkpoint.migrations import MIGRATIONS
from resilient_loader.checkpoint.records import Checkpoint
from resilient_loader.checkpoint.resume_policy import STREAM

FORMAT = 1 + len(MIGRATIONS)


def encode(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"format": FORMAT, f"rank{checkpoint.rank}": (damage.sealed(schema.CHECKPOINT.dump(checkpoint)),)}


def has_all_ranks(state: Mapping[str, Any]) -> bool:
    """For one that every rank is given."""
    return isinstance(state, Mapping) and "rank1" in state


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
        damage.check_shape(body)
        if version > 1:
            damage.check_seal(body)
        elif "seal" in body:
            raise ValueError("its format version is wrong")
        for migrate in MIGRATIONS[version - 1 :]:
            body = migrate(body)
        checkpoint: Checkpoint = schema.CHECKPOINT.load(body)
        damage.check_consistent(checkpoint, is_stream=checkpoint.spec.kind == STREAM)
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
        raise ValueError(f"the state is damaged or incomplete: {error!r}") from error
    return checkpoint


# A loader may be pickled while it holds a checkpoint. That pickle then has a format version too, and names no record.
copyreg.pickle(Checkpoint, lambda checkpoint: (decode, (encode(checkpoint), checkpoint.rank)))
