"""How the samples of a batch are run: in turn, or on the threads of `concurrency`."""

from __future__ import annotations

import queue
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, Protocol

from resilient_loader import random_state
from resilient_loader.fetch.batch import BatchRequest
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.map_style.rng_turns import RngTurns, ThreadedRun
from resilient_loader.fetch.map_style.sample import SampleFetcher, SampleRun
from resilient_loader.fetch.map_style.thread_pool import FetchThreadPool
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.fetch.state.attribute_state import NOTHING, AttributeState
from resilient_loader.fetch.state.rewind import RewindPoint, take_snapshot
from resilient_loader.resources import per_worker
from resilient_loader.retry.policy import Fatal
from resilient_loader.transport.status import FINISHED_A_SAMPLE, IDLE, POSITION, TASK, StatusPage

_WATCHED_SAMPLES = 1024
_NEAR_FREE = 30e-6  # seconds: beside a cheaper sample, the 1 µs of saving the generators would show


class Executor(Protocol):
    """For each request, in order: `submit`, and later `begin`, `run` once or more, and `end`."""

    def submit(self, request: BatchRequest) -> None: ...

    def begin(self, request: BatchRequest) -> RewindPoint:
        """Returns the generators and counters as the batch finds them."""

    def run(self, request: BatchRequest, before: RewindPoint) -> Iterable[Any]:
        """Each sample or its `Lost`, in order. The iterable is lazy where samples may be lost."""

    def new_run(self) -> SampleRun:
        """A run for a sample that is fetched on the caller's thread."""

    def end(self, request: BatchRequest) -> None: ...

    def close(self) -> None: ...


class RedoBatch(Exception):
    """A sample failed, and the generators from before it were not saved. Its error is `args[0]`."""


class SerialExecutor:
    """Runs samples in turn, on the caller's thread.

    A retry needs a snapshot from just before its sample. One is taken before each, except while samples are near-free:
    after the first thousand, it then has only what samples have moved, of the global generators and the
    attributes. Thousands of attributes are left out too. A sample that lacks its snapshot is retried with its batch.
    """

    def __init__(self, samples: SampleFetcher, attributes: AttributeState, status_row: memoryview) -> None:
        self._samples, self.attributes, self._status_row = samples, attributes, status_row
        self._seen, self._redoes_batch = attributes.seen, False

    def submit(self, request: BatchRequest) -> None:
        pass

    def begin(self, request: BatchRequest) -> RewindPoint:
        self._before = RewindPoint(random_state.save(), self.attributes.ignore_changes())
        self._began = time.perf_counter()
        return self._before

    def run(self, request: BatchRequest, before: RewindPoint) -> Iterable[Any]:
        if not request.failed and self._samples.on_error == "raise":
            return self._run_without_losses(request, before)
        return (self._samples.fetch(request, position, self.new_run()) for position in range(len(request.indices)))

    def new_run(self) -> SampleRun:
        return SampleRun(self._status_row, self.attributes, take_snapshot(self.attributes))

    def end(self, request: BatchRequest) -> None:
        seen = self._seen
        seen.samples += len(request.indices)
        seen.drawn |= random_state.moved_since(self._before.rng)
        if self._before.attributes is not NOTHING:
            seen.moved_attributes |= self.attributes.has_moved_since(self._before.attributes)
        slow = time.perf_counter() - self._began > _NEAR_FREE * len(request.indices)
        seen.can_afford_saving, self._redoes_batch = slow or seen.samples < _WATCHED_SAMPLES, False

    def close(self) -> None:
        pass

    def _run_without_losses(self, request: BatchRequest, before: RewindPoint) -> list[Any]:
        """The usual case. The first attempt is made inline, because each call here shows beside near-free samples."""
        source, status_row, attributes, samples = self._samples.source, self._status_row, self.attributes, []
        seen = self._seen
        saves_all = seen.can_afford_saving or self._redoes_batch
        marker = random_state.EVERY_GENERATOR if saves_all else random_state.marker_for(seen.drawn)
        take_mark = marker and marker.mark
        saves_values = before.attributes is not NOTHING and (
            self._redoes_batch or (attributes.is_cheap and (seen.can_afford_saving or seen.moved_attributes))
        )
        (rng, values), mark = before, None
        for position, index in enumerate(request.indices):
            status_row[POSITION] = position
            if take_mark and position:
                mark = take_mark()
            if saves_values and position:
                values = attributes.snapshot()
            try:
                samples.append(source[index])
            except Exception as error:
                rng = marker.state_at(mark, rng) if marker and position else rng
                unsaved = position > 0 and not random_state.moved_since(rng).issubset(marker.names if marker else ())
                unsaved = unsaved or (position > 0 and not saves_values and attributes.has_moved_since(values))
                if unsaved and self._samples.retrier.policy.is_retryable(error):
                    self._redoes_batch = True
                    raise RedoBatch(error) from None
                run = SampleRun(status_row, attributes, RewindPoint(rng, values))
                samples.append(self._samples.retry(request, position, run, error))
        return samples


