"""How many samples are in flight: one at first, and then the number that `concurrency` gives or finds."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from resilient_loader.compat import linux
from resilient_loader.compat.cpython import stack_of
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.map_style.dataset_changes import Damage, Hazard
from resilient_loader.fetch.map_style.sharing import SharingWatch
from resilient_loader.fetch.map_style.thread_pool import FetchThreadPool
from resilient_loader.fetch.map_style.tuning import ConcurrencyTuner
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.recovery.dataset_state import SeenOfSamples
from resilient_loader.recovery.effects.steps import Step
from resilient_loader.recovery.effects.tracker import NeedsNewWorker
from resilient_loader.recovery.ladder import Finding
from resilient_loader.resources.thread_safety import stays_at_one
from resilient_loader.retry.policy import Fatal
from resilient_loader.transport.messages import Advice

_PATIENCE = 0.25  # seconds for which the first sample stays alone, at a time, if it is computing
_MOST_PATIENCE = 2.0
_SLOW = 0.001  # seconds
_COMPUTING = 0.1  # of the process's time


class Pacer:
    """Sets the pool's limit. The thread that waits for the samples calls `adjust`, and `wake` asks it to.

    The first sample runs alone until it sends a request, ends, or is seen to wait. By then it has built the clients
    that the dataset builds on first use, which every thread would otherwise build too.

    Under "auto", there are no threads while `is_serial`: the samples run as without `concurrency`, and are timed.
    Before there are threads, `watch` probes a few samples, and so it does under `hedge`.
    """

    def __init__(
        self,
        config: FetchConfig,
        pool: FetchThreadPool,
        retrier: Retrier,
        seen: SeenOfSamples,
        wake: Callable[[], None],
    ) -> None:
        self._pool, self._retrier, self._seen, self._wake = pool, retrier, seen, wake
        self._most, self._lock = config.options.max_concurrency, threading.RLock()
        is_auto = config.options.concurrency == "auto"
        self._tuner = ConcurrencyTuner(config.found_concurrency, self._most, time.monotonic()) if is_auto else None
        self._limit = 0
        self._alone_since: float | None = None
        self._may_join = False
        self._looked = 0.0, 0.0  # at the first sample: the time, and the time computed
        self._serial_start: tuple[float, float | None] = 0.0, None
        self._was_slow = self._has_warned = False
        self._is_first_alone = True
        can_share, self.watch = self._threads_can_share(), SharingWatch(retrier, in_worker=config.in_worker)
        self.is_serial = not can_share or self.level == 1 or self.watch.probes_left > 0
        if not self.is_serial:
            pool.grow_to(self.level)  # A thread starts far sooner while no other is at work.
            self._set_limit(1)

    @property
    def _is_refused(self) -> bool:
        return self._tuner is not None and self._seen.has_refused_threads

    @property
    def is_probing(self) -> bool:
        return self.watch.probes_left > 0 and self.level > 1

    @property
    def level(self) -> int:
        return 1 if self._is_refused else self._tuner.level if self._tuner else self._most

    @property
    def found_level(self) -> int:
        """The number that "auto" has come to, or 0 for a given one."""
        return self.level if self._tuner else 0

    def adjust(self) -> float | None:
        """Returns the seconds after which to call it again, if there is such a time."""
        if self._is_first_alone:
            if not self._may_join and (seconds := self._patience_left()):
                return seconds
            if not self._threads_can_share() and not self._tuner:
                return _PATIENCE
            self._is_first_alone = False
        if self._limit != self.level:
            self._set_limit(self.level)
        return None

    def can_trust(self, status_row: memoryview, *, has_opened: bool) -> bool:
        """Before a batch from the threads, or its error, is delivered. If False, it must be fetched again, alone."""
        safety = self._retrier.thread_safety
        try:
            if not self._is_refused:
                safety.check_changes(has_opened=has_opened)
        except ValueError:
            # A sample in flight may hold a file of its own, as a cache of lazy images does.
            with self._retrier.hook_lock.exclusive(status_row):
                is_in_time = safety.sees_new_handle(has_opened=has_opened)
                try:
                    safety.check()
                except ValueError as refusal:
                    raise self._way_out(refusal, refusal, is_in_time=is_in_time) from None
        self._is_first_alone = False
        if not (hazard := self.watch.compare()):
            return True
        if self._tuner:
            self._seen.has_refused_threads = self.is_serial = True
        else:
            self._heed(hazard)
        return not self._is_refused

    def check_damage(self, fetch_again: Callable[[], object]) -> None:
        """After `can_trust` has said no, and the threads have left the dataset."""
        hazard = self.watch.compare()
        if hazard and (hazard.damage is Damage.DATASET or (hazard.damage is Damage.COUNTS and self._can_leave())):
            try:  # A handle that has appeared since `can_trust` looked has a better remedy.
                self._retrier.thread_safety.check()
            except ValueError as refusal:
                raise self._way_out(refusal, refusal, is_in_time=True) from None
            message = f'concurrency="auto" has given the dataset threads, but now {hazard.reason}. Use concurrency=1'
            raise self._way_out(ValueError(message), hazard.reason, is_in_time=True)
        if hazard:
            self.watch.undo_changes(fetch_again)
            self._heed(hazard)

    def _heed(self, hazard: Hazard) -> None:
        if self._tuner:
            self._stay_at_one(hazard.reason)
        elif not self._has_warned:
            self._has_warned = True
            message = f"under concurrency={self._most}, the dataset's samples may get mixed up, because {hazard.reason}"
            self._retrier.report(Advice("unsafe threads", f'{message}. "auto" would stay at one sample at a time'))

    def _stay_at_one(self, reason: object) -> None:
        self._seen.has_refused_threads = True
        self._retrier.report(Advice(*stays_at_one(reason)))

    def _can_leave(self) -> bool:
        """Not once samples may have stored what they misread."""
        return self._retrier.can_replace() and not self._retrier.effects.requests.has_side_effects

    def _way_out(self, refusal: ValueError, reason: object, *, is_in_time: bool) -> BaseException:
        """The threads may have damaged the dataset, so only a new worker can go on, and only if no misread is out."""
        if not (self._tuner and is_in_time and self._can_leave()):
            self._seen.has_refused_threads = True
            return Fatal(refusal)
        self._stay_at_one(reason)
        return NeedsNewWorker(refusal, Finding.SHARED_HANDLE, "", self._retrier.effects.stamp())

    def on_step(self, step: Step) -> None:
        """botocore may ask a server for credentials while it builds a client."""
        if self._may_join or step not in (Step.CONNECT, Step.REQUEST):
            return
        if all(frame.f_code.co_name != "create_client" for frame in stack_of(sys._getframe())):
            self._let_others_join()

    def add_sample(self, began: float | None) -> None:
        """On a fetch thread, when a sample is read or waits only for its turn. `began` is None if it has failed."""
        if not self._may_join:
            self._let_others_join()
        if self._tuner and began is not None:
            with self._lock:
                self._tuner.add_sample(began, time.monotonic())
            if self.level != self._limit:
                self._wake()

    def add_throttling(self, began: float, now: float) -> None:
        if self._tuner:
            with self._lock:
                self._tuner.add_throttling(began, now)
                if self.level < self._limit:
                    self._set_limit(self.level)

    def begin_serial(self) -> None:
        """Only a read that follows a slow one is timed: the first sets things up, and timing would slow a quick one."""
        self._serial_start = time.perf_counter(), _computing_seconds() if self._was_slow else None

    def end_serial(self) -> None:
        began, computed = self._serial_start
        seconds = time.perf_counter() - began
        self._was_slow = seconds > _SLOW and not self._is_refused
        if self._tuner and computed is not None:
            self._tuner.add_serial_time(seconds, _computing_seconds() - computed, time.monotonic())

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Around one call into the dataset while `is_serial`. After it, there may be threads."""
        if not self.is_probing:
            self.begin_serial()
            yield
            self.end_serial()
            return
        with self.watch.probe():
            yield
        if not self._threads_can_share():
            return
        if hazard := self.watch.compare():
            self._heed(hazard)
        if self.level > 1 and not self.watch.probes_left:
            self.is_serial = self._is_first_alone = False
            self._may_join = True
            self._set_limit(self.level)

    def _threads_can_share(self) -> bool:
        """Widen the pools. Under "auto", a refusal is no error as long as only one sample has run at a time."""
        try:
            self._retrier.thread_safety.check_changes(has_opened=True)
        except ValueError as refusal:
            if self._tuner:
                self._stay_at_one(refusal)
            elif not self._limit:
                raise
            return False  # For a given number, `can_trust` raises.
        return True

    def _set_limit(self, limit: int) -> None:
        self._pool.grow_to(limit)
        with self._lock:
            self._limit, self._retrier.has_threads = limit, True
            self._pool.set_limit(limit)

    def _let_others_join(self) -> None:
        self._may_join = True
        self._wake()

    def _patience_left(self) -> float:
        now, computed = time.monotonic(), time.process_time()
        if self._alone_since is None:
            self._alone_since, self._looked = now, (now, computed)
        looked_at, computed_then = self._looked
        if now - looked_at < _PATIENCE:
            return looked_at + _PATIENCE - now
        self._looked = now, computed
        is_computing = computed - computed_then > _COMPUTING * (now - looked_at)
        return _PATIENCE if is_computing and now - self._alone_since < _MOST_PATIENCE else 0


def _computing_seconds() -> float:
    """Waiting for a core counts: more threads would not help there."""
    return time.process_time() + linux.seconds_queued()
