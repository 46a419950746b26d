"""Decide which samples are slow enough for a second try, and how many may have one. No I/O, and no clock."""

from __future__ import annotations

import math
from collections import deque

_FEWEST_PEERS, _MOST_PEERS = 16, 256
_TIMES_THE_MEDIAN = 3
_NEVER_SLOW = 0.02  # seconds, which a thread may spend waiting for a core
_SAMPLES_PER_HEDGE = 20
_MOST_SAVED = 32  # hedges, so that a long calm pays for no flood
_CALM_SECONDS = 5.0  # after the server has throttled


class HedgePolicy:
    """One thread at a time may use it."""

    def __init__(self) -> None:
        self.slow_after = math.inf  # seconds
        self._latencies: deque[float] = deque(maxlen=_MOST_PEERS)
        self.samples = self._credit = 0
        self._throttled_at = -math.inf

    def add_sample(self, began: float, now: float) -> None:
        self._latencies.append(now - began)
        self.samples += 1
        self._credit = min(self._credit + 1, _MOST_SAVED * _SAMPLES_PER_HEDGE)
        if self.samples % _FEWEST_PEERS == 0:
            ranked = sorted(self._latencies)
            median, tail = ranked[len(ranked) // 2], ranked[-1 - math.ceil(len(ranked) / _SAMPLES_PER_HEDGE)]
            self.slow_after = max(_TIMES_THE_MEDIAN * median, tail, _NEVER_SLOW)

    def add_throttling(self, began: float, now: float) -> None:
        self._throttled_at = now

    def allows(self, began: float, now: float) -> bool:
        is_calm = now - self._throttled_at >= _CALM_SECONDS
        return is_calm and now - began >= self.slow_after and self._credit >= _SAMPLES_PER_HEDGE

    def add_hedge(self) -> None:
        self._credit -= _SAMPLES_PER_HEDGE
