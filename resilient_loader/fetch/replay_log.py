"""Tell the user how far a replay has come."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from resilient_loader.transport.messages import Replaying

_FIRST_SECONDS, _MOST_SECONDS = 2.0, 60.0  # between two lines


def replayed_batches(count: int, report: Callable[[Replaying], None]) -> Iterator[int]:
    """Like `range(count)`, for a loop that reads one batch again at each step."""
    began = told_at = time.monotonic()
    interval = _FIRST_SECONDS
    for done in range(count):
        if (now := time.monotonic()) - told_at >= interval and done:
            left = (now - began) * (count - done) / done
            text = f"the replay has read {done:,} of {count:,} batches again, with about {left:,.0f} s left"
            report(Replaying(now - told_at, text))
            told_at, interval = now, min(2 * interval, _MOST_SECONDS)
        yield done
    report(Replaying(time.monotonic() - told_at, None))
