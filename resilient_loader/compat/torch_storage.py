"""The private reference count of a storage that torch shares by file name (the "file_system" strategy)."""

from __future__ import annotations

from typing import Any

from torch.multiprocessing import reductions


def allow_many_readers(storage: Any, reduction: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Turn torch's `reduction` of `storage` into one that any number of processes may load. None if it already is.

    torch adds one reference for each pickle, and removes one for each load. Here the pickle holds no reference, so the
    caller must keep `storage` alive for as long as the pickle may be loaded.
    """
    rebuild, args = reduction
    if rebuild is not reductions.rebuild_storage_filename:
        return None
    storage._shared_decref()
    return _open_named_storage, args


def _open_named_storage(*args: Any) -> object:
    storage = reductions.rebuild_storage_filename(*args)
    storage._shared_incref()  # torch has just removed a reference that the pickle did not hold
    return storage
