"""The private parts of torch's storages, mostly the reference counts of those shared on a GPU or by file name."""

from __future__ import annotations

import inspect
import os
import weakref
from typing import Any

import torch
from torch.multiprocessing import reductions

# `storage[start:stop]`, without the check in Python that it is not on the meta device.
slice_of: Any = torch._C.StorageBase.__getitem__  # type: ignore[misc]

_NO_COUNTER = b"/resilient_loader.no_counter"  # torch ignores a missing counter, as that of a sender which has ended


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


class GpuReferences:
    """Keeps GPU memory allocated for a pickle that many processes load, until this object is gone.

    torch counts one reference for each pickle of a CUDA tensor, and each reader removes one. The first worker to end
    would let the memory be used again under the others. So the readers get no counter, and this object removes it.
    """

    def __init__(self) -> None:
        self._counters: list[dict[str, Any]] = []
        weakref.finalize(self, _release, os.getpid(), self._counters)

    def take_from(self, reduction: Any) -> Any:
        """torch's reduction of a tensor, without the counters. That of a sparse or nested tensor holds several."""
        if type(reduction) is not tuple:
            return reduction
        return tuple(
            self._take(part) if before is reductions.rebuild_cuda_tensor else self.take_from(part)
            for before, part in zip((None, *reduction), reduction, strict=False)
        )

    def _take(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        named = inspect.signature(reductions.rebuild_cuda_tensor).bind(*args).arguments
        if named["ref_counter_handle"] is None:  # The tensor is empty.
            return args
        self._counters.append(named)
        return tuple({**named, "ref_counter_handle": _NO_COUNTER}.values())


def _release(pid: int, counters: list[dict[str, Any]]) -> None:
    for named in counters if os.getpid() == pid else ():
        counter = named["ref_counter_handle"], named["ref_counter_offset"]
        named["storage_cls"]._release_ipc_counter(*counter, device=named["storage_device"])
