"""Shared buffers for large tensors, used again and again.

A new shared-memory file for each tensor, as torch makes, costs a page fault for every 4 KB on both sides. Here a worker
sends a buffer to the main process, and fills it again only after the last view of it is gone, on both sides.
"""

from __future__ import annotations

import ctypes
import errno
import itertools
import math
import mmap
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from resilient_loader.compat import linux, torch_storage
from resilient_loader.compat.forks import register_at_fork
from resilient_loader.transport.descriptors import Descriptor
from resilient_loader.transport.messages import NewBuffer, ReleaseBuffers

MIN_SHARED_BYTES = 32 << 10  # bytes; anything smaller is cheaper inside the message

_RECENT_BATCHES = 16
_SMALL_BYTES = 4 << 20  # Less than this is not worth any work to save.
_SPARE_COSTS = 4  # A large buffer that is not needed is kept for this many times as long as it takes to make.
_SENDING_SECONDS = 10.0  # for other processes of the same user to read the descriptors that were sent to them
_MAX_LIVE_VIEWS = 4096  # Linux allows a process 65,530 mappings: past this, kept batches are copied out

_live_views: set[weakref.ref[_ViewToken]] = set()


def _note_fork() -> None:
    for view in _live_views.copy():
        if token := view():
            token.use.was_forked = True


register_at_fork(before=_note_fork, after_in_parent=_note_fork)


def view_of(storage: torch.UntypedStorage, size: int, token: object = None) -> torch.UntypedStorage:
    """The first bytes of `storage` as a storage of their own, which keeps `token` alive as long as any view of it.

    The view owns the memory through an attribute and not just its data pointer, because sending a tensor to another
    process swaps that pointer, and numpy views of the old memory must stay valid.
    """
    view: Any = torch_storage.slice_of(storage, slice(size))
    view.keeps = (storage, token)
    return view  # type: ignore[no-any-return]


def _map(fd: int, size: int) -> torch.UntypedStorage:
    return torch.frombuffer(linux.map_shared(fd, size), dtype=torch.uint8).untyped_storage()


@dataclass(eq=False)
class Buffer:
    id: int
    size: int
    storage: torch.UntypedStorage
    # Gives the worker's `_Reservation`, or None once the worker has no view of the buffer.
    reservation_ref: Callable[[], object] = lambda: None
    last_used: int = 0
    cost: float = 0.0  # the seconds that making it took
    spare_since: float = math.inf  # when a batch first left it unused
    shared: bool = True  # False if no shared memory could be had, so that its bytes go inside the message


@dataclass(eq=False)
class _Reservation:
    """Lives as long as any of the worker's own views of `buffer`, and keeps it from being allocated again."""

    buffer: Buffer


