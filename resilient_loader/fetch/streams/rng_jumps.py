"""Without workers, the training loop draws from a stream's generators between batches. A replay must do so too."""

from __future__ import annotations

from resilient_loader import random_state
from resilient_loader.checksum import Checksums
from resilient_loader.fetch.streams.reader import StreamReader
from resilient_loader.random_state import GlobalRngState
from resilient_loader.transport.worker_state import StreamProgress

_KEPT, _SHIPPED = 4096, 4  # in this process, and in a state

Jumps = tuple[tuple[int, Checksums, GlobalRngState], ...]


class RngJumps:
    """The checksum and the global generators before each batch that draws, if other code has drawn since the last."""

    def __init__(self, shipped: Jumps = ()) -> None:
        self._by_batch = {batches: (checksum, rng) for batches, checksum, rng in shipped}

    @property
    def known_from(self) -> int:
        """Jumps before this batch may be forgotten."""
        return next(iter(self._by_batch)) if len(self._by_batch) >= _SHIPPED else 0

    def add(self, before: StreamProgress, rng: GlobalRngState) -> Jumps:
        """Returns the jumps for the next state."""
        self._by_batch[before.batches] = before.checksums, rng
        if len(self._by_batch) > _KEPT:
            del self._by_batch[next(iter(self._by_batch))]
        return (*before.rng_jumps, (before.batches, before.checksums, rng))[-_SHIPPED:]

    def apply(self, reader: StreamReader) -> None:
        if reader.batches in self._by_batch:
            checksum, rng = self._by_batch[reader.batches]
            random_state.restore(rng)
            if reader.batches == self.known_from:
                reader.checksums = checksum  # the check begins again here
