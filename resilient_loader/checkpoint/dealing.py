"""Deal what is left of an epoch out to any number of ranks.

`DistributedSampler` gives rank r the items `order[r::ranks]` of one order, the same for any number of ranks.
After k batches of b samples on each rank, the first `k * b * ranks` items are used. The others can be dealt out in the
same way to other ranks, in batches of another size.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DistributedSampler

from resilient_loader.checkpoint.rng_registry import RngStates


class Shard(NamedTuple):
    """A sampler's part of the data. Under tensor or pipeline parallelism, several ranks have the same one."""

    num_replicas: int
    rank: int


class Remainder(NamedTuple):
    """What an epoch had left when its ranks or its batch size changed."""

    used: int  # how many items of the order all ranks together had been given
    rng_states: RngStates  # the epoch and the generator states that the order comes from


class Dealer:
    """Gives any shard's batches of a loader's `DistributedSampler`. It iterates only over copies of the sampler.

    `deal(order(), 0, shard, batch_size)` equals `usual_batches()`, unless a subclass shards or batches in its own way.
    """

    def __init__(self, index_sampler: Any) -> None:
        self._batch_sampler = index_sampler if isinstance(index_sampler, BatchSampler) else None
        self.sampler: Any = index_sampler if self._batch_sampler is None else getattr(index_sampler, "sampler", None)

    @property
    def is_distributed(self) -> bool:
        return isinstance(self.sampler, DistributedSampler)

    @property
    def shard(self) -> Shard:
        return Shard(self.sampler.num_replicas, self.sampler.rank)

    @property
    def batch_size(self) -> int | None:
        return None if self._batch_sampler is None else self._batch_sampler.batch_size

    def order(self) -> list[Any]:
        """The whole epoch, as a single rank would get it. It has one item too many if a subclass never ends."""
        whole = copy.copy(self.sampler)
        whole.num_replicas, whole.rank = 1, 0
        whole.num_samples = whole.total_size = len(whole.dataset)
        return list(itertools.islice(whole, whole.total_size + 1))

    def usual_batches(self) -> Iterable[Any]:
        """What the loader's own samplers give in a whole epoch."""
        sampler: Iterable[Any] = copy.copy(self.sampler)
        if self._batch_sampler is None:
            return sampler
        batch_sampler = copy.copy(self._batch_sampler)
        batch_sampler.sampler = sampler
        return batch_sampler

    def deal(self, order: Sequence[Any], used: int, shard: Shard, batch_size: int | None) -> Iterator[Any]:
        """A shard's batches of `order[used:]`, which is cut or padded as the sampler does with a whole epoch."""
        end = used + self._samples_each(len(order) - used, shard) * shard.num_replicas
        items = (order[place % len(order)] for place in range(used + shard.rank, end, shard.num_replicas))
        return items if batch_size is None else iter(BatchSampler(items, batch_size, self._drops_last_batch))

    def count(self, samples: int, shard: Shard, batch_size: int | None) -> int:
        """How many batches each rank gets when so many samples are dealt out."""
        full, left_over = divmod(self._samples_each(samples, shard), batch_size or 1)
        return full + bool(left_over and not self._drops_last_batch)

    @property
    def _drops_last_batch(self) -> bool:
        return self._batch_sampler is not None and self._batch_sampler.drop_last

    def _samples_each(self, samples: int, shard: Shard) -> int:
        each, left_over = divmod(samples, shard.num_replicas)
        return each + bool(left_over and not self.sampler.drop_last)
