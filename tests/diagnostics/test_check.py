"""`check` finds every sample that fails, with workers and without, and leaves everything as it was."""

import contextlib
import json
import logging
import os
import random
import sqlite3
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader, total_stats
from resilient_loader.diagnostics.check import check
from tests.support.faults import (
    Augmented,
    AugmentedStream,
    Faults,
    Indexed,
    StatefulStream,
    corrupt,
    kill,
    plain,
    reset,
    run_script,
    seed_all,
    segfault,
    stall,
)

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
with_workers_and_without = pytest.mark.parametrize("workers", [0, 2])


def always(plan):
    return Faults(plan=plan, times=None)


def kinds(report):
    return {failure.index: failure.kind for failure in report.failures}


def spin():
    while True:
        pass


class InBulk(Augmented):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "options", "workers"),
    [(Augmented, {}, 0), (Augmented, {}, 2), (InBulk, {}, 2), (Augmented, {"concurrency": 4}, 0)],
    ids=["no workers", "workers", "bulk", "threads"],
)
def test_every_sample_that_raises_crashes_or_hangs_is_found_and_one_stall_is_logged(cls, options, workers, caplog):
    dataset = cls(always({3: corrupt, 4: corrupt, 20: segfault, 21: kill, 30: stall, 59: corrupt}))
    report = check(DataLoader(dataset, 8, num_workers=workers, watchdog_timeout=0.3, **options))
    assert kinds(report) == {3: "raised", 4: "raised", 20: "crashed", 21: "crashed", 30: "hung", 59: "raised"}
    assert not report.ok and report.samples == 60 and type(report.failures[0].error) is ValueError
    assert "SIGSEGV" in str(report) and caplog.text.count("made no progress") == 1  # why the bar stands still


@pytest.mark.slow
def test_an_endless_loop_is_a_hang_under_torchs_timeout():
    report = check(data.DataLoader(Augmented(always({9: spin})), 4, num_workers=1, timeout=0.3))
    assert kinds(report) == {9: "hung"}


@pytest.mark.slow
def test_thousands_of_bad_samples_in_a_row_are_all_kept_and_grouped_by_cause(tmp_path, caplog):
    def fetch(index):
        if index < 1500:
            open(tmp_path / f"photo {index}.jpg").close()
        if index < 1600:
            raise OSError(f"HTTP Error {403 + index % 2}: no object a{index}/{index}.jpg")
        return index

    report = check(data.DataLoader(Indexed(1700, fetch), 32, shuffle=True, num_workers=2))
    assert sorted(kinds(report)) == list(range(1600))
    assert [len(group) for group in report.causes] == [1500, 50, 50]
    assert len(str(report).splitlines()) < 40 and not caplog.records
    assert len(json.loads(report.to_json())["failures"]) == 1600


@pytest.mark.slow
def test_whole_batches_of_crashes_are_all_found_and_grouped_by_exit_code():
    plan = dict.fromkeys(range(8, 22), segfault) | {22: lambda: os._exit(3), 23: lambda: os._exit(4)}
    report = check(data.DataLoader(Augmented(always(plan)), 8))
    assert kinds(report) == dict.fromkeys(range(8, 24), "crashed") and list(map(len, report.causes)) == [14, 1, 1]


@pytest.mark.parametrize(("cls", "workers"), [(Augmented, 0), (InBulk, 2), (AugmentedStream, 0), (StatefulStream, 2)])
def test_a_fault_that_a_retry_gets_past_is_no_failure(cls, workers, tmp_path):
    faults = Faults(tmp_path, {13: reset, 31: kill})
    report = check(data.DataLoader(cls(faults), 4, num_workers=workers))
    assert report.ok and report.samples == 60 and faults.struck() == 2 and "retries" in str(report)


