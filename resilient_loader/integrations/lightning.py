"""Reconcile the loader's position with Lightning's.

Lightning calls `state_dict` by itself and tells the loader nothing: not that it has read a batch ahead, nor that it
will begin a new epoch without running the iterator to its end. Only its fit loop, up the call stack, knows. Every
private name of Lightning's that the package uses is in this file.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from resilient_loader.checkpoint.records import EpochPosition
from resilient_loader.fetch.dataset_state import is_stateful

_MODULES = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")


class FitLoop(NamedTuple):
    """Lightning's loop, which is training on `loader`."""

    loop: Any
    loader: object
    function: str  # the one of its methods that is running

    @classmethod
    def calling(cls, loader: object) -> FitLoop | None:
        if not any(name in sys.modules for name in _MODULES):
            return None
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_globals.get("__name__") in _MODULES and (loop := frame.f_locals.get("self")) is not None:
                loaders = getattr(getattr(loop, "_combined_loader", None), "flattened", ())
                if any(other is loader for other in loaders):
                    return cls(loop, loader, frame.f_code.co_name)
        return None

    @property
    def has_many_ranks(self) -> bool:
        """Then it saves rank 0's state, and loads it on every rank."""
        return bool(self.loop.trainer.world_size > 1)

    @property
    def is_resuming(self) -> bool:
        """It is setting up after a checkpoint, and so calls `iter()` before `set_epoch`."""
        return self.function == "setup_data" and bool(getattr(self.loop, "is_resuming", self.loop.restarting))

    @property
    def reenters_finished_epoch(self) -> bool:
        """It will go back into the saved epoch, expects no batch there, and calls `iter()` again for the next."""
        progress = self.loop.epoch_loop.batch_progress
        return bool(
            self.loop.restarting and progress.is_last_batch and progress.total.completed == progress.total.processed
        )

    def count_epoch_as_started(self) -> None:
        """Lightning forgets to after a checkpoint on a last batch, and then takes mid-epoch ones for an epoch's end."""
        progress = self.loop.epoch_progress
        if progress.total.started == progress.total.completed:
            progress.increment_ready()
            progress.increment_started()

    def unloaded_state(self) -> Any:
        """A checkpoint from an epoch's end has the loader's state too, but Lightning does not load it."""
        states = getattr(self.loop, "_combined_loader_states_to_load", ())
        loaders = [id(loader) for loader in self.loop._combined_loader.flattened if is_stateful(loader)]
        return states[loaders.index(id(self.loader))] if len(states) == len(loaders) else None

    def position_in(self, history: Sequence[EpochPosition]) -> EpochPosition:
        """The place from which Lightning will expect to go on."""
        progress, fetcher, latest = self.loop.epoch_loop.batch_progress, self.loop._data_fetcher, history[-1]
        trained, begun = progress.current.processed, progress.current.ready
        if trained == begun > 0 and (progress.is_last_batch or trained >= self.loop.max_batches):
            return latest._replace(finished=True)
        if fetcher is not None and not hasattr(fetcher, "batches"):  # `training_step` takes batches as it likes
            return latest._replace(finished=False)
        place = next((position for position in history if position.batches == trained), None)
        if place is None:  # the counts differ for a loader that is cycled, and in the epoch after some resumes
            read_ahead = len(fetcher.batches) if fetcher is not None else self.loop.max_batches == float("inf")
            unused = begun - trained + (0 if latest.finished else read_ahead)
            place = history[max(len(history) - 1 - unused, 0)]
        return place._replace(finished=False)
