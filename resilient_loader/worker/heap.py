"""Give the heap that one batch's samples had back to the system, if the worker has the time to get it again."""

import time

from resilient_loader.compat import linux

_MIN_WAIT_SECONDS = 0.02
_TRIMS_PER_WAIT = 5  # Trimming visits every free block, of which a large parent may have left many.


class HeapTrimmer:
    """Trims the heap after a task for which the worker had to wait longer than the task then took.

    A worker that the loop waits for keeps its heap, which spares it a page fault for every 4 KB of the next batch.
    """

    def __init__(self) -> None:
        self._began = self._ended = time.perf_counter()
        self._cost = 0.0

    def begin_task(self) -> None:
        self._began = time.perf_counter()

    def end_task(self) -> None:
        waited, self._ended = self._began - self._ended, time.perf_counter()
        if waited > max(self._ended - self._began, _TRIMS_PER_WAIT * self._cost, _MIN_WAIT_SECONDS):
            before = time.thread_time()
            linux.release_freed_memory()
            self._cost = time.thread_time() - before
