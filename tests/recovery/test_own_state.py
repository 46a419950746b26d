"""A dataset's generators and values, beyond the table: in later epochs, beside hooks, and under the script's hand."""

import contextlib
import itertools
import json
import os
import random
import time

import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader, ordered, per_worker
from resilient_loader.compat.linux import anonymous_file
from resilient_loader.errors import ResourceError, WorkerError
from tests.recovery import datasets
from tests.recovery.datasets import LENGTH, Base, Counts, HasEveryGenerator, Jitter, ShufflesOnFirstUse
from tests.support.faults import NO_FAULTS, Faults, Indexed, corrupt, kill, plain, reset, seed_all
from tests.support.resuming import surprises, through_json

pytestmark = pytest.mark.usefixtures("no_advice_on_draws")

KINDS = [
    *(HasEveryGenerator, datasets.BuildsItsGenerator, datasets.SeedsForEachProcess, datasets.BuildsAGlobalGenerator),
    *(Counts, datasets.CountsBesideACache, datasets.AlsoDrawsForEachSample, datasets.ShufflesManyBehindAFlag),
    *(datasets.DrawsItsSeed, datasets.ShufflesLater, datasets.AddsNoiseOnFirstUse),
]


def epochs(loader, count=2):
    return [plain(batch) for _ in range(count) for batch in loader]


def settings(workers):
    seed_all(0)
    return {"batch_size": 3, "num_workers": workers, "persistent_workers": workers > 0}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_repeated_faults_leave_two_epochs_their_bits(kind, workers, tmp_path):
    expected = epochs(data.DataLoader(kind(), **settings(workers)))
    plan = {1: reset, 4: reset, 7: reset} | ({13: kill, 23: kill} if workers else {})
    faults = Faults(tmp_path, plan, times=2)
    assert epochs(DataLoader(kind(faults), backoff=0, **settings(workers))) == expected
    assert faults.struck() == 2 * len(plan)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stops", [(4, 1, None, None), (8, None, 2, None)], ids=["mid-epoch", "at the last batch"])
def test_checkpoints_leave_two_epochs_their_bits(kind, workers, stops, caplog):
    expected, batches, state, args = epochs(data.DataLoader(kind(), **settings(workers))), [], {}, settings(workers)
    for steps in stops:
        loader = StatefulDataLoader(kind(), **args)
        loader.load_state_dict(state)
        batches += map(plain, itertools.islice(loader, steps))
        state = through_json(loader.state_dict())
    assert batches == expected
    assert not surprises(caplog)


class NoisyCollate:
    def __init__(self, faults=NO_FAULTS):
        self.faults, self.rng = faults, random.Random(0)

    def __call__(self, samples):
        batch = samples, self.rng.random()
        self.faults(samples[0][1])
        return batch


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [HasEveryGenerator, datasets.BuildsItsGenerator, Counts, datasets.Pops])
def test_a_failure_in_collate_undoes_the_whole_batch(kind, workers, tmp_path):
    collate = NoisyCollate(Faults(tmp_path, {0: reset, 6: reset, 12: kill if workers else reset}))
    expected = list(data.DataLoader(kind(), 3, num_workers=workers, collate_fn=NoisyCollate()))
    assert list(DataLoader(kind(), 3, num_workers=workers, collate_fn=collate, backoff=0)) == expected


def reseed(worker):
    data.get_worker_info().dataset.transform = Jitter(worker + 10)


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_generators_from_worker_init_fn_are_carried(context, tmp_path):
    expected = epochs(data.DataLoader(HasEveryGenerator(), 3, num_workers=1, worker_init_fn=reseed), 1)
    dataset = HasEveryGenerator(Faults(tmp_path, {13: kill}))
    loader = DataLoader(dataset, 3, num_workers=1, worker_init_fn=reseed, multiprocessing_context=context)
    assert epochs(loader, 1) == expected


def test_a_hook_that_rebuilds_the_transform_does_not_restart_its_draws(tmp_path):
    dataset = HasEveryGenerator(Faults(tmp_path, {4: reset}, times=2))
    loader = DataLoader(dataset, 3, reinit_fn=HasEveryGenerator.set_up, backoff=0)
    assert epochs(loader) == epochs(data.DataLoader(HasEveryGenerator(), 3))


