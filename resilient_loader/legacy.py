"""Keep the pickles of earlier releases loading. A pickle names each class and function by its module at the time.

Whoever moves or renames something that a pickle can hold adds its old name here. tests/fixtures has such pickles.
"""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from resilient_loader.checkpoint.records import Checkpoint, EpochPosition, LoaderSpec
from resilient_loader.checkpoint.sampler_replay import RngEntry, SamplerPosition, SamplerTrace
from resilient_loader.fetch import ordering
from resilient_loader.integrations import accelerate, installation
from resilient_loader.iterators.context import LoaderHistory
from resilient_loader.random_state import GlobalRngState
from resilient_loader.transport.worker_state import Point, StreamProgress, StreamSnapshot, WorkerState


class _OldSnapshot:
    def __new__(cls, batches: int, samples: int, checksum: int, rng: GlobalRngState, saved: bytes | None) -> Any:
        return StreamSnapshot(batches, samples, {"": checksum}, Point(rng, saved))


class _OldProgress:
    def __new__(cls, epoch: int, batches: int, checksum: int, first: int, ended: bool, *rest: Any) -> Any:
        jumps, version = tuple((place, {"": number}, rng) for place, number, rng in rest[1]), (*rest, 1)[2]
        return StreamProgress(epoch, batches, {"": checksum}, {"": first}, first, ended, jumps, version)


class _OldWorkerState:
    """Since 0.2.0, a pickle holds such a record only for a state of torchdata's, which sets no later field."""

    def __new__(
        cls, rng: Any, saved: bytes | None, start: Any, previous: Any, latest: Any, progress: Any, *_: Any
    ) -> Any:
        return WorkerState(rng, saved, epoch_start=start, previous=previous, latest=latest, progress=progress)


# Pickled records are rebuilt from their values alone, so a record below keeps its order and gains fields at its end.
_OLD_NAMES: dict[str, dict[str, Any]] = {
    "checkpoint.position": {"Checkpoint": Checkpoint, "Position": EpochPosition, "Shape": LoaderSpec},
    "checkpoint.sampling": {"Draw": RngEntry, "Pull": SamplerPosition, "Trail": SamplerTrace},
    "installation": {
        "install": installation.install,
        "uninstall": installation.uninstall,
        "_reinit_inside_shard": accelerate.reinit_inside_shard,
    },
    "iterators.protection": {"Memory": LoaderHistory},
    "random_state": {"RandomState": GlobalRngState},
    "transport.messages": {
        "Mark": _OldSnapshot,
        "Progress": _OldProgress,
        "StreamProgress": _OldProgress,
        "WorkerState": _OldWorkerState,
    },
    "worker.ordering": {"ordered": ordering.ordered, "_Ordered": ordering._Ordered},
    "worker.own_state": {"Attributes": SimpleNamespace},
}


def register_old_names() -> None:
    for path, names in _OLD_NAMES.items():
        name = f"resilient_loader.{path}"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(names)
