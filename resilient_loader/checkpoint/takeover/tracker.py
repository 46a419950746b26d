"""Begin an epoch at a position that is given from outside."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from resilient_loader.checkpoint.records import EpochPosition, FirstBatch
from resilient_loader.checkpoint.rng_registry import GLOBAL, RngStates, epochs_in
from resilient_loader.checkpoint.sampler_replay import SamplerPosition, SamplerReplay
from resilient_loader.checkpoint.tracker import EpochTracker
from resilient_loader.compat import torch_internals
from resilient_loader.iterators.base import BaseIterator
from resilient_loader.iterators.context import EpochStart, IteratorContext
from resilient_loader.iterators.factory import make_iterator
from resilient_loader.reporting import log
from resilient_loader.transport.worker_state import WorkerState


class Takeover(NamedTuple):
    """Where the next `iter()` goes on. Whatever is left out is as in a new epoch."""

    source: Mapping[str, Any]  # the state that it was read from
    sampler: bytes | None = None  # what `SamplerReplay.open` starts from
    rngs: RngStates | None = None  # the generator states that gave the order, if they are known
    skipped_items: int = 0  # of the sampler's, from that start
    workers: tuple[WorkerState, ...] = ()
    next_worker: int = 0
    base_seed: int | None = None
    epoch: int = 0
    dropped_batches: float = 0  # These are fetched and dropped next. If it is all, another epoch follows them.
    before_open: Callable[[DataLoader[Any], Takeover], Takeover] | None = None  # It is called as the epoch begins.
    first_batch: FirstBatch | None = None


def take_over(
    takeover: Takeover,
    loader: DataLoader[Any],
    sampler_replay: SamplerReplay,
    context: IteratorContext,
) -> tuple[EpochTracker, BaseIterator]:
    """An iterator that stands at the position, and its tracker."""
    if takeover.before_open is not None:
        takeover = takeover.before_open(loader, takeover)
    tracker = _TakeoverTracker(loader, sampler_replay, takeover, getattr(loader, "snapshot_every_n_steps", 1) or 1)
    iterator, dropped = make_iterator(loader, context._replace(tracker=tracker)), 0
    while dropped < takeover.dropped_batches and next(iterator, iterator) is not iterator:
        dropped += 1
    if takeover.dropped_batches == math.inf:
        torch_internals.begin_persistent_epoch(iterator, loader)
    elif dropped < takeover.dropped_batches:
        raise ValueError("the state is further into its epoch than this dataset goes")
    return tracker, iterator


class _TakeoverTracker(EpochTracker):
    """Its first epoch begins at the `Takeover`. The sampler is opened after the base seed is drawn, as in torch."""

    def __init__(
        self, loader: DataLoader[Any], sampler_replay: SamplerReplay, takeover: Takeover, snapshot_every: int
    ) -> None:
        super().__init__(loader, sampler_replay, None, False, snapshot_every, takeover.first_batch)
        self._takeover: Takeover | None = takeover
        self._seeds_from_global = loader.generator is None
        self._tracked_sampler.defer_open()

    def begin(self, start: EpochStart) -> EpochStart:
        takeover, self._takeover = self._takeover, None
        if takeover is None:
            return super().begin(start)
        place = SamplerPosition()
        if not self._is_stream:
            place, items = self._open_sampler(takeover)
            self._tracked_sampler.resume_with(items, ())
            if place.taken and takeover.sampler is None and takeover.rngs is None:
                self._check_order_is_known(has_same_seed=start.base_seed == takeover.base_seed)
        base_seed = start.base_seed if takeover.base_seed is None else takeover.base_seed
        workers = takeover.workers or tuple(start.states)
        self.history.append(EpochPosition(takeover.epoch, base_seed, workers, takeover.next_worker, place.taken, place))
        return EpochStart(base_seed, list(workers), takeover.epoch, takeover.next_worker)

    def _open_sampler(self, takeover: Takeover) -> tuple[SamplerPosition, Iterator[tuple[SamplerPosition, Any]]]:
        replay, given = self.sampler_replay, takeover.rngs or {}
        own_globals = {name: state for name, state in replay.rngs.read().items() if name in GLOBAL and name in given}
        replay.rngs.set(given)
        items, place = replay.open(takeover.sampler), SamplerPosition()
        for place, _ in itertools.islice(items, takeover.skipped_items):
            replay.forget_rng_entries(place.taken)
        if place.taken < takeover.skipped_items:
            raise ValueError(
                f"the state is {takeover.skipped_items} batches into its epoch, and this sampler has fewer"
            )
        # By this item, a checkpoint that is taken at once can tell the order from a new epoch's.
        first = list(itertools.islice(items, 1))
        replay.rngs.set(own_globals)
        return place, itertools.chain(first, items)

    def _check_order_is_known(self, *, has_same_seed: bool) -> None:
        """The sampler has no state, so its order is the saved epoch's only if its generators stand where they stood."""
        trace = self.sampler_replay.trace
        at_iter = trace.at_iter.keys() - epochs_in(trace.at_iter).keys()
        later = {name for entry in trace.rng_entries for name in entry.rng_states.keys() - epochs_in(entry.rng_states)}
        used = at_iter | later
        # The base seed was drawn just before the order. If it has come again, its generator stands where it stood.
        seeding = {"torch"} if self._seeds_from_global else used.difference(GLOBAL)
        if not used or (has_same_seed and not at_iter and used == seeding):
            return
        if shared := sorted(used.intersection(GLOBAL)):
            raise ValueError(
                f"torchdata's state cannot be taken over: it lacks the sampler's order, which came from the global "
                f"generator of {shared[0]}. Load a state from an epoch's end, or begin the epoch anew without one"
            )
        log(
            "torchdata's state lacks the sampler's generator. As with torchdata, the rest of this epoch is right only "
            "if that generator stands where it stood when the epoch began"
        )
