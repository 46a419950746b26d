"""The seam for aiohttp, on which the files of fsspec, s3fs, gcsfs and adlfs stand.

A healthy download stays on its event loop. A mend runs on a thread, and hands each step back to the loop.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

from resilient_loader.compat.patches import Patch
from resilient_loader.downloads.download import OF_A_STORE, Download
from resilient_loader.downloads.mender import active
from resilient_loader.retry.clients.base import STATUSES

T = TypeVar("T")


def patches() -> Iterator[Patch]:
    yield Patch(getattr(sys.modules.get("aiohttp"), "ClientSession", None), "_request", _request)


async def _request(original: Callable[..., Any], session: Any, method: str, address: Any, **options: Any) -> Any:
    send = functools.partial(original, session, method, address)
    if (mender := active()) is None:
        return await send(**options)
    url = sys.modules["yarl"].URL(address)
    host, method = mender.host(url.raw_authority.rpartition("@")[2]), method.upper()
    is_of_a_store = any(OF_A_STORE.match(f"\n{name}:".encode()) for name in dict(options.get("headers") or ()))
    mender.note_request(method, host, target := url.raw_path_qs, is_of_a_store=is_of_a_store)
    if method not in ("GET", "HEAD") or options.get("data") or options.get("json") is not None:
        return await send(**options)
    download = _AiohttpDownload(mender, host, target, is_of_a_store=is_of_a_store)
    download.send, download.options, download.loop = send, options, asyncio.get_running_loop()
    try:
        response = await download.ask_on_loop({})
    except Exception as error:
        response = await download.on_thread(download.mend_head, error)
    else:
        if download.note_reply(response) in STATUSES:
            response = await download.on_thread(download.mend_head, None)
    if method == "GET" and response.status in (200, 206):
        # A body that aiohttp decodes has no ranges here, and no known length.
        download.begin_body(None if "Content-Encoding" in response.headers else response.content_length)
        download.first_content, response.content = response.content, _content_class()(download)
    return response


class _AiohttpDownload(Download[Any]):
    send: Callable[..., Awaitable[Any]]
    options: dict[str, Any]
    loop: asyncio.AbstractEventLoop
    first_content: Any = None

    async def ask_on_loop(self, headers: dict[str, str]) -> Any:
        options = self.options
        if headers:
            own = {name: it for name, it in dict(options.get("headers") or ()).items() if name.lower() != "range"}
            options = {**options, "headers": {**own, **headers}}
        return await asyncio.wait_for(self.send(**options), self.timeout(None, for_body=False))

    async def read_on_loop(self, reply: Any, method: str, *args: Any) -> bytes:
        content, timer = self.content_of(reply), None
        if (seconds := self.timeout(None, for_body=True)) and not content.is_eof():
            timer = self.loop.call_later(seconds, content.set_exception, asyncio.TimeoutError("the server is silent"))
        try:
            return bytes(await getattr(content, method)(*args))
        finally:
            if timer:
                timer.cancel()

    def content_of(self, reply: Any) -> Any:
        return self.first_content if type(reply.content) is _content_class() else reply.content

    async def on_thread(self, mend: Callable[[Any], T], error: Exception | None) -> T:
        return await self.loop.run_in_executor(None, contextvars.copy_context().run, mend, error)

    def ask(self, headers: dict[str, str]) -> Any:
        return self._wait(self.ask_on_loop(headers))

    def status_of(self, reply: Any) -> int:
        return int(reply.status)

    def header_of(self, reply: Any, name: str) -> str | None:
        return reply.headers.get(name) or None

    def path_of(self, reply: Any) -> str:
        return str(reply.url.path)

    def read_from(self, reply: Any, size: int) -> bytes:
        return self._wait(self.read_on_loop(reply, "read", size))

    def discard(self, reply: Any) -> None:
        """The client still holds the first response, which must not seem closed."""

        async def close() -> None:
            if type(reply.content) is not _content_class():
                reply.close()
            elif reply.connection is not None:
                reply.connection.close()

        self._wait(close())

    def _wait(self, step: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(step, self.loop).result()


@functools.cache
def _content_class() -> type:
    streams = sys.modules["aiohttp.streams"]

    class MendedContent(streams.StreamReader):  # type: ignore[misc, name-defined]
        """Every way of reading comes down to `_fill`. `_rest` has what has been taken and not yet given out."""

        def __init__(self, download: _AiohttpDownload) -> None:
            self._download, self._rest, self._closed_by = download, bytearray(), None

        def __getattr__(self, name: str) -> Any:
            return getattr(self._download.content_of(self._download.reply), name)

        async def _fill(self) -> bool:
            """Returns false at the end of the body."""
            download = self._download
            while True:
                try:
                    download.note(data := await download.read_on_loop(download.reply, "readany"))
                except Exception as error:
                    if error is self._closed_by:
                        raise
                    if download.given == download.length:
                        return False
                    await download.on_thread(download.mend_body, error)
                else:
                    self._rest += data
                    return bool(data)

        def _take(self, size: int) -> bytes:
            data = bytes(self._rest if size < 0 else self._rest[:size])
            del self._rest[: len(data)]
            return data

        def read_nowait(self, size: int = -1) -> bytes:
            if not self._rest:
                self._download.note(data := self._download.content_of(self._download.reply).read_nowait())
                self._rest += data
            return self._take(size)

        def unread_data(self, data: bytes) -> None:
            self._rest[:0] = data

        async def readany(self) -> bytes:
            return await self.read(sys.maxsize)

        async def read(self, size: int = -1) -> bytes:
            while (size < 0 or (size and not self._rest)) and await self._fill():
                pass
            return self._take(size)

        async def readexactly(self, size: int) -> bytes:
            data = bytearray()
            while len(data) < size:
                if not (more := await self.read(size - len(data))):
                    raise asyncio.IncompleteReadError(bytes(data), size)
                data += more
            return bytes(data)

        async def readuntil(self, separator: bytes = b"\n", **limits: Any) -> bytes:
            while (at := self._rest.find(separator)) < 0 and await self._fill():
                pass
            return self._take(at if at < 0 else at + len(separator))

        async def readchunk(self) -> tuple[bytes, bool]:
            return await self.readany(), False

        def at_eof(self) -> bool:
            return not self._rest and bool(self._download.content_of(self._download.reply).at_eof())

        def exception(self) -> BaseException | None:
            return self._closed_by

        def set_exception(self, error: Any, *cause: Any) -> None:
            """The response has been closed."""
            download, self._closed_by = self._download, error
            download.first_content.set_exception(error, *cause)
            if download.reply.content is not self:
                download.reply.content.set_exception(error, *cause)
                download.reply.close()

    return MendedContent
