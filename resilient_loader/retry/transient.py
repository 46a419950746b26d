"""Decide whether trying again could help.

Clients wrap each other's errors, so every link of the chain gets a verdict from `_RULES`. An error is transient if
some link is and none is permanent: httpx raises the same ConnectError for a refused connection and for a bad
certificate, and only the link below it tells them apart. Classes are matched by name, so no client is imported.
"""

import contextlib
import enum
import errno
import math
import re
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from http.client import IncompleteRead
from ssl import SSLError
from typing import Any


def is_transient(error: BaseException) -> bool:
    """Whether `error` is a passing fault of a network, a server or a network file system.

    This is the loader's built-in verdict. It looks through wrappers and `raise ... from`, and never raises.
    """
    if not isinstance(error, Exception):
        return False
    verdicts = {_verdict_of(link) for link in causes(error)}
    return _TRANSIENT in verdicts and _PERMANENT not in verdicts


def ended_its_connection(error: BaseException) -> bool:
    """Whether a pool has already dropped the connection that `error` came from."""
    return any(isinstance(link, ConnectionError | IncompleteRead | SSLError) for link in causes(error))


def is_expired_token(error: BaseException) -> bool:
    """Whether the server turned down credentials that a refresh could make valid."""
    return any(_aws_code(link) in _EXPIRED_TOKEN_CODES for link in causes(error))


def retry_after(error: BaseException) -> float | None:
    """The seconds that the server's Retry-After header asks for, if it sent a valid one."""
    for link in causes(error):
        for path in _HEADER_PATHS:
            with contextlib.suppress(Exception):
                headers = _get_path(link, *path)
                return _seconds(next(value for name, value in headers.items() if name.lower() == "retry-after"))
    return None


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error and all that it wraps, outermost first.

    `__context__` is not followed: a bug in an `except` block would look transient because of the error being handled.
    """
    chain = [error]
    for link in chain:
        yield link
        args = _get_path(link, "args")
        for cause in (*(_get_path(link, *path) for path in _CAUSE_PATHS), *(args if type(args) is tuple else ())):
            is_new = issubclass(type(cause), BaseException) and not any(cause is seen for seen in chain)
            if is_new and len(chain) < _MAX_LINKS:
                chain.append(cause)


class _Verdict(enum.Enum):
    TRANSIENT = enum.auto()
    PERMANENT = enum.auto()  # overrules the rest of the chain
    UNKNOWN = enum.auto()  # leaves it to the rest of the chain


_TRANSIENT, _PERMANENT, _UNKNOWN = _Verdict
_Rule = _Verdict | Callable[[Any], _Verdict]

_MAX_LINKS = 64
_CAUSE_PATHS = (("__cause__",), ("reason",), ("kwargs", "error"), ("backend_error",), ("last_exception",), ("orig",))
_HEADER_PATHS = (("headers",), ("response", "headers"), ("response", "ResponseMetadata", "HTTPHeaders"))
_STATUS_PATHS = (("status",), ("response", "status_code"), ("response", "ResponseMetadata", "HTTPStatusCode"))

_STATUSES = {408, 429, 500, 502, 503, 504}
_EXPIRED_TOKEN_CODES = {"ExpiredToken", "ExpiredTokenException", "RequestExpired", "TokenRefreshRequired"}
_AWS_CODES = _EXPIRED_TOKEN_CODES | {
    "InternalError",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestTimeout",
    "RequestTimeoutException",
    "ServiceUnavailable",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
}
_SOCKET_ERRNOS = ("EADDRNOTAVAIL", "EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETRESET", "ENETUNREACH", "ENOTCONN")
_CONNECTION_ERRNOS = ("ECONNABORTED", "ECONNREFUSED", "ECONNRESET", "EPIPE", "ESHUTDOWN", "ETIMEDOUT")
_FILE_SYSTEM_ERRNOS = ("EAGAIN", "ECOMM", "EIO", "EREMOTEIO", "ESTALE")
_ERRNOS = {
    getattr(errno, name) for name in _SOCKET_ERRNOS + _CONNECTION_ERRNOS + _FILE_SYSTEM_ERRNOS if hasattr(errno, name)
}
# No DNS answer (5, 6), refused (7), HTTP/2 (16, 92), short body (18), timeout (28), handshake (35), lost (52, 55, 56).
_CURL_EXITS = {5, 6, 7, 16, 18, 28, 35, 52, 55, 56, 92}
# Too many connections (1040), shutting down (1053), killed (1927), refused (2002, 2003), lost (2006, 2013, 2055, 4031).
_MYSQL_CODES = {1040, 1053, 1927, 2002, 2003, 2006, 2013, 2055, 4031}
# Connection exceptions but for a protocol violation, too many connections, and sessions that the server ended.
_SQLSTATES = re.compile(r"080..|53300|57P0[1235]|25P03")

_BAD_CERTIFICATE = re.compile(r"certificate.verify.failed", re.IGNORECASE)
_BAD_TLS_SETUP = re.compile(
    r"CERTIFICATE|UNKNOWN_CA|X509|PEM lib|KEY_VALUES_MISMATCH|TOO_SMALL|TOO_WEAK|UNRECOGNIZED_NAME|UNSAFE_LEGACY"
    r"|WRONG_VERSION_NUMBER|PROTOCOL_VERSION|UNSUPPORTED_PROTOCOL|NO_PROTOCOLS|CIPHER|HANDSHAKE_FAILURE"
)
_POSTGRES_REJECTED = re.compile(r"authentication failed|no password supplied|pg_hba\.conf|does not exist")
_POSTGRES_LOST = re.compile(
    r"Is the server running|Connection (refused|reset|timed out)|timeout expired|too many clients"
    r"|the database system is|terminating connection|server closed the connection|no connection to the server"
    r"|connection (is|already|socket) (closed|lost)|could not (send|receive) data|consuming input failed"
    r"|could not translate host name|failed to resolve host|SSL SYSCALL error|closed unexpectedly|bad record mac"
)
_SMART_OPEN_GAVE_UP = re.compile(r"failed to read -?\d+ bytes after \d+ attempts|partial body for bytes \d+")
_CURL_FAILED = re.compile(r"\bcurl\b.*: exit (\d+) \(read\)", re.DOTALL)
_STATUS_IN_TEXT = re.compile(r"(?:^|too many |Tunnel connection failed: )(\d{3})\b")


def _get_path(value: object, *path: str) -> Any:
    """Follow attributes and dict keys, or give None. An error's properties can raise anything."""
    try:
        for name in path:
            value = value[name] if isinstance(value, dict) else getattr(value, name)
    except Exception:
        return None
    return value


