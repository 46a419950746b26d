"""One worker's private connection. No lock is shared, so a worker killed in mid-message harms nobody else."""

from __future__ import annotations

import array
import contextlib
import errno
import os
import pickle
import select
import socket
import struct
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from resilient_loader.compat import linux
from resilient_loader.compat.forks import register_at_fork
from resilient_loader.transport.messages import Payload, ReleaseBuffers, Task, TaskResult

T = TypeVar("T")

_LENGTH = struct.Struct("=Q")
_CHUNK = 1 << 18
_BUFFER = 1 << 20
_MAX_UNREAD_DESCRIPTORS = 8
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
# As plain numbers: arithmetic on the enums runs Python code, for each message.
_CLOSE_ON_EXEC, _TRUNCATED = (int(getattr(socket, name, 0)) for name in ("MSG_CMSG_CLOEXEC", "MSG_CTRUNC"))

_FREQUENT: tuple[type[tuple[Any, ...]], ...] = Task, TaskResult, ReleaseBuffers  # sent for every batch
_PAYLOAD_AT: dict[type, int] = {Task: Task._fields.index("indices"), TaskResult: TaskResult._fields.index("batch")}

_closed_in_forks: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Returns the end for this process and the end for the other one.

    Forks close their copy of the first. Otherwise the other process would not see EOF when this one closes it.
    """
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.settimeout(None)  # the user may have set a default
        if not linux.AVAILABLE:
            _widen(end)
    close_in_forks(ours)
    return ours, theirs


def _widen(end: socket.socket) -> None:
    """Outside Linux whole batches pass through the socket, whose buffers on macOS hold only 8 KiB."""
    with contextlib.suppress(OSError):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER)
        if end.family in (socket.AF_INET, socket.AF_INET6):  # On Windows, a pair is a TCP connection.
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def own_descriptors() -> set[int]:
    """The descriptors of the loader's own sockets in this process."""
    return {end.fileno() for end in list(_closed_in_forks)}


def close_in_forks(end: socket.socket) -> None:
    _closed_in_forks.add(end)


def _close_after_fork() -> None:
    for end in list(_closed_in_forks):
        end.close()


register_at_fork(after_in_child=_close_after_fork)


def _flatten(message: Any) -> tuple[int, Any]:
    """A message's place in `_FREQUENT` and its fields, which pickle several times faster than its class; or else -1."""
    if (cls := type(message)) not in _FREQUENT:
        return -1, message
    fields, position = list(message), _PAYLOAD_AT.get(cls)
    if position is not None and fields[position]:
        fields[position] = tuple(fields[position])
    return _FREQUENT.index(cls), fields


def _unflatten(code: int, fields: Any) -> Any:
    if code < 0:
        return fields
    cls = _FREQUENT[code]
    if (position := _PAYLOAD_AT.get(cls)) is not None and fields[position]:
        fields[position] = tuple.__new__(Payload, fields[position])
    return tuple.__new__(cls, fields)


