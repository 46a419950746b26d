"""A job comes back with another world size or batch size. The ranks are played in turn, in one process."""

import itertools
import json
from collections import Counter

import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from resilient_loader import StatefulDataLoader
from tests.checkpoint.test_resume import PERSISTENT, Noisy, SelfAdvancing, each
from tests.fixtures.states import dealt, path_of, run_to_the_dealt_checkpoint
from tests.support.faults import Augmented, AugmentedStream, StatefulStream, plain, seed_all
from tests.support.resuming import indices, rest_of, saved_after, through_json

LENGTH, EPOCH = 120, 3


def usual(ranks, rank, length=LENGTH, **options):
    return DistributedSampler(range(length), ranks, rank, **{"seed": 5, **options})


def wrapped(generator):
    """As Lightning shards a sampler of the user's."""
    return lambda ranks, rank: DistributedSamplerWrapper(
        RandomSampler(range(LENGTH), generator=generator()), ranks, rank
    )


def play(ranks, batch_size, state=None, steps=None, *, sampler=usual, cls=StatefulDataLoader, epochs=1, **options):
    """The samples of all ranks at each step, and each rank's state. A resumed job does not set its first epoch."""
    seen, states = [], []
    for rank in range(ranks):
        seed_all(99 if state else 7)
        loader = cls(range(200), batch_size, sampler=sampler(ranks, rank), **options)
        loader.load_state_dict(state) if state else loader.sampler.set_epoch(EPOCH)
        seen.append([])
        for epoch in range(EPOCH, EPOCH + epochs):
            if epoch > EPOCH:
                loader.sampler.set_epoch(epoch)
            seen[-1] += [torch.as_tensor(batch).view(-1).tolist() for batch in itertools.islice(loader, steps)]
        states.append(through_json(loader.state_dict()) if cls is StatefulDataLoader else None)
    return [sorted(itertools.chain(*step)) for step in zip(*seen, strict=True)], states


SAMPLERS = {
    "usual": usual,
    "not shuffled": lambda ranks, rank: usual(ranks, rank, shuffle=False),
    "torchdata's": lambda ranks, rank: StatefulDistributedSampler(range(LENGTH), ranks, rank, seed=5),
    "wrapped, global generator": wrapped(lambda: None),
    "wrapped, own generator": wrapped(lambda: torch.Generator().manual_seed(torch.initial_seed())),
}


@each("sampler", SAMPLERS)
def test_same_global_batch_keeps_every_step_through_two_changes(sampler):
    first, states = play(4, 3, steps=2, sampler=sampler)
    second, states = play(2, 6, states[3], steps=3, sampler=sampler)
    third, states = play(2, 6, states[0], steps=1, sampler=sampler)
    fourth, _ = play(3, 4, states[1], sampler=sampler)
    assert first + second + third + fourth == play(4, 3, sampler=sampler, cls=DataLoader)[0]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [{}, PERSISTENT], ids=str)
@pytest.mark.parametrize("sampler", ["usual", "torchdata's"])
def test_later_epochs_are_the_new_jobs_ordinary_ones(sampler, workers):
    options = {"sampler": SAMPLERS[sampler], **workers}
    first, states = play(3, 8, steps=2, **options)
    assert first + play(2, 12, states[2], epochs=2, **options)[0] == play(2, 12, epochs=2, cls=DataLoader, **options)[0]


@pytest.mark.parametrize(("length", "steps"), [(53, 0), (53, 3), (53, 8), (49, 8), (53, 9)])
@pytest.mark.parametrize(("ranks", "batch_size"), [(2, 2), (7, 3), (3, 5), (1, 2)])
def test_only_the_usual_padding_repeats(length, steps, ranks, batch_size):
    def sampler(ranks, rank):
        return usual(ranks, rank, length)

    first, states = play(3, 2, steps=steps, sampler=sampler)
    second, _ = play(ranks, batch_size, states[1], sampler=sampler)
    counts = Counter(itertools.chain(*first, *second))
    assert counts.keys() == set(range(length))
    assert counts.total() - length < (ranks if second else 3)


