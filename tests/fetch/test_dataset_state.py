"""Samplers and map-style datasets that keep a state of their own, across a checkpoint or the loss of a worker."""

import random
import time

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

import resilient_loader
from resilient_loader import StatefulDataLoader
from resilient_loader.errors import WorkerError
from tests.support import faults
from tests.support.faults import NO_FAULTS, Augmented, AugmentedStream, Faults, plain
from tests.support.resuming import CountingSampler, check_resumes, indices, rest_of, saved_after, through_torch_save


def test_sampler_with_its_own_state_is_not_run_from_its_start():
    _, state = saved_after(StatefulDataLoader(Augmented(), 3, sampler=CountingSampler(60)), 15)
    sampler = CountingSampler(60)
    assert len(indices(rest_of(StatefulDataLoader(Augmented(), 3, sampler=sampler), state))) == 15
    assert sampler.produced == 15 + 3  # one batch, to check the place by


class Unrepeatable:
    def __iter__(self):
        return iter(random.Random(time.time_ns()).sample(range(60), 60))


def test_sampler_that_cannot_repeat_its_order_is_refused():
    _, state = saved_after(StatefulDataLoader(Augmented(), 3, sampler=Unrepeatable()), 4)
    with pytest.raises(ValueError, match="the sampler does not give the indices that it gave"):
        rest_of(StatefulDataLoader(Augmented(), 3, sampler=Unrepeatable()), state)


class Urn:
    """Its order cannot be repeated, and its state tells what is left."""

    def __init__(self):
        self.left = list(range(60))

    def __iter__(self):
        while self.left:
            yield self.left.pop(random.SystemRandom().randrange(len(self.left)))

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


@pytest.mark.parametrize("workers", [0, 2])
def test_unrepeatable_sampler_goes_on_from_its_own_state_with_a_warning(workers, caplog):
    head, state = saved_after(StatefulDataLoader(Augmented(), 6, sampler=Urn(), num_workers=workers), 2)
    rest = rest_of(StatefulDataLoader(Augmented(), 6, sampler=Urn(), num_workers=workers), state)
    assert sorted(indices(head + rest)) == list(range(60))
    assert "going on from its state_dict()" in caplog.text


class Weighted:
    """The training loop steers it, during an epoch and after it."""

    def __init__(self):
        self.shift = self.given = 0

    def __iter__(self):
        while self.given < 6:
            self.given += 1
            yield self.given + self.shift
        self.given = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize(("steps", "rest"), [(2, [13, 14, 15, 16]), (7, [11, 12, 13, 14, 15, 16])])
def test_what_the_loop_has_told_a_sampler_is_in_the_state(steps, rest):
    loader = StatefulDataLoader(Augmented(), sampler=Weighted())
    list(zip(range(steps), loader, strict=False))
    loader.sampler.shift = 10
    assert indices(rest_of(StatefulDataLoader(Augmented(), sampler=Weighted()), loader.state_dict())) == rest


class Counter(Dataset):
    def __init__(self, faults=NO_FAULTS):
        self.faults, self.calls = faults, 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.faults(index)
        self.calls += 1
        return self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def wrapped(troubles=NO_FAULTS):
    return Subset(ConcatDataset([Counter(), Counter(troubles)]), [0, 6, 1, 7, 8, 2, 9, 10, 3, 11])


def test_state_inside_wrappers_survives_a_killed_worker(tmp_path):
    troubles = Faults(tmp_path, {3: faults.kill})
    loader = resilient_loader.DataLoader(wrapped(troubles), 2, num_workers=1)
    assert plain(list(loader)) == plain(list(DataLoader(wrapped(), 2)))
    assert troubles.struck() == 1


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("outer", "inner"), [(60, 60), (1, 120_000)])
def test_one_state_behind_thousands_of_shards_without_one_is_saved(outer, inner):
    def last_samples():
        groups = [[Subset(range(1), [0]) for _ in range(inner)] for _ in range(outer)]
        groups[-1][-1] = Counter()
        dataset = ConcatDataset(map(ConcatDataset, groups))
        return groups[-1][-1], StatefulDataLoader(dataset, sampler=range(len(dataset) - 6, len(dataset)))

    (saved, first), (loaded, second) = last_samples(), last_samples()
    saved.calls = 100
    second.load_state_dict(saved_after(first, 2)[1])
    list(second)
    assert loaded.calls == 106


