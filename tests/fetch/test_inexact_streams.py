"""`stream_recovery="approximate"` and `"restart"`: a stream goes on without a replay, and each time says so."""

import io
import itertools
import json
import multiprocessing
import random
import tarfile

import datasets
import pytest
import torch
import torchdata.stateful_dataloader
import webdataset
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader
from resilient_loader.errors import ReplayError
from tests.support.faults import NO_FAULTS, AugmentedStream, Faults, StatefulStream, kill, plain, reset, run
from tests.support.resuming import through_json

every_fault = pytest.mark.parametrize(("workers", "fault"), [(0, reset), (2, reset), (2, kill)])


def inexact(events):
    return [event for event in events if event.kind == "inexact"]


class Unrepeatable(data.IterableDataset):
    """Each sample is its position in the pass, the worker's seed, and a number that never comes again."""

    def __init__(self, faults=NO_FAULTS, length=None):
        self.faults, self.length = faults, length

    def __iter__(self):
        worker = data.get_worker_info()
        for position in itertools.islice(itertools.count(), self.length):
            self.faults(position)
            yield position, worker.seed if worker else 0, random.SystemRandom().random()


@every_fault
@pytest.mark.parametrize("kind", [AugmentedStream, StatefulStream])
def test_approximate_loses_nothing_of_a_stream_that_repeats_itself(kind, workers, fault, tmp_path):
    events, args = [], {"batch_size": 4, "num_workers": workers, "persistent_workers": workers > 0}
    dataset = kind(Faults(tmp_path, {37: fault}))
    ours = run(DataLoader(dataset, stream_recovery="approximate", on_event=events.append, **args), epochs=2)
    theirs = run(data.DataLoader(kind(), **args), epochs=2)
    assert [step[0][0] for step in ours] == [step[0][0] for step in theirs]
    assert ours == theirs or not workers
    assert len(inexact(events)) == 1


@every_fault
def test_approximate_drops_as_many_samples_as_were_delivered(workers, fault, tmp_path):
    dataset = Unrepeatable(Faults(tmp_path, {9: fault}), length=20)
    loader = DataLoader(dataset, None, num_workers=min(workers, 1), stream_recovery="approximate")
    assert [position for position, *_ in loader] == list(range(20))


def test_exact_names_the_other_choices(tmp_path):
    with pytest.raises(ReplayError, match=r'Give it state_dict.*stream_recovery="approximate", or "restart"'):
        list(DataLoader(Unrepeatable(Faults(tmp_path, {9: reset}), length=20), None, collate_fn=lambda it: it[2]))


@every_fault
def test_restart_begins_anew_with_another_seed(workers, fault, tmp_path):
    events, dataset = [], Unrepeatable(Faults(tmp_path, {9: fault}))
    loader = DataLoader(dataset, None, num_workers=min(workers, 1), stream_recovery="restart", on_event=events.append)
    loader.verify = False  # The positions would pass for keys that come again.
    positions, seeds, _ = zip(*itertools.islice(loader, 20), strict=True)
    assert positions == (*range(9), *range(11))
    assert (seeds[0] != seeds[-1]) == bool(workers)
    assert [event.index for event in inexact(events)] == [9]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("saved_under", ["exact", "restart"])
def test_a_resume_under_restart_reads_nothing_again(saved_under, workers):
    events, first = [], StatefulDataLoader(Unrepeatable(), None, num_workers=workers, stream_recovery=saved_under)
    list(itertools.islice(first, 50))
    second = StatefulDataLoader(
        Unrepeatable(), None, num_workers=workers, stream_recovery="restart", on_event=events.append
    )
    second.load_state_dict(through_json(first.state_dict()))
    assert [position for position, *_ in itertools.islice(second, 3)] == [0, 1, 2]
    assert [event.index for event in inexact(events)] == [50]


def test_a_stream_that_takes_from_a_queue_may_lose_items(tmp_path):
    class Consumer(data.IterableDataset):
        def __iter__(self):
            return (item for item in iter(self.items.get, None) if not faults(item))

    faults, dataset = Faults(tmp_path, {3: reset, 6: kill}), Consumer()
    with multiprocessing.Manager() as manager:
        dataset.items = manager.Queue()
        for item in (*range(9), None):
            dataset.items.put(item)
        assert list(DataLoader(dataset, None, num_workers=1, stream_recovery="restart")) == [0, 1, 2, 4, 5, 7, 8]


def shuffled_rows(folder, read):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps({"id": index}) + "\n" for index in range(600)))
    rows = datasets.load_dataset("json", data_files=str(path), split="train", streaming=True, cache_dir=folder / "hf")
    return rows.shuffle(seed=0, buffer_size=20).map(lambda row: read.append(row["id"]) or row)


