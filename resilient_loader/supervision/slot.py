"""One worker id: the process that holds it now, and what is done when that process stalls or ends."""

from __future__ import annotations

import enum
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from resilient_loader.errors import WorkerError, describe, name_index
from resilient_loader.events import Event, Kind
from resilient_loader.fetch.batch import BatchIndices, list_indices
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.reporting import Reporter, log
from resilient_loader.supervision.launchers import Launcher, LauncherGone, SpawnLauncher
from resilient_loader.supervision.process_handles import Process, describe_exit
from resilient_loader.supervision.restart_policy import START_UP, RestartPolicy, Verdict, WorkUnit
from resilient_loader.supervision.watchdog import Alarm, Watchdog
from resilient_loader.supervision.worker_process import WorkerProcess
from resilient_loader.transport.batches import unpack
from resilient_loader.transport.exceptions import pack_error, unpack_error
from resilient_loader.transport.messages import (
    Advice,
    NewBuffer,
    SampleFailure,
    Task,
    TaskResult,
    UnpicklingFailed,
    WorkerInit,
    WorkerState,
)
from resilient_loader.transport.status import COLLATE, IDLE, ThreadState


class ReceivedResult(NamedTuple):
    worker: int
    result: TaskResult
    storages: list[torch.UntypedStorage]
    state: WorkerState
    pinned: list[Any] | None = None  # the batch itself, if it is unpacked already


class Need(enum.Enum):
    CURE = enum.auto()  # forks of the template stall
    TEMPLATE = enum.auto()  # the template is gone
    MAIN_BY_VALUE = enum.auto()  # a spawned worker could not find the dataset's code


class Request(NamedTuple):
    """A seat needs another origin. Only the training loop's thread may copy the dataset."""

    worker: int
    need: Need
    failed: Launcher
    task: Task | None = None
    born_deadlocked: bool = False
    error: bytes | None = None


@dataclass
class Shared:
    """What an iterator's seats have in common."""

    config: FetchConfig
    launcher: Launcher
    reporter: Reporter
    emit: Callable[[ReceivedResult | Event | Request], None]
    vacate: Callable[[WorkerProcess], None]  # called before a worker's channel is closed
    can_cure: bool = False  # the workers are forks
    risky_to_kill: bool = False  # the dataset holds multiprocessing locks or queues
    stateful: bool = False
    lost_a_worker: bool = False


