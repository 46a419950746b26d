"""Save a loader in mid-epoch, and make its next iterator go on from there."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from resilient_loader.checkpoint import damage, format, main_process, notices, own_state, peers, ranks, resharding
from resilient_loader.checkpoint.epoch_numbers import begins_a_later_epoch, numbers_of
from resilient_loader.checkpoint.records import Checkpoint, Earlier, FirstBatch, LoaderSpec
from resilient_loader.checkpoint.resume_policy import (
    STREAM,
    check_compatible,
    check_own_epochs,
    length_of,
    rank_of,
    spec_of,
)
from resilient_loader.checkpoint.rng_registry import GLOBAL, RngStates, epochs_in
from resilient_loader.checkpoint.sampler_replay import SamplerReplay
from resilient_loader.checkpoint.sampler_values import SamplerValues
from resilient_loader.checkpoint.takeover import torchdata
from resilient_loader.checkpoint.takeover.tracker import Takeover, take_over
from resilient_loader.checkpoint.tracker import EpochTracker
from resilient_loader.compat import torch_internals
from resilient_loader.integrations import accelerate, distributed_checkpoint, lightning
from resilient_loader.iterators.base import BaseIterator
from resilient_loader.iterators.factory import make_iterator
from resilient_loader.options import check_number
from resilient_loader.recovery.dataset_state import raise_if_incomplete
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.snapshot import Snapshot, redo
from resilient_loader.reporting import log

_Loader: Any = Any if TYPE_CHECKING else object  # It has `_iterator_context`, and all that torch's has.

_NOT_PICKLED = (
    "_epoch_tracker",
    "_loader_spec",
    "_attributes_at_load",
    "_prepared_copy",
    "_sampler_values",
    "_subset_checksums",
)

# The loaders that have loaded a state. The set is emptied once one of them has restored the global generators,
# because a second restore would undo the draws made since the first.
_may_restore_globals: weakref.WeakSet[object] = weakref.WeakSet()


class Resumable(_Loader):  # type: ignore[misc]
    """The methods that `StatefulDataLoader` adds, and that `install(stateful=True)` gives to torch's class."""

    snapshot_every_n_steps: int | None = 1
    _epoch_tracker: EpochTracker | None = None  # It follows the latest iterator.
    _loader_spec: LoaderSpec | None = (
        None  # Kept for an epoch if the dataset is a stream, whose `__len__` may read it all.
    )
    _loaded: Checkpoint | None = None  # The state that the next `iter()` will resume from.
    _takeover: Takeover | None = None  # The same for a state that no loader of ours has saved on this rank.
    _given_state: Mapping[str, Any] | None = None  # What either was read from.
    _prepared_copy: Any = None  # Accelerate's copy, which holds the state until this loader is iterated itself.
    _rngs_at_load: Mapping[str, Any] = {}  # The generators that a resume may restore, as the load found them.
    _numbers_at_load: Mapping[str, int] = {}
    _subsets_at_load: Mapping[str, Any] = {}  # Empty unless they are to be checked.
    _attributes_at_load: Snapshot | None = None
    _has_loaded_attributes = False  # The dataset has its generators and values from `_loaded` already.
    _sampler_values: SamplerValues | None = None
    _subset_checksums: Mapping[str, tuple[int, ...]] | None = None  # Their checksums, kept for an epoch.
    _batches_left: int | None = None  # In an epoch that has been dealt out anew.
    _doubt: str | None = None  # Why the loaded state may not be what the script means.
    _has_saved, _compares_ranks = False, True
    _refuses_stale_iterators = False  # A library's own loader may never call `iter()` again.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({name: value for name, value in state.items() if name not in _NOT_PICKLED})
        if "_dice_at_load" in state:  # Pickles of release 0.1.0 have this name.
            self._rngs_at_load = self.__dict__.pop("_dice_at_load")

    def state_dict(self, *, read_ahead: int = 0) -> dict[str, Any]:
        """The position after the last batch that the latest iterator handed out.

        Args:
            read_ahead: 1 behind a prefetcher, which has asked for one batch more than has been trained on.
        """
        check_number("read_ahead", read_ahead, least=0, most=1, whole=True)
        if self._prepared_copy is not None:
            return dict(self._prepared_copy.state_dict())
        if self._takeover is not None:
            return dict(self._takeover.source)
        checkpoint = self._loaded or self._checkpoint(read_ahead)
        rank = distributed_checkpoint.rank_to_load(checkpoint.rank)
        state = self._encode(checkpoint if rank is None else checkpoint._replace(rank=rank))
        return lightning.with_other_ranks(self, state)

    def _encode(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The first time that there is something to judge by, this tells of trouble that a load would meet."""
        position = checkpoint.position
        raise_if_incomplete(position.workers if position else ())
        state = format.encode(checkpoint)
        if not self._has_saved and position and position.batches:
            damage.check_shape(state)
            context, self._has_saved = self._iterator_context(), True
            if checkpoint.spec.kind == STREAM and (notice := notices.stream_notice(position.workers, context.options)):
                context.history.reporter.advise("stream's resume", *notice)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on from a saved position. Raises ValueError if the state does not fit."""
        if isinstance(state_dict, Mapping) and not state_dict:
            return
        damage.check_shape(state_dict)
        if self._prepared_copy is not None:
            self._prepared_copy.load_state_dict(state_dict)
            return
        if torchdata.is_torchdatas(state_dict):
            self._set_takeover(peers.with_first_batch(torchdata.read(state_dict, self), self, self._sampler_replay()))
            return
        sampler_replay = self._sampler_replay()
        shared = lightning.loads_one_state_on_all_ranks(self) and not format.has_all_ranks(state_dict)
        checkpoint, batches_left = self._adapt(state_dict, sampler_replay, shared)
        if checkpoint.between_epochs:  # Now, so that what the script sets next stays.
            self._load_sampler_values(checkpoint, sampler_replay)
        self._set_takeover(None)
        self._batches_left, self._numbers_at_load = batches_left, numbers_of(self.dataset, sampler_replay)
        if self._epoch_tracker is not None:
            self._epoch_tracker.is_superseded = self._refuses_stale_iterators
        self._given_state = state_dict
        _may_restore_globals.add(self)
        self._loaded, now = checkpoint, sampler_replay.rngs.read()
        # Rank 0's global generators are not restored from a shared state: ranks that drew alike would then differ.
        self._rngs_at_load = {name: rng_state for name, rng_state in now.items() if not (shared and name in GLOBAL)}
        self._has_loaded_attributes = checkpoint.rank == rank_of(sampler_replay) and main_process.load_at_once(
            self, self._iterator_context(), checkpoint
        )
        self._attributes_at_load = Snapshot(Places.attributes_of([*sampler_replay.layers, self.dataset]))

    def _adapt(
        self, state_dict: Mapping[str, Any], replay: SamplerReplay, shared: bool
    ) -> tuple[Checkpoint, int | None]:
        """The checkpoint as this loader will use it on this rank, and the batches left if they are dealt out anew."""
        rank, spec, verifies = rank_of(replay), spec_of(self, replay), self._iterator_context().options.verify
        saved = format.decode(state_dict, rank)
        if is_resharded := resharding.is_needed(saved, spec, replay):
            saved = format.decode(state_dict, 0)  # Of merged states, all ranks must go by the same one.
        check_compatible(saved, self, spec, replay)
        if verifies:
            check_own_epochs(saved, self, replay)
        if verifies and self._compares_ranks:
            ranks.compare_steps(saved)
        checks_subsets = verifies and saved.rank == rank and saved.subsets and saved.position
        self._subsets_at_load = own_state.subsets_of(self.dataset, replay) if checks_subsets else {}
        if is_resharded:
            checkpoint, batches_left, message = resharding.reshard(saved, self, spec, replay)
        else:
            checkpoint = peers.assign_rank(saved, self, replay, self._first_batch(replay), sent_to_all=shared)
        is_own = checkpoint.rank == rank
        if verifies and not (is_own and max(saved.num_workers, 1) == max(self.num_workers, 1)):
            why = (
                "another num_workers"
                if is_own
                else "another world size or batch size"
                if is_resharded
                else "another rank"
            )
            own_state.refuse_to_drop(saved, replay, why, keeps_sampler=is_own)
        if not is_resharded:
            return checkpoint, None
        lightning.recount_epoch(self, batches_left)
        log(message)
        return checkpoint._replace(subsets=saved.subsets), None if checkpoint.between_epochs else batches_left

    def _load_sampler_values(self, checkpoint: Checkpoint, replay: SamplerReplay) -> None:
        if checkpoint.rank == rank_of(replay):
            may_fail = () if self._iterator_context().options.verify else (ValueError,)
            with contextlib.suppress(*may_fail):
                own_state.load_sampler_values(checkpoint, replay)

    def _set_takeover(self, takeover: Takeover | None) -> None:
        """This also drops a state that was loaded before."""
        torch_internals.forget_persistent_iterator(self)
        self._takeover, self._loaded, self._attributes_at_load = takeover, None, None
        self._given_state, self._batches_left, self._doubt = takeover and takeover.source, None, None

    def _begin_a_new_epoch(self) -> None:
        """In the place of the rest of the loaded one."""
        self._takeover, self._loaded = None, self._loaded and self._loaded.as_finished()

    def _allow_restoring_globals(self) -> None:
        """For a caller that undoes the restore itself, so that no draws since another loader's restore are lost."""
        _may_restore_globals.add(self)

    def _hand_over(self, prepared: object) -> None:
        """Follow the copy that Accelerate is building, and give it a state that was loaded before."""
        if self._given_state is not None:
            accelerate.defer_load(prepared, self._given_state)
        self._prepared_copy = prepared

    def _begin_loop(self, start: Callable[[], Any]) -> Any:
        """`start` is torch's `__iter__`."""
        self._loader_spec = self._prepared_copy = self._given_state = self._subset_checksums = None
        return lightning.iterate(self, start)

    def _resuming_iterator(self) -> BaseIterator:
        replay, context = self._sampler_replay(), self._iterator_context()
        earlier = (
            self._epoch_tracker.earlier.after(self._epoch_tracker.history[-1]) if self._epoch_tracker else Earlier()
        )
        is_resume, is_mid_epoch = self._takeover is not None or self._loaded is not None, self._takeover is not None
        if self._takeover is not None:
            tracker, iterator = take_over(self._takeover, self, replay, context)
        else:
            tracker, iterator, resume = self._iterator_from(self._loaded, replay)
            if resume is not None:
                is_mid_epoch = not resume.between_epochs
                earlier = resume.earlier if is_mid_epoch else resume.earlier.after(resume.position)
        tracker.earlier = earlier
        if is_resume:
            # A stream's `__len__` may read it all.
            length = None if isinstance(self.dataset, IterableDataset) else length_of(replay.sampler)
            length = self._batches_left if is_mid_epoch and self._batches_left is not None else length
            notices.announce_resume(
                tracker, length, is_mid_epoch=is_mid_epoch, doubt=self._doubt if is_mid_epoch else None
            )
        self._epoch_tracker, self._takeover, self._loaded, self._attributes_at_load = tracker, None, None, None
        return iterator

    def _iterator_from(
        self, resume: Checkpoint | None, replay: SamplerReplay
    ) -> tuple[EpochTracker, BaseIterator, Checkpoint | None]:
        """Returns the checkpoint as it has been used, too."""
        # What the script has set since the load, as with `set_epoch`, is newer than the last epoch's state.
        set_since_load = self._attributes_at_load.changes() if self._attributes_at_load else []
        context = self._iterator_context()
        if resume is not None and not resume.between_epochs:
            if begins_a_later_epoch(resume, self.dataset, replay, self._numbers_at_load, dict(self._rngs_at_load)):
                resume = resume.as_finished()
            else:
                set_since_load = []
            self._load_sampler_values(resume, replay)
        if resume is not None and self._subsets_at_load:
            own_state.check_subsets(resume, self._subsets_at_load, own_state.subsets_of(self.dataset, replay))
        if resume is not None and self._has_loaded_attributes:
            resume = main_process.as_loaded(self, context, resume)
        same_rank = resume is not None and resume.rank == rank_of(replay)
        if resume is not None and same_rank:
            replay.rngs.set(self._rngs_to_restore(resume, replay.rngs.read()))
        first_batch = self._first_batch(replay)
        tracker = EpochTracker(self, replay, resume, same_rank, self.snapshot_every_n_steps or 1, first_batch)
        tracker.verifies = context.options.verify
        redo(set_since_load)
        iterator = make_iterator(self, context._replace(tracker=tracker))
        redo(change for change in set_since_load if change.place.address == id(self.dataset))
        return tracker, iterator, resume

    def _first_batch(self, sampler_replay: SamplerReplay) -> FirstBatch | None:
        """The record of the first batch lasts for the whole job. It is begun if nothing has been read yet."""
        if self._loaded is not None and self._loaded.position is not None:
            return self._loaded.first_batch
        return (
            self._epoch_tracker.first_batch if self._epoch_tracker else peers.expect_first_batch(self, sampler_replay)
        )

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

    def _checkpoint(self, read_ahead: int = 0) -> Checkpoint:
        tracker = self._epoch_tracker
        replay = tracker.sampler_replay if tracker else self._sampler_replay()
        if tracker is not None:
            tracker.end_prefetchers_draws()
        if self._loader_spec is None or self._loader_spec.kind != STREAM:
            self._loader_spec = spec_of(self, replay)
        head = rank_of(replay), int(self.num_workers), self._loader_spec, replay.rngs.read(), replay.trace
        if tracker is None:
            return Checkpoint(*head, replay.save(), shard=replay.shard)
        position = tracker.position_before_last_read() if read_ahead else lightning.position_to_save(self, tracker)
        if position is tracker.history[-1]:
            position = main_process.with_current_values(self, self._iterator_context(), position)
        if not position.finished:
            position = position._replace(sampler_position=replay.with_current_state(position.sampler_position))
        elif self.num_workers and not self.persistent_workers:
            position = position._replace(workers=())  # The next epoch starts new workers.
        if self._subset_checksums is None:
            self._subset_checksums = own_state.subsets_of(self.dataset, replay)
        return Checkpoint(
            *head,
            sampler=replay.save() if position.finished else None,
            position=position,
            rngs_before_prefetch=None if position.finished else tracker.rngs_before_next(position),
            shard=replay.shard,
            first_batch=tracker.first_batch,
            earlier=tracker.earlier,
            epoch_numbers=tracker.epoch_numbers,
            subsets=self._subset_checksums,
            sampler_values=replay.values.save() if replay.values else (),
            rngs_for_prefetcher=tracker.rngs_for_prefetcher() if read_ahead else None,
        )

    def _sampler_replay(self) -> SamplerReplay:
        replay = SamplerReplay(torch_internals.index_sampler(self), self.dataset, self.generator, self._sampler_values)
        self._sampler_values = replay.values
        return replay
