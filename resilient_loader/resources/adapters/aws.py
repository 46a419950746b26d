"""boto3 and botocore.

A client is pickled whole, attribute by attribute. Building a new one from its settings would lose the user's event
handlers, such as `disable_signing`, and the way in which its credentials refresh.
"""

from typing import Any

from resilient_loader.resources.adapters.base import Adapter, Reduction, by_state
from resilient_loader.resources.adapters.http import renew_manager, reset_manager, widen_manager


def _client_parts(client: Any) -> list[object]:
    signer = client._request_signer
    return [client._endpoint.http_session, signer._credentials, getattr(signer, "_auth_token", None)]


def _make_error_classes(client: Any) -> None:
    """botocore makes them on first use. A worker's own would not be the classes that the training loop catches."""
    _ = client.exceptions


def _reduce_client(client: Any) -> Reduction:
    _make_error_classes(client)
    return by_state(client)


def _managers(session: Any) -> list[Any]:
    return [session._manager, *session._proxy_managers.values()]


def _reset_session(session: Any) -> None:
    for manager in _managers(session):
        reset_manager(manager)


def _renew_session(session: Any) -> None:
    for manager in _managers(session):
        renew_manager(manager)


def _widen_session(session: Any, size: int) -> None:
    session._max_pool_connections = max(session._max_pool_connections, size)
    for manager in _managers(session):
        widen_manager(manager, size)


def _reduce_session(session: Any) -> Reduction:
    build, args, state, *_ = by_state(session, _manager=type(session._manager), _proxy_managers={})
    return build, args, state, None, None, _set_session


def _set_session(session: Any, state: dict[str, Any]) -> None:
    """A new manager makes its own SSL context, from the files that `verify` and `client_cert` name."""
    vars(session).update(state)
    session._manager = state["_manager"](**session._get_pool_manager_kwargs())
    session._manager.pool_classes_by_scheme = session._pool_classes_by_scheme


ADAPTERS = (
    Adapter(
        "botocore.client", "BaseClient", parts=_client_parts, before_fork=_make_error_classes, reduce=_reduce_client
    ),
    Adapter(
        "botocore.httpsession",
        "URLLib3Session",
        after_fork=_reset_session,
        renew=_renew_session,
        widen=_widen_session,
        reduce=_reduce_session,
    ),
    Adapter("botocore.session", "Session", parts=lambda session: [session._credentials]),
    Adapter("boto3.session", "Session", parts=lambda session: [session._session]),
    Adapter("boto3.resources.base", "ServiceResource", parts=lambda resource: [resource.meta.client], reduce=by_state),
    # Its `__getattr__` recurses for ever on the empty instance that pickle would probe.
    Adapter("botocore.errorfactory", "BaseClientExceptions", reduce=by_state),
    # These two hold megabytes that a worker can read from disk, or does not need.
    Adapter("botocore.loaders", "Loader", reduce=lambda loader: by_state(loader, _cache={})),
    Adapter("botocore.docs.docstring", "LazyLoadedDocstring", reduce=lambda docstring: (str, ())),
)
