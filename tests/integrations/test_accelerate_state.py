"""`save_state` and `load_state`, and Trainer's checkpoints, go on with an unbroken run's batches."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
from accelerate import Accelerator, data_loader, skip_first_batches
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import resilient_loader
from resilient_loader import StatefulDataLoader, StatefulTrainerMixin, install, uninstall
from resilient_loader.reporting import Reporter
from tests.support.accelerating import Tokens, TokenStream, check_save_state, check_two_loaders, fit, start, train
from tests.support.faults import (
    CHECKOUT,
    Augmented,
    AugmentedStream,
    Faults,
    StatefulStream,
    corrupt,
    kill,
    plain,
    reset,
)
from tests.support.resuming import indices

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    monkeypatch.setattr("resilient_loader.integrations.patching._reporter", Reporter())
    yield
    uninstall()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def warnings_of(caplog):
    return [
        record.message
        for record in caplog.records
        if record.name == "resilient_loader" and "needs a replay" not in record.message
    ]


def shuffled(cls, **options):
    return cls(Augmented(length=14), 3, shuffle=True, **options)


def hugging_face_stream():
    import datasets

    return datasets.Dataset.from_dict({"index": range(14)}).to_iterable_dataset(4).shuffle(seed=0, buffer_size=3)


JOBS = {
    "shuffled": (shuffled, {}),
    "seedable": (shuffled, {"use_seedable_sampler": True}),
    "dispatched": (shuffled, {"dispatch_batches": True}),
    "set_epoch": (lambda cls: cls(Augmented(), 3, sampler=DistributedSampler(range(14), 1, 0)), {}),
    "hugging face": (lambda cls: cls(hugging_face_stream(), 3), {}),
    "stream": (lambda cls: cls(AugmentedStream(length=14), 3), {}),
    "stateful stream": (lambda cls: cls(StatefulStream(length=14), 3), {}),
    "undispatched stream": (lambda cls: cls(StatefulStream(length=12), 3), {"dispatch_batches": False}),
}


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    ("cls", "stateful"),
    [(StatefulDataLoader, False), (resilient_loader.DataLoader, True), (DataLoader, True)],
)
def test_load_state_gives_an_unbroken_runs_batches(tmp_path, caplog, job, cls, stateful):
    make, configuration = JOBS[job]
    check_save_state(tmp_path, make, [1, -3, -2, -1], cls, stateful, **configuration)
    assert warnings_of(caplog) == []


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_load_state_with_workers(tmp_path, persistent):
    check_save_state(tmp_path, lambda cls: shuffled(cls, num_workers=2, persistent_workers=persistent), [-3, -1])


def test_loader_that_was_idle_since_a_resume_does_not_set_the_generators_back(tmp_path):
    check_two_loaders(tmp_path, lambda cls: (shuffled(cls), shuffled(cls)))


def test_zipped_loaders_both_go_on_with_the_same_augmentations(tmp_path):
    check_two_loaders(tmp_path, lambda cls: (shuffled(cls), shuffled(cls)), zipped=True)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_loaders_that_share_a_generator_shuffle_as_in_an_unbroken_run(tmp_path, workers):
    def make(cls):
        generator = torch.Generator().manual_seed(0)
        return shuffled(cls, generator=generator, num_workers=workers), shuffled(cls, generator=generator)

    check_two_loaders(tmp_path, make)


@pytest.mark.parametrize("cls", [resilient_loader.DataLoader, DataLoader])
def test_use_stateful_dataloader_is_protected_with_the_options_given(tmp_path, cls):
    faults, options = Faults(tmp_path, {2: corrupt, 7: kill}), {"retry_on": ValueError}
    install(**options if cls is DataLoader else {})
    loader = cls(Augmented(faults, 12), 3, num_workers=1, **{} if cls is DataLoader else options)
    _, prepared = start(lambda _: loader, cls, 0, use_stateful_dataloader=True)
    assert indices(map(plain, prepared)) == list(range(12)) and faults.struck() == 2


def take(loader, steps):
    return plain(list(itertools.islice(loader, steps)))


@pytest.mark.parametrize("way", ["load_state", "and skip_first_batches", "the original", "before prepare"])
def test_little_is_read_again_and_a_resumed_job_can_be_resumed(tmp_path, way):
    def job(state=None):
        original = StatefulDataLoader(Tokens(), 3, shuffle=True)
        original.load_state_dict(state or {})
        return original, *start(lambda _: original, None, 1)

    unbroken = take(job()[2], None)
    original, accelerator, loader = job()
    seen = take(loader, 2)
    for _ in range(2):
        accelerator.save_state(tmp_path)
        state = original.state_dict()
        original, accelerator, loader = job(state if way == "before prepare" else None)
        if way == "the original":
            original.load_state_dict(state)
        elif way != "before prepare":
            accelerator.load_state(tmp_path)
        seen += take(skip_first_batches(loader, len(seen)) if "skip" in way else loader, 2)
        assert (
            len(set(loader.dataset.read)) <= 15
        )  # with the batch that Accelerate has read ahead, and two for the check
    assert seen == unbroken[:6]


def test_skipping_to_another_step_drops_the_loaded_state(tmp_path, caplog):
    accelerator, loader = start(lambda cls: cls(range(8), 2), StatefulDataLoader, 1)
    take(loader, 1)
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert take(skip_first_batches(loader, 3), None) == [[6, 7]]
    assert loader.state_dict() == {} and "call skip_first_batches again" in caplog.text
    assert len(take(loader, None)) == 4


def test_state_after_an_error_has_the_batch_that_was_read_ahead(tmp_path):
    def make(cls):
        return cls(Augmented(Faults(tmp_path, {5: corrupt}), 8), 2)

    loader, seen = start(make, StatefulDataLoader, 1)[1], []
    with pytest.raises(ValueError, match="corrupt"):
        seen.extend(map(plain, loader))
    resumed = start(make, StatefulDataLoader, 1)[1]
    resumed.load_state_dict(loader.state_dict())
    assert indices(seen + take(resumed, None)) == list(range(8))


@pytest.mark.parametrize("make", [lambda cls: cls(range(14), 3), lambda cls: cls(StatefulStream(length=14), 3)])
def test_checkpoint_from_before_the_import_was_changed_loads(tmp_path, make):
    def first_column(batches):
        return [batch[0] for batch in batches]

    accelerator, loader = start(make, DataLoader, 1, use_stateful_dataloader=True)
    batches = iter(loader)
    take(batches, 2)
    accelerator.save_state(tmp_path)
    accelerator, loader = start(make, resilient_loader.DataLoader, 1, use_stateful_dataloader=True)
    accelerator.load_state(tmp_path)
    assert first_column(take(loader, None)) == first_column(take(batches, None))


def test_unknown_version_of_accelerate_is_named_once_and_stays_protected(tmp_path, monkeypatch, caplog):
    monkeypatch.delattr(data_loader, "skip_first_batches")
    for _ in range(2):
        loader = start(lambda cls: cls(Augmented(Faults(tmp_path, {1: reset}), 4), 2), StatefulDataLoader, 1)[1]
        assert len(train(loader)) == 6
    assert caplog.text.count("cannot follow this version of Accelerate") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "workers", "steps"), [(Tokens, 0, [2, 6, 7]), (TokenStream, 0, [4, 6, 7]), (Tokens, 1, [4])]
)
def test_trainer_with_the_mixin_goes_on_as_an_unbroken_one(tmp_path, caplog, dataset, workers, steps):
    options = {"dataloader_num_workers": workers, "mixins": [StatefulTrainerMixin]}
    unbroken = fit(tmp_path / "plain", dataset(), dataloader_num_workers=workers)
    assert fit(tmp_path, dataset(), **options) == unbroken
    for step in steps:
        assert (
            fit(tmp_path / "later", data := dataset(), tmp_path / f"checkpoint-{step}", **options)
            == unbroken[2 * step :]
        )
        # A batch is read ahead, and a few are read again as a check. So short a stream is checked from its start.
        assert isinstance(data, IterableDataset) or len(set(data.read)) <= 4 * (8 - step) + 12
    assert warnings_of(caplog) == []


@pytest.mark.slow
def test_trainer_with_the_mixin_takes_a_checkpoint_without_the_loaders_state(tmp_path):
    fit(tmp_path, Tokens())
    expected = fit(tmp_path / "plain", Tokens(), tmp_path / "checkpoint-2")
    assert fit(tmp_path / "ours", Tokens(), tmp_path / "checkpoint-2", [StatefulTrainerMixin]) == expected
    assert len(fit(tmp_path / "later", Tokens(), tmp_path / "ours/checkpoint-3", [StatefulTrainerMixin])) == 10


@pytest.mark.slow
def test_trainer_with_another_batch_size_is_told_a_remedy_that_works(tmp_path):
    fit(tmp_path, Tokens(), None, [StatefulTrainerMixin], max_steps=1)
    checkpoint, options = tmp_path / "checkpoint-1", {"per_device_train_batch_size": 3, "max_steps": 2}
    with pytest.raises(ValueError, match=r"its batch size is 2, and here it is 3\. .* dl_state_dict files"):
        fit(tmp_path / "later", Tokens(), checkpoint, [StatefulTrainerMixin], **options)
    (checkpoint / "dl_state_dict.bin").unlink()
    resumed = fit(tmp_path / "later", Tokens(), checkpoint, [StatefulTrainerMixin], **options)
    assert resumed == fit(tmp_path / "plain", Tokens(), checkpoint, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(2, 4), (3, 2)])
def test_trainer_with_another_accumulation_goes_on_at_the_true_place(before, after, tmp_path):
    options = {"mixins": [StatefulTrainerMixin], "max_steps": 6}
    unbroken = fit(tmp_path, Tokens(), gradient_accumulation_steps=before, **options)
    resumed = fit(tmp_path / "later", Tokens(), tmp_path / "checkpoint-1", gradient_accumulation_steps=after, **options)
    expected, actual = ([[int(row[0]) for row in rows] for rows, _ in seen] for seen in (unbroken[before:], resumed))
    assert actual[:8] == expected[:8]


@pytest.mark.parametrize("next_epoch", [None, 1])
def test_after_a_break_a_resume_warns_unless_the_script_begins_a_later_epoch(next_epoch, caplog):
    loader, resumed = (start(lambda cls: cls(range(8), 2), StatefulDataLoader, 1)[1] for _ in range(2))
    take(loader, 1)
    resumed.load_state_dict(loader.state_dict())
    next_epoch and resumed.set_epoch(next_epoch)
    assert (len(take(resumed, None)), "left by break" in caplog.text) == ((4, False) if next_epoch else (3, True))


def test_a_stock_loader_under_a_stateful_installation_is_followed_when_it_is_prepared():
    install(stateful=True)
    loader, resumed = (Accelerator(cpu=True).prepare(DataLoader(range(8), 2)) for _ in range(2))
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed, None) == take(batches, None) == take(skip_first_batches(loader, 1), None)


@pytest.mark.slow
def test_unknown_version_of_trainer_is_named_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("resilient_loader.integrations.trainer._RELIED_ON", {"_gone": "checkpoint"})
    assert len(fit(tmp_path, Tokens(), mixins=[StatefulTrainerMixin], max_steps=1)) == 2
    (warning,) = warnings_of(caplog)
    assert "has no Trainer._gone" in warning


TWO_RANKS = """
import itertools, pathlib, sys
import pytest, torch
from torch.utils.data import DataLoader
from resilient_loader import StatefulDataLoader, StatefulTrainerMixin, uninstall
from tests.support.accelerating import Tokens, TokenStream, check_save_state, fit, start, train
from tests.support.faults import Augmented, AugmentedStream, StatefulStream

