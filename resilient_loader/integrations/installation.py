"""`install()`: protect the stock DataLoaders that other libraries build, here and in child processes.

It wraps the method with which torch's class builds an iterator, so that ours is built. It also looks at each new
loader, and at each of torch's own iterators, to warn of a library that never calls that method.
"""

from __future__ import annotations

import numbers
import pickle
import threading
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

from torch.utils.data import DataLoader

from resilient_loader.compat.multiprocessing_internals import inherited_config
from resilient_loader.compat.torch_internals import (
    BASE_ITERATOR,
    ITERATOR_FACTORY,
    TorchIterator,
    names_used_by,
    newer_arguments,
)
from resilient_loader.integrations import patching
from resilient_loader.integrations.accelerate import adopt_plain_copy, adopt_stateful_copy, is_our_class
from resilient_loader.iterators.context import IteratorContext, history_of
from resilient_loader.iterators.factory import check_concurrency, has_foreign_workers, make_iterator
from resilient_loader.options import OPTIONS, Options
from resilient_loader.resumable import Resumable


@dataclass(frozen=True)
class _Installation:
    """The options of the latest `install()`. A child that multiprocessing does not fork installs as it unpickles it."""

    options: Options
    is_stateful: bool = False
    unsent: tuple[str, ...] = ()  # The keywords that the parent could not send to this process.

    def __reduce__(self) -> tuple[Any, ...]:
        pickled = {name: _pickle_if_stateless(getattr(self.options, name)) for name in OPTIONS}
        return _install_in_child, (pickled, self.is_stateful, self.unsent)


_installed: _Installation | None = None


def install(*, stateful: bool = False, **options: Any) -> None:
    """Protect every torch DataLoader in this process and in the children that multiprocessing starts from it.

    It takes `ResilientDataLoader`'s keywords, except `reinit_fn`. `concurrency` and `hedge` reach only the loaders
    whose datasets threads can share. `on_error` reaches all, those for evaluation too. A `ResilientDataLoader` keeps
    its own options. A second call replaces the first one's. With `stateful`, every loader has `state_dict()` and
    `load_state_dict()`.
    """
    for name in options:
        if name not in OPTIONS:
            raise TypeError(f"install() got an unexpected keyword argument {name!r}")
    if "reinit_fn" in options:
        raise TypeError("install() does not take reinit_fn, which suits only one dataset: pass it to the loader")
    if not isinstance(stateful, bool):
        raise TypeError(f"stateful must be True or False, but got {stateful!r}")
    checked = Options(**options)
    if checked.hedge and checked.concurrency == 1:
        raise ValueError("install() got hedge=True, which needs concurrency too")
    _activate(_Installation(checked, stateful))


def uninstall() -> None:
    """Undo `install()`. Iterators that exist stay protected."""
    global _installed
    _installed = None
    if (config := inherited_config()) is not None:
        config.pop(__name__, None)
    _set_stateful(False)
    patching.remove_collate_fn_hooks()
    patching.unwrap_method(ITERATOR_FACTORY)
    patching.unwrap_method("__init__", BASE_ITERATOR)


def installed_options(loader: DataLoader[Any]) -> Options:
    """Those that suit this loader. The defaults, if nothing is installed."""
    options = Options() if _installed is None else _installed.options
    if options.concurrency in (1, "auto"):  # "auto" steps aside by itself.
        return options
    history = history_of(loader)
    try:
        check_concurrency(loader, IteratorContext(options, history))
    except ValueError as refusal:
        name = type(loader.dataset).__name__
        history.reporter.advise("stays at one", f"the loader of a {name} runs without install()'s threads: {refusal}")
        return replace(options, concurrency=1, hedge=False)
    return options


def _activate(installation: _Installation) -> None:
    global _installed
    _installed = installation
    patching.check_iterator_factory()
    patching.wrap_method(ITERATOR_FACTORY, _get_iterator)
    patching.wrap_method("__init__", _check_new_iterator, BASE_ITERATOR)
    patching.add_collate_fn_hook(_check_new_loader)
    _set_stateful(installation.is_stateful)
    if (config := inherited_config()) is not None:
        config[__name__] = installation
    else:
        patching.warn_once(
            "multiprocessing",
            "this version of Python has no Process._config, so install() does not reach child processes that are not "
            "forked, and their loaders are not protected. Call install() in each child too",
        )