@pytest.mark.parametrize(("in_sampler", "in_loader", "left"), [(True, False, 32), (False, True, 24), (True, True, 24)])
def test_drop_last_drops_only_the_tail(in_sampler, in_loader, left):
    options = {"sampler": lambda ranks, rank: usual(ranks, rank, 50, drop_last=in_sampler), "drop_last": in_loader}
    order = usual(1, 0, 50)
    order.set_epoch(EPOCH)
    _, states = play(2, 4, steps=2, **options)
    assert sorted(itertools.chain(*play(4, 6, states[1], **options)[0])) == sorted(list(order)[16 : 16 + left])


def test_what_drop_last_dropped_does_not_follow_the_last_batch():
    _, states = play(2, 7, steps=8, drop_last=True)
    assert play(1, 2, states[0], drop_last=True)[0] == []


def test_state_between_epochs_gives_a_whole_epoch():
    _, states = play(3, 4, sampler=SAMPLERS["torchdata's"])
    steps, _ = play(2, 5, states[0], sampler=SAMPLERS["torchdata's"])
    assert sorted(itertools.chain(*steps)) == list(range(LENGTH))


def test_state_taken_between_the_load_and_iter_keeps_the_place():
    first, states = play(4, 3, steps=2)
    loader = StatefulDataLoader(range(200), 6, sampler=usual(2, 1))
    loader.load_state_dict(states[0])
    for ranks, batch_size in (2, 6), (3, 4):
        assert first + play(ranks, batch_size, through_json(loader.state_dict()))[0] == play(4, 3, cls=DataLoader)[0]


def test_ranks_go_by_one_of_merged_states_that_disagree():
    merged = play(3, 4, steps=5)[1][1] | play(3, 4, steps=2)[1][0]
    assert play(2, 6, merged)[0] == play(3, 4, cls=DataLoader)[0][2:]


@pytest.mark.parametrize("workers", [{}, PERSISTENT], ids=str)
def test_checkpoint_after_the_change_resumes_with_the_same_bits(workers):
    def make(ranks):
        return StatefulDataLoader(Augmented(), 3, sampler=SelfAdvancing(range(60), ranks, 1), **workers)

    loader = make(2)
    loader.load_state_dict(saved_after(make(3), 4)[1])
    batches = iter(loader)
    next(batches)
    state = through_json(loader.state_dict())
    unbroken = [plain(batch) for batch in batches] + [plain(batch) for batch in loader]
    resumed = make(2)
    assert rest_of(resumed, state) + [plain(batch) for batch in resumed] == unbroken
    assert loader.sampler.epoch == 2


def test_second_change_repeats_no_augmentation():
    drawn, state = [], {}
    for batch_size in 2, 3, 4:
        seed_all(7)
        loader = StatefulDataLoader(Augmented(), batch_size, sampler=usual(1, 0, 60), num_workers=1)
        loader.load_state_dict(state)
        batches, state = saved_after(loader, 2)
        drawn += [number for batch in batches for number in batch[2]]
    assert len(set(drawn)) == len(drawn)


def test_other_degree_of_tensor_parallelism_is_a_change_too(monkeypatch):
    monkeypatch.setattr("resilient_loader.checkpoint.resume_policy.world_size_of", lambda _: 4)
    first, states = play(4, 3, steps=2)
    assert sorted(itertools.chain(*first, *play(2, 3, states[0])[0])) == list(range(LENGTH))


def test_one_log_line_says_what_changed(caplog):
    _, state = saved_after(StatefulDataLoader(Noisy(), 2, sampler=usual(3, 0, 22)), 2)
    with pytest.raises(ValueError, match="the dataset's own state cannot be restored"):
        StatefulDataLoader(Noisy(), 3, sampler=usual(2, 1, 22)).load_state_dict(state)
    rest_of(StatefulDataLoader(Noisy(), 3, sampler=usual(2, 1, 22), verify=False), state)
    (line,) = caplog.messages
    for part in (
        "world size has changed from 3 to 2",
        "batch size has changed from 2 to 3",
        "10 samples",
    ):
        assert part in line


def order_of_the_fixtures():
    sampler = usual(1, 0, 61)
    sampler.set_epoch(3)
    return list(sampler)


