"""The seam for `http.client`, on which urllib, urllib3, requests, boto3 and the clients of Google and Azure stand."""

from __future__ import annotations

import contextlib
import copy
import io
import re
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from typing import Any, NamedTuple

from resilient_loader.compat.patches import Patch
from resilient_loader.downloads.download import OF_A_STORE, Download
from resilient_loader.downloads.mender import Host, Mender, active

Call = Callable[..., Any]

_REQUEST_LINE = re.compile(rb"([A-Z]+) (\S+) HTTP/")
_PENDING = "_resilient_download"  # in a connection's attributes, from a request to its response
_SLOW_CONNECT = 12  # times the host's patience, for one that has never answered
_CHUNK_BYTES = 1 << 16


def patches() -> Iterator[Patch]:
    yield Patch(HTTPConnection, "send", _send)
    yield Patch(HTTPConnection, "getresponse", _getresponse)
    of_urllib3 = (
        getattr(sys.modules.get("urllib3.connection"), name, None) for name in ("HTTPConnection", "HTTPSConnection")
    )
    yield from (Patch(cls, "connect", _connect) for cls in (HTTPConnection, HTTPSConnection, *of_urllib3))


def _host_of(mender: Mender, connection: Any) -> Host:
    return mender.host(f"{connection.host}:{connection.port}")


def _connect(original: Call, connection: Any) -> Any:
    """Nothing has been asked yet, so this may be tried again for any request."""
    if (mender := active()) is None or vars(connection).get(_PENDING) is _Connecting:
        return original(connection)
    connecting = _Connecting(mender, connection, original)
    try:
        connecting.ask({})
    except Exception as error:
        connecting.mend_head(error)
    return None


def _send(original: Call, connection: Any, data: Any) -> Any:
    line = _REQUEST_LINE.match(data) if type(data) is bytes else None
    if (mender := active()) is None or line is None or line[1] == b"CONNECT":
        if line is None:  # A request with a body is not sent again.
            vars(connection).pop(_PENDING, None)
        return original(connection, data)
    host, method, target = _host_of(mender, connection), line[1].decode(), line[2].decode("latin-1")
    is_of_a_store = OF_A_STORE.search(data) is not None
    mender.note_request(method, host, target, is_of_a_store=is_of_a_store)
    if method not in ("GET", "HEAD") or not data.endswith(b"\r\n\r\n"):
        return original(connection, data)
    download = _HttpDownload(mender, host, target, is_of_a_store=is_of_a_store)
    download.head, download.state = data, vars(connection).copy()
    try:
        original(connection, data)
    except OSError as error:
        if connection.sock is None:  # It could not connect, and that has been mended as far as it can be.
            raise
        download.unsent = error
    vars(connection)[_PENDING] = download
    return None


def _getresponse(original: Call, connection: Any) -> Any:
    download = vars(connection).pop(_PENDING, None)
    if type(download) is not _HttpDownload or connection.sock is None:
        return original(connection)
    download.connection, download.getresponse, download.own_timeout = connection, original, connection.sock.gettimeout()
    response = download.fetch(download.answer)
    if response.status in (200, 206) and response.fp is not None and response.length != 0:
        download.follow_body(response)
    else:
        download.release()
    return response


class _Connecting(Download[None]):
    def __init__(self, mender: Mender, connection: Any, connect: Call) -> None:
        super().__init__(mender, _host_of(mender, connection), "")
        self._connection, self._connect = connection, connect

    def ask(self, headers: dict[str, str]) -> None:
        connection, own, patience = self._connection, self._connection.timeout, self.host.patience
        is_endless = patience is not None and (own is None or (type(own) is object and not socket.getdefaulttimeout()))
        if is_endless and patience:  # A handshake can be silent too.
            connection.timeout, self.is_hurried = patience * (1 if self.host.has_answered else _SLOW_CONNECT), True
            self.is_hurried = self.host.has_answered
        vars(connection)[_PENDING] = _Connecting  # Its base class's `connect` is patched too.
        try:
            self._connect(connection)
        except Exception:
            _drop_socket(connection)
            raise
        finally:
            connection.timeout = own
            vars(connection).pop(_PENDING, None)
        if is_endless:
            connection.sock.settimeout(None)

    def note_reply(self, reply: None) -> int:
        self.reply = reply
        self.mender.succeed()
        return 200

    def describe(self) -> str:
        return f"connecting to {self.host.name}"


