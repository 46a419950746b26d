"""A worker's life: set up, then run tasks until the channel closes."""

from __future__ import annotations

import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from resilient_loader import random_state
from resilient_loader.compat import linux, torch_internals
from resilient_loader.diagnostics.timing.profiler import Profiler
from resilient_loader.errors import ResourceError, annotate, describe
from resilient_loader.fetch.batch import BatchRequest, FetchedBatch, WorkLabel, list_indices
from resilient_loader.fetch.config import FetchConfig, UserObjects
from resilient_loader.fetch.pipeline import Host, TrackedFetcher, build_fetcher
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.fetch.waits.inspector import WaitInspector
from resilient_loader.recovery import ladder
from resilient_loader.recovery.check import Mismatched
from resilient_loader.recovery.dataset_state import DatasetState
from resilient_loader.recovery.effects.tracker import NeedsNewWorker
from resilient_loader.recovery.in_place import Origin
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.ladder import Finding
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.resources.isolation import Isolation
from resilient_loader.resources.manager import ResourceManager
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.retry.policy import Failure
from resilient_loader.transport import batches
from resilient_loader.transport.buffers import BufferPool
from resilient_loader.transport.channel import Channel
from resilient_loader.transport.collation import DirectCollation
from resilient_loader.transport.exceptions import pack_error
from resilient_loader.transport.messages import (
    Advice,
    FreeMemory,
    Payload,
    ReleaseBuffers,
    RestartRequest,
    Task,
    TaskResult,
    WorkerInit,
)
from resilient_loader.transport.status import (
    FINISHED_A_TASK,
    IDLE,
    MUST_STAND_BY,
    POSITION,
    READER_THREAD,
    SETUP,
    TASK,
    VERDICT,
    StatusPage,
    Verdict,
)
from resilient_loader.transport.timings import Timings
from resilient_loader.worker.heap import HeapTrimmer
from resilient_loader.worker.memory_limit import MemoryLimit
from resilient_loader.worker.observations import Observations
from resilient_loader.worker.rng_advice import RepeatedDrawDetector

Inheritance = tuple[ObjectGraph, Isolation | None]  # what a fork has from its parent, and must make its own

_VERDICT_POLL_SECONDS = 0.002


