"""The state that the user's objects keep with no `state_dict`: random generators and counters.

Only what fetching has changed is saved, under its attribute path. The rest is the script's to set, and a new worker
gets it from its own set-up. None of the user's code is run. Checkpoints store this form:

    {"generators": {"dataset.rng": ...}, "counters": {"dataset.epoch": 3},
     "seeded": {"dataset.is_seeded": "True"}, "left_out": ["dataset.offset"]}

A dataset may build or seed a generator on first use, and open a file in the same step. The loader cannot do that in
its place. So "seeded" has the variables that record such a step, and once a new process has taken it again, the
generators get their states and the batch is fetched a second time.

Where fetching changes more than can be carried, "recorded" has the batches that `carry_check` fetches again.
"""

from __future__ import annotations

import itertools
import operator
import os
import pickle
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from resilient_loader.fetch.state import own_generators
from resilient_loader.fetch.state.own_generators import OwnGenerator
from resilient_loader.fetch.state.variables import NUMBERS, Variable, Variables, is_seeding, is_unset
from resilient_loader.resources.attribute_snapshot import ABSENT
from resilient_loader.resources.object_graph import ObjectGraph

_PLAIN = frozenset({*NUMBERS, bool, str, type(None)})
_GENERATOR_COST = 16  # Reading a generator takes as long as reading this many variables.
_CHEAP_SNAPSHOT = 1024  # variables


class AttributeValues(NamedTuple):
    """All variables and generators at one moment, in this process. `AttributeState` makes one within microseconds."""

    variables: list[Variable]
    values: list[Any]  # Any object but a plain value is there as `(id,)`, so that it is freed when the user drops it.
    paths: list[str]
    states: list[Any]

    def generators(self) -> dict[str, Any]:
        return dict(zip(self.paths, self.states, strict=True))

    def changes_in(self, later: AttributeValues) -> list[tuple[Variable, Any]]:
        """Each variable that has another value in `later`, with its value here."""
        if later.variables is not self.variables:
            return []
        differs = map(operator.ne, self.values, later.values)
        return list(itertools.compress(zip(self.variables, self.values, strict=True), differs))


NOTHING = AttributeValues([], [], [], [])


@dataclass
class SeenOfSamples:
    """What a dataset's samples have done so far, which says what must be saved before each of them."""

    samples: int = 0
    can_afford_saving: bool = True
    drawn: set[str] = field(default_factory=set)  # the global generators, as fields of `GlobalRngState`
    moved_attributes: bool = False


