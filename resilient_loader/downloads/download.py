"""One GET or HEAD: ask again if no answer comes, and continue a body where it has broken off.

The rest of a body is used only if it is shown to belong to the same object: by a strong ETag, or else by a digest of
the bytes that have been given. Otherwise the first error is raised, and the next rung takes over.
"""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections.abc import Callable, Iterator
from email.message import Message
from http.client import IncompleteRead
from typing import Generic, NamedTuple, TypeVar
from urllib.error import HTTPError

import xxhash

from resilient_loader.downloads.mender import Host, Mender, Mending
from resilient_loader.retry.clients.base import STATUSES
from resilient_loader.retry.policy import Failure, GaveUp
from resilient_loader.retry.transient import (
    WAIT_HEADERS,
    ended_its_connection,
    failed_to_connect,
    is_timeout,
    retry_after,
)

R = TypeVar("R")  # a client's response

HEAD_SECONDS = 8.0  # for which a download is mended before its body has begun: it may be a dead link

# In a request: a range, or a header of S3, Azure or Google Cloud Storage.
OF_A_STORE = re.compile(rb"\n(range:|x-amz-|amz-sdk-|x-ms-|x-goog-)", re.IGNORECASE)

_SILENCES = 6  # in a row, each twice as long as the last: about five minutes in all
_SKIP_BYTES = 1 << 20
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/")


class _OtherObject(Exception):
    """A new response cannot be shown to continue the first."""


class _Identity(NamedTuple):
    """A response's status and place, and the headers that say which bytes it has."""

    status: int
    path: str  # after any redirects
    etag: str
    last_modified: str
    content_length: str
    content_encoding: str
    content_range: str


