"""`diagnose` names each planted bottleneck, and gives a setting that suits the dataset."""

import contextlib
import inspect
import mmap
import os
import socket
import sqlite3
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch.utils.data
from torch.utils.data import IterableDataset

import resilient_loader
from resilient_loader import DataLoader, StatefulDataLoader, diagnose, ordered
from resilient_loader.compat import cpu
from resilient_loader.diagnostics.timing import loop_profile as profile
from resilient_loader.transport.timings import Line, Timings
from tests.support.faults import Faults, Indexed, reset, share

with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def download(index):
    time.sleep(0.02)
    return index


def decode(index):
    burn(0.01)
    return index


def slow_collate(samples):
    burn(0.03)
    return samples


class Stream(IterableDataset):
    def __init__(self, length, fetch):
        self.length, self.fetch = length, fetch

    def __iter__(self):
        return map(self.fetch, share(self.length))


class SlowToSend:
    def __reduce__(self):
        burn(0.01)
        return int, ()


class SlowToReceive:
    def __reduce__(self):
        return burn, (0.01,)


def run(dataset, step=0.0, epochs=1, **options):
    loader = DataLoader(dataset, **{"batch_size": 4, "collate_fn": list, **options})
    for _ in range(epochs):
        for _ in loader:
            time.sleep(step) if step else None
    return diagnose(loader)


@pytest.fixture
def cores(monkeypatch):
    monkeypatch.setattr(cpu, "usable_cores", lambda: 6)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "workers"), [(Indexed, 0), (Indexed, 2), (Stream, 2)])
@pytest.mark.parametrize(
    ("bottleneck", "fetch", "options", "function"),
    [
        ("io", download, {}, "download"),
        ("compute", decode, {}, "burn"),
        ("collate", int, {"collate_fn": slow_collate}, "burn"),
        ("training", int, {"step": 0.4}, None),  # far longer than workers take to start on a busy machine
    ],
    ids=["io", "compute", "collate", "training"],
)
def test_a_planted_bottleneck_is_named(bottleneck, fetch, options, function, kind, workers, caplog):
    length = 128 if bottleneck == "collate" else 32 if bottleneck in ("io", "training") else 64
    report = run(kind(length, fetch), num_workers=workers, **options)
    assert report.bottleneck == bottleneck, report
    assert sum(report.shares.values()) == pytest.approx(1) and not caplog.records
    if function:
        assert report.waiting > 0.8 and report.shares[bottleneck] > 0.5, report
        assert (report.lines[0][0].file, report.lines[0][0].function) == (__file__, function), report
    else:
        assert report.setting is None and report.shares["idle"] > 0.7, report


@pytest.mark.parametrize("cls", [SlowToSend, SlowToReceive])
def test_slow_transfer_is_named_at_either_end(cls):
    report = run(Indexed(48, lambda index: cls()), num_workers=1)
    assert report.bottleneck == "transfer", report


@pytest.mark.parametrize(("concurrency", "workers"), [(4, 0), (4, 2), ("auto", 0)])
@pytest.mark.parametrize(("bottleneck", "fetch"), [("io", lambda index: time.sleep(0.08)), ("compute", decode)])
def test_threads_that_wait_for_the_gil_are_not_waiting_for_io(bottleneck, fetch, concurrency, workers):
    report = run(Indexed(48, fetch), num_workers=workers, concurrency=concurrency)
    assert report.bottleneck == bottleneck, report
    if report.setting and report.setting[0] == "concurrency":
        assert (bottleneck, concurrency) == ("io", 4) and report.setting[1] > 4


@pytest.mark.parametrize(("bottleneck", "fetch"), [("compute", decode), ("io", lambda index: time.sleep(0.1))])
def test_another_thread_that_holds_the_gil_does_not_change_the_verdict(bottleneck, fetch):
    done = threading.Event()

    def hog():
        while not done.is_set():
            pass

    (thread := threading.Thread(target=hog)).start()
    try:
        report = run(Indexed(8, fetch))
    finally:
        done.set()
        thread.join()
    assert report.bottleneck == bottleneck, report


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="the kernel does not tell")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_process_that_is_starved_of_a_core_is_not_waiting_for_io(workers):
    def fetch(index):
        time.sleep(0.0001)  # It does sleep, so that only the time in the run queue can tell.
        burn(0.03)

    with contextlib.ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, allowed := os.sched_getaffinity(0))
        os.sched_setaffinity(0, {min(allowed)})
        for _ in range(3):
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]))
            stack.callback(hog.kill)
        report = run(Indexed(16, fetch), num_workers=workers)
    assert report.sample_seconds[0] > 0.036 and report.bottleneck == "compute", report
    assert report.shares["io"] < 0.15 and report.setting is None


