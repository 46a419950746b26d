"""Record what a sampler's order depends on, and bring a new sampler to the same place.

A sampler runs ahead of the training loop, and draws random numbers whenever it likes: torch's draw their seed when the
first index is asked for. So a `SamplerTrace` notes the generators wherever someone else had changed them. A new sampler
is run along it, as far as the old one had been asked, and must give the same checksum.
"""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from resilient_loader.checkpoint.rng_registry import RngRegistry, RngStates, changed, epochs_in
from resilient_loader.checksum import checksum_of
from resilient_loader.fetch.dataset_state import AttributeSnapshot, content_of, dump_state, is_stateful
from resilient_loader.reporting import log

_END: Any = object()
_MAX_LAYERS = 8
_KEPT_RNG_ENTRIES = 4  # of those that are delivered, besides the first
_UNREPEATABLE = (
    "the sampler does not give the indices that it gave before the checkpoint. If it is the same sampler, its order "
    "depends on something that is not saved: give it a generator of its own, or state_dict() and load_state_dict()"
)
_ON_TRUST = "the sampler does not repeat what it did before the checkpoint; going on from its state_dict() unchecked"


class SamplerPosition(NamedTuple):
    """The place after a sampler's `taken`th item."""

    taken: int = 0
    checksum: int = 0  # of all items so far
    saved: bytes | None = None  # the sampler's own state
    checksum_before: int = 0  # the same one item earlier: from there, that item shows whether a load has worked
    saved_before: bytes | None = None


class RngEntry(NamedTuple):
    """The dice as the sampler found them after `taken` items."""

    taken: int
    checksum: int
    rng_states: RngStates
    after_gap: bool = False  # earlier draws are forgotten, so a check begins again here


class SamplerTrace(NamedTuple):
    """One pass of a sampler, as far as it has been asked."""

    saved: bytes | None  # its own state before `iter()`
    at_iter: RngStates
    rng_entries: tuple[RngEntry, ...] = ()
    asked: int = 0  # calls of `next()`, the one that found the end included
    checksum: int = 0


class _Retraced(NamedTuple):
    iterator: Iterator[Any]  # at the end of the trail
    passed: SamplerPosition  # the place that should be the goal
    ahead: list[tuple[SamplerPosition, Any]]  # the items after it
    head: SamplerPosition


