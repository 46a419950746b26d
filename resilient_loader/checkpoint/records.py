"""What a checkpoint holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from resilient_loader.checkpoint.dealing import Shard
from resilient_loader.checkpoint.rng_registry import RngStates
from resilient_loader.checkpoint.sampler_replay import SamplerPosition, SamplerTrace
from resilient_loader.transport.worker_state import Carried, WorkerState

NO_RANK = -1  # in a loaded checkpoint that no rank of this job may take for its own


class LoaderSpec(NamedTuple):
    """What must be the same when a state is loaded, unless the rest of the epoch is dealt out anew."""

    kind: str
    dataset_length: int | None
    batch_size: int | None
    drop_last: bool
    world_size: int
    sampler_length: int | None


class EpochPosition(NamedTuple):
    """An epoch, as far as it has been handed to the training loop."""

    epoch: int  # how many epochs the same persistent workers have served before
    base_seed: int
    workers: tuple[WorkerState, ...]  # without workers, the main process is the only one
    next_worker: int = 0
    batches: int = 0
    sampler_position: SamplerPosition = SamplerPosition()  # the sampler's items up to here are all delivered
    delivered_out_of_order: tuple[int, ...] = ()  # and so are these later ones, with `in_order=False`
    finished: bool = False


class FirstBatch(NamedTuple):
    """How the loader began when its job first ran. By it, another rank can tell whether it reads the same data."""

    rng_states: RngStates  # before `iter()`
    worker: int = 0
    checksum: int | None = None  # None until a stream has delivered a batch


class Earlier(NamedTuple):
    """What the loader has delivered before the present epoch, in all its jobs."""

    epochs: int = 0
    batches: int = 0

    def after(self, position: EpochPosition | None) -> Earlier:
        return self if position is None else Earlier(self.epochs + 1, self.batches + position.batches)


class Checkpoint(NamedTuple):
    """One rank's state. `format` converts it to and from the dict that users store."""

    rank: int
    num_workers: int
    spec: LoaderSpec
    rngs: RngStates  # the generator states when the checkpoint was taken
    trace: SamplerTrace
    sampler: bytes | None  # the sampler's own state, between epochs
    position: EpochPosition | None = None  # None until the first `iter()`
    # Without workers: the generator states from before a batch that a framework has prefetched and not trained on.
    rngs_before_prefetch: RngStates | None = None
    shard: Shard | None = None  # if the sampler names one
    first_batch: FirstBatch | None = None  # only on several ranks, without a shard
    earlier: Earlier = Earlier()
    epoch_numbers: Mapping[str, int] = {}  # as the epoch began, those that a `set_epoch` may have set
    subsets: Mapping[str, tuple[int, ...]] = {}  # by path, checksums of the indices: as a set, and in their order
    sampler_values: tuple[Carried, ...] = ()  # what has changed in the sampler: as its pass began, and now
    # With `read_ahead`: the global generators as the prefetcher found them, for its own work on that batch.
    rngs_for_prefetcher: RngStates | None = None

    @property
    def between_epochs(self) -> bool:
        return self.position is None or self.position.finished

    def as_finished(self) -> Checkpoint:
        """For a job that begins a new epoch, although the saved one was cut short."""
        return self._replace(position=self.position and self.position._replace(finished=True))

    @property
    def holds_stream_position(self) -> bool:
        """For a stream: whether it is in mid-epoch, or has a state that the next epoch depends on."""
        position = self.position
        return position is not None and (not position.finished or any(state.latest for state in position.workers))
