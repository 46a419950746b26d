"""Undo what failed work did to the generators and counters, so that the next attempt gives a faultless run's bits."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from resilient_loader import random_state
from resilient_loader.compat.retrace import FailurePoint
from resilient_loader.errors import ResourceError
from resilient_loader.fetch.state import guards
from resilient_loader.fetch.state.attribute_state import AttributeState, AttributeValues
from resilient_loader.fetch.state.kept_draws import KeptDraw
from resilient_loader.fetch.state.retry_check import FAILED, RetryCheck, is_users_frame
from resilient_loader.fetch.state.variables import (
    DictSize,
    Variable,
    is_named_as_counter,
    is_seeding,
    is_unset,
    words_of,
)
from resilient_loader.random_state import GlobalRngState
from resilient_loader.resources.effects.safety import Recovery, Safety, explain, judge
from resilient_loader.retry.policy import Fatal
from resilient_loader.retry.transient import is_transient
from resilient_loader.transport.effects import Effect, EffectKind

T = TypeVar("T")

_PROOFS = 4  # Rewinding is the cause of an error if the work fails with it, and succeeds without, this often in turn.


class _OwnState(NamedTuple):
    counters: dict[Variable, Any]
    generators: dict[str, Any]  # by path


class RewindPoint(NamedTuple):
    """The global generators, and the generators and counters of the user's objects."""

    rng: GlobalRngState
    attributes: AttributeValues

    def has_same_draws(self, other: RewindPoint) -> bool:
        return self.rng.has_same_draws(other.rng) and self.attributes.states == other.attributes.states


