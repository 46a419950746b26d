"""A batch to fetch, and a batch fetched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from resilient_loader.errors import name_index
from resilient_loader.fetch.retrier import WorkLabel
from resilient_loader.transport.messages import SampleFailure
from resilient_loader.transport.status import WHOLE_BATCH

_NAMED = 8  # indices, in a message about a whole batch


@dataclass
class BatchIndices:
    """One batch to fetch. A position counts through its indices, and then on through the spares."""

    number: int
    item: Any  # as the sampler gave it
    indices: Sequence[Any]
    spares: Sequence[Any] = ()
    failed: dict[int, str] = field(default_factory=dict)
    one_at_a_time: bool = False

    def index_at(self, position: int) -> Any:
        return self.indices[position] if position < len(self.indices) else self.spares[position - len(self.indices)]

    def label(self, position: int = WHOLE_BATCH) -> WorkLabel:
        if position < 0 and len(self.indices) != 1:
            more = f" and {len(self.indices) - _NAMED} more" if len(self.indices) > _NAMED else ""
            return WorkLabel(f"the batch with {name_index(list(self.indices[:_NAMED]))}{more}")
        return WorkLabel.sample(self.index_at(max(position, 0)))


def list_indices(item: Any, batched: bool) -> Sequence[Any]:
    if not batched or isinstance(item, slice):
        return [item]
    return item if type(item) is list else list(item)


class FetchedBatch(NamedTuple):
    batch: Any
    tried: int
    samples: int
    losses: tuple[SampleFailure, ...] = ()
