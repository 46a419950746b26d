"""What a checkpoint holds."""

from __future__ import annotations

from typing import NamedTuple

from resilient_loader.checkpoint.rng_registry import RngStates
from resilient_loader.checkpoint.sampler_replay import SamplerPosition, SamplerTrace
from resilient_loader.transport.messages import WorkerState


class LoaderSpec(NamedTuple):
    """What must be the same when a state is loaded."""

    kind: str
    dataset_length: int | None
    batch_size: int | None
    drop_last: bool
    world_size: int
    sampler_length: int | None


class EpochPosition(NamedTuple):
    """An epoch, as far as it has been handed to the training loop."""

    epoch: int  # how many the same persistent workers served before
    base_seed: int
    workers: tuple[WorkerState, ...]  # without workers, the main process is the only one
    next_worker: int = 0
    batches: int = 0
    place: SamplerPosition = SamplerPosition()  # the sampler's items up to here are all delivered
    beyond: tuple[int, ...] = ()  # and so are these later ones, with `in_order=False`
    finished: bool = False


class Checkpoint(NamedTuple):
    rank: int
    num_workers: int
    spec: LoaderSpec
    rngs: RngStates  # when it was taken
    trace: SamplerTrace
    sampler: bytes | None  # its own state, between epochs
    position: EpochPosition | None = None  # None until the first `iter()`
    ahead: RngStates | None = None  # without workers: the dice before a batch that a framework has read and not used

    @property
    def between_epochs(self) -> bool:
        return self.position is None or self.position.finished
