"""Name a sample so that it can be found: by its index inside `Subset` and `ConcatDataset`, and by its files.

A name leads the user to delete or repair something, so it says only what is certain.
"""

from __future__ import annotations

import bisect
import contextlib
import copy
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from resilient_loader.errors import name_index
from resilient_loader.resources.edges import attributes_of

_MAX_DEPTH = 8
_WRAPPERS = (Subset, ConcatDataset)
_TABLES = (list, tuple, range, np.ndarray, torch.Tensor)  # Any other sequence might answer differently each time.


def name_sample(index: Any, dataset: Any = None, files: Sequence[str] = ()) -> str:
    """Such as "index 35 (index 7 of the ImageFolder in dataset.dataset; opened '/data/7.jpg')"."""
    inner, place = _locate(dataset, index)
    details = [f"{name_index(inner)} of {place}"] if place else []
    details += [f"opened {', '.join(map(repr, files))}"] if files else []
    return name_index(index) + _in_parentheses(details)


def name_indices(indices: Sequence[Any], suffix: str, dataset: Any) -> str:
    """The same for several samples. `suffix` follows their own indices."""
    by_place = defaultdict(list)
    for inner, place in (_locate(dataset, index) for index in indices):
        by_place[place].append(inner)
    details = [f"{name_index(inner)} of {place}" for place, inner in by_place.items() if place]
    return name_index(list(indices)) + suffix + _in_parentheses(details)


def outline(dataset: Any, depth: int = 0) -> Any:
    """What `name_sample` needs of a dataset, as it is now. The script may shuffle a subset that workers have copied.

    Each innermost dataset is there as its class.
    """
    if depth < _MAX_DEPTH and _is_subset(dataset):
        table: Any = dataset.indices
        table = table.clone() if torch.is_tensor(table) else copy.copy(table)
        return Subset(outline(dataset.dataset, depth + 1), table)
    if depth < _MAX_DEPTH and _is_concatenation(dataset):
        copied: Any = object.__new__(ConcatDataset)
        copied.datasets = [
            outline(part, depth + 1) if issubclass(cls := type(part), _WRAPPERS) else cls for part in dataset.datasets
        ]
        copied.cumulative_sizes = list(dataset.cumulative_sizes)
        return copied
    return type(dataset)


def _in_parentheses(details: list[str]) -> str:
    return f" ({'; '.join(details)})" if details else ""


def _locate(dataset: Any, index: Any) -> tuple[Any, str]:
    """The index in the innermost dataset, and words for that dataset. They are empty if it is `dataset` itself."""
    path = ""
    with contextlib.suppress(IndexError, TypeError):  # The index is out of range, or is no integer.
        for _ in range(_MAX_DEPTH):
            if _is_subset(dataset):
                index, dataset, step = dataset.indices[_integer(index)], dataset.dataset, ".dataset"
            elif _is_concatenation(dataset):
                ends = dataset.cumulative_sizes
                part = bisect.bisect_right(ends, among_all := range(ends[-1])[_integer(index)])
                start = ends[part - 1] if part else 0
                index, dataset, step = among_all - start, dataset.datasets[part], f".datasets[{part}]"
            else:
                break
            path += step
    name = (dataset if issubclass(type(dataset), type) else type(dataset)).__name__
    plain = index.tolist() if isinstance(index, torch.Tensor | np.generic) else index
    return plain, f"the {name} in dataset{path}" if path else ""


def _integer(index: Any) -> int:
    if getattr(index, "ndim", 0):
        raise TypeError("a tensor with one item converts to an integer, but selects a batch")
    return operator.index(index)


def _is_subset(dataset: Any) -> bool:
    attributes = attributes_of(dataset)
    return _reads_like(dataset, Subset) and "dataset" in attributes and type(attributes.get("indices")) in _TABLES


def _is_concatenation(dataset: Any) -> bool:
    parts = map(attributes_of(dataset).get, ("datasets", "cumulative_sizes"))
    return _reads_like(dataset, ConcatDataset) and all(type(part) is list for part in parts)


def _reads_like(dataset: Any, base: type) -> bool:
    """A subclass that reads in its own way may map its indices in its own way."""
    names = ("__getitem__", "__getitems__")
    is_inherited = all(getattr(type(dataset), name, None) is getattr(base, name, None) for name in names)
    return is_inherited and "__getitems__" not in attributes_of(dataset)
