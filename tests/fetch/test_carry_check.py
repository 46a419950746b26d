"""State that cannot be carried: a new worker or a resumed job gives the right samples, or raises."""

import itertools
import json
import os
import random

import numpy as np
import pytest
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader
from resilient_loader.errors import WorkerError
from tests.fetch.test_own_state import LENGTH, Base, epochs
from tests.support.faults import Faults, kill, plain


class WarmsUpBesideACache(Base):
    def set_up(self):
        self.cache, self.n = {}, 0

    def value(self, index):
        self.n += 1
        return self.cache.setdefault(index, 100.0 * index) + (self.n if self.n > 4 else 0)


class ShufflesInPlace(Base):
    def set_up(self):
        self.order, self.rng = list(range(LENGTH)), random.Random(0)

    def value(self, index):
        self.rng.shuffle(self.order)
        return self.order[index]


class CountsAList(Base):
    def set_up(self):
        self.order = []

    def value(self, index):
        self.order.append(index)
        return index + len(self.order)


class ShufflesAnArray(ShufflesInPlace):
    def set_up(self):
        self.order, self.rng = np.arange(LENGTH), np.random.default_rng(0)


class Cycles(Base):
    def set_up(self):
        self.order = itertools.cycle(range(5))

    def value(self, index):
        return next(self.order)


class CountsInADict(Base):
    def set_up(self):
        self.order = {"calls": 0}

    def value(self, index):
        self.order["calls"] += 1
        return self.order["calls"]


class RunningMean(Base):
    def set_up(self):
        self.order = np.zeros(2)

    def value(self, index):
        self.order = 0.9 * self.order + index
        return self.order


class NoisyWithAList(CountsAList):
    def value(self, index):
        self.order.append(index)
        return self.order[-1] + os.urandom(1)[0] / 256


def after_a_kill(kind, folder):
    return epochs(DataLoader(kind(Faults(folder, {13: kill})), 3, num_workers=1), 1)


def after_a_resume(kind, folder):
    first, second = (StatefulDataLoader(kind(), 3) for _ in range(2))
    batches = list(map(plain, itertools.islice(first, 4)))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    return batches + epochs(second, 1)


@pytest.mark.parametrize("run", [after_a_kill, after_a_resume])
class TestTakeover:
    @pytest.mark.parametrize("kind", [WarmsUpBesideACache, ShufflesInPlace, CountsAList])
    def test_a_counter_or_a_short_list_that_the_samples_depend_on_is_carried(self, run, kind, tmp_path, caplog):
        assert run(kind, tmp_path) == epochs(data.DataLoader(kind(), 3), 1)
        assert "starts over" not in caplog.text

    @pytest.mark.parametrize("kind", [ShufflesAnArray, Cycles, CountsInADict, RunningMean])
    def test_anything_else_that_they_depend_on_is_named(self, run, kind, tmp_path):
        with pytest.raises(WorkerError, match=r"dataset\.order.*state_dict"):
            run(kind, tmp_path)

    def test_a_dataset_that_never_repeats_itself_goes_on(self, run, tmp_path):
        assert [int(value) for _, values in run(NoisyWithAList, tmp_path) for value in values] == list(range(LENGTH))
