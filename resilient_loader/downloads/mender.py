"""Which downloads are a fetcher's, what is known of each host, and the retries of a broken download."""

from __future__ import annotations

import contextvars
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from resilient_loader.compat.forks import register_at_fork
from resilient_loader.downloads.requests import RequestLog
from resilient_loader.options import Options
from resilient_loader.retry.policy import GaveUp, RetryPolicy
from resilient_loader.transport.effects import Stamp
from resilient_loader.transport.messages import Advice
from resilient_loader.transport.status import heartbeat

T = TypeVar("T")

HANDLES_OWN_ERRORS = Advice(
    "own errors",
    "the dataset goes on after a request has failed, so a download is now mended only once its body has begun",
    logging.INFO,
)

_MAX_HOSTS = 4096


@dataclass(slots=True)
class Host:
    """A server, or a program."""

    name: str
    patience: float | None  # seconds of silence. None if the user wants no watchdog.
    has_answered: bool = False
    serves_objects: bool | None = None  # All its bodies have had an ETag or a Last-Modified, as no queue's do.
    refuses_ranges: set[int] = field(default_factory=set)  # after a first answer with one of these statuses
    fails_by_itself: bool = False
    is_down: Callable[[], bool] | None = None  # asks again for something that has worked


class Hosts:
    """What one dataset's downloads have shown. Without workers it lasts for all epochs, as a library's threads do."""

    def __init__(self) -> None:
        self.by_name: dict[str, Host] = {}
        self.mender: Mender | None = None
        self.handles_own_errors = False


class _GivenUp(NamedTuple):
    url: str
    failures: int
    is_raised: bool = False  # The error has reached the loader.


_current = contextvars.ContextVar[Hosts | None]("resilient_loader.downloads")
_everywhere: Hosts | None = None  # in a worker


def active() -> Mender | None:
    """The mender of whoever is fetching here. The training loop's own requests have none."""
    hosts = _current.get(_everywhere)
    return hosts.mender if hosts else None


def inherit(original: Callable[..., None], thread: threading.Thread) -> None:
    """A patch of `Thread.start`: a thread that the dataset starts downloads for it."""
    if hosts := _current.get(None):
        run = thread.run

        def run_for_the_dataset() -> None:
            del vars(thread)["run"]
            _current.set(hosts)
            run()

        vars(thread)["run"] = run_for_the_dataset
    original(thread)


class Mender:
    """One for each fetcher. Any thread may use it.

    Args:
        stamp: Gives the work that the calling thread is doing.
        announce: Is given what has failed, the error, the attempt and the delay before each retry.
    """

    def __init__(
        self,
        hosts: Hosts,
        options: Options,
        stamp: Callable[[], Stamp],
        announce: Callable[[str, BaseException, int, float], None],
        advise: Callable[[Advice], None],
        *,
        is_stream: bool,
    ) -> None:
        self.hosts, self.requests, self.is_stream = hosts, RequestLog(), is_stream
        self.mends = options.max_attempts > 1  # If false, only a silence is mended, which the loader has ended itself.
        self.on_request: list[Callable[[str], None]] = []  # These get the method,
        self.on_response: list[Callable[[int], None]] = []  # and these the status.
        self.sockets: dict[int, Any] = {}  # by thread, the one that awaits a response
        self.policy, self.max_attempts = RetryPolicy(options), options.max_attempts
        self._stamp, self._announce, self._advise = stamp, announce, advise
        self._patience = options.silent_seconds
        self._given_up: dict[int, _GivenUp] = {}  # by thread
        self.is_closed, hosts.mender = False, self

    def follow_everywhere(self) -> None:
        global _everywhere
        _everywhere = self.hosts
        _current.set(self.hosts)

    def follow(self) -> contextvars.Token[Hosts | None]:
        """Take this thread's downloads for the dataset's, until `leave`."""
        self.hosts.mender = self
        return _current.set(self.hosts)

    def leave(self, token: contextvars.Token[Hosts | None]) -> None:
        _current.reset(token)

    def close(self) -> None:
        self.is_closed = True
        if self.hosts.mender is self:
            self.hosts.mender = None
            for host in list(self.hosts.by_name.values()):
                host.is_down = None

    def host(self, name: str) -> Host:
        known = self.hosts.by_name
        if (host := known.get(name)) is None:
            if len(known) >= _MAX_HOSTS:
                known.clear()
            host = known[name] = Host(name, self._patience)
        return host

    def note_request(self, method: str, host: Host, target: str, *, is_of_a_store: bool = False) -> None:
        for listener in self.on_request:
            listener(method)
        port = host.name.rpartition(":")[2]
        self.requests.on_request(int(port) if port.isdigit() else 443)
        if method not in ("GET", "HEAD"):
            self.requests.on_other_than_an_object()
            self.requests.on_side_effect(self._stamp())
        elif method == "GET" and not (is_of_a_store or host.serves_objects):
            self.requests.on_get(host.name + target, self._stamp())
        if self._given_up and (last := self._given_up.get(threading.get_ident())) and last.url != host.name + target:
            self.end_work()

    def has_given_up(self, url: str) -> bool:
        """If so, a client's own retry or the loader's is asking, and the waits must not multiply."""
        last = self._given_up.get(threading.get_ident())
        return last is not None and last.url == url

    def give_up(self, url: str, failures: int) -> None:
        self._given_up[threading.get_ident()] = _GivenUp(url, failures)

    def succeed(self) -> None:
        if self._given_up:
            self._given_up.pop(threading.get_ident(), None)

    def take_failures(self) -> int:
        """An error has reached the loader. Returns how often its download had failed before, if it had one."""
        thread, failures = threading.get_ident(), 0
        for other, last in list(self._given_up.items()):
            if not last.is_raised:
                self._given_up[other], failures = last._replace(is_raised=True), max(failures, last.failures - 1)
        return failures if thread in self._given_up or self.is_stream else 0

    def end_work(self, *, has_finished: bool = True) -> None:
        """This thread has gone on. If it has met an error that the loader never saw, the dataset has handled it."""
        if (
            self._given_up
            and (last := self._given_up.pop(threading.get_ident(), None))
            and has_finished
            and not last.is_raised
        ):
            self.hosts.handles_own_errors = True
            self._advise(HANDLES_OWN_ERRORS)

    def retry(self, work: Mending, error: Exception, attempt: Callable[[], T]) -> T:
        """Raises `GaveUp`. The attempts' own requests are nobody's."""
        token = _current.set(None)
        try:
            steps = _Steps(self, work)
            return self.policy.recover(error, attempt, steps, earlier=work.failures, deadline=work.deadline)
        finally:
            _current.reset(token)


class Mending:
    """What `Mender.retry` needs of a download."""

    failures = 0  # since it last made progress

    def describe(self) -> str:
        raise NotImplementedError

    def deadline(self, error: BaseException) -> float:
        """By `time.monotonic`, for the attempt after this error."""
        raise NotImplementedError


@dataclass
class _Steps:
    mender: Mender
    work: Mending

    def announce(self, error: BaseException, attempt: int, delay: float) -> None:
        self.work.failures = attempt
        for listener in self.mender.on_request:
            listener("GET")
        self.mender._announce(self.work.describe(), error, attempt, delay)

    def renew(self, error: BaseException, attempt: int) -> None:
        pass

    def heartbeat(self) -> None:
        if self.mender.is_closed:
            raise GaveUp(ConnectionAbortedError("the loader's iterator was closed"), exhausted=False)
        heartbeat()


def _forget() -> None:
    global _everywhere
    _everywhere = None
    _current.set(None)


register_at_fork(after_in_child=_forget)
