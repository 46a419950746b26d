"""A new process lacks what earlier epochs have done to an iterator or a large container. Raise if that may matter."""

from __future__ import annotations

from collections.abc import Iterable

from resilient_loader.errors import ReplayError
from resilient_loader.recovery.change_kinds import How, fills, lies_in, pattern_of, uncarried
from resilient_loader.recovery.holdings import Holdings
from resilient_loader.recovery.places import Place
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.resources.edges import INTO_A_CACHE
from resilient_loader.retry.policy import Fatal
from resilient_loader.transport.worker_state import Carried, Point


def refuse_untried(holdings: Holdings, at_start: Snapshot, start: Point, made_anew: set[str]) -> None:
    """After a replay. If that has not reached what earlier epochs have edited, it shows nothing."""
    if start.saved is None and start.carried.changed and (left := _left_by_earlier_epochs(holdings, start.carried)):
        reached = made_anew | {pattern_of(change.path) for change in at_start.changes()}
        _refuse(sorted(pattern for pattern in left if not lies_in(pattern, reached)))


def refuse_new(holdings: Holdings, at_start: Snapshot) -> None:
    """After an epoch's first batch, with no replay. If that has made an edit, so did the epochs before it."""
    large = {place.address for place in _large(holdings)}
    _refuse(it.path for it in at_start.changes() if it.place.address in large and it.place.is_whole and not fills(it))


def _left_by_earlier_epochs(holdings: Holdings, carried: Carried) -> set[str]:
    """The patterns of what outlasts an epoch, and has not been given to this process."""
    holdings.note(by_fetching=True)
    holdings.all_places()  # The replay may have built some.
    lasting = {pattern_of(place.path) for place in _large(holdings)} | holdings.view.iterator_patterns()
    edited = lasting.intersection(uncarried(carried, How.ALTERED))
    cached = (it for it, how in carried.changed.items() if how & How.UNCARRIED and INTO_A_CACHE in it)
    return {*edited, *cached, *holdings.lacking(carried)}


def _large(holdings: Holdings) -> list[Place]:
    return [place for place in holdings.view.places.all if not place.is_whole]


def _refuse(paths: Iterable[str]) -> None:
    for path in paths:
        error = ReplayError(
            f"the stream cannot go on where it was, because reading it changes {path}, and a new worker lacks what "
            "earlier epochs have done to that. Edit a copy of it, or give the stream state_dict() and "
            "load_state_dict(). If those changes do not matter, pass verify=False"
        )
        raise Fatal(error)
