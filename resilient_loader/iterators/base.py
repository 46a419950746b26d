"""What the iterators with and without workers have in common."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import logging
import multiprocessing.util
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from resilient_loader.compat.torch_internals import TorchIterator, has_bulk_read
from resilient_loader.diagnostics.timing.bottleneck import hint_at_bottleneck
from resilient_loader.diagnostics.timing.loop_profile import LoopProfile
from resilient_loader.downloads.mender import HANDLES_OWN_ERRORS
from resilient_loader.errors import ReplayError, ResourceError
from resilient_loader.events import Event
from resilient_loader.fetch.batch import list_indices
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.losses import LOST_IN_A_ROW
from resilient_loader.fetch.map_style.window import batches_ahead
from resilient_loader.iterators.context import EpochStart, IteratorContext
from resilient_loader.iterators.loss_budget import LossBudget
from resilient_loader.iterators.rank_sync import RankSync
from resilient_loader.iterators.stale_attributes import StaleAttributes
from resilient_loader.recovery.effects import abandoned
from resilient_loader.recovery.ladder import Finding, explain
from resilient_loader.reporting import log
from resilient_loader.retry.policy import GaveUp
from resilient_loader.transport.batches import unpack
from resilient_loader.transport.exceptions import unpack_error
from resilient_loader.transport.messages import SampleFailure
from resilient_loader.transport.worker_state import WorkerState

_SPARES = 16

END: Any = object()


class BaseIterator(TorchIterator):
    """Takes indices from the sampler, applies the loss budget, and counts. It runs on the training loop's thread."""

    feeds_training = True  # If not, a loop that does nothing but wait gets no hint.

    def __init__(self, loader: DataLoader[Any], iterator_context: IteratorContext) -> None:
        self.options, self.history, self.tracker = iterator_context
        super().__init__(loader, self.tracker.sampler if self.tracker else None)
        self.reporter = self.history.reporter
        self._has_workers = loader.num_workers > 0
        self._samples_in_a_batch = loader.batch_size
        self._needs_spares = self.options.on_error != "raise" and not self.is_stream
        self._recent: deque[Any] = deque(maxlen=_SPARES)
        self._read_ahead: deque[Any] = deque()
        self.profile = self.history.profile = LoopProfile.of(loader, self.options, self.history.profile)
        self.reporter.delays = self.profile.delays
        self.sync: RankSync | None = None
        self._end_sync: Callable[[], object] = int
        self._stale_attributes: StaleAttributes | None = None
        if loader.persistent_workers and self._has_workers:
            self._stale_attributes = StaleAttributes({"dataset": self.dataset, "collate_fn": loader.collate_fn})

    def settle_start(self, base_seed: int, states: list[WorkerState], epoch: int) -> EpochStart:
        """Reset what belongs to one epoch. Returns where the epoch begins, which a checkpoint may have moved."""
        self.profile.begin_epoch()
        if (file := self.history.refused_file) and file in abandoned.still_there():
            raise (ReplayError if self.is_stream else ResourceError)(explain(Finding.LEFTOVER_USED, file.name))
        if epoch and self._stale_attributes and (warning := self._stale_attributes.warning(states)):
            self._stale_attributes = None
            self.reporter.advise("stale attribute", warning)
        self._budget = LossBudget(self.options.max_failure_rate, None if self.is_stream else self.dataset)
        self._recent.clear()
        self._read_ahead.clear()
        self._drained = False
        start = EpochStart(base_seed, states, epoch)
        return self.tracker.begin(start) if self.tracker else start

    def begin_sync(self, loader: DataLoader[Any], start: EpochStart) -> None:
        """After the fork, which would not inherit the thread."""
        self._end_sync()
        self.sync = RankSync.if_distributed() if self.options.sync_ranks and self.feeds_training else None
        self._length: int | None = None
        if self.sync is not None:
            self._end_sync = multiprocessing.util.Finalize(self, self.sync.close, exitpriority=21)
            with contextlib.suppress(TypeError, NotImplementedError):  # A stream's `__len__` may read it all.
                self._length = None if self.is_stream else len(loader) - start.batches

    def is_agreed(self, sync: RankSync) -> bool:
        """Whether every rank has the next batch."""
        was_interruptible, self.interruptible = self.interruptible, self._has_workers or not self.is_stream
        has_next, self.interruptible = sync.take(self._length), was_interruptible
        return has_next

    def make_config(self, loader: DataLoader[Any], base_seed: int) -> FetchConfig:
        return dataclasses.replace(
            FetchConfig.of(loader, self.options),
            base_seed=base_seed,
            pipe_seed=self.pipe_seed,
            for_checkpoints=self.tracker is not None,
            snapshot_every=self.tracker.snapshot_every if self.tracker else 1,
            has_delivered=self.reporter.has_delivered,
            handles_own_errors=self.reporter.has_advised(HANDLES_OWN_ERRORS.topic),
            found_concurrency=self.history.concurrency,
        )

    def batches_in_flight(self) -> int:
        """How many batches each process needs in hand for its `concurrency`, which "auto" keeps changing."""
        concurrency = self.history.concurrency if self.options.concurrency == "auto" else self.options.concurrency
        if concurrency == 1:
            return 1
        size = self._samples_in_a_batch
        if size is None and self.batched:
            self._look_ahead(1)
            size = self._samples_in_a_batch = sum(len(list_indices(item, batched=True)) for item in self._read_ahead)
        return batches_ahead(concurrency, size or 1, in_bulk=self.batched and has_bulk_read(self.dataset))

    def next_indices(self) -> tuple[Any, tuple[Any, ...]]:
        """The sampler's next item, or END, and some other indices of this epoch that may replace a lost sample."""
        item = self._read_ahead.popleft() if self._read_ahead else self._next_copy()
        if item is END or not self._needs_spares:
            return item, ()
        indices = list_indices(item, self.batched)
        spares = tuple(reversed(self._recent))
        if len(spares) < _SPARES:  # only at an epoch's start
            self._look_ahead(-(-(LOST_IN_A_ROW - len(spares) - len(indices)) // max(len(indices), 1)))
            ahead = (index for later in self._read_ahead for index in list_indices(later, self.batched))
            spares += tuple(itertools.islice(ahead, _SPARES - len(spares)))
        self._recent.extend(indices)
        return item, spares

    def _look_ahead(self, count: int) -> None:
        while len(self._read_ahead) < count and (item := self._next_copy()) is not END:
            self._read_ahead.append(item)

    def _next_copy(self) -> Any:
        """A sampler may yield an iterator, or refill the list that it yielded, and a retry needs the indices again."""
        began = time.perf_counter()
        item = END if self._drained else next(self.indices, END)
        self.profile.sampling += time.perf_counter() - began
        self._drained = item is END and not self._has_workers  # only with workers does torch ask again
        if type(item) is list:
            return item.copy()
        if type(item) is int:
            return item
        if isinstance(item, list | np.ndarray):
            return copy.copy(item)
        if isinstance(item, torch.Tensor):
            return item.clone()
        return list(item) if self.batched and isinstance(item, Iterator) else item

    def before_raising(self) -> None:
        self.profile.pause()
        self.history.refused_file = abandoned.remember_named_by(sys.exc_info()[1]) or self.history.refused_file
        self.reporter.summarise()

    def check_losses(self, worker: int | None, tried: int, losses: tuple[SampleFailure, ...]) -> None:
        """Report a batch's lost samples. Raises the error of one of them if the epoch has lost too many."""
        if not losses:
            self._budget.count(tried)
            return
        failures = {loss.position: GaveUp(unpack_error(loss.error), exhausted=loss.exhausted) for loss in losses}
        if (error := self._budget.spend(tried, failures)) is not None:
            try:
                raise error
            finally:
                del error, failures  # or the traceback would keep its own error, and this iterator, alive
        for loss in losses:
            index, cause = unpack(loss.sample), failures[loss.position].error
            event = Event(kind="lost", message=loss.message, worker=worker, index=index, error=cause)
            tell_user(self.options.on_event, [self.reporter.record(event)])

    def count(self, samples: int, ready_at: float | None = None) -> None:
        """The loop has waited for this batch since `profile.asked_at`. A worker had finished it at `ready_at`."""
        now, profile = time.perf_counter(), self.profile
        self.reporter.count_batch(samples, now - profile.asked_at)
        if ready_at is not None:
            profile.receiving += now - max(profile.asked_at, ready_at)
        if profile.count(now) and self.feeds_training:
            hint_at_bottleneck(profile, self.dataset, self.reporter)


def tell_user(on_event: Callable[[Event], object] | None, events: Iterable[Event]) -> None:
    for event in events if on_event else ():
        try:
            on_event(event)  # type: ignore[misc]
        except Exception:
            log(f"on_event raised; the epoch goes on\n{traceback.format_exc().rstrip()}", logging.ERROR)
