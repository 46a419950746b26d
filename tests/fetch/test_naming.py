"""Errors, logs and reports name a sample so that it can be found, and never name another."""

import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, random_split

from resilient_loader import DataLoader
from resilient_loader.diagnostics.check import check
from resilient_loader.errors import WorkerError
from resilient_loader.fetch.naming import name_sample, outline
from tests.support.faults import Faults, Indexed, corrupt, notes, reset, segfault, stall

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Files:
    def __init__(self, folder, faults):
        self.paths, self.faults = [folder / f"{index}.txt" for index in range(20)], faults
        for index, path in enumerate(self.paths):
            path.write_text(str(index))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        number = int(self.paths[index].read_text())
        self.faults(number)
        return number


class FilesInBulk(Files):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def split(folder, fault, cls=Files, times=None):
    """A shuffled dataset whose file 7 is bad, the index that it has there, and the name that is due."""
    files = cls(folder, Faults(folder, {7: fault}, times))
    (dataset,) = random_split(files, [20], torch.Generator().manual_seed(1))
    index = dataset.indices.index(7)
    return dataset, index, f"index {index} (index 7 of the {cls.__name__} in dataset.dataset; opened '{folder}/7.txt')"


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("cls", "concurrency"), [(Files, 1), (FilesInBulk, 1), (Files, 4)])
def test_an_error_a_log_line_and_a_report_give_the_inner_index_and_the_file(
    cls, concurrency, workers, tmp_path, caplog
):
    dataset, index, name = split(tmp_path, corrupt, cls)
    loader = DataLoader(dataset, 4, num_workers=workers, concurrency=concurrency)
    with pytest.raises(ValueError) as raised:
        list(loader)
    assert name in notes(raised.value)
    loader.on_error = "skip"
    list(loader)
    assert name in caplog.text and [event.index for event in loader.stats.failures] == [index]
    assert [(failure.index, failure.name) for failure in check(loader).failures] == [(index, name)]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [segfault, stall])
def test_a_crash_and_a_hang_give_them_too(fault, tmp_path, caplog):
    dataset, index, name = split(tmp_path, fault)
    events = []
    loader = DataLoader(dataset, 4, num_workers=1, max_restarts=1, watchdog_timeout=0.3, on_event=events.append)
    with pytest.raises(WorkerError) as raised:
        list(loader)
    assert name in notes(raised.value) and {event.index for event in events} == {index}
    assert name.partition(";")[0] in caplog.text
    assert [failure.name for failure in check(loader).failures] == [name]


def test_a_report_gives_the_file_of_a_sample_with_an_odd_shape(tmp_path):
    files = Files(tmp_path, Faults())
    report = check(DataLoader(Indexed(20, lambda index: torch.ones(2 + (files[index] == 7))), 4))
    assert [failure.name for failure in report.failures] == [f"index 7 (opened '{tmp_path}/7.txt')"]


def test_a_crash_is_named_by_the_subset_that_the_workers_have(tmp_path):
    dataset, _, name = split(tmp_path, segfault)
    loader = DataLoader(dataset, num_workers=1, prefetch_factor=1, max_restarts=0)
    iterator = iter(loader)
    dataset.indices.reverse()
    with pytest.raises(WorkerError) as raised:
        list(iterator)
    assert name.partition(";")[0] in str(raised.value)


@pytest.mark.parametrize("table", [list, np.array, torch.tensor])
def test_every_index_of_nested_wrappers_leads_to_its_sample(table):
    first, second = list(range(100, 105)), tuple(range(200, 208))
    dataset = Subset(ConcatDataset([first, [], Subset(second, table([7, 2, 4]))]), table([6, 0, -1, 5, 4]))
    for index in range(-5, 5):
        number = dataset[index]
        place = (
            "list in dataset.dataset.datasets[0]" if number < 200 else "tuple in dataset.dataset.datasets[2].dataset"
        )
        assert name_sample(index, dataset) == f"index {index} (index {number % 100} of the {place})"
        assert name_sample(index, outline(dataset)) == name_sample(index, dataset)
    assert [name_sample(index, dataset) for index in (5, "a", [0, 1])] == ["index 5", "index 'a'", "index [0, 1]"]


class Reversed(ConcatDataset):
    def __getitem__(self, index):
        return super().__getitem__(len(self) - 1 - index)


class Shifted(Subset):
    def __getitems__(self, indices):
        return super().__getitems__([index - 1 for index in indices])


def test_a_wrapper_that_reads_in_its_own_way_is_not_seen_through():
    assert name_sample(1, Reversed([range(3), range(3)])) == name_sample(1, Shifted(range(9), [4, 5])) == "index 1"
    assert name_sample(0, Subset(Reversed([range(9)]), [4])) == "index 0 (index 4 of the Reversed in dataset.dataset)"


@pytest.mark.parametrize("workers", [0, 1])
def test_no_file_is_named_that_is_not_the_samples_own(workers, tmp_path, monkeypatch):
    other = tmp_path / "other.txt"
    other.write_text("other")
    (tmp_path / "plugin.py").write_text(f"open({str(other)!r}).close()")
    monkeypatch.syspath_prepend(tmp_path)
    faults = Faults(tmp_path, {1: reset})

    def fetch(index):
        if index == 0:
            return other.read_text()
        __import__("plugin")
        (tmp_path / "log.txt").write_text("reading")
        reader = threading.Thread(target=other.read_text)
        reader.start()
        reader.join()
        faults(index)
        raise ValueError

    with pytest.raises(ValueError) as raised:
        list(DataLoader(Indexed(2, fetch), 2, num_workers=workers, reinit_fn=lambda _: other.read_text()))
    sys.modules.pop("plugin", None)
    assert raised.value.__notes__ == ["Raised for index 1."]
