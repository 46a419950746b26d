"""One worker id and the process that holds it now. `slot_state` explains the states that it goes through."""

from __future__ import annotations

import functools
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from resilient_loader.errors import ReplayError, ResourceError, WorkerError
from resilient_loader.recovery import check
from resilient_loader.recovery.effects import abandoned
from resilient_loader.reporting import log
from resilient_loader.retry.policy import RetryPolicy
from resilient_loader.supervision import wording
from resilient_loader.supervision.confirmation import Grown, Retried, Slow, Standby, verdict_on_retry
from resilient_loader.supervision.health import HealthCheck
from resilient_loader.supervision.launchers import Launcher, TemplateGone
from resilient_loader.supervision.outputs import LauncherProblem, LauncherRequest
from resilient_loader.supervision.process_handles import Process, poll_interval
from resilient_loader.supervision.restart_policy import START_UP, RestartPolicy, RestartVerdict, WorkUnit
from resilient_loader.supervision.slot_context import SlotContext
from resilient_loader.supervision.slot_outbox import SlotOutbox
from resilient_loader.supervision.slot_state import CONNECTED, POLLED, SlotState, check_transition
from resilient_loader.supervision.stalls.condition import Condition
from resilient_loader.supervision.stalls.policy import FAILURES, StallVerdict
from resilient_loader.supervision.stalls.watchdog import TICK, Alarm
from resilient_loader.supervision.succession import Succession
from resilient_loader.supervision.worker_process import WorkerProcess
from resilient_loader.transport.buffers import BufferMap
from resilient_loader.transport.channel import EarlyWrite
from resilient_loader.transport.exceptions import unpack_error
from resilient_loader.transport.messages import (
    Advice,
    FreeMemory,
    NewBuffer,
    Replaying,
    RestartRequest,
    SampleFailure,
    Task,
    TaskResult,
    UnpicklingFailed,
    WorkerInit,
)
from resilient_loader.transport.status import IDLE, ThreadState, Verdict
from resilient_loader.transport.trials import Mismatch
from resilient_loader.transport.worker_state import WorkerState

_EXIT_SECONDS = 0.5  # for the exit code of a process that has closed its channel
_RETIRE_SECONDS = 5.0  # for the user's finalizers in a process that is over its memory limit


class _Wait(NamedTuple):
    """How a state that takes time ends."""

    is_over: Callable[[], bool]
    then: Callable[[], None]


