"""Every private name of torch's that the package uses, so that a new release of torch needs one file checked."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils._device import DeviceContext
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, Subset, _utils, dataloader, graph_settings

_PIPES = (IterDataPipe, MapDataPipe)
TCP_STORE: Any = getattr(torch.distributed, "TCPStore", ())

ITERATOR_FACTORY = "_get_iterator"
BASE_ITERATOR: type = dataloader._BaseDataLoaderIter

collate_functions: dict[Any, Any] = _utils.collate.default_collate_fn_map
collate_tensors: Callable[..., Any] = _utils.collate.collate_tensor_fn


def collates_tensors_as_usual() -> bool:
    """Whether nobody but this package has changed how `default_collate` treats tuples of tensors."""
    rule = collate_functions.get(torch.Tensor)
    is_ours = getattr(rule, "__module__", "").startswith("resilient_loader.")
    return (rule is collate_tensors or is_ours) and not any(issubclass(tuple, cls) for cls in collate_functions)


_ARGUMENTS = {
    *("self", "dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn"),
    *("pin_memory", "drop_last", "timeout", "worker_init_fn", "multiprocessing_context", "generator"),
    *("prefetch_factor", "persistent_workers", "pin_memory_device", "in_order"),
}


def newer_arguments(loader: DataLoader[Any]) -> list[str]:
    """Those that this version of torch has added to its loader, unless this loader is seen to have their defaults."""
    members, parameters = vars(loader), inspect.signature(DataLoader.__init__).parameters.values()
    named = (
        it for it in parameters if it.name not in _ARGUMENTS and it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)
    )
    return [it.name for it in named if members.get(it.name, members.get(f"_{it.name}", it.empty)) != it.default]


class TorchIterator(dataloader._BaseDataLoaderIter):
    """torch's base iterator under public names. It draws the seeds in torch's order and handles DataPipes.

    Subclasses implement `next_batch`, which runs on the training loop's thread. If Ctrl-C arrives there while a batch
    is half handed over, the iterator refuses to go on, since it would drop that batch in silence.
    """

    interruptible = False  # A subclass sets this while it only waits, when Ctrl-C would lose nothing.
    _interrupted = False

    def __init__(self, loader: DataLoader[Any], sampler: Iterable[Any] | None = None) -> None:
        super().__init__(loader if sampler is None else _WithSampler(loader, sampler))  # type: ignore[arg-type]
        self.dataset: Any = self._dataset
        self.base_seed = int(self._base_seed)
        self.batched: bool = self._auto_collation
        self.is_stream: bool = self._dataset_kind == dataloader._DatasetKind.Iterable

    def next_batch(self) -> Any:
        raise NotImplementedError

    def begin_epoch(self, loader: DataLoader[Any]) -> None:
        """Called for each later epoch of a persistent iterator."""

    def before_raising(self) -> None:
        """Called when the loop is about to get an error, or the end of the epoch."""

    def _next_data(self) -> Any:
        return self.next_batch()

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._interrupted = True  # It stays set if the epoch's start is cut short.
        super()._reset(loader, first_iter)
        if not first_iter:
            self.begin_epoch(loader)
        self._interrupted = False

    def __next__(self) -> Any:
        if self._interrupted:
            raise RuntimeError(
                "this DataLoader iterator was interrupted in mid-batch, and would lose data. Iterate the loader again"
            )
        try:
            if self._IterableDataset_len_called is not None or torch.autograd.profiler._is_profiler_enabled:
                return super().__next__()
            batch = self.next_batch()  # torch's `__next__` opens a profiler range, which costs 6 µs.
            self._num_yielded += 1
            return batch
        except Exception:
            self.before_raising()
            raise
        except (KeyboardInterrupt, SystemExit) as interrupt:
            self._interrupted, self.interruptible = not self.interruptible, False
            del self  # A notebook keeps the traceback, whose frames would keep the workers alive.
            traceback.clear_frames(interrupt.__traceback__)
            raise

    def restart_sampler(self, loader: DataLoader[Any]) -> None:
        """With workers, torch calls `iter(sampler)` a second time before the first epoch."""
        self._reset(loader, first_iter=True)

    @property
    def indices(self) -> Iterator[Any]:
        return self._sampler_iter  # type: ignore[no-any-return]

    @property
    def pipe_seed(self) -> int | None:
        return self._shared_seed

    def sharded_init(self, worker_init_fn: Callable[[int], None] | None) -> Callable[[int], None] | None:
        """`worker_init_fn`, preceded for a DataPipe by torch's sharding among workers and ranks."""
        if not isinstance(self.dataset, _PIPES):
            return worker_init_fn
        return functools.partial(dataloader._sharding_worker_init_fn, worker_init_fn, self._world_size, self._rank)

    def shard_in_place(self) -> None:
        """Shard a DataPipe among the ranks, as torch does when there are no workers."""
        if isinstance(self.dataset, _PIPES):
            graph_settings.apply_sharding(self.dataset, self._world_size, self._rank)

    def pinner(self) -> Pinner | None:
        return Pinner(self._pin_memory_device) if self._pin_memory else None


