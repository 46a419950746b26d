"""What a fetcher is built from: the loader's settings, and the user's objects."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from resilient_loader.compat import linux
from resilient_loader.fetch.scanner import Scanner
from resilient_loader.options import Options

UserObjects = dict[str, Any]

_HEDGE_THREADS = 64  # for second tries, and for the losers that have not returned yet


@dataclass(frozen=True)
class FetchConfig:
    """The settings, as they were when the iterator was made."""

    options: Options
    num_workers: int
    batched: bool
    is_stream: bool
    batch_size: int | None
    drop_last: bool
    persistent: bool
    shares_buffers: bool = False
    base_seed: int = 0
    pipe_seed: int | None = None
    for_checkpoints: bool = False  # a dataset's own state must then be exact after every batch
    snapshot_every: int = 1
    for_comparison: bool = False  # Its workers only show whether a launcher gives the right samples.
    has_delivered: bool = False  # the loader has given samples before this iterator
    handles_own_errors: bool = False  # in an earlier epoch, the dataset has gone on after a failed request
    found_concurrency: int = 1  # the number that `concurrency="auto"` had come to in the last epoch
    scanner: Scanner | None = None  # only under `check`

    @classmethod
    def of(cls, loader: DataLoader[Any], options: Options) -> FetchConfig:
        batched, is_stream = loader.batch_sampler is not None, isinstance(loader.dataset, IterableDataset)
        batching = batched, is_stream, loader.batch_size, loader.drop_last
        return cls(options, loader.num_workers, *batching, loader.persistent_workers, linux.AVAILABLE)

    @property
    def in_worker(self) -> bool:
        """If not, the fetcher shares its process, and so the global generators, with the training loop."""
        return self.num_workers > 0

    @property
    def may_lose_items(self) -> bool:
        """Whether the user has accepted that a recovery loses or repeats samples."""
        return not self.options.verify or (self.is_stream and self.options.stream_recovery != "exact")

    @property
    def num_threads(self) -> int:
        """The threads that run user code: the one that collates, and at most so many for `concurrency`."""
        if self.options.concurrency == 1:
            return 1
        return 1 + self.options.max_concurrency + _HEDGE_THREADS * self.options.hedge

    @property
    def plain(self) -> FetchConfig:
        """A copy that pickles. The callables that a worker needs travel among the `UserObjects`."""
        return replace(self, options=replace(self.options, reinit_fn=None, retry_on=(), keep_shared=(), on_event=None))


def collect_user_objects(dataset: Any, collate_fn: Any, worker_init_fn: Any, options: Options) -> UserObjects:
    """The keys begin the attribute paths in messages, as in `dataset.reader.conn`."""
    return {
        "dataset": dataset,
        "collate_fn": collate_fn,
        "worker_init_fn": worker_init_fn,
        "reinit_fn": options.reinit_fn,
        "retry_on": options.retry_on,
    }
