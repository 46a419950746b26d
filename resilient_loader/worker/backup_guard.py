"""Keep a backup worker from doing anything that shows outside it. It exits where it would have to."""

from __future__ import annotations

import os
import re
import socket
import ssl
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from resilient_loader.compat import linux
from resilient_loader.resources.effects.requests import package_of
from resilient_loader.resources.effects.tracker import EffectTracker
from resilient_loader.resources.pending_requests import stack_of
from resilient_loader.transport.status import HALTED_POSITION, HALTED_TASK, StatusPage

_CHANGES = {
    *("os.remove", "os.rename", "os.rmdir", "os.link", "os.symlink", "os.truncate"),
    *("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork", "os.kill", "os.killpg"),
    *("fcntl.flock", "fcntl.lockf", "socket.sendto"),
}
_HTTP_CLIENTS = {"http", "urllib3", "httpcore", "httpcore2", "aiohttp", "aiohappyeyeballs"}
_SENDERS = {socket.socket: ("send", "sendall"), ssl.SSLSocket: ("send", "sendall", "write"), ssl.SSLObject: ("write",)}
# A request that only reads, a tunnel through a proxy, or a TLS record, whose plain text has been looked at already.
_HARMLESS = re.compile(rb"(GET|HEAD) |CONNECT |[\x14-\x17]\x03|$")


def guard(status: StatusPage, effects: EffectTracker) -> None:
    """Call this before any of the user's code runs."""

    def halt() -> NoReturn:
        """Say where, if that is past the answer to a request, which is all that the backup may have had to show."""
        task, position = effects.stamp()
        if effects.requests.latest_get == (task, position):
            status.header[HALTED_POSITION], status.header[HALTED_TASK] = position, task + 1
        os._exit(0)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event in ("socket.connect", "socket.bind"):  # urllib3 binds to find out whether there is IPv6.
            halts = _HTTP_CLIENTS.isdisjoint(map(package_of, stack_of(sys._getframe())))
        else:
            halts = event in _CHANGES or (event == "open" and _writes(args[0], args[2]))
        if halts:
            halt()

    def checked(send: Callable[..., Any]) -> Callable[..., Any]:
        def checked_send(connection: Any, data: Any, *args: Any) -> Any:
            if getattr(connection, "family", None) != socket.AF_UNIX:  # Those are this process's own pairs.
                if not (match := _HARMLESS.match(data)):
                    halt()
                if match[1]:
                    effects.requests.latest_get = effects.stamp()
            return send(connection, data, *args)

        return checked_send

    if effects.channels.channels:
        halt()
    sys.dont_write_bytecode = True
    with open(os.devnull, "wb") as null:
        for fd in [1, 2, *(fd for fd, _ in linux.open_descriptors() if linux.is_write_only(fd))]:
            os.dup2(null.fileno(), fd)
    for cls, names in _SENDERS.items():
        for name in names:
            setattr(cls, name, checked(getattr(cls, name)))
    sys.addaudithook(audit)


def _writes(path: Any, flags: int) -> bool:
    if type(path) is int or path == os.devnull or (flags & os.O_EXCL and os.path.lexists(path)):
        return False
    return bool(flags & (os.O_CREAT | os.O_TRUNC | os.O_WRONLY))
