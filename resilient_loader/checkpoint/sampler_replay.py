"""Record what a sampler's order depends on, and bring a new sampler to the same position.

A sampler runs ahead of the training loop, and may use a generator at any time: torch's take their seed when the first
index is asked for. So a `SamplerTrace` records the generator states wherever other code had changed them. A new sampler
is replayed with those states, as far as the old one had been asked, and must give the same checksum.
"""

from __future__ import annotations

import copy
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from resilient_loader import random_state
from resilient_loader.checkpoint.dealing import Dealer, Remainder, Shard
from resilient_loader.checkpoint.rng_registry import RngRegistry, RngStates, changed, epochs_in
from resilient_loader.checkpoint.sampler_values import SamplerValues
from resilient_loader.checksum import WHOLE, WHOLE_VERSION, checksum_of
from resilient_loader.errors import StateWouldBeLost
from resilient_loader.recovery.dataset_state import dump_state, is_stateful, state_checksum
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.reporting import log

_END: Any = object()
_MAX_LAYERS = 8
_KEEP_NOTHING = (BatchSampler, DistributedSampler, RandomSampler, SequentialSampler, list, range)
_NOT_SET_UP = (AttributeError, LookupError, TypeError, AssertionError)  # what a missing attribute or a None leads to
_KEPT_RNG_ENTRIES = 4  # how many entries of delivered items are kept, besides the first entry
_UNREPEATABLE = (
    "the sampler does not give the indices that it gave before the checkpoint. If it is the same sampler, its order "
    "depends on something that is not saved: give it a generator of its own, or state_dict() and load_state_dict()"
)
_UNCHECKED = "the sampler does not repeat what it did before the checkpoint; going on from its state_dict() unchecked"


class SamplerPosition(NamedTuple):
    """Where a sampler stands after it has given `taken` items."""

    taken: int = 0
    checksum: int = 0  # of all items so far
    saved: bytes | None = None  # the sampler's own state
    checksum_before: int = 0  # the same one item earlier: from there, that item shows whether a load has worked
    saved_before: bytes | None = None


class RngEntry(NamedTuple):
    """The generator states that the sampler started from when it was asked for the item after `taken`."""

    taken: int
    checksum: int
    rng_states: RngStates
    after_gap: bool = False  # earlier entries were dropped, so the checksum is taken on trust here


class SamplerTrace(NamedTuple):
    """One pass of a sampler, as far as it has been asked."""

    saved: bytes | None  # its own state before `iter()`
    at_iter: RngStates
    rng_entries: tuple[RngEntry, ...] = ()
    asked: int = 0  # calls of `next()`, the one that found the end included
    checksum: int = 0
    checksum_version: int = 1  # of this pass's checksums, those in its positions too
    remainder: Remainder | None = None  # if the pass gives only this rank's part of that


class _ReplayResult(NamedTuple):
    iterator: Iterator[Any]  # it has been asked as often as the trace says
    at_target: SamplerPosition  # equals the target, if the replay was faithful
    prefetched: list[tuple[SamplerPosition, Any]]  # the items after the target
    end: SamplerPosition  # after the last of those items


