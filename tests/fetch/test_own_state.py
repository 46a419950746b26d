"""Generators and counters that a dataset keeps with no `state_dict`, through retries, restarts and checkpoints."""

import functools
import itertools
import json
import os
import random
import time
import weakref

import numpy as np
import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader, ordered, per_worker
from tests.support.faults import NO_FAULTS, Faults, Indexed, corrupt, kill, plain, reset, seed_all

LENGTH = 24
SHARED = random.Random()
LAZY = None


@pytest.fixture(autouse=True)
def quiet_advice(monkeypatch):
    monkeypatch.setattr("resilient_loader.worker.rng_advice._WATCHED_BATCHES", 0)


def worker_seed():
    return ((info := data.get_worker_info()) and info.id + 1) or 0


class Base(data.Dataset):
    """The fault strikes after the state has moved, which is the hard moment."""

    def __init__(self, faults=NO_FAULTS):
        self.faults = faults
        self.set_up()

    def set_up(self):
        pass

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        value = self.value(index)
        self.faults(index)
        return index, value


class Jitter:
    def __init__(self, seed=0):
        self.python, self.legacy = random.Random(seed), np.random.RandomState(seed)
        self.numpy = [np.random.default_rng(seed), np.random.Generator(np.random.Philox(seed))]
        self.torch = torch.Generator().manual_seed(seed)

    def __call__(self):
        drawn = self.python.gauss(0, 1) + self.legacy.randn() + sum(rng.random() for rng in self.numpy)
        return drawn + torch.rand((), generator=self.torch).item()


class EveryKind(Base):
    def set_up(self):
        self.transform = Jitter()

    def value(self, index):
        return self.transform()


class Bulk(EveryKind):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class ClassAndGlobal(Base):
    rng = np.random.RandomState()

    def __init__(self, faults=NO_FAULTS):
        super().__init__(faults)
        self.rng.seed(1)
        SHARED.seed(2)

    def value(self, index):
        return self.rng.rand() + SHARED.random()


class BuiltOnFirstUse(Base):
    rng = None

    def value(self, index):
        if self.rng is None:
            self.rng, self.table = random.Random(worker_seed()), [1.0]
        return self.rng.random() + self.table[0]


class SeededOnFirstUse(Base):
    pid = 0

    def __init__(self, faults=NO_FAULTS):
        self.faults, self.rng = faults, random.Random()

    def value(self, index):
        if self.pid != os.getpid():
            self.pid = os.getpid()
            self.rng.seed(worker_seed())
        return self.rng.random()


class CachedTransform(Base):
    @functools.cached_property
    def transform(self):
        return Jitter(worker_seed())

    def value(self, index):
        return self.transform()


class OneForEachKey(Base):
    def set_up(self):
        self.rngs = {}

    def value(self, index):
        return self.rngs.setdefault(worker_seed(), random.Random(worker_seed())).random()


class LazyGlobal(Base):
    def __init__(self, faults=NO_FAULTS):
        global LAZY
        self.faults, LAZY = faults, None

    def value(self, index):
        global LAZY
        LAZY = LAZY or np.random.default_rng(worker_seed())
        return LAZY.random()


class Counting(Base):
    calls, strength = 0, 0.5

    def value(self, index):
        self.calls += 1
        strength = self.strength
        self.strength = strength + 0.25
        return float(self.calls if self.calls > 3 else -strength)


class CountingBesideACache(Base):
    def set_up(self):
        self.cache, self.step = {}, 0

    def value(self, index):
        self.step += 1
        return self.cache.setdefault(index, 100.0 * index) + self.step


class CountingInAClosure(Base):
    def set_up(self):
        step = 0

        def value(index):
            nonlocal step
            step += 1
            return index + step

        self.value = value


class Warmup:
    __slots__ = ("rng", "step")

    def __init__(self):
        self.step, self.rng = 0, None

    def __call__(self, index):
        self.rng = self.rng or random.Random(0)
        self.step += 1
        return self.step + self.rng.random()


class CountingInSlots(Base):
    def set_up(self):
        self.value = Warmup()


