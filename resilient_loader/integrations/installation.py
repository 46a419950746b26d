"""Protect the stock DataLoaders that other libraries build.

Two of torch's methods may be wrapped. Under `install()`, the factory of iterators makes ours. `__setattr__` sees each
loader being built: not `__init__` or `__iter__`, since a subclass with an iterator of its own may call neither.
"""

from __future__ import annotations

import functools
import inspect
import multiprocessing
import numbers
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from types import FunctionType
from typing import Any

from torch.utils.data import DataLoader

from resilient_loader.compat.torch_internals import ITERATOR_FACTORY
from resilient_loader.iterators.context import IteratorContext, history_of
from resilient_loader.iterators.factory import make_iterator
from resilient_loader.options import Options
from resilient_loader.reporting import Reporter

_KEYWORDS = tuple(field.name for field in fields(Options))
_PER_DATASET = ("reinit_fn", "on_error", "concurrency")


@dataclass(frozen=True)
class _Installation:
    options: Options
    left_behind: tuple[str, ...] = ()  # keywords that could not be sent to this process

    def __reduce__(self) -> tuple[Any, ...]:
        """A child that multiprocessing does not fork installs as it unpickles this."""
        values = {name: getattr(self.options, name) for name in _KEYWORDS}
        return _inherit, ({name: _pickled_by_name(value) for name, value in values.items()}, self.left_behind)


_installed: _Installation | None = None
_reporter = Reporter()


def install(**options: Any) -> None:
    """Protect every torch DataLoader in this process and in the children that multiprocessing starts from it.

    It takes `ResilientDataLoader`'s keywords, except those that suit only some datasets: `reinit_fn`, `on_error` and
    `concurrency`. A `ResilientDataLoader` keeps its own options. A second call replaces the first one's.
    """
    for name in options:
        if name in _PER_DATASET:
            raise TypeError(f"install() does not take {name}, which suits only some datasets: pass it to the loader")
        if name not in _KEYWORDS:
            raise TypeError(f"install() got an unexpected keyword argument {name!r}")
    _activate(_Installation(Options(**options)))


def uninstall() -> None:
    """Undo `install()`. Iterators that exist stay protected."""
    global _installed
    _installed = None
    _settings_for_children().pop(__name__, None)
    _unwrap("__setattr__")
    _unwrap(ITERATOR_FACTORY)


def _activate(installation: _Installation) -> None:
    global _installed
    _installed = _settings_for_children()[__name__] = installation
    _wrap("__setattr__", _set_attribute)
    _wrap(ITERATOR_FACTORY, _get_iterator)


def _wrap(name: str, replacement: Callable[..., Any]) -> None:
    """Lightning wraps and restores these methods too, so ask the class, not a flag, whether ours is among them."""
    stock = getattr(DataLoader, name)
    if not hasattr(stock, "_resilient_wrapper"):
        wrapper: Any = functools.wraps(stock)(lambda *args: replacement(stock, *args))
        wrapper._resilient_wrapper = wrapper
        setattr(DataLoader, name, wrapper)


def _unwrap(name: str) -> None:
    """Under another library's wrapper ours has to stay, and passes each call on."""
    current: Any = getattr(DataLoader, name)
    if vars(current).get("_resilient_wrapper") is current:
        setattr(DataLoader, name, current.__wrapped__)


def _get_iterator(stock: Callable[[DataLoader[Any]], Any], loader: DataLoader[Any]) -> Any:
    if _installed is None:
        return stock(loader)
    for name in _installed.left_behind:
        remedy = "Pass a module-level function, or call install() in this process too"
        _reporter.advise(name, f"install()'s {name} could not be sent to this process, which runs without it. {remedy}")
    return make_iterator(loader, IteratorContext(_installed.options, history_of(loader)))


def _set_attribute(stock: Callable[..., None], loader: DataLoader[Any], name: str, value: object) -> None:
    if name == "collate_fn":
        if isinstance(value, _Courier):
            value = value.deliver(loader)
        elif _installed is not None and _has_own_iterator(type(loader)):
            _mention_unprotected(type(loader))
    stock(loader, name, value)


def _has_own_iterator(cls: type[DataLoader[Any]]) -> bool:
    """Many subclasses override `__iter__` only to wrap torch's iterator, which their code then names."""
    if isinstance(inspect.getattr_static(cls, "collate_fn", None), CollateFn):
        return False
    for base in cls.__mro__[: cls.__mro__.index(DataLoader)]:
        methods = vars(base)
        if ITERATOR_FACTORY in methods and ITERATOR_FACTORY not in _names_in(methods[ITERATOR_FACTORY]):
            return True
        named = {name for method in methods.values() for name in _names_in(method)}
        if "__iter__" in methods and named.isdisjoint({"__iter__", ITERATOR_FACTORY}):
            return True
    return False


