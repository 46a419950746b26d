"""Find the places in a graph, and list what has none.

A known client is opaque, and so is all that it holds.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import io
import itertools
import mmap
import socket
import threading
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from multiprocessing.managers import BaseProxy
from multiprocessing.shared_memory import SharedMemory
from multiprocessing.sharedctypes import SynchronizedBase
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from resilient_loader import random_state
from resilient_loader.recovery import places, values
from resilient_loader.recovery.places import Place
from resilient_loader.recovery.plain import MAX_BYTES, MAX_ITEMS
from resilient_loader.recovery.references import can_be_weak, is_light, reference_by_attribute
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
from resilient_loader.resources.named_code import OF_PYTHON, is_followed, is_native_class, native_packages
from resilient_loader.resources.object_graph import Node, ObjectGraph

_MOST_OBJECTS = 2000  # in long lists, such as shards, that get places of their own
_DEEP_ITEMS = 1_000_000
_SEQUENCE_ITERATORS = {type(iter(it)) for it in ([0], (0,), range(0), "", "é", b"")}
# Their classes only hold the user's own objects. Any other class of the standard library keeps its own books.
_PLAIN_HOLDERS = frozenset(
    {"argparse", "builtins", "collections", "functools", "resilient_loader", "torch", "types", "_thread"}
)
_OF_A_CLIENT = (socket.socket, threading.Thread)
_BUFFERS = (array.array, bytearray, memoryview)
_CTYPES = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)


class Opaque(NamedTuple):
    path: str
    address: int


@dataclass
class Places:
    """The places in a graph, the nearest first, and what is left over."""

    all: list[Place] = field(default_factory=list)
    opaque: list[Opaque] = field(default_factory=list)  # These may change unseen: native objects and clients.
    bulk: list[Node] = field(default_factory=list)  # These are too large to copy.

    def __len__(self) -> int:
        return len(self.all)

    def __post_init__(self) -> None:
        self.with_objects = [place for place in self.all if isinstance(place, places.Contents)]
        self.with_values = [place for place in self.all if not isinstance(place, places.Contents)]
        self.readers = [place.read for place in self.with_objects], [place.read for place in self.with_values]

    @classmethod
    def of(
        cls, graph: ObjectGraph, *, deep: bool = False, lasting: Collection[int] | None = None, holds_all: bool = False
    ) -> Places:
        """With `deep`, containers and arrays of up to a million items in all are copied too.

        A list or a dict lives as long as its place. So a heavy one gets none, unless its address is in `lasting`.
        """
        graph.take_up_objects(_MOST_OBJECTS)
        finder = _Finder(lasting, deep=deep)
        finder.keeps = (lambda obj: True) if holds_all else finder.keeps
        for node in graph.nodes:
            with contextlib.suppress(Exception):  # It is half built, closed, or of a subclass that refuses.
                finder.add(node)
        named = [places.Named(owner, names, finder.keeps) for owner, names in graph.namespaces.values() if names]
        return cls([*finder.found, *named], finder.opaque, finder.bulk)

    @classmethod
    def attributes_of(cls, objects: Iterable[Any]) -> Places:
        """Only the attributes of these very objects."""
        return cls([places.Members(Node(obj, type(obj).__name__, None), lambda value: True) for obj in objects])

    def only(self, chosen: Iterable[Place]) -> Places:
        return Places(list(chosen), self.opaque)


def holds_shared_memory(graph: ObjectGraph) -> bool:
    """Whether another process may change what the objects hold."""
    objects = [node.obj for node in graph.nodes]
    has_tensor = any(type(obj) is torch.Tensor and obj.layout is torch.strided and obj.is_shared() for obj in objects)
    return has_tensor or any(
        issubclass(type(obj), (SynchronizedBase, SharedMemory, BaseProxy, *_CTYPES)) for obj in objects
    )


def _watched_through_its_owner(node: Node) -> list[Place]:
    """An iterator, without keeping alive the shard that it reads."""
    owner, name = node.parent and node.parent.obj, node.step[1:]
    if not (values.is_iterator(node.obj) and can_be_weak(owner) and attributes_of(owner).get(name) is node.obj):
        return []
    place = values.OtherIterator(node)
    place.get = reference_by_attribute(owner, name)
    return [place]


class _Finder:
    """Decides for each node, after its parent, which places it has."""

    def __init__(self, lasting: Collection[int] | None, *, deep: bool) -> None:
        self.found: list[Place] = []
        self.opaque: list[Opaque] = []
        self.bulk: list[Node] = []
        self._lasting, self._room = lasting, _DEEP_ITEMS * deep  # items, for what would otherwise be bulk
        self._closed: set[Node | None] = set()  # Nothing below these has a place.
        self._native: set[Node | None] = set()  # Below these, only generators have.
        self._held = held = set[int]()  # the addresses of the objects that their places keep alive anyway
        self._datasets = datasets = set[int]()  # those that have been there from the start
        self.keeps: places.Keeps = lambda obj: id(obj) in held or is_light(obj, of_any_size=deep, alive=datasets)

    def add(self, node: Node) -> None:
        obj, found = node.obj, self._places_of(node)
        if found and not can_be_weak(obj):
            if not (self._lasting is None or id(obj) in self._lasting or is_light(obj, alive=self._datasets)):
                self.bulk.append(node)
                self.found += _watched_through_its_owner(node)
                return
            self._held.add(id(obj))
        self.found += found

    def _places_of(self, node: Node) -> list[Place]:
        obj, cls = node.obj, type(node.obj)
        if node.parent in self._closed:
            self._closed.add(node)
            return []
        if issubclass(cls, GENERATORS):
            random_state.state_reader(obj)()  # A subclass may have no state to read.
            return [values.RandomGenerator(node)] if random_state.is_own(obj) else []
        if node.parent in self._native:
            self._native.add(node)
            return []
        if issubclass(cls, CODE):
            return self._of_code(node)
        if cls is torch.Tensor or issubclass(cls, np.ndarray):
            return self._of_array(node)
        if layout_of(cls).is_opaque:
            self.bulk += [node] if package_of(cls.__module__) == "pandas" or issubclass(cls, torch.Tensor) else []
            return []
        if not is_followed(cls.__module__) and (found := self._of_standard_object(node)) is not None:
            self._closed.add(node)
            return found
        return self._of_instance(node)

    def _add_opaque(self, node: Node) -> list[Place]:
        self.opaque.append(Opaque(node.path, id(node.obj)))
        return []

    def _of_code(self, node: Node) -> list[Place]:
        if type(node.obj) is CACHED_FUNCTION:
            return [values.CacheEntries(node)]
        if type(node.obj) is not FunctionType or not is_followed(node.obj.__module__):
            return []
        kinds = [places.Slots] * bool(node.obj.__closure__), [places.Members] * bool(vars(node.obj))
        return [kind(node, self.keeps) for kind in itertools.chain(*kinds)]

    def _of_array(self, node: Node) -> list[Place]:
        obj = base = node.obj
        while issubclass(type(base), np.ndarray) and base.base is not None:
            base = base.base
        if type(obj) is torch.Tensor:
            is_readable = obj.is_cpu and obj.layout is torch.strided and obj.is_contiguous()
        elif not obj.flags.writeable:
            return []
        else:
            is_readable = obj.flags.c_contiguous and not obj.dtype.hasobject
        is_small = is_readable and (obj.nbytes <= MAX_BYTES or self._has_room(obj.nbytes // obj.itemsize))
        self.bulk += [] if is_small else [node]
        if not is_readable or not obj.nbytes:
            return []
        is_shared = (
            base.is_shared() if type(base) is torch.Tensor else not issubclass(type(base), np.ndarray | bytearray)
        )
        return [values.Shared(node) if is_shared else values.Array(node, is_whole=is_small)]

    def _of_standard_object(self, node: Node) -> list[Place] | None:
        """None for one that merely holds others."""
        obj, cls = node.obj, type(node.obj)
        if cls in _SEQUENCE_ITERATORS:
            return [values.IteratorPosition(node)]
        if cls is itertools.count and "." not in repr(obj):
            return [values.CountPosition(node)]
        if issubclass(cls, (SynchronizedBase, *_CTYPES)):
            return [values.Shared(node.child(obj.get_obj(), "", None) if issubclass(cls, SynchronizedBase) else node)]
        if issubclass(cls, io.IOBase | mmap.mmap):
            return self._of_file(node)
        if node.adapter is None and values.is_iterator(obj):
            return [values.OtherIterator(node)]
        lies_in_a_queue = node.is_per_thread and node.parent and not issubclass(type(node.parent.obj), threading.local)
        if cls in _BUFFERS or lies_in_a_queue or (cls.__module__ == "builtins" and cls not in OF_PYTHON):
            return self._add_opaque(node)  # The last is an extension's class that names no module.
        is_holder = package_of(cls.__module__) in _PLAIN_HOLDERS and (node.adapter is None or cls is threading.local)
        return None if is_holder else []

    def _of_file(self, node: Node) -> list[Place]:
        file = node.obj
        if file.closed or not (issubclass(type(file), mmap.mmap) or file.readable()):
            return []
        if issubclass(type(file), io.BytesIO | io.StringIO | mmap.mmap) or (file.seekable() and not file.writable()):
            return [values.FilePosition(node)]
        return self._add_opaque(node)

    def _of_instance(self, node: Node) -> list[Place]:
        obj, layout = node.obj, layout_of(type(node.obj))
        members, found = attributes_of(obj), list[Place]()
        is_dataset = node.parent is None or any(map(hasattr, itertools.repeat(type(obj)), ("__getitem__", "__iter__")))
        if is_dataset and layout.container is None and (self._lasting is None or id(obj) in self._lasting):
            self._datasets.add(id(obj))
        is_client = issubclass(type(obj), (io.IOBase, *_OF_A_CLIENT)) or node.adapter is not None
        if not (is_dataset or is_client):
            is_client = any(issubclass(type(member), _OF_A_CLIENT) for member in list(members.values()))
        if is_client and not issubclass(type(obj), threading.local):  # Its books must agree with another party's.
            self._closed.add(node)
            return self._add_opaque(node)
        is_beside_native_code = is_followed(module := type(obj).__module__) and package_of(module) in native_packages()
        is_native = is_native_class(type(obj)) or (is_beside_native_code and not callable(obj))
        if is_native and not is_dataset and layout.container is None:  # Likewise, with that code's.
            self._native.add(node)
            return [] if callable(obj) else [*self._add_opaque(node), *[values.Numbers(node)] * bool(members)]
        if layout.get_dict is not None:
            found.append(places.Members(node, self.keeps))
        if is_followed(type(obj).__module__) and places.Slots.of(obj):
            found.append(places.Slots(node, self.keeps))
        if layout.container is not None:
            return found + self._of_container(node, layout.container)
        return found + (self._add_opaque(node) if is_native_class(type(obj)) else [])

    def _of_container(self, node: Node, base: Any) -> list[Place]:
        length = base.__len__(node.obj)
        is_small = length <= MAX_ITEMS or self._has_room(length)
        is_flat = is_small and SCALARS.issuperset(map(type, items_of(node.obj, 0, length)[1]))
        if node.unread_from is not None and not is_flat:
            self.bulk.append(node)
        if base is tuple or base is frozenset:
            return []
        return [places.Items(node, self.keeps) if is_small else places.Extent(node)]

    def _has_room(self, items: int) -> bool:
        fits = items <= self._room
        self._room -= items if fits else 0
        return fits
