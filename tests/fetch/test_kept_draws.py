"""Draws that a dataset makes once and keeps, such as an order that it shuffles on first use."""

import functools
import itertools
import json
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader
from resilient_loader.errors import WorkerError
from tests.fetch.test_own_state import LENGTH, Base, epochs, settings, worker_seed
from tests.support.faults import NO_FAULTS, Faults, corrupt, kill, plain, reset, seed_all


class ShufflesOnFirstUse(Base):
    def set_up(self):
        self.rng, self.order = np.random.default_rng(0), None

    def value(self, index):
        if self.order is None:
            self.order = self.rng.permutation(LENGTH)
        return int(self.order[index])


class AlsoDrawsForEachSample(ShufflesOnFirstUse):
    def value(self, index):
        return super().value(index) + self.rng.random()


class BehindAFlag(Base):
    is_ready = False

    def prepare(self):
        self.order, self.is_ready = torch.randperm(LENGTH), True

    def value(self, index):
        if not self.is_ready:
            self.prepare()
        return self.order[index] + torch.rand(())


class InACachedProperty(Base):
    @functools.cached_property
    def offset(self):
        return random.random()

    def value(self, index):
        return self.offset + random.random()


class DrawsItsSeed(Base):
    def value(self, index):
        if not hasattr(self, "seed"):
            self.seed = random.getrandbits(32)
        return np.random.default_rng([self.seed, index]).random()


class SpawnsOnFirstUse(Base):
    def set_up(self):
        self.root, self.child = np.random.SeedSequence(0), None

    def value(self, index):
        if self.child is None:
            self.child = self.root.spawn(3)[worker_seed()]
        return index + int(self.child.generate_state(1)[0])


class FirstUsedLater(ShufflesOnFirstUse):
    def value(self, index):
        return super().value(index) if index > 6 else index


class ShufflesInPlaceOnFirstUse(Base):
    def set_up(self):
        self.rng, self.order, self.is_shuffled = random.Random(0), list(range(LENGTH)), False

    def value(self, index):
        if not self.is_shuffled:
            self.rng.shuffle(self.order)
            self.is_shuffled = True
        return self.order[index]


class OneOrderForEachPart(data.ConcatDataset):
    def __init__(self, faults=NO_FAULTS):
        parts = (BehindAFlag(faults) for _ in range(3))
        super().__init__(data.Subset(part, range(8 * at, 8 * at + 8)) for at, part in enumerate(parts))


class ShufflesEachShard(Base):
    shard = -1

    def value(self, index):
        if self.shard != index // 8:
            self.shard = index // 8
            self.rows = random.sample(range(8 * self.shard, 8 * self.shard + 8), 8)
        return self.rows[index % 8] + random.random()


class ShufflesEachEpoch(ShufflesOnFirstUse):
    def set_epoch(self):
        self.order = None


KINDS = [ShufflesOnFirstUse, AlsoDrawsForEachSample, BehindAFlag, InACachedProperty, DrawsItsSeed, SpawnsOnFirstUse]
KINDS += [FirstUsedLater, ShufflesInPlaceOnFirstUse, OneOrderForEachPart]


def seeded(loader, count=2):
    seed_all(0)
    return epochs(loader, count)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_retries_and_restarts_keep_the_draws(kind, workers, tmp_path):
    plan = {0: reset, 4: reset, 7: reset} | ({13: kill, 23: kill} if workers else {})
    faults = Faults(tmp_path, plan, times=2)
    expected = seeded(data.DataLoader(kind(), **settings(workers)))
    assert seeded(DataLoader(kind(faults), backoff=0, **settings(workers))) == expected
    assert faults.struck() == 2 * len(plan)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stops", [(4, 1, None, None), (None, 2, None)], ids=["mid-epoch", "between epochs"])
def test_checkpoints_keep_the_draws(kind, workers, stops):
    expected, batches, state = seeded(data.DataLoader(kind(), **settings(workers))), [], {}
    seed_all(0)
    for steps in stops:
        loader = StatefulDataLoader(kind(), **settings(workers))
        loader.load_state_dict(state)
        batches += map(plain, itertools.islice(loader, steps))
        state = json.loads(json.dumps(loader.state_dict()))
    assert batches == expected


