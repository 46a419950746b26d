"""The class that users import."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any, Generic, TypeVar, cast

import torch.utils.data
from torch.utils.data import Dataset, Sampler

from resilient_loader.events import Event, Stats
from resilient_loader.integrations import accelerate, patching
from resilient_loader.iterators.base import BaseIterator
from resilient_loader.iterators.context import IteratorContext, history_of
from resilient_loader.iterators.factory import check_concurrency, make_iterator
from resilient_loader.iterators.prefetching import note_prefetch_factor
from resilient_loader.options import (
    Concurrency,
    MemoryLimit,
    OnError,
    Options,
    RetryOn,
    StreamRecovery,
    WatchdogTimeout,
    describe_options,
)

T_co = TypeVar("T_co", covariant=True)


class _OverridableProperty(Generic[T_co]):
    """A property that gives way to an attribute: a subclass written for torch's loader may have one of that name."""

    def __init__(self, getter: Callable[[Any], T_co]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T_co:
        return cast(T_co, self) if instance is None else self._getter(instance)


@accelerate.survives_prepare
class ResilientDataLoader(torch.utils.data.DataLoader[T_co]):
    __doc__ = f"""torch's `DataLoader`, which finishes the epoch with the batches that a faultless run would give.

    It takes all of torch's arguments, with torch's meaning, and these by keyword:

    Args:\n{describe_options(indent=8)}
    """

    hedge, verify, sync_ranks = False, True, False  # for a loader that an earlier release has pickled

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        reinit_fn: Callable[[Any], object] | None = None,
        isolate: bool = True,
        keep_shared: Collection[Any] = (),
        max_attempts: int = 15,
        backoff: float = 0.05,
        max_backoff: float = 30,
        retry_on: RetryOn = (),
        verify: bool = True,
        watchdog_timeout: WatchdogTimeout = "auto",
        max_restarts: int = 3,
        max_worker_memory: MemoryLimit = "auto",
        on_error: OnError = "raise",
        max_failure_rate: float = 0.01,
        stream_recovery: StreamRecovery = "exact",
        concurrency: Concurrency = 1,
        hedge: bool = False,
        sync_ranks: bool = False,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        note_prefetch_factor(self, prefetch_factor)
        self.reinit_fn = reinit_fn
        self.isolate = isolate
        self.keep_shared = keep_shared
        self.max_attempts = max_attempts
        self.backoff = backoff
        self.max_backoff = max_backoff
        self.retry_on = retry_on
        self.verify = verify
        self.watchdog_timeout = watchdog_timeout
        self.max_restarts = max_restarts
        self.max_worker_memory = max_worker_memory
        self.on_error = on_error
        self.max_failure_rate = max_failure_rate
        self.stream_recovery = stream_recovery
        self.concurrency = concurrency
        self.hedge = hedge
        self.sync_ranks = sync_ranks
        self.on_event = on_event
        patching.check_iterator_factory()
        check_concurrency(self, self._iterator_context())

    @_OverridableProperty
    def stats(self) -> Stats:
        """A snapshot of the totals over this loader's life."""
        return history_of(self).reporter.snapshot()

    def _iterator_context(self) -> IteratorContext:
        return IteratorContext(Options.of(self), history_of(self))

    def _get_iterator(self) -> BaseIterator:
        resuming = getattr(self, "_resuming_iterator", None)  # if it has `state_dict`
        return resuming() if resuming else make_iterator(self, self._iterator_context())
