"""What a fetcher's requests have shown: a queue behind a GET, or a side effect."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from resilient_loader.transport.effects import Stamp

_REMEMBERED = 1024  # samples, which is more than are ever in flight
_RECENT = 8  # samples


class RequestLog:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._targets: dict[Stamp, set[str]] = {}  # of the latest two samples that have sent a GET
        self._repeats: deque[bool] = deque(maxlen=_RECENT)
        self._side_effects: dict[Stamp, None] = {}
        self._http_ports: set[int] = set()
        self._other_ports: set[int] = set()
        self._has_asked_for_more_than_objects = False
        self.port = 0  # of the latest request
        self.on_change: Callable[[], object] = int

    @property
    def may_take_items(self) -> bool:
        """False while all connections have served nothing but GETs and HEADs of stored objects."""
        return self._has_asked_for_more_than_objects or self.has_other_connections

    @property
    def has_other_connections(self) -> bool:
        """Whether Python has connected to a port that has had no HTTP request."""
        return bool(self._other_ports)

    def on_connect(self, port: int) -> None:
        if port not in self._http_ports:
            self._other_ports.add(port)
            self.on_change()

    def on_request(self, port: int) -> None:
        if port != self.port:
            self.port = port
            self._http_ports.add(port)
            self._other_ports.discard(port)
            self.on_change()

    def on_other_than_an_object(self) -> None:
        self._has_asked_for_more_than_objects = True
        self.on_change()

    @property
    def is_polling(self) -> bool:
        """Whether consecutive samples have lately asked for the same thing, as from a queue."""
        return True in self._repeats

    def on_get(self, target: str, stamp: Stamp) -> None:
        """For a host that has served no stored objects."""
        recent = dict(self._targets)
        if stamp not in recent:
            self._repeats.append(False)
        own = recent.pop(stamp, set())
        previous = dict(list(recent.items())[-1:])
        if any(target in targets and before < stamp for before, targets in previous.items()):
            self._repeats.append(True)
        if len(own) < _REMEMBERED:
            own.add(target)
        self._targets = {**previous, stamp: own}

    def on_side_effect(self, stamp: Stamp) -> None:
        self._side_effects[stamp] = None
        if len(self._side_effects) > _REMEMBERED:
            self._side_effects = dict.fromkeys(list(self._side_effects)[_REMEMBERED // 2 :])

    @property
    def has_side_effects(self) -> bool:
        return bool(self._side_effects)

    def had_side_effect(self, stamp: Stamp) -> bool:
        return stamp in self._side_effects

    def forget_gets(self) -> None:
        """Work is about to be done again, and will ask for the same things."""
        self._targets = {}
