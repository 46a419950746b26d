"""What each client's errors mean: one row for each client, and one module for each family.

Classes are matched by name, so no client is imported.
"""

from resilient_loader.retry.clients import aws, azure, databases, google, http, native, rpc, stdlib
from resilient_loader.retry.clients.base import Client, Rule

CLIENTS = [client for family in (stdlib, http, aws, google, azure, native, databases, rpc) for client in family.CLIENTS]


def rules_for(error_type: type[BaseException]) -> list[tuple[Client, Rule]]:
    """The rules for the nearest base class that has any."""
    for cls in error_type.__mro__:
        if rules := [(client, rule) for client in CLIENTS if (rule := client.rule_for(cls))]:
            return rules
    return []
