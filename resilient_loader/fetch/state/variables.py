"""The attributes and globals that the user's code may assign while it fetches, and which of them are counters.

A number often stands for something that cannot be carried to another process: `self.shard` for the data loaded beside
it, `self.offset` for a file's position, `self.filled` for a cache. A new worker that was given such a number would
serve wrong data. So a counter is a number that the code advances from its own value and also reads, and one that sits
beside such things must show by its name and its use that it counts time.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from resilient_loader.compat import bytecode
from resilient_loader.fetch.state import kept_draws
from resilient_loader.fetch.state.kept_draws import KeptDraw
from resilient_loader.fetch.state.own_generators import unique_path
from resilient_loader.resources.attribute_snapshot import ABSENT, assign
from resilient_loader.resources.edges import attributes_of, is_user_module, layout_of
from resilient_loader.resources.object_graph import Node, ObjectGraph

NUMBERS = (int, float)
_CELL_CONTENTS = vars(CellType)["cell_contents"]
_CONTAINERS = (dict, list, set, deque)
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__setstate__")
_SEEDING = re.compile("seed|random_state", re.IGNORECASE)
_RESETS = re.compile("(?!_).*(epoch|reset|shuffle)")
_EPOCHS = frozenset({"epoch", "epochs"})
_TIME = _EPOCHS | {"call", "calls", "draws", "iter", "iterated", "iteration", "iterations", "iters", "passes"}
_TIME |= {"seed", "step", "steps", "visits"}
_TALLIES = frozenset({"count", "counter", "fetched", "reads", "seen", "served"})  # These may be the size of a cache.
_PLAIN_DATA = frozenset(
    {"builtins", "collections", "datetime", "functools", "logging", "numpy", "pandas", "pathlib", "pyarrow", "random"}
    | {"re", "resilient_loader", "torch", "typing"}
)


class Variable:
    """One attribute of an instance or a class, or one global. It need not exist yet."""

    def __init__(self, path: str, owner: Any, name: str, *, seeds: bool) -> None:
        self.path, self.owner, self.name = path, owner, name
        self.seeds = seeds  # It is assigned by code that seeds a generator.
        self._is_class = issubclass(type(owner), type)
        lookup = vars(owner).get if self._is_class else functools.partial(dict.get, owner)
        self.get: Callable[[], Any] = functools.partial(lookup, name, ABSENT)
        self.changes = 0  # How often fetching was seen to change it.
        self.initial: Any = ABSENT  # Its value before the first of those changes.
        self.holds_generators = False
        self.usage: bytecode.Usage | None = None
        self.kept_draw: KeptDraw | None = None

    def set(self, value: Any) -> None:
        if not self._is_class:
            assign(self.owner, self.name, value)
        elif value is not ABSENT:
            type.__setattr__(self.owner, self.name, value)
        elif self.name in vars(self.owner):
            type.__delattr__(self.owner, self.name)

    def content(self) -> Any:
        """What to search for generators."""
        return self.get()


class DescriptorVariable(Variable):
    """One of an instance's `__slots__`, or the cell in which a closure keeps a `nonlocal`."""

    def __init__(self, path: str, owner: Any, name: str, descriptor: Any, *, seeds: bool) -> None:
        super().__init__(path, {}, name, seeds=seeds)
        self.owner, self._descriptor, self.get = owner, descriptor, self._get

    def _get(self) -> Any:
        try:
            return self._descriptor.__get__(self.owner)
        except (AttributeError, ValueError):
            return ABSENT

    def set(self, value: Any) -> None:
        if value is not ABSENT:
            self._descriptor.__set__(self.owner, value)
        else:
            with contextlib.suppress(AttributeError):
                self._descriptor.__delete__(self.owner)


class DictSize(Variable):
    """The size of a dict that began empty, as one with a generator for each worker does."""

    def __init__(self, path: str, owner: dict[Any, Any]) -> None:
        super().__init__(path, {}, "", seeds=False)
        self.owner, self.get = owner, functools.partial(dict.__len__, owner)

    def set(self, value: Any) -> None:
        while len(self.owner) > value:
            self.owner.popitem()

    def content(self) -> Any:
        return self.owner


