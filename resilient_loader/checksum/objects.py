"""Find the content of an object for a checksum, without running the user's code or changing the object.

A Python object is read by its attributes. One that keeps its content in native code is asked for what it would
pickle. Stored checksums depend on this file as they do on `version_2`.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import sys
from collections import deque
from itertools import islice
from pathlib import PurePath
from pickle import PickleBuffer
from types import GetSetDescriptorType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from resilient_loader.class_cache import per_class

MAX_SCALARS, MAX_BYTES = 4096, 1 << 20  # read of a list, and of a string or array, inside an object

_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")
_CALLED_BY_HOOKS = ("__getnewargs_ex__", "__getnewargs__", "__getattribute__", "__getattr__", "__iter__")
_NATIVE_FUNCTIONS = frozenset(
    {"method_descriptor", "wrapper_descriptor", "cython_function_or_method", "instancemethod"}
)
# These have pickle hooks in Python, which change nothing and leave out caches that differ between processes.
_TRUSTED_MODULES = ("pandas", "google.protobuf", "google._upb")
_TOOLS = (Dataset, ModuleType, np.random.RandomState, np.random.Generator, torch.Generator)


def is_tool(obj: object) -> bool:
    """A tokenizer, a transform or the source is no part of the sample that refers to it."""
    return callable(obj) or issubclass(type(obj), _TOOLS)


def parts_of(obj: Any) -> list[Any]:
    cls: Any = type(obj)
    for base in (str, int, float):
        if issubclass(cls, base):
            return list(base.__getnewargs__(obj))
    if issubclass(cls, deque):
        return [list(islice(deque.__iter__(obj), MAX_SCALARS))]
    if issubclass(cls, PurePath):
        return [PurePath.__str__(obj)]  # its slots hold caches
    if cls is MappingProxyType:
        return gc.get_referents(obj)
    if cls is PickleBuffer:
        return [obj.raw()]
    if issubclass(cls, io.BytesIO):
        return [io.BytesIO.getvalue(obj)]
    if (pil := sys.modules.get("PIL.Image")) and issubclass(cls, pil.Image):
        return _of_image(attributes_in(obj), pil)
    if cls.__module__ == "pyarrow.lib" and (hasattr(cls, "to_pylist") or hasattr(cls, "as_py")):
        # The pickle of a slice has the buffers of the whole table.
        return [obj.as_py()] if hasattr(cls, "as_py") else [len(obj), obj[:MAX_SCALARS].to_pylist()]
    if _may_be_asked(cls):
        with contextlib.suppress(Exception):
            _, arguments, *rest = obj.__reduce_ex__(5)  # this protocol copies no buffer
            return [*(part for part in arguments if not issubclass(type(part), type)), *rest[:1]]
    return [attributes_in(obj)]


def attributes_in(obj: object) -> dict[str, Any]:
    """The attributes and slots, except those that cache what the others determine."""
    attributes: dict[str, Any] = {}
    cls: type = type(obj)
    descriptors, caches = _layout(cls)
    for name, descriptor in descriptors:
        try:
            value = descriptor.__get__(obj)
        except AttributeError:
            continue
        attributes.update(dict.items(value) if name == "__dict__" else {name: value})
    for name in caches:
        attributes.pop(name, None)
    return attributes


@per_class
def _layout(cls: type) -> tuple[list[tuple[str, Any]], list[str]]:
    members = [item for base in cls.__mro__ for item in vars(base).items()]
    descriptors = [
        (name, member)
        for name, member in members
        if type(member) is MemberDescriptorType or (name == "__dict__" and type(member) is GetSetDescriptorType)
    ]
    caches = [name for name, member in members if type(member) is functools.cached_property]
    return descriptors, [*caches, "_hash", "_cache"]


@per_class
def _may_be_asked(cls: type) -> bool:
    """Whether the class has a way of its own to be pickled, and that runs no Python code of the user's."""
    hooks = [
        (name, base) for base in cls.__mro__[:-1] for name in (*_PICKLE_HOOKS, *_CALLED_BY_HOOKS) if name in vars(base)
    ]
    if cls.__module__.startswith(_TRUSTED_MODULES):
        return True
    return any(name in _PICKLE_HOOKS for name, _ in hooks) and all(
        type(vars(base)[name]).__name__ in _NATIVE_FUNCTIONS or base.__module__.startswith(_TRUSTED_MODULES[1:])
        for name, base in hooks
    )


def _first_bytes(fd: int) -> bytes:
    if hasattr(os, "pread"):
        return os.pread(fd, MAX_BYTES, 0)
    offset = os.lseek(fd, 0, os.SEEK_CUR)  # Windows has no fork that could share it.
    try:
        os.lseek(fd, 0, os.SEEK_SET)
        return os.read(fd, MAX_BYTES)
    finally:
        os.lseek(fd, offset, os.SEEK_SET)


def _of_image(attributes: dict[str, Any], pil: ModuleType) -> list[Any]:
    """An image that is not decoded yet is left so, because decoding closes its file and ends the use of `draft`."""
    header = [attributes.get("_mode") or attributes.get("mode"), attributes.get("_size")]
    if attributes.get("tile") and (file := attributes.get("fp")) is not None:
        if type(file) in (io.BufferedReader, io.BufferedRandom, io.FileIO):
            with contextlib.suppress(OSError, ValueError):  # a member of an archive has no descriptor
                return [header, _first_bytes(file.fileno())]
        return [header, file]
    plain = pil.Image()  # a subclass may override what `tobytes` calls
    vars(plain).update(attributes, palette=None)
    pixels = plain.tobytes()
    return [header, *(pixels[start : start + MAX_BYTES] for start in range(0, len(pixels), MAX_BYTES))]
