"""Carry out the watching of one worker."""

from __future__ import annotations

import time
from collections.abc import Callable

from resilient_loader.fetch.config import FetchConfig
from resilient_loader.recovery.ladder import Finding
from resilient_loader.supervision.restart_policy import RestartPolicy
from resilient_loader.supervision.stalls.condition import Condition
from resilient_loader.supervision.stalls.policy import StallVerdict, judge_alarm
from resilient_loader.supervision.stalls.watchdog import Alarm, Watchdog
from resilient_loader.supervision.worker_process import WorkerProcess
from resilient_loader.transport.status import BOOT, IDLE

_TRIAL_PATIENCE = 1 / 6  # of the watchdog's limit


class HealthCheck:
    """Tells a slot when its worker needs attention. It runs on the supervisor's thread, and no method waits."""

    def __init__(
        self, worker: WorkerProcess, config: FetchConfig, policy: RestartPolicy, *, is_replacement: bool
    ) -> None:
        self._worker, self._config, self._policy, self._is_replacement = worker, config, policy, is_replacement
        self._limit, self._is_auto = config.options.stall_seconds or 0, config.options.watchdog_timeout == "auto"
        self._watchdog = Watchdog(
            self._limit,
            worker,
            patient=self._is_auto,
            sees_deadlocks=config.for_comparison,
            boot_seconds=worker.boot_seconds,
        )
        self._launched_at = time.monotonic()

    def check(self, elapsed: float) -> Alarm | None:
        threads, policy = self._worker.status.thread_states(), self._policy
        return self._watchdog.tick(elapsed, threads, has_work=bool(policy.pending), earlier_stalls=policy.stalls_at)

    def does_no_better(self) -> bool:
        """For a worker that is being tried: whether one of its calls has taken too long."""
        facts, threads = self._policy.facts, self._worker.status.thread_states()
        patience = _TRIAL_PATIENCE * self._limit * 2**facts.failed_trials + 2 * (facts.start_seconds or 0)
        clocks = zip(threads, self._watchdog.clocks, strict=False)
        return any(seconds > patience for thread, seconds in clocks if thread.position not in (IDLE, BOOT))

    def note_first_result(self) -> None:
        if not self._is_replacement:
            facts = self._policy.facts
            facts.start_seconds = max(facts.start_seconds or 0, time.monotonic() - self._launched_at)

    def still_holds(self, alarm: Alarm) -> bool:
        return self._worker.status.thread_states()[alarm.row] == alarm.thread_state

    def judge(self, alarm: Alarm, can_be_tried: Callable[[], bool]) -> tuple[StallVerdict, tuple[Finding, str] | None]:
        """The verdict, and the effect that stands in the way of a restart, if one does."""
        worker, status, limit = self._worker, self._worker.status, self._limit if self._is_auto else None
        obstacle = self._policy.obstacle_to_restart(status.effects.effects(), status.thread_states())
        is_starting = self._is_replacement and worker.is_at_start(is_stream=self._config.is_stream)
        verdict = judge_alarm(alarm, self._policy, obstacle, limit, is_starting=is_starting, can_be_tried=can_be_tried)
        return verdict, obstacle

    def is_stuck_at_start(self, alarm: Alarm) -> bool:
        """Whether the worker hangs at its start, as a fork does that has inherited a held lock.

        Ask before the stack is dumped, because that may wake the process.
        """
        on_a_lock = alarm.condition in (Condition.ALONE, Condition.DEADLOCKED)
        return self._worker.is_at_start() and (on_a_lock or self._worker.waits_on_lock())
