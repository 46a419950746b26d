"""Tell when an error comes from a connection that the loader has cut, and that does not reconnect."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import signal
import socket
import ssl
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

from resilient_loader.compat import linux
from resilient_loader.errors import ResourceError, describe
from resilient_loader.resources.edges import attributes_of
from resilient_loader.resources.isolation import Isolation, connection_of, replace_with_dead_socket
from resilient_loader.resources.object_graph import Node, ObjectGraph
from resilient_loader.retry.causes import causes

_HTTP_PACKAGES = ("http", "urllib", "urllib3")  # these connect anew for the next request
_UNCONNECTED = (errno.EPIPE, errno.ENOTCONN)  # what writing to a cut connection gives, and reading from it
_CAUSE = "was opened in the main process. Workers that shared it would read each other's answers, so it was cut"
_REMEDY = (
    "Wrap it in resilient_loader.per_worker(lambda: connect(...)), so that each worker has its own; "
    "or, if sharing it is safe, list it in keep_shared"
)


class CutConnections:
    """The connections that were cut in this process. It notices a write to an inherited one by its SIGPIPE."""

    def __init__(self, isolation: Isolation | None = None) -> None:
        self._descriptors = isolation.cut if isolation else set()
        self._bare = isolation.bare_connections if isolation else []
        self._drivers = {_package(type(node.obj).__module__) for node in self._bare}
        self._written_to = self._misses_writes = False
        self._reasons: dict[str, str] = {}  # for those that were cut after an error, by path
        if self._bare and signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN:
            signal.signal(signal.SIGPIPE, lambda *_: setattr(self, "_written_to", True))
            self._misses_writes = not self._notices_a_write()

    def _notices_a_write(self) -> bool:
        """gVisor sends no SIGPIPE for a socket."""
        with socket.socket() as dead, contextlib.suppress(OSError):
            dead.send(b"?")
        noticed, self._written_to = self._written_to, False
        return noticed

    def cut(self, node: Node, reason: str) -> bool:
        """Make any further use of a connection fail, and say whether that was possible. A pool will replace it."""
        if not linux.AVAILABLE or (fd := connection_of(node)) < 0:
            return False
        replace_with_dead_socket([fd])
        self._descriptors.add(fd)
        self._bare.append(node)
        self._drivers.add(_package(type(node.obj).__module__))
        self._reasons[node.path] = reason
        return True

    def explain(self, error: BaseException) -> ResourceError | None:
        """The error to raise instead, if a cut connection caused `error`. Ask only once retrying has not helped."""
        for link in causes(error) if self._descriptors else ():
            frames = _frames_of(link)
            if frames and (culprit := self._connection_at_fault(link, frames)):
                inherited = f"{culprit} {_CAUSE}, and it does not reconnect ({describe(link)}). {_REMEDY}"
                return ResourceError(self._reasons.get(culprit, inherited))
        return None

    def note_for(self, error: BaseException, inherited: ObjectGraph) -> str | None:
        """A note for an error of a client's own, if a cut connection seems to be behind it.

        The evidence is weaker than `explain` needs, so the error stays what it is. `inherited` is the graph that this
        worker was forked with.
        """
        for link in causes(error) if self._descriptors and not self._reasons else ():
            frames = _frames_of(link)
            client = _inherited_client(frames, inherited)
            if (frames and self._met_a_cut_socket(link, frames[-1])) or (client and _quotes_a_cut_socket(link)):
                return f"This error may be because the connection of {client or 'a client'} {_CAUSE}. {_REMEDY}."
        return None

    def hidden_error_warning(self, roots: Mapping[str, Any]) -> str | None:
        """After a batch that succeeded, a warning if the dataset may have written to a cut connection that it holds."""
        if not (self._written_to or self._misses_writes):
            return None
        hiding = f"The dataset {'seems to' if self._written_to else 'may'} use it and hide the error"
        self._written_to = self._misses_writes = False
        graph = ObjectGraph(roots)
        for node in self._bare:
            if graph.path_of(node.obj):
                signal.signal(signal.SIGPIPE, signal.SIG_IGN)
                return f"{node.path} {_CAUSE}. {hiding}. {_REMEDY}"
        return None

    def _met_a_cut_socket(self, error: BaseException, frame: FrameType) -> bool:
        """A client may swallow its socket's error and raise another, as paramiko raises EOFError."""
        handled = getattr(error.__context__, "errno", None)
        if not (self._written_to or isinstance(error, EOFError) or handled in _UNCONNECTED):
            return False
        at_hand = [*frame.f_locals.values(), *attributes_of(frame.f_locals.get("self")).values()]
        return any(issubclass(type(it), socket.socket) and it.fileno() in self._descriptors for it in at_hand)

    def _connection_at_fault(self, error: BaseException, frames: list[FrameType]) -> str | None:
        # A FUSE mount that has lost its daemon gives ENOTCONN too, but with a file's name.
        on_a_socket = isinstance(error, OSError) and error.filename is None
        unconnected = on_a_socket and getattr(error, "errno", None) in _UNCONNECTED
        from_driver = _package(type(error).__module__) in self._drivers
        if not (unconnected or from_driver or isinstance(error, ssl.SSLError)):
            return None
        nearby = ObjectGraph({"frame": frames[-1]})
        if held := next((node.path for node in self._bare if nearby.path_of(node.obj)), None):
            return held
        in_http = any(_package(frame.f_globals.get("__name__")) in _HTTP_PACKAGES for frame in frames)
        if not unconnected or (in_http and isinstance(error, BrokenPipeError)):
            return None
        # If the failing frame can reach any other pipe or socket, that may be the one that broke.
        ends = [node.obj for node in nearby.instances((socket.socket, io.FileIO))]
        nearby_fds = {-1 if getattr(end, "closed", False) else end.fileno() for end in ends}
        return "a connection" if nearby_fds <= self._descriptors else None


def _frames_of(error: BaseException) -> list[FrameType]:
    """Without those of the loader's patches."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return [frame for frame in frames if _package(frame.f_globals.get("__name__")) != "resilient_loader"]


def _inherited_client(frames: list[FrameType], inherited: ObjectGraph) -> str | None:
    """The path of the outermost object in the package that raised, if it was inherited and no adapter renews it."""
    packages = [_package(frame.f_globals.get("__name__")) for frame in frames]
    clients = [frame.f_locals.get("self") for frame, name in zip(frames, packages, strict=True) if name == packages[-1]]
    renewed = {id(node.obj) for node in inherited.handles}
    paths = (inherited.path_of(client) for client in clients if id(client) not in renewed)
    return next(filter(None, paths), None)


def _quotes_a_cut_socket(error: BaseException) -> bool:
    """Python cannot see the socket of a client such as gRPC, but its error repeats the system's message."""
    return not isinstance(error, OSError) and any(os.strerror(code) in describe(error) for code in _UNCONNECTED)


def _package(module: object) -> str:
    return str(module).partition(".")[0]
