"""Let a class that reached a worker by value come back as the original.

Sending it back by value would work too, but cloudpickle would then overwrite the original's attributes with the
worker's copies, once for each batch.
"""

import uuid
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

_tokens: WeakKeyDictionary[type, str] = WeakKeyDictionary()
_originals: WeakValueDictionary[str, type] = WeakValueDictionary()
_copies: WeakKeyDictionary[type, str] = WeakKeyDictionary()


def token_of(cls: type) -> str:
    """In the main process: the name under which a copy of `cls` can refer to it."""
    token = _tokens.setdefault(cls, uuid.uuid4().hex)
    _originals[token] = cls
    return token


def register_copies(copies: dict[str, type]) -> None:
    """In a worker: note which originals these classes are copies of."""
    _copies.update({cls: token for token, cls in copies.items()})


def class_reference(cls: type) -> tuple[Any, ...] | None:
    """In a worker: a reduction that gives the main process its own `cls`, or None if `cls` did not arrive by value."""
    token = _copies.get(cls)
    return None if token is None else (_original, (token,))


def _original(token: str) -> type:
    return _originals[token]