class WorkerSlot:
    def __init__(self, worker: int, state: WorkerState, shared: Shared) -> None:
        self.id, self._shared = worker, shared
        self._config, self._options = shared.config, shared.config.options
        self.policy = RestartPolicy(
            state,
            max_restarts=self._options.max_restarts,
            is_stream=self._config.is_stream,
            tolerant=self._options.on_error != "raise",
            threaded=self._config.num_threads > 1,
        )
        self.child: WorkerProcess | None = None
        self.process: Process | None = None  # the latest, dead or alive
        self._watchdog: Watchdog | None = None
        self._remedy: Launcher | None = None  # on trial, until the work that stalled is done
        self._on_trial: WorkUnit | None = None
        self._waiting = False
        self._not_before = 0.0
        self._epoch = 0
        self._failure: tuple[int, bytes | None] | None = None  # the epoch that cannot go on, and why

    def issue(self, task: Task) -> None:
        if self._failure and task.epoch != self._failure[0]:
            self._failure = None
            self.policy.restart_counts.clear()
        self._epoch = task.epoch
        self.policy.issue(task)
        if self._failure:
            self._fail_all(self._failure[1])
        elif self.child:
            if release := self.child.buffers.released():
                self.child.channel.post(release)
            self.child.channel.post(task)

    def supply(self, launcher: Launcher | BaseException, need: Need) -> None:
        self._waiting = False
        if isinstance(launcher, OSError) and need is not Need.MAIN_BY_VALUE:
            self._failed_to_start(launcher)
        elif isinstance(launcher, BaseException):
            self._fail_all(pack_error(launcher))
        elif need is Need.CURE:
            self._remedy = launcher
        else:
            self._shared.launcher, self._remedy = launcher, None

    def fill(self, *, eagerly: bool = False) -> None:
        """Start a worker, if there is none and there is work."""
        if self.child or self._waiting or not (self.policy.pending or eagerly) or time.monotonic() < self._not_before:
            return
        try:
            self._launch()
        except LauncherGone:
            self._ask(Need.TEMPLATE, self._remedy or self._shared.launcher)
        except (OSError, EOFError) as error:
            self._failed_to_start(error)

    def _failed_to_start(self, error: Exception) -> None:
        self._recover(f"could not start ({describe(error)})", self.policy.blame([], stalled=False), pause=True)

    def _launch(self) -> None:
        child = WorkerProcess(self._remedy or self._shared.launcher, self.id, self._config.num_threads)
        for message in (WorkerInit(self.id, self.policy.state, self.process is not None), *self.policy.pending):
            child.channel.post(message)
        self.child, self.process = child, child.process
        seconds, patient = self._options.stall_seconds, self._options.watchdog_timeout == "auto"
        self._watchdog = Watchdog(seconds, patient=patient, boot_seconds=child.boot_seconds) if seconds else None

    def read(self) -> bool:
        """Take in what the worker has sent, and say whether there was anything."""
        assert self.child is not None
        child = self.child
        try:
            messages = child.channel.poll()
            for message in messages or ():
                if self.child is child:
                    self._receive(message, child)
        except EOFError:
            self._handle_exit()
        except OSError as error:  # this process's own trouble, for which no sample is to blame
            self._replace(f"could not be heard ({describe(error)})", [ThreadState(0, IDLE, 0)], pause=True)
        else:
            return messages is not None
        return False

    def _receive(self, message: object, child: WorkerProcess) -> None:
        if isinstance(message, TaskResult):
            storages = [child.buffers.borrow(*loan) for loan in message.batch.buffers] if message.batch else []
            child.buffers.drop(message.dropped_buffers)
            self._settle(message, storages)
            if not child.size:
                child.measure_size()
            if message.over_memory_limit:
                self._retire(message.over_memory_limit)
        elif isinstance(message, NewBuffer):
            child.buffers.add(message, child.channel.descriptors.popleft())
        elif isinstance(message, SampleFailure):
            index, error = unpack(message.sample), unpack_error(message.error)
            self._record("retry", f"worker {self.id}: {message.message}", index, error)
        elif isinstance(message, Advice):
            self._shared.reporter.advise(*message)
        elif isinstance(message, UnpicklingFailed):
            self._dismiss()
            self._ask(Need.MAIN_BY_VALUE, child.launcher, error=message.error)

    def _settle(self, result: TaskResult, storages: list[torch.UntypedStorage]) -> None:
        self.policy.settle(result)
        if self._remedy and self._on_trial and result.batch and result.number >= self._on_trial.task:
            self._shared.launcher, self._remedy = self._remedy, None
        self._shared.emit(ReceivedResult(self.id, result, storages, self.policy.state))

    def inspect(self, elapsed: float) -> None:
        """Look for a death that closed no channel, and for a stall."""
        child = self.child
        if child is None:
            return
        if not child.process.is_alive():
            if self._drain():
                self._handle_exit()
            return
        alarm = self._watchdog and self._watchdog.tick(
            elapsed,
            child.status.thread_states(),
            has_work=bool(self.policy.pending),
            measure=child.activity,
            earlier_stalls=lambda thread_state: self.policy.stalls[self.policy.unit_at(thread_state)],
        )
        if alarm:
            self._raise_alarm(alarm, child)

    def _raise_alarm(self, alarm: Alarm, child: WorkerProcess) -> None:
        where, index = self._locate(self.policy.unit_at(alarm.thread_state))
        deadlocked, stopped, stack = child.was_born_deadlocked(), child.is_stopped(), child.stack()
        here = f" It was here:\n{stack}" if stack else ""
        if not alarm.stalled:
            log(f"worker {self.id} has been busy for {alarm.seconds:.0f} s {where}.{here}")
            return
        pending = len(self.policy.pending)
        if (
            not self._drain()
            or len(self.policy.pending) < pending
            or child.status.thread_states()[alarm.row] != alarm.thread_state
        ):
            return  # it has moved on meanwhile
        stall = f"{'was stopped by a signal and ' * stopped}made no progress for {alarm.seconds:.3g} s"
        reason = self._reason_to_spare()
        if reason and self._shared.risky_to_kill and self._shared.lost_a_worker and not stopped:
            self._record("stall", story := f"worker {self.id} {stall} {where}", index)
            self._dismiss()
            cause = "A worker that died earlier may have held one of the dataset's multiprocessing locks or queues"
            self._fail_all(pack_error(WorkerError(f"DataLoader {story}. {cause}.{here}")))
            return
        if reason:
            message = f"worker {self.id} {stall} {where}. It is not replaced, because {reason}; "
            self._record("stall", f"{message}set watchdog_timeout to a number to allow that.{here}", index)
            return
        self._record("stall", f"worker {self.id} {stall} {where}.{here}", index)
        unit = self.policy.unit_at(alarm.thread_state)
        # Neither more time nor a fresh interpreter helps against a signal.
        again = not stopped and (deadlocked or self.policy.stalls[unit] > 0)
        if (
            self._replace(stall, [alarm.thread_state], stalled=not stopped, stack=stack)
            and again
            and self._shared.can_cure
        ):
            self._on_trial = unit
            self._ask(Need.CURE, child.launcher, task=self.policy.task(unit.task), born_deadlocked=deadlocked)

    def _reason_to_spare(self) -> str | None:
        if self._options.watchdog_timeout != "auto":
            return None
        if self._shared.risky_to_kill:
            return "the dataset holds a multiprocessing lock or queue that it may have taken"
        if self._config.is_stream and not self._shared.stateful and self.policy.state.latest is None:
            return "a stream without state_dict may not be repeatable"
        return None

    def _drain(self) -> bool:
        """Take in all that has been sent, and say whether the same worker is still seated."""
        child = self.child
        while self.child is child and self.read():
            pass
        return self.child is child

    def _handle_exit(self) -> None:
        child = self.child
        assert child is not None
        child.process.join(0.5)
        self._replace(describe_exit(child.process.exitcode, child.size), child.suspects(), stack=child.crash_stack())

    def _retire(self, size: int) -> None:
        assert self.child is not None
        self.child.process.join(5)
        self._dismiss()
        self._record(
            "restart", f"worker {self.id} has {size >> 20} MB of its own, past max_worker_memory; replacing it"
        )

    def _dismiss(self) -> None:
        assert self.child is not None
        child, self.child = self.child, None
        self._shared.vacate(child)
        child.close()

    def _replace(
        self, what: str, suspects: list[ThreadState], *, stalled: bool = False, stack: str = "", pause: bool = False
    ) -> bool:
        self._dismiss()
        self._shared.lost_a_worker = True
        return self._recover(what, self.policy.blame(suspects, stalled=stalled), stack, pause, stack_logged=stalled)

    def _recover(
        self,
        what: str,
        blame: tuple[WorkUnit, Verdict],
        stack: str = "",
        pause: bool = False,
        stack_logged: bool = False,
    ) -> bool:
        """Act on a verdict, and say whether the same work gets another try."""
        unit, verdict = blame
        (where, index), restart_counts = self._locate(unit), self.policy.restarts_for(unit)
        story, here = f"worker {self.id} {what} {where}", f" It was here:\n{stack}" if stack else ""
        if verdict is Verdict.REISSUE:
            count = (
                f"{restart_counts} of {self._options.max_restarts}"
                if restart_counts
                else "to fetch one sample at a time"
            )
            self._record("restart", f"{story}; replacing it ({count}).{'' if stack_logged else here}", index)
            self._not_before = time.monotonic() + (min(0.25 * 2**restart_counts, 10) if pause else 0)
            return True
        self._remedy = None
        reason = f"DataLoader {story}, and {self._options.max_restarts} restarts did not help."
        if verdict is Verdict.FAIL_ALL:
            if self._config.is_stream and unit.position >= 0:
                reason += " A stream cannot pass over a sample."
            if unit == START_UP and isinstance(self._shared.launcher, SpawnLauncher):
                reason += ' Under spawn and forkserver, a script needs an `if __name__ == "__main__":` guard.'
            self._fail_all(pack_error(WorkerError(reason + here)))
            return False
        self._record("restart", f"{story}; giving that up, and replacing the worker for the rest.", index)
        if verdict is Verdict.FAIL_UNIT:
            self.policy.mark_failed(unit, reason + here)
        else:
            self._settle(TaskResult(unit.task, {}, error=pack_error(WorkerError(reason + here))), [])
        return False

    def _fail_all(self, error: bytes | None) -> None:
        """A stream raises once and then has ended, as a generator does."""
        while self.policy.pending:
            task = self.policy.pending[0]
            self._settle(TaskResult(task.number, {}, error=error), [])
            if self._config.is_stream and task.epoch == self._epoch:
                error = None
        self._failure = self._epoch, error

    def _ask(self, need: Need, failed: Launcher, **details: Any) -> None:
        self._waiting = True
        self._shared.emit(Request(self.id, need, failed, **details))

    def _locate(self, unit: WorkUnit) -> tuple[str, Any]:
        """Words for a piece of work, and its index if it is one sample."""
        task = self.policy.task(unit.task)
        if task is None:
            return "while starting" if unit == START_UP and self.policy.pending else "while idle", None
        if self._config.is_stream and unit.position < 0:
            return "in its stream", None
        if self._config.is_stream:
            return f"on {name_index(unit.position)} of its stream", unit.position
        item, spares = unpack(task.indices)
        label = BatchIndices(task.number, item, list_indices(item, self._config.batched), spares).label(unit.position)
        doing = {COLLATE: "while collating", IDLE: "before delivering"}.get(unit.position, "on")
        return f"{doing} {label.name}", label.index

    def _record(self, kind: Kind, message: str, index: Any = None, error: BaseException | None = None) -> None:
        event = Event(kind=kind, message=message, worker=self.id, index=index, error=error)
        self._shared.emit(self._shared.reporter.record(event))
