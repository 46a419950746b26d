"""Jobs that could come back on the wrong samples go on with the right ones, or raise."""

import functools
import itertools
import json
import logging
import random
import time

import numpy as np
import pytest
import torch
from torch.utils import data

from resilient_loader import StatefulDataLoader, check, install, uninstall
from resilient_loader.errors import ReplayError, WorkerError
from tests.support.faults import Augmented, AugmentedStream, Indexed, StatefulStream, plain, seed_all
from tests.support.resuming import Moment, check_resumes, through_json


def take(batches, count=None):
    return plain(list(itertools.islice(batches, count)))


def resumed(loader, new, **options):
    new.load_state_dict(json.loads(json.dumps(loader.state_dict(**options))))
    return new


class ByEpoch(data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(100 * self.epoch, 100 * self.epoch + 24))


@pytest.mark.parametrize("args", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("is_set_first", [False, True])
def test_a_later_epochs_number_begins_that_epoch(is_set_first, args):
    def make():
        return StatefulDataLoader(range(24), 2, sampler=data.DistributedSampler(range(24), 1, 0), **args)

    take(loader := make(), 4)
    (new := make()).sampler.set_epoch(int(is_set_first))
    resumed(loader, new).sampler.set_epoch(1)
    loader.sampler.set_epoch(1)
    assert take(new) == take(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_so_does_that_of_a_stream(workers):
    take(loader := StatefulDataLoader(ByEpoch(), 4, num_workers=workers), 2)
    (new := resumed(loader, StatefulDataLoader(ByEpoch(), 4, num_workers=workers))).dataset.set_epoch(1)
    assert take(new, 1) == [[100, 101, 102, 103]]


class SeedsItself(data.Sampler):
    def __init__(self):
        self.generator = torch.Generator()

    def set_epoch(self, epoch):
        self.generator.manual_seed(epoch)

    def __iter__(self):
        return iter(torch.randperm(24, generator=self.generator).tolist())


class KeepsItsEpoch(Augmented):
    current = 0

    def set_epoch(self, epoch):
        self.current = epoch

    def __getitem__(self, index):
        return 100 * self.current + index


@pytest.mark.parametrize("epoch", [1, 2])
@pytest.mark.parametrize("owner", ["sampler", "dataset"])
def test_the_number_may_be_kept_in_any_way(owner, epoch):
    def begin(loader, epoch):
        (loader.sampler if owner == "sampler" else loader.dataset.dataset).set_epoch(epoch)
        return iter(loader)

    def make():
        return StatefulDataLoader(
            data.Subset(KeepsItsEpoch(), range(24)), 2, sampler=SeedsItself() if owner == "sampler" else None
        )

    take(rest := begin(loader := make(), 1), 4)
    new = resumed(loader, make())
    assert take(begin(new, epoch)) == take(rest if epoch == 1 else begin(loader, 2))


@pytest.mark.parametrize(("before", "after"), [(0, 1), (1, 0)])
def test_one_process_takes_over_the_state_of_another(before, after):
    take(loader := StatefulDataLoader(CountsWithState(True), 4, num_workers=before), 2)
    assert take(resumed(loader, StatefulDataLoader(CountsWithState(True), 4, num_workers=after)), 1) == [
        [9, 10, 11, 12]
    ]


class Window(data.Sampler):
    start = 0

    def __iter__(self):
        yield from range(self.start, self.start + 8)
        self.start += 8


class ShufflesInPlace(data.Sampler):
    def __init__(self, size=20):
        self.order = list(range(size))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order[:8])


class CountsPasses(data.Sampler):
    def __init__(self):
        self.passes = itertools.count()

    def __iter__(self):
        return iter(random.Random(next(self.passes)).sample(range(99), 8))


class GoesOn(data.Sampler):
    def __init__(self):
        self.rest = (index for index in range(1000))

    def __iter__(self):
        return (next(self.rest) for _ in range(8))


def stopped_and_unbroken(make_sampler, epochs, batches, workers=0):
    def make():
        seed_all(1)
        return StatefulDataLoader(range(1000), 2, sampler=make_sampler(), num_workers=workers)

    loader = make()
    for _ in range(epochs):
        take(loader)
    take(rest := iter(loader) if batches else iter(()), batches)
    state, expected = loader.state_dict(), take(rest) + take(loader)
    (new := make()).load_state_dict(state)
    return (take(new) if batches else []) + take(new), expected


@pytest.mark.parametrize(("epochs", "batches", "workers"), [(2, 0, 0), (2, 1, 0), (2, 1, 1), (1, 0, 1)])
@pytest.mark.parametrize("sampler", [Window, ShufflesInPlace, CountsPasses])
def test_a_sampler_keeps_its_place(sampler, epochs, batches, workers):
    actual, expected = stopped_and_unbroken(sampler, epochs, batches, workers)
    assert actual == expected


@pytest.mark.parametrize("sampler", [GoesOn, lambda: ShufflesInPlace(900), lambda: ShufflesInPlace(90_000)])
def test_what_cannot_be_carried_is_made_again_after_one_epoch_and_raises_later(sampler):
    def make():
        return type(
            "Within", (data.Sampler,), {"__iter__": lambda self: (it % 1000 for it in self.inner), "inner": sampler()}
        )()

    actual, expected = stopped_and_unbroken(make, 1, 0)
    assert actual == expected
    with pytest.raises(ValueError, match="does not give the indices"):
        stopped_and_unbroken(make, 2, 0)


def test_what_the_training_loop_changes_in_a_sampler_is_not_rewound():
    def make():
        (sampler := Window()).steps = 0
        return StatefulDataLoader(range(99), 2, sampler=sampler)

    loader, new = make(), make()
    for count in (None, 1):
        for _ in itertools.islice(loader, count):
            loader.sampler.steps += 1
    new.sampler.steps = 5
    assert take(resumed(loader, new), 1) == [[10, 11]] and new.sampler.steps == 5


class Counts(Augmented):
    def __init__(self, gives_count):
        super().__init__(length=24)
        self.count, self.gives_count = 0, gives_count

    def __getitem__(self, index):
        self.count += 1
        return self.count if self.gives_count else index


class CountsWithState(Counts):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0), (1, 2)])
@pytest.mark.parametrize("steps", [1, 3])
def test_with_other_workers_a_datasets_state_is_dropped_only_if_it_does_not_matter(steps, before, after):
    def go_on(cls, gives_count, **options):
        take(loader := StatefulDataLoader(cls(gives_count), 4, num_workers=before), steps)
        return take(resumed(loader, StatefulDataLoader(cls(gives_count), 4, num_workers=after, **options)))

    assert (
        go_on(Counts, False)
        == take(data.DataLoader(range(24), 4))[steps:]
        == go_on(CountsWithState, False, verify=False)
    )
    with pytest.raises(WorkerError, match=r"dataset\.count"):
        go_on(Counts, True)
    with pytest.raises(ValueError, match="another num_workers"):
        go_on(CountsWithState, True)


