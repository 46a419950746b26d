"""Choose the number for `concurrency="auto"`. No I/O, and no clock.

By Little's law, `level` threads whose samples take `latency` each can deliver `level / latency` samples a second. That
capacity is what is compared, and not the samples delivered, which also depend on the training loop and on the other
workers. A higher level is tried only while the threads are all in use, and is kept only if it adds capacity. If a core
or a server is at its limit, more threads just make each sample slower.
"""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

_FIRST_LEVEL = 8
_ROUNDS, _FEWEST_SAMPLES = 2, 8  # in a measurement; in a round, each thread reads one sample
_SHORTEST = 0.05  # seconds of a measurement
_IDLE_SHARE = 0.5  # of a lone thread's time, from which more threads are worth a try
_IN_USE = 0.7  # the share of the threads' time that shows that the loop takes all that they deliver
_WORTHWHILE = 0.25  # the share of an ideal gain that more threads must bring
_LONGEST_REST = 32  # measurements between two trials
_REST_AFTER_THROTTLING = 6


class _Measurement(NamedTuple):
    level: int
    latency: float

    def gains_on(self, lower: _Measurement) -> bool:
        ideal = self.level / lower.level
        return ideal * lower.latency / self.latency - 1 >= _WORTHWHILE * (ideal - 1)


class ConcurrencyTuner:
    """Hears of each sample that ends, and sets `level`. One thread at a time may use it."""

    def __init__(self, level: int, most: int, now: float) -> None:
        self.level, self._most = level, most
        self._before_trial: _Measurement | None = None
        self._rest, self._next_rest = 0, 1
        self._serial_seconds = self._serial_computing = 0.0
        self._tries_fewer = self._was_throttled = False
        self._changed_at = self._throttled_at = -math.inf
        self._begin_measurement(now)

    def add_serial_time(self, seconds: float, computing: float, now: float) -> None:
        """Hear how samples have spent their time, before any thread is started."""
        self._serial_seconds += seconds
        self._serial_computing += computing
        if self._serial_seconds >= _SHORTEST:
            busy, self._serial_seconds, self._serial_computing = self._serial_computing / self._serial_seconds, 0, 0
            if 1 - busy >= _IDLE_SHARE:
                self._set(min(math.ceil(1 / max(busy, 1 / _FIRST_LEVEL)), self._most), now)

    def add_sample(self, began: float, now: float) -> None:
        self._in_use += now - began
        if began >= self._changed_at:
            self._latencies.append(now - began)
        if len(self._latencies) >= max(_ROUNDS * self.level, _FEWEST_SAMPLES) and now - self._since >= _SHORTEST:
            self._decide(now)
            self._begin_measurement(now)

    def add_throttling(self, began: float, now: float) -> None:
        """The server has turned down a request from `began`. Those that were in flight together count once."""
        if began >= self._throttled_at:
            self._throttled_at, self._was_throttled, self._before_trial = now, True, None
            self._rest, self._next_rest = _REST_AFTER_THROTTLING, 1
            self._set(self._fewer(), now)

    def _decide(self, now: float) -> None:
        current = _Measurement(self.level, max(statistics.median(self._latencies), 1e-9))
        before, self._before_trial = self._before_trial, None
        if before is not None:
            lower, higher = sorted([before, current])
            if (higher if higher.gains_on(lower) else lower) is before:
                self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST)
                self._tries_fewer = current is higher
                self._set(before.level, now)
                return
            self._next_rest = 1
        if self._rest:
            self._rest -= 1
        elif (in_use := self._in_use / (self.level * (now - self._since))) < _IN_USE / 2:
            self._set(self._fewer(), now)
        elif in_use >= _IN_USE and (level := self._level_to_try()) != self.level:
            self._before_trial = current
            self._set(level, now)

    def _level_to_try(self) -> int:
        """Trials go on in one direction until one fails. A server that has throttled is approached in small steps."""
        self._tries_fewer = self.level == self._most or (self._tries_fewer and self.level > 1)
        if self._tries_fewer:
            return self._fewer()
        return min(self.level + (math.ceil(self.level / 8) if self._was_throttled else self.level), self._most)

    def _fewer(self) -> int:
        return max(self.level * 2 // 3, 1)

    def _set(self, level: int, now: float) -> None:
        self.level, self._changed_at = level, now
        self._begin_measurement(now)

    def _begin_measurement(self, now: float) -> None:
        self._since, self._in_use = now, 0.0
        self._latencies: list[float] = []