@pytest.mark.parametrize("job", ["sharded", "peer"])
def test_state_of_format_1_is_dealt_out(job):
    """Release 0.1.0 saved each after four batches of 2 on three shards: on rank 1 of 3, and on rank 3 of 6."""
    state, order = json.loads(path_of(job, 1).read_text()), order_of_the_fixtures()
    assert [indices(rest_of(dealt(2, rank, 3), state)) for rank in range(2)] == [order[24::2], order[25::2] + order[:1]]


def test_stored_state_of_an_epoch_that_was_dealt_out_anew_still_resumes():
    state, order = json.loads(path_of("dealt", 2).read_text()), order_of_the_fixtures()
    assert indices(rest_of(dealt(2, 1, 3), state)) == order[43::2] + order[:1]
    assert indices(rest_of(dealt(1, 0, 4), state)) == order[42:]
    assert run_to_the_dealt_checkpoint()["rank1"][0]["trail"] == state["rank1"][0]["trail"]


class Blocks(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank * self.num_samples, (self.rank + 1) * self.num_samples))


class Endless(DistributedSampler):
    def __iter__(self):
        return itertools.cycle(super().__iter__())


class Reversed(BatchSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def batched(cls, ranks):
    return {"batch_sampler": cls(usual(ranks, 0), 3, drop_last=False), "batch_size": 1}


REFUSED = {
    "seed": (lambda ranks: {"sampler": usual(ranks, 0, seed=ranks)}, "that job's seed"),
    "own sharding": (lambda ranks: {"sampler": Blocks(range(LENGTH), ranks, 0)}, "its usual sharding"),
    "endless": (lambda ranks: {"sampler": Endless(range(LENGTH), ranks, 0)}, "its usual sharding"),
    "own batches": (lambda ranks: batched(Reversed, ranks), "plain batches"),
    "shuffle": (lambda ranks: {"shuffle": True, "batch_size": ranks}, "num_replicas=1 and rank=0"),
    "out of order": (lambda ranks: {"sampler": usual(ranks, 0), "num_workers": 2, "in_order": False}, "in_order=False"),
    "stream": (lambda ranks: {"dataset": StatefulStream(), "batch_size": ranks}, "Only the stream knows"),
}


@pytest.mark.parametrize(("options", "reason"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_dealt_out_is_refused_with_the_remedy(options, reason):
    def make(cls, ranks):
        return cls(**{"dataset": Augmented(length=LENGTH), "batch_size": 3, **options(ranks)})

    _, state = saved_after(make(StatefulDataLoader, 3), 2)
    seed_all(7)
    loader = make(StatefulDataLoader, 2)
    with pytest.raises(ValueError, match=f"is 3, and here it is 2.*{reason}.*Resume with the earlier ranks"):
        loader.load_state_dict(state)
    after = sorted(indices(map(plain, itertools.islice(loader, 60))))
    seed_all(7)
    assert after == sorted(indices(map(plain, itertools.islice(make(DataLoader, 2), 60))))


def test_explicit_batch_sampler_is_dealt_out():
    _, state = saved_after(StatefulDataLoader(Augmented(length=LENGTH), **batched(BatchSampler, 3)), 2)
    loader = StatefulDataLoader(Augmented(length=LENGTH), **batched(BatchSampler, 2))
    assert indices(rest_of(loader, state)) == list(usual(1, 0))[18::2]


def test_unbatched_samples_are_dealt_out():
    first, states = play(3, None, steps=5)
    assert sorted(itertools.chain(*first, *play(5, None, states[1])[0])) == list(range(LENGTH))


def test_other_dataset_is_still_refused():
    with pytest.raises(ValueError, match="dataset length is 200, and here it is 120"):
        StatefulDataLoader(range(LENGTH), 6, sampler=usual(2, 0)).load_state_dict(play(4, 3, steps=2)[1][0])


@pytest.mark.parametrize("options", [{"dataset": range(LENGTH), "shuffle": True}, {"dataset": AugmentedStream()}])
def test_any_order_takes_another_batch_size_after_an_epochs_end(options, caplog):
    list(first := StatefulDataLoader(batch_size=3, **options))
    second = StatefulDataLoader(batch_size=4, **options)
    second.load_state_dict(through_json(first.state_dict()))
    seed_all(1)
    resumed = plain(list(second))
    seed_all(1)
    assert resumed == plain(list(DataLoader(batch_size=4, **options)))
    assert "from 3 to 4, so the next epoch is an ordinary one" in caplog.text
