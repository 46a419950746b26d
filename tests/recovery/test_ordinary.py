"""The datasets that most people write recover with no error, from a real server's faults."""

import functools
import gc
import logging
import os
import random
import sqlite3
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import requests
import torch
from PIL import Image
from torch.utils import data

from resilient_loader import DataLoader
from resilient_loader.errors import ResourceError
from resilient_loader.recovery.inventory import Places
from resilient_loader.resources.object_graph import ObjectGraph
from tests.support.faults import Faults, Indexed, kill, reset, run, seed_all
from tests.support.store import payload

RECOVERIES = [(0, reset), (2, reset), (2, kill)]


class Client:
    """A user's own wrapper, which keeps books."""

    def __init__(self, url):
        self.url, self.session, self.requests = url, requests.Session(), 0

    def get(self, index, faults):
        self.requests += 1
        body = self.session.get(f"{self.url}/data/{index}").content
        return faults(index) or body


class Usual:
    """A lazy client, a cache in memory, one on disk that workers share, two logs, and noise with and without a seed."""

    client = None

    def __init__(self, url, folder, faults):
        self.url, self.folder, self.faults, self.memory = url, folder, faults, {}
        self.log = open(folder / "log", "a", buffering=1)  # noqa: SIM115
        self.logger = logging.Logger("job")
        self.logger.addHandler(logging.FileHandler(folder / "job.log"))

    def __len__(self):
        return 48

    def __getitem__(self, index):
        self.client = self.client or Client(self.url)
        print("reading", index, file=self.log)
        if not (path := self.folder / f"{index // 2}.bin").exists():
            with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as part:
                part.write(b"header")
                part.flush()
                self.logger.warning("downloading %d", index)
                part.write(self.client.get(index // 2, self.faults))
            os.replace(part.name, path)
        self.memory[index] = np.fromfile(path, np.uint8)
        return int(self.memory[index].sum()), random.random(), np.random.default_rng().random()


@pytest.mark.parametrize(("workers", "fault"), RECOVERIES)
@pytest.mark.parametrize("hook", [None, lambda dataset: setattr(dataset, "client", Client(dataset.url))])
def test_the_usual_dataset(workers, fault, hook, store, tmp_path):
    def epoch(cls, folder, faults, **options):
        folder.mkdir()
        seed_all(0)
        loader = cls(Usual(store.url(), folder, faults), 4, shuffle=True, num_workers=workers, **options)
        return [(sums.tolist(), draws.tolist()) for sums, draws, _ in loader]

    faults = Faults(tmp_path, dict.fromkeys(range(0, 24, 3), fault))
    ours = epoch(DataLoader, tmp_path / "ours", faults, backoff=0, reinit_fn=hook)
    assert ours == epoch(data.DataLoader, tmp_path / "torch", Faults())
    assert faults.struck() == 8


@pytest.mark.slow
def test_frequent_faults_of_one_kind_stop_costing_workers(store, tmp_path):
    def fetch(index):
        with urllib.request.urlopen(store.object_url(str(index))) as response:
            return faults(index) or response.read()

    def note_start(worker):
        tempfile.mkdtemp(prefix="worker", dir=tmp_path)

    faults = Faults(tmp_path, dict.fromkeys(range(5, 60, 4), reset))
    loader = DataLoader(Indexed(60, fetch), None, num_workers=1, worker_init_fn=note_start, backoff=0)
    assert list(loader) == list(map(payload, range(60)))
    assert (len(list(tmp_path.glob("worker*"))), loader.stats.retries, loader.stats.restarts) == (3, 14, 0)


def test_a_lone_worker_reads_on_in_an_inherited_file_as_on_torch(tmp_path):
    def epochs(cls):
        with open(tmp_path / "tokens", "rb", buffering=0) as file:
            return run(cls(Indexed(4, lambda index: file.read(1)), 2, num_workers=1), epochs=3)

    (tmp_path / "tokens").write_bytes(bytes(range(100)))
    assert epochs(DataLoader) == epochs(data.DataLoader)


class InSqlite(Indexed):
    """It commits only once all is there."""

    database = None

    def __init__(self, path, faults):
        self.length, self.path, self.faults = 8, path, faults

    def __getitem__(self, index):
        if self.database is None:
            self.database = sqlite3.connect(self.path)
            self.database.execute("create table if not exists parts (key, part)")
        query = "select part from parts where key = ?", (index,)
        if not self.database.execute(*query).fetchone():
            self.database.execute("insert into parts values (?, 1)", (index,))
            self.faults(index)
            self.database.execute("insert into parts values (?, 2)", (index,))
            self.database.commit()
        return self.database.execute(*query).fetchall()


@pytest.mark.parametrize("fault", [reset, kill])
def test_an_open_transaction_ends_with_its_worker(fault, tmp_path):
    dataset = InSqlite(tmp_path / "cache.db", Faults(tmp_path, {5: fault}))
    assert list(DataLoader(dataset, None, num_workers=1)) == [[[1], [2]]] * 8


@pytest.mark.parametrize(("workers", "fault"), [(0, reset), (1, reset), (1, kill)])
def test_half_a_file_from_os_system_is_not_served(workers, fault, tmp_path):
    def fetch(index):
        if not os.path.exists(path := tmp_path / f"{index}.txt"):
            os.system(f"echo first > {path}")
            faults(index)
            os.system(f"echo second >> {path}")
        return np.fromfile(path, np.uint8).size

    faults = Faults(tmp_path, {5: fault})
    with pytest.raises(ResourceError, match="going on could give wrong data"):
        list(DataLoader(Indexed(8, fetch), None, num_workers=workers))


def test_rows_of_a_table_and_lazy_images_recover_without_workers(tmp_path):
    def fetch(index):
        return np.asarray(images[index]).sum(), table.iloc[index]["x"], table["name"][index], faults(index)

    for index in range(8):
        Image.new("L", (2, 2), index).save(tmp_path / f"{index}.png")
    images = [Image.open(tmp_path / f"{index}.png") for index in range(8)]
    table, faults = pd.DataFrame({"x": range(8), "name": list("abcdefgh")}), Faults(tmp_path, {5: reset})
    samples = list(DataLoader(Indexed(8, fetch), None, collate_fn=tuple))
    assert samples == [(4 * index, index, "abcdefgh"[index], None) for index in range(8)] and faults.struck()


@pytest.mark.parametrize(("workers", "fault"), [(0, reset), (1, reset), (1, kill)])
@pytest.mark.parametrize("is_remote", [True, False])
def test_an_entry_of_shared_memory_that_is_marked_too_early_is_not_served(workers, fault, is_remote, store, tmp_path):
    def read(index):
        return requests.get(store.object_url(str(index))).content if is_remote else Path(__file__).read_bytes()

    def fetch(index):
        if not cache[index, 0]:
            cache[index, 0] = 1
            cache[index, 1] = len(read(index))
            cache[index, 2] = faults(index) or 1
        return cache[index].tolist()

    cache, faults = torch.zeros(1000, 3).share_memory_(), Faults(tmp_path, {500: fault})
    with pytest.raises(ResourceError, match="shared memory that was half filled"):
        list(DataLoader(Indexed(1000, fetch), None, sampler=range(495, 505), num_workers=workers))


@pytest.mark.parametrize(("workers", "fault"), [(0, reset), (1, reset), (1, kill)])
def test_an_entry_of_shared_memory_that_is_marked_last_is_read_again(workers, fault, tmp_path):
    def fetch(index):
        if not cache[index]:
            size = len(Path(__file__).read_bytes())
            cache[index] = faults(index) or size
        return int(cache[index])

    cache, faults = torch.zeros(4000, dtype=torch.int).share_memory_(), Faults(tmp_path, {3000: fault})
    samples = list(DataLoader(Indexed(4000, fetch), None, sampler=range(2995, 3005), num_workers=workers))
    assert samples == [os.path.getsize(__file__)] * 10 and faults.struck()


@pytest.mark.parametrize(("workers", "fault"), [(0, reset), (1, reset), (1, kill)])
def test_half_of_a_set_of_renamed_files_is_not_served(workers, fault, tmp_path):
    def fetch(index):
        if not (folder := tmp_path / str(index)).exists():
            folder.mkdir()
            for frame in range(3):
                (tmp_path / "part").write_text(faults((index, frame)) or "frame")
                (tmp_path / "part").rename(folder / str(frame))
        return sorted(os.listdir(folder))

    faults = Faults(tmp_path, {(5, 1): fault})
    with pytest.raises(ResourceError, match="was being written"):
        list(DataLoader(Indexed(8, fetch), None, num_workers=workers))


def test_a_retry_that_has_found_a_far_record_half_edited_is_not_delivered(tmp_path):
    records, faults = [{"number": index} for index in range(300)], Faults(tmp_path, {4: reset})

    def fetch(index):
        records[index]["number"] *= 10
        faults(index)
        sample, records[index]["number"] = records[index]["number"], index
        return sample, torch.rand((), generator=torch.Generator().manual_seed(time.time_ns()))

    with pytest.raises(ResourceError, match="records"):
        list(DataLoader(Indexed(8, fetch), None, backoff=0))


@pytest.mark.parametrize("at", [0, 3], ids=["empty", "full"])
def test_a_bounded_lru_cache_is_not_corrupted_by_a_retry(at, tmp_path):
    def fetch(index):
        return [shard(index), shard(index + 100), faults(index)][0]

    shard, faults = functools.lru_cache(2)(lambda number: [number]), Faults(tmp_path, {at: reset})
    places = Places.of(ObjectGraph({"fetch": fetch}), deep=True)
    [cache] = [it for it in gc.get_referents(shard) if type(it) is dict and it is not vars(shard)]
    assert id(cache) not in {place.address for place in places.all}
    assert list(DataLoader(Indexed(8, fetch), None)) == [[index] for index in range(8)] and faults.struck()


def test_an_lru_cache_may_wrap_another_kind_of_cache():
    def inner(index):
        return index

    inner.cache_info = dict
    assert list(DataLoader(Indexed(4, functools.lru_cache(2)(inner)), None)) == [0, 1, 2, 3]


def test_a_cache_whose_keys_hold_the_dataset_gets_back_what_the_failed_attempt_has_evicted(tmp_path):
    class Cached(Indexed):
        def __getitem__(self, index):
            cache[self, index] = index
            if len(cache) > 2:
                del cache[next(iter(cache))]
            return faults(index) or index

    cache, faults = {}, Faults(tmp_path, {5: reset})
    assert list(DataLoader(Cached(8, len), None, backoff=0)) == list(range(8))


def test_two_faults_inside_a_cached_function_do_not_leave_an_entry_with_other_draws(monkeypatch):
    def load(index):
        if index == 5 and os.environ["FAULTS"]:  # The loader sees no trace of this cause.
            os.environ["FAULTS"] = os.environ["FAULTS"][1:]
            reset()
        return random.random()

    monkeypatch.setenv("FAULTS", "!!")
    label = functools.lru_cache(4)(load)
    with pytest.raises(ResourceError, match="the cache of"):
        list(DataLoader(Indexed(8, lambda index: (random.random(), label(index))), None, backoff=0))
