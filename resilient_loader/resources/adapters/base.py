"""What the loader may know about one type of handle, and what the adapters have in common."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from resilient_loader.errors import ResourceError

Reduction = tuple[Any, ...]

_never_finalized: list[object] = []


class CannotShare(ResourceError):
    """Raised by `reduce` for memory that forks would share, but that another interpreter can only get a copy of."""


@dataclass(frozen=True)
class Adapter:
    """How to treat the class `module.name` and its subclasses. It has no effect until the user imports `module`."""

    module: str
    name: str

    parts: Callable[[Any], Iterable[object]] | None = None
    """The objects inside that may have adapters of their own. `ObjectGraph` looks at nothing else in a handle."""

    before_fork: Callable[[Any], None] | None = None
    """Runs in the main process, before the workers are forked."""

    after_fork: Callable[[Any], object] | None = None
    """Resets an inherited handle in a worker. A result other than None takes the handle's place."""

    held: Callable[[Any], bool] | None = None
    """Whether it is a lock that another thread has taken, so that what it guards may be half changed."""

    renew: Callable[[Any], None] | None = None
    """Makes the next request use a new connection, and leaves requests in flight alone."""

    widen: Callable[[Any, int], None] | None = None
    """Lets a pool keep at least this many connections."""

    reduce: Callable[[Any], Reduction | None] | None = None
    """Like `__reduce__`, for another interpreter; None to pickle as usual. Raises `ResourceError` with the reason."""

    connection: Callable[[Any], int] | None = None
    """The descriptor of a connection that cannot reconnect by itself, or -1 once it is closed."""

    settings: tuple[str, ...] = ()
    """The attributes with the mappings that it adds to every request, whichever thread has set them."""

    thread_unsafe: Callable[[Any], bool] | None = None
    """Whether two threads that use it at once may get wrong data or an error."""

    between_processes: bool = False
    """Other processes wait on it, so killing a worker that uses it may starve them."""

    one_thread_per_part: bool = False
    """It gives each part to one thread at a time, as a queue does. The parts count as handles in their own right."""


def always(handle: object) -> bool:
    return True


def refuse(reason: str) -> Callable[[Any], NoReturn]:
    """A `reduce` for a handle that cannot be sent to another interpreter."""

    def reduce(handle: object) -> NoReturn:
        raise ResourceError(reason)

    return reduce


def keep(*objects: object) -> None:
    """Never finalize these: after a fork, that may take a dead thread's lock or end the parent's session."""
    _never_finalized.extend(objects)


def swap(handle: object, **attributes: object) -> None:
    """Replace attributes after a fork. One that this version of the library lacks raises AttributeError."""
    keep(*[getattr(handle, name) for name in attributes])
    for name, value in attributes.items():
        setattr(handle, name, value)


def by_state(handle: object, **changes: object) -> Reduction:
    """Pickle an object's attributes, some of them changed, without running its constructor or its `__getattr__`."""
    return with_state(object.__new__, (type(handle),), {**vars(handle), **changes})


def with_state(build: Callable[..., object], args: tuple[object, ...], attributes: dict[str, Any]) -> Reduction:
    """A reduction that calls `build(*args)`, and then sets `attributes` without running `__setstate__`."""
    return build, args, attributes, None, None, set_state


def set_state(handle: object, attributes: dict[str, Any]) -> None:
    if attributes:
        vars(handle).update(attributes)


def added_state(handle: object, base: type) -> dict[str, Any]:
    """The attributes that a subclass adds to `base`, a class written in C."""
    return {} if type(handle) is base else dict(getattr(handle, "__dict__", {}))
