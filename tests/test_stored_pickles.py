"""Pickles that users stored with an earlier release load, and work."""

import pickle
import subprocess
import sys

import pytest
import torch

import resilient_loader
from resilient_loader import DataLoader, StatefulDataLoader
from tests.fixtures.pickles import OBJECTS, OPTIONS, PUBLIC_NAMES, Wrapped, path_of
from tests.fixtures.states import JOBS
from tests.support.faults import CHECKOUT, Augmented, run, seed_all
from tests.support.resuming import rest_of, saved_after, train

RELEASES = ["0.1.0", "0.2.0", "0.2.1"]


@pytest.fixture(params=[*RELEASES, "current"])
def load(request):
    if request.param == "current":
        return lambda name: pickle.loads(pickle.dumps(OBJECTS[name]()))
    return lambda name: pickle.loads(path_of(name, request.param).read_bytes())


def test_dataset_with_per_worker_and_ordered_objects(load):
    expected = run(torch.utils.data.DataLoader(Wrapped(), 4, num_workers=2))
    assert run(DataLoader(load("dataset"), 4, num_workers=2, concurrency=3)) == expected


def test_loader_keeps_its_options_and_gives_torchs_batches(load):
    loader = load("loader")
    assert {name: getattr(loader, name) for name in OPTIONS} == OPTIONS
    assert run(loader) == run(torch.utils.data.DataLoader(Wrapped(), 4))
    assert loader.stats.samples == 8


def test_stateful_loader_saves_and_resumes(load):
    loader = load("stateful")
    assert loader.snapshot_every_n_steps == 5 and loader.state_dict()
    seed_all(7)
    head, state = saved_after(loader, 2)
    seed_all(7)
    unbroken, _ = saved_after(StatefulDataLoader(Augmented(length=21), 3), 7)
    assert head + rest_of(load("stateful"), state) == unbroken


@pytest.mark.parametrize("job", ["map", "sampler", "stream", "replay"])
def test_loader_that_held_a_state_goes_on_from_it(load, job):
    seed_all(7)
    unbroken = train(JOBS[job](torch.utils.data.DataLoader))[-3:]
    resumed = train(load(f"loaded-{job}"), start=1)
    # Without workers the augmentations draw from the global generators, which belong to the new script.
    whole = job in ("map", "replay")
    assert [batch if whole else batch[0] for _, batch, _ in resumed] == [
        batch if whole else batch[0] for _, batch, _ in unbroken
    ]


def test_torchs_loader_that_was_used_under_install(load):
    assert [batch.tolist() for batch in load("installed")] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_accelerates_copy_keeps_its_hook(load):
    loader = load("prepared")
    loader.reinit_fn(loader.dataset)
    assert loader.dataset.dataset.marked


def test_stats_and_events(load):
    (failure,) = load("stats").failures
    assert (failure.kind, failure.index, str(failure.error)) == ("lost", 2, "corrupt sample")
    assert (load("stats").lost, load("stats").as_dict()["hedges"]) == (1, 0)


def test_public_functions_and_classes(load):
    assert load("names") == {name: getattr(resilient_loader, name) for name in PUBLIC_NAMES}


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_pickle_loads_in_a_process_that_has_not_imported_the_package(release):
    source = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['ordered'](abs)(-3))"
    stored = path_of("names", release).read_bytes()
    assert subprocess.check_output([sys.executable, "-c", source], input=stored, cwd=CHECKOUT) == b"3\n"
