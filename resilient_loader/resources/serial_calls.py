"""Let one thread at a time into the library calls that change a shared object's settings and then use them.

A fast Hugging Face tokenizer sets its truncation and padding for each call, so threads would get each other's lengths.
A DuckDB connection keeps one result, so a thread that is about to fetch another's rows gets an error.
The classes are patched, because a lock on the instance would keep it from being pickled.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from resilient_loader.compat.forks import register_at_fork
from resilient_loader.retry.policy import Fatal

_ENCODERS = ("__call__", "_encode_plus", "_batch_encode_plus")
_CALLS = (
    ("transformers.tokenization_utils_fast", "PreTrainedTokenizerFast", _ENCODERS),  # before transformers 5
    ("transformers.tokenization_utils_tokenizers", "TokenizersBackend", _ENCODERS),
)

_DUCKDB_CALLS = ("execute", "executemany", "df", "arrow", "pl", "torch", "to_arrow_table", "to_arrow_reader")
_SHARED_CURSOR = (
    "concurrency needs a dataset that threads can share, but they run queries on one DuckDBPyConnection, and would get "
    "each other's rows. Give each sample its own cursor(), or use concurrency=1"
)

_askers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()  # the thread of each one's latest query
_locks: dict[int, threading.RLock] = {}
_LOCKS = 61  # shared out by address, so that a tokenizer for each thread seldom waits
register_at_fork(after_in_child=_locks.clear)


def serialize_loaded_libraries() -> None:
    _guard_duckdb()
    for module, name, methods in _CALLS:
        cls = getattr(sys.modules.get(module), name, None)
        for method in methods if isinstance(cls, type) else ():
            if (function := getattr(cls, method, None)) and not hasattr(function, "_resilient_serial"):
                setattr(cls, method, _serial(function))


def _guard_duckdb() -> None:
    cls = getattr(sys.modules.get("duckdb"), "DuckDBPyConnection", None)
    if isinstance(cls, type) and not hasattr(vars(cls)["execute"], "_resilient_serial"):
        for name in [name for name in vars(cls) if name.startswith("fetch") or name in _DUCKDB_CALLS]:
            setattr(cls, name, _own_result(getattr(cls, name), is_query=name.startswith("execute")))


def _own_result(method: Callable[..., Any], *, is_query: bool) -> Callable[..., Any]:
    def checked(connection: object, *args: Any, **kwargs: Any) -> Any:
        if is_query:
            _askers[connection] = threading.get_ident()
        elif _askers.get(connection, threading.get_ident()) != threading.get_ident():
            raise Fatal(ValueError(_SHARED_CURSOR))
        return method(connection, *args, **kwargs)

    return _serial(checked)


def _serial(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def serial(self: object, *args: Any, **kwargs: Any) -> Any:
        with _locks.setdefault(id(self) % _LOCKS, threading.RLock()):
            return method(self, *args, **kwargs)

    vars(serial)["_resilient_serial"] = True
    return serial
