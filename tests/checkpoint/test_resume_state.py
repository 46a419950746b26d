"""The state as stored data: its format, which loaders accept it, and which rank it belongs to."""

import json
import logging

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from resilient_loader import StatefulDataLoader, random_state
from resilient_loader.checkpoint.format import FORMAT
from tests.fixtures.states import JOBS, path_of, run_to_the_checkpoint
from tests.support.faults import Augmented, AugmentedStream, StatefulStream, plain, seed_all
from tests.support.resuming import indices, rest_of, saved_after, through_json, through_torch_save, train


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("job", JOBS)
def test_stored_state_of_each_format_still_resumes(job, version, caplog):
    seed_all(7)
    unbroken = train(JOBS[job](DataLoader))
    seed_all(99)
    loader = JOBS[job](StatefulDataLoader)
    loader.load_state_dict(json.loads(path_of(job, version).read_text()))
    assert train(loader, start=1) == unbroken[-3:]
    assert caplog.text == ""


def keys_of(data):
    if isinstance(data, dict):
        return {key: keys_of(value) for key, value in data.items()}
    return [keys_of(item) for item in data] if isinstance(data, list) else type(data)


@pytest.mark.parametrize("job", JOBS)
def test_layout_changes_only_with_the_format_version(job):
    assert keys_of(through_json(run_to_the_checkpoint(job))) == keys_of(json.loads(path_of(job, FORMAT).read_text()))


@pytest.mark.parametrize("store", [through_json, through_torch_save])
@pytest.mark.parametrize("job", JOBS)
def test_state_comes_back_unchanged_from_storage(job, store):
    state, loader = run_to_the_checkpoint(job), JOBS[job](StatefulDataLoader)
    loader.load_state_dict(store(state))
    assert loader.state_dict() == state


@pytest.mark.parametrize("kind", [Augmented, AugmentedStream, StatefulStream])
def test_state_does_not_grow_with_the_dataset_or_the_epoch(kind):
    def size(length, steps):
        loader = StatefulDataLoader(kind(length=length), shuffle=kind is Augmented)
        for _ in zip(range(steps), loader, strict=False):
            torch.rand(1)
        return len(json.dumps(loader.state_dict()))

    assert size(100_000, 500) < size(20, 10) + 200


def sharded(rank, world_size=2, **options):
    return StatefulDataLoader(Augmented(), 3, sampler=DistributedSampler(range(60), world_size, rank), **options)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: StatefulDataLoader(Augmented(length=61), 3), "dataset length is 60, and here it is 61"),
        (lambda: StatefulDataLoader(Augmented(), 4), "batch size is 3, and here it is 4"),
        (lambda: StatefulDataLoader(Augmented(), 3, drop_last=True), "drop_last is False, and here it is True"),
        (lambda: StatefulDataLoader(Augmented(), 3, sampler=range(9)), "sampler length is 60, and here it is 9"),
        (lambda: StatefulDataLoader(AugmentedStream(), 3), "kind of dataset is map-style, and here it is iterable"),
        (lambda: sharded(0), "world size is 1, and here it is 2"),
    ],
)
def test_incompatible_state_says_what_differs(other, message):
    _, state = saved_after(StatefulDataLoader(Augmented(), 3), 2)
    with pytest.raises(ValueError, match=message):
        other().load_state_dict(state)


def test_state_of_another_sampler_is_refused():
    _, state = saved_after(StatefulDataLoader(Augmented(), 3, shuffle=True), 2)
    with pytest.raises(ValueError, match="the sampler does not give the indices"):
        rest_of(StatefulDataLoader(Augmented(), 3), state)


@pytest.mark.filterwarnings("ignore:.set_vital. is deprecated")
def test_newer_damaged_and_foreign_states_are_refused_and_change_nothing():
    _, state = saved_after(StatefulDataLoader(Augmented(), 3), 2)
    refused = {
        "newer than this release reads": {**state, "format": FORMAT + 1},
        "damaged or incomplete": {**state, "rank0": [{**state["rank0"][0], "position": {}}]},
    }
    loader = StatefulDataLoader(Augmented(), 3)
    for message, bad in refused.items():
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(bad)
    with pytest.raises(TypeError, match="but got str"):
        loader.load_state_dict("state.pt")
    assert indices(map(plain, loader)) == list(range(60))


@pytest.mark.parametrize("bad", [-1, 1.5, "1"])
def test_bad_snapshot_interval_is_named(bad):
    with pytest.raises((TypeError, ValueError), match="snapshot_every_n_steps"):
        StatefulDataLoader(Augmented(), snapshot_every_n_steps=bad)


@pytest.mark.parametrize("workers", [0, 2])
def test_another_rank_takes_the_position_and_not_the_generators(workers, caplog):
    first = sharded(0, num_workers=workers)
    first.sampler.set_epoch(3)
    _, state = saved_after(first, 4)
    second = sharded(1, num_workers=workers)
    own, others = rest_of(sharded(0, num_workers=workers), state), rest_of(second, state)
    assert second.sampler.epoch == 3
    assert indices(others) == list(second.sampler)[12:]
    assert not {number for batch in own for number in batch[2]} & {number for batch in others for number in batch[2]}
    assert caplog.text == ""


def test_another_rank_keeps_its_global_generators():
    _, state = saved_after(sharded(0, num_workers=1), 4)
    rest_of(sharded(1, num_workers=1), state)
    after = random_state.save()
    seed_all(99)
    assert random_state.save() == after


def test_another_rank_warns_when_its_order_was_drawn_at_random(monkeypatch, caplog):
    def make():
        return StatefulDataLoader(Augmented(), 3, sampler=RandomSampler(range(60)))

    seed_all(7)
    _, state = saved_after(make(), 4)
    monkeypatch.setenv("RANK", "1")
    assert len(rest_of(make(), state)) == 16
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "does not tell this rank's order" in caplog.text


def test_another_rank_refuses_a_streams_state(monkeypatch):
    _, state = saved_after(StatefulDataLoader(AugmentedStream(), 3), 4)
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ValueError, match="the state is rank 0's, and this is rank 1"):
        StatefulDataLoader(AugmentedStream(), 3).load_state_dict(state)


def test_each_rank_finds_its_own_state_among_merged_ones():
    loaders = [sharded(rank) for rank in range(2)]
    merged = saved_after(loaders[0], 2)[1] | saved_after(loaders[1], 5)[1]
    assert [len(rest_of(sharded(rank), merged)) for rank in range(2)] == [8, 5]
