"""What a loader brings to its iterators besides torch's own arguments."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from resilient_loader.diagnostics.timing.loop_profile import LoopProfile
from resilient_loader.options import Options
from resilient_loader.random_state import GlobalRngState
from resilient_loader.recovery.dataset_state import DatasetState
from resilient_loader.reporting import Reporter
from resilient_loader.supervision.pool import LaunchHistory
from resilient_loader.transport.effects import Effect
from resilient_loader.transport.worker_state import WorkerState


@dataclass
class LoaderHistory:
    """What a loader keeps from one epoch to the next. A pickled or deep-copied loader starts with an empty one."""

    reporter: Reporter = field(default_factory=Reporter)
    launch_history: LaunchHistory = field(default_factory=LaunchHistory)
    dataset_state: DatasetState | None = None  # without workers
    refused_file: Effect | None = None  # half written, and named by an error
    concurrency: int = 1  # the number that "auto" has come to
    profile: LoopProfile | None = None

    def state_of(self, dataset: Any) -> DatasetState:
        """Without workers, all epochs read the same dataset, so they share one."""
        if self.dataset_state is None or self.dataset_state.dataset is not dataset:
            self.dataset_state = DatasetState(dataset)
        return self.dataset_state

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderHistory, ()


def history_of(loader: object) -> LoaderHistory:
    """Made on first use, since torch's own loaders have none, and neither has an unpickled one of ours."""
    history: LoaderHistory = vars(loader).setdefault("_resilient_history", LoaderHistory())
    return history


class EpochStart(NamedTuple):
    """Where an iterator begins."""

    base_seed: int
    states: list[WorkerState]
    epoch: int = 0
    first_worker: int = 0
    batches: int = 0  # of this epoch, that were delivered before a resume


class Tracker(Protocol):
    """Follows an iterator's position, for `StatefulDataLoader`."""

    @property
    def sampler(self) -> Iterable[Any]: ...

    @property
    def snapshot_every(self) -> int: ...

    def begin(self, start: EpochStart) -> EpochStart:
        """An epoch is about to begin at `start`, or at the place returned."""

    def delivered(
        self, ordinal: int | None, worker: int, state: WorkerState, rngs_before: GlobalRngState | None = None
    ) -> None:
        """The sampler's `ordinal`th item since `begin` has been handed out; None if a stream's share has ended."""

    def end_prefetchers_draws(self) -> None: ...

    def finished(self) -> None: ...


class IteratorContext(NamedTuple):
    options: Options
    history: LoaderHistory
    tracker: Tracker | None = None
