"""Pickle for another interpreter: as multiprocessing does, with the adapters and cloudpickle for what it cannot."""

import contextlib
import copyreg
import functools
import io
import os
import pickle
import random
import socket
import sys
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, MethodType, ModuleType
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from torch.multiprocessing import reductions

from resilient_loader.errors import ResourceError
from resilient_loader.resources.adapters import loaded_adapters
from resilient_loader.resources.adapters.base import OnlyACopy, Reduction, keep, with_state
from resilient_loader.resources.adapters.shared_memory import reduce_array
from resilient_loader.resources.edges import SCALARS, is_users
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.transport import class_refs

_Reducer = Callable[[Any], Reduction | None]

_PICKLING_METHODS = ("__getstate__", "__reduce__", "__reduce_ex__")


def dumps(
    roots: Mapping[str, object], *, main_by_value: bool, keep_shared: Collection[object], alive: list[object]
) -> bytes:
    """Pickle `roots`. What must outlive the bytes is added to `alive`."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, main_by_value, keep_shared, alive)
    try:
        pickler.dump(dict(roots))
        # A function sent by value gets a copy of its module's globals, which the rest of that module would not see.
        if split := pickler.modules_by_value & pickler.modules_by_name:
            buffer, main_by_value = io.BytesIO(), main_by_value or "__main__" in split
            pickler = _Pickler(buffer, main_by_value, keep_shared, alive)
            pickler.globals_ref.update({id(vars(sys.modules[name])): _Globals(name) for name in split - {"__main__"}})
            pickler.dump(dict(roots))
        pickler.dump({class_refs.token_of(cls): cls for cls in pickler.classes_by_value})
    except Exception as error:
        raise _explain(roots, _Pickler(io.BytesIO(), main_by_value, keep_shared, []), error) from error
    alive.extend(pickler.classes_by_value)
    return buffer.getvalue()


def loads(payload: bytes) -> dict[str, object]:
    unpickler = pickle.Unpickler(io.BytesIO(payload))
    roots: dict[str, object] = unpickler.load()
    class_refs.adopt(unpickler.load())
    return roots


@dataclass
class _Globals:
    module: str

    def __reduce__(self) -> Reduction:
        return vars, (sys.modules[self.module],)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: IO[bytes], main_by_value: bool, keep_shared: Collection[object], alive: list[object]
    ) -> None:
        self._forking: dict[type, Any] = ForkingPickler(file).dispatch_table
        self.dispatch_table = {**cloudpickle.Pickler.dispatch_table, **self._forking}
        super().__init__(file, pickle.DEFAULT_PROTOCOL)
        self.classes_by_value: list[type] = []
        self.modules_by_value: set[str] = set()
        self.modules_by_name: set[str] = set()
        self._main_by_value = main_by_value
        self._beyond_torch = main_by_value  # torch's loader could not have sent this, so there is nothing to equal
        self._keep_shared = keep_shared
        self._alive = alive
        self._adapters = loaded_adapters()
        self._reducers: dict[type, _Reducer | None] = {
            object: self._reduce_singleton,
            type(os.environ): self._reduce_singleton,
            MethodType: self._reduce_method,
            np.ndarray: reduce_array,
            random.Random: self._reduce_generator,
            np.random.RandomState: self._reduce_generator,
            torch.Generator: self._reduce_generator,
            torch.UntypedStorage: self._reduce_storage,
            type(functools.cache(int)): self._reduce_cached_function,
            weakref.ref: lambda reference: (_weak, (weakref.ref, reference())),
            weakref.ProxyType: lambda proxy: (_weak, (weakref.proxy, proxy.__repr__.__self__)),
        }

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is FunctionType or issubclass(cls, type):
            return self._reduce_code(obj)
        try:
            reducer = self._reducers[cls]
        except KeyError:
            reducer = self._reducers[cls] = self._find_reducer(cls)
        if reducer is None or (issubclass(cls, socket.socket) and self._is_kept(obj)):
            return NotImplemented
        if issubclass(cls, io.IOBase) and any(obj is kept for kept in self._keep_shared):
            raise ResourceError("it is in keep_shared, but only forks can share a file's offset")
        for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
            if obj is getattr(sys, name):
                return getattr, (sys, name)
        try:
            return reducer(obj) or NotImplemented
        except OnlyACopy:
            if self._main_by_value or not isinstance(obj, np.ndarray):
                raise
            return NotImplemented

    def _is_kept(self, connection: socket.socket) -> bool:
        with contextlib.suppress(OSError):
            addresses = [item for item in self._keep_shared if isinstance(item, tuple)]
            peers = [entry[4] for host, port in addresses for entry in socket.getaddrinfo(host, port)]
            return connection in self._keep_shared or connection.getpeername() in peers
        return False

    def _find_reducer(self, cls: type) -> _Reducer | None:
        if cls in copyreg.dispatch_table:
            return None
        for base in cls.__mro__:
            if base in self._adapters:
                return self._adapters[base].reduce
            if any(name in vars(base) for name in _PICKLING_METHODS):
                break
        # An instance that took its class's name, as `botocore.UNSIGNED` did, is compared by identity.
        return self._reduce_singleton if type(_look_up(cls.__module__, cls.__qualname__)) is cls else None

    def _reduce_code(self, code: Any) -> Any:
        by_name = not self._main_by_value and _is_importable(code)
        reduction = NotImplemented if by_name else super().reducer_override(code)
        if reduction is NotImplemented:
            self.modules_by_name.add(code.__module__)
        elif code.__module__ != "builtins":
            self._beyond_torch = True
            if isinstance(code, type):
                self.classes_by_value.append(code)
            elif is_users(home := code.__globals__.get("__name__")):
                self.modules_by_value.add(home)
        return reduction

    def _reduce_method(self, method: MethodType) -> Reduction | None:
        """multiprocessing looks it up by name, which fails for a private method or a class that is still arriving."""
        if self._main_by_value or getattr(method.__self__, getattr(method, "__name__", ""), None) != method:
            return MethodType, (method.__func__, method.__self__)
        return None

    def _reduce_cached_function(self, cached: Any) -> Reduction | None:
        if _is_importable(cached) and not (self._main_by_value and cached.__module__ == "__main__"):
            return None
        return with_state(_cache, (cached.__wrapped__, cached.cache_parameters()), {})

    @functools.cached_property
    def _singletons(self) -> dict[int, tuple[ModuleType, str]]:
        return {
            id(value): (module, name)
            for title, module in reversed(list(sys.modules.items()))
            if type(module) is ModuleType and module.__name__ == title and title not in ("__main__", "__mp_main__")
            for name, value in list(vars(module).items())
            if type(value) is object or type(value).__name__ == name
        } | {id(os.environ): (os, "environ")}

    def _reduce_singleton(self, obj: object) -> Reduction | None:
        """A library's sentinel means nothing once it is copied."""
        home = self._singletons.get(id(obj))
        return None if home is None else (getattr, (*home, object()) if type(obj) is object else home)

    def _reduce_generator(self, generator: object) -> Reduction | None:
        """`from random import randint` binds the global generator. A copy would draw alike in every worker."""
        for module, name in ((random, "_inst"), (np.random.mtrand, "_rand"), (torch, "default_generator")):
            if self._beyond_torch and generator is getattr(module, name):
                return getattr, (module, name)
        return None

    def _reduce_storage(self, storage: Any) -> Reduction:
        if self._main_by_value and not storage.is_shared() and not storage.resizable():
            storage = storage.clone()  # sharing moves the bytes, and numpy has a view of these
        rebuild, args = self._forking[torch.UntypedStorage](storage)
        if rebuild is not reductions.rebuild_storage_filename:
            return rebuild, args
        storage._shared_decref()  # torch counts on exactly one reader for each pickle
        self._alive.append(storage)
        return _open_named_storage, args