class Download(Mending, Generic[R]):
    """A seam says how to ask its client, and how to read that client's responses. It is for one thread at a time."""

    reply: R  # the latest
    length: int | None = None  # of the body, if that is stated
    given = 0  # of its bytes
    is_hurried = False  # The loader has set the timeout that is running, and not the user.
    _digest: xxhash.xxh3_64 | None = None
    _identity: _Identity | None = None
    _is_broken = False  # for good
    _failed_at, _silences, _head_deadline = -1, 0, 0.0

    def __init__(self, mender: Mender, host: Host, target: str, *, is_of_a_store: bool = False) -> None:
        self.mender, self.host, self.target, self._is_of_a_store = mender, host, target, is_of_a_store

    @property
    def is_of_an_object(self) -> bool:
        return self._is_of_a_store or bool(self.host.serves_objects)

    def ask(self, headers: dict[str, str]) -> R:
        """Send the request again, with these headers in the place of its own."""
        raise NotImplementedError

    def status_of(self, reply: R) -> int:
        raise NotImplementedError

    def header_of(self, reply: R, name: str) -> str | None:
        raise NotImplementedError

    def path_of(self, reply: R) -> str:
        """For a seam that lies above its client's redirects."""
        return ""

    def read_from(self, reply: R, size: int) -> bytes:
        """At most so many bytes of its body, as soon as there are any."""
        raise NotImplementedError

    def discard(self, reply: R) -> None:
        raise NotImplementedError

    def timeout(self, own: float | None, *, for_body: bool) -> float | None:
        """Where a silence proves something, the shorter of the user's timeout and the loader's."""
        patience = self.host.patience
        proves = self.length is not None if for_body else self.is_of_an_object or self.given > 0
        self.is_hurried = proves and patience is not None and (own is None or own > patience * 2**self._silences)
        return patience * 2**self._silences if patience and self.is_hurried else own

    def fetch(self, ask_first: Callable[[], R]) -> R:
        """The response, which may have any status."""
        try:
            reply = ask_first()
        except Exception as error:
            return self.mend_head(error)
        return self.mend_head(None) if self.note_reply(reply) in STATUSES else reply

    def note_reply(self, reply: R) -> int:
        self.reply, status, self.host.has_answered = reply, self.status_of(reply), True
        for listener in self.mender.on_response:
            listener(status)
        if status not in STATUSES:
            self.mender.succeed()
        return status

    def begin_body(self, length: int | None) -> None:
        """For a status of 200 or 206."""
        self.length, etag, host = length, self.header_of(self.reply, "etag"), self.host
        has_many_ranges = self.status_of(self.reply) == 206 and not self.header_of(self.reply, "content-range")
        if etag is None or etag.startswith("W/") or has_many_ranges:
            self._digest = xxhash.xxh3_64()
        if etag or self._is_of_a_store or self.header_of(self.reply, "last-modified"):
            host.serves_objects, host.is_down = host.serves_objects is not False, self._fails_now
        else:
            host.serves_objects = False
            self.mender.requests.on_other_than_an_object()

    def note(self, data: bytes | memoryview) -> None:
        """These bytes go to the dataset."""
        self.given += len(data)
        if self._digest is not None:
            self._digest.update(data)

    def read(self, size: int) -> bytes:
        """Some of the body, or nothing at its end."""
        while self.given != self.length:
            if self._is_broken:
                raise self.short_body()
            try:
                data = self.read_from(self.reply, min(size, self.length - self.given) if self.length else size)
                if not data and self.length is not None:
                    raise self.short_body()
            except Exception as error:
                self.mend_body(error)
            else:
                self.note(data)
                return data
        return b""

    def short_body(self) -> Exception:
        return IncompleteRead(b"", (self.length or 0) - self.given)

    def mend_head(self, error: Exception | None) -> R:
        """Without an `error`, the latest reply has a status that may pass. If none does, the last one is returned."""
        has_reply = error is None

        def attempt() -> R:
            nonlocal has_reply
            if has_reply:
                self.discard(self.reply)
            has_reply, began = False, time.monotonic()
            status, has_reply = self.note_reply(self.ask({})), True
            if self.host.patience is not None and self._silences:  # Perhaps this host is always so slow.
                self.host.patience = max(self.host.patience, 2 * (time.monotonic() - began))
            if status in STATUSES:
                raise self._error_for(self.reply)
            return self.reply

        try:
            return self._retry(error or self._error_for(self.reply), attempt)
        except Exception:
            if has_reply:
                return self.reply
            raise

    def mend_body(self, error: Exception) -> None:
        """After this, `reply` goes on where the last one has stopped."""
        if self._identity is None:
            self._identity = self._identity_of(self.reply)
        if self._failed_at != self.given:
            self._failed_at, self.failures, self._silences = self.given, 0, 0
        self.discard(self.reply)
        self._is_broken = True
        try:
            self.reply, self._is_broken = self._retry(error, self._ask_for_the_rest), False
        except _OtherObject:
            raise error from None

    def describe(self) -> str:
        return f"the download of {self.host.name}{self.target}" + (f" after {self.given} bytes" if self.given else "")

    def deadline(self, error: BaseException) -> float:
        if self.is_hurried and is_timeout(error):
            self._silences += 1
            return math.inf if self._silences < _SILENCES else 0.0
        if self.given:
            return math.inf
        now = time.monotonic()
        self._head_deadline = self._head_deadline or now + HEAD_SECONDS
        if window := retry_after(error):
            self._head_deadline = now + window + HEAD_SECONDS
        is_outage = now >= self._head_deadline and self.host.is_down is not None and self.host.is_down()
        return math.inf if is_outage else self._head_deadline

    def may_mend(self, error: Exception) -> bool:
        mender, host = self.mender, self.host
        if self.is_hurried and is_timeout(error):
            return True
        if not mender.mends or self.given:
            return mender.mends
        may_be_a_queue = not self.is_of_an_object and mender.requests.is_polling
        is_left_alone = mender.hosts.handles_own_errors or mender.has_given_up(host.name + self.target)
        is_there = host.has_answered or (ended_its_connection(error) and not failed_to_connect(error))
        return is_there and not (may_be_a_queue or is_left_alone)

    def _retry(self, error: Exception, attempt: Callable[[], R]) -> R:
        if not (self.may_mend(error) and self.mender.policy.is_retryable(error)):
            raise error
        try:
            return self.mender.retry(self, error, attempt)
        except Failure as failure:
            if isinstance(failure, GaveUp) and failure.exhausted:
                failures = self.mender.max_attempts if self._silences == _SILENCES else self.failures + 1
                self.mender.give_up(self.host.name + self.target, failures)
            last = failure.error
        raise last

    def _ask_for_the_rest(self) -> R:
        first = self._identity
        assert first is not None
        if self.given and self.length and self._digest is None and first.status not in self.host.refuses_ranges:
            whole = _CONTENT_RANGE.match(first.content_range)
            start = self.given + (int(whole[1]) if whole else 0)
            end = start + self.length - self.given - 1
            with self._asked({"Range": f"bytes={start}-{end}"}) as (reply, found):
                is_same = (found.path, found.etag, found.content_encoding) == (
                    first.path,
                    first.etag,
                    first.content_encoding,
                )
                if is_same and found.status == 206 and found.content_range.startswith(f"bytes {start}-{end}/"):
                    return reply
                if found.status == first.status == 200:
                    return self._caught_up(reply, found)
                if found.status != 206:  # A signature may cover the range. The request as it was is still valid.
                    self.host.refuses_ranges.add(first.status)
                self.discard(reply)
        with self._asked({}) as (reply, found):
            return self._caught_up(reply, found)

    @contextlib.contextmanager
    def _asked(self, headers: dict[str, str]) -> Iterator[tuple[R, _Identity]]:
        reply = self.ask(headers)
        try:
            if self.status_of(reply) in STATUSES:
                raise self._error_for(reply)
            yield reply, self._identity_of(reply)
        except BaseException:
            self.discard(reply)
            raise

    def _caught_up(self, reply: R, found: _Identity) -> R:
        """Drop the bytes that have been given."""
        if found != self._identity:
            raise _OtherObject
        digest, left = xxhash.xxh3_64(), self.given
        while left:
            if not (data := self.read_from(reply, min(left, _SKIP_BYTES))):
                if self.length:
                    raise self.short_body()
                break
            digest.update(data)
            left -= len(data)
        if left or (self._digest is not None and digest.digest() != self._digest.digest()):
            self.note_other_bytes(reply)
            raise _OtherObject
        return reply

    def note_other_bytes(self, reply: R) -> None:
        """This reply does not begin as the first one did, and is about to be discarded."""

    def _identity_of(self, reply: R) -> _Identity:
        headers = (self.header_of(reply, name.replace("_", "-")) or "" for name in _Identity._fields[2:])
        return _Identity(self.status_of(reply), self.path_of(reply), *headers)

    def _error_for(self, reply: R) -> HTTPError:
        headers = Message()
        for name in WAIT_HEADERS:
            if value := self.header_of(reply, name):
                headers[name] = value
        return HTTPError(self.host.name + self.target, self.status_of(reply), "from the server", headers, None)

    def _fails_now(self) -> bool:
        try:
            with self._asked({}) as (reply, _):
                self.read_from(reply, 1)
                self.discard(reply)
        except Exception as error:
            return self.mender.policy.is_retryable(error)
        return False