folder = pathlib.Path(sys.argv[1])

def shuffled(cls, **options):
    return cls(Augmented(length=29), 3, shuffle=True, **options)

def stream(cls):
    return cls(StatefulStream(length=29), 3)

for number, (make, configuration) in enumerate([
    (shuffled, {}),
    (shuffled, {"cls": DataLoader}),
    (shuffled, {"dispatch_batches": True}),
    (lambda cls: shuffled(cls, num_workers=1), {"stateful": False}),
    (lambda cls: shuffled(cls, num_workers=1, persistent_workers=True), {"dispatch_batches": True}),
    (stream, {}),
    (stream, {"dispatch_batches": False}),
    (lambda cls: cls(AugmentedStream(length=29), 4), {"split_batches": True}),
]):
    print("job", number, file=sys.stderr)
    check_save_state(folder / f"job-{number}", make, [-3, -1], **configuration)
    uninstall()

def saved_by_first_rank(make, step, **configuration):
    accelerator, loader = start(make, StatefulDataLoader, 1, **configuration)
    save = lambda done: done == step and accelerator.is_main_process and accelerator.save_state(folder / "first")
    unbroken = train(loader, 0, save)
    accelerator.wait_for_everyone()
    accelerator, loader = start(make, StatefulDataLoader, 50, **configuration)
    accelerator.load_state(folder / "first")
    resumed = train(loader, unbroken[step][0])
    assert [each[1][0] for each in resumed] == [each[1][0] for each in unbroken[step:]]

