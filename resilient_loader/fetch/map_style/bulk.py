"""Read a batch with one call of `__getitems__`. That may pad or mix the samples, so a batch is never split."""

from __future__ import annotations

from functools import partial
from typing import Any

from resilient_loader.checksum import checksums_of
from resilient_loader.fetch.batch import BatchRequest
from resilient_loader.fetch.map_style.sample import SampleFetcher, SampleRun
from resilient_loader.transport.messages import Advice
from resilient_loader.transport.status import WHOLE_BATCH

SERIAL_REQUESTS = Advice(
    "serial requests",
    "concurrency helps little here: the dataset's __getitems__ gets whole batches, and sends their requests one after "
    "another. If it treats each sample by itself, wrap the dataset in a class with only __len__ and __getitem__",
)


class WholeBatches:
    """`[indices]` reads that batch."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, indices: Any) -> Any:
        # The dataset may edit the list, and a retry needs it as it was.
        return self._dataset.__getitems__(indices.copy() if type(indices) is list else indices)


def fetch_whole(batches: SampleFetcher, request: BatchRequest, run: SampleRun) -> Any:
    """On a thread of `concurrency`, from a source of `WholeBatches`. Raises `GaveUp`."""
    retrier, read = batches.retrier, partial(run.read, batches.source, request.item)
    run.begin(WHOLE_BATCH)
    try:
        return read()
    except Exception as error:
        redo = retrier.redo(run.origin, checksums_of).note_failure(error)
        return retrier.retry(error, read, redo, request.label, run.status_row, run.began)
