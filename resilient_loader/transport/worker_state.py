"""What a new worker, or a resumed job, needs in order to go on after a batch, and to show that it has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from resilient_loader.checksum import VERSION, Checksums
from resilient_loader.random_state import GlobalRngState


class Carried(NamedTuple):
    """What fetching has changed in the user's objects, by attribute path."""

    generators: Mapping[str, Any] = {}
    values: Mapping[str, Any] = {}  # in the form of `recovery.plain`
    settings: Mapping[str, Any] = {}  # Without workers, the numbers that the script has changed.
    changed: Mapping[str, int] = {}  # A `change_kinds.How` for each path, with the indices left out of it.
    is_whole: bool = False  # Nothing else can have changed.


class Point(NamedTuple):
    """The state between two batches."""

    rng: GlobalRngState | None = None
    saved: bytes | None = None  # the dataset's own state
    carried: Carried = Carried()


class Record(NamedTuple):
    """Some batches of a map-style dataset, to be fetched again."""

    start: Point
    # Each is a sampler's item. The global generators stand beside it, if other code has moved them since the last.
    batches: tuple[tuple[Any, GlobalRngState | None], ...]
    checksums: Checksums | None = None  # of the last of them, unless threads have drawn in whatever order they ran
    checksum_version: int = VERSION
    shared: int = 0  # a checksum of the shared memory that the dataset holds
    first_changed: tuple[str, ...] = ()  # the keys of `Carried.changed` that these batches were the first to change


class StreamSnapshot(NamedTuple):
    """A point between two batches of a stream, from which it can be run again."""

    batches: int
    samples: int
    checksums: Checksums  # of all batches so far
    point: Point


class StreamProgress(NamedTuple):
    """How far a stream has come in an epoch, and the checksums that a replay must match."""

    epoch: int
    batches: int = 0
    checksums: Mapping[str, int] = {}  # of all batches so far
    first_checksums: Mapping[str, int] = {}
    signature: int = 0  # a checksum of the whole first batch, by which ranks tell whether they read the same stream
    ended: bool = False
    # Where something outside the stream moved the global generators: the batches so far, their checksums, the state.
    rng_jumps: tuple[tuple[int, Checksums, GlobalRngState], ...] = ()
    checksum_version: int = VERSION  # of this epoch's checksums, those in the snapshots too
    opening: tuple[Checksums, ...] = ()  # of each of the first few batches, under `stream_recovery="restart"`


class WorkerState(NamedTuple):
    """One worker's state. Its first three fields are a `Point`."""

    rng: GlobalRngState | None = None
    saved: bytes | None = None  # a map-style dataset's own state, or a stream's that is taken over from torchdata
    carried: Carried = Carried()
    noise: tuple[str, ...] = ()  # the fields of a batch on which two new workers have disagreed
    # A map-style dataset has these.
    last: Record | None = None
    first_uses: tuple[Record, ...] = ()
    is_behind: bool = False  # The point is that before `last`, and not after it.
    # A stream has these.
    epoch_start: StreamSnapshot | None = None
    older: StreamSnapshot | None = None
    previous: StreamSnapshot | None = None
    latest: StreamSnapshot | None = None
    progress: StreamProgress | None = None
    state_dict_error: bytes | None = None  # why the dataset's own state is missing. No checkpoint has this.

    @property
    def point(self) -> Point:
        return Point(self.rng, self.saved, self.carried)

    def changes_since(self, earlier: WorkerState) -> dict[str, Any]:
        """A record mostly starts at the earlier point, which is then not sent again."""
        fields = zip(self._fields, self, earlier, strict=True)
        changes: dict[str, Any] = {name: new for name, new, old in fields if new is not old}
        if self.rng == earlier.rng:
            changes.pop("rng", None)
        if (last := changes.get("last")) and last.start == earlier[:3]:
            changes["last"] = last[1:]
        return changes

    def with_changes(self, changes: dict[str, Any]) -> WorkerState:
        if type(last := changes.get("last")) is tuple:
            changes = {**changes, "last": Record(self.point, *last)}
        return self._replace(**changes)
