"""`concurrency` keeps many samples in flight, with order, retries and the watchdog intact."""

import contextlib
import gc
import io
import os
import pickle
import random
import signal
import sqlite3
import tarfile
import threading
import time
import weakref

import boto3
import pytest
import torch
import urllib3
from torch.utils import data

from resilient_loader import DataLoader, heartbeat, ordered, per_worker
from resilient_loader.fetch.map_style import pacing
from resilient_loader.fetch.retrying.hook_lock import HookLock
from tests.support.faults import (
    NO_FAULTS,
    AugmentedStream,
    Faults,
    Indexed,
    augment,
    corrupt,
    kill,
    plain,
    reset,
    run,
    seed_all,
    stall,
    wait_for,
)
from tests.support.store import payload

with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])
jitter = random.SystemRandom()


def download(index):
    time.sleep(jitter.uniform(0, 0.005))
    return index


def augmented(before=NO_FAULTS, after=NO_FAULTS, wrap=ordered):
    transform = wrap(augment)
    return Indexed(60, lambda index: transform((before(index), download(index))[1], after))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("batch_size", [None, 3, 32])
def test_the_window_is_full_across_batches_and_never_overfull(workers, batch_size):
    window, in_flight = threading.Barrier(8, timeout=20), set()

    def fetch(index):
        in_flight.add(index)
        window.wait()
        count = len(in_flight)
        window.wait()
        in_flight.remove(index)
        return index, count

    loader = DataLoader(Indexed(64, fetch), batch_size, num_workers=workers, concurrency=8, collate_fn=list)
    samples = [tuple(sample) for batch in loader for sample in (batch if batch_size else [batch])]
    assert samples == [(index, 8) for index in range(64)]


@with_and_without_workers
@pytest.mark.parametrize("persistent", [False, True])
def test_ordered_gives_a_serial_runs_bits_through_retries(workers, persistent, tmp_path, caplog):
    args = {"batch_size": 4, "shuffle": True, "num_workers": workers, "persistent_workers": persistent and workers > 0}
    before, after = Faults(tmp_path, {3: reset, 30: reset}), Faults(tmp_path, {7: reset, 41: reset}, times=2)
    loader = DataLoader(augmented(before, after), concurrency=8, backoff=0.001, **args)
    assert run(loader, epochs=2) == run(data.DataLoader(augmented(), **args), epochs=2)
    assert loader.stats.retries == 6 or (workers and loader.stats.retries)  # A worker that is replaced has read ahead.
    assert "ordered()" not in caplog.text


@pytest.mark.parametrize("fault", [kill, stall])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_lost_worker_is_replaced_with_the_same_bits(fault, when, tmp_path):
    args = {"batch_size": 4, "shuffle": True, "num_workers": 2}
    events = []
    dataset = augmented(**{when: Faults(tmp_path, {21: fault})})
    loader = DataLoader(dataset, concurrency=8, watchdog_timeout=1.5, on_event=events.append, **args)
    assert run(loader) == run(data.DataLoader(augmented(), **args))
    assert loader.stats.restarts == 1
    assert [event.index for event in events if event.kind == "stall"] == [21] * (fault is stall)


@with_and_without_workers
def test_draws_outside_ordered_get_one_warning(workers, caplog):
    run(DataLoader(augmented(wrap=lambda transform: transform), 4, num_workers=workers, concurrency=4), epochs=2)
    assert len(caplog.records) == 1 and "ordered()" in caplog.text


@with_and_without_workers
def test_a_dataset_that_draws_nothing_gets_none_whatever_else_draws(workers, caplog):
    def mixup(samples):
        return torch.tensor(samples) + torch.rand(())

    args = {"batch_size": 4, "shuffle": True, "num_workers": workers, "collate_fn": mixup}
    dataset = Indexed(60, download)
    assert run(DataLoader(dataset, concurrency=8, **args)) == run(data.DataLoader(dataset, **args))
    assert not caplog.records


@with_and_without_workers
def test_an_error_uses_up_only_its_batch_and_its_later_samples_draw_nothing(workers, caplog):
    def around_the_error(cls, **options):
        seed_all(1)
        batches = iter(cls(augmented(Faults(plan={5: corrupt}, times=None)), 4, num_workers=workers, **options))
        first = next(batches)
        with pytest.raises(ValueError, match="corrupt"):
            next(batches)
        return plain([first, *batches])

    assert around_the_error(DataLoader, concurrency=8) == around_the_error(data.DataLoader)
    assert not caplog.records


