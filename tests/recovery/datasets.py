"""Datasets that change themselves, each with the situations in which the loader has to raise.

In every other situation it has to give torch's data. `test_table` plays them, as they stand here and rewritten, so this
module imports nothing from the tests.
"""

import collections
import functools
import io
import itertools
import os
import random
import types

import numpy as np
import torch
from torch.utils import data

LENGTH = 24
IN_PLACE, NEW_WORKER, KILL, RESUME = SITUATIONS = "a reset", "a reset in a worker", "a kill", "a resume"
TABLE = {}
SHARED, LAZY = random.Random(), None


def entry(*raises):
    def add(kind):
        TABLE[kind.__name__] = kind, raises
        return kind

    return add


def worker_seed():
    return ((info := data.get_worker_info()) and info.id + 1) or 0


def noise():
    """The tests leave out of their comparison whatever stands under this key."""
    return {"noise": np.random.default_rng().random()}


class Base(data.Dataset):
    """The fault strikes in `download`. By default that comes after the state has moved, which is the hard moment."""

    def __init__(self, faults=lambda key: None):
        self.faults = faults
        self.set_up()

    def set_up(self):
        pass

    def __len__(self):
        return LENGTH

    def download(self, key, mirror=None):
        self.faults(key)
        return key

    def stream_shard(self, number):
        return map(self.download, range(8 * number, 8 * number + 8))

    def __getitem__(self, index):
        return self.compute(index), self.download(index)


# A note that something is loaded, made before the loading.


class Shards(Base):
    shard = rows = None

    def set_up(self):
        self.cache = {}


@entry()
class NotesTheShardFirst(Shards):
    def __getitem__(self, index):
        if self.shard != index // 8:
            self.shard = index // 8
            self.rows = list(self.stream_shard(self.shard))
        return self.rows[index % 8]