@pytest.mark.parametrize(
    ("kind", "options"),
    [(Indexed, {}), (Indexed, {"num_workers": 2}), (Indexed, {"concurrency": 4}), (Stream, {"num_workers": 2})],
)
def test_sample_times_show_the_median_and_the_slow_end(kind, options):
    """Only batches of over 41 ms are all timed."""
    report = run(kind(40, lambda index: time.sleep(0.3 if index == 21 else 0.02)), **options)
    median, slow, longest = report.sample_seconds
    assert 0.018 < median < 0.1 and 0.28 < slow <= longest < 1, report


def test_a_samples_time_leaves_out_its_wait_for_a_turn():
    report = run(Indexed(24, ordered(int)), step=0.08, concurrency=4)
    assert report.bottleneck == "training" and report.sample_seconds[0] < 0.03, report


@pytest.mark.parametrize("concurrency", [1, 4, "auto"])
def test_samples_that_are_read_together_share_their_time(concurrency):
    class Bulk(Indexed):
        def __getitems__(self, indices):
            time.sleep(0.08)
            return indices

    report = run(Bulk(32, None), concurrency=concurrency)
    assert report.bottleneck == "io" and 0.018 < report.sample_seconds[0] < 0.04, report


def test_quick_batches_are_mostly_not_timed(monkeypatch):
    probes, counters = [], cpu.thread_counters
    monkeypatch.setattr(cpu, "thread_counters", lambda: probes.append(0) or counters())
    report = run(range(100), epochs=200)
    assert report.batches == 5000 and len(probes) < 10 + 100 * report.seconds


def test_each_workers_memory_is_given_with_its_growth():
    kept = []

    def fetch(index):
        if torch.utils.data.get_worker_info().id:
            kept.append(mmap.mmap(-1, 8 << 20))  # malloc might hand out pages that are resident already
            kept[-1][:: mmap.PAGESIZE] = b"x" * ((8 << 20) // mmap.PAGESIZE)
        return download(index)

    loader = DataLoader(Indexed(32, fetch), 4, num_workers=2, persistent_workers=True)
    list(loader)
    memory = diagnose(loader).memory
    steady, growing = (latest - first for first, latest in memory.values())
    assert steady < 16 << 20 and growing - steady == pytest.approx(96 << 20, rel=0.2)
    for (_, latest), worker in zip(memory.values(), loader._iterator._workers, strict=True):
        assert latest == pytest.approx(psutil.Process(worker.pid).memory_info().rss, rel=0.1)


def test_the_advised_concurrency_is_taken_and_starts_a_new_count():
    loader = DataLoader(Indexed(32, download), 4)
    list(loader)
    name, value = (before := diagnose(loader)).setting
    assert name == "concurrency" and f"concurrency={value}" in str(before)
    setattr(loader, name, value)
    list(loader)
    assert diagnose(loader).batches == 8 and diagnose(loader).seconds < before.seconds


class Database(Indexed):
    connection = None

    def __getitem__(self, index):
        self.connection = self.connection or sqlite3.connect(":memory:")
        return download(index)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Stream, Database])
def test_io_that_threads_cannot_share_gets_more_workers(kind, workers, cores):
    name, value = run(kind(24, download), num_workers=workers).setting
    assert name == "num_workers" and value > 1


def test_a_bare_connection_gets_no_concurrency(cores):
    dataset = Indexed(8, download)
    dataset.ours, theirs = socket.socketpair()
    with dataset.ours, theirs:
        assert run(dataset).setting[0] == "num_workers"


@pytest.mark.slow
def test_uneven_batches_get_a_deeper_prefetch(cores):
    """Three workers of four stand idle at any time, which is far from the threshold on a busy machine too."""
    report = run(Stream(256, lambda index: index if index % 81 else time.sleep(0.4)), num_workers=4)
    assert (report.bottleneck, report.setting) == ("io", ("prefetch_factor", 8)), report


@pytest.mark.parametrize(
    ("workers", "usable", "setting"), [(0, 6, 6), (2, 6, 6), (2, 2, None), (3, 2, 2), (0, 1, None)]
)
def test_computing_gets_no_more_workers_than_cores(workers, usable, setting, monkeypatch):
    monkeypatch.setattr(cpu, "usable_cores", lambda: usable)
    report = run(Indexed(36, decode), num_workers=workers)
    assert report.setting == (setting and ("num_workers", setting)), report


