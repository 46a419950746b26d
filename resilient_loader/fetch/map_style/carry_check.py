"""Check a new worker or a resumed job whose map-style dataset changes more than can be carried.

A counter that is left out may be a file's position, which has to start over, or a step that the samples depend on. A
list that changes may be a cache, or the order of the samples. Only the samples can tell. So from the first such change
on, the first batch and the latest are recorded with their checksums, and a new process fetches both again, each from
the generators' states of the time. In between, it fetches those that have made a draw on first use, to get that back.

    The first differs     The dataset does not repeat itself anyway, so there is no telling. Go on.
    Both are the same     The samples do not depend on what was lost. Go on.
    The latest differs    Try it once more with the counters and short lists carried. Raise if it still differs.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.utils.data import Dataset

from resilient_loader import random_state
from resilient_loader.checksum import BY_VERSION, VERSION
from resilient_loader.compat import bytecode
from resilient_loader.errors import WorkerError
from resilient_loader.fetch.batch import BatchRequest, FetchedBatch, list_indices
from resilient_loader.fetch.fetcher import Fetcher
from resilient_loader.fetch.state.attribute_state import AttributeState
from resilient_loader.fetch.state.containers import Containers
from resilient_loader.fetch.state.variables import is_unset
from resilient_loader.random_state import GlobalRngState
from resilient_loader.resources.effects.tracker import EffectTracker
from resilient_loader.resources.manager import waits_on_processes
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.transport.messages import WorkerState

# Once this many batches have changed nothing, only one in every few is looked at.
_WATCHED_BATCHES, _LOOK_EVERY = 256, 16
_MAX_FIRST_USES = 16  # batches; the state after each batch holds them all

Record = dict[str, Any]  # Checkpoints hold these, so they are plain data.


class BatchRecorder:
    """A `Fetcher` around another, which records batches in the attributes' state. Each batch must pass `see`."""

    def __init__(self, attributes: AttributeState, can_fetch_again: Callable[[], bool], *, in_worker: bool) -> None:
        self._attributes, self._can_fetch_again, self._in_worker = attributes, can_fetch_again, in_worker
        self.containers = Containers(attributes.variables)
        self._is_following = False
        self.version: int | None = None  # of the checksum, once batches need one
        self.checksum: int | None = None

    def follow(self, fetcher: Fetcher, state: WorkerState) -> Fetcher:
        if not self.containers and not self._attributes.variables.by_path:
            return fetcher
        self._fetcher, self._saved, self._is_following = fetcher, state.attributes, True
        self.containers.changed.update(self._attributes.recorded.get("changed", ()))
        self.version = VERSION if self._attributes.recorded else None
        return self

    def see(self, batch: Any) -> Any:
        if self._is_due() and self._is_incomplete():
            self.version = VERSION
        if self.version is not None:
            self.checksum = BY_VERSION[self.version](batch)
        return batch

    def begin_epoch(self, epoch: int) -> None:
        self._fetcher.begin_epoch(epoch)

    def submit(self, request: BatchRequest) -> None:
        self._fetcher.submit(request)

    def fetch(self, request: BatchRequest) -> FetchedBatch | None:
        if not self._is_due():
            return self._fetcher.fetch(request)
        attributes, self.checksum = self._attributes, None
        # Without workers, the script may have used the dataset since the last batch.
        saved = self._saved if self._in_worker else attributes.save_between_batches()
        counters = {counter.path: counter.get() for counter in attributes.variables.counters()[1]}
        rng, lists = random_state.save(), self.containers.copy_lists() if self.containers.changed else {}
        if attributes.recorded:  # Until this batch is recorded, the latest does not lead to the present values.
            attributes.recorded = {**attributes.recorded, "counters": {}, "lists": {}}
        drawn = {it: it.changes for it in attributes.variables.guards_of_draws() if not is_unset(it.get())}
        fetched = self._fetcher.fetch(request)
        guards = attributes.variables.guards_of_draws()
        first_used = [it.path for it in guards if it not in drawn and not is_unset(it.get())]
        attributes.forget_first_uses({it.path for it, changes in drawn.items() if it.changes > changes})
        if self.checksum is not None and fetched and (first_used or not fetched.losses) and _is_plain(request.item):
            before = pickle.loads(saved) if saved else {}
            before.pop("recorded", None)
            record = {"item": request.item, "rng": tuple(rng), "attributes": before}
            record |= {"checksum": self.checksum, "checksum_version": self.version}
            first, first_uses = attributes.recorded.get("first", record), attributes.recorded.get("first_uses", [])
            if first_used and len(first_uses) < _MAX_FIRST_USES and self._can_fetch_again():
                first_uses = [*first_uses, (first_used, record)]
            attributes.recorded = {"first": first, "latest": record, "counters": counters, "lists": lists}
            attributes.recorded |= {"changed": sorted(self.containers.changed), "first_uses": first_uses}
        return fetched

    def state(self) -> WorkerState:
        state = self._fetcher.state()
        self._saved = state.attributes
        if state.saved is not None:  # The dataset's own `state_dict` answers for the rest.
            self._is_following, self.version, self._attributes.recorded = False, None, {}
        return state

    def close(self) -> None:
        self._fetcher.close()

    def _is_due(self) -> bool:
        batches = self._attributes.batches
        return self._is_following and bool(self.version or batches < _WATCHED_BATCHES or not batches % _LOOK_EVERY)

    def _is_incomplete(self) -> bool:
        variables = self._attributes.variables
        self.containers.look()
        if not self._attributes.batches or self._attributes.is_cheap:
            self._attributes.snapshot()  # Otherwise the state after this batch sees to it, for the next.
        self.containers.changed.update(it.path for it in (*variables.accumulators(), *variables.guards_of_draws()))
        return bool(self.containers.changed or variables.counters()[1])