class Spawning(Base):
    def set_up(self):
        self.root, self.bits = np.random.SeedSequence(0), np.random.PCG64(0)
        self.parents = [np.random.default_rng(0), np.random.Generator(np.random.Philox(0))]

    def value(self, index):
        children = [np.random.default_rng(*self.root.spawn(1)), np.random.Generator(self.bits)]
        children += [parent.spawn(1)[0] for parent in self.parents if hasattr(parent, "spawn")]  # since numpy 1.25
        return sum(child.random() for child in children)


KINDS = [EveryKind, Bulk, ClassAndGlobal, BuiltOnFirstUse, SeededOnFirstUse, CachedTransform, OneForEachKey]
KINDS += [LazyGlobal, Counting, CountingBesideACache, CountingInAClosure, CountingInSlots, Spawning]


def epochs(loader, count=2):
    return [plain(batch) for _ in range(count) for batch in loader]


def settings(workers):
    return {"batch_size": 3, "num_workers": workers, "persistent_workers": workers > 0}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_retries_and_restarts_give_a_faultless_runs_bits(kind, workers, tmp_path):
    expected = epochs(data.DataLoader(kind(), **settings(workers)))
    plan = {0: reset, 4: reset, 10: reset} | ({13: kill, 23: kill} if workers else {})
    faults = Faults(tmp_path, plan, times=2)
    assert epochs(DataLoader(kind(faults), backoff=0, **settings(workers))) == expected
    assert faults.struck() == 2 * len(plan)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_checkpoints_give_an_unbroken_runs_bits(kind, workers, caplog):
    """The job is stopped in mid-epoch, again at once, and between epochs."""
    expected, batches, state = epochs(data.DataLoader(kind(), **settings(workers))), [], {}
    for steps in (3, 1, None, None):
        loader = StatefulDataLoader(kind(), **settings(workers))
        loader.load_state_dict(state)
        batches += map(plain, itertools.islice(loader, steps))
        state = json.loads(json.dumps(loader.state_dict()))
    assert batches == expected
    assert not caplog.messages


class NoisyCollate:
    def __init__(self, faults=NO_FAULTS):
        self.faults, self.rng = faults, random.Random(0)

    def __call__(self, samples):
        batch = samples, self.rng.random()
        self.faults(samples[0][0])
        return batch


@pytest.mark.parametrize("kind", [EveryKind, BuiltOnFirstUse, SeededOnFirstUse, Counting])
def test_failure_in_collate_rewinds_its_generator_and_the_datasets(kind, tmp_path):
    collate = NoisyCollate(Faults(tmp_path, {0: reset, 6: reset, 12: kill}))
    expected = list(data.DataLoader(kind(), 3, num_workers=1, collate_fn=NoisyCollate()))
    assert list(DataLoader(kind(), 3, num_workers=1, collate_fn=collate, backoff=0)) == expected


def reseed(worker):
    data.get_worker_info().dataset.transform = Jitter(worker + 10)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_generators_from_worker_init_fn_are_carried(context, tmp_path):
    expected = epochs(data.DataLoader(EveryKind(), 3, num_workers=1, worker_init_fn=reseed), 1)
    dataset = EveryKind(Faults(tmp_path, {4: reset, 13: kill}))
    loader = DataLoader(dataset, 3, num_workers=1, worker_init_fn=reseed, multiprocessing_context=context)
    assert epochs(loader, 1) == expected


def test_hook_that_rebuilds_the_transform_does_not_restart_its_draws(tmp_path):
    loader = DataLoader(EveryKind(Faults(tmp_path, {4: reset})), 3, reinit_fn=EveryKind.set_up)
    assert epochs(loader) == epochs(data.DataLoader(EveryKind(), 3))


def test_many_generators_are_rewound_too(tmp_path):
    def make(faults):
        return data.ConcatDataset([data.Subset(EveryKind(faults), [number % 5]) for number in range(40)])

    loader = DataLoader(make(Faults(tmp_path, {2: reset, 3: reset})), 8, backoff=0)
    assert epochs(loader) == epochs(data.DataLoader(make(NO_FAULTS), 8))