class _HttpDownload(Download[HTTPResponse]):
    head: bytes
    state: dict[str, Any]  # the connection's attributes as the request went out
    connection: Any
    getresponse: Call
    own_timeout: float | None
    unsent: OSError | None = None
    _socket: Any = None
    _is_released = False

    def answer(self) -> HTTPResponse:
        if self.unsent is not None:
            raise self.unsent
        return self._response_on(self.connection)

    def ask(self, headers: dict[str, str]) -> HTTPResponse:
        """For a head, on the client's own connection. For a body, on a copy, since that one has its response."""
        connection = self.connection
        if self.length is not None or self.given or self._is_released or self._identity:
            connection = copy.copy(connection)
        else:
            connection.close()
        vars(connection).update(self.state, sock=None, _HTTPConnection__response=None)
        lines = [line for line in self.head.split(b"\r\n")[:-2] if not (headers and line.lower().startswith(b"range:"))]
        lines += [f"{name}: {value}".encode() for name, value in headers.items()]
        try:
            _Connecting(self.mender, connection, type(connection).connect).ask({})
            connection.sock.sendall(b"\r\n".join([*lines, b"", b""]))
            response = self._response_on(connection)
        except BaseException:
            _drop_socket(connection)
            raise
        if connection is not self.connection:
            self._socket.settimeout(self.timeout(self.own_timeout, for_body=True))
            _drop_socket(connection)  # The response keeps it open.
        return response

    def _response_on(self, connection: Any) -> HTTPResponse:
        self._socket = self.mender.sockets[thread := threading.get_ident()] = connection.sock
        self._socket.settimeout(self.timeout(self.own_timeout, for_body=False))
        try:
            response: HTTPResponse = self.getresponse(connection)
        finally:
            self.mender.sockets.pop(thread, None)
        return response

    def follow_body(self, response: Any) -> None:
        self.begin_body(response.length)
        was_hurried, timeout = self.is_hurried, self.timeout(self.own_timeout, for_body=True)
        if was_hurried != self.is_hurried:
            self._socket.settimeout(timeout)
        if response.chunked:
            self.reply = _detached(response)
            response.fp = io.BufferedReader(_Mended(self, is_chunked=True), _CHUNK_BYTES)
        else:
            response.fp = _Body(self, response)

    def release(self) -> None:
        """Give the socket its own timeout back."""
        if self.is_hurried and not self._is_released:
            with contextlib.suppress(OSError):
                self._socket.settimeout(self.own_timeout)
        self._is_released = True

    def status_of(self, reply: HTTPResponse) -> int:
        return reply.status

    def header_of(self, reply: HTTPResponse, name: str) -> str | None:
        return reply.headers.get(name)

    def read_from(self, reply: HTTPResponse, size: int) -> bytes:
        return reply.read1(size)

    def discard(self, reply: HTTPResponse) -> None:
        with contextlib.suppress(OSError):
            reply.close()
        if self.connection.sock is self._socket:  # Its pool must not use it again.
            _drop_socket(self.connection)


def _drop_socket(connection: Any) -> None:
    """`close` would close the response too."""
    dropped, connection.sock = connection.sock, None
    if dropped is not None:
        dropped.close()


def _detached(response: HTTPResponse) -> HTTPResponse:
    """A copy that has the file from which the body comes, while the client's response gets another."""
    detached = HTTPResponse.__new__(HTTPResponse)
    vars(detached).update(vars(response))
    return detached


class _Mended(io.RawIOBase):
    """A download's body. urllib3 reads the framing of chunks itself, and each response has other chunks."""

    def __init__(self, download: _HttpDownload, *, is_chunked: bool = False) -> None:
        self._download, self._is_chunked, self._rest, self._has_ended = download, is_chunked, b"", False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._rest = self._rest, b""
        if not (data or self._has_ended):
            data = self._download.read(len(buffer))
            self._has_ended = not data
            data = b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data
        data, self._rest = data[: len(buffer)], data[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._download.release()
        self._download.reply.close()
        super().close()

    def fileno(self) -> int:
        return self._download.reply.fileno()

    @property
    def _sock(self) -> Any:
        """botocore sets a timeout by this name."""
        return self._download._socket


class _Body:
    """Stands for a response's file, at next to no cost. After a fault, it reads from a `_Mended` instead."""

    def __init__(self, download: _HttpDownload, response: Any) -> None:
        self._file: io.BufferedReader = response.fp
        self._error: Exception | None = None
        self._download, self._is_mended = download, False
        download.reply = _Head(response.status, response.headers, response.fp)  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, size: int | None = -1) -> bytes:
        size = -1 if size is None else size
        data, is_whole = self._take(self._file.read, size)
        return data if is_whole or len(data) == size else data + self._rest().read(max(size - len(data), -1))

    def readline(self, size: int = -1) -> bytes:
        data, is_whole = self._take(self._file.readline, size)
        if is_whole or len(data) == size or data.endswith(b"\n"):
            return data
        return data + self._rest().readline(max(size - len(data), -1))

    def read1(self, size: int = -1) -> bytes:
        data, is_whole = self._take(self._file.read1, size)
        return data if data or is_whole or not size else self._rest().read1(size)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data, is_whole = self._take(lambda size: view[: self._file.readinto(view)], len(view))
        return len(data) if is_whole or len(data) == len(view) else len(data) + self._rest().readinto(view[len(data) :])

    def peek(self, size: int = 0) -> bytes:
        download = self._download
        try:
            if (data := self._file.peek(size)) or self._is_mended or download.length in (None, download.given):
                return bytes(data)
        except Exception as error:
            if self._is_mended:
                raise
            self._error = error
        return self._rest().peek(size)

    def close(self) -> None:
        self._download.release()
        self._file.close()

    def _take(self, read: Callable[[int], Any], size: int) -> tuple[bytes, bool]:
        """The bytes, and whether there is no more to be had for this call than those."""
        if self._is_mended:
            return read(size), True
        try:
            data = read(size)
        except Exception as error:
            self._error = error
            return b"", False
        (download := self._download).note(data)
        return data, download.length is None or download.given == download.length

    def _rest(self) -> io.BufferedReader:
        error, self._error = self._error or self._download.short_body(), None
        self._file, self._is_mended = io.BufferedReader(_Mended(self._download), _CHUNK_BYTES), True
        self._download.mend_body(error)
        return self._file


class _Head(NamedTuple):
    """What a download needs of its first response, which must not be kept alive by its own file."""

    status: int
    headers: Any
    file: Any

    def close(self) -> None:
        self.file.close()
