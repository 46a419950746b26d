"""A loader that can be saved in mid-epoch."""

from __future__ import annotations

from typing import Any, TypeVar

from resilient_loader.integrations import accelerate, lightning
from resilient_loader.loader import ResilientDataLoader
from resilient_loader.options import check_number
from resilient_loader.resumable import Resumable

T_co = TypeVar("T_co", covariant=True)


@accelerate.keeps_state_when_prepared
@lightning.with_full_signature
class StatefulDataLoader(ResilientDataLoader[T_co], Resumable):
    """`ResilientDataLoader` with `state_dict()` and `load_state_dict()`. It replaces the import of torchdata's class.

    Args:
        snapshot_every_n_steps: A stream's own `state_dict` is called after this many of a worker's batches. The
            loader's state is exact at every step all the same: a resumed stream replays the batches in between.
    """

    def __init__(self, *args: Any, snapshot_every_n_steps: int | None = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if snapshot_every_n_steps is not None:
            check_number("snapshot_every_n_steps", snapshot_every_n_steps, least=0, whole=True)
        self.snapshot_every_n_steps = snapshot_every_n_steps

    def __iter__(self) -> Any:
        return self._begin_loop(super().__iter__)
