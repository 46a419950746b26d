"""Find what a dataset can reach: through attributes, containers, closures, and the globals that its code names.

The walk is breadth-first and bounded, so its cost does not grow with the data. It runs none of the user's code: no
property, no `__getattr__` and no overridden `__iter__`.

The items of a large container are surveyed in chunks. A chunk that holds nothing but more of the same plain objects is
put aside, and is walked only when someone asks for a class that lies in it.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import BuiltinFunctionType, CellType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from resilient_loader.resources.adapters import Adapter, loaded_adapters
from resilient_loader.resources.edges import (
    CODE,
    COLLECTIONS,
    GENERATORS,
    HOOK,
    INTO_A_CACHE,
    LARGE_CONTAINER,
    MAX_ITEMS_READ,
    SCALAR_IDS,
    Edge,
    attribute_edges,
    attributes_of,
    item_edges,
    items_of,
    layout_of,
    package_of,
)
from resilient_loader.resources.named_code import (
    CONSTRUCTORS,
    Namespace,
    class_data,
    globals_named,
    is_followed,
    may_be_called,
    methods_of,
    names_in,
    native_packages,
)
from resilient_loader.resources.survey import survey

# The walk stops after this many objects. Each handle, hook or dataset that it meets allows a few more.
_MAX_VISITS = 10_000
_MAX_CODE_VISITS = 50  # in each package, of the functions and classes that only other code leads to
_MAX_FOREIGN_VISITS = 200  # of the objects below the globals of a package that only other packages' code leads to
_MAX_ITEMS = 100_000  # read from a container of shards or datasets
_CHUNK = 256  # items
_SURVEYED_PER_VISIT = 64  # references, which take about as long
_DATA = frozenset(map(id, (dict, *COLLECTIONS)))
# These methods are called by torch, by the standard library or by the loader.
_ENTRY_POINTS = ("forward", "run", "state_dict", "load_state_dict", HOOK)


@dataclass(eq=False, slots=True)
class Node:
    """An object in the graph, and the shortest path to it."""

    obj: Any
    step: str  # how the parent leads to it, such as ".conn" or "[3]"
    parent: Node | None
    adapter: Adapter | None = None
    holders: list[tuple[Any, Any]] = field(default_factory=list)  # each container that has it, with its key
    unread_from: int | None = None  # where the rest of a container begins, if only its first items were read
    matches_below: int = 0  # handles, hooks and datasets that were reached through it
    deferred: bool = False  # it lies in a large container
    package: str = ""  # that of the last module on the way to it, if there is one
    width: int = MAX_ITEMS_READ  # how many items to read of a large container here: the more siblings, the fewer
    in_handle: bool = False  # it is a part of another handle, whose adapter is then responsible for it
    is_per_thread: bool = False  # it lies in a `threading.local` or a queue, so only one thread has it at a time
    is_cached: bool = False  # it lies in what an `lru_cache` has been given or has returned, and has no name of its own

    @property
    def path(self) -> str:
        """How the user would name it: `dataset.reader.conn`, or `module.name` for a global."""
        steps, ancestor = [self.step], self.parent
        while ancestor is not None and not steps[-1][:1].isidentifier():
            steps.append(ancestor.step)
            ancestor = ancestor.parent
        return "".join(reversed(steps))

    @property
    def is_global(self) -> bool:
        return bool(self.package)

    @property
    def is_shared(self) -> bool:
        """Whether several threads can get at it, with no client in between."""
        return not self.in_handle and not self.is_per_thread

    def child(self, obj: object, step: str, width: int | None) -> Node:
        """`width` is given for an item of a large container."""
        child = Node(obj, step, self, deferred=self.deferred or width is not None, width=width or self.width)
        is_named = step[:1].isidentifier()
        is_a_global = is_named and (type(self.obj) is not FrameType or "." in step)
        child.package = package_of(step) if is_a_global else self.package
        child.in_handle = self.in_handle or (self.adapter is not None and not self.adapter.one_thread_per_part)
        child.is_per_thread = self.is_per_thread or (self.adapter is not None and self.adapter.one_thread_per_part)
        child.is_cached = (self.is_cached or step == INTO_A_CACHE) and not is_named and type(obj) is not FunctionType
        return child

    def replace(self, new: object) -> None:
        """Put `new` wherever the graph has this object, except in tuples and sets."""
        for holder, key in self.holders:
            if isinstance(holder, dict | list):
                holder[key] = new
            elif isinstance(holder, CellType | type):
                setattr(holder, key, new)
            elif isinstance(key, MemberDescriptorType):
                key.__set__(holder, new)
        self.obj = new


class _Chunk(NamedTuple):
    """Some items of a large container."""

    container: Node
    keys: Sequence[Any]
    items: Sequence[Any]
    width: int


class ObjectGraph:
    """The objects that can be reached from some named roots, as they are when the graph is made.

    `handles` has those with an adapter, `hooked` those with a `reinit_resources` method, and `generators` the random
    number generators. `namespaces` has the modules and classes whose values the code may use, with the names of those.
    Any process or thread may make one. The objects in `stop_at` are not entered. Of a large
    container, at most `width` items are read.

        graph = ObjectGraph({"dataset": dataset})
        [node.path for node in graph.handles]  # ["dataset.session", "dataset.index.file"]
    """

    def __init__(
        self, roots: Mapping[str, object], stop_at: Iterable[object] = (), width: int = MAX_ITEMS_READ
    ) -> None:
        self.handles: list[Node] = []
        self.hooked: list[Node] = []
        self.generators: list[Node] = []
        self.namespaces: dict[int, tuple[Namespace | type, dict[str, None]]] = {}
        self.names = set(_ENTRY_POINTS)  # all that the code names
        self._adapters = {id(cls): adapter for cls, adapter in loaded_adapters().items()}
        self._traits: dict[int, tuple[Adapter | None, bool]] = {}
        self._seen = {id(obj): Node(obj, "", None) for obj in stop_at}
        self._queue: deque[Node] = deque()
        self._deferred: deque[Node] = deque()
        self._code: deque[Node] = deque()
        self._uncalled: dict[str, list[tuple[Node, Any]]] = {}  # methods that nothing has named yet, with their classes
        self._chunks: deque[_Chunk] = deque()
        self._put_aside: list[tuple[_Chunk, set[type]]] = []
        self._wanted: tuple[type, ...] = ()  # No chunk with one of these is put aside.
        self._visited_classes: set[int] = set()
        self._visits_left, self._code_visits = _MAX_VISITS, Counter[str]()
        self.own_packages, self._foreign_visits = {"__main__", "__mp_main__"}, Counter[str]()
        self._has_cut_a_list = False
        self._enqueue(None, [(name, obj, None, None) for name, obj in roots.items()])
        for root in self._queue:
            root.width = width
        self._walk()

    @property
    def nodes(self) -> list[Node]:
        """The nodes walked so far. Every class within reach has an instance among them."""
        return list(self._seen.values())

    @property
    def shards_put_aside(self) -> list[Any]:
        """The items of long lists of datasets that have no node."""
        of_datasets = (chunk for chunk, classes in self._put_aside if any(issubclass(it, Dataset) for it in classes))
        return [item for chunk in of_datasets for item in chunk.items]

    @property
    def has_all_datasets(self) -> bool:
        """False if the walk has reached one of its bounds."""
        return self._visits_left > 0 and not self._has_cut_a_list

    @property
    def is_whole(self) -> bool:
        """Whether every object within reach has a node."""
        has_cut_code = max(self._code_visits.values(), default=0) > _MAX_CODE_VISITS
        has_cut_code |= max(self._foreign_visits.values(), default=0) > _MAX_FOREIGN_VISITS
        is_cut_short = has_cut_code or self._put_aside or not self.has_all_datasets
        return not (is_cut_short or any(map(_has_unread_items, self._seen.values())))

    def instances(self, cls: Any) -> list[Node]:
        """`cls` is a class or a tuple of classes."""
        self.take_up(cls)
        return [node for node in self._seen.values() if issubclass(type(node.obj), cls)]

    def branches(self, is_top: Callable[[Node], object]) -> set[Node]:
        """The nodes that `is_top` accepts, and all to which the shortest path leads through one."""
        found: set[Node] = set()
        for node in self.nodes:
            if node.parent in found or is_top(node):
                found.add(node)
        return found

    def path_of(self, obj: object) -> str | None:
        if id(obj) not in self._seen:
            self.take_up(type(obj))
        node = self._seen.get(id(obj))
        return node.path if node else None

    def take_up(self, cls: Any) -> None:
        """Walk the chunks that were put aside, and that hold an instance of `cls`."""
        self._wanted += (cls,)
        put_aside, self._put_aside = self._put_aside, []
        for chunk, classes in put_aside:
            if any(issubclass(found, cls) for found in classes):
                self._chunks.append(chunk)
            else:
                self._put_aside.append((chunk, classes))
        self._walk()

    def take_up_objects(self, most: int) -> None:
        """Walk the chunks that hold objects with methods of their own, unless those have more than `most` items."""
        classes = {cls for _, found in self._put_aside for cls in found if is_followed(cls.__module__)}
        if classes and sum(len(chunk.items) for chunk, found in self._put_aside if found & classes) <= most:
            self.take_up(tuple(classes))

    def _walk(self) -> None:
        """Objects come before code, and both before bulk data, which may use up the visits."""
        while self._visits_left > 0:
            try:
                if self._queue:
                    self._visit(self._queue.popleft())
                elif self._code:
                    self._visit(self._code.popleft())
                elif self._deferred:
                    self._visit(self._deferred.popleft())
                elif self._chunks:
                    self._visit_chunk(self._chunks.popleft())
                elif not self._read_uncalled_methods():
                    return
            except Exception:  # Another thread may be editing a container, and a handle may be of an unknown version.
                pass
            self._visits_left -= 1

    def _enqueue(self, parent: Node | None, edges: Iterable[Edge], width: int | None = None) -> None:
        for step, obj, holder, key in edges:
            if id(cls := type(obj)) in SCALAR_IDS or (cls is BuiltinFunctionType and _is_a_modules(obj)):
                continue
            node = self._seen.get(id(obj))
            if node is None:
                node = self._seen[id(obj)] = parent.child(obj, step, width) if parent else Node(obj, step, None)
                if node.deferred or (step[:1] == "[" and id(cls) in _DATA):
                    self._deferred.append(node)
                elif node.is_global and issubclass(cls, FunctionType | type):
                    self._code_visits[package := package_of(obj.__module__)] += 1
                    if self._code_visits[package] <= _MAX_CODE_VISITS:
                        self._code.append(node)
                else:
                    self._queue.append(node)
            node.holders.append((holder, key))

    def _visit(self, node: Node) -> None:
        obj, cls = node.obj, type(node.obj)
        if not node.package:
            self.own_packages.add(package_of(obj.__module__ if cls is FunctionType else cls.__module__))
        elif node.package not in self.own_packages:
            self._foreign_visits[node.package] += 1
            if self._foreign_visits[node.package] > _MAX_FOREIGN_VISITS:
                return
        self._visited_classes.add(id(cls))
        node.adapter, has_hook = self._traits_of(cls)
        hooked = not issubclass(cls, (type, ModuleType)) and (has_hook or HOOK in attributes_of(obj))
        if hooked:
            self.hooked.append(node)
        if issubclass(cls, GENERATORS):
            self.generators.append(node)
        if node.adapter or hooked or issubclass(cls, Dataset):
            self._visits_left += 32
            self._note_match(node.parent)
        if node.adapter:
            if node.adapter.thread_unsafe and node.is_per_thread:
                node.adapter = replace(node.adapter, thread_unsafe=None)
            self.handles.append(node)
            parts = node.adapter.parts(obj) if node.adapter.parts else ()
            self._enqueue(node, [("", part, None, None) for part in parts])
            # Only a subclass can hold something that the adapter has not listed.
            if not is_followed(cls.__module__):
                return
        self._enqueue(node, attribute_edges(obj))
        if issubclass(cls, CODE):
            self._visit_code(node)
        layout = layout_of(cls)
        if layout.container is None or layout.is_opaque:
            return
        if layout.container.__len__(obj) <= LARGE_CONTAINER:
            self._enqueue(node, item_edges(obj, *items_of(obj, 0, LARGE_CONTAINER)))
        else:
            # The first items are walked, so that the surveys of the rest find their classes and functions known.
            self._enqueue(node, item_edges(obj, *items_of(obj, 0, 2)), _width_inside(node))
            self._add_chunks(node, 2, node.width)
            node.unread_from = node.width

    def _visit_code(self, node: Node) -> None:
        obj, cls = node.obj, type(node.obj)
        if cls is FunctionType or cls is FrameType:
            code, namespace = (obj.__code__, obj.__globals__) if cls is FunctionType else (obj.f_code, obj.f_globals)
            self._add_globals(node, globals_named(code, namespace))
            if is_followed(namespace.get("__name__")):
                self.names |= (names := names_in(code))
                for name in sorted(self._uncalled.keys() & names):
                    for owner, method in self._uncalled.pop(name):
                        self._enqueue(owner, [(f".{name}", method, None, None)])
        elif issubclass(cls, type):
            for base in obj.__mro__:
                if is_followed(base.__module__):
                    self._visit_class(node, base)
        elif issubclass(cls, ModuleType) and is_followed((members := attributes_of(obj)).get("__name__")):
            self._add_globals(node, ((members, name) for name in list(members) if name[:2] != "__"), with_code=False)

    def _visit_class(self, node: Node, base: type) -> None:
        if id(base) in self.namespaces:
            return
        self.namespaces[id(base)] = base, dict.fromkeys(names := class_data(base))
        self._enqueue(node, [(f".{name}", vars(base)[name], base, name) for name in names])
        may_be_built = node.is_global and id(node.obj) not in self._visited_classes
        for name, method in methods_of(base):
            if may_be_called(name, self.names) or (may_be_built and name in CONSTRUCTORS):
                self._enqueue(node, [(f".{name}", method, None, None)])
            elif name not in CONSTRUCTORS:
                self._uncalled.setdefault(name, []).append((node, method))

    def _read_uncalled_methods(self) -> bool:
        """An object's method may be called by a computed name. So its globals count, but not the code that it names."""
        uncalled, self._uncalled = self._uncalled, {}
        for methods in uncalled.values():
            for owner, method in methods:
                if type(method) is FunctionType and not owner.is_global:
                    self._add_globals(owner, globals_named(method.__code__, method.__globals__), with_code=False)
        return bool(uncalled)

    def _add_globals(self, node: Node, found: Iterable[tuple[Namespace, str]], *, with_code: bool = True) -> None:
        native = native_packages()
        for namespace, name in found:
            if (package := package_of(namespace.get("__name__"))) not in self.own_packages and package in native:
                continue
            is_code = issubclass(type(value := namespace.get(name)), FunctionType | ModuleType | type)
            if not is_code:
                self.namespaces.setdefault(id(namespace), (namespace, {}))[1][name] = None
            if (with_code and is_followed(getattr(value, "__module__", None))) if is_code else name[:2] != "__":
                self._enqueue(node, [(f"{namespace.get('__name__', '__main__')}.{name}", value, namespace, name)])

    def _traits_of(self, cls: type) -> tuple[Adapter | None, bool]:
        """A class's adapter, and whether it has the hook."""
        if id(cls) not in self._traits:
            adapter = next(filter(None, map(self._adapters.get, map(id, cls.__mro__))), None)
            self._traits[id(cls)] = adapter, any(HOOK in vars(base) for base in cls.__mro__)
        return self._traits[id(cls)]

    def _add_chunks(self, node: Node, start: int, stop: int) -> int:
        keys, items = items_of(node.obj, start, stop)
        for at in range(0, len(items), _CHUNK):
            self._chunks.append(_Chunk(node, keys[at : at + _CHUNK], items[at : at + _CHUNK], _width_inside(node)))
        return len(items)

    def _visit_chunk(self, chunk: _Chunk) -> None:
        try:
            classes, size = survey(chunk.items, chunk.width, self._seen.keys(), self._is_plain)
        except Exception:  # The walk loses only the one object that cannot be read.
            classes, size = None, 0
        self._visits_left -= size // _SURVEYED_PER_VISIT
        if classes is None:
            self._enqueue(chunk.container, item_edges(chunk.container.obj, chunk.keys, chunk.items), chunk.width)
        elif classes:
            self._put_aside.append((chunk, classes))
            if any(issubclass(cls, Dataset) for cls in classes):
                self._note_match(chunk.container)

    def _is_plain(self, cls: type, has_new_instances: bool) -> bool:
        """Whether walking more of this class's instances would add nothing but their nodes."""
        adapter, has_hook = self._traits_of(cls)
        if not has_new_instances:
            return adapter is None  # A handle may be replaced, so all of its holders must be known.
        is_special = adapter is not None or has_hook or issubclass(cls, (*CODE, *GENERATORS, *self._wanted))
        return not is_special and id(cls) in self._visited_classes

    def _note_match(self, ancestor: Node | None) -> None:
        """Two matches among a container's first items suggest a list of shards or datasets, which is read whole."""
        while ancestor is not None and ancestor.matches_below < 2:  # Those above it have two as well.
            ancestor.matches_below += 1
            if ancestor.matches_below == 2 and ancestor.unread_from is not None:
                added = self._add_chunks(ancestor, ancestor.unread_from, _MAX_ITEMS)
                self._visits_left += 2 * added
                self._has_cut_a_list |= ancestor.unread_from + added == _MAX_ITEMS
            ancestor = ancestor.parent


def _width_inside(container: Node) -> int:
    size: int = layout_of(type(container.obj)).container.__len__(container.obj)
    return max(2, min(container.width, _MAX_VISITS // size))


def _has_unread_items(node: Node) -> bool:
    """Those of a list of shards have been read."""
    if node.unread_from is None or node.matches_below >= 2:
        return False
    return bool(layout_of(type(node.obj)).container.__len__(node.obj) > node.unread_from)


def _is_a_modules(function: Any) -> bool:
    return type(function.__self__) is ModuleType
