"""The iterator for `num_workers=0`."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from resilient_loader import random_state
from resilient_loader.class_cache import forget_classes
from resilient_loader.diagnostics.timing.profiler import Profiler
from resilient_loader.fetch.batch import BatchRequest, FetchedBatch, list_indices
from resilient_loader.fetch.config import FetchConfig, collect_user_objects
from resilient_loader.fetch.fetcher import Fetcher
from resilient_loader.fetch.map_style.recording import RecordingFetcher
from resilient_loader.fetch.pipeline import Host, TrackedFetcher, build_fetcher
from resilient_loader.fetch.streams.fetcher import StreamFetcher
from resilient_loader.iterators.base import END, BaseIterator
from resilient_loader.iterators.context import IteratorContext
from resilient_loader.iterators.monitor import FetchMonitor
from resilient_loader.iterators.rank_sync import RankSync
from resilient_loader.recovery.dataset_state import DatasetState
from resilient_loader.recovery.effects import abandoned
from resilient_loader.reporting import Reporter
from resilient_loader.resources.manager import ResourceManager
from resilient_loader.transport.messages import WorkerInit
from resilient_loader.transport.status import IDLE, POSITION, TASK
from resilient_loader.transport.worker_state import WorkerState


class _Finalizer:
    """Calls `close` once: when it is called itself, dropped, or at exit.

    `weakref.finalize` would keep the dataset alive, and with it the iterator, if the dataset holds a traceback.
    """

    def __init__(self, close: Callable[[], None]) -> None:
        self._due = [close]
        _finalizers.add(self)

    def __call__(self) -> None:
        if self._due:
            self._due.pop()()

    __del__ = __call__


_finalizers: weakref.WeakSet[_Finalizer] = weakref.WeakSet()


@atexit.register
def _finalize_all() -> None:
    for finalizer in list(_finalizers):
        finalizer()


class SingleProcessIterator(BaseIterator):
    """Runs the fetcher on the training loop's own thread.

    Retries work as in a worker. There is no process to replace, so `FetchMonitor` can only log a stall.
    """

    def __init__(self, loader: DataLoader[Any], iterator_context: IteratorContext) -> None:
        super().__init__(loader, iterator_context)
        if loader.timeout != 0:
            raise AssertionError("timeout must be 0 when num_workers is 0")
        self.shard_in_place()
        config = self.make_config(loader, self.base_seed)
        self._pin = self.pinner()
        self._profiler = self.profile.profiler
        self._monitor = FetchMonitor(config, self.reporter, self._profiler)
        self._status_row, self._pending = self._monitor.status.status_rows[0], self._monitor.pending
        self._submitted = 0
        self._used_up: int | None = None  # the number of the batch that the current call has used up
        fetchers: list[Fetcher] = []  # empty if it cannot be built
        dataset_state = self.history.state_of(self.dataset)
        self._close = _Finalizer(partial(_close, os.getpid(), self._monitor, fetchers, dataset_state, config))
        start = self.settle_start(self.base_seed, [WorkerState()], epoch=0)
        self._depth = self.batches_in_flight()
        self._fetcher = _build(loader, config, dataset_state, self._monitor, self.reporter, start.states[0])
        fetchers.append(self._fetcher)
        try:
            self._fetcher.begin_epoch(start.epoch)
        finally:
            self._status_row[POSITION] = IDLE
        if self.tracker:
            self.tracker.delivered(None, 0, self._fetcher.state())
        self.begin_sync(loader, start)
        self.profile.note_started()

    def next_batch(self) -> Any:
        if self.tracker is None:
            return self._next_batch()
        self.tracker.end_prefetchers_draws()
        before, self._used_up = random_state.save(), None
        try:
            batch = self._next_batch()
        except Exception as error:
            self.tracker.delivered(self._used_up, 0, self._fetcher.state())
            if isinstance(error, StopIteration):
                self.tracker.finished()
            raise
        except BaseException:
            random_state.restore(before)  # after Ctrl-C, a checkpoint must give this batch again
            raise
        self.tracker.delivered(self._used_up, 0, self._fetcher.state(), before)
        return batch

    def _next_batch(self) -> Any:
        self.profile.asked_at = time.perf_counter()
        self._monitor.begin_call()
        while len(self._pending) < self._depth and self._submit():
            pass
        if self.sync is not None:
            fetched = self._fetch_agreed(self.sync)
        else:
            fetched = self._fetch(self._pending[0]) if self._pending else None
        if fetched is None:
            self._used_up = None
            self._close()
            raise StopIteration
        if fetched.concurrency:
            self.history.concurrency = fetched.concurrency
            self._depth = self.batches_in_flight()
        self.check_losses(None, fetched.tried, fetched.losses)
        batch = self._pin(fetched.batch) if self._pin else fetched.batch
        if self._profiler.is_timing:
            self.profile.add(self._profiler.finish(fetched.samples))
        self.count(fetched.samples)
        return batch

    def _fetch_agreed(self, sync: RankSync) -> FetchedBatch | None:
        """A stream is not read ahead, because its draws would then come before those of the step."""
        if self.is_stream:
            fetched = None if sync.has_ended else self._fetch(self._pending[0])
            sync.offer(sync.taken + bool(fetched), is_all=fetched is None)
            return fetched if self.is_agreed(sync) else None
        self._look_ahead(1)
        sync.offer(sync.taken + len(self._pending) + len(self._read_ahead), is_all=not self._read_ahead)
        return self._fetch(self._pending[0]) if self.is_agreed(sync) else None

    def _submit(self) -> bool:
        item, spares = self.next_indices()
        if item is END:
            return False
        self._pending.append(request := BatchRequest(self._submitted, item, list_indices(item, self.batched), spares))
        self._submitted += 1
        self._fetcher.submit(request)
        return True

    def _fetch(self, request: BatchRequest) -> FetchedBatch | None:
        self._status_row[TASK] = request.number
        self.interruptible = not self.is_stream  # after Ctrl-C the request is still pending, but a stream has read on
        try:
            fetched = self._fetcher.fetch(request)
        except Exception:
            self._use_up(request)
            raise
        finally:
            self._status_row[POSITION] = IDLE
        self._use_up(request)
        return fetched

    def _use_up(self, request: BatchRequest) -> None:
        self.interruptible = False
        self._pending.popleft()
        self._used_up = request.number
        self._status_row[POSITION] = IDLE
        if self._monitor.events:
            self._monitor.pass_on_events()


def restore_at_once(loader: DataLoader[Any], iterator_context: IteratorContext, state: WorkerState) -> None:
    """Bring the dataset to a state from between epochs, and check it, before any iterator is made."""
    history, config = iterator_context.history, FetchConfig.of(loader, iterator_context.options.without_threads())
    config = dataclasses.replace(config, for_checkpoints=True)
    monitor = FetchMonitor(config, history.reporter, Profiler(in_worker=False))
    dataset_state = history.state_of(loader.dataset)
    with contextlib.ExitStack() as stack:
        stack.callback(_close, os.getpid(), monitor, fetchers := list[Fetcher](), dataset_state, config)
        fetchers.append(tracked := _build(loader, config, dataset_state, monitor, history.reporter, state))
        assert isinstance(tracked.fetcher, RecordingFetcher | StreamFetcher)
        stack.callback(tracked.leave, tracked.enter())
        tracked.fetcher.restore()


def _build(
    loader: DataLoader[Any],
    config: FetchConfig,
    dataset_state: DatasetState,
    monitor: FetchMonitor,
    reporter: Reporter,
    state: WorkerState,
) -> TrackedFetcher:
    user_objects = collect_user_objects(loader.dataset, loader.collate_fn, None, config.options)
    resources = ResourceManager(user_objects, reporter.advise, in_worker=False)
    host = Host(resources, dataset_state, monitor.status, monitor.report, monitor.profiler, loader.collate_fn)
    return build_fetcher(config, host, WorkerInit(0, state, is_replacement=False, effects=abandoned.still_there()))


def _close(
    pid: int, monitor: FetchMonitor, fetchers: list[Fetcher], dataset_state: DatasetState, config: FetchConfig
) -> None:
    if os.getpid() == pid:  # a fork inherits the iterator, but none of its threads
        for fetcher in fetchers:
            fetcher.close()
        monitor.close()
        dataset_state.holdings.end(follows_script=config.for_checkpoints)
        forget_classes()
