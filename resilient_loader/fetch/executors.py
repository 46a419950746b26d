"""`concurrency`: many samples in flight, delivered in order, with random draws in order where the user asks."""

from __future__ import annotations

import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from resilient_loader import random_state
from resilient_loader.fetch.batch import BatchIndices, FetchedBatch
from resilient_loader.fetch.map_style import MapFetcher
from resilient_loader.fetch.ordering import Turns, current
from resilient_loader.fetch.retrier import Retrier
from resilient_loader.fetch.rng_rewind import Rewind
from resilient_loader.random_state import GlobalRngState
from resilient_loader.resources import per_worker
from resilient_loader.retry.policy import Fatal
from resilient_loader.torch_modes import TorchModes
from resilient_loader.transport.messages import Advice
from resilient_loader.transport.status import IDLE, POSITION, TASK, StatusPage, adopt_row, off_the_clock

_STRAY_DRAWS = Advice(
    "stray draws",
    "under concurrency, threads drew random numbers in whatever order they ran, so this run cannot be repeated. "
    "Wrap the random transform in resilient_loader.ordered(), and give hooks and per_worker factories a generator "
    "of their own",
)


class _Sample(Rewind):
    """One sample's attempts, among threads. Only draws made while it has the turn can be undone."""

    def __init__(self, fetcher: ThreadedFetcher, ticket: int, status_row: memoryview) -> None:
        super().__init__(None)
        self._fetcher, self._ticket, self._status_row = fetcher, ticket, status_row
        self._gate = fetcher.retrier.gate

    def fetch(self, samples: Any, index: Any) -> Any:
        with self._gate.inside(self._status_row):
            self.began = time.monotonic()
            return samples[index]

    def take_turn(self) -> None:
        if self._before is None:
            with off_the_clock(self._status_row):
                self._gate.leave()  # an earlier sample's hook may need everyone out
                self._fetcher.turns.wait(self._ticket)
                self._gate.enter()
            self._before = self._fetcher.check_draws()

    def finish(self) -> None:
        if self._before is not None:
            self._fetcher.expected = random_state.save()
        self._status_row[POSITION] = IDLE
        self._fetcher.turns.finish(self._ticket)


class ThreadedFetcher:
    """`start` a job as early as possible, and `fetch` the jobs in that order."""

    def __init__(self, serial: MapFetcher, retrier: Retrier, status: StatusPage, *, owns_generators: bool) -> None:
        self.retrier, self.turns = retrier, Turns()
        self.expected = random_state.save()
        self._serial, self._status_row, self._owns_generators = serial, status.status_rows[0], owns_generators
        self._tickets = itertools.count()
        self._queue: queue.SimpleQueue[tuple[BatchIndices, int, int, Future[Any]] | None] = queue.SimpleQueue()
        self._started: dict[int, tuple[list[Future[Any]], int]] = {}
        self._held_back: deque[BatchIndices] = deque()
        self._starting = threading.Lock()
        self._modes = TorchModes.capture()
        retrier.thread_safety.review()
        # Daemons, unlike an executor's threads: one that hangs must not keep the process from ending.
        self._threads = [
            threading.Thread(target=self._serve, args=(status_row,), name="resilient_loader.fetch", daemon=True)
            for status_row in status.status_rows[1:]
        ]
        for thread in self._threads:
            thread.start()
        self.idents = [thread.ident for thread in self._threads]

    def start(self, batch: BatchIndices) -> None:
        """Nothing starts while a job that is to be fetched alone is still ahead of it."""
        with self._starting:
            if batch.one_at_a_time or self._held_back:
                self._held_back.append(batch)
            else:
                self._start(batch)

    def _resume_after(self, batch: BatchIndices) -> None:
        with self._starting:
            if self._held_back and self._held_back[0] is batch:
                self._held_back.popleft()
            while self._held_back and not self._held_back[0].one_at_a_time:
                self._start(self._held_back.popleft())

    def _start(self, batch: BatchIndices) -> None:
        futures: list[Future[Any]] = []
        for position in range(len(batch.indices)):
            futures.append(Future())
            self._queue.put((batch, position, ticket := next(self._tickets), futures[-1]))
            self._started[batch.number] = futures, ticket + 1

    def fetch(self, batch: BatchIndices) -> FetchedBatch:
        try:
            return self._gather(batch) if batch.number in self._started else self._serial.fetch(batch)
        finally:
            self.expected = random_state.save()
            self._resume_after(batch)

    def _gather(self, batch: BatchIndices) -> FetchedBatch:
        futures, last_ticket = self._started.pop(batch.number)
        if not self._owns_generators:
            self.expected = random_state.save()  # the training loop has drawn since the last batch
        start = self.expected
        self.turns.open_until(last_ticket)

        def outcomes() -> Iterator[Any]:
            self._status_row[POSITION] = IDLE
            yield from (future.result() for future in futures)
            self.check_draws()
            try:
                self.retrier.thread_safety.review_now_and_then()
            except ValueError as refusal:
                raise Fatal(refusal) from None

        try:
            return self._serial.settle(batch, start, lambda: self._serial.assemble(batch, outcomes()))
        except BaseException:
            self.turns.void(range(last_ticket - len(futures), last_ticket))
            for future in futures:
                future.cancel()
            raise

    def check_draws(self) -> GlobalRngState:
        now = random_state.save()
        if now != self.expected:
            self.retrier.tell(_STRAY_DRAWS)
            self.expected = now
        return now

    def close(self) -> None:
        self.retrier.closed = True
        self.turns.abandon()
        for _ in self._threads:
            self._queue.put(None)
        deadline = time.monotonic() + 1
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def _serve(self, status_row: memoryview) -> None:
        adopt_row(status_row)
        self._modes.apply()
        per_worker.join_threads(self.retrier.thread_safety.admit)
        while (work := self._queue.get()) is not None:
            batch, position, ticket, future = work
            sample = _Sample(self, ticket, status_row)
            current.take_turn = sample.take_turn
            status_row[TASK] = batch.number
            if self.retrier.closed or not future.set_running_or_notify_cancel():
                sample.finish()
                continue
            try:
                outcome = self._serial.fetch_sample(batch, position, status_row, sample)
            except BaseException as error:
                self.turns.void(range(ticket + 1, ticket - position + len(batch.indices)))
                sample.finish()
                future.set_exception(error)
            else:
                sample.finish()
                future.set_result(outcome)
                del outcome
            del work, future
