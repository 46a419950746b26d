"""Sample the lines at which the fetching threads stand, from another thread. No signal disturbs them."""

from __future__ import annotations

import random
import re
import sys
import threading
import traceback
from collections import deque
from types import FrameType

from resilient_loader.compat import cpython
from resilient_loader.resources.edges import package_of
from resilient_loader.resources.named_code import is_followed
from resilient_loader.transport.status import BOOT, COLLATE, IDLE, POSITION, SETUP, THREAD, StatusPage
from resilient_loader.transport.timings import Line

EAGER_INTERVAL = 0.02  # seconds
_EAGER_LOOKS = 150  # After these, the watching thread's own pace is enough.
_THREADS_PER_LOOK = 4
_CALLERS = ("resilient_loader.iterators.", "resilient_loader.worker.")  # Beyond these lies the training script.
_PROFILER = "resilient_loader.diagnostics.timing.profiler"  # It calls `collate_fn`.
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")  # This only chooses the line to show.
_PLUMBING = {"resilient_loader", *sys.stdlib_module_names}


class LineSampler:
    """`look` runs on a watching thread, and adds to `seen` each line with the seconds that it stands for."""

    def __init__(self) -> None:
        self.seen: deque[tuple[Line, float]] = deque(maxlen=1000)
        self._looks = 0
        self._random: random.Random | None = None

    @property
    def is_eager(self) -> bool:
        """Whether it should look every `EAGER_INTERVAL`, so that a short run has something to show."""
        return self._looks < _EAGER_LOOKS

    def look(self, status: StatusPage, first_thread: int | None, elapsed: float) -> None:
        """`first_thread` writes the first row."""
        self._looks += 1
        busy = [(row[THREAD], row[POSITION]) for row in status.status_rows if row[POSITION] not in (IDLE, BOOT, SETUP)]
        if not busy:
            return
        if len(busy) > _THREADS_PER_LOOK:
            self._random = self._random or random.Random(0)
            busy = self._random.sample(busy, _THREADS_PER_LOOK)
        idents = {thread.native_id: thread.ident for thread in threading.enumerate()}
        with cpython.thread_frames() as tops:
            for native_id, position in busy:
                top = tops.get((idents.get(native_id) if native_id else first_thread) or 0)
                if top and (line := _users_line(top, is_collating=position == COLLATE)):
                    self.seen.append((line, elapsed / len(busy)))


def _users_line(top: FrameType, *, is_collating: bool) -> Line | None:
    """The innermost line of the user's own code. If the loader has called none, that of the library that it called."""
    called: list[tuple[str, Line]] = []
    for frame, number in traceback.walk_stack(top):
        module = str(frame.f_globals.get("__name__"))
        if module == _PROFILER if is_collating else module.startswith(_CALLERS):
            break
        if package_of(module) not in _PLUMBING:
            called.append((module, Line(frame.f_code.co_filename, number or 0, frame.f_code.co_name, is_collating)))
    else:
        if is_collating:  # `collate_fn` has returned, and the batch is being sent.
            return None
    own = [line for module, line in called if is_followed(module) and not _INSTALLED.search(line.file)]
    libraries = [line for module, line in reversed(called) if package_of(module) != "torch"]
    return next(iter(own or libraries or [line for _, line in called]), None)