def test_many_generators_are_put_back_too(tmp_path):
    def make(faults):
        return data.ConcatDataset([data.Subset(HasEveryGenerator(faults), [number % 5]) for number in range(40)])

    loader = DataLoader(make(Faults(tmp_path, {2: reset, 3: reset})), 8, backoff=0)
    assert epochs(loader) == epochs(data.DataLoader(make(NO_FAULTS), 8))


def test_a_generator_that_cannot_be_read_or_copied_fails_nothing():
    class OnAGpu(torch.Generator):
        device = torch.device("cuda")

    class Refuses(random.Random):
        def __reduce__(self):
            raise TypeError

    dataset = Indexed(8, int)
    dataset.noise, dataset.other = OnAGpu(), Refuses()
    assert list(DataLoader(dataset, batch_size=None, num_workers=2)) == list(range(8))


class TestLostSamples:
    def test_the_draw_that_loses_one_does_not_lose_the_next(self):
        rng, truth = random.Random(0), random.Random(0)
        dataset = Indexed(LENGTH, lambda index: corrupt() if rng.random() < 0.3 else index)
        batches = DataLoader(dataset, LENGTH, on_error="skip", max_failure_rate=0.9)
        assert plain(list(batches)) == [[index for index in range(LENGTH) if truth.random() >= 0.3]]

    def test_a_shard_that_cannot_be_read_is_not_replaced_by_the_one_before(self):
        dataset = datasets.NotesTheShardFirst(Faults(None, {12: corrupt}, times=None))
        batches = DataLoader(dataset, 12, on_error="skip", max_failure_rate=0.9)
        assert torch.cat(list(batches)).tolist() == [*range(8), *range(16, 24)]

    def test_the_kept_draws_of_their_batch_reach_a_new_worker(self, tmp_path):
        def run(faults):
            dataset = ShufflesOnFirstUse(lambda index: corrupt() if index == 1 else faults(index))
            return epochs(DataLoader(dataset, 3, num_workers=1, on_error="skip", max_failure_rate=0.5), 1)

        assert run(Faults(tmp_path, {13: kill})) == run(NO_FAULTS)

    def test_their_retries_take_no_item_of_another(self):
        def run(fault):
            dataset = datasets.Pops(Faults(None, {6: fault}, times=None))
            return epochs(DataLoader(dataset, 4, on_error="skip", max_attempts=3, backoff=0), 1)

        assert run(reset) == run(corrupt)


