"""Accelerate and Transformers' Trainer build stock loaders of their own. Those must be protected too."""

import copy
import os
import pickle
import subprocess
import sys

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, default_collate

import resilient_loader
from resilient_loader import install, uninstall
from resilient_loader.reporting import Reporter
from tests.support.faults import CHECKOUT, Augmented, AugmentedStream, Faults, corrupt, kill, reset, run

each_dataset = pytest.mark.parametrize("dataset", [Augmented, AugmentedStream])


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    monkeypatch.setattr("resilient_loader.integrations.patching._reporter", Reporter())
    yield
    uninstall()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def prepare(loader, **configuration):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration)).prepare(loader)


def resumed(loader):
    return skip_first_batches(prepare(loader), 2)


each_rebuild = pytest.mark.parametrize(
    "rebuild", [prepare, resumed, lambda loader: skip_first_batches(loader, 2)], ids=["prepare", "both", "skip"]
)


@pytest.mark.slow
@each_dataset
@each_rebuild
def test_install_protects_accelerates_copies(tmp_path, dataset, rebuild):
    expected = run(rebuild(DataLoader(dataset(), 4, num_workers=2)))
    faults = Faults(tmp_path, {20: reset, 41: kill})
    install()
    assert run(rebuild(DataLoader(dataset(faults), 4, num_workers=2))) == expected
    assert faults.struck() == 2


@pytest.mark.slow
@each_dataset
@each_rebuild
@pytest.mark.parametrize("installed", [False, True])
def test_our_loader_keeps_its_options_and_its_stats(tmp_path, dataset, rebuild, installed):
    options = {"batch_size": 4, "shuffle": dataset is Augmented, "num_workers": 2}
    expected = run(rebuild(DataLoader(dataset(), **options)), epochs=2)
    if installed:
        install(max_attempts=1, max_restarts=0)
    faulty, events = dataset(Faults(tmp_path, {20: corrupt, 41: kill})), []
    loader = resilient_loader.DataLoader(faulty, **options, retry_on=ValueError, on_event=events.append)
    assert run(rebuild(loader), epochs=2) == expected
    assert sorted(event.kind for event in events) == ["restart", "retry"]
    assert (loader.stats.retries, loader.stats.restarts) == (1, 1)


def test_options_that_install_refuses_survive_too():
    dataset = Augmented(Faults(plan={5: corrupt}, times=None), length=8)
    batches = BatchSampler(SequentialSampler(dataset), 4, drop_last=False)
    prepared = prepare(resilient_loader.DataLoader(dataset, batch_sampler=batches, on_error="skip"))
    assert [batch[0].tolist() for batch in prepared] == [[0, 1, 2, 3], [4, 6, 7]]
    assert [failure.index for failure in prepared.stats.failures] == [5]


def test_preparing_our_loader_changes_no_other_loader_and_no_collate_fn(tmp_path):
    loader = resilient_loader.DataLoader(Augmented())
    assert prepare(loader).collate_fn is loader.collate_fn is default_collate
    assert not hasattr(loader, "_is_accelerate_prepared")
    with pytest.raises(ConnectionResetError):
        list(prepare(DataLoader(Augmented(Faults(tmp_path, {7: reset})))))


def uninstalled(loader):
    uninstall()
    return skip_first_batches(loader, 0)


@pytest.mark.parametrize("again", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader)), uninstalled])
def test_prepared_loader_keeps_its_options_when_it_is_copied_again(tmp_path, again):
    prepared = prepare(resilient_loader.DataLoader(Augmented(Faults(tmp_path, {7: corrupt})), retry_on=ValueError))
    assert run(again(prepared)) == run(prepare(DataLoader(Augmented())))


