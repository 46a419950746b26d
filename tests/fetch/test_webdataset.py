"""webdataset counts its epochs in the stages of its pipeline, and has no `state_dict`."""

import pytest
import webdataset

from tests.support.faults import Faults
from tests.support.passes import LOADERS, RECOVERIES, check_passes, check_resumed_passes
from tests.support.resuming import surprises


@pytest.fixture
def shards(tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "%d.tar"), maxcount=6, verbose=0) as writer:
        for index in range(24):
            writer.write({"__key__": str(index), "cls": index})
    return str(tmp_path / "{0..3}.tar")


def shuffled(shards):
    return webdataset.DataPipeline(
        webdataset.SimpleShardList(shards),
        webdataset.detshuffle(4, 2, seed=1),
        webdataset.split_by_worker,
        webdataset.tarfile_to_samples(),
        webdataset.detshuffle(8, 4, seed=2),
        webdataset.decode(),
    )


def resampled(shards):
    urls = webdataset.ResampledShards(shards, deterministic=True, worker_seed=lambda: 0)
    return webdataset.DataPipeline(urls, webdataset.tarfile_to_samples(), webdataset.decode()).with_epoch(24)


def fluent(shards):
    return webdataset.WebDataset(shards, shardshuffle=4, detshuffle=True, seed=3).shuffle(8, seed=0).decode()


class Tripwire:
    def __init__(self, faults):
        self.faults = faults

    def __call__(self, samples):
        for position, sample in enumerate(samples):
            self.faults(position)
            yield sample["cls"]


PIPELINES = [shuffled, resampled, fluent]


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize(("loader", "fault"), RECOVERIES)
def test_every_epoch_keeps_its_order_through_a_fault(pipeline, loader, fault, shards, tmp_path):
    faults = Faults(tmp_path, {13: fault})
    check_passes(lambda faults: pipeline(shards).compose(Tripwire(faults)), loader, faults, batch_size=4)


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("loader", LOADERS)
def test_every_epoch_keeps_its_order_through_a_checkpoint(pipeline, loader, shards, caplog):
    check_resumed_passes(lambda faults: pipeline(shards).compose(Tripwire(faults)), loader, batch_size=4)
    assert not surprises(caplog)
