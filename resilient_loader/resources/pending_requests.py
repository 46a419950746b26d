"""Find the HTTP requests that threads and event loops are waiting on, from their frames. No client is imported."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from resilient_loader.recovery.effects.requests import REPEATABLE_METHODS


class PendingRequest(NamedTuple):
    method: str
    socket: Any
    is_endless: bool = False  # Its body has begun and has no stated length, as that of a feed.

    @property
    def is_repeatable(self) -> bool:
        return self.method in REPEATABLE_METHODS


def _http_client(names: dict[str, Any]) -> PendingRequest:
    response = names["self"]
    return PendingRequest(response._method, response.fp.raw._sock, response.headers is not None and not response.length)


def _urllib3(names: dict[str, Any]) -> PendingRequest:
    """urllib3 reads a chunked body from the socket itself."""
    return _http_client({"self": names["self"]._fp})


def _httpcore(names: dict[str, Any]) -> PendingRequest:
    connection, request = names["self"], names["request"]
    is_chunked = type(connection._h11_state._reader).__name__ in ("ChunkedReader", "Http10Reader")
    return PendingRequest(request.method.decode(), connection._network_stream.get_extra_info("socket"), is_chunked)


def _aiohttp(names: dict[str, Any]) -> PendingRequest:
    response = names["self"]
    is_endless = response.status is not None and response.content_length is None
    return PendingRequest(response.method, response.connection.transport.get_extra_info("socket"), is_endless)


def _tls_handshake(names: dict[str, Any]) -> PendingRequest:
    """Nothing has been asked yet, so anything may be tried again."""
    return PendingRequest("HEAD", names["self"])


# By a frame's module and function. A frame that does not have what its reader expects is passed over.
_READERS: dict[tuple[str, str], Callable[[dict[str, Any]], PendingRequest]] = {
    **{
        ("http.client", function): _http_client
        for function in ("begin", "read", "read1", "readinto", "readline", "peek")
    },
    ("urllib3.response", "read_chunked"): _urllib3,
    **{
        (f"{package}.{flavour}.http11", function): _httpcore
        for package in ("httpcore", "httpcore2")
        for flavour in ("_sync", "_async")
        for function in ("_receive_response_headers", "_receive_response_body")
    },
    ("aiohttp.client_reqrep", "start"): _aiohttp,
    ("aiohttp.client_reqrep", "read"): _aiohttp,
    ("ssl", "do_handshake"): _tls_handshake,
}


def stack_of(top: FrameType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(top)] if top else []


def requests_in(frames: Iterable[FrameType]) -> list[PendingRequest]:
    requests = []
    for frame in frames:
        if reader := _READERS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)):
            with contextlib.suppress(AttributeError, KeyError, TypeError):
                requests.append(reader(frame.f_locals))
    return [request for request in requests if hasattr(request.socket, "fileno")]  # An `SSLObject` has none.


def coroutine_frames(frames: Iterable[FrameType]) -> Iterator[FrameType]:
    """The suspended frames of the event loops that these frames run, or hand their work to, as fsspec's do."""
    for frame in frames:
        if frame.f_code.co_name in ("run_forever", "sync"):
            for loop in [value for value in frame.f_locals.values() if issubclass(type(value), asyncio.BaseEventLoop)]:
                for task in asyncio.all_tasks(loop):
                    coroutine: Any = task.get_coro()
                    while suspended := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
                        yield suspended
                        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)
                        if type(coroutine).__name__ == "coroutine_wrapper":  # from `__await__`, with no attributes
                            coroutine = gc.get_referents(coroutine)[0]
