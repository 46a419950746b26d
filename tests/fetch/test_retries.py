"""A transient error costs one retry of one sample; any other arrives as the user's own."""

import collections
import errno
import os
import random
import subprocess
import traceback
import urllib.error

import numpy as np
import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader, is_transient, per_worker, random_state, total_stats
from resilient_loader.options import Options
from resilient_loader.retry.policy import RetryPolicy
from tests.support.faults import Augmented, Faults, Indexed, corrupt, notes, plain, reset, run, seed_all


@pytest.fixture(params=[0, 2], ids=["no workers", "workers"])
def workers(request):
    return request.param


def raised(loader):
    with pytest.raises(Exception) as caught:
        list(loader)
    return caught.value


def test_retries_keep_the_bits(workers, tmp_path):
    args = {"batch_size": 8, "shuffle": True, "num_workers": workers}
    loader = DataLoader(Augmented(Faults(tmp_path, dict.fromkeys(range(0, 60, 7), reset), times=2)), backoff=0, **args)
    assert run(loader) == run(data.DataLoader(Augmented(), **args))
    assert (loader.stats.retries, loader.stats.restarts, loader.stats.samples) == (18, 0, 60)


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: data.Subset(dataset, range(16))])
def test_a_sample_that_succeeded_is_not_run_again(workers, wrap, tmp_path):
    faults, calls = Faults(tmp_path, {5: reset}), collections.Counter()

    def fetch(index):
        faults(index)
        calls[index] += 1
        return calls[index] + random.random()

    assert torch.cat(list(DataLoader(wrap(Indexed(16, fetch)), 8, num_workers=workers))).max() < 2


@pytest.mark.parametrize("draw", [lambda: torch.rand(()).item(), random.random, np.random.randn])
def test_a_generator_first_used_late_in_the_failing_batch_keeps_its_bits(workers, draw, tmp_path):
    def loader(cls, faults):
        return cls(Indexed(6000, lambda i: (draw() if i > 5010 else 0.0, faults(i))[0]), 100, num_workers=workers)

    assert run(loader(DataLoader, Faults(tmp_path, {5020: reset}))) == run(loader(data.DataLoader, Faults()))


def test_another_bit_generator_for_numpy_is_restored_too(workers, tmp_path):
    def loader(cls, faults):
        def use_pcg(worker):
            np.random.set_bit_generator(np.random.PCG64(worker))

        use_pcg(9)
        return plain(list(cls(Indexed(8, lambda i: (np.random.randn(), faults(i))[0]), worker_init_fn=use_pcg, **args)))

    args, original = {"batch_size": 4, "num_workers": workers}, np.random.get_bit_generator()
    try:
        assert loader(DataLoader, Faults(tmp_path, {2: reset})) == loader(data.DataLoader, Faults())
    finally:
        np.random.set_bit_generator(original)


def test_a_transient_error_in_collate_is_retried(workers, tmp_path):
    def loader(cls, faults):
        return cls(Augmented(), 8, num_workers=workers, collate_fn=lambda s: faults(s[0][0]) or data.default_collate(s))

    assert run(loader(DataLoader, Faults(tmp_path, {8: reset}))) == run(loader(data.DataLoader, Faults()))


class InBulk(Augmented):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_getitems_is_retried_whole_and_its_bad_sample_is_named(workers, tmp_path):
    loader = DataLoader(InBulk(Faults(tmp_path, {11: reset})), 8, num_workers=workers)
    assert run(loader) == run(data.DataLoader(InBulk(), 8, num_workers=workers))
    assert "index 11." in notes(raised(DataLoader(InBulk(Faults(None, {11: corrupt}, None)), 8, num_workers=workers)))


def test_attempts_run_out(workers):
    loader = DataLoader(Indexed(1, lambda i: reset()), num_workers=workers, max_attempts=4, backoff=0)
    error = raised(loader)
    assert (type(error), error.errno, loader.stats.retries) == (ConnectionResetError, errno.ECONNRESET, 3)
    assert "index 0" in notes(error) and "4 attempts" in notes(error)
    assert is_transient(error)


@pytest.mark.parametrize("retry_on", [ValueError, (KeyError, ValueError), lambda error: "corrupt" in str(error)])
def test_retry_on_adds_errors(workers, retry_on, tmp_path):
    loader = DataLoader(Augmented(Faults(tmp_path, {3: corrupt})), 8, num_workers=workers, retry_on=retry_on)
    assert (len(list(loader)), loader.stats.retries) == (8, 1)


def test_an_error_uses_up_its_batch_and_the_rest_equals_torchs(workers):
    def outcomes(cls):
        seed_all(1)
        batches, seen = iter(cls(Augmented(Faults(None, {10: corrupt}, None)), 8, num_workers=workers)), []
        for _ in range(8):
            try:
                seen.append(plain(next(batches)))
            except ValueError:
                seen.append("error")
        return seen, next(batches, "end")

    assert outcomes(DataLoader) == outcomes(data.DataLoader)


class Awkward(Exception):
    def __init__(self, *, code, handle):
        super().__init__(f"code {code}")
        self.code, self.handle = code, handle


def make_local_class():
    class Local(KeyError):
        pass

    return Local


