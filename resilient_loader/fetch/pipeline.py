"""Build the `Fetcher` for a dataset, with workers or without."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from resilient_loader import random_state
from resilient_loader.fetch.batch import BatchRequest, FetchedBatch
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.fetcher import Fetcher
from resilient_loader.fetch.map_style.bulk import WholeBatches
from resilient_loader.fetch.map_style.executors import Executor, SerialExecutor
from resilient_loader.fetch.map_style.fetcher import BulkFetcher, MapFetcher
from resilient_loader.fetch.map_style.recording import RecordingFetcher
from resilient_loader.fetch.map_style.sample import SampleFetcher, has_bulk_read
from resilient_loader.fetch.map_style.takeover import MapTakeover
from resilient_loader.fetch.map_style.thread_executor import ThreadExecutor
from resilient_loader.fetch.profiling.profiler import Profiler
from resilient_loader.fetch.retrying.attempts import AttemptLog
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.fetch.streams.fetcher import StreamFetcher
from resilient_loader.fetch.streams.given_start import begin_at_given_state, keep_given_end
from resilient_loader.fetch.streams.reader import StreamSource
from resilient_loader.fetch.waits.inspector import WaitInspector
from resilient_loader.recovery.dataset_state import DatasetState
from resilient_loader.recovery.effects.tracker import EffectTracker
from resilient_loader.resources.manager import ResourceManager
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.transport.messages import Advice, SampleFailure, WorkerInit
from resilient_loader.transport.status import TASK, StatusPage
from resilient_loader.transport.worker_state import WorkerState


def _unchanged(batch: Any) -> Any:
    return batch


@dataclass(frozen=True)
class Host:
    """What the process that fetches brings to its fetcher."""

    resources: ResourceManager  # the user's objects, and what they hold
    dataset_state: DatasetState
    status: StatusPage  # where each thread shows the watchdog which sample it is on
    report: Callable[[SampleFailure | Advice], None]  # hears of each retry and each piece of advice, on any thread
    inspector: WaitInspector  # is told where to find this fetcher's requests
    profiler: Profiler  # is shown the samples and the collating, to time them
    collate: Callable[[Any], Any]
    serialize: Callable[[Any], Any] = _unchanged  # turns a collated batch into what `fetch` returns
    initialize: Callable[[Retrier], None] | None = None  # a worker's own start-up, which seeds the generators


def build_fetcher(
    config: FetchConfig, host: Host, init: WorkerInit, share: Iterable[BatchRequest] = ()
) -> TrackedFetcher:
    """A fetcher that goes on from `init.state`. `share` has the requests of `init.share`."""
    resources, dataset_state, holdings = host.resources, host.dataset_state, host.dataset_state.holdings
    effects = EffectTracker(
        resources,
        host.status,
        config.num_workers,
        is_stream=config.is_stream,
        may_lose_items=config.may_lose_items,
        inherited=init.effects,
        writes=init.writes if config.options.verify else (),
    )
    try:
        host.inspector.follow(effects.requests)
        holdings.walk, graph = functools.partial(ObjectGraph, resources.user_objects), resources.first_graph
        attempts = AttemptLog(init.attempts, is_stream=config.is_stream)
        retrier = Retrier(config, resources, effects, dataset_state, host.report, attempts)
        retrier.reported = init.reported
        retrier.has_fetched |= config.in_worker and init.state.rng is not None
        if host.initialize:
            host.initialize(retrier)
            graph = resources.graph() if resources.user_objects["worker_init_fn"] or resources.hooks(graph) else graph
        retrier.is_set_up = True
        dataset_state.begin(graph)
        effects.holds_shared_memory = bool(holdings.view.shared)
        if not config.in_worker:  # A fork keeps what it has inherited, whose finalizers are its parent's.
            del resources.first_graph
        if config.is_stream:
            state = begin_at_given_state(init.state, dataset_state, config)
            return TrackedFetcher(
                _stream_fetcher(config, host, init._replace(state=state), retrier), dataset_state, retrier, state
            )
        return TrackedFetcher(_map_fetcher(config, host, init, retrier, share), dataset_state, retrier)
    except BaseException:
        effects.close()
        raise


def _collator(host: Host, retrier: Retrier) -> Callable[[Any], Any]:
    requests, status_row, profiler, collate = (
        retrier.effects.requests,
        host.status.status_rows[0],
        host.profiler,
        host.collate,
    )

    def checked_collate(samples: Any) -> Any:
        requests.raise_if_hidden(status_row[TASK])  # After an error here, the whole batch is fetched again.
        return profiler.collate(collate, samples)

    return checked_collate


def _stream_fetcher(config: FetchConfig, host: Host, init: WorkerInit, retrier: Retrier) -> Fetcher:
    state, status_row = init.state, host.status.status_rows[0]
    if state.rng is not None and config.in_worker:  # In the main process, the checkpoint decides about these.
        random_state.restore(state.rng)
    retrier.effects.requests.is_replaying = init.is_interrupted or state.progress is not None
    source = StreamSource(
        host.dataset_state,
        config.batch_size,
        config.drop_last,
        _collator(host, retrier),
        retrier,
        status_row,
        host.profiler,
    )

    def make(source: StreamSource, serialize: Callable[[Any], Any]) -> Fetcher:
        return StreamFetcher(source, config, serialize, state, init.trial, is_interrupted=init.is_interrupted)

    return (
        config.scanner.stream_fetcher(make, source, host.serialize) if config.scanner else make(source, host.serialize)
    )


def _map_fetcher(
    config: FetchConfig, host: Host, init: WorkerInit, retrier: Retrier, share: Iterable[BatchRequest]
) -> Fetcher:
    dataset_state, status_row, state = host.dataset_state, host.status.status_rows[0], init.state
    dataset = dataset_state.dataset
    in_bulk = config.batched and has_bulk_read(dataset)
    is_threaded = config.num_threads > 1 and not (in_bulk and config.scanner)  # A scanner makes its own bulk reads.
    samples = SampleFetcher(WholeBatches(dataset) if in_bulk and is_threaded else dataset, config, retrier)
    host.profiler.follow(samples, is_threaded=is_threaded)
    serial = SerialExecutor(samples, dataset_state, status_row)
    executor: Executor = (
        ThreadExecutor(serial, samples, config, retrier, host.status, in_bulk=in_bulk) if is_threaded else serial
    )
    parts = dataset_state, config, samples, executor, _collator(host, retrier), retrier, status_row, host.serialize
    if config.scanner:
        random_state.restore(state.rng or random_state.GlobalRngState(None, None, None))
        return config.scanner.map_fetcher(*parts, in_bulk=in_bulk)
    fetcher = (BulkFetcher if in_bulk else MapFetcher)(*parts)
    if not (config.in_worker or config.for_checkpoints):
        return fetcher
    if state == WorkerState():
        state, dataset_state.unresumed = dataset_state.unresumed, state
    if state == WorkerState() and not init.is_interrupted:
        return RecordingFetcher(fetcher, dataset_state, config, dataset_state.records, None)
    takeover = MapTakeover(
        state, dataset_state, config, retrier, init.trial, is_interrupted=init.is_interrupted, share=share
    )
    return RecordingFetcher(fetcher, dataset_state, config, state, takeover)


class TrackedFetcher:
    """A `Fetcher` whose effects are followed while it runs the user's code, and are checked after each batch."""

    def __init__(
        self, fetcher: Fetcher, dataset_state: DatasetState, retrier: Retrier, start: WorkerState | None = None
    ) -> None:
        self.fetcher, self._dataset_state, self._stream_start = fetcher, dataset_state, start
        self.retrier, self._effects = retrier, retrier.effects

    def begin_epoch(self, epoch: int) -> None:
        outer = self._effects.enter()
        try:
            self.fetcher.begin_epoch(epoch)
        finally:
            self._effects.leave(outer)

    def fetch(self, request: BatchRequest) -> FetchedBatch | None:
        outer, self._dataset_state.is_fetching = self._effects.enter(), True
        try:
            fetched = self.fetcher.fetch(request)
        except Exception:
            self._end(request, has_finished=False)
            raise
        finally:
            self._effects.leave(outer)
            self._dataset_state.is_fetching = False
        self.retrier.has_fetched = True
        self._end(request, has_finished=True)
        return fetched

    def submit(self, request: BatchRequest) -> None:
        request.dataset, request.opened = self._dataset_state.dataset, self._effects.opened
        self.fetcher.submit(request)

    def state(self) -> WorkerState:
        state, error = keep_given_end(self.fetcher.state(), self._stream_start), self._dataset_state.error
        return state if error is None else state._replace(state_dict_error=error)

    def close(self) -> None:
        self.fetcher.close()
        self._effects.close()

    def _end(self, request: BatchRequest, *, has_finished: bool) -> None:
        self.retrier.attempts.forget_up_to(request.number)
        self._effects.end_task(request.number, has_finished=has_finished)
