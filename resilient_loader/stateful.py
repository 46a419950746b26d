"""A loader that can be saved in mid-epoch."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from resilient_loader.checkpoint import format
from resilient_loader.checkpoint.records import Checkpoint, LoaderSpec
from resilient_loader.checkpoint.rng_registry import GLOBAL, RngStates, epochs_in
from resilient_loader.checkpoint.sampler_replay import SamplerReplay
from resilient_loader.checkpoint.tracker import EpochTracker
from resilient_loader.checkpoint.validation import STREAM, check_compatible, rank_of, spec_of
from resilient_loader.compat import torch_internals
from resilient_loader.fetch.dataset_state import AttributeSnapshot, assign_again
from resilient_loader.integrations.lightning import FitLoop
from resilient_loader.iterators.base import BaseIterator
from resilient_loader.iterators.factory import make_iterator
from resilient_loader.loader import ResilientDataLoader
from resilient_loader.options import check_number
from resilient_loader.reporting import log

T_co = TypeVar("T_co", covariant=True)

_NOT_PICKLED = ("_tracker", "_spec", "_attributes_at_load")

# Loaders that hold a state, until one of them has restored the global generators: a second time would rewind them.
_may_restore_globals: weakref.WeakSet[object] = weakref.WeakSet()


class StatefulDataLoader(ResilientDataLoader[T_co]):
    """`ResilientDataLoader` with `state_dict()` and `load_state_dict()`. It replaces the import of torchdata's class.

    Args:
        snapshot_every_n_steps: A stream's own `state_dict` is called after this many of a worker's batches. The
            loader's state is exact at every step all the same: a resumed stream replays the batches in between.
    """

    _tracker: EpochTracker | None = None  # of the latest iterator
    _spec: LoaderSpec | None = None  # a stream's is measured once an epoch: its `__len__` may read all of it
    _loaded: Checkpoint | None = None  # until the next `iter()`
    _rngs_at_load: Mapping[str, Any] = {}  # the generators that a resume may restore, as the load found them
    _attributes_at_load = AttributeSnapshot([])

    def __init__(self, *args: Any, snapshot_every_n_steps: int | None = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if snapshot_every_n_steps is not None:
            check_number("snapshot_every_n_steps", snapshot_every_n_steps, least=0, whole=True)
        self.snapshot_every_n_steps = snapshot_every_n_steps

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_dice_at_load" in state:  # its name in release 0.1.0
            self._rngs_at_load = vars(self).pop("_dice_at_load")

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the latest iterator handed out."""
        return format.encode(self._loaded or self._checkpoint())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on from a saved position. Raises ValueError if the state does not fit."""
        if isinstance(state_dict, Mapping) and not state_dict:
            return
        sampler_replay = self._sampler_replay()
        checkpoint = format.decode(state_dict, rank_of(sampler_replay))
        check_compatible(checkpoint, self, sampler_replay)
        torch_internals.forget_persistent_iterator(self)
        _may_restore_globals.add(self)
        self._loaded, now = checkpoint, sampler_replay.rngs.read()
        # Where only rank 0 has a state, restoring its generators would part ranks that must draw the same numbers.
        shared = (fit_loop := FitLoop.calling(self)) is not None and fit_loop.has_many_ranks
        self._rngs_at_load = {name: rng_state for name, rng_state in now.items() if not (shared and name in GLOBAL)}
        self._attributes_at_load = AttributeSnapshot(
            [*sampler_replay.layers, self.dataset] if checkpoint.between_epochs else []
        )

    def __iter__(self) -> Any:
        self._spec = None
        fit_loop = FitLoop.calling(self)
        if fit_loop is None or not fit_loop.is_resuming:
            return super().__iter__()
        if self._loaded is None and (state := fit_loop.unloaded_state()):
            self._load_for_next_epoch(state, fit_loop)
        if self._loaded is not None and not self._loaded.between_epochs:
            return super().__iter__()
        return iter(()) if fit_loop.reenters_finished_epoch else _Deferred(self, super().__iter__)

    def _load_for_next_epoch(self, state: Mapping[str, Any], fit_loop: FitLoop) -> None:
        """Lightning lets a job change its data between epochs, so nothing here may stop it."""
        try:
            checkpoint = format.decode(state, 0)
            if checkpoint.position and not (fit_loop.has_many_ranks and checkpoint.spec.kind == STREAM):
                position = checkpoint.position._replace(finished=True)  # also if the epoch was stopped early
                self.load_state_dict(format.encode(checkpoint._replace(position=position)))
        except ValueError as error:
            log(f"this epoch starts without the loader's state from the checkpoint: {error}")

    def _get_iterator(self) -> BaseIterator:
        resume, sampler_replay = self._loaded, self._sampler_replay()
        own = resume is not None and resume.rank == rank_of(sampler_replay)
        if resume is not None and own:
            sampler_replay.rngs.set(self._rngs_to_restore(resume, sampler_replay.rngs.read()))
        # What the script has set since the load, as with `set_epoch`, is newer than the last epoch's state.
        set_since_load = list(self._attributes_at_load.changes())
        tracker = EpochTracker(self, sampler_replay, resume, own, self.snapshot_every_n_steps or 1)
        assign_again(set_since_load)
        iterator = make_iterator(self, self._iterator_context()._replace(tracker=tracker))
        assign_again(change for change in set_since_load if change[0] is getattr(self.dataset, "__dict__", None))
        self._tracker, self._loaded, self._attributes_at_load = tracker, None, AttributeSnapshot([])
        return iterator

    def _rngs_to_restore(self, resume: Checkpoint, now: RngStates) -> RngStates:
        """All that were saved, except those that the script has taken charge of."""
        rng_states = dict(resume.rngs)
        augments_here = self.num_workers == 0 and not resume.between_epochs and self in _may_restore_globals
        for name in GLOBAL:
            at_load = self._rngs_at_load.get(name)
            if at_load is None or (now[name] != at_load and not augments_here):
                rng_states.pop(name, None)
        if rng_states.keys() >= set(GLOBAL):
            _may_restore_globals.clear()
        if resume.between_epochs:
            for name in rng_states.keys() - epochs_in(rng_states).keys():
                if now.get(name) != self._rngs_at_load.get(name):  # seeded for this epoch, or used by another loader
                    del rng_states[name]
            for name, epoch in epochs_in(resume.rngs).items():
                counts_by_itself = epoch != resume.trace.at_iter.get(name, epoch)
                if now.get(name) != 0 or not counts_by_itself:
                    del rng_states[name]
        return rng_states

    def _checkpoint(self) -> Checkpoint:
        tracker = self._tracker
        sampler_replay = tracker.sampler_replay if tracker else self._sampler_replay()
        if self._spec is None or self._spec.kind != STREAM:
            self._spec = spec_of(self, sampler_replay)
        head = rank_of(sampler_replay), int(self.num_workers), self._spec, sampler_replay.rngs.read()
        if tracker is None:
            return Checkpoint(*head, sampler_replay.trace, sampler_replay.save())
        fit_loop = FitLoop.calling(self)
        position = tracker.history[-1] if fit_loop is None else fit_loop.position_in(tracker.history)
        if not position.finished:
            position = position._replace(place=sampler_replay.with_current_state(position.place))
            return Checkpoint(*head, sampler_replay.trace, None, position, tracker.rngs_before_next(position))
        if self.num_workers and not self.persistent_workers:
            position = position._replace(workers=())  # the next epoch has new ones
        return Checkpoint(*head, sampler_replay.trace, sampler_replay.save(), position)

    def _sampler_replay(self) -> SamplerReplay:
        return SamplerReplay(torch_internals.index_sampler(self), self.dataset, self.generator)


def _spell_out_signature() -> None:
    """Lightning rebuilds a loader from its signature, and would drop the options that hide in `**kwargs`."""
    inherited = inspect.signature(ResilientDataLoader.__init__)
    own = inspect.signature(StatefulDataLoader.__init__).parameters["snapshot_every_n_steps"]
    signature = inherited.replace(parameters=[*inherited.parameters.values(), own])
    StatefulDataLoader.__init__.__signature__ = signature  # type: ignore[attr-defined]


_spell_out_signature()


class _Deferred:
    """Opens the sampler only for the first batch, when Lightning has called `set_epoch`."""

    def __init__(self, loader: object, start: Callable[[], Iterator[Any]]) -> None:
        self._loader = loader
        self._start = start
        self._iterator: Iterator[Any] | None = None

    def __iter__(self) -> _Deferred:
        return self

    def __next__(self) -> Any:
        if (fit_loop := FitLoop.calling(self._loader)) is not None and fit_loop.function == "advance":
            fit_loop.count_epoch_as_started()
        if self._iterator is None:
            self._iterator = self._start()
        return next(self._iterator)
