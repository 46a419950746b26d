"""A stream keeps a source open, and each epoch goes on in it. A new process gives torch's data, or an error."""

import contextlib
import functools
import itertools
import random

import pytest
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader
from resilient_loader.errors import ReplayError
from tests.support.faults import NO_FAULTS, Faults, kill, reset, run
from tests.support.passes import LOADERS
from tests.support.resuming import Moment, check_resumes


class Lines:
    def __init__(self, path):
        self.file = open(path)  # noqa: SIM115

    def __next__(self):
        return self.file.readline()


class Counter:
    def __init__(self, path):
        self.count = 0

    def __next__(self):
        self.count += 1
        return self.count


class Mixture:
    def __init__(self, path):
        self.parts = [itertools.cycle(range(100)), iter(list(range(100)))]

    def __next__(self):
        return sum(map(next, self.parts))


CARRIED = {"lines": Lines, "counter": Counter, "count": lambda path: itertools.count()}
SOURCES = {
    **CARRIED,
    "file": open,
    "list": lambda path: iter(list(range(100))),
    "cycle": lambda path: itertools.cycle(range(100)),
    "mixture": Mixture,
    "generator": lambda path: (number for number in range(100)),
}


class ReadsOn(data.IterableDataset):
    """Each epoch has `before` samples of its own, and then `steps` from the source."""

    def __init__(self, make, faults=NO_FAULTS, *, before=0, steps=8, is_lazy=True):
        self.make, self.faults, self.before, self.steps = make, faults, before, steps
        self.source = None if is_lazy else make()

    def __iter__(self):
        for position in range(self.before + self.steps):
            self.faults(position)
            if position >= self.before and self.source is None:
                self.source = self.make()
            yield position if position < self.before else int(next(self.source))


class Rewound(ReadsOn):
    def set_epoch(self, epoch):
        self.source = None


@pytest.fixture
def sources(tmp_path):
    (path := tmp_path / "numbers.txt").write_text("".join(f"{number}\n" for number in range(100)))
    return {name: functools.partial(source, path) for name, source in SOURCES.items()}


def check_fault(make, folder, position, fault, *, epoch):
    """`make(faults)` builds the stream. The fault strikes once, in a persistent worker."""
    faults = Faults(folder, {position: fault})
    (folder / f"struck-{position}-0").touch()
    ours = DataLoader(make(faults), 4, backoff=0, **LOADERS["persistent"])

    class Arming:
        begun = 0

        def __iter__(self):
            if self.begun == epoch:
                faults.rearm()
            self.begun += 1
            return iter(ours)

    assert run(Arming(), epochs=3) == run(data.DataLoader(make(NO_FAULTS), 4, **LOADERS["persistent"]), epochs=3)
    assert faults.struck()


def or_an_error(may_raise):
    return contextlib.suppress(*[ReplayError] * may_raise)


@pytest.mark.parametrize(("fault", "epoch"), [(kill, 2), (reset, 1)])
@pytest.mark.parametrize("source", SOURCES)
def test_a_new_worker_reads_on_in_a_source_that_is_opened_on_first_use(source, fault, epoch, sources, tmp_path):
    with or_an_error(source not in CARRIED):
        check_fault(lambda faults: ReadsOn(sources[source], faults), tmp_path, 0, fault, epoch=epoch)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(("epoch", "steps"), [(1, 4), (2, 8)])
@pytest.mark.parametrize("source", SOURCES)
def test_a_resume_between_epochs_reads_on_in_it(source, epoch, steps, loader, sources):
    def make(cls):
        return cls(ReadsOn(sources[source], steps=steps), 4, **LOADERS[loader])

    with or_an_error(source not in CARRIED and epoch > 1):
        check_resumes(make, [Moment(epoch, None)], epochs=3)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("position", [0, 5])
@pytest.mark.parametrize("source", SOURCES)
def test_a_source_that_the_replay_does_not_reach_is_not_begun_anew(source, position, is_lazy, sources, tmp_path):
    def make(faults):
        return ReadsOn(sources[source], faults, before=8, is_lazy=is_lazy)

    with or_an_error(is_lazy or source not in CARRIED):
        check_fault(make, tmp_path, position, kill, epoch=1)


@pytest.mark.parametrize("source", SOURCES)
def test_a_source_that_is_opened_early_and_read_late_is_not_begun_anew(source, sources, tmp_path):
    class OpensEarly(ReadsOn):
        def __iter__(self):
            self.source = self.source or self.make()
            yield from super().__iter__()

    with or_an_error(source not in CARRIED):
        check_fault(lambda faults: OpensEarly(sources[source], faults, before=8), tmp_path, 5, kill, epoch=1)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("source", sorted(SOURCES.keys() - {"mixture"}))
def test_a_source_that_was_read_only_once_is_no_obstacle(source, loader, sources):
    class HasAHeader(ReadsOn):
        def __iter__(self):
            if self.source is None:
                self.source = self.make()
                self.header = int(next(self.source))
            yield from range(self.header, self.header + 8)

    check_resumes(lambda cls: cls(HasAHeader(sources[source]), 4, **LOADERS[loader]), epochs=3)


def test_a_generator_that_is_built_late_in_the_first_epoch_is_not_begun_anew(tmp_path):
    class Draws:
        def __init__(self):
            self.rng = random.Random(0)

        def __next__(self):
            return self.rng.randrange(1000)

    with or_an_error(True):
        check_fault(lambda faults: ReadsOn(Draws, faults, before=8), tmp_path, 5, kill, epoch=1)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("source", SOURCES)
def test_a_source_that_each_epoch_opens_anew_resumes_anywhere(source, loader, sources):
    class Reopens(ReadsOn):
        def __iter__(self):
            self.source = self.make()
            yield from super().__iter__()

    check_resumes(lambda cls: cls(Reopens(sources[source]), 4, **LOADERS[loader]), epochs=3)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_a_resume_anywhere_reads_on_or_raises(source, is_lazy, sources):
    for moment in Moment(1, 0), Moment(1, 1), Moment(2, 0):
        with or_an_error(source not in CARRIED):
            check_resumes(lambda cls: cls(ReadsOn(sources[source], is_lazy=is_lazy), 4), [moment], epochs=3)


@pytest.mark.parametrize("source", SOURCES)
def test_what_the_script_rewinds_after_the_load_stays_rewound(source, sources):
    list(first := StatefulDataLoader(Rewound(sources[source]), 4))
    resumed = StatefulDataLoader(Rewound(sources[source]), 4)
    resumed.load_state_dict(first.state_dict())
    resumed.dataset.set_epoch(1)
    assert run(resumed) == run(data.DataLoader(Rewound(sources[source]), 4))


@pytest.mark.parametrize(("before", "epoch"), [(0, 1), (8, 2)])
@pytest.mark.parametrize("fault", [kill, reset])
def test_cached_shards_that_earlier_epochs_have_shuffled_are_not_taken_for_new_ones(fault, before, epoch, tmp_path):
    class Shuffles(data.IterableDataset):
        def __init__(self, faults):
            self.faults, self.shard = faults, functools.lru_cache(3)(lambda number: list(range(number, 24, 3)))

        def samples(self):
            yield from range(before)
            for rows in map(self.shard, range(3)):
                random.shuffle(rows)
                yield from rows

        def __iter__(self):
            for position, sample in enumerate(self.samples()):
                self.faults(position)
                yield sample

    with or_an_error(True):
        check_fault(Shuffles, tmp_path, 5, fault, epoch=epoch)
