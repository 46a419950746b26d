"""Carry out `hedge`: find the slow samples, ask whether they may run twice, and start their second tries."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from operator import length_hint
from typing import NamedTuple

from resilient_loader.compat import tcp
from resilient_loader.fetch.batch import WorkLabel
from resilient_loader.fetch.map_style import steps
from resilient_loader.fetch.map_style.hedge_policy import HedgePolicy
from resilient_loader.fetch.map_style.race import Race, RacingRun
from resilient_loader.fetch.map_style.thread_pool import FetchThreadPool, Work
from resilient_loader.fetch.retrying.retrier import Retrier
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.transport.effects import Stamp
from resilient_loader.transport.messages import Advice, SampleFailure

_SUPPLIES = {list, deque, set, dict, type(iter([0])), type(iter((0,))), type(iter(range(0)))}
_SILENCE_SECONDS = 5.0  # after which a loser's request is ended
_WRITING_SECONDS = 5.0  # after a helper thread's last write, for which samples are taken to download to files that way


class Candidate(NamedTuple):
    """A sample on its first try."""

    run: RacingRun
    stamp: Stamp
    label: Callable[[], WorkLabel]
    second_try: Work


class Hedger:
    """The fetch threads `follow` their samples, and the thread that waits for them calls `hedge_slow_samples`."""

    def __init__(self, pool: FetchThreadPool, retrier: Retrier, graph: ObjectGraph) -> None:
        self._pool, self._retrier, self._policy = pool, retrier, HedgePolicy()
        members = (node for node in graph.nodes if not (node.is_global or node.deferred or node.in_handle))
        self._supplies = [(node, length_hint(node.obj)) for node in members if type(node.obj) in _SUPPLIES]
        self._lock = threading.RLock()
        self._candidates: dict[Race, Candidate] = {}  # oldest first
        self.runs: set[RacingRun] = set()  # all that have a thread
        self._looked_at_losers = time.monotonic()
        self._kept_dicts = 0  # among the samples

    @property
    def slow_after(self) -> float:
        return self._policy.slow_after

    def new_race(self) -> Race:
        return Race(self._on_settled)

    def follow(self, race: Race, candidate: Candidate) -> None:
        self._candidates[race] = candidate

    def finish(self, run: RacingRun) -> bool:
        """After a try's last step: whether its outcome is the sample's."""
        self.runs.discard(run)
        with self._lock:
            self._kept_dicts += run.gave_kept_dict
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
            if not self._pool.has_spare or steps.helper_wrote_since(race.began - _WRITING_SECONDS):
                return
            race.is_contested = True  # From here on, an effect that `_is_safe` does not see settles the race.
            if self._candidates.pop(race, None) and self._is_safe(candidate) and race.winner is None:
                self._start(candidate, now - began)

    def losers(self) -> list[RacingRun]:
        return [run for run in self.runs.copy() if run.has_lost]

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
            self._retrier.report(Advice("hedge", f"hedge has no effect: the dataset {obstacle}"))
            return False
        if effects.requests.is_polling or effects.requests.had_side_effect(candidate.stamp):
            return False
        own = (*effects.files.effects_of(candidate.run.status_row), *effects.channels.effects(lambda obj: True))
        return all(effect.stamp != candidate.stamp for effect in own)

    def _obstacle(self) -> str | None:
        """Why no sample of this dataset may run twice."""
        if source := self._retrier.thread_safety.unrepeatable or self._used_as_queue():
            return f"uses {source}, so a second try could take or spoil an answer"
        if 2 * self._kept_dicts > self._policy.samples:
            return "returns dicts that it keeps, which two tries would both edit. Let each call fill a dict of its own"
        return None

    def _used_as_queue(self) -> str | None:
        """A container or an iterator of the dataset's from which most samples have taken an item."""
        taken = ((node, size - length_hint(node.obj)) for node, size in self._supplies)
        return next((f"{node.path} as a queue" for node, count in taken if 2 * count > self._policy.samples), None)

    def _on_settled(self, race: Race, winner: RacingRun) -> None:
        self._candidates.pop(race, None)
        if winner.began is not None and not winner.has_failed:
            with self._lock:
                self._policy.add_sample(winner.began, time.monotonic())
