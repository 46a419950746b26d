"""Check that a fresh interpreter gives the right samples.

They are compared with a fork's. If no fork gives one, they are compared with the main process's, where reading there
can be undone. If nothing can be compared, the globals that the dataset's code uses are.
"""

from __future__ import annotations

import contextlib
import enum
import queue
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from resilient_loader import random_state
from resilient_loader.checksum import checksum_of
from resilient_loader.errors import WorkerError, describe, name_index
from resilient_loader.events import Event
from resilient_loader.fetch.config import FetchConfig, UserObjects
from resilient_loader.reporting import Reporter
from resilient_loader.resources.environment import Environment
from resilient_loader.supervision.launchers import InterpreterLauncher, Launcher
from resilient_loader.supervision.outputs import LauncherRequest, ReceivedResult
from resilient_loader.supervision.probe import Probe, Reading
from resilient_loader.supervision.supervisor import Supervisor
from resilient_loader.torch_modes import TorchModes
from resilient_loader.transport.batches import pack, unpack
from resilient_loader.transport.exceptions import unpack_error
from resilient_loader.transport.messages import Task
from resilient_loader.transport.worker_state import WorkerState

_MAX_SECONDS = 15.0


class Finding(enum.Enum):
    SAME = enum.auto()
    DIFFERENT = enum.auto()  # The fresh interpreter gives other data, or fails alone, or lacks a global.
    UNREPEATABLE = enum.auto()  # Workers of one kind differ from each other, so a difference proves nothing.
    NO_REFERENCE = enum.auto()  # Nothing else gives a sample.
    ALL_STALL = enum.auto()


class Comparison(NamedTuple):
    finding: Finding
    difference: str = ""


class _SilentReporter(Reporter):
    """The failures of a comparison are neither logged nor counted."""

    def record(self, event: Event, backoff: float = 0) -> Event:
        return event


def compare_with_forks(
    fresh: Launcher, fork: Launcher, config: FetchConfig, indices: list[Any], deadline: float | None
) -> Comparison:
    label = _name(config, indices)
    # Two forks run, to see whether they agree. Two readers of a stream also show whether reading uses it up.
    launchers = [fork, fork, *[fresh] * (2 if config.is_stream else 1)]
    outcomes = _read(launchers, config, indices, deadline)
    from_forks, from_fresh = ({each for each in part if isinstance(each, int)} for part in (outcomes[:2], outcomes[2:]))
    if len(from_fresh) > 1 or (len(from_forks) > 1 and (from_fresh or config.is_stream)):
        return Comparison(Finding.UNREPEATABLE)
    if isinstance(error := outcomes[2], BaseException) and not from_fresh:
        if from_forks or type(error) is not type(outcomes[0]):
            return Comparison(Finding.DIFFERENT, f"it fails on {label} ({describe(error)})")
        return Comparison(Finding.ALL_STALL if isinstance(error, WorkerError) else Finding.NO_REFERENCE)
    if not from_forks:
        return Comparison(Finding.NO_REFERENCE)
    if from_fresh == from_forks:
        return Comparison(Finding.SAME)
    return Comparison(Finding.DIFFERENT, f"it gives other data for {label}")


def gives_a_sample(launcher: Launcher, config: FetchConfig, indices: list[Any], deadline: float | None) -> bool:
    return isinstance(_read([launcher], config, indices, deadline)[0], int)


def _read(
    launchers: list[Launcher], config: FetchConfig, indices: list[Any], deadline: float | None
) -> list[int | BaseException]:
    """From a worker of each launcher, all at once: the batch's checksum, or its error."""
    task = Task(0, 0, config.pipe_seed, pack((indices if config.batched else indices[0], ())))
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(_one_worker(config, launcher, WorkerState())) for launcher in launchers]
        for worker in workers:
            worker.submit(0, task)
        answers = [_answer(worker, deadline) for worker in workers]
    if config.scanner:
        answers = list(map(config.scanner.outcome_of, answers))
    return [answer if isinstance(answer, BaseException) else checksum_of(answer) for answer in answers]


