"""What a new worker is handed."""

from __future__ import annotations

import os
import socket
from typing import Any, NamedTuple


class WorkerEndpoints(NamedTuple):
    """A worker's ends of what joins it to the main process."""

    channel: socket.socket
    lifeline: socket.socket  # nothing is sent: it closes when the main process dies
    status: Any  # a descriptor, or on Windows a name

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
