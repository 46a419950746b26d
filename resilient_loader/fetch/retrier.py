"""Retry a piece of work: tell the main process, wait, renew the clients, run the hooks, try again."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from resilient_loader import random_state
from resilient_loader.errors import ReplayError, annotate, describe, name_index
from resilient_loader.options import Options
from resilient_loader.resources.adapters import reopening
from resilient_loader.resources.manager import ResourceManager
from resilient_loader.resources.thread_safety import ThreadSafety
from resilient_loader.retry.policy import Failure, Fatal, GaveUp, RetryPolicy
from resilient_loader.retry.transient import ended_its_connection
from resilient_loader.transport.batches import pack
from resilient_loader.transport.exceptions import pack_error
from resilient_loader.transport.messages import Advice, Payload, SampleFailure
from resilient_loader.transport.status import BEATS, off_the_clock

T = TypeVar("T")

_POOL_REST = 5.0  # seconds; under concurrency, new pools cost every thread a handshake


@dataclass(frozen=True)
class WorkLabel:
    """What is being retried, for messages."""

    name: str
    index: Any = None

    @classmethod
    def sample(cls, index: Any) -> WorkLabel:
        return cls(name_index(index), index)

    def packed(self) -> Payload:
        try:
            return pack(self.index)
        except Exception:  # without workers, an index need not pickle
            return pack(repr(self.index))


class Gate:
    """Many threads may be in the dataset at once, but a hook, which may close their clients, runs alone."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: set[int] = set()
        self._closed = False

    def enter(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._closed)
            self._inside.add(threading.get_ident())

    def leave(self) -> None:
        with self._changed:
            self._inside.discard(threading.get_ident())
            if self._closed:
                self._changed.notify_all()

    @contextlib.contextmanager
    def inside(self, status_row: memoryview) -> Iterator[None]:
        try:
            with off_the_clock(status_row):
                self.enter()
            yield
        finally:
            self.leave()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._closed)
            self._closed = True
            self._changed.wait_for(lambda: not self._inside)
        try:
            yield
        finally:
            with self._changed:
                self._closed = False
                self._changed.notify_all()


class Retrier:
    """Shared by all the threads that fetch in one process."""

    def __init__(
        self, options: Options, resources: ResourceManager, tell: Callable[[SampleFailure | Advice], None]
    ) -> None:
        self.options, self.resources, self.tell = options, resources, tell
        self.policy = RetryPolicy(options)
        self.gate = Gate()
        self.thread_safety = ThreadSafety(resources.roots, options.concurrency, resources.warn)
        self.closed = False
        self._renewing = threading.Lock()
        self._renewed_at = self._pools_renewed_at = -_POOL_REST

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
        """The result of `attempt`, whose first try raised `error`. Raises `GaveUp` or `Fatal`."""
        work = _Retry(self, label, status_row, began, hooks)
        try:
            return self.policy.recover(error, attempt, work, progress)
        except Failure as failure:
            if isinstance(failure, GaveUp) or isinstance(failure.error, ReplayError):
                work.stop_if_cut(error)
            raise

    def away_from_hooks(self, status_row: memoryview) -> contextlib.AbstractContextManager[None]:
        return self.gate.inside(status_row) if self.options.concurrency > 1 else contextlib.nullcontext()

    def run_hooks(self, hooks: list[Callable[[], object]]) -> None:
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
            self._run_alone(self.resources.hooks(graph) if hooks else [], status_row)

    def _run_alone(self, hooks: list[Callable[[], object]], status_row: memoryview) -> None:
        if hooks:
            with contextlib.ExitStack() as held:
                with off_the_clock(status_row):
                    held.enter_context(self.gate.alone())
                self.run_hooks(hooks if self.options.concurrency == 1 else [*hooks, self.thread_safety.review])

    def renew_among_threads(self, error: BaseException, began: float, repeated: bool, status_row: memoryview) -> None:
        """A burst of failures renews once: a call that began before the latest renewal has been served by it."""
        with contextlib.ExitStack() as held:
            with off_the_clock(status_row):
                held.enter_context(self._renewing)
            graph = self.resources.graph(error)
            due = began > self._renewed_at
            self.resources.rebuild_per_worker_clients(graph, shared=due)
            if not due:
                return
            rested = time.monotonic() - self._pools_renewed_at > _POOL_REST
            if repeated or (rested and not ended_its_connection(error)):
                self.resources.renew_pools(graph)
                self._pools_renewed_at = time.monotonic()
            self._run_alone(self.resources.hooks(graph), status_row)
            self._renewed_at = time.monotonic()


@dataclass
class _Retry:
    retrier: Retrier
    label: Callable[[], WorkLabel]
    status_row: memoryview
    began: float | None  # when the failed call began, if other threads fetch too
    hooks: bool  # false if the attempt runs them itself

    def announce(self, error: BaseException, attempt: int, delay: float) -> None:
        if attempt > 1:
            self.stop_if_cut(error)
        label, limit = self.label(), self.retrier.options.max_attempts
        message = f"{label.name} failed (attempt {attempt} of {limit}), trying again in {delay:.2f} s: "
        self.retrier.tell(SampleFailure(message + describe(error), label.packed(), pack_error(error)))

    def stop_if_cut(self, error: BaseException) -> None:
        if explanation := self.retrier.resources.cut.explain(error):
            explanation.__cause__ = error
            annotate(explanation, f"Raised for {self.label().name}.")
            raise Fatal(explanation) from None

    def renew(self, error: BaseException, attempt: int) -> None:
        if self.began is None:
            self.retrier.renew(error, self.hooks, self.status_row)
        else:
            self.retrier.renew_among_threads(error, self.began, attempt > 2, self.status_row)
            self.began = time.monotonic()
        self.beat()

    def beat(self) -> None:
        if self.retrier.closed:
            raise GaveUp(RuntimeError("the iterator was closed"), exhausted=False)
        self.status_row[BEATS] += 1
