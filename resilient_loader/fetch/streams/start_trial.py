"""Find out whether a stream starts over when it is iterated again, by reading its first sample twice."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from resilient_loader.checksum import checksum_of
from resilient_loader.fetch.state.dataset_state import state_checksum
from resilient_loader.fetch.streams.attributes import StreamAttributes
from resilient_loader.fetch.streams.reader import StreamReader, StreamSource
from resilient_loader.fetch.streams.rollback import DatasetRollback
from resilient_loader.transport.messages import StreamSnapshot

_END = object()


@dataclass(frozen=True)
class StartTrial:
    source: StreamSource
    attributes: StreamAttributes
    start: StreamSnapshot
    compares_samples: bool = True  # Otherwise only the states after them are compared.
    rewinds_counters: bool = False  # those of its transforms too

    def repeats(self, restore: Callable[[], None] = lambda: None) -> bool:
        repeats = (first := self._first_sample(restore)) is not None and first == self._first_sample(restore)
        restore()
        return repeats

    def repeats_after(self, rollback: DatasetRollback, *, in_new_process: bool) -> bool:
        repeats = self.repeats(functools.partial(rollback.restore, counters=False))
        working = DatasetRollback(self.source.dataset_state.dataset)
        try:
            trial = replace(self, rewinds_counters=in_new_process)
            return trial.repeats(functools.partial(rollback.restore, counters=True))
        except Exception:
            if not repeats:
                raise
            working.restore(counters=True)  # the error came back with the counters, so they count attempts
            return True

    def _first_sample(self, restore: Callable[[], None]) -> int | None:
        restore()
        self.attributes.rewind(self.start, self.start, counters=self.rewinds_counters)
        reader = StreamReader(self.source, self.start, load=False)
        sample = next(reader.iterator, _END)
        if sample is _END:
            return None
        return checksum_of(sample if self.compares_samples else None, state_checksum(reader.save()))
