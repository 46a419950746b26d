"""Evidence that a dataset's samples are not independent, so that two must not run at once.

They are independent if they change nothing that the dataset holds, seed no global generator and write no file, and if
the dataset holds nothing whose insides are unknown. The first few samples are probed one at a time, and the snapshot is
compared again at each batch. Building a known client is no change, and inside `ordered` the generators are free.
"""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from resilient_loader.compat import writes
from resilient_loader.compat.patches import Patch, Patches
from resilient_loader.fetch import ordering
from resilient_loader.fetch.map_style.dataset_changes import DatasetChanges, Hazard
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.recovery.effects import steps
from resilient_loader.recovery.effects.files import METADATA_BYTES
from resilient_loader.recovery.effects.steps import Step
from resilient_loader.recovery.out_of_reach import OutOfReach
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.resources.object_graph import ObjectGraph

_PROBED_SAMPLES = 3
_FEW_BYTES = 4096  # which a native client may write to its own sockets
_LOOK_SECONDS = 0.002
_LAST_LOOK = 3.0  # seconds into a sample. A thread that went on looking would hide a deadlock.
_SEEDING = {
    random: ("seed", "setstate"),
    np.random: ("seed", "set_state"),
    torch: ("manual_seed", "set_rng_state"),
    torch.random: ("manual_seed", "set_rng_state"),
}
_SEEDING_FUNCTIONS = [getattr(module, name) for module, names in _SEEDING.items() for name in names]


_SEEDS = Hazard("its samples seed a global random generator, or set its state, outside resilient_loader.ordered()")
_MOVES = Hazard("its samples change the working directory")
_REDIRECTS = Hazard("its samples redirect the standard output")
_WRITES = Hazard("its samples write to files")


