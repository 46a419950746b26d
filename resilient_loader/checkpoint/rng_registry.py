"""Read and set, by name, everything outside a sampler's own `state_dict` that its order may depend on."""

from __future__ import annotations

import contextlib
import copy
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from resilient_loader import random_state
from resilient_loader.random_state import GlobalRngState
from resilient_loader.resources.object_graph import ObjectGraph

RngStates = dict[str, Any]  # some of a registry's generator states and epochs, by name

GLOBAL = ("torch", "random", "numpy.random")  # the first fields of `GlobalRngState`
_SPARES = dict(zip(GLOBAL, (torch.Generator, random.Random, np.random.RandomState), strict=True))


class RngRegistry:
    """The global generators, those of the loader and its samplers, and the epochs given to `set_epoch`.

    Apart from the global generators, each is named by its attribute path. Checkpoints store these names. It lives in
    the main process, and is used by the thread that iterates:

        states = registry.read()  # {"torch": ..., "sampler.generator": ..., "sampler.epoch": 3}
        registry.set(states)
    """

    def __init__(self, samplers: Sequence[Any], generator: Any, dataset: Any) -> None:
        graph = ObjectGraph({"generator": generator, "sampler": samplers[0]}, stop_at=[dataset])
        self._generators = {node.path: node.obj for node in graph.generators if _is_saved(node.obj)}
        self._with_epoch = {
            "sampler." * depth + "epoch": sampler
            for depth, sampler in enumerate(samplers, start=1)
            if hasattr(sampler, "set_epoch")
        }

    def read(self) -> RngStates:
        rng_states = global_states(random_state.save())
        for name, generator in self._generators.items():
            rng_states[name] = random_state.state_of(generator)
        for name, sampler in self._with_epoch.items():
            if type(epoch := getattr(sampler, "epoch", None)) is int:
                rng_states[name] = epoch
        return rng_states

    def read_torch(self) -> RngStates:
        """Only torch's generators. Unlike the others, their states tell what they were seeded with."""
        generators = {"torch": torch.default_generator, **self._generators}
        return {
            name: random_state.state_of(generator)
            for name, generator in generators.items()
            if isinstance(generator, torch.Generator)
        }

    def with_same_seed(self, rng_states: RngStates) -> RngStates:
        """Those of `rng_states` that are of one of torch's generators, and of the seed that it has now."""
        return {
            name: rng_states[name]
            for name, now in self.read_torch().items()
            if name in rng_states and _seed_of(rng_states[name]) == _seed_of(now)
        }

    def set(self, rng_states: RngStates) -> None:
        """Set those that differ. A name that is unknown here is ignored, and one that is left out keeps its state."""
        now = self.read()
        rng_states = {
            name: rng_state for name, rng_state in rng_states.items() if name in now and now[name] != rng_state
        }
        random_state.restore(GlobalRngState(*map(rng_states.get, GLOBAL)))
        for name in rng_states.keys() & self._generators.keys():
            random_state.set_state_of(self._generators[name], rng_states[name])
        for name in rng_states.keys() & self._with_epoch.keys():
            self._with_epoch[name].set_epoch(rng_states[name])

    def check(self, rng_states: RngStates) -> None:
        """Raises what `set` would raise for a state of the wrong shape, but changes nothing."""
        for name, rng_state in rng_states.items():
            if name in _SPARES and rng_state is not None:
                bits = getattr(np.random, rng_state["bit_generator"]) if isinstance(rng_state, dict) else None
                random_state.write_state(np.random.RandomState(bits(0)) if bits else _SPARES[name](), rng_state)
            elif name in self._generators:
                random_state.set_state_of(copy.deepcopy(self._generators[name]), rng_state)
            elif name in self._with_epoch and type(rng_state) is not int:
                raise TypeError(f"{name} is not an integer")

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        before = self.read()
        try:
            yield
        finally:
            self.set(before)


def _seed_of(torch_state: bytes) -> int:
    """The states of a CPU's and of a GPU's generator both begin with it."""
    return int.from_bytes(torch_state[:8], sys.byteorder)


def _is_saved(generator: object) -> bool:
    """A sampler runs in the main process, which can read a GPU's generator too."""
    return random_state.is_own(generator) or (isinstance(generator, torch.Generator) and generator.device.type != "cpu")


def global_states(state: GlobalRngState) -> RngStates:
    return dict(zip(GLOBAL, state, strict=False))


def epochs_in(rng_states: RngStates) -> RngStates:
    """Only the values that were given to `set_epoch`."""
    return {name: rng_state for name, rng_state in rng_states.items() if type(rng_state) is int}


def changed(before: RngStates, after: RngStates) -> RngStates:
    """The entries of `before` that have another value in `after`."""
    return {name: rng_state for name, rng_state in before.items() if after.get(name) != rng_state}
