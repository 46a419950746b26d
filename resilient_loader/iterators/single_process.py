"""The iterator for `num_workers=0`. There is no process to replace: retries work, and a stall is logged."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from typing import Any

from torch.utils.data import DataLoader

from resilient_loader import random_state
from resilient_loader.errors import name_index
from resilient_loader.events import Event
from resilient_loader.fetch.batch import BatchIndices, FetchedBatch, list_indices
from resilient_loader.fetch.config import FetchConfig, collect_user_objects
from resilient_loader.fetch.dataset_state import DatasetState
from resilient_loader.fetch.executors import ThreadedFetcher
from resilient_loader.fetch.idleness import IdleGauge
from resilient_loader.fetch.map_style import MapFetcher
from resilient_loader.fetch.retrier import Retrier
from resilient_loader.fetch.stream import StreamFetcher
from resilient_loader.fetch.stream_reader import Source
from resilient_loader.iterators.base import END, BaseIterator, tell_user
from resilient_loader.iterators.context import EpochStart, IteratorContext
from resilient_loader.options import Options
from resilient_loader.reporting import Reporter
from resilient_loader.resources.manager import ResourceManager
from resilient_loader.supervision.stacks import format_threads
from resilient_loader.supervision.watchdog import TICK, Activity, Alarm, Watchdog
from resilient_loader.transport.batches import unpack
from resilient_loader.transport.exceptions import unpack_error
from resilient_loader.transport.messages import Advice, SampleFailure, WorkerState
from resilient_loader.transport.status import IDLE, POSITION, TASK, StatusPage


class SingleProcessIterator(BaseIterator):
    def __init__(self, loader: DataLoader[Any], iterator_context: IteratorContext) -> None:
        super().__init__(loader, iterator_context)
        if loader.timeout != 0:
            raise AssertionError("timeout must be 0 when num_workers is 0")
        self.shard_in_place()
        config = self.make_config(loader, self.base_seed)
        self._pin = self.pinner()
        self._lookout = _Lookout(config, self.reporter)
        self._status_row, self._jobs = self._lookout.status.status_rows[0], self._lookout.jobs
        self._drawn = 0
        self._idleness = IdleGauge()
        self._used: int | None = None  # the number of the batch that this call has used up
        self._stream: StreamFetcher | None = None
        self._close = weakref.finalize(self, self._lookout.close)
        resources = ResourceManager(
            collect_user_objects(self.dataset, loader.collate_fn, None, self.options),
            self.reporter.advise,
            in_worker=False,
        )
        retrier = Retrier(self.options, resources, self._lookout.hear)
        if self.history.dataset_state is None or self.history.dataset_state.dataset is not self.dataset:
            self.history.dataset_state = DatasetState(self.dataset)
        self._own = self.history.dataset_state
        start = self.settle_start(self.base_seed, [WorkerState()], epoch=0)
        if self.is_stream:
            source = Source(
                self._own, loader.batch_size, loader.drop_last, loader.collate_fn, retrier, self._status_row
            )
            self._open_stream(source, config, start)
        else:
            self._open_map(loader, config, retrier, start.states[0])
        if self.tracker:
            self.tracker.delivered(None, 0, self._state())

    def _open_map(self, loader: DataLoader[Any], config: FetchConfig, retrier: Retrier, state: WorkerState) -> None:
        if state.saved is not None:
            self._own.load(state.saved)
        self._depth = self.batches_in_flight(loader)
        self._fetcher: MapFetcher | ThreadedFetcher
        self._fetcher = serial = MapFetcher(self.dataset, config, loader.collate_fn, retrier, self._status_row)
        if config.num_threads > 1:
            self._fetcher = ThreadedFetcher(serial, retrier, self._lookout.status, owns_generators=False)
            self._lookout.threads = self._fetcher

    def _open_stream(self, source: Source, config: FetchConfig, start: EpochStart) -> None:
        self._own.epochs += 1
        self._stream = StreamFetcher(source, repeats=self._own.epochs > 1, snapshot_every=config.snapshot_every)
        self._stream.resume(start.states[0])
        try:
            if self._stream.epoch != start.epoch:
                self._stream.begin(start.epoch)
        finally:
            self._status_row[POSITION] = IDLE

    def next_batch(self) -> Any:
        if self.tracker is None:
            return self._next_batch()
        before, self._used = random_state.save(), None
        try:
            batch = self._next_batch()
        except Exception as error:
            self.tracker.delivered(self._used, 0, self._state())
            if isinstance(error, StopIteration):
                self.tracker.finished()
            raise
        except BaseException:
            random_state.restore(before)  # after Ctrl-C, a checkpoint must give this batch again
            raise
        self.tracker.delivered(self._used, 0, self._state())
        return batch

    def _state(self) -> WorkerState:
        return self._stream.state(random_state.save()) if self._stream else WorkerState(saved=self._own.save())

    def _next_batch(self) -> Any:
        began = time.perf_counter()
        self._lookout.caller = threading.get_ident()
        fetched = self._next_of_stream(self._stream) if self._stream else self._next_of_map()
        if fetched is None:
            self._close()
            raise StopIteration
        self.check_losses(None, fetched.tried, fetched.losses)
        batch = self._pin(fetched.batch) if self._pin else fetched.batch
        self.count(fetched.samples, time.perf_counter() - began, self._idleness.share())
        return batch

    def _next_of_map(self) -> FetchedBatch | None:
        while len(self._jobs) < self._depth:
            item, spares = self.next_indices()
            if item is END:
                break
            self._jobs.append(job := BatchIndices(self._drawn, item, list_indices(item, self.batched), spares))
            self._drawn += 1
            if isinstance(self._fetcher, ThreadedFetcher):
                self._fetcher.start(job)
        if not self._jobs:
            return None
        job = self._jobs[0]
        self._status_row[TASK] = job.number
        self.interruptible = True  # the job stays for the next call
        try:
            fetched = self._fetcher.fetch(job)
        except Exception:
            self._use_up(job)
            raise
        finally:
            self._status_row[POSITION] = IDLE
        self._use_up(job)
        return fetched

    def _use_up(self, job: BatchIndices) -> None:
        self.interruptible = False
        self._jobs.popleft()
        self._used = job.number
        self._after_fetch()

    def _next_of_stream(self, stream: StreamFetcher) -> FetchedBatch | None:
        self._used = self._drawn
        try:
            if (fetched := stream.fetch()) is None:
                self._used = None
            return fetched
        finally:
            self._drawn += 1
            self._after_fetch()

    def _after_fetch(self) -> None:
        self._status_row[POSITION] = IDLE
        if self._lookout.events:
            self._lookout.pass_on_events()


class _Lookout:
    """Hears the fetchers, and watches for stalls on a thread of its own. It must not keep the iterator alive."""

    def __init__(self, config: FetchConfig, reporter: Reporter) -> None:
        self.status = StatusPage.private(config.num_threads)
        self.jobs: deque[BatchIndices] = deque()
        self.events: deque[Event] = deque()
        self.caller = threading.get_ident()
        self.threads: ThreadedFetcher | None = None
        self._options: Options = config.options
        self._reporter, self._pid = reporter, os.getpid()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="resilient_loader.watchdog", daemon=True)
        if self._options.stall_seconds:
            self._thread.start()

    def hear(self, message: SampleFailure | Advice) -> None:
        if isinstance(message, Advice):
            self._reporter.advise(*message)
            return
        index, error = unpack(message.sample), unpack_error(message.error)
        self._record(Event(kind="retry", message=message.message, index=index, error=error))
        if threading.get_ident() == self.caller:
            with random_state.preserved():
                self.pass_on_events()

    def pass_on_events(self) -> None:
        tell_user(self._options.on_event, [self.events.popleft() for _ in range(len(self.events))])

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._done.set()
        if self.threads is not None:
            self.threads.close()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(1)
        self._reporter.summarise()

    def _record(self, event: Event) -> None:
        self.events.append(self._reporter.record(event))

    def _watch(self) -> None:
        watchdog = Watchdog(self._options.stall_seconds or 0, patient=self._options.watchdog_timeout == "auto")
        last = time.monotonic()
        while not self._done.wait(2 * TICK):
            elapsed, last = time.monotonic() - last, time.monotonic()
            thread_states = self.status.thread_states()
            busy = any(thread_state.position != IDLE for thread_state in thread_states)
            if alarm := watchdog.tick(elapsed, thread_states, has_work=busy, measure=lambda: Activity(0, 0)):
                self._report(alarm)

    def _report(self, alarm: Alarm) -> None:
        job = next((job for job in list(self.jobs) if job.number == alarm.thread_state.task), None)
        label = job.label(alarm.thread_state.position) if job else None
        where = label.name if label else f"{name_index(max(alarm.thread_state.position, 0))} of the stream"
        ident = self.threads.idents[alarm.row - 1] if self.threads and alarm.row else self.caller
        frames = [] if (top := sys._current_frames().get(ident or 0)) is None else traceback.walk_stack(top)
        stack = format_threads([[(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames]])
        message = f"the main process has spent {alarm.seconds:.3g} s on {where}, and without workers it can only wait"
        index = label.index if label else alarm.thread_state.position
        self._record(Event(kind="stall", message=f"{message}. It is here:\n{stack}", index=index))
