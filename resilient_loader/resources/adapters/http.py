"""HTTP clients and sockets. A client keeps its identity, headers and hooks; only its connections are exchanged."""

import contextlib
import socket
from typing import Any

from resilient_loader.errors import ResourceError
from resilient_loader.resources.adapters.base import Adapter, Reduction, always, by_state, swap


def _no_pools(manager: Any) -> Any:
    return type(manager.pools)(manager.pools._maxsize, dispose_func=manager.pools.dispose_func)


def renew_manager(manager: Any) -> None:
    manager.pools = _no_pools(manager)  # a request in flight keeps its old pool alive until it ends


def reset_manager(manager: Any) -> None:
    swap(manager, pools=_no_pools(manager))


def widen_manager(manager: Any, size: int) -> None:
    if manager.connection_pool_kw.get("maxsize", 1) < size:
        manager.connection_pool_kw["maxsize"] = size  # part of each pool's key, so new pools follow


def _empty_queue(pool: Any) -> Any:
    if pool.pool is None:
        return None
    connections = type(pool.pool)(pool.pool.maxsize)
    connections.queue.extend([None] * connections.maxsize)
    return connections


def _renew_pool(pool: Any) -> None:
    """Close the idle connections. The queue stays, because a request in flight will put its connection back there."""
    if (connections := pool.pool) is None:
        return
    with connections.mutex:
        idle = list(connections.queue)
        connections.queue.clear()
        connections.queue.extend([None] * len(idle))
    for connection in filter(None, idle):
        connection.close()


def _widen_pool(pool: Any, size: int) -> None:
    if (connections := pool.pool) is None:
        return
    with connections.mutex:
        while 0 < connections.maxsize < size:
            connections.maxsize += 1
            connections.queue.insert(0, None)
        connections.not_empty.notify_all()


def _managers(transport: Any) -> list[Any]:
    return [transport.poolmanager, *transport.proxy_manager.values()]


def _renew_transport(transport: Any) -> None:
    for manager in _managers(transport):
        renew_manager(manager)


def _reset_transport(transport: Any) -> None:
    for manager in _managers(transport):
        reset_manager(manager)


def _widen_transport(transport: Any, size: int) -> None:
    transport._pool_maxsize = max(transport._pool_maxsize, size)
    for manager in _managers(transport):
        widen_manager(manager, size)


def _idle_httpcore(pool: Any) -> dict[str, object]:
    return {"_connections": [], "_requests": [], "_optional_thread_lock": type(pool._optional_thread_lock)()}


def _renew_httpcore(pool: Any) -> None:
    with pool._optional_thread_lock:
        reserved = [request.connection for request in pool._requests]
        idle = [connection for connection in pool._connections if connection.is_idle() and connection not in reserved]
        pool._connections[:] = [connection for connection in pool._connections if connection not in idle]
    for connection in idle:
        connection.close()


def _widen_httpcore(pool: Any, size: int) -> None:
    pool._max_connections = max(pool._max_connections, size)
    pool._max_keepalive_connections = max(pool._max_keepalive_connections, size)


def _httpx_parts(client: Any) -> list[object]:
    return [client._transport, *client._mounts.values(), client._cookies.jar, client._auth]


def _unconnected() -> dict[str, object]:
    return {"sock": None, "_buffer": [], "_HTTPConnection__response": None, "_HTTPConnection__state": "Idle"}


def _disconnect(connection: Any) -> None:
    """Unlike `close()`, this lets a response that is still being read go on to its end."""
    if connection.sock is not None:
        connection.sock.close()
    vars(connection).update(_unconnected())


def _stream_descriptor(sock: socket.socket) -> int:
    with contextlib.suppress(OSError):
        if sock.type == socket.SOCK_STREAM and sock.getpeername():  # a socket pair has no name, and is for sharing
            return sock.fileno()
    return -1


def _check_socket(sock: socket.socket) -> Reduction | None:
    if _stream_descriptor(sock) >= 0:
        raise ResourceError("it is a live connection, which workers may share only if it is listed in `keep_shared`")
    return None


ADAPTERS = (
    Adapter(
        "urllib3",
        "PoolManager",
        after_fork=reset_manager,
        renew=renew_manager,
        widen=widen_manager,
        settings=("headers",),
        reduce=lambda manager: by_state(manager, pools=_no_pools(manager)),
    ),
    Adapter(
        "urllib3",
        "HTTPConnectionPool",
        after_fork=lambda pool: swap(pool, pool=_empty_queue(pool)),
        renew=_renew_pool,
        widen=_widen_pool,
        settings=("headers",),
        reduce=lambda pool: by_state(pool, pool=_empty_queue(pool)),
    ),
    Adapter(
        "requests",
        "Session",
        parts=lambda session: [*session.adapters.values(), session.cookies, session.auth],
        settings=("headers", "params"),
    ),
    Adapter(
        "requests.adapters", "HTTPAdapter", after_fork=_reset_transport, renew=_renew_transport, widen=_widen_transport
    ),
    *(
        Adapter(module, "Client", parts=_httpx_parts, settings=("_headers", "_params"))
        for module in ("httpx", "httpx2")
    ),
    *(
        Adapter(
            module,
            "ConnectionPool",
            after_fork=lambda pool: swap(pool, **_idle_httpcore(pool)),
            renew=_renew_httpcore,
            widen=_widen_httpcore,
            reduce=lambda pool: by_state(pool, **_idle_httpcore(pool)),
        )
        for module in ("httpcore", "httpcore2")
    ),
    Adapter(
        "http.client",
        "HTTPConnection",
        after_fork=lambda connection: swap(connection, **_unconnected()),
        renew=_disconnect,
        reduce=lambda connection: by_state(connection, **_unconnected()),
        thread_unsafe=always,
    ),
    # It may be back in its pool, and in another thread's hands: only the pool can renew it.
    Adapter("urllib3.connection", "HTTPConnection", reduce=lambda connection: by_state(connection, **_unconnected())),
    Adapter(
        "socket",
        "socket",
        reduce=_check_socket,
        connection=_stream_descriptor,
        thread_unsafe=lambda sock: _stream_descriptor(sock) >= 0,
    ),
)