@pytest.mark.parametrize("steps", [2, None])
def test_another_random_split_raises(steps):
    def make(seed):
        part, _ = data.random_split(range(5000), [0.8, 0.2], torch.Generator().manual_seed(seed))
        return StatefulDataLoader(data.ConcatDataset([part]), 1000, num_workers=1)

    take(loader := make(1), steps)
    assert len(take(resumed(loader, make(1)))) == 4 - (steps or 0)
    with pytest.raises(ValueError, match="Give random_split a generator"):
        iter(resumed(loader, make(2)))
    (drawn_anew := resumed(loader, make(2))).dataset.datasets[0].indices = (
        make(1 if steps else 3).dataset.datasets[0].indices
    )
    assert take(drawn_anew)


class Endless(data.IterableDataset):
    def __init__(self, seed, noise):
        self.seed, self.noise = seed, noise

    def __iter__(self):
        order = random.Random(self.seed or data.get_worker_info().seed)
        while True:
            yield order.randrange(10**9), torch.rand(()) * self.noise, 1


@pytest.mark.parametrize("noise", [0, 1])
def test_a_restart_gives_new_data_or_raises(noise):
    def before_and_after(seed):
        loader, new = (
            StatefulDataLoader(Endless(seed, noise), None, num_workers=1, stream_recovery="restart") for _ in "12"
        )
        return {it[0] for it in take(loader, 20)}, {it[0] for it in take(resumed(loader, new), 20)}

    assert set.isdisjoint(*before_and_after(None))
    with pytest.raises(ReplayError, match="gives the samples again"):
        before_and_after(1234)


