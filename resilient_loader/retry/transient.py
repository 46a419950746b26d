"""Decide whether trying again could help.

Clients wrap each other's errors, so every link of the chain gets a verdict from the table in `clients`. An error is
transient if some link is and none is permanent: httpx raises the same ConnectError for a refused connection and for a
bad certificate, and only the link below it tells them apart.
"""

import asyncio
import builtins
import contextlib
import errno
import math
import os
import re
from collections.abc import Iterator
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from http.client import IncompleteRead
from socket import gaierror
from ssl import SSLError

from resilient_loader.retry.causes import causes, get_path
from resilient_loader.retry.clients import rules_for
from resilient_loader.retry.clients.base import Client, Verdict, status_of
from resilient_loader.retry.clients.stdlib import FILE_SYSTEM_ERRNOS

THROTTLING_STATUSES = (429, 503)
# In which a server says how long to wait, with the seconds in their unit. The first that it has sent counts.
WAIT_HEADERS = {
    "x-ms-retry-after-ms": 0.001,
    "retry-after-ms": 0.001,
    "x-amz-retry-after": 0.001,
    "retry-after": 1,
    "ratelimit": 1,
    "ratelimit-reset": 1,
}

_HEADER_PATHS = (("headers",), ("response", "headers"), ("response", "ResponseMetadata", "HTTPHeaders"))
_GROUP = getattr(builtins, "ExceptionGroup", ())  # new in Python 3.11


def is_transient(error: BaseException) -> bool:
    """Whether `error` is a passing fault of a network, a server or a network file system.

    This is the loader's built-in verdict. It looks through wrappers and `raise ... from`, and never raises.
    """
    verdicts = _verdicts(error)
    return bool(verdicts & {Verdict.TRANSIENT, Verdict.EXPIRED_TOKEN}) and Verdict.PERMANENT not in verdicts


def is_expired_token(error: BaseException) -> bool:
    """Whether the server turned down credentials that a refresh could make valid."""
    return Verdict.EXPIRED_TOKEN in _verdicts(error)


def is_throttling(error: BaseException) -> bool:
    """Whether the server asks for fewer requests. Some of AWS's services say so in a code, with the status 400."""
    return any(
        status_of(link) in THROTTLING_STATUSES or "Throttl" in str(get_path(link, "response", "Error", "Code"))
        for link in causes(error)
    )


def lacks_credentials(error: BaseException) -> bool:
    """Whether a client found no credentials. A service that was too slow to give them looks the same."""
    verdicts = _verdicts(error)
    return Verdict.NO_CREDENTIALS in verdicts and Verdict.PERMANENT not in verdicts


def ended_its_connection(error: BaseException) -> bool:
    """Whether a pool has already dropped the connection that `error` came from."""
    return any(isinstance(link, ConnectionError | IncompleteRead | SSLError) for link in causes(error))


def is_timeout(error: BaseException) -> bool:
    """Before Python 3.11, asyncio has a class of its own."""
    return any(isinstance(link, TimeoutError | asyncio.TimeoutError) for link in causes(error))


def failed_to_connect(error: BaseException) -> bool:
    """Whether `error` came from making a new connection, and not from using one."""
    return any(isinstance(link, ConnectionRefusedError | gaierror) for link in causes(error))


def shows_a_live_client(error: BaseException) -> bool:
    """Whether `error` is a server's answer, or is from a client that is known to connect anew by itself."""
    if any(map(status_of, causes(error))):
        return True
    return any(client.reconnects_unseen and verdict is Verdict.TRANSIENT for client, verdict in _judge(error))


def is_file_system_fault(error: BaseException) -> bool:
    codes = {get_path(link, "errno") for link in causes(error) if isinstance(link, OSError)}
    return not codes.isdisjoint(FILE_SYSTEM_ERRNOS) and not any(map(status_of, causes(error)))


def lacks_descriptors(error: BaseException) -> bool:
    """A library may give only the system's words for that."""
    return any(os.strerror(errno.EMFILE) in str(link) for link in causes(error) if isinstance(link, OSError))


def may_come_from_native_code(error: BaseException) -> bool:
    """Whether it is the error of a client whose connections Python does not see."""
    verdicts = _judge(error)
    return any(it is Verdict.TRANSIENT and (client.reconnects_unseen or client.is_native) for client, it in verdicts)


def forget_failures(error: BaseException) -> None:
    """Clear the cache in which the client that raised `error` remembers its failures, if it has one."""
    for forget in {client.forget_failures for client, _ in _judge(error) if client.forget_failures}:
        with contextlib.suppress(AttributeError, KeyError, OSError):  # A new worker forgets them too.
            forget()


def retry_after(error: BaseException) -> float | None:
    """The seconds that the server has asked for in a valid header, if it has."""
    for link in causes(error):
        for path in _HEADER_PATHS:
            for name, unit in WAIT_HEADERS.items():
                with contextlib.suppress(Exception):
                    value = next(value for key, value in get_path(link, *path).items() if key.lower() == name)
                    return unit * (_window(value) if name == "ratelimit" else _seconds(value))
    return None


def _verdicts(error: BaseException) -> set[Verdict]:
    if not isinstance(error, Exception):
        return set()
    verdicts = {verdict for _, verdict in _judge(error)}
    for link in causes(error):
        if issubclass(type(link), _GROUP) and all(map(is_transient, get_path(link, "exceptions"))):
            verdicts.add(Verdict.TRANSIENT)
    return verdicts


def _judge(error: BaseException) -> Iterator[tuple[Client, Verdict]]:
    for link in causes(error):
        for client, rule in rules_for(type(link)):
            try:
                verdict = rule if isinstance(rule, Verdict) else rule(link)
            except Exception:  # The error lacks a field that this client's errors usually have.
                verdict = Verdict.UNKNOWN
            yield client, verdict


def _window(header: str) -> float:
    """Of the quotas that are used up: `"api";r=0;t=55, "pages";r=9;t=200`, or `remaining=0, reset=55`."""
    quotas = re.split(r',(?=\s*"?[\w-]+"?\s*;)', header)
    used_up = (quota for quota in quotas if not re.search(r"\b(r|remaining)=0*[1-9]", quota))
    return max(float(seconds) for quota in used_up for seconds in re.findall(r"\b(?:t|reset)=(\d+)", quota))


def _seconds(header: str) -> float:
    try:
        seconds = float(header)
    except ValueError:
        date = parsedate_to_datetime(header)
        seconds = (date.replace(tzinfo=date.tzinfo or timezone.utc) - datetime.now(timezone.utc)).total_seconds()
    if not math.isfinite(seconds):
        raise ValueError(header)
    return max(seconds, 0.0)
