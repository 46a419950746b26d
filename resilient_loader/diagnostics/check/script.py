"""`--check`: run a script until it iterates a loader, check that loader, and end the script there."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from resilient_loader.diagnostics.check.run import check
from resilient_loader.integrations import lightning, patching

_NOT_OK, _NOT_CHECKED = 1, 2


class ScriptCheck:
    """Exits with 0 if the script's first loader is ok, with 1 if it is not, and with 2 if none could be checked."""

    def __init__(self, max_samples: int | None) -> None:
        self._max_samples = max_samples
        self._status: int | None = None
        self._is_checking = False

    def run(self, script: Callable[[], None]) -> NoReturn:
        patching.add_collate_fn_hook(self._watch)
        try:
            script()
        except BaseException as error:
            if self._status is None and not (isinstance(error, SystemExit) and not error.code):
                raise
        if self._status is None:
            print("--check: the script ended without iterating a DataLoader in this process", file=sys.stderr)
        sys.exit(_NOT_CHECKED if self._status is None else self._status)

    def _watch(self, loader: DataLoader[Any], collate_fn: Any) -> Any:
        """Each class is wrapped by itself, because a subclass's `__iter__` need not call torch's."""
        patching.wrap_method("__iter__", self._iterate, type(loader))
        return collate_fn

    def _iterate(self, original: Callable[[DataLoader[Any]], Any], loader: DataLoader[Any]) -> Any:
        # A dataset may have a loader of its own, and Lightning tries its validation loader before it trains.
        if self._is_checking or lightning.is_sanity_checking():
            return original(loader)
        if self._status is None:  # Otherwise the script has caught the exit, and tries to go on.
            self._status = self._check(loader)
        if threading.current_thread() is not threading.main_thread():  # There, SystemExit would end only the thread.
            os._exit(self._status)
        sys.exit(self._status)

    def _check(self, loader: DataLoader[Any]) -> int:
        self._is_checking = True
        # The script's own progress bar may have begun a line.
        print(f"\n--check: the script's first loader, whose dataset is a {type(loader.dataset).__name__}", flush=True)
        try:
            report = check(loader, self._max_samples)
        except Exception:
            traceback.print_exc()
            return _NOT_CHECKED
        finally:
            self._is_checking = False
        print(report, flush=True)
        return 0 if report.ok else _NOT_OK
