"""A running job changes its import. The ground truth is torchdata's own resume from the same state."""

import copy
import itertools
import pickle
import random

import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler
from torchdata import stateful_dataloader as torchdata
from torchdata.stateful_dataloader import sampler as samplers

from resilient_loader import StatefulDataLoader
from tests.support.faults import (
    Augmented,
    AugmentedStream,
    Faults,
    StatefulStream,
    kill,
    plain,
    reset,
    run_script,
    seed_all,
    share,
)
from tests.support.resuming import CountingSampler, indices, through_json, through_torch_save

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")

SIZE = 22
DATA = range(SIZE)


class Counting:
    """Each sample shows how many this copy has given."""

    count = 0

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.count += 1
        return index + 100 * self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Plain(IterableDataset):
    def __iter__(self):
        return iter(share(SIZE))


class Positioned(IterableDataset):
    """The first of several workers has a short share."""

    position = passes = 0

    def __iter__(self):
        items = share(40)
        for index in items[self.position : 7 if items.step > 1 and not items.start else None]:
            self.position += 1
            yield index + 100 * self.passes
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Cursor:
    def __init__(self, items):
        self.items, self.position = items, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.position == len(self.items):
            raise StopIteration
        self.position += 1
        return self.items[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class WithCursor(IterableDataset):
    def __iter__(self):
        return Cursor(share(SIZE))


class OwnIterator(Cursor, IterableDataset):
    def __init__(self):
        super().__init__(())

    def __iter__(self):
        self.items, self.position = share(SIZE), 0
        return self


class CursorSampler:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return Cursor(self.items)


class CountingBatches(CountingSampler):
    def __iter__(self):
        for index in super().__iter__():
            yield [index, index + 1]


def seeded():
    return torch.Generator().manual_seed(3)


def in_epoch_2(sampler):
    sampler.set_epoch(2)
    return sampler


ORDER = random.Random(0).sample(DATA, SIZE)
BATCHES = [ORDER[start : start + 3] for start in range(0, SIZE, 3)]
SET_UPS = {
    "sequential": dict,
    "shuffled": lambda: {"shuffle": True},
    "shuffled by a generator": lambda: {"shuffle": True, "generator": seeded()},
    "shuffled, unbatched": lambda: {"shuffle": True, "batch_size": None},
    "torchdata's RandomSampler": lambda: {"sampler": samplers.RandomSampler(DATA, replacement=True)},
    "torchdata's BatchSampler": lambda: {"batch_sampler": samplers.BatchSampler(samplers.RandomSampler(DATA), 3, True)},
    "DistributedSampler": lambda: {"sampler": in_epoch_2(DistributedSampler(range(44), 2, 0)), "dataset": range(44)},
    "StatefulDistributedSampler": lambda: {"sampler": in_epoch_2(samplers.StatefulDistributedSampler(DATA, 1, 0))},
    "list": lambda: {"sampler": ORDER, "drop_last": True},
    "stateful sampler": lambda: {"sampler": CountingSampler(SIZE)},
    "sampler with a stateful iterator": lambda: {"sampler": CursorSampler(ORDER)},
    "list of batches": lambda: {"batch_sampler": BATCHES},
    "torch's BatchSampler": lambda: {"batch_sampler": BatchSampler(ORDER, 3, False)},
    "stateful batch sampler": lambda: {"batch_sampler": CountingBatches(8)},
    "batch sampler with a stateful iterator": lambda: {"batch_sampler": CursorSampler(BATCHES)},
    "stateful dataset": lambda: {"dataset": Counting(), "shuffle": True},
    "stream": lambda: {"dataset": Plain()},
    "stateful stream": lambda: {"dataset": Positioned()},
    "stream with a stateful iterator": lambda: {"dataset": WithCursor()},
    "stream that is its iterator": lambda: {"dataset": OwnIterator()},
}


def build(cls, set_up, **options):
    options = {"dataset": DATA, **SET_UPS[set_up](), **options}
    return cls(**({} if "batch_sampler" in options else {"batch_size": 3}) | options)


def state_after(loader, steps):
    """With None, the state is from after the epoch's end."""
    batches = iter(loader)
    list(itertools.islice(batches, steps))
    return through_torch_save(loader.state_dict())


def loaded(loader, state):
    loader.load_state_dict(copy.deepcopy(state))
    return loader


def check_takeover(set_up, steps, again_after=(0, 1, 2), **options):
    seed_all(1)
    state = state_after(old := build(torchdata.StatefulDataLoader, set_up, **options), steps)
    seed_all(2)
    # After an epoch's end, torchdata's own resume of these loses batches, so its unbroken run is the ground truth.
    is_lossy = steps is None and set_up in ("StatefulDistributedSampler", "stateful sampler", "stateful batch sampler")
    expected = plain(list(old if is_lossy else loaded(build(torchdata.StatefulDataLoader, set_up, **options), state)))
    assert len(expected) > 1

    loader = loaded(build(StatefulDataLoader, set_up, **options), state)
    batches, seen, ours = iter(loader), [], []
    for _ in range(len(expected) + 1):
        ours.append(through_torch_save(loader.state_dict()))
        seen += plain(list(itertools.islice(batches, 1)))
    assert seen == expected
    for done in again_after:
        seed_all(3)
        assert plain(list(loaded(build(StatefulDataLoader, set_up, **options), ours[done]))) == expected[done:], done


@pytest.mark.parametrize("steps", [0, 4, None])
@pytest.mark.parametrize("set_up", SET_UPS)
def test_without_workers(set_up, steps, caplog):
    check_takeover(set_up, steps)
    assert set_up == "stream" or not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("set_up", SET_UPS)
def test_with_workers_between_snapshots(set_up):
    check_takeover(set_up, 5, again_after=[0], num_workers=2, snapshot_every_n_steps=3)


@pytest.mark.parametrize(
    ("set_up", "steps", "options"),
    [
        ("shuffled", None, {}),
        ("shuffled by a generator", None, {}),
        ("torchdata's RandomSampler", None, {}),
        ("stateful sampler", None, {}),
        ("stateful dataset", None, {"persistent_workers": True}),
        ("stateful batch sampler", None, {}),
        ("stream with a stateful iterator", None, {"persistent_workers": True}),
        ("stateful stream", None, {}),
        ("stateful stream", 3, {}),
        ("stateful stream", 3, {"snapshot_every_n_steps": None}),
    ],
)
def test_with_workers(set_up, steps, options):
    check_takeover(set_up, steps, again_after=[1], num_workers=2, **options)


@pytest.mark.parametrize("steps", [3, 7])
def test_epoch_after_the_takeover_is_whole_also_for_a_worker_whose_share_had_ended(steps):
    def make(cls):
        return build(cls, "stateful stream", num_workers=2, persistent_workers=True)

    batches = iter(old := make(torchdata.StatefulDataLoader))
    list(itertools.islice(batches, steps))
    rest = iter(new := loaded(make(StatefulDataLoader), old.state_dict()))
    seen = plain(list(itertools.islice(rest, 2)))
    again, expected = loaded(make(StatefulDataLoader), new.state_dict()), plain([*batches, *old])
    assert seen + plain([*rest, *new]) == expected
    assert seen + plain([*again, *again]) == expected


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_hugging_face_stream_goes_on_and_its_next_epoch_is_whole(workers):
    import datasets

    def make(cls):
        return cls(datasets.Dataset.from_dict({"index": DATA}).to_iterable_dataset(4), 3, num_workers=workers)

    state = state_after(make(torchdata.StatefulDataLoader), 3)
    loader = loaded(make(StatefulDataLoader), state)
    assert plain(list(loader)) == plain(list(loaded(make(torchdata.StatefulDataLoader), state)))
    assert plain(list(loader)) == plain(list(make(torchdata.StatefulDataLoader)))


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_goes_on_from_a_checkpoint_with_torchdatas_state(tmp_path):
    from tests.support.fitting import Model, fit

    def make(cls):
        return cls(Augmented(length=12), 3, shuffle=True)

    fit(old := Model(tmp_path, [("batch", 1, 2)]), make(torchdata.StatefulDataLoader))
    path, done = old.saved["batch", 1, 2]
    fit(new := Model(), make(StatefulDataLoader), resume=path)
    seen, expected = (indices(batch for batch, _ in steps) for steps in (new.seen, old.seen[done:]))
    assert seen[:6] == expected[:6] and sorted(seen[6:]) == list(range(12))


def test_faults_just_after_a_takeover_lose_nothing(tmp_path):
    state = state_after(torchdata.StatefulDataLoader(StatefulStream(length=24), 3, num_workers=2), 2)
    faults = Faults(tmp_path, {8: reset, 9: kill, 14: kill, 15: reset})
    faultless, faulty = (
        plain(list(loaded(StatefulDataLoader(StatefulStream(each, 24), 3, num_workers=2), state)))
        for each in (Faults(), faults)
    )
    assert faulty == faultless and sorted(indices(faulty)) == list(range(6, 24)) and faults.struck() == 4


def test_loaded_state_survives_until_the_first_iter_and_ours_survives_json():
    state = state_after(old := build(torchdata.StatefulDataLoader, "shuffled"), 4)
    expected = plain(list(loaded(old, state)))
    first = pickle.loads(pickle.dumps(loaded(build(StatefulDataLoader, "shuffled"), state)))
    second = loaded(build(StatefulDataLoader, "shuffled", num_workers=1), first.state_dict())
    assert plain(next(iter(second))) == expected[0]
    assert plain(list(loaded(first, through_json(second.state_dict())))) == expected[1:]


@pytest.mark.parametrize(
    ("set_up", "change", "part"),
    [
        ("stream", {"dataset": DATA}, "its dataset is a stream"),
        ("stream", {"num_workers": 1}, "num_workers=0"),
        ("stateful dataset", {"dataset": DATA}, "state of the dataset,"),
        ("stream with a stateful iterator", {"dataset": AugmentedStream()}, "state of the dataset's iterator"),
        ("stateful sampler", {"sampler": ORDER}, "state of the sampler,"),
        ("shuffled", {"shuffle": False}, "state of the sampler's"),
        ("sequential", {"batch_size": 5}, "batches of 5"),
        ("sequential", {"dataset": range(6)}, "this sampler has fewer"),
        ("stream", {"batch_size": 11}, "further into its epoch"),
    ],
)
def test_part_that_does_not_fit_is_named(set_up, change, part):
    state = state_after(build(torchdata.StatefulDataLoader, set_up), 4)
    with pytest.raises(ValueError, match=part):
        iter(loaded(build(StatefulDataLoader, set_up, **change), state))


def test_incomplete_state_is_refused():
    with pytest.raises(ValueError, match="torchdata's state is damaged"):
        StatefulDataLoader(DATA).load_state_dict({"_snapshot": {}, "_iterator_finished": False})


def test_order_from_a_global_generator_is_refused_unless_the_script_has_seeded_it_alike():
    def shuffled(cls, seed):
        seed_all(seed)
        return build(cls, "sequential", sampler=RandomSampler(DATA), num_workers=1)

    whole = plain(list(shuffled(torchdata.StatefulDataLoader, 1)))
    state = state_after(shuffled(torchdata.StatefulDataLoader, 1), 4)
    assert plain(list(loaded(shuffled(StatefulDataLoader, 1), state))) == whole[4:]
    with pytest.raises(ValueError, match="lacks the sampler's order"):
        iter(loaded(shuffled(StatefulDataLoader, 2), state))


@pytest.mark.slow
def test_takeover_does_not_import_torchdata(tmp_path):
    torch.save(state_after(build(torchdata.StatefulDataLoader, "shuffled"), 4), tmp_path / "state.pt")
    source = f"""
        import sys, torch, resilient_loader
        loader = resilient_loader.StatefulDataLoader(range({SIZE}), 3, shuffle=True)
        loader.load_state_dict(torch.load("state.pt"))
        assert len(list(loader)) == 4 and "torchdata" not in sys.modules
    """
    run_script(tmp_path, source)