def test_options_survive_after_another_library_has_restored_torchs_class(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # as Lightning does around `train_dataloader()`
        patch.setattr(DataLoader, "__setattr__", DataLoader.__setattr__)
        prepare(resilient_loader.DataLoader(Augmented()))
    assert len(list(prepare(resilient_loader.DataLoader(Augmented(Faults(tmp_path, {7: reset})))))) == 60


def test_reinit_fn_is_given_the_users_stream_and_not_accelerates_shard(tmp_path):
    stream, given = AugmentedStream(Faults(tmp_path, {21: reset}), length=24), []
    loader = resilient_loader.DataLoader(stream, 4, reinit_fn=given.append)
    shard = skip_first_batches(prepare_data_loader(loader, num_processes=2, process_index=1), 1)
    assert [batch[0].tolist() for batch in shard] == [[12, 13, 14, 15], [20, 21, 22, 23]]
    assert given == [stream]


class Tokens(Augmented):
    def __getitem__(self, index):
        tokens = torch.randint(16, (6,))
        self.faults(index)
        return {"input_ids": tokens, "labels": tokens}


def train(folder, faults, checkpoint=None):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    size = {"vocab_size": 16, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**size, bos_token_id=0, eos_token_id=0))
    schedule = {"num_train_epochs": 2, "per_device_train_batch_size": 4, "save_steps": 3, "learning_rate": 0.01}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments(folder, dataloader_num_workers=2, **schedule, **quiet)
    Trainer(model, arguments, train_dataset=Tokens(faults, length=24)).train(checkpoint)
    return {name: weights.tolist() for name, weights in model.state_dict().items()}


@pytest.mark.slow
def test_trainer_under_install_ends_with_faultless_weights_also_from_a_checkpoint(tmp_path):
    checkpoint = str(tmp_path / "faultless/checkpoint-3")
    whole, from_checkpoint = train(tmp_path / "faultless", Faults()), train(tmp_path / "later", Faults(), checkpoint)
    faults = Faults(tmp_path, {3: reset, 11: kill})
    install()
    assert train(tmp_path / "faulty", faults) == whole
    assert faults.struck() == 2
    faults.rearm()
    assert train(tmp_path / "faulty", faults, checkpoint) == from_checkpoint
    assert faults.struck() == 2


TWO_RANKS = """
import pathlib, sys, tempfile
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import gather_object
import resilient_loader
from tests.support.faults import Augmented, AugmentedStream, Faults, kill, reset, run, seed_all

def epoch(cls, dataset, dispatch):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
    seed_all(1)
    return run(accelerator.prepare(cls(dataset, 4, shuffle=isinstance(dataset, Augmented), num_workers=2)))

for dataset, dispatch in [(Augmented, False), (AugmentedStream, False), (AugmentedStream, True)]:
    expected = epoch(torch.utils.data.DataLoader, dataset(length=48), dispatch)
    shares = gather_object([[index for batch, *_ in expected for index in batch[0]]])
    assert [len(share) for share in shares] == [24, 24] and sorted(sum(shares, [])) == list(range(48)), shares
    for cls in (resilient_loader.DataLoader, torch.utils.data.DataLoader):
        if cls is torch.utils.data.DataLoader:
            resilient_loader.install()
        faults = Faults(tempfile.mkdtemp(dir=sys.argv[1]), {shares[0][9]: reset, shares[1][17]: kill})
        assert epoch(cls, dataset(faults, length=48), dispatch) == expected, (cls, dataset, dispatch)
        assert sum(gather_object([faults.struck()])) >= 2
        resilient_loader.uninstall()
pathlib.Path(sys.argv[1], f"done-{torch.distributed.get_rank()}").touch()
torch.distributed.barrier()  # or torch 2.6 may deadlock: it joins gloo's threads while they wait for the GIL
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_two_ranks_get_torchs_shards_through_faults(tmp_path):
    (tmp_path / "train.py").write_text(TWO_RANKS)
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *rendezvous, "--nproc-per-node=2", "train.py", tmp_path]
    search_path = os.pathsep.join([str(CHECKOUT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": search_path}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=220)
    assert result.returncode == 0, result.stderr
    assert sorted(path.name for path in tmp_path.glob("done-*")) == ["done-0", "done-1"]
