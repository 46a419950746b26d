"""The standard library: sockets, TLS, file systems and urllib. Most clients' chains end in one of these."""

import errno
import re

from resilient_loader.retry.causes import causes
from resilient_loader.retry.clients.base import (
    PERMANENT,
    TRANSIENT,
    Client,
    Verdict,
    by_status,
    status_of,
    transient_if,
)


def _errnos(*names: str) -> set[int]:
    return {getattr(errno, name) for name in names if hasattr(errno, name)}


_ROUTE_ERRNOS = _errnos("EADDRNOTAVAIL", "EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETRESET", "ENETUNREACH")
_CONNECTION_ERRNOS = _errnos(
    "ECONNABORTED", "ECONNREFUSED", "ECONNRESET", "ENOTCONN", "EPIPE", "ESHUTDOWN", "ETIMEDOUT"
)
FILE_SYSTEM_ERRNOS = _errnos("EAGAIN", "ECOMM", "EIO", "EREMOTEIO", "ESTALE")
_BAD_TLS_SETUP = re.compile(
    r"CERTIFICATE|UNKNOWN_CA|X509|PEM lib|KEY_VALUES_MISMATCH|TOO_SMALL|TOO_WEAK|UNRECOGNIZED_NAME|UNSAFE_LEGACY"
    r"|WRONG_VERSION_NUMBER|PROTOCOL_VERSION|UNSUPPORTED_PROTOCOL|NO_PROTOCOLS|CIPHER|HANDSHAKE_FAILURE"
)


def by_errno(error: OSError) -> Verdict:
    if error.errno in FILE_SYSTEM_ERRNOS:
        # s3fs turns every answer that it does not know into EIO. The answer itself decides then.
        return transient_if(not any(map(status_of, causes(error))))
    return transient_if(error.errno in _ROUTE_ERRNOS or error.errno in _CONNECTION_ERRNOS)


def _tls_error(error: BaseException) -> Verdict:
    return PERMANENT if _BAD_TLS_SETUP.search(str(error)) else TRANSIENT


CLIENTS = (
    Client("builtins", {"ConnectionError": TRANSIENT, "OSError": by_errno, "TimeoutError": TRANSIENT}),
    Client("asyncio", {"TimeoutError": TRANSIENT}),
    Client("http", {"BadStatusLine": TRANSIENT, "IncompleteRead": TRANSIENT}),
    Client("socket", {"gaierror": TRANSIENT}),
    Client("ssl", {"SSLCertVerificationError": PERMANENT, "SSLError": _tls_error}),
    Client("urllib", {"ContentTooShortError": TRANSIENT, "HTTPError": by_status}),
)
