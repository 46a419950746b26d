"""Pickle a batch: small tensors inside the message, large ones in shared buffers, the rest as multiprocessing would."""

from __future__ import annotations

import ctypes
import io
import itertools
import operator
import os
import pickle
import socket
import threading
from collections.abc import Sequence
from multiprocessing import connection, resource_sharer
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from resilient_loader.compat import cpython
from resilient_loader.transport.buffers import MIN_SHARED_BYTES, Buffer, BufferPool, view_of
from resilient_loader.transport.class_refs import class_reference
from resilient_loader.transport.descriptors import Descriptor, max_per_batch
from resilient_loader.transport.messages import Payload

_PROTOCOL = pickle.DEFAULT_PROTOCOL  # as in torch's loader: it decides an array's byte order and whether it is writable

_PLAIN_INDICES = frozenset({int, str, type(None)})
_DUP_FD = getattr(resource_sharer, "DupFd", None)  # Windows has none.

# `ctypes.memmove` lets go of the GIL, and getting that back from another thread takes longer than a small copy.
_copy_with_gil: Any = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

# A storage in a pickle: a list of its bytes, or of its position among the shared buffers. Tensors that share a storage
# share the list, and the first to be loaded puts the storage there. Each global that a pickle names costs an import.
_StorageRef = list[Any]

_unpacking = threading.local()


class PickledBatch(NamedTuple):
    """A pickled batch whose buffers still belong to the worker. Drop the batch, and then call `export_buffers`."""

    data: bytes
    buffers: list[tuple[Buffer, int]]
    reserved: list[torch.UntypedStorage]
    descriptors: list[Descriptor]


def pickle_batch(batch: object, buffer_pool: BufferPool | None) -> PickledBatch:
    """Pickle a batch. Its large tensors and arrays are put into the pool's buffers, if they are not there yet."""
    file = io.BytesIO()
    pickler = _BatchPickler(file, buffer_pool)
    pickler.dump(batch)
    return PickledBatch(file.getvalue(), pickler.buffers, pickler.reserved, pickler.descriptors)


def export_buffers(pickled: PickledBatch, buffer_pool: BufferPool | None) -> Payload:
    """Export the batch's buffers to the main process. One that the worker still has a view of is copied first."""
    if buffer_pool is None or not (pickled.buffers or pickled.descriptors):
        return Payload(pickled.data)
    pickled.reserved.clear()
    # Holding the reservations keeps the garbage collector from freeing a buffer in the middle of this.
    reservations = {buffer: buffer.reservation_ref() for buffer, _ in pickled.buffers}
    # A buffer that is still reserved is copied, and the copy could overwrite one that is not. So those go first.
    unreserved_first = sorted(pickled.buffers, key=lambda entry: reservations[entry[0]] is not None)
    entries = {buffer: buffer_pool.export(buffer, size) for buffer, size in unreserved_first}
    # The pickle counts buffers from the start of the entries, and descriptors from their end.
    descriptors = [buffer_pool.export_descriptor(descriptor) for descriptor in reversed(pickled.descriptors)]
    return Payload(pickled.data, (*(entries[buffer] for buffer, _ in pickled.buffers), *descriptors))


def pack(value: object) -> Payload:
    """Pickle a value without shared buffers, so that all its bytes are inside the message."""
    return Payload(pickle_batch(value, None).data)


def pack_indices(item: Any, spares: Sequence[Any]) -> Payload:
    """`pack((item, spares))`, but quick for the usual list of numbers, or of a stream's Nones."""
    if type(item) is list and _PLAIN_INDICES.issuperset(map(type, itertools.chain(item, spares))):
        return Payload(pickle.dumps((item, spares)))
    return pack((item, spares))


def dumps_without_descriptors(value: object) -> bytes:
    """A pickle that can be loaded any number of times. Raises TypeError if `value` holds a socket or the like."""
    file = io.BytesIO()
    _SelfContainedPickler(file, None).dump(value)
    return file.getvalue()


def unpack(packed: Payload, storages: Sequence[torch.UntypedStorage] = ()) -> Any:
    """Load a payload. `storages` has one storage for each of its `buffers`."""
    _unpacking.storages = storages
    try:
        return pickle.loads(packed.data)
    finally:
        _unpacking.storages = ()


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _is_small_view(tensor: torch.Tensor) -> bool:
    """Whether its storage is far larger than it is. A row of a huge tensor must not take the whole of it along."""
    return tensor.untyped_storage().nbytes() > 2 * tensor.nbytes + 1024


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """A clone. Some dtypes, such as `uint4`, have no copying of their own."""
    if tensor.itemsize == 1 and not tensor.is_neg():
        return tensor.view(torch.uint8).clone().view(tensor.dtype)
    return tensor.clone()


def _reduce_special_tensor(tensor: torch.Tensor) -> Any:
    """A subclass, or a tensor that requires grad, is pickled by its own rule. A small view is cloned first."""
    has_data = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not (has_data and tensor.is_leaf and is_dense(tensor) and _is_small_view(tensor)):
        return NotImplemented
    with torch.no_grad():
        copy = _compact(tensor.as_subclass(torch.Tensor)).as_subclass(type(tensor))
    vars(copy).update(vars(tensor))  # first, because a subclass's `__torch_function__` may need them
    if tensor.requires_grad:
        copy.requires_grad_()
    return operator.getitem, ([copy], 0)


