"""Undo what failed work did to the generators and counters, so that the next attempt gives a faultless run's bits."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from resilient_loader import random_state
from resilient_loader.fetch.attribute_state import AttributeState, AttributeValues
from resilient_loader.fetch.variables import DictSize, Variable, is_named_as_counter, is_seeding, words_of
from resilient_loader.random_state import GlobalRngState
from resilient_loader.resources.attribute_snapshot import ABSENT

T = TypeVar("T")

_PROOFS = 3  # A counter counts attempts if rewinding it brings the error back this often, right after a success.


class Snapshot(NamedTuple):
    """The global generators, and the generators and counters of the user's objects."""

    rng: GlobalRngState
    attributes: AttributeValues

    def has_same_draws(self, other: Snapshot) -> bool:
        return self.rng == other.rng and self.attributes.states == other.attributes.states


def take_snapshot(attributes: AttributeState) -> Snapshot:
    return Snapshot(random_state.save(), attributes.snapshot())


class Rewind:
    """Takes one piece of work back to `before`. Make it right after the work has failed, before any hook runs.

    Args:
        one_sample: The work is a single sample, so it takes the same steps again.
        counters: False while other threads fetch, because their counts would be undone too.
        keep: Variables that are not to be undone.
    """

    def __init__(
        self,
        attributes: AttributeState,
        before: Snapshot,
        *,
        one_sample: bool,
        counters: bool = True,
        keep: Iterable[Variable] = (),
    ) -> None:
        self._attributes, self._before, self._one_sample = attributes, before, one_sample
        self._rewinds_counters, self._keep = counters, set(keep)
        self._advanced_earlier = set(attributes.variables.changed)
        self._counters: dict[Variable, Any] = {}  # Each with its value from before the work.
        self._seeding: dict[Variable, Any] = {}  # Undoing these makes the work seed its generators again.
        self._start = before.attributes
        self._note_changes()

    def undo(self) -> None:
        self._undo(self._counters)

    def undo_draws(self) -> None:
        """For work that is given up. A generator that it has seeded stays seeded."""
        random_state.rewind(self._before.rng)
        if not self._seeding:
            self._attributes.set_generators(self._before.attributes)

    def redo(self, work: Callable[[], T], may_repeat: Callable[[Exception], bool]) -> T:
        """One more attempt. `may_repeat(error)` says whether the work may run again at once, with no renewal.

        A counter may be the cause of the error, as when it chooses among mirrors. So if the error comes back, the work
        is also tried with the counters as the failures left them.
        """
        self._forget_changes_by_hooks()
        as_left = {counter: counter.get() for counter in self._counters}
        try:
            return self._attempt(work, self._counters)
        except Exception as error:
            if not as_left or not may_repeat(error):
                raise
            error_type = type(error)
        result = self._attempt(work, as_left)
        after, as_left = take_snapshot(self._attributes), {counter: counter.get() for counter in self._counters}
        for _ in range(_PROOFS):
            try:
                return self._attempt(work, self._counters)
            except error_type as error:
                if not may_repeat(error):
                    raise
        for counter, value in as_left.items():
            counter.counts_attempts = True
            counter.set(value)
        self._restore_generators(after)
        return result

    def _attempt(self, work: Callable[[], T], counters: dict[Variable, Any]) -> T:
        seeded = {variable: variable.get() for variable in self._seeding if not variable.holds_generators}
        self._undo(counters)
        try:
            return work()
        except Exception:
            for variable, value in seeded.items():  # It failed earlier this time, and may now be given up.
                if variable.get() is self._seeding[variable]:
                    variable.set(value)
            self._note_changes()
            raise

    def _undo(self, counters: dict[Variable, Any]) -> None:
        for variable, value in (*counters.items(), *self._seeding.items()):
            variable.set(value)
        for variable in self._seeding:
            variable.changes = max(variable.changes - 1, 0)
        self._restore_generators(self._before)

    def _restore_generators(self, snapshot: Snapshot) -> None:
        random_state.rewind(snapshot.rng)
        self._start = self._attributes.set_generators(snapshot.attributes)

    def _note_changes(self) -> None:
        variables = self._attributes.variables
        self._after_failure = self._attributes.snapshot()
        changes = self._start.changes_in(self._after_failure)
        counters = variables.counters()[0] if changes and self._rewinds_counters else ()
        for variable, old in changes:
            if variable in self._keep or type(old) is tuple:
                continue
            if variable in counters:
                if self._counts_samples(variable):
                    self._counters.setdefault(variable, old)
            elif is_seeding(variable) and not variables.is_advanced(variable) and self._can_undo(variable, old):
                self._seeding.setdefault(variable, old)

    def _counts_samples(self, counter: Variable) -> bool:
        """A number that only failures advance, such as the index of a mirror, is meant to stay advanced."""
        is_too_early_to_tell = not self._attributes.batches
        likely = counter in self._advanced_earlier or is_too_early_to_tell or is_named_as_counter(counter)
        return likely and not counter.counts_attempts

    def _can_undo(self, variable: Variable, old: Any) -> bool:
        """Over several samples, an earlier value may describe data that is gone, as the number of a shard does."""
        was_unset = old is None or old is False or old is ABSENT or isinstance(variable, DictSize)
        return self._one_sample or was_unset or not words_of(variable).isdisjoint(("epoch", "pid", "seed"))

    def _forget_changes_by_hooks(self) -> None:
        for variable, _ in self._after_failure.changes_in(self._attributes.ignore_changes()):
            self._counters.pop(variable, None)
            self._seeding.pop(variable, None)