class Variables:
    """The variables of the objects in a graph. Those in `known` are kept, with what has been seen of them."""

    def __init__(self, graph: ObjectGraph, known: Variables | None = None) -> None:
        nodes = _nodes_of(graph)
        instance_types = {id(type(node.obj)): type(node.obj) for node in nodes}.values()
        self.classes = list(dict.fromkeys(base for cls in instance_types for base in _bases(cls)))
        functions = [node.obj for node in nodes if type(node.obj) is FunctionType and _is_followed(node.obj.__module__)]
        functions += [function for cls in self.classes for function in _methods(cls)]
        functions = [function for function in dict.fromkeys(functions) if function.__name__ not in _CONSTRUCTORS]
        self._codes = [code for function in functions for code in bytecode.nested(function.__code__)]
        self._writers: dict[str, list[CodeType]] = {}
        for code in self._codes:
            for name in _stored_attributes(code):
                self._writers.setdefault(name, []).append(code)

        if self._writers:  # Any shard of a long list may then have state, so walk those that the graph has deferred.
            graph.take_up((Dataset, Callable))
            nodes = _nodes_of(graph)
        self.by_path: dict[str, Variable] = {}
        for variable in (*self._attributes(nodes), *_globals(functions), *_cells(nodes), *_empty_dicts(nodes)):
            variable.path = unique_path(variable.path, self.by_path)
            old = known.by_path.get(variable.path) if known else None
            self.by_path[variable.path] = old if old is not None and old.owner is variable.owner else variable
        self.changed = {variable: None for variable in self.by_path.values() if variable.changes}  # An ordered set.

        self._is_stream = bool(nodes) and issubclass(type(nodes[0].obj), IterableDataset)
        self._nodes, self._has_handles = nodes, bool(graph.handles)
        containers = [node.obj for node in nodes if issubclass(type(node.obj), _CONTAINERS)]
        self._sizes = [(container, _size(container)) for container in containers]
        self._has_grown: bool = known is not None and bool(known.changed) and known._containers_changed()

    def note_change(self, variable: Variable, old: Any) -> None:
        if variable not in self.changed:
            variable.initial, self.changed[variable] = old, None
        variable.changes += 1

    def is_advanced(self, variable: Variable) -> bool:
        return type(variable.get()) in NUMBERS and self._usage(variable).is_advanced

    def is_updated(self, variable: Variable) -> bool:
        """Whether the code computes it from its old value, even in place, whatever its type."""
        return self._usage(variable).is_advanced

    def is_tested(self, variable: Variable) -> bool:
        return self._usage(variable).is_tested

    def kept_draw(self, variable: Variable) -> KeptDraw:
        """What the code draws, and keeps, when it finds this variable unset or out of date."""
        if variable.kept_draw is None:
            is_a_flag = variable.name and not self.is_updated(variable)
            variable.kept_draw = kept_draws.guarded_by(variable.name, self._codes) if is_a_flag else KeptDraw.NONE
        return variable.kept_draw

    def guards_of_draws(self) -> list[Variable]:
        """The changed variables that stand for a kept draw."""
        return [variable for variable in self.changed if self.kept_draw(variable) is not KeptDraw.NONE]

    def counters(self) -> tuple[list[Variable], list[Variable]]:
        """The counters that fetching has advanced: those that may be set to another value, and the rest."""
        # A stream may call `set_epoch` itself, and that passes the number on. Its replay is checked, which allows this.
        epochs = [
            it for it in self.changed if self._is_stream and it.name.strip("_") == "epoch" and type(it.get()) is int
        ]
        counters = [it for it in self.changed if self.is_advanced(it) and self._usage(it).is_read and it not in epochs]
        if not counters:
            return epochs, []
        has_grown = self._containers_changed()
        others = [variable for variable in self.changed if variable not in counters and not is_seeding(variable)]
        has_changed = has_grown or any(self._usage(variable).is_read for variable in others)
        free = [counter for counter in counters if self._stands_alone(counter, has_changed, has_grown)]
        return [*epochs, *free], [counter for counter in counters if counter not in free]

    def members(self) -> list[Node]:
        """The objects that instances of the user's own classes have as attributes."""
        members = (node for node in self._nodes if node.step[:1] == "." and node.step[1:].isidentifier())
        return [node for node in members if node.parent and is_user_module(type(node.parent.obj).__module__)]

    def accumulators(self) -> list[Variable]:
        """The changed variables that would be counters if they were numbers, as a running mean in an array."""
        others = (variable for variable in self.changed if type(variable.get()) not in NUMBERS)
        return [it for it in others if self._usage(it).is_advanced and self._usage(it).is_read and not is_seeding(it)]

    def is_a_log(self, name: str) -> bool:
        return bytecode.is_only_added_to(name, self._codes)

    def roots(self) -> dict[str, Any]:
        return {node.step: node.obj for node in self._nodes if node.parent is None}

    def mentions(self, name: str) -> bool:
        return any(name in code.co_names for code in self._codes)

    def has_other_writers(self, variable: Variable) -> bool:
        return len(self._writers.get(variable.name, ())) > 1

    def is_reset_by_script(self, variable: Variable) -> bool:
        """Whether a method such as `set_epoch` assigns it. The script may have called that already."""
        return any(_RESETS.match(code.co_name) for code in self._writers.get(variable.name, ()))

    def _stands_alone(self, counter: Variable, has_changed: bool, has_grown: bool) -> bool:
        usage, words = self._usage(counter), words_of(counter)
        if not (has_changed or usage.beside_items or self._has_hidden_state):
            return True
        if usage.is_tested:  # As in `if self.calls == 0: self.open()`.
            return not has_changed and not usage.beside_items and bool(words & _EPOCHS)
        return bool(words & _TIME) or (bool(words & _TALLIES) and not has_grown)

    def _usage(self, variable: Variable) -> bytecode.Usage:
        if variable.usage is None:
            variable.usage = bytecode.usage_of(variable.name, self._codes if variable.name else ())
        return variable.usage

    def _containers_changed(self) -> bool:
        self._has_grown = self._has_grown or any(_size(container) != size for container, size in self._sizes)
        return self._has_grown

    @functools.cached_property
    def _has_hidden_state(self) -> bool:
        return self._has_handles or any(_may_change_unseen(node.obj) for node in self._nodes)

    def _attributes(self, nodes: list[Node]) -> Iterator[Variable]:
        for node in nodes:
            obj, slots = node.obj, {}
            if issubclass(type(obj), type):
                if not is_user_module(obj.__module__):
                    continue
                owner, names = obj, vars(obj).keys() & self._writers.keys()
            elif _bases(type(obj)) or type(obj).__name__.endswith("Namespace"):
                owner, slots = attributes_of(obj), dict(layout_of(type(obj)).slots)
                names = {*dict.keys(owner), *slots} & self._writers.keys()
                names = names.union(*map(_own_names, _bases(type(obj))))
            else:
                continue
            path = "" if not names else f"{obj.__module__}.{obj.__qualname__}" if owner is obj else node.path
            for name in sorted(names):
                seeds = any(map(_seeds, self._writers.get(name, ())))
                if name in slots:
                    yield DescriptorVariable(f"{path}.{name}", obj, name, slots[name], seeds=seeds)
                else:
                    yield Variable(f"{path}.{name}", owner, name, seeds=seeds)


