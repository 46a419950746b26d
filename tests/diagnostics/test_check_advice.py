"""`check` names odd shapes, unsafe handles and the known mistakes, and raises no alarm over their healthy twins."""

import functools
import random
import socket
import threading
import zipfile

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import resilient_loader
from resilient_loader.diagnostics.check import check
from tests.support.faults import Indexed, share

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
with_workers_and_without = pytest.mark.parametrize("workers", [0, 2])


def blamed(fetch, length=40, batch_size=4, **arguments):
    report = check(DataLoader(Indexed(length, fetch), batch_size, **arguments))
    assert all(failure.kind == "collate" for failure in report.failures)
    return {failure.index: failure.cause for failure in report.failures}


def pad(samples):
    tokens = pad_sequence([sample.pop("tokens") for sample in samples], batch_first=True)
    return tokens, torch.stack([sample.pop("image") for sample in samples])


def captioned(index, odd=()):
    return {"tokens": torch.ones(1 + index % 7), "image": torch.ones(1 if index in odd else 3, 2)}


@with_workers_and_without
def test_the_odd_samples_are_named_even_where_they_outnumber_the_rest_of_their_batch(workers):
    odd = {8: torch.ones(1, 2), 9: torch.ones(1, 2), 10: torch.ones(1, 2), 20: torch.ones(6), 33: None}
    causes = blamed(lambda index: {"image": odd.get(index, torch.ones(3, 2)), "label": 1}, num_workers=workers)
    assert causes.keys() == odd.keys()
    assert causes[8] == "sample['image'] has shape [1, 2], not [3, 2]"
    assert causes[33] == "sample['image'] has type NoneType, not Tensor"


def test_sizes_that_vary_throughout_are_no_fault_of_single_samples():
    assert all("pad or resize" in cause for cause in blamed(lambda index: torch.ones(1 + index % 7)).values())


def test_a_loader_without_samples_is_pointed_out():
    assert check(DataLoader([])).warnings == ("the loader gives no samples",)


def test_a_missing_key_and_a_dtype_that_cannot_be_stacked_are_named():
    odd = {4: {"x": torch.ones(2, dtype=torch.int64)}, 9: {}, 14: {"x": np.array(["a", "b"])}}
    causes = blamed(lambda index: odd.get(index, {"x": torch.ones(2)}), num_workers=1)
    assert causes.keys() == odd.keys() and "dtype int64, not float32" in causes[4]


def test_a_dtype_that_is_cast_in_silence_is_only_a_warning():
    report = check(DataLoader(Indexed(8, lambda index: np.ones(2, "f8" if index == 5 else "f4")), 4))
    assert report.ok and "1 of float64" in report.warnings[0]


def test_an_odd_sample_is_named_even_if_this_shuffle_leaves_it_alone_in_its_batch():
    torch.manual_seed(0)
    last = list(torch.utils.data.RandomSampler(range(9)))[-1]
    torch.manual_seed(0)
    assert list(blamed(lambda index: torch.ones(2 + (index == last)), 9, shuffle=True)) == [last]


@with_workers_and_without
def test_what_collate_fn_pads_is_healthy_and_is_not_blamed_for_the_rest(workers):
    assert not blamed(captioned, collate_fn=pad, shuffle=True, num_workers=workers)
    assert list(blamed(functools.partial(captioned, odd=[6]), collate_fn=pad, num_workers=workers)) == [6]


def test_shapes_that_never_share_a_batch_are_healthy():
    def fetch(index):
        return torch.ones(1 + index % 2)

    assert not blamed(fetch, batch_size=1, shuffle=True)
    assert not blamed(fetch, batch_size=1, batch_sampler=[[0, 2], [1, 3], [4, 6]])


def test_a_value_that_collate_fn_refuses_is_traced_to_its_sample():
    def encode(words):
        return [{"cat": 0}[word] for word in words]

    assert blamed(lambda index: "dog" if index == 6 else "cat", collate_fn=encode) == {6: "KeyError: 'dog'"}


def test_a_collate_fn_may_rely_on_drop_last():
    assert not blamed(int, 10, collate_fn=lambda batch: torch.tensor(batch).view(2, 2), drop_last=True)


def test_a_sample_that_cannot_be_sent_fails_only_with_workers():
    def fetch(index):
        return threading.Lock() if index == 2 else index

    assert list(blamed(fetch, collate_fn=list, num_workers=1)) == [2]
    assert not blamed(fetch, collate_fn=list)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples())


def mistakes(dataset, **arguments):
    report = check(DataLoader(dataset, 4, **{"num_workers": 2, **arguments}))
    assert not report.failures and report.ok == (not report.mistakes)
    return "\n".join(report.mistakes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "samples",
    [
        lambda: range(40),
        lambda: random.sample(range(400), 400),
        lambda: ((torch.rand(3), index % 3) for index in range(40)),
    ],
    ids=["plain", "shuffled", "augmented"],
)
def test_an_unsharded_stream_is_a_mistake(samples):
    assert "not sharded" in mistakes(Stream(samples))
    assert not mistakes(Stream(samples), num_workers=1)


@pytest.mark.parametrize(
    "samples",
    [
        lambda: share(40),
        lambda: (torch.zeros(3) for _ in share(40)),
        lambda: enumerate(share(40)),
        lambda: ((torch.rand(3), 0) for _ in range(40)),
        lambda: random.choices(range(20), k=400),
    ],
    ids=["plain", "all alike", "counting", "synthetic", "resampled"],
)
def test_a_healthy_stream_is_not_taken_for_unsharded(samples):
    assert not mistakes(Stream(samples))


class Noisy:
    def __init__(self, draw, rng=None):
        self.draw, self.rng = draw, rng

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index, self.draw(self, index)


