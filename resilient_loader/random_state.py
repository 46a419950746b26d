"""Save and restore the global generators of torch, `random` and `numpy.random`, and in a worker those of the GPUs.

A retry needs the state from just before its sample, so a `Marker` reads it for every sample and must be cheap.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from resilient_loader.compat import cuda
from resilient_loader.compat.rng_memory import (
    NUMPY_WORDS,
    PYTHON_WORDS,
    TwisterState,
    copy_torch_memory,
    numpy_reader,
    python_reader,
    read_numpy_state,
    read_python_state,
    read_torch_state,
    torch_state_from,
)
from resilient_loader.compat.rng_memory import plain as plain

_GLOBAL_PYTHON = random.getstate.__self__  # type: ignore[attr-defined]
_GLOBAL_NUMPY = np.random.get_state.__self__  # type: ignore[attr-defined]
_SPAWNED = "n_children_spawned"


class GlobalRngState(NamedTuple):
    """The global generators' states, comparable with `==`. `restore` leaves a part that is None alone."""

    torch: bytes | None
    python: TwisterState | None
    numpy: TwisterState | dict[str, Any] | None  # It is a dict after `np.random.set_bit_generator`.
    # None in the main process. There the model draws from these, perhaps while another thread fetches.
    gpus: cuda.RngStates | None = None

    def has_same_draws(self, other: GlobalRngState) -> bool:
        return self == other or (self[:3] == other[:3] and cuda.draws_in(self.gpus) == cuda.draws_in(other.gpus))

    def where_moved(self, later: GlobalRngState) -> GlobalRngState:
        """This state, with None for each generator that is the same in `later`."""
        return GlobalRngState._make(mine if mine != theirs else None for mine, theirs in zip(self, later, strict=True))


class Marker(NamedTuple):
    """Notes some of the generators' states for a fraction of the cost of `save`, in case that they are needed."""

    names: tuple[str, ...]  # fields of `GlobalRngState`
    mark: Callable[[], Any]

    def state_at(self, mark: Any, others: GlobalRngState) -> GlobalRngState:
        states = dict(zip(self.names, mark if len(self.names) > 1 else [mark], strict=True))
        if "torch" in states:
            states["torch"] = torch_state_from(states["torch"])
        return others._replace(**states)


def save() -> GlobalRngState:
    return GlobalRngState(read_torch_state(), read_python_state(), read_numpy_state(), _read_gpus())


def _read_gpus() -> cuda.RngStates | None:
    return cuda.rng_states() if get_worker_info() else None


EVERY_GENERATOR = Marker(
    GlobalRngState._fields, lambda: (copy_torch_memory(), read_python_state(), read_numpy_state(), _read_gpus())
)
_ONE_GENERATOR = {
    "torch": Marker(("torch",), copy_torch_memory),
    "python": Marker(("python",), read_python_state),
    "numpy": Marker(("numpy",), read_numpy_state),
}


def marker_for(names: Collection[str]) -> Marker | None:
    """The cheapest one that covers these fields of `GlobalRngState`."""
    if len(names) == 1:
        return _ONE_GENERATOR.get(next(iter(names)), EVERY_GENERATOR)
    return EVERY_GENERATOR if names else None


def moved_since(state: GlobalRngState) -> set[str]:
    """The fields of `state` that are no longer current."""
    if (now := save()) == state:
        return set()
    return {name for name, old, new in zip(state._fields, state, now, strict=True) if old != new}


def restore(state: GlobalRngState) -> None:
    if state.torch is not None:
        set_state_of(torch.default_generator, state.torch)
    if state.python is not None:
        write_state(_GLOBAL_PYTHON, state.python)
    if state.numpy is not None:
        write_state(_GLOBAL_NUMPY, state.numpy)
    if state.gpus is not None and get_worker_info():
        cuda.set_rng_states(state.gpus)


def rewind(state: GlobalRngState) -> None:
    """Restore only the generators that have moved. Setting another would race with a thread that draws from it."""
    restore(state.where_moved(save()))


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Undo the draws made inside the block."""
    before = save()
    try:
        yield
    finally:
        rewind(before)


def seeded(seed: int) -> GlobalRngState:
    """The states that a seed would give."""
    torchs, pythons, numpys = (
        torch.Generator().manual_seed(seed),
        random.Random(seed),
        np.random.RandomState(seed % 2**32),
    )
    return GlobalRngState(state_of(torchs), python_reader(pythons)(), numpy_reader(numpys)())


def is_own(generator: object) -> bool:
    """Whether a generator has a state that a fork can read, and is none of the three global ones."""
    if isinstance(generator, torch.Generator):
        return generator is not torch.default_generator and generator.device.type == "cpu"
    global_bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    is_global = generator is _GLOBAL_PYTHON or generator is _GLOBAL_NUMPY or generator is global_bits
    return not is_global and not isinstance(generator, random.SystemRandom)


def state_reader(generator: Any) -> Callable[[], Any]:
    """A function that reads a generator's state within about a microsecond, in the form that `write_state` takes."""
    if isinstance(generator, random.Random):
        return python_reader(generator)
    if isinstance(generator, np.random.RandomState):
        return numpy_reader(generator)
    if isinstance(generator, np.random.Generator) and type(bits := generator.bit_generator) is np.random.PCG64:
        seeds = _seed_sequence_of(bits)
        return lambda: {**bits.state, _SPAWNED: seeds.n_children_spawned if seeds else 0}
    if isinstance(generator, np.random.SeedSequence):
        return lambda: {_SPAWNED: generator.n_children_spawned}
    return lambda: state_of(generator)


def write_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        position, *key = PYTHON_WORDS.unpack(state[0])
        random.Random.setstate(generator, (3, (*key, position), state[1]))
    elif isinstance(generator, np.random.RandomState) and not isinstance(state, dict):
        (*key, position), gauss = NUMPY_WORDS.unpack(state[0]), state[1]
        generator.set_state(("MT19937", np.array(key, np.uint32), position, int(gauss is not None), gauss or 0.0))
    else:
        set_state_of(generator, state)


def state_of(generator: Any) -> Any:
    """The state of a generator object of any of the three libraries, in a form that can be compared."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return plain(generator.get_state(legacy=False))
    source = getattr(generator, "bit_generator", generator)
    seeds = _seed_sequence_of(source)
    return {**({} if source is seeds else plain(source.state)), _SPAWNED: seeds.n_children_spawned if seeds else 0}


def set_state_of(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        source = getattr(generator, "bit_generator", generator)
        if source is not (seeds := _seed_sequence_of(source)):
            source.state = {key: value for key, value in state.items() if key != _SPAWNED}
        if seeds and state.get(_SPAWNED, seeds.n_children_spawned) != seeds.n_children_spawned:  # Format 1 lacks it.
            np.random.SeedSequence.__init__(seeds, **{**seeds.state, _SPAWNED: state[_SPAWNED]})  # It has no setter.


def _seed_sequence_of(source: Any) -> Any:
    """Where numpy counts the children that `spawn` has made, on which the next child depends. It may be None."""
    seeds = getattr(source, "seed_seq", source)
    return seeds if isinstance(seeds, np.random.SeedSequence) else None
