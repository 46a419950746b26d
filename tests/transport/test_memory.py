"""How much memory the workers and their buffers hold, while they run and while they are idle."""

import os
import time

import psutil
import pytest
import torch

from resilient_loader import DataLoader
from resilient_loader.supervision import supervisor
from resilient_loader.transport import batches as transport
from resilient_loader.transport.buffers import BufferMap, BufferPool
from tests.support.faults import Indexed, wait_for

MB = 1 << 20


def filled(index):
    return torch.full((MB,), index, dtype=torch.uint8)


def buffers_of(pid):
    """The resident bytes of each buffer. The smaller files of that name are status pages."""
    regions = psutil.Process(pid).memory_maps(grouped=False)
    return [region.rss for region in regions if "memfd:resilient_loader" in region.path and region.size >= 4 * MB]


def persistent(length=64, batch_size=8, **args):
    return DataLoader(Indexed(length, filled), batch_size=batch_size, num_workers=1, persistent_workers=True, **args)


def firsts(batches):
    return [batch[0, 0].item() for batch in batches]


@pytest.mark.parametrize("concurrency", [1, 2])
def test_an_idle_worker_gives_up_its_buffers_and_serves_the_next_epoch(concurrency):
    loader, before = persistent(concurrency=concurrency), len(buffers_of(os.getpid()))
    for _ in range(2):
        batches = iter(loader)
        assert firsts(batches) == list(range(0, 64, 8))
        for pid in os.getpid(), batches._workers[0].pid:
            wait_for(lambda pid=pid: len(buffers_of(pid)) <= before)


def test_an_idle_worker_gives_up_the_heap_that_its_samples_had():
    batches = iter(persistent(256, 128, collate_fn=len))
    assert list(batches) == [128, 128]
    wait_for(lambda: psutil.Process(batches._workers[0].pid).memory_full_info().uss < 64 * MB)


def test_batches_that_are_kept_past_an_idle_time_stay_right_and_are_unmapped_when_dropped():
    loader, before = persistent(), len(buffers_of(os.getpid()))
    kept = list(batches := iter(loader))
    wait_for(lambda: len(buffers_of(batches._workers[0].pid)) <= before)
    for batch in loader:
        batch.zero_()
    assert [batch[:, -1].tolist() for batch in kept] == torch.arange(64).view(8, 8).tolist()
    del kept, batch
    wait_for(lambda: len(buffers_of(os.getpid())) <= before)


@pytest.mark.slow
def test_a_loop_that_pauses_in_mid_epoch_keeps_only_its_prefetched_batches():
    before, batches = len(buffers_of(os.getpid())), iter(persistent())
    assert firsts([next(batches) for _ in range(4)]) == [0, 8, 16, 24]
    wait_for(lambda: len(buffers_of(batches._workers[0].pid)) <= before)
    assert len(buffers_of(os.getpid())) <= before + 2
    assert firsts(batches) == [32, 40, 48, 56]


def test_a_buffer_that_is_given_up_is_freed_in_the_forks_that_have_it_mapped(monkeypatch):
    monkeypatch.setattr(supervisor.Supervisor, "end_epoch", lambda self: None)
    monkeypatch.setattr(supervisor, "_IDLE_SECONDS", 3600)
    batches = iter(persistent(16))
    addresses = [batch.data_ptr() for batch in batches]
    running = batches._pool._supervisor
    running.return_buffers()
    wait_for(lambda: not running.slots[0].worker.buffers.has_released_much)
    other = iter(DataLoader(range(1), num_workers=1))
    monkeypatch.undo()
    running.end_epoch()
    with open(f"/proc/{other._workers[0].pid}/mem", "rb", buffering=0) as memory:
        wait_for(lambda: os.pread(memory.fileno(), 1, addresses[1]) == b"\0")


def test_a_buffer_is_retired_only_if_it_was_in_use_at_a_fork():
    """Nothing frees a retired one while the fork lives, which may be another loader's persistent worker."""
    buffer_map = BufferMap()
    pool = BufferPool(lambda buffer, fd: buffer_map.add(buffer, os.dup(fd)))
    payload = transport.export_buffers(transport.pickle_batch([torch.ones(MB), torch.ones(MB)], pool), pool)
    dropped, kept = (buffer_map.storage_for(*entry) for entry in payload.buffers)
    del dropped
    list(DataLoader(range(1), num_workers=1))
    del kept
    assert buffer_map.take_released() == ([0], [1])


def test_a_buffer_that_is_released_during_a_task_serves_that_task(tmp_path):
    def sample(index):
        if index >= 16 and index % 8 == 0:  # The loop has dropped the batch before the last.
            wait_for((tmp_path / str(index // 8 - 2)).exists)
        return filled(index)

    batches, addresses = iter(DataLoader(Indexed(96, sample), batch_size=8, num_workers=1)), set()
    running = batches._pool._supervisor
    for number, batch in enumerate(batches):
        addresses.add(batch.data_ptr())
        running.return_buffers()
        wait_for(lambda: not running._inbox and not running._awake.locked())
        (tmp_path / str(number - 1)).touch()
    assert len(addresses) == 2


@pytest.mark.slow
def test_a_worker_that_is_ahead_of_the_loop_keeps_no_heap_between_batches(monkeypatch):
    monkeypatch.setattr(supervisor, "_IDLE_SECONDS", 3600)
    batches = iter(
        DataLoader(Indexed(10**6, lambda index: filled(index % 256)), batch_size=96, num_workers=1, collate_fn=len)
    )
    worker = psutil.Process(batches._workers[0].pid)

    def is_small_after_a_slow_step():
        next(batches)
        time.sleep(0.5)
        return worker.memory_full_info().uss < 64 * MB

    wait_for(is_small_after_a_slow_step)


@pytest.mark.slow
def test_buffers_that_were_needed_only_for_a_while_are_dropped():
    buffer_map = BufferMap()
    pool, before = BufferPool(lambda buffer, fd: buffer_map.add(buffer, os.dup(fd))), len(buffers_of(os.getpid()))

    def send():
        if release := buffer_map.take_released():
            pool.release(release)
        payload = transport.export_buffers(transport.pickle_batch(torch.ones(2 * MB), pool), pool)
        buffer_map.drop(pool.trim(8 * MB))
        return buffer_map.storage_for(*payload.buffers[0])

    assert len([send() for _ in range(3)]) == 3
    for _ in range(3):
        time.sleep(0.3)
        send()
    assert len(buffers_of(os.getpid())) <= before + 2  # one buffer, mapped by both sides