@pytest.mark.parametrize("cls", [Augmented, InBulk])
def test_an_outage_does_not_cost_every_sample_its_retries(cls, tmp_path, caplog):
    faults = Faults(tmp_path, dict.fromkeys(range(4, 44), reset), times=9)
    report = check(DataLoader(cls(faults), 4, max_attempts=3, backoff=0))
    assert kinds(report) == dict.fromkeys(range(4, 44), "raised") and faults.struck() < 60
    assert "38 samples were tried only once" in str(report) and "trying again" in caplog.text


def test_retries_resume_after_an_outage(tmp_path):
    outage, blip = always(dict.fromkeys(range(5), reset)), Faults(tmp_path, {6: reset})
    loader = DataLoader(Indexed(8, lambda index: outage(index) or blip(index) or 0), 4, max_attempts=2, backoff=0)
    assert kinds(check(loader)) == dict.fromkeys(range(5), "raised") and blip.struck() == 1


def test_a_file_that_c_code_has_read_is_named_by_the_variable_that_holds_it(tmp_path):
    def fetch(index):
        folder, labels, path = tmp_path, tmp_path / "labels", str(tmp_path / f"{index}.db")
        with contextlib.closing(sqlite3.connect(path)) as database:
            return labels.read_text(), str(folder), database.execute("select * from sqlite_master").fetchall()

    (tmp_path / "labels").touch()
    (tmp_path / "2.db").write_text("not a database")
    [failure] = check(data.DataLoader(Indexed(4, fetch))).failures
    assert failure.name == f"index 2 (opened '{tmp_path}/labels'), with path='{tmp_path}/2.db'"


def test_errors_that_a_library_wraps_alike_are_told_apart_by_their_first_cause():
    def fetch(index):
        raise RuntimeError("applying a transform") from (EOFError("cut short") if index else KeyError("label"))

    causes = [group[0].cause for group in check(data.DataLoader(Indexed(3, fetch))).causes]
    assert causes == [
        "RuntimeError: applying a transform, caused by EOFError: cut short",
        "RuntimeError: applying a transform, caused by KeyError: 'label'",
    ]


class Keyed:
    def __getitem__(self, key):
        return {"a": 1, "c": 3}[key]


class Subclass(data.DataLoader):
    concurrency = "its own business"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "bad"),
    [
        (lambda bad: data.DataLoader(bad, None, num_workers=2), [7, 59]),
        (lambda bad: data.DataLoader(bad, batch_sampler=[[7, 1], [2], [7, 3]]), [7]),
        (lambda bad: data.DataLoader(bad, 50, drop_last=True), [7, 59]),
        (lambda bad: data.DataLoader(bad, 4, sampler=data.SubsetRandomSampler(range(30))), [7]),
        (lambda bad: data.DataLoader(bad, 4, sampler=data.WeightedRandomSampler([1] * 59 + [0], 2)), [7]),
        (lambda bad: data.DataLoader(bad, 4, sampler=data.DistributedSampler(bad, 30, 0)), [7, 59]),
        (lambda bad: data.DataLoader(Keyed(), 2, sampler="abc"), ["b"]),
        (lambda bad: Subclass(bad, 4), [7, 59]),
        (lambda bad: StatefulDataLoader(bad, 4, num_workers=2, on_error="replace"), [7, 59]),
        (lambda bad: data.DataLoader(bad, 4, num_workers=1, multiprocessing_context="spawn"), [7, 59]),
    ],
    ids=[
        "unbatched",
        "batch_sampler",
        "drop_last",
        "subset",
        "weighted",
        "distributed",
        "keys",
        "subclass",
        "stateful",
        "spawn",
    ],
)
def test_any_loader_is_checked_on_every_sample_that_it_may_ever_give(make, bad):
    report = check(make(Augmented(always({7: corrupt, 59: corrupt}))))
    assert sorted(failure.index for failure in report.failures) == bad


class Mapped(data.IterableDataset):
    """Unlike a generator, it goes on after an error."""

    def __iter__(self):
        return map(Augmented(always(dict.fromkeys(range(20), corrupt))).__getitem__, range(50))


