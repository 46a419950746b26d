"""Notice a stream that begins anew with the samples that it has already given, as one with a fixed seed does."""

from __future__ import annotations

from collections.abc import Sequence

from resilient_loader.checksum import Checksums
from resilient_loader.errors import ReplayError

OPENING = 8  # batches. A field of few values, such as a label, is then hardly the same by chance.


def refuse_a_repeat(opening: Sequence[Checksums], anew: Sequence[Checksums]) -> None:
    """Each has the checksums of some first batches. Augmentations may differ while the keys or labels repeat."""
    if not 0 < len(anew) <= len(opening):
        return
    same = [
        field
        for field in anew[0]
        if all(old.get(field) == new.get(field) for old, new in zip(opening, anew, strict=False))
    ]
    varies = any(len({batch[field] for batch in anew if field in batch}) > 1 for field in same)
    is_constant = len(opening) > 1 and all(batch == opening[0] for batch in opening)
    if (len(same) == len(anew[0]) and not is_constant) or (varies and len(anew) == OPENING):
        raise ReplayError(
            'under stream_recovery="restart" the stream gives the samples again that it began with. Take its seed from '
            'get_worker_info().seed or from the global generators, or use stream_recovery="exact"'
        )
