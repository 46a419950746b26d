"""Put the same questions to the user's objects in a fresh interpreter and in the main process.

The interpreter answers first. Its answer also shows whether the main process can read the samples and undo that.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch

from resilient_loader import random_state
from resilient_loader.checksum import checksum_of
from resilient_loader.compat import torch_internals
from resilient_loader.fetch.config import FetchConfig, UserObjects
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.resources.process_settings import GlobalName, fingerprint_of, globals_in
from resilient_loader.torch_modes import TorchModes

Outcome = int | str  # a sample's checksum, or the type of its error

_GUARDING = frozenset({"__enter__", "__exit__", "acquire", "release", "close"})


class Reading(NamedTuple):
    outcomes: list[Outcome]
    changed: frozenset[str] = frozenset()  # the attributes, containers and generators that it changed
    draws: bool = False  # from the global generators


@dataclass
class Probe:
    """A dataset whose indices are questions: the names of its methods."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    config: FetchConfig
    indices: list[Any]
    global_names: list[GlobalName]
    seconds: float

    @classmethod
    def of(cls, user_objects: UserObjects, config: FetchConfig, indices: list[Any], seconds: float) -> Probe:
        probe = cls(user_objects["dataset"], user_objects["collate_fn"], config.plain, indices, [], seconds)
        probe.global_names = globals_in(probe._graph())
        return probe

    def as_user_objects(self) -> UserObjects:
        """For a worker that is as much like the main process as can be, where no `worker_init_fn` may run."""
        init = functools.partial(_act_as_main_process, torch.get_num_threads())
        return {"dataset": self, "collate_fn": _unchanged, "worker_init_fn": init, "reinit_fn": None, "retry_on": ()}

    def __getitem__(self, question: str) -> Any:
        return getattr(self, question)()

    def survey(self) -> dict[GlobalName, int]:
        """A checksum of each global that the dataset's code uses. No sample is read."""
        return {name: fingerprint_of(name) for name in self.global_names}

    def rehearse(self) -> Reading | None:
        """Read, undo that, and read again. None if the samples differ: reading then does more than can be undone."""
        snapshot, before, began = Snapshot(Places.of(self._graph(), deep=True)), random_state.save(), time.monotonic()
        outcomes = []
        for outcome in self._read(self.indices):
            outcomes.append(outcome)
            if time.monotonic() - began > self.seconds / 8:
                break
        reading = Reading(
            outcomes, frozenset(change.path for change in snapshot.changes()), random_state.save() != before
        )
        _undo(snapshot, reading.changed)
        random_state.restore(before)
        return reading if list(self._read(self.indices[: len(outcomes)])) == outcomes else None

    def repeat(self, rehearsal: Reading, seconds: float) -> list[Outcome]:
        """In the main process: read the rehearsal's samples, as many as the time allows, and undo that."""
        snapshot, modes, late = Snapshot(Places.of(self._graph(), deep=True)), TorchModes.capture(), threading.Event()
        outcomes: list[Outcome] = []

        def read() -> None:
            modes.apply()
            if rehearsal.draws:
                sys.setprofile(functools.partial(_end_thread_if, late))
            try:
                for outcome in self._read(self.indices[: len(rehearsal.outcomes)]):
                    outcomes.append(outcome)
                    if late.is_set():
                        break
            except SystemExit:
                pass
            finally:
                sys.setprofile(None)
                _undo(snapshot, rehearsal.changed)

        context = contextvars.copy_context()  # It has decimal's and numpy's settings.
        thread = threading.Thread(target=context.run, args=(read,), name="resilient_loader.probe", daemon=True)
        with random_state.preserved() if rehearsal.draws else contextlib.nullcontext():
            try:
                thread.start()
                thread.join(seconds)
            finally:
                late.set()
                in_time = list(outcomes)
                _undo(snapshot, rehearsal.changed)
        return in_time

    def _graph(self) -> ObjectGraph:
        return ObjectGraph({"dataset": self.dataset, "collate_fn": self.collate_fn})

    def _read(self, indices: list[Any]) -> Iterator[Outcome]:
        fetch, config = None, self.config
        for index in indices:
            try:
                fetch = fetch or torch_internals.stock_fetch(
                    self.dataset, self.collate_fn, is_stream=config.is_stream, batched=config.batched
                )
                outcome: Outcome = checksum_of(fetch([index] if config.batched else index))
            except Exception as error:
                outcome = type(error).__name__
            yield outcome


def _undo(before: Snapshot, paths: Collection[str]) -> None:
    """Put back only these paths, because any other change is the work of another thread."""
    before.undo(change for change in before.changes() if change.path in paths)


def _end_thread_if(late: threading.Event, frame: FrameType, event: str, function: Any) -> None:
    """A profile function. A thread that wakes after its deadline must not draw from the training loop's generators.

    It ends at its next call, unless that is a part of taking or releasing a lock.
    """
    if late.is_set() and event in ("call", "c_call"):
        names = {getattr(function, "__name__", ""), *(outer.f_code.co_name for outer, _ in traceback.walk_stack(frame))}
        if _GUARDING.isdisjoint(names):
            raise SystemExit


def _act_as_main_process(threads: int, worker: int) -> None:
    torch_internals.forget_worker_info()
    torch.set_num_threads(threads)  # A sum's last bits depend on this.


def _unchanged(answer: Any) -> Any:
    return answer
