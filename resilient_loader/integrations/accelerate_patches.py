"""Have Accelerate's adapters, `save_state` and `load_state` use a `PreparedState`. Other loaders behave as before.

Accelerate has every rank write its loader's state to the same file. Ours differ by rank, so each gets a file.
"""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from resilient_loader.compat.torch_internals import names_used_by
from resilient_loader.integrations import patching
from resilient_loader.integrations.accelerate_state import Place, PreparedState, place_in

_STATE, _SKIP = "_resilient_state", "_resilient_skip"

# The functions of Accelerate's that are relied on, each with the parameters and attributes that it must name.
_RELIED_ON = {
    "data_loader.DataLoaderAdapter.__init__": {"self", "base_dataloader"},
    "data_loader.DataLoaderAdapter._update_state_dict": set(),
    "data_loader.DataLoaderAdapter.state_dict": set(),
    "data_loader.DataLoaderAdapter.load_state_dict": set(),
    "data_loader.DataLoaderShard.__iter__": {"_update_state_dict", "end_of_dataloader", "iteration"},
    "data_loader.DataLoaderDispatcher.__iter__": {"_fetch_batches", "_drop_last", "slice_fn", "state", "iteration"},
    "data_loader.skip_first_batches": {"dataloader", "num_batches"},
    "accelerator.save_accelerator_state": {"output_dir", "dataloaders"},
    "accelerator.load_accelerator_state": {"input_dir", "dataloaders"},
}


def state_of(adapter: object) -> PreparedState | None:
    state: PreparedState | None = vars(adapter).get(_STATE)
    return state


def is_prepared(loader: object) -> bool:
    """Whether `prepare()` has made it. Its `__class__`, unlike its `type()`, is that of the loader inside."""
    names = {cls.__name__ for cls in type(loader).__mro__ if cls.__module__.startswith("accelerate.")}
    return not names.isdisjoint({"DataLoaderShard", "DataLoaderDispatcher"})


def follow(adapter: object, state: PreparedState | None) -> bool:
    """Keep the adapter's state in `state`. False, after a warning, if this version of Accelerate does not allow it."""
    accelerate = sys.modules["accelerate"]
    if missing := [path for path, names in _RELIED_ON.items() if not _is_as_expected(accelerate, path, names)]:
        warn_of_unknown_version(f"it has no {', '.join(missing)} of the known form")
        return False
    module = accelerate.data_loader
    patching.wrap_method("state_dict", _state_dict, module.DataLoaderAdapter)
    patching.wrap_method("load_state_dict", _load_state_dict, module.DataLoaderAdapter)
    patching.wrap_method("_update_state_dict", _update_state_dict, module.DataLoaderAdapter)
    patching.wrap_method("_fetch_batches", _fetch_batches, module.DataLoaderDispatcher)
    patching.wrap_method("__iter__", _iterate, module.DataLoaderShard)
    patching.wrap_method("__iter__", _iterate, module.DataLoaderDispatcher)
    patching.wrap_method("save_accelerator_state", _save_state, accelerate.accelerator)
    patching.wrap_method("load_accelerator_state", _load_state, accelerate.accelerator)
    vars(adapter)[_STATE] = state
    return True


def note_skip(copy: object, source: object, steps: int) -> None:
    """`copy` is what `skip_first_batches(source, steps)` is building."""
    vars(copy)[_SKIP] = source, steps


def warn_of_unknown_version(reason: str) -> None:
    patching.warn_once(
        "accelerate state",
        f"StatefulDataLoader cannot follow this version of Accelerate ({reason}), so its state may skip or repeat "
        "batches. Resume with skip_first_batches, upgrade resilient_loader, or use an earlier Accelerate",
    )


def save(adapter: Any, folder: str | Path, number: int = 0) -> None:
    """Write this rank's state of the job's `number`th loader."""
    torch.save(adapter.state_dict(), _paths(folder, number)[0])