def prefetched(loader):
    """As timm's PrefetchLoader does."""
    ahead = []
    for batch in loader:
        yield from ahead
        ahead = [batch]
    yield from ahead


@pytest.mark.parametrize("stop", [2, 5, 6])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_librarys_own_loader_resumes_at_the_batch_after_the_one_that_was_trained_on(workers, stop):
    def train(loader, steps=None):
        return [(plain(batch), random.random()) for batch in itertools.islice(loader, steps)]

    def make():
        seed_all(3)
        return data.DataLoader(Augmented(length=24), 4, shuffle=True, num_workers=workers)

    install(stateful=True)
    try:
        train(batches := prefetched(loader := make()), stop)
        state, rest = loader.state_dict(read_ahead=1), train(batches)
        (new := make()).load_state_dict(state)
        assert [batch for batch, _ in train(prefetched(new))] == [batch for batch, _ in rest] and len(rest) == 6 - stop
    finally:
        uninstall()
    assert not hasattr(loader, "state_dict")


@pytest.mark.parametrize("stop", [2, 5, 6])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Augmented, StatefulStream])
def test_a_prefetcher_that_draws_for_each_batch_resumes_with_the_same_draws(kind, workers, stop):
    def train(loader, states):
        for _ in range(2):
            for batch in prefetched((plain(batch), random.random(), torch.rand(()).item()) for batch in loader):
                step = batch, torch.rand(()).item()
                states.append(through_json(loader.state_dict(read_ahead=1)))
                yield step

    def make(seed):
        seed_all(seed)
        return StatefulDataLoader(kind(length=24), 4, shuffle=kind is Augmented, num_workers=workers)

    unbroken = list(train(make(3), states := []))
    (new := make(4)).load_state_dict(states[stop - 1])
    assert list(train(new, [])) == unbroken[stop:]


def test_a_loader_that_cuts_epochs_from_an_endless_iterator_resumes_only_between_them():
    class Endless(StatefulDataLoader):
        batches = None

        def __len__(self):
            return 4

        def __iter__(self):
            self.batches = self.batches or super().__iter__()
            return itertools.islice(self.batches, 4)

    class Repeats:
        def __iter__(self):
            return itertools.cycle(range(4))

    loader, new = (Endless(range(4), None, sampler=Repeats()) for _ in range(2))
    states = [loader.state_dict() for _ in loader]
    with pytest.raises(ValueError, match="the 3 batches that are left"):
        new.load_state_dict(states[0])
    new.load_state_dict(states[-1])
    assert list(new) == [0, 1, 2, 3]


def test_a_librarys_iterator_from_before_the_load_raises():
    install(stateful=True)
    try:
        next(batches := iter(loader := data.DataLoader(range(8))))
        loader.load_state_dict(loader.state_dict())
        with pytest.raises(RuntimeError, match="from before load_state_dict"):
            next(batches)
    finally:
        uninstall()


class Unseeded(data.IterableDataset):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(500), 500))


class LeavesItsBufferOut(StatefulStream):
    def __iter__(self):
        samples = super().__iter__()
        while buffer := list(itertools.islice(samples, 7)):
            yield from reversed(buffer)


class CannotLoadItsState(StatefulStream):
    def load_state_dict(self, state):
        raise IndexError


@pytest.mark.parametrize(("stream", "times"), [(AugmentedStream, 1), (StatefulStream, 0)])
def test_the_first_checkpoint_tells_of_a_replay(stream, times, caplog):
    for _ in itertools.islice(loader := StatefulDataLoader(stream(), 2), 3):
        loader.state_dict()
    assert caplog.text.count("needs a replay") == times


