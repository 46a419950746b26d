"""A loader that can be saved in mid-epoch."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

from resilient_loader.checkpoint import format, main_process, peers, resharding
from resilient_loader.checkpoint.records import Checkpoint, FirstBatch, LoaderSpec
from resilient_loader.checkpoint.resume_policy import STREAM, check_compatible, rank_of, spec_of
from resilient_loader.checkpoint.rng_registry import GLOBAL, RngStates, epochs_in
from resilient_loader.checkpoint.sampler_replay import SamplerReplay
from resilient_loader.checkpoint.takeover import torchdata
from resilient_loader.checkpoint.takeover.tracker import Takeover, take_over
from resilient_loader.checkpoint.tracker import EpochTracker
from resilient_loader.compat import torch_internals
from resilient_loader.integrations import accelerate, distributed_checkpoint, lightning
from resilient_loader.iterators.base import BaseIterator
from resilient_loader.iterators.factory import make_iterator
from resilient_loader.loader import ResilientDataLoader
from resilient_loader.options import check_number
from resilient_loader.recovery.dataset_state import raise_if_incomplete
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.snapshot import Snapshot, redo
from resilient_loader.reporting import log

T_co = TypeVar("T_co", covariant=True)

_NOT_PICKLED = ("_tracker", "_spec", "_attributes_at_load", "_prepared")

# The loaders that have loaded a state. The set is emptied once one of them has restored the global generators,
# because a second restore would undo the draws made since the first.
_may_restore_globals: weakref.WeakSet[object] = weakref.WeakSet()


@accelerate.keeps_state_when_prepared
@lightning.with_full_signature
class StatefulDataLoader(ResilientDataLoader[T_co]):
    """`ResilientDataLoader` with `state_dict()` and `load_state_dict()`. It replaces the import of torchdata's class.

    Args:
        snapshot_every_n_steps: A stream's own `state_dict` is called after this many of a worker's batches. The
            loader's state is exact at every step all the same: a resumed stream replays the batches in between.
    """

    snapshot_every_n_steps: int | None = 1
    _tracker: EpochTracker | None = None  # It follows the latest iterator.
    _spec: LoaderSpec | None = None  # Kept for an epoch if the dataset is a stream, whose `__len__` may read it all.
    _loaded: Checkpoint | None = None  # The state that the next `iter()` will resume from.
    _takeover: Takeover | None = None  # The same for a state that no loader of ours has saved on this rank.
    _given_state: Mapping[str, Any] | None = None  # What either was read from.
    _prepared: Any = None  # Accelerate's copy, which holds the state until this loader is iterated itself.
    _rngs_at_load: Mapping[str, Any] = {}  # The generators that a resume may restore, as the load found them.
    _attributes_at_load: Snapshot | None = None
    _has_loaded_attributes = False  # The dataset has its generators and values from `_loaded` already.

    def __init__(self, *args: Any, snapshot_every_n_steps: int | None = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if snapshot_every_n_steps is not None:
            check_number("snapshot_every_n_steps", snapshot_every_n_steps, least=0, whole=True)
        self.snapshot_every_n_steps = snapshot_every_n_steps

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name not in _NOT_PICKLED})
        if "_dice_at_load" in state:  # Pickles of release 0.1.0 have this name.
            self._rngs_at_load = vars(self).pop("_dice_at_load")

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the latest iterator handed out."""
        if self._prepared is not None:
            return dict(self._prepared.state_dict())
        if self._takeover is not None:
            return dict(self._takeover.source)
        checkpoint = self._loaded or self._checkpoint()
        raise_if_incomplete(checkpoint.position.workers if checkpoint.position else ())
        rank = distributed_checkpoint.rank_to_load(checkpoint.rank)
        return format.encode(checkpoint if rank is None else checkpoint._replace(rank=rank))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on from a saved position. Raises ValueError if the state does not fit."""
        if isinstance(state_dict, Mapping) and not state_dict:
            return
        if self._prepared is not None:
            self._prepared.load_state_dict(state_dict)
            return
        if torchdata.is_torchdatas(state_dict):
            self._set_takeover(peers.with_first_batch(torchdata.read(state_dict, self), self, self._sampler_replay()))
            return
        sampler_replay = self._sampler_replay()
        shared = lightning.loads_one_state_on_all_ranks(self)
        checkpoint = self._adapt(state_dict, sampler_replay, shared)
        self._set_takeover(None)
        self._given_state = state_dict
        _may_restore_globals.add(self)
        self._loaded, now = checkpoint, sampler_replay.rngs.read()
        # Rank 0's global generators are not restored from a shared state: ranks that drew alike would then differ.
        self._rngs_at_load = {name: rng_state for name, rng_state in now.items() if not (shared and name in GLOBAL)}
        self._has_loaded_attributes = checkpoint.rank == rank_of(sampler_replay) and main_process.load_at_once(
            self, self._iterator_context(), checkpoint
        )
        self._attributes_at_load = Snapshot(
            Places.attributes_of([*sampler_replay.layers, self.dataset] if checkpoint.between_epochs else [])
        )

    def _adapt(self, state_dict: Mapping[str, Any], sampler_replay: SamplerReplay, shared: bool) -> Checkpoint:
        """The checkpoint as this loader, on this rank, will use it."""
        checkpoint, spec = format.decode(state_dict, rank_of(sampler_replay)), spec_of(self, sampler_replay)
        if resharding.is_needed(checkpoint, spec, sampler_replay):
            checkpoint = format.decode(state_dict, 0)  # Of merged states, all ranks must go by the same one.
        check_compatible(checkpoint, self, spec, sampler_replay)
        if not resharding.is_needed(checkpoint, spec, sampler_replay):
            return peers.assign_rank(
                checkpoint, self, sampler_replay, self._first_batch(sampler_replay), sent_to_all=shared
            )
        checkpoint, batches_left, message = resharding.reshard(checkpoint, self, spec, sampler_replay)
        lightning.recount_epoch(self, batches_left)
        log(message)
        return checkpoint

    def _set_takeover(self, takeover: Takeover | None) -> None:
        """This also drops a state that was loaded before."""
        torch_internals.forget_persistent_iterator(self)
        self._takeover, self._loaded, self._attributes_at_load = takeover, None, None
        self._given_state = takeover and takeover.source

    def _allow_restoring_globals(self) -> None:
        """For a caller that undoes the restore itself, so that no draws since another loader's restore are lost."""
        _may_restore_globals.add(self)

    def _hand_over(self, prepared: object) -> None:
        """Follow the copy that Accelerate is building, and give it a state that was loaded before."""
        if self._given_state is not None:
            accelerate.defer_load(prepared, self._given_state)
        self._prepared = prepared

    def __iter__(self) -> Any:
        self._spec = self._prepared = self._given_state = None
        return lightning.iterate(self, super().__iter__)

    def _get_iterator(self) -> BaseIterator:
        resume, sampler_replay = self._loaded, self._sampler_replay()
        if self._takeover is not None:
            self._tracker, iterator = take_over(self._takeover, self, sampler_replay, self._iterator_context())
            self._takeover = None
            return iterator
        if resume is not None and self._has_loaded_attributes:
            resume = main_process.as_loaded(self, self._iterator_context(), resume)
        same_rank = resume is not None and resume.rank == rank_of(sampler_replay)
        if resume is not None and same_rank:
            sampler_replay.rngs.set(self._rngs_to_restore(resume, sampler_replay.rngs.read()))
        # What the script has set since the load, as with `set_epoch`, is newer than the last epoch's state.
        set_since_load = self._attributes_at_load.changes() if self._attributes_at_load else []
        first_batch = self._first_batch(sampler_replay)
        tracker = EpochTracker(self, sampler_replay, resume, same_rank, self.snapshot_every_n_steps or 1, first_batch)
        redo(set_since_load)
        iterator = make_iterator(self, self._iterator_context()._replace(tracker=tracker))
        redo(change for change in set_since_load if change.place.address == id(self.dataset))
        self._tracker, self._loaded, self._attributes_at_load = tracker, None, None
        return iterator

    def _first_batch(self, sampler_replay: SamplerReplay) -> FirstBatch | None:
        """The record of the first batch lasts for the whole job. It is begun if nothing has been read yet."""
        if self._loaded is not None and self._loaded.position is not None:
            return self._loaded.first_batch
        return self._tracker.first_batch if self._tracker else peers.expect_first_batch(self, sampler_replay)

    def _rngs_to_restore(self, resume: Checkpoint, now: RngStates) -> RngStates:
        """The generator states to restore. One that the script has seeded or used since the load is left alone."""
        rng_states = dict(resume.rngs)
        # In mid-epoch without workers, the dataset's remaining draws come from the global generators of this process.
        needs_globals = self.num_workers == 0 and not resume.between_epochs and self in _may_restore_globals
        for name in GLOBAL:
            at_load = self._rngs_at_load.get(name)
            if at_load is None or (now[name] != at_load and not needs_globals):
                rng_states.pop(name, None)
        if rng_states.keys() >= set(GLOBAL):
            _may_restore_globals.clear()
        if resume.between_epochs:
            for name in rng_states.keys() - epochs_in(rng_states).keys():
                if now.get(name) != self._rngs_at_load.get(name):  # It was seeded, or another loader used it.
                    del rng_states[name]
            # An epoch counter is restored only if the sampler advances it itself and the script has not set it.
            for name, epoch in epochs_in(resume.rngs).items():
                advances_itself = epoch != resume.trace.at_iter.get(name, epoch)
                if now.get(name) != 0 or not advances_itself:
                    del rng_states[name]
        return rng_states

    def _checkpoint(self) -> Checkpoint:
        tracker = self._tracker
        sampler_replay = tracker.sampler_replay if tracker else self._sampler_replay()
        if self._spec is None or self._spec.kind != STREAM:
            self._spec = spec_of(self, sampler_replay)
        head = rank_of(sampler_replay), int(self.num_workers), self._spec, sampler_replay.rngs.read()
        if tracker is None:
            return Checkpoint(*head, sampler_replay.trace, sampler_replay.save(), shard=sampler_replay.shard)
        tail = sampler_replay.shard, tracker.first_batch
        position = lightning.position_to_save(self, tracker)
        if position is tracker.history[-1]:
            position = main_process.with_current_values(self, self._iterator_context(), position)
        if not position.finished:
            position = position._replace(sampler_position=sampler_replay.with_current_state(position.sampler_position))
            return Checkpoint(*head, sampler_replay.trace, None, position, tracker.rngs_before_next(position), *tail)
        if self.num_workers and not self.persistent_workers:
            position = position._replace(workers=())  # The next epoch starts new workers.
        return Checkpoint(*head, sampler_replay.trace, sampler_replay.save(), position, None, *tail)

    def _sampler_replay(self) -> SamplerReplay:
        return SamplerReplay(torch_internals.index_sampler(self), self.dataset, self.generator)
