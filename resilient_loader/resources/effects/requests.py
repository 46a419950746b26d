"""Follow a fetcher's HTTP requests: which may be made again, and which the loader has ended."""

from __future__ import annotations

import re
from types import FrameType

from resilient_loader.resources.effects.files import Stamp

REPEATABLE_METHODS = ("GET", "HEAD")

_REQUEST_LINE = re.compile(rb"([A-Z]+) (\S+) HTTP/")
_RANGE = re.compile(rb"\r\n(?:x-ms-)?range:[^\r]*", re.IGNORECASE)
_HEAD_BYTES = 8192
_REMEMBERED = 1024  # samples, which is more than are ever in flight


class RequestLog:
    """Hears of what `http.client` sends, which is also what urllib3, requests and boto3 send."""

    def __init__(self) -> None:
        self.is_polling = False  # Different samples ask for the same thing, as from a queue.
        self.latest_get: Stamp | None = None
        self._latest_target: object = None
        self._side_effects: dict[Stamp, None] = {}
        self._ended: set[Stamp] = set()
        self._given_up: Stamp | None = None

    def on_send(self, data: object, stamp: Stamp) -> None:
        line = _REQUEST_LINE.match(data) if type(data) is bytes else None
        if line is None or line[1] == b"CONNECT":
            return
        if line[1].decode() not in REPEATABLE_METHODS:
            self.on_side_effect(stamp)
            return
        assert isinstance(data, bytes)
        target = line[0], _RANGE.findall(data, 0, _HEAD_BYTES)
        if stamp != self.latest_get:
            self.is_polling = target == self._latest_target
        self.latest_get, self._latest_target = stamp, target

    def on_side_effect(self, stamp: Stamp) -> None:
        self._side_effects[stamp] = None
        if len(self._side_effects) > _REMEMBERED:
            self._side_effects = dict.fromkeys(list(self._side_effects)[_REMEMBERED // 2 :])

    def had_side_effect(self, stamp: Stamp) -> bool:
        return stamp in self._side_effects

    def on_ended(self, stamp: Stamp, *, give_up: bool) -> None:
        self._ended.add(stamp)
        self._given_up = stamp if give_up else self._given_up

    def was_ended(self, stamp: Stamp) -> bool:
        return stamp in self._ended

    def acknowledge(self, stamp: Stamp) -> None:
        """The error from the ended request has reached the loader."""
        self._ended.discard(stamp)

    def is_given_up(self, stamp: Stamp) -> bool:
        """A position outside the samples stands for its whole batch."""
        given_up = self._given_up
        return given_up is not None and given_up[0] == stamp[0] and (stamp[1] < 0 or given_up[1] == stamp[1])

    def raise_if_hidden(self, task: int) -> None:
        """If the dataset or its client has caught the error of an ended request, the batch may hold a stand-in."""
        if self._ended and (hidden := [stamp for stamp in list(self._ended) if stamp[0] <= task]):
            self._ended.difference_update(hidden)
            raise TimeoutError("an HTTP request got no answer and was ended, and the dataset went on without an error")


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
