"""Ranks whose epochs have different lengths, under torchrun."""

import json

import pytest

from tests.support.launching import launch

pytestmark = pytest.mark.timeout(300)

SCRIPT = """
    import datetime, itertools, json, logging, os, pathlib, torch, torch.distributed as dist
    from resilient_loader import DataLoader, StatefulDataLoader
    from tests.support.faults import AugmentedStream, plain

    logging.basicConfig()
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    rank, report = dist.get_rank(), {}

    def train(batches):
        return [dist.all_reduce(torch.ones(1)) or plain(batch) for batch in batches]

    stream, rows = AugmentedStream(length=40 + 12 * (1 - rank)), range(40 + 12 * rank)
    for name, dataset, args in [
        ("stream", stream, {"num_workers": 2}),
        ("stream without workers", stream, {}),
        ("map", rows, {"num_workers": 1, "persistent_workers": True}),
        ("map without workers", rows, {}),
    ]:
        make = lambda: StatefulDataLoader(dataset, 4, sync_ranks=True, **args)
        train(itertools.islice(batches := iter(loader := make()), 3))
        state, rest, resumed = loader.state_dict(), train(batches), make()
        resumed.load_state_dict(state)
        report[name] = len(rest), train(resumed) == rest, len(train(resumed))

    dist.barrier()
    dist.distributed_c10d._get_default_store().set_timeout(datetime.timedelta(seconds=2))
    try:
        for step, batch in enumerate(DataLoader(rows, 4, sync_ranks=True)):
            if rank and step == 2:
                break
        report["after a break"] = step
        for step, batch in enumerate(DataLoader(rows, 4, sync_ranks=True)):
            if rank and step == 2:
                os._exit(0)
    except RuntimeError as error:
        pathlib.Path(%r).write_text(json.dumps({**report, "error": str(error)}))
    os._exit(0)
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    finished = launch(folder, SCRIPT % str(folder / "report"))
    assert finished.returncode == 0, finished.stderr
    return json.loads((folder / "report").read_text()), finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stream", "stream without workers", "map", "map without workers"])
def test_every_epoch_ends_with_the_shortest_also_after_a_resume(job, name):
    assert job[0][name] == [7, True, 10]


def test_the_longer_rank_says_how_much_was_left(job):
    assert "[rank 1] the epoch ends with another rank's, after 10 batches. This rank had 3 left" in job[1]
    assert "[rank 0] the epoch ends with another rank's, after 10 batches. This rank had at least" in job[1]


def test_a_rank_that_has_left_its_loop_ends_the_others_and_a_dead_one_is_an_error(job):
    assert job[0]["after a break"] < 9 and "rank 1 has" in job[0]["error"]
