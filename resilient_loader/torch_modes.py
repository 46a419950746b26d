"""torch's modes, such as grad and autocast. Most belong to one thread, so each new thread or process is given them."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from resilient_loader.compat.torch_internals import default_device

_AUTOCAST_DEVICES = ("cpu", "cuda")

_entered: list[object] = []  # an inference mode ends when its context manager is finalized, so each is kept


@dataclass(frozen=True)
class TorchModes:
    """torch's settings, as they were when the epoch began."""

    dtype: torch.dtype
    device: torch.device
    grad: bool
    inference: bool
    autocast: tuple[tuple[str, bool, torch.dtype], ...]  # for each type of device, whether it is on, and its dtype
    deterministic: bool
    warn_only: bool

    @classmethod
    def capture(cls) -> TorchModes:
        return cls(
            torch.get_default_dtype(),
            default_device(),
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            tuple(
                (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _AUTOCAST_DEVICES
            ),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )

    def apply(self) -> None:
        """Set these modes for the rest of this thread's life."""
        now = TorchModes.capture()
        if now == self:
            return
        if self.inference != now.inference:
            _entered.append(mode := torch.inference_mode(self.inference))
            mode.__enter__()
        if (self.deterministic, self.warn_only) != (now.deterministic, now.warn_only):
            torch.use_deterministic_algorithms(self.deterministic, warn_only=self.warn_only)
        if self.device != now.device:
            torch.set_default_device(self.device)
        torch.set_default_dtype(self.dtype)
        torch.set_grad_enabled(self.grad)
        for kind, enabled, dtype in self.autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
