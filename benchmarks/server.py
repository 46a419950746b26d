"""An HTTPS server on 127.0.0.1 that answers `GET /<delay>/<tail>/<index>` with that index's payload.

The answer comes after `delay` milliseconds, or for one request in a hundred after `tail`, if that is longer.
It shares the cores with the loader under test, so it is one event loop that parses next to nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import os
import random
import socket
import ssl
from collections.abc import Iterator
from typing import cast

import trustme

from benchmarks.datasets import payload


@contextlib.contextmanager
def serve(folder: str) -> Iterator[tuple[int, str]]:
    """Gives the port, and the path of the certificate to trust."""
    authority, ca_file = trustme.CA(), os.path.join(folder, "ca.pem")
    authority.cert_pem.write_to_path(ca_file)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        port = listener.getsockname()[1]
        process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(_run(listener, context)))
        process.start()
    try:
        yield port, ca_file
    finally:
        process.kill()
        process.join()


async def _run(listener: socket.socket, context: ssl.SSLContext) -> None:
    owner = os.getppid()
    await asyncio.get_running_loop().create_server(_Connection, sock=listener, ssl=context, backlog=1024)
    while os.getppid() == owner:
        await asyncio.sleep(1)


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._request = b""
        # Without this, the first response waits 40 ms for the acknowledgement of the TLS session tickets.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def data_received(self, data: bytes) -> None:
        self._request += data
        if self._request.endswith(b"\r\n\r\n"):
            _, delay_ms, tail_ms, index = self._request.split(b" ", 2)[1].split(b"/")
            self._request = b""
            delay = max(int(delay_ms), int(tail_ms) if random.random() < 0.01 else 0)
            asyncio.get_running_loop().call_later(delay / 1000, self._respond, int(index))

    def _respond(self, index: int) -> None:
        if not self._transport.is_closing():
            body = payload(index)
            self._transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