def _seconds(header: str) -> float:
    try:
        seconds = float(header)
    except ValueError:
        date = parsedate_to_datetime(header)
        seconds = (date.replace(tzinfo=date.tzinfo or timezone.utc) - datetime.now(timezone.utc)).total_seconds()
    if not math.isfinite(seconds):
        raise ValueError(header)
    return max(seconds, 0.0)


def _aws_code(error: BaseException) -> str | None:
    code = _get_path(error, "response", "Error", "Code")
    return code if type(code) is str else None


def _transient_if(condition: object) -> _Verdict:
    return _TRANSIENT if condition else _UNKNOWN


def _mentions_code(pattern: re.Pattern[str], error: BaseException, numbers: set[int]) -> bool:
    """Whether the number that `pattern` captures in the error's message is one of `numbers`."""
    match = pattern.search(str(error))
    return match is not None and int(match[1]) in numbers


def _by_response(error: BaseException) -> _Verdict:
    return _transient_if(
        _aws_code(error) in _AWS_CODES or any(_get_path(error, *path) in _STATUSES for path in _STATUS_PATHS)
    )


def _by_status_in_text(error: BaseException) -> _Verdict:
    return _transient_if(_mentions_code(_STATUS_IN_TEXT, error, _STATUSES))


def _os_error(error: OSError) -> _Verdict:
    # smart_open and webdataset raise bare OSErrors, with no errno and no chain.
    return _transient_if(
        error.errno in _ERRNOS
        or _SMART_OPEN_GAVE_UP.search(str(error))
        or _mentions_code(_CURL_FAILED, error, _CURL_EXITS)
    )


def _tls_error(error: BaseException) -> _Verdict:
    return _PERMANENT if _BAD_TLS_SETUP.search(str(error)) else _TRANSIENT


def _unless_bad_certificate(error: BaseException) -> _Verdict:
    return _PERMANENT if _BAD_CERTIFICATE.search(str(error)) else _TRANSIENT


def _tar_error(error: BaseException) -> _Verdict:
    """webdataset may meet the end of a cut shard just before curl exits. It appends its pipe to `args`."""
    for arg in error.args:
        if "curl" in str(_get_path(arg, "proc", "args")):
            return _transient_if(arg.proc.wait(timeout=1) in _CURL_EXITS)
    return _UNKNOWN


