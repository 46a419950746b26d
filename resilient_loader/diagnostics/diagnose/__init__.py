"""`diagnose(loader)`: where the time has gone."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from resilient_loader.diagnostics.diagnose.report import Diagnosis
from resilient_loader.diagnostics.timing.bottleneck import find_bottleneck
from resilient_loader.integrations.accelerate import is_our_class
from resilient_loader.integrations.accelerate_patches import is_prepared

__all__ = ["Diagnosis", "diagnose"]


def diagnose(loader: DataLoader[Any]) -> Diagnosis:
    """Why the training loop waits for this loader, and the one setting to change. Print the result.

    Call it during an epoch or after one. It covers every epoch since the loader's settings last changed, and reads no
    data itself. The loader is one of ours, or torch's under `install()`, and Accelerate may have prepared it.
    """
    inner = vars(loader).get("base_dataloader", loader) if is_prepared(loader) else loader
    if not isinstance(inner, DataLoader):
        raise TypeError(f"diagnose() takes a DataLoader, but got {type(loader).__name__}")
    profile = getattr(vars(inner).get("_resilient_history"), "profile", None)
    if profile is None and not is_our_class(type(inner)):
        raise ValueError(
            "diagnose() knows nothing of this loader, because it is torch's own and has not run under install(). "
            "Use resilient_loader.DataLoader, or call resilient_loader.install() before iterating it"
        )
    if profile is None or not profile.batches:
        raise ValueError("diagnose() needs a loader that has given some batches. Call it during an epoch or after one")
    return Diagnosis.of(profile, find_bottleneck(profile, inner.dataset))
