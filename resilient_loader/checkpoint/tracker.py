"""Follow one iterator's position, and start it from a checkpoint's."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from resilient_loader import random_state
from resilient_loader.checkpoint.records import Checkpoint, EpochPosition
from resilient_loader.checkpoint.rng_registry import GLOBAL, RngStates, epochs_in
from resilient_loader.checkpoint.sampler_replay import SamplerPosition, SamplerReplay
from resilient_loader.iterators.context import EpochStart
from resilient_loader.reporting import log
from resilient_loader.transport.messages import WorkerState

_HISTORY = 3  # a framework may have taken two batches more than it has trained on
_SEED_STEP = 0x9E3779B97F4A7C15  # odd, and far from any small number: a worker's seed is the base plus its id


class TrackedSampler:
    """The sampler as the iterator sees it. It knows which of the items that it gave are still undelivered."""

    def __init__(self, sampler_replay: SamplerReplay) -> None:
        self._sampler_replay = sampler_replay
        self._held = False
        self._resumed: Iterator[tuple[SamplerPosition, Any]] = iter(())
        self._skipped: tuple[int, ...] = ()
        self._places: dict[int, int] = {}  # each undelivered item's place in the sampler's order, by ordinal
        self._positions: dict[int, SamplerPosition] = {}  # by place

    def __len__(self) -> int:
        return len(self._sampler_replay.sampler)

    def __iter__(self) -> Iterator[Any]:
        self._places, self._positions = {}, {}
        return self._note_each(None if self._held else self._sampler_replay.open())

    def hold(self) -> None:
        """Leave the sampler alone in `iter()`, which a new iterator calls once or twice."""
        self._held = True

    def release(self) -> None:
        self._held = False

    def go_on_with(self, items: Iterator[tuple[SamplerPosition, Any]], skipped: tuple[int, ...]) -> None:
        self._resumed, self._skipped = items, skipped

    def deliver(self, ordinal: int, last: EpochPosition) -> tuple[SamplerPosition, tuple[int, ...]]:
        """The place up to which everything is now delivered, and the later places that are."""
        place, beyond = last.place, {*last.beyond, self._places.pop(ordinal)}
        while place.taken + 1 in beyond and place.taken + 1 in self._positions:
            place = self._positions.pop(place.taken + 1)
            beyond.remove(place.taken)
        self._sampler_replay.forget_rng_entries(place.taken)
        return place, tuple(sorted(beyond))

    def _note_each(self, items: Iterator[tuple[SamplerPosition, Any]] | None) -> Iterator[Any]:
        skipped, ordinals = self._skipped if items is None else (), itertools.count()
        self.release()
        for place, item in items or self._resumed:
            self._positions[place.taken] = place
            if place.taken not in skipped:
                self._places[next(ordinals)] = place.taken
                yield item


class EpochTracker:
    """`resume` is applied to the first epoch, once the caller has set the dice.

    From another rank it gives only the position: the generators in it would make every rank draw the same numbers.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        sampler_replay: SamplerReplay,
        resume: Checkpoint | None,
        own: bool,
        snapshot_every: int,
    ) -> None:
        self.sampler_replay, self.snapshot_every = sampler_replay, snapshot_every
        self.history: deque[EpochPosition] = deque(maxlen=_HISTORY)
        self._num_workers = loader.num_workers
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._indices = TrackedSampler(sampler_replay)
        self.sampler: Any = sampler_replay.sampler if self._is_stream else self._indices
        self._resume, self._own = resume, own
        self._same_workers = resume is not None and own and resume.num_workers == loader.num_workers
        self._workers_live_on = self._same_workers and loader.persistent_workers
        self._before_seed: RngStates = {}
        self._after_first: RngStates = {}
        if resume is None:
            return
        if own and not self._is_stream:
            self._restore_sampler(resume)
        # The saved run opened its sampler and drew its base seed long ago. torch's iterator is about to do both.
        if resume.position and (self._workers_live_on or not resume.between_epochs):
            self._indices.hold()
        if resume.position and (loader.persistent_workers or not resume.between_epochs):
            self._before_seed = sampler_replay.rngs.read()

    def _restore_sampler(self, resume: Checkpoint) -> None:
        position, trace = resume.position, resume.trace
        if position is not None and not position.finished:
            self._indices.go_on_with(self.sampler_replay.reopen(trace, position.place), position.beyond)
            return
        if position is not None and position.place.saved is not None:
            self.sampler_replay.reopen(
                trace, position.place
            )  # it may learn that a pass is over only by running into the end
        with self.sampler_replay.rngs.preserved():
            self.sampler_replay.rngs.set(epochs_in(resume.rngs))
            self.sampler_replay.load(resume.sampler)

    def begin(self, start: EpochStart) -> EpochStart:
        resume, self._resume = self._resume, None
        position = EpochPosition(start.epoch, start.base_seed, tuple(start.states))
        if resume is not None and resume.position is not None:
            self.sampler_replay.rngs.set(self._before_seed)
            go_on = self._after_epoch if resume.between_epochs else self._in_epoch
            position = go_on(resume, resume.position, position)
        self.history.clear()
        self.history.append(position)
        return EpochStart(position.base_seed, list(position.workers), position.epoch, position.next_worker)

    def _after_epoch(self, resume: Checkpoint, saved: EpochPosition, fresh: EpochPosition) -> EpochPosition:
        self._indices.release()
        if self._workers_live_on:
            return EpochPosition(saved.epoch + 1, saved.base_seed, _for_next_epoch(saved.workers))
        if self._same_workers and not self._num_workers:
            return EpochPosition(saved.epoch + 1, fresh.base_seed, _for_next_epoch(saved.workers))
        return fresh

    def _in_epoch(self, resume: Checkpoint, saved: EpochPosition, fresh: EpochPosition) -> EpochPosition:
        if self._same_workers:
            if resume.ahead:
                self._after_first = self._before_seed
                self.sampler_replay.rngs.set(resume.ahead)
            return saved
        if any(state.saved for state in saved.workers):
            whose = "another num_workers" if self._own else f"rank {resume.rank}"
            log(f"the state is from {whose}, so the position is restored and the dataset's own state_dict() is not")
        with random_state.preserved():  # as on the rank whose state it is, so that ranks which draw alike still do
            place = saved.place if self._own else self._skip_as_far(resume, saved)
        # The draw of the base seed has been undone, so the next epoch may draw the same.
        seed = ((saved if self._own else fresh).base_seed + (saved.batches + 1) * _SEED_STEP) % 2**62
        return fresh._replace(base_seed=seed, batches=saved.batches, place=place, beyond=saved.beyond)

    def _skip_as_far(self, resume: Checkpoint, saved: EpochPosition) -> SamplerPosition:
        """Follow another rank in this sampler's own order."""
        epochs = epochs_in(resume.trace.rng_entries[0].rng_states if resume.trace.rng_entries else resume.rngs)
        self.sampler_replay.rngs.set(epochs)
        items, place = self.sampler_replay.open(), SamplerPosition()
        for place, _ in itertools.islice(items, saved.place.taken):
            self.sampler_replay.forget_rng_entries(place.taken)
        if place.taken < saved.place.taken:
            raise ValueError(f"the state is {saved.place.taken} batches into its epoch, and this sampler has fewer")
        self._indices.go_on_with(items, saved.beyond)
        trace = resume.trace
        drew = any(
            rng_states.keys() - epochs.keys()
            for rng_states in (trace.at_iter, *(entry.rng_states for entry in trace.rng_entries))
        )
        if saved.batches and (drew or saved.beyond or (saved.place.saved and not epochs)):
            log(
                f"the state is rank {resume.rank}'s and does not tell this rank's order, so in the rest of this epoch "
                "some samples may come again and others not at all. Save each rank's state, or use DistributedSampler"
            )
        return place

    def delivered(self, ordinal: int | None, worker: int, state: WorkerState) -> None:
        last = self.history[-1]
        workers = (*last.workers[:worker], state, *last.workers[worker + 1 :])
        next_worker = (worker + 1) % len(workers)
        if ordinal is None:
            self.history[-1] = last._replace(workers=workers, next_worker=next_worker)
            return
        place = (last.place, ()) if self._is_stream else self._indices.deliver(ordinal, last)
        self.history.append(EpochPosition(last.epoch, last.base_seed, workers, next_worker, last.batches + 1, *place))
        if self._after_first:
            self.sampler_replay.rngs.set(self._after_first)
            self._after_first = {}

    def finished(self) -> None:
        self.history[-1] = self.history[-1]._replace(finished=True)

    def rngs_before_next(self, position: EpochPosition) -> RngStates | None:
        """Without workers, the global generators as a stream found them for the batch after `position`."""
        if self._num_workers or position.batches == self.history[-1].batches:
            return None
        rng, progress = position.workers[0].rng, self.history[-1].workers[0].progress
        if rng is None or progress is None:
            return None
        states = [rng, *(rng_jump for batches, _, rng_jump in progress.rng_jumps if batches == position.batches)]
        return {
            name: rng_state
            for state in states
            for name, rng_state in zip(GLOBAL, state, strict=True)
            if rng_state is not None
        }


def _for_next_epoch(workers: tuple[WorkerState, ...]) -> tuple[WorkerState, ...]:
    """Only a stream with a state of its own can bring anything but its generators into the next epoch."""
    if any(state.progress and state.progress.counts_epochs and not state.latest for state in workers):
        log("the stream may count its epochs, and without state_dict() and load_state_dict() it counts from 0 again")
    return tuple(
        state._replace(progress=state.progress._replace(counts_epochs=state.latest is not None))
        if state.progress
        else state
        for state in workers
    )
