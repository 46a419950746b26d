"""Save and restore the global generators of torch, `random` and `numpy.random`.

A retry needs the state from just before its sample, so saving must be cheap. The official calls of `random` and numpy
take 50 to 75 µs together; copying the same words from memory takes under 1 µs. That shortcut only reads, is checked
against the official call when this module is imported, and is dropped if they disagree.
"""

from __future__ import annotations

import contextlib
import ctypes
import random
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

_PYTHON_WORDS = struct.Struct("=625I")  # the position, then the Mersenne Twister's key
_NUMPY_WORDS = struct.Struct("=624Ii")  # the key, then the position
_NUMPY_GAUSS = struct.Struct("@id")  # whether a normal variate is cached, and its value

_Twister = tuple[bytes, float | None]  # the words, and the cached normal variate


class GlobalRngState(NamedTuple):
    """Equal when the generators are. A part that is None is left alone by `restore`."""

    torch: bytes | None
    python: _Twister | None
    numpy: _Twister | dict[str, Any] | None  # a dict after `np.random.set_bit_generator`

    def where_moved(self, later: GlobalRngState) -> GlobalRngState:
        """Only the parts that differ in `later`."""
        return GlobalRngState._make(mine if mine != theirs else None for mine, theirs in zip(self, later, strict=True))


def save() -> GlobalRngState:
    state = _get_torch()
    return GlobalRngState(_TorchWords.from_address(state.data_ptr()).raw, _save_python(), _save_numpy())


def restore(state: GlobalRngState) -> None:
    if state.torch is not None:
        set_state_of(torch.default_generator, state.torch)
    if state.python is not None:
        position, *key = _PYTHON_WORDS.unpack(state.python[0])
        random.setstate((3, (*key, position), state.python[1]))
    if isinstance(state.numpy, dict):
        np.random.set_state(state.numpy)
    elif state.numpy is not None:
        (*key, position), gauss = _NUMPY_WORDS.unpack(state.numpy[0]), state.numpy[1]
        np.random.set_state(("MT19937", np.array(key, np.uint32), position, int(gauss is not None), gauss or 0.0))


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Undo the draws made inside the block."""
    before = save()
    try:
        yield
    finally:
        restore(before.where_moved(save()))


def is_own(generator: object) -> bool:
    """Whether a generator object has a state, and is none of the three global ones."""
    shared = (random.getstate.__self__, np.random.get_state.__self__, torch.default_generator)  # type: ignore[attr-defined]
    return not isinstance(generator, random.SystemRandom) and all(generator is not other for other in shared)


def state_of(generator: Any) -> Any:
    """The state of a generator object of any of the three libraries, in a form that can be compared."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    legacy = isinstance(generator, np.random.RandomState)
    return plain(generator.get_state(legacy=False) if legacy else generator.bit_generator.state)


def set_state_of(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def plain(value: Any) -> Any:
    """A generator's state with lists for arrays, so that it can be compared and stored as JSON."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def _memory(address: int, size: int) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * size).from_address(address)


def _ask_python() -> _Twister:
    _, (*key, position), gauss = random.getstate()
    return _PYTHON_WORDS.pack(position, *key), gauss


def _ask_numpy(generator: np.random.RandomState | None = None) -> _Twister | dict[str, Any]:
    state: Any = (generator or np.random).get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return dict(plain(state))
    words = _NUMPY_WORDS.pack(*state["state"]["key"].tolist(), state["state"]["pos"])
    return words, state["gauss"] if state["has_gauss"] else None


def _python_reader() -> Callable[[], _Twister]:
    generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
    offset = _memory(id(generator), type(generator).__basicsize__).raw.index(_ask_python()[0])
    words = _memory(id(generator) + offset, _PYTHON_WORDS.size)
    return lambda: (words.raw, generator.gauss_next)


def _numpy_reader() -> Callable[[], _Twister | dict[str, Any]]:
    probe, marker = np.random.RandomState(0), 0.123456789
    probe.set_state((*probe.get_state()[:3], 1, marker))  # type: ignore[index, arg-type]
    offset = _memory(id(probe), type(probe).__basicsize__).raw.index(struct.pack("=d", marker)) - 8

    def reader(generator: Any) -> Callable[[], _Twister | dict[str, Any]]:
        bits = generator._bit_generator
        if type(bits) is not np.random.MT19937:
            raise ValueError("not a Mersenne Twister")
        words = _memory(bits.ctypes.state_address, _NUMPY_WORDS.size)
        cache = _memory(id(generator) + offset, _NUMPY_GAUSS.size)

        def read() -> _Twister | dict[str, Any]:
            if generator._bit_generator is not bits:
                return _ask_numpy()
            cached, gauss = _NUMPY_GAUSS.unpack(cache)
            return words.raw, gauss if cached else None

        return read

    if reader(probe)() != _ask_numpy(probe):
        raise ValueError("an unknown layout")
    return reader(np.random.get_state.__self__)  # type: ignore[attr-defined]


def _fastest(shortcut: Callable[[], Callable[[], Any]], official: Callable[[], Any]) -> Callable[[], Any]:
    try:
        return shortcut()
    except (AttributeError, ValueError):
        return official


_get_torch = torch.default_generator.get_state
_TorchWords = ctypes.c_char * _get_torch().numel()
_save_python = _fastest(_python_reader, _ask_python)
_save_numpy = _fastest(_numpy_reader, _ask_numpy)
