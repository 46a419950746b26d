"""What goes into a fetcher, and what comes out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from resilient_loader.errors import WorkerError
from resilient_loader.fetch.naming import name_indices, name_sample
from resilient_loader.recovery.effects.opened import OpenedFiles, data_files
from resilient_loader.retry.policy import GaveUp
from resilient_loader.retry.transient import is_transient
from resilient_loader.transport.batches import pack
from resilient_loader.transport.exceptions import unpack_error
from resilient_loader.transport.messages import Payload, SampleFailure
from resilient_loader.transport.status import WHOLE_BATCH

_NAMED_INDICES = 8  # in a message about a whole batch


class WorkLabel(NamedTuple):
    """How messages and events name a sample, a batch or other work."""

    name: str
    index: Any = None

    def packed_index(self) -> Payload:
        try:
            return pack(self.index)
        except Exception:  # without workers, an index need not pickle
            return pack(repr(self.index))


def stream_label(position: int) -> WorkLabel:
    return WorkLabel(f"index {position} of the stream", position)


@dataclass
class BatchRequest:
    """One batch to fetch. A sample's position counts through `indices`, and then on through `spares`."""

    number: int
    item: Any  # as the sampler gave it
    indices: Sequence[Any]
    spares: Sequence[Any] = ()  # other indices of this epoch, which may replace a lost sample
    failed: dict[int, bytes] = field(default_factory=dict)  # positions that the supervisor has given up
    one_at_a_time: bool = False  # so that a crash shows which sample caused it
    dataset: Any = None  # where it is known, labels say what an index stands for in it
    opened: OpenedFiles | None = None  # likewise, which files a sample had opened

    def index_at(self, position: int) -> Any:
        return self.indices[position] if position < len(self.indices) else self.spares[position - len(self.indices)]

    def failure_at(self, position: int) -> GaveUp:
        error = unpack_error(self.failed[position])
        return GaveUp(error, exhausted=isinstance(error, WorkerError) or is_transient(error))

    def label(self, position: int = WHOLE_BATCH) -> WorkLabel:
        if position < 0 and len(self.indices) != 1:
            more = f" and {len(self.indices) - _NAMED_INDICES} more" if len(self.indices) > _NAMED_INDICES else ""
            return WorkLabel(f"the batch with {name_indices(self.indices[:_NAMED_INDICES], more, self.dataset)}")
        index = self.index_at(max(position, 0))
        return WorkLabel(name_sample(index, self.dataset, data_files(self.paths_at(position))), index)

    def paths_at(self, position: int) -> Sequence[Any]:
        return self.opened.paths_of((self.number, max(position, 0))) if self.opened else ()


def list_indices(item: Any, batched: bool) -> Sequence[Any]:
    if not batched or isinstance(item, slice):
        return [item]
    return item if type(item) is list else list(item)


class FetchedBatch(NamedTuple):
    batch: Any
    tried: int  # samples asked for
    samples: int  # samples in the batch
    losses: tuple[SampleFailure, ...] = ()
    concurrency: int = 0  # under "auto", the number that it has come to
