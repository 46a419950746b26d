"""Iterators without workers share one watching thread, which runs only while they fetch."""

import os
import threading

import pytest

from resilient_loader import DataLoader
from resilient_loader.iterators import monitor
from tests.support.faults import Indexed, wait_for


@pytest.mark.slow
def test_idle_iterators_keep_no_thread():
    wait_for(lambda: not monitor._watcher._running.locked())
    listed, running = set(threading.enumerate()), set(os.listdir("/proc/self/task"))
    iterators = [iter(DataLoader(range(8), None)) for _ in range(20)]
    assert list(map(next, iterators)) == [0] * 20
    assert set(threading.enumerate()) <= listed
    assert len(set(os.listdir("/proc/self/task")) - running) <= 1
    wait_for(lambda: set(os.listdir("/proc/self/task")) <= running)


@pytest.mark.slow
def test_a_stall_after_a_long_pause_is_logged_and_leaves_no_thread(caplog):
    listed = set(threading.enumerate())
    loader = DataLoader(Indexed(2, lambda i: i and wait_for(lambda: loader.stats.stalls)), None, watchdog_timeout=0.3)
    batches = iter(loader)
    next(batches)
    wait_for(lambda: not monitor._watcher._running.locked())
    next(batches)
    wait_for(lambda: "index 1" in caplog.text and set(threading.enumerate()) <= listed)
