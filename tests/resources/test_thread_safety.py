"""`concurrency` judges a dataset alike wherever its code lies, and whenever it opens a handle."""

import collections
import functools
import http.client
import importlib
import io
import os
import sys
import threading
import time
import types

import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset

from resilient_loader import DataLoader, per_worker
from resilient_loader.resources import attachments, thread_safety
from tests.support.faults import Indexed
from tests.support.slow_server import SlowServer

STORAGE = """
FILE = open(__file__, "rb")
LOG = open(__file__ + ".log", "w")

class Store:
    file = FILE

def read(index):
    FILE.seek(index)
    return FILE.read(1)
"""
DATASET = """
from . import storage
from .storage import LOG, Store, read

class Rows:
    def __init__(self):
        self.store = {store}
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return {sample}
"""


@pytest.fixture(params=["src", "site-packages"])
def make_dataset(request, tmp_path, monkeypatch):
    name = f"rows_in_{request.param[:3]}"
    (folder := tmp_path / request.param / name).mkdir(parents=True)
    monkeypatch.syspath_prepend(folder.parent)

    def make(sample, store=None):
        (folder / "storage.py").write_text(STORAGE)
        (folder / "__init__.py").write_text(DATASET.format(sample=sample, store=store))
        return importlib.import_module(name).Rows()

    yield make
    storage = sys.modules.pop(f"{name}.storage")
    storage.FILE.close()
    storage.LOG.close()
    del sys.modules[name]


@pytest.mark.parametrize(
    ("sample", "store"),
    [
        ("Store.file.read(1)", None),
        ("read(index)", None),
        ("storage.read(index)", None),
        ("self.store.file", "Store()"),
    ],
)
def test_a_file_that_the_code_reaches_is_refused(make_dataset, sample, store):
    with pytest.raises(ValueError, match="BufferedReader, which they cannot"):
        iter(DataLoader(make_dataset(sample, store), concurrency=4))


def test_a_log_and_a_file_that_the_code_does_not_name_are_allowed(make_dataset):
    assert list(DataLoader(make_dataset("LOG.write('a') * index"), None, concurrency=4)) == [0, 1, 2, 3]


ROW = 2048


class LateReader:
    """Its first rows are remote. The rest are in a file, which it opens on first use and keeps with `keep`."""

    def __init__(self, path, first, keep):
        self.path, self.first, self.keep = path, first, keep
        self.file, self.slots, self.by_name, self.cached = (
            None,
            [None] * 2000,
            {"a": None},
            functools.lru_cache(2)(open),
        )
        self.inner = types.SimpleNamespace(file=None)
        self.client = per_worker(lambda: types.SimpleNamespace(file=None)) if keep is in_client else None

    def open(self):
        return open(self.path)

    def __len__(self):
        return self.first + 40

    def __getitem__(self, index):
        if index < self.first:
            time.sleep(0.005)
            return index
        file = self.keep(self)
        file.seek((index - self.first) * ROW)
        time.sleep(0.002)
        return int(file.read(ROW) or -1)


def in_attribute(reader):
    reader.file = reader.file or reader.open()
    return reader.file


def in_member(reader):
    reader.inner.file = reader.inner.file or reader.open()
    return reader.inner.file


def in_list(reader):
    reader.slots[1500] = reader.slots[1500] or reader.open()
    return reader.slots[1500]


def in_new_tuple(reader):
    reader.by_name["a"] = reader.by_name["a"] or (reader.open(), "index")
    return reader.by_name["a"][0]


def in_cache(reader):
    return reader.cached(reader.path)


def in_client(reader):
    reader.client.file = reader.client.file or reader.open()
    return reader.client.file


def in_global(reader):
    global SHARED
    SHARED = SHARED or reader.open()
    return SHARED


SHARED = None


@pytest.fixture
def late_reader(tmp_path, monkeypatch):
    monkeypatch.setattr(thread_safety, "_WALKING_SHARE", 1e-9)  # So no walk finds the file by chance.
    (path := tmp_path / "rows").write_text("".join(f"{index:{ROW}}" for index in range(72, 112)))
    return functools.partial(LateReader, path, 72)


def until_error(loader):
    delivered = []
    with pytest.raises(ValueError, match="threads can share"):
        for batch in loader:
            delivered += batch.tolist()
    return delivered


@pytest.mark.slow
@pytest.mark.parametrize("keep", [in_attribute, in_member, in_list, in_new_tuple, in_cache, in_client, in_global])
def test_a_file_that_is_opened_in_mid_epoch_is_refused_before_its_first_batch(late_reader, keep):
    delivered = until_error(DataLoader(late_reader(keep), 8, num_workers=1, concurrency=8))
    assert delivered == list(range(len(delivered))) and 32 <= len(delivered) <= 72


