"""`install()` protects loaders that the user's code does not build."""

import functools
import threading

import pytest
import torchdata.stateful_dataloader
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

import resilient_loader
from resilient_loader import install, total_stats, uninstall
from resilient_loader.reporting import Reporter
from tests.support.faults import Augmented, AugmentedStream, Faults, corrupt, kill, reset, run, run_script


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    monkeypatch.setattr("resilient_loader.integrations.patching._reporter", Reporter())
    uninstall()
    yield
    uninstall()


@pytest.mark.parametrize("dataset", [Augmented, AugmentedStream])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_stock_loader_gives_its_faultless_batches_through_faults(tmp_path, dataset, options):
    options = {"batch_size": 4, "shuffle": dataset is Augmented, **options}
    expected = run(DataLoader(dataset(), **options), epochs=2)
    plan = {7: reset, 30: kill} if "num_workers" in options else {7: reset}
    built_before = DataLoader(dataset(Faults(tmp_path, plan)), **options)
    events, before = [], total_stats()
    install(on_event=events.append)
    assert run(built_before, epochs=2) == expected
    assert len(events) == len(plan)
    assert total_stats().retries == before.retries + 1


def test_second_install_replaces_the_first_and_our_loaders_keep_their_own_options(tmp_path):
    faults = Faults(tmp_path, {7: corrupt})
    install(retry_on=ValueError)
    assert run(DataLoader(Augmented(faults))) == run(DataLoader(Augmented()))
    faults.rearm()
    with pytest.raises(ValueError, match="corrupt"):
        run(resilient_loader.DataLoader(Augmented(faults)))
    faults.rearm()
    install()
    with pytest.raises(ValueError, match="corrupt"):
        run(DataLoader(Augmented(faults)))


def test_uninstall_restores_torchs_class_and_leaves_running_iterators_protected(tmp_path):
    stock, faults = dict(vars(DataLoader)), Faults(tmp_path, {7: reset}, times=1)
    install()
    install()
    assert vars(DataLoader).keys() == stock.keys()  # no state_dict, above all: Lightning would call it
    running = iter(DataLoader(Augmented(faults)))
    uninstall()
    assert dict(vars(DataLoader)) == stock
    assert len(list(running)) == 60
    faults.rearm()
    with pytest.raises(ConnectionResetError):
        list(DataLoader(Augmented(faults)))


def test_uninstall_keeps_a_wrapper_that_another_library_added_later(tmp_path, monkeypatch):
    install()
    ours, calls = DataLoader._get_iterator, []
    with monkeypatch.context() as patch:
        patch.setattr(DataLoader, "_get_iterator", functools.wraps(ours)(lambda self: calls.append(1) or ours(self)))
        uninstall()
        with pytest.raises(ConnectionResetError):
            list(DataLoader(Augmented(Faults(tmp_path, {7: reset}))))
    assert calls == [1]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("reinit_fn", print, TypeError),
        ("on_error", "ignore", ValueError),
        ("hedge", True, ValueError),
        ("num_workers", 2, TypeError),
        ("max_attempts", 0, ValueError),
    ],
)
def test_unsuitable_keyword_is_named_and_nothing_is_installed(name, value, error):
    stock = dict(vars(DataLoader))
    with pytest.raises(error, match=name):
        install(**{name: value})
    assert dict(vars(DataLoader)) == stock


class Meeting:
    """A sample comes only while three others are being read. Sample 9 is corrupt."""

    barrier = threading.Barrier(4)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 9:
            raise ValueError("corrupt")
        if 4 <= index < 8:
            self.barrier.wait(20)
        return index


class Seeks:
    def __init__(self, path):
        path.write_bytes(bytes(range(8)))
        self.file = path.open("rb")

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.file.seek(index)
        return self.file.read(1)[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_on_error_and_concurrency_reach_the_loaders_that_they_suit(tmp_path, caplog, workers):
    streamed = run(DataLoader(AugmentedStream(), 4, num_workers=workers))
    install(on_error="skip", concurrency=4, hedge=True)
    met = [batch.tolist() for batch in DataLoader(Meeting(), 4, num_workers=workers)]
    assert met == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 10, 11]]
    assert run(DataLoader(AugmentedStream(), 4, num_workers=workers)) == streamed
    seeks = Seeks(tmp_path / "bytes")
    with seeks.file:
        assert [batch.tolist() for batch in DataLoader(seeks, 8, num_workers=workers)] == [list(range(8))]
    assert "the loader of a Seeks runs without install()'s threads" in caplog.text
    assert "dataset.file" in caplog.text


class OwnConstructor(DataLoader):
    def __init__(self, dataset):
        super().__init__(dataset, collate_fn=list)


class WrapsIterator(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class WrapsFactory(DataLoader):
    def _get_iterator(self):
        return super()._get_iterator()


class KeepsIterator(DataLoader):
    def __init__(self, dataset):
        super().__init__(dataset)
        self.iterator = super().__iter__()

    def __iter__(self):
        return self.iterator


class OwnIter(DataLoader):
    def __iter__(self):
        return _SingleProcessDataLoaderIter(self)


class OwnFactory(DataLoader):
    def _get_iterator(self):
        return _SingleProcessDataLoaderIter(self)


@pytest.mark.parametrize(
    "cls", [OwnConstructor, WrapsIterator, WrapsFactory, KeepsIterator, resilient_loader.StatefulDataLoader]
)
def test_subclass_on_torchs_iterator_is_protected_without_a_word(tmp_path, caplog, cls):
    install()
    assert len(list(cls(Augmented(Faults(tmp_path, {7: reset}))))) == 60
    assert "not protected" not in caplog.text


@pytest.mark.parametrize("cls", [OwnIter, OwnFactory, torchdata.stateful_dataloader.StatefulDataLoader])
def test_subclass_with_its_own_iterator_is_left_alone_and_named_once(tmp_path, caplog, cls):
    expected = run(cls(Augmented()))
    install()
    assert run(cls(Augmented())) == expected
    with pytest.raises(ConnectionResetError):
        run(cls(Augmented(Faults(tmp_path, {7: reset}))))
    (record,) = caplog.records
    assert f"{cls.__name__} has an iterator of its own" in record.message


CHILDREN = """
    import sys
    import torch
    from torch.utils.data import DataLoader
    from tests.support.faults import Augmented, Faults, corrupt

    def train(rank):
        print(len(list(DataLoader(Augmented(Faults(".", {7: corrupt}))))))

    if __name__ == "__main__":
        stock = dict(vars(DataLoader)), dict(vars(torch.utils.data.dataloader._BaseDataLoaderIter))
        import resilient_loader
        assert stock == (dict(vars(DataLoader)), dict(vars(torch.utils.data.dataloader._BaseDataLoaderIter)))
        resilient_loader.install(retry_on=ValueError, on_event=lambda event: None)
        torch.multiprocessing.spawn(train)
"""


@pytest.mark.slow
def test_import_patches_nothing_and_spawned_child_inherits_what_can_be_sent(tmp_path):
    output, errors = run_script(tmp_path, CHILDREN)
    assert output == "60\n"
    assert errors.count("could not be sent") == errors.count("install()'s on_event could not be sent") == 1
