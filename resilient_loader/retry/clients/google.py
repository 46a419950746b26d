"""Google Cloud Storage, as `google.cloud.storage.retry` and `gcsfs.retry` judge its errors."""

from typing import Any

from resilient_loader.retry.clients.base import (
    EXPIRED_TOKEN,
    NO_CREDENTIALS,
    STATUSES,
    TRANSIENT,
    UNKNOWN,
    Client,
    Rule,
    Verdict,
    by_status,
    transient_if,
    transient_if_says,
)

_DOWNLOADS: dict[str, Rule] = {"DataCorruption": TRANSIENT, "InvalidResponse": by_status}


def _gcsfs_error(error: Any) -> Verdict:
    status = int(error.code)
    return EXPIRED_TOKEN if status == 401 and "Invalid Credentials" in str(error) else transient_if(status in STATUSES)


def _default_credentials_error(error: BaseException) -> Verdict:
    """Only the class itself means that credentials are missing. Its subclasses are for malformed values."""
    return NO_CREDENTIALS if type(error).__name__ == "DefaultCredentialsError" else UNKNOWN


CLIENTS = (
    Client("google.api_core", {"GoogleAPICallError": lambda error: transient_if(error.code in STATUSES)}),
    Client("google.cloud.storage", _DOWNLOADS),
    Client("google.resumable_media", _DOWNLOADS),
    Client(
        "google.auth",
        {
            "DefaultCredentialsError": _default_credentials_error,
            "GoogleAuthError": lambda error: transient_if(error.retryable),
            "TransportError": transient_if_says(r"(?:Status|Response status): (\d{3})"),
        },
    ),
    Client(
        "gcsfs",
        {"ChecksumError": TRANSIENT, "HttpError": _gcsfs_error},
        borrowed={"requests.ProxyError": lambda error: transient_if(not error.args)},  # This stands for a 502.
    ),
)