class TestStateThatCausesTheFault:
    class FailsTwice(Base):
        failures = 0

        def compute(self, index):
            if index == 13 and self.failures < 2:
                self.failures += 1
                reset()
            return index

    class FailsOnSomeCalls(Base):
        calls = 0

        def compute(self, index):
            self.calls += 1
            return reset() if self.calls % 5 == 0 else index

    class FailsAtEachIndexOnce(Base):
        def set_up(self):
            self.tried = set()

        def compute(self, index):
            return index if index in self.tried else (self.tried.add(index), reset())

    class FailsOnSomeDraws(Base):
        def set_up(self):
            self.rng = random.Random(1)

        def compute(self, index):
            return reset() if self.rng.random() < 0.3 else index

    class DiesAfterSomeCalls(Base):
        calls = 0

        def compute(self, index):
            self.calls += 1
            return kill() if self.calls > 16 else index

    @pytest.mark.parametrize("failing_calls", [(5, 6), (6, 11), (5, 10)], ids=["other sample", "other line", "same"])
    def test_two_unseen_faults_are_not_taken_for_a_streams_own(self, failing_calls):
        class Scaling(data.IterableDataset):
            def __iter__(self):
                for record in self.records:
                    record[0] *= 10
                    strike()
                    number, record[0] = record[0], record[0] // 10
                    strike()
                    yield number

        def strike():
            if os.write(calls, b"1") and os.fstat(calls).st_size in failing_calls:
                reset()

        stream, calls = Scaling(), anonymous_file(0)
        stream.records = [[number] for number in range(1, 9)]
        with open(calls):
            assert [batch.tolist() for batch in DataLoader(stream, 8, backoff=0)] == [list(range(10, 90, 10))]

    @pytest.mark.parametrize("edits", [True, False])
    def test_two_unseen_faults_in_one_sample_leave_no_edit_and_no_draw(self, edits):
        def epoch(faults):
            def fetch(index):
                records[index] *= 10 if edits else 1
                sample = records[index], random.random()
                return reset() if index == 5 and os.write(calls, b"1") and os.fstat(calls).st_size <= faults else sample

            seed_all(0)
            records, calls = list(range(8)), anonymous_file(0)
            with open(calls):
                return epochs(DataLoader(Indexed(8, fetch), None, backoff=0), 1)

        assert epoch(faults=2) == epoch(faults=0)

    def test_faults_that_only_make_a_folder_are_not_taken_for_the_datasets_own(self, tmp_path):
        def fetch(index):
            records[index] *= 10
            for turn in range(2 * (index == 5)):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(f"{tmp_path}/{turn}")
                    reset()
            return records[index]

        records = list(range(8))
        assert list(DataLoader(Indexed(8, fetch), None, backoff=0)) == list(range(0, 80, 10))

    @pytest.mark.parametrize("workers", [0, 1])
    def test_two_failures_take_three_attempts_and_two_runs_of_the_hook(self, workers, tmp_path):
        def hook(dataset):
            with open(tmp_path / "hooks", "a") as log:
                log.write(str(dataset.failures))

        loader = DataLoader(self.FailsTwice(), None, num_workers=workers, max_attempts=3, reinit_fn=hook, backoff=0)
        assert [value for value, _ in loader] == list(range(LENGTH))
        assert (loader.stats.retries, loader.stats.restarts) == (2, 0)
        assert (tmp_path / "hooks").read_text() == "0" * workers + "12"

    @pytest.mark.parametrize("workers", [0, 1])
    @pytest.mark.parametrize("kind", [FailsOnSomeCalls, FailsAtEachIndexOnce, FailsOnSomeDraws])
    def test_it_is_not_put_back(self, kind, workers):
        loader = DataLoader(kind(), None, num_workers=workers, backoff=0)
        assert [value for value, _ in loader] == list(range(LENGTH))

    def test_a_count_that_kills_each_worker_is_left_out_of_the_last(self):
        assert [value for value, _ in DataLoader(self.DiesAfterSomeCalls(), None, num_workers=1)] == list(range(LENGTH))


class TestTheScriptHasTheLastWord:
    class Reseeded(Base):
        def set_up(self):
            self.rng, self.lazy, self.epoch, self.step = random.Random(0), None, 0, 0

        def set_epoch(self, epoch):
            self.rng.seed(0)
            self.lazy, self.epoch, self.step = None, epoch, 0

        def compute(self, index):
            self.lazy = self.lazy or random.Random(self.epoch)
            self.step += 1
            return self.rng.random() + self.lazy.random() + self.step

    class ShufflesEachEpoch(ShufflesOnFirstUse):
        def set_epoch(self, epoch):
            self.order = None

    @pytest.mark.parametrize("kind", [Reseeded, ShufflesEachEpoch])
    def test_what_it_sets_between_epochs_after_a_load_stays(self, kind):
        first, second = (StatefulDataLoader(kind(), 3) for _ in range(2))
        list(first)
        second.load_state_dict(first.state_dict())
        for loader in (first, second):
            loader.dataset.set_epoch(1)
        assert epochs(second, 1) == epochs(first, 1)

    @pytest.mark.parametrize("kind", [Reseeded, ShufflesEachEpoch])
    @pytest.mark.parametrize("steps", [1, 2])
    def test_a_checkpoint_keeps_what_it_had_set_for_that_epoch(self, kind, steps):
        first, second = (StatefulDataLoader(kind(), 3) for _ in range(2))
        list(first)
        first.dataset.set_epoch(1)
        list(itertools.islice(batches := iter(first), steps))
        second.dataset.set_epoch(1)
        second.load_state_dict(through_json(first.state_dict()))
        assert epochs(second, 1) == plain(list(batches))

    def test_its_draws_since_the_last_batch_are_in_the_checkpoint(self):
        first, second = (StatefulDataLoader(HasEveryGenerator(), 3) for _ in range(2))
        next(batches := iter(first))
        first.dataset.transform()
        second.load_state_dict(first.state_dict())
        assert epochs(second, 1) == plain(list(batches))

    def test_a_loader_in_use_goes_back_to_its_own_state(self):
        loader = StatefulDataLoader(Counts(), 3)
        next(batches := iter(loader))
        state, rest = loader.state_dict(), plain(list(batches))
        loader.load_state_dict(state)
        assert epochs(loader, 1) == rest


