"""What the user is told at the first checkpoint, and at each resume."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from resilient_loader.checkpoint.records import EpochPosition
from resilient_loader.checkpoint.tracker import EpochTracker
from resilient_loader.options import Options
from resilient_loader.reporting import log
from resilient_loader.transport.worker_state import WorkerState

NEEDS_REPLAY = (
    "a resume of this stream needs a replay: it reads the epoch again up to its place, which takes as long as it first "
    "did, and it cannot be resumed exactly unless every shuffle has a seed"
)
REMEDY = (
    "Give the stream a state_dict() and load_state_dict() that cover its buffers. If samples may be lost or repeated, "
    'pass stream_recovery="approximate", or "restart" for an endless stream'
)
LEFT_BY_BREAK = (
    "The saved loop had been left by break. If the next loop is to begin anew, as a short evaluation's is, give that "
    "loader a Subset or take() instead"
)
_NOTHING_LEFT = (
    "The state was saved before the loop had asked for a batch past its last, as in a step or after zip. If the script "
    "takes this for the next epoch, that epoch is empty: save after the loop, and use zip(..., strict=True)"
)


def stream_notice(workers: Iterable[WorkerState], options: Options) -> tuple[str, int] | None:
    """From the workers' states after some batches: the line and its level, if a resume will be slow or inexact."""
    if options.stream_recovery != "exact":
        return f'with stream_recovery="{options.stream_recovery}", a resume may lose or repeat samples', logging.INFO
    starts = [state.epoch_start for state in workers if state.progress and state.progress.batches and not state.latest]
    if any(start and start.point.saved is None for start in starts):
        return f"{NEEDS_REPLAY}. {REMEDY}. check(loader) tries a resume", logging.WARNING
    return None


def announce_resume(tracker: EpochTracker, length: int | None, *, is_mid_epoch: bool, doubt: str | None) -> None:
    """`length` is the epoch's number of batches, if that is known."""
    position: EpochPosition = tracker.history[-1]
    left = "an unknown number of" if length is None else max(length - position.batches, 0)
    line = f"resuming the loader's epoch {tracker.earlier.epochs} at batch {position.batches}, with {left} batches left"
    if is_mid_epoch and left == 0:
        doubt = _NOTHING_LEFT
    elif is_mid_epoch and length is None:
        tracker.on_empty_resume = lambda: log(f"the resumed epoch had no batch left. {_NOTHING_LEFT}")
    log(f"{line}. {doubt}" if doubt else line, logging.WARNING if doubt else logging.INFO)
