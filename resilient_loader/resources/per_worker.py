"""A proxy for a client that must not be shared: each process builds its own."""

from __future__ import annotations

import itertools
import operator
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from resilient_loader import random_state
from resilient_loader.compat.forks import register_at_fork
from resilient_loader.resources.adapters import reopening
from resilient_loader.resources.adapters.base import keep

T = TypeVar("T")

_keys = itertools.count()


class _Clients:
    """This process's clients. In the proxies, `ObjectGraph` would take them for handles that workers share."""

    def __init__(self) -> None:
        self.built: dict[int, dict[int | None, Any]] = {}  # by proxy, then by thread
        self.locks: dict[int, threading.RLock] = {}
        self.dropped: set[int] = set()  # the proxies that have lost a client to a failure
        self.thread = threading.local()

    def drop_when_thread_ends(self) -> None:
        """Each epoch may bring new fetch threads, whose connections would otherwise pile up."""
        if not hasattr(self.thread, "token"):
            self.thread.token = token = threading.Event()  # any object that takes a weak reference
            weakref.finalize(token, self._drop, os.getpid(), threading.get_ident()).atexit = False

    def _drop(self, pid: int, thread: int) -> None:
        if os.getpid() == pid:  # a fork ends the other threads too, but their clients are the parent's
            for built in list(self.built.values()):
                built.pop(thread, None)


_clients = _Clients()


def _reset_after_fork() -> None:
    global _clients
    keep(_clients)  # finalizing the parent's client could end the parent's session
    _clients = _Clients()


register_at_fork(after_in_child=_reset_after_fork)


def per_worker(factory: Callable[[], T], *, per_thread: bool = False) -> T:
    """A proxy for `factory()`, which is built on first use in each process, and built again before a retry.

        self.db = per_worker(lambda: psycopg.connect(dsn))

    With `per_thread=True`, each thread has its own, as `concurrency` needs for a client that is not thread-safe.
    """
    if not callable(factory):
        raise TypeError(f"per_worker needs a function that builds the client, but got {factory!r}")
    return cast(T, PerWorker(factory, per_thread))


class PerWorker:
    __slots__ = ("__weakref__", "_per_worker")
    _per_worker: tuple[int, Callable[[], Any], bool]

    def __init__(self, factory: Callable[[], Any], per_thread: bool) -> None:
        key = next(_keys)
        object.__setattr__(self, "_per_worker", (key, factory, per_thread))
        weakref.finalize(self, _discard, key).atexit = False

    def __getattr__(self, name: str) -> Any:
        if name in ("__deepcopy__", "__getstate__", "__setstate__", "__dict__"):
            raise AttributeError(name)
        return getattr(_client_of(self), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_client_of(self), name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return PerWorker, self._per_worker[1:]

    def __repr__(self) -> str:
        return f"per_worker({self._per_worker[1]!r})"


def _forward(operation: Any) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: operation(_client_of(self), *args, **kwargs)


# Python looks these up on the class, past `__getattr__`.
for _name, _operation in {
    "__bool__": bool,
    "__call__": lambda client, /, *args, **kwargs: client(*args, **kwargs),
    "__contains__": operator.contains,
    "__delitem__": operator.delitem,
    "__enter__": lambda client: client.__enter__(),
    "__exit__": lambda client, *exc_info: client.__exit__(*exc_info),
    "__getitem__": operator.getitem,
    "__iter__": iter,
    "__len__": len,
    "__next__": next,
    "__setitem__": operator.setitem,
}.items():
    setattr(PerWorker, _name, _forward(_operation))


def _client_of(proxy: PerWorker) -> Any:
    key, factory, per_thread = proxy._per_worker
    owner = threading.get_ident() if per_thread else None
    built = _clients.built.setdefault(key, {})
    try:
        return built[owner]
    except KeyError:
        pass
    with _clients.locks.setdefault(key, threading.RLock()), reopening():
        if owner in built:
            return built[owner]
        if (check_client := getattr(_clients.thread, "check_client", None)) is not None:
            check_client(client := factory(), per_thread)  # undoing its draws would undo those of the other threads
        elif key in _clients.dropped or threading.current_thread() is threading.main_thread():
            with random_state.preserved():  # a rebuilt client must leave the same random numbers as one that lasted
                client = factory()
        else:  # this thread prefetches for a training loop, which may be drawing
            client = factory()
        built[owner] = client
        if per_thread:
            _clients.drop_when_thread_ends()
        return client


def _discard(key: int) -> None:
    _clients.built.pop(key, None)
    _clients.locks.pop(key, None)
    _clients.dropped.discard(key)


def rebuild(proxies: list[PerWorker] | None, *, shared: bool) -> None:
    """Drop this thread's clients, and the `shared` ones if asked; for every proxy if `proxies` is None.

    They are not closed: another thread may be using one, and a factory may return an object that others hold too.
    """
    keys = list(_clients.built) if proxies is None else [proxy._per_worker[0] for proxy in proxies]
    _clients.dropped.update(keys)
    for key in keys:
        built = _clients.built.get(key, {})
        built.pop(threading.get_ident(), None)
        if shared:
            built.pop(None, None)


def shared_client(proxy: PerWorker) -> Any:
    """The client that all of this process's threads use, if one has been built."""
    return _clients.built.get(proxy._per_worker[0], {}).get(None)


def register_fetch_thread(check_client: Callable[[Any, bool], None]) -> None:
    """Declare that this thread fetches beside others. `check_client(client, per_thread)` sees its new clients."""
    _clients.thread.check_client = check_client
