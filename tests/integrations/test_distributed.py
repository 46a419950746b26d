"""Two real ranks under torchrun. Whatever happens to one, both end with the weights of a faultless run.

Starting ranks is slow, so one launch plays every scene, and the tests read its reports.
"""

import json

import pytest

from resilient_loader import StatefulDataLoader
from tests.support.faults import CHECKOUT, Augmented
from tests.support.launching import launch

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    finished = launch(folder, CHECKOUT / "tests" / "support" / "ranks.py", restarts=1)
    assert finished.returncode == 0, finished.stderr
    finished.ranks = [
        {path.stem.partition("-")[2]: json.loads(path.read_text()) for path in folder.glob(f"rank{rank}-*.json")}
        for rank in range(2)
    ]
    return finished


@pytest.mark.slow
@pytest.mark.parametrize("scene", ["faults", "restarted", "dcp_map"])
def test_weights_equal_those_of_a_faultless_run_on_torchs_loader(job, scene):
    assert job.ranks[0]["torch"] == job.ranks[1]["torch"] != job.ranks[0]["untrained"]
    for rank in job.ranks:
        assert rank[scene] == rank["torch"]


def test_each_rank_gets_its_own_stream_back_from_a_distributed_checkpoint(job):
    for rank in job.ranks:
        assert rank["dcp_stream"] == rank["torch_stream"]


def test_resumed_jobs_trained_only_on_what_was_left(job):
    for rank in job.ranks:
        assert rank["restarted_steps"] == rank["dcp_map_steps"] == rank["dcp_stream_steps"] == 4


def test_events_and_logs_carry_the_rank(job):
    assert job.ranks[0]["events"] == []
    assert {tuple(event) for event in job.ranks[1]["events"]} == {("retry", 1), ("restart", 1), ("stall", 1)}
    assert "[rank 1] worker" in job.stderr
    assert "[rank 0]" not in job.stderr


def test_process_group_and_its_store_work_after_isolation(job):
    for rank in job.ranks:
        assert rank["group"] == {"sum": 3, "new group": 3, "store": "from a worker"}


def test_state_of_another_world_size_is_refused_without_a_distributed_sampler(job):
    with pytest.raises(ValueError, match="world size is 2, and here it is 1"):
        StatefulDataLoader(Augmented(length=36), 3).load_state_dict(job.ranks[0]["state"])


@pytest.mark.slow
def test_example_stops_and_resumes_to_the_same_weights(tmp_path):
    """One launch, in which the example's `main` runs three times."""
    source = f"""
        import runpy, sys
        import torch.distributed as dist

        dist.init_process_group("gloo")
        finish, dist.init_process_group, dist.destroy_process_group = dist.destroy_process_group, str, dist.barrier
        for sys.argv[1:] in (["a"], ["b", "--steps", "13"], ["b"]):
            runpy.run_path({str(CHECKOUT / "examples" / "torchrun_resume.py")!r}, run_name="__main__")
        finish()
    """
    finished = launch(tmp_path, source)
    assert finished.returncode == 0, finished.stderr
    unbroken, stopped, resumed = finished.stdout.splitlines()[-3:]  # some versions of gloo print first
    assert resumed == unbroken != stopped
