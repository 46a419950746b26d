"""Have `default_collate` stack a worker's large tensors where they can be sent from, which spares a copy."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch

from resilient_loader.compat import torch_internals
from resilient_loader.transport.batches import is_dense
from resilient_loader.transport.buffers import MIN_SHARED_BYTES, BufferPool


class DirectCollation:
    """While it is entered, `default_collate` stacks large tensors straight into the pool's buffers.

    It takes the place of torch's rule for tensors, for a worker's whole life: that rule makes a file for every tensor.
    """

    def __init__(self, buffer_pool: BufferPool | None) -> None:
        self._buffer_pool = buffer_pool
        self._thread: int | None = None
        rule = torch_internals.collate_functions.get(torch.Tensor)
        if rule is torch_internals.collate_tensors or isinstance(getattr(rule, "__self__", None), DirectCollation):
            torch_internals.collate_functions[torch.Tensor] = self._stack

    def __enter__(self) -> None:
        self._thread = threading.get_ident()

    def __exit__(self, *exc_info: object) -> None:
        self._thread = None

    def _stack(self, batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if not is_dense(first):
            return torch_internals.collate_tensors(batch, collate_fn_map=collate_fn_map)
        shape, size = (len(batch), *first.shape), len(batch) * first.nbytes
        # As in torch's workers, the batch takes the dtype of its first sample.
        if size >= MIN_SHARED_BYTES and self._buffer_pool is not None and self._thread == threading.get_ident():
            out = first.new().set_(self._buffer_pool.allocate(size), 0, shape)  # type: ignore[call-overload]
        else:
            out = first.new_empty(shape)
        return torch.stack(batch, out=out)  # type: ignore[arg-type]
