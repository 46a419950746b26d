"""The snapshots of one pass over a stream."""

from __future__ import annotations

from collections import deque

from resilient_loader.recovery.check import LOOK_BACK
from resilient_loader.transport.worker_state import StreamSnapshot

_SPACING = LOOK_BACK // 8  # samples between those that may become `older`


class Snapshots:
    """`start` is from before `__iter__`. Only a stream with `state_dict` has the others.

    `older` is the latest that lies `LOOK_BACK` samples behind, or else the first.
    """

    def __init__(
        self,
        start: StreamSnapshot,
        older: StreamSnapshot | None = None,
        previous: StreamSnapshot | None = None,
        latest: StreamSnapshot | None = None,
    ) -> None:
        self.start, self.older, self.previous, self.latest = start, older or previous, previous, latest
        self._waiting: deque[StreamSnapshot] = deque()

    def add(self, snapshot: StreamSnapshot) -> None:
        self.previous, self.latest = self.latest, snapshot
        self.older = self.older or snapshot
        if not self._waiting or snapshot.samples - self._waiting[-1].samples >= _SPACING:
            self._waiting.append(snapshot)
        while snapshot.samples - self._waiting[0].samples >= LOOK_BACK:
            self.older = self._waiting.popleft()

    def to_check_from(self, earliest: int) -> StreamSnapshot:
        """A replay from before batch `earliest` would draw other numbers."""
        return next(
            (it for it in (self.older, self.previous) if it and it.batches >= earliest), self.previous or self.start
        )

    def to_trust(self, batch_size: int) -> StreamSnapshot:
        """After a short last batch the stream may have rewound itself, and that state would give the epoch again."""
        whole = (it for it in (self.latest, self.previous) if it and not (it.samples - self.start.samples) % batch_size)
        return next(whole, self.start)
