"""Send an exception to the main process with its type, its fields and its traceback, whether or not it pickles."""

from __future__ import annotations

import contextlib
import functools
import pickle
import threading
import traceback
from collections.abc import Iterator
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

from resilient_loader.errors import describe
from resilient_loader.transport.batches import dumps_without_descriptors

_MAX_DEPTH = 8
_MAX_OBJECTS = 16  # that are taken apart for one error: a field may lead to a whole client or dataset
_MAX_ATTRIBUTE_BYTES = 1 << 20
_LOCKS: dict[type, Any] = {type(new()): new for new in (threading.Lock, threading.RLock, threading.Condition)}


class RemoteTraceback(Exception):
    """The `__cause__` of an error from a worker: it prints the worker's traceback. `reason` is the original cause."""

    reason: BaseException | None = None


class _ErrorParts(NamedTuple):
    """An exception in pieces that are pickled one by one, so that a piece which fails loses only itself."""

    mro: list[tuple[bytes | None, str, str, int]]  # each class as a pickle, module, name and address
    pickled: bytes | None
    args: list[Any]
    fields: dict[str, Any]
    cause: _ErrorParts | None
    text: str
    message: str | None  # the whole of `str(error)`, or None if that raises


class _ObjectParts(NamedTuple):
    """A field of an exception that does not pickle whole. gRPC's keeps its code and text in one, beside a lock."""

    new: bytes  # the pickle of a function that makes a blank one
    attributes: dict[str, Any]


def pack_error(error: BaseException, where: str | None = None) -> bytes:
    """`where` heads the traceback, as in "in DataLoader worker process 2"."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    heading = f"Caught {type(error).__name__} {where}.\nOriginal " if where else "\n"
    return pickle.dumps((_to_parts(error, 0, set()), heading + trace))


def unpack_error(data: bytes) -> BaseException:
    parts, trace = pickle.loads(data)
    error = _from_parts(parts)
    remote = RemoteTraceback(trace)
    remote.reason = error.__cause__
    BaseException.__setattr__(error, "__cause__", remote)
    return error


def _to_parts(error: BaseException, depth: int, opened: set[int]) -> _ErrorParts:
    """`opened` has the ids of the objects that have been taken apart."""

    def encode(value: Any, depth: int = depth + 1, *, in_object: bool = False) -> Any:
        if isinstance(value, BaseException) and depth < _MAX_DEPTH and not in_object:
            return _to_parts(value, depth, opened)
        if (data := _dumps(value)) is not None:
            return _dumps(None) if in_object and len(data) > _MAX_ATTRIBUTE_BYTES else data
        if in_object and type(value) in _LOCKS:  # The object's methods may take it.
            return _ObjectParts(pickle.dumps(functools.partial(_new_lock, type(value).__name__)), {})
        if type(value) is dict and depth < _MAX_DEPTH and not in_object:
            return {str(key): encode(item, depth + 1) for key, item in value.items()}
        if len(opened) < _MAX_OBJECTS and id(value) not in opened and (new := _blank_maker(value)):
            opened.add(id(value))
            attributes = list(vars(value).items())
            return _ObjectParts(new, {name: encode(item, depth + 1, in_object=True) for name, item in attributes})
        return _dumps(None)

    classes = [cls for cls in type(error).__mro__ if issubclass(cls, BaseException)]
    return _ErrorParts(
        mro=[(_dumps(cls), cls.__module__, cls.__qualname__, id(cls)) for cls in classes],
        pickled=_dumps(error),
        args=[encode(arg if isinstance(arg, BaseException) or _dumps(arg) else repr(arg)) for arg in error.args],
        fields={name: encode(value) for name, value in _fields(error)},
        cause=encode(error.__cause__) if error.__cause__ is not None and depth + 1 < _MAX_DEPTH else None,
        text=describe(error),
        message=_message_of(error),
    )


def _message_of(error: BaseException) -> str | None:
    try:
        return str(error)
    except Exception:
        return None


def _blank_maker(value: object) -> bytes | None:
    """Only for an object that is nothing but its attributes. A finalizer could fail on a copy that lacks some."""
    cls: Any = type(value)
    is_plain = cls is SimpleNamespace or (cls.__new__ is object.__new__ and hasattr(value, "__dict__"))
    if not is_plain or cls in _LOCKS or hasattr(cls, "__del__"):
        return None
    try:
        return dumps_without_descriptors(functools.partial(_new_blank, cls))
    except Exception:
        return None


def _new_blank(cls: type[object]) -> object:
    return cls.__new__(cls)


def _new_lock(name: str) -> object:
    return next(new() for cls, new in _LOCKS.items() if cls.__name__ == name)


def _fields(error: BaseException) -> Iterator[tuple[str, Any]]:
    yield from vars(error).items()
    for cls in type(error).__mro__:
        for name, member in vars(cls).items():
            # A built-in field that is unset reads as None, and setting it to None would change the message.
            if type(member) is MemberDescriptorType and name[:2] != "__" and getattr(error, name, None) is not None:
                yield name, getattr(error, name)


def _dumps(value: object) -> bytes | None:
    """A pickle that is known to load."""
    try:
        data = dumps_without_descriptors(value)
        if not isinstance(value, type):  # a class sent by reference resolves only in the main process
            pickle.loads(data)
    except Exception:
        return None
    return data


def _decode(value: Any, default: Any = None) -> Any:
    if isinstance(value, _ErrorParts):
        return _from_parts(value)
    if isinstance(value, dict):
        return {key: _decode(item) for key, item in value.items()}
    try:
        if not isinstance(value, _ObjectParts):
            return pickle.loads(value)
        obj = pickle.loads(value.new)()
        if value.attributes:
            vars(obj).update(_decode(value.attributes))
        return obj
    except Exception:
        return default


def _from_parts(parts: _ErrorParts) -> BaseException:
    cls, args = _find_class(parts.mro), tuple(map(_decode, parts.args))
    error: BaseException = _decode(parts.pickled)
    if type(error) is not cls or describe(error) != parts.text:
        error = _new_without_init(cls, args)
    _fill(error, args, parts)
    if isinstance(error, OSError) and "errno" not in parts.fields and _message_of(error) != parts.message:
        # It has taken the args for an errno and a file's name, although a library had only added to them.
        error = _fill(_new_without_init(cls, ()), args, parts)
    if parts.message is not None and _message_of(error) is None:
        with contextlib.suppress(Exception):  # The class may refuse subclasses.
            error = _fill(_new_without_init(_with_fixed_text(cls, parts.message), args), args, parts)
    return error


def _with_fixed_text(cls: type[BaseException], text: str) -> type[BaseException]:
    """A subclass of the same name, for an error whose `__str__` needs something that could not be sent."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    methods = {"__str__": lambda _: text, "__repr__": lambda _: f"{cls.__name__}({text!r})"}
    return type(cls.__name__, (cls,), names | methods)


