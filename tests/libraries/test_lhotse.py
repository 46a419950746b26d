"""Lhotse's stream keeps its sampler's iterator in an attribute, and counts its epochs there and in the sampler."""

import pytest
from lhotse import CutSet
from lhotse.dataset import DynamicCutSampler, IterableDatasetWrapper, SimpleCutSampler
from lhotse.testing.dummies import DummyManifest

from tests.support.faults import Faults
from tests.support.passes import LOADERS, RECOVERIES, check_passes, check_resumed_passes

pytestmark = pytest.mark.filterwarnings("ignore:You are using DynamicCutSampler")

SAMPLERS = [SimpleCutSampler, DynamicCutSampler]


class Names:
    def __init__(self, faults):
        self.faults = faults

    def __getitem__(self, cuts):
        for cut in cuts:
            self.faults(int(cut.id[-4:]))
        return [cut.id for cut in cuts]


def stream(sampler, faults):
    cuts = CutSet.from_cuts(DummyManifest(CutSet, begin_id=0, end_id=24))
    return IterableDatasetWrapper(Names(faults), sampler(cuts, max_cuts=4, shuffle=True), auto_increment_epoch=True)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("at", [3, 13])
@pytest.mark.parametrize(("loader", "fault"), RECOVERIES)
def test_every_epoch_keeps_its_order_through_a_fault(sampler, loader, fault, at, tmp_path):
    check_passes(lambda faults: stream(sampler, faults), loader, Faults(tmp_path, {at: fault}), batch_size=None)


@pytest.mark.parametrize("loader", LOADERS)
def test_every_epoch_keeps_its_order_through_a_checkpoint(loader):
    """Since Lhotse 2, the other sampler gives no state for cuts in memory."""
    check_resumed_passes(lambda faults: stream(SimpleCutSampler, faults), loader, batch_size=None)
