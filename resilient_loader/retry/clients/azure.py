"""Azure's clients, which all raise the errors of azure-core."""

from resilient_loader.retry.clients.base import TRANSIENT, Client, by_status, unless_bad_tls_setup

CLIENTS = (
    Client(
        "azure.core",
        {
            "HttpResponseError": by_status,
            "IncompleteReadError": TRANSIENT,
            "ServiceRequestError": unless_bad_tls_setup,
            "ServiceResponseError": unless_bad_tls_setup,
        },
    ),
)
