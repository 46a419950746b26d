import gc
import os
import runpy
import sys
import threading
from pathlib import Path

import pytest

from resilient_loader.iterators import single_process
from tests.support.start_methods import use_forkserver

pytest_plugins = ["tests.support.services", "tests.support.store"]

# Whatever the machine's own settings, no client in a test may find real credentials or leave loopback.
for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_SESSION_TOKEN", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
    os.environ.pop(name, None)
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    NO_PROXY="127.0.0.1,localhost",
    no_proxy="127.0.0.1,localhost",
)
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")

if os.environ.get("TEST_START_METHOD") == "forkserver":
    use_forkserver()
elif sys.version_info >= (3, 14):
    folder = Path(__file__).parent / "support" / "fork_by_default"
    runpy.run_path(str(folder / "sitecustomize.py"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


@pytest.fixture(autouse=True)
def no_earlier_iterators():
    """An error that an earlier test caught may keep its iterator alive, with its patches, until a collection."""
    has_threads = any(thread.name.startswith("resilient_loader.") for thread in threading.enumerate())
    if has_threads or any(finalizer._due for finalizer in list(single_process._finalizers)):
        gc.collect()


@pytest.fixture
def no_advice_on_draws(monkeypatch):
    """Each worker of such a dataset draws the same numbers, which the loader would point out."""
    monkeypatch.setattr("resilient_loader.worker.rng_advice._WATCHED_BATCHES", 0)
