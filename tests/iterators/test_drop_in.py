"""Whatever works on torch's loader gives the same batches on ours."""

import copy
import inspect
import itertools
import logging
import multiprocessing
import pickle
import threading

import pytest
import torch
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

from resilient_loader import DataLoader, ResilientDataLoader
from resilient_loader.compat import linux
from tests.support.faults import Augmented, AugmentedStream, Faults, Indexed, kill, plain, reset, run, seed_all, stall


class InBulk(Augmented):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


def draw_in_init(worker):
    torch.rand(worker + 1)


def draw_in_collate(samples):
    return data.default_collate(samples), torch.rand(1)


class LazySampler:
    def __iter__(self):
        return (int(torch.randint(60, ())) for _ in range(30))


SET_UPS = {
    "shuffled": lambda: {"dataset": Augmented(), "batch_size": 8, "shuffle": True},
    "drop_last": lambda: {"dataset": Augmented(), "batch_size": 8, "drop_last": True},
    "unbatched": lambda: {"dataset": Augmented(length=9), "batch_size": None},
    "generator": lambda: {"dataset": Augmented(), "shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "batch_sampler": lambda: {"dataset": Augmented(), "batch_sampler": [[3, 1], [4], torch.tensor([5, 9])]},
    "lazy_sampler": lambda: {"dataset": Augmented(), "batch_size": 4, "sampler": LazySampler()},
    "getitems": lambda: {"dataset": InBulk(), "batch_size": 8},
    "subset": lambda: {"dataset": data.Subset(data.Subset(Augmented(), range(5, 50)), [9, 2, 4]), "batch_size": 2},
    "hooks": lambda: {"dataset": Augmented(), "worker_init_fn": draw_in_init, "collate_fn": draw_in_collate},
    "empty": lambda: {"dataset": Augmented(length=0)},
    "stream": lambda: {"dataset": AugmentedStream(length=61), "batch_size": 4},
    "stream_drop_last": lambda: {"dataset": AugmentedStream(length=61), "batch_size": 7, "drop_last": True},
    "stream_unbatched": lambda: {"dataset": AugmentedStream(length=7), "batch_size": None},
    "pipe": lambda: {"dataset": IterableWrapper(range(40)).shuffle().sharding_filter(), "shuffle": True},
}
WORKERS = [{}, {"num_workers": 3}, {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 1}]


@pytest.mark.parametrize("workers", WORKERS, ids=["none", "three", "persistent"])
@pytest.mark.parametrize("name", SET_UPS)
def test_batches_and_generators_equal_torchs(name, workers, caplog):
    caplog.set_level(logging.INFO, "resilient_loader")
    expected = run(data.DataLoader(**SET_UPS[name](), **workers), epochs=2)
    assert run(DataLoader(**SET_UPS[name](), **workers), epochs=2) == expected
    assert not caplog.messages


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods_keep_the_bits_through_faults(method, tmp_path):
    args = {"batch_size": 8, "shuffle": True, "num_workers": 1}
    loader = DataLoader(Augmented(Faults(tmp_path, {9: reset, 30: kill})), multiprocessing_context=method, **args)
    assert run(loader) == run(data.DataLoader(Augmented(), **args))
    assert (loader.stats.retries, loader.stats.restarts) == (1, 1)


@pytest.mark.slow
def test_it_runs_without_the_calls_that_only_linux_has(monkeypatch, tmp_path):
    monkeypatch.setattr(linux, "AVAILABLE", False)
    monkeypatch.setattr(linux, "map_shared", None)
    monkeypatch.setattr(linux, "open_descriptors", None)
    faults = Faults(tmp_path, {5: kill})

    def fetch(index):
        return faults(index) or torch.full((50_000,), index)

    def forget_linux(worker):
        linux.AVAILABLE = False

    loader = DataLoader(Indexed(8, fetch), batch_size=2, num_workers=1, worker_init_fn=forget_linux)
    assert torch.equal(torch.cat(list(loader)), torch.arange(8).view(8, 1).expand(8, 50_000))
    assert loader.stats.restarts == 1


def test_persistent_workers_run_what_was_prefetched_before_a_break():
    def broken_then_whole(cls):
        loader = cls(Augmented(), batch_size=4, num_workers=2, persistent_workers=True)
        seed_all(3)
        next(iter(loader))
        return plain(list(loader))

    assert broken_then_whole(DataLoader) == broken_then_whole(data.DataLoader)


def test_workers_know_who_they_are():
    def identity(index):
        info, process = data.get_worker_info(), multiprocessing.current_process()
        return info.id, info.num_workers, info.seed, len(info.dataset), torch.get_num_threads(), process.daemon

    args = {"dataset": Indexed(4, identity), "batch_size": None, "num_workers": 2}
    assert run(DataLoader(**args)) == run(data.DataLoader(**args))


def test_out_of_order_delivery_passes_a_slow_batch():
    go = multiprocessing.Event()
    batches = iter(DataLoader(Indexed(30, lambda i: i if i else go.wait() - 1), None, num_workers=2, in_order=False))
    early = [next(batches) for _ in range(20)]
    go.set()
    assert 0 not in early
    assert sorted(early + list(batches)) == list(range(30))


def test_timeout_limits_the_wait_even_during_recovery():
    loader = DataLoader(Indexed(4, lambda i: reset()), num_workers=1, timeout=0.3, backoff=5)
    with pytest.raises(RuntimeError, match=r"timed out after 0\.3 seconds"):
        next(iter(loader))


def test_several_loaders_run_at_once(tmp_path):
    first = DataLoader(Augmented(Faults(tmp_path, {20: kill})), 4, num_workers=2)
    second = DataLoader(range(60), 4, num_workers=2)
    triples = list(zip(first, second, second, strict=True))
    assert all(torch.equal(a[0], b) and torch.equal(b, c) for a, b, c in triples)
    assert len(triples) == 15


def test_an_iterator_outlives_the_thread_that_made_it():
    made = []
    thread = threading.Thread(target=lambda: made.append(iter(DataLoader(range(40), None, num_workers=2))))
    thread.start()
    thread.join()
    assert list(made[0]) == list(range(40))


def test_a_replacement_sees_the_dataset_and_modes_of_the_epochs_start(tmp_path):
    faults = Faults(tmp_path, {9: kill})
    dataset = Indexed(12, lambda i: faults(i) or (dataset.scale * i, torch.is_inference_mode_enabled()))
    dataset.scale = 1
    batches = iter(DataLoader(dataset, None, num_workers=1))
    dataset.scale = 100
    with torch.inference_mode():
        assert list(batches) == [[i, False] for i in range(12)]
    assert faults.struck() == 1


def test_the_signature_begins_with_torchs_and_every_keyword_is_an_attribute():
    theirs, ours = (inspect.signature(cls.__init__).parameters for cls in (data.DataLoader, ResilientDataLoader))
    described = [[(p.name, p.kind, p.default) for p in parameters.values()] for parameters in (theirs, ours)]
    assert described[1][: len(theirs)] == described[0]
    loader = DataLoader(range(3))
    assert all(vars(loader)[name] == ours[name].default for name in list(ours)[len(theirs) :])
    assert DataLoader is ResilientDataLoader
    assert not hasattr(loader, "state_dict")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_used_loader_can_be_copied(clone):
    loader = DataLoader(range(6), 2, max_attempts=4)
    batches = plain(list(loader))
    assert (plain(list(clone(loader))), clone(loader).max_attempts) == (batches, 4)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("reinit_fn", "reconnect", TypeError),
        ("isolate", "yes", TypeError),
        ("keep_shared", ("localhost", 80), TypeError),
        ("keep_shared", "file.txt", TypeError),
        ("max_attempts", 0, ValueError),
        ("max_attempts", 2.5, TypeError),
        ("max_attempts", True, TypeError),
        ("backoff", -1, ValueError),
        ("max_backoff", float("nan"), ValueError),
        ("retry_on", ValueError(), TypeError),
        ("retry_on", int, TypeError),
        ("watchdog_timeout", 0, ValueError),
        ("watchdog_timeout", "never", ValueError),
        ("watchdog_timeout", False, TypeError),
        ("max_restarts", -1, ValueError),
        ("max_worker_memory", "4GB", TypeError),
        ("on_error", "ignore", ValueError),
        ("max_failure_rate", 2, ValueError),
        ("concurrency", 0, ValueError),
        ("on_event", 3, TypeError),
    ],
)
def test_a_bad_option_is_named_at_construction(name, value, error):
    with pytest.raises(error, match=name):
        DataLoader(Indexed(1, stall), **{name: value})


