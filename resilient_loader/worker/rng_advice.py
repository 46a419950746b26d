"""Notice a dataset's own random generator, which every worker and every epoch starts from the same state."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import numpy as np
import torch

from resilient_loader import random_state
from resilient_loader.resources.object_graph import Node, ObjectGraph
from resilient_loader.transport.messages import Advice

_SOURCES = (np.random.SeedSequence, np.random.BitGenerator)
_WATCHED_BATCHES = 16
_HORIZON = 1_000_000  # raw draws; a batch that takes more is not recognised


class RepeatedDrawDetector:
    """Made before `worker_init_fn`, and asked after each batch. A generator that was seeded anew gets no advice."""

    def __init__(self, graph: ObjectGraph) -> None:
        self._before: list[tuple[Node, Any]] = []
        for node in own_generators(graph):
            with contextlib.suppress(Exception):  # A subclass may refuse, and advice is not worth a failed job.
                self._before.append((node, copy_of(node.obj)))
        self._batches = 0

    def advice(self) -> Advice | None:
        """Each generator is judged once, after the first of the early batches that moves it."""
        self._batches += 1
        for node, before in list(self._before) if self._batches <= _WATCHED_BATCHES else ():
            if self._repeats(node, before):
                return Advice(
                    "own generator",
                    f"{node.path} is a random generator that every worker, and every epoch, starts from the same "
                    "state, so they repeat their augmentations. Draw from torch, random or numpy.random instead, or "
                    "seed it in worker_init_fn from torch.utils.data.get_worker_info().seed. If it orders a stream's "
                    "shards, keep it alike in all workers, and seed it for each epoch",
                )
        return None

    def _repeats(self, node: Node, before: Any) -> bool:
        with contextlib.suppress(Exception):
            if random_state.state_of(node.obj) != random_state.state_of(before):
                self._before = [entry for entry in self._before if entry[0] is not node]
                return goes_on_from(node.obj, before)
        return False


def own_generators(graph: ObjectGraph) -> list[Node]:
    """Those that are drawn from. One that is spawned from, or advanced, is a way to seed each worker."""
    drawn_from = (node for node in graph.generators if not isinstance(node.obj, _SOURCES))
    return [node for node in drawn_from if random_state.is_own(node.obj) and not node.in_handle][:16]


def goes_on_from(generator: Any, earlier: Any) -> bool:
    """Whether it got from the state of `earlier` to its own by drawing, and not by seeding. `earlier` is used up."""
    return _upcoming(earlier, _HORIZON).find(_upcoming(copy_of(generator), 4)) > 0


def copy_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return torch.Generator().set_state(generator.get_state())
    return copy.deepcopy(generator)


def _upcoming(generator: Any, count: int) -> bytes:
    if isinstance(generator, torch.Generator):
        return torch.randint(1 << 16, (count,), generator=generator, dtype=torch.int32, device="cpu").numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.random_raw(count).tobytes()
    return bytes(generator.bytes(4 * count) if hasattr(generator, "bytes") else generator.randbytes(4 * count))
