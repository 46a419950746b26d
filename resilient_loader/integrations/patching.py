"""What the integrations share: wrapping the methods of torch's DataLoader, and saying when a patch cannot work."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from resilient_loader.compat.torch_internals import ITERATOR_FACTORY, uses_iterator_factory
from resilient_loader.reporting import Reporter

# Takes a loader and the collate function that it is being given, and returns the one that it gets.
CollateFnHook = Callable[[DataLoader[Any], Any], Any]

_collate_fn_hooks: list[CollateFnHook] = []
_reporter = Reporter()


def wrap_method(name: str, replacement: Callable[..., Any], cls: object = DataLoader) -> None:
    """Have a method, or a module's function, call `replacement(original, ...)`, unless it is wrapped by us already.

    The mark is on the method and not in a flag of ours, because Lightning wraps and restores these methods too.
    """
    original = getattr(cls, name, None)
    if original is not None and not hasattr(original, "_resilient_wrapper"):
        wrapper: Any = functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))
        wrapper._resilient_wrapper = wrapper
        setattr(cls, name, wrapper)


def unwrap_method(name: str, cls: type = DataLoader) -> None:
    """Undo `wrap_method`. If another library has wrapped the method since, our wrapper has to stay below theirs."""
    current: Any = getattr(cls, name, None)
    if current is not None and vars(current).get("_resilient_wrapper") is current:
        setattr(cls, name, current.__wrapped__)


def add_collate_fn_hook(hook: CollateFnHook) -> None:
    """Call `hook` whenever a DataLoader's `collate_fn` is set, which shows it every loader that is being built.

    Wrapping `__init__` or `__iter__` would not do: a subclass with an iterator of its own may call neither.
    """
    if hook not in _collate_fn_hooks:
        _collate_fn_hooks.append(hook)
    wrap_method("__setattr__", _set_attribute)


def remove_collate_fn_hooks() -> None:
    _collate_fn_hooks.clear()
    unwrap_method("__setattr__")


def _set_attribute(original: Callable[..., None], loader: DataLoader[Any], name: str, value: object) -> None:
    if name == "collate_fn":
        for hook in _collate_fn_hooks:
            value = hook(loader, value)
    original(loader, name, value)


def is_in_package(frame: FrameType, *packages: str) -> bool:
    """Whether the frame runs code of one of these packages or of their submodules."""
    return f"{frame.f_globals.get('__name__')}.".startswith(tuple(f"{package}." for package in packages))


def warn_once(topic: str, message: str) -> None:
    """Log a warning, unless this process has logged one on the same topic."""
    _reporter.advise(topic, message)


def warn_of_own_iterator(cls: type) -> None:
    name = f"{cls.__module__}.{cls.__qualname__}"
    remedy = "Use resilient_loader's classes in its place, unless it also sets its dataset up for each epoch"
    warn_once(name, f"{name} has an iterator of its own, so it is left alone and is not protected. {remedy}")


def check_iterator_factory() -> None:
    """Both our classes and `install()` take effect by replacing this one private method of torch's."""
    if not uses_iterator_factory():
        warn_once(
            "torch",
            f"this version of torch does not build its iterators with DataLoader.{ITERATOR_FACTORY}, so no loader is "
            "protected and state_dict() does not follow an epoch. Upgrade resilient_loader, or use an earlier torch",
        )
