"""The interface that every source of batches has."""

from __future__ import annotations

from typing import Protocol

from resilient_loader.fetch.batch import BatchRequest, FetchedBatch
from resilient_loader.transport.worker_state import WorkerState


class Fetcher(Protocol):
    """Fetches the batches of one process, in the order of their requests.

        fetcher.begin_epoch(0)
        fetcher.submit(request)
        fetched, state = fetcher.fetch(request), fetcher.state()

    `submit` may be called from another thread than the rest.
    """

    def begin_epoch(self, epoch: int) -> None:
        """Open a stream for this epoch, unless its restored state is from this epoch already."""

    def submit(self, request: BatchRequest) -> None:
        """Announce a request as early as possible, so that threads can start on it."""

    def fetch(self, request: BatchRequest) -> FetchedBatch | None:
        """The batch, or None at the end of a stream. Raises the user's error, with a note that names the sample."""

    def state(self) -> WorkerState:
        """What another fetcher needs in order to go on after the latest batch."""

    def close(self) -> None: ...
