"""Real Lightning jobs: a resumed fit trains on the batches that an unbroken one with torch's loader does."""

import gc
import json
import runpy
import sys

import psutil
import pytest
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities.data import _update_dataloader
from torch.utils.data import DataLoader, DistributedSampler

import resilient_loader
from resilient_loader import StatefulDataLoader
from resilient_loader.options import Options
from tests.checkpoint.test_resume_streams import CountsEpochs
from tests.support import faults
from tests.support.faults import Augmented, AugmentedStream, Faults, is_gone, wait_for
from tests.support.fitting import Model, fit
from tests.support.launching import launch
from tests.support.resuming import indices

pytestmark = [pytest.mark.timeout(300), pytest.mark.filterwarnings("ignore:::lightning", "ignore::DeprecationWarning")]

JOBS = {
    "shuffle": lambda cls: cls(Augmented(length=9), 3, shuffle=True),
    "set_epoch": lambda cls: cls(Augmented(), 3, sampler=DistributedSampler(range(18), 2, 0), num_workers=1),
    "stream": lambda cls: cls(AugmentedStream(length=9), 3),
    "stream with a state": lambda cls: cls(CountsEpochs(length=9), 3),
    "stream in a worker": lambda cls: cls(CountsEpochs(length=9), 3, num_workers=1, persistent_workers=True),
}


def check_resumes(folder, job, moments, validates=False, **options):
    def run(model, cls, **more):
        fit(model, job(cls), DataLoader(range(1)) if validates else None, **options, **more)
        return model

    unbroken = run(Model(), DataLoader).seen
    saving = run(Model(folder, moments), StatefulDataLoader)
    assert saving.seen == unbroken
    for moment in moments:
        path, done = saving.saved[moment]
        assert run(Model(), StatefulDataLoader, resume=path, seed=99).seen == unbroken[done:], moment


@pytest.mark.parametrize("job", JOBS)
def test_resume_in_a_later_epoch_keeps_its_order_and_the_batch_read_ahead(tmp_path, job):
    check_resumes(tmp_path, JOBS[job], [("batch", 1, 1), ("batch", 1, 2)], validates=True)


@pytest.mark.parametrize("job", JOBS)
def test_checkpoint_on_an_epochs_last_batch_or_after_it_gives_the_whole_next_epoch(tmp_path, job):
    check_resumes(tmp_path, JOBS[job], [("batch", 1, 3), ("epoch", 1, None)])


@pytest.mark.parametrize("job", ["shuffle", "stream with a state"])
@pytest.mark.parametrize(
    ("hook", "options"),
    [
        ("validation", {"validates": True}),
        ("epoch", {"max_steps": 9, "max_epochs": -1}),
        ("epoch", {"limit_train_batches": 2}),
    ],
    ids=["after validation", "max_steps", "limit_train_batches"],
)
def test_other_ends_of_an_epoch_resume_too(tmp_path, job, hook, options):
    check_resumes(tmp_path, JOBS[job], [(hook, 1, None)], **options)


@pytest.mark.parametrize("second", [("batch", 1, 1), ("batch", 1, 3), ("epoch", 1, None)], ids=str)
def test_checkpoint_of_a_run_that_resumed_on_a_last_batch_resumes_too(tmp_path, second):
    job = JOBS["shuffle"]
    fit(first := Model(tmp_path, [("batch", 0, 3)]), job(StatefulDataLoader))
    fit(resumed := Model(tmp_path, [second]), job(StatefulDataLoader), resume=first.saved["batch", 0, 3][0])
    path, done = resumed.saved[second]
    fit(third := Model(), job(StatefulDataLoader), resume=path, seed=99)
    assert third.seen == first.seen[3 + done :]


def test_second_resume_of_a_stream_loses_nothing(tmp_path):
    """After the first, Lightning's batch count goes on from the epoch before."""
    job = JOBS["stream with a state"]
    fit(first := Model(tmp_path, [("batch", 0, 3)]), job(StatefulDataLoader))
    fit(second := Model(tmp_path, [("batch", 1, 4)]), job(StatefulDataLoader), resume=first.saved["batch", 0, 3][0])
    fit(third := Model(), job(StatefulDataLoader), resume=second.saved["batch", 1, 4][0])
    assert [(batch[0], batch[4]) for batch, _ in third.seen] == [(batch[0], batch[4]) for batch, _ in first.seen[4:]]


