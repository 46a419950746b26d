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

from resilient_loader.compat import cpython, torch_storage
from resilient_loader.errors import ResourceError
from resilient_loader.resources.adapters import loaded_adapters
from resilient_loader.resources.adapters.base import CannotShare, Reduction, keep, with_state
from resilient_loader.resources.adapters.shared_memory import reduce_array
from resilient_loader.resources.edges import SCALARS
from resilient_loader.resources.named_code import is_followed
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.transport import class_refs

_Reducer = Callable[[Any], Reduction | None]

PICKLING_METHODS = ("__getstate__", "__reduce__", "__reduce_ex__")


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
    class_refs.register_copies(unpickler.load())
    return roots


@dataclass
class _Globals:
    """Unpickles as the real globals of a module, where cloudpickle would make a copy of them."""

    module: str

    def __reduce__(self) -> Reduction:
        return vars, (sys.modules[self.module],)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the user's objects, and notes which classes and modules travel by value and which by name."""

    def __init__(
        self, file: IO[bytes], main_by_value: bool, keep_shared: Collection[object], alive: list[object]
    ) -> None:
        self._mp_reducers: dict[type, Any] = ForkingPickler(file).dispatch_table
        self.dispatch_table = {**cloudpickle.Pickler.dispatch_table, **self._mp_reducers}
        super().__init__(file, pickle.DEFAULT_PROTOCOL)
        self.classes_by_value: list[type] = []
        self.modules_by_value: set[str] = set()
        self.modules_by_name: set[str] = set()
        self._main_by_value = main_by_value
        # Once this is true, torch's loader could not have sent these objects, so its behaviour need not be matched.
        self._needs_cloudpickle = main_by_value
        self._keep_shared = keep_shared
        self._keep_alive = alive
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
            torch.Tensor: self._reduce_tensor,
            torch.nn.Parameter: self._reduce_tensor,
            type(functools.cache(int)): self._reduce_cached_function,
            weakref.ref: lambda reference: (_rebuild_weak_reference, (weakref.ref, reference())),
            weakref.ProxyType: lambda proxy: (_rebuild_weak_reference, (weakref.proxy, proxy.__repr__.__self__)),
        }

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is FunctionType or issubclass(cls, type):
            return self._reduce_code(obj)
        try:
            reducer = self._reducers[cls]
        except KeyError:
            reducer = self._reducers[cls] = self._find_reducer(cls)
        if reducer is None or (issubclass(cls, socket.socket) and self._is_kept_shared(obj)):
            return NotImplemented
        if issubclass(cls, io.IOBase) and any(obj is kept for kept in self._keep_shared):
            raise ResourceError("it is in keep_shared, but only forks can share a file's offset")
        for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
            if obj is getattr(sys, name):
                return getattr, (sys, name)
        try:
            return reducer(obj) or NotImplemented
        except CannotShare:
            if self._main_by_value or not isinstance(obj, np.ndarray):
                raise
            return NotImplemented

    def _is_kept_shared(self, connection: socket.socket) -> bool:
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
            if any(name in vars(base) for name in PICKLING_METHODS):
                break
        # An instance that took its class's name, as `botocore.UNSIGNED` did, is compared by identity.
        return self._reduce_singleton if type(_look_up(cls.__module__, cls.__qualname__)) is cls else None

    def _reduce_code(self, code: Any) -> Any:
        by_name = not self._main_by_value and _is_importable(code)
        reduction = NotImplemented if by_name else super().reducer_override(code)
        if reduction is NotImplemented:
            self.modules_by_name.add(code.__module__)
        elif code.__module__ != "builtins":
            self._needs_cloudpickle = True
            if isinstance(code, type):
                self.classes_by_value.append(code)
            elif is_followed(module := code.__globals__.get("__name__")):
                self.modules_by_value.add(module)
        return reduction

    def _reduce_method(self, method: MethodType) -> Reduction | None:
        """multiprocessing looks a method up by name, which fails if it is private or its class is half unpickled."""
        if self._main_by_value or getattr(method.__self__, getattr(method, "__name__", ""), None) != method:
            return MethodType, (method.__func__, method.__self__)
        return None

    def _reduce_cached_function(self, cached: Any) -> Reduction | None:
        if _is_importable(cached) and not (self._main_by_value and cached.__module__ == "__main__"):
            return None
        return with_state(_rebuild_cached_function, (cached.__wrapped__, cached.cache_parameters()), {})

    @functools.cached_property
    def _singletons(self) -> dict[int, tuple[ModuleType, str]]:
        return {
            id(value): (module, name)
            for module_name, module in reversed(list(sys.modules.items()))
            if type(module) is ModuleType
            and module.__name__ == module_name
            and module_name not in ("__main__", "__mp_main__")
            for name, value in list(vars(module).items())
            if type(value) is object or type(value).__name__ == name
        } | {id(os.environ): (os, "environ")}

    def _reduce_singleton(self, obj: object) -> Reduction | None:
        """Send a library's sentinel by its name. It is compared by identity, so a copy would match nothing."""
        location = self._singletons.get(id(obj))
        return None if location is None else (getattr, (*location, object()) if type(obj) is object else location)

    def _reduce_generator(self, generator: object) -> Reduction | None:
        """`from random import randint` binds the global generator. A copy would draw alike in every worker."""
        for module, name in (cpython.RANDOM_GENERATOR, cpython.NUMPY_GENERATOR, (torch, "default_generator")):
            if self._needs_cloudpickle and generator is getattr(module, name):
                return getattr, (module, name)
        return None

    def _reduce_tensor(self, tensor: torch.Tensor) -> Reduction | None:
        if not tensor.is_cuda:
            return None
        self._keep_alive.append(references := torch_storage.GpuReferences())
        return references.take_from(self._mp_reducers[type(tensor)](tensor))  # type: ignore[no-any-return]

    def _reduce_storage(self, storage: Any) -> Reduction:
        if self._main_by_value and not storage.is_shared() and not storage.resizable():
            storage = storage.clone()  # sharing moves the bytes, and numpy has a view of these
        reduction: Reduction = self._mp_reducers[torch.UntypedStorage](storage)
        reusable = torch_storage.allow_many_readers(storage, reduction)
        if reusable is None:
            return reduction
        self._keep_alive.append(storage)
        return reusable


