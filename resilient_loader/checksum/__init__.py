"""A cheap checksum of a batch's content, equal in any process. It detects accidents, not forgeries.

Checkpoints hold these numbers, so a version that has been released never changes. To change a number, add a version.
"""

from __future__ import annotations

from typing import Any, Protocol

from resilient_loader.checksum import version_1, version_2
from resilient_loader.checksum.version_2 import checksum_of

__all__ = ["BY_VERSION", "VERSION", "Checksum", "checksum_of"]


class Checksum(Protocol):
    def __call__(self, value: Any, running: int = 0) -> int: ...


BY_VERSION: dict[int, Checksum] = {1: version_1.checksum_of, 2: version_2.checksum_of}
VERSION = max(BY_VERSION)
