"""Build the `Fetcher` for a dataset, with workers or without."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from resilient_loader import random_state
from resilient_loader.fetch.batch import BatchRequest, FetchedBatch
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.fetcher import Fetcher
from resilient_loader.fetch.map_style.bulk import needs_whole_batches, source_for_threads
from resilient_loader.fetch.map_style.carry_check import BatchRecorder, can_fetch_again, check_takeover
from resilient_loader.fetch.map_style.executors import Executor, SerialExecutor
from resilient_loader.fetch.map_style.fetcher import BulkFetcher, MapFetcher
from resilient_loader.fetch.map_style.lazy_state import SparingFetcher
from resilient_loader.fetch.map_style.sample import SampleFetcher, has_bulk_read
from resilient_loader.fetch.map_style.thread_executor import ThreadExecutor
from resilient_loader.fetch.profiling.profiler import Profiler
from resilient_loader.fetch.retrying.attempts import AttemptLog, UncarriedState
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.fetch.state.dataset_state import DatasetState
from resilient_loader.fetch.streams.exact import StreamFetcher
from resilient_loader.fetch.streams.given_start import begin_at_given_state, keep_given_end
from resilient_loader.fetch.streams.inexact import InexactStreamFetcher
from resilient_loader.fetch.streams.reader import StreamSource
from resilient_loader.fetch.waits.inspector import WaitInspector
from resilient_loader.resources.effects.tracker import EffectTracker
from resilient_loader.resources.manager import ResourceManager
from resilient_loader.transport.effects import Effect
from resilient_loader.transport.messages import Advice, SampleFailure, WorkerState
from resilient_loader.transport.status import TASK, StatusPage


def build_fetcher(
    config: FetchConfig,
    resources: ResourceManager,
    dataset_state: DatasetState,
    status: StatusPage,
    *,
    state: WorkerState,
    report: Callable[[SampleFailure | Advice], None],
    inspector: WaitInspector,
    profiler: Profiler,
    collate: Callable[[Any], Any],
    serialize: Callable[[Any], Any] = lambda batch: batch,
    initialize: Callable[[Retrier], None] = lambda retrier: None,
    interrupted: bool = False,
    left_behind: Sequence[Effect] = (),
    is_last_chance: bool = False,
    attempts: AttemptLog | None = None,
) -> Fetcher:
    """A fetcher that goes on from `state`.

    Args:
        resources: The user's objects, and what they hold.
        status: Where each thread shows the watchdog which sample it is on.
        report: Hears of each retry and each piece of advice, on any thread.
        inspector: Is told where to find this fetcher's requests.
        profiler: Is shown the samples and the collating, to time them.
        serialize: Turns a collated batch into what `fetch` returns.
        initialize: A worker's own start-up. It runs before `state` is restored, because it seeds the generators.
        interrupted: The fetcher that left `state` was killed, and may have read on.
        left_behind: What that fetcher left unfinished, which this one must check before it delivers.
        is_last_chance: Several fetchers have died at one place with this state, and no other will follow.
        attempts: In a worker, the attempts that its predecessors have used up. Its own are added.
    """
    dataset, status_row = dataset_state.dataset, status.status_rows[0]
    effects = EffectTracker(
        resources,
        status,
        config.num_workers,
        is_stream=config.is_stream,
        may_lose_items=config.may_lose_items,
        inherited=left_behind,
    )
    inspector.follow(effects.requests)
    retrier = Retrier(config, resources, effects, report, state, attempts or AttemptLog((), is_stream=config.is_stream))
    initialize(retrier)
    graph = resources.first_graph
    may_be_stale = config.in_worker and (resources.user_objects["worker_init_fn"] or resources.hooks(graph))
    dataset_state.begin(resources.graph() if may_be_stale else graph)
    if not config.is_stream:
        retrier.uncarried = UncarriedState(dataset_state.attributes)
        dataset_state.restore(state, is_last_chance=is_last_chance)
    if state.rng is not None and config.in_worker:  # in the main process, the checkpoint decides about these
        random_state.restore(state.rng)

    def checked_collate(samples: Any) -> Any:
        effects.requests.raise_if_hidden(status_row[TASK])  # After an error here, the whole batch is fetched again.
        return profiler.collate(collate, samples)

    if config.is_stream:
        state = begin_at_given_state(state, dataset_state, config)
        effects.requests.is_replaying = interrupted or state.progress is not None
        source = StreamSource(
            dataset_state, config.batch_size, config.drop_last, checked_collate, retrier, status_row, profiler
        )

        def make(source: StreamSource, serialize: Callable[[Any], Any]) -> Fetcher:
            if config.options.stream_recovery != "exact":
                return InexactStreamFetcher(source, config, serialize, state)
            return StreamFetcher(source, config, serialize, state, interrupted=interrupted)

        stream = config.scanner.stream_fetcher(make, source, serialize) if config.scanner else make(source, serialize)
        return _Tracked(stream, dataset_state, retrier, state)

    in_bulk = config.batched and has_bulk_read(dataset)
    is_threaded = config.num_threads > 1 and not (in_bulk and config.scanner)  # A scanner makes its own bulk reads.
    samples = SampleFetcher(source_for_threads(dataset) if in_bulk and is_threaded else dataset, config, retrier)
    in_bulk = in_bulk and (not is_threaded or needs_whole_batches(dataset))
    profiler.follow(samples, is_threaded=is_threaded)
    serial = SerialExecutor(samples, dataset_state.attributes, status_row)
    executor: Executor = serial
    if is_threaded:
        executor = ThreadExecutor(serial, samples, config, retrier, status, in_bulk=in_bulk)
    if config.scanner:
        parts = dataset_state, config, samples, executor, checked_collate, retrier, status_row
        scan = config.scanner.map_fetcher(*parts, serialize=serialize, in_bulk=in_bulk)
        return _Tracked(scan, dataset_state, retrier)
    cls = BulkFetcher if in_bulk else MapFetcher
    recorder = BatchRecorder(
        dataset_state.attributes, lambda: can_fetch_again(graph, effects), in_worker=config.in_worker
    )

    def finish(samples: Any) -> Any:
        return serialize(recorder.see(checked_collate(samples)))

    fetcher: Fetcher = cls(dataset_state, config, samples, executor, finish, retrier, status_row)
    if (config.in_worker or config.for_checkpoints) and config.num_threads == 1 and state.saved is None:
        if state.attributes is not None and not is_last_chance and can_fetch_again(graph, effects):
            check_takeover(fetcher, recorder, dataset_state.attributes, state.attributes, batched=config.batched)
        fetcher = recorder.follow(fetcher, state)
    dataset_state.report_not_restored(state, report)
    tracked = _Tracked(fetcher, dataset_state, retrier)
    if config.in_worker and not config.for_checkpoints:
        return SparingFetcher(tracked, dataset_state, state, batched=config.batched)
    return tracked


class _Tracked:
    """A `Fetcher` whose effects are followed while it runs the user's code, and are checked after each batch."""

    def __init__(
        self, fetcher: Fetcher, dataset_state: DatasetState, retrier: Retrier, start: WorkerState | None = None
    ) -> None:
        self._fetcher, self._dataset_state, self._stream_start = fetcher, dataset_state, start
        self._retrier, self._effects = retrier, retrier.effects

    def begin_epoch(self, epoch: int) -> None:
        outer = self._effects.enter()
        try:
            self._fetcher.begin_epoch(epoch)
        finally:
            self._effects.leave(outer)

    def fetch(self, request: BatchRequest) -> FetchedBatch | None:
        self._retrier.attempts.forget_before(request.number)
        outer = self._effects.enter()
        try:
            fetched = self._fetcher.fetch(request)
            self._retrier.has_fetched = True
            return fetched
        finally:
            self._effects.leave(outer)
            self._effects.end_task(request.number)

    def submit(self, request: BatchRequest) -> None:
        request.dataset, request.opened = self._dataset_state.dataset, self._effects.opened
        self._fetcher.submit(request)

    def state(self) -> WorkerState:
        state, error = keep_given_end(self._fetcher.state(), self._stream_start), self._dataset_state.error
        self._retrier.latest_state = state = state if error is None else state._replace(state_dict_error=error)
        return state

    def close(self) -> None:
        self._fetcher.close()