class SamplerReplay:
    """Iterates a loader's sampler (its batch sampler, if it has one), and records what is needed to repeat the pass.

    It lives in the main process, and is used by the thread that iterates. `layers` has the sampler and those that it
    wraps, outermost first.

        items = replay.open()                   # (position, item) pairs; `replay.trace` grows with them
        items = other.reopen(trace, position)   # in the resumed job: the items after `position`
    """

    def __init__(self, sampler: Any, dataset: Any, generator: Any, values: SamplerValues | None = None) -> None:
        """`values` are those of an earlier pass."""
        self.sampler: Any = sampler
        self.layers = [sampler]
        while len(self.layers) < _MAX_LAYERS and (inner := _inner_sampler(self.layers[-1])) is not None:
            self.layers.append(inner)
        self.rngs = RngRegistry(self.layers, generator, dataset)
        self.values = None
        is_known = all(type(layer) in _KEEP_NOTHING for layer in self.layers) or any(map(is_stateful, self.layers))
        if not (is_known or isinstance(dataset, IterableDataset)):
            self.values = values if values and values.sampler is sampler else SamplerValues(sampler, dataset)
        self.trace = SamplerTrace(None, {})
        self._iterators: list[Any] = [None, None]
        self._is_stateful = False
        self._error: Exception | None = None  # from a `state_dict` in this pass
        self._rngs_after_use: RngStates = {}  # the generators that the sampler has used, as it left them

    @property
    def is_adjustable(self) -> bool:
        """Whether the training script may change it between epochs."""
        return any(is_stateful(layer) or hasattr(layer, "set_epoch") for layer in self.layers)

    @property
    def shard(self) -> Shard | None:
        num_replicas, rank = self.attribute("num_replicas"), self.attribute("rank")
        return None if num_replicas is None or rank is None else Shard(num_replicas, rank)

    def attribute(self, name: str) -> int | None:
        return next((value for layer in self.layers if type(value := getattr(layer, name, None)) is int), None)

    def save(self) -> bytes | None:
        """The samplers' own states between passes, for a checkpoint. None if `__iter__` has yet to set them up."""
        try:
            return self._save([None, None]) if any(map(is_stateful, self.layers)) else None
        except Exception as error:
            if self.trace.asked or not isinstance(error, _NOT_SET_UP):
                raise
            return None

    def _save_if_possible(self, iterators: list[Any] | None = None) -> bytes | None:
        """torch's loader never asks for a state, so an error here ends no job. The next checkpoint raises it."""
        try:
            return self.save() if iterators is None else self._save(iterators)
        except Exception as error:
            self._error = error
            return None

    def load(self, saved: bytes | None) -> None:
        """Load what `save` gave. That may hold the position in an earlier pass, which `__iter__` would have reset."""
        if saved is None or state_checksum(saved) == state_checksum(self._save_if_possible()):
            return

        def first_item(state: bytes | None) -> int:
            with self.rngs.preserved():
                return checksum_of(next(self._iter(state), None))

        first_item(saved)
        if first_item(None) != first_item(None):  # it does not rewind itself, so these trials have moved it
            with self.rngs.preserved():
                self._load_layers(saved)

    def with_current_state(self, position: SamplerPosition) -> SamplerPosition:
        """`position` with the sampler's present state. The training loop may have changed it since its last item."""
        if self._error is not None:
            raise self._error
        is_current = position.saved is not None and position.taken == self.trace.asked
        return position._replace(saved=self._save(self._iterators)) if is_current else position

    def open(
        self, start: bytes | None = None, remainder: Remainder | None = None
    ) -> Iterator[tuple[SamplerPosition, Any]]:
        """`iter(sampler)`, recorded, with the position after each item.

        `start` is a state to load first. With a `remainder`, the pass has only this rank's part of that.
        """
        self._error = None
        if self.values:
            self.values.begin_pass()
        saved, before = None if remainder else start or self._save_if_possible(), self.rngs.read()
        iterator, self._rngs_after_use = self._deal(remainder) if remainder else self._iter(start), {}
        at_iter = epochs_in(before) | self._record_rng_use(before)
        self.trace = SamplerTrace(saved, at_iter, checksum_version=WHOLE_VERSION, remainder=remainder)
        return self._record(iterator, SamplerPosition())

    def reopen(self, trace: SamplerTrace, target: SamplerPosition) -> Iterator[tuple[SamplerPosition, Any]]:
        """Replay the sampler along `trace`, and return the items after `target`. The generators are left as they were.

        If no replay matches the trace, the sampler's own saved state is used unchecked. Without one, this raises.
        """
        self.trace = trace
        if not trace.asked:
            self.load(trace.saved)
        for saved, start in _replay_starts(trace, target):
            attributes = Snapshot(Places.attributes_of(self.layers))
            iterator, at_target, prefetched, end = self._replay(trace, saved, start, target)
            if end.checksum == trace.checksum and state_checksum(at_target.saved) == state_checksum(target.saved):
                break
            attributes.restore()
        else:
            if (saved := target.saved if target.taken else trace.saved) is None:
                raise StateWouldBeLost(_UNREPEATABLE)
            iterator, _, prefetched, end = self._replay(trace, saved, target, target)
            if end.checksum != trace.checksum or not prefetched:
                log(_UNCHECKED)
        self.trace = trace._replace(checksum=end.checksum)
        return self._resume(prefetched, iterator, end)

    def forget_rng_entries(self, delivered: int) -> None:
        """Drop an old entry. A sampler that shares a generator with the training loop adds one for each item."""
        rng_entries = self.trace.rng_entries
        if len(rng_entries) > _KEPT_RNG_ENTRIES + 1 and rng_entries[_KEPT_RNG_ENTRIES + 1].taken < delivered:
            # The items after the oldest entry that is kept may still depend on the one that is dropped.
            first, _, oldest, second, *rest = rng_entries
            kept = (first, oldest, second._replace(after_gap=True), *rest)
            self.trace = self.trace._replace(rng_entries=kept)

    def _replay(
        self, trace: SamplerTrace, saved: bytes | None, position: SamplerPosition, target: SamplerPosition
    ) -> _ReplayResult:
        rng_entries, at_target = {entry.taken: entry for entry in trace.rng_entries}, position
        prefetched: list[tuple[SamplerPosition, Any]] = []
        with self.rngs.preserved():
            # A sampler that is loaded in mid-pass may draw, already in `iter()`, what it drew for its first item.
            at_first_item = rng_entries[0].rng_states if position.taken else {}
            self.rngs.set(trace.at_iter | at_first_item)
            iterator, self._rngs_after_use = self._deal(trace.remainder) if trace.remainder else self._iter(saved), {}
            while position.taken < trace.asked:
                if entry := rng_entries.get(position.taken):
                    self.rngs.set(entry.rng_states)
                    position = position._replace(checksum=entry.checksum) if entry.after_gap else position
                position, item = self._advance(iterator, position, save=position.taken + 1 >= target.taken)
                if item is _END:
                    return _ReplayResult(iter(()), at_target, prefetched, position)
                if position.taken > target.taken:
                    prefetched.append((position, item))
                else:
                    at_target = position
        return _ReplayResult(iterator, at_target, prefetched, position)

    def _resume(
        self, prefetched: list[tuple[SamplerPosition, Any]], iterator: Iterator[Any], end: SamplerPosition
    ) -> Iterator[tuple[SamplerPosition, Any]]:
        yield from prefetched
        yield from self._record(iterator, end)

    def _record(self, iterator: Iterator[Any], position: SamplerPosition) -> Iterator[tuple[SamplerPosition, Any]]:
        """Yield the sampler's items, and add each call to the trace."""
        while True:
            last, before, after_last_use, rng_entries = (
                position,
                self.rngs.read(),
                self._rngs_after_use,
                self.trace.rng_entries,
            )
            position, item = self._advance(iterator, last, save=True)
            used = self._record_rng_use(before)
            if not rng_entries:
                rng_entries = (RngEntry(last.taken, last.checksum, epochs_in(before) | used),)
            elif changed(used, after_last_use):  # other code has moved a generator since the sampler last used it
                rng_entries = (*rng_entries, RngEntry(last.taken, last.checksum, used))
            self.trace = self.trace._replace(rng_entries=rng_entries, asked=last.taken + 1, checksum=position.checksum)
            if item is _END:
                if self.values:
                    self.values.end_pass()
                return
            yield position, item

    def _advance(self, iterator: Iterator[Any], last: SamplerPosition, *, save: bool) -> tuple[SamplerPosition, Any]:
        item = next(iterator, _END)
        if item is _END:
            return last, item
        if not last.taken:
            self._error = None  # The state between passes is not needed any more.
        saved = self._save_if_possible(self._iterators) if save and self._is_stateful else None
        checksum = WHOLE[self.trace.checksum_version](item, last.checksum)
        return SamplerPosition(last.taken + 1, checksum, saved, last.checksum, last.saved), item

    def _record_rng_use(self, before: RngStates) -> RngStates:
        """Returns the generators that the sampler has just used, in the states that they had `before`."""
        after = self.rngs.read()
        used = {} if after == before else changed(before, after)
        if used:
            self._rngs_after_use = self._rngs_after_use | {name: after.get(name) for name in used}
        return used

    def _iter(self, saved: bytes | None) -> Iterator[Any]:
        states, shuffle = [None, None], None
        if saved is not None:
            self._load_layers(saved)
            states, shuffle = map(pickle.loads(saved).get, ("iterators", "shuffle"))

        def track(depth: int, iterator: Iterator[Any]) -> Iterator[Any]:
            self._iterators[depth] = iterator
            self._is_stateful |= is_stateful(iterator)
            _load(iterator, states[depth])
            return iterator

        sampler, self._iterators = self.sampler, [None, None]
        self._is_stateful = any(map(is_stateful, self.layers))
        if type(sampler) is BatchSampler:  # it hides its sampler's iterator, which may have a state too
            sampler = copy.copy(sampler)
            sampler.sampler = _Iterable(lambda: track(1, _iter_seeded(self.layers[1], shuffle)))
        return track(0, _iter_seeded(sampler, shuffle))

    def _deal(self, remainder: Remainder) -> Iterator[Any]:
        dealer, self._iterators, self._is_stateful = Dealer(self.sampler), [None, None], False
        with random_state.preserved():
            self.rngs.set(remainder.rng_states)
            order = dealer.order()
            # The sampler itself has its pass too, so that the next epoch finds it as it does after any other.
            self.rngs.set(remainder.rng_states)
            deque(dealer.sampler, maxlen=0)
        return dealer.deal(order, remainder.used, dealer.shard, dealer.batch_size)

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


