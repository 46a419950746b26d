"""Under `concurrency`, samples take turns at the random generators, in the order of a serial run."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from resilient_loader import random_state
from resilient_loader.fetch import ordering
from resilient_loader.fetch.map_style.sample import SampleRun
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.recovery.holdings import Holdings
from resilient_loader.recovery.in_place import Origin
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.recovery.values import RandomGenerator
from resilient_loader.transport.messages import Advice
from resilient_loader.transport.status import IDLE, POSITION, watchdog_paused

OnRead = Callable[[float | None], None]

_STRAY_DRAWS = Advice(
    "stray draws",
    "under concurrency, threads drew random numbers in whatever order they ran, so this run cannot be repeated. "
    "Wrap the random transform in resilient_loader.ordered(), and let hooks and per_worker factories draw "
    "from random.SystemRandom()",
)


class SampleCancelled(BaseException):
    """This sample's batch is no longer wanted. Not an Exception: many datasets catch those and try again for ever."""


class RngTurns:
    """Each sample has a ticket. Its turn comes when all earlier ones are done and its batch is being waited for."""

    def __init__(self, holdings: Holdings, report: Callable[[Advice], None]) -> None:
        self._holdings = holdings
        self.has_stray_draws = False
        self._covered = Places(), Places()  # all of the holdings' places, and those of them that `snapshot` has
        self.expected = self.snapshot()  # as the latest turn has left things
        self._report = report
        self.on_own_draws: Callable[[str], None] = lambda path: None  # for the dataset's own, drawn from out of turn
        self._lock = threading.Lock()
        self._next = self._open_until = 0
        self._done: set[int] = set()
        self._cancelled: set[int] = set()
        self._all_cancelled = False
        self._waiting: dict[int, threading.Event] = {}

    def snapshot(self) -> Snapshot:
        """Of what only the sample with the turn may change: the generators, and all that `ordered` has been given."""
        if (places := self._holdings.view.places) is not self._covered[0]:
            wrapped = self._holdings.walk().branches(lambda node: type(node.obj) is ordering._Ordered)
            addresses = {id(node.obj) for node in wrapped if not node.is_global}
            kept = (it for it in places.all if it.address in addresses and not it.is_only_watched)
            self._covered = places, places.only(dict.fromkeys([*self._holdings.view.generator_paths, *kept]))
        return Snapshot(self._covered[1], random_state.save())

    def wait(self, ticket: int) -> None:
        with self._lock:
            self._waiting[ticket] = woken = threading.Event()
            self._wake()
        woken.wait()
        if self._all_cancelled or ticket in self._cancelled:
            raise SampleCancelled

    def finish(self, ticket: int) -> None:
        with self._lock:
            self._done.add(ticket)
            self._cancelled.discard(ticket)
            while self._next in self._done:
                self._done.remove(self._next)
                self._next += 1
            self._wake()

    def open_until(self, ticket: int) -> None:
        with self._lock:
            self._open_until = ticket
            self._wake()

    def cancel(self, tickets: range) -> None:
        """Those that are not done must not draw: their batch has failed, so a serial run would not reach them."""
        with self._lock:
            self._cancelled.update(ticket for ticket in tickets if ticket >= self._next and ticket not in self._done)
            self._wake()

    def cancel_all(self) -> None:
        with self._lock:
            self._all_cancelled = True
            self._wake()

    def accept_draws(self) -> None:
        """The draws since the latest turn were in order."""
        self.expected = self.snapshot()

    def check_draws(self) -> Snapshot:
        """Warn if a thread has drawn outside its turn. Returns a new `snapshot`."""
        now = self.snapshot()
        assert now.rng and self.expected.rng
        has_own = self.check_own_draws(now if now.places is self.expected.places else None)
        if has_own or not now.rng.has_same_draws(self.expected.rng):
            self.has_stray_draws = True
            self._report(_STRAY_DRAWS)
        self.expected = now
        return now

    def check_own_draws(self, now: Snapshot | None = None) -> bool:
        """Returns whether there are any."""
        drawn = [change.path for change in self.expected.changes(now) if type(change.place) is RandomGenerator]
        for path in drawn:
            self.on_own_draws(path)
        return bool(drawn)

    def _wake(self) -> None:
        cancelled = self._waiting if self._all_cancelled else self._cancelled
        for ticket in [*cancelled, *([self._next] if self._next < self._open_until else [])]:
            if woken := self._waiting.pop(ticket, None):
                woken.set()


class ThreadedRun(SampleRun):
    """The attempts at one sample, among other threads. Only what it does in its turn can be undone.

    `on_read` is told when the latest attempt began, once the sample ends or has only its turn left to wait for.
    """

    def __init__(self, status_row: memoryview, ticket: int, turns: RngTurns, retrier: Retrier, on_read: OnRead) -> None:
        self._ticket, self._turns, self._hook_lock, self._on_read = ticket, turns, retrier.hook_lock, on_read
        super().__init__(
            status_row, Origin(alone=partial(self._hook_lock.exclusive, status_row)), _none, retrier.effects
        )
        self._before: Snapshot | None = None  # from the start of its turn
        self.requests = 0  # that it has sent while too few others could
        ordering.current.take_turn = self._take_turn

    @property
    def has_turn(self) -> bool:
        return self._before is not None

    def read(self, source: Any, index: Any) -> Any:
        with self._hook_lock.shared(self.status_row):
            if self._before is not None:
                self._before.restore()
            self.began = time.monotonic()
            return source[index]

    def begin_another(self) -> None:
        """As without threads, a lost sample keeps only what it has drawn from the dataset's own generators."""
        if self._before is not None and self._before.rng is not None:
            random_state.rewind(self._before.rng)
            self._before.undo(change for change in self._before.changes() if change.place.is_edited)
            self._turns.accept_draws()
            self._before = self._turns.expected

    def finish(self) -> None:
        if self.has_turn:
            self._turns.accept_draws()
        else:
            self._on_read(self.began)
        self.status_row[POSITION] = IDLE
        self._turns.finish(self._ticket)

    def _take_turn(self) -> None:
        if not self.has_turn:
            self._on_read(self.began)
            with watchdog_paused(self.status_row):
                self._hook_lock.release_shared()  # an earlier sample may have to run the hooks before it can finish
                self._turns.wait(self._ticket)
                self._hook_lock.acquire_shared()
            self._before = self._turns.check_draws()


def _none() -> None:
    return None