@with_and_without_workers
def test_a_burst_of_failures_rebuilds_a_client_once_and_under_nobody(workers, tmp_path):
    burst, inside, log = threading.Barrier(4, timeout=20), set(), tmp_path / "log"
    faults = Faults(tmp_path, dict.fromkeys(range(4), lambda: (burst.wait(), reset())))

    def fetch(index):
        inside.add(index)
        try:
            faults(index)
            return download(index)
        finally:
            inside.remove(index)

    def reconnect(dataset):
        with log.open("a") as file:
            print(len(inside), file=file)

    loader = DataLoader(Indexed(40, fetch), 8, num_workers=workers, concurrency=8, reinit_fn=reconnect)
    assert torch.cat(list(loader)).tolist() == list(range(40))
    runs = log.read_text().split()
    assert set(runs) == {"0"} and len(runs) <= 1 + workers + 2 * bool(workers)  # Two new workers confirm the batch.


def test_a_handle_that_threads_cannot_share_is_refused_with_the_remedy(tmp_path):
    tarfile.open(tmp_path / "a.tar", "w").close()
    with tarfile.open(tmp_path / "a.tar") as archive:
        dataset = Indexed(4, download)
        dataset.archive = archive
        with pytest.raises(ValueError, match=r"dataset\.archive is a TarFile.*per_thread=True"):
            DataLoader(dataset, concurrency=2)


class OpensLate(Indexed):
    file = None

    def __init__(self, opener):
        super().__init__(16, int)
        self.opener = opener

    def open(self):
        self.file = self.opener()

    def __getitem__(self, index):
        if self.file is None:
            self.open()
        return self.file.seek(index)


@pytest.mark.parametrize("when", ["first use", "reinit_fn", "per_worker"])
def test_a_handle_that_is_opened_later_is_refused_before_any_batch(when):
    def opener():
        return open(__file__, "rb")

    dataset = OpensLate((lambda: per_worker(opener)) if when == "per_worker" else opener)
    hooks = {"reinit_fn": OpensLate.open} if when == "reinit_fn" else {}
    batches = iter(DataLoader(dataset, 4, num_workers=1, concurrency=4, **hooks))
    for _ in range(4):
        with pytest.raises(ValueError, match="threads can share"):
            next(batches)


@pytest.mark.parametrize("built", ["before", "by a hook", "by per_worker"])
def test_a_pool_is_wide_enough_whenever_it_is_built(built, store):
    window = threading.Barrier(16, timeout=20)

    def fetch(index):
        response = dataset.http.request("GET", f"{store.url()}/data/{index}", preload_content=False)
        window.wait()
        body = response.read()
        window.wait()
        return body

    def connect(dataset):
        dataset.http = urllib3.PoolManager()

    dataset = Indexed(64, fetch)
    dataset.http = per_worker(urllib3.PoolManager) if built == "by per_worker" else urllib3.PoolManager()
    hooks = {"reinit_fn": connect} if built == "by a hook" else {}
    assert list(DataLoader(dataset, None, num_workers=1, concurrency=16, **hooks)) == list(map(payload, range(64)))
    assert len({request.connection for request in store.requests}) == 16


@pytest.mark.slow
@with_and_without_workers
def test_a_client_that_is_built_on_first_use_is_built_once_and_gets_a_wide_pool(workers, store):
    window = threading.Barrier(16, timeout=20)

    def fetch(index):
        if not clients:
            keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "us-east-1"}
            clients.append(boto3.Session(**keys).client("s3", endpoint_url=store.url()))
        body = clients[0].get_object(Bucket="data", Key=str(index))["Body"]
        window.wait()
        return body.read(), len(clients)

    clients = []
    loader = DataLoader(Indexed(128, fetch), None, num_workers=workers, concurrency=16, collate_fn=tuple)
    assert list(loader) == [(payload(index), 1) for index in range(128)]
    assert len({request.connection for request in store.requests}) <= 17 * (workers or 1)


def test_the_others_begin_as_soon_as_the_first_sample_has_sent_its_request(store, monkeypatch):
    monkeypatch.setattr(pacing, "_PATIENCE", 60)
    http, window = urllib3.PoolManager(), threading.Barrier(4, timeout=20)

    def fetch(index):
        return http.request("GET", f"{store.url()}/data/{index}").data, window.wait()

    assert len(list(DataLoader(Indexed(4, fetch), None, concurrency=4))) == 4


class PadsEachBatch:
    def __init__(self, before=NO_FAULTS, after=NO_FAULTS):
        self.before, self.after, self.transform = before, after, ordered(augment)

    def __len__(self):
        return 60

    def __getitems__(self, indices):
        for index in indices:
            self.before(download(index))
        return [(self.transform(index, self.after), torch.ones(max(indices))) for index in indices]


