"""Reconcile a `StatefulDataLoader`'s position with Lightning's, and let Lightning rebuild one.

Lightning calls `state_dict` by itself and tells the loader nothing: not that it has read a batch ahead, nor that it
will begin a new epoch without running the iterator to its end. Only its fit loop, up the call stack, knows. Every
private name of Lightning's that the package uses is in this file. If one is missing, a warning says so, and the loader
behaves as it does outside Lightning.
"""

from __future__ import annotations

import inspect
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, Protocol, TypeVar

from resilient_loader.checkpoint import format, ranks
from resilient_loader.checkpoint.records import Checkpoint, EpochPosition
from resilient_loader.checkpoint.resume_policy import STREAM
from resilient_loader.checkpoint.tracker import EpochTracker
from resilient_loader.errors import StateWouldBeLost
from resilient_loader.integrations import patching
from resilient_loader.recovery.dataset_state import is_stateful
from resilient_loader.reporting import current_rank, log

Class = TypeVar("Class", bound=type[Any])

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FIT_LOOP_MODULES = tuple(f"{package}.loops.fit_loop" for package in _PACKAGES)

# What `_FitLoop` reads or calls on Lightning's loop, and the two methods that it recognises on the stack.
_LOOP_ATTRIBUTES = (
    "_combined_loader._mode",
    "_combined_loader.limits",
    "_combined_loader_states_to_load",
    "_data_fetcher",
    "advance",
    "epoch_loop.batch_progress.current.completed",
    "epoch_loop.batch_progress.current.processed",
    "epoch_loop.batch_progress.current.ready",
    "epoch_loop.batch_progress.current.started",
    "epoch_loop.batch_progress.is_last_batch",
    "epoch_loop.batch_progress.total.completed",
    "epoch_loop.batch_progress.total.processed",
    "epoch_progress.increment_ready",
    "epoch_progress.increment_started",
    "epoch_progress.total.completed",
    "epoch_progress.total.started",
    "max_batches",
    "restarting",
    "setup_data",
    "trainer.world_size",
)


class _StatefulLoader(Protocol):
    _loaded: Checkpoint | None

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None: ...


def with_full_signature(cls: Class) -> Class:
    """Class decorator: show the base class's parameters in place of the constructor's `*args` and `**kwargs`.

    Lightning rebuilds a loader from its signature, and would drop the options that it does not find there.
    """
    inherited = inspect.signature(cls.__mro__[1].__init__)  # type: ignore[misc]
    own = [each for each in inspect.signature(cls.__init__).parameters.values() if each.kind is each.KEYWORD_ONLY]
    cls.__init__.__signature__ = inherited.replace(parameters=[*inherited.parameters.values(), *own])
    return cls


def position_to_save(loader: object, tracker: EpochTracker) -> EpochPosition:
    """The position for `state_dict()`: the latest one, unless Lightning is saving and expects to go on from another."""
    fit_loop = _find_fit_loop_for_state(loader)
    return tracker.history[-1] if fit_loop is None else fit_loop.position_in(tracker)


def loads_one_state_on_all_ranks(loader: object) -> bool:
    """Whether the running `load_state_dict()` is Lightning's, giving rank 0's state to each of several ranks."""
    fit_loop = _find_fit_loop_for_state(loader)
    return fit_loop is not None and fit_loop.has_many_ranks


def with_other_ranks(loader: object, state: dict[str, Any]) -> dict[str, Any]:
    """Lightning asks every rank for its state, and stores only rank 0's. So that one is given the others'."""
    fit_loop = _find_fit_loop(loader)
    if fit_loop is None or not fit_loop.has_many_ranks or not _is_called_by_lightning(loader):
        return state
    loop = fit_loop.loop
    number = [id(other) for other in loop._combined_loader.flattened].index(id(loader))
    return ranks.gather(
        state, f"{number}/{loop.epoch_progress.total.started}/{loop.epoch_loop.batch_progress.total.processed}"
    )


def recount_epoch(loader: Sized, batches_left: int) -> None:
    """Tell a resuming fit loop how much is left of an epoch that has been dealt out anew."""
    if (fit_loop := _find_fit_loop(loader)) is not None and fit_loop.loop.restarting:
        fit_loop.recount_epoch(len(loader), batches_left)