def can_fetch_again(graph: ObjectGraph, effects: EffectTracker) -> bool:
    """False if that may take items from a queue, as a dataset that makes no use of its index probably does."""
    if effects.channels.channels or waits_on_processes(graph.handles):
        return False
    classes = {type(node.obj) for node in (graph.nodes[0], *graph.instances(Dataset))}
    methods = (getattr(cls, "__getitem__", None) for cls in classes)
    return not any(type(it) is FunctionType and bytecode.ignores_argument(it.__code__, 1) for it in methods)


def check_takeover(
    fetcher: Fetcher, recorder: BatchRecorder, attributes: AttributeState, saved: bytes, *, batched: bool
) -> None:
    """Call this once `saved` has been loaded. Raises `WorkerError` if this process would give other samples."""
    if not (recorded := attributes.recorded):
        return
    variables = attributes.variables.by_path
    left_out = [variables[path] for path in attributes.not_restored() if path in variables]

    def load(state: bytes | None) -> None:
        values = [counter.get() for counter in left_out]
        attributes.load(state)
        for counter, value in zip(left_out, values, strict=True):
            counter.set(value)

    def repeats(record: Record, counters: dict[str, Any]) -> bool:
        load(_attributes_of(record))
        for path in counters.keys() & variables.keys():
            variables[path].set(counters[path])
        random_state.restore(GlobalRngState(*record["rng"]))
        recorder.version, recorder.checksum = record["checksum_version"], None
        with contextlib.suppress(Exception):
            fetcher.fetch(BatchRequest(-1, record["item"], list_indices(record["item"], batched)))
        return bool(recorder.checksum == record["checksum"])

    first, latest, carried = recorded["first"], recorded["latest"], {}
    with random_state.preserved():
        can_tell = repeats(first, {})
        for _, record in recorded.get("first_uses", ()):
            if record != first and not (can_tell and record == latest):
                repeats(record, {})
        if can_tell and latest != first and not repeats(latest, {}):
            carried = recorded["counters"]
            recorder.containers.fill_lists(recorded["lists"])
            if not ((carried or recorded["lists"]) and repeats(latest, carried)):
                raise WorkerError(
                    "a new worker or a resumed job would give other samples than the job has so far, because fetching "
                    f"changes {', '.join([*carried, *recorded['changed']]) or 'the dataset'}, which cannot be carried "
                    "over. Give the dataset state_dict() and load_state_dict()"
                )
    load(saved)
    attributes.note_restored(carried)


def restore_kept_draws(attributes: AttributeState, fetch: Callable[[Any], object]) -> None:
    """After a load between epochs, fetch the batches again whose draws the dataset keeps.

    Nothing is compared, because a sample may depend on the epoch.
    """
    variables, first_uses = attributes.variables, attributes.recorded.get("first_uses", ())
    guards = {path: variables.by_path[path] for paths, _ in first_uses for path in paths if path in variables.by_path}
    if any(map(variables.is_reset_by_script, guards.values())):
        attributes.recorded = {}
    if not attributes.recorded or any(guard.changes for guard in guards.values()):
        return
    loaded = attributes.save()
    for _, record in first_uses:
        attributes.load(_attributes_of(record))
        with random_state.preserved():
            random_state.restore(GlobalRngState(*record["rng"]))
            try:
                fetch(record["item"])
            finally:
                attributes.snapshot()
                attributes.load(loaded)


def _attributes_of(record: Record) -> bytes | None:
    return pickle.dumps(record["attributes"]) if record["attributes"] else None


def _is_plain(item: Any) -> bool:
    return {*map(type, item if type(item) is list else [item])} <= {int, str}
