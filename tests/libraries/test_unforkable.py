"""Real libraries that the main process has used, and that then hang or abort in a fork. The loader has its defaults."""

import pytest

from tests.support.faults import run_script

SCRIPT = """
import logging, os, resource, sys
os.environ.update(NUMBA_NUM_THREADS="2", POLARS_MAX_THREADS="2", JAX_PLATFORMS="cpu", OMP_NUM_THREADS="2")
import numpy as np, torch
from resilient_loader import DataLoader

logging.basicConfig()
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
{library}

class Samples:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return read(self, index)

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (read(self, index) for index in range(8))

dataset = Stream() if sys.argv[1] == "stream" else Samples()
prepare(dataset)
expected = list(torch.utils.data.DataLoader(dataset, None))
loader = DataLoader(dataset, None, num_workers=1)
try:
    assert list(loader) == expected
except RuntimeError as error:
    print(str(error).splitlines()[0])
else:
    restarts = loader.stats.restarts
    assert list(loader) == expected and loader.stats.restarts == restarts
"""

NUMBA = """
import numba
numba.config.THREADING_LAYER = {layer!r}

@numba.njit(parallel=True)
def total(values):
    result = 0
    for position in numba.prange(len(values)):
        result += values[position]
    return result

def read(dataset, index):
    return int(total(np.arange(1000) + index))
"""

JAX = """
import jax.numpy as jnp

def read(dataset, index):
    return float((jnp.ones((300, 300)) @ jnp.full((300, 300), index % 2)).sum()) + index
"""

POLARS = """
import polars as pl

def read(dataset, index):
    table = pl.DataFrame({"key": np.arange(1000) % 7, "value": np.arange(1000) + index})
    return table.lazy().group_by("key").agg(pl.sum("value")).sort("key").collect()["value"][0]
"""

TENSORSTORE = """
import tensorstore

def prepare(dataset):
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": os.path.abspath("array")}}
    dataset.array = tensorstore.open(spec, create=True, dtype=tensorstore.int64, shape=[8]).result()
    dataset.array.write(np.arange(8) * 3).result()

def read(dataset, index):
    return int(dataset.array[index].read().result())
"""

TORCH_OPENMP = """
def read(dataset, index):
    torch.set_num_threads(2)
    return int((torch.ones(1 << 20, dtype=torch.int64) * index).sum())
"""

VIDEO = """
import cv2

def prepare(dataset):
    writer = cv2.VideoWriter("video.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 10, (320, 240))
    for frame in range(40):
        writer.write(np.full((240, 320, 3), 6 * frame, np.uint8))
    writer.release()
    dataset.video = cv2.VideoCapture("video.mp4", cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 4])

def read(dataset, index):
    dataset.video.set(cv2.CAP_PROP_POS_FRAMES, 4 * index)
    return int(dataset.video.read()[1].sum())
"""

OPENCV_POOL = """
import cv2
cv2.setNumThreads(2)

def read(dataset, index):
    return int(cv2.GaussianBlur(np.full((1000, 1000, 3), index, np.uint8), (9, 9), 0).sum())
"""


def run_with(library, folder, kind="map"):
    source = SCRIPT.format(library=f"def prepare(dataset): pass\n{library}")
    return run_script(folder, source, kind)


@pytest.mark.parametrize(
    ("library", "kind"),
    [
        pytest.param(NUMBA.format(layer="omp"), "map", id="numba with OpenMP"),
        pytest.param(JAX, "map", id="jax"),
        pytest.param(POLARS, "stream", id="polars"),
        pytest.param(TENSORSTORE, "map", id="tensorstore"),
        pytest.param(TORCH_OPENMP, "map", id="torch's OpenMP"),
    ],
)
def test_a_library_that_cannot_be_forked_is_cured_for_later_epochs_too(library, kind, tmp_path):
    output, errors = run_with(library, tmp_path, kind)
    assert output == "" and "starts in a fresh interpreter" in errors, errors
    assert "is deadlocked" in errors or "SIGABRT" in errors  # Any other stall would have cost a minute.
    assert "nothing gives a sample to compare" not in errors


@pytest.mark.parametrize("library", [NUMBA.format(layer="workqueue"), OPENCV_POOL], ids=["numba's own pool", "OpenCV"])
def test_a_library_that_survives_a_fork_is_left_alone(library, tmp_path):
    assert run_with(library, tmp_path) == ("", "")


def test_a_video_reader_is_named_in_the_errors_first_line(tmp_path):
    first_line, errors = run_with(VIDEO, tmp_path)
    assert "dataset.video" in first_line and "per_worker" in first_line, errors