@pytest.mark.slow
@with_and_without_workers
@pytest.mark.parametrize("concurrency", [4, "auto"])
def test_getitems_gets_whole_batches_and_gives_torchs_bits_through_retries(workers, concurrency, tmp_path, caplog):
    args = {"batch_size": 4, "shuffle": True, "num_workers": workers}
    dataset = PadsEachBatch(Faults(tmp_path, {3: reset}), Faults(tmp_path, {7: reset, 41: reset}, times=2))
    loader = DataLoader(dataset, concurrency=concurrency, backoff=0.001, **args)
    assert run(loader) == run(data.DataLoader(PadsEachBatch(), **args))
    assert loader.stats.retries >= 5 - workers and "ordered()" not in caplog.text


@pytest.mark.slow
@with_and_without_workers
def test_getitems_loses_only_its_bad_sample(workers):
    def epoch(concurrency):
        dataset = PadsEachBatch(after=Faults(plan={9: corrupt}, times=None))
        loader = DataLoader(dataset, 4, num_workers=workers, on_error="skip", concurrency=concurrency)
        return run(loader), [failure.index for failure in loader.stats.failures]

    assert epoch(4) == (epoch(1)[0], [9])


@pytest.mark.parametrize("workers", [0, 1])
def test_getitems_has_as_many_batches_in_flight_as_concurrency_says(workers):
    dataset, window = Indexed(256, int), threading.Barrier(8, timeout=20)
    dataset.__getitems__ = lambda indices: (window.wait(), indices)[1]
    assert torch.cat(list(DataLoader(dataset, 16, num_workers=workers, concurrency=8))).tolist() == list(range(256))


def test_a_hook_after_an_error_in_collate_runs_under_nobody(tmp_path):
    inside, seen, faults = set(), [], Faults(tmp_path, {0: reset})

    def fetch(index):
        inside.add(index)
        time.sleep(0.05)
        inside.remove(index)
        return index

    def collate(samples):
        return faults(samples[0]) or samples

    options = {"concurrency": 4, "backoff": 0, "reinit_fn": lambda dataset: seen.append(len(inside))}
    assert len(list(DataLoader(Indexed(16, fetch), 4, collate_fn=collate, **options))) == 4
    assert seen == [0]


def test_a_hook_does_not_run_under_the_collate_function(tmp_path):
    collating, seen = threading.Event(), []
    faults = Faults(tmp_path, {5: lambda: collating.wait(20) and reset()})

    def collate(samples):
        collating.set()
        time.sleep(0.2 * (samples[0] == 0))
        collating.clear()

    options = {"concurrency": 8, "backoff": 0, "reinit_fn": lambda dataset: seen.append(collating.is_set())}
    assert (
        len(list(DataLoader(Indexed(8, lambda index: faults(index) or index), 4, collate_fn=collate, **options))) == 2
    )
    assert seen == [False]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("in_bulk", [False, True])
def test_a_hook_does_not_run_under_a_batch_that_is_fetched_again(in_bulk, on_error, tmp_path, monkeypatch):
    reading, seen, exclusive = threading.Event(), [], HookLock.exclusive
    faults = Faults(tmp_path, {"collate": reset, 5: reset})

    def is_main():
        return threading.current_thread() is threading.main_thread()

    def ask_during_the_read(*args):
        assert is_main() or reading.wait(20)
        return exclusive(*args)

    def fetch(index):
        if index == 2 and seen and is_main():
            reading.set()
            time.sleep(0.3)
            reading.clear()
        return faults(index) or index

    class InBulk(Indexed):
        def __getitems__(self, indices):
            return list(map(fetch, indices))

    def collate(samples):
        return faults("collate") or samples

    def hook(dataset):
        seen.append(reading.is_set())

    monkeypatch.setattr(HookLock, "exclusive", ask_during_the_read)
    dataset = (InBulk if in_bulk else Indexed)(8, fetch)
    loader = DataLoader(dataset, 4, collate_fn=collate, concurrency=8, backoff=0, reinit_fn=hook, on_error=on_error)
    assert list(loader) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert seen == [False, False]


