"""The form of a row, and the rules that several families share."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from resilient_loader.retry.causes import get_path


class Verdict(enum.Enum):
    """What one link of an error's chain says."""

    TRANSIENT = enum.auto()
    EXPIRED_TOKEN = enum.auto()  # It is transient, but deserves only one more try.
    NO_CREDENTIALS = enum.auto()  # It is transient only if the job has had some.
    PERMANENT = enum.auto()  # It overrules the rest of the chain.
    UNKNOWN = enum.auto()  # The rest of the chain decides.


TRANSIENT, EXPIRED_TOKEN, NO_CREDENTIALS, PERMANENT, UNKNOWN = Verdict
Rule = Verdict | Callable[[Any], Verdict]


@dataclass(frozen=True)
class Client:
    """One library's errors.

        Client("minio", {"S3Error": by_status})
        Client("tensorstore", borrowed={"builtins.ValueError": transient_if_says("CURL error")})

    Attributes:
        errors: A rule for each class that is defined in `package` or below it. Subclasses inherit it.
        borrowed: The same for other packages' classes that the client raises. Such a rule sees every error of that
            class, so it must recognize its own.
        reconnects_unseen: It connects anew by itself, in native code or in another program.
        is_native: It connects in native code, but not anew by itself.
        forget_failures: Clears a cache that would repeat a failure without asking the server again.
    """

    package: str
    errors: Mapping[str, Rule] = field(default_factory=dict)
    borrowed: Mapping[str, Rule] = field(default_factory=dict)
    reconnects_unseen: bool = False
    is_native: bool = False
    forget_failures: Callable[[], None] | None = None

    def rule_for(self, cls: type) -> Rule | None:
        module = str(cls.__module__)
        if f"{module}.".startswith(f"{self.package}."):
            return self.errors.get(cls.__name__)
        return self.borrowed.get(f"{module.partition('.')[0]}.{cls.__name__}")


# Every server error may pass, but for: not implemented, HTTP version, a captive portal, and a CDN's bad certificate.
STATUSES = {408, 429, *range(500, 600)} - {501, 505, 511, 526}

_STATUS_PATHS = (
    ("status",),
    ("status_code",),
    ("response", "status"),
    ("response", "status_code"),
    ("response", "ResponseMetadata", "HTTPStatusCode"),
)
_BAD_CERTIFICATE = re.compile(r"certificate.verify.failed|InvalidCertificate", re.IGNORECASE)
_WRONG_PROTOCOL = re.compile(r"wrong.version.number|InvalidContentType", re.IGNORECASE)


def transient_if(condition: object) -> Verdict:
    return TRANSIENT if condition else UNKNOWN


def transient_if_says(pattern: str) -> Callable[[BaseException], Verdict]:
    """For a client that shows the fault only in its message. A group in `pattern` must capture a transient status."""

    def rule(error: BaseException) -> Verdict:
        match = re.search(pattern, str(error))
        if match is None or (match.lastindex and int(match[match.lastindex]) not in STATUSES):
            return UNKNOWN
        return unless_bad_tls_setup(error)

    return rule


def unless_bad_tls_setup(error: BaseException) -> Verdict:
    """For a failed connection whose error has no chain."""
    return PERMANENT if shows_bad_tls_setup(str(error)) else TRANSIENT


def shows_bad_tls_setup(text: str) -> bool:
    return bool(_BAD_CERTIFICATE.search(text) or _WRONG_PROTOCOL.search(text))


def status_of(error: BaseException) -> int | None:
    """The HTTP status that the error carries."""
    return next((status for path in _STATUS_PATHS if isinstance(status := get_path(error, *path), int)), None)


def by_status(error: BaseException) -> Verdict:
    return transient_if(status_of(error) in STATUSES)
