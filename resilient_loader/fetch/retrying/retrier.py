"""Carry out a retry: report it, wait, renew the clients, run the hooks, ask whether it is safe, and try again."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from resilient_loader import random_state
from resilient_loader.errors import ReplayError, annotate, describe
from resilient_loader.fetch.batch import WorkLabel
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.map_style.carry_check import can_fetch_again
from resilient_loader.fetch.retrying.attempts import AttemptLog, ClientEvidence, UncarriedState, carries_over
from resilient_loader.fetch.retrying.hook_lock import HookLock
from resilient_loader.resources.adapters import reopening
from resilient_loader.resources.credentials import holds_credentials
from resilient_loader.resources.effects.files import without_markers
from resilient_loader.resources.effects.safety import Recovery
from resilient_loader.resources.effects.tracker import EffectTracker, NeedsNewWorker
from resilient_loader.resources.manager import ResourceManager
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.resources.thread_safety import ThreadSafety
from resilient_loader.retry.policy import Failure, Fatal, GaveUp, RetryPolicy
from resilient_loader.retry.transient import ended_its_connection, forget_failures, is_throttling
from resilient_loader.transport.effects import Effect
from resilient_loader.transport.exceptions import pack_error
from resilient_loader.transport.messages import Advice, SampleFailure, WorkerState
from resilient_loader.transport.status import BEATS, watchdog_paused

T = TypeVar("T")
Hook = Callable[[], object]

_POOL_RENEWAL_INTERVAL = 5.0  # seconds; under concurrency, new pools cost every thread a handshake


class Retrier:
    """Retries any piece of work, as `RetryPolicy` says. All the threads that fetch in one process share one."""

    def __init__(
        self,
        config: FetchConfig,
        resources: ResourceManager,
        effects: EffectTracker,
        report: Callable[[SampleFailure | Advice], None],
        state: WorkerState,
        attempts: AttemptLog,
    ) -> None:
        self.options = options = replace(config.options, retry_on=resources.user_objects["retry_on"])
        self.resources, self.effects, self.report, self.attempts = resources, effects, report, attempts
        self.latest_state = state  # what a replacement would start from
        self.uncarried: UncarriedState | None = None  # once the worker has been set up
        self.has_fetched = config.has_delivered or (config.in_worker and state.rng is not None)
        self._config, self._has_given_up = config, False
        self.policy = RetryPolicy(
            options, lambda: effects.requests.was_ended(effects.stamp()), self._has_had_credentials
        )
        self.hook_lock = HookLock()
        self.thread_safety = ThreadSafety(resources.user_objects, config.num_threads - 1, resources.warn)
        self.has_threads = False  # whether other threads may be in the dataset
        self.on_throttling: Sequence[Callable[[float, float], None]] = ()  # get the request's start, and the time now
        self.closed = False
        self._renewing = threading.Lock()
        self._renewed_at = self._pools_renewed_at = -_POOL_RENEWAL_INTERVAL

    def retry(
        self,
        error: Exception,
        attempt: Callable[[], T],
        label: Callable[[], WorkLabel],
        status_row: memoryview,
        began: float | None = None,
        *,
        progress: Callable[[], int] = lambda: 0,
        hooks: bool = True,
    ) -> T:
        """The result of `attempt`, whose first try raised `error`. Raises `GaveUp` or `Fatal`.

        Args:
            began: When the failed try began, if other threads fetch too.
            progress: The count of attempts starts anew whenever this grows.
            hooks: False for a worker's start-up, whose `attempt` runs the hooks itself.
        """
        work = _RetriedWork(self, label, status_row, began, hooks)
        earlier = self.attempts.take_inherited(self.effects.stamp())
        try:
            result = self.policy.recover(error, attempt, work, progress, earlier)
        except Failure as failure:
            if isinstance(failure, GaveUp) or isinstance(failure.error, ReplayError):
                work.raise_if_connection_was_cut(error)
            if isinstance(failure, GaveUp):
                if not failure.exhausted:
                    work.leave_if_client_died(failure.error)
                self._has_given_up = True
                if earlier or work.failures:
                    self.attempts.give_up(self.effects.stamp(), failure.error)
                # A permanent error in a retry may come from reading what the first attempt left.
                self.effects.check(work.unfinished_files, error, redone=not failure.exhausted)
                if self.options.on_error != "raise" or earlier:
                    self.effects.check(self.effects.ask(Recovery.SKIP, failure.error), failure.error, redone=False)
            raise
        self.effects.check(work.unfinished_files, error)
        return result

    def note_throttling(self, began: float | None) -> None:
        """A server has asked for fewer requests, in its answer to an attempt that `began` among other threads."""
        if began is not None:
            for listener in self.on_throttling:
                listener(began, time.monotonic())

    def may_repeat(self, error: Exception) -> bool:
        """Whether work that has raised `error` may run again at once, with no renewal and no check afterwards."""
        return self.policy.is_retryable(error) and not self.effects.ask(Recovery.RETRY, error)

    def may_be_replaced(self, error: BaseException) -> bool:
        """Whether a new worker could take over after `error`, and would give the same batches."""
        if not (self._config.in_worker and self.options.max_restarts):
            return False
        graph = self.resources.graph()
        if not (carries_over(self.latest_state, graph, is_stream=self._config.is_stream) and self._may_forget(graph)):
            return False
        return self.effects.allows_restart(error, graph)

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

    def renew(self, error: BaseException, hooks: bool, status_row: memoryview) -> None:
        graph = self.resources.graph(error)
        self.resources.renew_pools(graph)
        self.resources.rebuild_per_worker_clients(graph, shared=True)
        with random_state.preserved():
            self._run_hooks_exclusively(self.resources.hooks(graph) if hooks else [], status_row)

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

    def _may_forget(self, graph: ObjectGraph) -> bool:
        """False if a map-style dataset's samples may depend on those that this worker has fetched."""
        if self._config.is_stream or self.latest_state.saved is not None:
            return True
        return can_fetch_again(graph, self.effects) and not (self.uncarried and self.uncarried.may_decide_samples())

    def _has_had_credentials(self) -> bool:
        """A job that has read a sample has had whatever credentials it needs."""
        _, position = self.effects.stamp()
        follows_a_sample = position > 0 and not self.has_threads and not self._has_given_up
        return self.has_fetched or follows_a_sample or holds_credentials(self.resources.user_objects)

    def _run_hooks_exclusively(self, hooks: list[Hook], status_row: memoryview) -> None:
        if hooks:
            with self.hook_lock.exclusive(status_row):
                # A hook may build a client that threads cannot share, or whose pool is too narrow for them.
                self.run_hooks([*hooks, self.thread_safety.check] if self.has_threads else hooks)