@entry()
class ReturnsEarly(Shards):
    def load_shard(self, number):
        if number == self.shard:
            return
        self.shard = number
        self.rows = list(self.stream_shard(number))

    def __getitem__(self, index):
        self.load_shard(index // 8)
        return self.rows[index % 8]


@entry()
class FillsOnFirstUse(Shards):
    def __getitem__(self, index):
        if self.rows is None:
            self.rows = []
            for number in range(3):
                self.rows.extend(self.stream_shard(number))
        return self.rows[index % len(self.rows)]


@entry()
class FillsACacheEntry(Shards):
    def __getitem__(self, index):
        if (number := index // 8) not in self.cache:
            self.cache[number] = rows = []
            rows.extend(self.stream_shard(number))
        return self.cache[number][index % len(self.cache[number])]


@entry()
class MarksAnArray(Base):
    def set_up(self):
        self.have, self.rows = np.zeros(LENGTH, bool), np.zeros(LENGTH)

    def __getitem__(self, index):
        if not self.have[index]:
            self.have[index] = True
            self.rows[index] = self.download(index)
        return self.rows[index]


@entry()
class RefillsABuffer(Base):
    def set_up(self):
        self.shard, self.rows = -1, np.zeros(6)

    def compute(self, index):
        if self.shard != index // 6:
            self.shard = index // 6
            self.rows[:] = np.arange(6) + 6 * self.shard
        return self.rows[index % 6]


@entry()
class KnowsItsPosition(Base):
    expected = cursor = 0

    def compute(self, index):
        if self.expected != index:
            self.cursor = index
        self.expected = index + 1
        row, self.cursor = self.cursor, index + 1
        return row


# Numbers that stand for data, and are no counters.


@entry()
class SkipsAhead(Base):
    def set_up(self):
        self.rows, self.passed = iter(range(LENGTH)), 0

    def compute(self, index):
        while self.passed <= index:
            self.row = next(self.rows)
            self.passed += 1
        return self.row


@entry()
class OpensOnItsFirstCall(Base):
    calls = 0

    def compute(self, index):
        if self.calls == 0:
            self.rows = list(range(1000))
        self.calls += 1
        return self.rows[index]


@entry()
class OpensBehindAFlag(Base):
    is_ready = False

    def compute(self, index):
        if not self.is_ready:
            self.rows, self.is_ready = list(range(1000)), True
        return self.rows[index]


@entry(RESUME)
class KnowsItsCachesSize(Base):
    def set_up(self):
        self.cache, self.filled = [], 0

    def compute(self, index):
        self.cache.append(types.SimpleNamespace(number=index))
        self.filled += 1
        return self.cache[self.filled - 1].number


@entry(IN_PLACE)
class FillsAnArray(Base):
    def set_up(self):
        self.cache, self.filled = np.full(1000, -1), 0

    def compute(self, index):
        while self.filled < index + 2:
            self.cache[self.filled] = self.filled
            self.filled += 1
        return self.cache[: index + 1].sum()


# Records that are edited where they lie.


@entry(RESUME)
class EditsAPrompt(Base):
    def set_up(self):
        self.records = [{"text": f"q{index}"} for index in range(LENGTH)]

    def compute(self, index):
        record = self.records[index]
        record["text"] = "<image> " + record["text"]
        return record["text"]


@entry()
class EditsABox(Base):
    count_of_boxes = LENGTH

    def set_up(self):
        self.boxes = np.full((self.count_of_boxes, 4), 10.0)

    def compute(self, index):
        box = self.boxes[index - LENGTH]
        box[2:] += box[:2]
        return box.tolist()


@entry(IN_PLACE, RESUME)
class EditsOneOfManyBoxes(EditsABox):
    count_of_boxes = 20_000


@entry(IN_PLACE, RESUME)
class WarmsUpInALargeArray(Base):
    def set_up(self):
        self.visits = np.zeros(5000)

    def compute(self, index):
        self.visits[-1] += 1
        return self.visits[-1] > 19


# Items that are used up.


class Holder(Base):
    def set_up(self):
        self.pending, self.waiting = list(range(99)), collections.deque(range(99))
        self.by_key, self.numbers = dict.fromkeys(range(99)), iter(list(range(99)))


@entry()
class TakesTheNext(Holder):
    def compute(self, index):
        return next(self.numbers)


@entry(IN_PLACE, RESUME)
class TakesFromAGenerator(Base):
    def set_up(self):
        self.numbers = (number for number in range(99))

    def compute(self, index):
        return next(self.numbers)


@entry(IN_PLACE, RESUME)
class FailsInsideAnIterator(Base):
    def set_up(self):
        self.downloads = map(self.download, range(99))

    def __getitem__(self, index):
        return next(self.downloads)


@entry(IN_PLACE, RESUME)
class Cycles(Base):
    def set_up(self):
        self.labels = itertools.cycle(range(5))

    def compute(self, index):
        return next(self.labels)


@entry(IN_PLACE, RESUME)
class TakesTheNextLine(Base):
    def set_up(self):
        self.lines = io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"".join(b"%2d\n" % it for it in range(99)))))

    def compute(self, index):
        return int(next(self.lines))


@entry()
class SeeksItsLine(TakesTheNextLine):
    def compute(self, index):
        self.lines.seek(3 * index)
        return int(next(self.lines))


@entry(IN_PLACE, RESUME)
class CyclesBesideNoise(Cycles):
    def __getitem__(self, index):
        return super().__getitem__(index), noise()


@entry(IN_PLACE, RESUME)
class CyclesNowAndThen(Cycles):
    def compute(self, index):
        return next(self.labels) if index % 16 == 0 else -1


@entry(IN_PLACE, RESUME)
class HidesItsItemsInNoise(TakesFromAGenerator):
    def __getitem__(self, index):
        return (item := self.compute(index)), self.download(index), {"noise": item + noise()["noise"]}


@entry()
class Pops(Holder):
    def compute(self, index):
        return self.pending.pop(), self.waiting.popleft(), self.by_key.popitem()[0]


