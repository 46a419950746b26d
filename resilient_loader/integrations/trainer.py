"""Save the training loader's state in the checkpoints of Transformers' `Trainer`, and resume from it."""

from __future__ import annotations

import contextlib
import inspect
import os
from typing import TYPE_CHECKING, Any

from resilient_loader import random_state
from resilient_loader.integrations import accelerate, accelerate_patches, installation, patching
from resilient_loader.integrations.accelerate_state import place_in

_Trainer: Any = Any if TYPE_CHECKING else object

_RELIED_ON = {
    "set_initial_training_values": "dataloader",
    "_init_training_state": "resume_from_checkpoint",
    "_save_rng_state": "output_dir",
    "_load_rng_state": "checkpoint",
}


class StatefulTrainerMixin(_Trainer):  # type: ignore[misc]
    """With it, `resume_from_checkpoint` gives an unbroken run's batches, and reads none that were trained on.

        class MyTrainer(StatefulTrainerMixin, Trainer):
            pass

    The training loader is protected, with its own options if it is one of ours, and otherwise with `install()`'s.
    """

    _followed_loader: Any = None
    _has_loader_state = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        base = super()
        missing = [name for name, parameter in _RELIED_ON.items() if not _takes(getattr(base, name, None), parameter)]
        self._knows_trainer = not missing
        if missing:
            _warn_of_no_state(f"this version of Transformers has no Trainer.{', '.join(missing)} of the known form")

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any, **keywords: Any) -> Any:
        self._followed_loader, self._has_loader_state = None, False
        if self._knows_trainer and accelerate.make_stateful(dataloader, installation.installed_options):
            self._followed_loader = dataloader
        else:
            _warn_of_no_state("the training loader is not a DataLoader that Accelerate has prepared")
        return super().set_initial_training_values(args, dataloader, *more, **keywords)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the epoch and the number of its batches that were trained on."""
        counted = super()._init_training_state(*args, **kwargs)
        if self._followed_loader is None or self.args.ignore_data_skip:
            return counted
        folder = (
            inspect.signature(super()._init_training_state).bind(*args, **kwargs).arguments["resume_from_checkpoint"]
        )
        state = accelerate_patches.read(folder) if folder else {}
        if (place := place_in(state)) is None:
            return counted
        # Trainer works its place out from the steps, which misleads after another gradient_accumulation_steps.
        accelerate.defer_load(self._followed_loader, state)
        self._has_loader_state = True
        # Its count must be a whole number of accumulations, or it would step within each for the rest of the epoch.
        steps = place.steps - place.steps % self.args.gradient_accumulation_steps
        if (prepared := accelerate_patches.state_of(self._followed_loader)) is not None:
            prepared.counted_steps = steps
        return place._replace(steps=steps)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self._followed_loader is not None:
            os.makedirs(output_dir, exist_ok=True)
            accelerate_patches.save(self._followed_loader, output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Trainer calls this after it has read a step's batches. The CPU's generators were restored before that."""
        with random_state.preserved() if self._has_loader_state else contextlib.nullcontext():
            super()._load_rng_state(checkpoint)


def _takes(method: Any, parameter: str) -> bool:
    return method is not None and parameter in inspect.signature(method).parameters


def _warn_of_no_state(reason: str) -> None:
    patching.warn_once("trainer", f"{reason}, so the loader's state is not saved, and a resume skips batches instead")