class _BatchPickler(pickle.Pickler):
    """Pickles one batch, and collects the shared buffers and the descriptors that must be sent with it."""

    def __init__(self, file: io.BytesIO, buffer_pool: BufferPool | None) -> None:
        super().__init__(file, _PROTOCOL)
        self._buffer_pool = buffer_pool
        self.buffers: list[tuple[Buffer, int]] = []
        self.reserved: list[torch.UntypedStorage] = []
        self.descriptors: list[Descriptor] = []
        self._storage_refs: dict[torch.UntypedStorage, _StorageRef] = {}

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is FunctionType or cls is torch.dtype:
            return NotImplemented
        reduction = self._reduce(obj, cls)
        if reduction is NotImplemented and (reduce := cpython.multiprocessing_reducers().get(cls)):
            return reduce(obj)
        return reduction

    def _reduce(self, obj: Any, cls: type) -> Any:
        if (cls is torch.Tensor or cls is torch.nn.Parameter) and obj.is_cuda and obj.is_leaf:
            # torch sends a handle to the sender's memory, which is lost if that worker is replaced or killed.
            return _move_to_gpu, (obj.detach().cpu(), obj.get_device(), cls, obj.requires_grad)
        if cls is torch.Tensor and not obj.requires_grad:
            return self._reduce_tensor(obj)
        if issubclass(cls, torch.Tensor):
            return _reduce_special_tensor(obj)
        if cls is torch.UntypedStorage and obj.device.type == "cpu":
            return _load_storage, (self._refer_to(obj),)
        if cls is np.ndarray and self._buffer_pool and obj.nbytes >= MIN_SHARED_BYTES:
            plain = obj.dtype.isnative and not obj.dtype.hasobject  # a pickle may swap bytes, which torch needs
            return self._reduce_array(obj, self._buffer_pool) if plain else NotImplemented
        if cls is _DUP_FD and self._buffer_pool and len(self.descriptors) < max_per_batch():
            self.descriptors.append(Descriptor(obj.detach()))
            return _load_storage, ([-len(self.descriptors)],)
        if issubclass(cls, type):
            return class_reference(obj) or NotImplemented
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if not is_dense(tensor):
            return tensor.__reduce_ex__(_PROTOCOL) if tensor.is_quantized else NotImplemented
        if _is_small_view(tensor) or tensor.is_conj() or tensor.is_neg():
            tensor = _compact(tensor)
        layout = _DTYPE_NAMES[tensor.dtype], tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _load_tensor, (self._refer_to(tensor.untyped_storage()), *layout)

    def _refer_to(self, storage: torch.UntypedStorage) -> _StorageRef:
        if storage not in self._storage_refs:
            self._storage_refs[storage] = [self._place(storage)]
        return self._storage_refs[storage]

    def _place(self, storage: torch.UntypedStorage) -> bytes | int:
        size = storage.nbytes()
        if size < MIN_SHARED_BYTES or self._buffer_pool is None:
            return ctypes.string_at(storage.data_ptr(), size) if size else b""
        buffer = self._buffer_pool.buffer_of(storage)
        if buffer is None:
            buffer, view = self._buffer_pool.copy_in(storage)
            self.reserved.append(view)
        self.buffers.append((buffer, size))
        return len(self.buffers) - 1

    def _reduce_array(self, array: np.ndarray[Any, Any], buffer_pool: BufferPool) -> Any:
        layout = array.shape, array.dtype, "F" if array.flags.fnc else "C"
        storage = buffer_pool.allocate(array.nbytes)
        self.reserved.append(storage)
        _rebuild_array(storage, *layout)[...] = array
        return _private_array, (storage, *layout)


class _SelfContainedPickler(_BatchPickler):
    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is _DUP_FD:
            os.close(obj.detach())
        if cls is _DUP_FD or issubclass(cls, socket.socket | connection.Connection):
            raise TypeError("a descriptor cannot be part of this pickle")
        return super().reducer_override(obj)


def _load_tensor(
    storage: _StorageRef, dtype: str, offset: int, shape: tuple[int, ...], stride: tuple[int, ...]
) -> torch.Tensor:
    return torch.empty(0, dtype=_DTYPES[dtype], device="cpu").set_(_load_storage(storage), offset, shape, stride)


def _load_storage(ref: _StorageRef) -> Any:
    """The storage, or the `Descriptor` at a negative position."""
    if type(ref[0]) is int:
        return _unpacking.storages[ref[0]]
    if type(ref[0]) is bytes:
        ref[0] = _inline_storage(ref[0])
    return ref[0]


def _move_to_gpu(tensor: torch.Tensor, device: int, cls: type, requires_grad: bool) -> torch.Tensor:
    tensor = tensor.cuda(device)
    return (
        torch.nn.Parameter(tensor, requires_grad) if cls is torch.nn.Parameter else tensor.requires_grad_(requires_grad)
    )


def _rebuild_array(
    storage: torch.UntypedStorage, shape: tuple[int, ...], dtype: Any, order: Any
) -> np.ndarray[Any, Any]:
    return np.ndarray(shape, dtype, torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy(), order=order)


def _private_array(storage: torch.UntypedStorage, *layout: Any) -> np.ndarray[Any, Any]:
    """An array from torch's loader is private memory, which a later fork cannot change."""
    return _rebuild_array(storage, *layout).copy(order="K")


def _inline_storage(data: bytes) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(len(data))  # aligned as torch aligns: some kernels round differently otherwise
    if not data:
        return storage
    _copy_with_gil(storage.data_ptr(), data, len(data))
    return view_of(storage, len(data))
