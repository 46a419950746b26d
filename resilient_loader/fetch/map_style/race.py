"""Under `hedge`, two tries at one sample race each other, and only one of them leaves a trace.

A try wins as soon as it does what must be done only once: it answers, takes its turn under `ordered`, or changes
something outside the process. The other has then lost. A thread cannot be cancelled, so the winner takes it off the
status page and out of the hook lock, and `LostRace` ends it at its next step. A try that fails gives way to its rival.

So does one that may have met a file which is being written for its rival, by a helper thread or by C code. The rival
cannot be stopped there, so the try that ends last wins, as if there had been no hedge.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from resilient_loader.fetch.map_style.rng_turns import OnRead, RngTurns, SampleCancelled, ThreadedRun
from resilient_loader.fetch.map_style.sharing import Written
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.recovery.effects.steps import Step
from resilient_loader.retry.transient import is_throttling
from resilient_loader.transport.status import IDLE, POSITION, watchdog_paused

_FILE_TIME_SLACK = 0.05  # seconds by which a file's time may lag behind the clock
_FREE_REFUSALS, _PAUSE = 8, 0.5  # after so many, a loser waits so many seconds for each


class LostRace(SampleCancelled):
    """The sample is another try's."""


class Race:
    """The tries at one sample. `on_settled` is called once, with the race and the winner."""

    def __init__(self, on_settled: Callable[[Race, RacingRun], None], written: Callable[[], Written]) -> None:
        self._written, self._written_before = written, written()
        self._on_settled, self._lock = on_settled, threading.RLock()
        self._runs: list[RacingRun] = []
        self.winner: RacingRun | None = None
        self.is_contested = False
        self.began = time.monotonic()

    @property
    def has_seen_writes(self) -> bool:
        return self._written().exceeds(self._written_before)

    def enter(self, run: RacingRun) -> None:
        with self._lock:
            run.has_lost = self.winner is not None
            if not run.has_lost:
                self._runs.append(run)

    def claim(self, run: RacingRun) -> None:
        """Win, or raise `LostRace`."""
        with self._lock:
            if run.has_lost:
                raise LostRace
            if self.winner is None:
                self.winner = run
                for rival in self._runs:
                    if rival is not run:
                        rival.abandon()
                self._runs.clear()
                self._on_settled(self, run)

    def give_way(self, run: RacingRun) -> None:
        """Raise `LostRace` if another try is under way or has won, and win otherwise."""
        with self._lock:
            if run in self._runs and len(self._runs) > 1:
                self._runs.remove(run)
                run.abandon()
            self.claim(run)


class RacingRun(ThreadedRun):
    """One try. Once it has won, it is retried and replaced like any other run."""

    def __init__(
        self, status_row: memoryview, ticket: int, turns: RngTurns, retrier: Retrier, on_read: OnRead, race: Race
    ) -> None:
        super().__init__(status_row, ticket, turns, retrier, on_read)
        self.thread, self.has_lost, self.has_failed = threading.get_ident(), False, False
        self._retrier, self._race, self._is_second = retrier, race, race.is_contested
        self._refusals = 0
        race.enter(self)

    def read(self, source: Any, index: Any) -> Any:
        if self._race.winner is self:
            return super().read(source, index)
        try:
            with watchdog_paused(self.status_row):
                self._hook_lock.acquire_shared(overtake=self._is_second)
            if self.has_lost:
                raise LostRace
            self.began = time.monotonic()
            sample = source[index]
        except BaseException as error:
            self.has_failed = True
            if is_throttling(error):
                self._retrier.note_throttling(self.began)
            self._race.give_way(self)
            raise
        finally:
            self._hook_lock.release_shared()
        self._win()
        return sample

    def settle(self) -> bool:
        """After its last step: whether its outcome is the sample's."""
        try:
            self._race.claim(self)
        except LostRace:
            self.abandon()  # It may have marked its row as busy since.
        return not self.has_lost

    def abandon(self) -> None:
        """On any thread."""
        self.has_lost = True
        self.status_row[POSITION] = IDLE
        self._hook_lock.release_shared(self.thread)

    def on_step(self, step: Step, detail: Any) -> None:
        if self._race.winner is self:
            return
        if self.has_lost:
            if step is not Step.READ:  # It may read, as an import does, on its way out.
                self._refuse()
        elif step is Step.WRITE or (step is Step.REQUEST and detail not in ("GET", "HEAD")):
            self._win()
        elif step is Step.READ and self._race.is_contested and _changed_since(detail, self._race.began):
            self._race.give_way(self)

    def _win(self) -> None:
        """Or raise `LostRace`."""
        if self.has_lost:
            self._refuse()
        if self._race.is_contested and self._race.has_seen_writes:
            self._race.give_way(self)
        self._race.claim(self)

    def _refuse(self) -> NoReturn:
        """A dataset that tries again after a bare `except:` would otherwise take a core, and the GIL, for ever."""
        self._refusals += 1
        if self._refusals > _FREE_REFUSALS:
            time.sleep(_PAUSE)
        raise LostRace

    def _take_turn(self) -> None:
        self._win()
        super()._take_turn()


def _changed_since(path: Any, moment: float) -> bool:
    try:
        return time.time() - os.stat(path).st_ctime <= time.monotonic() - moment + _FILE_TIME_SLACK
    except (OSError, ValueError):
        return False
