"""The budget ends an epoch whose dataset is too bad, and not one whose shuffle is unlucky."""

import numpy as np
import pytest

from resilient_loader import DataLoader
from resilient_loader.iterators.loss_budget import LossBudget
from resilient_loader.retry.policy import GaveUp
from tests.support.faults import Indexed, corrupt, notes


def samples_until_raised(size, bad, seed, limit=0.01, *, sized=True):
    is_bad = np.random.default_rng(seed).permutation(size) < bad
    budget = LossBudget(limit, range(size) if sized else None)
    for start in range(0, size, 100):
        positions = np.flatnonzero(is_bad[start : start + 100]).tolist()
        losses = {position: GaveUp(ValueError(), exhausted=False) for position in positions}
        if budget.spend(100, losses):
            return start + 100
    return None


@pytest.mark.parametrize("sized", [True, False])
def test_no_shuffle_of_a_dataset_within_the_budget_raises(sized):
    assert not any(samples_until_raised(50_000, 400, seed, sized=sized) for seed in range(100))


@pytest.mark.parametrize(("bad", "within"), [(10_000, 200), (2500, 1500), (1000, 10_000)])
def test_a_worse_dataset_raises_sooner(bad, within):
    assert all(samples_until_raised(50_000, bad, seed, sized=False) <= within for seed in range(20))


def test_a_budget_of_zero_tolerates_ten_losses_and_a_budget_of_one_all():
    assert samples_until_raised(50_000, 10, 0, limit=0, sized=False) is None
    assert samples_until_raised(50_000, 11, 0, limit=0, sized=False)
    assert samples_until_raised(5000, 1000, 0, limit=1) is None


def test_the_limit_is_exact_for_a_whole_dataset():
    def loader(bad):
        dataset = Indexed(2000, lambda index: corrupt() if index % 10 == 0 and index < 10 * bad else index)
        return DataLoader(dataset, 50, sampler=np.random.default_rng(0).permutation(2000), on_error="skip")

    assert sum(map(len, loader(20))) == 1980
    with pytest.raises(ValueError, match="corrupt") as caught:
        list(loader(21))
    assert "21 of" in notes(caught.value)
