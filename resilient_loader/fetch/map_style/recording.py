"""Keep a record of the last batch, by which a new worker or a resumed job is checked.

The state is taken after each batch. If that is slow, as with a costly `state_dict` or thousands of shards, it is taken
only now and then, and the record has all the batches since.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from typing import Any

from resilient_loader import random_state
from resilient_loader.fetch.batch import BatchRequest, FetchedBatch
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.map_style.fetcher import MapFetcher
from resilient_loader.recovery.change_kinds import How
from resilient_loader.recovery.dataset_state import DatasetState
from resilient_loader.transport.batches import pack
from resilient_loader.transport.worker_state import Point, Record, WorkerState

_MAX_BEHIND = 256  # batches; their indices are sent with every result
_MAX_FIRST_USES = 8

FirstFetch = Callable[[BatchRequest], FetchedBatch]
# It is given the recorder and the first request, and may return what is to fetch that.
Restore = Callable[["RecordingFetcher", BatchRequest | None], FirstFetch | None]


class RecordingFetcher:
    """A `Fetcher` around a `MapFetcher`. `restore` runs before the first batch, and sets `latest`."""

    def __init__(
        self,
        fetcher: MapFetcher,
        dataset_state: DatasetState,
        config: FetchConfig,
        state: WorkerState,
        restore: Restore | None,
    ) -> None:
        self.inner, self._dataset_state, self._config = fetcher, dataset_state, config
        self._holdings, self._restore = dataset_state.holdings, restore
        self._held_back: list[BatchRequest] = []  # Threads must not begin these before the restore.
        self._submitting, self._is_first, self._has_fetched = threading.Lock(), True, False
        self.latest = state if restore or not config.in_worker else state._replace(rng=random_state.save())
        fetcher.takes_checksums, fetcher.is_recorded = config.options.verify, True

    def begin_epoch(self, epoch: int) -> None:
        """Without workers, what the script sets from now on must win. A record without batches needs a request."""
        if self._restore and not self._config.in_worker and all(it.batches for it in self.latest.first_uses):
            self.restore()

    def submit(self, request: BatchRequest) -> None:
        with self._submitting:
            if self._restore:
                self._held_back.append(request)
            else:
                self.inner.submit(request)

    def fetch(self, request: BatchRequest) -> FetchedBatch | None:
        if self._restore is None:
            return self.record(request)
        try:
            first_fetch = self.restore(request)
        except Exception:
            self._held_back = [it for it in self._held_back if it is not request]
            raise
        return first_fetch(request)

    def restore(self, request: BatchRequest | None = None) -> FirstFetch:
        first_fetch = self._restore(self, request) if self._restore else None
        with self._submitting:
            for each in self._held_back:
                self.inner.submit(each)
            self._restore, self._held_back = None, []
        return first_fetch or self.record

    def state(self) -> WorkerState:
        return self.latest

    def close(self) -> None:
        if not self._config.in_worker and self._restore:
            self._dataset_state.unresumed = self.latest
        elif not self._config.in_worker:
            # With nothing but generators to carry, a batch of this epoch says nothing about the next.
            self._dataset_state.records = (
                self.latest if self.latest.carried.changed else self.latest._replace(last=None)
            )
        self.inner.close()

    def record(self, request: BatchRequest) -> FetchedBatch:
        """Fetch a batch that has been submitted to `inner`."""
        record = self._begin_record(request.item)
        try:
            fetched = self.inner.fetch(request)
        except Exception:
            self._take_state(record, self.latest.last)
            raise
        if fetched.losses:  # What has failed here might succeed in another process.
            self._take_state(record, self.latest.last)
            return fetched
        record = Record(record.start, record.batches, self.inner.checksums, shared=self._holdings.shared_checksum())
        if self._may_fall_behind(record):
            self.latest = self.latest._replace(last=record, is_behind=True)
        else:
            self._take_state(record, record)
        return fetched

    def _begin_record(self, item: Any) -> Record:
        """The dataset may edit the item that it is given."""
        state, in_worker = self.latest, self._config.in_worker
        item = pack(item) if in_worker and not _is_simple(item, {int, str}) else copy.copy(item)
        if state.is_behind and state.last:
            return Record(state.last.start, (*state.last.batches, (item, None if in_worker else random_state.save())))
        if in_worker:
            return Record(state.point, ((item, None),))
        self._holdings.note(by_fetching=False)
        saved = self._dataset_state.save(quietly=True) if self._is_first else state.saved  # `set_epoch` may have run.
        self._is_first = False
        return Record(Point(random_state.save(), saved, self._holdings.save()), ((item, None),))

    def _may_fall_behind(self, record: Record) -> bool:
        # An epoch's first batch builds what the script has reset.
        is_slow, self._has_fetched = self._has_fetched and self._holdings.may_skip_note, True
        if self._config.for_checkpoints:  # Those have the dataset's own state as it is, and only plain indices.
            is_slow = is_slow and not self._dataset_state.has_own and _is_simple(record.batches[-1][0], {int})
        else:
            is_slow = is_slow or not self._dataset_state.is_due
        return is_slow and len(record.batches) < _MAX_BEHIND

    def _take_state(self, record: Record, last: Record | None) -> None:
        state, first_uses = self.latest, self.latest.first_uses
        noted = self._holdings.note(by_fetching=True)
        if first := tuple(pattern for pattern, is_first in noted.items() if is_first):
            first_use = record._replace(first_changed=first)
            rests = ((it, tuple(pattern for pattern in it.first_changed if pattern not in first)) for it in first_uses)
            first_uses = (*(it._replace(first_changed=rest) for it, rest in rests if rest), first_use)
            last = first_use if last is record else last
            if len(first_uses) > _MAX_FIRST_USES:
                first_uses = first_uses[:-1]
                self._holdings.changed |= {it: self._holdings.changed[it] | How.REPEATEDLY for it in first}
        rng = random_state.save() if self._config.in_worker else None
        self.latest = WorkerState(rng, self._dataset_state.save(), self._holdings.save(), state.noise, last, first_uses)


def _is_simple(item: Any, types: set[type]) -> bool:
    return types.issuperset(map(type, item)) if type(item) is list else type(item) in types