class TestConcurrency:
    class Remote(HasEveryGenerator):
        def compute(self, index):
            time.sleep(0.002 * (index * 7 % 5))
            return self.transform()

    @pytest.mark.parametrize("workers", [0, 1])
    def test_ordered_gives_a_serial_runs_bits(self, workers, tmp_path, caplog):
        dataset = self.Remote(Faults(tmp_path, {4: reset} | ({13: kill} if workers else {})))
        dataset.transform = ordered(dataset.transform)
        loader = DataLoader(dataset, 3, num_workers=workers, concurrency=4, backoff=0)
        assert epochs(loader, 1) == epochs(data.DataLoader(HasEveryGenerator(), 3), 1)
        assert "ordered()" not in caplog.text

    def test_draws_outside_it_get_the_warning(self, caplog):
        list(DataLoader(self.Remote(), 3, concurrency=4))
        assert caplog.text.count("ordered()") == 1


class TestVerify:
    """The user vouches for a dataset that cannot be told from one that loses items."""

    def test_a_retry(self, tmp_path):
        def run(**options):
            (faults := Faults(tmp_path, {4: reset})).rearm()
            return [index for index, _ in DataLoader(datasets.RotatesMirrorsBesideNoise(faults), None, **options)]

        with pytest.raises(ResourceError, match=r"dataset\.mirrors.*verify=False") as raised:
            run()
        assert isinstance(raised.value.__cause__, ConnectionResetError)
        assert run(verify=False) == list(range(LENGTH))

    def test_a_resume(self):
        def run(**options):
            first, second = (StatefulDataLoader(datasets.ShufflesEachLargeShard(), 4, **options) for _ in range(2))
            list(itertools.islice(first, 4))
            second.load_state_dict(first.state_dict())
            return len(list(second))

        with pytest.raises(WorkerError, match=r"dataset\.orders.*verify=False"):
            run()
        assert run(verify=False) == 2

    @pytest.mark.parametrize(("workers", "fault"), [(0, reset), (1, reset), (1, kill)])
    def test_the_generators_are_still_put_back(self, workers, fault, tmp_path):
        loader = DataLoader(HasEveryGenerator(Faults(tmp_path, {13: fault})), 3, num_workers=workers, verify=False)
        assert epochs(loader, 1) == epochs(data.DataLoader(HasEveryGenerator(), 3), 1)


def test_a_checkpoint_has_no_text_that_fetching_has_stored():
    class LogsIn(Base):
        def compute(self, index):
            self.token, self.headers = "hunter2", {"Authorization": "hunter2"}

    list(loader := StatefulDataLoader(LogsIn(), 3, collate_fn=list))
    assert "hunter2" not in json.dumps(loader.state_dict())


def test_a_stream_with_a_per_worker_client_goes_on_after_a_kill_between_epochs(tmp_path):
    class Stream(data.IterableDataset):
        def __init__(self):
            self.client, self.faults = per_worker(lambda: [1, 2, 3]), Faults(tmp_path, {0: kill})

        def __iter__(self):
            if (tmp_path / "armed").exists():
                self.faults(0)
            yield from self.client

    loader = DataLoader(Stream(), batch_size=None, num_workers=1, persistent_workers=True)
    assert list(loader) == [1, 2, 3]
    (tmp_path / "armed").touch()
    assert list(loader) == [1, 2, 3]
    assert loader.stats.restarts == 1
