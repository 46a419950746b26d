"""Read a batch with one call of `__getitems__`. It is never split, because that may pad or mix the samples."""

from __future__ import annotations

from functools import partial
from typing import Any

from resilient_loader.fetch.batch import BatchRequest
from resilient_loader.fetch.map_style.sample import SampleFetcher, SampleRun
from resilient_loader.transport.status import POSITION, WHOLE_BATCH


class WholeBatches:
    """`[indices]` reads that batch."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, indices: Any) -> Any:
        # The dataset may edit the list, and a retry needs it as it was.
        return self._dataset.__getitems__(indices.copy() if type(indices) is list else indices)


def fetch_whole(batches: SampleFetcher, request: BatchRequest, run: SampleRun) -> Any:
    """On a thread of `concurrency`, from a source of `WholeBatches`. Raises `GaveUp`."""
    retrier = batches.retrier
    read, rewind = partial(run.read, batches.source, request.item), None

    def attempt() -> Any:
        nonlocal rewind
        rewind = rewind or run.rewind()  # There is none until an attempt has got as far as its turn.
        return rewind.redo(read, retrier.may_repeat) if rewind else read()

    run.status_row[POSITION] = WHOLE_BATCH
    try:
        return read()
    except Exception as error:
        return retrier.retry(error, attempt, request.label, run.status_row, run.began)
