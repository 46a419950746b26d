"""Version 3 of the checksum, the current one: a cheap number for each field of a batch.

A field that is drawn with no seed can then be left out of a comparison. Each field is read as in version 2, except that
a large array counts by pieces from all along it.
"""

from __future__ import annotations

import ctypes
from collections import UserDict
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from resilient_loader.checksum.deferred import Deferred
from resilient_loader.checksum.objects import attributes_in
from resilient_loader.checksum.version_2 import checksum_of, head_of

Checksums = Mapping[str, int]  # by the path of a field

FLOATS = "."  # ends the path of a field of floating-point numbers

_MAX_FIELDS, _MAX_DEPTH = 64, 3
_MAX_PARTS = 16  # of a tuple or a list that is taken for a sample, and not for a row of values
_PIECES, _PIECE_BYTES = 512, 64
_EXACT_IN_JSON = 2**53 - 1
_MEMORY = ctypes.c_char * (1 << 46)  # a view of any length is sliced from this
_ARRAYS = (torch.Tensor, np.ndarray)
_LEAVES = frozenset({*_ARRAYS, bool, bytes, float, int, str})


class _OnItsWay:
    """The first rows of a GPU's tensor, which are being copied to pinned memory. Nothing waits for that."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._shape, self._head = tuple(tensor.shape), head_of(tensor.detach()).to("cpu", non_blocking=True, copy=True)
        self._arrival = torch.cuda.current_stream(tensor.get_device()).record_event()

    def checksum(self) -> int:
        self._arrival.synchronize()
        return checksum_of([self._shape, self._head])


def checksums_of(batch: Any) -> Checksums:
    """Those of a batch on a GPU are `Deferred`."""
    checksums: dict[str, Any] = {}
    _add_fields(batch, "", _MAX_DEPTH, checksums, is_column=False)
    if _OnItsWay not in map(type, checksums.values()):
        return checksums
    return Deferred(lambda: {path: it if type(it) is int else it.checksum() for path, it in checksums.items()})


def fold(running: Checksums, batch: Checksums) -> Checksums:
    """The checksums of a stream so far, with one more batch. Its fields may have other names each time."""
    if type(batch) is Deferred:
        return Deferred(lambda: fold(running, dict(batch)), after=running)
    folded = dict(running)
    for path, checksum in batch.items():
        path = path if path in folded or len(folded) < _MAX_FIELDS else "others"
        folded[path] = xxh3_64_intdigest(checksum.to_bytes(8, "little"), folded.get(path, 0)) & _EXACT_IN_JSON
    return folded


def _add_fields(value: Any, path: str, depth: int, checksums: dict[str, Any], *, is_column: bool) -> None:
    """A column is a list with one field of each sample."""
    if (cls := type(value)) is torch.Tensor or cls is np.ndarray:
        is_on_gpu = cls is torch.Tensor and value.is_cuda and value.layout is torch.strided and not value.is_nested
        checksums[path + FLOATS * _has_floats(value)] = _OnItsWay(value) if is_on_gpu else _of_array(value)
        return
    fields, are_columns = _split(value, is_column=is_column) if depth else (None, False)
    if fields and len(checksums) + len(fields) <= _MAX_FIELDS:
        for key, field in fields.items():
            _add_fields(field, f"{path}[{key!r}]", depth - 1, checksums, is_column=are_columns)
        return
    path += FLOATS * _has_floats(value)
    if cls is list and value and type(value[0]) in _ARRAYS:
        distinct = dict(zip(map(id, value), value, strict=True))  # Every sample may have the same one.
        by_id = {key: _of_array(it) if type(it) in _ARRAYS else checksum_of(it) for key, it in distinct.items()}
        checksums[path] = checksum_of(list(map(by_id.get, map(id, value))))
    else:
        checksums[path] = checksum_of(value)


def _has_floats(value: Any) -> bool:
    for _ in range(_MAX_DEPTH):
        value = value[0] if type(value) in (list, tuple) and value else value
    if type(value) is torch.Tensor:
        return value.is_floating_point()
    return type(value) is float or (issubclass(type(value), (np.ndarray, np.generic)) and value.dtype.kind == "f")


def _split(value: Any, *, is_column: bool) -> tuple[Mapping[Any, Any] | None, bool]:
    """The fields of a value, if it has any, and whether they are columns."""
    is_sequence = issubclass(type(value), (list, tuple))
    if is_sequence and value and (first := _parts_of(value[0])) and len(set(map(type, value))) == 1:
        samples: Any = value if type(value[0]) in (dict, list, tuple) else list(map(_parts_of, value))
        if None not in samples and set(map(len, samples)) == {len(first)}:
            try:
                return {key: list(map(itemgetter(key), samples)) for key in first}, True
            except KeyError:
                pass
    return None if is_column else _parts_of(value), False


def _parts_of(value: Any) -> Mapping[Any, Any] | None:
    if (cls := type(value)) in _LEAVES:
        return None
    if issubclass(cls, (list, tuple)):
        return dict(enumerate(value)) if len(value) <= _MAX_PARTS else None
    if issubclass(cls, dict):
        parts = value if cls is dict else dict(dict.items(value))
    elif UserDict in cls.__mro__:
        parts = attributes_in(value)["data"]
    elif hasattr(cls, "__dataclass_fields__"):
        parts = attributes_in(value)
    else:
        return None
    return parts if len(parts) <= _MAX_FIELDS and {str, int}.issuperset(map(type, parts)) else None


def _of_array(array: Any) -> int:
    if type(array) is np.ndarray:
        if array.dtype.hasobject or not array.flags.c_contiguous or not array.size:
            return checksum_of(array)
        memory: Any = array.reshape(-1).view(np.uint8).data
    elif array.is_cpu and array.layout is torch.strided and not array.is_nested and array.is_contiguous():
        if array.is_conj() or array.is_neg() or array.is_quantized or not (address := array.data_ptr()):
            return checksum_of(array)
        memory = memoryview(_MEMORY.from_address(address))[: array.nbytes]
    else:
        return checksum_of(array)
    if (size := len(memory)) > 2 * _PIECES * _PIECE_BYTES:
        step = ((size - _PIECE_BYTES) // (_PIECES - 1) - 1) | 1  # An odd step meets every part of a sample.
        memory = np.ndarray((_PIECES, _PIECE_BYTES), np.uint8, memory, strides=(step, 1)).tobytes()
    return xxh3_64_intdigest(memory, size) & _EXACT_IN_JSON
