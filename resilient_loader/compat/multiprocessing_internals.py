"""The private names of CPython's `multiprocessing` and `subprocess` that starting a worker relies on."""

from __future__ import annotations

import multiprocessing
import subprocess
from typing import Any

ProcessIdentity = tuple[int, ...]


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


def interpreter_flags() -> list[str]:
    """The command-line flags that give another Python this one's settings, such as `-O` and `-W`."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return flags