@pytest.mark.parametrize("job", ["shuffle", "stream"])
def test_checkpoint_after_a_fit_that_stopped_in_mid_epoch_goes_on_there(tmp_path, job):
    fit(unbroken := Model(), JOBS[job](DataLoader), max_steps=9)
    fit(Model(), JOBS[job](StatefulDataLoader), max_steps=4).save_checkpoint(tmp_path / "last.ckpt")
    fit(
        resumed := Model(),
        JOBS[job](StatefulDataLoader),
        max_steps=9,
        max_epochs=-1,
        resume=tmp_path / "last.ckpt",
        seed=99,
    )
    assert resumed.seen == unbroken.seen[4:]


def test_shorter_loader_that_is_cycled_goes_on_too(tmp_path):
    def job(cls):
        return {name: cls(Augmented(length=size), 3, shuffle=True) for name, size in [("long", 15), ("short", 6)]}

    check_resumes(tmp_path, job, [("batch", 1, 2), ("batch", 1, 3)], max_epochs=2)


def test_batch_whose_error_ended_the_fit_is_trained_on_after_the_resume(tmp_path):
    dataset, model = Augmented(Faults(tmp_path, {7: faults.corrupt}), 12), Model()
    with pytest.raises(ValueError, match="corrupt"):
        fit(model, StatefulDataLoader(dataset, 3), callbacks=OnExceptionCheckpoint(tmp_path), enable_checkpointing=True)
    fit(model, StatefulDataLoader(dataset, 3), max_epochs=1, resume=tmp_path / "on_exception.ckpt")
    assert indices(batch for batch, _ in model.seen) == list(range(12))


def test_other_batch_size_is_refused_in_mid_epoch_and_allowed_after_it(tmp_path, caplog):
    fit(model := Model(tmp_path, [("batch", 1, 1), ("epoch", 1, None)]), JOBS["shuffle"](StatefulDataLoader))
    with pytest.raises(ValueError, match="batch size is 3, and here it is 9"):
        fit(Model(), StatefulDataLoader(Augmented(length=9), 9), resume=model.saved["batch", 1, 1][0])
    fit(resumed := Model(), StatefulDataLoader(Augmented(length=9), 9), resume=model.saved["epoch", 1, None][0])
    assert indices(batch for batch, _ in resumed.seen) == list(range(9))
    assert "the next epoch is an ordinary one" in caplog.text
    fit(Model(), StatefulDataLoader(Augmented(length=6), 3), resume=model.saved["epoch", 1, None][0])
    assert "starts without the loader's state" in caplog.text


