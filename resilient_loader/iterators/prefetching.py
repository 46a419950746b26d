"""How many batches each worker is given in advance.

Batches come in order, so a worker that has finished its own stands idle behind another's slow one. Then the depth
grows, within a budget of bytes, wherever reading further ahead cannot change a batch or a random draw.
"""

from __future__ import annotations

from typing import Any

from torch.utils import data

from resilient_loader.options import Options
from resilient_loader.transport.messages import Payload

_MOST_BATCHES = 32  # for each worker
_BUDGET = 256 << 20  # bytes, in all the batches that torch's loader would not have asked for yet
_SLOW_BATCH = 0.005  # seconds. Beside quicker ones, the training loop's own thread is what holds the workers up.
_SLOW_PER_BYTE = 5e-9  # seconds more. A batch ahead takes a new buffer, which is dear to make and to free.
_GIVEN = "_resilient_prefetch_factor"
# These settle their whole order at the first index.
_SETTLED = (data.SequentialSampler, data.SubsetRandomSampler, data.WeightedRandomSampler, data.DistributedSampler)


def note_prefetch_factor(loader: data.DataLoader[Any], given: int | None) -> None:
    """torch stores its default in the place of None."""
    vars(loader)[_GIVEN] = given


class PrefetchDepth:
    """That of one iterator. After a `break`, persistent workers would keep the draws of the batches read ahead."""

    def __init__(self, loader: data.DataLoader[Any], options: Options) -> None:
        self.batches = self._least = loader.prefetch_factor or 0
        self._workers, self._largest, self._slowest = loader.num_workers, 1, 0.0
        is_default = self.batches == 2 and vars(loader).get(_GIVEN) is None and options.concurrency == 1
        self.may_grow = (
            is_default and loader.in_order and not loader.persistent_workers and _has_a_settled_order(loader)
        )

    def note(self, batch: Payload, seconds: float) -> None:
        self._slowest = max(self._slowest, seconds)
        self._largest = max(self._largest, len(batch.data) + batch.shared_bytes)
        self.batches = min(self.batches, self._most)

    def grow(self) -> bool:
        """Returns whether it has."""
        grows = self._slowest > _SLOW_BATCH + _SLOW_PER_BYTE * self._largest and self.batches < self._most
        self.batches += grows
        return grows

    @property
    def _most(self) -> int:
        return min(self._least + _BUDGET // (self._workers * self._largest), _MOST_BATCHES)


def _has_a_settled_order(loader: data.DataLoader[Any]) -> bool:
    """A `RandomSampler` draws again as it ends, which shows if the generator is the user's."""
    batches: Any = loader.batch_sampler
    if batches is not None and type(batches) is not data.BatchSampler:
        return False
    sampler: Any = loader.sampler if batches is None else batches.sampler
    return type(sampler) in _SETTLED or (type(sampler) is data.RandomSampler and sampler.generator is None)
