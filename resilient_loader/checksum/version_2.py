"""Version 2 of the checksum: one number for a whole value.

Numbers, text, arrays and the built-in containers of them count in full. Any other object may refer to a whole corpus,
so it gets a budget: the number of containers and objects inside it that are read. Of a large value inside such an
object, only a part is read. `objects` takes such objects apart, and none of the user's code runs.
"""

from __future__ import annotations

import ctypes
import math
from collections import UserDict
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from resilient_loader.checksum import plain_data
from resilient_loader.checksum.objects import MAX_BYTES, MAX_SCALARS, attributes_in, is_tool, parts_of
from resilient_loader.class_cache import per_class

_MAX_DEPTH = 64
_WHOLE, _OBJECT_BUDGET = math.inf, 1024.0
_MAX_ITEMS, _MAX_KEYS = 64, 256  # read of a list and of a dict inside an object
_EXACT_IN_JSON = 2**53 - 1
_SCALARS: frozenset[type] = frozenset({int, float, bool, complex, type(None)})
_LEAVES: tuple[type, ...] = (*_SCALARS, str, bytes, bytearray, torch.Tensor, np.ndarray, np.generic)
_MEMORY = ctypes.c_char * (1 << 46)  # a view of any length is sliced from this
_first = itemgetter(0)


def checksum_of(value: Any, running: int = 0) -> int:
    """Fold `value` into the `running` checksum. What cannot be read counts by its type alone."""
    return xxh3_64_intdigest(_Walk().digest(value, _WHOLE, 0), running) & _EXACT_IN_JSON


class _Walk:
    """Reads each container and object once, however often the value refers to it."""

    def __init__(self) -> None:
        # The object is kept beside its digest, so that no other takes its id.
        self._seen: dict[tuple[int, float], tuple[bytes, object]] = {}

    def digest(self, value: Any, budget: float, depth: int) -> bytes:
        cls = type(value)
        if cls is str:
            return xxh3_64_digest((value if budget == _WHOLE else value[:MAX_BYTES]).encode("utf-8", "surrogatepass"))
        if cls is int:
            return b"%x;" % value
        if cls in _SCALARS:
            return b"%a;" % value
        key = id(value), budget
        if seen := self._seen.get(key):
            return seen[0]
        self._seen[key] = b"cycle", value
        try:
            content = self._content(value, budget, depth + 1)
        except Exception:
            content = b""
        digest = xxh3_64_digest(content + cls.__name__.rstrip("_").encode())  # numpy 2 renamed bool_
        self._seen[key] = digest, value
        return digest

    def _content(self, value: Any, budget: float, depth: int) -> bytes:
        cls: type = type(value)
        if _is_array(cls):
            return _of_array(value, budget == _WHOLE, lambda items: self.digest(items, budget, depth))
        if budget < 1 or depth > _MAX_DEPTH:
            return b""
        if cls is list or cls is tuple:
            return self._of_sequence(value, budget, depth)
        if cls is dict:
            return self._of_dict(value, budget, depth)
        if issubclass(cls, dict):
            return self._of_dict(dict(dict.items(value)), budget, depth)
        if UserDict in cls.__mro__:
            return self.digest(attributes_in(value)["data"], budget, depth)
        for base in (list, tuple, set, frozenset):
            if issubclass(cls, base):
                return self._of_collection(value, base, budget, depth)
        if budget != _WHOLE and is_tool(value):
            return b""
        # The cells of a table lie many objects deep, and each of those would divide the budget.
        is_table = cls.__module__.startswith("pandas")
        return self._of_sequence(parts_of(value), _OBJECT_BUDGET if is_table else min(budget, _OBJECT_BUDGET), depth)

    def _of_collection(self, value: Any, base: Any, budget: float, depth: int) -> bytes:
        items = list(islice(base.__iter__(value), None if budget == _WHOLE else MAX_SCALARS))
        if base in (list, tuple):
            return self._of_sequence(items, budget, depth)
        if budget != _WHOLE and len(items) > _MAX_KEYS:
            return b"%d" % base.__len__(value)
        budget = _budget_per_item(budget, items)
        return b"".join(sorted([self.digest(item, budget, depth) for item in items]))

    def _of_sequence(self, items: Sequence[Any], budget: float, depth: int) -> bytes:
        encoded = plain_data.encode(items) if budget == _WHOLE else plain_data.encode(items[:MAX_SCALARS], depth=0)
        if encoded:
            return xxh3_64_digest(encoded)
        if budget != _WHOLE:
            items = items[:: math.ceil(len(items) / _MAX_ITEMS) or 1]
            budget = _budget_per_item(budget, items)
        return b"".join([self.digest(item, budget, depth) for item in items])

    def _of_dict(self, mapping: dict[Any, Any], budget: float, depth: int) -> bytes:
        if budget != _WHOLE:
            if len(mapping) > _MAX_KEYS:
                return b"%d" % len(mapping)
            budget = _budget_per_item(budget, mapping.values())
        # The order of the keys may follow string hashes, which differ between interpreters.
        digest = self.digest
        pairs = sorted([(digest(key, budget, depth), item) for key, item in mapping.items()], key=_first)
        return b"".join([key + digest(item, budget, depth) for key, item in pairs])


