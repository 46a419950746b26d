"""The iterator for `num_workers > 0`."""

from __future__ import annotations

import multiprocessing.util
import time
from collections import deque
from typing import Any

from torch.utils.data import DataLoader

from resilient_loader.checksum import checksum_of
from resilient_loader.class_cache import forget_classes
from resilient_loader.events import Event
from resilient_loader.fetch.config import collect_user_objects
from resilient_loader.iterators.base import END, BaseIterator, tell_user
from resilient_loader.iterators.context import EpochStart, IteratorContext
from resilient_loader.iterators.prefetching import PrefetchDepth
from resilient_loader.iterators.rank_sync import RankSync
from resilient_loader.options import Options
from resilient_loader.reporting import Reporter
from resilient_loader.supervision.outputs import ReceivedResult
from resilient_loader.supervision.pool import WorkerPool
from resilient_loader.supervision.process_handles import Process
from resilient_loader.supervision.scheduler import Scheduler
from resilient_loader.transport.batches import pack_indices, unpack
from resilient_loader.transport.exceptions import unpack_error
from resilient_loader.transport.messages import Task
from resilient_loader.transport.worker_state import WorkerState

_COMPARED_BATCHES = 3


class MultiProcessIterator(BaseIterator):
    """Turns the sampler's indices into tasks for a `WorkerPool`, and the results into batches, in torch's order.

    It runs on the training loop's thread, as do the sampler and `on_event`. Its `Scheduler` says which worker gets a
    task and which result is due. Restarts happen inside the pool, and reach this class only as events.
    """

    def __init__(self, loader: DataLoader[Any], iterator_context: IteratorContext) -> None:
        super().__init__(loader, iterator_context)
        if not loader.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0 with workers")
        self._worker_count, self._in_order, self._timeout_seconds = loader.num_workers, loader.in_order, loader.timeout
        self._persistent = loader.persistent_workers
        self._depth = PrefetchDepth(loader, self.options)
        self._concurrencies: dict[int, int] = {}  # under "auto", by worker
        start = self.settle_start(self.base_seed, [WorkerState()] * self._worker_count, epoch=0)
        user_objects = collect_user_objects(
            self.dataset, loader.collate_fn, self.sharded_init(loader.worker_init_fn), self.options
        )
        config = self.make_config(loader, start.base_seed)
        self._pool = WorkerPool(
            config, user_objects, loader.multiprocessing_context, self.history.launch_history, self.reporter
        )
        # Unlike `__del__` or atexit, this also runs when a multiprocessing child ends, and never in a fork.
        self._close = multiprocessing.util.Finalize(
            self, _close, (self._pool, self.options, self.reporter), exitpriority=20
        )
        try:
            self._pool.start(start.states, self.pinner())
            self._depth.may_grow &= not self._pool.shares_with_the_loop
            self.restart_sampler(loader)
            self._submit_first_tasks(start, first=0)
            self.begin_sync(loader, start)
        except BaseException:
            self._close()
            raise

    @property
    def _workers(self) -> list[Process]:
        return self._pool.processes

    def close(self) -> None:
        self._close()

    _shutdown_workers = close  # as torch names it

    def begin_epoch(self, loader: DataLoader[Any]) -> None:
        start = self.settle_start(self._start.base_seed, self._states, self._start.epoch + 1)
        self._submit_first_tasks(start, first=self._scheduler.next_number)
        self.begin_sync(loader, start)

    def _submit_first_tasks(self, start: EpochStart, first: int) -> None:
        self._start, self._states = start, list(start.states)
        self._scheduler: Scheduler[ReceivedResult] = Scheduler(
            self._worker_count,
            max(self._depth.batches, self.batches_in_flight()),
            in_order=self._in_order,
            first=first,
            first_worker=start.first_worker,
        )
        self._first_item: Any = None
        self._offered: deque[ReceivedResult] = deque()  # to the other ranks
        self._opening_checksums: dict[int, int] = {}
        while self._scheduler.has_room and self._submit():
            pass
        self.profile.note_started()

    def _submit(self) -> bool:
        item, spares = self.next_indices()
        if item is END:
            return False
        indices = pack_indices(item, spares)
        number, worker = self._scheduler.assign()
        if number == self._scheduler.first:
            self._first_item = item
        self._pool.submit(worker, Task(number, self._start.epoch, self.pipe_seed, indices))
        return True

    def next_batch(self) -> Any:
        self.profile.asked_at = time.perf_counter()
        if self.tracker:
            self.tracker.end_prefetchers_draws()
        received = self._next_result()
        try:
            batch = self._unpack_batch(received)
        except Exception:
            self._mark_delivered(received)
            raise
        # This comes last, so that a state saved after Ctrl-C leaves out a batch that the loop never got.
        self._mark_delivered(received)
        return batch

    def _mark_delivered(self, received: ReceivedResult) -> None:
        if self.tracker:
            self.tracker.delivered(received.result.number - self._scheduler.first, received.worker, received.state)

    def _unpack_batch(self, received: ReceivedResult) -> Any:
        result = received.result
        self.check_losses(received.worker, result.tried, result.losses)
        if result.batch is None:
            raise unpack_error(result.error or b"")
        if result.number == self._scheduler.first:
            self._pool.note_delivered(self._first_item)
        batch = received.pinned[0] if received.pinned else unpack(result.batch, received.storages)
        if result.timings:
            self.profile.add(result.timings, received.worker)
        self.count(result.samples, result.ready_at)
        return batch

    def _next_result(self) -> ReceivedResult:
        deadline = time.monotonic() + self._timeout_seconds if self._timeout_seconds else None
        while received := self._take_agreed(self.sync, deadline) if self.sync else self._take(deadline):
            if not _has_ended(received):
                return received
            if self.tracker:
                self.tracker.delivered(None, received.worker, received.state)
        self._finish()
        raise StopIteration

    def _take_agreed(self, sync: RankSync, deadline: float | None) -> ReceivedResult | None:
        """The batch after this one is offered too, so the ranks agree on it during the step."""
        while not sync.has_ended and sync.offered < sync.taken + 2:
            if received := self._take(deadline):
                self._offered.append(received)
            sync.offer(sync.offered + bool(received and not _has_ended(received)), is_all=received is None)
        if (self._offered and _has_ended(self._offered[0])) or self.is_agreed(sync):
            return self._offered.popleft()
        self._offered.clear()
        return None

    def _take(self, deadline: float | None) -> ReceivedResult | None:
        """The result that is due, or None after the last."""
        while not self._scheduler.is_empty and self._close.still_active():
            received = self._scheduler.take()
            if received is None:
                if self._depth.may_grow and self._scheduler.has_idle_worker and self._depth.grow():
                    self._fill_up()
                self._receive(deadline)
                continue
            self._states[received.worker] = received.state
            ended = _has_ended(received)
            if ended:
                self._scheduler.remove_worker(received.worker)
            if self.is_stream:
                self._check_sharding(received, ended)
            if self._scheduler.has_room:
                self._submit()
            if received.result.concurrency not in (0, self._concurrencies.get(received.worker)):
                self._follow_concurrency(received)
            return received
        if not self._scheduler.is_empty:
            raise RuntimeError("this DataLoader iterator's workers have been shut down")
        return None

    def _follow_concurrency(self, received: ReceivedResult) -> None:
        self._concurrencies[received.worker] = received.result.concurrency
        self.history.concurrency = max(self._concurrencies.values())
        self._fill_up()

    def _fill_up(self) -> None:
        self._scheduler.set_depth(max(self._depth.batches, self.batches_in_flight()))
        while self._scheduler.has_room and self._submit():
            pass

    def _receive(self, deadline: float | None) -> None:
        self.interruptible = True
        try:
            self._pool.wait(deadline)
        except TimeoutError:
            self.interruptible = False
            raise RuntimeError(f"DataLoader timed out after {self._timeout_seconds} seconds") from None
        self.interruptible = False
        output = self._pool.receive(deadline)
        if isinstance(output, Event):
            tell_user(self.options.on_event, [output])
        else:
            self._scheduler.add_result(output.result.number, output)
            if self._depth.may_grow and output.result.batch:
                self._depth.note(output.result.batch, output.result.seconds)

    def _finish(self) -> None:
        if self.tracker:
            self.tracker.finished()
        if self._persistent:
            self._pool.end_epoch()
        else:
            self._close()

    def _check_sharding(self, received: ReceivedResult, ended: bool) -> None:
        """Advise the user if every worker's stream begins with the same batches."""
        progress = received.state.progress
        if (
            progress
            and progress.batches
            and (ended or progress.batches == _COMPARED_BATCHES)
            and not received.result.error
        ):
            self._opening_checksums.setdefault(received.worker, checksum_of(progress.checksums))
            if (
                len(self._opening_checksums) == self._worker_count > 1
                and len(set(self._opening_checksums.values())) == 1
            ):
                self.reporter.advise(
                    "unsharded",
                    f"all {self._worker_count} workers yield the same samples, "
                    f"so an epoch has each {self._worker_count} times. "
                    "In __iter__, use torch.utils.data.get_worker_info() to give each worker its share",
                )


def _has_ended(received: ReceivedResult) -> bool:
    """A worker's share of a stream."""
    return received.result.batch is None and received.result.error is None


def _close(pool: WorkerPool, options: Options, reporter: Reporter) -> None:
    events = pool.close()
    reporter.summarise()
    forget_classes()
    tell_user(options.on_event, events)
