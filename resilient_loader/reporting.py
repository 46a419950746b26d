"""Count and log what happens, in the main process."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass, replace

import torch.distributed

from resilient_loader.compat.forks import register_at_fork
from resilient_loader.events import Event, Stats
from resilient_loader.scrubbing import scrub

logger = logging.getLogger("resilient_loader")

_LOGGED_IN_FULL = 3  # events of one sort, before the rest are summarised
_SUMMARY_SECONDS = 30.0

_lock = threading.RLock()  # a finalizer may report while its thread is reporting


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


register_at_fork(after_in_child=_renew_lock)


def current_rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdigit() else None


def log(message: str, level: int = logging.WARNING) -> None:
    """Without a logging set-up, Python prints the bare message, so that has to say whose it is."""
    rank, name = current_rank(), "" if logger.hasHandlers() else "resilient_loader: "
    logger.log(level, "%s%s%s", name, "" if rank is None else f"[rank {rank}] ", scrub(message))


def _level_of(kind: str) -> int:
    """A healthy store has slow requests too, so a hedge is no cause for a warning."""
    return logging.INFO if kind == "hedge" else logging.WARNING


class _Totals:
    def __init__(self) -> None:
        self.samples = 0
        self.wait_seconds = 0.0
        self.events: Counter[str] = Counter()
        self.failures: deque[Event] = deque(maxlen=1000)

    def snapshot(self) -> Stats:
        with _lock:
            return Stats(
                samples=self.samples,
                retries=self.events["retry"],
                stalls=self.events["stall"],
                restarts=self.events["restart"],
                lost=self.events["lost"],
                hedges=self.events["hedge"],
                wait_seconds=self.wait_seconds,
                failures=tuple(self.failures),
            )


_PROCESS_TOTALS = _Totals()


def total_stats() -> Stats:
    """The totals of every loader in this process, copies that frameworks made included."""
    return _PROCESS_TOTALS.snapshot()


@dataclass
class _SimilarEvents:
    """The events of one kind and one type of error. After the first few, they are logged as a summary."""

    since: float
    seen: int = 0
    unlogged: int = 0
    latest: str = ""


class Delays:
    """The seconds for which some worker or thread was in a "backoff", and in a "replay"."""

    def __init__(self) -> None:
        self.seconds = {"backoff": 0.0, "replay": 0.0}
        self._ends = dict(self.seconds)

    def add(self, kind: str, start: float, seconds: float) -> None:
        with _lock:
            self.seconds[kind] += max(start + seconds - max(start, self._ends[kind]), 0)
            self._ends[kind] = max(self._ends[kind], start + seconds)


class Reporter:
    """One loader's totals and log. Any thread may call it."""

    def __init__(self) -> None:
        self._totals = _Totals()
        self._similar: dict[tuple[str, type], _SimilarEvents] = {}
        self._advised: set[str] = set()
        self.delays = Delays()

    def snapshot(self) -> Stats:
        return self._totals.snapshot()

    @property
    def has_delivered(self) -> bool:
        return self._totals.samples > 0

    def count_batch(self, samples: int, waited: float) -> None:
        with _lock:
            for totals in self._totals, _PROCESS_TOTALS:
                totals.samples += samples
                totals.wait_seconds += waited

    def record(self, event: Event, backoff: float = 0.0) -> Event:
        """Count and log an event, and return it as the user should see it."""
        event = replace(event, message=scrub(event.message), rank=current_rank())
        self.delays.add("backoff", now := time.monotonic(), backoff)
        with _lock:
            for totals in (self._totals, _PROCESS_TOTALS):
                totals.events[event.kind] += 1
                if event.kind == "lost":
                    totals.failures.append(event)
            similar = self._similar.setdefault((event.kind, type(event.error)), _SimilarEvents(now))
            similar.seen += 1
            # A stall is never summarised: each has its own stack, and they cannot come fast.
            in_full = event.kind == "stall" or similar.seen <= _LOGGED_IN_FULL
            if not in_full:
                similar.unlogged, similar.latest = similar.unlogged + 1, event.message
        if in_full:
            log(event.message, _level_of(event.kind))
        elif now - similar.since > _SUMMARY_SECONDS:
            self.summarise()
        return event

    def summarise(self) -> None:
        """Log one line for each group of similar events that have not been logged yet."""
        with _lock:
            due = [(kind, it.unlogged, it.latest) for (kind, _), it in self._similar.items() if it.unlogged]
            for similar in self._similar.values():
                similar.unlogged, similar.since = 0, time.monotonic()
        for kind, count, latest in due:
            log(latest if count == 1 else f"{count} more like this one: {latest}", _level_of(kind))

    def note_replay(self, seconds: float, message: str | None, worker: int | None = None) -> None:
        self.delays.add("replay", time.monotonic() - seconds, seconds)
        if message:
            log(message if worker is None else f"worker {worker}: {message}")

    def has_advised(self, topic: str) -> bool:
        return topic in self._advised

    def advise(self, topic: str, message: str, level: int = logging.WARNING) -> None:
        """Log a message, unless this loader has already logged one on the same topic."""
        with _lock:
            new = topic not in self._advised
            self._advised.add(topic)
        if new:
            log(message, level)