def _budget_per_item(budget: float, items: Collection[Any]) -> float:
    return budget / max(len(items) - sum(map(_is_leaf, map(type, items))), 1)


@per_class
def _is_leaf(cls: type) -> bool:
    return issubclass(cls, _LEAVES)


@per_class
def _is_array(cls: type) -> bool:
    if issubclass(cls, torch.Tensor):  # one that wraps other tensors is read by its attributes
        return cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ or cls.__module__.startswith("torch.nested.")
    return issubclass(cls, (np.ndarray, np.generic, bytes, bytearray, memoryview))


def _of_array(value: Any, whole: bool, digest: Callable[[Any], bytes]) -> bytes:
    cls = type(value)
    if issubclass(cls, torch.Tensor):
        is_own_class = cls is torch.Tensor or cls.__module__.startswith("torch.nested.")
        return _of_tensor(value if is_own_class else torch.Tensor.as_subclass(value, torch.Tensor), whole)
    if not issubclass(cls, (np.ndarray, np.generic)):
        return xxh3_64_digest(np.frombuffer(value, np.uint8)[: None if whole else MAX_BYTES].data)
    array = np.asarray(value)
    header = f"{array.dtype.str}{array.shape}".encode()
    if array.dtype.hasobject:
        return header + digest(array.flat[: None if whole else MAX_SCALARS].tolist())
    array = _without_repeats(array, array.strides)
    return header + xxh3_64_digest(np.ascontiguousarray(array if whole else head_of(array)).reshape(-1).view("u1").data)


def _of_tensor(tensor: torch.Tensor, whole: bool) -> bytes:
    if tensor.is_nested:
        return b"".join([_of_tensor(row, whole) for row in tensor.detach().unbind()])
    header = f"{tensor.dtype}{tuple(tensor.shape)}".encode()
    if tensor.layout is not torch.strided:
        sparse = tensor.detach().to_sparse().coalesce()
        return header + _of_tensor(sparse.indices().T, whole) + _of_tensor(sparse.values(), whole)
    if tensor.is_quantized:
        return header + _of_tensor(tensor.dequantize(), whole)
    tensor = _without_repeats(tensor, tensor.stride())
    dense = (tensor if whole and tensor.is_cpu else head_of(tensor)).cpu().resolve_conj().resolve_neg().contiguous()
    # `numpy()` would mark the storage as one that can never be resized.
    memory = memoryview(_MEMORY.from_address(address))[: dense.nbytes] if (address := dense.data_ptr()) else b""
    return header + xxh3_64_digest(memory)


def _without_repeats(array: Any, strides: tuple[int, ...]) -> Any:
    """An expanded array repeats its values, so each is read once."""
    return array[tuple(slice(None) if stride else slice(1) for stride in strides)] if 0 in strides else array


def head_of(array: Any) -> Any:
    """As many of the first rows as `MAX_BYTES` holds, or the head of the first if that alone is larger."""
    while array.nbytes > MAX_BYTES and array.ndim:
        rows = len(array) * MAX_BYTES // array.nbytes
        array = array[:rows] if rows else array[0, ...]
    return array