for make, step in [(shuffled, 7), (shuffled, 10), (stream, 7)]:
    saved_by_first_rank(make, step)
if torch.distributed.get_rank():
    loader = start(stream, StatefulDataLoader, 1, dispatch_batches=False)[1]
    with pytest.raises(ValueError, match="Call save_state on every rank"):
        loader.load_state_dict(torch.load(folder / "first/dl_state_dict.bin"))

for dataset in Tokens, TokenStream:
    unbroken = fit(folder / "plain", dataset(), max_steps=6)
    assert fit(folder / "ours", dataset(), None, [StatefulTrainerMixin], max_steps=6) == unbroken
    torch.distributed.barrier()
    resumed = fit(folder / "later", dataset(), folder / "ours/checkpoint-4", [StatefulTrainerMixin], max_steps=6)
    assert resumed == unbroken[8:]

(folder / f"done-{torch.distributed.get_rank()}").touch()
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_two_ranks_go_on_as_unbroken_ones(tmp_path):
    (tmp_path / "train.py").write_text(TWO_RANKS)
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *rendezvous, "--nproc-per-node=2", "train.py", tmp_path]
    search_path = os.pathsep.join([str(CHECKOUT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": search_path}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=220)
    assert result.returncode == 0, result.stderr
    assert sorted(path.name for path in tmp_path.glob("done-*")) == ["done-0", "done-1"]

    accelerator, loader = start(lambda cls: cls(Augmented(length=29), 3, shuffle=True), StatefulDataLoader, 1)
    with pytest.raises(ValueError, match="its world size is 2, and here it is 1"):
        accelerator.load_state(tmp_path / "job-0/8")
    accelerator.load_state(tmp_path / "job-0/10")  # from an epoch's end
    assert sorted(indices(take(loader, None))) == list(range(29))
