"""A stream goes on where it was, or says that it cannot."""

import io
import json
import multiprocessing
import os
import random
import tarfile
from itertools import chain, islice

import numpy as np
import pytest
from torch.utils import data

from resilient_loader import DataLoader
from resilient_loader.errors import ReplayError, WorkerError
from resilient_loader.testing import FaultProxy
from tests.support.faults import (
    AugmentedStream,
    Faults,
    StatefulStream,
    kill,
    plain,
    reset,
    run,
    seed_all,
    stall,
)
from tests.support.store import Store, payload


class StateInIterator(AugmentedStream):
    def __iter__(self):
        return Walker(StatefulStream(self.faults, self.length))


class Walker:
    def __init__(self, inner):
        self.inner, self.samples = inner, None

    def __next__(self):
        self.samples = self.samples or iter(self.inner)
        return next(self.samples)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class LeakyState(StatefulStream):
    """Its shuffle buffer is not in its state."""

    def __iter__(self):
        buffer = []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) == 5:
                yield buffer.pop(random.randrange(5))
        yield from buffer


class StickyState(AugmentedStream):
    """Every iteration starts from the last state that was loaded."""

    start = position = 0

    def __iter__(self):
        self.position = self.start
        yield from StatefulStream.__iter__(self)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


KINDS = [AugmentedStream, StatefulStream, StateInIterator, LeakyState, StickyState]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("args", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_stream_keeps_its_bits_through_faults(kind, args, tmp_path):
    plan = dict.fromkeys([0, 2, 3, 13, 24, 25, 26, 59], reset) | ({8: kill, 37: kill} if args else {})
    faults = Faults(tmp_path, plan)
    loader = DataLoader(kind(faults), 4, backoff=0, **args)
    assert run(loader, epochs=2) == run(data.DataLoader(kind(), 4, **args), epochs=2)
    assert faults.struck() == len(plan)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("workers", "fault", "at"), [(0, reset, 30), (1, reset, 0), (1, kill, 30)])
def test_a_fault_in_a_later_epoch_keeps_the_bits(kind, workers, fault, at, tmp_path):
    faults = Faults(tmp_path, {at: fault})
    faults._take_turn(at)
    args = {"batch_size": 4, "num_workers": workers, "persistent_workers": workers > 0}

    class Rearming:
        def __iter__(self):
            yield from loader
            faults.rearm()

    loader = DataLoader(kind(faults), backoff=0, **args)
    assert run(Rearming(), epochs=3) == run(data.DataLoader(kind(), **args), epochs=3)
    assert loader.stats.retries + loader.stats.restarts == 2


@pytest.mark.slow
def test_a_stalled_stream_is_replaced(tmp_path):
    loader = DataLoader(AugmentedStream(Faults(tmp_path, {21: stall})), 4, num_workers=2, watchdog_timeout=1)
    assert run(loader) == run(data.DataLoader(AugmentedStream(), 4, num_workers=2))


