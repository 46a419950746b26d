"""A map-style loader, saved and loaded, goes on as torch's own does when nothing breaks it."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import sampler as torchdata_samplers

import resilient_loader
from resilient_loader import StatefulDataLoader
from tests.support import faults
from tests.support.faults import (
    Augmented,
    AugmentedStream,
    Faults,
    Indexed,
    StatefulStream,
    plain,
    run_script,
    seed_all,
    wait_for,
)
from tests.support.resuming import (
    CountingSampler,
    Moment,
    check_resumes,
    indices,
    rest_of,
    saved_after,
    surprises,
    through_json,
    through_torch_save,
    train,
)

LENGTH = 22  # 8 batches of 3, the last one short
# Before the first iter(), with the sampler in mid-pass and at its end, after a last batch, before a first.
MOMENTS = [Moment(0, None), Moment(0, 3), Moment(0, 8), Moment(1, None), Moment(1, 0), Moment(1, 5)]
WORKERS = {"no workers": {}, "workers": {"num_workers": 2}}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def each(name, cases):
    return pytest.mark.parametrize(name, cases.values(), ids=cases)


def moments_for(options):
    return MOMENTS if options.get("num_workers") else None


class Chunks:
    """Shuffles a few indices at a time, with a generator that others draw from too."""

    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __iter__(self):
        for start in range(0, LENGTH, 4):
            chunk = list(range(LENGTH))[start : start + 4]
            self.shuffle(chunk)
            yield from chunk


class Eager:
    def __iter__(self):
        return iter(np.random.permutation(LENGTH))


class OwnGenerators:
    def __init__(self):
        self.python, self.modern, self.legacy = random.Random(1), np.random.default_rng(2), np.random.RandomState(3)

    def __iter__(self):
        order = self.legacy.permutation(self.modern.permutation(LENGTH)).tolist()
        while order:
            yield order.pop(self.python.randrange(len(order)))


class SelfAdvancing(DistributedSampler):
    def __iter__(self):
        order = super().__iter__()
        self.set_epoch(self.epoch + 1)
        return order


def seeded():
    return torch.Generator().manual_seed(5)


ORDERS = {
    "sequential": lambda: {"batch_size": 3},
    "shuffle": lambda: {"batch_size": 3, "shuffle": True},
    "generator": lambda: {"batch_size": 3, "shuffle": True, "generator": seeded()},
    "distributed": lambda: {"batch_size": 2, "sampler": DistributedSampler(range(31), 2, 1)},
    "weighted": lambda: {"batch_size": 3, "sampler": WeightedRandomSampler(range(1, LENGTH + 1), LENGTH)},
    "unbatched": lambda: {"batch_size": None, "sampler": RandomSampler(range(8))},
    "batch sampler": lambda: {"batch_sampler": BatchSampler(RandomSampler(range(25)), 3, drop_last=True)},
    "draws in iter": lambda: {"batch_size": None, "sampler": Eager()},
    "draws as it goes": lambda: {"batch_size": 3, "sampler": Chunks(random.shuffle)},
    "own generators": lambda: {"batch_size": 3, "sampler": OwnGenerators()},
    "own state": lambda: {"batch_size": 3, "sampler": CountingSampler(LENGTH)},
    "torchdata's random": lambda: {"batch_size": 3, "sampler": torchdata_samplers.RandomSampler(range(LENGTH))},
    "torchdata's distributed": lambda: {
        "batch_size": 3,
        "sampler": torchdata_samplers.StatefulDistributedSampler(range(2 * LENGTH), 2, 0),
    },
}


WITH_WORKERS = ["shuffle", "generator", "distributed", "draws in iter", "draws as it goes", "own state"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("order", "workers"),
    [
        *(pytest.param(order, {}, id=order) for order in ORDERS),
        *(pytest.param(order, {"num_workers": 2}, id=f"{order}, workers") for order in WITH_WORKERS),
        pytest.param("torchdata's distributed", {"num_workers": 1}, id="torchdata's distributed, workers"),
    ],
)
def test_rest_of_the_job_equals_an_unbroken_one(order, workers, caplog):
    def make(cls):
        return cls(Augmented(length=LENGTH), **ORDERS[order](), **workers)

    check_resumes(make, moments_for(workers), store=through_torch_save if "torchdata" in order else through_json)
    assert not surprises(caplog)


@pytest.mark.slow
@pytest.mark.parametrize("order", ["shuffle", "draws in iter"])
def test_persistent_workers_go_on_with_their_generators(order):
    check_resumes(lambda cls: cls(Augmented(length=LENGTH), **ORDERS[order](), **PERSISTENT), MOMENTS)


def test_sampler_that_advances_its_own_epoch_goes_on_counting():
    def make(cls):
        return cls(Augmented(), batch_size=4, sampler=SelfAdvancing(range(LENGTH), 2, 0))

    check_resumes(make, sets_epoch=False)


class Noisy(Augmented):
    def __init__(self):
        super().__init__(length=LENGTH)
        self.noise = np.random.default_rng(0)

    def __getitem__(self, index):
        return *super().__getitem__(index), self.noise.random()

    def state_dict(self):
        return self.noise.bit_generator.state

    def load_state_dict(self, state):
        self.noise.bit_generator.state = state


@pytest.mark.slow
@each("workers", {**WORKERS, "persistent": PERSISTENT})
def test_dataset_gets_its_own_state_back(workers):
    check_resumes(lambda cls: cls(Noisy(), batch_size=3, shuffle=True, **workers), moments_for(workers))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("order", "workers"),
    [("shuffle", {}), ("own state", {}), ("draws as it goes", {}), ("draws as it goes", PERSISTENT)],
)
def test_job_that_is_resumed_after_every_batch_equals_an_unbroken_one(order, workers):
    def make(cls):
        return cls(Augmented(length=LENGTH), **ORDERS[order](), **workers)

    seed_all(7)
    loader = make(DataLoader)
    unbroken = [plain(batch) for _ in range(2) for batch in loader]
    seed_all(7)
    state, seen = {}, []
    while len(seen) < len(unbroken):
        loader = make(StatefulDataLoader)
        loader.load_state_dict(state)
        seen += [plain(batch) for _, batch in zip(range(1), loader, strict=False)]
        state = through_json(loader.state_dict())
        seed_all(len(seen))
    assert seen == unbroken


@pytest.mark.slow
def test_new_process_goes_on_from_a_file(tmp_path):
    seed_all(7)
    unbroken = [plain(batch) for batch in DataLoader(Augmented(), 4, shuffle=True, num_workers=2)]
    seed_all(7)
    loader = StatefulDataLoader(Augmented(), 4, shuffle=True, num_workers=2)
    head, _ = saved_after(loader, 5)
    torch.save(loader.state_dict(), tmp_path / "state.pt")
    source = """
        import json, torch
        from resilient_loader import StatefulDataLoader
        from tests.support.faults import Augmented, plain

        loader = StatefulDataLoader(Augmented(), 4, shuffle=True, num_workers=2)
        loader.load_state_dict(torch.load("state.pt", weights_only=True))
        print(json.dumps([plain(batch) for batch in loader]))
    """
    output, errors = run_script(tmp_path, source)
    assert head + json.loads(output) == unbroken
    assert errors == ""


@each("workers", {**WORKERS, "threads": {"concurrency": 4}})
def test_of_the_delivered_samples_only_each_workers_last_batch_is_fetched_again(tmp_path, workers):
    def fetch_into(folder):
        folder.mkdir()
        return Indexed(LENGTH, lambda index: Path(folder, str(index)).touch() or (index,))

    head, state = saved_after(StatefulDataLoader(fetch_into(tmp_path / "a"), 3, shuffle=True, **workers), 3)
    rest = rest_of(StatefulDataLoader(fetch_into(tmp_path / "b"), 3, shuffle=True, **workers), state)
    assert sorted(indices(head + rest)) == list(range(LENGTH))
    checked = head[-workers.get("num_workers", 1) :]
    assert {int(path.name) for path in (tmp_path / "b").iterdir()} == set(indices(checked + rest))


@pytest.mark.slow
def test_state_taken_after_a_worker_was_killed_goes_on_with_the_same_bits(tmp_path):
    seed_all(7)
    unbroken = [plain(batch) for batch in DataLoader(Augmented(), 4, num_workers=2)]
    seed_all(7)
    dataset = Augmented(Faults(tmp_path, {9: faults.kill, 14: faults.reset, 22: faults.reset, 41: faults.kill}))
    head, state = saved_after(StatefulDataLoader(dataset, 4, num_workers=2), 5)
    assert head + rest_of(StatefulDataLoader(dataset, 4, num_workers=2), state) == unbroken
    assert dataset.faults.struck() == 4


@each("workers", WORKERS)
def test_batch_that_raised_is_used_up_in_the_state_too(workers):
    loader = StatefulDataLoader(Augmented(Faults(plan={4: faults.corrupt}, times=None), 12), 3, **workers)
    with pytest.raises(ValueError, match="corrupt"):
        list(loader)
    assert indices(rest_of(loader, loader.state_dict())) == list(range(6, 12))


@pytest.mark.parametrize("resumed_workers", [2, 0])
def test_out_of_order_batches_are_neither_lost_nor_repeated(tmp_path, resumed_workers):
    go = tmp_path / "go"
    dataset = Indexed(LENGTH, lambda index: (index,) if index or wait_for(go.exists) else None)
    loader = StatefulDataLoader(dataset, num_workers=2, in_order=False)
    batches = iter(loader)
    head = [plain(next(batches)) for _ in range(5)]
    state = through_json(loader.state_dict())
    go.touch()
    assert 0 not in indices(head)
    again = StatefulDataLoader(dataset, num_workers=resumed_workers, in_order=False)
    again.load_state_dict(state)
    middle, state = saved_after(again, 2)
    rest = rest_of(StatefulDataLoader(dataset, num_workers=2, in_order=False), state)
    assert sorted(indices(head + middle + rest)) == list(range(LENGTH))


@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 2), (2, 3)])
@pytest.mark.parametrize("order", ["shuffle", "own generators"])
def test_other_num_workers_gives_the_remaining_samples_in_order(order, before, after):
    def make(cls, workers):
        return cls(Augmented(length=LENGTH), **ORDERS[order](), num_workers=workers)

    seed_all(7)
    unbroken = [plain(batch) for batch in make(DataLoader, before)]
    seed_all(7)
    head, state = saved_after(make(StatefulDataLoader, before), 3)
    assert indices(head + rest_of(make(StatefulDataLoader, after), state)) == indices(unbroken)


def test_other_num_workers_repeats_no_augmentation():
    _, state = saved_after(StatefulDataLoader(Augmented(length=LENGTH), 3, num_workers=2), 2)
    loader = StatefulDataLoader(Augmented(length=LENGTH), 3, num_workers=1)
    batches = rest_of(loader, state) + [plain(batch) for batch in loader]
    drawn = [number for batch in batches for number in batch[2]]
    assert len(set(drawn)) == len(drawn)


def test_loader_in_use_can_go_back_to_its_own_state():
    loader = StatefulDataLoader(Augmented(length=LENGTH), 3, shuffle=True, **PERSISTENT)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    rest = [plain(batch) for batch in batches]
    assert rest_of(loader, state) == rest


def test_generators_that_the_script_sets_after_the_load_are_left_alone():
    _, state = saved_after(StatefulDataLoader(Augmented(length=LENGTH), 3, shuffle=True, num_workers=1), 2)
    loader = StatefulDataLoader(Augmented(length=LENGTH), 3, shuffle=True, num_workers=1)
    loader.load_state_dict(state)
    seed_all(123)
    drawn = [step[2] for step in train(loader, epochs=1)]
    seed_all(123)
    assert drawn == [(torch.rand(()).item(), random.random(), np.random.rand()) for _ in range(6)]


def test_resumed_epoch_keeps_its_order_when_set_epoch_comes_late():
    def make():
        return StatefulDataLoader(Augmented(), 3, sampler=DistributedSampler(range(60), 2, 0), num_workers=1)

    loader = make()
    loader.sampler.set_epoch(4)
    head, state = saved_after(loader, 2)
    assert indices(head + rest_of(make(), state)) == list(loader.sampler)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("kind", [Augmented, AugmentedStream, StatefulStream])
def test_state_after_ctrl_c_gives_the_interrupted_batch_again(kind):
    seed_all(7)
    unbroken = [plain(batch) for batch in DataLoader(kind(), 4)]
    seed_all(7)
    loader, head = StatefulDataLoader(kind(Faults(plan={10: interrupt}, times=None)), 4), []
    with pytest.raises(KeyboardInterrupt):
        head.extend(map(plain, loader))
    assert head + rest_of(StatefulDataLoader(kind(), 4), loader.state_dict()) == unbroken


def test_only_the_stateful_class_has_the_methods():
    for name in ("state_dict", "load_state_dict"):
        assert not hasattr(resilient_loader.DataLoader(range(4)), name)
    assert isinstance(StatefulDataLoader(range(4)), resilient_loader.DataLoader)


class Rotating:
    """As a sampler or a dataset: its state is the epoch that the script sets."""

    turn = 0

    def set_epoch(self, epoch):
        self.turn = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return (index + self.turn) % 4

    def __iter__(self):
        return map(self.__getitem__, range(4))

    def state_dict(self):
        return {"turn": self.turn}

    def load_state_dict(self, state):
        self.turn = state["turn"]


@pytest.mark.parametrize("role", ["sampler", "dataset", "generator"])
def test_what_the_script_sets_after_a_load_between_epochs_wins(role):
    def job():
        part = torch.Generator() if role == "generator" else Rotating()
        loader = StatefulDataLoader(**{"dataset": range(4), "shuffle": role == "generator", role: part}, batch_size=4)
        begin = part.manual_seed if role == "generator" else part.set_epoch
        return loader, lambda epoch: (begin(epoch), plain(list(loader)))[1]

    (unbroken, run_unbroken), (resumed, run_resumed) = job(), job()
    run_unbroken(1)
    resumed.load_state_dict(unbroken.state_dict())
    assert run_resumed(2) == run_unbroken(2)


def test_a_second_loader_does_not_rewind_the_global_generators():
    loaders = [StatefulDataLoader(range(4)) for _ in range(2)]
    for loader in loaders:
        next(iter(loader))
    for loader in loaders:
        loader.load_state_dict(loader.state_dict())
    drawn = [(list(loader), random.random())[1] for loader in loaders]
    assert drawn[0] != drawn[1]
