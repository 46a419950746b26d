"""Measure how much of its time the fetching thread spends waiting for I/O."""

import time

from resilient_loader.compat import linux

_WINDOW = 0.1  # seconds


class IdleMeter:
    def __init__(self) -> None:
        self._since, self._busy = time.perf_counter(), _busy_seconds()
        self._share = 0.0

    def share(self) -> float:
        """Over the latest window."""
        now = time.perf_counter()
        if now - self._since > _WINDOW:
            busy = _busy_seconds()
            self._share = max(1 - (busy - self._busy) / (now - self._since), 0)
            self._since, self._busy = now, busy
        return self._share


def _busy_seconds() -> float:
    """Waiting for a core counts: more threads would not help there."""
    return time.process_time() + linux.seconds_queued()