def test_draw_that_loses_a_sample_does_not_lose_the_next():
    rng, truth = random.Random(0), random.Random(0)
    dataset = Indexed(LENGTH, lambda index: corrupt() if rng.random() < 0.3 else index)
    batches = DataLoader(dataset, LENGTH, on_error="skip", max_failure_rate=0.9)
    assert plain(list(batches)) == [[index for index in range(LENGTH) if truth.random() >= 0.3]]


class TestNumbersThatAreNoCounters:
    """Each of these is right in a new worker as long as it starts over."""

    class Shards(Base):
        def set_up(self):
            self.shard, self.buffer = -1, np.zeros(6)

        def value(self, index):
            if self.shard != index // 6:
                self.shard = index // 6
                self.buffer[:] = np.arange(6) + 6 * self.shard
            return self.buffer[index % 6]

    class Cursor(Base):
        def set_up(self):
            self.rows, self.count = iter(range(LENGTH)), 0

        def value(self, index):
            while self.count <= index:
                self.row = next(self.rows)
                self.count += 1
            return self.row

    class OpensOnFirstCall(Base):
        calls = 0

        def value(self, index):
            if self.calls == 0:
                self.table = list(range(LENGTH))
            self.calls += 1
            return self.table[index]

    class Flag(Base):
        is_ready = False

        def value(self, index):
            if not self.is_ready:
                self.table, self.is_ready = list(range(LENGTH)), True
            return self.table[index]

    class CacheSize(Base):
        def set_up(self):
            self.cache, self.count = [], 0

        def value(self, index):
            self.cache.append(index)
            self.count += 1
            return self.cache[self.count - 1]

    class Preallocated(Base):
        def set_up(self):
            self.cache, self.filled = np.full(100, -1), 0

        def value(self, index):
            while self.filled < index + 2:
                self.cache[self.filled] = self.filled
                self.filled += 1
            return self.cache[: index + 1].sum()

    @pytest.mark.parametrize("kind", [Shards, Cursor, OpensOnFirstCall, Flag, CacheSize, Preallocated])
    def test_it_is_not_carried(self, kind, tmp_path):
        loader = DataLoader(kind(Faults(tmp_path, {6: reset, 16: kill})), 3, num_workers=1, backoff=0)
        assert epochs(loader, 1) == epochs(data.DataLoader(kind(), 3), 1)

    def test_restart_names_a_counter_that_starts_over(self, tmp_path, caplog):
        list(DataLoader(self.Cursor(Faults(tmp_path, {16: kill})), 3, num_workers=1))
        assert "dataset.count starts over" in caplog.text


class TestStateThatCausesTheFault:
    class FailsOnSomeCalls(Base):
        calls = 0

        def value(self, index):
            self.calls += 1
            return reset() if self.calls % 5 == 0 else index

    class Failover(Base):
        mirror = 0

        def value(self, index):
            if index == 7 and self.mirror < 1:
                self.mirror += 1
                reset()
            return index

    class FailsOnSomeDraws(Base):
        def set_up(self):
            self.rng = random.Random(1)

        def value(self, index):
            return reset() if self.rng.random() < 0.3 else index

    class DiesAfterSomeCalls(Base):
        calls = 0

        def value(self, index):
            self.calls += 1
            return kill() if self.calls > 16 else index

    class Spy(Base):
        calls = 0

        def value(self, index):
            self.calls += 1
            return index

    @pytest.mark.parametrize("kind", [FailsOnSomeCalls, Failover])
    def test_counter_that_causes_the_error_is_not_rewound(self, kind):
        loader = DataLoader(kind(), batch_size=None, max_attempts=2, backoff=0)
        assert [value for _, value in loader] == list(range(LENGTH))

    def test_generator_that_causes_the_error_is_not_rewound(self):
        loader = DataLoader(self.FailsOnSomeDraws(), batch_size=None, backoff=0)
        assert [value for _, value in loader] == list(range(LENGTH))

    def test_counter_that_kills_each_worker_starts_over_in_the_last(self, caplog):
        loader = DataLoader(self.DiesAfterSomeCalls(), batch_size=None, num_workers=1)
        assert [value for _, value in loader] == list(range(LENGTH))
        assert "dataset.calls starts over" in caplog.text

    def test_counter_that_only_the_script_reads_is_left_alone(self, tmp_path):
        dataset = self.Spy(Faults(tmp_path, {4: reset}))
        list(DataLoader(dataset, 3, backoff=0))
        assert dataset.calls == LENGTH + 1


