"""Choose the iterator for a loader, ours or torch's own."""

from __future__ import annotations

from typing import Any

import torch.utils.data
from torch.utils.data import IterableDataset

from resilient_loader.iterators.base import BaseIterator
from resilient_loader.iterators.context import IteratorContext
from resilient_loader.iterators.multi_process import MultiProcessIterator
from resilient_loader.iterators.single_process import SingleProcessIterator
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.resources.thread_safety import refuse_thread_unsafe


def make_iterator(loader: torch.utils.data.DataLoader[Any], iterator_context: IteratorContext) -> BaseIterator:
    check_concurrency(loader, iterator_context)
    if loader.num_workers == 0:
        return SingleProcessIterator(loader, iterator_context)
    loader.check_worker_number_rationality()
    return MultiProcessIterator(loader, iterator_context)


def check_concurrency(loader: torch.utils.data.DataLoader[Any], iterator_context: IteratorContext) -> None:
    if iterator_context.options.concurrency == 1:
        return
    if isinstance(loader.dataset, IterableDataset):
        raise ValueError("concurrency needs a map-style dataset: a stream gives its samples one after the other")
    refuse_thread_unsafe(ObjectGraph({"dataset": loader.dataset}), iterator_context.history.reporter.advise)
