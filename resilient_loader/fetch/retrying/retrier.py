"""Carry out a retry: report it, wait, renew the clients, run the hooks, ask whether it is safe, and try again."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from resilient_loader import random_state
from resilient_loader.checksum import Checksums
from resilient_loader.downloads.mender import Mender
from resilient_loader.errors import ReplayError, annotate, describe
from resilient_loader.fetch.batch import WorkLabel
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.retrying.attempts import AttemptLog, ClientEvidence
from resilient_loader.fetch.retrying.hook_lock import HookLock
from resilient_loader.fetch.retrying.mending import retry_report
from resilient_loader.recovery import ladder
from resilient_loader.recovery.dataset_state import DatasetState
from resilient_loader.recovery.effects.tracker import EffectTracker, NeedsNewWorker
from resilient_loader.recovery.in_place import Origin, Redo, Surroundings
from resilient_loader.recovery.ladder import Finding, Step
from resilient_loader.resources.adapters import reopening
from resilient_loader.resources.credentials import holds_credentials, resolve_anew
from resilient_loader.resources.manager import ResourceManager, meets_other_processes
from resilient_loader.resources.thread_safety import ThreadSafety
from resilient_loader.retry.policy import Failure, Fatal, GaveUp, RetryPolicy
from resilient_loader.retry.transient import (
    ended_its_connection,
    forget_failures,
    is_expired_token,
    is_throttling,
    lacks_descriptors,
    shows_a_live_client,
)
from resilient_loader.transport.effects import Stamp
from resilient_loader.transport.messages import Advice, Doubt, Report
from resilient_loader.transport.status import BEATS, watchdog_paused

T = TypeVar("T")
Hook = Callable[[], object]

_OWN_FAILURES = 8
_POOL_RENEWAL_INTERVAL = 5.0  # seconds; under concurrency, new pools cost every thread a handshake


class Retrier:
    """Retries any piece of work, as `RetryPolicy` says. All the threads that fetch in one process share one."""

    def __init__(
        self,
        config: FetchConfig,
        resources: ResourceManager,
        effects: EffectTracker,
        mender: Mender,
        dataset_state: DatasetState,
        report: Callable[[Report], None],
        attempts: AttemptLog,
    ) -> None:
        self.options = options = replace(config.options, retry_on=resources.user_objects["retry_on"])
        self.resources, self.effects, self.report, self.attempts = resources, effects, report, attempts
        self.has_fetched = config.has_delivered
        self.is_set_up = False
        self.reported: Collection[Stamp] = ()  # the work whose failures an earlier worker has told of
        self.trusted: set[int] = set()  # the signatures of the errors after which no new worker is asked
        self._doubts: dict[Stamp, int | None] = {}  # the work that has been retried in place, with those signatures
        self._config, self._dataset_state, self._has_given_up = config, dataset_state, False
        holdings = dataset_state.holdings
        self.policy = RetryPolicy(options, self._has_had_credentials)
        self.mender, mender.policy = mender, self.policy
        self.surroundings = Surroundings(holdings, effects, self.policy.is_retryable, self.can_replace, options.verify)
        self.hook_lock = HookLock()
        self.thread_safety = ThreadSafety(resources.user_objects, config.num_threads - 1, resources.warn)
        self.has_threads = False  # whether other threads may be in the dataset
        self.on_throttling: Sequence[Callable[[float, float], None]] = ()  # get the request's start, and the time now
        self.around_hooks: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self.closed = False
        self._renewing = threading.Lock()
        self._renewed_at = self._pools_renewed_at = -_POOL_RENEWAL_INTERVAL

    def redo(self, origin: Origin, checksums: Callable[[Any], Checksums] | None) -> Redo[Any]:
        return Redo(self.surroundings, origin, checksums)

    def retry(
        self,
        error: Exception,
        work: Callable[[], T],
        redo: Redo[T],
        label: Callable[[], WorkLabel],
        status_row: memoryview,
        began: float | None = None,
        *,
        progress: Callable[[], int] = lambda: 0,
        may_be_lost: bool = True,
    ) -> T:
        """The result of `work`, whose first try raised `error`. Raises `GaveUp`, `Fatal` or `NeedsNewWorker`.

        Args:
            began: When the failed try began, if other threads fetch too.
            progress: The count of attempts starts anew whenever this grows.
            may_be_lost: Whether `on_error` applies to it.
        """
        earlier = self.attempts.take_inherited(stamp := self.effects.stamp())
        spent = self.mender.take_failures()
        steps = _RetriedWork(self, redo, label, status_row, began, earlier)
        try:
            if lacks_descriptors(error) and not earlier and self.can_replace():
                self.attempts.note(stamp, 1)
                raise NeedsNewWorker(error, Finding.DEAD_CLIENT, "it has run out of descriptors", stamp)
            try:
                result = self.policy.recover(error, lambda: redo.attempt(work), steps, progress, earlier + spent)
            except Failure as failure:
                if isinstance(failure, GaveUp) or isinstance(failure.error, ReplayError):
                    steps.raise_if_connection_was_cut(error)
                if isinstance(failure, GaveUp):
                    self._give_up(failure, steps, has_failed_before=bool(earlier))
                    if may_be_lost and self.options.on_error != "raise":
                        redo.give_up(work)
                raise
        except NeedsNewWorker as need:
            need.writes = [each.writes for each in redo.leftovers]
            raise
        if ladder.step_for(redo.finding, can_replace=self._can_confirm()) is Step.CONFIRM:
            self._doubts[stamp] = redo.signature
        return result

    def take_doubt(self, task: int) -> Doubt | None:
        """After a batch: what a new worker is to confirm, if anything."""
        due = {stamp: self._doubts.pop(stamp) for stamp in list(self._doubts) if stamp[0] <= task}
        signatures = tuple(set(due.values()) - self.trusted)
        return Doubt(signatures, tuple(due)) if signatures else None

    @property
    def has_doubts(self) -> bool:
        return bool(self._doubts)

    def can_replace(self) -> bool:
        """Whether a new worker can be had. It could not take again what this one has taken from a queue or a pipe."""
        has_spares = self._config.in_worker and self.options.max_restarts > 0 and self.is_set_up
        lacks_state = self._dataset_state.error is not None and not self._config.is_stream
        has_taken = self.effects.channels.has_taken() or (self.effects.requests.is_polling and self.options.verify)
        return has_spares and not (self._config.for_comparison or lacks_state or has_taken)

    def _can_confirm(self) -> bool:
        """A second worker beside this one could upset a barrier, or the answers in a pipe."""
        if self._config.is_stream or not (self.options.verify and self.can_replace()):
            return False
        return not (self.effects.channels.channels or meets_other_processes(self.resources.graph().handles))

    def _give_up(self, failure: GaveUp, steps: _RetriedWork, *, has_failed_before: bool) -> None:
        if not failure.exhausted:
            steps.leave_if_client_died(failure.error)
        self._has_given_up = True
        self.mender.take_failures()
        if has_failed_before or steps.failures:
            self.attempts.give_up(self.effects.stamp(), failure.error)
        if self.options.on_error != "raise" or has_failed_before:
            self.effects.ask(failure.error, is_retry=False, can_replace=self.can_replace)

    def note_throttling(self, began: float | None) -> None:
        """A server has asked for fewer requests, in its answer to an attempt that `began` among other threads."""
        if began is not None:
            for listener in self.on_throttling:
                listener(began, time.monotonic())

    def hooks_kept_out(self, status_row: memoryview) -> contextlib.AbstractContextManager[None]:
        """For the thread that gathers the batches. It overtakes, since only it can hedge what a hook waits for."""
        return self.hook_lock.shared(status_row, overtake=True) if self.has_threads else contextlib.nullcontext()

    def run_hooks(self, hooks: list[Hook]) -> None:
        try:
            with reopening():
                for hook in hooks:
                    hook()
        except Exception as error:
            annotate(error, "Raised by reinit_fn or reinit_resources().")
            if self.policy.is_retryable(error):
                raise
            raise Fatal(error) from None

    def renew(self, error: BaseException, status_row: memoryview) -> None:
        graph = self.resources.graph(error)
        self.resources.renew_pools(graph)
        self.resources.rebuild_per_worker_clients(graph, shared=True)
        with random_state.preserved():  # A worker's start-up runs the hooks itself.
            self._run_hooks_exclusively(self.resources.hooks(graph) if self.is_set_up else [], status_row)

    def renew_among_threads(self, error: BaseException, began: float, repeated: bool, status_row: memoryview) -> None:
        """A burst of failures renews once: a call that began before the latest renewal has been served by it."""
        with contextlib.ExitStack() as held:
            with watchdog_paused(status_row):
                held.enter_context(self._renewing)
            graph = self.resources.graph(error)
            due = began > self._renewed_at
            self.resources.rebuild_per_worker_clients(graph, shared=due)
            if not due:
                return
            recently = time.monotonic() - self._pools_renewed_at <= _POOL_RENEWAL_INTERVAL
            if repeated or not (recently or ended_its_connection(error)):
                self.resources.renew_pools(graph)
                self._pools_renewed_at = time.monotonic()
            self._run_hooks_exclusively(self.resources.hooks(graph), status_row)
            self._renewed_at = time.monotonic()

    def _has_had_credentials(self) -> bool:
        """A job that has read a sample has had whatever credentials it needs."""
        _, position = self.effects.stamp()
        follows_a_sample = position > 0 and not self.has_threads and not self._has_given_up
        return self.has_fetched or follows_a_sample or holds_credentials(self.resources.user_objects)

    def _run_hooks_exclusively(self, hooks: list[Hook], status_row: memoryview) -> None:
        if hooks:
            with self.hook_lock.exclusive(status_row), self.around_hooks():
                # A hook may build a client that threads cannot share, or whose pool is too narrow for them.
                self.run_hooks([*hooks, self.thread_safety.check] if self.has_threads else hooks)


@dataclass
class _RetriedWork:
    """The steps that `RetryPolicy` calls between two attempts."""

    retrier: Retrier
    redo: Redo[Any]
    label: Callable[[], WorkLabel]
    status_row: memoryview
    began: float | None
    earlier: int  # failures, in other workers
    failures: int = 0  # of this work so far, in all workers
    evidence: ClientEvidence = field(default_factory=ClientEvidence)

    def announce(self, error: BaseException, attempt: int, delay: float) -> None:
        self.retrier.mender.take_failures()
        if attempt > 1:
            self.raise_if_connection_was_cut(error)
        elif not isinstance(error, OSError) and (note := self.retrier.resources.cut_connection_note(error)):
            # The retry may hang, or fail in a way that no longer shows the cause.
            self.retrier.report(Advice("cut connection", f"{describe(error)}. {note}"))
        if is_throttling(error):
            self.retrier.note_throttling(self.began)
        self.failures = attempt
        self.retrier.attempts.note(self.retrier.effects.stamp(), attempt)
        self.evidence.add(error, self.retrier.effects.connects)
        if self.retrier.effects.stamp() in self.retrier.reported:
            return
        self.retrier.report(retry_report(self.label(), error, attempt, self.retrier.options.max_attempts, delay))

    def renew(self, error: BaseException, attempt: int) -> None:
        if self.evidence.calls_for_new_worker(is_last_attempt=attempt == self.retrier.options.max_attempts):
            self._leave_if_possible(error, "retries in that process keep failing")
        forget_failures(error)
        if is_expired_token(error):
            resolve_anew(self.retrier.resources.graph(error))
        if isinstance(error, OSError) and not shows_a_live_client(error):  # FUSE's errors are those of a connection.
            self.retrier.resources.held_files.reopen_stale()
        if self.began is None:
            self.retrier.renew(error, self.status_row)
        else:
            self.retrier.renew_among_threads(error, self.began, attempt > 2, self.status_row)
            self.began = time.monotonic()
        self.retrier.effects.ask(error, is_retry=True, can_replace=self.retrier.can_replace)
        self.heartbeat()

    def heartbeat(self) -> None:
        if self.retrier.closed:
            raise GaveUp(RuntimeError("the iterator was closed"), exhausted=False)
        self.status_row[BEATS] += 1

    def leave_if_client_died(self, error: BaseException) -> None:
        """Ask for a new worker if an error that is not retried comes from a dead client, which may raise anything."""
        is_retry = 0 < self.failures < self.retrier.options.max_attempts - 1 and not self.retrier.closed
        if is_retry and self.evidence.is_from_a_dead_client(error, self.retrier.effects.connects):
            self.retrier.attempts.note(self.retrier.effects.stamp(), self.failures + 1)
            self._leave_if_possible(error, "a fault may have left one of its clients dead")

    def _leave_if_possible(self, error: BaseException, reason: str) -> None:
        # A new worker would count its failures from the start. But a dead client can look just like that.
        plain = self.redo.plain
        stays = plain and (self.earlier or (not plain.draws_fail and self.failures < _OWN_FAILURES))
        can_replace = self.retrier.can_replace() and not stays
        if ladder.step_for(Finding.DEAD_CLIENT, can_replace=can_replace) is Step.NEW_WORKER:
            raise NeedsNewWorker(error, Finding.DEAD_CLIENT, reason, self.retrier.effects.stamp())

    def raise_if_connection_was_cut(self, error: BaseException) -> None:
        """No retry helps against a connection that isolation has cut and that does not reconnect."""
        if explanation := self.retrier.resources.cut_connections.explain(error):
            explanation.__cause__ = error
            annotate(explanation, f"Raised for {self.label().name}.")
            raise Fatal(explanation) from None
