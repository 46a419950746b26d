"""A worker's life: set up, then answer tasks until the channel closes."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from resilient_loader import random_state
from resilient_loader.compat import torch_internals
from resilient_loader.errors import annotate, describe
from resilient_loader.fetch.batch import BatchIndices, FetchedBatch, list_indices
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.dataset_state import AttributeSnapshot, DatasetState
from resilient_loader.fetch.executors import ThreadedFetcher
from resilient_loader.fetch.idleness import IdleGauge
from resilient_loader.fetch.map_style import MapFetcher
from resilient_loader.fetch.retrier import Retrier, WorkLabel
from resilient_loader.fetch.stream import StreamFetcher
from resilient_loader.fetch.stream_reader import Source
from resilient_loader.resources.isolation import Isolation
from resilient_loader.resources.manager import ResourceManager
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.retry.policy import Failure
from resilient_loader.transport import batches
from resilient_loader.transport.buffers import BufferPool
from resilient_loader.transport.channel import Channel
from resilient_loader.transport.exceptions import pack_error
from resilient_loader.transport.messages import Advice, ReleaseBuffers, Task, TaskResult, WorkerInit, WorkerState
from resilient_loader.transport.status import IDLE, POSITION, PROVEN, SETUP, TASK, StatusPage
from resilient_loader.worker.memory_limit import MemoryGauge
from resilient_loader.worker.rng_advice import OwnGenerators, restarted_generator

Inheritance = tuple[ObjectGraph, Isolation | None]


class Worker:
    def __init__(self, config: FetchConfig, user_objects: dict[str, Any], channel: Channel, status: StatusPage) -> None:
        self._config, self._user_objects, self._channel, self._status = config, user_objects, channel, status
        self._dataset, self._status_row = user_objects["dataset"], status.status_rows[0]
        assignment: WorkerInit = channel.receive()
        self._id, self._shipped, self._is_replacement = assignment
        self._resources = ResourceManager(user_objects, lambda *advice: channel.send(Advice(*advice)), in_worker=True)
        self._retrier = Retrier(
            replace(config.options, retry_on=user_objects["retry_on"]), self._resources, channel.send
        )
        self._buffer_pool = BufferPool(channel.send) if config.shares_buffers else None
        self._collation = batches.DirectCollation(self._buffer_pool)
        self._own = DatasetState(self._dataset)
        self._memory = MemoryGauge(config.options.max_worker_memory)
        self._idleness = IdleGauge()
        self._generators: OwnGenerators | None = None
        self._stream: StreamFetcher | None = None
        self._threads: ThreadedFetcher | None = None
        self._broken: bytes | None = None
        self._replays = self._shipped.progress is not None and self._shipped.latest is None

    def run(self, inheritance: Inheritance | None) -> None:
        self._status_row[POSITION] = SETUP
        try:
            self._set_up(inheritance)
        except Exception as error:
            self._broken = self._pack(error.error if isinstance(error, Failure) else error)
        self._status_row[POSITION] = IDLE
        for task, batch in self._work():
            self._status_row[TASK] = task.number
            result = self._answer(task, batch)
            self._status_row[POSITION] = IDLE
            self._status.header[PROVEN] = 1
            if result.batch is not None:
                self._point_out_mistakes()
            self._channel.send(result)
            if result.over_memory_limit:
                return

    def _point_out_mistakes(self) -> None:
        if self._generators is not None and (advice := self._generators.advice()):
            self._channel.send(advice)
        if warning := self._resources.cut.swallowed(self._user_objects):
            self._channel.send(Advice("cut connection", warning))

    def _set_up(self, inheritance: Inheritance | None) -> None:
        config, state = self._config, self._shipped
        graph = inheritance[0] if inheritance else self._resources.graph()
        if inheritance:
            self._resources.after_fork(*inheritance)
        if self._id == 0 and state.rng is None and (config.num_workers > 1 or not config.persistent):
            self._generators = OwnGenerators(graph)
        attributes = AttributeSnapshot([self._dataset])

        def initialize() -> None:
            attributes.restore()  # a failed worker_init_fn may have sharded the dataset already
            torch_internals.become_worker(self._id, config.num_workers, config.base_seed, self._dataset)
            torch_internals.seed_pipe(self._dataset, config.pipe_seed)
            with random_state.preserved():
                self._retrier.run_hooks(self._resources.hooks(graph))
            if self._user_objects["worker_init_fn"] is not None:
                self._user_objects["worker_init_fn"](self._id)

        try:
            initialize()
        except Exception as error:
            self._retrier.retry(
                error, initialize, lambda: WorkLabel("the worker's start-up"), self._status_row, hooks=False
            )
        if state.saved is not None:
            self._own.load(state.saved)
        if state.rng is not None:
            random_state.restore(state.rng)
            stateless = state.saved is None and not config.is_stream
            if stateless and (advice := restarted_generator(self._resources.graph())):
                self._channel.send(advice)
        self._make_fetchers()

    def _make_fetchers(self) -> None:
        config = self._config
        if config.is_stream:
            source = Source(
                self._own, config.batch_size, config.drop_last, self._collate, self._retrier, self._status_row
            )
            self._stream = StreamFetcher(source, repeats=config.persistent, snapshot_every=config.snapshot_every)
            self._stream.resume(self._shipped, interrupted=self._is_replacement)
            return
        self._map = MapFetcher(self._dataset, config, self._collate_and_draft, self._retrier, self._status_row)
        if config.num_threads > 1:
            self._threads = ThreadedFetcher(self._map, self._retrier, self._status, owns_generators=True)

    def _work(self) -> Iterator[tuple[Task, BatchIndices | Exception]]:
        """Under concurrency another thread reads ahead, so that later batches' samples start at once."""
        if self._threads is None:
            messages = self._read()
        else:
            inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

            def read_ahead() -> None:
                try:
                    for message in self._read():
                        inbox.put(message)
                finally:
                    inbox.put(None)

            threading.Thread(target=read_ahead, daemon=True).start()
            messages = iter(inbox.get, None)
        for message in messages:
            if not isinstance(message, ReleaseBuffers):
                yield message
            elif self._buffer_pool is not None:
                self._buffer_pool.take_back(message)

    def _read(self) -> Iterator[Any]:
        while True:
            try:
                message = self._channel.receive()
            except EOFError:
                return
            yield message if isinstance(message, ReleaseBuffers) else (message, self._prepare(message))

    def _prepare(self, task: Task) -> BatchIndices | Exception:
        try:
            item, spares = batches.unpack(task.indices)
            batch = BatchIndices(task.number, item, list_indices(item, self._config.batched), spares, dict(task.failed))
        except Exception as error:
            return error
        batch.one_at_a_time = task.one_at_a_time
        if self._threads is not None:
            self._threads.start(batch)
        return batch

    def _answer(self, task: Task, batch: BatchIndices | Exception) -> TaskResult:
        if self._broken is not None:
            error, self._broken = self._broken, b"" if self._config.is_stream else self._broken
            return TaskResult(task.number, {}, error=error or None)
        result = TaskResult(task.number, {})
        try:
            if isinstance(batch, Exception):
                raise batch
            if (fetched := self._fetch(task, batch)) is not None:
                packed = batches.seal(fetched.batch, self._buffer_pool)
                result = result._replace(
                    batch=packed, tried=fetched.tried, samples=fetched.samples, losses=fetched.losses
                )
        except Exception as failure:
            result = TaskResult(task.number, {}, error=self._pack(failure), tried=len(getattr(batch, "indices", ())))
        lent = sum(size for _, size in result.batch.buffers) if result.batch else 0
        return result._replace(
            changes=self._ship_state(),
            dropped_buffers=self._buffer_pool.trim(lent) if self._buffer_pool else (),
            idle_share=self._idleness.share(),
            over_memory_limit=self._over_memory_limit() if result.batch else 0,
        )

    def _fetch(self, task: Task, batch: BatchIndices) -> FetchedBatch | None:
        if self._stream is None:
            return (self._threads or self._map).fetch(batch)
        if self._own.epochs != task.epoch + 1:
            self._own.epochs = task.epoch + 1
            if task.epoch:
                torch_internals.seed_pipe(self._dataset, task.pipe_seed)
            if task.epoch != self._stream.epoch:
                self._stream.begin(task.epoch)
        fetched = self._stream.fetch()
        return fetched and fetched._replace(batch=batches.draft(fetched.batch, self._buffer_pool))

    def _collate(self, samples: Any) -> Any:
        with self._collation:
            return self._user_objects["collate_fn"](samples)

    def _collate_and_draft(self, samples: Any) -> batches.PickledBatch:
        return batches.draft(self._collate(samples), self._buffer_pool)

    def _ship_state(self) -> dict[str, Any]:
        rng = random_state.save()
        save = self._own.save if self._config.for_checkpoints else self._own.save_sparingly
        state = self._stream.state(rng) if self._stream else WorkerState(rng, save())
        if advice := self._own.take_advice():
            self._channel.send(advice)
        changes, self._shipped = state.changes_since(self._shipped), state
        return changes

    def _over_memory_limit(self) -> int:
        size = self._memory.excess()
        if size and self._replays and not self._memory.was_within:
            # The replay that found the stream's place has leaked as much again, and so would the next.
            message = "a worker is past max_worker_memory, but replaying its stream fills a new one as much"
            self._channel.send(Advice("swollen stream", f"{message}. Give the dataset state_dict(), or mend the leak"))
            self._memory = MemoryGauge(None)
            return 0
        return size

    def _pack(self, error: BaseException) -> bytes:
        try:
            return pack_error(error, f"in DataLoader worker process {self._id}")
        except Exception as trouble:
            stand_in = RuntimeError(describe(error))
            annotate(stand_in, f"The error itself could not be sent: {describe(trouble)}")
            return pack_error(stand_in, f"in DataLoader worker process {self._id}")