def _tell(hazard: Hazard, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    steps.tell(Step.SET_GLOBAL, hazard)
    return original(*args, **kwargs)


_PATCHES = Patches(
    lambda: (
        *(Patch(module, name, functools.partial(_tell, _SEEDS)) for module in _SEEDING for name in _SEEDING[module]),
        Patch(os, "chdir", functools.partial(_tell, _MOVES)),
        Patch(contextlib.redirect_stdout, "__enter__", functools.partial(_tell, _REDIRECTS)),
        Patch(contextlib.redirect_stderr, "__enter__", functools.partial(_tell, _REDIRECTS)),
    )
)


class Written(NamedTuple):
    """What the process has written so far."""

    files: int  # that Python has opened for that, renamed or removed
    sent: int  # bytes, to any descriptor
    dirtied: int  # bytes of a disk, which a new, empty file takes too

    def exceeds(self, earlier: Written, by: int = 0) -> bool:
        return self.files > earlier.files or (self.sent > earlier.sent and self.dirtied > earlier.dirtied + by)


class SharingWatch:
    """One for each fetcher with threads. `hazard` is the first that it has found.

    Under "auto" any change counts. A number is the user's word, so there the dataset has to change twice.
    """

    def __init__(self, retrier: Retrier, *, in_worker: bool) -> None:
        self._retrier, self._effects, self._in_worker = retrier, retrier.effects, in_worker
        self._is_strict = retrier.options.concurrency == "auto"
        self.probes_left = _PROBED_SAMPLES if self._is_strict or retrier.options.hedge else 0
        self._lock, self._is_open = threading.RLock(), True
        self._has_changed = False
        self._rest: OutOfReach | None = None
        self._changes = DatasetChanges(retrier.resources.user_objects["dataset"], graph := self._walk())
        self._written, self._modules = self.written(), len(sys.modules)
        imports_seeding = any(node.obj is function for node in graph.nodes for function in _SEEDING_FUNCTIONS)
        self.hazard = _SEEDS if imports_seeding else None
        _PATCHES.apply()

    def close(self) -> None:
        if self._is_open:
            self._is_open, self._rest = False, None
            _PATCHES.remove()

    def note(self, hazard: Hazard | None) -> None:
        self.hazard = self.hazard or hazard

    def note_draws(self, path: str) -> None:
        """From one of the dataset's own generators, outside `ordered`. A number has another warning for that."""
        if self._is_strict:
            self.note(Hazard(f"its samples draw from {path}"))

    def note_refused_threads(self) -> None:
        """No sample has yet succeeded on a thread, and one has raised, as code does that needs the main thread."""
        if self._is_strict:
            self.note(Hazard("its samples fail on other threads"))

    def written(self) -> Written:
        counters = writes.own_counters(is_alone=True)
        return Written(self._effects.writes, counters.written, counters.dirtied)

    @contextlib.contextmanager
    def probe(self) -> Iterator[None]:
        """Around a sample that runs by itself. The first may import modules, which writes their bytecode."""
        before, modules = self.written(), len(sys.modules)
        with self._watching_generators(), self._looking_meanwhile():
            yield
        now = self.written()
        sent = 0 if self._effects.has_used_network else now.sent - before.sent
        if len(sys.modules) == modules and (now.exceeds(before) or sent > _FEW_BYTES):
            self.note(_WRITES)
        self.compare()
        self.probes_left = 0 if self.hazard else self.probes_left - 1
        if self._rest is None and self.probes_left:
            self._rest = OutOfReach(self._walk(), self._changes.snapshot)
        elif self._rest and not self.probes_left:
            edited, self._rest = self._rest.changed_in_bulk(), None
            self.note(Hazard(f"its samples change {edited[0]}") if edited else None)

    def compare(self) -> Hazard | None:
        """With the last comparison. Other threads may be fetching."""
        with self._lock:
            if self.hazard is None or self._is_strict:
                found = [self.hazard, self._new_changes(), self._new_writes(), self._unknown_object()]
                self.hazard = max(filter(None, found), key=lambda it: it.damage, default=None)
        return self.hazard

    def undo_changes(self, fetch_again: Callable[[], object]) -> None:
        """Those of the samples that have been taken back. Without workers, the training loop may have made some."""
        with self._lock:
            self._changes.undo(None if self._in_worker else fetch_again)

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """For the user's hooks, which run while no sample does."""
        with self._lock:
            self.compare()
            try:
                yield
            finally:
                self._changes.accept()
                self._written = self.written()

    def _walk(self) -> ObjectGraph:
        return ObjectGraph({"dataset": self._retrier.resources.user_objects["dataset"]})

    @contextlib.contextmanager
    def _watching_generators(self) -> Iterator[None]:
        before, seed, has_turn = Snapshot(self._changes.generators), torch.initial_seed(), False

        def take_turn() -> None:
            nonlocal has_turn
            if not has_turn:
                has_turn = True
                self.note(_SEEDS if torch.initial_seed() != seed else None)
                for change in before.changes():
                    self.note_draws(change.path)

        def on_step(step: Step, detail: Any) -> None:
            if step is Step.SET_GLOBAL and not has_turn:
                self.note(detail)

        outer = steps.listen(on_step), getattr(ordering.current, "take_turn", None)
        ordering.current.take_turn = take_turn
        try:
            yield
        finally:
            steps.listen(outer[0])
            ordering.current.take_turn = outer[1]
        take_turn()

    @contextlib.contextmanager
    def _looking_meanwhile(self) -> Iterator[None]:
        """A sample may put back what it has changed, so another thread looks while it waits."""
        is_over, last_look = threading.Event(), time.monotonic() + _LAST_LOOK

        def look() -> None:
            while not (is_over.wait(_LOOK_SECONDS) or self.hazard or time.monotonic() > last_look):
                with self._lock:
                    self.note(self._new_changes())

        looker = threading.Thread(target=look, name="resilient_loader.probe", daemon=True)
        if self.probes_left < _PROBED_SAMPLES:
            looker.start()
        try:
            yield
        finally:
            is_over.set()
            if looker.ident:
                looker.join()

    def _new_changes(self) -> Hazard | None:
        hazard = self._changes.look()
        had_changed, self._has_changed = self._has_changed, self._has_changed or hazard is not None
        return hazard if had_changed or self._is_strict else None

    def _new_writes(self) -> Hazard | None:
        """In the main process, the kernel's count has the training loop's writes too."""
        earlier, self._written = self._written, self.written()
        has_imported, self._modules = len(sys.modules) != self._modules, len(sys.modules)
        allowance = METADATA_BYTES if self._in_worker and not has_imported else sys.maxsize
        return _WRITES if self._written.exceeds(earlier, by=allowance) else None

    def _unknown_object(self) -> Hazard | None:
        held = self._retrier.thread_safety.unknown
        return Hazard(f"it holds {held}, which threads may not be able to share") if held else None
