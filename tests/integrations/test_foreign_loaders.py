"""A loader whose workers or iterator are another library's either works, or is left to torch with one warning."""

import multiprocessing.context
import queue
import threading

import pytest
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader, install, uninstall
from resilient_loader.reporting import Reporter
from tests.support.faults import run_script


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setattr("resilient_loader.integrations.patching._reporter", Reporter())
    install()
    yield
    uninstall()


class Threads(multiprocessing.context.SpawnContext):
    class Process(threading.Thread):
        pid = property(id)

    class Queue(queue.Queue):
        close = cancel_join_thread = lambda self: None


@pytest.mark.slow
def test_thread_workers_are_left_to_torch_with_one_warning_for_each_loader(tmp_path):
    # torch's worker loop sets signal handlers and seeds for its whole process, so this has a process of its own.
    script = f"""
        import logging, torch, resilient_loader
        from {__name__} import Threads

        logging.basicConfig()
        resilient_loader.install()
        for cls in (torch.utils.data.DataLoader, resilient_loader.DataLoader):
            loader = cls(range(3), None, num_workers=1, multiprocessing_context=Threads())
            print([*loader, *loader])
    """
    output, errors = run_script(tmp_path, script)
    assert output == "[0, 1, 2, 0, 1, 2]\n" * 2
    assert errors.count("is not protected") == errors.count("Threads are not processes") == 2


def test_a_stateful_loader_refuses_thread_workers():
    with pytest.raises(ValueError, match="cannot save their position"):
        iter(StatefulDataLoader(range(3), num_workers=1, multiprocessing_context=Threads()))


class StandIn:
    def __init__(self, loader):
        self.loader = loader

    def __getattr__(self, name):
        return getattr(self.loader, name)


@pytest.mark.parametrize(("workers", "iterator"), [(0, "_SingleProcess"), (1, "_MultiProcessing")])
def test_a_library_that_builds_torchs_iterator_itself_gets_one_warning(workers, iterator, installed, caplog):
    build = getattr(data.dataloader, f"{iterator}DataLoaderIter")
    assert list(data.DataLoader(range(2), None)) == list(DataLoader(range(2), None)) == [0, 1] and not caplog.records
    stand_in = StandIn(data.DataLoader(range(2), None, num_workers=workers))
    assert [*build(stand_in), *build(stand_in)] == [0, 1, 0, 1]
    assert caplog.text.count("StandIn has an iterator of its own") == len(caplog.records) == 1
