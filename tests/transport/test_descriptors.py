"""Descriptors reach the main process within the kernel's limits, outlive their worker, and do not leak."""

import errno
import os
import resource
import signal
import tempfile
import time
from multiprocessing import reduction

import numpy as np
import psutil
import pytest

from resilient_loader import DataLoader
from resilient_loader.transport.buffers import MIN_SHARED_BYTES, BufferPool
from tests.support.faults import Indexed, wait_for
from tests.support.unprivileged import run_unprivileged


def open_descriptors():
    return psutil.Process().num_fds()


@pytest.mark.slow
@pytest.mark.parametrize("kills", [False, True])
def test_a_user_gets_batches_of_more_arrays_than_may_be_in_flight(kills):
    def body():
        dataset = Indexed(3000, lambda index: np.full(MIN_SHARED_BYTES // 2, index, np.int16))
        batches, seen = iter(DataLoader(dataset, 250, num_workers=4, collate_fn=list)), []
        for batch in batches:
            if kills and not seen:
                os.kill(batches._workers[1].pid, signal.SIGKILL)
            seen += [array[-1] for array in batch]
            end = time.monotonic() + 0.05
            while time.monotonic() < end:  # a training step that holds the GIL, so that descriptors queue up
                pass
        assert seen == list(range(3000))

    run_unprivileged(body, max_open_files=128)


def test_a_buffer_that_cannot_be_sent_is_replaced_by_private_memory():
    def refuse(message, fd):
        raise OSError(errno.ETOOMANYREFS, "Too many references")

    before = open_descriptors()
    assert BufferPool(refuse).allocate(MIN_SHARED_BYTES).nbytes() == MIN_SHARED_BYTES
    assert open_descriptors() == before


def test_a_buffer_that_cannot_be_made_leaks_no_descriptor():
    def body():
        before = open_descriptors()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
        BufferPool(print).allocate(MIN_SHARED_BYTES)
        assert open_descriptors() == before

    run_unprivileged(body, max_open_files=1024)


class Spilled:
    """A number in a file without a name, which is pickled as its descriptor and arrives as the number."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(bytes([self.number]))
            return read_spilled, (reduction.DupFd(file.fileno()),)


def read_spilled(duplicate):
    with open(duplicate.detach(), "rb") as file:
        return os.pread(file.fileno(), 1, 0)[0]


def test_a_batch_with_descriptors_opens_after_its_worker_is_replaced(tmp_path):
    def fetch(index):
        if index == 6 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return Spilled(index)

    loader = DataLoader(Indexed(12, fetch), 3, num_workers=1, prefetch_factor=3, collate_fn=list)
    batches = iter(loader)
    wait_for(lambda: loader.stats.restarts)
    assert [number for batch in batches for number in batch] == list(range(12))


def test_batches_that_are_never_opened_leave_no_descriptor():
    def peek():
        next(iter(DataLoader(Indexed(100, Spilled), 5, num_workers=2, collate_fn=list)))

    peek()
    before = open_descriptors()
    peek()
    wait_for(lambda: open_descriptors() <= before)
