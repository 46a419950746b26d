"""Under `stream_recovery="restart"`, a stream that has failed begins anew. It must then give other samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.utils.data import get_worker_info

from resilient_loader.checksum import Checksums, checksum_of, checksums_of
from resilient_loader.compat import torch_internals
from resilient_loader.errors import ReplayError
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.transport.worker_state import StreamProgress

_OPENING = 8  # batches. A field of few values, such as a label, is then hardly the same by chance.


class Restarts:
    """Those of one process's share of a stream."""

    def __init__(self, dataset: Any, config: FetchConfig) -> None:
        self._dataset, self._config, self._count = dataset, config, 0
        self._anew: list[Checksums] | None = None  # of the first batches since this epoch's latest restart

    def begin_epoch(self) -> None:
        self._anew = None

    def add(self, progress: StreamProgress) -> None:
        """A stream that takes its seed from `get_worker_info` would otherwise give the same samples again."""
        self._count, self._anew = self._count + 1, []
        if (worker := get_worker_info()) is not None:
            place = [self._config.base_seed, progress.epoch, progress.batches, self._count]
            torch_internals.become_worker(worker.id, worker.num_workers, checksum_of(place) % 2**62, worker.dataset)

    def follow(self, progress: StreamProgress, batch: Any) -> StreamProgress:
        """Keep the checksums of an epoch's first batches, and compare those after a restart with them."""
        if self._anew is None and len(progress.opening) == progress.batches < _OPENING:
            return progress._replace(opening=(*progress.opening, checksums_of(batch, progress.checksum_version)))
        if self._anew is not None and len(self._anew) < _OPENING and self._config.options.verify:
            self._anew.append(checksums_of(batch, progress.checksum_version))
            _refuse_a_repeat(progress.opening or (progress.first_checksums,), self._anew)
        return progress

    def is_epoch_over(self, batches: int) -> bool:
        """A restart must not lengthen an epoch that webdataset's `with_epoch` has fixed: ranks that differ deadlock."""
        if not any(cls.__module__.startswith("webdataset.") for cls in type(self._dataset).__mro__):
            return False
        length, size = vars(self._dataset).get("nsamples"), self._config.batch_size or 1
        if not isinstance(length, int) or length <= 0:
            return False
        return (batches + 1) * size > length if self._config.drop_last else batches * size >= length


def _refuse_a_repeat(opening: Sequence[Checksums], anew: Sequence[Checksums]) -> None:
    """Each has the checksums of some first batches. Augmentations may differ while the keys or labels repeat."""
    if not 0 < len(anew) <= len(opening):
        return
    same = [
        field
        for field in anew[0]
        if all(old.get(field) == new.get(field) for old, new in zip(opening, anew, strict=False))
    ]
    varies = any(len({batch[field] for batch in anew if field in batch}) > 1 for field in same)
    is_constant = len(opening) > 1 and all(batch == opening[0] for batch in opening)
    if (len(same) == len(anew[0]) and not is_constant) or (varies and len(anew) == _OPENING):
        raise ReplayError(
            'under stream_recovery="restart" the stream gives the samples again that it began with. Take its seed from '
            'get_worker_info().seed or from the global generators, or use stream_recovery="exact"'
        )
