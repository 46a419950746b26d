"""Under the real torchrun, an epoch moves from one rank to three. One of them is killed, and two go on."""

import itertools
import json

import pytest
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader, DistributedSampler

from tests.support.faults import CHECKOUT
from tests.support.fewer_ranks import GLOBAL_BATCH, LENGTH, sharded
from tests.support.launching import launch

pytestmark = [pytest.mark.timeout(600), pytest.mark.filterwarnings("ignore:torch.distributed is")]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """`reports(name, ranks)` has each rank's."""
    folder, loader = tmp_path_factory.mktemp("fewer_ranks"), sharded(1, 0)
    loader.sampler.set_epoch(1)
    list(itertools.islice(loader, 2))
    dcp.save({"loader": loader}, checkpoint_id=folder / "saved-on-1")
    killed = launch(folder, CHECKOUT / "tests" / "support" / "fewer_ranks.py", ranks=3)
    assert "SIGKILL" in killed.stderr, killed.stderr
    finished = launch(folder, CHECKOUT / "tests" / "support" / "fewer_ranks.py", ranks=2)
    assert finished.returncode == 0, finished.stderr
    return lambda name, ranks: [
        json.loads((folder / f"{name}-{ranks}-{rank}.json").read_text()) for rank in range(ranks)
    ]


def batches_of(epoch, batch_size, ranks=1, rank=0):
    sampler = DistributedSampler(range(LENGTH), ranks, rank)
    sampler.set_epoch(epoch)
    return [batch.tolist() for batch in DataLoader(range(LENGTH), batch_size, sampler=sampler)]


@pytest.mark.slow
def test_distributed_checkpoint_keeps_every_step_on_more_ranks_and_on_fewer(reports):
    unbroken = [sorted(batch) for epoch in (1, 2) for batch in batches_of(epoch, GLOBAL_BATCH)]
    assert reports("steps", 3) == [unbroken[2:5]] * 3
    assert reports("steps", 2) == [unbroken[5:]] * 2


@pytest.mark.slow
def test_lightning_finishes_the_epoch_on_two_ranks_and_then_has_an_ordinary_one(reports):
    before = [batch for rank in reports("lightning", 3) for batch in rank[:3]]
    rest = [batch for rank in reports("lightning", 2) for batch in rank[:8]]
    assert sorted(itertools.chain(*before, *rest)) == list(range(LENGTH))
    assert [rank[8:] for rank in reports("lightning", 2)] == [batches_of(1, 2, 2, rank) for rank in range(2)]


STALE_FILE = """
    import itertools, pathlib, torch.distributed as dist
    from resilient_loader import StatefulDataLoader

    dist.init_process_group("gloo")
    outcomes = []
    for steps in (3, 3 + dist.get_rank()):
        list(itertools.islice(loader := StatefulDataLoader(range(40), 4), steps))
        try:
            outcomes.append(loader.load_state_dict(loader.state_dict()))
        except ValueError as error:
            outcomes.append(str(error)[:39])
    pathlib.Path(f"{%r}/outcomes-{dist.get_rank()}").write_text(repr(outcomes))
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_states_of_different_steps_are_refused(tmp_path):
    finished = launch(tmp_path, STALE_FILE.replace("{%r}", str(tmp_path)))
    assert finished.returncode == 0, finished.stderr
    outcomes = {path.read_text() for path in tmp_path.glob("outcomes-*")}
    assert outcomes == {"[None, None]", repr([None, "the ranks' states are not from one step"])}