def is_seeding(variable: Variable) -> bool:
    """Whether it may record that a generator was built or seeded on first use."""
    return variable.seeds or variable.holds_generators


def is_unset(value: Any) -> bool:
    return value is None or value is False or value is ABSENT


def is_named_as_counter(variable: Variable) -> bool:
    return bool(words_of(variable) & (_TIME | _TALLIES))


def words_of(variable: Variable) -> set[str]:
    return set(re.findall("[a-z]+", variable.name.lower()))


def _size(container: Any) -> int:
    return next(base for base in _CONTAINERS if issubclass(type(container), base)).__len__(container)


def _nodes_of(graph: ObjectGraph) -> list[Node]:
    return [node for node in graph.nodes if _is_code_or_near(node) and node.adapter is None and not node.in_handle]


def _is_code_or_near(node: Node) -> bool:
    """Whether to search a node. Of the items that a long list has deferred, only datasets and callables count."""
    return not node.deferred or issubclass(type(node.obj), Dataset) or callable(node.obj)


def _is_followed(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package not in ("resilient_loader", "torch", "numpy") and package not in sys.stdlib_module_names


def _bases(cls: Any) -> list[type]:
    """The bases whose code is read. There are none if the metaclass defines `__hash__`, which the cache would call."""
    return _followed_bases(cls) if type(cls).__hash__ is type.__hash__ else []  # type: ignore[comparison-overlap]


@functools.lru_cache(maxsize=1024)
def _followed_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if _is_followed(base.__module__)]


