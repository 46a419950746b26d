"""Locks and thread pools. A fork keeps them as they were, without the threads that would release or serve them."""

import queue
import sys
import threading
from collections import deque
from typing import Any

from resilient_loader.errors import ResourceError
from resilient_loader.resources.adapters.base import Adapter, Reduction, by_state, keep, refuse, swap, with_state


def _free_lock(lock: Any) -> None:
    if lock.locked():
        lock._at_fork_reinit()


def _free_rlock(lock: Any) -> None:
    if not lock._is_owned():
        lock._at_fork_reinit()


def _is_held(lock: Any) -> bool:
    is_ours = hasattr(lock, "_is_owned") and lock._is_owned()
    return repr(lock).startswith("<locked") and not is_ours  # an RLock has no `locked()` before Python 3.14


def _refill(semaphore: Any) -> None:
    semaphore._value = semaphore._initial_value


def _reduce_simple_queue(items: Any) -> Reduction:
    if not items.empty():
        raise ResourceError("its items cannot be read without taking them")
    return queue.SimpleQueue, ()


def _local_values(local: threading.local) -> dict[str, Any]:
    return dict(threading.local.__getattribute__(local, "__dict__"))


def _reduce_local(local: threading.local) -> Reduction:
    """Like a fork, the copy has the values of the thread that starts the workers."""
    constructor = getattr(type(local).__init__, "__code__", None)
    if constructor is not None and constructor.co_argcount + constructor.co_kwonlyargcount > 1:
        raise ResourceError("the arguments that it gives to `__init__` on each thread cannot be read")
    return with_state(_new_local, (type(local),), _local_values(local))


def _new_local(cls: type[threading.local]) -> threading.local:
    return threading.local.__new__(cls)


def _idle_executor() -> dict[str, object]:
    return {
        "_work_queue": queue.SimpleQueue(),
        "_threads": set(),
        "_idle_semaphore": threading.Semaphore(0),
        "_shutdown_lock": threading.Lock(),
    }


def _restart_pool(pool: Any) -> None:
    if pool._state == "RUN":
        keep(dict(vars(pool)))
        _start_pool(pool, (pool._processes, pool._initializer, pool._initargs))


def _start_pool(pool: Any, args: tuple[Any, ...]) -> None:
    from multiprocessing.pool import ThreadPool

    ThreadPool.__init__(pool, *args)


def _reduce_pool(pool: Any) -> Reduction:
    return object.__new__, (type(pool),), (pool._processes, pool._initializer, pool._initargs), None, None, _start_pool


def _check_semaphore(lock: Any) -> None:
    if sys.platform != "win32" and lock._semlock.name is None:  # some versions of Python would crash on it
        raise ResourceError(
            "it was made for the fork start method; make it with `multiprocessing.get_context('spawn')`, "
            "which suits every start method"
        )


ADAPTERS = (
    Adapter("_thread", "LockType", after_fork=_free_lock, held=_is_held, reduce=lambda lock: (threading.Lock, ())),
    Adapter("_thread", "RLock", after_fork=_free_rlock, held=_is_held, reduce=lambda lock: (threading.RLock, ())),
    Adapter(
        "threading",
        "Condition",
        parts=lambda condition: [condition._lock],
        after_fork=lambda condition: condition._waiters.clear(),
        held=lambda condition: _is_held(condition._lock),
        reduce=lambda condition: by_state(condition, _waiters=deque()),
    ),
    Adapter(
        "threading",
        "BoundedSemaphore",
        parts=lambda semaphore: [semaphore._cond],
        after_fork=_refill,
        held=lambda semaphore: not semaphore._value,
        reduce=lambda semaphore: by_state(semaphore, _value=semaphore._initial_value),
    ),
    Adapter("threading", "Thread", reduce=refuse("a thread runs in one process only")),
    Adapter(
        "threading",
        "local",
        parts=lambda local: _local_values(local).values(),
        reduce=_reduce_local,
        one_thread_per_part=True,
    ),
    Adapter(
        "queue",
        "Queue",
        parts=lambda items: [items.not_empty, items.not_full, items.all_tasks_done, items.queue],
        one_thread_per_part=True,
    ),
    Adapter("queue", "SimpleQueue", reduce=_reduce_simple_queue),
    Adapter(
        "concurrent.futures.thread",
        "ThreadPoolExecutor",
        after_fork=lambda executor: swap(executor, **_idle_executor()),
        reduce=lambda executor: by_state(executor, **_idle_executor()),
    ),
    Adapter("multiprocessing.pool", "ThreadPool", after_fork=_restart_pool, reduce=_reduce_pool),
    Adapter("multiprocessing.synchronize", "SemLock", reduce=_check_semaphore, between_processes=True),
    Adapter("multiprocessing.queues", "Queue", between_processes=True),
    Adapter("multiprocessing.queues", "SimpleQueue", between_processes=True),
    Adapter("multiprocessing.connection", "_ConnectionBase", between_processes=True),
    # A proxy connects anew in each process, and a killed client starves nobody unless it held a remote lock.
    Adapter("multiprocessing.managers", "BaseProxy"),
    Adapter("multiprocessing.managers", "AcquirerProxy", between_processes=True),
)
