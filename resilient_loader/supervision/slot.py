"""One worker id and the process that holds it now. `slot_state` explains the states that it goes through."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from resilient_loader.errors import ReplayError, ResourceError, WorkerError
from resilient_loader.events import Event, Kind
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.reporting import Reporter, log
from resilient_loader.retry.policy import RetryPolicy
from resilient_loader.supervision import wording
from resilient_loader.supervision.launchers import Launcher, SpawnLauncher, TemplateGone
from resilient_loader.supervision.outputs import LauncherProblem, LauncherRequest, ReceivedResult, SlotOutput
from resilient_loader.supervision.process_handles import Process, poll_interval
from resilient_loader.supervision.restart_policy import (
    START_UP,
    PoolFacts,
    RestartPolicy,
    StallVerdict,
    Verdict,
    WorkUnit,
)
from resilient_loader.supervision.slot_state import CONNECTED, POLLED, SlotState, check_transition
from resilient_loader.supervision.watchdog import TICK, Alarm, Watchdog
from resilient_loader.supervision.worker_process import WorkerProcess
from resilient_loader.transport.batches import unpack
from resilient_loader.transport.exceptions import pack_error, unpack_error
from resilient_loader.transport.messages import (
    Advice,
    NewBuffer,
    RestartRequest,
    SampleFailure,
    Task,
    TaskResult,
    UnpicklingFailed,
    WorkerInit,
    WorkerState,
)
from resilient_loader.transport.status import IDLE, ThreadState

_EXIT_SECONDS = 0.5  # for the exit code of a process that has closed its channel
_RETIRE_SECONDS = 5.0  # for the user's finalizers in a process that is over its memory limit


@dataclass
class SlotContext:
    """What the slots of one pool have in common."""

    config: FetchConfig
    launcher: Launcher
    reporter: Reporter
    facts: PoolFacts
    emit: Callable[[SlotOutput], None]
    disconnect: Callable[[WorkerProcess], None]  # stops watching a channel, which is about to be closed


class _Wait(NamedTuple):
    """How a state that takes time ends."""

    is_over: Callable[[], bool]
    then: Callable[[], None]


class WorkerSlot:
    """Keeps one worker id served: launches a process, passes its tasks and results on, and replaces it when it ends.

    It carries out what its `RestartPolicy` decides, in the sentences of `wording`. It runs on the supervisor's thread,
    and no method waits. Only the first launch is made on the training loop's thread, before the supervisor's starts.
    """

    def __init__(self, worker_id: int, worker_state: WorkerState, context: SlotContext) -> None:
        self.id, self._context = worker_id, context
        self._config, self._options = context.config, context.config.options
        self._policy = RestartPolicy(
            worker_state,
            max_restarts=self._options.max_restarts,
            is_stream=self._config.is_stream,
            tolerates_losses=self._options.on_error != "raise",
            threaded=self._config.num_threads > 1,
            auto_timeout=self._options.watchdog_timeout == "auto",
            facts=context.facts,
        )
        self.state = SlotState.EMPTY
        self.worker: WorkerProcess | None = None
        self.latest_process: Process | None = None  # dead or alive
        self._entered_at = time.monotonic()
        self._wait: _Wait | None = None
        self._watchdog: Watchdog | None = None
        # After a stall, this slot alone uses the candidate. It becomes the pool's once the stalled task is done.
        self._candidate_launcher: Launcher | None = None
        self._stalled_task = START_UP.task

    @property
    def connected_worker(self) -> WorkerProcess | None:
        return self.worker if self.state in CONNECTED else None

    @property
    def poll_timeout(self) -> float:
        """The longest that the supervisor may sleep before it calls `poll`."""
        return poll_interval(self._seconds_in_state()) if self.state in POLLED else TICK

    def submit(self, task: Task) -> None:
        self._policy.add_task(task)
        self._deliver_failed_results()
        if self._policy.pending and (worker := self.connected_worker):
            if release := worker.buffers.take_released():
                worker.channel.post(release)
            worker.channel.post(task)

    def set_launcher(self, launcher: Launcher | BaseException, problem: LauncherProblem) -> None:
        """Take the reply to a `LauncherRequest`."""
        if self.state is not SlotState.AWAITING_LAUNCHER:
            return  # Ctrl-C can make the training loop's thread reply twice.
        self._enter(SlotState.EMPTY)
        if isinstance(launcher, OSError) and problem is not LauncherProblem.UNPICKLING_FAILED:
            self._handle_failure(wording.could_not_start(launcher), [], back_off=True)
        elif isinstance(launcher, BaseException):
            self._fail_epoch(launcher)
        elif problem is LauncherProblem.FORKS_STALL:
            self._candidate_launcher = launcher
        else:
            self._context.launcher, self._candidate_launcher = launcher, None

    def launch_if_needed(self) -> None:
        if self.state is SlotState.EMPTY and self._policy.pending:
            self.launch()

    def launch(self) -> None:
        launcher = self._candidate_launcher or self._context.launcher
        try:
            worker = WorkerProcess(launcher, self.id, self._config.num_threads)
        except TemplateGone:
            self._request_launcher(LauncherRequest(self.id, LauncherProblem.TEMPLATE_GONE, launcher))
            return
        except (OSError, EOFError) as error:
            self._handle_failure(wording.could_not_start(error), [], back_off=True)
            return
        is_replacement = self.latest_process is not None
        self.worker, self.latest_process = worker, worker.process
        policy = self._policy
        init = WorkerInit(self.id, policy.worker_state, is_replacement, (*policy.left_behind,), policy.is_last_chance)
        for message in (init, *self._policy.pending):
            worker.channel.post(message)
        limit, auto = self._options.stall_seconds, self._options.watchdog_timeout == "auto"
        self._watchdog = Watchdog(limit, patient=auto, boot_seconds=worker.boot_seconds) if limit else None
        self._enter(SlotState.RUNNING)

    def read(self) -> bool:
        """Take in what the worker has sent, and say whether there was anything."""
        if (worker := self.connected_worker) is None:
            return False
        try:
            messages = worker.channel.poll()
            for message in messages or ():
                if self.state in CONNECTED:
                    self._handle_message(message, worker)
        except EOFError:
            self._handle_exit(worker)
        except OSError as error:
            # The trouble is the main process's own, so it counts against no sample.
            self._handle_failure(wording.could_not_be_read(error), [ThreadState(0, IDLE, 0)], back_off=True)
        else:
            return messages is not None
        return False

    def check_health(self, elapsed: float) -> None:
        """Look for a stall, and for a death that left the channel open, as it does if the worker has forked."""
        worker = self.worker
        if worker is None or self.state is not SlotState.RUNNING:
            return
        if not worker.process.is_alive():
            if self._drain():
                self._handle_exit(worker)
            return
        alarm = self._watchdog and self._watchdog.tick(
            elapsed,
            worker.status.thread_states(),
            has_work=bool(self._policy.pending),
            measure=worker.activity,
            earlier_stalls=self._policy.stalls_at,
        )
        if alarm:
            self._handle_alarm(alarm, worker)

    def poll(self) -> None:
        """Leave the present state if what it waits for has happened."""
        if (wait := self._wait) and wait.is_over():
            wait.then()

    def close(self) -> None:
        """Let go of the process, which the supervisor has stopped."""
        self._enter(SlotState.CLOSED)
        self._release_worker()

    def _enter(self, state: SlotState, wait: _Wait | None = None) -> None:
        check_transition(self.state, state)
        if (worker := self.connected_worker) and state not in CONNECTED:
            self._context.disconnect(worker)
        self.state, self._wait, self._entered_at = state, wait, time.monotonic()
        self.poll()

    def _seconds_in_state(self) -> float:
        return time.monotonic() - self._entered_at

    def _drain(self) -> bool:
        """Take in all that has been sent, and say whether the worker is still connected."""
        while self.read():
            pass
        return self.state in CONNECTED

    def _handle_message(self, message: object, worker: WorkerProcess) -> None:
        if isinstance(message, TaskResult):
            storages = (
                [worker.buffers.storage_for(*buffer) for buffer in message.batch.buffers] if message.batch else []
            )
            worker.buffers.drop(message.dropped_buffers)
            self._deliver(message, storages)
            if not worker.size:
                worker.measure_size()
            if message.over_memory_limit:
                self._record("restart", wording.over_memory_limit(self.id, message.over_memory_limit))
                self._await_exit(SlotState.RETIRING, worker, _RETIRE_SECONDS, then=self._kill)
        elif isinstance(message, NewBuffer):
            worker.buffers.add(message, worker.channel.descriptors.popleft())
        elif isinstance(message, SampleFailure):
            index, error = unpack(message.sample), unpack_error(message.error)
            self._record("retry", f"worker {self.id}: {message.message}", index, error)
        elif isinstance(message, Advice):
            self._context.reporter.advise(*message)
        elif isinstance(message, RestartRequest):
            self._handle_restart_request(message, worker)
        elif isinstance(message, UnpicklingFailed):
            request = LauncherRequest(self.id, LauncherProblem.UNPICKLING_FAILED, worker.launcher, error=message.error)
            self._kill(then=lambda: self._request_launcher(request))

    def _handle_restart_request(self, request: RestartRequest, worker: WorkerProcess) -> None:
        unit, error = self._policy.unit_at(ThreadState(request.task, request.position, 0)), unpack_error(request.error)
        limit = self._options.max_attempts
        attempts, verdict = self._policy.judge_restart_request(unit, gave_up=request.gave_up, max_attempts=limit)
        incident = self._describe(wording.asked_to_leave(request.reason), unit)
        self._record("restart", f"{incident.summary}.", incident.sample, error)

        def act() -> None:
            if verdict is Verdict.RETRY:
                self._back_off(RetryPolicy(self._options).delay(error, attempts) if attempts > 1 else 0)
            else:
                self._fail(unit, verdict, request.error)

        self._await_exit(SlotState.RETIRING, worker, _RETIRE_SECONDS, then=lambda: self._kill(then=act))

    def _handle_exit(self, worker: WorkerProcess) -> None:
        def handle_failure() -> None:
            what = wording.exited(worker.process.exitcode, worker.size)
            self._handle_failure(what, worker.suspects(), stack=worker.crash_stack())

        self._await_exit(SlotState.EXITING, worker, _EXIT_SECONDS, then=handle_failure)

    def _handle_alarm(self, alarm: Alarm, worker: WorkerProcess) -> None:
        """Ask for the worker's stack, and go on once it is there."""
        # These come first, because the signal that asks for the stack wakes the process.
        deadlocked, stopped = worker.is_deadlocked_at_start(), worker.is_stopped()
        unit, tasks = self._policy.unit_at(alarm.thread_state), [task.number for task in self._policy.pending]
        what = wording.stalled(alarm.seconds, stopped=stopped) if alarm.stalled else wording.busy(alarm.seconds)
        incident = self._describe(what, unit)
        dump = worker.dump_stack()

        def has_moved_on() -> bool:
            return (
                not self._drain()
                or not all(map(self._policy.task, tasks))
                or worker.status.thread_states()[alarm.row] != alarm.thread_state
            )

        def report() -> None:
            self._enter(SlotState.RUNNING)
            full = incident._replace(stack=dump.text())
            if not alarm.stalled:
                log(full.with_stack())
            elif not has_moved_on():
                self._handle_stall(what, full, alarm.thread_state, stopped=stopped, deadlocked=deadlocked)

        self._enter(SlotState.DUMPING_STACK, _Wait(dump.is_complete, report))

    def _handle_stall(
        self, what: str, incident: wording.Incident, thread_state: ThreadState, *, stopped: bool, deadlocked: bool
    ) -> None:
        assert self.worker is not None
        status = self.worker.status
        obstacle = self._policy.obstacle_to_restart(status.effects.effects(), status.thread_states())
        verdict = self._policy.judge_stall(stopped=stopped, obstacle=obstacle)
        if verdict is StallVerdict.FAIL_ABANDONED_LOCK:
            self._record("stall", incident.summary, incident.sample)
            self._kill(then=lambda: self._fail_epoch(WorkerError(incident.abandoned_lock())))
        elif verdict is not StallVerdict.KILL:
            self._record("stall", incident.kept(verdict, obstacle), incident.sample)
        else:
            self._record("stall", incident.with_stack(), incident.sample)
            request = None
            if self._policy.needs_fresh_interpreter(thread_state, stopped=stopped, deadlocked_at_start=deadlocked):
                task = self._policy.task(self._policy.unit_at(thread_state).task)
                request = LauncherRequest(self.id, LauncherProblem.FORKS_STALL, self.worker.launcher, task, deadlocked)
            # More time is no help against a stop signal, so that does not count as a stall.
            self._handle_failure(what, [thread_state], stack=incident.stack, stalled=not stopped, request=request)

    def _handle_failure(
        self,
        what: str,
        suspects: list[ThreadState],
        *,
        stack: str = "",
        stalled: bool = False,
        back_off: bool = False,
        request: LauncherRequest | None = None,
    ) -> None:
        """Get the policy's verdict, and act on it once the process is dead. Every restart after a failure comes here.

        `back_off` and `request` say what must come before the next launch, if the work is tried again.
        """
        unit, verdict = self._policy.judge_failure(suspects, stalled=stalled)
        incident = self._describe(what, unit, stack)

        def act() -> None:
            if verdict is not Verdict.RETRY:
                self._give_up(unit, verdict, incident)
                return
            # A stall's stack has been logged already.
            text = incident.retried(self._policy.restarts_for(unit), self._options.max_restarts, show_stack=not stalled)
            self._record("restart", text, incident.sample)
            if request:
                self._stalled_task = unit.task
                self._request_launcher(request)
            elif back_off:
                self._back_off(self._policy.backoff_seconds(unit))

        if self.worker:
            self._kill(then=act, incident=incident)
        else:
            act()

    def _give_up(self, unit: WorkUnit, verdict: Verdict, incident: wording.Incident) -> None:
        self._candidate_launcher = None
        reason = incident.out_of_restarts(
            self._options.max_restarts,
            in_stream=self._config.is_stream and unit.position >= 0,
            while_spawning=unit == START_UP and isinstance(self._context.launcher, SpawnLauncher),
        )
        if verdict is not Verdict.FAIL_EPOCH:
            self._record("restart", incident.given_up(), incident.sample)
        self._fail(unit, verdict, pack_error(WorkerError(reason)))

    def _fail(self, unit: WorkUnit, verdict: Verdict, error: bytes) -> None:
        if verdict is Verdict.FAIL_EPOCH:
            self._policy.fail_epoch(error)
            self._deliver_failed_results()
        elif verdict is Verdict.FAIL_UNIT:
            self._policy.mark_failed(unit, error)
        else:
            self._deliver(TaskResult(unit.task, {}, error=error), [])

    def _await_exit(self, state: SlotState, worker: WorkerProcess, seconds: float, then: Callable[[], None]) -> None:
        self._enter(state, _Wait(lambda: not worker.process.is_alive() or self._seconds_in_state() >= seconds, then))

    def _kill(self, then: Callable[[], None] = lambda: None, incident: wording.Incident | None = None) -> None:
        """Every process leaves the slot this way. Once it is dead, its effects decide whether another may follow it."""
        worker = self.worker
        assert worker is not None

        def empty() -> None:
            evidence = worker.status.effects.effects(), worker.status.thread_states()
            self._release_worker()
            self._enter(SlotState.EMPTY)
            if obstacle := self._policy.obstacle_to_restart(*evidence):
                text = (incident or wording.Incident(f"worker {self.id} has left", None, "")).cannot_restart(obstacle)
                self._fail_epoch((ReplayError if self._config.is_stream else ResourceError)(text))
            else:
                self._policy.inherit(*evidence)
                then()

        self._enter(SlotState.KILLING, _Wait(worker.try_kill, empty))

    def _release_worker(self) -> None:
        worker, self.worker = self.worker, None
        if worker:
            worker.close()

    def _back_off(self, seconds: float) -> None:
        wait = _Wait(lambda: self._seconds_in_state() >= seconds, lambda: self._enter(SlotState.EMPTY))
        self._enter(SlotState.BACKING_OFF, wait)

    def _request_launcher(self, request: LauncherRequest) -> None:
        self._enter(SlotState.AWAITING_LAUNCHER)
        self._context.emit(request)

    def _deliver(self, result: TaskResult, storages: list[torch.UntypedStorage]) -> None:
        self._policy.add_result(result)
        if self._candidate_launcher and result.batch and result.number >= self._stalled_task:
            self._context.launcher, self._candidate_launcher = self._candidate_launcher, None
        self._context.emit(ReceivedResult(self.id, result, storages, self._policy.worker_state))

    def _fail_epoch(self, error: BaseException) -> None:
        self._fail(START_UP, Verdict.FAIL_EPOCH, pack_error(error))

    def _deliver_failed_results(self) -> None:
        while result := self._policy.failed_result():
            self._deliver(result, [])

    def _describe(self, what: str, unit: WorkUnit, stack: str = "") -> wording.Incident:
        where, index = wording.locate(unit, self._policy, self._config)
        return wording.Incident(f"worker {self.id} {what} {where}", index, stack)

    def _record(self, kind: Kind, message: str, index: Any = None, error: BaseException | None = None) -> None:
        event = Event(kind=kind, message=message, worker=self.id, index=index, error=error)
        self._context.emit(self._context.reporter.record(event))
