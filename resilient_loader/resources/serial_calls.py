"""Let one thread at a time into the library calls that change a shared object's settings and then use them.

A fast Hugging Face tokenizer sets its truncation and padding for each call, so threads would get each other's lengths.
The classes are patched, because a lock on the instance would keep it from being pickled.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

_ENCODERS = ("__call__", "_encode_plus", "_batch_encode_plus")
_CALLS = (
    ("transformers.tokenization_utils_fast", "PreTrainedTokenizerFast", _ENCODERS),  # before transformers 5
    ("transformers.tokenization_utils_tokenizers", "TokenizersBackend", _ENCODERS),
)

_locks: dict[int, threading.RLock] = {}
_LOCKS = 61  # shared out by address, so that a tokenizer for each thread seldom waits
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)


def serialize_loaded_libraries() -> None:
    for module, name, methods in _CALLS:
        cls = getattr(sys.modules.get(module), name, None)
        for method in methods if isinstance(cls, type) else ():
            if (function := getattr(cls, method, None)) and not hasattr(function, "_resilient_serial"):
                setattr(cls, method, _serial(function))


def _serial(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def serial(self: object, *args: Any, **kwargs: Any) -> Any:
        with _locks.setdefault(id(self) % _LOCKS, threading.RLock()):
            return method(self, *args, **kwargs)

    vars(serial)["_resilient_serial"] = True
    return serial
