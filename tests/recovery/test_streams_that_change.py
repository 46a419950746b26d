"""A stream's own counters and generators give the same bits through retries, restarts and checkpoints."""

import contextlib
import functools
import io
import itertools
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy.stats import qmc
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader, per_worker
from resilient_loader.errors import ReplayError
from tests.support.faults import NO_FAULTS, Faults, kill, reset
from tests.support.passes import LOADERS, RECOVERIES, check_passes, check_resumed_passes
from tests.support.resuming import Moment, check_resumes, surprises


class Base(data.IterableDataset):
    def __init__(self, faults=NO_FAULTS):
        self.faults = faults

    def __iter__(self):
        for position, sample in enumerate(self.samples()):
            self.faults(position)
            yield sample


class CountsAtTheStart(Base):
    epoch = -1

    def samples(self):
        self.epoch += 1
        return random.Random(self.epoch).sample(range(20), 20)


class CountsAtTheEnd(Base):
    passes = 0

    def samples(self):
        yield from random.Random(self.passes).sample(range(20), 20)
        self.passes += 1


class ShowsItsEpochLate(Base):
    epoch = 0

    def samples(self):
        self.epoch += 1
        return [*range(19), self.epoch]


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, sample):
        return sample + int(self.rng.integers(1000))


class DeepGenerator(Base):
    def __init__(self, faults=NO_FAULTS):
        self.faults, self.config = faults, SimpleNamespace(transforms=[Noise()])

    def samples(self):
        return map(self.config.transforms[0], range(20))


class LazyGenerator(Base):
    rng = None

    def samples(self):
        if self.rng is None:
            self.rng = random.Random(5)
        return (self.rng.randrange(1000) for _ in range(20))


class SeededOnce(Base):
    def __init__(self, faults=NO_FAULTS):
        self.faults, self.rng, self.ready = faults, random.Random(), False

    def samples(self):
        if not self.ready:
            self.rng.seed(5)
            self.ready = True
        return (self.rng.randrange(1000) for _ in range(20))


class SeededForEachEpoch(CountsAtTheStart):
    def samples(self):
        self.epoch += 1
        self.rng = random.Random(self.epoch)
        return (self.rng.randrange(1000) for _ in range(20))


class ShufflesALazyList(Base):
    files = None

    def samples(self):
        self.files = self.files or list(range(20))
        random.shuffle(self.files)
        return self.files


class SeededByAnIterator(Base):
    def __init__(self, faults=NO_FAULTS):
        self.faults, self.seeds = faults, itertools.count()

    def samples(self):
        return random.Random(next(self.seeds)).sample(range(20), 20)


class CachesItsGenerator(Base):
    def __init__(self, faults=NO_FAULTS):
        self.faults, self.rng = faults, functools.lru_cache(1)(lambda: random.Random(5))

    def samples(self):
        return self.rng().sample(range(20), 20)


class OnlyItsPositionInTheState(DeepGenerator):
    position = epoch = 0

    def __iter__(self):
        self.epoch += 1
        for index in range(self.position, 20):
            sample = self.config.transforms[0](index), self.epoch
            self.faults(index)
            self.position += 1
            yield sample
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


