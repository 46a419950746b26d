"""Descriptors that a batch holds, such as those of tensordict's memory maps.

multiprocessing leaves such a descriptor in the sender, and the receiver calls back for it. That fails once the worker
has been replaced, so here it travels with the batch.
"""

from __future__ import annotations

import os
from multiprocessing import reduction
from typing import Any


class Descriptor:
    """Owns a descriptor until `detach`. It takes the place of multiprocessing's `DupFd` in an unpickled batch."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def detach(self) -> int:
        fd, self.fd = self.fd, -1
        return fd

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrap, (reduction.DupFd(self.fd),)

    def __del__(self, close: Any = os.close) -> None:
        if self.fd >= 0:
            close(self.detach())


def _unwrap(duplicate: object) -> object:
    return duplicate


def max_per_batch() -> int:
    """How many may travel with one batch. The main process holds those of every batch that has been prefetched."""
    return os.sysconf("SC_OPEN_MAX") // 32
