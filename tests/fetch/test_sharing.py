"""`concurrency="auto"` gives threads only to a dataset whose samples are independent, and a number gets a warning."""

import ctypes
import functools
import os
import random
import threading
import time

import numpy as np
import pytest
import requests
import torch
import urllib3
import xxhash
from numpy.random import seed as seed_numpy
from torch.utils import data

from resilient_loader import DataLoader, ordered
from tests.support.faults import Indexed, run

with_and_without_workers = pytest.mark.parametrize("workers", [0, 1])
COUNT, LATE = 96, 72


def download():
    time.sleep(0.02)


class Remote:
    def __init__(self, folder, first=0):
        self.folder, self.first = folder, first

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.read(index) if index >= self.first else download() or index


class Assigns(Remote):
    def read(self, index):
        self.label = index
        download()
        return self.label


class KeepsAShard(Remote):
    number = rows = None

    def read(self, index):
        if self.number != index // 8:
            self.number = index // 8
            download()
            self.rows = list(range(8 * self.number, 8 * self.number + 8))
        download()
        return self.rows[index % 8]


class EditsARecord(Remote):
    def __init__(self, folder):
        super().__init__(folder)
        self.records = [{"visits": 0} for _ in range(5000)]

    def read(self, index):
        record = self.records[4000 + index // 4]
        visits = record["visits"]
        download()
        record["visits"] = visits + 1
        return visits


class ReseedsItsOwn(Remote):
    def __init__(self, *args):
        super().__init__(*args)
        self.generator = random.Random()

    def read(self, index):
        self.generator.seed(index)
        download()
        return self.generator.randrange(1000)


class Seeds(Remote):
    def read(self, index):
        np.random.seed(index)
        download()
        return np.random.randint(1000)


class SeedsTorchsGenerator(Remote):
    def read(self, index):
        torch.default_generator.manual_seed(index)
        download()
        return int(torch.randint(1000, ()))


class RewindsForTheMask(Remote):
    def read(self, index):
        state, crop = torch.get_rng_state(), torch.rand(())
        torch.set_rng_state(state)
        download()
        return int(crop == torch.rand(()))


class UsesAScratchFile(Remote):
    def read(self, index):
        (path := self.folder / "scratch").write_text(str(index))
        download()
        return int(path.read_text() or -1)


class WritesFromC(Remote):
    def read(self, index):
        fd = ctypes.CDLL(None).creat(bytes(path := self.folder / "scratch"), 0o600)
        os.write(fd, b"%8192d" % index)
        os.close(fd)
        download()
        return int(path.read_bytes() or -1)


class ImportsTheSeeding(Remote):
    def read(self, index):
        seed_numpy(index)
        download()
        return np.random.randint(1000)


class PutsItsScratchBack(Remote):
    current = None

    def read(self, index):
        self.current = [index]
        try:
            return download() or self.current[0]
        finally:
            self.current = None


class KeepsAClientsObject(Remote):
    def read(self, index):
        self.request = requests.Request("GET", params={"index": index})
        return download() or self.request.params["index"]


class SetsAHeader(Remote):
    def __init__(self, folder):
        super().__init__(folder)
        self.session = requests.Session()

    def read(self, index):
        self.session.headers["Range"] = str(index)
        return download() or int(self.session.headers["Range"])


class FillsALargeBuffer(Remote):
    def __init__(self, *args):
        super().__init__(*args)
        self.buffer = np.zeros(1 << 20, np.int64)

    def read(self, index):
        self.buffer[1 << 19 :] = index
        return download() or int(self.buffer[-1])


class HoldsANativeDecoder(Remote):
    def __init__(self, folder):
        super().__init__(folder)
        self.decoder = xxhash.xxh32()

    def read(self, index):
        self.decoder.reset()
        self.decoder.update(b"%d" % index)
        download()
        return self.decoder.intdigest()


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (Assigns, "change dataset.label"),
        (KeepsAShard, "change dataset."),
        (EditsARecord, "change dataset.records"),
        (ReseedsItsOwn, "draw from dataset.generator"),
        (Seeds, "seed a global"),
        (SeedsTorchsGenerator, "seed a global"),
        (RewindsForTheMask, "seed a global"),
        (ImportsTheSeeding, "seed a global"),
        (PutsItsScratchBack, "change dataset.current"),
        (KeepsAClientsObject, "change dataset.request"),
        (SetsAHeader, "change dataset.session"),
        (UsesAScratchFile, "write to files"),
        (WritesFromC, "write to files"),
        (HoldsANativeDecoder, "holds dataset.decoder"),
    ],
)
def test_auto_stays_at_one_and_says_why(cls, reason, tmp_path, caplog):
    args = {"batch_size": 8, "sampler": range(24), "num_workers": len(cls.__name__) % 2}
    assert run(DataLoader(cls(tmp_path), concurrency="auto", **args)) == run(data.DataLoader(cls(tmp_path), **args))
    (record,) = caplog.records
    assert "stays at one" in record.message and reason in record.message


