"""Watch what a second try takes from outside its process. The patches for that are in place only while it runs."""

from __future__ import annotations

import enum
import os
import random
import re
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from resilient_loader.compat import linux, tcp, writes
from resilient_loader.compat.cpython import PATHLIB_CALLS, package_of
from resilient_loader.compat.forks import register_at_fork
from resilient_loader.compat.patches import Patch, Patches
from resilient_loader.downloads.download import OF_A_STORE

_READS_ONLY = re.compile(rb"(GET|HEAD) \S+ HTTP/")
_SAYS_NOTHING = re.compile(rb"CONNECT |[\x14-\x17]\x03|$")  # A TLS record's plain text has been seen already.
_HEAD_BYTES = 8192


class Look(enum.Enum):
    """What a try is about to do with a path."""

    STAT = enum.auto()
    LIST = enum.auto()
    READ = enum.auto()
    APPEND = enum.auto()
    REWRITE = enum.auto()
    RENAME = enum.auto()


class _Inside(threading.local):
    a_listener = False


_inside = _Inside()
_watches: list[SecondTry] = []


class SecondTry:
    """A context. `is_own` says whether the calling thread works for this try, and `on_look` hears of each path."""

    def __init__(
        self, is_own: Callable[[], bool], on_look: Callable[[str, Look], None] = lambda path, look: None
    ) -> None:
        self._is_own, self._on_look, self._thread = is_own, on_look, threading.get_ident()
        self.paths: set[str] = set()
        self.has_read = False  # a file, by any code
        self.has_used_network = False  # on any thread, because a client may have one of its own
        self._only_reads, self._is_running = True, False
        self.may_vary = False  # It has read a clock or fresh entropy, written a file, or run a program.
        self._requests: set[bytes] = set()
        self._seen_sockets: set[int] = set()

    def __enter__(self) -> SecondTry:
        self._traffic, self._reads = dict(_traffic()), writes.reads_so_far()
        _PATCHES.apply()
        _watches.append(self)
        self._is_running = True
        return self

    def __exit__(self, *exc_info: object) -> None:
        _watches.remove(self)
        _PATCHES.remove()
        self.has_read |= writes.reads_so_far() - self._reads > 1  # The first count has taken one itself.
        self._look_at_traffic()
        self._is_running = False

    @property
    def is_repeatable(self) -> bool:
        """Whether it has used nothing but files and HTTP GETs, each for another thing."""
        self._look_at_traffic()
        return self._only_reads

    def _look_at_traffic(self) -> None:
        if self._is_running and (talked := {inode for inode, _ in set(_traffic()) - self._traffic.items()}):
            self.has_used_network = True
            self._only_reads &= talked <= self._seen_sockets  # Otherwise a C library has talked, to whom is unknown.

    def _look(self, path: str, look: Look) -> None:
        self.paths.add(path)
        self.has_read |= look is Look.READ
        self._on_look(path, look)

    def _send(self, connection: Any, data: Any) -> None:
        if getattr(connection, "family", None) == getattr(socket, "AF_UNIX", 0):  # such as an event loop's wakeup
            self._only_reads &= not (self._is_own() and connection.getpeername())
            return
        self.has_used_network = True
        if isinstance(connection, socket.socket):
            self._seen_sockets.add(os.fstat(connection.fileno()).st_ino)
        head = bytes(memoryview(data)[:_HEAD_BYTES])
        if self._is_own() and not _SAYS_NOTHING.match(head):
            line = _READS_ONLY.match(head)
            is_polling = line is not None and line[0] in self._requests and not OF_A_STORE.search(head)
            self._only_reads &= line is not None and not is_polling
            self._requests.add(line[0] if line else b"")


def on_path(target: Any, look: Look) -> None:
    if _watches and not _inside.a_listener and isinstance(target, str | bytes | os.PathLike):
        _inside.a_listener = True
        try:
            path = os.path.abspath(os.fsdecode(target))
            for watch in list(_watches):
                if watch._is_own() and not path.startswith("/proc/"):
                    watch._look(path, look)
        except (OSError, TypeError, ValueError):
            pass  # The call has bad arguments, and is about to say so itself.
        finally:
            _inside.a_listener = False


def on_effect(*, is_repeatable: bool = True) -> None:
    """The calling thread writes a file or, unless `is_repeatable`, starts a program."""
    for watch in list(_watches):
        if watch._is_own():
            watch.may_vary, watch._only_reads = True, watch._only_reads and is_repeatable


def on_connect() -> None:
    for watch in list(_watches):
        watch.has_used_network = True


def _looks(look: Look, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    on_path(args[0] if args else kwargs.get("path", "."), look)
    return original(*args, **kwargs)


def _sends(original: Callable[..., Any], connection: Any, data: Any, /, *args: Any, **kwargs: Any) -> Any:
    for watch in list(_watches):
        try:
            watch._send(connection, data)
        except (OSError, TypeError, ValueError):
            break  # The call is about to fail too.
    return original(connection, data, *args, **kwargs)


def _varies(is_clock: bool, original: Callable[..., Any], /, *args: Any) -> Any:
    """The standard library reads the clock for its own ends, as for a line in a log."""
    if not is_clock or package_of(sys._getframe(2)) not in {*sys.stdlib_module_names, "resilient_loader"}:
        for watch in list(_watches):
            watch.may_vary |= watch._thread == threading.get_ident()
    return original(*args)


def _traffic() -> Iterator[tuple[int, int]]:
    """Each TCP connection's inode, and the bytes that it has moved."""
    for fd in tcp.connections() if linux.AVAILABLE else ():
        if facts := tcp.facts_of(fd):
            try:
                yield os.fstat(fd).st_ino, facts.bytes_moved
            except OSError:
                continue


_HOLDERS = (os, PATHLIB_CALLS)
_PATCHES = Patches(
    lambda: (
        *(Patch(it, name, partial(_looks, Look.STAT)) for it in _HOLDERS for name in ("stat", "lstat", "access")),
        *(Patch(it, name, partial(_looks, Look.LIST)) for it in _HOLDERS for name in ("listdir", "scandir")),
        *(Patch(socket.socket, name, _sends) for name in ("send", "sendall")),
        Patch(ssl.SSLSocket, "send", _sends),
        Patch(ssl.SSLObject, "write", _sends),
        *(Patch(time, name, partial(_varies, True)) for name in ("time", "monotonic")),
        Patch(os, "urandom", partial(_varies, False)),
        Patch(random, "_urandom", partial(_varies, False)),
    )
)

register_at_fork(after_in_child=_watches.clear)