def test_a_long_replay_says_what_it_costs(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("resilient_loader.fetch.streams.way_back._LONG_REPLAY", 1000)
    loader = DataLoader(AugmentedStream(Faults(tmp_path, {1250: reset}), length=1300), 100)
    assert len(list(loader)) == 13
    assert "about 1200 samples are read again" in caplog.text


class Unrepeatable(AugmentedStream):
    def __iter__(self):
        for position, index in enumerate(random.Random(os.urandom(8)).sample(range(10**6), self.length)):
            self.faults(position)
            yield index, position


@pytest.mark.parametrize(("workers", "fault", "at"), [(0, reset, 5), (0, reset, 30), (1, reset, 30), (1, kill, 30)])
def test_a_replay_that_differs_raises(workers, fault, at, tmp_path):
    with pytest.raises(ReplayError, match=r"same samples.*state_dict"):
        list(DataLoader(Unrepeatable(Faults(tmp_path, {at: fault})), 4, num_workers=workers))


def test_a_field_with_no_seed_is_left_out_of_the_check(tmp_path):
    class Stamped(StatefulStream):
        def __iter__(self):
            return ((sample[0], random.SystemRandom().random()) for sample in super().__iter__())

    loader = DataLoader(Stamped(Faults(tmp_path, {14: kill, 33: reset})), 4, num_workers=1)
    assert [index for batch in loader for index in batch[0].tolist()] == list(range(60))


class Changing(AugmentedStream):
    """Iterating changes it, in the way that `order` chooses."""

    def __init__(self, order, faults, manifest):
        super().__init__(faults)
        self.order, self.manifest = order, manifest
        self.items, self.array, self.generator = list(range(12)), np.arange(12), random.Random(1)
        self.epoch, self.leftovers = 0, iter(range(12))

    def __iter__(self):
        for position, item in enumerate(self.order(self)):
            yield self.faults(position) or int(item)


def by_epoch(stream):
    stream.epoch += 1
    return random.Random(stream.epoch).sample(range(12), 12)


ORDERS = {
    "a list shuffled in place": lambda stream: random.shuffle(stream.items) or stream.items,
    "an array shuffled in place": lambda stream: np.random.shuffle(stream.array) or stream.array,
    "a list that is used up": lambda stream: (stream.items.pop() for _ in range(len(stream.items))),
    "its own generator": lambda stream: stream.generator.sample(stream.items, 12),
    "an iterator that is used up": lambda stream: stream.leftovers,
    "an open file": lambda stream: stream.manifest,
    "an epoch counter": by_epoch,
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize(("workers", "at"), [(0, 0), (0, 7), (1, 0), (1, 7)])
def test_what_iterating_changed_is_put_back_for_a_replay(order, workers, at, tmp_path):
    (path := tmp_path / "manifest").write_text("".join(f"{number}\n" for number in range(12)))
    with path.open() as ours, path.open() as theirs:
        loader = DataLoader(Changing(order, Faults(tmp_path, {at: reset}, 2), ours), 2, num_workers=workers, backoff=0)
        assert run(loader) == run(data.DataLoader(Changing(order, Faults(), theirs), 2, num_workers=workers))
    assert loader.stats.retries == 2


def test_a_stream_that_reads_on_in_each_epoch_is_not_restarted_in_silence(tmp_path):
    def four_more(stream):
        return (stream.faults(("item", item)) or item for item in islice(stream.leftovers, 4))

    stream = Changing(four_more, Faults(tmp_path, {("item", 4): kill}), None)
    stream.generator = None
    loader = DataLoader(stream, 2, num_workers=1, persistent_workers=True)
    assert plain([*loader, *loader]) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert loader.stats.restarts == 1


def test_a_cache_built_on_first_use_does_not_pass_for_an_epoch_counter(tmp_path):
    class Cached(AugmentedStream):
        def __iter__(self):
            self.cache = self.cache or list(range(4))
            return (self.faults(item) or item for item in self.cache)

    stream = Cached(Faults(tmp_path, {0: kill}))
    stream.cache = None
    (tmp_path / "struck-0-0").touch()
    loader = DataLoader(stream, None, num_workers=1, persistent_workers=True)
    assert list(loader) == [0, 1, 2, 3]
    stream.faults.rearm()
    assert (list(loader), loader.stats.restarts) == ([0, 1, 2, 3], 1)


def test_what_the_training_loop_adds_is_not_put_back(tmp_path):
    def train(cls, faults):
        seed_all(0)
        stream = Changing(lambda stream: random.shuffle(stream.items) or chain(stream.items, stream.hard), faults, None)
        stream.hard, stream.leftovers, seen = [], None, []
        for item in cls(stream, None):
            seen.append(item)
            stream.hard += [100 + item] if item < 3 else []
        return seen

    assert train(DataLoader, Faults(tmp_path, {10: reset})) == train(data.DataLoader, Faults())


def test_an_empty_share_survives_an_error(tmp_path):
    class Listing(AugmentedStream):
        def __iter__(self):
            yield from self.faults("list") or []

    assert list(DataLoader(Listing(Faults(tmp_path, {"list": reset})), num_workers=1)) == []


def test_what_a_hook_assigns_is_not_put_back():
    class Mirrored(data.IterableDataset):
        mirror = epoch = 0

        def reinit_resources(self):
            self.mirror += 1

        def __iter__(self):
            return (item if self.mirror or count < 7 else reset() for count, item in enumerate(by_epoch(self)))

    assert list(DataLoader(Mirrored(), None, max_attempts=2)) == random.Random(1).sample(range(12), 12)


def test_an_error_from_iter_itself_does_not_count_as_an_epoch(tmp_path):
    class Eager(Changing):
        def __iter__(self):
            order = by_epoch(self)
            return self.faults("iter") or iter(order)

    stream = Eager(None, Faults(tmp_path, {"iter": reset}), None)
    stream.leftovers = None
    assert list(DataLoader(stream, None)) == random.Random(1).sample(range(12), 12)


def test_a_stream_that_counts_its_attempts_gets_past_its_first_error():
    class Flaky(data.IterableDataset):
        attempts = 0

        def __iter__(self):
            self.attempts += 1
            return map(int, range(4) if self.attempts > 2 else reset())

    assert list(DataLoader(Flaky(), None, backoff=0)) == [0, 1, 2, 3]


def test_what_a_dead_worker_took_from_a_shared_counter_is_not_lost_in_silence(tmp_path):
    counter = multiprocessing.Value("i", 0)

    def tickets(stream):
        while counter.value < 12:
            counter.value += 1
            yield counter.value

    with pytest.raises(ReplayError):
        list(DataLoader(Changing(tickets, Faults(tmp_path, {1: kill}), None), 4, num_workers=1))


def test_what_a_dead_worker_took_from_a_queue_is_not_lost_in_silence(tmp_path):
    class Consumer(AugmentedStream):
        def __iter__(self):
            return (self.faults(item) or item for item in iter(self.jobs.get, None))

    stream = Consumer(Faults(tmp_path, {1: kill}))
    stream.jobs = multiprocessing.SimpleQueue()
    for item in [*range(8), None]:
        stream.jobs.put(item)
    with pytest.raises(ReplayError, match="queue"):
        list(DataLoader(stream, 4, num_workers=1))


def test_a_sample_that_always_kills_ends_its_share_with_one_error():
    batches = iter(DataLoader(AugmentedStream(Faults(None, {4: kill}, None), 8), 2, num_workers=2, on_error="skip"))
    assert [next(batches)[0].tolist() for _ in range(2)] == [[0, 2], [1, 3]]
    with pytest.raises(WorkerError, match="cannot pass"):
        next(batches)
    assert [batch[0].tolist() for batch in batches] == [[5, 7]]


def shard(number):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for index in range(20 * number, 20 * number + 20):
            member = tarfile.TarInfo(f"{index}.bin")
            member.size = 20_000
            archive.addfile(member, io.BytesIO(payload(index, member.size)))
    return file.getvalue()


@pytest.mark.parametrize("fault", ["reset", "cut"])
def test_webdataset_survives_broken_downloads(fault):
    import webdataset

    with Store({f"{number}.tar": shard(number) for number in range(4)}) as store, FaultProxy(store.port) as proxy:
        urls = f"http://127.0.0.1:{proxy.port}/{store.bucket}/{{0..3}}.tar"
        stream = webdataset.WebDataset(urls, shardshuffle=False).to_tuple("__key__", "bin")
        expected = run(data.DataLoader(stream, 8, num_workers=2))
        loader, seen = DataLoader(stream, 8, num_workers=2, backoff=0, prefetch_factor=1), []
        proxy.fail_next(fault, at="body")
        for batch in loader:
            if len(seen) == 0:
                proxy.fail_next(fault, at="body", times=2)
            seen.append(plain(batch))
        assert seen == [batch for batch, *_ in expected]
        assert loader.stats.retries >= 1 and proxy.faults[fault] == 3


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_hugging_face_streams_survive_and_later_epochs_are_whole(shuffled, workers, tmp_path):
    import datasets

    files = [tmp_path / f"{number}.jsonl" for number in range(4)]
    for number, file in enumerate(files):
        file.write_text("".join(json.dumps({"id": 25 * number + row}) + "\n" for row in range(25)))

    def loader(cls, faults):
        stream = datasets.load_dataset(
            "json", data_files=list(map(str, files)), split="train", streaming=True, cache_dir=str(tmp_path)
        ).map(lambda row: faults(row["id"]) or row)
        stream = stream.shuffle(seed=0, buffer_size=10) if shuffled else stream
        return cls(stream, 4, num_workers=workers, persistent_workers=workers > 0)

    faults = Faults(tmp_path, {0: reset, 40: reset, 71: kill if workers else reset})
    assert run(loader(DataLoader, faults), epochs=2) == run(loader(data.DataLoader, Faults()), epochs=2)
    assert faults.struck() == 3