def _get_iterator(original: Callable[[DataLoader[Any]], Any], loader: Any) -> Any:
    if _installed is None:
        return original(loader)
    if newer := ", ".join(newer_arguments(loader)):
        problem = f"this version of torch has the argument {newer}, which resilient_loader does not know"
        if _installed.is_stateful:
            raise TypeError(f"{problem}. Leave it out, or upgrade resilient_loader")
        patching.warn_once(newer, f"{problem}, so a loader that has it is left to torch and is not protected")
        return original(loader)
    for name in _installed.unsent:
        problem = f"install()'s {name} could not be sent to this process, which runs without it"
        patching.warn_once(name, f"{problem}. Pass a module-level function, or call install() in this process too")
    return loader._resuming_iterator() if _installed.is_stateful else make_iterator(loader, _context_of(loader))


def _context_of(loader: DataLoader[Any]) -> IteratorContext:
    return IteratorContext(installed_options(loader), history_of(loader))


def _set_stateful(is_on: bool) -> None:
    """The methods go onto torch's class, so the loaders that exist get them too."""
    added = {name: it for name, it in vars(Resumable).items() if name[:2] != "__" or isinstance(it, FunctionType)}
    added |= {"_iterator_context": _context_of, "_refuses_stale_iterators": True, "state_dict": _state_dict}
    for name, value in added.items():
        if is_on:
            setattr(DataLoader, name, value)
        elif vars(DataLoader).get(name, added) is value:
            delattr(DataLoader, name)
    patching.wrap_method("__iter__", _iterate) if is_on else patching.unwrap_method("__iter__")


def _state_dict(loader: Any, *, read_ahead: int = 0) -> dict[str, Any]:
    if _has_own_iterator(type(loader)):
        raise TypeError(f"{type(loader).__name__} has an iterator of its own, whose place state_dict() cannot follow")
    if (
        (tracker := loader._epoch_tracker)
        and tracker.reader != threading.get_ident()
        and not tracker.history[-1].finished
    ):
        raise RuntimeError("another thread reads this loader, so nothing tells which batches have been trained on")
    return Resumable.state_dict(loader, read_ahead=read_ahead)


def _iterate(original: Callable[[Any], Any], loader: Any) -> Any:
    is_followed = _installed is not None and _installed.is_stateful and not isinstance(loader, Resumable)
    return loader._begin_loop(lambda: original(loader)) if is_followed else original(loader)


def _check_new_loader(loader: DataLoader[Any], collate_fn: Any) -> Any:
    if _installed is not None and _installed.is_stateful:
        adopt_plain_copy(loader, collate_fn, installed_options)
    if _has_own_iterator(type(loader)) and not adopt_stateful_copy(loader, collate_fn, installed_options):
        patching.warn_of_own_iterator(type(loader))
    return collate_fn


def _check_new_iterator(original: Callable[..., None], iterator: object, loader: object) -> None:
    """fastai builds torch's iterator itself, on a stand-in that lacks much of what ours reads from a loader."""
    if _installed is not None and not isinstance(iterator, TorchIterator) and not _is_left_to_torch(loader):
        patching.warn_of_own_iterator(type(loader))
    original(iterator, loader)


def _is_left_to_torch(loader: object) -> bool:
    return has_foreign_workers(loader) or (isinstance(loader, DataLoader) and bool(newer_arguments(loader)))


def _has_own_iterator(cls: type[DataLoader[Any]]) -> bool:
    """Whether a subclass replaces torch's iterator. One that only wraps it names the inherited method in its code."""
    if is_our_class(cls):
        return False
    for base in cls.__mro__[: cls.__mro__.index(DataLoader)]:
        methods = vars(base)
        if ITERATOR_FACTORY in methods and ITERATOR_FACTORY not in names_used_by(methods[ITERATOR_FACTORY]):
            return True
        if "__iter__" in methods and names_used_by(*methods.values()).isdisjoint({"__iter__", ITERATOR_FACTORY}):
            return True
    return False


def _pickle_if_stateless(value: object) -> bytes | None:
    """None for an object with state, such as a bound method or a file: the child would act on a copy of it."""
    try:
        return pickle.dumps(value) if _is_stateless(value) else None
    except (pickle.PicklingError, AttributeError):  # It is a lambda or a local function.
        return None


def _is_stateless(value: object) -> bool:
    if isinstance(value, Sequence | Set) and not isinstance(value, str):
        return all(map(_is_stateless, value))
    return value is None or isinstance(value, numbers.Real | str | type | FunctionType)


def _install_in_child(pickled: dict[str, bytes | None], is_stateful: bool, unsent: tuple[str, ...]) -> _Installation:
    if _installed is not None:  # The script called install() again when the child imported it.
        return _installed
    options = {}
    for name, data in pickled.items():
        try:
            options[name] = pickle.loads(data or b"")
        except (EOFError, AttributeError, ImportError):  # It was not sent, or the child cannot import it.
            unsent += (name,)
    _activate(installation := _Installation(Options(**options), is_stateful, unsent))
    return installation
