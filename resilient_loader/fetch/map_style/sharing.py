"""Evidence that a dataset's samples are not independent, so that two must not run at once.

They are independent if they change nothing that the dataset holds, seed no global generator and write no file, and if
the dataset holds nothing whose insides are unknown. The first few samples are probed one at a time, and the snapshot is
compared again at each batch. Building a known client is no change, and inside `ordered` the generators are free.
"""

from __future__ import annotations

import contextlib
import enum
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from resilient_loader.compat import writes
from resilient_loader.compat.patches import Patch, Patches
from resilient_loader.fetch import ordering
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.recovery.effects import steps
from resilient_loader.recovery.effects.files import METADATA_BYTES
from resilient_loader.recovery.effects.steps import Step
from resilient_loader.recovery.holdings import fills
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.out_of_reach import OutOfReach
from resilient_loader.recovery.places import Change, Extent, Items, Members
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.recovery.values import CacheSize, RandomGenerator, Shared
from resilient_loader.resources.edges import SCALARS, package_of
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.resources.thread_safety import is_or_wraps_a_client

_PROBED_SAMPLES = 3
_FEW_BYTES = 4096  # which a native client may write to its own sockets
_NO_CHANGES = (RandomGenerator, CacheSize, Shared)
_SEEDING = {
    random: ("seed", "setstate"),
    np.random: ("seed", "set_state"),
    torch: ("manual_seed", "set_rng_state"),
    torch.random: ("manual_seed", "set_rng_state"),
}
_SEEDING_FUNCTIONS = [getattr(module, name) for module, names in _SEEDING.items() for name in names]


