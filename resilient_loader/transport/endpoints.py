"""The descriptors that a new worker is given."""

from __future__ import annotations

import os
import socket
from typing import Any, NamedTuple


class WorkerEndpoints(NamedTuple):
    """A worker's ends of its connections to the main process."""

    channel: socket.socket
    lifeline: socket.socket  # Nothing is sent on it. Its closing tells the worker that the main process has died.
    status: Any  # the status page's descriptor, or on Windows its name

    def descriptors(self) -> list[int]:
        return [self.channel.fileno(), self.lifeline.fileno(), self.status]

    @classmethod
    def from_descriptors(cls, channel: int, lifeline: int, status: int) -> WorkerEndpoints:
        return cls(socket.socket(fileno=channel), socket.socket(fileno=lifeline), status)

    def close(self) -> None:
        self.channel.close()
        self.lifeline.close()
        if isinstance(self.status, int):
            os.close(self.status)