class _WithSampler:
    """A view of a loader that shows torch's base iterator another index sampler."""

    def __init__(self, loader: DataLoader[Any], sampler: Iterable[Any]) -> None:
        self._loader, self._index_sampler = loader, sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class Pinner:
    """Pins batches for the device that was current when the workers started."""

    def __init__(self, device: str | None) -> None:
        self._device = device

    def note_current_device(self) -> None:
        """This starts CUDA. As in torch, it must come after the fork, or the workers could not start their own."""
        self._index = torch.accelerator.current_device_index()

    def adopt_thread(self) -> None:
        """Set up the calling thread as torch sets up its pinning thread."""
        torch.set_num_threads(1)
        torch.accelerator.set_device_index(self._index)

    def __call__(self, batch: Any) -> Any:
        return _utils.pin_memory.pin_memory(batch, self._device)


def default_device() -> torch.device:
    """This thread's. `torch.get_default_device` would start CUDA to turn "cuda" into "cuda:0"."""
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if isinstance(mode, DeviceContext)), torch.device("cpu"))


def uses_iterator_factory() -> bool:
    """Whether torch's loader still has `ITERATOR_FACTORY`, and calls it."""
    if not hasattr(DataLoader, ITERATOR_FACTORY):
        return False
    # Another library may have replaced `__iter__` with a wrapper that hides torch's code.
    is_hidden = getattr(inspect.unwrap(DataLoader.__iter__), "__globals__", None) is not vars(dataloader)
    return is_hidden or ITERATOR_FACTORY in names_used_by(*vars(DataLoader).values())


def names_used_by(*methods: object) -> set[str]:
    """The attributes and globals that the code of these functions names. Other objects are passed over."""
    functions = [inspect.unwrap(method) for method in methods if isinstance(method, FunctionType)]
    return {name for function in functions if hasattr(function, "__code__") for name in function.__code__.co_names}


def stock_iterator(loader: DataLoader[Any]) -> Any:
    """torch's own iterator with workers."""
    return dataloader._MultiProcessingDataLoaderIter(loader)


def stock_fetch(dataset: Any, collate_fn: Any, *, is_stream: bool, batched: bool) -> Callable[[Any], Any]:
    """The function with which torch turns a sampler's item into a batch. For a stream, this calls `iter`."""
    kinds: Any = dataloader._DatasetKind
    fetcher = kinds.create_fetcher(kinds.Iterable if is_stream else kinds.Map, dataset, batched, collate_fn, False)
    return fetcher.fetch  # type: ignore[no-any-return]


def index_sampler(loader: DataLoader[Any]) -> Any:
    return loader._index_sampler


def forget_persistent_iterator(loader: DataLoader[Any]) -> None:
    loader._iterator = None


def begin_persistent_epoch(iterator: TorchIterator, loader: DataLoader[Any]) -> None:
    iterator._reset(loader)


def become_worker(worker_id: int, num_workers: int, base_seed: int, dataset: Any) -> None:
    """Seed this process as torch would, and make `get_worker_info` answer."""
    with contextlib.suppress(AttributeError):
        torch.multiprocessing._set_thread_name("pt_data_worker")
    torch.set_num_threads(1)
    seed = base_seed + worker_id
    random.seed(seed)
    with _without_tracebacks():  # For each kind of accelerator, torch formats the stack: milliseconds in a new fork.
        torch.manual_seed(seed)
    np.random.seed(_utils.worker._generate_state(base_seed, worker_id))
    info = _utils.worker.WorkerInfo(id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset)
    _utils.worker._worker_info = info


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    earlier = vars(sys).get("tracebacklimit")
    sys.tracebacklimit = 0
    try:
        yield
    finally:
        if earlier is None:
            del sys.tracebacklimit
        else:
            sys.tracebacklimit = earlier


def forget_worker_info() -> None:
    _utils.worker._worker_info = None


def seed_pipe(dataset: Any, seed: int | None) -> None:
    if isinstance(dataset, IterDataPipe) and seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def default_store() -> Any:
    """That of the default process group, or None."""
    is_up = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.distributed_c10d._get_default_store() if is_up else None


def store_port() -> int | None:
    """The port of the default process group's TCP store."""
    store = default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "port", None)


def has_bulk_read(dataset: Any) -> bool:
    """Whether `__getitems__` is more than a loop over samples. `Subset` has one even if its dataset has none."""
    if getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        return has_bulk_read(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None))
