"""albumentations and MONAI draw from generators of their own, which are part of the same bits."""

import itertools
import json
import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # It is read on import.

import albumentations
import monai
import numpy as np
import pytest
from monai import transforms
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader, ordered
from tests.support.faults import NO_FAULTS, Faults, kill, plain, reset, seed_all

LENGTH = 24


def image(index):
    return np.random.default_rng(index).integers(0, 255, (12, 12, 3), dtype=np.uint8)


class Albumented(data.Dataset):
    def __init__(self, faults=NO_FAULTS):
        either = albumentations.OneOf([albumentations.GaussNoise(), albumentations.RandomBrightnessContrast()], p=1)
        steps = [albumentations.RandomCrop(8, 8), albumentations.HorizontalFlip(), either]
        self.faults, self.transform = faults, albumentations.Compose(steps, seed=1)

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        sample = self.transform(image=image(index))["image"]
        self.faults(index)
        return sample


def seed_albumentations(worker):
    info = data.get_worker_info()
    info.dataset.transform.set_random_seed(info.seed % 2**32)


class Medical(monai.data.Dataset):
    def __init__(self, faults=NO_FAULTS):
        steps = [transforms.RandSpatialCrop(8), transforms.RandFlip(0.5, 0), transforms.RandGaussianNoise(0.5)]
        volumes = [image(index).transpose(2, 0, 1).astype(np.float32) for index in range(LENGTH)]
        super().__init__(volumes, transforms.Compose(steps).set_random_state(1))
        self.faults = faults

    def __getitem__(self, index):
        sample = np.asarray(super().__getitem__(index))
        self.faults(index)
        return sample


class Uncomposed(Albumented):
    """Outside `Compose`, MONAI's transforms share a generator on their base class."""

    def __init__(self, faults=NO_FAULTS):
        self.faults, self.transform = faults, transforms.RandGaussianNoise(1.0)
        self.transform.R.seed(1)

    def __getitem__(self, index):
        sample = np.asarray(self.transform(image(index).astype(np.float32)))
        self.faults(index)
        return sample


JOBS = {
    "albumentations": (Albumented, seed_albumentations),
    "MONAI": (Medical, monai.data.utils.worker_init_fn),
    "MONAI's class attribute": (Uncomposed, None),
}


def make(cls, job, workers, faults=NO_FAULTS, **options):
    kind, init = JOBS[job]
    dataset = kind(faults)
    seed_all(0)
    return cls(dataset, 3, num_workers=workers, worker_init_fn=init, **options)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("job", JOBS)
def test_retry_kill_and_resume_give_a_faultless_runs_augmentations(job, workers, tmp_path):
    expected = plain(list(make(data.DataLoader, job, workers)))
    faults = Faults(tmp_path, {0: reset, 7: reset, 22: reset} | ({10: kill, 19: kill} if workers else {}))
    first = make(StatefulDataLoader, job, workers, faults)
    head = list(itertools.islice(first, 4))
    state = json.loads(json.dumps(first.state_dict()))
    second = make(StatefulDataLoader, job, workers, faults)
    second.load_state_dict(state)
    assert plain(head + list(second)) == expected
    assert faults.struck() == len(faults.plan)


@pytest.mark.parametrize("job", JOBS)
def test_under_concurrency_they_get_the_warning_and_the_cure(job, caplog):
    expected = plain(list(make(data.DataLoader, job, 0)))
    loader = make(DataLoader, job, 0, concurrency=4)
    loader.dataset.transform = ordered(loader.dataset.transform)
    assert plain(list(loader)) == expected
    assert not caplog.messages
    list(make(DataLoader, job, 0, concurrency=4))
    assert "ordered()" in caplog.text