class AttributeState:
    """Saves and loads the generators and counters of a dataset, its transforms and the collate function.

        attributes.begin()  # after the worker's set-up
        saved = attributes.save()  # after a batch

    In another process, `load(saved)` follows `begin()`. Without workers one of these serves all epochs, and
    `ignore_changes` keeps out what the script does between batches. Only one thread may use it at a time.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.variables = Variables(ObjectGraph({}))
        self.batches = 0
        self.seen = SeenOfSamples()
        self.is_fetching = False
        self.is_cheap = True  # Whether a snapshot may be taken before every sample.
        self.never_rewound: set[str] = set()  # The paths of those with which an error comes back in every retry.
        self.recorded: dict[str, Any] = {}
        self._has_begun = False
        self._generators: dict[str, OwnGenerator] = {}
        self._initial_states: dict[str, Any] = {}  # Of the generators that fetching has moved.
        self._latest = NOTHING
        self._waiting: dict[str, Any] = {}  # Loaded states of generators that do not exist yet.
        self._seeded: dict[str, str | None] = {}  # What a loaded state had seeded, and this process has not yet.
        self._left_out: set[str] = set()

    def begin(self, graph: ObjectGraph | None = None) -> None:
        """Take the objects as they are now for the starting point. `graph` must show them as they are now."""
        graph, self._has_begun = graph or ObjectGraph({"dataset": self._dataset}), True
        self.variables = Variables(graph, self.variables)
        found = [*own_generators.held_by(graph.generators), *own_generators.in_libraries(self.variables.classes)]
        self._generators = own_generators.by_path(found)
        self._watched = list(self.variables.by_path.values())
        self._getters = [variable.get for variable in self._watched]
        self._list_generators()
        self._latest = self._read()

    @property
    def awaits_first_use(self) -> bool:
        """Whether the loaded state has generators that this process has yet to build or seed."""
        return bool(self._waiting or (self._seeded and self._initial_states))

    @property
    def has_drawn(self) -> bool:
        return bool(self._initial_states)

    def snapshot(self) -> AttributeValues:
        """The current values. Whatever has changed since the last snapshot counts as changed by fetching."""
        return self._look(by_fetching=True)

    def ignore_changes(self) -> AttributeValues:
        """A snapshot, after code that is no part of fetching has run."""
        return self._look(by_fetching=False)

    def has_moved_since(self, before: AttributeValues) -> bool:
        """Whether anything has changed that a retry would undo."""
        now = self.snapshot()
        if now.states != before.states or now.values == before.values:
            return now.states != before.states
        changed = {variable for variable, _ in before.changes_in(now)}
        return any(map(is_seeding, changed)) or not changed.isdisjoint(self.variables.counters()[0])

    def set_generators(self, states: Mapping[str, Any]) -> AttributeValues:
        """Set each generator by its path, because another object may have taken its place since."""
        self.ignore_changes()
        self._write(states)
        return self._latest

    def save(self) -> bytes | None:
        """The generators and counters, for `load`. None if fetching has changed nothing."""
        now = self.snapshot()
        if self.recorded:
            self._forget_unset_draws()
        has_loaded = self._waiting or self._seeded or self._left_out
        if not (self._initial_states or self.variables.changed or self.recorded or has_loaded):
            return None
        moved = {path: state for path, state in zip(now.paths, now.states, strict=True) if path in self._initial_states}
        carried, left_out = self.variables.counters()
        seeded = {variable.path: _mark_of(variable.get()) for variable in self._seeding_variables()}
        state = {
            "generators": {**moved, **self._waiting},
            "counters": {counter.path: counter.get() for counter in carried},
            "seeded": {**seeded, **self._seeded},
            "left_out": sorted({*self._left_out, *(counter.path for counter in left_out)}),
            **({"recorded": self.recorded} if self.recorded else {}),
        }
        return pickle.dumps(state) if any(state.values()) else None

    def save_between_batches(self) -> bytes | None:
        """Like `save`, but None in the middle of a batch, as when a signal handler asks."""
        if self.is_fetching:
            return None
        self.ignore_changes()
        return self.save()

    def load(self, saved: bytes | None) -> None:
        """Put the generators and counters as they were at that `save`, in this process or in another."""
        self.ignore_changes()
        state = pickle.loads(saved) if saved else {"generators": {}, "counters": {}, "seeded": {}, "left_out": []}
        variables, generators = self.variables.by_path, state["generators"]
        self.recorded = state.get("recorded", {})
        for counter in self.variables.counters()[0]:
            if type(counter.initial) is not tuple:
                counter.set(counter.initial)
        for path in state["counters"].keys() & variables.keys():
            self.variables.note_change(variables[path], variables[path].get())
            variables[path].set(state["counters"][path])
        self._waiting = {path: value for path, value in generators.items() if path not in self._generators}
        self._left_out = {*state["left_out"], *(state["counters"].keys() - variables.keys())}
        self._seeded = {
            path: mark for path, mark in state["seeded"].items() if path in variables and not variables[path].changes
        }
        for path in generators.keys() & self._generators.keys():
            self._initial_states.setdefault(path, self._generators[path].read())
        self._write({**self._initial_states, **generators})

    def restart_tested_counters(self) -> None:
        """After `load`, reset the counters that conditions test: one may end each worker, like a limit on calls."""
        for counter in self.variables.counters()[0]:
            if self.variables.is_tested(counter) and type(counter.initial) is not tuple:
                counter.set(counter.initial)
                self._left_out.add(counter.path)
        self.ignore_changes()

    def not_restored(self, *, for_good: bool = False) -> list[str]:
        """The paths that `load` has not set. `for_good` leaves out the generators that a first use may still build."""
        return sorted({*self._left_out, *(() if for_good and self._seeded else self._waiting)})

    def note_restored(self, paths: Iterable[str]) -> None:
        self._left_out.difference_update(paths)

    def expect_new_seeds(self) -> None:
        """Between epochs, the script may ask for seeding anew by resetting a flag, as `set_epoch` often does."""
        if any(self.variables.has_other_writers(self.variables.by_path[path]) for path in self._seeded):
            self._seeded, self._waiting = {}, {}

    def seeded_again(self, before: AttributeValues) -> list[Variable]:
        """The variables by which fetching has, since `before`, repeated a seeding step from before the loaded state."""
        if not self._seeded:
            return []
        changed = [variable for variable, _ in before.changes_in(self.snapshot()) if variable.path in self._seeded]
        # Another value, such as the next epoch's number, means a step that the saved run would have taken too.
        are_same = [self._seeded.pop(variable.path) == _mark_of(variable.get()) for variable in changed]
        if all(are_same):
            return changed
        self._waiting = {path: state for path, state in self._waiting.items() if path not in self._generators}
        return []

    def load_waiting(self) -> None:
        """Give the generators that have been built since `load` their states."""
        self._write({path: self._waiting.pop(path) for path in self._waiting.keys() & self._generators.keys()})

    def forget_first_uses(self, paths: set[str]) -> None:
        """The draws that these variables stood for are gone, so no new process has to make them."""
        if paths and "first_uses" in self.recorded:
            kept = [(guards, record) for guards, record in self.recorded["first_uses"] if not paths.issuperset(guards)]
            self.recorded = {**self.recorded, "first_uses": kept}

    def _forget_unset_draws(self) -> None:
        """The script may ask for new draws, as in `set_epoch`."""
        guards = self.variables.guards_of_draws()
        unset = {guard.path for guard in guards if is_unset(guard.get())}
        self.forget_first_uses(unset)
        if unset and len(unset) == len(guards):
            self.recorded = {}

    def _seeding_variables(self) -> list[Variable]:
        """The variables that record a seeding on first use. One that changes with most batches is not among them."""
        return [
            variable
            for variable in self.variables.changed
            if is_seeding(variable)
            and variable.changes <= 1 + self.batches // 2
            and not self.variables.is_advanced(variable)
        ]

    def _write(self, states: Mapping[str, Any]) -> None:
        for path in states.keys() & self._generators.keys():
            try:
                self._generators[path].write(states[path])
            except (LookupError, RuntimeError, TypeError, ValueError, struct.error):  # It is of another kind now.
                self._left_out.add(path)
        self.ignore_changes()

    def _list_generators(self) -> None:
        self._paths, self._readers = list(self._generators), [generator.read for generator in self._generators.values()]
        self.is_cheap = len(self._getters) + _GENERATOR_COST * len(self._readers) <= _CHEAP_SNAPSHOT

    def _read(self) -> AttributeValues:
        if not self._getters and not self._readers:
            return NOTHING
        values = [it if type(it := get()) in _PLAIN or it is ABSENT else (id(it),) for get in self._getters]
        return AttributeValues(self._watched, values, self._paths, [read() for read in self._readers])

    def _look(self, *, by_fetching: bool) -> AttributeValues:
        if not self._has_begun:
            self.begin()
        before = self._latest
        if before is NOTHING:
            return before
        now = self._read()
        if now.values != before.values:
            for variable, old in before.changes_in(now):
                if by_fetching:
                    self.variables.note_change(variable, old)
                self._search(variable, old)
            now = now if now.paths is self._paths else self._read()
        if by_fetching and now.states != before.states and not self._initial_states.keys() >= self._generators.keys():
            self._note_draws(before, now)
        self._latest = now
        return now

    def _note_draws(self, before: AttributeValues, now: AttributeValues) -> None:
        old_states = before.generators()
        for path, state in zip(now.paths, now.states, strict=True):
            if path not in self._initial_states and state != old_states.get(path):
                self._initial_states[path] = old_states.get(path, state)

    def _search(self, variable: Variable, old: Any) -> None:
        """Follow the generators that a variable leads to now. A cache changes all the time, so searches get rarer."""
        content, changes = variable.content(), variable.changes
        if type(content) in _PLAIN and type(old) in _PLAIN:
            return
        if own_generators.is_own_generator(content):
            found = [(variable.path, content)]
        elif variable.holds_generators or changes & (changes - 1) == 0:
            found = list(own_generators.held_by(ObjectGraph({variable.path: content}).generators))
        else:
            return
        below = (f"{variable.path}.", f"{variable.path}[")
        kept = {path: it for path, it in self._generators.items() if not f"{path}.".startswith(below)}
        if found and found[0][1] is not content:
            known = {id(generator.obj) for generator in kept.values()}  # It may lead back to the dataset.
            found = [(path, obj) for path, obj in found if id(obj) not in known]
        if found or len(kept) < len(self._generators):
            variable.holds_generators = True
            self._generators = {**kept, **own_generators.by_path(found)}
            self._list_generators()


def leaves_out_counters(saved: bytes | None) -> bool:
    return saved is not None and bool((state := pickle.loads(saved))["left_out"] or state.get("recorded"))


def _mark_of(value: Any) -> str | None:
    """What another process would have in a variable after the same seeding step, or None if there is no telling."""
    if type(value) is tuple:
        return str([_mark_of(item) for item in value])
    if type(value) is int and value == os.getpid():
        return "pid"
    return repr(value) if type(value) in (*NUMBERS, bool, str) else None
