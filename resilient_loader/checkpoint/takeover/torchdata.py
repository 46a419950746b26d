"""Read a state of torchdata's `StatefulDataLoader`, without importing torchdata. All its keys are in this file.

Without workers, it has the sampler's and the dataset's states after the last batch. With workers, it has a snapshot of
those, and the number of batches since. torchdata batches with a `BatchSampler` of its own, whose iterator's state holds
that of the sampler. For `shuffle=True` it has its own `RandomSampler`, whose iterator's state holds a generator.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import operator
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, IterDataPipe, RandomSampler

from resilient_loader import random_state
from resilient_loader.checkpoint.takeover.tracker import Takeover
from resilient_loader.compat import torch_internals
from resilient_loader.recovery.dataset_state import dump_state, is_stateful
from resilient_loader.reporting import log
from resilient_loader.transport.worker_state import StreamProgress, WorkerState

_BATCH_SAMPLER_KEYS = {"samples_yielded", "sampler_state", "sampler_iter_state"}


class _Share(NamedTuple):
    """One worker's part of the state."""

    dataset: Any
    iterator: Any
    is_stream: bool
    ended: bool

    @property
    def has_state(self) -> bool:
        return self.dataset is not None or self.iterator is not None


class _Order(NamedTuple):
    """The sampler's part of the state."""

    sampler: Any  # the object that the two states are for
    depth: int  # 1 if that is inside torch's `BatchSampler`
    state: Any
    iterator: Any
    batches: int
    has_ended: bool = False  # It ran into its end while it filled the last batch.

    @property
    def is_shuffle(self) -> bool:
        """Whether the state is that of torchdata's `RandomSampler`, and torch's has taken its place."""
        return type(self.sampler) is RandomSampler and _has_keys(self.iterator, {"yielded", "generator"})

    @property
    def is_only_a_count(self) -> bool:
        """Whether the order follows without the state, as that of `StatefulDistributedSampler` does."""
        counts = isinstance(self.sampler, DistributedSampler) and _has_keys(self.state, {"yielded"})
        return self.iterator is None and (self.state is None or counts)


class _State(NamedTuple):
    """torchdata's two layouts, as one."""

    num_workers: int
    shares: list[_Share]
    main: Mapping[str, Any]
    snapshot_step: int
    steps_since_snapshot: int
    next_worker: int
    finished: bool


class _DoesNotFit(Exception):
    pass


def is_torchdatas(state: object) -> bool:
    return isinstance(state, Mapping) and "format" not in state and ("_snapshot" in state or "_num_yielded" in state)


def read(source: Mapping[str, Any], loader: DataLoader[Any]) -> Takeover:
    """Raises a ValueError that names the part which this loader cannot take over."""
    try:
        state = _parse(source)
        _check_dataset(state, loader)
        takeover = _with_workers(Takeover(source), state, loader)
        return takeover if state.shares[0].is_stream else _with_order(takeover, state, loader)
    except _DoesNotFit as reason:
        raise ValueError(f"torchdata's state cannot be taken over: {reason}") from None
    except (AttributeError, LookupError, TypeError, RuntimeError) as error:
        raise ValueError(f"torchdata's state is damaged, or has a layout that is unknown here: {error!r}") from error


def _parse(source: Mapping[str, Any]) -> _State:
    finished = bool(source["_iterator_finished"])
    if "_snapshot" not in source:
        return _State(0, [_parse_share(source)], source, _count(source["_num_yielded"]), 0, 0, finished)
    snapshot = source["_snapshot"]
    main = snapshot["_main_snapshot"]
    workers = _count(main["_num_workers"])
    shares = [_parse_share(snapshot["_worker_snapshots"][f"worker_{worker}"]) for worker in range(workers)]
    steps = _count(snapshot["_snapshot_step"]), _count(source["_steps_since_snapshot"])
    return _State(workers, shares, main, *steps, _count(snapshot["_last_yielded_worker_id"]) + 1, finished)


def _parse_share(share: Mapping[str, Any]) -> _Share:
    if (fetcher := share["fetcher_state"]) is None:
        return _Share(share["dataset_state"], None, is_stream=False, ended=False)
    return _Share(share["dataset_state"], fetcher["dataset_iter_state"], is_stream=True, ended=fetcher["fetcher_ended"])