def _fill(error: BaseException, args: tuple[Any, ...], parts: _ErrorParts) -> BaseException:
    for name, value in [("args", args), *((name, _decode(value)) for name, value in parts.fields.items())]:
        with contextlib.suppress(Exception):
            BaseException.__setattr__(error, name, value)
    if parts.cause is not None:
        BaseException.__setattr__(error, "__cause__", _from_parts(parts.cause))
    return error


def _new_without_init(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    """An instance made without `__init__`, whose signature need not match `args`."""
    for base in cls.__mro__:
        with contextlib.suppress(Exception):
            error = base.__new__(cls, *args)
            if type(error) is cls:
                return error
    return RuntimeError(*args)


def _find_class(mro: list[tuple[bytes | None, str, str, int]]) -> type[BaseException]:
    """The same class in this process. Failing that, one with its name, derived from its nearest known base."""
    (data, module, name, address), *bases = mro
    cls: type[BaseException] | None = _decode(data)
    if cls is not None:
        return cls
    base = _find_class(bases)
    # A class made at run time, as botocore's are, has no importable name, but a fork inherits it at the same address.
    same_name = [cls for cls in _descendants(base) if (cls.__module__, cls.__qualname__) == (module, name)]
    if same_name:
        return next((cls for cls in same_name if id(cls) == address), same_name[-1])
    return type(name.rpartition(".")[2], (base,), {"__module__": module, "__qualname__": name})


def _descendants(cls: type[BaseException]) -> Iterator[type[BaseException]]:
    for child in type.__subclasses__(cls):
        yield child
        yield from _descendants(child)
