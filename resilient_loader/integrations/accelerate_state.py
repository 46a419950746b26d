"""Keep the state of a loader that Accelerate has prepared at the step that the training loop has reached.

Accelerate's adapter iterates over one of our `StatefulDataLoader`s, its base, and reads one step ahead. So a checkpoint
of the base is noted before each read, and becomes the state when the step before that read is handed out. The state
has one key more than the base's, for what the adapter keeps: its count of epochs, and the samples that it pads with.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from resilient_loader.checkpoint import damage, format, notices
from resilient_loader.checkpoint.records import Checkpoint
from resilient_loader.checkpoint.resume_policy import STREAM, misfit, rank_of, spec_of, world_size_of
from resilient_loader.checkpoint.rng_registry import GLOBAL, RngStates, epochs_in
from resilient_loader.checkpoint.takeover import torchdata
from resilient_loader.checkpoint.takeover.tracker import Takeover
from resilient_loader.iterators.context import history_of

_KEY = "accelerate"


class Place(NamedTuple):
    epoch: int  # the adapter's `iteration`, which it gives to `set_epoch`
    steps: int  # how many it has handed out in that epoch


def place_in(state: Mapping[str, Any] | None) -> Place | None:
    """None if no prepared loader of ours has saved the state."""
    if not state or _KEY not in state:
        return None
    (own,) = state[_KEY]
    return Place(own["epoch"], own["steps"])


@dataclass
class PreparedState:
    """What one adapter keeps for `state_dict`. It holds no reference to the adapter, which each method is given."""

    snapshot_every_n_steps: int | None = 1
    loaded: Mapping[str, Any] | None = None  # It is the state until the next step is handed out.
    is_deferred: bool = False  # The base gets `loaded` only as the iteration begins.
    counted_steps: int | None = None  # by which Trainer will skip to it, if not by its own
    _is_bypassed: bool = False  # The loop runs over a copy from `skip_first_batches`.
    _was_left: bool = False  # by `break`
    _replayed: tuple[str, ...] = ()  # the generators that a resume sets back for its first read
    _after_saved_step: RngStates | None = None  # their states before that
    _place: Place | None = None  # None once an epoch's loop has ended
    _at_step: Checkpoint | None = None  # None if the base is not ahead
    _noted: Checkpoint | None = None
    _padding: list[Any] = field(default_factory=list)  # a dispatcher's first samples of the epoch, as a list of tensors

    def state_dict(self, adapter: Any) -> dict[str, Any]:
        if self.loaded is not None:
            return dict(self.loaded) if self.is_deferred else _brought_up_to_date(adapter.base_dataloader, self.loaded)
        if self._is_bypassed:
            history_of(adapter.base_dataloader).reporter.advise(
                "accelerate",
                "in an epoch that skip_first_batches has begun, the loader's state is empty. "
                "To resume from this checkpoint, call skip_first_batches again. Trainer does so by itself",
            )
            return {}
        checkpoint = self._at_step or adapter.base_dataloader._checkpoint()
        if self._at_step is not None and not checkpoint.between_epochs:
            checkpoint = checkpoint._replace(rngs_before_prefetch=_without_epochs(checkpoint.rngs))
            checkpoint = _with_current_rngs(adapter.base_dataloader, checkpoint)
        place = self._place or Place(adapter.iteration, 0)
        own = {**place._asdict(), "padding": self._padding if place.steps else [], "was_left": self._was_left}
        return {
            **adapter.base_dataloader._encode(checkpoint),
            _KEY: (own,),
        }  # The tuple keeps it whole, as `format` explains.

    def load_state_dict(self, adapter: Any, state: Mapping[str, Any]) -> None:
        base = adapter.base_dataloader
        damage.check_shape(state)
        base._compares_ranks = False  # Not every rank loads its base, and the files are named by the job's size.
        if (place := place_in(state)) is not None:
            self._load_own(adapter, state, place)
            adapter.iteration, self._padding = place.epoch, state[_KEY][0]["padding"]
            base._doubt = notices.LEFT_BY_BREAK if state[_KEY][0].get("was_left") else None
        elif not (_only_receives(adapter) and torchdata.is_torchdatas(state)):
            base.load_state_dict(state)
        if state:
            self.loaded, self.is_deferred = state, False

    def defer_load(self, state: Mapping[str, Any]) -> None:
        self.loaded, self.is_deferred = state, True

    def bypass(self, adapter: Any) -> None:
        """The script has skipped to another step than the loaded state's, and the next epoch must not begin there."""
        self.loaded, self.is_deferred, self._replayed, self._is_bypassed = None, False, (), True
        adapter.base_dataloader._set_takeover(None)

    def before_read(self, adapter: Any) -> None:
        """The adapter is about to read the next step's batches."""
        self._noted = adapter.base_dataloader._checkpoint()

    def after_read(self, adapter: Any) -> None:
        """The saved run made a resumed one's first read before its last training step, whose draws come next."""
        if self._after_saved_step is not None:
            adapter.base_dataloader._sampler_replay().rngs.set(self._after_saved_step)
            self._after_saved_step = None

    def iterate(self, adapter: Any, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        self._begin_epoch(adapter)
        place = place_in(self.loaded) or Place(adapter.iteration, 0)
        if place.steps and adapter.iteration > place.epoch:  # The script has called `set_epoch`.
            place, self._replayed = Place(adapter.iteration, 0), ()
            adapter.base_dataloader._begin_a_new_epoch()
        self._was_left = False
        if place.steps:
            adapter.iteration = place.epoch
        else:
            self._padding = []
        self._after_saved_step = None
        if self._replayed:
            now = adapter.base_dataloader._sampler_replay().rngs.read()
            self._after_saved_step = {name: now[name] for name in self._replayed if name in now}
            adapter.base_dataloader._allow_restoring_globals()  # Another loader may have had its turn, as in a `zip`.
        self._keep_padding(adapter)
        for steps, batch in enumerate(begin(), start=place.steps + 1):
            self.loaded, self._replayed, self._is_bypassed = None, (), False
            if adapter.end_of_dataloader:
                self._at_step, self._place = None, Place(adapter.iteration + 1, 0)
            else:
                self._at_step, self._place = self._noted, Place(adapter.iteration, steps)
            try:
                yield batch
            except GeneratorExit:
                self._was_left = not adapter.end_of_dataloader
                raise
        self.loaded = self._at_step = self._place = None

    def _begin_epoch(self, adapter: Any) -> None:
        adapter.base_dataloader.snapshot_every_n_steps = self.snapshot_every_n_steps
        if self.loaded is not None and self.is_deferred:
            epoch_set_by_script = adapter.iteration
            self.load_state_dict(adapter, self.loaded)
            adapter.iteration = epoch_set_by_script or adapter.iteration
        if self.loaded is None and self._at_step is None:  # If the first read raises, the epoch has not begun.
            self._at_step = adapter.base_dataloader._checkpoint()

    def _load_own(self, adapter: Any, state: Mapping[str, Any], place: Place) -> None:
        base = adapter.base_dataloader
        replay = base._sampler_replay()
        checkpoint = format.decode(state, rank_of(replay))
        is_own = checkpoint.rank == rank_of(replay)
        # Accelerate gives every rank the first one's generator before the base's `iter()`, so that must be set now.
        rngs = {name: rng for name, rng in _without_epochs(checkpoint.rngs).items() if is_own or name not in GLOBAL}
        if place.steps:
            _check_same_steps(checkpoint, base)
        if _only_receives(adapter) or checkpoint.spec.world_size != world_size_of(replay):
            base._set_takeover(None)
            if _only_receives(adapter) and base.persistent_workers and checkpoint.position is not None:
                with replay.rngs.preserved():
                    iter(base)  # The saved run had its workers, and drew no seed for them in later epochs.
        elif is_own:
            before_read = checkpoint.rngs | (checkpoint.rngs_before_prefetch or {})
            encoded = format.encode(checkpoint._replace(rngs=before_read, rngs_before_prefetch=None))
            base.load_state_dict(encoded)  # If it does not fit, this raises before a generator is set.
            replay.rngs.set(rngs)
            base.load_state_dict(encoded)  # It would take generators that are set after a load for the script's.
        else:
            base._set_takeover(_like_other_rank(base, state, checkpoint) if place.steps else None)
        replay.rngs.set(rngs)
        reads_again = place.steps > 0 and (is_own or _only_receives(adapter))
        self._replayed = tuple(checkpoint.rngs_before_prefetch or GLOBAL) if reads_again else ()

    def _keep_padding(self, adapter: Any) -> None:
        """A dispatcher fills its last batch with the first slice that it takes, and a resumed one takes another."""
        if "slice_fn" in vars(adapter) and not adapter._drop_last and adapter.state.num_processes > 1:
            adapter.slice_fn = _FirstSlice(adapter, self._padding)


class _FirstSlice:
    """Takes the place of a dispatcher's `slice_fn` for one call. It fills `padding`, or gives what is in there."""

    def __init__(self, adapter: Any, padding: list[Any]) -> None:
        self._adapter, self._padding = adapter, padding
        self._slice_fn: Any = getattr(adapter.slice_fn, "_slice_fn", adapter.slice_fn)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recursively_apply = sys.modules["accelerate.utils"].recursively_apply
        self._adapter.slice_fn = self._slice_fn
        samples, saved = self._slice_fn(*args, **kwargs), iter(self._padding)
        if self._padding:
            return recursively_apply(lambda tensor: next(saved).to(tensor.device), samples)
        recursively_apply(lambda tensor: self._padding.append(tensor.to("cpu", copy=True)), samples)
        return samples


def _check_same_steps(checkpoint: Checkpoint, base: Any) -> None:
    """Accelerate deals out whole batches, so the rest of an epoch cannot be dealt out anew."""
    saved, here = checkpoint.spec, spec_of(base, base._sampler_replay())
    if saved.world_size != here.world_size:
        problem = misfit("world size", saved.world_size, here.world_size)
    elif saved.batch_size != here.batch_size and (checkpoint.shard is None or here.world_size > 1):
        problem = misfit("batch size", saved.batch_size, here.batch_size)
    else:
        return
    raise ValueError(
        f"{problem}. Resume with the earlier number of processes and batch size, or from a checkpoint at an epoch's "
        "end. To go on without the loader's place, delete the checkpoint's dl_state_dict files"
    )


def _with_current_rngs(base: Any, checkpoint: Checkpoint) -> Checkpoint:
    """A load sets the generators, which the script and its other loaders may have used since the checkpoint."""
    return checkpoint._replace(rngs=checkpoint.rngs | _without_epochs(base._sampler_replay().rngs.read()))


def _brought_up_to_date(base: Any, loaded: Mapping[str, Any]) -> dict[str, Any]:
    """A loader may lie idle for long after a load, as one for evaluation does."""
    rank = rank_of(base._sampler_replay())
    if place_in(loaded) is None or (checkpoint := format.decode(loaded, rank)).rank != rank:
        return dict(loaded)
    return {**format.encode(_with_current_rngs(base, checkpoint)), _KEY: loaded[_KEY]}


def _like_other_rank(base: Any, state: Mapping[str, Any], checkpoint: Checkpoint) -> Takeover:
    """Accelerate deals one order out to all ranks, so another rank's generators and count give this rank's place."""
    problem = f"the state is rank {checkpoint.rank}'s"
    if checkpoint.spec != (spec := spec_of(base, base._sampler_replay())):
        raise ValueError(f"{problem}, and does not fit this loader: it has {checkpoint.spec}, and this one {spec}")
    position, trace = checkpoint.position, checkpoint.trace
    assert position is not None
    has_states = position.sampler_position.saved or any(worker.saved for worker in position.workers)
    if spec.kind == STREAM or has_states or position.delivered_out_of_order:
        raise ValueError(f"{problem}, and does not tell where this rank's data stands. Call save_state on every rank")
    rngs = trace.at_iter | (trace.rng_entries[0].rng_states if trace.rng_entries else {})
    return Takeover(state, rngs=rngs, skipped_items=position.batches)


def _only_receives(adapter: Any) -> bool:
    """Whether it is a dispatcher on another rank than the first, which reads for all."""
    return "slice_fn" in vars(adapter) and bool(adapter.state.process_index)


def _without_epochs(rngs: RngStates) -> RngStates:
    epochs = epochs_in(rngs)
    return {name: rng for name, rng in rngs.items() if name not in epochs}