def iterate(loader: _StatefulLoader, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """The result of `iter(loader)`. That is `start()`, unless Lightning is resuming at the end of an epoch."""
    fit_loop = _find_fit_loop(loader)
    if fit_loop is None or not fit_loop.is_resuming:
        return start()
    if loader._loaded is None and (state := fit_loop.unloaded_state()):
        _load_for_next_epoch(loader, state, fit_loop)
    if loader._loaded is not None and not loader._loaded.between_epochs:
        return start()
    return iter(()) if fit_loop.reenters_finished_epoch else _LazyIterator(loader, start)


def _load_for_next_epoch(loader: _StatefulLoader, state: Mapping[str, Any], fit_loop: _FitLoop) -> None:
    """Lightning lets a job change its data between epochs, so a state that does not fit is logged and dropped."""
    try:
        checkpoint = format.decode(state, current_rank() or 0)
        is_foreign_stream = checkpoint.spec.kind == STREAM and checkpoint.rank != (current_rank() or 0)
        # Lightning begins a new epoch even if it stopped the saved one early.
        if is_foreign_stream and checkpoint.as_finished().holds_stream_position:
            raise StateWouldBeLost("the checkpoint has only rank 0's place in the stream. Resume from a later one")
        if checkpoint.position and not (
            checkpoint.spec.kind == STREAM and fit_loop.has_many_ranks and not format.has_all_ranks(state)
        ):
            loader.load_state_dict({**state, **format.encode(checkpoint.as_finished())})
    except StateWouldBeLost:
        raise
    except ValueError as error:
        log(f"this epoch starts without the loader's state from the checkpoint: {error}")


class _LazyIterator:
    """Starts the epoch at the first `next()`. On a resume, Lightning calls `set_epoch` only after `iter()`."""

    def __init__(self, loader: object, start: Callable[[], Iterator[Any]]) -> None:
        self._loader = loader
        self._start = start
        self._iterator: Iterator[Any] | None = None

    def __iter__(self) -> _LazyIterator:
        return self

    def __next__(self) -> Any:
        if (fit_loop := _find_fit_loop(self._loader)) is not None and fit_loop.method == "advance":
            fit_loop.count_epoch_as_started()
        if self._iterator is None:
            self._iterator = self._start()
        return next(self._iterator)


class _FitLoop(NamedTuple):
    """A view of Lightning's fit loop, valid while that loop is calling `loader`."""

    loop: Any
    loader: object
    method: str  # The name of the loop's method that is running.

    @property
    def has_many_ranks(self) -> bool:
        """With several ranks, Lightning stores what rank 0 gives it, and loads that on every rank."""
        return bool(self.loop.trainer.world_size > 1)

    @property
    def is_resuming(self) -> bool:
        """Whether the loop is setting up after a checkpoint, in which case it calls `iter()` before `set_epoch`."""
        return self.method == "setup_data" and bool(getattr(self.loop, "is_resuming", self.loop.restarting))

    @property
    def reenters_finished_epoch(self) -> bool:
        """Whether the loop will go back into the saved epoch, expect no batch there, and call `iter()` again."""
        progress = self.loop.epoch_loop.batch_progress
        return bool(
            self.loop.restarting and progress.is_last_batch and progress.total.completed == progress.total.processed
        )

    def count_epoch_as_started(self) -> None:
        """Lightning omits this after resuming on a last batch, and would then save mid-epoch as if at an end."""
        progress = self.loop.epoch_progress
        if progress.total.started == progress.total.completed:
            progress.increment_ready()
            progress.increment_started()

    def recount_epoch(self, length: int, batches_left: int) -> None:
        """Lightning ends an epoch, and validates, when its count of batches reaches the loader's new length."""
        loaders, current = self.loop._combined_loader, self.loop.epoch_loop.batch_progress.current
        limit = loaders.limits[[id(loader) for loader in loaders.flattened].index(id(self.loader))]
        ends_the_epoch = limit == (min if loaders._mode == "min_size" else max)(loaders.limits)
        if current.processed and ends_the_epoch:
            shift = min(length - batches_left, limit) - current.processed
            for counter in ("ready", "started", "processed", "completed"):
                setattr(current, counter, getattr(current, counter) + shift)

    def unloaded_state(self) -> Any:
        """The loader's state in a checkpoint from an epoch's end, which Lightning reads but does not load."""
        states = self.loop._combined_loader_states_to_load
        loaders = [id(loader) for loader in self.loop._combined_loader.flattened if is_stateful(loader)]
        return states[loaders.index(id(self.loader))] if len(states) == len(loaders) else None

    def position_in(self, tracker: EpochTracker) -> EpochPosition:
        """Among the loader's recent positions, the one from which Lightning will expect to go on."""
        history, is_dealt_anew = tracker.history, tracker.sampler_replay.trace.remainder is not None
        progress, fetcher, latest = self.loop.epoch_loop.batch_progress, self.loop._data_fetcher, history[-1]
        trained, begun = progress.current.processed, progress.current.ready
        if trained == begun > 0 and (progress.is_last_batch or trained >= self.loop.max_batches):
            return latest._replace(finished=True)
        if _passes_iterator_to_step(fetcher):
            return latest._replace(finished=False)
        position = next((position for position in history if position.batches == trained), None)
        # The counts differ for a loader that is cycled, and in the epoch after some resumes.
        if position is None or is_dealt_anew:
            read_ahead = len(fetcher.batches) if fetcher is not None else self.loop.max_batches == float("inf")
            unused = begun - trained + (0 if latest.finished else read_ahead)
            position = history[max(len(history) - 1 - unused, 0)]
        return position._replace(finished=False)


def _passes_iterator_to_step(fetcher: object) -> bool:
    """Whether `training_step` takes `dataloader_iter`. Lightning then reads nothing ahead and cannot count batches."""
    return type(fetcher).__name__ == "_DataLoaderIterDataFetcher"


def _find_fit_loop(loader: object) -> _FitLoop | None:
    """The fit loop up the stack that is training on `loader`, if there is one and it has all the names that we use."""
    if not any(package in sys.modules for package in _PACKAGES):
        return None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if module in _FIT_LOOP_MODULES and (loop := frame.f_locals.get("self")) is not None:
            loaders = getattr(getattr(loop, "_combined_loader", None), "flattened", ())
            if any(other is loader for other in loaders):
                if missing := _missing_attributes(loop, module.removesuffix(".loops.fit_loop")):
                    _warn_of_unknown_version(f"its fit loop has no {', '.join(missing)}")
                    return None
                return _FitLoop(loop, loader, frame.f_code.co_name)
    return None


def is_sanity_checking() -> bool:
    """Whether the caller runs within the few validation batches with which a `Trainer` begins to fit."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if patching.is_in_package(frame, *_PACKAGES))
    return any(getattr(frame.f_locals.get("self"), "sanity_checking", None) is True for frame in frames)


def _find_fit_loop_for_state(loader: object) -> _FitLoop | None:
    """Lightning saves and loads a loader's state only in its fit loop, so a call from elsewhere means that it moved."""
    fit_loop = _find_fit_loop(loader)
    if fit_loop is None and _is_called_by_lightning(loader):
        _warn_of_unknown_version("its fit loop was not found")
    return fit_loop


def _is_called_by_lightning(loader: object) -> bool:
    """Whether Lightning itself called the loader's method, and not a user's hook that runs under Lightning."""
    if any(package in sys.modules for package in _PACKAGES):
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if patching.is_in_package(frame, "resilient_loader"):
                continue
            is_override = frame.f_code.co_varnames[:1] == ("self",) and frame.f_locals.get("self") is loader
            if not is_override:
                return patching.is_in_package(frame, *_PACKAGES)
    return False


def _missing_attributes(loop: Any, package: str) -> list[str]:
    paths = list(_LOOP_ATTRIBUTES)
    # `restarting` serves in the earlier releases that lack `is_resuming`.
    if not sys.modules[package].__version__.startswith(("2.2.", "2.3.", "2.4.", "2.5.")):
        paths.append("is_resuming")
    if (fetcher := getattr(loop, "_data_fetcher", None)) is not None and not _passes_iterator_to_step(fetcher):
        paths.append("_data_fetcher.batches")
    return [path for path in paths if not _has_path(loop, path)]


def _has_path(root: object, path: str) -> bool:
    try:
        operator.attrgetter(path)(root)
    except AttributeError:
        return False
    return True


def _warn_of_unknown_version(reason: str) -> None:
    patching.warn_once(
        "lightning",
        f"StatefulDataLoader cannot follow this version of Lightning ({reason}), so a resumed fit may skip or repeat "
        "batches. Upgrade resilient_loader, or use an earlier Lightning",
    )
