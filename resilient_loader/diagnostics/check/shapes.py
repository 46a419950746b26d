"""Which samples are to blame when a batch cannot be collated.

The worker describes each sample by its traits: the type, dtype and sizes of each of its parts. The main process counts
them. A trait that varies within a batch which was collated is one that `collate_fn` copes with, as by padding. In a
batch that failed, the odd samples are those whose other traits differ from the usual ones of the whole dataset.
"""

from __future__ import annotations

from collections import Counter, UserDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

Trait = tuple[str, str | int]  # a part's path, and "type", "dtype", "keys", "length", "rank" or an axis
Traits = dict[Trait, Any]

_MAX_DEPTH, _MAX_PARTS = 4, 64  # A longer list is data, of which only the length counts.
_NO_USUAL_SIZE = ". No size is the usual one, so pad or resize all samples"
_ARRAYS = (torch.Tensor, np.ndarray)


def parts_of(value: Any, path: str = "sample", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The sample and what is in it, each with a path such as `sample['image']`."""
    yield path, value
    if depth < _MAX_DEPTH and is_container(value):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            yield from parts_of(item, f"{path}[{key!r}]", depth + 1)


def is_container(value: Any) -> bool:
    """A list of numbers or strings is one part, like an array. Other kinds of mapping may load what they give."""
    if isinstance(value, list):
        return 0 < len(value) <= _MAX_PARTS and not isinstance(value[0], int | float | str)
    return isinstance(value, dict | UserDict | tuple) and len(value) <= _MAX_PARTS


def traits_of(sample: Any) -> Traits:
    traits: Traits = {}
    for path, part in parts_of(sample):
        # A mix of these is collated like any one of them.
        traits[path, "type"] = "number" if isinstance(part, int | float | np.number) else type(part).__name__
        if isinstance(part, _ARRAYS) and not getattr(part, "is_nested", False):
            traits[path, "dtype"], traits[path, "rank"] = str(part.dtype).removeprefix("torch."), part.ndim
            traits.update(((path, axis), size) for axis, size in enumerate(part.shape))
        elif isinstance(part, dict | UserDict):
            traits[path, "keys"] = tuple(sorted(map(str, part)))
        elif isinstance(part, list | tuple):
            traits[path, "length"] = len(part)
    return traits


class ShapeCensus:
    """The traits of all samples so far. It lives in the main process."""

    def __init__(self) -> None:
        self._counts: dict[Trait, Counter[Any]] = defaultdict(Counter)
        self._tolerated: set[Trait] = set()
        self._usual: Traits = {}

    def add(self, batch: Sequence[Traits], *, was_collated: bool) -> None:
        is_uniform = is_alike(batch)
        for traits in batch[:1] if is_uniform else batch:
            for trait, value in traits.items():
                self._counts[trait][value] += len(batch) if is_uniform else 1
        if was_collated and not is_uniform:
            self._tolerated |= _varying(batch)

    def close(self) -> None:
        """Call this after the last `add`."""
        self._usual = {trait: counts.most_common(1)[0][0] for trait, counts in self._counts.items()}

    def odd_ones(self, batch: Sequence[Traits]) -> dict[int, str]:
        """For a batch that failed: the positions of the samples to blame, each with how it differs."""
        suspects = _varying(batch) - self._tolerated
        # If some traits have a usual value, one that has none is likely being padded, even if no batch has shown that.
        suspects = {trait for trait in suspects if self._share(trait) > 0.5} or suspects
        found = {position: self.difference(traits, suspects) for position, traits in enumerate(batch)}
        return {position: text for position, text in found.items() if text}

    def difference(self, traits: Traits, among: set[Trait]) -> str:
        """How a sample differs from the usual one in any of these traits, or an empty text."""
        for trait, value in traits.items():
            if value != self._usual[trait] and trait in among:
                path, aspect = trait
                is_size = aspect == "length" or isinstance(aspect, int)
                advice = _NO_USUAL_SIZE if is_size and self._share(trait) <= 0.5 else ""
                if aspect == "rank" or isinstance(aspect, int):
                    return f"{path} has shape {_shape(traits, path)}, not {_shape(self._usual, path)}{advice}"
                return f"{path} has {aspect} {value}, not {self._usual[trait]}{advice}"
        return ""

    def mixed_dtypes(self) -> Iterator[str]:
        for (path, aspect), counts in self._counts.items():
            if aspect == "dtype" and (path, aspect) in self._tolerated:
                mix = ", ".join(f"{count:,} of {dtype}" for dtype, count in counts.most_common())
                yield f"{path} has several dtypes ({mix}), so a batch's depends on the samples in it. Convert them"

    def _share(self, trait: Trait) -> float:
        return self._counts[trait][self._usual[trait]] / self._counts[trait].total()


def is_alike(batch: Sequence[Traits]) -> bool:
    return all(traits == batch[0] for traits in batch)


def _varying(batch: Sequence[Traits]) -> set[Trait]:
    first: Traits = {}
    return {trait for traits in batch for trait, value in traits.items() if first.setdefault(trait, value) != value}


def _shape(traits: Traits, path: str) -> list[int]:
    return [traits[path, axis] for axis in range(traits[path, "rank"])]