def test_state_inside_wrappers_survives_a_checkpoint():
    check_resumes(lambda cls: cls(wrapped(), 2))


class SavesGlobalGenerator(Augmented):
    def state_dict(self):
        return {"generator": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["generator"])


def test_state_that_holds_a_global_generator_does_not_wind_it_back():
    check_resumes(lambda cls: cls(SavesGlobalGenerator(length=9), 3, shuffle=True), store=through_torch_save)


class Costly(Counter):
    saves = 0

    def __getitem__(self, index):
        return super().__getitem__(index), self.saves

    def state_dict(self):
        self.saves, done = self.saves + 1, time.thread_time() + 0.2
        while time.thread_time() < done:
            pass
        return super().state_dict()


def test_costly_state_is_not_taken_after_every_batch(caplog):
    *_, (_, saves) = resilient_loader.DataLoader(Costly(), num_workers=1)
    assert saves < 3
    assert caplog.text == ""


class CostlyLog(Costly):
    def __init__(self, faults=NO_FAULTS):
        self.faults, self.calls = faults, ()

    def __getitem__(self, index):
        self.faults(index)
        self.calls = (*self.calls, torch.rand(()).item())
        return sum(self.calls)


@pytest.mark.slow
def test_costly_state_is_exact_after_a_restart(tmp_path):
    troubles = Faults(tmp_path, {3: faults.kill, 5: faults.kill})
    loader = resilient_loader.DataLoader(CostlyLog(troubles), num_workers=1)
    assert faults.run(loader) == faults.run(DataLoader(CostlyLog(), num_workers=1))
    assert troubles.struck() == 2


@pytest.mark.slow
def test_costly_state_is_exact_in_a_checkpoint():
    _, state = saved_after(StatefulDataLoader(Costly(), 2, num_workers=1), 2)
    assert indices(rest_of(StatefulDataLoader(Costly(), 2, num_workers=1), state)) == [5, 6]


class OtherProtocol(AugmentedStream):
    def state_dict(self, num_samples, from_beginning):
        return {}

    def load_state_dict(self, state):
        pass


def test_state_dict_that_needs_arguments_is_left_alone(caplog):
    assert indices(map(plain, resilient_loader.DataLoader(OtherProtocol(), 6, num_workers=1))) == list(range(60))
    assert caplog.text == ""


class Broken(Counter):
    def state_dict(self):
        return {"calls": self.cals}


class BrokenStream(faults.StatefulStream):
    def state_dict(self):
        return {"position": self.cals}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Broken, BrokenStream])
def test_state_dict_that_raises_fails_the_checkpoint_and_not_the_epoch(kind, workers):
    loader = StatefulDataLoader(kind(), 2, num_workers=workers)
    assert faults.run(loader) == faults.run(DataLoader(kind(), 2, num_workers=workers))
    next(iter(loader))
    with pytest.raises(AttributeError, match="cals"):
        loader.state_dict()


def test_restart_without_the_state_raises(tmp_path):
    with pytest.raises(WorkerError, match=r"state_dict.*cals"):
        list(resilient_loader.DataLoader(Broken(Faults(tmp_path, {4: faults.kill})), num_workers=1))


class StateAfterFirstSample(Counter):
    def state_dict(self):
        return {"calls": self.calls, "share": 1 / self.calls}


def test_state_dict_that_has_raised_once_is_asked_again():
    _, state = saved_after(StatefulDataLoader(StateAfterFirstSample(), 2), 2)
    assert state["rank0"][0]["position"]["workers"][0]["saved"][0]["calls"] == 4
