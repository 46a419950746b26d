"""Find the places in a graph, and list what has none.

A known client is opaque, and so is all that it holds.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import itertools
import mmap
import socket
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from multiprocessing.sharedctypes import SynchronizedBase
from types import FunctionType, GeneratorType
from typing import Any

import numpy as np
import torch

from resilient_loader import random_state
from resilient_loader.recovery import places
from resilient_loader.recovery.places import Place
from resilient_loader.recovery.plain import MAX_BYTES, MAX_ITEMS
from resilient_loader.resources.edges import (
    CACHED_FUNCTION,
    CODE,
    GENERATORS,
    SCALARS,
    attributes_of,
    items_of,
    layout_of,
    package_of,
)
from resilient_loader.resources.named_code import is_followed
from resilient_loader.resources.object_graph import Node, ObjectGraph

_MOST_OBJECTS = 2000  # in long lists, such as shards, that get places of their own
_DEEP_ITEMS = 1_000_000
_SEQUENCE_ITERATORS = {type(iter(it)) for it in ([0], (0,), range(0), "", "é", b"")}
# Their classes only hold the user's own objects. Any other class of the standard library keeps its own books.
_PLAIN_HOLDERS = frozenset(
    {"argparse", "builtins", "collections", "functools", "resilient_loader", "torch", "types", "_thread"}
)
_OF_A_CLIENT = (socket.socket, threading.Thread)
_CTYPES = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)


@dataclass
class Places:
    """The places in a graph, the nearest first, and what is left over."""

    all: list[Place] = field(default_factory=list)
    opaque: list[Node] = field(default_factory=list)  # These may change unseen: iterators, native objects, clients.
    bulk: list[Node] = field(default_factory=list)  # These are too large to copy.

    def __len__(self) -> int:
        return len(self.all)

    def __post_init__(self) -> None:
        self.with_objects = [place for place in self.all if place.holds_objects]
        self.with_values = [place for place in self.all if not place.holds_objects]
        self.readers = [place.read for place in self.with_objects], [place.read for place in self.with_values]

    @classmethod
    def of(cls, graph: ObjectGraph, *, deep: bool = False) -> Places:
        """With `deep`, containers and arrays of up to a million items in all are copied too."""
        graph.take_up_objects(_MOST_OBJECTS)
        finder = _Finder(_DEEP_ITEMS if deep else 0)
        for node in graph.nodes:
            with contextlib.suppress(Exception):  # It is half built, closed, or of a subclass that refuses.
                finder.found += finder.places_of(node)
        named = [places.Named(owner, names) for owner, names in graph.namespaces.values() if names]
        return cls([*finder.found, *named], finder.opaque, finder.bulk)

    @classmethod
    def attributes_of(cls, objects: Iterable[Any]) -> Places:
        """Only the attributes of these very objects."""
        return cls([places.Members(Node(obj, type(obj).__name__, None), attributes_of(obj)) for obj in objects])

    def only(self, chosen: Iterable[Place]) -> Places:
        return Places(list(chosen), self.opaque, self.bulk)


class _Finder:
    """Decides for each node, after its parent, which places it has."""

    def __init__(self, room: int) -> None:
        self.found: list[Place] = []
        self.opaque: list[Node] = []
        self.bulk: list[Node] = []
        self._room = room  # items, for what would otherwise be bulk
        self._closed: set[Node | None] = set()  # nothing below these has a place

    def places_of(self, node: Node) -> list[Place]:
        obj, cls = node.obj, type(node.obj)
        if node.parent in self._closed:
            self._closed.add(node)
            return []
        if issubclass(cls, CODE):
            return self._of_code(node)
        if issubclass(cls, GENERATORS):
            random_state.state_reader(obj)()  # A subclass may have no state to read.
            return [places.RandomGenerator(node)] if random_state.is_own(obj) else []
        if cls is torch.Tensor or issubclass(cls, np.ndarray):
            return self._of_array(node)
        if layout_of(cls).is_opaque:
            self.bulk += [node] if package_of(cls.__module__) == "pandas" or issubclass(cls, torch.Tensor) else []
            return []
        if not is_followed(cls.__module__) and (found := self._of_standard_object(node)) is not None:
            self._closed.add(node)
            return found
        return self._of_instance(node)

    def _of_code(self, node: Node) -> list[Place]:
        if type(node.obj) is CACHED_FUNCTION:
            return [places.CacheSize(node)]
        if type(node.obj) is not FunctionType or not is_followed(node.obj.__module__):
            return []
        cells = [places.Described.cells(node)] if node.obj.__closure__ else []
        return [*cells, places.Members(node, vars(node.obj))] if vars(node.obj) else [*cells]

    def _of_array(self, node: Node) -> list[Place]:
        array = base = node.obj
        while issubclass(type(base), np.ndarray) and base.base is not None:
            base = base.base
        if type(array) is torch.Tensor:
            is_readable = array.is_cpu and array.layout is torch.strided and array.is_contiguous()
        elif not array.flags.writeable:
            return []
        else:
            is_readable = array.flags.c_contiguous and not array.dtype.hasobject
        is_small = is_readable and (array.nbytes <= MAX_BYTES or self._has_room(array.nbytes // array.itemsize))
        self.bulk += [] if is_small else [node]
        if not is_readable or not array.nbytes:
            return []
        is_shared = (
            base.is_shared() if type(base) is torch.Tensor else not issubclass(type(base), np.ndarray | bytearray)
        )
        return [places.Shared(node, array) if is_shared else places.Array(node, is_whole=is_small)]

    def _of_standard_object(self, node: Node) -> list[Place] | None:
        """None for one that merely holds others."""
        obj, cls = node.obj, type(node.obj)
        if cls in _SEQUENCE_ITERATORS:
            return [places.IteratorPosition(node)]
        if cls is itertools.count and "." not in repr(obj):
            return [places.CountPosition(node)]
        if issubclass(cls, (SynchronizedBase, *_CTYPES)):
            return [places.Shared(node, obj.get_obj() if issubclass(cls, SynchronizedBase) else obj)]
        if issubclass(cls, io.IOBase | mmap.mmap):
            return self._of_file(node)
        if cls is bytearray or (node.adapter is None and "__next__" in vars(cls)):
            self.opaque.append(node)
            return [places.GeneratorFrame(node)] if cls is GeneratorType else []
        if node.is_per_thread and node.parent and not issubclass(type(node.parent.obj), threading.local):
            self.opaque.append(node)  # It lies in a queue.
            return []
        is_holder = package_of(cls.__module__) in _PLAIN_HOLDERS and (node.adapter is None or cls is threading.local)
        return None if is_holder else []

    def _of_file(self, node: Node) -> list[Place]:
        file = node.obj
        if file.closed or not (issubclass(type(file), mmap.mmap) or file.readable()):
            return []
        if issubclass(type(file), io.BytesIO | io.StringIO | mmap.mmap) or (file.seekable() and not file.writable()):
            return [places.FilePosition(node)]
        self.opaque.append(node)
        return []

    def _of_instance(self, node: Node) -> list[Place]:
        obj, layout = node.obj, layout_of(type(node.obj))
        members, found = attributes_of(obj), list[Place]()
        is_dataset = node.parent is None or any(map(hasattr, itertools.repeat(type(obj)), ("__getitem__", "__iter__")))
        is_client = issubclass(type(obj), (io.IOBase, *_OF_A_CLIENT)) or node.adapter is not None
        if not (is_dataset or is_client):
            is_client = any(issubclass(type(member), _OF_A_CLIENT) for member in list(members.values()))
        if not (is_dataset or is_client) and layout.container is None and _is_native(type(obj)):
            self._closed.add(node)
            self.opaque += [] if callable(obj) else [node]
            return []
        if is_client and not issubclass(type(obj), threading.local):  # Its books must agree with another party's.
            self._closed.add(node)
            self.opaque.append(node)
            return []
        if layout.get_dict is not None:
            found.append(places.Members(node, members))
        slots = {name: (slot, obj) for name, slot in layout.slots if "__slots__" in vars(slot.__objclass__)}
        if slots and is_followed(type(obj).__module__):
            found.append(places.Described(node, slots))
        if layout.container is not None:
            found += self._of_container(node, layout.container)
        elif _is_native(type(obj)) and not callable(obj):
            self.opaque.append(node)
        return found

    def _of_container(self, node: Node, base: Any) -> list[Place]:
        length = base.__len__(node.obj)
        is_small = length <= MAX_ITEMS or self._has_room(length)
        is_flat = is_small and SCALARS.issuperset(map(type, items_of(node.obj, 0, length)[1]))
        if node.unread_from is not None and not is_flat:
            self.bulk.append(node)
        if base is tuple or base is frozenset:
            return []
        return [places.Items(node) if is_small else places.Extent(node)]

    def _has_room(self, items: int) -> bool:
        fits = items <= self._room
        self._room -= items if fits else 0
        return fits


def _is_native(cls: type) -> bool:
    """Whether an extension's code keeps a part of each instance to itself, as the size of the instances shows."""
    extensions = (base for base in cls.__mro__ if is_followed(base.__module__) or base.__module__ == "builtins")
    return any(_adds_native_fields(base) for base in extensions if base.__module__ != "builtins" or _is_heap_type(base))


def _adds_native_fields(cls: type) -> bool:
    pointers = len(vars(cls).get("__slots__", ())) + ("__dict__" in vars(cls)) + ("__weakref__" in vars(cls))
    return cls.__basicsize__ - (cls.__base__ or object).__basicsize__ > pointers * ctypes.sizeof(ctypes.c_void_p)


def _is_heap_type(cls: type) -> bool:
    """An extension's class that names no module seems to be one of the built-ins, which are not made on the heap."""
    return bool(cls.__flags__ & 1 << 9)
