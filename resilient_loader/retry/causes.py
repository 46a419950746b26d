"""Find the errors that an error wraps. Each client keeps them in another place."""

from collections.abc import Iterator
from typing import Any

_MAX_LINKS = 64
_CAUSE_PATHS = (
    ("__cause__",),
    ("reason",),  # urllib and urllib3
    ("kwargs", "error"),  # botocore
    ("backend_error",),  # smart_open
    ("last_exception",),  # boto3's transfers
    ("orig",),  # SQLAlchemy
    ("inner_exception",),  # Azure
)


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error and all that it wraps, outermost first.

    `__context__` is not followed: a bug in an `except` block would look transient because of the error being handled.
    """
    chain = [error]
    for link in chain:
        yield link
        args = get_path(link, "args")
        for cause in (*(get_path(link, *path) for path in _CAUSE_PATHS), *(args if type(args) is tuple else ())):
            is_new = issubclass(type(cause), BaseException) and not any(cause is seen for seen in chain)
            if is_new and len(chain) < _MAX_LINKS:
                chain.append(cause)


def get_path(value: object, *path: str) -> Any:
    """Follow attributes and dict keys, or give None. An error's properties can raise anything."""
    try:
        for name in path:
            value = value[name] if isinstance(value, dict) else getattr(value, name)
    except Exception:
        return None
    return value
