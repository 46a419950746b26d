"""The records that users read: one for each recovery, and the running totals."""

from dataclasses import dataclass, fields
from typing import Any, Literal

Kind = Literal["retry", "stall", "restart", "lost", "inexact", "hedge"]


@dataclass(frozen=True, kw_only=True)
class Event:
    """One retry, stall, worker restart, lost sample, hedge, or inexact recovery of a stream."""

    kind: Kind
    message: str
    """What happened, as it is logged."""
    worker: int | None = None
    """The worker's id, or None in the main process."""
    index: Any = None
    """The sample's index, where one sample is concerned. In a stream, its position in that worker's share."""
    error: BaseException | None = None
    rank: int | None = None
    """The process's rank under torch.distributed."""


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A snapshot of the totals so far."""

    samples: int = 0
    """Samples handed to the training loop."""
    retries: int = 0
    stalls: int = 0
    restarts: int = 0
    lost: int = 0
    """Samples that `on_error` replaced or skipped."""
    hedges: int = 0
    """Slow samples that `hedge` fetched a second time."""
    wait_seconds: float = 0.0
    """Time that the training loop spent waiting for batches."""
    failures: tuple[Event, ...] = ()
    """The latest 1,000 of the lost samples."""

    def as_dict(self) -> dict[str, float]:
        """The numbers by name, for a metrics logger or for JSON. `failures` is left out."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name != "failures"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an earlier release has the failures, but not their count."""
        vars(self).update({"lost": len(state["failures"]), **state})