def test_a_stream_is_read_past_its_errors_if_it_goes_on():
    report = check(data.DataLoader(Mapped(), 4))
    assert sorted(kinds(report)) == list(range(20)) and report.samples == 50 and not report.unseen


@pytest.mark.parametrize(("fault", "kind"), [(corrupt, "raised"), (segfault, "crashed"), (stall, "hung")])
def test_a_stream_that_ends_at_a_failure_says_that_the_rest_was_not_seen(fault, kind):
    report = check(data.DataLoader(AugmentedStream(always({21: fault})), 4, num_workers=2), watchdog_timeout=0.3)
    assert [(it.index, it.worker, it.kind) for it in report.failures] == [(10, 1, kind)]
    assert "worker 1's share" in report.unseen[0]


@with_workers_and_without
@pytest.mark.parametrize("cls", [Augmented, AugmentedStream])
def test_max_samples_ends_the_check_of_endless_data(cls, workers):
    report = check(data.DataLoader(cls(length=10**15), 8, num_workers=workers), max_samples=21)
    assert report.ok and report.samples == 21 and "max_samples=21" in report.unseen[0]


@pytest.mark.slow
@pytest.mark.parametrize(("cls", "workers"), [(Augmented, 0), (InBulk, 2)])
def test_the_slowest_sample_comes_first(cls, workers):
    report = check(data.DataLoader(cls(always({41: lambda: time.sleep(1)})), 4, num_workers=workers))
    assert report.ok and report.slowest[0].seconds >= 1 > report.median_seconds
    assert report.slowest[0].index == 41 and "index 41" in str(report)


def test_what_keeps_a_worker_from_starting_is_one_failure():
    report = check(data.DataLoader(Augmented(), 4, num_workers=2, worker_init_fn=lambda worker: corrupt()))
    assert kinds(report) == {None: "raised"} and "60 samples" in report.unseen[0]


def test_a_samplers_error_is_a_failure():
    report = check(data.DataLoader(Augmented(), sampler=Indexed(9, lambda at: at if at < 5 else corrupt())))
    assert [failure.name for failure in report.failures] == ["the sampler"] and report.samples == 5


def test_without_workers_the_dataset_is_not_told_of_one():
    def fetch(index):
        assert data.get_worker_info() is None
        return torch.zeros(1, dtype=torch.float32 if index % 2 else torch.int64)

    assert check(data.DataLoader(Indexed(8, fetch), 4, worker_init_fn=lambda worker: corrupt())).ok


class Counting(data.Dataset):
    def __init__(self, *, needs_this_process=False):
        self.calls, self.rng, self.pid = 0, random.Random(1), os.getpid() if needs_this_process else None

    def __len__(self):
        return 24

    def __getitem__(self, index):
        assert self.pid in (None, os.getpid())
        self.calls += 1
        return index, self.calls, self.rng.random(), torch.rand(()), np.random.rand()


class Shuffler(data.Sampler):
    def __init__(self):
        self.order, self.epoch = list(range(24)), 0

    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.order)
        return iter(self.order)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: data.DataLoader(Counting(), 4, shuffle=True),
        lambda: data.DataLoader(Counting(needs_this_process=True), 4, shuffle=True),
        lambda: data.DataLoader(Counting(), 4, sampler=Shuffler()),
        lambda: data.DataLoader(Counting(), 4, sampler=(index for index in range(24))),
        lambda: DataLoader(Counting(), 4, shuffle=True, num_workers=1, persistent_workers=True),
        lambda: StatefulDataLoader(Counting(), 4, shuffle=True, generator=torch.Generator().manual_seed(3)),
        lambda: StatefulDataLoader(StatefulStream(), 4, num_workers=2),
    ],
    ids=["shuffled", "main process", "own sampler", "one-shot sampler", "persistent", "generator", "stream"],
)
def test_a_job_gives_the_same_batches_with_checks_before_and_in_its_epochs(make):
    def job(look):
        seed_all(5)
        loader, seen = make(), []
        look(loader)
        for _ in range(2):
            for number, batch in enumerate(loader):
                seen.append((plain(batch), random.random(), np.random.rand(), torch.rand(()).item()))
                if number == 2:
                    look(loader)
        return seen, getattr(getattr(loader, "stats", None), "samples", None)

    reports = []
    assert job(lambda loader: reports.append(check(loader))) == job(lambda loader: None)
    assert all(report.ok and report.samples for report in reports)