@dataclass
class _RetriedWork:
    """The steps that `RetryPolicy` calls between two attempts."""

    retrier: Retrier
    label: Callable[[], WorkLabel]
    status_row: memoryview
    began: float | None
    hooks: bool
    unfinished_files: list[Effect] = field(default_factory=list)
    failures: int = 0  # of this work so far, in all workers
    evidence: ClientEvidence = field(default_factory=ClientEvidence)

    def announce(self, error: BaseException, attempt: int, delay: float) -> None:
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
        label, limit = self.label(), self.retrier.options.max_attempts
        message = f"{label.name} failed (attempt {attempt} of {limit}), trying again in {delay:.2f} s: "
        self.retrier.report(SampleFailure(message + describe(error), label.packed_index(), pack_error(error)))

    def renew(self, error: BaseException, attempt: int) -> None:
        if self.evidence.calls_for_new_worker(is_last_attempt=attempt == self.retrier.options.max_attempts):
            self._leave_if_possible(error, "retries in that process keep failing")
        forget_failures(error)
        if self.began is None:
            self.retrier.renew(error, self.hooks, self.status_row)
        else:
            self.retrier.renew_among_threads(error, self.began, attempt > 2, self.status_row)
            self.began = time.monotonic()
        self.unfinished_files += self.retrier.effects.ask(Recovery.RETRY, error)
        self.heartbeat()

    def is_given_up(self) -> bool:
        effects = self.retrier.effects
        effects.requests.acknowledge(effects.stamp())
        return effects.requests.is_given_up(effects.stamp())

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
        if self.hooks and not without_markers(self.unfinished_files) and self.retrier.may_be_replaced(error):
            raise NeedsNewWorker(error, reason, self.retrier.effects.stamp(), gave_up=False)

    def raise_if_connection_was_cut(self, error: BaseException) -> None:
        """No retry helps against a connection that isolation has cut and that does not reconnect."""
        if explanation := self.retrier.resources.cut_connections.explain(error):
            explanation.__cause__ = error
            annotate(explanation, f"Raised for {self.label().name}.")
            raise Fatal(explanation) from None
