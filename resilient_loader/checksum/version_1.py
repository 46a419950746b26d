"""Version 1 of the checksum, which the states of format 1 hold. It is frozen: no number that it gives may change.

Only the epoch that such a state resumes is checked with it.
"""

import contextlib
import numbers
import pickle
from collections import UserDict
from collections.abc import Collection
from itertools import islice
from types import MappingProxyType
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch.utils.data import Dataset

from resilient_loader import random_state

_MAX_DEPTH = 64
# A budget above `_OBJECT_BUDGET` means that the value is not inside an object, and is read whole.
_FULL_BUDGET, _OBJECT_BUDGET = 2.0**32, 256.0
# Inside an object, no more than this is read of a list of numbers, another list, a dict, and a string or array.
_MAX_NUMBERS, _MAX_ITEMS, _MAX_KEYS, _MAX_BYTES = 4096, 16, 256, 1 << 20
_SUM_ROWS = 512
_SUM_FROM_BYTES = 1 << 16
_LEAVES = (numbers.Number, str, type(None), bytes, bytearray, memoryview, torch.Tensor, np.ndarray, np.generic)


def checksum_of(value: Any, running: int = 0) -> int:
    """Fold `value` into the `running` checksum. What cannot be read counts by its type alone."""
    return _fold(value, running, _FULL_BUDGET, 0)


def _fold(value: Any, running: int, budget: float, depth: int) -> int:
    cls = type(value)
    if cls in (int, float, bool, type(None)):
        return crc32(repr(value).encode(), running)
    if cls is str:
        return crc32(
            (value if budget > _OBJECT_BUDGET else value[:_MAX_BYTES]).encode(errors="replace") + b"\0", running
        )
    running = crc32(cls.__name__.rstrip("_").encode(), running)  # numpy 2 renamed bool_
    with contextlib.suppress(Exception):
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            value = list(value.flat if budget > _OBJECT_BUDGET else value.flat[:_MAX_ITEMS])
        if isinstance(value, _LEAVES):
            return _of_leaf(value, running, whole=budget > _OBJECT_BUDGET)
        if budget >= 1 and depth < _MAX_DEPTH:
            return _of_parts(value, running, budget, depth + 1)
    return running


def _of_parts(value: Any, running: int, budget: float, depth: int) -> int:
    whole = budget > _OBJECT_BUDGET
    if isinstance(value, list | tuple):
        head = value if whole else value[:_MAX_NUMBERS]
        if set(map(type, head)) <= {int, float}:
            return crc32(repr(head[:]).encode(), running)
        items = value if whole else value[:: -(-len(value) // _MAX_ITEMS)]
        item_budget = _budget_per_item(budget, items)
        for item in items:
            running = _fold(item, running, item_budget, depth)
        return running
    if isinstance(value, dict | UserDict | MappingProxyType | set | frozenset):
        value = value.copy() if type(value) is MappingProxyType else value
        value = value.data if isinstance(value, UserDict) else value
        if not whole and len(value) > _MAX_KEYS:
            return crc32(str(len(value)).encode(), running)
        pairs = dict.items(value) if isinstance(value, dict) else [(None, item) for item in value]
        item_budget = _budget_per_item(budget, [item for _, item in pairs])
        # Their order may follow string hashes, which differ between interpreters.
        total = sum(_fold(item, _fold(key, 0, item_budget, depth), item_budget, depth) for key, item in pairs)
        return crc32(str(total).encode(), running)
    if not whole and (callable(value) or isinstance(value, Dataset)):
        return running  # a tokenizer, a transform or the source: no part of this sample
    with random_state.preserved():
        _, arguments, *rest = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        state, members = [*rest, None, None][:2]
        parts = [*(part for part in arguments if not isinstance(part, type)), state]
        parts += [list(islice(members, _MAX_NUMBERS))] if members else []
    return _of_parts(parts, running, min(budget, _OBJECT_BUDGET), depth)


def _budget_per_item(budget: float, items: Collection[Any]) -> float:
    return budget / max(sum(not isinstance(item, _LEAVES) for item in items), 1)


def _of_leaf(value: Any, running: int, *, whole: bool) -> int:
    if isinstance(value, torch.Tensor):
        return _of_tensor(value.detach(), crc32(str(value.dtype).encode(), running), whole)
    if isinstance(value, np.ndarray | np.generic):
        running = crc32(f"{value.dtype.str}{value.shape}".encode(), running)
        return _of_bytes(np.ascontiguousarray(value if whole else _head(value)).reshape(-1).view(np.uint8), running)
    if isinstance(value, bytes | bytearray | memoryview):
        return _of_bytes(np.frombuffer(value, np.uint8)[: None if whole else _MAX_BYTES], running)
    return crc32(str(value).encode(errors="replace"), running)


def _of_tensor(tensor: torch.Tensor, running: int, whole: bool) -> int:
    if tensor.is_nested:
        return checksum_of(tensor.unbind(), running)
    running = crc32(str(tuple(tensor.shape)).encode(), running)
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return _of_tensor(sparse.values(), _of_tensor(sparse.indices().T, running, whole), whole)
    if 0 in tensor.stride():  # an expanded tensor repeats its values, so each is read once
        tensor = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
    dense = (tensor if whole and tensor.is_cpu else _head(tensor)).cpu().resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided((dense.numel(),), (1,))  # a lone element keeps any stride
    return _of_bytes(flat.view(torch.uint8).numpy(), running)


def _head(array: Any) -> Any:
    """As many of the first rows as `_MAX_BYTES` holds, and at least one."""
    return array if array.nbytes <= _MAX_BYTES else array[: max(len(array) * _MAX_BYTES // array.nbytes, 1)]


def _of_bytes(flat: np.ndarray[Any, Any], running: int) -> int:
    if flat.size < _SUM_FROM_BYTES:
        return crc32(flat.data, running)
    # Summing runs at memory speed, several times faster than a CRC, and still sees every byte.
    split = flat.size - flat.size % (8 * _SUM_ROWS)
    sums = flat[:split].view(np.uint64).reshape(_SUM_ROWS, -1).sum(axis=1)
    return crc32(flat[split:].data, crc32(sums.data, running))