def _look_up(module: str, qualname: str) -> object:
    return functools.reduce(
        lambda outer, name: getattr(outer, name, None), qualname.split("."), sys.modules.get(module)
    )


def _is_importable(code: Any) -> bool:
    return _look_up(code.__module__, getattr(code, "__qualname__", "")) is code


def _rebuild_cached_function(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _rebuild_weak_reference(refer: Callable[[object], object], target: object) -> object:
    keep(target)  # whatever owns it in the parent may not have come along
    return refer(set() if target is None else target)


def _explain(roots: Mapping[str, object], model: _Pickler, error: Exception) -> ResourceError:
    """An error that names the object which could not be pickled. It pickles again, slowly, to find that object."""
    tracer, graph = cpython.TracingPickler(model, ignored=SCALARS), ObjectGraph(roots)
    try:
        tracer.dump(dict(roots))
    except Exception:
        tracer.stack.reverse()
    known = [(path, obj) for obj in tracer.stack if (path := graph.path_of(obj))]
    if known:
        path = known[0][0]
        culprit = type([obj for other, obj in known if other == path][-1])  # a handle's parts have its path
        label = f"{path} ({culprit.__module__}.{culprit.__qualname__})".replace("(builtins.", "(")
    else:
        label = f"Something in {' or '.join(roots)}"
    reason = error if isinstance(error, ResourceError) else f"{type(error).__name__}: {error}"
    return ResourceError(
        f"{label} cannot be sent to a worker that is not forked: {reason}. "
        "Let each worker make its own: hold `resilient_loader.per_worker(lambda: ...)` in its place."
    )
