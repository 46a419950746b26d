"""What the supervisor and a new worker say to each other while that worker takes over."""

from __future__ import annotations

import enum
from typing import NamedTuple

from resilient_loader.checksum import Checksums


class Way(enum.Enum):
    """How a new process gets to where the last one was."""

    # A map-style dataset.
    VALUES = enum.auto()  # Load all plain values, and fetch the last batch again.
    COUNTERS = enum.auto()  # Likewise, but only with those that a second fetch advances. Others may stand for data.
    REPLAY = enum.auto()  # Fetch all of the worker's batches again.
    NO_VALUES = enum.auto()  # Load only the generators.
    # A stream.
    SAVED = enum.auto()  # Load a state from some thousand samples back, and read on from there.
    START = enum.auto()  # Read the epoch again.
    OTHER_START = enum.auto()  # Likewise, with the other choice of whether to load the state from before the epoch.
    FEWER_VALUES = enum.auto()  # Like START, without the numbers that stand beside a container which is not carried.
    # Either.
    UNCHECKED = enum.auto()  # Load the latest state.


class Mismatch(NamedTuple):
    """A trial has given other data than was delivered."""

    stage: int = 0  # in a stream, the number of batches
    checksums: Checksums | None = None  # None if a control would add nothing
    noise: frozenset[str] = frozenset()
    error: bytes | None = None  # what the trial has raised
    is_unrepeatable: bool = False  # Two trials disagree, and that may be more than noise.
    keeps_state: bool = False  # A second fetch of the batch has drawn other numbers, or edited a large array again.
    unsteady: frozenset[str] = frozenset()  # the fields in which it has given other data, with the same values
    is_stateless: bool = False  # It has given the same, and only generators have ever changed.
    counts_misses: bool = False  # A carried value moves only as a cache is filled, and the cache is not carried.
    has_other_shared_memory: bool = False  # than when the batch was delivered
    has_judged_files: bool = False  # those that earlier workers have left of the first task

    @property
    def needs_replay(self) -> bool:
        """Whether the samples depend on state that is not carried. The last batch alone could pass without that."""
        return self.keeps_state or not self.unsteady <= self.noise


class Trial(NamedTuple):
    way: Way
    noise: frozenset[str] = frozenset()  # the fields that are not compared
    control: Mismatch | None = None  # that of the trial before, if this one repeats it
    can_replay: bool = False  # if this one fails