def _check_dataset(state: _State, loader: DataLoader[Any]) -> None:
    dataset, is_stream = loader.dataset, state.shares[0].is_stream
    name, has_state = type(dataset).__name__, any(share.has_state for share in state.shares)
    if is_stream != isinstance(dataset, IterableDataset):
        raise _DoesNotFit(f"its dataset is {'a stream' if is_stream else 'map-style'}, and {name} is not")
    if any(share.dataset is not None for share in state.shares) and not is_stateful(dataset):
        raise _DoesNotFit(f"it has a state of the dataset, and {name} has no load_state_dict()")
    if any(share.iterator is not None for share in state.shares) and _iterates_by_generator(dataset):
        raise _DoesNotFit(f"it has a state of the dataset's iterator, and that of {name} has no load_state_dict()")
    if state.num_workers != loader.num_workers and (has_state or is_stream) and _dataset_goes_on(state, loader):
        raise _DoesNotFit(
            f"it has num_workers={state.num_workers}, and this loader {loader.num_workers}. "
            "Each worker has its own part of a stream or of the dataset's state, so the number must stay the same"
        )
    if state.finished:
        return
    if isinstance(dataset, IterDataPipe) and state.snapshot_step + state.steps_since_snapshot:
        raise _DoesNotFit("a DataPipe's shared seed cannot be set. Load a state from an epoch's end")
    if state.num_workers and not loader.in_order and not (is_stream and has_state and not state.steps_since_snapshot):
        raise _DoesNotFit("with in_order=False, it does not tell which batches were delivered")


def _dataset_goes_on(state: _State, loader: DataLoader[Any]) -> bool:
    """After an epoch's end, only a process that outlives the epoch keeps its dataset."""
    outlives = loader.persistent_workers or not state.num_workers
    return not state.finished or (outlives and any(share.has_state for share in state.shares))


def _with_workers(takeover: Takeover, state: _State, loader: DataLoader[Any]) -> Takeover:
    if not _dataset_goes_on(state, loader):
        return takeover._replace(base_seed=state.main.get("_base_seed") if loader.persistent_workers else None)
    takeover = takeover._replace(base_seed=state.main.get("_base_seed"))
    is_stream, steps = state.shares[0].is_stream, state.snapshot_step + state.steps_since_snapshot
    if not any(share.has_state for share in state.shares):
        if not is_stream:
            return takeover._replace(next_worker=steps % max(loader.num_workers, 1))
        if steps:
            log(f"torchdata's state has none of the stream's, so {steps} batches are read again and dropped")
        return takeover._replace(dropped_batches=steps)
    is_over = state.finished and not state.num_workers
    workers = tuple(
        WorkerState(
            saved=dump_state([share.dataset, share.iterator]) if share.has_state else None,
            progress=StreamProgress(0, ended=True) if is_stream and (share.ended or is_over) else None,
        )
        for share in state.shares
    )
    # The snapshot of persistent workers is from before the end of their epoch, so they are run to that end.
    dropped = math.inf if state.finished and state.num_workers else state.steps_since_snapshot
    return takeover._replace(
        workers=workers, next_worker=state.next_worker % len(workers), epoch=int(is_over), dropped_batches=dropped
    )


def _with_order(takeover: Takeover, state: _State, loader: DataLoader[Any]) -> Takeover:
    order = _parse_order(state, loader)
    if state.finished and not (takeover.workers and state.steps_since_snapshot):
        before_open = None if order.is_only_a_count else functools.partial(_end_saved_pass, state, order)
        return takeover._replace(before_open=before_open, dropped_batches=0, next_worker=0)
    unfetched = 0 if takeover.workers else state.steps_since_snapshot
    if order.is_only_a_count:
        return takeover._replace(skipped_items=order.batches + unfetched)
    if order.is_shuffle:
        takeover = _with_generator(takeover, _generator_of(order))
        return takeover._replace(skipped_items=order.batches + unfetched)
    padding = [None] * order.depth
    saved = {"samplers": [*padding, order.state], "iterators": [*padding, order.iterator, None][:2]}
    return takeover._replace(sampler=dump_state(saved), skipped_items=unfetched)