class BufferPool:
    """A worker's shared buffers. The worker's main thread allocates and exports them.

    A buffer goes round: `allocate` gives a storage to fill, `export` hands it to the main process with a batch, and
    `release` frees it when the main process's `BufferMap` has released it. `announce` sends each new buffer's
    descriptor to the main process, once. `arrived` gives the releases that have come while a batch was being fetched.
    """

    def __init__(
        self, announce: Callable[[NewBuffer, int], None], arrived: Callable[[], Iterable[ReleaseBuffers]] = tuple
    ) -> None:
        self._announce, self._arrived = announce, arrived
        self._ids = itertools.count()
        self._local: dict[int, Buffer] = {}  # free, or in use by this worker
        self._sent: dict[int, Buffer] = {}  # in use by the main process
        self._free: dict[int, dict[int, None]] = {}  # by size: the ids of free buffers, the latest last
        self._batches = 0
        self._recent_sizes: deque[int] = deque(maxlen=_RECENT_BATCHES)

    def allocate(self, size: int) -> torch.UntypedStorage:
        buffer = self._take_free(size) or self._take_just_released(size) or self._create(size)
        reservation = _Reservation(buffer)
        buffer_id, free = buffer.id, self._free.setdefault(buffer.size, {})
        # The buffer becomes free again when the last view of it, and so the reservation, is gone.
        buffer.reservation_ref = weakref.ref(reservation, lambda _: free.setdefault(buffer_id))
        buffer.last_used, buffer.spare_since = self._batches, math.inf
        return view_of(buffer.storage, size, reservation)

    def _take_free(self, needed: int) -> Buffer | None:
        for size in sorted(size for size in self._free if needed <= size <= 2 * needed):
            while self._free[size]:
                if buffer := self._local.get(self._free[size].popitem()[0]):
                    return buffer
        return None

    def _take_just_released(self, needed: int) -> Buffer | None:
        for release in self._arrived():
            self.release(release)
        return self._take_free(needed)

    def buffer_of(self, storage: torch.UntypedStorage) -> Buffer | None:
        """The buffer that `storage` is a view of, if `allocate` gave it and it has not been exported since."""
        reservation = vars(storage).get("keeps", (None, None))[1]
        ours = isinstance(reservation, _Reservation) and self._local.get(reservation.buffer.id) is reservation.buffer
        return reservation.buffer if ours and reservation.buffer.storage.data_ptr() == storage.data_ptr() else None

    def export(self, buffer: Buffer, size: int) -> tuple[int | bytes, int]:
        """Hand a buffer over to the main process. Returns its entry for `Payload.buffers`."""
        if buffer.shared and buffer.reservation_ref() is not None:
            # The dataset or the collate function has kept the tensor, and may write to it again.
            buffer = self.copy_in(buffer.storage[0:size])[0]
        self._free[buffer.size].pop(buffer.id, None)
        if not buffer.shared:
            del self._local[buffer.id]
            return bytes((ctypes.c_char * size).from_address(buffer.storage.data_ptr())), size
        self._sent[buffer.id] = self._local.pop(buffer.id)
        return buffer.id, size

    def export_descriptor(self, descriptor: Descriptor) -> tuple[int, int]:
        """Send a descriptor that a batch holds. Returns its entry for `Payload.buffers`."""
        message, deadline = NewBuffer(next(self._ids), 0, mapped=False), time.monotonic() + _SENDING_SECONDS
        while True:
            try:
                self._announce(message, descriptor.fd)
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
            else:
                return message.id, 0

    def copy_in(self, source: torch.UntypedStorage) -> tuple[Buffer, torch.UntypedStorage]:
        """A buffer with the same bytes, and the view that reserves it."""
        view = self.allocate(source.nbytes())
        view.copy_(source)
        return vars(view)["keeps"][1].buffer, view

    def release(self, release: ReleaseBuffers) -> None:
        """Free the buffers that the main process has finished with, and forget those that it has retired."""
        for buffer_id in release.reusable:
            self._local[buffer_id] = buffer = self._sent.pop(buffer_id)
            self._free[buffer.size][buffer_id] = None
        for buffer_id in release.retired:
            del self._sent[buffer_id]

    def trim(self, batch_bytes: int) -> tuple[int, ...]:
        """After a batch, drop the buffers that recent batches have not needed. Returns their ids."""
        self._batches += 1
        self._recent_sizes.append(batch_bytes)
        allowance, dropped, now = max(3 * max(self._recent_sizes), _SMALL_BYTES), [], time.monotonic()
        for buffer in sorted(self._local.values(), key=lambda buffer: -buffer.last_used):
            allowance -= buffer.size
            buffer.spare_since = min(buffer.spare_since, now)
            is_too_dear = buffer.size >= _SMALL_BYTES and now - buffer.spare_since > _SPARE_COSTS * buffer.cost
            if allowance < 0 or is_too_dear or self._batches - buffer.last_used > 4 * _RECENT_BATCHES:
                dropped.append(buffer.id)
                self._drop(buffer)
        return tuple(dropped)

    def clear(self) -> None:
        """Forget every buffer, as the main process has. One that is still in use lasts as long as its views."""
        for buffer in list(self._local.values()):
            self._drop(buffer)
        self._sent.clear()

    def _drop(self, buffer: Buffer) -> None:
        del self._local[buffer.id]
        self._free[buffer.size].pop(buffer.id, None)
        if buffer.shared and buffer.reservation_ref() is None:
            # Unmapping is not enough: every fork of the main process, such as another loader's worker, has it mapped.
            linux.free_pages(buffer.storage.data_ptr(), buffer.size)

    def _create(self, needed: int) -> Buffer:
        # Up to a quarter extra lets batches of similar sizes share buffers. Untouched pages cost nothing.
        step = max(1 << max(needed.bit_length() - 3, 0), mmap.PAGESIZE)
        size, began = -(-needed // step) * step, time.thread_time()
        try:
            buffer = self._create_shared(size)
            linux.populate(buffer.storage.data_ptr(), needed)
        except ConnectionError:
            raise
        except OSError:  # out of descriptors, of room, or of descriptors in flight, which need not cost the batch
            buffer = Buffer(next(self._ids), size, torch.UntypedStorage(size), shared=False)
        self._local[buffer.id], buffer.cost = buffer, time.thread_time() - began
        return buffer

    def _create_shared(self, size: int) -> Buffer:
        fd = linux.anonymous_file(size)
        try:
            buffer = Buffer(next(self._ids), size, _map(fd, size))
            self._announce(NewBuffer(buffer.id, size), fd)
        finally:
            os.close(fd)
        return buffer


class _ViewToken:
    """Lives as long as any of the main process's views of a buffer."""

    use: _BufferUse


class _BufferUse(weakref.ref[_ViewToken]):
    """A weak reference that tells when the main process has finished with a buffer.

    Its callback must be written in C, as `deque.append` is: Python would swallow a Ctrl-C that came during a callback
    written in Python.
    """

    buffer_id: int
    size: int
    was_forked = False  # A process that was forked meanwhile has a view too, and nothing tells when that one ends.


class BufferMap:
    """The main process's mappings of one worker's shared buffers. The supervisor's thread calls it.

    `add` maps a new buffer, `storage_for` gives a storage over it for one batch, and `take_released` lists the buffers
    whose batches have since been dropped, on any thread, so that the worker's `BufferPool` may fill them again.
    """

    def __init__(self) -> None:
        self._mapped: dict[int, torch.UntypedStorage] = {}
        self._descriptors: dict[int, Descriptor] = {}
        self._in_use: dict[int, _BufferUse] = {}
        self._ended: deque[_BufferUse] = deque()

    def add(self, buffer: NewBuffer, fd: int) -> None:
        if not buffer.mapped:
            self._descriptors[buffer.id] = Descriptor(fd)
            return
        try:
            self._mapped[buffer.id] = _map(fd, buffer.size)
        finally:
            os.close(fd)

    def storage_for(self, buffer_id: int | bytes, size: int) -> Any:
        """The storage, or `Descriptor`, for an entry of `Payload.buffers`. A buffer is in use while it has a view."""
        if isinstance(buffer_id, bytes):
            ctypes.memmove((storage := torch.UntypedStorage(size)).data_ptr(), buffer_id, size)
            return view_of(storage, size)
        if buffer_id in self._descriptors:
            return self._descriptors.pop(buffer_id)
        token = _ViewToken()
        self._in_use[buffer_id] = token.use = use = _BufferUse(token, self._ended.append)
        use.buffer_id, use.size = buffer_id, size
        if len(_live_views) >= _MAX_LIVE_VIEWS:
            return view_of(self._mapped[buffer_id][0:size].clone(), size)
        _live_views.add(weakref.ref(token, _live_views.discard))
        return view_of(self._mapped[buffer_id], size, token)

    def drop(self, buffer_ids: tuple[int, ...]) -> None:
        for buffer_id in buffer_ids:
            self._mapped.pop(buffer_id, None)

    @property
    def has_released_much(self) -> bool:
        """Whether it is worth a message of its own to say so. Any thread may ask."""
        return bool(self._ended) and sum(use.size for use in self._ended.copy()) >= _SMALL_BYTES

    def take_released(self) -> ReleaseBuffers | None:
        if not self._ended:
            return None
        release = ReleaseBuffers([], [])
        while self._ended:
            use = self._in_use.pop(self._ended.popleft().buffer_id)
            (release.retired if use.was_forked else release.reusable).append(use.buffer_id)
        self.drop(tuple(release.retired))
        return release