class SamplerReplay:
    """A loader's sampler (its batch sampler, if it has one) with everything that decides its order."""

    def __init__(self, sampler: Any, dataset: Any, generator: Any) -> None:
        self.sampler: Any = sampler
        self.layers = [sampler]
        while len(self.layers) < _MAX_LAYERS and (inner := _inner_sampler(self.layers[-1])) is not None:
            self.layers.append(inner)
        self.rngs = RngRegistry(self.layers, generator, dataset)
        self.trace = SamplerTrace(None, {})
        self._iterators: list[Any] = [None, None]
        self._is_stateful = False
        self._left: RngStates = {}  # the dice that the sampler has used, as it left them

    @property
    def is_adjustable(self) -> bool:
        """Whether the training script may change it between epochs."""
        return any(is_stateful(layer) or hasattr(layer, "set_epoch") for layer in self.layers)

    def attribute(self, name: str) -> int | None:
        return next((value for layer in self.layers if type(value := getattr(layer, name, None)) is int), None)

    def save(self) -> bytes | None:
        """The samplers' own states between passes."""
        try:
            return self._save([None, None]) if any(map(is_stateful, self.layers)) else None
        except Exception:
            return None  # `__iter__` may be what sets its state up

    def load(self, saved: bytes | None) -> None:
        """Load what `save` gave. That may hold the place in an earlier pass, which `__iter__` would have reset."""
        if saved is None or content_of(saved) == content_of(self.save()):
            return

        def first_item(state: bytes | None) -> int:
            with self.rngs.preserved():
                return checksum_of(next(self._iter(state), None))

        first_item(saved)
        if first_item(None) != first_item(None):  # it does not rewind itself, so these trials have moved it
            with self.rngs.preserved():
                self._load_layers(saved)

    def with_current_state(self, place: SamplerPosition) -> SamplerPosition:
        """The training loop may have changed the sampler since its last item."""
        is_current = place.saved is not None and place.taken == self.trace.asked
        return place._replace(saved=self._save(self._iterators)) if is_current else place

    def open(self) -> Iterator[tuple[SamplerPosition, Any]]:
        """`iter(sampler)`, recorded, with the place after each item."""
        saved, before = self.save(), self.rngs.read()
        iterator, self._left = self._iter(None), {}
        self.trace = SamplerTrace(saved, epochs_in(before) | self._note_use(before))
        return self._follow(iterator, SamplerPosition())

    def reopen(self, trace: SamplerTrace, goal: SamplerPosition) -> Iterator[tuple[SamplerPosition, Any]]:
        """The items after `goal`. The dice are left as they were."""
        if not trace.asked:
            self.load(trace.saved)
        ways: list[tuple[bytes | None, SamplerPosition]] = [(None, SamplerPosition())]  # a state to load, and its place
        if trace.saved is not None:
            ways.append((trace.saved, SamplerPosition()))
        if goal.saved_before is not None:
            ways.insert(
                0, (goal.saved_before, SamplerPosition(goal.taken - 1, goal.checksum_before, goal.saved_before))
            )
        for saved, start in ways:
            attributes = AttributeSnapshot(self.layers)
            iterator, passed, ahead, head = self._retrace(trace, saved, start, goal)
            if head.checksum == trace.checksum and content_of(passed.saved) == content_of(goal.saved):
                break
            attributes.restore()
        else:
            if (saved := goal.saved if goal.taken else trace.saved) is None:
                raise ValueError(_UNREPEATABLE)
            iterator, _, ahead, head = self._retrace(trace, saved, goal, goal)
            if head.checksum != trace.checksum or not ahead:
                log(_ON_TRUST)
        self.trace = trace._replace(checksum=head.checksum)
        return self._go_on(ahead, iterator, head)

    def forget_rng_entries(self, delivered: int) -> None:
        """Keep the state small, for a sampler that draws in turns with the training loop."""
        rng_entries = self.trace.rng_entries
        if len(rng_entries) > _KEPT_RNG_ENTRIES + 1 and rng_entries[_KEPT_RNG_ENTRIES + 1].taken < delivered:
            # The items after the oldest draw may still stem from the one before it.
            first, _, oldest, second, *rest = rng_entries
            kept = (first, oldest, second._replace(after_gap=True), *rest)
            self.trace = self.trace._replace(rng_entries=kept)

    def _retrace(
        self, trace: SamplerTrace, saved: bytes | None, place: SamplerPosition, goal: SamplerPosition
    ) -> _Retraced:
        rng_entries, passed = {entry.taken: entry for entry in trace.rng_entries}, place
        ahead: list[tuple[SamplerPosition, Any]] = []
        with self.rngs.preserved():
            self.rngs.set(trace.at_iter | rng_entries[0].rng_states if place.taken else trace.at_iter)
            iterator, self._left = self._iter(saved), {}
            while place.taken < trace.asked:
                if entry := rng_entries.get(place.taken):
                    self.rngs.set(entry.rng_states)
                    place = place._replace(checksum=entry.checksum) if entry.after_gap else place
                place, item = self._advance(iterator, place, save=place.taken + 1 >= goal.taken)
                if item is _END:
                    return _Retraced(iter(()), passed, ahead, place)
                if place.taken > goal.taken:
                    ahead.append((place, item))
                else:
                    passed = place
        return _Retraced(iterator, passed, ahead, place)

    def _go_on(
        self, ahead: list[tuple[SamplerPosition, Any]], iterator: Iterator[Any], head: SamplerPosition
    ) -> Iterator[tuple[SamplerPosition, Any]]:
        yield from ahead
        yield from self._follow(iterator, head)

    def _follow(self, iterator: Iterator[Any], place: SamplerPosition) -> Iterator[tuple[SamplerPosition, Any]]:
        while True:
            last, before, left, rng_entries = place, self.rngs.read(), self._left, self.trace.rng_entries
            place, item = self._advance(iterator, last, save=True)
            used = self._note_use(before)
            if not rng_entries:
                rng_entries = (RngEntry(last.taken, last.checksum, epochs_in(before) | used),)
            elif changed(used, left):
                rng_entries = (*rng_entries, RngEntry(last.taken, last.checksum, used))
            self.trace = SamplerTrace(self.trace.saved, self.trace.at_iter, rng_entries, last.taken + 1, place.checksum)
            if item is _END:
                return
            yield place, item

    def _advance(self, iterator: Iterator[Any], last: SamplerPosition, *, save: bool) -> tuple[SamplerPosition, Any]:
        item = next(iterator, _END)
        if item is _END:
            return last, item
        saved = self._save(self._iterators) if save and self._is_stateful else None
        return SamplerPosition(last.taken + 1, checksum_of(item, last.checksum), saved, last.checksum, last.saved), item

    def _note_use(self, before: RngStates) -> RngStates:
        """The dice that the sampler has just used, as it found them."""
        after = self.rngs.read()
        used = {} if after == before else changed(before, after)
        if used:
            self._left = self._left | {name: after.get(name) for name in used}
        return used

    def _iter(self, saved: bytes | None) -> Iterator[Any]:
        states = [None, None]
        if saved is not None:
            self._load_layers(saved)
            states = pickle.loads(saved)["iterators"]

        def adopt(depth: int, iterator: Iterator[Any]) -> Iterator[Any]:
            self._iterators[depth] = iterator
            self._is_stateful |= is_stateful(iterator)
            _load(iterator, states[depth])
            return iterator

        sampler, self._iterators = self.sampler, [None, None]
        self._is_stateful = any(map(is_stateful, self.layers))
        if type(sampler) is BatchSampler:  # it hides its sampler's iterator, which may have a state too
            sampler = copy.copy(sampler)
            sampler.sampler = _Iterable(lambda: adopt(1, iter(self.layers[1])))
        return adopt(0, iter(sampler))

    def _save(self, iterators: list[Any]) -> bytes:
        def states(owners: list[Any]) -> list[Any]:
            return [owner.state_dict() if is_stateful(owner) else None for owner in owners]

        return dump_state({"samplers": states(self.layers), "iterators": states(iterators)})

    def _load_layers(self, saved: bytes) -> None:
        for layer, state in zip(self.layers, pickle.loads(saved)["samplers"], strict=False):
            _load(layer, state)


class _Iterable:
    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[Any]:
        return self._make()


def _inner_sampler(sampler: Any) -> Any:
    inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
    return next((layer for layer in inner if layer is not None), None)


def _load(owner: Any, state: Any) -> None:
    if state is not None:
        owner.load_state_dict(state)
