"""A descriptor that is open for update gets its own offset if it is data, and stays shared if it is output."""

import ctypes
import fcntl
import os
import subprocess
import time

import pytest

from resilient_loader import DataLoader
from tests.support.faults import Indexed

LIBC = ctypes.CDLL(None)
ROWS = {"binary": [index.to_bytes(16, "big") for index in range(90)], "text": [b"%15d\n" % row for row in range(90)]}


def fetch_all(count, fetch):
    return list(DataLoader(Indexed(count, fetch), None, num_workers=3, timeout=30))


def read_in_python(fd, index):
    os.lseek(fd, 16 * index, os.SEEK_SET)
    time.sleep(0.001)  # room for another worker to move a shared offset
    return os.read(fd, 16)


def read_in_c(fd, index):
    LIBC.lseek(fd, ctypes.c_long(16 * index), os.SEEK_SET)
    time.sleep(0.001)
    return os.read(fd, 16)


@pytest.fixture
def fd(tmp_path):
    fd = os.open(tmp_path / "file", os.O_RDWR | os.O_CREAT)
    yield fd
    os.close(fd)


@pytest.mark.parametrize(
    ("kind", "whence", "read"),
    [("text", os.SEEK_SET, read_in_c), ("binary", os.SEEK_END, read_in_c), ("text", os.SEEK_END, read_in_python)],
)
@pytest.mark.parametrize("locked", [False, True])
def test_data_that_is_open_for_update_is_read_right(fd, kind, whence, read, locked, caplog):
    os.write(fd, b"".join(ROWS[kind]))
    offset = os.lseek(fd, 0, whence)
    if locked:
        fcntl.flock(fd, fcntl.LOCK_EX)  # as HDF5 does
    assert fetch_all(90, lambda index: read(fd, index)) == ROWS[kind]
    assert os.lseek(fd, 0, os.SEEK_CUR) == offset and not caplog.messages


def test_a_held_file_that_is_read_by_its_descriptor_is_read_right(fd):
    os.write(fd, b"".join(ROWS["text"]))
    with open(fd, "r+b", closefd=False) as file:
        assert fetch_all(90, lambda index: read_in_python(file.fileno(), index)) == ROWS["text"]


def test_a_data_file_on_standard_input_is_read_right(fd, tmp_path):
    os.write(fd, b"".join(ROWS["text"]))
    stdin = os.dup(0)
    try:
        with (tmp_path / "file").open("rb") as file:
            os.dup2(file.fileno(), 0)
        assert fetch_all(90, lambda index: read_in_c(0, index)) == ROWS["text"]
    finally:
        os.dup2(stdin, 0)
        os.close(stdin)


def write_in_c(fd, row):
    return LIBC.write(fd, row, len(row))


@pytest.mark.parametrize(
    ("kind", "written", "write"),
    [
        ("text", 0, write_in_c),
        ("text", 1, write_in_c),
        ("binary", 0, write_in_c),
        ("binary", 1, lambda fd, row: os.write(fd, row)),
        ("text", 80, lambda fd, row: subprocess.run(["cat"], input=row, stdout=fd, check=True).returncode),
    ],
)
def test_output_that_is_open_for_update_keeps_every_record(fd, kind, written, write):
    first, rest, last = ROWS[kind][:written], ROWS[kind][written:-1], ROWS[kind][-1]
    os.write(fd, b"".join(first))
    fetch_all(len(rest), lambda index: write(fd, rest[index]))
    os.write(fd, last)
    assert sorted(os.pread(fd, 16, 16 * index) for index in range(90)) == ROWS[kind]


def test_workers_take_a_lock_file_in_turn_or_from_their_parent(fd):
    def fetch(index):
        fcntl.flock(fd, fcntl.LOCK_EX)
        os.lseek(fd, 0, os.SEEK_SET)
        fcntl.flock(fd, fcntl.LOCK_UN)
        return index

    assert fetch_all(30, fetch) == list(range(30))
    os.write(fd, b"1234")
    fcntl.flock(fd, fcntl.LOCK_EX)
    assert fetch_all(3, lambda index: fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB) or index) == [0, 1, 2]
