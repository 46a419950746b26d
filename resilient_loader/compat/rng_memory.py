"""Read the states of the global generators straight from their objects' memory.

The official calls of `random` and numpy take 50 to 75 µs together, and a state is saved before every sample. Copying
the same words from memory takes under 1 µs. That shortcut only reads, is checked against the official call when this
module is imported, and is dropped if they disagree.
"""

from __future__ import annotations

import ctypes
import random
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

PYTHON_WORDS = struct.Struct("=625I")  # The position, then the Mersenne Twister's key.
NUMPY_WORDS = struct.Struct("=624Ii")  # The key, then the position.
_NUMPY_GAUSS = struct.Struct("@id")  # Whether a normal variate is cached, and its value.

TwisterState = tuple[bytes, float | None]  # The packed words, and the cached normal variate.


def plain(value: Any) -> Any:
    """A generator's state with lists for arrays, so that it can be compared and stored as JSON."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def _memory(address: int, size: int) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * size).from_address(address)


def _official_python_state() -> TwisterState:
    _, (*key, position), gauss = random.getstate()
    return PYTHON_WORDS.pack(position, *key), gauss


def _official_numpy_state(generator: np.random.RandomState | None = None) -> TwisterState | dict[str, Any]:
    state: Any = (generator or np.random).get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return dict(plain(state))
    words = NUMPY_WORDS.pack(*state["state"]["key"].tolist(), state["state"]["pos"])
    return words, state["gauss"] if state["has_gauss"] else None


def _python_reader() -> Callable[[], TwisterState]:
    """Find the words inside the global `Random` object, by searching it for what the official call returns."""
    generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
    offset = _memory(id(generator), type(generator).__basicsize__).raw.index(_official_python_state()[0])
    words = _memory(id(generator) + offset, PYTHON_WORDS.size)
    return lambda: (words.raw, generator.gauss_next)


def _numpy_reader() -> Callable[[], TwisterState | dict[str, Any]]:
    """Find the cached normal variate inside a `RandomState`, by searching a probe for a marker put there."""
    probe, marker = np.random.RandomState(0), 0.123456789
    probe.set_state((*probe.get_state()[:3], 1, marker))  # type: ignore[index, arg-type]
    offset = _memory(id(probe), type(probe).__basicsize__).raw.index(struct.pack("=d", marker)) - 8

    def reader(generator: Any) -> Callable[[], TwisterState | dict[str, Any]]:
        bits = generator._bit_generator
        if type(bits) is not np.random.MT19937:
            raise ValueError("not a Mersenne Twister")
        words = _memory(bits.ctypes.state_address, NUMPY_WORDS.size)
        cache = _memory(id(generator) + offset, _NUMPY_GAUSS.size)

        def read() -> TwisterState | dict[str, Any]:
            if generator._bit_generator is not bits:  # `np.random.set_bit_generator` has replaced it.
                return _official_numpy_state()
            cached, gauss = _NUMPY_GAUSS.unpack(cache)
            return words.raw, gauss if cached else None

        return read

    if reader(probe)() != _official_numpy_state(probe):
        raise ValueError("an unknown layout")
    return reader(np.random.get_state.__self__)  # type: ignore[attr-defined]


def _shortcut_or_official(shortcut: Callable[[], Callable[[], Any]], official: Callable[[], Any]) -> Callable[[], Any]:
    try:
        return shortcut()
    except (AttributeError, ValueError):
        return official


# `TorchStateBytes.from_address(state.data_ptr()).raw` copies the tensor from `get_state()` without going through numpy.
TorchStateBytes = ctypes.c_char * torch.default_generator.get_state().numel()
read_python_state = _shortcut_or_official(_python_reader, _official_python_state)
read_numpy_state = _shortcut_or_official(_numpy_reader, _official_numpy_state)
