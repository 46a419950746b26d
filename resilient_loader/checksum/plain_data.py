"""Turn rows of numbers and text into bytes with one native call. Stored checksums depend on this file.

Reading a list of 512 tokens from Python costs more than most streams spend on making it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

_NUMBERS = frozenset({int, float, bool, type(None)})
_SHORT = 8  # items. In a longer sequence, the two ends are taken to show what kind the others are.
_MAX_KEYS = 64
_MAX_LENGTH = 1 << 14  # A longer value may be shared by all rows, and is better read once by itself.
_encode = msgspec.msgpack.Encoder(order="deterministic").encode


def encode(items: Sequence[Any], depth: int = 3) -> bytes | None:
    """All of the items as MessagePack. None unless they are plain data, in containers at most `depth` deep."""
    try:
        return _encode(items) if _look_plain(items, depth) else None
    except (TypeError, ValueError, OverflowError, RecursionError):  # an object, a surrogate, a huge number, a cycle
        return None


def _look_plain(items: Sequence[Any], depth: int) -> bool:
    if len(items) <= _SHORT:
        return _are_plain(items, depth)
    return items[0] is not None and _are_plain((items[0], items[-1]), depth)


def _are_plain(values: Any, depth: int) -> bool:
    for value in values:
        cls = type(value)
        if cls in _NUMBERS:
            continue
        if cls is str or cls is bytes:
            is_plain = len(value) <= _MAX_LENGTH
        elif depth and (cls is list or cls is tuple):
            is_plain = len(value) <= _MAX_LENGTH and _look_plain(value, depth - 1)
        elif depth and cls is dict:
            is_plain = len(value) <= _MAX_KEYS and _are_plain(value, 0) and _are_plain(value.values(), depth - 1)
        else:
            is_plain = False
        if not is_plain:
            return False
    return True