class SeededOnFirstUse(Noisy):
    def __getitem__(self, index):
        if self.rng is None:
            self.rng = np.random.default_rng(0)
        return self.rng.random()


class NoisyStream(IterableDataset):
    def __init__(self, *, only_shuffles):
        self.rng, self.only_shuffles = random.Random(0), only_shuffles

    def __iter__(self):
        order = self.rng.sample(range(40), 40)
        return ((order[at], 0 if self.only_shuffles else self.rng.random()) for at in share(40))


def own_draw(dataset, index):
    return dataset.rng.random(1 + index % 3).sum()


def seed_own(worker):
    get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed)


@pytest.mark.slow
def test_augmentations_that_repeat_across_workers_are_a_mistake():
    assert "from dataset.rng" in mistakes(Noisy(own_draw, np.random.default_rng(0)))
    assert "from dataset.rng" in mistakes(SeededOnFirstUse(None))
    assert "from dataset.rng" in mistakes(NoisyStream(only_shuffles=False))
    assert "from numpy.random" in mistakes(
        Noisy(lambda *_: np.random.rand()), worker_init_fn=lambda _: np.random.seed(0)
    )


def test_a_pipeline_of_generators_is_one_mistake():
    steps = [random.Random(seed) for seed in range(5)]
    [mistake] = mistakes(Noisy(lambda self, _: [step.random() for step in self.rng], steps)).splitlines()
    assert "from dataset.rng[0], dataset.rng[1] and 3 more" in mistake


@pytest.mark.slow
def test_generators_that_are_seeded_well_are_healthy():
    assert not mistakes(Noisy(own_draw, np.random.default_rng(0)), worker_init_fn=seed_own)
    assert not mistakes(Noisy(own_draw, np.random.default_rng(0)), num_workers=0)
    assert not mistakes(Noisy(lambda self, index: self.rng.seed(index) or self.rng.random(), random.Random(0)))
    assert not mistakes(Noisy(lambda *_: 0), worker_init_fn=lambda _: np.random.seed(0))
    assert not mistakes(NoisyStream(only_shuffles=True))


@with_workers_and_without
@pytest.mark.parametrize("bound", [None, 20])
def test_memory_that_grows_without_a_bound_is_a_mistake(bound, workers):
    load = functools.lru_cache(bound)(lambda index: np.ones(1 << 19, np.uint8))
    found = mistakes(Indexed(240, lambda index: load(index)[0]), num_workers=workers)
    assert ("memory grows" in found) == (bound is None)


def test_a_mapped_file_is_no_growth(tmp_path):
    np.ones((200, 1 << 19), np.uint8).tofile(tmp_path / "rows")
    rows = np.memmap(tmp_path / "rows", np.uint8, "r", shape=(200, 1 << 19))
    report = check(DataLoader(Indexed(200, lambda index: rows[index].max()), 4, num_workers=2))
    assert report.ok and not report.warnings


@pytest.mark.slow
def test_pages_that_workers_copy_by_reading_python_objects_are_pointed_out():
    rows = [bytes(4000) + bytes([index % 256]) for index in range(20_000)]
    report = check(DataLoader(Indexed(len(rows), lambda index: len(rows[index])), 200, num_workers=1))
    assert "copies the main process's pages" in report.warnings[0]


class Holder:
    def __init__(self, **handles):
        vars(self).update(handles)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if hasattr(self, "path") and not hasattr(self, "file"):
            self.file = open(self.path)  # noqa: SIM115
        return index


def verdicts(report):
    modes = ("fork", "spawn", "concurrency")
    return {it.path: [mode for mode in modes if getattr(it, mode) != "safe"] for it in report.holdings}


def test_each_handle_is_judged_under_fork_spawn_and_concurrency(tmp_path):
    (tmp_path / "rows").write_text("rows")
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        open(tmp_path / "rows") as rows,
        open(tmp_path / "log", "w") as log,
    ):
        own = resilient_loader.per_worker(dict)
        holder = Holder(rows=rows, log=log, client=client, lock=threading.Lock(), own=own, path=tmp_path / "rows")
        report = check(DataLoader(holder, num_workers=1))
    found = verdicts(report)
    assert found.pop("dataset.client")[:2] == ["fork", "spawn"]
    assert found == {
        "dataset.rows": ["concurrency"],
        "dataset.log": ["spawn"],
        "dataset.lock": [],
        "dataset.own": [],
        "dataset.file": ["concurrency"],
    }
    assert report.ok and "per_thread=True" in str(report)


def test_auto_concurrency_stays_at_one_for_a_file_as_it_would_in_training(tmp_path):
    (tmp_path / "rows").write_text("rows")
    with open(tmp_path / "rows") as rows:
        assert check(DataLoader(Holder(rows=rows)), concurrency="auto").ok
        assert "threads can share" in check(DataLoader(Holder(rows=rows)), concurrency=4).failures[0].cause


def test_a_file_that_torchs_own_workers_would_share_is_pointed_out(tmp_path):
    zipfile.ZipFile(tmp_path / "a.zip", "w").close()
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        arguments = {"dataset": Holder(archive=archive), "num_workers": 2, "multiprocessing_context": "fork"}
        assert "dataset.archive" in check(DataLoader(**arguments)).warnings[0]
        assert not check(resilient_loader.DataLoader(**arguments)).warnings


def test_many_handles_are_one_entry_and_what_was_not_looked_at_is_said():
    holder = Holder(locks=[threading.Lock() for _ in range(500)], records=[Record() for _ in range(5000)])
    holder.names = ["a"] * 5000
    report = check(DataLoader(holder))
    assert [(it.path, it.count) for it in report.holdings] == [("dataset.locks[0]", 500)]
    assert report.unseen == ("handles past the first 128 of the 5,000 items of dataset.records",)


class Record:
    pass
