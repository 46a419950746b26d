"""`max_worker_memory="auto"`, with a real leak, in a cgroup whose readings the test supplies."""

import os
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader
from resilient_loader.compat import memory
from tests.support.faults import Faults, Indexed, kill, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

MB = 1 << 20
LAYOUTS = {
    "v1": (
        "4:memory:/pod/job\n0::/",
        "cgroup cgroup rw,memory",
        "limit_in_bytes",
        "usage_in_bytes",
        "total_inactive_file",
    ),
    "v2": ("0::/pod/job", "cgroup2 cgroup2 rw", "max", "current", "inactive_file"),
}


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """The limit is on the pod, above this process's own cgroup."""

    def set_readings(used, cache=0, layout="v2", root="/"):
        member, kind, limit, usage, cached = LAYOUTS[layout]
        pod = tmp_path / "tree" / ("pod" if root == "/" else "")
        for path, text in {
            tmp_path / "self/cgroup": member,
            tmp_path / "self/mountinfo": f"40 36 0:36 {root} {tmp_path}/tree rw shared:9 - {kind}",
            pod / f"job/memory.{limit}": "max" if layout == "v2" else 2**63 - 4096,
            pod / "job/memory.events": "oom_kill 0",
            pod / f"memory.{limit}": 1000 * MB,
            pod / f"memory.{usage}": used * MB,
            pod / "memory.stat": f"anon 1\n{cached} {cache * MB}",
        }.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    monkeypatch.setattr(memory, "PROC", tmp_path)
    memory._cgroups.cache_clear()
    yield set_readings
    memory._cgroups.cache_clear()


@pytest.mark.parametrize("root", ["/", "/pod"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_limit_of_an_outer_cgroup_is_found_and_page_cache_is_free(layout, root, cgroup):
    cgroup(990, cache=600, layout=layout, root=root)
    assert list(memory.budgets())[1:] == [(1000 * MB, 610 * MB)]


def leak():
    vars(sys).setdefault("leaked", []).append(b"x" * MB)


def leaks_in_worker_1(index):
    time.sleep(0.01)
    data.get_worker_info().id == 1 and leak()
    return index, torch.rand(2)


@pytest.mark.slow
def test_the_worker_that_has_grown_most_is_replaced_with_the_same_bits(cgroup):
    cgroup(950)
    events, args = [], {"batch_size": 4, "num_workers": 2}
    dataset = Indexed(320, leaks_in_worker_1)
    assert run(DataLoader(dataset, **args, on_event=events.append)) == run(data.DataLoader(dataset, **args))
    assert events[0].worker == 1 and "memory is nearly gone" in events[0].message


@pytest.mark.slow
@pytest.mark.parametrize(("cache", "option"), [(600, "auto"), (0, None)])
def test_nothing_happens_while_there_is_room_or_if_it_is_off(cache, option, cgroup, caplog):
    cgroup(990, cache)
    assert len(list(DataLoader(Indexed(160, leaks_in_worker_1), num_workers=2, max_worker_memory=option))) == 160
    assert not caplog.text


class Leaking(data.IterableDataset):
    def __iter__(self):
        return (time.sleep(0.01) or leak() or index for index in range(250))


@pytest.mark.slow
def test_it_stops_and_says_so_once_if_a_new_worker_is_as_large(cgroup, caplog):
    cgroup(950)
    assert list(loader := DataLoader(Leaking(), None, num_workers=1)) == list(range(250))
    assert loader.stats.restarts == caplog.text.count("No more workers are replaced") == 1


@pytest.mark.slow
def test_a_new_worker_that_fails_its_check_does_not_end_the_job(cgroup, caplog):
    class Unseeded(Leaking):
        def __iter__(self):
            return (os.urandom(4) for _ in super().__iter__())

    cgroup(950)
    assert len(list(loader := DataLoader(Unseeded(), None, num_workers=1))) == 250
    assert loader.stats.restarts == 0 and "could not take over" in caplog.text


@pytest.mark.parametrize("by_the_kernel", [False, True])
def test_out_of_memory_is_said_only_with_evidence(by_the_kernel, cgroup, tmp_path, caplog):
    def die():
        os.system(f"echo oom_kill {by_the_kernel:d} > {tmp_path}/tree/pod/job/memory.events")
        kill()

    cgroup(100)
    list(DataLoader(Indexed(4, Faults(tmp_path, {2: die})), None, num_workers=1))
    assert "SIGKILL" in caplog.text and ("out of memory" in caplog.text) == by_the_kernel


def test_workers_are_the_kernels_first_victims():
    score = Indexed(1, lambda index: int(Path("/proc/self/oom_score_adj").read_text()))
    assert list(DataLoader(score, None, num_workers=1)) == [1000]


@pytest.mark.slow
def test_a_stream_that_takes_files_from_a_spool_loses_none(cgroup, tmp_path, caplog):
    class Spool(Leaking):
        def __iter__(self):
            names = zip(sorted(map(int, os.listdir(spool))), super().__iter__(), strict=False)
            return (os.remove(spool / str(name)) or name for name, _ in names)

    (spool := tmp_path / "spool").mkdir()
    for name in range(150):
        (spool / str(name)).touch()
    cgroup(950)
    assert list(DataLoader(Spool(), None, num_workers=1)) == list(range(150))
    assert "could repeat a write" in caplog.text