@pytest.mark.parametrize("stops", [(None, None), (None, 3, None)], ids=["between epochs", "in the second epoch"])
def test_an_order_that_the_script_resets_is_drawn_anew(stops):
    truth, expected, batches, state = ShufflesEachEpoch(), [], [], {}
    for _ in range(2):
        truth.set_epoch()
        expected += epochs(data.DataLoader(truth, 3), 1)
    for steps in stops:
        loader = StatefulDataLoader(ShufflesEachEpoch(), 3)
        loader.load_state_dict(state)
        loader.dataset.set_epoch()
        batches += map(plain, itertools.islice(loader, steps))
        state = json.loads(json.dumps(loader.state_dict()))
    assert batches == expected


def test_a_checkpoint_keeps_the_order_of_its_own_epoch():
    first, second = (StatefulDataLoader(ShufflesEachEpoch(), 3) for _ in range(2))
    list(first)
    first.dataset.set_epoch()
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    assert epochs(second, 1) == list(map(plain, batches))


@pytest.mark.parametrize("is_saved_first", [False, True])
def test_a_load_does_not_undo_an_earlier_set_epoch(is_saved_first):
    first, second = (StatefulDataLoader(ShufflesEachEpoch(), 3) for _ in range(2))
    list(first)
    state = first.state_dict()
    first.dataset.set_epoch()
    if is_saved_first:
        second.dataset.set_epoch()
    second.load_state_dict(state if is_saved_first else first.state_dict())
    assert epochs(second, 1) == epochs(first, 1)


class ChangesItsRows(Base):
    is_ready = False

    def set_up(self):
        self.rng, self.rows = np.random.default_rng(0), np.arange(float(LENGTH))

    def value(self, index):
        if not self.is_ready:
            self.prepare()
            self.is_ready = True
        return self.rows[index]


class Reorders(ChangesItsRows):
    def prepare(self):
        self.rows = self.rows[self.rng.permutation(LENGTH)]


class AddsNoise(ChangesItsRows):
    def prepare(self):
        rows = self.rows
        rows += self.rng.normal(size=LENGTH)


class SwapsLabels(ChangesItsRows):
    def prepare(self):
        self.rows[:] = self.rows[self.rng.permutation(LENGTH)]


class ReadsAcrossShards(Base):
    shard = -1

    def row(self, index):
        if self.shard != index // 8:
            self.shard, self.mirror = index // 8, random.choice("ab")
            self.rows = range(8 * self.shard, 8 * self.shard + 8)
        return self.rows[index % 8]

    def value(self, index):
        return self.row(index), self.row(index + 1)


@pytest.mark.parametrize("kind", [Reorders, AddsNoise, SwapsLabels, ReadsAcrossShards])
def test_a_retry_repeats_no_step_that_would_give_something_else(kind, tmp_path):
    loader = DataLoader(kind(Faults(tmp_path, {0: reset, 7: reset})), 3, backoff=0)
    assert seeded(loader) == seeded(data.DataLoader(kind(), 3))


def test_a_new_worker_that_cannot_have_a_shards_order_names_the_attribute(tmp_path):
    with pytest.raises(WorkerError, match=r"dataset\.shard.*state_dict"):
        list(DataLoader(ShufflesEachShard(Faults(tmp_path, {15: kill})), 3, num_workers=1))


def test_the_draws_of_a_batch_that_lost_a_sample_are_kept_too(tmp_path):
    def run(faults):
        dataset = ShufflesOnFirstUse(lambda index: corrupt() if index == 1 else faults(index))
        return epochs(DataLoader(dataset, 3, num_workers=1, on_error="skip", max_failure_rate=0.5), 1)

    assert run(Faults(tmp_path, {13: kill})) == run(NO_FAULTS)


def test_a_load_says_so_if_it_cannot_make_the_draws_again(caplog):
    first = StatefulDataLoader(ShufflesOnFirstUse(), 3)
    list(first)
    StatefulDataLoader(ShufflesOnFirstUse(lambda index: corrupt()), 3).load_state_dict(first.state_dict())
    assert "draws on first use may differ" in caplog.text


def test_a_first_use_that_draws_nothing_costs_a_new_worker_no_fetch(tmp_path):
    class OpensOnFirstUse(Base):
        table = None

        def value(self, index):
            if self.table is None:
                self.table = np.arange(LENGTH)
            with (tmp_path / "log").open("a") as log:
                print(index, file=log)
            return self.table[index] + random.random()

    list(DataLoader(OpensOnFirstUse(Faults(tmp_path, {12: kill})), 3, num_workers=1))
    assert (tmp_path / "log").read_text().split().count("0") == 1
