"""Everything that the main process and a worker say to each other."""

from __future__ import annotations

import logging
from operator import itemgetter
from typing import Any, NamedTuple

from resilient_loader.events import Kind
from resilient_loader.transport.effects import Effect, Stamp, Writes
from resilient_loader.transport.timings import Timings
from resilient_loader.transport.trials import Trial
from resilient_loader.transport.worker_state import WorkerState


class Attempts(NamedTuple):
    """How often one piece of work has failed, in all the workers that have had it."""

    task: int
    position: int
    failures: int
    error: bytes | None = None  # if it was given up


class Payload(NamedTuple):
    """A pickle, and the shared buffers that it refers to.

    Each buffer is given as its id and the number of bytes used. One that is not shared has its content in place of the
    id.
    """

    data: bytes
    buffers: tuple[tuple[int | bytes, int], ...] = ()

    @property
    def shared_bytes(self) -> int:
        return sum(map(itemgetter(1), self.buffers))


# From the main process.


class WorkerInit(NamedTuple):
    """The first message: which worker this process is, and the state that it starts from."""

    worker: int
    state: WorkerState
    is_replacement: bool
    trial: Trial | None = None  # how to take over, unless it starts from nothing
    share: tuple[Task, ...] = ()  # for a replay
    is_interrupted: bool = False  # An earlier worker may have begun its first task.
    writes: tuple[Writes, ...] = ()  # of the work that earlier workers were doing as they ended
    reported: tuple[Stamp, ...] = ()  # the work whose failures the worker to be confirmed has told of
    effects: tuple[Effect, ...] = ()  # what earlier workers left behind, which this one must check
    attempts: tuple[Attempts, ...] = ()  # those of the workers that asked to be replaced
    stays_at_one: bool = False  # as a `RestartRequest` has asked


class Task(NamedTuple):
    """Fetch one batch."""

    number: int  # unique in the iterator's life
    epoch: int
    pipe_seed: int | None
    indices: Payload  # the sampler's item, and the spare indices that may replace lost samples
    failed: tuple[tuple[int, bytes], ...] = ()  # positions that the supervisor has given up, with their errors
    one_at_a_time: bool = False  # fetch one sample at a time, so that a crash names its sample


class ReleaseBuffers(NamedTuple):
    """The main process has finished with these buffers. The worker must never fill a `retired` one again."""

    reusable: list[int]
    retired: list[int]


class FreeMemory(NamedTuple):
    """The worker will be idle for a while. The main process has forgotten all its buffers, and so must the worker."""


# From a worker.


class NewBuffer(NamedTuple):
    """The worker has made a shared buffer. Its descriptor is sent with this message."""

    id: int
    size: int
    mapped: bool = True  # False for a descriptor that a batch holds, which is passed on as it is


class SampleFailure(NamedTuple):
    """A retry is about to happen, a sample was lost, or a stream has gone on inexactly."""

    message: str
    sample: Payload  # its index
    error: bytes  # empty if there is none
    position: int = 0
    exhausted: bool = False  # it ran out of attempts or restarts
    kind: Kind = "retry"
    delay: float = 0.0  # before the retry


class Advice(NamedTuple):
    """A line for the user, which the main process logs once for each topic."""

    topic: str
    message: str
    level: int = logging.WARNING


class Replaying(NamedTuple):
    """Batches have been read again for so many more seconds."""

    seconds: float
    message: str | None


Report = SampleFailure | Advice | Replaying


class RestartRequest(NamedTuple):
    """After an error, it is unsafe or useless to go on in this process. The worker has backed off, and is leaving."""

    reason: str | None  # None if this is a part of the retry, and no event of its own
    error: bytes
    task: int
    position: int
    gave_up: bool  # or else the work is to be tried again
    attempts: tuple[Attempts, ...]
    writes: tuple[Writes, ...] = ()
    stays_at_one: bool = False  # Threads cannot share the dataset, so its replacements must have none.


class UnpicklingFailed(NamedTuple):
    """The dataset could not be unpickled."""

    error: bytes


class Doubt(NamedTuple):
    """A batch has been retried in place. Its worker waits for a `Verdict` on its status page."""

    signatures: tuple[int | None, ...]  # of the errors
    stamps: tuple[Stamp, ...]  # of the work that had failed


class TaskResult(NamedTuple):
    """The answer to one task: a batch, an error, or neither when a stream has ended."""

    number: int
    changes: dict[str, Any]  # to the `WorkerState`
    batch: Payload | None = None
    error: bytes | None = None
    tried: int = 0
    samples: int = 0
    losses: tuple[SampleFailure, ...] = ()
    dropped_buffers: tuple[int, ...] = ()
    timings: Timings | None = None  # since the last result that had them
    ready_at: float = 0.0  # by `time.perf_counter`, which is the same in all processes
    over_memory_limit: int = 0  # private bytes, if they are past `max_worker_memory`: the worker will exit
    concurrency: int = 0  # under "auto", the number that it has come to
    seconds: float = 0.0  # that it has taken
    doubt: Doubt | None = None
    stands_by: bool = False  # as it was asked to: the worker waits for a `Verdict`
