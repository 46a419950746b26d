"""Under `concurrency`, `__getitems__` is given whole batches."""

import pytest
import urllib3
from torch.utils import data

from resilient_loader import DataLoader, ordered
from tests.support.faults import run


class Reversing:
    def __init__(self, load=int):
        self.load = load

    def __len__(self):
        return 64

    def __getitems__(self, indices):
        return [self.load(index) + max(indices) for index in reversed(indices)]


@pytest.mark.parametrize("dataset", [Reversing(), data.Subset(Reversing(), range(8, 56))], ids=["alone", "in a Subset"])
def test_getitems_gets_whole_batches(dataset):
    assert run(DataLoader(dataset, 4, concurrency=4)) == run(data.DataLoader(dataset, 4))


@pytest.mark.parametrize(
    ("concurrency", "in_turn", "warns"), [(32, False, True), (2, True, True), (2, False, False)], ids=str
)
def test_whole_batches_that_keep_the_requests_from_running_together_get_a_warning(
    concurrency, in_turn, warns, store, caplog
):
    url, http, transform = store.url(), urllib3.PoolManager(), ordered(len) if in_turn else len
    dataset = Reversing(lambda index: transform(http.request("GET", f"{url}/data/{index}").data))
    assert len(list(DataLoader(dataset, 16, concurrency=concurrency))) == 4
    assert ["one after another" in record.message for record in caplog.records] == [True] * warns
