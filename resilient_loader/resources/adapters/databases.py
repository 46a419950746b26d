"""Clients of database servers. A pool connects anew by itself; a bare connection holds a session, and cannot."""

import inspect
import os
import random
from typing import Any

from resilient_loader.errors import ResourceError
from resilient_loader.resources.adapters.base import Adapter, Reduction, always, by_state, keep, refuse, with_state

_REFUSE_CONNECTION = refuse("it is a live connection, whose session cannot be shared or copied")
_POOL_OPTIONS = {"pool_pre_ping": "_pre_ping", "pool_recycle": "_recycle", "pool_reset_on_return": "_reset_on_return"}


def _postgres_descriptor(connection: Any) -> int:
    return -1 if connection.closed else int(connection.fileno())


def _mysql_descriptor(connection: Any) -> int:
    return -1 if connection._sock is None else int(connection._sock.fileno())


def _psycopg_pool_options(pool: Any) -> dict[str, object]:
    """Each argument of the constructor is kept under its own name, or that name made private."""
    from psycopg_pool import ConnectionPool

    names = inspect.signature(ConnectionPool).parameters.keys() - {"open"}
    options = {name: getattr(pool, f"_{name}" if f"_{name}" in vars(pool) else name) for name in names}
    return {**options, "open": not pool.closed}


def _start_psycopg_pool(pool: Any, options: dict[str, Any]) -> None:
    from psycopg_pool import ConnectionPool

    # Its threads would draw each connection's lifetime from `random`, in between the dataset's own draws.
    pool._jitter = lambda value, least, most: value * (1 + random.SystemRandom().uniform(least, most))
    ConnectionPool.__init__(pool, **options)


def _reset_psycopg_pool(pool: Any) -> None:
    """Start the pool anew. Only its threads make connections, and a fork has none of them."""
    keep(dict(vars(pool)))
    _start_psycopg_pool(pool, _psycopg_pool_options(pool))


def _renew_psycopg_pool(pool: Any) -> None:
    if not pool.closed:
        getattr(pool, "drain", pool.check)()  # before 3.3, only broken connections can be dropped


def _widen_psycopg_pool(pool: Any, size: int) -> None:
    if 0 < pool.max_size < size and not pool.closed:
        pool.resize(pool.min_size, size)


def _reduce_psycopg_pool(pool: Any) -> Reduction:
    from psycopg_pool import ConnectionPool

    added = {name: vars(pool)[name] for name in vars(pool).keys() - vars(ConnectionPool(open=False)).keys()}
    return with_state(_new_psycopg_pool, (type(pool), _psycopg_pool_options(pool)), added)


def _new_psycopg_pool(cls: type, options: dict[str, Any]) -> object:
    pool: object = object.__new__(cls)
    _start_psycopg_pool(pool, options)
    return pool


def _has_queue(engine: Any) -> bool:
    from sqlalchemy.pool import QueuePool

    return isinstance(engine.pool, QueuePool)


def _reset_engine(engine: Any) -> None:
    if engine.dialect.name != "sqlite":  # an in-memory database would be lost with its connection
        keep(engine.pool)
        engine.dispose(close=False)


def _renew_engine(engine: Any) -> None:
    if engine.dialect.name != "sqlite" and _has_queue(engine):
        engine.dispose()  # closes only the connections that are checked in


def _widen_engine(engine: Any, size: int) -> None:
    if _has_queue(engine) and 0 < engine.pool.size() < size:
        pool = engine.pool
        with pool._overflow_lock:
            pool._overflow -= size - pool.size()  # it counts connections, starting from minus the size
            pool._pool.maxsize = size


def _reduce_engine(engine: Any) -> Reduction:
    pool = engine.pool
    if engine.dialect.name == "sqlite" and not os.path.exists((engine.url.database or "").removeprefix("file:")):
        raise ResourceError("its database is in memory")
    if _has_listeners(engine):
        raise ResourceError("its event listeners would be lost")
    options = {name: getattr(pool, attribute) for name, attribute in _POOL_OPTIONS.items()}
    options.update(poolclass=type(pool), echo=engine.echo, hide_parameters=engine.hide_parameters)
    options.update(execution_options=dict(engine.get_execution_options()), **_dialect_options(engine))
    if _has_queue(engine):
        options.update(pool_size=pool.size(), max_overflow=pool._max_overflow, pool_timeout=pool.timeout())
    if _is_sqlalchemys(pool._creator):
        given = inspect.getclosurevars(pool._creator).nonlocals["cparams"]
        options["connect_args"] = {name: value for name, value in given.items() if name != "context"}
    else:
        options["creator"] = pool._creator
    return _create_engine, (engine.url, options)


