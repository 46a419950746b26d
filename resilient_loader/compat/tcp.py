"""What Linux knows of this process's TCP connections. /proc/PID/io leaves their bytes out."""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from resilient_loader.compat.linux import borrowed_socket, descriptors, peer_of

# Of struct tcp_info: unacked, last_data_sent, last_data_recv, last_ack_recv, bytes_acked and bytes_received.
_INFO = struct.Struct("=24xI16xI4xII60xQQ")


class TcpFacts(NamedTuple):
    bytes_moved: int
    spoke_last: bool  # The peer gives answers, and something has been sent since the last of them.
    seconds_silent: float  # since data came
    seconds_quiet: float  # since data came or went


def connections() -> Iterator[int]:
    return filter(is_connection, descriptors())


def is_connection(fd: int) -> bool:
    with contextlib.suppress(OSError), borrowed_socket(fd) as connection:
        is_stream = connection.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
        return is_stream and peer_of(fd)[0] != socket.AF_UNIX
    return False


def facts_of(fd: int) -> TcpFacts | None:
    """The facts of a TCP socket. None for any other descriptor, and where the kernel does not tell, as in gVisor."""
    try:
        with borrowed_socket(fd) as connection:
            fields = _INFO.unpack(connection.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _INFO.size))
    except (AttributeError, OSError, ValueError, struct.error):
        return None
    unacknowledged, since_sent, since_received, since_acknowledged, sent, received = fields
    if not sent + received:  # Linux counts even the handshake.
        return None
    # The clock ticks in milliseconds. If a question has followed an answer within one tick, its ACK shows the order.
    acknowledged_later = since_sent == since_received and since_acknowledged < since_received
    spoke_last = received > 0 and (unacknowledged > 0 or since_sent < since_received or acknowledged_later)
    return TcpFacts(sent + received, spoke_last, since_received / 1000, min(since_sent, since_received) / 1000)


def shut_down(fd: int) -> None:
    """Wake whoever waits on a connection. A TLS socket's own method would take its state from under that thread."""
    with contextlib.suppress(OSError, ValueError), socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)
