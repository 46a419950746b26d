"""Azure's clients, which all raise the errors of azure-core."""

from resilient_loader.retry.clients.base import (
    EXPIRED_TOKEN,
    TRANSIENT,
    Client,
    Verdict,
    by_status,
    status_of,
    transient_if_says,
    unless_bad_tls_setup,
)

_is_garbled = transient_if_says("(?:MD5|CRC64) mismatch")


def _answer(error: BaseException) -> Verdict:
    """After a 401, the client drops its token and asks its credential for another."""
    return (
        EXPIRED_TOKEN if status_of(error) == 401 else TRANSIENT if _is_garbled(error) is TRANSIENT else by_status(error)
    )


CLIENTS = (
    Client(
        "azure.core",
        {
            "AzureError": _is_garbled,
            "HttpResponseError": _answer,
            "IncompleteReadError": TRANSIENT,
            "ServiceRequestError": unless_bad_tls_setup,
            "ServiceResponseError": unless_bad_tls_setup,
        },
    ),
)
