"""A stream's loader, saved and loaded, goes on as torch's own does when nothing breaks it."""

import itertools
import os
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from resilient_loader import StatefulDataLoader
from resilient_loader.errors import ReplayError
from tests.support.faults import NO_FAULTS, AugmentedStream, StatefulStream, augment, plain, seed_all, share
from tests.support.resuming import Moment, check_resumes, indices, rest_of, saved_after, surprises

LENGTH = 22
MOMENTS = [Moment(0, 1), Moment(0, 8), Moment(1, None), Moment(1, 0), Moment(1, 7)]
WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


class CountsEpochs(StatefulStream):
    passes = 0

    def __iter__(self):
        for sample in super().__iter__():
            yield *sample, self.passes
        self.passes += 1

    def state_dict(self):
        return {**super().state_dict(), "passes": self.passes}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.passes = state["passes"]


class Reader:
    def __init__(self, length):
        self.todo, self.position = share(length), 0

    def __next__(self):
        if self.position == len(self.todo):
            raise StopIteration
        self.position += 1
        return augment(self.todo[self.position - 1], NO_FAULTS)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class StateInIterator(AugmentedStream):
    def __iter__(self):
        return Reader(self.length)


class Uneven(AugmentedStream):
    """The first worker's share ends early."""

    def __iter__(self):
        worker = get_worker_info()
        for index in range(self.length) if worker is None else [range(4), range(4, self.length)][worker.id]:
            yield augment(index, NO_FAULTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stream", "kind"),
    [
        *((stream, "no workers") for stream in (AugmentedStream, CountsEpochs, StateInIterator)),
        *((stream, "workers") for stream in (Uneven, StateInIterator)),
        *((stream, "persistent") for stream in (AugmentedStream, CountsEpochs)),
    ],
)
def test_rest_of_the_job_equals_an_unbroken_one(stream, kind, caplog):
    workers = WORKERS[kind]
    check_resumes(lambda cls: cls(stream(length=LENGTH), batch_size=3, **workers), MOMENTS if workers else None)
    assert not surprises(caplog)


@pytest.mark.parametrize(("workers", "every"), [(0, 3), (0, None), (2, 3)])
def test_state_is_exact_between_snapshots(workers, every):
    def make(cls):
        option = {"snapshot_every_n_steps": every} if cls is StatefulDataLoader else {}
        return cls(StatefulStream(), batch_size=3, num_workers=workers, **option)

    check_resumes(make, [Moment(0, step) for step in (2, 13, 14, 17)], epochs=1, draws=False)


class Watched(StatefulStream):
    def __init__(self):
        self.read = []
        super().__init__(lambda index: self.read.append(index), length=9000)


def test_stream_with_its_own_state_is_not_read_from_its_start():
    _, state = saved_after(StatefulDataLoader(Watched(), 100), 80)
    dataset = Watched()
    assert indices(rest_of(StatefulDataLoader(dataset, 100), state)) == list(range(8000, 9000))
    assert 3000 < min(dataset.read) <= 4000  # some thousand samples, to check the position by


class Blanks(IterableDataset):
    given = 0

    def __iter__(self):
        while self.given < 10:
            self.given += 1
            yield 0

    def state_dict(self):
        return {"given": torch.tensor(self.given)}

    def load_state_dict(self, state):
        self.given = int(state["given"])


def test_stream_whose_samples_look_alike_loses_none():
    next(iter(loader := StatefulDataLoader(Blanks())))
    assert len(rest_of(loader, loader.state_dict())) == 9


def test_out_of_order_stream_loses_and_repeats_nothing():
    def make():
        return StatefulDataLoader(StatefulStream(), 3, num_workers=2, in_order=False)

    head, state = saved_after(make(), 7)
    assert sorted(indices(head + rest_of(make(), state))) == list(range(60))


class Unrepeatable(IterableDataset):
    def __iter__(self):
        return (os.urandom(8).hex() for _ in range(20))


class Buffered(IterableDataset):
    def __iter__(self):
        buffer = []
        for index in range(200):
            buffer.append(index)
            if len(buffer) > 50:
                yield buffer.pop(random.randrange(len(buffer)))
        yield from buffer


@pytest.mark.parametrize("workers", [0, 1])
def test_stream_that_does_not_repeat_itself_is_refused(workers):
    _, state = saved_after(StatefulDataLoader(Unrepeatable(), 2, num_workers=workers), 3)
    with pytest.raises(ReplayError, match="did not give the same samples again"):
        rest_of(StatefulDataLoader(Unrepeatable(), 2, num_workers=workers), state)


def test_stream_whose_order_the_training_step_has_changed_is_refused():
    loader = StatefulDataLoader(Buffered(), 4)
    for _ in zip(range(12), loader, strict=False):
        random.random()
    with pytest.raises(ReplayError, match="did not give the same samples again"):
        rest_of(StatefulDataLoader(Buffered(), 4), loader.state_dict())


class KeepsADiary(AugmentedStream):
    diary = ""

    def __iter__(self):
        self.diary += "another pass"
        return ((len(self.diary) + index,) for index in range(6))


def test_stream_that_changes_more_than_counters_without_a_state_reads_its_last_epoch_again():
    def make():
        return StatefulDataLoader(KeepsADiary(), 3, num_workers=1, persistent_workers=True)

    list(loader := make())
    assert rest_of(make(), loader.state_dict()) == plain(list(loader))


def test_other_num_workers_is_refused_in_mid_epoch_and_fine_after_it():
    loader = StatefulDataLoader(AugmentedStream(length=LENGTH), 3, num_workers=2)
    _, state = saved_after(loader, 2)
    other = StatefulDataLoader(AugmentedStream(length=LENGTH), 3)
    with pytest.raises(ValueError, match="num_workers=2, and this loader 0"):
        other.load_state_dict(state)
    list(loader)
    assert indices(rest_of(other, loader.state_dict())) == list(range(LENGTH))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_hugging_face_stream_goes_on_and_starts_its_next_epoch_afresh(workers):
    import datasets

    def make(cls):
        rows = datasets.Dataset.from_dict({"row": range(40)}).to_iterable_dataset(num_shards=4)
        return cls(rows.shuffle(seed=1, buffer_size=6), batch_size=4, num_workers=workers)

    seed_all(7)
    loader = make(DataLoader)
    unbroken = [plain(batch) for _ in range(2) for batch in loader]
    head, state = saved_after(make(StatefulDataLoader), 5)
    loader = make(StatefulDataLoader)
    assert head + rest_of(loader, state) + [plain(batch) for batch in loader] == unbroken


class HasAStateOnceItIsOpened(torch.utils.data.IterableDataset):
    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        self.place += 1
        if self.place > 8:
            raise StopIteration
        return self.place

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_stream_that_has_no_state_before_it_is_opened_resumes(workers, steps, caplog):
    first, second = (StatefulDataLoader(HasAStateOnceItIsOpened(), 2, num_workers=workers) for _ in range(2))
    head = list(itertools.islice(iter(first), steps))
    second.load_state_dict(first.state_dict())
    assert torch.cat([*head, *second]).tolist() == list(range(1, 9)) and "failed" not in caplog.text
