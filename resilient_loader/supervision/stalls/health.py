"""Carry out the watching of one worker: the watchdog, the request timer and backups."""

from __future__ import annotations

import time
from collections.abc import Callable

from resilient_loader.fetch.config import FetchConfig
from resilient_loader.recovery.ladder import Finding
from resilient_loader.supervision.launchers import TemplateGone
from resilient_loader.supervision.restart_policy import RestartPolicy
from resilient_loader.supervision.stalls.backup import Backup
from resilient_loader.supervision.stalls.backup_policy import BackupPolicy
from resilient_loader.supervision.stalls.policy import StallVerdict, allows_backup, judge_alarm
from resilient_loader.supervision.stalls.watchdog import LONGEST_TICK, Alarm, Watchdog
from resilient_loader.supervision.worker_process import WorkerProcess
from resilient_loader.transport.messages import WorkerInit
from resilient_loader.transport.status import IS_POLLING
from resilient_loader.transport.trials import Trial, Way


class HealthCheck:
    """Tells a slot when its worker needs attention. It runs on the supervisor's thread, and no method waits.

    `launch` starts another process like the worker, and `discard` takes one that is to be killed.
    """

    def __init__(
        self,
        worker: WorkerProcess,
        init: WorkerInit,
        config: FetchConfig,
        policy: RestartPolicy,
        launch: Callable[[], WorkerProcess],
        discard: Callable[[WorkerProcess], None],
    ) -> None:
        self._worker, self._init, self._config, self._policy = worker, init, config, policy
        self._launch, self._discard = launch, discard
        limit, auto = config.options.stall_seconds or 0, config.options.watchdog_timeout == "auto"
        self._watchdog = Watchdog(
            limit,
            worker,
            patient=auto,
            sees_deadlocks=config.for_comparison,
            boot_seconds=worker.boot_seconds,
        )
        self._backups = BackupPolicy(limit) if auto and not config.is_stream else None
        self._backup: Backup | None = None
        self._is_auto, self._launched_at = auto, time.monotonic()

    def check(self, elapsed: float) -> Alarm | None:
        worker, policy = self._worker, self._policy
        threads = worker.status.thread_states()
        alarm = self._watchdog.tick(elapsed, threads, has_work=bool(policy.pending), earlier_stalls=policy.stalls_at)
        if self._backups is None:
            return alarm
        if suspect := self._backups.choose(threads, alarm):
            self._start_backup(suspect)
        elif self._backup and self._backups.is_needless(threads):
            self.close()
        return alarm or self._proof(elapsed)

    def note_first_result(self) -> None:
        if not self._init.is_replacement:
            facts = self._policy.facts
            facts.start_seconds = max(facts.start_seconds or 0, time.monotonic() - self._launched_at)

    def still_holds(self, alarm: Alarm) -> bool:
        return self._worker.status.thread_states()[alarm.row] == alarm.thread_state

    def judge(self, alarm: Alarm) -> tuple[StallVerdict, tuple[Finding, str] | None]:
        """The verdict, and the effect that stands in the way of a restart, if one does."""
        worker, status = self._worker, self._worker.status
        obstacle = self._policy.obstacle_to_restart(status.effects.effects(), status.thread_states())
        is_starting = self._init.is_replacement and worker.is_at_start(is_stream=self._config.is_stream)
        return judge_alarm(alarm, self._policy, obstacle, auto=self._is_auto, is_starting=is_starting), obstacle

    def is_stuck_at_start(self, alarm: Alarm) -> bool:
        """Whether the worker hangs at its start, as a fork does that has inherited a held lock.

        Ask before the stack is dumped, because that wakes the process.
        """
        worker = self._worker
        return worker.is_at_start() and (worker.waits_on_lock() or (self._is_auto and not alarm.overtaken))

    def close(self) -> None:
        """Drop the backup, if there is one."""
        backup, self._backup = self._backup, None
        if backup:
            self._discard(backup.process)
        if self._backups:
            self._backups.suspect = None

    def _start_backup(self, suspect: Alarm) -> None:
        status, policy = self._worker.status, self._policy
        effects = policy.undelivered(status.effects.effects(), status.thread_states())
        if not allows_backup(policy.facts, effects, is_polling=bool(status.header[IS_POLLING])):
            self.close()
            return
        init = self._init._replace(
            state=policy.worker_state, is_replacement=True, effects=(), trial=Trial(Way.UNCHECKED)
        )
        try:
            process = self._launch()
        except (OSError, EOFError, TemplateGone):
            self.close()
        else:
            self._backup = Backup(process, init, policy.pending, suspect.thread_state, batched=self._config.batched)

    def _proof(self, elapsed: float) -> Alarm | None:
        if not (self._backup and self._backups and self._backups.suspect):
            return None
        if not self._backup.has_passed():
            return None
        if (alarm := self._backups.proof(min(elapsed, LONGEST_TICK), self._watchdog.clocks)) is None:
            return None
        self.close()
        return alarm
