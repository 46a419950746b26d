"""Without workers, a loader may be read on one thread while the training loop draws on another."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils.data import IterableDataset

from resilient_loader import DataLoader, StatefulDataLoader, per_worker, random_state
from tests.support.faults import Indexed


class Bulk(Indexed):
    def __getitems__(self, indices):
        return indices


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(8))


def with_client():
    client = per_worker(lambda: list(range(8)))
    return Indexed(8, lambda index: client[index])


DATASETS = {"map": lambda: Indexed(8, int), "bulk": lambda: Bulk(8, int), "client": with_client, "stream": Stream}


@pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("kind", DATASETS)
def test_loops_draws_are_never_undone(kind, cls, monkeypatch):
    """The loop draws at the worst moments: whenever the loader has just read the generators."""
    drawn, save = [], random_state.save

    def save_and_draw():
        state = save()
        drawn.append(random.random())
        return state

    monkeypatch.setattr(random_state, "save", save_and_draw)
    random.seed(0)
    with ThreadPoolExecutor(1) as prefetcher:
        assert len(prefetcher.submit(list, cls(DATASETS[kind](), 2)).result(60)) == 4
    faultless = random.Random(0)
    assert drawn == [faultless.random() for _ in drawn]
