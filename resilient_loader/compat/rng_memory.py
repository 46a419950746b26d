"""Read the states of generators straight from their objects' memory.

The official calls of `random` and numpy take 50 to 75 µs together, and torch's 1.5 µs, and a state is saved before
every sample. Copying the same words from memory takes under 1 µs. That shortcut only reads, is checked against the
official call when this module is imported, and is dropped if they disagree.
"""

from __future__ import annotations

import contextlib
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
_TORCH_MEMORY = struct.Struct("=Qi?3xI624I4xf?3xd?")  # Seed, left, seeded, next, key, and two cached normal variates.
_TORCH_STATE = struct.Struct("=QiiQ624Q8xd8xi4xf?3x")  # The same, as `get_state` lays it out.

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


def official_torch_state(generator: torch.Generator = torch.default_generator) -> bytes:
    state = generator.get_state()
    return _TorchStateBytes.from_address(state.data_ptr()).raw  # `numpy()` would take twice as long.


def _torch_state_from(memory: bytes) -> bytes:
    seed, left, seeded, position, *key, single, has_single, double, has_double = _TORCH_MEMORY.unpack(memory)
    left = max(1, min(left, len(key) + 1 - position))  # Another thread may have been in the middle of a draw.
    cached = double if has_double else 0.0, has_double, single if has_single else 0.0, has_single
    return _TORCH_STATE.pack(seed, left, seeded, position, *key, *cached)


def _torch_shortcut() -> tuple[Callable[[], bytes], Callable[[bytes], bytes]]:
    """A function that copies the global generator's memory, and one that makes the official state from a copy."""
    probe = torch.Generator().manual_seed(seed := 0x1234_5678_9ABC_DEF0)
    with contextlib.suppress(AttributeError, ValueError):
        offset = _memory(probe._cdata, 256).raw.index(struct.pack("=Q", seed))  # type: ignore[attr-defined]
        memory, agreed = _memory(probe._cdata + offset, _TORCH_MEMORY.size), []  # type: ignore[attr-defined]
        for dtype in (torch.float32, torch.float64) * 2:
            torch.randn(1, generator=probe, dtype=dtype, device="cpu")
            agreed.append(_torch_state_from(memory.raw) == official_torch_state(probe))
        if all(agreed):
            words = _memory(torch.default_generator._cdata + offset, _TORCH_MEMORY.size)  # type: ignore[attr-defined]
            return partial(getattr, words, "raw"), _torch_state_from
    return official_torch_state, bytes


def read_torch_state() -> bytes:
    """The global generator's official state. It is asked for only if the generator has moved since the last call."""
    global _latest_torch_state
    memory, (known, state) = copy_torch_memory(), _latest_torch_state
    if memory != known:
        state = official_torch_state()
        if memory == copy_torch_memory():  # No other thread has drawn in between.
            _latest_torch_state = memory, state
    return state


def _shortcut_or_official(shortcut: Callable[[], Reader], official: Callable[[Any], Any]) -> Reader:
    try:
        return shortcut()
    except (AttributeError, ValueError):
        return lambda generator: partial(official, generator)


_TorchStateBytes = ctypes.c_char * torch.default_generator.get_state().numel()
_latest_torch_state = b"", b""
copy_torch_memory, torch_state_from = _torch_shortcut()
python_reader = _shortcut_or_official(_python_shortcut, _official_python_state)
numpy_reader = _shortcut_or_official(_numpy_shortcut, _official_numpy_state)
read_python_state = python_reader(random.getstate.__self__)  # type: ignore[attr-defined]
read_numpy_state = numpy_reader(np.random.get_state.__self__)  # type: ignore[attr-defined]