class _StartedBatch(NamedTuple):
    tickets: range  # its samples' places in the order of all samples
    futures: list[Future[Any]]


class ThreadExecutor:
    """Runs samples on a pool of threads, across batch boundaries, from the moment that they are submitted.

    A batch that must be fetched one sample at a time, or a second time, goes to `serial`.
    """

    def __init__(
        self, serial: SerialExecutor, samples: SampleFetcher, config: FetchConfig, retrier: Retrier, status: StatusPage
    ) -> None:
        self._serial, self._samples, self._retrier = serial, samples, retrier
        self._status_row, self._in_worker = status.status_rows[0], config.in_worker
        self._turns = RngTurns(serial.attributes, retrier.report)
        self._header = status.header
        self._next_ticket = 0
        self._started: dict[int, _StartedBatch] = {}
        self._held_back: deque[BatchRequest] = deque()
        self._submitting = threading.Lock()
        self._current: _StartedBatch | None = None
        self._gathered = False
        retrier.thread_safety.check()
        self._pool = FetchThreadPool(status.status_rows[1:], self._set_up_thread)

    def submit(self, request: BatchRequest) -> None:
        """Nothing starts while a batch that is to be fetched one sample at a time is still ahead of it."""
        with self._submitting:
            if request.one_at_a_time or self._held_back:
                self._held_back.append(request)
            else:
                self._start(request)

    def begin(self, request: BatchRequest) -> RewindPoint:
        self._current, self._gathered = self._started.pop(request.number, None), False
        if self._current is None:
            return self._serial.begin(request)
        if not self._in_worker:
            self._turns.accept_draws()  # the training loop has drawn since the last batch
        before = self._turns.expected
        self._turns.open_until(self._current.tickets.stop)
        return before

    def run(self, request: BatchRequest, before: RewindPoint) -> Iterable[Any]:
        if self._current is None or self._gathered:
            return self._serial.run(request, before)
        self._gathered = True
        return self._gather(self._current.futures)

    def new_run(self) -> SampleRun:
        return self._serial.new_run()

    def end(self, request: BatchRequest) -> None:
        if (batch := self._current) is None:
            self._serial.end(request)
        else:  # after an error, some of its samples are still to come
            self._current = None
            self._turns.cancel(batch.tickets)
            for future in batch.futures:
                future.cancel()
        self._turns.accept_draws()
        with self._submitting:
            if self._held_back and self._held_back[0] is request:
                self._held_back.popleft()
            while self._held_back and not self._held_back[0].one_at_a_time:
                self._start(self._held_back.popleft())

    def close(self) -> None:
        self._retrier.closed = True
        self._turns.cancel_all()
        self._pool.close()

    def _set_up_thread(self) -> None:
        per_worker.register_fetch_thread(self._retrier.thread_safety.check_client)
        self._retrier.effects.enter()

    def _start(self, request: BatchRequest) -> None:
        if not request.indices:
            return
        tickets = range(self._next_ticket, self._next_ticket + len(request.indices))
        self._next_ticket = tickets.stop
        self._started[request.number] = batch = _StartedBatch(tickets, [Future() for _ in tickets])
        for position, future in enumerate(batch.futures):
            self._pool.submit(partial(self._run_sample, request, position, tickets[position:], future))

    def _gather(self, futures: list[Future[Any]]) -> Iterator[Any]:
        self._status_row[POSITION] = IDLE  # the watchdog judges the threads that this one waits for
        yield from map(_result_of, futures)
        self._turns.check_draws()
        try:
            self._retrier.thread_safety.check_periodically()
        except ValueError as refusal:
            raise Fatal(refusal) from None

    def _run_sample(
        self, request: BatchRequest, position: int, tickets: range, future: Future[Any], status_row: memoryview
    ) -> None:
        """On a thread of the pool. `tickets` are this sample's and those of the rest of its batch."""
        status_row[TASK] = request.number
        run = ThreadedRun(status_row, tickets[0], self._turns, self._retrier.hook_lock)
        if self._retrier.closed or not future.set_running_or_notify_cancel():
            run.finish()
            return
        try:
            outcome = self._samples.fetch(request, position, run)
        except BaseException as error:
            self._turns.cancel(tickets[1:])
            run.finish()
            future.set_exception(error)
        else:
            self._header[FINISHED_A_SAMPLE] = 1
            run.finish()
            future.set_result(outcome)


def _result_of(future: Future[Any]) -> Any:
    """It waits in C. Ctrl-C inside the wait of `Future.result` can come out as an error about a lock."""
    if not future.done():
        done: queue.SimpleQueue[object] = queue.SimpleQueue()
        future.add_done_callback(done.put)
        done.get()
    return future.result()