def _parse_order(state: _State, loader: DataLoader[Any]) -> _Order:
    sampler = torch_internals.index_sampler(loader)
    own, of_iterator = state.main["_index_sampler_state"], state.main["_sampler_iter_state"]
    order = _Order(sampler, 0, own, of_iterator, _count(state.main["_sampler_iter_yielded"]))
    is_batched = isinstance(of_iterator, Mapping) and {"samples_yielded"} <= of_iterator.keys() <= _BATCH_SAMPLER_KEYS
    if is_batched and type(sampler) is BatchSampler:
        samples = _count(of_iterator["samples_yielded"])
        states = of_iterator.get("sampler_state"), of_iterator.get("sampler_iter_state")
        order = _Order(sampler.sampler, 1, *states, -(-samples // sampler.batch_size), samples % sampler.batch_size > 0)
        if order.has_ended and not state.finished and samples != operator.length_hint(order.sampler):
            raise _DoesNotFit(f"its {samples} samples are no whole number of batches of {sampler.batch_size}")
        if state.steps_since_snapshot and not state.finished and order.batches != state.snapshot_step:
            raise _DoesNotFit("it has another batch size")
    name = type(order.sampler).__name__
    if order.is_shuffle:
        _generator_of(order)
    elif order.state is not None and not order.is_only_a_count and not is_stateful(order.sampler):
        raise _DoesNotFit(f"it has a state of the sampler, and {name} has no load_state_dict()")
    elif order.iterator is not None and _iterates_by_generator(order.sampler):
        raise _DoesNotFit(f"it has a state of the sampler's iterator, and that of {name} has no load_state_dict()")
    return order


def _end_saved_pass(state: _State, order: _Order, loader: DataLoader[Any], takeover: Takeover) -> Takeover:
    """Leave the sampler as the saved epoch left it, so that the next order is the one that torchdata would give."""
    # With new workers, torchdata opens the sampler twice, and its `RandomSampler` draws an order each time.
    opens_twice = state.num_workers and not loader.persistent_workers
    if order.is_shuffle:
        generator = _generator_of(order)
        for _ in range(2 if opens_twice else 1):
            _draw_one_pass(order.sampler, generator)
        if opens_twice and loader.generator is order.sampler.generator is not None:
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)  # the base seed
        return _with_generator(takeover, generator)
    if order.state is not None:
        order.sampler.load_state_dict(order.state)
    if order.iterator is not None or state.num_workers:
        iterator = iter(order.sampler)
        if order.iterator is not None:
            iterator.load_state_dict(order.iterator)
        if state.num_workers and not order.has_ended:  # The snapshot is from the last batch, or earlier.
            deque(itertools.islice(iterator, operator.length_hint(order.sampler, 2**62) + 1), maxlen=0)
    if opens_twice:
        iter(order.sampler)
    return takeover


def _with_generator(takeover: Takeover, generator: torch.Generator) -> Takeover:
    saved = {"samplers": [], "iterators": [None, None], "shuffle": random_state.state_of(generator).hex()}
    return takeover._replace(sampler=dump_state(saved))


def _generator_of(order: _Order) -> torch.Generator:
    return torch.Generator().set_state(order.iterator["generator"].cpu())


def _draw_one_pass(sampler: RandomSampler, generator: torch.Generator) -> None:
    """Draws what torchdata's `RandomSampler` draws in one pass. torch's draws one permutation more."""
    size = len(sampler.data_source)
    if sampler.replacement:
        torch.randint(size, (-(-sampler.num_samples // 32) * 32,), generator=generator, device="cpu")
        return
    for _ in range(-(-sampler.num_samples // size)):
        torch.randperm(size, generator=generator, device="cpu")


def _iterates_by_generator(iterable: object) -> bool:
    return inspect.isgeneratorfunction(getattr(type(iterable), "__iter__", None))


def _has_keys(state: object, keys: set[str]) -> bool:
    return isinstance(state, Mapping) and state.keys() == keys


def _count(value: Any) -> int:
    if (count := operator.index(value)) < 0:
        raise TypeError(f"{count} is not a count")
    return count
