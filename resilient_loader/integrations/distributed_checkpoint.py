"""Let `torch.distributed.checkpoint` load a loader's state on more ranks than saved it.

Its `load` calls `state_dict()` to learn which keys to read, and raises if the checkpoint lacks one. Each rank's state
has a key of its own, so a rank that the saved job did not have must ask for another's. Only the reader that `load`
holds, up the call stack, knows which there are.
"""

from __future__ import annotations

import re
import sys
import traceback
from typing import Any

_MODULE = "torch.distributed.checkpoint.state_dict_loader"
_RANK_KEY = re.compile(r"(.*)\.rank(-?\d+)")


def rank_to_load(rank: int) -> int | None:
    """During a `load`, the rank whose state to ask for: this one if it is stored, or else the lowest."""
    if (reader := _find_reader()) is None:
        return None
    try:
        keys = reader.read_metadata().state_dict_metadata
    except Exception:  # `load` is about to read it too, and to report the error or to use each rank's own metadata.
        return rank
    matches = filter(None, map(_RANK_KEY.fullmatch, keys))
    stored = {int(match[2]) for match in matches if f"{match[1]}.format" in keys}
    return rank if rank in stored else min(stored, default=rank)


def _find_reader() -> Any:
    if _MODULE in sys.modules:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name == "load" and frame.f_globals.get("__name__") == _MODULE:
                return frame.f_locals.get("storage_reader")
    return None