def _is_sqlalchemys(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("sqlalchemy.")


def _has_listeners(engine: Any) -> bool:
    events = engine.pool.dispatch
    listeners = [listener for name in events._event_names for listener in getattr(events, name)]
    return bool(engine._has_events or engine.dialect._has_events) or not all(map(_is_sqlalchemys, listeners))


def _dialect_options(engine: Any) -> dict[str, object]:
    """The arguments of the dialect, such as `json_deserializer`, that are not at their defaults."""
    from sqlalchemy import create_engine, util

    dialect, plain = engine.dialect, create_engine(engine.url).dialect
    options = {"isolation_level": dialect._on_connect_isolation_level} if dialect._on_connect_isolation_level else {}
    for name in util.get_cls_kwargs(type(dialect)):
        for attribute in (name, f"_{name}"):
            if attribute in vars(plain) and getattr(dialect, attribute) != getattr(plain, attribute):
                options[name] = getattr(dialect, attribute)
    return options


def _create_engine(url: object, options: dict[str, Any]) -> object:
    from sqlalchemy import create_engine

    return create_engine(url, **options)  # type: ignore[call-overload]


def _reset_redis_connection(connection: Any) -> None:
    connection.disconnect()  # in another process than its own, this closes without a shutdown
    connection.pid = os.getpid()


def _reduce_redis_pool(pool: Any) -> Reduction:
    """Send it without connections. With a wrong `pid`, the pool resets itself on first use."""
    held = {"_available_connections", "_in_use_connections", "_connections", "pool"} & vars(pool).keys()
    return by_state(pool, pid=-1, **{name: [] for name in held})


def _redis_locks(pool: Any) -> list[object]:
    return [pool._fork_lock, getattr(pool, "_lock", None)]


def _widen_redis_pool(pool: Any, size: int) -> None:
    pool.max_connections = max(pool.max_connections, size)


ADAPTERS = (
    Adapter("psycopg", "BaseConnection", connection=_postgres_descriptor, reduce=_REFUSE_CONNECTION),
    Adapter("psycopg2.extensions", "connection", connection=_postgres_descriptor, reduce=_REFUSE_CONNECTION),
    Adapter(
        "pymysql.connections",
        "Connection",
        connection=_mysql_descriptor,
        reduce=_REFUSE_CONNECTION,
        thread_unsafe=always,
    ),
    Adapter(
        "psycopg_pool",
        "ConnectionPool",
        after_fork=_reset_psycopg_pool,
        renew=_renew_psycopg_pool,
        widen=_widen_psycopg_pool,
        reduce=_reduce_psycopg_pool,
    ),
    Adapter(
        "sqlalchemy.engine",
        "Engine",
        after_fork=_reset_engine,
        renew=_renew_engine,
        widen=_widen_engine,
        reduce=_reduce_engine,
    ),
    Adapter(
        "redis",
        "Redis",
        parts=lambda client: [
            client.connection_pool,
            client.connection,
            getattr(client, "single_connection_lock", None),
        ],
        reduce=lambda client: by_state(client, connection=None),
    ),
    Adapter(
        "redis",
        "ConnectionPool",
        parts=_redis_locks,
        renew=lambda pool: pool.disconnect(inuse_connections=False),
        widen=_widen_redis_pool,
        reduce=_reduce_redis_pool,
    ),
    # It disconnects without a lock, so renewing it could cut a request in flight. It drops broken connections itself.
    Adapter("redis", "BlockingConnectionPool", parts=_redis_locks, reduce=_reduce_redis_pool),
    Adapter("redis.connection", "AbstractConnection", after_fork=_reset_redis_connection),
)
