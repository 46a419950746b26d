"""The copy of a loader that a check reads, so that the user's own stays as it is."""

from __future__ import annotations

import contextlib
import copy
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from resilient_loader.compat import torch_internals
from resilient_loader.fetch.batch import list_indices
from resilient_loader.iterators.factory import has_foreign_workers
from resilient_loader.resources.object_graph import ObjectGraph

_PREFETCH = 16  # The answers are small, and the other workers go on while one is held up.
_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class IndexSource:
    """The items of a copy of a loader's sampler, up to a number of samples. An error ends them, and is kept."""

    def __init__(self, loader: DataLoader[Any], max_samples: int | None) -> None:
        self._batched, self._max_samples = loader.batch_sampler is not None, max_samples
        self.error: Exception | None = None
        self.was_cut = False
        self.was_copied = True
        try:
            self._items = _copy_of(torch_internals.index_sampler(loader), loader.dataset)
        except Exception:  # It holds a generator, say, which reading would use up.
            self.was_copied, indices = False, SequentialSampler(loader.dataset)  # type: ignore[arg-type]
            self._items = BatchSampler(indices, loader.batch_size or 1, False) if self._batched else indices
        is_plain = self._batched and type(self._items) is BatchSampler
        sampler = self._items.sampler if is_plain else self._items
        # Whether any two samples may come to share a batch.
        self.mixes = is_plain and self._items.batch_size > 1 and _is_random(sampler)
        if is_plain:
            self._items = BatchSampler(sampler := _every_index(sampler), self._items.batch_size, drop_last=False)
        elif not self._batched:
            self._items = sampler = _every_index(sampler)
        self.total = max_samples
        with contextlib.suppress(Exception):  # A sampler need not know its length.
            size = len(sampler if is_plain or not self._batched else loader.dataset)  # type: ignore[arg-type]
            self.total = min(size, max_samples or size)

    def __iter__(self) -> Iterator[Any]:
        left = self._max_samples
        try:
            for item in self._items:
                if left == 0:
                    self.was_cut = True
                    return
                if left is not None:
                    item = list(item) if self._batched and isinstance(item, Iterator) else item
                    if len(indices := list_indices(item, self._batched)) > left:
                        self.was_cut = True
                        yield list(itertools.islice(indices, left))
                        return
                    left -= len(indices)
                yield item
        except Exception as error:
            self.error = error


def copy_loader(loader: DataLoader[Any], indices: IndexSource | None, *, in_process: bool) -> DataLoader[Any]:
    """A loader without workers gets one unless `in_process` is set, so that a crash or a hang can be survived."""
    arguments: dict[str, Any] = {}
    if indices is None:
        arguments.update(batch_size=loader.batch_size)
    elif loader.batch_sampler is None:
        arguments.update(batch_size=None, sampler=indices)
    else:
        arguments.update(batch_sampler=indices)
    if loader.num_workers:
        context = None if has_foreign_workers(loader) else loader.multiprocessing_context
        arguments.update(multiprocessing_context=context, worker_init_fn=loader.worker_init_fn)
    elif not in_process:
        arguments.update(multiprocessing_context="fork", worker_init_fn=_pass_for_the_main_process)
    if not in_process:
        is_stream = isinstance(loader.dataset, IterableDataset)
        arguments.update(num_workers=loader.num_workers or 1, prefetch_factor=2 if is_stream else _PREFETCH)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # The user's own loader has said so.
        return DataLoader(loader.dataset, collate_fn=loader.collate_fn, generator=torch.Generator(), **arguments)


def _pass_for_the_main_process(worker: int) -> None:
    torch_internals.forget_worker_info()
    if hasattr(torch_internals.collate_functions[torch.Tensor], "__self__"):  # A worker's rule promotes no dtype.
        torch_internals.collate_functions[torch.Tensor] = torch_internals.collate_tensors


def _copy_of(sampler: Any, dataset: Any) -> Any:
    """A deep copy, which has the datasets and the handles in common with the original."""
    graph = ObjectGraph({"sampler": sampler}, stop_at=[dataset])
    shared = [dataset, *(node.obj for node in (*graph.instances(Dataset), *graph.handles))]
    return copy.deepcopy(sampler, {id(obj): obj for obj in shared})


def _is_random(sampler: Any) -> bool:
    return type(sampler) in _RANDOM_SAMPLERS or (type(sampler) is DistributedSampler and sampler.shuffle)


def _every_index(sampler: Any) -> Iterable[Any]:
    """One epoch of these samplers leaves out samples that another epoch, or another rank, would get."""
    if type(sampler) is WeightedRandomSampler:
        return SubsetRandomSampler(sampler.weights.nonzero().flatten().tolist())
    if type(sampler) is RandomSampler and (sampler.replacement or len(sampler) != len(sampler.data_source)):
        return RandomSampler(sampler.data_source)
    if type(sampler) is DistributedSampler:
        return (RandomSampler if sampler.shuffle else SequentialSampler)(sampler.dataset)  # type: ignore[arg-type]
    return sampler  # type: ignore[no-any-return]
