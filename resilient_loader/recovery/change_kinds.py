"""The ways in which fetching changes the user's objects, and the patterns under which they are noted."""

from __future__ import annotations

import enum
import re
from collections.abc import Collection, Iterable
from typing import Any

from resilient_loader.recovery import plain
from resilient_loader.recovery.places import ABSENT, Change, Contents, Extent, Items, Members
from resilient_loader.recovery.values import CacheEntries
from resilient_loader.resources.edges import SCALARS
from resilient_loader.transport.worker_state import Carried

_INDEX = re.compile(r"\[.*?\]")


class How(enum.IntFlag):
    """How fetching has changed something. Checkpoints store these numbers."""

    ONCE = 0
    REPEATEDLY = 1
    UNCARRIED = 2  # It is no plain value, so another process has to make it again.
    ALTERED = 4  # It was more than filled in or added to.
    USED_UP = 8  # It is an iterator that cannot be put anywhere.


def pattern_of(path: str) -> str:
    """The same for the items of one container, such as all the shards of a dataset."""
    return _INDEX.sub("[]", path)


def lies_in(pattern: str, outer: Iterable[str]) -> bool:
    """Whether it is one of those patterns, or beneath one."""
    return any(pattern.startswith(it) and pattern[len(it) : len(it) + 1] in ("", ".", "[", "(") for it in outer)


def uncarried(carried: Carried, *kinds: How) -> list[str]:
    """What cannot be carried, and has changed in one of these ways."""
    return [name for name, how in carried.changed.items() if how & How.UNCARRIED and any(how & it for it in kinds)]


def fills(change: Change) -> bool:
    if type(change.place) is Extent:
        return change.new[1] is not None
    if type(change.place) is Items:
        return set(map(id, change.old)) <= set(map(id, change.new)) and len(change.new) > len(change.old)
    return change.old is None or change.old is ABSENT


def attaches(change: Change) -> bool:
    """Whether there may be places now that the walk has not seen."""
    if type(change.place) is CacheEntries:
        return True
    if type(change.place) is Items:
        return len(change.new) > 2 * plain.MAX_ITEMS or holds_objects(change.new)
    return isinstance(change.place, Contents) and type(change.new) not in SCALARS and change.new is not ABSENT


def detaches(change: Change) -> bool:
    """Whether a path may now lead to a place that the objects no longer have."""
    return isinstance(change.place, Members) and type(change.old) not in SCALARS and change.old is not ABSENT


def holds_objects(container: Any) -> bool:
    items = container.values() if isinstance(container, dict) else container
    return (
        isinstance(container, Collection) and not hasattr(container, "dtype") and not set(map(type, items)) <= SCALARS
    )
