"""Follow what changes in a sampler that has no `state_dict`, such as a place that it keeps in an attribute.

The training loop may change things too, while a pass is under way. So a resumed job first runs its sampler on trial,
and takes only the values that this moves.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from resilient_loader.checkpoint.rng_registry import RngRegistry
from resilient_loader.checksum import checksum_of
from resilient_loader.recovery import plain
from resilient_loader.recovery.change_kinds import How, pattern_of, uncarried
from resilient_loader.recovery.holdings import Holdings
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.out_of_reach import OutOfReach
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.transport.worker_state import Carried

_COMPARED = 100  # items
_PAST_THE_PLACE = 100_000  # items, for a sampler that moves on only at the end of its pass


class Moved(NamedTuple):
    patterns: Collection[str] = ()
    has_more: bool = False  # It may also change something that cannot be carried.


class SamplerValues:
    """One for each sampler, for all its passes."""

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self.sampler, self._holdings = sampler, Holdings(lambda: ObjectGraph({"sampler": sampler}, stop_at=[dataset]))
        self._at_start, self._is_in_pass = Carried(is_whole=True), False

    def begin_pass(self) -> None:
        self._at_start, self._is_in_pass = self._now(), True

    def end_pass(self) -> None:
        self._now()
        self._is_in_pass = False

    def save(self) -> tuple[Carried, Carried]:
        return self._at_start, self._now()

    def _now(self) -> Carried:
        """The generators and the number given to `set_epoch` are the `RngRegistry`'s."""
        self._holdings.note(by_fetching=self._is_in_pass)
        carried = self._holdings.save()
        values = {path: it for path, it in carried.values.items() if not self._is_an_epoch(path)}
        return carried._replace(generators={}, values=values)

    def _is_an_epoch(self, path: str) -> bool:
        owner, _, name = path.rpartition(".")
        sampler = self.sampler
        for step in owner.split(".")[1:]:
            sampler = getattr(sampler, step, None)
        return name == "epoch" and hasattr(sampler, "set_epoch")

    def find_moved(self, now: Carried, asked: int, rngs: RngRegistry) -> Moved:
        """Run the sampler, and undo that. An iterator that it holds could not be put back, so then it is not run."""
        has_more = bool(uncarried(now, How.REPEATEDLY, How.ALTERED, How.USED_UP))
        if uncarried(now, How.USED_UP) or (now.is_whole and not now.values):
            return Moved(has_more=has_more)
        places = self._holdings.view.places
        before, rest = Snapshot(places), OutOfReach(self._holdings.walk(), Snapshot(places))
        with self._undone(), rngs.preserved():
            deque(itertools.islice(self.sampler, asked + _PAST_THE_PLACE * bool(now.values)), maxlen=0)
            patterns = {pattern_of(self._holdings.view.path_of(change)) for change in before.changes()}
            return Moved(patterns, has_more or bool(rest.changed_in_bulk()))

    def changes_order(self, carried: Carried, asked: int, rngs: RngRegistry) -> bool:
        """Whether the sampler would begin otherwise with these values."""
        moved, openings = self.find_moved(carried, asked, rngs), set()
        for values in (carried.values, {}):
            with self._undone(), rngs.preserved():
                for path in (path for path in values if pattern_of(path) in moved.patterns):
                    self._holdings.view.load_at(path, plain.thaw(values[path]))
                openings.add(checksum_of(list(map(checksum_of, itertools.islice(self.sampler, _COMPARED)))))
        return len(openings) > 1

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        before = Snapshot(Places.of(self._holdings.walk(), deep=True))
        try:
            yield
        finally:
            before.restore()
            self._holdings.begin(self._holdings.walk())  # An iterator may have been replaced by one that is back.

    def load(self, carried: Carried, moved: Moved, *, is_in_pass: bool) -> None:
        draws = Snapshot(self._holdings.view.only_generators)
        self._holdings.load(carried, moved.patterns.__contains__)
        draws.restore()
        self._holdings.adopt(carried)
        self._at_start, self._is_in_pass = carried, is_in_pass
