"""Run the samples of `concurrency` on threads."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from resilient_loader.fetch.batch import BatchRequest
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.losses import Lost, limit_losses
from resilient_loader.fetch.map_style.bulk import SERIAL_REQUESTS, fetch_whole
from resilient_loader.fetch.map_style.executors import SerialExecutor
from resilient_loader.fetch.map_style.hedging import Candidate, Hedger
from resilient_loader.fetch.map_style.pacing import Pacer
from resilient_loader.fetch.map_style.race import Race, RacingRun
from resilient_loader.fetch.map_style.rng_turns import RngTurns, ThreadedRun
from resilient_loader.fetch.map_style.sample import SampleFetcher, SampleRun
from resilient_loader.fetch.map_style.thread_pool import FetchThreadPool
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.recovery.effects import steps
from resilient_loader.recovery.effects.steps import Step
from resilient_loader.recovery.in_place import Origin
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.resources import per_worker
from resilient_loader.retry.policy import GaveUp
from resilient_loader.retry.transient import THROTTLING_STATUSES
from resilient_loader.transport.status import (
    EARLIER_TASK,
    FINISHED_A_SAMPLE,
    IDLE,
    POSITION,
    TASK,
    WHOLE_BATCH,
    StatusPage,
)

_LOOKS = 4  # for slow samples, in the time that makes a sample slow
_FIRST_LOOK = 0.05  # seconds, while it is not known what is slow
_LAST_LOOK = 7.0  # seconds, unless samples take longer. It outlasts the pause after a 429.
_MANY_REQUESTS = 12  # in one call of `__getitems__`


class _StartedBatch(NamedTuple):
    request: BatchRequest
    tickets: range  # its samples' places in the order of all samples
    futures: list[Future[Any]]


class _Job(NamedTuple):
    """One call into the dataset."""

    request: BatchRequest
    position: int
    tickets: range  # its own, and those of the rest of its batch
    future: Future[Any]


class _CallersRun(SampleRun):
    """The attempts at a sample on the caller's thread, while those of later batches may fail and run the hooks."""

    def __init__(self, status_row: memoryview, snapshot: Callable[[], Snapshot], retrier: Retrier) -> None:
        super().__init__(status_row, Origin(snapshot()), snapshot, retrier.effects)
        self._retrier = retrier

    def read(self, source: Any, index: Any) -> Any:
        with self._retrier.hooks_kept_out(self.status_row):
            return source[index]


