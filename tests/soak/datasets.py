"""The datasets, and the traps that a worker springs on itself at an exact moment."""

import collections
import multiprocessing.util
import os
import random
import resource
import signal
import threading
import time

import numpy as np
import torch
import urllib3
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from resilient_loader import ordered
from resilient_loader.transport.channel import Channel, frame
from resilient_loader.transport.messages import TaskResult
from tests.soak.hazards import HAZARDS
from tests.support.faults import share
from tests.support.store import payload

OBJECTS = 256
SHORTAGE = "Too many open files"


class Traps:
    """Each springs once, in whichever process comes first. Its mark is a folder, since that takes no descriptor."""

    def __init__(self, plan=(), folder=None):
        self.plan, self.folder = dict(plan), folder
        self.limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    def spring(self, moment, key):
        fault = self.plan.get((moment, key))
        if fault is None or (get_worker_info() is None and fault != "TimeoutError"):
            return
        try:
            os.mkdir(os.path.join(self.folder, f"{fault} {moment}#{key}"))
        except FileExistsError:
            return
        if fault == "no descriptors":
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, self.limits[1]))
        elif fault == "deadlock":
            threading.Event().wait()
        elif fault == "slow sample":
            time.sleep(0.5)
        elif fault == "TimeoutError":
            raise TimeoutError("timed out")
        else:
            os.kill(os.getpid(), signal.Signals[fault])

    def sprung(self):
        """A shortage of descriptors has struck only if something then failed, so it is not counted here."""
        marks = [name for name in os.listdir(self.folder) if name.startswith(("SIG", "TimeoutError", "deadlock"))]
        return collections.Counter(name.partition("#")[0] for name in marks)

    def end_shortage(self, dataset):
        resource.setrlimit(resource.RLIMIT_NOFILE, self.limits)

    def start_worker(self, worker):
        self.spring("in start-up", worker)
        multiprocessing.util.Finalize(None, self.spring, ("in shutdown", worker), exitpriority=0)
        send = Channel.send

        def send_in_two_parts(channel, message, descriptors=()):
            if not isinstance(message, TaskResult) or ("in mid-send", message.number) not in self.plan:
                return send(channel, message, descriptors)
            data = frame(message)
            cut = random.Random(message.number).choice([1, 8, len(data) // 2, len(data) - 1, len(data)])
            with channel._sending:
                channel.socket.sendall(data[:cut])
                self.spring("in mid-send", message.number)
                channel.socket.sendall(data[cut:])

        Channel.send = send_in_two_parts

    def collate(self, samples):
        batch = default_collate(samples)
        self.spring("in collate", samples[0]["index"])
        return batch


def is_shortage(error):
    return SHORTAGE in str(error)


def draw_from_every_generator(index):
    return torch.tensor([torch.rand(()), random.gauss(0, 1), np.random.randn()])


class OwnGenerators:
    def __init__(self):
        self.generators = random.Random(1), np.random.default_rng(2), torch.Generator().manual_seed(3)
        self.calls = 0

    def __call__(self, index):
        ours, numpys, torchs = self.generators
        own = torch.tensor([ours.gauss(0, 1), numpys.normal(), torch.rand((), generator=torchs)])
        self.calls += 1
        return self.calls + own + draw_from_every_generator(index)


def draw_nothing(index):
    return torch.tensor([float(index)])


def stored_object(index):
    return payload(index % OBJECTS)


class Samples:
    """With a `url`, each sample is downloaded through one pool, which already holds a connection when workers fork."""

    def __init__(self, scenario, traps, url=None, ca_file=None, hazard=None):
        self.length, self.pixels, self.blob = scenario.length, scenario.pixels, scenario.blob
        self.traps, self.url, self.hazard = traps, url, hazard
        self.truth = HAZARDS[scenario.hazard].truth if scenario.hazard else stored_object
        self.counts_epochs = scenario.own_state
        augment = OwnGenerators() if scenario.own_state else draw_from_every_generator
        # Out of order, which worker gets a batch is a matter of timing, and so are its draws.
        self.augment = ordered(augment) if scenario.torch_args["in_order"] else draw_nothing
        if url:
            timeout = urllib3.Timeout(connect=5, read=scenario.read_timeout)
            self.pool = urllib3.PoolManager(retries=False, timeout=timeout, ca_certs=ca_file, maxsize=4)

    def read(self, index):
        os.close(os.open(os.devnull, os.O_RDONLY))  # a sample takes a descriptor, as one read from a file does
        if not self.url:
            return self.hazard.read(index) if self.hazard else self.truth(index)
        response = self.pool.request("GET", f"{self.url}{index % OBJECTS}")
        assert response.status == 200
        return response.data

    def close(self):
        if self.url:
            self.pool.clear()
        if self.hazard:
            self.hazard.close()

    def sample(self, index):
        body = self.read(index)
        draws = self.augment(index)
        self.traps.spring("in a sample", index)
        self.traps.spring("after its draws", index)
        pixels = torch.arange(self.pixels) * draws[0] + index
        return {"index": index, "draws": draws, "pixels": pixels, "body": body * (1 + self.blob // len(body))}


class Map(Samples):
    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index)


class Stream(Samples, IterableDataset):
    epoch = 0

    def __iter__(self):
        self.epoch += self.counts_epochs
        return map(self.sample, [(index + self.epoch) % self.length for index in share(self.length)])


class StatefulStream(Samples, IterableDataset):
    position = resume_at = 0

    def __iter__(self):
        self.position, self.resume_at = self.resume_at, 0
        return self._go_on()

    def _go_on(self):
        for index in share(self.length)[self.position :]:
            sample = self.sample(index)
            self.position += 1
            yield sample

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = self.resume_at = state["position"]


KINDS = {"map": Map, "stream": Stream, "stateful stream": StatefulStream}