KINDS = [
    *(CountsAtTheStart, CountsAtTheEnd, ShowsItsEpochLate, DeepGenerator),
    *(LazyGenerator, SeededOnce, SeededForEachEpoch, OnlyItsPositionInTheState),
    *(ShufflesALazyList, SeededByAnIterator, CachesItsGenerator),
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("at", [0, 13])
@pytest.mark.parametrize(("loader", "fault"), RECOVERIES)
def test_every_epoch_keeps_its_bits_through_a_fault(kind, loader, fault, at, tmp_path):
    check_passes(kind, loader, Faults(tmp_path, {at: fault}), batch_size=4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loader", LOADERS)
def test_every_epoch_keeps_its_bits_through_a_checkpoint(kind, loader, caplog):
    check_resumed_passes(kind, loader, batch_size=4)
    assert not surprises(caplog)


@pytest.mark.parametrize("kind", [ShowsItsEpochLate, DeepGenerator])
@pytest.mark.parametrize("attempts", [2, 3, 4, 5])
@pytest.mark.parametrize("at", [0, 13])
def test_long_outage_keeps_the_bits(kind, attempts, at, tmp_path):
    check_passes(kind, "no workers", Faults(tmp_path, {at: reset}, attempts), batch_size=4)


@pytest.mark.parametrize("kind", [CountsAtTheStart, DeepGenerator])
def test_a_replacement_keeps_the_bits_through_an_error_of_its_own(kind, tmp_path):
    check_passes(kind, "persistent", Faults(tmp_path, {6: kill, 13: reset}), batch_size=4)


def test_stream_whose_own_generator_causes_the_errors_finishes():
    class Chaotic(Base):
        def samples(self):
            return (reset() if self.dice.random() < 0.03 else index for index in range(40))

    stream = Chaotic()
    stream.dice = random.Random(5)
    loader = DataLoader(stream, None, backoff=0)
    assert list(loader) == list(range(40)) and loader.stats.retries


def test_stream_whose_own_generator_picks_a_dead_mirror_finishes():
    class Mirrored(Base):
        def __iter__(self):
            return iter(range(4)) if self.mirrors.random() > 0.5 else reset()

    stream = Mirrored()
    stream.mirrors = random.Random(1)
    assert list(DataLoader(stream, None, backoff=0)) == [0, 1, 2, 3]


def test_change_that_cannot_be_carried_is_not_lost_in_silence(tmp_path):
    class Rotating(Base):
        order = "abcd"

        def samples(self):
            self.order = self.order[1:] + self.order[0]
            return self.order

    loader = DataLoader(Rotating(faults := Faults(tmp_path, {0: kill})), None, num_workers=1, persistent_workers=True)
    for order in ("bcda", "cdab"):  # A new worker repeats the latest epoch, but not all earlier ones.
        assert "".join(loader) == order
        faults.rearm()
    with pytest.raises(ReplayError):
        list(loader)


@pytest.mark.parametrize("at", [0, 13])
def test_persistent_stream_with_a_per_worker_object_survives_a_kill(at, tmp_path):
    class WithAClient(Base):
        def __init__(self, faults=NO_FAULTS):
            self.faults, self.client = faults, per_worker(lambda: SimpleNamespace(rows=range(20)))

        def samples(self):
            return self.client.rows

    check_passes(WithAClient, "persistent", Faults(tmp_path, {at: kill}), batch_size=4)


class HasManyRecords(data.IterableDataset):
    """It edits each for a moment. The snapshot of the epoch's start has objects, and that of a batch only some."""

    def __init__(self, faults, record, scale):
        self.faults, self.scale, self.records = faults, scale, [record(number=number) for number in range(600)]

    def __iter__(self):
        for position, record in enumerate(self.records):
            fields = record if type(record) is dict else vars(record)
            fields["number"] *= self.scale
            self.faults(position)
            sample, fields["number"] = fields["number"], position
            yield sample


class Record(SimpleNamespace):
    pass


@pytest.mark.parametrize("record", [dict, Record])
def test_what_the_failed_attempt_has_left_in_one_of_many_records_is_not_served(record, tmp_path):
    samples = []
    with contextlib.suppress(ReplayError):
        for batch in DataLoader(HasManyRecords(Faults(tmp_path, {500: reset}), record, scale=10), 8):
            samples += batch.tolist()
    assert samples == list(range(0, 6000, 10))[: max(len(samples), 496)]


@pytest.mark.parametrize("record", [dict, Record])
def test_the_scripts_edit_of_one_of_many_records_outlives_a_replay(record, tmp_path):
    stream, samples = HasManyRecords(Faults(tmp_path, {500: reset}), record, scale=1), []
    for batch in DataLoader(stream, 8):
        if not samples:
            (stream.records[590] if record is dict else vars(stream.records[590]))["number"] = -1
        samples += batch.tolist()
    assert samples == [*range(590), -1, *range(591, 600)] and stream.faults.struck()


class ShufflesCachedShards(Base):
    def __init__(self, size=2):
        self.faults, self.shard = NO_FAULTS, functools.lru_cache(size)(lambda number: list(range(number, 20, 2)))

    def samples(self):
        for rows in map(self.shard, range(2)):
            random.shuffle(rows)
            yield from rows


class DrawsFromCachedGenerators(Base):
    def __init__(self):
        self.faults, self.rng = NO_FAULTS, functools.lru_cache(2)(lambda number: random.Random(number))

    def samples(self):
        return (self.rng(row // 10).random() for row in reversed(range(20)))


class AdvancesANativeObject(Base):
    def __init__(self):
        self.faults, self.points = NO_FAULTS, qmc.Halton(1, seed=0)

    def samples(self):
        return self.points.random(20)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("epoch", [1, 2])
@pytest.mark.parametrize(
    "make",
    [ShufflesCachedShards, lambda: ShufflesCachedShards(None), DrawsFromCachedGenerators, AdvancesANativeObject],
)
def test_state_that_cannot_be_carried_into_the_next_epoch_is_made_again_or_raises(make, epoch, loader):
    with contextlib.suppress(ReplayError):
        check_resumes(lambda cls: cls(make(), 4, **LOADERS[loader]), [Moment(epoch, None)], epochs=3)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("size", [2, 128])
def test_an_unseeded_stream_goes_on_between_epochs_although_it_uses_what_it_has_cached(size, loader):
    class Unseeded(Base):
        def samples(self):
            # A file is used for a stretch, so that the loader sees its position set back before it is evicted.
            rows, turn = (random.SystemRandom().sample(range(count), count) for count in (200, 4))
            for row in sorted(rows, key=lambda row: turn[row % 4]):
                time.sleep(0.001)  # Beside quicker samples, the loader looks at the dataset only now and then.
                file, image = self.load(row % 4)
                yield file.seek(row) + image.getpixel((0, 0))

    def make():
        stream = Unseeded()
        stream.load = functools.lru_cache(size)(lambda number: (io.BytesIO(), Image.new("L", (1, 1))))
        return StatefulDataLoader(stream, 4, **LOADERS[loader])

    list(first := make())
    (second := make()).load_state_dict(first.state_dict())
    assert sorted(row for batch in second for row in batch.tolist()) == list(range(200))


@pytest.mark.parametrize("loader", LOADERS)
def test_a_resume_before_the_part_that_earlier_epochs_have_shuffled_raises(loader):
    class ShufflesLater(Base):
        def __init__(self):
            self.faults, self.rows = NO_FAULTS, list(range(500))

        def samples(self):
            yield from range(16)
            random.shuffle(self.rows)
            yield from self.rows[:8]

    with pytest.raises(ReplayError, match=r"changes dataset\.rows"):
        check_resumes(lambda cls: cls(ShufflesLater(), 4, **LOADERS[loader]), [Moment(1, 2)])