LOCAL = make_local_class()
ERRORS = {
    "keywords": (lambda: Awkward(code=7, handle=(n for n in ())), "code"),
    "local class": (lambda: LOCAL("key"), "args"),
    "filename": (lambda: FileNotFoundError(errno.ENOENT, "gone", "a.png"), "filename"),
    "urllib": (lambda: urllib.error.HTTPError("http://127.0.0.1/a", 404, "no", {}, open(os.devnull)), "code"),  # noqa: SIM115
    "unicode": (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), "object"),
    "process": (lambda: subprocess.CalledProcessError(3, ["ffmpeg"], stderr=b"oops"), "stderr"),
}


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_keeps_its_type_fields_and_traceback(workers, name):
    make, field = ERRORS[name]

    def the_users_function(index):
        raise make()

    loader = DataLoader(Indexed(50, the_users_function), sampler=[42], num_workers=workers)
    error, original = raised(loader), make()
    assert (type(error), str(error), getattr(error, field)) == (type(original), str(original), getattr(original, field))
    assert "index 42" in notes(error)
    assert "the_users_function" in "".join(traceback.format_exception(error))
    assert loader.stats.retries == loader.stats.restarts == 0


def test_stop_iteration_from_a_sample_does_not_end_the_epoch(workers):
    error = raised(DataLoader(Indexed(9, lambda i: next(iter(())) if i == 4 else i), 2, num_workers=workers))
    assert type(error) is RuntimeError and "index 4" in notes(error)


class Hooked(Augmented):
    def __init__(self, faults, diary):
        super().__init__(faults, length=4)
        self.diary = diary

    def reinit_resources(self):
        self.diary.append("method")
        torch.rand(1), random.random(), np.random.rand()

    def __getitem__(self, index):
        return super().__getitem__(index), " ".join(self.diary)


def test_hooks_run_at_the_start_and_before_each_retry_and_their_draws_are_undone(workers, tmp_path):
    def loader(cls, faults, **args):
        diary = []
        dataset = data.ConcatDataset([data.Subset(Hooked(faults, diary), range(4))])
        if cls is DataLoader:
            args["reinit_fn"] = lambda given: diary.append("function" if given is dataset else "?")
        return run(cls(dataset, 4, num_workers=workers, worker_init_fn=lambda worker: diary.append("init"), **args))

    (((samples, diaries), *_),) = loader(DataLoader, Faults(tmp_path, {2: reset}))
    start = ["method", "function", "init"] if workers else []
    assert [diary.split() for diary in diaries] == [start] * 2 + [start or ["method", "function"]] * 2
    assert samples == loader(data.DataLoader, Faults())[0][0][0]


def test_a_broken_hook_is_raised_whatever_on_error_says(workers):
    dataset = Indexed(8, lambda i: reset())
    error = raised(DataLoader(dataset, num_workers=workers, on_error="skip", reinit_fn=lambda dataset: 1 / 0))
    assert type(error) is ZeroDivisionError and "reinit_fn" in notes(error)


def test_worker_init_fn_is_retried_on_the_dataset_as_it_was(workers, tmp_path):
    faults, dataset = Faults(tmp_path, {0: reset}), Indexed(4, lambda i: dataset.offset)
    dataset.offset = 0

    def shift(worker):
        dataset.offset += 1
        faults(worker)

    assert list(DataLoader(dataset, None, num_workers=workers, worker_init_fn=shift)) == [int(workers > 0)] * 4


def test_per_worker_builds_once_in_each_process_and_again_before_a_retry(workers, tmp_path):
    faults, serial = Faults(tmp_path, {4: reset}), iter(range(100))
    client = per_worker(lambda: {"pid": os.getpid(), "serial": next(serial), "noise": random.random()})
    assert client["serial"] == 0
    dataset = Indexed(8, lambda i: faults(i) or (client["pid"] == os.getpid(), client["serial"]))
    own, serials = zip(*DataLoader(dataset, None, num_workers=workers), strict=True)
    assert all(own)
    assert list(serials) == ([1] * 8 if workers else [0, 0, 0, 0, 1, 1, 1, 1])


def test_retries_are_logged_counted_and_summarised_without_secrets(workers, tmp_path, caplog):
    def leak():
        raise ConnectionError("GET https://user:hunter2@127.0.0.1/a.png?X-Amz-Signature=hunter2 failed")

    events, before = [], total_stats().retries
    dataset = Augmented(Faults(tmp_path, dict.fromkeys(range(20), leak)))
    list(DataLoader(dataset, 8, num_workers=workers, backoff=0, on_event=events.append))
    assert sorted(event.index for event in events) == list(range(20))
    assert {(event.kind, type(event.error)) for event in events} == {("retry", ConnectionError)}
    assert total_stats().retries - before == 20
    assert len(caplog.messages) == 4 and caplog.messages[-1].startswith("17 more")
    assert "https://127.0.0.1/a.png failed" in caplog.text and "hunter2" not in caplog.text


def test_a_broken_on_event_does_not_end_the_epoch(workers, tmp_path, caplog):
    loader = DataLoader(Augmented(Faults(tmp_path, {3: reset})), 8, num_workers=workers, on_event=lambda event: 1 / 0)
    assert len(list(loader)) == 8
    assert "on_event raised" in caplog.text


def test_the_default_waits_add_up_as_documented_and_draw_nothing():
    policy, before = RetryPolicy(Options()), random_state.save()
    assert 128 <= sum(policy.delay(OSError(), failures) for failures in range(1, 15)) <= 171.2
    assert random_state.save() == before