def take_snapshot(attributes: AttributeState) -> RewindPoint:
    return RewindPoint(random_state.save(), attributes.snapshot())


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
        before: RewindPoint,
        *,
        one_sample: bool,
        counters: bool = True,
        keep: Iterable[Variable] = (),
    ) -> None:
        self._attributes, self._before, self._one_sample = attributes, before, one_sample
        self._rewinds_counters, self._keep = counters, set(keep)
        self._advanced_earlier = set(attributes.variables.changed)
        self._counters: dict[Variable, Any] = {}  # Each with its value from before the work.
        self._seeding: dict[Variable, Any] = {}  # Undoing these makes the work seed, or make a kept draw, again.
        self._guards: dict[Variable, Any] = {}  # Undoing these makes it load again what it has left half loaded.
        self._start = before.attributes
        self._error = sys.exc_info()[1]
        self._used_up: set[str] = set()  # The paths from which retries have taken items, and then failed.
        self._failures: list[FailurePoint] = []
        self._note_changes()

    def undo(self) -> None:
        self._go_to(self._rewound())

    def undo_global_draws(self) -> None:
        """Rewind only the global generators, for work that is given up: an own generator's draw may fail again."""
        self._judge_changes(sorted(self._used_up))  # The first attempt's item was the sample's own. These were not.
        random_state.rewind(self._before.rng)
        for variable, value in self._guards.items():
            variable.set(value)

    def redo(self, work: Callable[[], T], may_repeat: Callable[[Exception], bool]) -> T:
        """One more attempt. `may_repeat(error)` says whether the work may run again at once, with no renewal.

        A counter or a generator may be the cause of the error, as when it chooses among mirrors. So if the error comes
        back, the work is also tried with them as the failures left them.
        """
        now = self._forget_changes_by_hooks()
        if self._rewinds_counters:
            work = functools.partial(self._checked, work, may_repeat)
        rewound = self._rewound()
        as_left = _OwnState({counter: counter.get() for counter in self._counters}, now.generators())
        drawn = [path for path, state in rewound.generators.items() if as_left.generators.get(path, state) != state]
        for _ in range(_PROOFS):
            try:
                return self._attempt(work, rewound)
            except Exception as error:
                if not (as_left.counters or drawn) or not may_repeat(error):
                    raise
            result = self._attempt(work, as_left)
        self._attributes.never_rewound.update(drawn, (counter.path for counter in as_left.counters))
        return result

    def _checked(self, work: Callable[[], T], may_repeat: Callable[[Exception], bool]) -> T:
        """Raises `Fatal` if the result depends on something that the failures have changed for good."""
        check, start = RetryCheck(self._attributes.variables, self._failures), take_snapshot(self._attributes)
        try:
            result = check.run(work)
        except Exception as error:
            self._used_up.update(check.used_up(error))
            raise

        def again() -> object:
            for _ in range(_PROOFS):
                Rewind(self._attributes, start, one_sample=self._one_sample, keep=self._keep).undo()
                try:
                    return work()
                except Exception as error:
                    if may_repeat(error):
                        continue
                    if is_transient(error):  # It has left a file behind, which the next attempt must answer for.
                        raise
                    break
            return FAILED

        if check.suspects and (result := check.confirm(result, again)) is FAILED:
            self._judge_changes([held.path for held in check.suspects])
        return result

    def _judge_changes(self, paths: list[str]) -> None:
        effects = [Effect(EffectKind.STATE_CHANGED, 0, 0, ", ".join(paths))] if paths else []
        if (judgement := judge(Recovery.RETRY, effects)).safety is Safety.UNSAFE:
            refusal = ResourceError(explain(judgement.effects[0]))
            refusal.__cause__ = self._error
            raise Fatal(refusal)

    def _rewound(self) -> _OwnState:
        generators, never = self._before.attributes.generators(), self._attributes.never_rewound
        return _OwnState(self._counters, {path: state for path, state in generators.items() if path not in never})

    def _attempt(self, work: Callable[[], T], state: _OwnState) -> T:
        seeded = {variable: variable.get() for variable in self._seeding if not variable.holds_generators}
        self._go_to(state)
        try:
            return work()
        except Exception:
            for variable, value in seeded.items():  # It failed earlier this time, and may now be given up.
                if variable.get() is self._seeding[variable]:
                    variable.set(value)
            self._note_changes()
            raise

    def _go_to(self, state: _OwnState) -> None:
        for variable, value in (*state.counters.items(), *self._seeding.items(), *self._guards.items()):
            variable.set(value)
        for variable in self._seeding:
            variable.changes = max(variable.changes - 1, 0)
        random_state.rewind(self._before.rng)
        self._start = self._attributes.set_generators(state.generators)

    def _note_changes(self) -> None:
        variables = self._attributes.variables
        self._failures.append(FailurePoint(sys.exc_info()[1], is_users_frame))
        self._after_failure = self._attributes.snapshot()
        changes = self._start.changes_in(self._after_failure)
        counters = variables.counters()[0] if changes and self._rewinds_counters else ()
        for variable, old in changes:
            if variable in self._keep or type(old) is tuple:
                continue
            if variable in counters:
                if self._counts_samples(variable):
                    self._counters.setdefault(variable, old)
            elif self._seeds(variable, old) or self._draws_on_first_use(variable, old):
                self._seeding.setdefault(variable, old)
        if changes and self._rewinds_counters:
            self._note_guards(changes)

    def _seeds(self, variable: Variable, old: Any) -> bool:
        is_a_flag = is_seeding(variable) and not self._attributes.variables.is_advanced(variable)
        return is_a_flag and self._can_undo(variable, old)

    def _draws_on_first_use(self, variable: Variable, old: Any) -> bool:
        """Other threads may be using a kept draw, so it is made again only without them."""
        can_undo = is_unset(old) and self._rewinds_counters
        return can_undo and self._attributes.variables.kept_draw(variable) is KeptDraw.REPEATABLE

    def _note_guards(self, changes: list[tuple[Variable, Any]]) -> None:
        for variable, value, may_count_faults in guards.interrupted(changes, one_sample=self._one_sample):
            if variable in self._keep or self._attributes.variables.is_advanced(variable):
                continue
            if not may_count_faults:
                self._guards.setdefault(variable, value)
            elif variable.path not in self._attributes.never_rewound:
                self._counters.setdefault(variable, value)

    def _counts_samples(self, counter: Variable) -> bool:
        """A number that only failures advance, such as the index of a mirror, is meant to stay advanced."""
        is_too_early_to_tell = not self._attributes.batches
        likely = counter in self._advanced_earlier or is_too_early_to_tell or is_named_as_counter(counter)
        return likely and counter.path not in self._attributes.never_rewound

    def _can_undo(self, variable: Variable, old: Any) -> bool:
        """Over several samples, an earlier value may describe data that is gone, as the number of a shard does."""
        was_unset = is_unset(old) or isinstance(variable, DictSize)
        return self._one_sample or was_unset or not words_of(variable).isdisjoint(("epoch", "pid", "seed"))

    def _forget_changes_by_hooks(self) -> AttributeValues:
        now = self._attributes.ignore_changes()
        for variable, _ in self._after_failure.changes_in(now):
            self._counters.pop(variable, None)
            self._seeding.pop(variable, None)
            self._guards.pop(variable, None)
        return now
