"""Carry out `hedge`: find the slow samples, ask whether they may run twice, and start their second tries."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from resilient_loader.compat import tcp
from resilient_loader.fetch.batch import WorkLabel
from resilient_loader.fetch.map_style.hedge_policy import HedgePolicy
from resilient_loader.fetch.map_style.race import Race, RacingRun
from resilient_loader.fetch.map_style.sharing import SharingWatch
from resilient_loader.fetch.map_style.thread_pool import FetchThreadPool, Work
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.recovery.effects.calls import PATCHES
from resilient_loader.transport.effects import Stamp
from resilient_loader.transport.messages import Advice, SampleFailure

_SILENCE_SECONDS = 5.0  # after which a loser's request is ended


class Candidate(NamedTuple):
    """A sample on its first try."""

    run: RacingRun
    stamp: Stamp
    label: Callable[[], WorkLabel]
    second_try: Work


class Hedger:
    """The fetch threads `follow` their samples, and the thread that waits for them calls `hedge_slow_samples`."""

    def __init__(self, pool: FetchThreadPool, retrier: Retrier, watch: SharingWatch) -> None:
        self._pool, self._retrier, self._watch, self._policy = pool, retrier, watch, HedgePolicy()
        self._lock = threading.RLock()
        self._candidates: dict[Race, Candidate] = {}  # oldest first
        self._runs: set[RacingRun] = set()  # all that have a thread
        self._looked_at_losers = time.monotonic()

    @property
    def slow_after(self) -> float:
        return self._policy.slow_after

    def new_race(self) -> Race:
        return Race(self._on_settled, self._watch.written)

    def follow(self, race: Race, candidate: Candidate) -> None:
        self._candidates[race] = candidate

    def begin(self, run: RacingRun) -> None:
        """A loser may outlive the iterator, and must still be kept from writing."""
        PATCHES.apply()
        self._runs.add(run)

    def finish(self, run: RacingRun) -> bool:
        """After a try's last step: whether its outcome is the sample's."""
        self._runs.discard(run)
        PATCHES.remove()
        return run.settle()

    def add_throttling(self, began: float, now: float) -> None:
        self._policy.add_throttling(began, now)

    def hedge_slow_samples(self) -> None:
        now = time.monotonic()
        if now - self._looked_at_losers > _SILENCE_SECONDS / 4:
            self._looked_at_losers = now
            self.end_lost_requests(_SILENCE_SECONDS)
        for race, candidate in self._candidates.copy().items():
            if not self._policy.allows(began := candidate.run.began or now, now):
                continue  # It may be waiting for a hook, and the hook for a later sample.
            if not self._pool.has_spare:
                return
            race.is_contested = True  # From here on, an effect that `_is_safe` does not see settles the race.
            if (
                self._candidates.pop(race, None)
                and not race.has_seen_writes
                and self._is_safe(candidate)
                and race.winner is None
            ):
                self._start(candidate, now - began)

    def losers(self) -> list[RacingRun]:
        return [run for run in self._runs.copy() if run.has_lost]

    def end_lost_requests(self, silence: float) -> None:
        """Wake the losers that have had nothing from their server for so long, so that their threads end."""
        for waiting in filter(None, (self._retrier.mender.sockets.get(run.thread) for run in self.losers())):
            if (facts := tcp.facts_of(waiting.fileno())) and facts.seconds_quiet >= silence:
                tcp.shut_down(waiting.fileno())

    def _start(self, candidate: Candidate, seconds: float) -> None:
        def second_try(status_row: memoryview) -> bool:
            # On the training loop's thread, a report would run `on_event` and undo the draws of whoever has the turn.
            label = candidate.label()
            message = f"{label.name} has taken {seconds:.2f} s, far longer than its peers, and is fetched a second time"
            with contextlib.suppress(OSError):  # The main process has hung up.
                self._retrier.report(SampleFailure(message, label.packed_index(), b"", kind="hedge"))
            return candidate.second_try(status_row)

        if self._pool.run_on_spare(second_try):
            with self._lock:
                self._policy.add_hedge()

    def _is_safe(self, candidate: Candidate) -> bool:
        """A second try is a retry that nothing is renewed for, and that nothing is checked after."""
        effects = self._retrier.effects
        if obstacle := self._obstacle():
            self._retrier.report(Advice("hedge", f"hedge has no effect: {obstacle}"))
            return False
        if effects.requests.is_polling or effects.requests.had_side_effect(candidate.stamp):
            return False
        own = (*effects.files.effects_of(candidate.run.status_row), *effects.channels.effects(lambda obj: True))
        return all(effect.stamp != candidate.stamp for effect in own)

    def _obstacle(self) -> str | None:
        """Why no sample of this dataset may run twice."""
        if hazard := self._watch.compare():
            return f"the dataset cannot run two tries at once, because {hazard.reason}"
        source = self._retrier.thread_safety.unrepeatable
        if source or self._retrier.effects.requests.has_other_connections:
            return f"the dataset uses {source or 'a bare connection'}, where a second try could spoil an answer"
        return None

    def _on_settled(self, race: Race, winner: RacingRun) -> None:
        self._candidates.pop(race, None)
        if winner.began is not None and not winner.has_failed:
            with self._lock:
                self._policy.add_sample(winner.began, time.monotonic())
