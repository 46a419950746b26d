"""Everything that the main process and a worker say to each other."""

from __future__ import annotations

from operator import itemgetter
from typing import Any, NamedTuple

from resilient_loader.events import Kind
from resilient_loader.random_state import GlobalRngState
from resilient_loader.transport.effects import Effect
from resilient_loader.transport.timings import Timings


class HeldChecksums(NamedTuple):
    """A checksum for each container of samples that a stream's iterator holds."""

    samples: tuple[int, ...] = ()
    buffers: tuple[int, ...] = ()  # of those that samples were seen to leave
    sets: tuple[int, ...] = ()


class StreamSnapshot(NamedTuple):
    """A point between two batches of a stream, from which it can be run again."""

    batches: int
    samples: int
    checksum: int
    rng: GlobalRngState
    saved: bytes | None  # the dataset's own state
    attributes: bytes | None = None  # the generators and counters that the dataset holds
    held: HeldChecksums = HeldChecksums()


class StreamProgress(NamedTuple):
    """How far a stream has come in an epoch, and the checksums that a replay must match."""

    epoch: int
    batches: int = 0
    checksum: int = 0
    first_checksum: int = 0
    ended: bool = False
    counts_epochs: bool = False  # iterating changes the dataset, so a new copy may not give the same epoch
    # Where something outside the stream moved the global generators: the batches so far, their checksum, the new state.
    rng_jumps: tuple[tuple[int, int, GlobalRngState], ...] = ()
    checksum_version: int = 1  # of this epoch's checksums, those in the snapshots too


class WorkerState(NamedTuple):
    """What a replacement, or a resumed job, needs in order to go on after a batch."""

    rng: GlobalRngState | None = None
    saved: bytes | None = None  # a map-style dataset's own state, or a stream's that is taken over from torchdata
    epoch_start: StreamSnapshot | None = None
    previous: StreamSnapshot | None = None
    latest: StreamSnapshot | None = None
    progress: StreamProgress | None = None
    attributes: bytes | None = None  # the generators and counters that the dataset holds
    older: StreamSnapshot | None = None
    # A checkpoint has neither of these.
    state_dict_error: bytes | None = None  # why the dataset's own state is missing
    unsaved: tuple[Payload, ...] = ()  # the indices of the batches that were fetched after all the above was taken

    def changes_since(self, earlier: WorkerState) -> dict[str, Any]:
        if self == earlier:
            return {}
        return {name: new for name, new, old in zip(self._fields, self, earlier, strict=True) if new != old}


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
    effects: tuple[Effect, ...] = ()  # what earlier workers left behind, which this one must check
    is_last_chance: bool = False  # several have died at one place, which is given up if this one does too
    is_backup: bool = False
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


class Advice(NamedTuple):
    """A warning for the user, which the main process logs once for each topic."""

    topic: str
    message: str


class RestartRequest(NamedTuple):
    """After an error, it is unsafe or useless to go on in this process. The worker has backed off, and is leaving."""

    reason: str
    error: bytes
    task: int
    position: int
    gave_up: bool  # or else the work is to be tried again
    attempts: tuple[Attempts, ...]
    stays_at_one: bool = False  # Threads cannot share the dataset, so its replacements must have none.


class UnpicklingFailed(NamedTuple):
    """The dataset could not be unpickled."""

    error: bytes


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
