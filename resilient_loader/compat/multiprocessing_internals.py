"""The private names of CPython's `multiprocessing` and `subprocess` that starting a worker relies on."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.spawn
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

ProcessIdentity = tuple[int, ...]

_overrides = threading.local()


def inherited_config() -> dict[str, Any] | None:
    """The settings that multiprocessing copies from this process to each one that it starts. Edits take effect."""
    config = getattr(multiprocessing.current_process(), "_config", None)
    return config if isinstance(config, dict) else None


def allow_children() -> None:
    """Let this process start others, which multiprocessing forbids to a daemon."""
    (inherited_config() or {})["daemon"] = False


def reserve_identity(context: Any) -> ProcessIdentity:
    """The numbers that this process's next child would get. Datasets read them, for example to choose a device."""
    identity: ProcessIdentity = context.Process()._identity
    return identity


def set_identity(process: Any, identity: ProcessIdentity) -> None:
    """Give a process that has not started the numbers from `reserve_identity`, and the name that goes with them."""
    process._identity = identity
    process.name = f"Process-{':'.join(map(str, identity))}"


@contextlib.contextmanager
def preparation_overrides(**overrides: object) -> Iterator[None]:
    """Change what spawn and forkserver send first to a process that this thread starts, such as its `dir`.

    The new process unpickles that before it imports `__main__` or the target's module.
    """
    spawn: Any = multiprocessing.spawn
    if not hasattr(spawn.get_preparation_data, "_overrides"):
        original = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: {**original(name), **vars(_overrides)}
        spawn.get_preparation_data._overrides = _overrides
    vars(_overrides).update(overrides)
    try:
        yield
    finally:
        vars(_overrides).clear()


def fork_server_pid() -> int:
    """Starts the fork server, unless it is running."""
    from multiprocessing import forkserver

    forkserver.ensure_running()
    pid: int = forkserver._forkserver._forkserver_pid  # type: ignore[attr-defined]
    return pid


def interpreter_flags() -> list[str]:
    """The command-line flags that give another Python this one's settings, such as `-O` and `-W`."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return flags
