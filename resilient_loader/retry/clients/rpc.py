"""Clients that send all their calls down one long-lived connection: gRPC and SSH."""

from typing import Any

from resilient_loader.retry.clients.base import (
    TRANSIENT,
    UNKNOWN,
    Client,
    Verdict,
    transient_if_says,
    unless_bad_tls_setup,
)


def _grpc_error(error: Any) -> Verdict:
    """RESOURCE_EXHAUSTED is gRPC's 429, but also what a message that is too large gets."""
    code = error.code().name
    is_throttled = code == "RESOURCE_EXHAUSTED" and "larger than max" not in error.details()
    return unless_bad_tls_setup(error) if code in ("UNAVAILABLE", "DEADLINE_EXCEEDED") or is_throttled else UNKNOWN


CLIENTS = (
    Client("grpc", {"RpcError": _grpc_error}, reconnects_unseen=True),
    Client(
        "paramiko",
        {
            "NoValidConnectionsError": TRANSIENT,
            "SSHException": transient_if_says(
                "Server connection dropped|Error reading SSH protocol banner|Unable to connect|SSH session not active"
            ),
        },
        borrowed={"builtins.OSError": transient_if_says("^Socket is closed$")},
    ),
)