def _names_in(method: object) -> set[str]:
    code = getattr(inspect.unwrap(method), "__code__", None) if isinstance(method, FunctionType) else None
    return set(code.co_names if code else ())


def _mention_unprotected(cls: type) -> None:
    name = f"{cls.__module__}.{cls.__qualname__}"
    remedy = "Use resilient_loader's classes in its place (with Accelerate, turn use_stateful_dataloader off)"
    _reporter.advise(name, f"{name} has an iterator of its own, so it is left alone and is not protected. {remedy}")


def _settings_for_children() -> dict[str, Any]:
    """multiprocessing gives each new process a copy of this, which is how its authentication key travels."""
    settings: dict[str, Any] = vars(multiprocessing.current_process()).get("_config", {})
    return settings


def _pickled_by_name(value: object) -> bytes | None:
    """None for an object with state, such as a bound method or a file: the child's copy would be another one."""
    try:
        return pickle.dumps(value) if _is_stateless(value) else None
    except (pickle.PicklingError, AttributeError):  # a lambda or a local function
        return None


def _is_stateless(value: object) -> bool:
    if isinstance(value, tuple | list | set | frozenset):
        return all(map(_is_stateless, value))
    return value is None or isinstance(value, numbers.Real | str | type | FunctionType)


def _inherit(pickled: dict[str, bytes | None], left_behind: tuple[str, ...]) -> _Installation:
    if _installed is not None:  # the script called install() again when the child imported it
        return _installed
    options = {}
    for name, data in pickled.items():
        try:
            options[name] = pickle.loads(data or b"")
        except (EOFError, AttributeError, ImportError):  # not sent, or defined where the child does not look
            left_behind += (name,)
    _activate(installation := _Installation(Options(**options), left_behind))
    return installation


class CollateFn:
    """The `collate_fn` attribute of our loaders. To everyone but Accelerate it is the user's own function.

    `prepare()` and `skip_first_batches` build a stock DataLoader from a fixed list of attributes, and this is the one
    among them that can carry more.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner = owner

    def __set__(self, loader: object, collate_fn: Any) -> None:
        vars(loader)["collate_fn"] = collate_fn

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is None:
            return self
        if "collate_fn" not in vars(loader):
            raise AttributeError("collate_fn")
        reader = sys._getframe(1)
        while reader.f_code.co_name == "__getattr__" and reader.f_back:  # a prepared loader passes reads on
            reader = reader.f_back
        if not str(reader.f_globals.get("__name__")).startswith("accelerate."):
            return vars(loader)["collate_fn"]
        _wrap("__setattr__", _set_attribute)
        return _Courier(loader, self._owner)


class _Courier:
    """Stands for a loader's collate function until it reaches a copy of that loader, and makes the copy one of ours."""

    def __init__(self, original: Any, cls: type) -> None:
        self._original, self._cls, self._collate_fn = original, cls, vars(original)["collate_fn"]

    def __call__(self, samples: Any) -> Any:
        return self._collate_fn(samples)

    def deliver(self, copy: DataLoader[Any]) -> Any:
        original = self._original
        if type(copy) is not DataLoader:
            _mention_unprotected(type(copy))
            return self._collate_fn
        options = {name: getattr(original, name) for name in _KEYWORDS}
        rewrapped = copy.dataset is not original.dataset and getattr(copy.dataset, "dataset", None) is original.dataset
        if rewrapped and original.reinit_fn is not None:
            options["reinit_fn"] = functools.partial(_reinit_inside_shard, original.reinit_fn)
        vars(copy).update(options, _resilient_history=history_of(original))
        copy.__class__ = self._cls
        if hasattr(original, "state_dict"):
            message = (
                "Accelerate iterates over a copy of this StatefulDataLoader. The copy is protected, but state_dict() "
                "does not follow it: resume with accelerator.skip_first_batches"
            )
            history_of(original).reporter.advise("accelerate", message)
        return self._collate_fn


def _reinit_inside_shard(reinit_fn: Callable[[Any], object], shard: Any) -> object:
    """Accelerate shards a stream by wrapping it, and the user's hook expects the stream itself."""
    return reinit_fn(shard.dataset)
