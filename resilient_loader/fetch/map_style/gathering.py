"""Read a batch of a `TensorDataset` with one gather for each tensor. That gives what `default_collate` would stack."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from resilient_loader.compat import torch_internals

_METHODS = {cls: dict(vars(cls)) for cls in (Subset, TensorDataset)}
_INTEGERS = frozenset({int, np.int64})


def may_gather(dataset: Any, collate_fn: Any) -> bool:
    """Only for torch's very classes: a subclass, or a patch, may do anything."""
    while type(dataset) is Subset and _is_as_in_torch(dataset):
        dataset = dataset.dataset
    is_stock = collate_fn is default_collate and torch_internals.collates_tensors_as_usual()
    return is_stock and type(dataset) is TensorDataset and _is_as_in_torch(dataset)


def gather(dataset: Any, indices: Sequence[Any]) -> list[torch.Tensor] | None:
    """None if the samples must be read one by one, as for a negative index or one that is out of range."""
    try:
        while type(dataset) is Subset and _INTEGERS.issuperset(map(type, indices)):
            indices, dataset = _chosen(dataset.indices, indices), dataset.dataset
        if type(dataset) is not TensorDataset or not _INTEGERS.issuperset(map(type, indices)):
            return None
        rows = torch.frombuffer(array("q", indices), dtype=torch.int64)
        if all(map(_is_ordinary, dataset.tensors)):
            return [tensor.index_select(0, rows) for tensor in dataset.tensors]
    except (LookupError, OverflowError, RuntimeError, TypeError, ValueError):
        pass
    return None


def _is_as_in_torch(dataset: Any) -> bool:
    methods, originals = vars(type(dataset)), _METHODS[type(dataset)]
    is_unpatched = all(methods.get(name) is originals.get(name) for name in ("__getitem__", "__getitems__"))
    return is_unpatched and "__getitems__" not in vars(dataset)


def _chosen(among: Any, positions: Sequence[Any]) -> list[Any]:
    if type(among) in (torch.Tensor, np.ndarray):
        return among[list(positions)].tolist() if among.dtype in (torch.int64, np.int64) else [None]
    return list(map(among.__getitem__, positions)) if type(among) in (list, tuple, range) else [None]


def _is_ordinary(tensor: Any) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
    return is_dense and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized) and tensor.is_contiguous()