def frame(message: object) -> bytes:
    body = pickle.dumps(_flatten(message), pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


class Deframer:
    """Turns a stream of bytes, in pieces of any size, back into the messages that `frame` encoded."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Any]:
        self._pending += data
        messages, start = [], 0
        with memoryview(self._pending) as pending:
            while (body := start + _LENGTH.size) <= len(pending):
                end = body + _LENGTH.unpack_from(pending, start)[0]
                if end > len(pending):
                    break
                messages.append(_unflatten(*pickle.loads(pending[body:end])))
                start = end
        del self._pending[:start]
        return messages


class Channel:
    """One end of the socket between the main process and one worker. It sends pickled messages and descriptors.

    The worker's end blocks. Any of its threads may `send`, and one thread calls `receive`. The main process's end
    belongs to the supervisor's thread, which must never wait for a worker:

        channel.post(task)         # queue a message
        channel.flush()            # write as much as the socket takes
        messages = channel.poll()  # read what has arrived
    """

    def __init__(self, end: socket.socket, *, blocking: bool) -> None:
        end.setblocking(blocking)
        self.socket = end
        self.descriptors: deque[int] = deque()  # each arrives no later than the message that it belongs to
        self._deframer = Deframer()
        self._scratch = np.empty(_CHUNK, np.uint8).data  # unlike a bytearray, it is untouched until used
        self._received: deque[Any] = deque()
        self._unsent = bytearray()
        self._sending = threading.Lock()
        self._descriptors_sent = 0
        self._readable = select.poll() if blocking and linux.AVAILABLE else None
        if self._readable:
            self._readable.register(end, select.POLLIN)

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        data = frame(message)
        with self._sending:
            if descriptors:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
                data = data[self.socket.sendmsg([data], [rights], _NO_SIGPIPE) :]
            if data:
                self.socket.sendall(data, _NO_SIGPIPE)

    def send_descriptor(self, message: object, fd: int) -> None:
        """Send one of many descriptors, and now and then wait until the other end has read them.

        Unless the user is root, Linux refuses to send any while more are unread, on all the user's sockets together,
        than a process may have open. Starting a worker needs some of that allowance too.
        """
        self._descriptors_sent += 1
        if self._descriptors_sent % _MAX_UNREAD_DESCRIPTORS == 0:
            hang_up = select.poll()
            hang_up.register(self.socket, select.POLLHUP)
            while linux.has_unread_output(self.socket) and not hang_up.poll(1):
                pass
        self.send(message, [fd])

    def receive(self) -> Any:
        """The next message. Raises EOFError once the other end is closed."""
        while not self._received:
            if self._readable:
                self._readable.poll()  # A blocking read would also be woken each time that the other end reads.
            self._received.extend(self._read())
        return self._received.popleft()

    def take_arrived(self, kind: type[T]) -> list[T]:
        """The messages of one kind that have arrived, out of turn and without waiting. For the thread that receives."""
        with contextlib.suppress(BlockingIOError, EOFError):  # `receive` will meet the end again.
            self._received.extend(self._read(socket.MSG_DONTWAIT))
        taken = [message for message in self._received if isinstance(message, kind)]
        if taken:
            self._received = deque(message for message in self._received if not isinstance(message, kind))
        return taken

    @property
    def has_message(self) -> bool:
        return bool(self._received)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def post(self, message: object) -> None:
        self._unsent += frame(message)

    def post_bytes(self, data: bytes) -> None:
        self._unsent += data

    def flush(self) -> bool:
        """Send as much of what was posted as the socket takes now. Returns whether everything has been sent."""
        try:
            if self._unsent:
                del self._unsent[: self.socket.send(self._unsent, _NO_SIGPIPE)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # the other end is gone, as reading will show
        return not self._unsent

    def poll(self) -> list[Any] | None:
        """The messages that one read completes, or None if there was nothing to read."""
        try:
            return self._read()
        except BlockingIOError:
            return None

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _read(self, flags: int = 0) -> list[Any]:
        try:
            size = self._read_with_descriptors(flags) if linux.AVAILABLE else self.socket.recv_into(self._scratch)
        except ConnectionError:
            size = 0
        if not size:
            raise EOFError
        return self._deframer.feed(self._scratch[:size])

    def _read_with_descriptors(self, flags: int) -> int:
        size, ancillary, flags, _ = self.socket.recvmsg_into([self._scratch], 64, flags | _CLOSE_ON_EXEC)
        for _, _, data in ancillary:
            self.descriptors.extend(array.array("i", data))
        if flags & _TRUNCATED:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return size


class EarlyWrite:
    """Messages that the training loop's thread writes to a channel that has nothing unsent.

    `attempt` may be cut short anywhere, or never be called: `post_rest` queues exactly what it has not written.
    """

    def __init__(self, channel: Channel, messages: Sequence[object]) -> None:
        self._channel, self._data = channel, b"".join(map(frame, messages))
        self._written: list[int] = []

    def attempt(self) -> bool:
        """Write as much as the socket takes now, and say whether that was all."""
        try:
            # Sent and noted within one call into C, so that no signal handler runs in between.
            self._written.extend(map(self._channel.socket.send, [self._data], [_NO_SIGPIPE]))
        except OSError:
            return False
        return self._written == [len(self._data)]

    def post_rest(self) -> None:
        self._channel.post_bytes(self._data[sum(self._written) :])
