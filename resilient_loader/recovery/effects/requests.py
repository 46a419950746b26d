"""Follow a fetcher's HTTP requests: which may be made again, and which the loader has ended."""

from __future__ import annotations

import re
from collections import deque
from types import FrameType

from resilient_loader.errors import ResourceError
from resilient_loader.transport.effects import Stamp

REPEATABLE_METHODS = ("GET", "HEAD")
SEND_EVENT = "resilient_loader.http_send"

_REQUEST_LINE = re.compile(rb"([A-Z]+) (\S+) HTTP/")
# A range, or a header of S3, Azure or Google Cloud Storage.
OF_A_STORED_OBJECT = re.compile(rb"\r\n(range:|x-amz-|amz-sdk-|x-ms-|x-goog-)", re.IGNORECASE)
_HEAD_BYTES = 8192
_REMEMBERED = 1024  # samples, which is more than are ever in flight
_RECENT = 8  # samples


class RequestLog:
    """Hears of what `http.client` sends, as for urllib3, requests and boto3, and of what httpx and aiohttp do."""

    def __init__(self) -> None:
        self.is_replaying = False  # A stream that is finding its place asks for the same things again.
        self._targets: dict[Stamp, set[bytes]] = {}  # of the latest samples that have sent a GET
        self._repeats: deque[bool] = deque(maxlen=_RECENT)
        self._ended_targets: set[bytes] = set()  # of the latest sample whose request was ended
        self._may_have_lost_an_item = False
        self._side_effects: dict[Stamp, None] = {}
        self._ended: set[Stamp] = set()
        self._given_up: Stamp | None = None

    @property
    def is_polling(self) -> bool:
        """Whether consecutive samples have lately asked for the same thing, as from a queue."""
        return True in self._repeats

    def on_send(self, data: object, stamp: Stamp) -> None:
        line = _REQUEST_LINE.match(data) if type(data) is bytes else None
        if line is None or line[1] in (b"CONNECT", b"HEAD"):
            return
        if line[1] != b"GET":
            self.on_side_effect(stamp)
        elif not (self.is_replaying or OF_A_STORED_OBJECT.search(line.string, 0, _HEAD_BYTES)):
            self._on_get(line[2], stamp)

    def _on_get(self, target: bytes, stamp: Stamp) -> None:
        recent = dict(self._targets)  # Other threads may be here too.
        if stamp not in recent:
            self._repeats.append(False)
        own = recent.pop(stamp, set())
        previous = dict(list(recent.items())[-1:])
        if any(target in targets for targets in previous.values()):
            self._repeats.append(True)
            self._may_have_lost_an_item |= target in self._ended_targets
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

    def on_ended(self, stamp: Stamp, *, give_up: bool) -> None:
        self._ended.add(stamp)
        self._ended_targets = self._targets.get(stamp, set())
        self._given_up = stamp if give_up else self._given_up

    def was_ended(self, stamp: Stamp) -> bool:
        return stamp in self._ended

    def acknowledge(self, stamp: Stamp) -> None:
        """Note that the error from an ended request has reached the loader, and so was not hidden."""
        self._ended.discard(stamp)

    def is_given_up(self, stamp: Stamp) -> bool:
        """Whether the watchdog has given this work up. A negative position stands for the whole batch."""
        given_up = self._given_up
        return given_up is not None and given_up[0] == stamp[0] and (stamp[1] < 0 or given_up[1] == stamp[1])

    def raise_if_hidden(self, task: int) -> None:
        """Raise if the dataset has caught the error of an ended request, because the batch may hold a placeholder."""
        if self._may_have_lost_an_item:
            self._may_have_lost_an_item, self._ended_targets = False, set()
            raise ResourceError(
                "an HTTP request got no answer and was ended, and the next sample has asked for the same thing, as "
                "from a queue. An item may have been lost. If such a wait is healthy, pass watchdog_timeout=None"
            )
        if self._ended and (hidden := [stamp for stamp in list(self._ended) if stamp[0] <= task]):
            self._ended.difference_update(hidden)
            raise TimeoutError("an HTTP request got no answer and was ended, and the dataset went on without an error")


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
