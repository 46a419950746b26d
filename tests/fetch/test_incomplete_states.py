"""A stream's `state_dict` may leave something out that the next batch does not show."""

import functools
import json
import os
import random
from collections import defaultdict, deque
from itertools import islice

import numpy as np
import pytest
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader
from resilient_loader.errors import ReplayError
from tests.support.faults import NO_FAULTS, Faults, StatefulStream, kill, plain, reset
from tests.support.resuming import rest_of, saved_after


def shuffled(items):
    buffer = list(islice(items, 7))
    for item in items:
        chosen, buffer[item % 7] = buffer[item % 7], item
        yield chosen
    yield from buffer


def in_blocks(items):
    while block := list(islice(items, 7)):
        yield from reversed(block)


def read_ahead(items):
    waiting = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > 3:
            yield waiting.popleft()


def packed(items):
    tokens = []
    for item in items:
        tokens = tokens + [item] * 5
        while len(tokens) >= 7:
            pack, tokens = tokens[:7], tokens[7:]
            yield sum(pack)


def bucketed(items):
    buckets = defaultdict(list)
    for item in items:
        buckets[item % 5].append(item)
        if len(buckets[item % 5]) == 3 + item % 5:
            yield sum(buckets.pop(item % 5))


def deduplicated(items):
    seen = set()
    for item in items:
        if item % 9 not in seen:
            seen.add(item % 9)
            yield item


class Pool:
    def __init__(self):
        self.items = []


def pooled(items):
    pool = Pool()
    for item in items:
        pool.items.append(item)
        if len(pool.items) > 6:
            yield pool.items.pop(item % 7)


def in_an_array(items):
    buffer = np.fromiter(islice(items, 7), int)
    for item in items:
        chosen, buffer[item % 7] = int(buffer[item % 7]), item
        yield chosen


class Mix(data.IterableDataset):
    """Every `period`th sample is from a source behind `stage`, of which the state has only the position."""

    def __init__(self, stage, period, faults=NO_FAULTS):
        self.stage, self.period, self.faults, self.positions = stage, period, faults, [0, 0]

    def rare(self):
        while self.positions[1] < 1000:
            self.positions[1] += 1
            yield 10_000 + self.positions[1]

    def __iter__(self):
        rare = self.stage(self.rare())
        for index in range(self.positions[0], 1000):
            self.faults(index)
            sample = index if index % self.period else next(rare, -1)
            self.positions[0] += 1
            yield sample

    def state_dict(self):
        return {"positions": list(self.positions)}

    def load_state_dict(self, state):
        self.positions = list(state["positions"])


def recovered(make, how, at, folder):
    """All batches of `make(faults)`, through a recovery at each of the samples `at`."""
    if how == "resume":
        head, state = saved_after(StatefulDataLoader(make(NO_FAULTS), 4), at[0] // 4)
        return head + rest_of(StatefulDataLoader(make(NO_FAULTS), 4), state)
    faults = Faults(folder, dict.fromkeys(at, kill if how == "kill" else reset))
    batches = plain(list(DataLoader(make(faults), 4, num_workers=int(how == "kill"), backoff=0)))
    assert faults.struck() == len(at)
    return batches


RECOVERIES = ["kill", "retry", "resume"]
STAGES = [shuffled, in_blocks, read_ahead, packed, bucketed, deduplicated, pooled]


@pytest.mark.parametrize("how", RECOVERIES)
@pytest.mark.parametrize(("stage", "period"), [*((stage, 200) for stage in STAGES), (in_an_array, 25)])
def test_what_a_seldom_used_source_holds_is_not_lost(stage, period, how, tmp_path):
    make = functools.partial(Mix, stage, period)
    assert recovered(make, how, [391, 399, 595], tmp_path) == plain(list(data.DataLoader(make(), 4)))


class Paged(StatefulStream):
    """It reads a page ahead of its state, from wherever that stands, and loses nothing."""

    def __iter__(self):
        while page := list(range(self.position, min(self.position + 50, self.length))):
            for index in page:
                self.faults(index)
                self.position += 1
                yield index


class SavesItsBuffer(Mix):
    buffer = ()

    def __init__(self, faults):
        super().__init__(self.shuffle, 200, faults)

    def shuffle(self, items):
        buffer = self.buffer = list(self.buffer or islice(items, 7))
        for item in items:
            chosen, buffer[item % 7] = buffer[item % 7], item
            yield chosen

    def state_dict(self):
        return {**super().state_dict(), "buffer": list(self.buffer)}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.buffer = state["buffer"]


def logged(path, faults, index):
    with open(path, "a") as log:
        log.write(f"{index}\n")
    faults(index)


@pytest.fixture
def short_look_back(monkeypatch):
    for name in ("recovery.check.LOOK_BACK", "fetch.streams.snapshots.LOOK_BACK", "fetch.streams.snapshots._SPACING"):
        monkeypatch.setattr(f"resilient_loader.{name}", 100)


COMPLETE = {
    "pages": lambda faults: Paged(faults, 1000),
    "a mix": lambda faults: Mix(iter, 25, faults),
    "a buffer in the state": SavesItsBuffer,
}


@pytest.mark.parametrize("how", RECOVERIES)
@pytest.mark.parametrize("make", COMPLETE.values(), ids=COMPLETE)
@pytest.mark.usefixtures("short_look_back")
def test_stream_with_a_complete_state_is_not_read_from_its_start(make, how, tmp_path):
    batches = recovered(lambda faults: make(functools.partial(logged, tmp_path / "log", faults)), how, [791], tmp_path)
    assert batches == plain(list(data.DataLoader(make(NO_FAULTS), 4)))
    assert (tmp_path / "log").read_text().split().count("500") == 1


@pytest.mark.parametrize("how", RECOVERIES)
def test_unseeded_shuffle_whose_buffer_is_not_in_the_state_raises(how, tmp_path):
    class Unseeded(Paged):
        def __iter__(self):
            buffer, rng = [], random.Random(os.urandom(8))
            for index in super().__iter__():
                buffer.append(index)
                if len(buffer) > 20:
                    yield buffer.pop(rng.randrange(20))

    with pytest.raises(ReplayError, match="cover its buffers"):
        recovered(lambda faults: Unseeded(faults, 200), how, [100], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("how", RECOVERIES)
@pytest.mark.parametrize(("buffered", "share"), [(True, 0.005), (False, 0.1)])
def test_hugging_face_mix_loses_no_row(buffered, share, how, tmp_path):
    import datasets

    def source(first, count):
        (path := tmp_path / f"{first}.jsonl").write_text(
            "".join(f"{json.dumps({'id': first + i})}\n" for i in range(count))
        )
        return datasets.load_dataset(
            "json", data_files=str(path), split="train", streaming=True, cache_dir=str(tmp_path)
        )

    common, rare = source(0, 1000), source(10**6, 200)
    rare = rare.shuffle(seed=0, buffer_size=30) if buffered else rare

    def make(faults):
        mix = datasets.interleave_datasets([common, rare], probabilities=[1 - share, share], seed=0)
        return mix.map(lambda row: faults(row["id"]) or row)

    batches = recovered(make, how, [725], tmp_path)
    assert batches == plain(list(data.DataLoader(make(NO_FAULTS), 4, num_workers=int(how == "kill"))))
