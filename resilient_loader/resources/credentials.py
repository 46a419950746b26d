"""Tell whether this process has found AWS credentials, and resolve expired ones anew."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

from resilient_loader.resources.object_graph import ObjectGraph

_FROM_FILES = ("shared-credentials-file", "config-file")


def holds_credentials(user_objects: Mapping[str, Any]) -> bool:
    """Whether any are in a client or a session that the user holds, or in the session that `boto3.client` uses."""
    return any(_instances(graph, "credentials", "Credentials") for graph in (ObjectGraph(user_objects), _of_boto3()))


def resolve_anew(graph: ObjectGraph) -> None:
    """botocore reads a file of credentials only once, and trusts the time at which others are said to expire."""
    graphs = graph, _of_boto3()
    sessions = [it for each in graphs for it in _instances(each, "session", "Session")]
    for credentials in {it for each in graphs for it in _instances(each, "credentials", "Credentials")}:
        with contextlib.suppress(Exception):  # The file is being written. The user's own error is raised in the end.
            if getattr(credentials, "_expiry_time", None):
                credentials._expiry_time = credentials._time_fetcher()
            elif credentials.method in _FROM_FILES and (new := _read_again(credentials, sessions)):
                credentials.access_key, credentials.secret_key, credentials.token = new.get_frozen_credentials()[:3]


def _read_again(credentials: Any, sessions: list[Any]) -> Any:
    """Credentials do not tell their profile. If nothing else does, they are not exchanged for somebody else's."""
    make = sys.modules["botocore.session"].Session
    keys = {
        name: it["aws_access_key_id"]
        for name, it in make().full_config["profiles"].items()
        if "aws_access_key_id" in it
    }
    by_session = [session.profile or "default" for session in sessions if session._credentials is credentials]
    profiles = by_session[:1] or [name for name, key in keys.items() if key == credentials.access_key] or list(keys)
    return make(profile=profiles[0]).get_credentials() if len(profiles) == 1 and profiles[0] in keys else None


def _of_boto3() -> ObjectGraph:
    return ObjectGraph({"boto3": getattr(sys.modules.get("boto3"), "DEFAULT_SESSION", None)})


def _instances(graph: ObjectGraph, module: str, name: str) -> list[Any]:
    cls = getattr(sys.modules.get(f"botocore.{module}"), name, None)
    return [node.obj for node in graph.instances(cls)] if cls else []