class ThreadExecutor:
    """Runs samples on a pool of threads, across batch boundaries, from the moment that they are submitted.

    A batch that must be fetched one sample at a time goes to `serial`. So do all while "auto" sees no use for threads.
    A second fetch of a batch is on the caller's thread too. With `in_bulk`, each thread reads a whole batch.
    """

    def __init__(
        self,
        serial: SerialExecutor,
        samples: SampleFetcher,
        config: FetchConfig,
        retrier: Retrier,
        status: StatusPage,
        *,
        in_bulk: bool,
    ) -> None:
        self._serial, self._samples, self._retrier, self._in_bulk = serial, samples, retrier, in_bulk
        self._status_row, self._in_worker = status.status_rows[0], config.in_worker
        self._turns = RngTurns(serial.holdings, retrier.report)
        self._header = status.header
        self._next_ticket = self._most_started = 0
        self._started: dict[int, _StartedBatch] = {}
        self._held_back: deque[BatchRequest] = deque()
        self._submitting = threading.Lock()
        self._current: _StartedBatch | None = None
        self._gathered = self._is_timed = False
        self._works_on_threads: bool | None = None  # until a sample has shown it
        self._is_first_batch, self._previous = True, EARLIER_TASK
        self._opened_in: set[int] = set()  # the undelivered batches whose samples have opened a file or a connection
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._wake = partial(_wake, self._wakeups)
        self._pool = FetchThreadPool(status.status_rows[1:], self._set_up_thread)
        self._pacer = Pacer(config, self._pool, retrier, serial.seen, self._wake)
        self._hedger = Hedger(self._pool, retrier, self._pacer.watch) if config.options.hedge else None
        self._turns.on_own_draws = self._pacer.watch.note_draws
        retrier.around_hooks = self._pacer.watch.excused
        retrier.on_throttling = [listener.add_throttling for listener in (self._pacer, self._hedger) if listener]
        retrier.mender.on_request.append(partial(steps.tell, Step.REQUEST))
        retrier.mender.on_response.append(partial(steps.tell, Step.RESPONSE))

    @property
    def concurrency(self) -> int:
        return self._pacer.found_level

    @property
    def has_stray_draws(self) -> bool:
        return self._turns.has_stray_draws

    def submit(self, request: BatchRequest) -> None:
        """Nothing starts while a batch that is to be fetched on the caller's thread is still ahead of it."""
        with self._submitting:
            if self._held_back or self._stays_on_caller(request):
                self._held_back.append(request)
            else:
                self._start(request)

    def begin(self, request: BatchRequest) -> Snapshot:
        self._current, self._gathered = self._started.pop(request.number, None), False
        previous, self._previous = self._previous, request.number
        self._is_timed = self._current is None and self._pacer.is_serial and not request.one_at_a_time
        if self._current is None:
            before = self._serial.begin(request)
            if self._is_timed:
                self._pacer.begin_serial()
            return before
        if not self._in_worker or EARLIER_TASK in (request.number, previous):
            if EARLIER_TASK not in (request.number, previous):
                self._turns.check_own_draws()
            self._turns.accept_draws()  # The training loop or a restore has set the generators since the last batch.
        self._retrier.effects.files.mark(self._status_row)
        return self._open_turns(self._current)

    def run(self, request: BatchRequest, before: Snapshot) -> Iterable[Any]:
        is_first_run, self._gathered = not self._gathered, True
        if is_first_run and self._current is not None:
            return self._gather(self._current, partial(self._run_alone, request, 0))
        if is_first_run and self._is_timed and (self._is_first_batch or self._pacer.is_probing):
            return self._run_until_threads_help(request)
        if self._current is None:
            return self._serial.run(request, before)
        return self._run_alone(request, 0)

    def run_in_bulk(self, read: Callable[[], Any]) -> Any:
        is_first_run, self._gathered = not self._gathered, True
        if is_first_run and self._is_timed and self._pacer.is_probing:
            self._is_timed = False
            with self._pacer.alone():
                return read()
        if not is_first_run or self._current is None:
            return read()
        (samples,) = self._gather(self._current, lambda: iter([read()]))
        return samples

    def new_run(self) -> SampleRun:
        return _CallersRun(self._status_row, self.snapshot, self._retrier)

    def snapshot(self) -> Snapshot:
        """What other threads have changed must stay."""
        return self._serial.snapshot() if self._pacer.is_serial else self._turns.snapshot()

    def end(self, request: BatchRequest) -> None:
        if (batch := self._current) is None:
            self._serial.end(request)
            if self._is_timed:
                self._pacer.end_serial()
        else:  # after an error, some of its samples are still to come
            self._current = None
            self._cancel(batch)
        self._is_first_batch = False
        self._opened_in -= {number for number in self._opened_in.copy() if number <= request.number}
        if not self._pacer.is_serial:
            self._turns.accept_draws()
        self._start_those_behind(request)

    def close(self) -> None:
        self._retrier.closed = True
        self._retrier.on_throttling, self._retrier.around_hooks = (), contextlib.nullcontext
        self._pacer.watch.close()
        self._turns.cancel_all()
        if self._hedger:
            self._hedger.end_lost_requests(silence=0)
        self._pool.close([run.thread for run in self._hedger.losers()] if self._hedger else ())

    def _set_up_thread(self) -> None:
        per_worker.register_fetch_thread(self._retrier.thread_safety.check_client)
        self._retrier.effects.enter()
        self._retrier.mender.follow()

    def _stays_on_caller(self, request: BatchRequest) -> bool:
        return self._pacer.is_serial or request.one_at_a_time or (self._in_bulk and bool(request.failed))

    def _start_those_behind(self, request: BatchRequest) -> None:
        with self._submitting:
            if self._held_back and self._held_back[0] is request:
                self._held_back.popleft()
            while self._held_back and not self._stays_on_caller(self._held_back[0]):
                self._start(self._held_back.popleft())

    def _start(self, request: BatchRequest, first: int = 0) -> None:
        if not request.indices:
            return
        positions = [WHOLE_BATCH] if self._in_bulk else range(first, len(request.indices))
        tickets = range(self._next_ticket, self._next_ticket + len(positions))
        self._next_ticket = tickets.stop
        self._started[request.number] = batch = _StartedBatch(request, tickets, [Future() for _ in tickets])
        self._most_started = max(self._most_started, len(self._started))
        for i, position in enumerate(positions):
            self._pool.submit(partial(self._run_job, _Job(request, position, tickets[i:], batch.futures[i]), None))

    def _run_until_threads_help(self, request: BatchRequest) -> Iterator[Any]:
        """A batch of slow samples would take too long to time as a whole, so the threads may get the rest of it."""
        self._is_timed = False
        for position in range(len(request.indices)):
            if not self._pacer.is_serial:
                self._turns.accept_draws()
                with self._submitting:
                    self._start(request, first=position)
                self._current = batch = self._started.pop(request.number)
                self._start_those_behind(request)
                self._open_turns(batch)
                yield from self._gather(batch, partial(self._run_alone, request, position))
                return
            with self._pacer.alone():
                outcome = self._samples.fetch(request, position, self.new_run())
            yield outcome

    def _run_alone(self, request: BatchRequest, first: int) -> Iterator[Any]:
        return (self._samples.fetch(request, at, self.new_run()) for at in range(first, len(request.indices)))

    def _gather(self, batch: _StartedBatch, run_alone: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        self._status_row[POSITION] = IDLE  # the watchdog judges the threads that this one waits for
        self._look_after_threads(0)
        try:
            outcomes = list(limit_losses(self._await(future).result() for future in batch.futures))
        except Exception:
            if self._can_trust():  # A race may be the cause.
                raise
        else:
            self._turns.check_draws()
            if self._can_trust():
                return iter(outcomes)
        self._take_back(batch)
        return run_alone()

    def _can_trust(self) -> bool:
        if self._works_on_threads is False:
            self._pacer.watch.note_refused_threads()
        return self._pacer.can_trust(self._status_row, has_opened=bool(self._opened_in))

    def _take_back(self, current: _StartedBatch) -> None:
        """Drop all that the threads have begun, and wait until they have left the dataset."""
        with self._submitting:
            later, self._started = list(self._started.values()), {}
            self._held_back.extendleft(batch.request for batch in reversed(later))
        for batch in current, *later:
            self._cancel(batch)
        for future in [future for batch in (current, *later) for future in batch.futures]:
            self._await(future)
        self._pacer.check_damage(partial(self._fetch_again, [current, *later]))
        self._draws_before.restore()

    def _fetch_again(self, batches: list[_StartedBatch]) -> None:
        """The samples that the threads had begun, only to see what they change."""
        for request, _, futures in batches:
            indices = [request.item] if self._in_bulk else request.indices[-len(futures) :]
            for index, future in zip(indices, futures, strict=True):
                if not future.cancelled():
                    with contextlib.suppress(Exception):
                        self._samples.source[index]

    def _cancel(self, batch: _StartedBatch) -> None:
        self._turns.cancel(batch.tickets)
        for future in batch.futures:
            future.cancel()

    def _open_turns(self, batch: _StartedBatch) -> Snapshot:
        self._draws_before = self._turns.expected
        self._turns.open_until(batch.tickets.stop)
        return self._draws_before

    def _await(self, future: Future[Any]) -> Future[Any]:
        """It waits in C. Ctrl-C inside the wait of `Future.result` can come out as an error about a lock."""
        if not future.done():
            future.add_done_callback(self._wake)
            began = time.monotonic()
            while not future.done():
                with contextlib.suppress(queue.Empty):
                    self._wakeups.get(timeout=self._look_after_threads(time.monotonic() - began))
        return future

    def _look_after_threads(self, waited: float) -> float | None:
        """Returns the seconds until the next look. The looks come to an end, since they would hide a deadlock."""
        if (seconds := self._pacer.adjust()) or not self._hedger:
            return seconds
        self._hedger.hedge_slow_samples()
        first = _FIRST_LOOK if math.isinf(slow_after := self._hedger.slow_after) else slow_after / _LOOKS
        return max(first, waited / _LOOKS) if waited < max(_LAST_LOOK, 2 * _LOOKS * first) else None

    def _run_job(self, job: _Job, race: Race | None, status_row: memoryview) -> bool:
        """On a thread of the pool. A second try is given the first one's `race`. Returns False if it has lost."""
        request, _, tickets, future = job
        status_row[TASK] = request.number
        if race is None and (self._retrier.closed or not future.set_running_or_notify_cancel()):
            self._turns.finish(tickets[0])
            return True
        run = self._begin_run(job, race, status_row)
        try:
            outcome, error = self._read(job, run), None
        except BaseException as raised:
            outcome, error = None, raised
        if self._hedger and isinstance(run, RacingRun) and not self._hedger.finish(run):
            return False
        self._note_outcome(outcome.failure if type(outcome) is Lost else error)
        if error is None:
            self._header[FINISHED_A_SAMPLE] = 1
            run.finish()
            future.set_result(outcome)
        else:
            self._turns.cancel(tickets[1:])
            run.finish()
            future.set_exception(error)
        return True

    def _note_outcome(self, failure: BaseException | None) -> None:
        if failure is None:
            self._works_on_threads = True
        elif self._works_on_threads is None and isinstance(failure, GaveUp) and not failure.exhausted:
            self._works_on_threads = False

    def _begin_run(self, job: _Job, race: Race | None, status_row: memoryview) -> ThreadedRun:
        ticket, on_read = job.tickets[0], self._pacer.add_sample
        if self._hedger is None:
            return ThreadedRun(status_row, ticket, self._turns, self._retrier, on_read)
        is_first, race = race is None, race or self._hedger.new_race()
        run = RacingRun(status_row, ticket, self._turns, self._retrier, on_read, race)
        self._hedger.begin(run)
        if is_first:
            stamp, label = (job.request.number, job.position), partial(job.request.label, job.position)
            self._hedger.follow(race, Candidate(run, stamp, label, partial(self._run_job, job, race)))
        return run

    def _on_step(self, run: ThreadedRun, step: Step, detail: Any) -> None:
        if step is Step.RESPONSE and detail in THROTTLING_STATUSES:
            self._retrier.note_throttling(run.began)
        if isinstance(run, RacingRun):
            run.on_step(step, detail)
        if step is Step.SET_GLOBAL and not run.has_turn:
            self._pacer.watch.note(detail)
        if step in (Step.READ, Step.WRITE, Step.CONNECT):
            self._opened_in.add(run.status_row[TASK])
        self._pacer.on_step(step)
        if self._in_bulk and step is Step.REQUEST and (run.has_turn or 2 * self._most_started < self._pacer.level):
            run.requests += 1
            if run.requests == _MANY_REQUESTS:
                self._retrier.report(SERIAL_REQUESTS)

    def _read(self, job: _Job, run: ThreadedRun) -> Any:
        steps.listen(partial(self._on_step, run))
        try:
            if self._in_bulk:
                return fetch_whole(self._samples, job.request, run)
            return self._samples.fetch(job.request, job.position, run)
        finally:
            steps.listen(None)
            opened, stamp = self._retrier.effects.opened, (job.request.number, job.position)
            if opened.paths_of(stamp):
                self._retrier.thread_safety.note_opened(partial(opened.is_only_opener, stamp))


def _wake(wakeups: queue.SimpleQueue[None], future: object = None) -> None:
    wakeups.put(None)
