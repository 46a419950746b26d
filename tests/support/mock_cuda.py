"""Two GPUs that exist only as bookkeeping, and keep the rules of torch's source.

- Asking for the current device starts CUDA, and a fork of a process that has started it cannot use it.
- The current device and stream belong to one thread.
- A seed that is given before the start takes effect at the start.
- A pickle of a tensor is a handle to the sender's memory, with one reference, which its reader removes.

A tensor on a GPU is one on the CPU with the attribute `gpu`. Only forks inherit the mock.
"""

import collections
import os
import random
import threading
import weakref
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing import reductions

from tests.support.faults import is_gone


class Generator:
    seed = offset = 0

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        return self.offset

    def manual_seed(self, seed):
        self.seed, self.offset = seed, 0
        return self

    def set_offset(self, offset):
        self.offset = offset


class Event:
    """`ages` has, for each wait, how many events have been recorded since."""

    recorded, ages = 0, []

    def __init__(self):
        self.number = Event.recorded = Event.recorded + 1

    def synchronize(self):
        Event.ages.append(Event.recorded - self.number)


class Cuda:
    """Its public methods take the place of those in `torch.cuda`."""

    def __init__(self):
        self._started_in, self._seed, self._thread = None, 0, threading.local()

    def is_available(self):
        return True

    def is_initialized(self):
        return self._started_in == os.getpid()

    def init(self):
        if self._started_in is None:
            torch.cuda.default_generators = Generator().manual_seed(self._seed), Generator().manual_seed(self._seed)
            self._started_in = os.getpid()
        if not self.is_initialized():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    def manual_seed_all(self, seed):
        self._seed = seed
        for generator in torch.cuda.default_generators:
            generator.manual_seed(seed)

    def current_device(self):
        self.init()
        return getattr(self._thread, "device", 0)

    def set_device(self, device):
        self.init()
        self._thread.device = device.index if isinstance(device, torch.device) else device

    def current_stream(self, device=None):
        default = SimpleNamespace(
            device=torch.device("cuda", self.current_device()), name="default", record_event=Event
        )
        return getattr(self._thread, "stream", default)

    def set_stream(self, stream):
        self._thread.stream = stream


def draw():
    """A random number from the current GPU."""
    device = torch.cuda.current_device()
    generator = torch.cuda.default_generators[device]
    generator.offset += 4
    return random.Random(f"{device} {generator.seed} {generator.offset}").random()


def _to_gpu(tensor, device=None):
    copy, current = tensor.clone(), torch.cuda.current_device()
    copy.gpu = current if device is None else device
    return copy


class SharedStorage:
    """The calls that torch's own `rebuild_cuda_tensor` makes. `references` shows those of this process only."""

    references = collections.Counter()  # noqa: RUF012

    @classmethod
    def _new_shared_cuda(cls, device, handle, size, offset, counter, slot, *event):
        sender, content = handle
        if is_gone(sender):
            raise RuntimeError("CUDA error: invalid resource handle")
        storage = torch.tensor(list(content), dtype=torch.uint8).untyped_storage()
        weakref.finalize(storage, cls._release_ipc_counter, counter, slot)
        return storage

    @classmethod
    def _release_ipc_counter(cls, counter, slot, device=None):
        if (counter, slot) in cls.references:
            cls.references[counter, slot] -= 1


def _reduce_tensor(tensor):
    if not tensor.is_cuda:
        return reductions.reduce_tensor(tensor)
    counter = b"/torch_counters", len(SharedStorage.references)
    SharedStorage.references[counter] = 1
    layout = tensor.size(), tensor.stride(), 0, SharedStorage, tensor.dtype, tensor.gpu
    memory = (os.getpid(), tensor.numpy().tobytes()), tensor.nbytes, 0
    return reductions.rebuild_cuda_tensor, (torch.Tensor, *layout, *memory, False, *counter, b"", False)


def install(patch: pytest.MonkeyPatch):
    cuda = Cuda()
    patch.setattr(Event, "ages", [])
    for name in vars(Cuda):
        if not name.startswith("_"):
            patch.setattr(torch.cuda, name, getattr(cuda, name))
    patch.setattr(torch.cuda, "_lazy_init", cuda.init)
    patch.setattr(torch.cuda, "default_generators", ())
    patch.setattr(torch.accelerator, "is_available", cuda.is_available)
    patch.setattr(torch.accelerator, "current_device_index", cuda.current_device)
    patch.setattr(torch.accelerator, "set_device_index", cuda.set_device)
    patch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: hasattr(tensor, "gpu")))
    patch.setattr(torch.Tensor, "get_device", lambda tensor: getattr(tensor, "gpu", -1))
    patch.setattr(torch.Tensor, "cuda", _to_gpu)
    patch.setattr(SharedStorage, "references", collections.Counter())
    patch.setitem(ForkingPickler._extra_reducers, torch.Tensor, _reduce_tensor)