class MainProcessComparison:
    """Its interpreter may start while forks are tried, which saves seconds. It reads nothing until `finish`."""

    def __init__(self, user_objects: UserObjects, config: FetchConfig, indices: list[Any]) -> None:
        self._user_objects, self._config, self._indices = user_objects, config, indices
        self._probe: Probe | None = None
        self._worker: Supervisor | None = None
        self._resources = contextlib.ExitStack()

    def start(self) -> None:
        if self._probe is not None:
            return
        config = self._config
        self._probe = probe = Probe.of(self._user_objects, config, self._indices, _seconds(config))
        if probe.indices or probe.global_names:
            options = replace(config.options, concurrency=1)
            config = replace(config, batched=False, is_stream=False, options=options, scanner=None)
            launcher = InterpreterLauncher(config, probe.as_user_objects(), TorchModes.capture(), Environment.capture())
            self._resources.callback(launcher.close)
            self._generators = random_state.save()
            state = WorkerState(rng=self._generators)
            self._worker = self._resources.enter_context(_one_worker(config, launcher, state))

    def close(self) -> None:
        self._resources.close()

    def finish(self, deadline: float | None, *, may_read: bool) -> Comparison:
        """Without `may_read`, only the globals are compared."""
        self.start()
        probe, worker = self._probe, self._worker
        if probe is None or worker is None:
            return Comparison(Finding.NO_REFERENCE)
        worker.submit(0, Task(0, 0, None, pack(("survey", ()))))
        survey = _answer(worker, deadline)
        if isinstance(survey, BaseException):
            return Comparison(Finding.DIFFERENT, f"it cannot be checked ({describe(survey)})")
        lacking = [".".join(name) for name, checksum in probe.survey().items() if survey[name] != checksum]
        if may_read:
            worker.submit(0, Task(1, 0, None, pack(("rehearse", ()))))
            if comparison := self._repeat(probe, _answer(worker, deadline), deadline):
                return comparison
        if lacking:
            return Comparison(Finding.DIFFERENT, f"it lacks the value that {lacking[0]} has in the main process")
        return Comparison(Finding.NO_REFERENCE)

    def _repeat(self, probe: Probe, rehearsal: object, deadline: float | None) -> Comparison | None:
        # If the generators have moved meanwhile, another thread draws from them, and its draws must not be undone.
        if not isinstance(rehearsal, Reading) or (rehearsal.draws and random_state.save() != self._generators):
            return None
        seconds = min(probe.seconds, deadline - time.monotonic()) if deadline else probe.seconds
        # An error in the main process says nothing: the dataset may need its `worker_init_fn`, or the main thread.
        pairs = zip(probe.indices, probe.repeat(rehearsal, seconds), rehearsal.outcomes, strict=False)
        compared = [(index, ours == theirs) for index, ours, theirs in pairs if isinstance(ours, int)]
        if differing := [index for index, is_same in compared if not is_same]:
            label = _name(probe.config, differing[:1])
            return Comparison(Finding.DIFFERENT, f"it gives other data than the main process for {label}")
        return Comparison(Finding.SAME) if compared else None


def _name(config: FetchConfig, indices: list[Any]) -> str:
    return "the stream's start" if config.is_stream else name_index(indices if len(indices) > 1 else indices[0])


def _seconds(config: FetchConfig) -> float:
    return min(config.options.stall_seconds or _MAX_SECONDS, _MAX_SECONDS)


@contextlib.contextmanager
def _one_worker(config: FetchConfig, launcher: Launcher, state: WorkerState) -> Iterator[Supervisor]:
    options = replace(config.options, watchdog_timeout=_seconds(config), max_restarts=0, on_error="raise")
    supervisor = Supervisor(replace(config, options=options, for_comparison=True), launcher, _SilentReporter(), [state])
    try:
        supervisor.start()
        yield supervisor
    finally:
        supervisor.stop()


def _answer(supervisor: Supervisor, deadline: float | None) -> Any:
    """The next batch, or its error, or None at the end of a stream."""
    while True:
        try:
            output = supervisor.outbox.get(timeout=deadline and max(deadline - time.monotonic(), 0))
        except queue.Empty:
            raise TimeoutError from None
        if isinstance(output, ReceivedResult):
            batch, error = output.result.batch, output.result.error
            return unpack(batch, output.storages) if batch else error and unpack_error(error)
        if isinstance(output, LauncherRequest):
            return unpack_error(output.error) if output.error else RuntimeError("its process did not start")
        if isinstance(output, Exception):
            return output
