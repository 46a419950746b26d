"""Read the states of generators straight from their objects' memory.

The official calls of `random` and numpy take 50 to 75 µs together, and a state is saved before every sample. Copying
the same words from memory takes under 1 µs. That shortcut only reads, is checked against the official call when this
module is imported, and is dropped if they disagree.
"""

from __future__ import annotations

import ctypes
import random
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

PYTHON_WORDS = struct.Struct("=625I")  # The position, then the Mersenne Twister's key.
NUMPY_WORDS = struct.Struct("=624Ii")  # The key, then the position.
_NUMPY_GAUSS = struct.Struct("@id")  # Whether a normal variate is cached, and its value.

TwisterState = tuple[bytes, float | None]  # The packed words, and the cached normal variate.
Reader = Callable[[Any], Callable[[], Any]]  # Given a generator, it makes a function that reads its state.


def plain(value: Any) -> Any:
    """A generator's state with lists for arrays, so that it can be compared and stored as JSON."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def _memory(address: int, size: int) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * size).from_address(address)


def _official_python_state(generator: random.Random) -> TwisterState:
    _, (*key, position), gauss = random.Random.getstate(generator)
    return PYTHON_WORDS.pack(position, *key), gauss


def _official_numpy_state(generator: np.random.RandomState) -> TwisterState | dict[str, Any]:
    state: Any = np.random.RandomState.get_state(generator, legacy=False)
    if state["bit_generator"] != "MT19937":
        return dict(plain(state))
    words = NUMPY_WORDS.pack(*state["state"]["key"].tolist(), state["state"]["pos"])
    return words, state["gauss"] if state["has_gauss"] else None


def _python_shortcut() -> Reader:
    """Find the words inside a `Random` object, by searching a probe for what the official call returns."""
    probe = random.Random(0)
    offset = _memory(id(probe), type(probe).__basicsize__).raw.index(_official_python_state(probe)[0])

    def reader(generator: Any) -> Callable[[], TwisterState]:
        words = _memory(id(generator) + offset, PYTHON_WORDS.size)
        return lambda: (words.raw, getattr(generator, "gauss_next", None))

    return reader


def _numpy_shortcut() -> Reader:
    """Find the cached normal variate inside a `RandomState`, by searching a probe for a marker put there."""
    probe, marker = np.random.RandomState(0), 0.123456789
    probe.set_state((*probe.get_state()[:3], 1, marker))  # type: ignore[index, arg-type]
    offset = _memory(id(probe), type(probe).__basicsize__).raw.index(struct.pack("=d", marker)) - 8

    def reader(generator: Any) -> Callable[[], TwisterState | dict[str, Any]]:
        bits = generator._bit_generator
        if type(bits) is not np.random.MT19937:
            return partial(_official_numpy_state, generator)
        words = _memory(bits.ctypes.state_address, NUMPY_WORDS.size)
        cache = _memory(id(generator) + offset, _NUMPY_GAUSS.size)

        def read() -> TwisterState | dict[str, Any]:
            if generator._bit_generator is not bits:  # `np.random.set_bit_generator` has replaced it.
                return _official_numpy_state(generator)
            cached, gauss = _NUMPY_GAUSS.unpack(cache)
            return words.raw, gauss if cached else None

        return read

    if reader(probe)() != _official_numpy_state(probe):
        raise ValueError("an unknown layout")
    return reader


def _shortcut_or_official(shortcut: Callable[[], Reader], official: Callable[[Any], Any]) -> Reader:
    try:
        return shortcut()
    except (AttributeError, ValueError):
        return lambda generator: partial(official, generator)


# `TorchStateBytes.from_address(state.data_ptr()).raw` copies the tensor from `get_state()` without going through numpy.
TorchStateBytes = ctypes.c_char * torch.default_generator.get_state().numel()
python_reader = _shortcut_or_official(_python_shortcut, _official_python_state)
numpy_reader = _shortcut_or_official(_numpy_shortcut, _official_numpy_state)
read_python_state = python_reader(random.getstate.__self__)  # type: ignore[attr-defined]
read_numpy_state = numpy_reader(np.random.get_state.__self__)  # type: ignore[attr-defined]
