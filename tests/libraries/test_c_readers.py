"""What may be taken for a half-written file of C code, and what becomes of one when its sample is passed over."""

import h5py
import pytest

from resilient_loader import DataLoader
from resilient_loader.errors import ResourceError
from tests.support.faults import Indexed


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

    with pytest.raises(ResourceError, match=r"1\.h5 was being written"):
        list(DataLoader(Indexed(4, read), batch_size=4, on_error="skip"))