def _postgres_error(error: BaseException) -> _Verdict:
    if sqlstate := _get_path(error, "sqlstate") or _get_path(error, "pgcode"):
        return _transient_if(_SQLSTATES.fullmatch(sqlstate))
    # libpq gives no code while it connects, and one message lists the failure at each of the host's addresses.
    text = str(error)
    if _POSTGRES_REJECTED.search(text) or _BAD_CERTIFICATE.search(text):
        return _PERMANENT
    return _transient_if(_POSTGRES_LOST.search(text))


def _mysql_error(error: BaseException) -> _Verdict:
    return _unless_bad_certificate(error) if error.args[0] in _MYSQL_CODES else _UNKNOWN


_HTTPX: dict[str, _Rule] = {
    "HTTPStatusError": _by_response,
    "NetworkError": _TRANSIENT,
    "ProxyError": _by_status_in_text,
    "RemoteProtocolError": _TRANSIENT,
    "TimeoutException": _TRANSIENT,
}

# Top-level package, then class. The nearest base class with a row decides.
_RULES: dict[str, dict[str, _Rule]] = {
    "builtins": {
        "ConnectionError": _TRANSIENT,
        "ExceptionGroup": lambda group: _transient_if(all(map(is_transient, group.exceptions))),
        "OSError": _os_error,
        "TimeoutError": _TRANSIENT,
    },
    "asyncio": {"TimeoutError": _TRANSIENT},
    "http": {"BadStatusLine": _TRANSIENT, "IncompleteRead": _TRANSIENT},
    "socket": {"gaierror": _TRANSIENT},
    "ssl": {"SSLCertVerificationError": _PERMANENT, "SSLError": _tls_error},
    "tarfile": {"ReadError": _tar_error},
    "urllib": {"ContentTooShortError": _TRANSIENT, "HTTPError": _by_response},
    "urllib3": {
        "CertificateError": _PERMANENT,
        "ClosedPoolError": _TRANSIENT,
        "ProtocolError": _TRANSIENT,
        "ResponseError": _by_status_in_text,
        "ResponseNotChunked": _UNKNOWN,
        "TimeoutError": _TRANSIENT,
    },
    "requests": {
        "ChunkedEncodingError": _TRANSIENT,
        "ConnectionError": _TRANSIENT,
        "HTTPError": _by_response,
        "ProxyError": _by_status_in_text,
        "SSLError": _UNKNOWN,
        "Timeout": _TRANSIENT,
    },
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "httpcore": _HTTPX,
    "httpcore2": _HTTPX,
    "huggingface_hub": {"HfHubHTTPError": _by_response},
    "aiohttp": {
        "BadHttpMessage": _TRANSIENT,
        "ClientConnectionError": _TRANSIENT,
        "ClientConnectorCertificateError": _PERMANENT,
        "ClientPayloadError": _TRANSIENT,
        "ClientResponseError": _by_response,
        "ServerFingerprintMismatch": _PERMANENT,
    },
    "botocore": {
        "ChecksumError": _TRANSIENT,
        "ClientError": _by_response,
        "ConnectionClosedError": _TRANSIENT,
        "ConnectionError": _TRANSIENT,
        "FlexibleChecksumError": lambda error: _transient_if("did not match" in str(error)),
        "IncompleteReadError": _TRANSIENT,
        "ReadTimeoutError": _TRANSIENT,
        "ResponseStreamingError": _TRANSIENT,
        "SSLError": _UNKNOWN,
    },
    "psycopg": {"ConnectionTimeout": _TRANSIENT, "InternalError": _postgres_error, "OperationalError": _postgres_error},
    "psycopg_pool": {"PoolTimeout": _TRANSIENT},
    "psycopg2": {"Error": _postgres_error},
    "pymysql": {"InterfaceError": lambda error: _transient_if(error.args[0] == 0), "OperationalError": _mysql_error},
    "sqlalchemy": {
        "DBAPIError": lambda error: _transient_if(error.connection_invalidated),
        "DisconnectionError": _TRANSIENT,
    },
    "redis": {
        "AuthenticationError": _PERMANENT,
        "AuthorizationError": _PERMANENT,
        "ClusterDownError": _TRANSIENT,
        "ConnectionError": _unless_bad_certificate,
        "TimeoutError": _TRANSIENT,
        "TryAgainError": _TRANSIENT,
    },
}


def _verdict_of(link: BaseException) -> _Verdict:
    with contextlib.suppress(Exception):
        for cls in type(link).__mro__:
            rule = _RULES.get(cls.__module__.partition(".")[0], {}).get(cls.__name__)
            if rule is not None:
                return rule if isinstance(rule, _Verdict) else rule(link)
    return _UNKNOWN
