"""Small values in a form that survives JSON and `torch.load(weights_only=True)`. Checkpoints store this form.

A value that fetching has set may be a secret, such as a token. So text counts as plain only as a key or an item of a
container, and only if a log could show it.
"""

from __future__ import annotations

import base64
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch

from resilient_loader.scrubbing import scrub

MAX_ITEMS, MAX_BYTES = 256, 4096

_NUMBERS = (type(None), bool, int, float)
_SEQUENCES = {cls.__name__: cls for cls in (list, tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {cls.__name__: cls for cls in (dict, OrderedDict, Counter, defaultdict)}
_MAX_DEPTH = 4


class NotPlain(Exception):
    """The value is too large, or holds some other kind of object."""


def freeze(value: Any, most: float = MAX_ITEMS) -> Any:
    """Raises `NotPlain` for a value with more than `most` items in all."""

    def frozen(part: Any, depth: int, *, may_be_text: bool) -> Any:
        nonlocal most
        cls = type(part)
        if cls in _NUMBERS or (cls is str and may_be_text and len(part) <= MAX_BYTES and scrub(part) == part):
            return part
        if cls is np.ndarray or cls is torch.Tensor or issubclass(cls, np.number | np.bool_):
            return _freeze_array(part)
        is_container = cls is _SEQUENCES.get(cls.__name__) or cls is _MAPPINGS.get(cls.__name__)
        if not is_container or depth > _MAX_DEPTH or (most := most - len(part)) < 0:
            raise NotPlain
        if cls.__name__ in _SEQUENCES and {int}.issuperset(map(type, items := list(part))):
            return {cls.__name__: items}
        if cls.__name__ in _SEQUENCES:
            return {cls.__name__: [frozen(item, depth + 1, may_be_text=True) for item in list(part)]}
        pairs = [(frozen(key, depth + 1, may_be_text=True), item) for key, item in list(part.items())]
        return {cls.__name__: [[key, frozen(item, depth + 1, may_be_text=False)] for key, item in pairs]}

    return frozen(value, 0, may_be_text=False)


def thaw(frozen: Any) -> Any:
    """A deque comes back with no `maxlen`, and a defaultdict with no factory: fill the dataset's own with them."""
    if not isinstance(frozen, dict):
        return frozen
    ((kind, parts),) = frozen.items()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(thaw, parts))
    if kind in _MAPPINGS:
        items = {thaw(key): thaw(item) for key, item in parts}
        return _MAPPINGS[kind](None, items) if kind == "defaultdict" else _MAPPINGS[kind](items)
    dtype, shape, data = parts
    array = np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
    return {"ndarray": array, "Tensor": torch.from_numpy(array) if kind == "Tensor" else None}.get(kind, array[()])


def _freeze_array(value: Any) -> dict[str, Any]:
    try:
        array = value.clone().numpy() if type(value) is torch.Tensor and value.nbytes <= MAX_BYTES else value
    except (RuntimeError, TypeError):  # It is on a GPU, needs a gradient, or has a type that numpy lacks.
        raise NotPlain from None
    if type(array) is torch.Tensor or array.dtype.kind not in "biufc" or array.nbytes > MAX_BYTES:
        raise NotPlain
    return {type(value).__name__: [array.dtype.str, list(array.shape), base64.b64encode(array.tobytes()).decode()]}