def test_the_epoch_goes_on_after_ctrl_c_while_a_hook_waits(tmp_path, monkeypatch, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    is_reading, has_hook, is_interrupted = (threading.Event() for _ in range(3))

    def interrupt():
        is_reading.set()
        has_hook.wait(20)
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        is_interrupted.wait(20)

    faults = Faults(tmp_path, {"collate": lambda: is_reading.wait(20) and reset(), 5: interrupt})
    exclusive, options = HookLock.exclusive, {"concurrency": 8, "backoff": 0, "reinit_fn": len}
    monkeypatch.setattr(HookLock, "exclusive", lambda *args: has_hook.set() or exclusive(*args))
    dataset = Indexed(8, lambda index: faults(index) or index)
    batches = iter(DataLoader(dataset, 4, collate_fn=lambda samples: faults("collate") or samples, **options))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    is_interrupted.set()
    assert list(batches) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_threads_end_although_the_dataset_catches_every_error():
    transform = ordered(int)

    def fetch(index):
        while True:
            with contextlib.suppress(Exception):
                return transform(download(index))

    before = set(threading.enumerate())
    assert next(iter(DataLoader(Indexed(40, fetch), None, concurrency=4))) == 0
    wait_for(lambda: set(threading.enumerate()) <= before)


def test_ordered_leaves_a_transform_as_it_was():
    dropout = pickle.loads(pickle.dumps(ordered(torch.nn.Dropout(0.5))))
    dropout.p = 1.0
    assert dropout(torch.ones(9)).sum() == 0
    dropout.eval()
    assert dropout(torch.ones(9)).sum() == 9


def test_threads_take_over_torchs_modes():
    with torch.no_grad():
        assert not any(DataLoader(Indexed(4, lambda index: torch.is_grad_enabled()), None, concurrency=2))


def test_a_batch_sampler_is_read_no_further_ahead_than_the_window_needs():
    drawn = []
    batch_sampler = (drawn.append(start) or range(start, start + 16) for start in range(0, 800, 16))
    assert len(next(iter(DataLoader(range(800), batch_sampler=batch_sampler, concurrency=16)))) == 16
    assert len(drawn) == 5


def test_a_buffer_is_refused_once_its_position_is_seen_to_move():
    buffer = io.BytesIO(bytes(100))
    assert len(list(DataLoader(Indexed(8, lambda index: buffer.getvalue()[index]), 4, concurrency=4))) == 2
    with pytest.raises(ValueError, match="<buffer> is a BytesIO"):
        next(iter(DataLoader(Indexed(8, lambda index: buffer.read(1)), 4, concurrency=4)))


@pytest.mark.slow
def test_a_retry_that_waits_for_a_slow_sample_is_no_stall(tmp_path):
    def slow():
        for _ in range(40):
            heartbeat()
            time.sleep(0.05)

    dataset = Indexed(4, Faults(tmp_path, {0: slow, 1: reset}))
    loader = DataLoader(dataset, None, num_workers=1, concurrency=4, watchdog_timeout=1, reinit_fn=len)
    assert (len(list(loader)), loader.stats.retries, loader.stats.stalls) == (4, 1, 0)


def test_a_stream_is_refused():
    with pytest.raises(ValueError, match="concurrency needs a map-style dataset"):
        DataLoader(AugmentedStream(), concurrency=2)


@with_and_without_workers
def test_per_thread_gives_each_thread_a_client(workers):
    database = per_worker(lambda: sqlite3.connect(":memory:"), per_thread=True)  # it refuses other threads
    dataset = Indexed(40, lambda index: database.execute("select ?", [download(index)]).fetchone()[0])
    assert torch.cat(list(DataLoader(dataset, 4, num_workers=workers, concurrency=4))).tolist() == list(range(40))


@pytest.mark.slow
def test_threads_end_with_the_iterator_and_let_go_of_the_dataset():
    before = set(threading.enumerate())
    batches = iter(DataLoader(augmented(), 4, concurrency=8))
    dataset = weakref.ref(batches.dataset)
    next(batches)
    assert len(set(threading.enumerate()) - before) >= 8
    del batches
    wait_for(lambda: set(threading.enumerate()) <= before)
    gc.collect()
    assert dataset() is None


class Numbering:
    calls = 0

    def __call__(self, index):
        self.calls += 1
        return index, self.calls


@pytest.mark.parametrize("fault", [reset, corrupt])
def test_what_an_ordered_transform_keeps_is_put_back_for_another_try(fault, tmp_path):
    def epoch(**options):
        faults, transform = Faults(tmp_path, {5: fault, 21: fault}, None if fault is corrupt else 1), Numbering()
        faults.rearm()
        dataset = Indexed(32, lambda index: (dataset.transform(index), faults(index))[0])
        dataset.transform = ordered(transform)
        return run(DataLoader(dataset, 8, on_error="skip", **options)), transform.calls

    assert epoch(concurrency=4) == epoch()


def test_an_ordered_transform_does_not_count_the_samples_that_auto_takes_back():
    def fetch(index):
        time.sleep(0.005)
        if index == 100:
            os.chdir(".")
        return dataset.transform(index)[1]

    dataset = Indexed(128, fetch)
    dataset.transform = ordered(Numbering())
    assert torch.cat(list(DataLoader(dataset, 8, concurrency="auto"))).tolist() == list(range(1, 129))


def test_a_counter_that_begins_in_mid_epoch_does_not_count_the_samples_that_auto_takes_back():
    def fetch(index):
        time.sleep(0.005)
        if index >= 100:
            dataset.late += 1
        return dataset.late

    dataset = Indexed(128, fetch)
    dataset.late = 0
    assert torch.cat(list(DataLoader(dataset, 8, concurrency="auto"))).tolist() == [0] * 100 + list(range(1, 29))