class ShortShards:
    """It closes each file after its last row, long before the batch is delivered."""

    def __init__(self, path):
        self.path, self.files, self.reads, self.lock = path, {}, collections.Counter(), threading.Lock()

    def open(self, shard):
        os.link(self.path, f"{self.path}.{os.getpid()}.{shard}")
        return open(f"{self.path}.{os.getpid()}.{shard}")

    def __len__(self):
        return 112

    def __getitem__(self, index):
        time.sleep(0.005)
        if index < 72:
            return index
        with self.lock:
            file = self.files[index // 4] = self.files.get(index // 4) or self.open(index // 4)
        file.seek((index - 72) * ROW)
        time.sleep(0.002 + index % 4 / 200)
        row = file.read(ROW)
        with self.lock:
            self.reads[index // 4] += 1
            if self.reads[index // 4] == 4:
                self.files.pop(index // 4).close()
        return int(row or -1)


def test_a_file_that_is_closed_again_before_its_batch_is_delivered_is_refused(late_reader):
    dataset = ShortShards(late_reader(None).path)
    assert until_error(DataLoader(dataset, 56, num_workers=1, concurrency=4)) in ([], list(range(56)))


def test_auto_stays_at_one_after_such_a_file(late_reader):
    loader = DataLoader(ShortShards(late_reader(None).path), 4, num_workers=1, concurrency="auto")
    assert torch.cat(list(loader)).tolist() == list(range(112))
    assert loader.stats.restarts == 1


@pytest.mark.slow
def test_a_client_that_is_built_before_auto_has_threads_is_watched(late_reader):
    reader = late_reader(in_client)
    dataset = Indexed(len(reader), lambda index: (reader.client.file, reader[index])[1])
    loader = DataLoader(dataset, 8, num_workers=1, concurrency="auto")
    assert ([row for batch in loader for row in batch.tolist()], loader.stats.restarts) == (list(range(112)), 1)


def test_a_file_that_only_its_own_sample_has_open_is_allowed():
    def fetch(index):
        with open(__file__) as cache[index]:
            time.sleep(0.002 * (1 + index % 5))
        return index

    cache = {}
    assert torch.cat(list(DataLoader(Indexed(200, fetch), 4, concurrency=8))).tolist() == list(range(200))


def test_a_file_without_a_name_that_a_sample_holds_for_a_while_is_allowed():
    def fetch(index):
        with open(__file__), io.TextIOWrapper(io.BytesIO()) as cache[index]:
            time.sleep(0.002 * (1 + index % 5))
        return index

    cache = {}
    assert torch.cat(list(DataLoader(Indexed(64, fetch), 4, concurrency=8))).tolist() == list(range(64))


def test_a_large_dataset_is_not_looked_through_for_batches_that_open_nothing(monkeypatch):
    looks, look = [], attachments.Attachments.new_objects
    monkeypatch.setattr(attachments.Attachments, "new_objects", lambda self: looks.append(1) or look(self))
    assert len(list(DataLoader(ConcatDataset(Shard(None) for _ in range(4000)), 8, concurrency=2))) == 500
    assert len(looks) <= 2


class Shard(Dataset):
    def __init__(self, path):
        self.path, self.file = path, None

    open = LateReader.open

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return len(in_attribute(self).name) if self.path else 0


def test_a_file_that_one_of_many_shards_opens_is_refused(monkeypatch):
    monkeypatch.setattr(thread_safety, "_WALKING_SHARE", 1e-9)
    shards = ConcatDataset(Shard(__file__ if number == 900 else None) for number in range(1000))
    assert set(until_error(DataLoader(shards, 8, num_workers=1, concurrency=2))) == {0}


@pytest.mark.slow
@pytest.mark.parametrize("keep", [in_attribute, in_cache])
def test_auto_goes_back_to_one_in_a_new_worker(late_reader, keep, caplog):
    loader = DataLoader(late_reader(keep), 8, num_workers=1, concurrency="auto")
    for _ in range(2):
        assert torch.cat(list(loader)).tolist() == list(range(112))
    assert 1 <= loader.stats.restarts <= 2 and "stays at one" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("snapshot_sees_it_first", [False, True])
def test_auto_raises_if_the_samples_may_have_stored_what_they_misread(
    late_reader, tmp_path, monkeypatch, snapshot_sees_it_first
):
    def keep(reader):
        (tmp_path / str(threading.get_ident())).write_text("a cache")
        return in_attribute(reader)

    if snapshot_sees_it_first:  # as when a thread opens the file between the two looks
        monkeypatch.setattr(thread_safety.ThreadSafety, "sees_new_handle", lambda self, has_opened: False)
    assert len(until_error(DataLoader(late_reader(keep), 8, num_workers=1, concurrency="auto"))) <= 72


def test_the_other_threads_stay_out_once_the_first_sample_has_opened_a_handle():
    class Client(Shard):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            inside.append(index)
            most.append(len(inside))
            self.file = self.file or http.client.HTTPConnection(self.path)
            self.file.request("GET", f"/{index}")
            self.file.getresponse().read()
            return inside.pop()

    inside, most = [], []
    with SlowServer({0: [0.3]}) as server:
        dataset = Client(server.url.removeprefix("http://"))
        assert until_error(DataLoader(dataset, 8, concurrency=4)) == []
        dataset.file.close()
    assert max(most) == 1


def test_threads_do_not_get_each_others_lengths_from_a_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1, "a": 2}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
    configure = tokenizer.set_truncation_and_padding
    tokenizer.set_truncation_and_padding = lambda *args, **kwargs: configure(*args, **kwargs) or time.sleep(0.002)
    dataset = Indexed(32, lambda index: len(tokenizer("a " * 64, truncation=True, max_length=index + 1)["input_ids"]))
    assert torch.cat(list(DataLoader(dataset, 8, num_workers=1, concurrency=8))).tolist() == list(range(1, 33))
