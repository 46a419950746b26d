"""Call a slow `state_dict` only now and then, and still give a replacement the exact state.

In between, a worker's state stays the one from the last call, with the requests that it has served since. A replacement
loads that state, and fetches those batches again. Checkpoints do not use this: they hold no indices.
"""

from __future__ import annotations

from resilient_loader.errors import WorkerError, annotate
from resilient_loader.fetch.batch import BatchRequest, FetchedBatch, list_indices
from resilient_loader.fetch.fetcher import Fetcher
from resilient_loader.fetch.state.dataset_state import DatasetState
from resilient_loader.transport.batches import pack, unpack
from resilient_loader.transport.messages import Payload, WorkerState

_MAX_UNSAVED = 256  # batches; their indices are sent with every result


class SparingFetcher:
    """A `Fetcher` for a map-style dataset in a worker. It goes on from `state`, which `fetcher` has loaded."""

    def __init__(self, fetcher: Fetcher, dataset_state: DatasetState, state: WorkerState, *, batched: bool) -> None:
        self._fetcher, self._dataset_state = fetcher, dataset_state
        self._state: WorkerState | None = None  # None if a new one has to be taken
        for packed in state.unsaved:
            self._fetch_again(packed, batched)

    def begin_epoch(self, epoch: int) -> None:
        self._fetcher.begin_epoch(epoch)

    def submit(self, request: BatchRequest) -> None:
        self._fetcher.submit(request)

    def fetch(self, request: BatchRequest) -> FetchedBatch | None:
        state, self._state = self._state, None
        if state is None or self._dataset_state.is_due or len(state.unsaved) >= _MAX_UNSAVED:
            return self._fetcher.fetch(request)
        packed = pack(request.item)  # before the dataset can edit it
        fetched = self._fetcher.fetch(request)
        if fetched and not fetched.losses:  # what has failed here might succeed in a replacement
            self._state = state._replace(unsaved=(*state.unsaved, packed))
        return fetched

    def state(self) -> WorkerState:
        self._state = self._state or self._fetcher.state()
        return self._state

    def close(self) -> None:
        self._fetcher.close()

    def _fetch_again(self, packed: Payload, batched: bool) -> None:
        item = unpack(packed)
        self._fetcher.submit(request := BatchRequest(-1, item, list_indices(item, batched)))
        try:
            if (fetched := self._fetcher.fetch(request)) and fetched.losses:
                raise WorkerError(fetched.losses[0].message)
        except Exception as error:
            annotate(error, "Raised while a new worker fetched earlier batches again, to restore the dataset's state.")
            raise
