"""Start a stream from a state of its own that comes without a record of ours, as in torchdata's checkpoints."""

from __future__ import annotations

from resilient_loader import random_state
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.recovery.dataset_state import DatasetState
from resilient_loader.transport.worker_state import Point, StreamProgress, StreamSnapshot, WorkerState


def begin_at_given_state(state: WorkerState, dataset_state: DatasetState, config: FetchConfig) -> WorkerState:
    """Returns `state`, with its `saved` turned into the start of a pass. Every replay in this epoch begins there."""
    if state.saved is None:
        return state
    if state.progress is not None and state.progress.ended:
        if config.persistent or not config.in_worker:
            _load_after_end(state.saved, dataset_state)
            dataset_state.holdings.note(by_fetching=False)
        return state
    # A start after one sample or more is always loaded. How many there really were is unknown.
    start = StreamSnapshot(0, 1, {}, Point(random_state.save(), state.saved))
    return WorkerState(epoch_start=start, progress=StreamProgress(0))


def keep_given_end(state: WorkerState, start: WorkerState | None) -> WorkerState:
    """A share that had ended takes no snapshot, so its given state stays until the next epoch begins."""
    if start is not None and start.saved is not None and state.progress == start.progress:
        return state._replace(saved=start.saved)
    return state


def _load_after_end(saved: bytes, dataset_state: DatasetState) -> None:
    """Leave the dataset ready for the next epoch. Some rewind as they end, and others as they next run into the end."""
    dataset_state.load(saved)
    with random_state.preserved():
        iterator = iter(dataset_state.dataset)
        dataset_state.load_iterator(saved, iterator)
        has_rewound = next(iterator, iterator) is not iterator
    if has_rewound:
        dataset_state.load(saved)
        if iterator is dataset_state.dataset:
            dataset_state.load_iterator(saved, iterator)
