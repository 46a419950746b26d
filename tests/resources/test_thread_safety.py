"""`concurrency` judges a dataset alike wherever its code lies."""

import importlib
import sys

import pytest

from resilient_loader import DataLoader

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
