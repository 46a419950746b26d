"""HTTP clients written in Python."""

from resilient_loader.retry.clients.base import (
    PERMANENT,
    TRANSIENT,
    UNKNOWN,
    Client,
    Rule,
    by_status,
    transient_if_says,
)

_by_status_in_text = transient_if_says(r"(?:^|too many |Tunnel connection failed: )(\d{3})\b")

_HTTPX: dict[str, Rule] = {
    "HTTPStatusError": by_status,
    "NetworkError": TRANSIENT,
    "ProxyError": _by_status_in_text,
    "RemoteProtocolError": TRANSIENT,
    "TimeoutException": TRANSIENT,
}

CLIENTS = (
    Client(
        "urllib3",
        {
            "CertificateError": PERMANENT,
            "ClosedPoolError": TRANSIENT,
            "ProtocolError": TRANSIENT,
            "ResponseError": _by_status_in_text,
            "ResponseNotChunked": UNKNOWN,
            "TimeoutError": TRANSIENT,
        },
    ),
    Client(
        "requests",
        {
            "ChunkedEncodingError": TRANSIENT,
            "ConnectionError": TRANSIENT,
            "HTTPError": by_status,
            "ProxyError": _by_status_in_text,
            "SSLError": UNKNOWN,
            "Timeout": TRANSIENT,
        },
    ),
    Client("httpx", _HTTPX),
    Client("httpx2", _HTTPX),
    Client("httpcore", _HTTPX),
    Client("httpcore2", _HTTPX),
    Client("huggingface_hub", {"HfHubHTTPError": by_status, "OfflineModeIsEnabled": PERMANENT}),
    Client(
        "aiohttp",
        {
            "BadHttpMessage": TRANSIENT,
            "ClientConnectionError": TRANSIENT,
            "ClientConnectorCertificateError": PERMANENT,
            "ClientPayloadError": TRANSIENT,
            "ClientResponseError": by_status,
            "ServerFingerprintMismatch": PERMANENT,
        },
    ),
)
