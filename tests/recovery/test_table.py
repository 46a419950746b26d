"""One rule for every dataset of the table: torch's data, or an error. How it is written changes nothing."""

import contextlib
import itertools
import json

import pytest
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader
from resilient_loader.errors import ReplayError, ResourceError, WorkerError
from tests.recovery import datasets
from tests.recovery.datasets import IN_PLACE, KILL, NEW_WORKER, RESUME, SITUATIONS
from tests.recovery.rewriting import rewritten
from tests.support.faults import Faults, kill, plain, reset, seed_all

pytestmark = pytest.mark.usefixtures("no_advice_on_draws")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return rewritten(datasets, tmp_path_factory.mktemp("installed"))


def without_noise(batch):
    if isinstance(batch, dict):
        return None
    return [without_noise(part) for part in batch] if isinstance(batch, list) else batch


def with_faults(kind, situation, folder):
    fault = kill if situation == KILL else reset
    faults = Faults(folder, {0: fault, 13: fault, 16: fault})
    yield from DataLoader(kind(faults), 3, num_workers=situation != IN_PLACE, backoff=0)
    assert faults.struck() == 3


def with_resumes(kind):
    state = {}
    for steps in (4, 1, None):
        loader = StatefulDataLoader(kind(), 3)
        loader.load_state_dict(state)
        yield from itertools.islice(loader, steps)
        state = json.loads(json.dumps(loader.state_dict()))
        seed_all(99)


def outcome(kind, situation, folder):
    """Whatever is handed out before an error must be right too."""
    seed_all(0)
    control = data.DataLoader(kind(), 3, num_workers=situation in (NEW_WORKER, KILL))
    expected, batches = [without_noise(plain(batch)) for batch in control], []
    folder.mkdir()
    seed_all(0)
    try:
        for batch in with_resumes(kind) if situation == RESUME else with_faults(kind, situation, folder):
            batches.append(without_noise(plain(batch)))
    except (ResourceError, WorkerError) as error:
        assert "verify=False" in str(error)
        return "raises" if batches == expected[: len(batches)] else "wrong data"
    return "torch's data" if batches == expected else "wrong data"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * bool(at % 8)) for at, name in enumerate(datasets.TABLE)]
)
@pytest.mark.parametrize("is_rewritten", [False, True], ids=["as written", "rewritten"])
def test_outcomes(name, is_rewritten, installed, tmp_path):
    kind, raises = (installed if is_rewritten else datasets).TABLE[name]
    outcomes = {situation: outcome(kind, situation, tmp_path / situation) for situation in SITUATIONS}
    assert outcomes == {situation: "raises" if situation in raises else "torch's data" for situation in SITUATIONS}


class AsAStream(data.IterableDataset):
    def __init__(self, dataset):
        self.dataset, self.position, self.start = dataset, 0, 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        return map(self.read, range(self.position, len(self.dataset)))

    def read(self, index):
        sample, self.position = self.dataset[index], index + 1
        return sample


class WithItsPosition(AsAStream):
    """The state leaves out all that the dataset keeps."""

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = self.start = state["position"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stream", [AsAStream, WithItsPosition])
@pytest.mark.parametrize(
    "name",
    [
        "OpensBehindAFlag",
        "Cycles",
        "SeedsForEachProcess",
        "DrawsItsSeed",
        "EditsOneOfManyBoxes",
        "HasAnLruCache",
        "CountsInsideItsLruCache",
        "DrawsInsideItsLruCache",
    ],
)
def test_a_stream_that_fails_in_a_later_epochs_first_batch(name, stream, workers, tmp_path):
    def epochs(cls, faults):
        seed_all(0)
        loader = cls(stream(datasets.TABLE[name][0](faults)), 3, num_workers=workers, persistent_workers=bool(workers))
        for _ in range(2):
            yield from map(plain, loader)
            faults.rearm()

    expected, batches = list(epochs(data.DataLoader, Faults(tmp_path))), []
    faults = Faults(tmp_path, {1: reset})
    with pytest.raises(ConnectionResetError):
        faults(1)  # The first epoch is spared.
    with (
        pytest.raises(ReplayError)
        if name in (["EditsOneOfManyBoxes"] if workers else ["Cycles", "DrawsInsideItsLruCache"])
        else contextlib.nullcontext()
    ):
        batches.extend(epochs(DataLoader, faults))
        assert len(batches) == len(expected)
    assert batches == expected[: max(len(batches), 8)]


def test_the_rewritten_datasets_have_other_names_and_no_source(installed):
    assert not vars(installed.Pops()).keys() & vars(datasets.Pops()).keys()
    assert "site-packages" in installed.__file__ and installed.__file__.endswith(".pyc")
