"""Choose the iterator for a loader, ours or torch's own."""

from __future__ import annotations

from multiprocessing.process import BaseProcess
from typing import Any, cast

import torch.utils.data
from torch.utils.data import IterableDataset

from resilient_loader.compat.torch_internals import stock_iterator
from resilient_loader.iterators.base import BaseIterator
from resilient_loader.iterators.context import IteratorContext
from resilient_loader.iterators.multi_process import MultiProcessIterator
from resilient_loader.iterators.single_process import SingleProcessIterator
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.resources.thread_safety import refuse_thread_unsafe, stays_at_one


def make_iterator(loader: torch.utils.data.DataLoader[Any], iterator_context: IteratorContext) -> BaseIterator:
    iterator_context = check_concurrency(loader, iterator_context)
    if loader.num_workers == 0:
        return SingleProcessIterator(loader, iterator_context)
    loader.check_worker_number_rationality()
    if has_foreign_workers(loader):
        return _leave_to_torch(loader, iterator_context)
    return MultiProcessIterator(loader, iterator_context)


def has_foreign_workers(loader: object) -> bool:
    """Whether its `multiprocessing_context` starts something other than processes, as MONAI's starts threads."""
    process = getattr(getattr(loader, "multiprocessing_context", None), "Process", BaseProcess)
    return isinstance(process, type) and not issubclass(process, BaseProcess)


def _leave_to_torch(loader: torch.utils.data.DataLoader[Any], iterator_context: IteratorContext) -> BaseIterator:
    problem = f"the workers of {type(loader.multiprocessing_context).__name__} are not processes"
    remedy = "Leave multiprocessing_context out. For threads, use num_workers=0 and concurrency"
    if iterator_context.tracker is not None:
        raise ValueError(f"{problem}, so StatefulDataLoader cannot save their position. {remedy}")
    consequence = "this loader is left to torch and is not protected: none of resilient_loader's options has any effect"
    iterator_context.history.reporter.advise("foreign workers", f"{problem}, so {consequence}. {remedy}")
    return cast(BaseIterator, stock_iterator(loader))


def check_concurrency(loader: torch.utils.data.DataLoader[Any], iterator_context: IteratorContext) -> IteratorContext:
    """The context to iterate with. If threads cannot read the dataset, a number raises, and "auto" becomes 1."""
    options, advise = iterator_context.options, iterator_context.history.reporter.advise
    if options.concurrency == 1:
        if options.hedge:
            raise ValueError('hedge=True needs threads for its second tries: set concurrency above 1, or to "auto"')
        return iterator_context
    try:
        if isinstance(loader.dataset, IterableDataset):
            raise ValueError("concurrency needs a map-style dataset: a stream gives its samples one after the other")
        refuse_thread_unsafe(ObjectGraph({"dataset": loader.dataset}), advise)
    except ValueError as refusal:
        if options.concurrency != "auto":
            raise
        advise(*stays_at_one(refusal))
        return iterator_context._replace(options=options.without_threads())
    return iterator_context
