"""Under `hedge`, two tries at one sample race each other, and only one of them leaves a trace.

A try wins as soon as it does what must be done only once: it answers, takes its turn under `ordered`, or changes
something outside the process. The other has then lost. A thread cannot be cancelled, so the winner takes it off the
status page and out of the hook lock, and `LostRace` ends it at its next step. A try that fails gives way to its rival.

So does one that may have met a file which is being written for its rival, by a helper thread or by C code. The rival
cannot be stopped there, so the try that ends last wins, as if there had been no hedge.
"""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from resilient_loader.compat.cpython import package_of, stack_of
from resilient_loader.fetch.map_style import steps
from resilient_loader.fetch.map_style.rng_turns import OnRead, RngTurns, SampleCancelled, ThreadedRun
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.retry.transient import is_throttling
from resilient_loader.transport.status import IDLE, POSITION, watchdog_paused

_HTTP_CLIENTS = {"http", "urllib3", "httpcore", "httpcore2", "aiohttp", "aiohappyeyeballs"}
_FILE_TIME_SLACK = 0.05  # seconds by which a file's time may lag behind the clock
_FREE_REFUSALS, _PAUSE = 8, 0.5  # after so many, a loser waits so many seconds for each


class LostRace(SampleCancelled):
    """The sample is another try's."""


class Race:
    """The tries at one sample. `on_settled` is called once, with the race and the winner."""

    def __init__(self, on_settled: Callable[[Race, RacingRun], None]) -> None:
        self._on_settled, self._lock = on_settled, threading.RLock()
        self._runs: list[RacingRun] = []
        self.winner: RacingRun | None = None
        self.is_contested = False
        self.began = time.monotonic()
        self.created: dict[str, RacingRun] = {}  # the empty files and folders that a try has made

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
        self._refusals, self.gave_kept_dict = 0, False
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
        new: dict[Any, Any] = {}  # A dict that nothing else holds has as many references as this one.
        self.gave_kept_dict = isinstance(sample, dict) and sys.getrefcount(sample) > sys.getrefcount(new)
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

    def on_step(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "socket.connect":
            self._note_connection(args[0])
        if self._race.winner is self:
            return
        path = "" if event == steps.REQUEST else _path_in(args)
        creator = self._race.created.get(path) or self._race.created.get(os.path.dirname(path))
        if event in steps.REMOVALS and creator is self:
            return
        if self.has_lost:
            if event not in steps.READS or _writes(event, args):  # It may read, as an import does, on its way out.
                self._refuse()
        elif _creates_empty(event, args):
            if not os.path.lexists(path):
                self._race.created[path] = self
                if self._race.is_contested:
                    self._win()
        elif creator not in (None, self):  # It would take its rival's unfinished file for whole.
            self._race.give_way(self)
        elif _writes(event, args):
            self._win()
        elif event == "open" and self._may_give_way and _changed_since(path, self._race.began):
            self._race.give_way(self)

    @property
    def _may_give_way(self) -> bool:
        return self._race.is_contested and self not in self._race.created.values()

    def _win(self) -> None:
        """Or raise `LostRace`."""
        if self.has_lost:
            self._refuse()
        if self._may_give_way and steps.helper_wrote_since(self._race.began):
            self._race.give_way(self)
        self._race.claim(self)

    def _refuse(self) -> NoReturn:
        """A dataset that tries again after a bare `except:` would otherwise take a core, and the GIL, for ever."""
        self._refusals += 1
        if self._refusals > _FREE_REFUSALS:
            time.sleep(_PAUSE)
        raise LostRace

    def _note_connection(self, connection: socket.socket) -> None:
        packages = map(package_of, stack_of(sys._getframe()))
        if connection.type == socket.SOCK_STREAM and _HTTP_CLIENTS.isdisjoint(packages):
            self._retrier.thread_safety.unrepeatable = "a connection that is not an HTTP client's"
            if self._race.is_contested:
                self._race.claim(self)

    def _take_turn(self) -> None:
        self._win()
        super()._take_turn()


def _path_in(args: tuple[Any, ...]) -> str:
    return os.path.abspath(os.fsdecode(args[0])) if isinstance(args[0], str | bytes | os.PathLike) else ""


def _changed_since(path: str, moment: float) -> bool:
    try:
        return time.time() - os.stat(path).st_ctime <= time.monotonic() - moment + _FILE_TIME_SLACK
    except (OSError, ValueError):
        return False


def _creates_empty(event: str, args: tuple[Any, ...]) -> bool:
    """Whether it makes a folder or a marker, and changes nothing if that exists."""
    return event == "os.mkdir" or (event == "open" and args[1] is None and bool(args[2] & os.O_EXCL))


def _writes(event: str, args: tuple[Any, ...]) -> bool:
    if event == steps.REQUEST:
        return args[0] not in ("GET", "HEAD")
    return steps.opens_for_writing(event, args) or event in steps.CHANGES or event in steps.REMOVALS
