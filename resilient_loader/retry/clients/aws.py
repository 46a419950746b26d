"""Clients of S3 and of AWS's other services. s3fs needs no row: its errors have botocore's as their cause."""

from typing import Any

from resilient_loader.retry.causes import get_path
from resilient_loader.retry.clients.base import (
    EXPIRED_TOKEN,
    NO_CREDENTIALS,
    TRANSIENT,
    UNKNOWN,
    Client,
    Verdict,
    by_status,
    transient_if_says,
)

_EXPIRED_TOKEN_CODES = {"ExpiredToken", "ExpiredTokenException", "RequestExpired", "TokenRefreshRequired"}
# The codes in botocore's `retries/standard.py` and `retries/special.py`, and those that come with 429, 500 and 503.
CODES = {
    "BandwidthLimitExceeded",
    "EC2ThrottledException",
    "IDPCommunicationError",
    "InternalError",
    "LimitExceededException",
    "PriorRequestNotComplete",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "RequestTimeout",
    "RequestTimeoutException",
    "ServiceUnavailable",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequests",
    "TooManyRequestsException",
    "TransactionInProgressException",
}

_credentials_service_failed = transient_if_says(
    r"(?:non 200 response \(?|last failure: HTTP )(\d{3})|Received error when attempting to retrieve"
)


def _by_code(code: object, error: BaseException) -> Verdict:
    """The code can be empty, as it is after a HEAD request."""
    if code in _EXPIRED_TOKEN_CODES:
        return EXPIRED_TOKEN
    return TRANSIENT if code in CODES else by_status(error)


def _client_error(error: Any) -> Verdict:
    """The answer to a HEAD has no body, and so no code. An expired token shows there as a bare 400."""
    code = get_path(error, "response", "Error", "Code")
    return EXPIRED_TOKEN if code == "400" and error.operation_name.startswith("Head") else _by_code(code, error)


def _retrieval_error(error: BaseException) -> Verdict:
    return TRANSIENT if _credentials_service_failed(error) is TRANSIENT else NO_CREDENTIALS


def _minio_error(error: Any) -> Verdict:
    return _by_code(error.code, error)


CLIENTS = (
    Client(
        "botocore",
        {
            "ChecksumError": TRANSIENT,
            "ClientError": _client_error,
            "ConnectionError": TRANSIENT,
            "CredentialRetrievalError": _retrieval_error,
            "FlexibleChecksumError": transient_if_says("did not match"),
            "HTTPClientError": TRANSIENT,
            "IncompleteReadError": TRANSIENT,
            "MetadataRetrievalError": _credentials_service_failed,
            "NoCredentialsError": NO_CREDENTIALS,
            "SSLError": UNKNOWN,
        },
    ),
    Client(
        "minio",
        {
            "InvalidResponseError": transient_if_says(r"Response code: (\d{3})"),
            "S3Error": _minio_error,
            "ServerError": by_status,
        },
    ),
    Client(
        "s3torchconnectorclient",
        {
            "S3Exception": transient_if_says(
                r"response_status: (\d{3})|Request throttled|AWS_ERROR_S3_(?:INTERNAL_ERROR|SLOW_DOWN|REQUEST_TIMEOUT)"
                r"|AWS_IO_(?:SOCKET|DNS|BROKEN_PIPE|TLS_NEGOTIATION_TIMEOUT|TLS_ERROR_(?:READ|WRITE))"
                r"|AWS_ERROR_HTTP_(?:CONNECTION_CLOSED|SERVER_CLOSED|CHANNEL_THROUGHPUT|RESPONSE_FIRST_BYTE)"
            )
        },
        reconnects_unseen=True,
    ),
    Client(
        "smart_open",
        borrowed={
            "builtins.OSError": transient_if_says(
                r"failed to read -?\d+ bytes after \d+ attempts|partial body for bytes \d+"
            )
        },
    ),
)