class Bulk:
    """Takes a slice or any iterable, and uses up a list."""

    def __init__(self, faults):
        self.faults = faults

    def __getitems__(self, item):
        if isinstance(item, slice):
            return list(range(12)[item])
        indices = item if isinstance(item, list) else list(item)
        return [self.faults(index := indices.pop(0)) or index for _ in range(len(indices))]


def refilled():
    batch = []
    for start in range(0, 12, 2):
        batch[:] = start, start + 1
        yield batch


@pytest.mark.parametrize("args", [{}, {"on_error": "skip"}, {"num_workers": 1}], ids=str)
@pytest.mark.parametrize(
    "batch_sampler",
    [
        refilled,
        lambda: (iter([start, start + 1]) for start in range(0, 12, 2)),
        lambda: (slice(start, start + 2) for start in range(0, 12, 2)),
    ],
)
def test_a_batch_sampler_may_yield_iterators_slices_or_one_list_again(batch_sampler, args, tmp_path):
    loader = DataLoader(Bulk(Faults(tmp_path, {5: reset})), batch_sampler=batch_sampler(), **args)
    assert plain(list(loader)) == [[start, start + 1] for start in range(0, 12, 2)]


def test_a_subclass_may_have_stats_of_its_own():
    loader = DataLoader(range(3))
    loader.stats = {"mean": 1}
    assert len(list(loader)) == 3 and loader.stats == {"mean": 1}


@pytest.mark.parametrize("args", [{"on_error": "skip"}, {"concurrency": 2}], ids=str)
def test_a_sampler_that_resets_itself_is_not_asked_past_its_end(args):
    class Resets:
        items = iter(range(2))

        def __iter__(self):
            return self

        def __next__(self):
            if (item := next(self.items, None)) is None:
                self.items = iter(range(2))
                raise StopIteration
            return item

    assert list(itertools.islice(DataLoader(range(2), None, sampler=Resets(), **args), 9)) == [0, 1]