def test_a_check_counts_towards_no_totals_and_calls_no_callback(tmp_path):
    events, before = [], total_stats()
    loader = DataLoader(Augmented(Faults(tmp_path, {3: reset, 5: corrupt})), 4, on_event=events.append)
    assert kinds(check(loader)) == {5: "raised"}
    assert total_stats() == before and not events and not loader.stats.samples


def test_a_dataset_that_a_thread_feeds_is_read_in_the_main_process():
    done = threading.Event()
    dataset = Indexed(8, lambda index: corrupt() if index == 2 or not dataset.feeder.is_alive() else index)
    dataset.feeder = threading.Thread(target=done.wait)
    dataset.feeder.start()
    try:
        report = check(data.DataLoader(dataset, 4))
    finally:
        done.set()
    assert kinds(report) == {2: "raised"} and "crashes and hangs" in report.unseen[-1]


def test_the_report_shows_no_secret_and_no_escape_sequence():
    def fetch(index):
        raise ValueError("\x1b[2J %s {0} https://user:hunter2@host.example/a?Signature=hunter2")

    report = check(data.DataLoader(Indexed(2, fetch), sampler=[torch.tensor(0), np.int64(1), (2, b"x")]))
    assert "\x1b" not in str(report) and "%s {0}" in str(report) and "hunter2" not in str(report) + report.to_json()
    assert [failure["index"] for failure in json.loads(report.to_json())["failures"]] == [0, 1, [2, "b'x'"]]


def test_bad_arguments_are_refused():
    loader = data.DataLoader(Augmented())
    with pytest.raises(TypeError, match="needs a DataLoader"):
        check(Augmented())
    with pytest.raises(ValueError, match="max_samples"):
        check(loader, 0)
    with pytest.raises(TypeError, match="'on_error'"):
        check(loader, on_error="raise")
    with pytest.raises(ValueError, match="watchdog_timeout"):
        check(loader, watchdog_timeout=-1)


def test_ctrl_c_logs_what_has_been_found_so_far(caplog):
    def items():
        yield from range(100)
        raise KeyboardInterrupt

    sampler = type("Interrupted", (), {"__iter__": lambda self: items()})()
    with pytest.raises(KeyboardInterrupt), caplog.at_level(logging.WARNING):
        check(data.DataLoader(Augmented(always({3: corrupt})), sampler=sampler))
    assert "corrupt sample" in caplog.text and "interrupted" in caplog.text


SCRIPT = """
    import fcntl, multiprocessing, os, pty, struct, sys, termios, torch
    from resilient_loader.diagnostics.check import check
    from tests.support.census import left_behind, take_census
    from tests.support.faults import Indexed, reset

    loader = torch.utils.data.DataLoader(range(40), 4)
    before = take_census()
    assert check(loader).ok and not left_behind(before, 2)
    assert multiprocessing.get_start_method(allow_none=True) is None
    terminal, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(device, "w") as sys.stderr:
        check(torch.utils.data.DataLoader(Indexed(40, lambda index: index or reset())), max_attempts=2)
        print("end", file=sys.stderr)
    sys.stderr = sys.__stderr__
    shown = os.read(terminal, 9999).decode()
    print("/40" in shown, "\\rresilient_loader: worker 0: index 0" in shown)  # It does not follow the bar on its line.
"""


@pytest.mark.slow
def test_it_leaves_nothing_behind_and_shows_a_progress_bar_only_on_a_terminal(tmp_path):
    assert run_script(tmp_path, SCRIPT) == ("True True\n", "")
