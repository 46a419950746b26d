"""Memory that forks share. Another interpreter maps the same memory, because a copy would miss later writes."""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np
import psutil
import torch

from resilient_loader.resources.adapters.base import Adapter, CannotShare, Reduction, added_state, with_state
from resilient_loader.resources.adapters.files import FD_DIRECTORY, Location

_MAPS = "/proc/self/maps"

_private_arrays = ContextVar("private_arrays", default=False)
_private_maps: WeakKeyDictionary[mmap.mmap, "_CopiedOnWrite"] = WeakKeyDictionary()
_is_shared_cache: WeakKeyDictionary[mmap.mmap, bool] = WeakKeyDictionary()  # a dataset may hold a million views of one


class _Mapping(NamedTuple):
    shared: bool
    writable: bool
    offset: int
    inode: int
    path: str


@contextlib.contextmanager
def arrays_made_private(private: bool) -> Iterator[None]:
    """torch's loader gives a spawned worker a copy of an array, so an edit in place must not reach the array's file."""
    token = _private_arrays.set(private)
    try:
        yield
    finally:
        _private_arrays.reset(token)


class _CopiedOnWrite:
    """Is pickled in the place of the mmap behind some arrays, and unpickles as a copy-on-write map of the same file."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = weakref.ref(memory)

    def __reduce__(self) -> Reduction:
        _, source, *_ = _reduce_mmap(cast(mmap.mmap, self._memory()))
        return _open_mmap, (*source, True)


def _address(buffer: Any) -> int:
    if isinstance(buffer, torch.Tensor):
        return buffer.untyped_storage().data_ptr()
    array = buffer if isinstance(buffer, np.ndarray) else np.frombuffer(buffer, np.uint8)
    return int(array.__array_interface__["data"][0])


def _mapping(memory: mmap.mmap) -> _Mapping:
    """An mmap object tells neither its file nor its flags, but the kernel does."""
    address = _address(memory)
    with contextlib.suppress(FileNotFoundError), open(_MAPS, errors="surrogateescape") as maps:
        for line in maps:
            span, permissions, offset, _, inode, *path = line.rstrip("\n").split(maxsplit=5)
            start, end = (int(edge, 16) for edge in span.split("-"))
            if start <= address < end:
                shared, writable = "s" in permissions, "w" in permissions
                return _Mapping(shared, writable, int(offset, 16) + address - start, int(inode), "".join(path))
    raise CannotShare("this system does not tell which file it maps")


def _file_of(mapping: _Mapping) -> str | int:
    """The path of the mapped file, or a descriptor if it has no path any more."""
    with contextlib.suppress(OSError):
        if os.stat(mapping.path).st_ino == mapping.inode:
            return mapping.path
    for fd in map(int, os.listdir(FD_DIRECTORY)):  # an mmap keeps a descriptor of its file
        with contextlib.suppress(OSError):
            if os.readlink(f"{FD_DIRECTORY}/{fd}") == mapping.path and os.fstat(fd).st_ino == mapping.inode:
                return fd
    raise CannotShare("it is anonymous shared memory, which only a fork can share")


def _reduce_mmap(memory: mmap.mmap) -> Reduction:
    if memory.closed:
        return _closed_mmap, ()
    mapping, cls, state = _mapping(memory), type(memory), added_state(memory, mmap.mmap)
    if not mapping.shared and (mapping.writable or not mapping.inode):
        return with_state(_private_mmap, (cls, memory[:], memory.tell()), state)
    file = _file_of(mapping)
    location = Location.of(file) if isinstance(file, int) else Location(file, mapping.inode)
    args = (cls, location, len(memory), mapping.offset, mapping.writable, memory.tell())
    return with_state(_open_mmap, args, state)


def _open_mmap(
    cls: Any, location: Location, size: int, offset: int, writable: bool, position: int, private: bool = False
) -> mmap.mmap:
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    # The kernel refuses a private map that is larger than memory, and torch's loader could not copy one.
    if private and size < psutil.virtual_memory().total:
        access = mmap.ACCESS_COPY
    fd = location.open(os.O_RDWR if access == mmap.ACCESS_WRITE else os.O_RDONLY)
    try:
        memory: mmap.mmap = mmap.mmap.__new__(cls, fd, size, access=access, offset=offset)
    finally:
        os.close(fd)
    memory.seek(position)
    return memory


def _private_mmap(cls: Any, content: bytes, position: int) -> mmap.mmap:
    memory: mmap.mmap = mmap.mmap.__new__(cls, -1, len(content), access=mmap.ACCESS_COPY)
    memory[:] = content
    memory.seek(position)
    return memory


def _closed_mmap() -> mmap.mmap:
    with mmap.mmap(-1, 1) as memory:
        return memory


def reduce_array(array: np.ndarray[Any, Any]) -> Reduction | None:
    """A view of a mapped file, of a shared tensor or of a `multiprocessing.Array` stays a view of it."""
    owner: Any = array.base
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if owner is None or not array.size or not _is_shared(owner):
        return None
    layout = (array.shape, array.dtype, _address(array) - _address(owner), array.strides)
    state, writable = added_state(array, np.ndarray), array.flags.writeable
    if isinstance(owner, mmap.mmap) and _private_arrays.get():
        owner, writable = _private_maps.setdefault(owner, _CopiedOnWrite(owner)), True
        state.update({"_mmap": owner} if "_mmap" in state else {})
    return with_state(_view, (type(array), owner, layout, writable), state)


def _is_shared(owner: object) -> bool:
    if isinstance(owner, mmap.mmap):
        return _maps_shared_file(owner)
    if isinstance(owner, torch.Tensor):
        return bool(owner.is_shared())
    return isinstance(owner, ctypes.Array | ctypes.Structure | ctypes._SimpleCData) and hasattr(owner, "_wrapper")


def _maps_shared_file(memory: mmap.mmap) -> bool:
    if memory not in _is_shared_cache:
        if not os.path.exists(_MAPS) and memoryview(memory).readonly:
            return False
        mapping = _mapping(memory)
        if mapping.shared:
            _file_of(mapping)  # raises if there is none
        _is_shared_cache[memory] = mapping.shared
    return _is_shared_cache[memory]


def _view(cls: Any, owner: Any, layout: tuple[Any, ...], writable: bool) -> object:
    if isinstance(owner, torch.Tensor):
        owner = torch.empty(0, dtype=torch.uint8, device="cpu").set_(owner.untyped_storage()).numpy()
    shape, dtype, offset, strides = layout
    array = np.ndarray.__new__(cls, shape, dtype, owner, offset, strides)
    array.flags.writeable &= writable
    return array


def _reduce_memmap(array: Any) -> Reduction | None:
    if array.mode == "c":
        return None
    if os.path.exists(_MAPS) or array._mmap is None or not array.size:
        return reduce_array(array)
    if array.filename is None or not os.path.exists(array.filename):
        raise CannotShare("its file has no path")
    start = array.offset - array.offset % mmap.ALLOCATIONGRANULARITY
    location = Location(os.fspath(array.filename), os.stat(array.filename).st_ino)
    source = (mmap.mmap, location, len(array._mmap), start, array.mode != "r", 0, _private_arrays.get())
    layout = (array.shape, array.dtype, _address(array) - _address(array._mmap), array.strides)
    state = {name: value for name, value in vars(array).items() if name != "_mmap"}
    return with_state(_open_memmap, (type(array), source, layout, array.flags.writeable or source[-1]), state)


def _open_memmap(cls: Any, source: tuple[Any, ...], layout: tuple[Any, ...], writable: bool) -> object:
    array: Any = _view(cls, memory := _open_mmap(*source), layout, writable)
    array._mmap = memory
    return array


ADAPTERS = (
    Adapter("mmap", "mmap", reduce=_reduce_mmap),
    Adapter("numpy", "memmap", reduce=_reduce_memmap),
)