@pytest.mark.slow
@with_and_without_workers
@pytest.mark.parametrize("cls", [Assigns, Seeds, UsesAScratchFile, ReseedsItsOwn, FillsALargeBuffer])
def test_a_hazard_that_begins_among_threads_spoils_no_batch(cls, workers, tmp_path, caplog):
    loader = DataLoader(cls(tmp_path, LATE), 8, num_workers=workers, concurrency="auto")
    expected = [*range(LATE), *map(cls(tmp_path).read, range(LATE, COUNT))]
    assert torch.cat(list(loader)).tolist() == expected and "stays at one" in caplog.text


@pytest.mark.slow
def test_a_shard_that_threads_may_have_mixed_up_needs_a_new_worker_or_raises(tmp_path):
    loader = DataLoader(KeepsAShard(tmp_path, LATE), 8, num_workers=1, concurrency="auto", on_error="skip")
    assert torch.cat(list(loader)).tolist() == list(range(COUNT))
    delivered = []
    with pytest.raises(ValueError, match=r"now its samples change dataset\.rows"):
        for batch in DataLoader(KeepsAShard(tmp_path, LATE), 8, concurrency="auto"):
            delivered += batch.tolist()
    assert delivered == list(range(len(delivered)))


def test_a_setting_that_the_loop_changes_reaches_the_next_batch():
    dataset = Indexed(COUNT, lambda index: download() or dataset.level)
    dataset.level, levels = 0, []
    for number, batch in enumerate(DataLoader(dataset, 8, concurrency="auto")):
        levels += batch.tolist()
        dataset.level = int(number >= 8)
    assert levels == [0] * 72 + [1] * 24


@functools.cache
def name_of(index):
    return [str(index)]


class BuildsItsClient(Remote):
    pid = http = None

    def read(self, index):
        if self.pid != os.getpid():
            self.pid, self.http = os.getpid(), urllib3.PoolManager()
        self.http.request("GET", f"{self.folder}/data/{name_of(index)[0]}")
        download()
        return self.augment(index), threading.current_thread() is not threading.main_thread()

    @ordered
    def augment(self, index):
        torch.manual_seed(index)
        return torch.rand(())


@with_and_without_workers
def test_a_client_that_is_built_on_first_use_and_a_seed_inside_ordered_get_threads(workers, store, caplog):
    values, on_threads = next(
        iter(DataLoader(BuildsItsClient(store.url()), COUNT, num_workers=workers, concurrency="auto"))
    )
    assert values.tolist() == [float(BuildsItsClient(None).augment(index)) for index in range(COUNT)]
    assert on_threads[COUNT // 2 :].all() and not caplog.records


@pytest.mark.parametrize("cls", [Assigns, Seeds, HoldsANativeDecoder])
def test_a_number_stays_the_users_word_with_one_warning(cls, tmp_path, caplog):
    assert len(list(DataLoader(cls(tmp_path), 4, num_workers=2, concurrency=4))) == COUNT // 4
    assert caplog.text.count("may get mixed up") == 1