@entry()
class Slices(Holder):
    def compute(self, index):
        item, self.pending = self.pending[0], self.pending[1:]
        return item


@entry()
class PopsInBulk(Holder):
    def __getitems__(self, indices):
        return [(self.download(index), self.pending.pop()) for index in indices]


@entry()
class TakesAfterwards(Holder):
    def __getitem__(self, index):
        return self.download(index), next(self.numbers), self.pending.pop()


@entry()
class TakesAfterwardsInALoop(Holder):
    def __getitem__(self, index):
        return [(self.download(index + LENGTH * part), self.pending.pop()) for part in range(3)]


@entry()
class PutsItBack(Holder):
    def __getitem__(self, index):
        item = self.pending.pop()
        try:
            return item, self.download(index)
        except OSError:
            self.pending.append(item)
            raise


@entry()
class RotatesMirrors(Base):
    def set_up(self):
        self.mirrors = itertools.cycle("ab")

    def __getitem__(self, index):
        return self.download(index, next(self.mirrors)), torch.rand(1)


@entry(IN_PLACE, RESUME)
class RotatesMirrorsBesideNoise(RotatesMirrors):
    def __getitem__(self, index):
        return self.download(index, next(self.mirrors)), noise()


@entry()
class BorrowsFromAPool(Base):
    def set_up(self):
        self.pool = [object(), object()]

    def __getitem__(self, index):
        connection = self.pool.pop()
        sample = self.download(index, connection)
        self.pool.append(connection)
        return sample


# Counters, histories and running values.


@entry()
class Counts(Base):
    calls, strength = 0, 0.5

    def compute(self, index):
        self.calls += 1
        strength = self.strength
        self.strength = strength + 0.25
        return float(self.calls if self.calls > 3 else -strength)


@entry()
class CountsBesideACache(Base):
    def set_up(self):
        self.cache, self.calls = {}, 0

    def compute(self, index):
        self.calls += 1
        return self.cache.setdefault(index, np.full(2000, index))[0] + (self.calls if self.calls > 4 else 0)


@entry()
class CountsInAClosure(Base):
    def set_up(self):
        calls = 0

        def compute(index):
            nonlocal calls
            calls += 1
            return index + calls

        self.compute = compute


class WarmUp:
    __slots__ = ("calls", "rng")

    def __init__(self):
        self.calls, self.rng = 0, None

    def __call__(self, index):
        self.rng = self.rng or random.Random(0)
        self.calls += 1
        return self.calls + self.rng.random()


@entry()
class CountsInSlots(Base):
    def set_up(self):
        self.compute = WarmUp()


@entry()
class CountsForEachClass(Base):
    def set_up(self):
        self.seen = collections.defaultdict(int)

    def compute(self, index):
        self.seen[index % 2] += 1
        return self.seen[index % 2]