@pytest.mark.parametrize(("before", "after"), [(2, 4), (6, 2), (6, 4)])
def test_epoch_that_is_dealt_out_anew_is_trained_to_its_end_and_validated(tmp_path, before, after):
    def run(batch_size, saves=(), resume=None):
        model, validated = Model(tmp_path, saves), []
        model.validation_step = lambda batch: validated.append(len(model.seen))
        loader = StatefulDataLoader(Augmented(), batch_size, sampler=DistributedSampler(range(24), 1, 0))
        fit(model, loader, DataLoader(range(1)), max_epochs=2, resume=resume)
        return model, indices(batch for batch, _ in model.seen), validated

    first, order, _ = run(before, [("batch", 0, 2), ("batch", 0, 24 // before), ("validation", 0, None)])
    (in_mid_epoch, _), *at_the_end = first.saved.values()
    for path, _ in at_the_end:
        assert run(after, resume=path)[1] == order[24:]
    left, length = (24 - 2 * before) // after, 24 // after
    second, rest, validated = run(after, [("batch", 0, length - left + 1)], in_mid_epoch)
    assert (rest, validated) == (order[2 * before :], [left, left + length])
    ((path, _),) = second.saved.values()
    assert run(before, resume=path)[1] == order[2 * before + after :]


OPTIONS = {
    "reinit_fn": id,
    "isolate": False,
    "keep_shared": [("127.0.0.1", 1)],
    "max_attempts": 2,
    "backoff": 0.5,
    "max_backoff": 1,
    "retry_on": (KeyError,),
    "watchdog_timeout": 9,
    "max_restarts": 1,
    "max_worker_memory": 1 << 40,
    "on_error": "skip",
    "max_failure_rate": 0.5,
    "concurrency": 2,
    "hedge": True,
    "stream_recovery": "approximate",
    "verify": False,
    "sync_ranks": True,
    "on_event": print,
}


@pytest.mark.parametrize(
    ("cls", "more"), [(resilient_loader.DataLoader, {}), (StatefulDataLoader, {"snapshot_every_n_steps": 5})]
)
def test_every_option_survives_the_rebuild(cls, more):
    assert OPTIONS.keys() == Options.__dataclass_fields__.keys()
    loader = cls(Augmented(), 3, num_workers=1, worker_init_fn=abs, **OPTIONS, **more)
    rebuilt = _update_dataloader(loader, sampler := DistributedSampler(range(60), 2, 1))
    assert (type(rebuilt), rebuilt.sampler, rebuilt.worker_init_fn) == (cls, sampler, abs)
    assert {name: getattr(rebuilt, name) for name in OPTIONS | more} == OPTIONS | more


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("cls", [resilient_loader.DataLoader, StatefulDataLoader])
def test_workers_stop_when_the_fit_ends_in_mid_epoch(cls, persistent):
    before, during = set(psutil.Process().children(recursive=True)), set()
    model, loader = Model(), cls(Augmented(), 3, num_workers=2, persistent_workers=persistent)
    model.on_train_batch_start = lambda *_: during.update(psutil.Process().children(recursive=True))
    gc.disable()
    try:
        trainer = fit(model, loader, max_steps=2)
        assert len(during - before) >= 2
        wait_for(lambda: all(is_gone(child.pid) for child in during - before))
    finally:
        gc.enable()
    assert trainer.train_dataloader is loader


TWO_RANKS = """
    import json, os, pathlib
    from resilient_loader import StatefulDataLoader, total_stats
    from tests.support import faults
    from tests.support.fitting import Model, fit

    def run(model, loader, **options):
        fit(model, loader, devices=2, strategy="ddp", max_epochs=2, **options)
        return model

    def loader(plan=()):
        dataset = faults.Augmented(faults.Faults(plan=plan, times=None), 24)
        return StatefulDataLoader(dataset, 3, shuffle=True, num_workers=1, on_error="skip")

    def order(model):
        return [batch[0] for batch, _ in model.seen]

    first = run(Model(".", [("batch", 1, 2), ("batch", 0, 4), ("epoch", 0, None)]), loader())
    report = {"unbroken": order(first), "resumed": []}
    for path, done in first.saved.values():
        resumed = run(Model(), loader(), resume=path, seed=99)
        report["resumed"].append((done, order(resumed), [drawn for _, drawn in resumed.seen]))
    report["skipping"] = order(run(Model(), loader({5: faults.corrupt})))

    class OfThisRank(faults.StatefulStream):
        def __iter__(self):
            return ((index + 100 * int(os.environ["RANK"]), *rest) for index, *rest in super().__iter__())

    stream = run(Model(".", [("batch", 0, 2)]), StatefulDataLoader(OfThisRank(length=12), 3))
    path, done = stream.saved["batch", 0, 2]
    resumed = run(Model(), StatefulDataLoader(OfThisRank(length=12), 3), resume=path)
    report["stream"] = order(stream)[done:], order(resumed)
    pathlib.Path(f"report{os.environ['RANK']}.json").write_text(json.dumps(report))
"""


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    job = launch(folder, TWO_RANKS, ranks=2)
    assert all((folder / f"report{rank}.json").exists() for rank in range(2)), job.stderr
    return job, [json.loads((folder / f"report{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.slow
def test_a_checkpoint_gives_each_rank_its_own_remaining_samples(two_ranks):
    _, reports = two_ranks
    assert sorted(index for report in reports for batch in report["unbroken"][:4] for index in batch) == [*range(24)]
    for report in reports:
        assert [done for done, _, _ in report["resumed"]] == [4, 4, 6]
        for done, order, _ in report["resumed"]:
            assert order == report["unbroken"][done:]


@pytest.mark.slow
def test_ranks_that_were_seeded_alike_still_draw_alike_after_a_resume(two_ranks):
    first, second = ([drawn for _, _, drawn in report["resumed"]] for report in two_ranks[1])
    assert first == second


@pytest.mark.slow
def test_options_work_in_the_loader_that_lightning_rebuilt(two_ranks):
    for report in two_ranks[1]:
        assert report["skipping"] == [[index for index in batch if index != 5] for batch in report["unbroken"]]


@pytest.mark.slow
def test_each_rank_goes_on_in_its_own_stream(two_ranks):
    for rank, report in enumerate(two_ranks[1]):
        unbroken, resumed = report["stream"]
        assert resumed == unbroken and resumed[0][0] // 100 == rank


@pytest.mark.slow
def test_example_stops_and_resumes_to_the_same_weights(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lightning_fit.py", *map(str, arguments)])
        runpy.run_path(str(faults.CHECKOUT / "examples" / "lightning_fit.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()[-1]

    unbroken = run(tmp_path / "a")
    assert run(tmp_path / "b", "--steps", 25) != unbroken
    assert run(tmp_path / "b") == unbroken
