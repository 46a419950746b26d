"""Notice a stream that gives every worker the same samples."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from resilient_loader.checksum import checksum_of
from resilient_loader.diagnostics.check.shapes import is_container, parts_of

_COMPARED_SAMPLES = 100_000  # of each worker
_OPENING = 64  # samples, whose parts are compared as well
_NEARLY_ALL = 0.9


class Fingerprints(NamedTuple):
    """Of one batch."""

    samples: list[int]
    parts: list[dict[str, int]]
    knows_its_worker: bool


class Fingerprinter:
    """In a worker. It sees whether the stream asks which worker it is in, as any that shards itself must."""

    def __init__(self, *, was_told: bool) -> None:
        self._knows_its_worker = was_told
        if (info := get_worker_info()) is None:
            return

        def read(info: object, name: str) -> Any:
            self._knows_its_worker |= name in ("id", "seed")
            return object.__getattribute__(info, name)

        watched = type(type(info).__name__, (type(info),), {"__slots__": (), "__getattribute__": read})
        object.__setattr__(info, "__class__", watched)

    def take(self, samples: Sequence[Any], position: int) -> Fingerprints:
        parts = [
            {path: checksum_of(part) for path, part in parts_of(sample) if not is_container(part)}
            for sample in samples[: max(_OPENING - position, 0)]
        ]
        whole = list(map(checksum_of, samples)) if position < _COMPARED_SAMPLES else []
        return Fingerprints(whole, parts, self._knows_its_worker)


class ShardComparison:
    """In the main process."""

    def __init__(self) -> None:
        self._samples: dict[int | None, list[int]] = defaultdict(list)
        self._openings: dict[int | None, list[dict[str, int]]] = defaultdict(list)
        self._knows_its_worker = False

    def add(self, worker: int | None, fingerprints: Fingerprints) -> None:
        self._samples[worker] += fingerprints.samples
        self._openings[worker] += fingerprints.parts
        self._knows_its_worker |= fingerprints.knows_its_worker

    def mistakes(self) -> Iterator[str]:
        if any(itertools.starmap(self._are_alike, itertools.pairwise(self._samples))):
            yield (
                "the stream is not sharded: its workers yield the same samples, so an epoch has each several times. "
                "In __iter__, use torch.utils.data.get_worker_info() to give each worker its share"
            )

    def _are_alike(self, one: int | None, other: int | None) -> bool:
        """Samples that recur within one worker, such as labels or resampled shards, may recur in two by chance."""
        fewer, more = sorted((self._samples[one], self._samples[other]), key=len)
        if len(fewer) > 1 and len(set(fewer) & set(more)) >= _NEARLY_ALL * len(fewer):
            return True
        pairs = list(zip(self._openings[one], self._openings[other], strict=False))
        if self._knows_its_worker or len(pairs) < 2:
            return False
        # Augmentations make the samples differ, but leave some part alone, such as a label or a key.
        common = [path for path in pairs[0][0] if all(mine.get(path) == theirs.get(path) for mine, theirs in pairs)]
        varies = any(len({mine.get(path) for mine, _ in pairs}) > 1 for path in common)
        return varies or 0 < len(common) == len(pairs[0][0])
