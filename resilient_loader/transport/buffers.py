"""Shared buffers for large tensors, used again and again.

A new shared-memory file for each tensor, as torch makes, costs a page fault for every 4 KB on both sides. Here a worker
lends a buffer to the main process, and fills it again only after the last view of it is gone, on both sides.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from resilient_loader.compat import linux
from resilient_loader.transport.messages import NewBuffer, ReleaseBuffers

SHARED_FROM = 32 << 10  # bytes; anything smaller is cheaper inside the message

_REMEMBERED_BATCHES = 16
_MAX_LOANS = 4096  # Linux allows a process 65,530 mappings: past this, kept batches are copied out

_forks = 0
_loans: set[weakref.ref[_Token]] = set()


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


def view_of(storage: torch.UntypedStorage, size: int, token: object = None) -> torch.UntypedStorage:
    """The first bytes of `storage` as a storage of their own, which keeps `token` alive as long as any view of it.

    The view owns the memory through an attribute and not just its data pointer, because sending a tensor to another
    process swaps that pointer, and numpy views of the old memory must stay valid.
    """
    view: Any = storage[0:size]
    view.keeps = (storage, token)
    return view  # type: ignore[no-any-return]


def _map(fd: int, size: int) -> torch.UntypedStorage:
    return torch.frombuffer(linux.map_shared(fd, size), dtype=torch.uint8).untyped_storage()


@dataclass(eq=False)
class Buffer:
    id: int
    size: int
    storage: torch.UntypedStorage
    viewed: Callable[[], object] = lambda: None  # a weak reference to the worker's own claim on it
    last_used: int = 0
    shared: bool = True  # or else its bytes travel inside the message


@dataclass(eq=False)
class _Claim:
    buffer: Buffer


class BufferPool:
    """The worker's side."""

    def __init__(self, announce: Callable[[NewBuffer, list[int]], None]) -> None:
        self._announce = announce
        self._ids = itertools.count()
        self._at_home: dict[int, Buffer] = {}
        self._away: dict[int, Buffer] = {}
        self._spare: dict[int, dict[int, None]] = {}  # by size: the ids of free buffers, the latest last
        self._batches = 0
        self._recent_sizes: deque[int] = deque(maxlen=_REMEMBERED_BATCHES)

    def allocate(self, size: int) -> torch.UntypedStorage:
        buffer = self._take_spare(size) or self._create(size)
        claim, key, spare = _Claim(buffer), buffer.id, self._spare.setdefault(buffer.size, {})
        buffer.viewed, buffer.last_used = weakref.ref(claim, lambda _: spare.setdefault(key)), self._batches
        return view_of(buffer.storage, size, claim)

    def _take_spare(self, needed: int) -> Buffer | None:
        for size in sorted(size for size in self._spare if needed <= size <= 2 * needed):
            while self._spare[size]:
                if buffer := self._at_home.get(self._spare[size].popitem()[0]):
                    return buffer
        return None

    def buffer_of(self, storage: torch.UntypedStorage) -> Buffer | None:
        claim = vars(storage).get("keeps", (None, None))[1]
        ours = isinstance(claim, _Claim) and self._at_home.get(claim.buffer.id) is claim.buffer
        return claim.buffer if ours and claim.buffer.storage.data_ptr() == storage.data_ptr() else None

    def lend(self, buffer: Buffer, size: int) -> tuple[int | bytes, int]:
        if buffer.shared and buffer.viewed() is not None:
            # The dataset or the collate function has kept the tensor, and may write to it again.
            buffer = self.copy_in(buffer.storage[0:size])[0]
        self._spare[buffer.size].pop(buffer.id, None)
        if not buffer.shared:
            del self._at_home[buffer.id]
            return bytes((ctypes.c_char * size).from_address(buffer.storage.data_ptr())), size
        self._away[buffer.id] = self._at_home.pop(buffer.id)
        return buffer.id, size

    def copy_in(self, source: torch.UntypedStorage) -> tuple[Buffer, torch.UntypedStorage]:
        """A buffer with the same bytes, and the view that reserves it."""
        view = self.allocate(source.nbytes())
        view.copy_(source)
        return vars(view)["keeps"][1].buffer, view

    def take_back(self, release: ReleaseBuffers) -> None:
        for key in release.reusable:
            self._at_home[key] = buffer = self._away.pop(key)
            self._spare[buffer.size][key] = None
        for key in release.retired:
            del self._away[key]

    def trim(self, batch_bytes: int) -> tuple[int, ...]:
        """After a batch, drop the spare buffers that recent batches do not justify. Returns their ids."""
        self._batches += 1
        self._recent_sizes.append(batch_bytes)
        allowance, dropped = 3 * max(self._recent_sizes), []
        for buffer in sorted(self._at_home.values(), key=lambda buffer: -buffer.last_used):
            allowance -= buffer.size
            if allowance < 0 or self._batches - buffer.last_used > 4 * _REMEMBERED_BATCHES:
                dropped.append(self._at_home.pop(buffer.id).id)
                self._spare[buffer.size].pop(buffer.id, None)
        return tuple(dropped)

    def _create(self, needed: int) -> Buffer:
        # Up to a quarter extra lets batches of similar sizes share buffers. Untouched pages cost nothing.
        step = max(1 << max(needed.bit_length() - 3, 0), mmap.PAGESIZE)
        size = -(-needed // step) * step
        try:
            fd = linux.anonymous_file(size)
        except OSError:  # out of descriptors or of room, which need not cost the batch
            buffer = Buffer(next(self._ids), size, torch.UntypedStorage(size), shared=False)
        else:
            try:
                buffer = Buffer(next(self._ids), size, _map(fd, size))
                self._announce(NewBuffer(buffer.id, size), [fd])
            finally:
                os.close(fd)
        self._at_home[buffer.id] = buffer
        return buffer


class _Token:
    """Lives as long as any view of a borrowed buffer."""


class _Loan(weakref.ref[_Token]):
    """Its callbacks are all written in C: Ctrl-C in a finalizer written in Python would be swallowed."""

    key: int
    forks: int


class BufferMap:
    """The main process's side, for one worker."""

    def __init__(self) -> None:
        self._mapped: dict[int, torch.UntypedStorage] = {}
        self._open: dict[int, _Loan] = {}
        self._ended: deque[_Loan] = deque()

    def add(self, buffer: NewBuffer, fd: int) -> None:
        try:
            self._mapped[buffer.id] = _map(fd, buffer.size)
        finally:
            os.close(fd)

    def borrow(self, key: int | bytes, size: int) -> torch.UntypedStorage:
        if isinstance(key, bytes):
            ctypes.memmove((storage := torch.UntypedStorage(size)).data_ptr(), key, size)
            return view_of(storage, size)
        token = _Token()
        self._open[key] = loan = _Loan(token, self._ended.append)
        loan.key, loan.forks = key, _forks
        if len(_loans) >= _MAX_LOANS:
            return view_of(self._mapped[key][0:size].clone(), size)
        _loans.add(weakref.ref(token, _loans.discard))
        return view_of(self._mapped[key], size, token)

    def drop(self, keys: tuple[int, ...]) -> None:
        for key in keys:
            self._mapped.pop(key, None)

    def released(self) -> ReleaseBuffers | None:
        if not self._ended:
            return None
        release = ReleaseBuffers([], [])
        while self._ended:
            loan = self._open.pop(self._ended.popleft().key)
            # A process forked meanwhile has a view that nobody here can see end.
            (release.reusable if loan.forks == _forks else release.retired).append(loan.key)
        self.drop(tuple(release.retired))
        return release
