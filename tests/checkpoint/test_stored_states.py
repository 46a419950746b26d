"""The states that earlier releases have stored resume with the bits of an unbroken run on torch's loader."""

import itertools
import json
import random

import pytest
from torch.utils.data import DataLoader

from resilient_loader import StatefulDataLoader
from resilient_loader.checkpoint.format import FORMAT
from tests.fixtures import self_changing
from tests.fixtures.states import path_of
from tests.support.faults import AugmentedStream, plain, seed_all
from tests.support.resuming import rest_of, train

since_format_2 = pytest.mark.parametrize("version", range(2, FORMAT + 1))


def stored(name, version):
    return json.loads(path_of(name, version).read_text())


@pytest.mark.parametrize("name", self_changing.JOBS)
@since_format_2
def test_dataset_that_changes_as_it_is_read_resumes(name, version):
    job = self_changing.JOBS[name]
    with job.setting():
        seed_all(7)
        unbroken = train(job.make(DataLoader))
        seed_all(99)
        loader = job.make(StatefulDataLoader)
        loader.load_state_dict(stored(name, version))
        assert train(loader, start=1) == unbroken[7 + (job.moment.step or 0) :]


@since_format_2
def test_batches_that_came_out_of_order_do_not_come_again(version):
    rest = rest_of(self_changing.out_of_order(), stored("out-of-order", version))
    assert sorted(index for batch in rest for index in batch) == [0, 1, 2, *range(6, 21)]


@since_format_2
def test_batch_that_a_framework_had_prefetched_comes_again(version):
    seed_all(7)
    unbroken = plain(list(DataLoader(AugmentedStream(length=21), 3)))
    assert rest_of(self_changing.prefetched(), stored("ahead", version)) == unbroken[4:]


@pytest.mark.parametrize("version", range(3, FORMAT + 1))
def test_draws_of_a_prefetcher_are_made_again(version):
    seed_all(7)
    draws, loader = [random.random() for _ in range(3)], StatefulDataLoader(range(21), 3)
    loader.load_state_dict(stored("prefetcher", version))
    assert [(batch[0], random.random()) for batch in itertools.islice(loader, 2)] == [(12, draws[0]), (15, draws[2])]
