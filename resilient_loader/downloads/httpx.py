"""The seam for httpx and httpx2, below their decoders and their redirects."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from resilient_loader.compat.patches import Patch
from resilient_loader.downloads.download import Download
from resilient_loader.downloads.mender import active

_ALL_THAT_COMES = 1 << 30


def patches() -> Iterator[Patch]:
    for library in filter(None, map(sys.modules.get, ("httpx", "httpx2"))):
        yield Patch(getattr(library, "HTTPTransport", None), "handle_request", functools.partial(_handle, library))
        yield Patch(getattr(library, "AsyncHTTPTransport", None), "handle_async_request", _only_note)


def _only_note(original: Callable[..., Any], transport: Any, request: Any) -> Any:
    if mender := active():
        mender.note_request(
            request.method, mender.host(request.url.netloc.decode()), request.url.raw_path.decode("latin-1")
        )
    return original(transport, request)


def _handle(library: Any, original: Callable[..., Any], transport: Any, request: Any) -> Any:
    if (mender := active()) is None:
        return original(transport, request)
    url, method = request.url, request.method
    host, target = mender.host(url.netloc.decode()), url.raw_path.decode("latin-1")
    mender.note_request(method, host, target)
    has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
    if method not in ("GET", "HEAD") or has_body:
        return original(transport, request)
    download = _HttpxDownload(mender, host, target)
    download.request, download.send = request, functools.partial(original, transport)
    reply = download.fetch(lambda: download.ask({}))
    if method == "GET" and reply.response.status_code in (200, 206):
        length = download.header_of(reply, "content-length") or ""
        download.begin_body(int(length) if length.isdigit() else None)
        reply.response.stream = _stream_class(library)(download)
    return reply.response


class _Reply:
    def __init__(self, response: Any, timeouts: dict[str, Any]) -> None:
        self.response, self.stream, self.timeouts = response, response.stream, timeouts
        self.chunks: Iterator[bytes] | None = None
        self.rest = b""


class _HttpxDownload(Download[_Reply]):
    request: Any
    send: Callable[[Any], Any]

    def ask(self, headers: dict[str, str]) -> _Reply:
        """httpcore reads the timeouts once for the head, and again as the body begins."""
        request, own = self.request, self.request.extensions
        timeouts = {**own.get("timeout", {}), "read": self.timeout(self._own_timeout, for_body=False)}
        if headers:
            request = type(request)(request.method, request.url, headers=request.headers)
            request.headers.update(headers)
        request.extensions = {**own, "timeout": timeouts}
        try:
            return _Reply(self.send(request), timeouts)
        finally:
            request.extensions = own

    @property
    def _own_timeout(self) -> Any:
        return self.request.extensions.get("timeout", {}).get("read")

    def status_of(self, reply: _Reply) -> int:
        return int(reply.response.status_code)

    def header_of(self, reply: _Reply, name: str) -> str | None:
        return reply.response.headers.get(name) or None

    def read_from(self, reply: _Reply, size: int) -> bytes:
        if reply.chunks is None:
            reply.timeouts["read"], reply.chunks = self.timeout(self._own_timeout, for_body=True), iter(reply.stream)
        data = reply.rest or next(filter(None, reply.chunks), b"")
        data, reply.rest = data[:size], data[size:]
        return data

    def discard(self, reply: _Reply) -> None:
        reply.stream.close()


@functools.cache
def _stream_class(library: Any) -> type:
    class MendedStream(library.SyncByteStream):  # type: ignore[misc]
        def __init__(self, download: _HttpxDownload) -> None:
            self._download = download

        def __iter__(self) -> Iterator[bytes]:
            download = self._download
            yield from iter(functools.partial(download.read, _ALL_THAT_COMES), b"")
            download.read_from(download.reply, 1)  # Only a stream that is read to its end keeps its connection.

        def close(self) -> None:
            self._download.discard(self._download.reply)

    return MendedStream
