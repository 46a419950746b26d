"""Notice random generators from which several workers draw the same numbers."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from resilient_loader import random_state
from resilient_loader.checksum import checksum_of
from resilient_loader.recovery.holdings import Holdings
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.worker.rng_advice import copy_of, goes_on_from, own_generators

Mark = tuple[str, int]  # a generator's name, and the checksum of a state from which a worker has drawn

_WATCHED_BATCHES = 8
_NAMED = 2  # generators in a message
_GLOBAL = {
    "torch's global generator": torch.default_generator,
    "the random module": random.getstate.__self__,  # type: ignore[attr-defined]
    "numpy.random": np.random.get_state.__self__,  # type: ignore[attr-defined]
}


class DrawWatcher:
    """In a worker, after `worker_init_fn`.

    A generator that is seeded for each sample is healthy, and so is one that only orders a stream's shards: the first
    does not go on from its earlier state, and the second stands still after the first batch.
    """

    def __init__(self, graph: ObjectGraph, holdings: Holdings, *, is_stream: bool) -> None:
        self._holdings, self._is_stream, self._batches = holdings, is_stream, 0
        self._generators = _GLOBAL | {node.path: node.obj for node in own_generators(graph)}
        self._at_start = {name: copy_of(generator) for name, generator in self._generators.items()}
        self._latest = self._states()

    def marks(self) -> list[Mark]:
        """Call this after each batch."""
        self._batches += 1
        if self._batches > _WATCHED_BATCHES:
            return []
        before, self._latest = self._latest, self._states()
        moved = [name for name in before.keys() & self._latest.keys() if before[name] != self._latest[name]]
        if self._is_stream and self._batches == 1:
            return []
        marks = []
        for name in moved:
            if (start := self._at_start.pop(name, None)) is not None:
                mark = name, checksum_of(random_state.state_of(start))
                marks += [mark] if goes_on_from(self._generators[name], start) else []
            if self._batches > 1 and not self._is_stream:  # This shows one that is made or seeded on first use.
                marks.append((name, checksum_of([self._batches, before[name], self._latest[name]])))
        return marks

    def _states(self) -> dict[str, Any]:
        states = {name: random_state.state_of(generator) for name, generator in self._generators.items()}
        self._holdings.note(by_fetching=True)  # This finds those that have been built since.
        own = {path: place.read() for path, place in self._holdings.view.generators.items()}
        return {name: checksum_of(it) for name, it in (own | states).items()}


class DrawComparison:
    """In the main process."""

    def __init__(self) -> None:
        self._workers: dict[Mark, set[int | None]] = defaultdict(set)

    def add(self, worker: int | None, marks: list[Mark]) -> None:
        for mark in marks:
            self._workers[mark].add(worker)

    def mistakes(self) -> Iterator[str]:
        """One for the global generators, and one for the dataset's own, of which each transform may have one."""
        names = sorted({name for (name, _), workers in self._workers.items() if len(workers) > 1})
        if shared := [name for name in names if name in _GLOBAL]:
            yield _explain(shared, "leave the seeding to the loader")
        if own := [name for name in names if name not in _GLOBAL]:
            yield _explain(own, "draw from torch, random or numpy.random")


def _explain(names: list[str], other_remedy: str) -> str:
    listed = ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
    return (
        f"augmentations repeat across workers: all draw the same numbers from {listed}. "
        f"In worker_init_fn, seed from torch.utils.data.get_worker_info().seed, or {other_remedy}"
    )
