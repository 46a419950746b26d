"""When retries should go on in a new worker, and the count of attempts that goes along.

A client that the dataset has built for itself may stay dead after a fault, and no adapter knows how to renew it. A new
worker builds it again. But that worker also fetches the batch again and has lost its caches, so an outage is waited out
where it is. A live client connects anew or gets an answer, and a dead one does neither.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from resilient_loader.retry.transient import failed_to_connect, shows_a_live_client
from resilient_loader.transport.effects import Stamp
from resilient_loader.transport.exceptions import pack_error
from resilient_loader.transport.messages import Attempts
from resilient_loader.transport.status import WHOLE_BATCH

_UNANSWERED_RETRIES = 3  # in a row; on the defaults, the new worker comes after 0.75 s
_UNCLEAR_RETRIES = 6  # in a row, after 6 s: what connects may be another client than the one that fails


class ClientEvidence:
    """What the failures of one piece of work in this process say about its client. No I/O.

    `connects` is the number of connections that the process has begun so far.
    """

    def __init__(self) -> None:
        self._latest: BaseException | None = None
        self._connects = self._retries = self._unanswered = self._unclear = 0
        self._is_outage = False

    def add(self, error: BaseException, connects: int) -> None:
        if self._latest is not None:
            self._retries += 1
            self._unanswered = self._unanswered + 1 if self._is_unanswered(error, connects) else 0
            self._unclear = 0 if shows_a_live_client(error) or failed_to_connect(error) else self._unclear + 1
            self._is_outage = not self._unclear and connects != self._connects
        self._latest, self._connects = error, connects

    def calls_for_new_worker(self, *, is_last_attempt: bool) -> bool:
        """Even an answer may come from a cache, so only one on a new connection keeps the last attempt here."""
        seems_dead = self._unanswered >= _UNANSWERED_RETRIES or self._unclear >= _UNCLEAR_RETRIES
        return seems_dead or (is_last_attempt and self._retries > 0 and not self._is_outage)

    def is_from_a_dead_client(self, error: BaseException, connects: int) -> bool:
        """Whether an error that would end the retries may come from a client that an earlier fault has left dead."""
        was_live = self._latest is None or shows_a_live_client(self._latest)
        return not was_live and self._is_unanswered(error, connects)

    def _is_unanswered(self, error: BaseException, connects: int) -> bool:
        is_remembered = error is self._latest
        return is_remembered or (connects == self._connects and not shows_a_live_client(error))


class AttemptLog:
    """The failures of the work in hand, so that `max_attempts` holds across workers. All threads share one."""

    def __init__(self, inherited: Iterable[Attempts], *, is_stream: bool) -> None:
        self._is_stream = is_stream
        self._entries = {(work.task, work.position): work for work in inherited}
        self._inherited = dict(self._entries)

    def take_inherited(self, stamp: Stamp) -> int:
        """How often earlier workers have failed at this work."""
        work = self._inherited.pop(self._key(stamp), None)
        return work.failures if work else 0

    @property
    def has_inherited(self) -> bool:
        return bool(self._inherited)

    def note(self, stamp: Stamp, failures: int) -> None:
        key = self._key(stamp)
        self._entries[key] = Attempts(*key, failures)

    def give_up(self, stamp: Stamp, error: BaseException) -> None:
        """A replacement must not try this sample again, which could leave its client dead too."""
        task, position = self._key(stamp)
        if position >= 0:
            with contextlib.suppress(Exception):  # If the error cannot be sent, the count still holds.
                self._entries[task, position] = Attempts(task, position, 0, pack_error(error))

    def forget_up_to(self, task: int) -> None:
        if self._entries:
            for key in [key for key in list(self._entries) if key[0] <= task]:
                del self._entries[key]
                self._inherited.pop(key, None)

    def to_carry(self) -> tuple[Attempts, ...]:
        return tuple(self._entries.copy().values())

    def _key(self, stamp: Stamp) -> Stamp:
        """A stream counts by the batch, because a replay may fail at an earlier sample."""
        return (stamp[0], WHOLE_BATCH) if self._is_stream else stamp