def test_ranks_share_the_cores(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(os.cpu_count()))
    assert cpu.usable_cores() == 1


@pytest.mark.slow
def test_slow_starts_get_persistent_workers():
    report = run(range(16), epochs=3, step=0.01, num_workers=1, worker_init_fn=lambda worker: time.sleep(0.2))
    assert report.setting == ("persistent_workers", True), report


def test_a_slow_sampler_is_not_blamed_on_the_workers():
    report = run(range(64), sampler=map(download, range(32)), num_workers=1)
    assert report.setting is None and "sampler" in report.advice, report


@with_and_without_workers
@pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader])
def test_it_answers_in_mid_epoch_and_the_epoch_goes_on(cls, workers):
    loader = cls(Indexed(16, download), 2, num_workers=workers)
    batches = iter(loader)
    first = next(batches)
    assert (diagnose(loader).bottleneck, diagnose(loader).batches) == ("io", 1)
    assert torch.cat([first, *batches]).tolist() == list(range(16))


def test_time_between_epochs_is_left_out():
    loader = DataLoader(Indexed(4, download), 2)
    list(loader)
    time.sleep(0.3)
    list(loader)
    assert diagnose(loader).waiting > 0.8


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize("prepared", [False, True])
def test_it_follows_install_and_accelerate(installed, prepared, request):
    if installed:
        request.addfinalizer(resilient_loader.uninstall)
        resilient_loader.install()
    loader = (torch.utils.data.DataLoader if installed else DataLoader)(Indexed(8, download), 2)
    if prepared:
        loader = pytest.importorskip("accelerate.data_loader").prepare_data_loader(loader, "cpu", 1, 0)
    with pytest.raises(ValueError, match=r"has given some batches|has not run"):
        diagnose(loader)
    list(loader)
    assert diagnose(loader).bottleneck == "io"


def test_other_things_get_a_clear_error():
    list(stock := torch.utils.data.DataLoader(range(4)))
    with pytest.raises(ValueError, match=r"torch's own.*install\(\)"):
        diagnose(stock)
    with pytest.raises(TypeError, match="takes a DataLoader, but got list"):
        diagnose([1])


def test_the_table_has_bars_and_the_line_without_its_secrets():
    def fetch(index):
        time.sleep(0.03)  # s3://me:hunter2@b/k?sig=hunter2

    text = str(run(Indexed(16, fetch), num_workers=1))
    assert text.startswith("The bottleneck is I/O.") and "I/O       ####" in text and "MiB" in text
    assert f"test_diagnose.py:{inspect.getsourcelines(fetch)[1] + 1} in fetch: time.sleep" in text
    assert "hunter2" not in text and text.isascii()


def test_totals_stay_small():
    totals = Timings()
    for number in range(1, 5000):
        totals.add_lines([(Line("a.py", number, "f", False), 1 / number)])
        totals.add_sample_times([number / 1000], 1)
    assert len(totals.lines) <= 200 and len(totals.sample_times) < 120 and next(iter(totals.lines)).number == 1
    assert totals.sample_time(0.5) == pytest.approx(2.5, rel=0.05)


@pytest.mark.slow
@with_and_without_workers
def test_a_loop_that_mostly_waits_gets_one_line_across_epochs_and_despite_retries(
    workers, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(profile, "HINT_SECONDS", 0.6)
    faults = Faults(tmp_path, {1: reset})
    loader = DataLoader(Indexed(12, lambda index: faults(index) or download(index)), 2, num_workers=workers)
    began = time.time()
    while time.time() < began + 1.5:
        list(loader)
    [record] = [record for record in caplog.records if "mostly waited" in record.message]
    assert loader.stats.retries == 1 and record.levelname == "WARNING" and record.created >= began + 0.6
    assert "The bottleneck is I/O. Set " in record.message and "\n" not in record.message


def test_check_is_no_loop_that_waits(monkeypatch, caplog):
    monkeypatch.setattr(profile, "HINT_SECONDS", 0.05)
    assert "waited" not in str(resilient_loader.check(DataLoader(Indexed(12, download)))) + caplog.text


@pytest.mark.parametrize(("step", "pause"), [(0.08, 0), (0, 0.15)])
def test_a_job_that_mostly_does_other_things_gets_no_line(step, pause, monkeypatch, caplog):
    monkeypatch.setattr(profile, "HINT_SECONDS", 0.3)
    loader = DataLoader(Indexed(2, download))
    for _ in range(4):
        for _ in loader:
            time.sleep(step)
        time.sleep(pause)
    assert not caplog.records