def _seeds(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    steps.tell(Step.SEED)
    return original(*args, **kwargs)


_PATCHES = Patches(lambda: (Patch(module, name, _seeds) for module, names in _SEEDING.items() for name in names))


class Damage(enum.IntEnum):
    """What threads that have met a hazard may have spoilt."""

    SAMPLES = enum.auto()  # only those in flight
    COUNTS = enum.auto()  # numbers, and what has been added to containers
    DATASET = enum.auto()


class Hazard(NamedTuple):
    reason: str
    damage: Damage = Damage.SAMPLES


_SEEDS = Hazard("its samples seed a global random generator, or set its state, outside resilient_loader.ordered()")
_WRITES = Hazard("its samples write to files")


class SharingWatch:
    """One for each fetcher with threads. `hazard` is the first that it has found.

    Under "auto" any change counts. A number is the user's word, so there the dataset has to change twice.
    """

    def __init__(self, retrier: Retrier, *, in_worker: bool) -> None:
        self._retrier, self._effects, self._in_worker = retrier, retrier.effects, in_worker
        self._is_strict = retrier.options.concurrency == "auto"
        self.probes_left = _PROBED_SAMPLES if self._is_strict or retrier.options.hedge else 0
        self._lock, self._is_open = threading.RLock(), True
        self._is_first = self._is_unchanged = True
        self._rest: OutOfReach | None = None
        graph = self._walk()
        places, self._own_packages = Places.of(graph), graph.own_packages
        self._generators = places.only(it for it in places.all if type(it) is RandomGenerator)
        self._baseline = Snapshot(places.only(it for it in places.all if type(it) not in _NO_CHANGES))
        self._written, self._modules = self.written(), len(sys.modules)
        imports_seeding = any(node.obj is function for node in graph.nodes for function in _SEEDING_FUNCTIONS)
        self.hazard = _SEEDS if imports_seeding else None
        _PATCHES.apply()

    def close(self) -> None:
        if self._is_open:
            self._is_open, self._rest = False, None
            _PATCHES.remove()

    def note_seeding(self) -> None:
        self.hazard = self.hazard or _SEEDS

    def written(self) -> tuple[int, int]:
        """The files that Python has written, and the bytes of a disk that any code has."""
        return self._effects.writes, writes.own_counters(is_alone=True).dirtied

    @contextlib.contextmanager
    def probe(self) -> Iterator[None]:
        """Around a sample that runs by itself. The first may import modules, which writes their bytecode."""
        counters, modules = writes.own_counters(is_alone=True), len(sys.modules)
        with self._watching_generators():
            yield
        now = writes.own_counters(is_alone=True)
        sent = 0 if self._effects.has_used_network else now.written - counters.written
        if len(sys.modules) == modules and (now.dirtied > counters.dirtied or sent > _FEW_BYTES):
            self.hazard = self.hazard or _WRITES
        self.compare()
        self.probes_left = 0 if self.hazard else self.probes_left - 1
        if self._rest is None and self.probes_left:
            self._rest = OutOfReach(self._walk(), self._baseline)
        elif self._rest and not self.probes_left:
            edited, self._rest = self._rest.changed_in_bulk(), None
            self.hazard = self.hazard or next((Hazard(f"its samples change {path}") for path in edited), None)

    def compare(self) -> Hazard | None:
        """With the last comparison. Other threads may be fetching."""
        with self._lock:
            if self.hazard is None or self._is_strict:
                found = [self.hazard, self._changes(), self._new_writes(), self._unknown_object()]
                self.hazard = max(filter(None, found), key=lambda it: it.damage, default=None)
        return self.hazard

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """For the user's hooks, which run while no sample does."""
        with self._lock:
            self.compare()
            try:
                yield
            finally:
                self._baseline, self._written = Snapshot(self._baseline.places), self.written()

    def _walk(self) -> ObjectGraph:
        return ObjectGraph({"dataset": self._retrier.resources.user_objects["dataset"]})

    @contextlib.contextmanager
    def _watching_generators(self) -> Iterator[None]:
        before, seed, has_turn = Snapshot(self._generators), torch.initial_seed(), False

        def take_turn() -> None:
            nonlocal has_turn
            if not has_turn:
                has_turn, drawn = True, (Hazard(f"its samples draw from {it.path}") for it in before.changes())
                self.hazard = self.hazard or (_SEEDS if torch.initial_seed() != seed else next(drawn, None))

        def on_step(step: Step, detail: object) -> None:
            if step is Step.SEED and not has_turn:
                self.note_seeding()

        outer = steps.listen(on_step), getattr(ordering.current, "take_turn", None)
        ordering.current.take_turn = take_turn
        try:
            yield
        finally:
            steps.listen(outer[0])
            ordering.current.take_turn = outer[1]
        take_turn()

    def _changes(self) -> Hazard | None:
        now = Snapshot(self._baseline.places)
        changes, self._baseline = self._baseline.changes(now), now
        if self._is_first:  # Libraries set themselves up.
            changes = [it for it in changes if not it.place.is_global or package_of(it.path) in self._own_packages]
        self._is_first, others = False, [it for it in changes if not _builds_a_client(it)]
        if len(others) < len(changes):  # with a note of the process that has built it, perhaps
            others = [it for it in others if not _is_a_number(it)]
        if not others:
            return None
        was_unchanged, self._is_unchanged = self._is_unchanged, False
        if was_unchanged and not self._is_strict:
            return None
        worst = max(others, key=_damage_of)
        return Hazard(f"its samples change {worst.path}", _damage_of(worst))

    def _new_writes(self) -> Hazard | None:
        """In the main process, the kernel's count has the training loop's writes too."""
        (files, dirtied), self._written = self._written, self.written()
        has_imported, self._modules = len(sys.modules) != self._modules, len(sys.modules)
        is_seen_by_kernel = self._in_worker and not has_imported and self._written[1] - dirtied > METADATA_BYTES
        return _WRITES if self._written[0] > files or is_seen_by_kernel else None

    def _unknown_object(self) -> Hazard | None:
        held = self._retrier.thread_safety.unknown
        return Hazard(f"it holds {held}, which threads may not be able to share") if held else None


def _builds_a_client(change: Change) -> bool:
    if isinstance(change.place, Members):
        return is_or_wraps_a_client(change.live)
    if type(change.place) is not Items or not fills(change):
        return False
    old = set(map(id, change.old))
    added = [live for held, live in zip(change.new, change.live, strict=False) if id(held) not in old]
    objects = [it for it in added if type(it) not in SCALARS and type(it) is not tuple]
    return bool(objects) and all(map(is_or_wraps_a_client, objects))


def _is_a_number(change: Change) -> bool:
    return type(change.new) in (bool, int, float)


def _damage_of(change: Change) -> Damage:
    has_grown = type(change.place) in (Items, Extent) and fills(change)
    return Damage.COUNTS if has_grown or _is_a_number(change) else Damage.DATASET