@pytest.mark.slow
def test_approximate_resumes_a_shuffled_stream_as_torchdata_does_and_the_next_epoch_is_whole(tmp_path):
    def resume(cls, read, **options):
        first = cls(shuffled_rows(tmp_path, []), 4, **options)
        list(itertools.islice(first, 100))
        second = cls(shuffled_rows(tmp_path, read), 4, **options)
        second.load_state_dict(first.state_dict())
        return second, plain(list(second))

    read = []
    loader, rest = resume(StatefulDataLoader, read, stream_recovery="approximate")
    assert rest == resume(torchdata.stateful_dataloader.StatefulDataLoader, [])[1]
    assert len(read) <= 200
    assert sorted(torch.cat([batch["id"] for batch in loader]).tolist()) == list(range(600))


@pytest.mark.slow
def test_exact_does_not_ask_for_a_state_dict_that_is_there(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("resilient_loader.fetch.streams.way_back._LONG_REPLAY", 100)
    first, second = (StatefulDataLoader(shuffled_rows(tmp_path, []), 4) for _ in range(2))
    list(itertools.islice(first, 100))
    second.load_state_dict(first.state_dict())
    next(iter(second))
    assert 'stream_recovery="approximate"' in caplog.text and "state_dict()" not in caplog.text


@pytest.mark.parametrize("fault", [reset, kill])
def test_a_resampled_webdataset_goes_on_and_keeps_its_length(fault, tmp_path):
    for shard in range(3):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for number in range(10 * shard, 10 * shard + 10):
                member = tarfile.TarInfo(f"{number}.txt")
                member.size = 1
                archive.addfile(member, io.BytesIO(b"x"))
    faults, calls = Faults(tmp_path, {25: fault}), itertools.count()
    dataset = webdataset.WebDataset(f"{tmp_path}/{{0..2}}.tar", resampled=True, shardshuffle=False).shuffle(5)
    dataset = dataset.map(lambda sample: faults(next(calls)) or {"key": int(sample["__key__"])}).with_epoch(40)
    assert len(list(DataLoader(dataset, 4, num_workers=1, stream_recovery="restart"))) == 10
    assert faults.struck()


class Cursor(data.IterableDataset):
    """It rewinds itself as it ends, and only its state tells which epoch is next."""

    def __init__(self, faults=NO_FAULTS):
        self.faults, self.state = faults, {"next": 0, "epoch": "I"}

    def __iter__(self):
        while self.state["next"] < 10:
            self.faults(sample := 10 * len(self.state["epoch"]) - 10 + self.state["next"])
            self.state["next"] += 1
            yield sample
        self.state = {"next": 0, "epoch": self.state["epoch"] + "I"}

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


def hugging_face(faults=NO_FAULTS):
    """Between epochs, its state is the end of the last one."""
    calls, rows = itertools.count(), datasets.Dataset.from_dict({"id": range(10)}).to_iterable_dataset(2)
    return rows.map(lambda row: faults(next(calls)) or row)


def epochs_of(loader, count):
    return [plain(list(loader)) for _ in range(count)]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Cursor, hugging_face])
def test_approximate_keeps_an_epoch_whose_first_batch_fails(kind, workers, tmp_path):
    faults, args = Faults(tmp_path, {11: reset}), {"num_workers": workers, "persistent_workers": workers > 0}
    loader = DataLoader(kind(faults), 4, stream_recovery="approximate", **args)
    assert epochs_of(loader, 3) == epochs_of(data.DataLoader(kind(), 4, **args), 3)
    assert faults.struck()


@pytest.mark.slow
@pytest.mark.parametrize("saved_under", ["exact", "approximate"])
@pytest.mark.parametrize(("epochs", "steps"), [(0, 3), (1, None), (1, 0)], ids=["last batch", "end", "start"])
@pytest.mark.parametrize("kind", [Cursor, hugging_face])
def test_approximate_resumes_where_two_epochs_meet(kind, epochs, steps, saved_under):
    first = StatefulDataLoader(kind(), 4, stream_recovery=saved_under)
    seen = epochs_of(first, epochs)
    begun = [] if steps is None else plain(list(itertools.islice(first, steps)))
    second = StatefulDataLoader(kind(), 4, stream_recovery="approximate")
    second.load_state_dict(first.state_dict())
    seen += [begun + plain(list(second)), *epochs_of(second, 2 - epochs)]
    assert seen == epochs_of(data.DataLoader(kind(), 4), 3)
