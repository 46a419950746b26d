"""A training loop that saves at every moment, and the check that each saved state goes on as the loop did."""

import io
import json
import random
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

from resilient_loader import StatefulDataLoader
from tests.support.faults import plain, seed_all

EPOCHS = 2


class Moment(NamedTuple):
    """`step` is None between epochs, and 0 after `iter()`."""

    epoch: int
    step: int | None


def through_json(state):
    return json.loads(json.dumps(state))


def through_torch_save(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def train(loader, start=0, *, epochs=EPOCHS, draws=True, sets_epoch=True, save=lambda moment, done: None):
    """Each batch with its epoch, and what the training step draws after it."""
    seen = []
    for epoch in range(start, epochs):
        save(Moment(epoch, None), len(seen))
        if sets_epoch and hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        batches = iter(loader)
        save(Moment(epoch, 0), len(seen))
        for step, batch in enumerate(batches, start=1):
            drawn = (torch.rand(()).item(), random.random(), np.random.rand()) if draws else ()
            seen.append((epoch, plain(batch), drawn))
            save(Moment(epoch, step), len(seen))
    return seen


def check_resumes(make, moments=None, *, store=through_json, **loop):
    """`make(cls)` builds the loader afresh. torch's own, unbroken, is the ground truth."""
    seed_all(7)
    unbroken = train(make(DataLoader), **loop)
    seed_all(7)
    loader, saved = make(StatefulDataLoader), {}

    def save(moment, done):
        if moments is None or moment in moments:
            saved[moment] = store(loader.state_dict()), done

    assert train(loader, save=save, **loop) == unbroken
    assert saved and (moments is None or saved.keys() == set(moments))
    for moment, (state, done) in saved.items():
        seed_all(99)
        resumed = make(StatefulDataLoader)
        resumed.load_state_dict(state)
        assert train(resumed, moment.epoch, **loop) == unbroken[done:], moment


def saved_after(loader, steps):
    """The first batches, and the state after them."""
    batches = iter(loader)
    return [plain(next(batches)) for _ in range(steps)], through_json(loader.state_dict())


def rest_of(loader, state):
    seed_all(99)
    loader.load_state_dict(state)
    return [plain(batch) for batch in loader]


def indices(batches):
    return [index for batch in batches for index in batch[0]]


class CountingSampler(Sampler):
    """It counts its own epochs, and jumps to a loaded place."""

    def __init__(self, length):
        self.length, self.passes, self.given, self.produced = length, 0, 0, 0

    def __len__(self):
        return self.length

    def __iter__(self):
        order = random.Random(self.passes).sample(range(self.length), self.length)
        for index in order[self.given :]:
            self.given += 1
            self.produced += 1
            yield index
        self.passes, self.given = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "given": self.given}

    def load_state_dict(self, state):
        self.passes, self.given = state["passes"], state["given"]


def surprises(caplog):
    """All that was logged, apart from what every such checkpoint or resume says."""
    usual = "needs a replay", "past its last"
    return [line for line in caplog.messages if not any(text in line for text in usual)]
