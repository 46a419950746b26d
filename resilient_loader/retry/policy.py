"""When to try again, how long to wait, and when to give up."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

import tenacity

from resilient_loader.errors import annotate
from resilient_loader.options import Options
from resilient_loader.retry.transient import is_expired_token, is_transient, lacks_credentials, retry_after

T = TypeVar("T")

_JITTER = 0.25
_HEARTBEAT_SECONDS = 0.05
_LONGEST_WINDOW = 20  # times `max_backoff`: by default ten minutes, after which NCCL has given up
_jitter_rng = random.SystemRandom()  # not the user's generator, and not alike in forked workers


class Failure(Exception):
    """Carries the user's error past the loader's own handlers."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class GaveUp(Failure):
    """A sample cannot be had. What happens next is for `on_error` to say."""

    def __init__(self, error: BaseException, *, exhausted: bool) -> None:
        super().__init__(error)
        self.exhausted = exhausted


class Fatal(Failure):
    """An error that is raised at once, whatever `on_error` says."""


class Work(Protocol):
    """The steps between two attempts, which the caller provides."""

    def announce(self, error: BaseException, attempt: int, delay: float) -> None: ...

    def renew(self, error: BaseException, attempt: int) -> None: ...

    def heartbeat(self) -> None:
        """Show the watchdog that this is a backoff, and no stall."""


class RetryPolicy:
    """Decides whether an error is retried, after what wait, and how often. It runs on the thread that failed."""

    def __init__(self, options: Options, has_had_credentials: Callable[[], bool] = lambda: False) -> None:
        self._options, self._has_had_credentials = options, has_had_credentials
        wanted = options.retry_on
        if callable(wanted) and not isinstance(wanted, type):
            self._also: Callable[[BaseException], object] = wanted
        else:
            types = (wanted,) if isinstance(wanted, type) else tuple(wanted)
            self._also = lambda error: isinstance(error, types)

    def is_retryable(self, error: BaseException) -> bool:
        if isinstance(error, Failure) or not isinstance(error, Exception):
            return False
        if is_transient(error) or (lacks_credentials(error) and self._has_had_credentials()):
            return True
        try:
            return bool(self._also(error))
        except Exception as broken:
            annotate(broken, "Raised by the retry_on predicate.")
            raise Fatal(broken) from None

    def recover(
        self,
        first: Exception,
        attempt: Callable[[], T],
        work: Work,
        progress: Callable[[], int] = lambda: 0,
        earlier: int = 0,
        deadline: Callable[[BaseException], float] = lambda error: math.inf,
    ) -> T:
        """Call `attempt` until it succeeds. Its first try, made outside because tenacity costs 20 µs, raised `first`.

        The attempts count on from the `earlier` ones of other workers, and start anew whenever `progress` grows.
        `deadline` is given each error, and says by when the next attempt must begin, by `time.monotonic`.
        """
        if isinstance(first, Failure):
            raise first
        if not self.is_retryable(first):  # here, so that tenacity's frames stay out of its traceback
            raise GaveUp(first, exhausted=False) from None
        latest: BaseException = first
        tries, reached, tokens_expired = earlier, progress(), 0
        is_first, seconds_left = True, math.inf

        def next_try() -> T:
            nonlocal tries, is_first
            tries += 1
            if is_first:
                is_first = False
                raise first
            work.renew(latest, tries)
            return attempt()

        def note_failure(state: tenacity.RetryCallState) -> None:
            nonlocal latest, tries, reached, tokens_expired, seconds_left
            assert state.outcome is not None
            latest = state.outcome.exception() or latest
            seconds_left = deadline(latest) - time.monotonic()
            tokens_expired += is_expired_token(latest)
            if progress() > reached:
                tries, reached, tokens_expired = 1, progress(), int(is_expired_token(latest))

        def give_up(state: tenacity.RetryCallState) -> T:
            annotate(latest, f"Gave up after {tries} attempt{'s' * (tries > 1)}.")
            raise GaveUp(latest, exhausted=True)

        def back_off(seconds: float) -> None:
            work.announce(latest, tries, seconds)
            until = time.monotonic() + seconds
            while (left := until - time.monotonic()) > 0:
                work.heartbeat()
                time.sleep(min(left, _HEARTBEAT_SECONDS))
            work.heartbeat()

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self.is_retryable),
            after=note_failure,
            stop=lambda state: tries >= self._options.max_attempts or tokens_expired > 1 or seconds_left <= 0,
            wait=lambda state: min(self.delay(latest, tries), seconds_left),
            sleep=back_off,
            retry_error_callback=give_up,
        )
        try:
            return retrying(next_try)
        except Failure:
            raise
        except Exception as error:
            raise GaveUp(error, exhausted=False) from None

    def delay(self, error: BaseException, failures: int) -> float:
        cap = self._options.max_backoff
        doubled = min(self._options.backoff * 2.0 ** min(failures - 1, 100), cap)
        window = retry_after(error) or 0
        return max(doubled * (1 - _JITTER * _jitter_rng.random()), window if window <= _LONGEST_WINDOW * cap else cap)
