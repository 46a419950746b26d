"""A store that the main process has opened through an asynchronous file system works in forks."""

import numpy as np
import pytest

from resilient_loader import DataLoader
from tests.support.faults import Indexed
from tests.support.file_server import FileServer

zarr = pytest.importorskip("zarr")


def test_an_array_that_was_opened_through_s3fs(tmp_path, caplog):
    zarr.create_array(tmp_path, data=np.arange(1, 9), chunks=(1,), zarr_format=2)
    with FileServer({path.name: path.read_bytes() for path in tmp_path.iterdir()}) as server:
        options = {"endpoint_url": server.url, "anon": True}
        array = zarr.open_array("s3://bucket/a", mode="r", zarr_format=2, storage_options=options)
        loader = DataLoader(Indexed(8, lambda index: int(array[index])), None, num_workers=2, timeout=30)
        assert list(loader) == list(range(1, 9))
    assert loader.stats.retries == 0
