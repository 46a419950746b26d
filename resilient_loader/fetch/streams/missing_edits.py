"""A new process lacks what earlier epochs have done to a large array or container. Raise where that may matter."""

from __future__ import annotations

from collections.abc import Iterable

from resilient_loader.errors import ReplayError
from resilient_loader.recovery.change_kinds import How, fills, pattern_of, uncarried
from resilient_loader.recovery.holdings import Holdings
from resilient_loader.recovery.places import Place
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.retry.policy import Fatal
from resilient_loader.transport.worker_state import Point


def refuse_untried(holdings: Holdings, at_start: Snapshot, start: Point) -> None:
    """After a replay. If that has not reached what earlier epochs have edited, it shows nothing."""
    if start.saved is None and (edited := uncarried(start.carried, How.ALTERED)):
        large = {pattern_of(place.path) for place in _large(holdings)}
        reached = {pattern_of(change.path) for change in at_start.changes()}
        _refuse(sorted(large.intersection(edited) - reached))


def refuse_new(holdings: Holdings, at_start: Snapshot) -> None:
    """After an epoch's first batch, with no replay. If that has made an edit, so did the epochs before it."""
    large = {place.address for place in _large(holdings)}
    _refuse(it.path for it in at_start.changes() if it.place.address in large and it.place.is_whole and not fills(it))


def _large(holdings: Holdings) -> list[Place]:
    return [place for place in holdings.view.places.all if not place.is_whole]


def _refuse(paths: Iterable[str]) -> None:
    for path in paths:
        error = ReplayError(
            f"the stream cannot go on where it was, because reading it changes {path}, and a new worker lacks what "
            "earlier epochs have done to that. Edit a copy of it. If those edits do not matter, pass verify=False"
        )
        raise Fatal(error)
