"""A drop-in `DataLoader`: the epoch finishes, with the batches that a faultless run would give, sooner."""

from resilient_loader import legacy
from resilient_loader.diagnostics.check import check
from resilient_loader.diagnostics.diagnose import diagnose
from resilient_loader.events import Event, Stats
from resilient_loader.fetch.ordering import ordered
from resilient_loader.integrations.installation import install, uninstall
from resilient_loader.integrations.trainer import StatefulTrainerMixin
from resilient_loader.loader import ResilientDataLoader
from resilient_loader.reporting import total_stats
from resilient_loader.resources.per_worker import per_worker
from resilient_loader.retry.transient import is_transient
from resilient_loader.stateful import StatefulDataLoader
from resilient_loader.transport.status import heartbeat

DataLoader = ResilientDataLoader

legacy.register_old_names()

__all__ = [
    "DataLoader",
    "Event",
    "ResilientDataLoader",
    "StatefulDataLoader",
    "StatefulTrainerMixin",
    "Stats",
    "check",
    "diagnose",
    "heartbeat",
    "install",
    "is_transient",
    "ordered",
    "per_worker",
    "total_stats",
    "uninstall",
]