@pytest.mark.parametrize(
    ("stream", "words"),
    [
        (Unseeded, "the stream cannot be resumed"),
        (AugmentedStream, "a resume"),
        (LeavesItsBufferOut, "a resume"),
        (CannotLoadItsState, "a resume"),
        (StatefulStream, None),
    ],
)
def test_check_tries_a_resume(stream, words):
    warnings = check(data.DataLoader(stream(), 2), max_samples=20).warnings
    assert [warning.startswith(words) for warning in warnings] == [True] * bool(words)


@pytest.mark.parametrize(("steps", "level"), [(3, logging.INFO), (5, logging.WARNING)])
def test_a_resume_logs_one_line_which_is_a_warning_if_nothing_is_left(steps, level, caplog):
    caplog.set_level(logging.INFO, "resilient_loader")
    take(loader := StatefulDataLoader(range(10), 2))
    take(loader, steps)
    take(resumed(loader, StatefulDataLoader(range(10), 2)))
    ((_, logged, line),) = caplog.record_tuples
    assert logged == level and f"epoch 1 at batch {steps}, with {5 - steps} batches left" in line


@pytest.mark.parametrize("words", ["cyclic", "levels deep", "shared parts"])
def test_a_state_without_end_is_refused_at_once(words):
    state = (loader := StatefulDataLoader(Indexed(4, int))).state_dict()
    part = {}
    for _ in range({"levels deep": 100_000, "shared parts": 40}.get(words, 0)):
        part = {"a": part, "b": part if words == "shared parts" else None}
    state["rank0"][0]["dice"] = part or state
    with pytest.raises(ValueError, match=words):
        loader.load_state_dict(state)


class KeepsOneShard(data.Dataset):
    shard = None

    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(0.01)  # The dataset is then looked at after each sample.
        if self.shard != index // 4:
            self.shard, self.rows = index // 4, [index // 4] * 1000
        return self.rows[index], index


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shards_number_is_no_counter_although_the_last_batch_has_moved_on(workers):
    def make(cls):
        return cls(KeepsOneShard(), 3, num_workers=workers)

    check_resumes(make, [Moment(0, 2), Moment(0, 3)], epochs=1)


@pytest.mark.parametrize("size", [128, None])
@pytest.mark.parametrize("step", [2, 6])
def test_edits_of_cached_rows_do_not_pass_for_noise(size, step):
    def make(cls):
        def fetch(index):
            (row := load(dataset, index // 4))[:] += random.random()
            return row.copy()

        load = functools.lru_cache(size)(lambda _, number: np.full(4, float(number)))
        return cls(dataset := Indexed(32, fetch), 4, shuffle=True)

    with pytest.raises(WorkerError, match="cannot be carried over"):
        check_resumes(make, [Moment(1, step)])


@pytest.mark.parametrize("size", [128, None])
def test_a_count_of_labels_is_not_loaded_without_the_cache_that_has_them(size):
    def make(cls):
        def new_label(name):
            dataset.labels += 1
            return dataset.labels

        label = functools.lru_cache(size)(new_label)
        dataset = Indexed(12, lambda index: label((str(index),) * 300))
        dataset.labels = 0
        return cls(dataset, 2)

    with pytest.raises(WorkerError, match="cannot be carried over"):
        check_resumes(make, [Moment(1, None)])


@pytest.mark.parametrize("size", [2, None])
def test_the_check_between_epochs_uses_the_saved_epoch_although_only_the_class_has_one_yet(size, caplog):
    def make(cls):
        class Cached:
            epoch, shard = 0, staticmethod(functools.lru_cache(size)(lambda number: range(8 * number, 8 * number + 8)))

            def __len__(self):
                return 32

            def __getitem__(self, index):
                return self.shard(index // 8)[index % 8] + 100 * self.epoch

        return cls(Cached(), 4)

    def epoch_of(loader, epoch):
        loader.dataset.epoch = epoch
        return [batch.tolist() for batch in loader]

    first, resumed = make(StatefulDataLoader), make(StatefulDataLoader)
    for epoch in range(2):
        epoch_of(first, epoch)
    resumed.load_state_dict(first.state_dict())
    assert epoch_of(resumed, 2) == epoch_of(make(torch.utils.data.DataLoader), 2)
    assert "other data" not in caplog.text