@functools.lru_cache(maxsize=1024)
def _methods(cls: type) -> list[FunctionType]:
    """The functions that a class defines, with those inside descriptors and decorators."""
    methods, members = [], list(vars(cls).values())
    for member in members:
        if type(member) is FunctionType and member not in methods:
            methods.append(member)
            members.append(vars(member).get("__wrapped__"))
        elif type(member) in (classmethod, staticmethod):
            members.append(member.__func__)
        elif type(member) is property:
            members += [member.fget, member.fset]
        elif type(member) is functools.cached_property:
            members.append(member.func)
    return methods


@functools.lru_cache(maxsize=1024)
def _own_names(cls: type) -> set[str]:
    """The attributes that its methods may give an instance."""
    methods = [method for method in _methods(cls) if method.__name__ not in _CONSTRUCTORS]
    names = {name for method in methods for name in _stored_attributes(method.__code__)}
    return names | {name for name, member in vars(cls).items() if type(member) is functools.cached_property}


@functools.lru_cache(maxsize=8192)
def _stored_attributes(code: CodeType) -> set[str]:
    return bytecode.stored_names(code, bytecode.STORE_ATTR)


def _seeds(code: CodeType) -> bool:
    return bool(_SEEDING.search(" ".join([code.co_name, *code.co_names])))


def _globals(functions: list[FunctionType]) -> Iterator[Variable]:
    found: dict[str, Variable] = {}
    for function in functions:
        for name in sorted(bytecode.stored_names(function.__code__, bytecode.STORE_GLOBAL)):
            path = f"{function.__globals__.get('__name__')}.{name}"
            variable = found.setdefault(path, Variable(path, function.__globals__, name, seeds=False))
            variable.seeds |= _seeds(function.__code__)
    return iter(found.values())


def _cells(nodes: list[Node]) -> Iterator[Variable]:
    found: dict[int, Variable] = {}
    for node in nodes:
        if type(function := node.obj) is FunctionType and function.__closure__ and _is_followed(function.__module__):
            code = function.__code__
            cells = dict(zip(code.co_freevars, function.__closure__, strict=True))
            for name in sorted(bytecode.stored_cells(code)):
                slot = DescriptorVariable(
                    f"{node.path}.<{name}>", cells[name], name, _CELL_CONTENTS, seeds=_seeds(code)
                )
                found.setdefault(id(cells[name]), slot)
    return iter(found.values())


def _empty_dicts(nodes: list[Node]) -> Iterator[Variable]:
    for node in nodes:
        if issubclass(type(node.obj), dict) and not _size(node.obj) and node.parent is not None:
            holder = node.parent.obj
            if is_user_module((holder if type(holder) in (type, FunctionType) else type(holder)).__module__):
                yield DictSize(node.path, node.obj)


def _may_change_unseen(obj: object) -> bool:
    """Whether an object has a state that its attributes do not show, as an iterator or a video decoder does."""
    cls = type(obj)
    if any("__next__" in vars(base) for base in cls.__mro__):
        return True
    is_known = str(cls.__module__).partition(".")[0] in _PLAIN_DATA or is_user_module(cls.__module__)
    return not (is_known or issubclass(cls, type) or attributes_of(obj))
