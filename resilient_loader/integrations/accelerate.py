"""Keep our loaders protected through Accelerate's `prepare()` and `skip_first_batches`.

Both build a stock DataLoader from a fixed list of the original's attributes, and so drop its class and its options.
`collate_fn` is the one attribute on that list that can bring more along:

1. When Accelerate reads `collate_fn` from one of our loaders, it gets a `_TaggedCollateFn`, which knows that loader.
2. Accelerate passes it to torch's constructor, where `_on_collate_fn_set` sees it.
3. The new loader is given our class, the original's options and the plain collate function.
4. If it is to keep a state, `accelerate_patches` gives the adapter around it a `PreparedState`.

Should a release of Accelerate copy a loader in another way, step 2 sees a copy without the tag, and logs a warning.
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from resilient_loader.integrations import accelerate_patches, patching
from resilient_loader.integrations.accelerate_state import PreparedState
from resilient_loader.iterators.context import history_of
from resilient_loader.options import OPTIONS, Options

Class = TypeVar("Class", bound=type)
OptionsFor = Callable[[DataLoader[Any]], Options]

# The packages whose frames may lie between Accelerate's call of a loader's constructor and our hook.
_CONSTRUCTOR_PACKAGES = ("resilient_loader", "torch", "torchdata", "lightning", "lightning_fabric")

_stateful_class: Any = None  # It is defined above this module, and `keeps_state_when_prepared` names it.


def survives_prepare(cls: Class) -> Class:
    """Class decorator: Accelerate's copy of an instance becomes an instance of `cls`, with the same options."""
    # Any way of copying reads `dataset`, so watching it puts the hook in place even if `collate_fn` is never read.
    for name in ("dataset", "collate_fn"):
        setattr(cls, name, _WatchedAttribute(name, cls))
    return cls


def keeps_state_when_prepared(cls: Class) -> Class:
    """Class decorator: an instance's copy, and the one for `use_stateful_dataloader`, get the class `cls`."""
    global _stateful_class
    _stateful_class = cls
    return cls


def is_our_class(cls: type) -> bool:
    return isinstance(getattr(cls, "collate_fn", None), _WatchedAttribute)


class _WatchedAttribute:
    """A descriptor that notices when Accelerate reads it. To all other code it is a plain instance attribute."""

    def __init__(self, name: str, owner: type) -> None:
        self._name, self._owner = name, owner

    def __set__(self, loader: object, value: object) -> None:
        vars(loader)[self._name] = value

    def __delete__(self, loader: object) -> None:
        self._value_in(loader)
        del vars(loader)[self._name]

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is None:
            return self
        value = self._value_in(loader)
        reader = sys._getframe(1)
        # A prepared loader forwards reads through Accelerate's `__getattr__`, whoever makes them.
        while reader.f_code.co_name == "__getattr__" and reader.f_back:
            reader = reader.f_back
        if not patching.is_in_package(reader, "accelerate"):
            return value
        patching.add_collate_fn_hook(_on_collate_fn_set)
        return _TaggedCollateFn(value, loader, self._owner) if self._name == "collate_fn" else value

    def _value_in(self, loader: object) -> Any:
        if self._name not in vars(loader):
            raise AttributeError(self._name)
        return vars(loader)[self._name]


class _TaggedCollateFn:
    """A collate function, with the loader that it was read from and the class that a copy of that loader gets."""

    def __init__(self, collate_fn: Any, original: Any, cls: type) -> None:
        self.collate_fn, self.original, self.cls = collate_fn, original, cls

    def __call__(self, samples: Any) -> Any:
        return self.collate_fn(samples)


def _on_collate_fn_set(loader: DataLoader[Any], collate_fn: Any) -> Any:
    if isinstance(collate_fn, _TaggedCollateFn):
        _protect_copy(loader, collate_fn.original, collate_fn.cls)
        return collate_fn.collate_fn
    if not is_our_class(type(loader)) and _is_copy_of_ours(loader):
        patching.warn_once(
            "accelerate",
            "this version of Accelerate copies a loader in an unknown way, so the copy lacks the loader's options and "
            "is protected only under install(). Call resilient_loader.install(), or use an earlier Accelerate",
        )
    return collate_fn


