"""Track how far one iterator has come, and decide what a checkpoint restores when an epoch begins."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from resilient_loader import random_state
from resilient_loader.checkpoint import own_state
from resilient_loader.checkpoint.epoch_numbers import numbers_of
from resilient_loader.checkpoint.records import Checkpoint, Earlier, EpochPosition, FirstBatch
from resilient_loader.checkpoint.rng_registry import RngStates, changed, epochs_in, global_states
from resilient_loader.checkpoint.sampler_replay import SamplerPosition, SamplerReplay
from resilient_loader.iterators.context import EpochStart
from resilient_loader.random_state import GlobalRngState
from resilient_loader.reporting import log
from resilient_loader.transport.worker_state import WorkerState

_HISTORY = 3  # a framework may have taken two batches more than it has trained on
_SEED_STEP = 0x9E3779B97F4A7C15  # odd, and far from any small number: a worker's seed is the base plus its id


class TrackedSampler:
    """The sampler as the iterator sees it. It knows which of the items that it gave are still undelivered."""

    def __init__(self, sampler_replay: SamplerReplay) -> None:
        self._sampler_replay = sampler_replay
        self._open_deferred = False
        self._resumed: Iterator[tuple[SamplerPosition, Any]] = iter(())
        self._skipped: tuple[int, ...] = ()
        self._taken_by_ordinal: dict[int, int] = {}  # each undelivered item's number in the sampler's order
        self._positions: dict[int, SamplerPosition] = {}  # by that number

    def __len__(self) -> int:
        return len(self._sampler_replay.sampler)

    def __iter__(self) -> Iterator[Any]:
        self._taken_by_ordinal, self._positions = {}, {}
        return self._track(None if self._open_deferred else self._sampler_replay.open())

    def defer_open(self) -> None:
        """Make `iter()` give the resumed items and not open the sampler. A new iterator calls it once or twice."""
        self._open_deferred = True

    def allow_open(self) -> None:
        self._open_deferred = False

    def resume_with(self, items: Iterator[tuple[SamplerPosition, Any]], skipped: tuple[int, ...]) -> None:
        self._resumed, self._skipped = items, skipped

    def deliver(self, ordinal: int, last: EpochPosition) -> tuple[SamplerPosition, tuple[int, ...]]:
        """Returns the position up to which every item is now delivered, and the later items that are delivered too."""
        place, beyond = last.sampler_position, {*last.delivered_out_of_order, self._taken_by_ordinal.pop(ordinal)}
        while place.taken + 1 in beyond and place.taken + 1 in self._positions:
            place = self._positions.pop(place.taken + 1)
            beyond.remove(place.taken)
        self._sampler_replay.forget_rng_entries(place.taken)
        return place, tuple(sorted(beyond))

    def _track(self, items: Iterator[tuple[SamplerPosition, Any]] | None) -> Iterator[Any]:
        skipped, ordinals = self._skipped if items is None else (), itertools.count()
        self.allow_open()
        for place, item in items or self._resumed:
            self._positions[place.taken] = place
            if place.taken not in skipped:
                self._taken_by_ordinal[next(ordinals)] = place.taken
                yield item


class EpochTracker:
    """Keeps an iterator's latest positions for `state_dict`, and starts its first epoch from the checkpoint `resume`.

    It lives in the main process. The iterator calls `begin`, `delivered` and `finished` on the thread that iterates.
    The caller restores the generator states before it makes the tracker.

    `same_rank` says that this rank saved the checkpoint. Another rank's gives only the position, because its
    generator states would make every rank draw the same numbers.
    """

    verifies = True

    def __init__(
        self,
        loader: DataLoader[Any],
        sampler_replay: SamplerReplay,
        resume: Checkpoint | None,
        same_rank: bool,
        snapshot_every: int,
        first_batch: FirstBatch | None = None,
    ) -> None:
        self.first_batch, self._dataset, self.earlier = first_batch, loader.dataset, Earlier()
        self.epoch_numbers: dict[str, int] = {}
        self.reader = threading.get_ident()  # the thread that has taken the latest batch
        self.on_empty_resume: Callable[[], object] | None = None  # for a stream, whose end is not known before
        self.is_superseded = False  # A state has been loaded since, which this iterator would pass over in silence.
        self._rngs_before_batch: GlobalRngState | None = None
        self._rngs_after_batch: GlobalRngState | None = None
        self.sampler_replay, self.snapshot_every = sampler_replay, snapshot_every
        self.history: deque[EpochPosition] = deque(maxlen=_HISTORY)
        self._num_workers = loader.num_workers
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._tracked_sampler = TrackedSampler(sampler_replay)
        self.sampler: Any = sampler_replay.sampler if self._is_stream else self._tracked_sampler
        self._resume, self._same_rank = resume, same_rank
        self._same_workers = resume is not None and same_rank and resume.num_workers == loader.num_workers
        self._continues_workers = self._same_workers and loader.persistent_workers
        self._rngs_before_seed: RngStates = {}
        self._rngs_after_first_batch: RngStates = {}
        self._rngs_for_prefetcher: RngStates = {}
        self._rngs_after_prefetcher: RngStates = {}
        if resume is None:
            return
        if same_rank and not self._is_stream:
            self._restore_sampler(resume)
        # The saved run opened its sampler and drew its base seed long ago. torch's iterator is about to do both.
        if resume.position and (self._continues_workers or not resume.between_epochs):
            self._tracked_sampler.defer_open()
        if resume.position and (loader.persistent_workers or not resume.between_epochs):
            self._rngs_before_seed = sampler_replay.rngs.read()

    def _restore_sampler(self, resume: Checkpoint) -> None:
        position, trace = resume.position, resume.trace
        if position is not None and not position.finished:
            self._tracked_sampler.resume_with(
                self.sampler_replay.reopen(trace, position.sampler_position), position.delivered_out_of_order
            )
            return
        if position is not None and position.sampler_position.saved is not None:
            # A sampler may learn that its pass is over only by running into the end.
            self.sampler_replay.reopen(trace, position.sampler_position)
        with self.sampler_replay.rngs.preserved():
            self.sampler_replay.rngs.set(epochs_in(resume.rngs))
            self.sampler_replay.load(resume.sampler)

    def begin(self, start: EpochStart) -> EpochStart:
        """Returns where the epoch really starts: at `start`, unless there is a checkpoint to resume."""
        resume, self._resume = self._resume, None
        position = EpochPosition(start.epoch, start.base_seed, tuple(start.states))
        if resume is not None and resume.position is not None:
            self.sampler_replay.rngs.set(self._rngs_before_seed)
            resume_from = self._resume_between_epochs if resume.between_epochs else self._resume_mid_epoch
            position = resume_from(resume, resume.position, position)
        self.earlier = self.earlier.after(self.history[-1] if self.history else None)
        self.epoch_numbers = numbers_of(self._dataset, self.sampler_replay)
        self.history.clear()
        self.history.append(position)
        return EpochStart(
            position.base_seed, list(position.workers), position.epoch, position.next_worker, position.batches
        )

    def _resume_between_epochs(self, resume: Checkpoint, saved: EpochPosition, fresh: EpochPosition) -> EpochPosition:
        self._tracked_sampler.allow_open()
        if self._continues_workers:
            return EpochPosition(saved.epoch + 1, saved.base_seed, saved.workers)
        if self._same_workers and not self._num_workers:
            return EpochPosition(saved.epoch + 1, fresh.base_seed, saved.workers)
        return fresh if self._same_workers else self._with_other_workers(fresh, saved, fresh.base_seed)

    def _with_other_workers(self, fresh: EpochPosition, saved: EpochPosition, seed: int) -> EpochPosition:
        if self._same_rank and not self._is_stream and len(saved.workers) == len(fresh.workers) == 1:
            first = saved.workers[0]._replace(rng=random_state.seeded(seed))  # From one process to another.
        else:
            first = own_state.checked_start(saved.workers, seed) if self.verifies else WorkerState()
        return fresh._replace(base_seed=seed, workers=(first, *fresh.workers[1:]))

    def _resume_mid_epoch(self, resume: Checkpoint, saved: EpochPosition, fresh: EpochPosition) -> EpochPosition:
        if self._same_workers:
            self._rngs_for_prefetcher = resume.rngs_for_prefetcher or {}
            if resume.rngs_before_prefetch:
                self._rngs_after_first_batch = self._rngs_before_seed
                self.sampler_replay.rngs.set(resume.rngs_before_prefetch)
            return saved
        # The generators do not move on the rank that saved the state, and ranks that draw alike must still do so.
        with random_state.preserved():
            place = saved.sampler_position if self._same_rank else self._skip_like_other_rank(resume, saved)
        # New workers need a seed that neither the saved epoch nor the next one uses. Drawing the base seed has been
        # undone, so the next epoch may draw `fresh.base_seed` again.
        base_seed = saved.base_seed if self._same_rank else fresh.base_seed
        used = resume.trace.remainder.used if resume.trace.remainder else 0
        seed = (base_seed + (used + saved.batches + 1) * _SEED_STEP) % 2**62
        return self._with_other_workers(fresh, saved, seed)._replace(
            batches=saved.batches,
            sampler_position=place,
            delivered_out_of_order=saved.delivered_out_of_order,
        )

    def _skip_like_other_rank(self, resume: Checkpoint, saved: EpochPosition) -> SamplerPosition:
        """Skip as many items of this rank's own order as the rank that saved the checkpoint had delivered."""
        epochs = epochs_in(resume.trace.rng_entries[0].rng_states if resume.trace.rng_entries else resume.rngs)
        self.sampler_replay.rngs.set(epochs)
        items, place = self.sampler_replay.open(remainder=resume.trace.remainder), SamplerPosition()
        for place, _ in itertools.islice(items, saved.sampler_position.taken):
            self.sampler_replay.forget_rng_entries(place.taken)
        if place.taken < saved.sampler_position.taken:
            raise ValueError(
                f"the state is {saved.sampler_position.taken} batches into its epoch, and this sampler has fewer"
            )
        self._tracked_sampler.resume_with(items, saved.delivered_out_of_order)
        trace = resume.trace
        used_generator = trace.remainder is None and any(
            rng_states.keys() - epochs.keys()
            for rng_states in (trace.at_iter, *(entry.rng_states for entry in trace.rng_entries))
        )
        order_is_unknown = (
            used_generator or saved.delivered_out_of_order or (saved.sampler_position.saved and not epochs)
        )
        if saved.batches and order_is_unknown:
            log(
                "the state is another rank's and does not tell this rank's order, so in the rest of this epoch "
                "some samples may come again and others not at all. Save each rank's state, or use DistributedSampler"
            )
        return place

    def delivered(
        self, ordinal: int | None, worker: int, state: WorkerState, rngs_before: GlobalRngState | None = None
    ) -> None:
        """Record a batch and its worker's state after it. `ordinal` is None if there was no batch, only a new state."""
        last = self.history[-1]
        workers = (*last.workers[:worker], state, *last.workers[worker + 1 :])
        next_worker = (worker + 1) % len(workers)
        if ordinal is None:
            self.history[-1] = last._replace(workers=workers, next_worker=next_worker)
            return
        if self.is_superseded:
            raise RuntimeError("this iterator is from before load_state_dict(), and knows nothing of that state")
        self.on_empty_resume, self._rngs_before_batch, self.reader = None, rngs_before, threading.get_ident()
        if self.first_batch and self.first_batch.checksum is None and state.progress:
            self.first_batch = self.first_batch._replace(worker=worker, checksum=state.progress.signature)
        place = (last.sampler_position, ()) if self._is_stream else self._tracked_sampler.deliver(ordinal, last)
        self.history.append(EpochPosition(last.epoch, last.base_seed, workers, next_worker, last.batches + 1, *place))
        if self._rngs_after_first_batch:
            self.sampler_replay.rngs.set(self._rngs_after_first_batch)
            self._rngs_after_first_batch = {}
        if self._rngs_for_prefetcher:
            now, earlier, self._rngs_for_prefetcher = self.sampler_replay.rngs.read(), self._rngs_for_prefetcher, {}
            self._rngs_after_prefetcher = {name: now[name] for name in earlier}
            self.sampler_replay.rngs.set(earlier)
        self._rngs_after_batch = random_state.save()

    def end_prefetchers_draws(self) -> None:
        """As a batch is asked for. After a resume, a prefetcher has now made its draws for the first one again."""
        if self._rngs_after_prefetcher:
            self.sampler_replay.rngs.set(self._rngs_after_prefetcher)
            self._rngs_after_prefetcher = {}

    def rngs_for_prefetcher(self) -> RngStates | None:
        """The global generators that have moved since the last read, if that gave a batch, as they were then."""
        if self._rngs_after_batch is None or self.history[-1].finished:
            return None
        return changed(global_states(self._rngs_after_batch), global_states(random_state.save())) or None

    def finished(self) -> None:
        self.history[-1] = self.history[-1]._replace(finished=True)
        warn, self.on_empty_resume = self.on_empty_resume, None
        if warn:
            warn()

    def position_before_last_read(self) -> EpochPosition:
        """That call of `next()` may have found the end."""
        latest = self.history[-1]
        if not latest.finished and len(self.history) < 2:
            raise ValueError("read_ahead is 1, but no batch has been read")
        return latest._replace(finished=False) if latest.finished else self.history[-2]

    def rngs_before_next(self, position: EpochPosition) -> RngStates | None:
        """Without workers, the global generators as the dataset found them for the batch after `position`."""
        if self._num_workers or position.batches == self.history[-1].batches:
            return None
        if not self._is_stream:
            is_next = position.batches + 1 == self.history[-1].batches
            return global_states(self._rngs_before_batch) if is_next and self._rngs_before_batch else None
        rng, progress = position.workers[0].rng, self.history[-1].workers[0].progress
        if rng is None or progress is None:
            return None
        states = [rng, *(rng_jump for batches, _, rng_jump in progress.rng_jumps if batches == position.batches)]
        return {
            name: rng_state
            for state in states
            for name, rng_state in global_states(state).items()
            if rng_state is not None
        }
