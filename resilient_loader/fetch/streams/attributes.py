"""Put a stream's own generators and counters back as they were at a snapshot, before it is opened there again.

A count of epochs goes back to the start of the pass, because opening the stream advances it. Other counters may count
attempts, so they go back only in a new process, or when a replay has failed without them.
"""

from __future__ import annotations

from collections.abc import Callable

from resilient_loader.fetch.state.attribute_state import NOTHING, AttributeState, AttributeValues
from resilient_loader.fetch.state.variables import Variable, is_seeding, words_of
from resilient_loader.transport.messages import StreamSnapshot

_EPOCH_WORDS = frozenset({"epoch", "epochs", "seed"})
_PROOFS = 2  # Rewinding causes an error if it brings that back this often, right after an attempt that got past it.


class StreamAttributes:
    """The `AttributeState` of one stream. `peek` reads a sample from a new iterator, and undoes that."""

    def __init__(self, attributes: AttributeState, peek: Callable[[], object]) -> None:
        self._attributes, self._peek = attributes, peek
        self._at_start = NOTHING
        self._has_peeked = False
        self._has_rewound = False  # for this attempt, something was put back
        self._failed_at = -1
        self._on_trial = False  # nothing is rewound, to see whether the error goes away then
        self.proofs = 0
        self._must_rewind = False

    def begin_pass(self) -> bytes | None:
        self._at_start = self._attributes.snapshot()
        return self._attributes.save()

    def take_over(self, saved: bytes | None) -> None:
        """Load what another process has saved. A generator that is built on first use takes a sample to appear."""
        attributes = self._attributes
        attributes.load(saved)
        if attributes.awaits_first_use and not self._has_peeked:
            before = attributes.snapshot()
            try:
                self._peek()
            except Exception:
                self._undo_seeding(before)
                raise
            self._has_peeked = True
            if not attributes.seeded_again(before):
                self._undo_seeding(before)
            attributes.load(saved)

    def rewind(self, start: StreamSnapshot, snapshot: StreamSnapshot, *, counters: bool) -> None:
        attributes = self._attributes
        before = attributes.snapshot()
        if self._on_trial:
            return
        variables = attributes.variables
        kept = {} if counters else {it: it.get() for it in variables.counters()[0] if not _counts_epochs(it)}
        self.take_over(start.attributes)
        if self._at_start is NOTHING:
            self._at_start = attributes.snapshot()
        if snapshot.samples:
            at_start = {it: it.get() for it in variables.by_path.values() if _counts_epochs(it)}
            self.take_over(snapshot.attributes)
            kept |= {it: at_start[it] for it in variables.counters()[0] if it in at_start}
        for variable, value in kept.items():
            variable.set(value)
        if not snapshot.samples and before.states != self._at_start.states:
            self._undo_seeding(self._at_start)
        after = attributes.ignore_changes()
        self._has_rewound |= before.states != after.states or bool(before.changes_in(after))

    def carried_paths(self) -> set[str]:
        """The paths of the counters, and of the flags that `take_over` has the stream set again when it seeds."""
        self._attributes.snapshot()
        variables = self._attributes.variables
        flags = [it for it in variables.changed if is_seeding(it) and (type(it.get()) is bool or _counts_epochs(it))]
        return {
            variable.path for variable in (*variables.counters()[0], *(flags if self._attributes.has_drawn else ()))
        }

    def must_try_again(self, samples: int, *, failed: bool) -> bool:
        """Call this after each attempt, which has come as far as `samples`. True if its result cannot be used.

        A generator may be the cause of an error, as in a stream that injects faults. So when an error comes back, the
        next attempt rewinds nothing. If that gets past it, an outage may have ended, and rewinding is tried once more.
        """
        has_rewound, self._has_rewound = self._has_rewound, False
        if self._on_trial:
            got_past = self.proofs < _PROOFS and (not failed or samples > self._failed_at)
            self._on_trial, self.proofs = not got_past, self.proofs + got_past
            return got_past
        came_back = failed and samples == self._failed_at
        self._on_trial = came_back and has_rewound and not self._must_rewind
        self._failed_at, self.proofs = samples if failed else -1, self.proofs if came_back else 0
        return False

    def end_trial(self) -> bool:
        """A replay has given other samples. True if that may be for want of rewinding, which is then always done."""
        was_on_trial, self._on_trial = self._on_trial, False
        self._must_rewind |= was_on_trial
        return was_on_trial

    def _undo_seeding(self, before: AttributeValues) -> None:
        """Make the stream build or seed its generators again."""
        for variable, old in before.changes_in(self._attributes.snapshot()):
            if is_seeding(variable) and type(old) is not tuple and not self._attributes.variables.is_advanced(variable):
                variable.set(old)
        self._attributes.ignore_changes()


def _counts_epochs(variable: Variable) -> bool:
    return not _EPOCH_WORDS.isdisjoint(words_of(variable))
