"""torch's modes, such as grad and autocast. Most belong to one thread, so each new thread or process is given them."""

from __future__ import annotations

from dataclasses import dataclass

import torch

_entered: list[object] = []  # an inference mode ends when its context manager is finalized, so each is kept


@dataclass(frozen=True)
class TorchModes:
    """torch's settings, as they were when the epoch began."""

    dtype: torch.dtype
    grad: bool
    inference: bool
    autocast: bool
    autocast_dtype: torch.dtype
    deterministic: bool
    warn_only: bool

    @classmethod
    def capture(cls) -> TorchModes:
        return cls(
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
            torch.get_autocast_dtype("cpu"),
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
        torch.set_default_dtype(self.dtype)
        torch.set_grad_enabled(self.grad)
        torch.set_autocast_enabled("cpu", self.autocast)
        torch.set_autocast_dtype("cpu", self.autocast_dtype)