class TestTheScriptHasTheLastWord:
    class Reseeded(Base):
        def __init__(self, faults=NO_FAULTS):
            self.faults, self.rng, self.lazy, self.epoch, self.step = faults, random.Random(0), None, 0, 0

        def set_epoch(self, epoch):
            self.rng.seed(0)
            self.lazy, self.epoch, self.step = None, epoch, 0

        def value(self, index):
            self.lazy = self.lazy or random.Random(self.epoch)
            self.step += 1
            return self.rng.random() + self.lazy.random() + self.step

    def test_what_it_sets_between_epochs_after_a_load_stays(self):
        first, second = (StatefulDataLoader(self.Reseeded(), 3) for _ in range(2))
        list(first)
        second.load_state_dict(first.state_dict())
        for loader in (first, second):
            loader.dataset.set_epoch(1)
        assert epochs(second, 1) == epochs(first, 1)

    def test_its_draws_since_the_last_batch_are_in_the_checkpoint(self):
        first, second = (StatefulDataLoader(EveryKind(), 3) for _ in range(2))
        next(batches := iter(first))
        first.dataset.transform()
        second.load_state_dict(first.state_dict())
        assert epochs(second, 1) == plain(list(batches))

    def test_loader_in_use_goes_back_to_its_own_state(self):
        loader = StatefulDataLoader(Counting(), 3)
        next(batches := iter(loader))
        state, rest = loader.state_dict(), plain(list(batches))
        loader.load_state_dict(state)
        assert epochs(loader, 1) == rest


def test_object_that_the_dataset_drops_is_freed_at_once():
    class Swaps(Base):
        def value(self, index):
            old = weakref.ref(self.shard) if index else lambda: None
            self.shard = None
            is_freed, self.shard = old() is None, Jitter() if index % 2 else np.zeros(1)
            return is_freed

    assert all(is_freed for _, is_freed in DataLoader(Swaps(), batch_size=None))


class TestConcurrency:
    class Remote(EveryKind):
        def value(self, index):
            time.sleep(0.002 * (index * 7 % 5))
            return self.transform()

    @pytest.mark.parametrize("workers", [0, 1])
    def test_ordered_gives_a_serial_runs_bits(self, workers, tmp_path, caplog):
        dataset = self.Remote(Faults(tmp_path, {4: reset} | ({13: kill} if workers else {})))
        dataset.transform = ordered(dataset.transform)
        loader = DataLoader(dataset, 3, num_workers=workers, concurrency=4, backoff=0)
        assert epochs(loader, 1) == epochs(data.DataLoader(EveryKind(), 3), 1)
        assert "ordered()" not in caplog.text

    def test_draws_outside_it_get_the_warning(self, caplog):
        list(DataLoader(self.Remote(), 3, concurrency=4))
        assert caplog.text.count("ordered()") == 1


def test_generator_that_cannot_be_read_or_copied_fails_nothing():
    class OnAGpu(torch.Generator):
        device = torch.device("cuda")

    class Refuses(random.Random):
        def __reduce__(self):
            raise TypeError

    seed_all(0)
    dataset = Indexed(8, int)
    dataset.noise, dataset.other = OnAGpu(), Refuses()
    assert list(DataLoader(dataset, batch_size=None, num_workers=2)) == list(range(8))


def test_stream_with_a_per_worker_client_goes_on_after_a_kill_between_epochs(tmp_path):
    class Stream(data.IterableDataset):
        def __init__(self):
            self.client, self.faults = per_worker(lambda: [1, 2, 3]), Faults(tmp_path, {0: kill})

        def __iter__(self):
            if (tmp_path / "armed").exists():
                self.faults(0)
            yield from self.client

    loader = DataLoader(Stream(), batch_size=None, num_workers=1, persistent_workers=True)
    assert list(loader) == [1, 2, 3]
    (tmp_path / "armed").touch()
    assert list(loader) == [1, 2, 3]
    assert loader.stats.restarts == 1
