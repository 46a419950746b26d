"""Keep threads out of the dataset while a hook runs, since it may close the clients that they use."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from resilient_loader.transport.status import watchdog_paused


class HookLock:
    """A readers-writer lock: calls into the dataset share it, and hooks hold it exclusively.

    Time spent waiting for it is not counted by the watchdog, which times the thread that holds it.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers: set[int] = set()
        self._writer: int | None = None

    def acquire_shared(self, *, overtake: bool = False) -> None:
        """With `overtake`, it passes a hook that is still waiting, perhaps for the very sample that this will end."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._writer in (None, threading.get_ident()) or (overtake and self._readers)
            )
            self._readers.add(threading.get_ident())

    def release_shared(self, thread: int | None = None) -> None:
        with self._changed:
            self._readers.discard(thread or threading.get_ident())
            if self._writer is not None:
                self._changed.notify_all()

    @contextlib.contextmanager
    def shared(self, status_row: memoryview, *, overtake: bool = False) -> Iterator[None]:
        try:
            with watchdog_paused(status_row):
                self.acquire_shared(overtake=overtake)
            yield
        finally:
            self.release_shared()

    @contextlib.contextmanager
    def exclusive(self, status_row: memoryview) -> Iterator[None]:
        try:  # Ctrl-C may come in either wait.
            with watchdog_paused(status_row), self._changed:
                self._changed.wait_for(lambda: self._writer is None)
                self._writer = threading.get_ident()
                self._changed.wait_for(lambda: not self._readers)
            yield
        finally:
            with self._changed:
                if self._writer == threading.get_ident():
                    self._writer = None
                    self._changed.notify_all()
