"""What a process or a thread has set on its GPUs. Reading it never starts CUDA, which no later fork could then use."""

from __future__ import annotations

import torch

RngStates = tuple[tuple[int, int], ...]  # each GPU's seed and offset, and none before CUDA has started


def rng_states() -> RngStates:
    if not torch.cuda.is_initialized():
        return ()
    return tuple((generator.initial_seed(), generator.get_offset()) for generator in _generators())


def set_rng_states(states: RngStates) -> None:
    """This starts CUDA if `states` are from a process that had.

    `torch.cuda.set_rng_state` would wait for the start, at which an earlier `manual_seed` overwrites what it has set.
    """
    if states and torch.cuda.is_available():
        torch.cuda.init()
    elif not states:  # Nothing had been drawn yet.
        states = tuple((seed, 0) for seed, _ in rng_states())
    for generator, (seed, offset) in zip(_generators(), states, strict=False):
        generator.manual_seed(seed).set_offset(offset)


def draws_in(states: RngStates | None) -> dict[int, tuple[int, int]]:
    """The states of those GPUs that have drawn. Starting CUDA does not change this."""
    return {index: (seed, offset) for index, (seed, offset) in enumerate(states or ()) if offset}


def _generators() -> tuple[torch.Generator, ...]:
    return torch.cuda.default_generators


class CurrentStream:
    """The current GPU and stream of the thread that makes this. A new thread would use the first GPU's default one."""

    def __init__(self) -> None:
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def adopt_thread(self) -> None:
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)
