"""Cheap checksums of a batch's content, equal in any process. They detect accidents, not forgeries.

Checkpoints hold these numbers, so a version that has been released never changes. To change a number, add a version.
"""

from __future__ import annotations

from typing import Any, Protocol

from resilient_loader.checksum import version_1, version_2, version_3
from resilient_loader.checksum.version_2 import checksum_of
from resilient_loader.checksum.version_3 import Checksums

__all__ = [
    "VERSION",
    "WHOLE",
    "WHOLE_VERSION",
    "Checksum",
    "Checksums",
    "checksum_of",
    "checksums_of",
    "differences",
    "fold",
]


class Checksum(Protocol):
    def __call__(self, value: Any, running: int = 0) -> int: ...


# These versions give one number for a whole value. Samplers' items still use the later one.
WHOLE: dict[int, Checksum] = {1: version_1.checksum_of, 2: version_2.checksum_of}
WHOLE_VERSION, VERSION = 2, 3


def checksums_of(batch: Any, version: int = VERSION) -> Checksums:
    return {"": WHOLE[version](batch)} if version in WHOLE else version_3.checksums_of(batch)


def differences(one: Checksums, other: Checksums) -> set[str]:
    """The fields on which they disagree."""
    return {field for field, _ in one.items() ^ other.items()}


def fold(running: Checksums, batch: Any, version: int) -> tuple[Checksums, Checksums]:
    """The checksums of a stream so far with one more batch, and those of that batch if the version tells them."""
    if version in WHOLE:
        return {"": WHOLE[version](batch, running.get("", 0))}, {}
    own = version_3.checksums_of(batch)
    return version_3.fold(running, own), own