def _iter_seeded(sampler: Any, shuffle: str | None) -> Iterator[Any]:
    """`shuffle` is the generator state with which a `RandomSampler` gives the order that torchdata's gave."""
    if shuffle is not None and type(sampler) is RandomSampler:
        sampler = copy.copy(sampler)
        sampler.generator = sampler.generator or torch.Generator()
        random_state.set_state_of(sampler.generator, bytes.fromhex(shuffle))
    return iter(sampler)  # type: ignore[no-any-return]


def _replay_starts(trace: SamplerTrace, target: SamplerPosition) -> Iterator[tuple[bytes | None, SamplerPosition]]:
    """Where a replay may start, the cheapest first: a state to load into the sampler, and the position that it has."""
    if target.saved_before is not None:
        yield target.saved_before, SamplerPosition(target.taken - 1, target.checksum_before, target.saved_before)
    yield None, SamplerPosition()
    if trace.saved is not None:
        yield trace.saved, SamplerPosition()


def _inner_sampler(sampler: Any) -> Any:
    inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
    return next((layer for layer in inner if layer is not None), None)


def _load(owner: Any, state: Any) -> None:
    if state is None:
        return
    if not hasattr(owner, "load_state_dict"):
        raise ValueError(f"there is a state of the sampler's, and {type(owner).__name__} has no load_state_dict()")
    owner.load_state_dict(state)
