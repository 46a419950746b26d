"""One run: a process of its own, forked from this one, in which everything is already imported."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import resource
import signal
import statistics
import time
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil

T = TypeVar("T")

_RUN_LIMIT = 120  # seconds


class RunFailed(Exception):
    """A loader raised, hung or gave wrong data."""


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> Spread:
        values = sorted(values)
        return cls(statistics.median(values), values[0], values[-1])

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


@dataclass(frozen=True)
class Timing:
    rate: float
    """Samples a second, from building the loader to the end of its shutdown."""
    running_rate: float
    """Samples a second, from the end of the warm-up to the last batch."""
    first_batch: float
    cpu_per_sample: float


def time_epoch(load: Callable[[], Iterable[Any]], size: int, warm_up: int = 1) -> Timing:
    """`warm_up` is the number of batches that the running rate leaves out."""
    indices: list[int] = []
    arrivals: list[tuple[float, int]] = []
    cpu_before, start = _cpu_seconds(), time.perf_counter()
    for batch in load():
        *fields, index = _fields(batch)
        for field in fields:
            field.view(-1)[:: 4096 // field.itemsize].sum()  # a training step would fault in every page
        indices += index.tolist()
        arrivals.append((time.perf_counter(), len(indices)))
    seconds, cpu = time.perf_counter() - start, _cpu_seconds() - cpu_before
    check_order(indices, size)
    (warm, early), (end, _) = arrivals[warm_up - 1], arrivals[-1]
    return Timing(size / seconds, (size - early) / (end - warm), arrivals[0][0] - start, cpu / size)


def check_order(indices: list[int], size: int) -> None:
    if indices != list(range(size)):
        raise RunFailed("samples were lost, repeated or out of order")


def checksums(items: Iterable[Any]) -> dict[int, int]:
    """A CRC of each field's bytes, which is the same for samples as for the batches made of them."""
    sums: dict[int, int] = {}
    for item in items:
        for position, field in enumerate(_fields(item)):
            sums[position] = zlib.crc32(np.ascontiguousarray(field).data, sums.get(position, 0))
    return sums


def _fields(item: Any) -> Sequence[Any]:
    return (
        [item[name] for name in sorted(item, key=lambda name: (name == "index", name))] if type(item) is dict else item
    )


def _cpu_seconds() -> float:
    """Of this process and its descendants, dead or alive."""
    total = sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
    return total


def apart(run: Callable[[], T]) -> T:
    """`run()` in a fork."""
    return side_by_side([run])[0]


def side_by_side(runs: Iterable[Callable[[], T]]) -> list[T]:
    """Each in a fork of its own, all at once."""
    with contextlib.ExitStack() as stack:
        return [_result(*started) for started in [stack.enter_context(_forked(run)) for run in runs]]


@contextlib.contextmanager
def _forked(run: Callable[[], object]) -> Iterator[tuple[int, Connection]]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(run, sender))
    process.start()
    sender.close()
    assert process.pid is not None
    try:
        yield process.pid, receiver
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # nothing of this run may compete with the next
        process.join()
        receiver.close()


def _result(pid: int, receiver: Connection) -> Any:
    if not receiver.poll(_RUN_LIMIT):
        raise RunFailed(f"no result after {_RUN_LIMIT} s")
    try:
        result = receiver.recv()
    except EOFError:
        raise RunFailed("the process died") from None
    _let_end(pid)
    if isinstance(result, RunFailed):
        raise result
    return result


def _answer(run: Callable[[], object], sender: Connection) -> None:
    os.setsid()
    try:
        sender.send(run())
    except Exception:
        sender.send(RunFailed(traceback.format_exc()))


def _let_end(group: int) -> None:
    """Wait for the run's helpers too: a resource tracker frees shared memory after its owner has gone."""
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline and any(_runs_in(group, pid) for pid in psutil.pids()):
        time.sleep(0.005)


def _runs_in(group: int, pid: int) -> bool:
    try:
        return os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False


class Weight(NamedTuple):
    """Bytes of memory."""

    total: int
    mapped: int
    """Without the shared memory that no process has mapped, such as torch's batches on their way to the loop."""


class Scales:
    """Made just before a run's fork. In the run, it weighs what the run's processes have added since."""

    def __init__(self) -> None:
        self._origin = psutil.Process()
        self._before = _weigh([self._origin])
        self.peak = Weight(0, 0)

    def weighing(self, batches: Iterable[T], count: int) -> Iterator[T]:
        """Holds the loop up at each eighth of the epoch, while the loader prefetches. Never time such a run."""
        stops = {count * eighth // 8 for eighth in range(1, 8)}
        for number, batch in enumerate(batches, 1):
            if number in stops:
                self.peak = Weight._make(map(max, self.peak, self.added()))
            yield batch

    def added(self) -> Weight:
        this = psutil.Process()
        now = _weigh([self._origin, this, *this.children(recursive=True)])
        return Weight(now.total - self._before.total, now.mapped - self._before.mapped)


def _weigh(processes: list[psutil.Process]) -> Weight:
    """The processes' proportional set size. The total has the machine's shared memory in place of their part of it."""
    sizes: Counter[str] = Counter()
    for process in processes:
        with contextlib.suppress(OSError):
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            sizes.update({name: 1024 * int(size) for name, size in re.findall(r"\b(Pss\w*): +(\d+)", rollup)})
    return Weight(sizes["Pss"] - sizes["Pss_Shmem"] + psutil.virtual_memory().shared, sizes["Pss"])