class Worker:
    """Reads tasks from its channel, has its `Fetcher` fetch them, and sends each result with the changes to its state.

    It runs on the worker's main thread. Under `concurrency`, a second thread reads the tasks ahead.
    """

    def __init__(self, config: FetchConfig, user_objects: UserObjects, channel: Channel, status: StatusPage) -> None:
        init: WorkerInit = channel.receive()
        if init.stays_at_one:
            config = replace(config, options=config.options.without_threads())
        self._config, self._user_objects, self._channel, self._status = config, user_objects, channel, status
        self._dataset, self._status_row = user_objects["dataset"], status.status_rows[0]
        self._init, self._id, self._sent_state = init, init.worker, init.state
        self._retrier: Retrier | None = None
        self.inspector = WaitInspector(status)
        self._began_with_replay = bool(init.share) or (init.state.progress is not None and init.state.latest is None)
        self._resources = ResourceManager(user_objects, lambda *advice: channel.send(Advice(*advice)), in_worker=True)
        self._dataset_state = DatasetState(self._dataset)
        self._unapplied: deque[ReleaseBuffers] = deque()  # read, perhaps by another thread
        self._buffer_pool = BufferPool(channel.send_descriptor, self._releases) if config.shares_buffers else None
        self._collation = DirectCollation(self._buffer_pool)
        self._memory_limit = MemoryLimit(None if (limit := config.options.max_worker_memory) == "auto" else limit)
        self.profiler = Profiler(in_worker=True)
        self._observations = Observations(self._dataset, config, self._id)
        self._repeated_draws: RepeatedDrawDetector | None = None
        self._fetcher: TrackedFetcher | None = None  # None if the set-up failed
        self._setup_error: bytes | None = None
        self._epoch = -1

    def run(self, inheritance: Inheritance | None) -> None:
        try:
            self._serve(inheritance)
        except NeedsNewWorker as need:
            self._channel.send(self._restart_request(need))
        except Mismatched as ended:
            self._status_row[POSITION] = IDLE
            self._channel.send(ended.mismatch)

    def _restart_request(self, need: NeedsNewWorker) -> RestartRequest:
        assert self._retrier is not None
        is_an_event = need.finding in (Finding.DEAD_CLIENT, Finding.OWN_QUESTION, Finding.SHARED_HANDLE)
        reason = ladder.hazard(need.finding, need.name) if is_an_event else None
        error, attempts = self._pack_error(need.error), self._retrier.attempts.to_carry()
        stays_at_one = need.finding is Finding.SHARED_HANDLE
        return RestartRequest(reason, error, *need.stamp, need.gave_up, attempts, tuple(need.writes), stays_at_one)

    def _serve(self, inheritance: Inheritance | None) -> None:
        self._status_row[POSITION] = SETUP
        try:
            self._fetcher = self._set_up(inheritance)
        except Exception as error:
            self._setup_error = self._pack_error(error.error if isinstance(error, Failure) else error)
        self._status_row[POSITION] = IDLE
        heap = HeapTrimmer()
        for task, request in self._tasks():
            self._status_row[TASK] = task.number
            heap.begin_task()
            result = self._run_task(task, request, self._fetcher) if self._fetcher else self._refuse_task(task)
            self._status_row[POSITION] = IDLE
            self._status.header[FINISHED_A_TASK] = 1
            if result.batch is not None:
                self._send_advice()
            if result.doubt:
                self._await_verdict(result)
            elif result.batch is not None and self._status.header[MUST_STAND_BY]:
                self._await_verdict(result._replace(stands_by=True))
            elif result.timings:
                self.profiler.send(self._channel.send, result)
            else:
                self._channel.send(result)
            if result.over_memory_limit:
                return
            heap.end_task()

    def _set_up(self, inheritance: Inheritance | None) -> TrackedFetcher:
        config, state = self._config, self._sent_state
        if inheritance:
            self._resources.after_fork(*inheritance, is_replacement=self._init.is_replacement)
        graph = self._resources.first_graph
        if self._id == 0 and state.rng is None and (config.num_workers > 1 or not config.persistent):
            self._repeated_draws = RepeatedDrawDetector(graph)
        host = Host(
            self._resources,
            self._dataset_state,
            self._status,
            self._channel.send,
            self.profiler,
            self._collate,
            serialize=lambda batch: batches.pickle_batch(batch, self._buffer_pool),
            initialize=lambda retrier: self._initialize(graph, retrier),
        )
        return build_fetcher(config, host, self._init, map(self._request_for, self._init.share))

    def _initialize(self, graph: ObjectGraph, retrier: Retrier) -> None:
        """Seed this process as torch would, and run the hooks and `worker_init_fn`."""
        config, worker_init_fn = self._config, self._user_objects["worker_init_fn"]
        self._retrier, before = retrier, None
        if worker_init_fn is not None or self._resources.hooks(graph):  # A failed one may have sharded the dataset.
            before = Snapshot(Places.of(graph))

        def attempt() -> None:
            torch_internals.become_worker(self._id, config.num_workers, config.base_seed, self._dataset)
            torch_internals.seed_pipe(self._dataset, config.pipe_seed)
            with random_state.preserved():
                retrier.run_hooks(self._resources.hooks(graph))
            if worker_init_fn is not None:
                worker_init_fn(self._id)

        try:
            attempt()
        except Exception as error:
            redo, label = retrier.redo(Origin(before), None).note_failure(error), WorkLabel("the worker's start-up")
            retrier.retry(error, attempt, redo, lambda: label, self._status_row, may_be_lost=False)

    def _tasks(self) -> Iterator[tuple[Task, BatchRequest | Exception]]:
        threaded = self._config.num_threads > 1 and self._fetcher is not None
        for message in _read_ahead(self._messages(), self._status) if threaded else self._messages():
            if isinstance(message, FreeMemory):
                self._free_memory()
            elif not isinstance(message, ReleaseBuffers):
                yield message
            elif self._buffer_pool is not None:
                while self._unapplied:
                    self._buffer_pool.release(self._unapplied.popleft())

    def _messages(self) -> Iterator[Any]:
        """Each task is submitted to the fetcher as soon as it is read."""
        while True:
            try:
                message = self._channel.receive()
            except EOFError:
                return
            if isinstance(message, ReleaseBuffers) and self._buffer_pool is not None:
                self._unapplied.append(message)
            yield (message, self._submit(message)) if isinstance(message, Task) else message

    def _releases(self) -> list[ReleaseBuffers]:
        """Those that have come during this task."""
        if self._config.num_threads == 1:
            return self._channel.take_arrived(ReleaseBuffers)
        return [self._unapplied.popleft() for _ in range(len(self._unapplied))]

    def _free_memory(self) -> None:
        if self._buffer_pool is not None:
            self._buffer_pool.clear()
        linux.release_freed_memory()

    def _submit(self, task: Task) -> BatchRequest | Exception:
        try:
            request = self._request_for(task)
        except Exception as error:
            return error
        if self._fetcher is not None:
            self._fetcher.submit(request)
        return request

    def _request_for(self, task: Task) -> BatchRequest:
        item, spares = batches.unpack(task.indices)
        indices = list_indices(item, self._config.batched)
        return BatchRequest(task.number, item, indices, spares, dict(task.failed), task.one_at_a_time)

    def _await_verdict(self, result: TaskResult) -> None:
        """Send a batch, and do nothing on any thread while a new worker is tried."""
        retrier, header = self._retrier, self._status.header
        assert retrier is not None
        with retrier.hook_lock.exclusive(self._status_row):
            header[VERDICT] = Verdict.WAIT
            self._channel.send(result)
            while header[VERDICT] == Verdict.WAIT:
                self._pause(_VERDICT_POLL_SECONDS)
        if result.doubt and header[VERDICT] == Verdict.TRUSTED:
            retrier.trusted.update(filter(None, result.doubt.signatures))

    def _pause(self, seconds: float) -> None:
        time.sleep(seconds)

    def _refuse_task(self, task: Task) -> TaskResult:
        """After a failed set-up, every batch raises its error. A stream raises it once, and then has ended."""
        result = TaskResult(task.number, {}, error=self._setup_error)
        if self._config.is_stream:
            self._setup_error = None
        return result

    def _run_task(self, task: Task, request: BatchRequest | Exception, fetcher: TrackedFetcher) -> TaskResult:
        self.profiler.begin(is_first=task.epoch != self._epoch)
        self._began = time.perf_counter()
        try:
            if isinstance(request, Exception):
                raise request
            self._follow_epoch(task, fetcher)
            fetched = fetcher.fetch(request)
            batch = batches.export_buffers(fetched.batch, self._buffer_pool) if fetched else None
        except Exception as error:
            failure = self._pack_error(error)
        else:
            if fetched and batch:
                return self._with_batch(task, fetcher, fetched, batch)
            return self._without_batch(task, fetcher)
        return self._without_batch(task, fetcher)._replace(error=failure, tried=len(getattr(request, "indices", ())))

    def _with_batch(self, task: Task, fetcher: TrackedFetcher, fetched: FetchedBatch, batch: Payload) -> TaskResult:
        return TaskResult(
            task.number,
            self._state_changes(fetcher),
            batch,
            tried=fetched.tried,
            samples=fetched.samples,
            losses=fetched.losses,
            dropped_buffers=self._buffer_pool.trim(batch.shared_bytes) if self._buffer_pool else (),
            over_memory_limit=self._check_memory(),
            timings=self._timings(fetched.samples) if self.profiler.is_timing else None,
            ready_at=time.perf_counter(),
            concurrency=fetched.concurrency,
            seconds=time.perf_counter() - self._began,
            doubt=fetcher.retrier.take_doubt(task.number) if fetcher.retrier.has_doubts else None,
        )

    def _without_batch(self, task: Task, fetcher: TrackedFetcher) -> TaskResult:
        changes = self._state_changes(fetcher)
        return TaskResult(task.number, changes, dropped_buffers=self._buffer_pool.trim(0) if self._buffer_pool else ())

    def _timings(self, samples: int) -> Timings:
        return self._observations.add_to(self.profiler.finish(samples))

    def _follow_epoch(self, task: Task, fetcher: TrackedFetcher) -> None:
        if task.epoch != self._epoch:
            self._epoch = task.epoch
            if task.epoch:
                torch_internals.seed_pipe(self._dataset, task.pipe_seed)
            fetcher.begin_epoch(task.epoch)

    def _collate(self, samples: Any) -> Any:
        with self._collation:
            return self._user_objects["collate_fn"](samples)

    def _state_changes(self, fetcher: TrackedFetcher) -> dict[str, Any]:
        state = fetcher.state()
        if advice := self._dataset_state.take_advice():
            self._channel.send(advice)
        changes, self._sent_state = state.changes_since(self._sent_state), state
        return changes

    def _send_advice(self) -> None:
        if self._repeated_draws is not None and (advice := self._repeated_draws.advice()):
            self._channel.send(advice)
        if warning := self._resources.cut_connections.hidden_error_warning(self._user_objects):
            self._channel.send(Advice("cut connection", warning))

    def _check_memory(self) -> int:
        """This worker's private bytes if it should be replaced because of them, and otherwise 0."""
        size = self._memory_limit.excess()
        if size and self._began_with_replay and not self._memory_limit.was_within:
            # The replay that found its place has leaked as much again, and so would the next.
            message = "a worker is past max_worker_memory, but a replay fills a new one as much"
            self._channel.send(Advice("leaking stream", f"{message}. Give the dataset state_dict(), or fix the leak"))
            self._memory_limit = MemoryLimit(None)
            return 0
        return size

    def _pack_error(self, error: BaseException) -> bytes:
        where = f"in DataLoader worker process {self._id}"
        if not isinstance(error, ResourceError) and (note := self._resources.cut_connection_note(error)):
            annotate(error, note)
        try:
            return pack_error(error, where)
        except Exception as trouble:
            substitute = RuntimeError(describe(error))
            annotate(substitute, f"The error itself could not be sent: {describe(trouble)}")
            return pack_error(substitute, where)


def _read_ahead(messages: Iterator[Any], status: StatusPage) -> Iterator[Any]:
    """The same messages, read on another thread as soon as they arrive."""
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def read() -> None:
        status.header[READER_THREAD] = threading.get_native_id()
        try:
            for message in messages:
                inbox.put(message)
        finally:
            inbox.put(None)

    threading.Thread(target=read, name="resilient_loader.tasks", daemon=True).start()
    return iter(inbox.get, None)
