"""Tell whether this process has found AWS credentials, or has inherited some."""

import sys
from collections.abc import Mapping
from typing import Any

from resilient_loader.resources.object_graph import ObjectGraph


def holds_credentials(user_objects: Mapping[str, Any]) -> bool:
    """Whether any are in a client or a session that the user holds, or in the session that `boto3.client` uses."""
    credentials = getattr(sys.modules.get("botocore.credentials"), "Credentials", None)
    default_session = getattr(sys.modules.get("boto3"), "DEFAULT_SESSION", None)
    return bool(credentials and ObjectGraph({**user_objects, "boto3": default_session}).instances(credentials))
