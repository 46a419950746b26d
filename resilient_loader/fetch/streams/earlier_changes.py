"""Without workers, the script may change a stream between batches. That must outlive a replay."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from resilient_loader.recovery.places import Change
from resilient_loader.recovery.snapshot import Snapshot, redo


class EarlierChanges:
    """What the epoch had changed before a batch that has just failed, apart from what a replay makes again.

    A change that `before_batch` does not cover is unclear: the failed attempt may have made it.
    """

    def __init__(self, at_start: Snapshot, before_batch: Snapshot) -> None:
        self._at_start = at_start
        by_batch = set(map(_key_of, before_batch.changes()))
        covered = {(type(place), place.address) for place in before_batch.places.all if place.is_whole}
        self._clear: list[Change] = []
        self._unclear: list[Change] = []
        for change in at_start.changes():
            if (key := _key_of(change)) not in by_batch:
                (self._clear if key[:2] in covered else self._unclear).append(change)

    def put_back(self) -> None:
        redo(self._at_start.not_made_again(self._clear))

    def put_all_back(self) -> None:
        redo(self._at_start.not_made_again([*self._clear, *self._unclear]))

    def missing_unclear(self) -> list[Change]:
        return [change for change in self._at_start.not_made_again(self._unclear) if not change.place.is_only_watched]

    @contextlib.contextmanager
    def including(self, changes: list[Change]) -> Iterator[None]:
        """Have `put_back` make these too."""
        clear, self._clear = self._clear, [*self._clear, *changes]
        try:
            yield
        finally:
            self._clear = clear


def _key_of(change: Change) -> tuple[type, int, Any]:
    return type(change.place), change.place.address, change.key
