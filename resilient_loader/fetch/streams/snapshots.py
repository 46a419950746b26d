"""The snapshots of one pass over a stream, and how far back a replay must begin to put their states to the test."""

from __future__ import annotations

import enum
import pickle
from itertools import islice
from typing import Any

from resilient_loader.checksum import checksum_of
from resilient_loader.fetch.streams.held_samples import checksums_in
from resilient_loader.resources.edges import SCALARS
from resilient_loader.transport.messages import StreamSnapshot

# `older` lags by an eighth to a quarter of the samples so far, and by no more than about twice this many.
_LAG_SHARE, _MAX_LAG = 8, 2048
_MAX_PARTS = 10_000


class Strategy(enum.Enum):
    """Where a replay begins."""

    PREVIOUS_SNAPSHOT = enum.auto()  # the latest but one, so that there is a batch to check
    OLDER_SNAPSHOT = enum.auto()  # so that a source which is seldom drawn from is checked too
    START = enum.auto()  # for a stream without `state_dict`, or whose state leaves out, say, a shuffle buffer
    ROLLED_BACK_START = enum.auto()  # after undoing what iterating did to the dataset, such as a shuffle in place
    LOADED_START = enum.auto()  # after loading the state from the start of the epoch
    UNCHECKED = enum.auto()  # the latest snapshot, with a warning: a stream with `state_dict` need not be repeatable


class Snapshots:
    """`start` is from before `__iter__`. Only a stream with `state_dict` has the others."""

    def __init__(
        self,
        start: StreamSnapshot | None = None,
        older: StreamSnapshot | None = None,
        previous: StreamSnapshot | None = None,
        latest: StreamSnapshot | None = None,
    ) -> None:
        self.start, self.older, self.previous, self.latest = start, older, previous, latest
        self._next_older = latest

    def add(self, snapshot: StreamSnapshot) -> None:
        self.previous, self.latest = self.latest, snapshot
        waiting = self._next_older or snapshot
        if self.older is None or snapshot.samples - waiting.samples >= min(snapshot.samples // _LAG_SHARE, _MAX_LAG):
            self.older, self._next_older = waiting, snapshot

    def strategies(self, delivered: int, *, can_roll_back: bool, repeats_from: int) -> list[Strategy]:
        """The strategies, in the order to try them. A replay from before batch `repeats_from` draws other numbers."""
        start, older, previous = self.opened_by(Strategy.START), self.older, self.previous
        can_go_further = (older or start).batches >= repeats_from
        possible = {
            Strategy.PREVIOUS_SNAPSHOT: previous and (not can_go_further or self._previous_tests_all()),
            Strategy.OLDER_SNAPSHOT: older and previous and older.batches < previous.batches,
            Strategy.START: True,
            Strategy.ROLLED_BACK_START: can_roll_back,
            Strategy.LOADED_START: start.saved,
            Strategy.UNCHECKED: (self.latest and not self.leaves_out_a_buffer()) or (start.saved and not delivered),
        }
        return [strategy for strategy, means in possible.items() if means]

    def opened_by(self, strategy: Strategy) -> StreamSnapshot:
        assert self.start is not None
        later = {
            Strategy.PREVIOUS_SNAPSHOT: self.previous,
            Strategy.OLDER_SNAPSHOT: self.older,
            Strategy.UNCHECKED: self.latest,
        }
        return later.get(strategy) or self.start

    def _previous_tests_all(self) -> bool:
        """Whether a replay from `previous` moves every part of the state that has moved of late.

        If one stands still, it may be that of a source which the replay does not draw from, and so does not test.
        """
        assert self.start and self.previous and self.latest
        latest = _parts_of(self.latest).items()
        of_late, since_previous = (latest - _parts_of(s).items() for s in (self.older or self.start, self.previous))
        return of_late <= since_previous

    def leaves_out_a_buffer(self) -> bool:
        if self.latest is None or self.latest.saved is None:
            return False
        return not checksums_in(pickle.loads(self.latest.saved)).issuperset(self.latest.held.buffers)


def _parts_of(snapshot: StreamSnapshot) -> dict[tuple[object, ...], int]:
    """A checksum for each value in the state, by its path."""
    todo: list[tuple[tuple[object, ...], Any]] = [((), snapshot.saved and pickle.loads(snapshot.saved))]
    parts = {}
    for path, value in islice(todo, _MAX_PARTS):
        if isinstance(value, dict) and len(value) < _MAX_PARTS:
            todo += [((*path, key if type(key) in SCALARS else None), item) for key, item in value.items()]
        elif isinstance(value, list | tuple) and len(value) < _MAX_PARTS:
            todo += [((*path, index), item) for index, item in enumerate(value)]
        else:
            parts[path] = checksum_of(value)
    return parts
