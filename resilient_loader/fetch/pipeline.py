"""Build the `Fetcher` for a dataset, with workers or without."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from resilient_loader import random_state
from resilient_loader.compat.torch_internals import has_bulk_read
from resilient_loader.diagnostics.timing.profiler import Profiler
from resilient_loader.downloads.mender import Mender
from resilient_loader.downloads.seams import SEAMS
from resilient_loader.fetch.batch import BatchRequest, FetchedBatch
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.fetcher import Fetcher
from resilient_loader.fetch.map_style.bulk import WholeBatches
from resilient_loader.fetch.map_style.executors import Executor, SerialExecutor
from resilient_loader.fetch.map_style.fetcher import BulkFetcher, GatheringFetcher, MapFetcher
from resilient_loader.fetch.map_style.gathering import may_gather
from resilient_loader.fetch.map_style.recording import RecordingFetcher
from resilient_loader.fetch.map_style.resume_check import CheckedRestore
from resilient_loader.fetch.map_style.sample import SampleFetcher
from resilient_loader.fetch.map_style.thread_executor import ThreadExecutor
from resilient_loader.fetch.retrying.attempts import AttemptLog
from resilient_loader.fetch.retrying.mending import Labels, make_mender
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.fetch.streams.fetcher import StreamFetcher
from resilient_loader.fetch.streams.given_start import begin_at_given_state, keep_given_end
from resilient_loader.fetch.streams.reader import StreamSource
from resilient_loader.recovery.dataset_state import DatasetState
from resilient_loader.recovery.effects.tracker import EffectTracker
from resilient_loader.resources.manager import ResourceManager
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.resources.per_worker import PerWorker
from resilient_loader.transport.messages import Report, WorkerInit
from resilient_loader.transport.status import StatusPage
from resilient_loader.transport.worker_state import WorkerState


def _unchanged(batch: Any) -> Any:
    return batch


@dataclass(frozen=True)
class Host:
    """What the process that fetches brings to its fetcher."""

    resources: ResourceManager  # the user's objects, and what they hold
    dataset_state: DatasetState
    status: StatusPage  # where each thread shows the watchdog which sample it is on
    report: Callable[[Report], None]  # hears of each retry and each piece of advice, on any thread
    profiler: Profiler  # is shown the samples and the collating, to time them
    collate: Callable[[Any], Any]
    serialize: Callable[[Any], Any] = _unchanged  # turns a collated batch into what `fetch` returns
    initialize: Callable[[Retrier], None] | None = None  # a worker's own start-up, which seeds the generators


def build_fetcher(
    config: FetchConfig, host: Host, init: WorkerInit, share: Iterable[BatchRequest] = ()
) -> TrackedFetcher:
    """A fetcher that goes on from `init.state`. `share` has the requests of `init.share`."""
    resources, dataset_state, holdings = host.resources, host.dataset_state, host.dataset_state.holdings
    labels = Labels(host.status, is_stream=config.is_stream)
    mender = make_mender(dataset_state.hosts, config, labels, host.report)
    effects = EffectTracker(
        resources,
        host.status,
        config.num_workers,
        mender.requests,
        is_stream=config.is_stream,
        may_lose_items=config.may_lose_items,
        inherited=init.effects,
        writes=init.writes if config.options.verify else (),
    )
    mender.on_request.append(effects.on_request)
    SEAMS.apply()
    if config.in_worker:
        mender.follow_everywhere()
    try:
        holdings.walk, graph = functools.partial(ObjectGraph, resources.user_objects), resources.first_graph
        attempts = AttemptLog(init.attempts, is_stream=config.is_stream)
        retrier = Retrier(config, resources, effects, mender, dataset_state, host.report, attempts)
        retrier.reported = init.reported
        retrier.has_fetched |= config.in_worker and init.state.rng is not None
        if host.initialize:
            host.initialize(retrier)
            graph = resources.graph() if resources.user_objects["worker_init_fn"] or resources.hooks(graph) else graph
        retrier.is_set_up = True
        if not config.is_stream and (resources.hooks(graph) or any(graph.instances(PerWorker))):
            mender.mends = False  # The user has said how to rebuild the client, and counts on that.
        dataset_state.begin(graph)
        effects.holds_shared_memory = bool(holdings.view.shared)
        if not config.in_worker:  # A fork keeps what it has inherited, whose finalizers are its parent's.
            del resources.first_graph
        if config.is_stream:
            state = begin_at_given_state(init.state, dataset_state, config)
            return TrackedFetcher(
                _stream_fetcher(config, host, init._replace(state=state), retrier),
                dataset_state,
                retrier,
                labels,
                state,
            )
        return TrackedFetcher(_map_fetcher(config, host, init, retrier, share), dataset_state, retrier, labels)
    except BaseException:
        _close(mender, effects)
        raise


def _close(mender: Mender, effects: EffectTracker) -> None:
    """In this order, because both wrap `Popen`."""
    if not mender.is_closed:
        mender.close()
        SEAMS.remove()
    effects.close()


def _stream_fetcher(config: FetchConfig, host: Host, init: WorkerInit, retrier: Retrier) -> Fetcher:
    state, status_row = init.state, host.status.status_rows[0]
    first_rng = random_state.save() if config.in_worker else None
    if state.rng is not None and config.in_worker:  # In the main process, the checkpoint decides about these.
        random_state.restore(state.rng)
    source = StreamSource(
        host.dataset_state,
        config.batch_size,
        config.drop_last,
        functools.partial(host.profiler.collate, host.collate),
        retrier,
        status_row,
        host.profiler,
        first_rng,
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
    host.profiler.follow(samples, is_threaded=is_threaded, reads_batches=in_bulk and is_threaded)
    serial = SerialExecutor(samples, dataset_state, status_row)
    executor: Executor = (
        ThreadExecutor(serial, samples, config, retrier, host.status, in_bulk=in_bulk) if is_threaded else serial
    )
    collate = functools.partial(host.profiler.collate, host.collate)
    parts = dataset_state, config, samples, executor, collate, retrier, status_row, host.serialize
    if config.scanner:
        random_state.restore(state.rng or random_state.GlobalRngState(None, None, None))
        return config.scanner.map_fetcher(*parts, in_bulk=in_bulk)
    gathers = config.batched and not is_threaded and may_gather(dataset, host.resources.user_objects["collate_fn"])
    fetcher = (GatheringFetcher if gathers else BulkFetcher if in_bulk else MapFetcher)(*parts)
    if not (config.in_worker or config.for_checkpoints):
        return fetcher
    if state == WorkerState():
        state, dataset_state.unresumed = dataset_state.unresumed, state
    if state == WorkerState() and not init.is_interrupted:
        return RecordingFetcher(fetcher, dataset_state, config, dataset_state.records, None)
    restore = CheckedRestore(
        state, dataset_state, config, retrier, init.trial, is_interrupted=init.is_interrupted, share=share
    )
    return RecordingFetcher(fetcher, dataset_state, config, state, restore)


class TrackedFetcher:
    """A `Fetcher` whose effects are followed while it runs the user's code, and are checked after each batch."""

    def __init__(
        self,
        fetcher: Fetcher,
        dataset_state: DatasetState,
        retrier: Retrier,
        labels: Labels,
        start: WorkerState | None = None,
    ) -> None:
        self.fetcher, self._dataset_state, self._stream_start = fetcher, dataset_state, start
        self.retrier, self._effects, self._mender, self._labels = retrier, retrier.effects, retrier.mender, labels

    def enter(self) -> tuple[Any, Any]:
        """Follow this thread. Returns what to pass to `leave`: a dataset may iterate a loader of its own."""
        return self._effects.enter(), self._mender.follow()

    def leave(self, outer: tuple[Any, Any]) -> None:
        self._effects.leave(outer[0])
        self._mender.leave(outer[1])

    def begin_epoch(self, epoch: int) -> None:
        outer = self.enter()
        try:
            self.fetcher.begin_epoch(epoch)
        finally:
            self.leave(outer)

    def fetch(self, request: BatchRequest) -> FetchedBatch | None:
        outer, self._dataset_state.is_fetching = self.enter(), True
        try:
            fetched = self.fetcher.fetch(request)
        except Exception:
            self._end(request, has_finished=False)
            raise
        finally:
            self.leave(outer)
            self._dataset_state.is_fetching = False
        self.retrier.has_fetched = True
        self._end(request, has_finished=True)
        return fetched

    def submit(self, request: BatchRequest) -> None:
        request.dataset, request.opened = self._dataset_state.dataset, self._effects.opened
        self._labels.requests[request.number] = request
        self.fetcher.submit(request)

    def state(self) -> WorkerState:
        state, error = keep_given_end(self.fetcher.state(), self._stream_start), self._dataset_state.error
        return state if error is None else state._replace(state_dict_error=error)

    def close(self) -> None:
        self.fetcher.close()
        _close(self._mender, self._effects)

    def _end(self, request: BatchRequest, *, has_finished: bool) -> None:
        self._labels.requests.pop(request.number, None)
        self._mender.end_work(has_finished=has_finished)
        self.retrier.attempts.forget_up_to(request.number)
        self._effects.end_task(request.number, has_finished=has_finished)
