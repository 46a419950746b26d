"""Keep a script under `python -m resilient_loader` when it starts itself again.

Lightning's `ddp` strategy starts the other ranks as `python /path/to/train.py ...`, which would run unprotected.
"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import traceback
from collections.abc import Mapping
from typing import Any

from resilient_loader.integrations import patching

_LIGHTNING_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


def protect_relaunches(command: list[str], flags: list[str]) -> None:
    """Have `subprocess` run `python *command` under our command line with `flags`."""
    original = subprocess.Popen.__init__

    @functools.wraps(original)
    def start(self: Any, args: Any, *rest: Any, **keywords: Any) -> None:
        if isinstance(args, list | tuple) and list(args[: len(command) + 1]) == [sys.executable, *command]:
            args = [sys.executable, "-m", "resilient_loader", *flags, *args[1:]]
        elif _is_for_another_rank(keywords.get("env")) and _is_called_by_lightning():
            patching.warn_once(
                "relaunch",
                "Lightning starts its other ranks with a command of an unknown form, so their loaders are not "
                "protected. Call resilient_loader.install() in the script, or start the ranks with torchrun",
            )
        original(self, args, *rest, **keywords)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign]


def _is_for_another_rank(environment: Mapping[str, str] | None) -> bool:
    return environment is not None and environment.get("LOCAL_RANK") not in (None, os.environ.get("LOCAL_RANK"))


def _is_called_by_lightning() -> bool:
    """Only the direct caller counts: the user's hooks run under Lightning too, and may start programs of their own."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not patching.is_in_package(frame, __name__, "subprocess"):
            return patching.is_in_package(frame, *_LIGHTNING_PACKAGES)
    return False
