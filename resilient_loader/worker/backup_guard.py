"""Keep a backup worker from doing anything that shows outside it. It exits where it would have to."""

from __future__ import annotations

import ctypes
import os
import re
import socket
import ssl
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from resilient_loader.compat import linux, read_only, tcp
from resilient_loader.compat.cpython import package_of, stack_of
from resilient_loader.recovery.effects.tracker import EffectTracker
from resilient_loader.resources.isolation import replace_with_dead_socket
from resilient_loader.transport.status import REACHED_POSITION, REACHED_TASK, StatusPage

# The kernel stops the rest.
_CHANGES = {"os.fork", "os.kill", "os.killpg", "subprocess.Popen", "fcntl.flock", "fcntl.lockf", "socket.sendto"}
_HTTP_CLIENTS = {"http", "urllib3", "httpcore", "httpcore2", "aiohttp", "aiohappyeyeballs"}
_SENDERS = {socket.socket: ("send", "sendall"), ssl.SSLSocket: ("send", "sendall", "write"), ssl.SSLObject: ("write",)}
# A request that only reads, a tunnel through a proxy, or a TLS record, whose plain text has been looked at already.
_HARMLESS = re.compile(rb"(GET|HEAD) |CONNECT |[\x14-\x17]\x03|$")


def guard(status: StatusPage, effects: EffectTracker) -> None:
    """Call this before any of the user's code runs."""

    def checked(send: Callable[..., Any]) -> Callable[..., Any]:
        def checked_send(connection: Any, data: Any, *args: Any) -> Any:
            if getattr(connection, "family", None) != socket.AF_UNIX:  # Those are this process's own pairs.
                if not (match := _HARMLESS.match(data)):
                    _halt()
                if match[1]:
                    show_progress(status, *effects.stamp())
            return send(connection, data, *args)

        return checked_send

    if effects.channels.channels or not linux.AVAILABLE:
        _halt()
    sys.dont_write_bytecode = True
    with open(os.devnull, "wb") as null:
        for fd in [1, 2, *(fd for fd, _ in linux.open_descriptors() if linux.is_write_only(fd))]:
            os.dup2(null.fileno(), fd)
    replace_with_dead_socket(list(tcp.connections()))
    for cls, names in _SENDERS.items():
        for name in names:
            setattr(cls, name, checked(getattr(cls, name)))
    _let_http_clients_connect()
    if not read_only.enter(ctypes.addressof(ctypes.c_char.from_buffer(status.header))):
        _halt()
    sys.addaudithook(_audit)


def show_progress(status: StatusPage, task: int, position: int) -> None:
    """This is written beforehand, because a backup that the kernel halts has no last word."""
    status.header[REACHED_POSITION], status.header[REACHED_TASK] = position, task + 1


def _let_http_clients_connect() -> None:
    """The kernel cannot tell which client connects. So these do it on a thread from before the kernel was asked."""
    exempt = ThreadPoolExecutor(1)
    exempt.submit(int).result()

    def delegated(call: Callable[..., Any], *, only_for_http: bool) -> Callable[..., Any]:
        def delegate(*args: Any, **kwargs: Any) -> Any:
            if only_for_http and _HTTP_CLIENTS.isdisjoint(map(package_of, stack_of(sys._getframe()))):
                _halt()
            return exempt.submit(call, *args, **kwargs).result()

        return delegate

    for holder, name in [(socket.socket, "connect"), (socket.socket, "connect_ex"), (socket, "getaddrinfo")]:
        setattr(holder, name, delegated(getattr(holder, name), only_for_http=holder is socket.socket))


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "socket.bind":  # urllib3 binds to find out whether there is IPv6.
        halts = _HTTP_CLIENTS.isdisjoint(map(package_of, stack_of(sys._getframe())))
    elif event == "open":  # The kernel answers these with an error, which the dataset might go on from.
        path, _, flags = args
        halts = type(path) is not int and flags & os.O_CREAT and not (flags & os.O_EXCL and os.path.lexists(path))
    else:
        halts = event in _CHANGES or (event == "os.mkdir" and not os.path.lexists(args[0]))
    if halts:
        _halt()


def _halt() -> NoReturn:
    os._exit(0)