@entry()
class CountsAList(Base):
    def set_up(self):
        self.history = []

    def compute(self, index):
        self.history.append(index)
        return len(self.history), self.history[index // 2], self.history[-2:][0]


@entry()
class KeepsRunningValues(Base):
    def set_up(self):
        self.average, self.rebound, self.summed = np.zeros(2), np.zeros(2), torch.zeros(2)

    def compute(self, index):
        self.average += (index - self.average) / 2
        self.rebound = 0.9 * self.rebound + index
        return self.average.copy(), self.rebound, self.summed.add_(index).clone()


@entry(IN_PLACE, RESUME)
class RemembersManyKeys(Base):
    def set_up(self):
        self.seen = set(range(-1000, 0))

    def compute(self, index):
        is_new = index % 18 not in self.seen
        self.seen.add(index % 18)
        return is_new


@entry()
class KeepsTimings(Base):
    def set_up(self):
        self.history = []

    def __getitem__(self, index):
        self.history.append(os.times().elapsed)
        return self.download(index), noise()


@entry()
class EvictsFromACache(Base):
    def set_up(self):
        self.cache = collections.OrderedDict()

    def __getitem__(self, index):
        if len(self.cache) > 2:
            self.cache.popitem(last=False)
        if index not in self.cache:
            self.cache[index] = self.download(index)
        return self.cache[index]


@entry()
class HasAnLruCache(Base):
    def set_up(self):
        self.read_shard = functools.lru_cache(2)(lambda number: list(self.stream_shard(number)))

    def __getitem__(self, index):
        return self.read_shard(index // 8)[index % 8], random.random()


@entry()
class DrawsBeforeItsLruCache(Base):
    def set_up(self):
        self.label = functools.lru_cache(2, typed=True)(lambda number, scale: number * scale)

    def compute(self, index):
        return random.random(), self.label(index, scale=2)


@entry(IN_PLACE)
class DrawsInsideItsLruCache(Base):
    def set_up(self):
        self.label = functools.lru_cache(2)(lambda number: random.random())

    def compute(self, index):
        return self.label(index)


@entry()
class CountsInsideItsLruCache(Base):
    def set_up(self):
        self.label, self.labels = functools.lru_cache(2)(self.new_label), 0

    def new_label(self, number):
        self.labels += 1
        return self.labels

    def compute(self, index):
        return self.label(index)


# Generators.


class Jitter:
    def __init__(self, seed=0):
        self.of_python, self.legacy = random.Random(seed), np.random.RandomState(seed)
        self.of_numpy = [np.random.default_rng(seed), np.random.Generator(np.random.Philox(seed))]
        self.of_torch = torch.Generator().manual_seed(seed)

    def __call__(self):
        drawn = self.of_python.gauss(0, 1) + self.legacy.randn() + sum(rng.random() for rng in self.of_numpy)
        return drawn + torch.rand((), generator=self.of_torch).item()


@entry()
class HasEveryGenerator(Base):
    def set_up(self):
        self.transform = Jitter()

    def compute(self, index):
        return self.transform()


@entry()
class DrawsInBulk(HasEveryGenerator):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@entry()
class DrawsBehindAnIndex(Base):
    def set_up(self):
        self.files = {a: {b: [{"file": c} for c in range(25)] for b in range(20)} for a in range(20)}
        self.steps = [[types.SimpleNamespace(inner=[Jitter()])]]

    def compute(self, index):
        return self.steps[0][0].inner[0]()


@entry()
class DrawsFromItsClassAndModule(Base):
    rng = np.random.RandomState()

    def set_up(self):
        self.rng.seed(1)
        SHARED.seed(2)

    def compute(self, index):
        return self.rng.rand() + SHARED.random()


@entry()
class BuildsItsGenerator(Base):
    rng = None

    def compute(self, index):
        if self.rng is None:
            self.rng, self.rows = random.Random(worker_seed()), [1.0]
        return self.rng.random() + self.rows[0]


@entry()
class SeedsForEachProcess(Base):
    pid = 0

    def set_up(self):
        self.rng = random.Random()

    def compute(self, index):
        if self.pid != os.getpid():
            self.pid = os.getpid()
            self.rng.seed(worker_seed())
        return self.rng.random()


@entry()
class CachesItsTransform(Base):
    @functools.cached_property
    def transform(self):
        return Jitter(worker_seed())

    def compute(self, index):
        return self.transform()


@entry()
class HasAGeneratorForEachKey(Base):
    def set_up(self):
        self.rngs = {}

    def compute(self, index):
        return self.rngs.setdefault(worker_seed(), random.Random(worker_seed())).random()


@entry()
class BuildsAGlobalGenerator(Base):
    def set_up(self):
        global LAZY
        LAZY = None

    def compute(self, index):
        global LAZY
        LAZY = LAZY or np.random.default_rng(worker_seed())
        return LAZY.random()


@entry()
class Spawns(Base):
    def set_up(self):
        self.root, self.bits = np.random.SeedSequence(0), np.random.PCG64(0)

    def compute(self, index):
        return np.random.default_rng(*self.root.spawn(1)).random() + np.random.Generator(self.bits).random()


# Draws that are made once and kept.


@entry()
class ShufflesOnFirstUse(Base):
    def set_up(self):
        self.rng, self.order = np.random.default_rng(0), None

    def compute(self, index):
        if self.order is None:
            self.order = self.rng.permutation(LENGTH)
        return int(self.order[index])


@entry()
class AlsoDrawsForEachSample(ShufflesOnFirstUse):
    def compute(self, index):
        return super().compute(index) + self.rng.random()


@entry()
class ShufflesLater(ShufflesOnFirstUse):
    def compute(self, index):
        return super().compute(index) if index > 6 else index


@entry()
class ShufflesManyBehindAFlag(Base):
    is_ready = False

    def prepare(self):
        self.order, self.is_ready = torch.randperm(5000), True

    def compute(self, index):
        if not self.is_ready:
            self.prepare()
        return self.order[index] + torch.rand(())


@entry(RESUME)
class ShufflesEachPart(data.ConcatDataset):
    def __init__(self, faults=lambda key: None):
        parts = (ShufflesManyBehindAFlag(faults) for _ in range(3))
        super().__init__(data.Subset(part, range(8 * at, 8 * at + 8)) for at, part in enumerate(parts))


@entry()
class DrawsInACachedProperty(Base):
    @functools.cached_property
    def offset(self):
        return random.random()

    def compute(self, index):
        return self.offset + random.random()


@entry()
class DrawsItsSeed(Base):
    drawn_seed = None

    def compute(self, index):
        self.drawn_seed = self.drawn_seed or random.getrandbits(32)
        return np.random.default_rng([self.drawn_seed, index]).random()


@entry()
class SpawnsOnFirstUse(Base):
    def set_up(self):
        self.root, self.child = np.random.SeedSequence(0), None

    def compute(self, index):
        if self.child is None:
            self.child = self.root.spawn(3)[worker_seed()]
        return index + int(self.child.generate_state(1)[0])


@entry()
class ShufflesInPlaceEachTime(Base):
    def set_up(self):
        self.rng, self.order, self.rows = np.random.default_rng(0), list(range(LENGTH)), np.arange(LENGTH)

    def compute(self, index):
        self.rng.shuffle(self.order)
        self.rng.shuffle(self.rows)
        return self.order[index], self.rows[index]


@entry()
class AddsNoiseOnFirstUse(Base):
    def set_up(self):
        self.rng, self.rows, self.is_ready = np.random.default_rng(0), np.arange(float(LENGTH)), False

    def compute(self, index):
        if not self.is_ready:
            self.rows[:] = self.rows[self.rng.permutation(LENGTH)] + self.rng.normal(size=LENGTH)
            self.is_ready = True
        return self.rows[index]


@entry()
class ShufflesEachShard(Base):
    shard = -1

    def compute(self, index):
        if self.shard != index // 8:
            self.shard = index // 8
            self.rows = random.sample(range(8 * self.shard, 8 * self.shard + 8), 8)
        return self.rows[index % 8] + random.random()


@entry(RESUME)
class ShufflesEachLargeShard(Base):
    def set_up(self):
        self.orders = {}

    def compute(self, index):
        if index // 8 not in self.orders:
            self.orders[index // 8] = np.random.permutation(5000)
        return int(self.orders[index // 8][index % 8])


@entry(RESUME)
class ReadsAcrossShards(Base):
    shard = -1

    def row_at(self, index):
        if self.shard != index // 8:
            self.shard, self.mirror = index // 8, random.choice("ab")
            self.rows = range(8 * self.shard, 8 * self.shard + 8)
        return self.rows[index % 8]

    def compute(self, index):
        return self.row_at(index), self.row_at(index + 1)
