"""On the GPUs of `mock_cuda`, where torch's own loader runs too."""

import gc
import json
import os
import threading
from types import SimpleNamespace

import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader, ordered
from resilient_loader.errors import ReplayError
from resilient_loader.resources import pickled_objects
from tests.support import mock_cuda
from tests.support.faults import NO_FAULTS, Faults, Indexed, is_gone, kill, plain, reset, run, share, wait_for

FORKS = {"num_workers": 2, "multiprocessing_context": "fork"}


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    mock_cuda.install(monkeypatch)


class Pinnable:
    def __init__(self, samples):
        self.samples, self.pinned_by = samples, None

    def pin_memory(self):
        if self.samples == [2]:
            raise MemoryError("no room")
        self.pinned_by = os.getpid(), threading.get_ident(), torch.cuda.current_device()
        return self


@pytest.mark.slow
@pytest.mark.parametrize("cls", [data.DataLoader, DataLoader])
@pytest.mark.parametrize("workers", [0, 2])
def test_pinning_uses_the_current_gpu_and_another_thread_when_there_are_workers(cls, workers):
    torch.cuda.set_device(1)
    batches = iter(cls(range(4), num_workers=workers, collate_fn=Pinnable, pin_memory=True))
    pid, thread, device = next(batches).pinned_by
    assert (pid, thread == threading.get_ident(), device) == (os.getpid(), workers == 0, 1)
    next(batches)
    with pytest.raises(MemoryError):
        next(batches)
    assert next(batches).samples == [3]


@pytest.mark.parametrize(("cls", "plan"), [(data.DataLoader, {}), (DataLoader, {5: kill})])
def test_pinning_starts_cuda_only_after_the_fork(cls, plan, tmp_path):
    faults = Faults(tmp_path, plan)
    dataset = Indexed(8, lambda index: faults(index) or torch.cuda.current_device())
    assert list(cls(dataset, collate_fn=list, pin_memory=True, **FORKS)) == [[0]] * 8


@pytest.mark.parametrize("options", [{}, {"concurrency": 2}, FORKS])
def test_the_loader_itself_does_not_start_cuda(options, tmp_path):
    faults = Faults(tmp_path, {1: reset})
    dataset = Indexed(4, lambda index: faults(index) or torch.cuda.is_initialized())
    assert not any(DataLoader(dataset, **options)) and not torch.cuda.is_initialized()


def choose_devices(worker):
    torch.cuda.set_device(1)
    torch.cuda.set_stream(SimpleNamespace(device=torch.device("cuda", 1), name="side"))
    torch.set_default_device("meta")


def devices(index):
    return torch.cuda.current_device(), torch.cuda.current_stream().name, torch.empty(1).device.type


def test_fetch_threads_use_the_devices_that_worker_init_fn_chose():
    loader = DataLoader(Indexed(8, devices), collate_fn=set, worker_init_fn=choose_devices, concurrency=3, **FORKS)
    assert list(loader) == [{(1, "side", "meta")}] * 8


def test_fetch_threads_use_the_scripts_gpu():
    torch.cuda.set_device(1)
    assert list(DataLoader(Indexed(4, devices), collate_fn=set, concurrency=3)) == [{(1, "default", "cpu")}] * 4


def test_a_batch_on_a_gpu_outlives_its_worker():
    dataset = Indexed(2, lambda index: (os.getpid(), torch.full((3,), index).cuda(1)))
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork", max_worker_memory=1)
    batches = iter(loader)
    first = wait_for(lambda: batches._workers and batches._workers[0].pid)
    wait_for(lambda: is_gone(first))
    received = [(tensor.get_device(), tensor.tolist()) for _, tensor in batches]
    assert received == [(1, [0, 0, 0]), (1, [1, 1, 1])]


@pytest.mark.slow
def test_a_datasets_gpu_memory_is_held_until_no_worker_can_need_it():
    pickled = pickled_objects.PickledObjects({"table": torch.arange(4).cuda()}, main_by_value=False)
    for _ in range(3):
        assert pickled_objects.unpack(pickled.payload, [])["table"].tolist() == [0, 1, 2, 3]
        gc.collect()
        assert [*mock_cuda.SharedStorage.references.values()] == [1]
    pickled.close()
    gc.collect()
    assert [*mock_cuda.SharedStorage.references.values()] == [0]


def noise(index, faults):
    torch.cuda.set_device(index % 3 % 2)
    sample = mock_cuda.draw()
    faults(index)
    return sample


def noisy_map(faults):
    return Indexed(24, lambda index: noise(index, faults))


class NoisyStream(data.IterableDataset):
    def __init__(self, faults):
        self.faults = faults

    def __iter__(self):
        return (noise(index, self.faults) for index in share(24))


@pytest.mark.parametrize("fault", [reset, kill])
@pytest.mark.parametrize("make", [noisy_map, NoisyStream])
def test_a_workers_draws_on_the_gpus_survive(make, fault, tmp_path):
    faults = Faults(tmp_path, {0: fault, 13: fault, 16: fault})  # The first strikes in the sample that starts CUDA.
    assert run(DataLoader(make(faults), 2, **FORKS)) == run(data.DataLoader(make(NO_FAULTS), 2, **FORKS))
    assert faults.struck() == 3


@pytest.mark.parametrize("make", [noisy_map, NoisyStream])
def test_a_checkpoint_has_the_workers_draws_on_the_gpus(make):
    loader, resumed = (StatefulDataLoader(make(NO_FAULTS), 2, **FORKS) for _ in range(2))
    batches = iter(loader)
    for _ in range(5):
        next(batches)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert plain(list(resumed)) == plain(list(batches))


def test_starting_cuda_on_a_fetch_thread_is_no_stray_draw(caplog):
    draw = ordered(mock_cuda.draw)
    dataset = Indexed(8, lambda index: torch.cuda.current_device() + draw())
    assert run(DataLoader(dataset, 2, concurrency=3, **FORKS)) == run(data.DataLoader(dataset, 2, **FORKS))
    assert not caplog.messages


def test_a_retry_in_the_main_process_leaves_the_models_draws_alone(tmp_path):
    faults = Faults(tmp_path, {1: lambda: (mock_cuda.draw(), reset())})  # as a training step on another thread would
    list(DataLoader(Indexed(4, lambda index: faults(index) or index)))
    assert torch.cuda.default_generators[0].get_offset() == 4


class OnAGpu(data.IterableDataset):
    def __init__(self, faults=NO_FAULTS, values=lambda: range(12)):
        self.faults, self.values = faults, values

    def __iter__(self):
        return (self.faults(index) or torch.tensor([value]).cuda() for index, value in enumerate(self.values()))


def test_a_streams_checksum_waits_for_no_recent_batch():
    assert len(list(DataLoader(OnAGpu(), None))) == 12
    assert min(mock_cuda.Event.ages) >= 2


def test_a_stream_on_a_gpu_is_still_checked(tmp_path):
    assert plain(list(DataLoader(OnAGpu(Faults(tmp_path, {7: reset})), None))) == [[it] for it in range(12)]
    loader, other = StatefulDataLoader(OnAGpu(), None), StatefulDataLoader(OnAGpu(values=lambda: range(1, 13)), None)
    next(batches := iter(loader)), next(batches)
    other.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    with pytest.raises(ReplayError):
        list(other)
