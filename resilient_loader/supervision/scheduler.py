"""Which worker gets the next batch, and which result the training loop gets next. No I/O.

Batches go round the workers in torch's order, because each worker draws its own random numbers.
"""

from __future__ import annotations

from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Scheduler(Generic[T]):
    """One epoch. Its tasks are numbered from `first`, and results with lower numbers are left from an earlier one."""

    def __init__(self, workers: int, depth: int, *, in_order: bool, first: int = 0, first_worker: int = 0) -> None:
        self.first = self.next_number = first
        self._depth, self._in_order = depth, in_order
        self._rotation = deque(range(workers))
        self._rotation.rotate(-first_worker)
        self._capacity = workers * depth
        self._load, self._finished = [0] * workers, [0] * workers
        self._outstanding: dict[int, int] = {}  # the worker of each task that has not been taken, oldest first
        self._results: dict[int, T] = {}

    @property
    def has_room(self) -> bool:
        return bool(self._rotation) and len(self._outstanding) < self._capacity

    @property
    def is_empty(self) -> bool:
        return not self._outstanding

    @property
    def has_idle_worker(self) -> bool:
        """Whether one has finished all of its tasks, whose results wait behind another's."""
        return any(self._load[worker] == self._finished[worker] > 0 for worker in self._rotation)

    def set_depth(self, depth: int) -> None:
        self._capacity = len(self._load) * depth

    def assign(self) -> tuple[int, int]:
        """The next task's number and worker."""
        if not self._in_order:
            share = self._capacity // len(self._rotation)
            self._rotation.rotate(
                -next((i for i, worker in enumerate(self._rotation) if self._load[worker] < share), 0)
            )
        number, worker = self.next_number, self._rotation[0]
        self._rotation.rotate(-1)
        self.next_number += 1
        self._outstanding[number] = worker
        self._load[worker] += 1
        return number, worker

    def add_result(self, number: int, result: T) -> None:
        if number in self._outstanding:
            self._results[number] = result
            self._finished[self._outstanding[number]] += 1

    def take(self) -> T | None:
        """The result that is due, if it has come."""
        number = next(iter(self._outstanding if self._in_order else self._results), None)
        if number is None or number not in self._results:
            return None
        worker = self._outstanding.pop(number)
        self._load[worker] -= 1
        self._finished[worker] -= 1
        return self._results.pop(number)

    def remove_worker(self, worker: int) -> None:
        """Give a worker no more tasks, because its share of a stream has ended."""
        if worker in self._rotation:
            self._rotation.remove(worker)
