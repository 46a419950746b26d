"""Database clients. A lost connection is transient, and a rejected password or a bad query is not."""

import re
from typing import Any

from resilient_loader.retry.causes import get_path
from resilient_loader.retry.clients.base import (
    PERMANENT,
    TRANSIENT,
    UNKNOWN,
    Client,
    Verdict,
    shows_bad_tls_setup,
    transient_if,
    unless_bad_tls_setup,
)

# Too many connections (1040), shutting down (1053), killed (1927), refused (2002, 2003), lost (2006, 2013, 2055, 4031).
_MYSQL_CODES = {1040, 1053, 1927, 2002, 2003, 2006, 2013, 2055, 4031}
# pymongo's `_RETRYABLE_ERROR_CODES`: an election, a shutdown, or a network fault between the servers.
_MONGO_CODES = {6, 7, 89, 91, 134, 189, 262, 9001, 10058, 10107, 11600, 11602, 13435, 13436}
# Connection exceptions but for a protocol violation, too many connections, and sessions that the server ended.
_SQLSTATES = re.compile(r"080..|53300|57P0[1235]|25P03")
_POSTGRES_REJECTED = re.compile(r"authentication failed|no password supplied|pg_hba\.conf|does not exist")
_POSTGRES_LOST = re.compile(
    r"Is the server running|Connection (refused|reset|timed out)|timeout expired|too many clients"
    r"|the database system is|terminating connection|server closed the connection|no connection to the server"
    r"|connection (is|already|socket) (closed|lost)|could not (send|receive) data|consuming input failed"
    r"|could not translate host name|failed to resolve host|SSL SYSCALL error|closed unexpectedly|bad record mac"
)


def _postgres_error(error: BaseException) -> Verdict:
    if sqlstate := get_path(error, "sqlstate") or get_path(error, "pgcode"):
        return transient_if(_SQLSTATES.fullmatch(sqlstate))
    # libpq gives no code while it connects, and one message lists the failure at each of the host's addresses.
    text = str(error)
    if _POSTGRES_REJECTED.search(text) or shows_bad_tls_setup(text):
        return PERMANENT
    return transient_if(_POSTGRES_LOST.search(text))


def _mysql_error(error: Any) -> Verdict:
    return unless_bad_tls_setup(error) if error.args[0] in _MYSQL_CODES else UNKNOWN


CLIENTS = (
    Client(
        "psycopg",
        {"ConnectionTimeout": TRANSIENT, "InternalError": _postgres_error, "OperationalError": _postgres_error},
        is_native=True,
    ),
    Client("psycopg_pool", {"PoolTimeout": TRANSIENT}, reconnects_unseen=True),
    Client("psycopg2", {"Error": _postgres_error}, is_native=True),
    Client(
        "pymysql",
        {"InterfaceError": lambda error: transient_if(error.args[0] == 0), "OperationalError": _mysql_error},
    ),
    Client(
        "sqlalchemy",
        {"DBAPIError": lambda error: transient_if(error.connection_invalidated), "DisconnectionError": TRANSIENT},
    ),
    Client(
        "redis",
        {
            "AuthenticationError": PERMANENT,
            "AuthorizationError": PERMANENT,
            "ClusterDownError": TRANSIENT,
            "ConnectionError": unless_bad_tls_setup,
            "TimeoutError": TRANSIENT,
            "TryAgainError": TRANSIENT,
        },
    ),
    Client(
        "pymongo",
        {
            "ConnectionFailure": unless_bad_tls_setup,
            "OperationFailure": lambda error: transient_if(error.code in _MONGO_CODES),
        },
        reconnects_unseen=True,
    ),
)