def _look_up(module: str, qualname: str) -> object:
    return functools.reduce(
        lambda outer, name: getattr(outer, name, None), qualname.split("."), sys.modules.get(module)
    )


def _is_importable(code: Any) -> bool:
    return _look_up(code.__module__, getattr(code, "__qualname__", "")) is code


def _cache(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _weak(refer: Callable[[object], object], target: object) -> object:
    keep(target)  # whatever owns it in the parent may not have come along
    return refer(set() if target is None else target)


def _open_named_storage(*args: Any) -> object:
    storage = reductions.rebuild_storage_filename(*args)
    storage._shared_incref()
    return storage


class _Tracer(pickle._Pickler):
    """The slow pickler, run after a failure because it can show what it was inside of."""

    def __init__(self, model: _Pickler) -> None:
        super().__init__(io.BytesIO(), pickle.DEFAULT_PROTOCOL)
        vars(self).update(reducer_override=model.reducer_override, dispatch_table=model.dispatch_table)
        self.trail: list[object] = []

    def save(self, obj: object, save_persistent_id: bool = True) -> None:
        if type(obj) not in SCALARS:
            self.trail.append(obj)
            super().save(obj, save_persistent_id)  # type: ignore[misc]
            self.trail.pop()


def _explain(roots: Mapping[str, object], model: _Pickler, error: Exception) -> ResourceError:
    tracer, graph = _Tracer(model), ObjectGraph(roots)
    try:
        tracer.dump(dict(roots))
    except Exception:
        tracer.trail.reverse()
    known = [(path, obj) for obj in tracer.trail if (path := graph.path_of(obj))]
    if known:
        path = known[0][0]
        culprit = type([obj for other, obj in known if other == path][-1])  # parts go by their handle's path
        label = f"{path} ({culprit.__module__}.{culprit.__qualname__})".replace("(builtins.", "(")
    else:
        label = f"Something in {' or '.join(roots)}"
    reason = error if isinstance(error, ResourceError) else f"{type(error).__name__}: {error}"
    return ResourceError(
        f"{label} cannot be sent to a worker that is not forked: {reason}. "
        "Let each worker make its own: hold `resilient_loader.per_worker(lambda: ...)` in its place."
    )
