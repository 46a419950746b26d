"""All that a worker is made from."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from resilient_loader.options import Options


@dataclass(frozen=True)
class FetchConfig:
    """The part that is plain data."""

    options: Options
    num_workers: int
    base_seed: int
    pipe_seed: int | None
    batched: bool
    is_stream: bool
    batch_size: int | None
    drop_last: bool
    persistent: bool
    shares_buffers: bool
    for_checkpoints: bool  # a dataset's own state must be exact after every batch
    snapshot_every: int = 1

    @property
    def num_threads(self) -> int:
        """Threads that run user code."""
        return 1 + (self.options.concurrency if self.options.concurrency > 1 else 0)

    @property
    def plain(self) -> FetchConfig:
        """Without the user's objects: those that a worker needs are among the roots."""
        return replace(self, options=replace(self.options, reinit_fn=None, retry_on=(), keep_shared=(), on_event=None))


def collect_user_objects(dataset: Any, collate_fn: Any, worker_init_fn: Any, options: Options) -> dict[str, Any]:
    """The user's objects, under the names that messages use for them."""
    return {
        "dataset": dataset,
        "collate_fn": collate_fn,
        "worker_init_fn": worker_init_fn,
        "reinit_fn": options.reinit_fn,
        "retry_on": options.retry_on,
    }
