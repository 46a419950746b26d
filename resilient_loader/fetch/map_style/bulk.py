"""Read a batch with one call of `__getitems__`. That may pad or mix the samples, so only a plain loop is split."""

from __future__ import annotations

from functools import partial
from typing import Any

from resilient_loader.fetch.batch import BatchRequest
from resilient_loader.fetch.map_style.plain_loop import only_loops
from resilient_loader.fetch.map_style.sample import SampleFetcher, SampleRun, has_bulk_read
from resilient_loader.transport.messages import Advice
from resilient_loader.transport.status import POSITION, WHOLE_BATCH

SERIAL_REQUESTS = Advice(
    "serial requests",
    "concurrency helps little here: the dataset's __getitems__ gets whole batches, and sends their requests one after "
    "another. If it treats each sample by itself, wrap the dataset in a class with only __len__ and __getitem__",
)


def needs_whole_batches(dataset: Any) -> bool:
    """Under `concurrency`."""
    return has_bulk_read(dataset) and not only_loops(dataset)


def source_for_threads(dataset: Any) -> Any:
    """What a thread indexes, for a loader that makes batches."""
    if needs_whole_batches(dataset):
        return WholeBatches(dataset)
    return _SingleSamples(dataset) if has_bulk_read(dataset) else dataset


class _SingleSamples:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        return self._dataset.__getitems__([index])[0]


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
