"""Jobs under Accelerate and Trainer that save at every step. torch's loader, unbroken, is the ground truth."""

import io
import random
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, IterableDataset

from resilient_loader import StatefulDataLoader, install
from tests.support.faults import plain, seed_all, share

EPOCHS = 3


def start(make, cls, seed, **configuration):
    """Each rank has a seed of its own."""
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration))
    seed_all(seed + accelerator.process_index)
    return accelerator, accelerator.prepare(make(cls))


def train(loader, first_epoch=0, after_step=lambda done: None):
    seen = []
    for epoch in range(first_epoch, EPOCHS):
        for batch in loader:
            seen.append((epoch, plain(batch), torch.rand(()).item(), random.random(), np.random.rand()))
            after_step(len(seen))
    return seen


def check_save_state(folder, make, steps, cls=StatefulDataLoader, stateful=True, **configuration):
    """A negative step is counted from the end of the second epoch. torch's class is run under `install()`."""
    unbroken = train(start(make, DataLoader, 1, **configuration)[1])
    steps = [step if step > 0 else 2 * len(unbroken) // EPOCHS + 1 + step for step in steps]
    if cls is DataLoader:
        install()
    configuration["use_stateful_dataloader"] = stateful
    accelerator, loader = start(make, cls, 1, **configuration)
    assert train(loader, 0, lambda done: done in steps and accelerator.save_state(Path(folder, str(done)))) == unbroken
    accelerator.wait_for_everyone()
    for done in steps:
        seed = 1 if configuration.get("use_seedable_sampler") else 50  # That sampler keeps the seed it was built with.
        accelerator, loader = start(make, cls, seed, **configuration)
        accelerator.load_state(Path(folder, str(done)))
        assert train(loader, unbroken[done][0]) == unbroken[done:], done


def check_two_loaders(folder, make, zipped=False):
    """The second is read beside the first, or else after every third step. The job is resumed after each step."""

    def job(steps, done=0):
        accelerator, _ = start(lambda _: None, None, 50 if done else 1)
        first, second = accelerator.prepare(*make(DataLoader if steps is None else StatefulDataLoader))
        if done:
            accelerator.load_state(Path(folder, str(done)))
        for _ in range(done // len(first), EPOCHS):
            for batch in zip(first, second, strict=True) if zipped else first:
                done += 1
                yield plain(batch), torch.rand(()).item(), [] if zipped or done % 3 else plain(list(second))
                if steps is not None:
                    accelerator.save_state(Path(folder, str(done)))
                    if done == steps:
                        return

    for done, step in enumerate(list(job(None))):
        assert list(job(done + 1, done)) == [step], done


class Tokens:
    """It notes what the main process reads."""

    def __init__(self):
        self._log = io.StringIO()  # A list would be state that a resume has to carry.

    @property
    def read(self):
        return self._log.getvalue().split()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        print(index, file=self._log)
        return {"inputs": torch.rand(2) + index}


class TokenStream(IterableDataset):
    position = epoch = 0

    def __init__(self):
        self.read = []

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for index in share(24)[self.position :]:
            self.read.append(index)
            self.position += 1
            yield {"inputs": torch.rand(2) + index + self.epoch}
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.seen = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(2, 1)), []

    def forward(self, inputs):
        loss = self.layers(inputs).square().mean()
        self.seen.append((inputs.tolist(), loss.item()))
        return {"loss": loss}


def fit(folder, dataset, checkpoint=None, mixins=(), **arguments):
    """Each batch that the model got, with its loss."""
    from transformers import Trainer, TrainingArguments

    seed_all(0)
    model = Model()
    schedule = {"max_steps": 8, "save_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    trainer = type("Job", (*mixins, Trainer), {})
    trainer(model, TrainingArguments(folder, **schedule | quiet | arguments), train_dataset=dataset).train(checkpoint)
    return model.seen
