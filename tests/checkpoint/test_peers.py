"""Ranks that read the same data share one state. Ranks that read other data are not given the saver's."""

import itertools
import os
import random

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from resilient_loader import StatefulDataLoader
from tests.checkpoint.test_resume import WORKERS, Noisy, each
from tests.checkpoint.test_resume_streams import CountsEpochs
from tests.support.faults import Augmented, AugmentedStream, StatefulStream, plain, seed_all
from tests.support.resuming import indices, saved_after, through_json


@pytest.fixture
def become(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    return lambda rank, seed=7: (monkeypatch.setenv("RANK", str(rank)), seed_all(seed))


SHARED = {
    "stream": lambda: {"dataset": AugmentedStream(length=18)},
    "stream with a state": lambda: {"dataset": StatefulStream(length=18)},
    "stream that counts epochs": lambda: {"dataset": CountsEpochs(length=18)},
    "shuffle": lambda: {"dataset": Augmented(length=18), "shuffle": True},
    "same shard": lambda: {"dataset": Noisy(), "sampler": DistributedSampler(range(22), 1, 0)},
}


@pytest.mark.parametrize(
    ("name", "workers"), [*((name, 0) for name in SHARED), ("stream with a state", 2), ("same shard", 1)]
)
def test_peers_go_on_from_each_others_states_with_the_same_bits(become, name, workers, caplog):
    def epochs(loader):
        while True:
            yield from map(plain, loader)

    become(0)
    unbroken = list(itertools.islice(epochs(DataLoader(batch_size=3, num_workers=workers, **SHARED[name]())), 13))
    seen, state = [], {}
    for rank, steps in (0, 2), (1, 7), (0, 4):
        become(rank)
        torch.rand(len(seen))  # A resumed job need not have drawn as often as the first before it loads.
        loader = StatefulDataLoader(batch_size=3, num_workers=workers, **SHARED[name]())
        loader.load_state_dict(state)
        seen += itertools.islice(epochs(loader), steps)
        state = through_json(loader.state_dict())
    assert seen == unbroken
    assert "restored" not in caplog.text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.set_vital. is deprecated")
@pytest.mark.parametrize("steps", [1, 5])
def test_peers_of_a_hugging_face_stream_go_on_after_changing_the_import(become, steps):
    import datasets
    from torchdata.stateful_dataloader import StatefulDataLoader as Theirs

    rows, seen, state = datasets.Dataset.from_dict({"index": range(40)}), [], {}
    for rank, cls in (0, Theirs), (1, StatefulDataLoader), (0, StatefulDataLoader), (1, StatefulDataLoader):
        become(rank)
        loader = cls(rows.to_iterable_dataset(4), 2)
        loader.load_state_dict(state)
        seen += [index for batch in itertools.islice(loader, steps) for index in batch["index"].tolist()]
        state = loader.state_dict()
    assert seen == list(range(8 * steps))


def test_peer_in_use_goes_back_to_the_shared_state(become):
    become(0)
    _, state = saved_after(StatefulDataLoader(StatefulStream(), 3), 2)
    become(1)
    saved_after(loader := StatefulDataLoader(StatefulStream(), 3), 5)
    for _ in range(2):
        loader.load_state_dict(state)
    assert indices(map(plain, loader)) == list(range(6, 60))


class Strided(IterableDataset):
    def __iter__(self):
        return itertools.count(int(os.environ["RANK"]), 2)


class StateHoldsThePart(IterableDataset):
    """With rank 0's state it repeats rank 0's batches, so a replay would find nothing wrong."""

    next = None

    def __iter__(self):
        self.next = int(os.environ["RANK"]) if self.next is None else self.next
        while True:
            self.next += 2
            yield self.next

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Resampled(IterableDataset):
    """Only the ranks' seeds set them apart."""

    def __iter__(self):
        return iter(random.random, None)


@each("workers", WORKERS)
@pytest.mark.parametrize("kind", [Strided, StateHoldsThePart, Resampled])
def test_rank_with_another_part_of_a_stream_refuses_the_state_and_is_unchanged(become, kind, workers):
    become(0)
    _, state = saved_after(StatefulDataLoader(kind(), 3, **workers), 4)
    seed = 8 if kind is Resampled else 7
    become(1, seed)
    loader = StatefulDataLoader(kind(), 3, **workers)
    with pytest.raises(ValueError, match=r"the state is rank 0's, and this is rank 1.*its own state"):
        loader.load_state_dict(state)
    first = plain(next(iter(loader)))
    become(1, seed)
    assert first == plain(next(iter(DataLoader(kind(), 3, **workers))))


class Windows:
    """It ignores the index, so only a generator that each rank seeds in its own way sets the ranks apart."""

    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return (self.generator or random).random()


@pytest.mark.parametrize("seeded_in", ["dataset", "script", "worker_init_fn"])
def test_rank_that_shares_only_torchs_seed_does_not_get_the_savers_numbers(become, seeded_in):
    def make(rank):
        become(rank)
        if seeded_in == "worker_init_fn":
            return StatefulDataLoader(Windows(None), num_workers=1, worker_init_fn=lambda _: random.seed(rank))
        if seeded_in == "script":
            random.seed(rank)
        return StatefulDataLoader(Windows(random.Random(rank) if seeded_in == "dataset" else None))

    rests, (_, state) = [], saved_after(make(0), 4)
    for rank in range(2):
        (loader := make(rank)).load_state_dict(state)
        rests.append({batch.item() for batch in loader})
    assert len(rests[0] | rests[1]) == 16


def test_state_from_before_the_first_batch_lets_any_rank_begin(become):
    become(0)
    _, state = saved_after(StatefulDataLoader(StateHoldsThePart(), 2), 0)
    become(1)
    loader = StatefulDataLoader(StateHoldsThePart(), 2)
    loader.load_state_dict(state)
    assert next(iter(loader)).tolist() == [3, 5]


def test_rank_that_now_has_another_shard_takes_only_the_position(become):
    become(0)
    _, state = saved_after(StatefulDataLoader(Augmented(), 3, sampler=DistributedSampler(range(60), 2, 0)), 4)
    loader = StatefulDataLoader(Augmented(), 3, sampler=DistributedSampler(range(60), 2, 1))
    loader.load_state_dict(state)
    assert indices(map(plain, loader)) == list(loader.sampler)[12:]