def _is_copy_of_ours(new: DataLoader[Any]) -> bool:
    """Whether Accelerate is building `new`, and the nearest of its functions that holds a loader holds one of ours."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if patching.is_in_package(frame, "accelerate"):
            held = [value for value in frame.f_locals.values() if isinstance(value, DataLoader) and value is not new]
            if held:
                # The `__class__` of a prepared loader is that of the loader inside it, unlike its `type()`.
                return any(is_our_class(loader.__class__) for loader in held)
        elif not patching.is_in_package(frame, *_CONSTRUCTOR_PACKAGES):
            break
    return False


def _protect_copy(copy: DataLoader[Any], original: Any, cls: type) -> None:
    if type(copy) is not DataLoader and not _is_torchdatas(copy):
        patching.warn_of_own_iterator(type(copy))
        return
    options = {name: getattr(original, name) for name in OPTIONS}
    is_shard = copy.dataset is not original.dataset and getattr(copy.dataset, "dataset", None) is original.dataset
    if is_shard and original.reinit_fn is not None:
        options["reinit_fn"] = functools.partial(reinit_inside_shard, original.reinit_fn)
    vars(copy).update(options, _resilient_history=history_of(original))
    is_stateful, was_asked_for = hasattr(original, "_hand_over"), _is_torchdatas(copy)
    copy.__class__ = cls
    if not is_stateful and not was_asked_for:
        return
    adapter, skip = _adapter_being_built(), _locals_of("skip_first_batches")
    if skip is None and adapter is not None:
        copy.__class__ = _stateful_class
        _follow(adapter, original)
    elif skip is None:
        accelerate_patches.warn_of_unknown_version("its copy of the loader is in no known adapter")
    elif adapter is not None:
        accelerate_patches.note_skip(adapter, skip.get("dataloader"), skip.get("num_batches", 0))
    else:
        message = (
            "skip_first_batches iterates over a copy of this StatefulDataLoader. The copy is protected, but "
            "state_dict() does not follow it: resume with load_state_dict instead"
        )
        history_of(original).reporter.advise("accelerate", message)


def adopt_stateful_copy(loader: DataLoader[Any], collate_fn: Any, options_for: OptionsFor) -> bool:
    """If Accelerate is building torchdata's class for `use_stateful_dataloader`, make it ours. True if it is."""
    if isinstance(collate_fn, _TaggedCollateFn):
        return True  # It is a copy of one of ours, which `_protect_copy` sees to.
    if not _is_torchdatas(loader) or (adapter := _adapter_being_built()) is None:
        return False
    _convert(loader, options_for(loader))
    accelerate_patches.follow(adapter, PreparedState())
    return True


def adopt_plain_copy(loader: DataLoader[Any], collate_fn: Any, options_for: OptionsFor) -> None:
    """Under `install(stateful=True)`: an adapter would take its base's `state_dict` for that of torchdata's class."""
    if (
        type(loader) is DataLoader
        and not isinstance(collate_fn, _TaggedCollateFn)
        and (adapter := _adapter_being_built()) is not None
    ):
        _convert(loader, options_for(loader))
        if (skip := _locals_of("skip_first_batches")) is not None:
            accelerate_patches.follow(adapter, None)
            accelerate_patches.note_skip(adapter, skip.get("dataloader"), skip.get("num_batches", 0))
        else:
            _follow(adapter, (_locals_of("prepare_data_loader") or {}).get("dataloader"))


def _follow(adapter: Any, original: Any) -> None:
    state = PreparedState(getattr(original, "snapshot_every_n_steps", 1))
    if accelerate_patches.follow(adapter, state) and hasattr(original, "_hand_over"):
        original._hand_over(adapter)


def make_stateful(adapter: Any, options_for: OptionsFor) -> bool:
    """Have a prepared loader keep a state. `options_for` serves one with none of its own. Returns whether it does."""
    base = vars(adapter).get("base_dataloader") if accelerate_patches.is_prepared(adapter) else None
    if base is None or not (type(base) is DataLoader or is_our_class(type(base))):
        return False
    _convert(base, Options.of(base) if is_our_class(type(base)) else options_for(base))
    return accelerate_patches.state_of(adapter) is not None or accelerate_patches.follow(adapter, PreparedState())


def defer_load(adapter: object, state_dict: Mapping[str, Any]) -> None:
    """Have a prepared loader load the state as its iteration begins."""
    if (state := accelerate_patches.state_of(adapter)) is not None:
        state.defer_load(state_dict)


def _convert(loader: DataLoader[Any], options: Options) -> None:
    vars(loader).update({name: getattr(options, name) for name in OPTIONS})
    loader.__class__ = _stateful_class


def _is_torchdatas(loader: object) -> bool:
    return type(loader) is getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", None)


def _adapter_being_built() -> Any:
    """The prepared loader whose constructor is building its base."""
    adapter = (_locals_of("__init__") or {}).get("self")
    return adapter if accelerate_patches.is_prepared(adapter) else None


def _locals_of(function: str) -> Mapping[str, Any] | None:
    """Those of the nearest function of Accelerate's with this name, among the calls that are building a loader."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if patching.is_in_package(frame, "accelerate"):
            if frame.f_code.co_name == function:
                return frame.f_locals
        elif not patching.is_in_package(frame, *_CONSTRUCTOR_PACKAGES):
            break
    return None


def reinit_inside_shard(reinit_fn: Callable[[Any], object], shard: Any) -> object:
    """Accelerate shards a stream by wrapping it, and the user's hook expects the stream itself."""
    return reinit_fn(shard.dataset)
