"""Download caches that C code writes, and a reset in mid-body."""

import contextlib
import os
import sqlite3
import uuid

import cv2
import h5py
import netCDF4
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from torch.utils import data

from resilient_loader import DataLoader
from resilient_loader.errors import ResourceError


def write_hdf5(path, parts):
    with h5py.File(path, "w") as file:
        rows = file.create_dataset("x", (4,), "i4")
        for at, part in enumerate(parts):
            rows[at] = part


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["x"][:].tolist()


def write_wav(path, parts):
    with soundfile.SoundFile(path, "w", 8000, 1, format="WAV") as file:
        for part in parts:
            file.write(np.int16([part]))


def write_netcdf(path, parts):
    file = netCDF4.Dataset(path, "w")
    try:
        rows = file.createVariable("x", "i4", (file.createDimension("row"),))
        for at, part in enumerate(parts):
            rows[at] = part
    finally:
        file.close()


def read_netcdf(path):
    with netCDF4.Dataset(path) as file:
        return file["x"][:].tolist()


def write_sqlite(path, parts):
    connection = sqlite3.connect(path)
    connection.execute("create table t (x)")
    connection.executemany("insert into t values (?)", ((part,) for part in parts))
    connection.commit()
    connection.close()


def read_sqlite(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return [x for (x,) in connection.execute("select x from t")]


def write_parquet(path, parts):
    with pq.ParquetWriter(path, pa.schema({"x": pa.int64()})) as writer:
        for part in parts:
            writer.write_table(pa.table({"x": [part]}))


def write_video(path, parts):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 1, (16, 16))
    for part in parts:
        writer.write(np.full((16, 16, 3), part, np.uint8))
    writer.release()


FORMATS = {
    "h5": (write_hdf5, read_hdf5),
    "wav": (write_wav, lambda path: soundfile.read(path, dtype="int16")[0].tolist()),
    "nc": (write_netcdf, read_netcdf),
    "db": (write_sqlite, read_sqlite),
    "parquet": (write_parquet, lambda path: pq.ParquetFile(path).read(use_threads=False)["x"].to_pylist()),
    "avi": (write_video, lambda path: cv2.VideoCapture(str(path)).get(cv2.CAP_PROP_FRAME_COUNT)),
}


class Cached:
    def __init__(self, folder, suffix, fails_at=None):
        folder.mkdir(exist_ok=True)
        self.folder, self.suffix, self.fails_at = folder, suffix, fails_at
        self.write, self.read = FORMATS[suffix]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        path = self.folder / f"{index}.{self.suffix}"
        if not path.exists():
            self.fill(path, index)
        return self.read(path)

    def fill(self, path, index):
        self.write(path, self.body(index))

    def body(self, index):
        yield from (index, 1)
        self.strike(index)
        yield from (2, 3)

    def strike(self, index):
        if index == self.fails_at and not (self.folder / "struck").exists():
            (self.folder / "struck").touch()
            raise ConnectionResetError


class ReturnsEarly(Cached):
    def __getitem__(self, index):
        path = os.path.join(self.folder, f"{index}.{self.suffix}")
        is_cached = os.path.exists(path)
        if is_cached:
            return self.read(path)
        self.fill(path, index)
        return self.read(path)


class TriesToRead(Cached):
    def __getitem__(self, index):
        path = self.folder / f"{index}.{self.suffix}"
        try:
            return self.read(path)
        except OSError:
            self.fill(path, index)
        return self.read(path)


class Renames(Cached):
    def fill(self, path, index):
        part = path.with_stem(uuid.uuid4().hex)
        self.write(part, self.body(index))
        part.rename(path)


class FailsOnceItIsWhole(Cached):
    """Nothing shows that it is."""

    def fill(self, path, index):
        self.write(path, [index, 1, 2, 3])
        self.strike(index)


class IsOvertakenByAnotherWorker(Cached):
    def fill(self, path, index):
        with contextlib.nullcontext(f"{path}.lock"):
            self.write(path.with_stem("other"), [index, 1, 2, 3])
            path.with_stem("other").rename(path)
            self.strike(index)


class CleansUp(Cached):
    def fill(self, path, index):
        try:
            self.write(path, self.body(index))
        except OSError:
            path.unlink()
            raise


@pytest.mark.parametrize(
    ("dataset", "suffix", "workers"),
    [
        *((Cached, suffix, 0) for suffix in FORMATS),
        (Cached, "h5", 2),
        (ReturnsEarly, "h5", 0),
        (TriesToRead, "h5", 0),
        (FailsOnceItIsWhole, "h5", 0),
    ],
)
def test_half_a_file_is_named_and_not_served(dataset, suffix, workers, tmp_path):
    loader = DataLoader(dataset(tmp_path, suffix, fails_at=2), batch_size=None, num_workers=workers, backoff=0)
    with pytest.raises(ResourceError, match=rf"2\.{suffix} was being written .* Delete it"):
        list(loader)


@pytest.mark.parametrize("suffix", ["h5", "db"])
@pytest.mark.parametrize("dataset", [Renames, IsOvertakenByAnotherWorker, CleansUp])
def test_a_cache_with_only_whole_files_gives_torchs_samples(dataset, suffix, tmp_path):
    expected = list(data.DataLoader(dataset(tmp_path / "control", suffix), batch_size=None))
    assert list(DataLoader(dataset(tmp_path, suffix, fails_at=2), batch_size=None, backoff=0)) == expected