def read(folder: str | Path, number: int = 0, **load_options: Any) -> Mapping[str, Any]:
    """This rank's state, or else the first rank's. It is empty if the checkpoint has none."""
    path = next(filter(Path.exists, _paths(folder, number)), None)
    return {} if path is None else sys.modules["accelerate.utils"].load(path, **load_options)


def _paths(folder: str | Path, number: int) -> list[Path]:
    """The first rank's file has Accelerate's own name, under which earlier checkpoints have torchdata's state."""
    job, stem = sys.modules["accelerate"].PartialState(), f"dl_state_dict_{number}" if number else "dl_state_dict"
    own = [f"{stem}.rank{job.process_index}-of-{job.num_processes}"] if job.process_index else []
    return [Path(folder, f"{name}.bin") for name in (*own, stem)]


def _is_as_expected(accelerate: object, path: str, names: set[str]) -> bool:
    try:
        function = operator.attrgetter(path)(accelerate)
    except AttributeError:
        return False
    return names <= names_used_by(function) | inspect.signature(function).parameters.keys()


def _state_dict(original: Callable[..., Any], adapter: object) -> Any:
    return original(adapter) if (state := state_of(adapter)) is None else state.state_dict(adapter)


def _load_state_dict(original: Callable[..., None], adapter: object, state_dict: Mapping[str, Any]) -> None:
    if (state := state_of(adapter)) is None:
        original(adapter, state_dict)
    else:
        state.load_state_dict(adapter, state_dict)


def _update_state_dict(original: Callable[..., None], adapter: Any) -> None:
    """A shard calls it between two reads. A dispatcher does so between the reads of one step too."""
    if (state := state_of(adapter)) is None:
        if _SKIP not in vars(adapter):  # Such a copy has no state of its own.
            original(adapter)
    elif not hasattr(type(adapter), "_fetch_batches") and not adapter.end_of_dataloader:
        state.after_read(adapter)
        state.before_read(adapter)


def _fetch_batches(original: Callable[..., Any], adapter: object, *args: Any) -> Any:
    if (state := state_of(adapter)) is None:
        return original(adapter, *args)
    state.before_read(adapter)
    batches = original(adapter, *args)
    state.after_read(adapter)
    return batches


def _iterate(original: Callable[..., Iterator[Any]], adapter: Any) -> Any:
    if (state := state_of(adapter)) is not None:
        return state.iterate(adapter, lambda: original(adapter))
    source, steps = vars(adapter).get(_SKIP, (None, 0))
    if source is None or (state := state_of(source)) is None:
        return original(adapter)
    # If the loaded state stands at the very step, the source goes on from there, and nothing is skipped.
    place = place_in(state.loaded) if state.loaded else Place(0, 0)
    if place is not None and steps in (place.steps, state.counted_steps if state.loaded else None):
        source.iteration = adapter.iteration
        return iter(source)
    state.bypass(source)
    return original(adapter)


def _save_state(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call, ours = _without_ours(original, args, kwargs)
    result = original(*call.args, **call.kwargs)
    for number, adapter in ours.items():
        save(adapter, call.arguments["output_dir"], number)
    return result


def _load_state(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call, ours = _without_ours(original, args, kwargs)
    result = original(*call.args, **call.kwargs)
    for number, adapter in ours.items():
        adapter.load_state_dict(read(call.arguments["input_dir"], number, **call.arguments.get("load_kwargs") or {}))
    return result


def _without_ours(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[inspect.BoundArguments, dict[int, Any]]:
    """The call, with a loader that has nothing to save in the place of each of ours; and ours, by their numbers."""
    call = inspect.signature(function).bind(*args, **kwargs)
    loaders = dict(enumerate(call.arguments["dataloaders"]))
    ours = {number: loader for number, loader in loaders.items() if state_of(loader) is not None}
    call.arguments["dataloaders"] = list((loaders | dict.fromkeys(ours, SimpleNamespace(dataset=None))).values())
    return call, ours