class WorkerSlot:
    """Keeps one worker id served: launches a process, passes its tasks and results on, and replaces it when it ends.

    It carries out what its `RestartPolicy` decides, and tells the training loop through its `SlotOutbox`. It runs on
    the supervisor's thread, and no method waits. Only the first launch is made on the training loop's thread.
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
            facts=context.facts,
        )
        self._succession = Succession(self._config, worker_state)
        self._outbox = SlotOutbox(worker_id, self._policy, self._succession, context)
        self._standby: Standby | None = None
        self._last_error: bytes | None = None  # after which a worker has left, if no batch has come since
        self.state = SlotState.EMPTY
        self.worker: WorkerProcess | None = None
        self.latest_process: Process | None = None  # dead or alive
        self._entered_at = time.monotonic()
        self._has_worked = False  # since `free_memory`
        self._wait: _Wait | None = None
        self._health: HealthCheck | None = None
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

    def early_write(self, task: Task) -> EarlyWrite | None:
        """What `submit` would send, if it can be sent now. For the training loop's thread, while the other sleeps."""
        if self.state is not SlotState.RUNNING or (worker := self.worker) is None or worker.channel.has_unsent:
            return None
        release = worker.buffers.take_released()
        return EarlyWrite(worker.channel, [release, task] if release else [task])

    def submit(self, task: Task, early: EarlyWrite | None = None) -> None:
        self._policy.add_task(task)
        self._has_worked = True
        self._outbox.deliver_failed_results()
        if early:
            early.post_rest()
        elif self._policy.pending and (worker := self.connected_worker):
            self.return_buffers()
            worker.channel.post(task)

    def return_buffers(self) -> None:
        if (worker := self.connected_worker) and (release := worker.buffers.take_released()):
            worker.channel.post(release)

    def free_memory(self) -> None:
        """If the worker has run out of tasks, give up its buffers on both sides, and the heap that it has kept."""
        if (worker := self.connected_worker) and self._has_worked and not self._policy.pending:
            self.return_buffers()
            worker.buffers, self._has_worked = BufferMap(), False
            worker.channel.post(FreeMemory())

    def set_launcher(self, launcher: Launcher | BaseException, problem: LauncherProblem) -> None:
        """Take the reply to a `LauncherRequest`."""
        if self.state is not SlotState.AWAITING_LAUNCHER:
            return  # Ctrl-C can make the training loop's thread reply twice.
        self._enter(SlotState.EMPTY)
        if isinstance(launcher, OSError) and problem is not LauncherProblem.UNPICKLING_FAILED:
            self._handle_failure(wording.could_not_start(launcher), [], back_off=True)
        elif isinstance(launcher, BaseException):
            self._return_to_standby() if self._standby else self._outbox.fail_epoch(launcher)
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
        policy, doubt = self._policy, self._standby.result.doubt if isinstance(self._standby, Retried) else None
        effects = *policy.left_behind, *abandoned.still_there()
        init = WorkerInit(
            self.id,
            policy.worker_state,
            is_replacement,
            effects=effects,
            reported=doubt.stamps if doubt else (),
            attempts=policy.attempts,
            stays_at_one=policy.stays_at_one,
        )
        for message in (self._succession.brief(init, list(policy.pending)), *policy.pending):
            worker.channel.post(message)
        if self._options.stall_seconds:
            self._health = HealthCheck(worker, self._config, policy, is_replacement=is_replacement)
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
        if (health := self._health) is None:
            return
        alarm = health.check(elapsed)
        if (standby := self._standby) and standby.ends_trial(alarm, health):
            if not standby.is_overtaken_by(worker):
                standby.note_no_result()
                self._kill(then=self._return_to_standby)
                return
            self._dismiss_standby()
        if alarm:
            self._handle_alarm(alarm, worker, health)

    @property
    def is_trying_another(self) -> bool:
        return self._standby is not None

    def can_try_another(self, *, may_print: bool = False) -> bool:
        """Whether a new worker can be tried beside this one, which may be healthy, at no harm to the job."""
        worker, policy = self.connected_worker, self._policy
        if worker is None or policy.facts.shares_locks or not self._succession.can_be_tried(policy.worker_state):
            return False
        return not worker.has_left_traces(may_print=may_print)

    def poll(self) -> None:
        """Leave the present state if what it waits for has happened."""
        if (wait := self._wait) and wait.is_over():
            wait.then()

    def close(self) -> None:
        """Let go of the process, which the supervisor has stopped."""
        self._enter(SlotState.CLOSED)
        if (worker := self.worker) and any(thread.position != IDLE for thread in worker.status.thread_states()):
            abandoned.remember(self._policy.undelivered(worker.status.effects.effects(), worker.status.thread_states()))
        abandoned.remember(self._succession.unjudged_files())
        self._dismiss_standby()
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
            self._handle_result(message, worker)
        elif isinstance(message, NewBuffer):
            worker.buffers.add(message, worker.channel.descriptors.popleft())
        elif isinstance(message, SampleFailure):
            self._last_error = message.error or self._last_error
            self._outbox.record_failure(message)
        elif isinstance(message, Advice):
            self._context.reporter.advise(*message)
        elif isinstance(message, Replaying):
            self._context.reporter.note_replay(*message, worker=self.id)
        elif isinstance(message, RestartRequest):
            self._handle_restart_request(message, worker)
        elif isinstance(message, Mismatch):
            self._handle_mismatch(message, worker)
        elif isinstance(message, UnpicklingFailed):
            request = LauncherRequest(self.id, LauncherProblem.UNPICKLING_FAILED, worker.launcher, error=message.error)
            self._kill(then=lambda: self._request_launcher(request))

    def _handle_result(self, result: TaskResult, worker: WorkerProcess) -> None:
        storages = [worker.buffers.storage_for(*buffer) for buffer in result.batch.buffers] if result.batch else []
        worker.buffers.drop(result.dropped_buffers)
        facts, state, standby = self._context.facts, self._policy.worker_state, self._standby
        if standby and standby.stays(result, state):
            self._kill(then=self._return_to_standby)
            return
        if standby:
            self._dismiss_standby()
            standby.note_replaced(worker, result, state)
        if result.doubt:
            if (verdict := verdict_on_retry(result, facts, standby)) is None:
                self._confirm(result, storages, worker)
                return
            worker.give_verdict(verdict)
        self._deliver(result, storages, worker)

    def _confirm(self, result: TaskResult, storages: list[torch.UntypedStorage], worker: WorkerProcess) -> None:
        for loss in result.losses:
            if loss.exhausted:  # Those attempts are not made all over again.
                self._policy.mark_failed(WorkUnit(result.number, loss.position), loss.error)
        last_task = self._policy.pending[-1].number
        self._stand_by(Retried(worker, self._health, last_task, self._context.facts, result, storages))

    def _stand_by(self, standby: Standby) -> None:
        self._succession.add_end([], has_fetched=True)
        self._enter(SlotState.EMPTY)
        self._standby, self.worker = standby, None

    def _return_to_standby(self) -> None:
        """The new worker has gone, and has shown nothing against the one before."""
        standby, self._standby, self._candidate_launcher = self._standby, None, None
        assert standby is not None
        self.worker, self.latest_process, self._health = standby.worker, standby.worker.process, standby.health
        self._enter(SlotState.RUNNING)
        standby.resume(self._policy.pending)
        if isinstance(standby, Retried):
            self._deliver(standby.result, standby.storages, standby.worker)

    def _dismiss_standby(self) -> None:
        standby, self._standby = self._standby, None
        if standby:
            self._context.discard(standby.worker, _RETIRE_SECONDS if standby.may_run_finalizers else 0)

    def _fail_epoch(self, error: BaseException) -> None:
        self._dismiss_standby()
        self._outbox.fail_epoch(error)

    def _handle_mismatch(self, mismatch: Mismatch, worker: WorkerProcess) -> None:
        """A trial changes its process, so each one that fails is thrown away."""
        state = self._policy.worker_state

        def act() -> None:
            if self._succession.add_mismatch(mismatch, state, self._policy.pending[0].number):
                return
            if self._standby and self._standby.stays_despite(mismatch):
                self._standby.note_no_result()
                self._return_to_standby()
            else:
                cause = unpack_error(self._last_error) if self._last_error else None
                self._fail_epoch(check.refusal(state, mismatch, is_stream=self._config.is_stream, cause=cause))

        self._await_exit(SlotState.RETIRING, worker, _RETIRE_SECONDS, then=lambda: self._kill(then=act))

    def _deliver(self, result: TaskResult, storages: list[torch.UntypedStorage], worker: WorkerProcess) -> None:
        self._last_error = None
        if self._health and not self._policy.has_delivered:
            self._health.note_first_result()
        if self._candidate_launcher and result.batch and result.number >= self._stalled_task:
            self._context.launcher, self._candidate_launcher = self._candidate_launcher, None
        self._outbox.deliver(result, storages)
        if not worker.size:
            worker.measure_size()
        if result.over_memory_limit:
            self._outbox.record("restart", wording.over_memory_limit(self.id, result.over_memory_limit))
            self._await_exit(SlotState.RETIRING, worker, _RETIRE_SECONDS, then=self._kill)
        elif result.stands_by:
            self._replace_grown(worker, result.number)

    def _replace_grown(self, worker: WorkerProcess, last_result: int) -> None:
        worker.must_stand_by = False
        if self.can_try_another(may_print=True):
            text = wording.memory_is_short(self.id, worker.grown_bytes())
            last_task = self._policy.pending[-1].number if self._policy.pending else last_result
            report = functools.partial(self._outbox.record, "restart", text)
            self._stand_by(Grown(worker, self._health, last_task, self._context.facts, report))
        else:
            worker.give_verdict(Verdict.GO_ON)

    def _handle_restart_request(self, request: RestartRequest, worker: WorkerProcess) -> None:
        if self._standby:
            self._kill(then=self._return_to_standby)
            return
        unit, error = self._policy.unit_at(ThreadState(request.task, request.position, 0)), unpack_error(request.error)
        verdict = self._policy.judge_restart_request(unit, request)
        if request.reason is not None:
            self._succession.doubt_values()
            incident = self._outbox.describe(wording.asked_to_leave(request.reason), unit)
            self._outbox.record("restart", f"{incident.summary}.", incident.sample, error)

        def act() -> None:
            if verdict is not RestartVerdict.RETRY:
                self._outbox.fail(unit, verdict, request.error)

        self._await_exit(SlotState.RETIRING, worker, _RETIRE_SECONDS, then=lambda: self._kill(act, request=request))

    def _handle_exit(self, worker: WorkerProcess) -> None:
        worker.note_final_counters()

        def handle_failure() -> None:
            code, suspects = worker.process.exitcode, worker.suspects()
            if code == -getattr(signal, "SIGBUS", 0) != 0 and not self._standby and self._wait_out_io_error(suspects):
                return
            in_every_fork = self._policy.every_fork_crashes(suspects, code)
            request = self._ask_for_fresh(worker, suspects[0], at_start=True) if in_every_fork else None
            what = wording.exited(code, worker.size, is_out_of_memory=worker.has_met_oom_killer())
            self._handle_failure(what, suspects, worker.crash_stack(), request=request)

        self._await_exit(SlotState.EXITING, worker, _EXIT_SECONDS, then=handle_failure)

    def _wait_out_io_error(self, suspects: list[ThreadState]) -> bool:
        """Back off, as after EIO. The last few attempts are restarts, which find the sample and give it up."""
        attempt, limit = self._policy.count_io_error(suspects), self._options.max_attempts
        if attempt >= limit - self._options.max_restarts or not self._options.max_restarts:
            return False
        incident = self._outbox.describe("was killed by SIGBUS", self._policy.unit_at(suspects[0]))
        seconds = RetryPolicy(self._options).delay(OSError(), attempt)
        self._outbox.record("restart", incident.backed_off(attempt, limit, seconds), incident.sample, backoff=seconds)
        self._kill(then=lambda: self._back_off(seconds), incident=incident)
        return True

    def _handle_alarm(self, alarm: Alarm, worker: WorkerProcess, health: HealthCheck) -> None:
        """Ask for the worker's stack, and go on once it is there."""
        policy, thread = self._policy, alarm.thread_state
        # These come first, because asking for the stack may wake the process.
        stopped, at_start = worker.is_stopped(), health.is_stuck_at_start(alarm)
        what, tasks = wording.alarmed(alarm, stopped=stopped), [task.number for task in policy.pending]
        described, dump = self._outbox.describe(what, policy.unit_at(thread)), worker.dump_stack()

        def act() -> None:
            self._enter(SlotState.RUNNING)
            incident = described._replace(stack=dump.text())
            if not (self._drain() and all(map(policy.task, tasks)) and health.still_holds(alarm)):
                if not alarm.stalled:
                    log(incident.with_stack())
                return
            verdict, obstacle = health.judge(alarm, self.can_try_another)
            if verdict is StallVerdict.WAIT:
                log(incident.slow(policy.facts.objection))
                return
            if verdict is StallVerdict.TRY_ANOTHER:
                self._try_another(alarm, incident, worker, at_start=at_start)
                return
            self._outbox.record("stall", incident.stalled(verdict, obstacle), incident.sample)
            if verdict in FAILURES:
                self._kill(then=lambda: self._outbox.fail_epoch(WorkerError(incident.failed(verdict))))
            elif verdict is StallVerdict.KILL:
                in_every_fork = policy.needs_fresh_interpreter(thread, stopped=stopped, stuck_at_start=at_start)
                request = self._ask_for_fresh(worker, thread, at_start=at_start) if in_every_fork else None
                seconds = 0 if stopped else alarm.seconds  # More time is no help against a stop signal.
                self._handle_failure(what, [thread], incident.stack, stalled_for=seconds, request=request)

        self._enter(SlotState.DUMPING_STACK, _Wait(dump.is_complete, act))

    def _try_another(self, alarm: Alarm, incident: wording.Incident, worker: WorkerProcess, *, at_start: bool) -> None:
        facts = self._context.facts

        def report() -> None:
            self._outbox.record("stall", incident.overtaken(), incident.sample)
            self._outbox.record("restart", f"worker {self.id} has been replaced.", incident.sample)

        log(incident.tried())
        worker.set_stopped(True)
        self._stand_by(Slow(worker, self._health, self._policy.pending[-1].number, facts, report))
        blocks_in_every_fork = alarm.condition is Condition.BLOCKED and (at_start or facts.failed_trials > 0)
        if facts.forks and (alarm.condition is Condition.ALONE or blocks_in_every_fork):
            self._stalled_task = alarm.thread_state.task
            self._request_launcher(self._ask_for_fresh(worker, alarm.thread_state, at_start=at_start))

    def _ask_for_fresh(self, worker: WorkerProcess, thread: ThreadState, *, at_start: bool) -> LauncherRequest:
        task = self._policy.task(self._policy.unit_at(thread).task)
        return LauncherRequest(self.id, LauncherProblem.FORKS_STALL, worker.launcher, task, at_start)

    def _handle_failure(
        self,
        what: str,
        suspects: list[ThreadState],
        stack: str = "",
        *,
        stalled_for: float = 0,
        back_off: bool = False,
        request: LauncherRequest | None = None,
    ) -> None:
        """Get the policy's verdict, and act on it once the process is dead. Every restart after a failure comes here.

        `back_off` and `request` say what must come before the next launch, if the work is tried again.
        """
        if self._standby:
            self._kill(then=self._return_to_standby) if self.worker else self._return_to_standby()
            return
        unit, verdict = self._policy.judge_failure(suspects, stalled_for=stalled_for)
        incident = self._outbox.describe(what, unit, stack)

        def act() -> None:
            if verdict is not RestartVerdict.RETRY:
                self._candidate_launcher = None
                self._outbox.give_up(unit, verdict, incident)
                return
            # A stall's stack has been logged already.
            text = incident.retried(
                self._policy.restarts_for(unit), self._options.max_restarts, show_stack=not stalled_for
            )
            self._outbox.record("restart", text, incident.sample)
            if self._policy.restarts_for(unit) == self._options.max_restarts > 1:
                self._succession.doubt_values()
            if request:
                self._stalled_task = unit.task
                self._request_launcher(request)
            elif back_off:
                self._back_off(self._policy.backoff_seconds(unit))

        if self.worker:
            self._kill(then=act, incident=incident)
        else:
            act()

    def _await_exit(self, state: SlotState, worker: WorkerProcess, seconds: float, then: Callable[[], None]) -> None:
        self._enter(state, _Wait(lambda: not worker.process.is_alive() or self._seconds_in_state() >= seconds, then))

    def _kill(
        self,
        then: Callable[[], None] = lambda: None,
        incident: wording.Incident | None = None,
        request: RestartRequest | None = None,
    ) -> None:
        """Every process leaves the slot this way. Once it is dead, its effects decide whether another may follow it."""
        worker = self.worker
        assert worker is not None

        def empty() -> None:
            evidence = worker.status.effects.effects(), worker.status.thread_states()
            writes = worker.writes(is_stream=self._config.is_stream)
            if request:  # It knows better what the work that has failed wrote, but its exit may have flushed that.
                writes = [it for it in writes if (it.task, it.position) != (request.task, request.position)]
                writes += [it._replace(ended_at=time.time_ns()) for it in request.writes]
            self._succession.add_end(writes, has_fetched=worker.has_fetched())
            self._release_worker()
            self._enter(SlotState.EMPTY)
            if obstacle := self._policy.obstacle_to_restart(*evidence):
                text = (incident or wording.Incident(f"worker {self.id} has left", None, "")).cannot_restart(obstacle)
                self._fail_epoch((ReplayError if self._config.is_stream else ResourceError)(text))
            else:
                self._policy.inherit(*evidence)
                then()

        worker.note_final_counters()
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
