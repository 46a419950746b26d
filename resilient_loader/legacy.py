"""Keep the pickles of earlier releases loading. A pickle names each class and function by its module at the time.

Whoever moves or renames something that a pickle can hold adds its old name here. tests/fixtures has such pickles.
"""

import sys
from types import ModuleType
from typing import Any

from resilient_loader.checkpoint.records import Checkpoint, EpochPosition, LoaderSpec
from resilient_loader.checkpoint.sampler_replay import RngEntry, SamplerPosition, SamplerTrace
from resilient_loader.fetch import ordering
from resilient_loader.integrations import accelerate, installation
from resilient_loader.iterators.context import LoaderHistory
from resilient_loader.random_state import GlobalRngState
from resilient_loader.resources.attribute_snapshot import AttributeSnapshot
from resilient_loader.transport.messages import StreamProgress, StreamSnapshot, WorkerState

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
    "transport.messages": {"Mark": StreamSnapshot, "Progress": StreamProgress, "WorkerState": WorkerState},
    "worker.ordering": {"ordered": ordering.ordered, "_Ordered": ordering._Ordered},
    "worker.own_state": {"Attributes": AttributeSnapshot},
}


def register_old_names() -> None:
    for path, names in _OLD_NAMES.items():
        name = f"resilient_loader.{path}"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(names)
