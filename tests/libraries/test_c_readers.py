"""What may be taken for a half-written file of C code, and what becomes of one when its sample is passed over."""

import os

import fsspec
import h5py
import lmdb
import pytest

from resilient_loader import DataLoader
from resilient_loader.errors import ResourceError
from resilient_loader.testing import FaultProxy
from tests.support.faults import Indexed, reset
from tests.support.store import Store


def by_suffix(path, download):
    if path.endswith(".npy"):
        return None
    with h5py.File(path) as file:
        return int(file["x"][()]) + download()


def as_a_fallback(path, download):
    try:
        with open(path) as text:
            return int(text.read())
    except ValueError:
        with h5py.File(path) as file:
            return int(file["x"][()]) + download()


@pytest.mark.parametrize("read", [by_suffix, as_a_fallback])
def test_a_file_that_was_only_being_read_is_read_again(read, tmp_path):
    path, faults = str(tmp_path / "a.h5"), [ConnectionResetError()]
    with h5py.File(path, "w") as file:
        file["x"] = 7

    def download():
        if faults:
            raise faults.pop()
        return 1

    assert list(DataLoader(Indexed(2, lambda _: read(path, download)), batch_size=None, backoff=0)) == [8, 8]


def test_a_skipped_sample_may_not_leave_half_a_file_for_the_next_epoch(tmp_path):
    def read(index):
        path = tmp_path / f"{index}.h5"
        if not path.exists():
            with h5py.File(path, "w") as file:
                file.create_dataset("x", (), "i4")[()] = 6 // (index - 1)
        return index

    with pytest.raises(ResourceError, match="going on could give wrong data"):
        list(DataLoader(Indexed(4, read), batch_size=4, on_error="skip"))


def test_nor_may_it_if_a_log_hides_the_write_and_the_frames_name_only_the_folder(tmp_path):
    def read(index, folder=tmp_path):
        print(index, file=log, flush=True)
        if not (folder / f"{index}.h5").exists():
            with h5py.File(folder / f"{index}.h5", "w") as file:
                file.create_dataset("x", (), "i4")[()] = 6 // (index - 1)
        return index

    with open(tmp_path / "log", "a") as log, pytest.raises(ResourceError, match="going on could give wrong data"):
        list(DataLoader(Indexed(4, read), batch_size=4, on_error="skip"))


@pytest.mark.parametrize("name", ["{}.h5", "all.h5"])
def test_a_sample_is_skipped_if_its_retries_did_not_take_the_file_for_whole(name, tmp_path):
    def read(index):
        path = tmp_path / name.format(index)
        try:
            with h5py.File(path) as file:
                return int(file[str(index)][()])
        except (OSError, KeyError):
            with h5py.File(path, "a") as file:
                file[str(index)] = reset() if index == 1 else index
            return index

    loader = DataLoader(Indexed(4, read), batch_size=4, on_error="skip", max_attempts=2, backoff=0)
    assert [batch.tolist() for batch in loader] == [[0, 2, 3]]


@pytest.mark.parametrize("subdir", [True, False])
def test_an_lmdb_cache_whose_transaction_was_ended_is_not_served_empty(subdir, tmp_path):
    faults = [ConnectionResetError()]

    def read(index):
        path = str(tmp_path / f"{index}.mdb")
        if not os.path.exists(path):
            with lmdb.open(path, subdir=subdir) as database, database.begin(write=True) as transaction:
                if faults:
                    raise faults.pop()
                transaction.put(b"x", b"whole")
        with lmdb.open(path, subdir=subdir, readonly=True) as database, database.begin() as transaction:
            return transaction.get(b"x")

    with pytest.raises(ResourceError, match=r"0\.mdb(/data\.mdb)? was being written"):
        list(DataLoader(Indexed(2, read), batch_size=None, backoff=0))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_half_a_file_from_fsspecs_own_thread_is_not_served(cache, workers, tmp_path):
    """A hook turns the mending off."""
    with Store({"0": bytes(200_000)}) as store, FaultProxy(store.port) as proxy:

        def read(index):
            files = fsspec.filesystem(cache, target_protocol="http", cache_storage=str(tmp_path))
            with files.open(f"http://127.0.0.1:{proxy.port}/{store.bucket}/{index}") as file:
                return len(file.read())

        proxy.fail_next("cut", at="body", times=2)  # The first request asks for the size.
        with pytest.raises(ResourceError, match="was being written"):
            print(list(DataLoader(Indexed(1, read), batch_size=None, num_workers=workers, reinit_fn=len)))
