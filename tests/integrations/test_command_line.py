"""`python -m resilient_loader` runs an unchanged program."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from resilient_loader import __main__, uninstall

FLAKY = """
    from torch.utils.data import Dataset

    class Flaky(Dataset):
        failures = 0

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.failures += 1
            if self.failures <= 2:
                raise ConnectionResetError
            return index
"""

UNCHANGED = """
    import atexit, json, os, pickle, subprocess, sys
    import __main__
    from beside import Flaky
    from torch.utils.data import DataLoader

    class Local(Flaky):
        pass

    def epoch(failures, **options):
        dataset = Local()
        dataset.failures = 2 - failures
        try:
            return [batch.item() for batch in DataLoader(dataset, **options)]
        except ConnectionResetError:
            return "failed"

    if __name__ == "__main__" and sys.argv[1] == "again":
        print(json.dumps([epoch(1), epoch(2)]))
    elif __name__ == "__main__":
        again = subprocess.check_output([sys.executable, os.path.abspath(sys.argv[0]), "again"])
        report = {
            "identity": [sys.argv, sys.path[0], __file__, __spec__, __package__, __main__.Local is Local],
            "epochs": [epoch(1), epoch(2)],
            "spawned": epoch(1, num_workers=1, multiprocessing_context="spawn"),
            "again": json.loads(again),
        }
        atexit.register(lambda: print(json.dumps({**report, "pickled_at_exit": bool(pickle.dumps(Local))})))
        sys.exit(7)
"""

RANKS = """
    import json, pathlib, sys
    import torch.distributed as dist
    from beside import Flaky
    from torch.utils.data import DataLoader, DistributedSampler

    dist.init_process_group("gloo")
    loader = DataLoader(Flaky(), sampler=DistributedSampler(Flaky(), shuffle=False), num_workers=1)
    shares = [None, None]
    dist.all_gather_object(shares, [batch.item() for batch in loader])
    if dist.get_rank() == 0:
        print(json.dumps([sys.argv[1:], shares]))
    dist.barrier()  # or torch 2.6 may deadlock: it joins gloo's threads while they wait for the GIL
    dist.destroy_process_group()
"""


def launch(folder, script, *command):
    (folder / "code").mkdir(exist_ok=True)
    (folder / "code/beside.py").write_text(textwrap.dedent(FLAKY))
    (folder / "code/train.py").write_text(textwrap.dedent(script))
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", *command]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=110)


@pytest.mark.slow
def test_command_runs_a_script_as_python_would_but_protected(tmp_path):
    argv = ["code/train.py", "--", "--help", "--max-attempts", "9"]
    result = launch(tmp_path, UNCHANGED, "resilient_loader", "--max-attempts", "2", "--watchdog-timeout=none", *argv)
    assert result.returncode == 7, result.stderr
    assert json.loads(result.stdout) == {
        "identity": [argv, str(tmp_path / "code"), str(tmp_path / "code/train.py"), None, None, True],
        "epochs": [list(range(8)), "failed"],
        "spawned": list(range(8)),
        "again": [list(range(8)), "failed"],  # which is how Lightning starts its other ranks
        "pickled_at_exit": True,
    }


MODULE = """
    import json, subprocess, sys
    from torch.utils.data import DataLoader
    from .beside import Flaky

    class Local(Flaky):
        pass

    def epoch(**options):
        dataset = Local()
        dataset.failures = 2 if "faultless" in sys.argv else 0
        return [batch.item() for batch in DataLoader(dataset, **options)]

    if __name__ == "__main__" and sys.argv[1] == "again":
        print(epoch())
    elif __name__ == "__main__":
        again = subprocess.check_output([sys.executable, "-m", __spec__.name, "again", sys.argv[-1]], text=True)
        identity = [sys.argv[:-1], sys.path[0], __file__, __spec__.name, __package__]
        print(json.dumps([identity, epoch(num_workers=1, multiprocessing_context="spawn"), again]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "file"), [("job.train", "train.py"), ("job", "__main__.py")])
def test_command_runs_a_module_as_python_would_but_protected(tmp_path, name, file):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/beside.py").write_text(textwrap.dedent(FLAKY))
    # multiprocessing does not import a package's `__main__` again, so only a fork can have its classes.
    (tmp_path / "job" / file).write_text(textwrap.dedent(MODULE).replace("spawn", "spawn" if "." in name else "fork"))

    def python(*command):
        return subprocess.check_output([sys.executable, *command], cwd=tmp_path, timeout=100)

    plain = python("-m", name, "-m", "--backoff", "faultless")
    assert python("-m", "resilient_loader", "--backoff", "0", "-m", name, "-m", "--backoff", "faulty") == plain


TRAINS = """
    import itertools, sys, threading, torch, torchdata.stateful_dataloader, resilient_loader

    class Files:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            if index == 17 and "corrupt" in sys.argv:
                raise ValueError("not an image")
            return index

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return itertools.count()

    def train():
        for _ in range(2):
            try:
                print("trained on", len(torch.cat(list({loader}))))
            except BaseException:
                pass

    {start}
"""
STOCK = "torch.utils.data.DataLoader(Files(), 8, num_workers=2)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loader", "start", "data", "code", "text"),
    [
        (STOCK, "train()", "corrupt", 1, "not an image"),
        ("resilient_loader.StatefulDataLoader(Files(), 8)", "train()", "healthy", 0, "40"),
        ("torchdata.stateful_dataloader.StatefulDataLoader(Files(), 8)", "train()", "corrupt", 1, "not an image"),
        ("torch.utils.data.DataLoader(Endless(), 8)", "threading.Thread(target=train).start()", "healthy", 0, "64"),
        (STOCK, "sys.exit()", "healthy", 2, "without iterating"),
    ],
    ids=["torch's", "ours", "torchdata's", "endless, on a thread", "none"],
)
def test_check_reports_on_the_first_loader_and_nothing_is_trained(tmp_path, loader, start, data, code, text):
    command = ["resilient_loader", "--check", "--max-samples=64", "code/train.py", data]
    result = launch(tmp_path, TRAINS.format(loader=loader, start=start), *command)
    assert result.returncode == code, result.stderr
    assert text in (result.stderr if code == 2 else result.stdout)
    assert "trained on" not in result.stdout


LIGHTNING = """
    import lightning, torch
    from torch.utils.data import DataLoader

    class Model(lightning.LightningModule):
        def train_dataloader(self):
            return DataLoader([0, 1, None, 3], 4)

        def val_dataloader(self):
            return DataLoader(range(8))

        def training_step(self, batch): ...
        def validation_step(self, batch): ...
        def configure_optimizers(self): ...

    lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator="cpu").fit(Model())
"""


@pytest.mark.slow
def test_check_goes_past_lightnings_sanity_check_to_the_training_data(tmp_path):
    pytest.importorskip("lightning")
    result = launch(tmp_path, LIGHTNING, "resilient_loader", "--check", "code/train.py")
    assert result.returncode == 1 and "\nChecked 4 samples" in result.stdout, result.stdout + result.stderr
    assert "--check: the script's first loader, whose dataset is a list" in result.stdout


@pytest.mark.slow
def test_flags_reach_the_scripts_loader(tmp_path):
    flags = ["--on-error", "skip", "--concurrency", "auto", "--hedge"]
    result = launch(
        tmp_path, TRAINS.format(loader=STOCK, start="train()"), "resilient_loader", *flags, "code/train.py", "corrupt"
    )
    assert result.stdout == "trained on 39\n" * 2


def test_flags_name_the_errors_to_retry_and_the_share_that_may_be_lost(tmp_path):
    script = """
        from resilient_loader.integrations.installation import installed_options
        from torch.utils.data import DataLoader

        options = installed_options(DataLoader([]))
        print(options.max_failure_rate, *(cls.__name__ for cls in options.retry_on))
    """
    (tmp_path / "code").mkdir()
    (tmp_path / "code/errors.py").write_text("class Flaky(Exception): ...")
    flags = ["--retry-on", "KeyError", "--retry-on=errors.Flaky", "--max-failure-rate", "0.5"]
    assert launch(tmp_path, script, "resilient_loader", *flags, "code/train.py").stdout == "0.5 KeyError Flaky\n"


@pytest.mark.slow
def test_command_shows_a_scripts_exception_and_fails(tmp_path):
    result = launch(tmp_path, "raise KeyError('mine')", "resilient_loader", "code/train.py")
    assert result.returncode == 1
    assert result.stderr.endswith("    raise KeyError('mine')\nKeyError: 'mine'\n")


@pytest.mark.slow
def test_command_under_torchrun_protects_each_rank(tmp_path):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = ["torch.distributed.run", *rendezvous, "--nproc-per-node=2"]
    result = launch(tmp_path, RANKS, *torchrun, "-m", "resilient_loader", "--max-restarts", "1", "code/train.py", "-x")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == [["-x"], [[0, 2, 4, 6], [1, 3, 5, 7]]]
    assert all(f"[rank {rank}] worker 0: index {rank} failed" in result.stderr for rank in (0, 1))


@pytest.mark.parametrize(
    ("args", "code", "text"),
    [
        (["--help"], 0, "--watchdog-timeout SECONDS"),
        ([], 2, "required: script"),
        (["missing.py"], 2, "cannot open 'missing.py'"),
        (["--max-attempts", "0", __file__], 2, "max_attempts must be an integer of at least 1"),
        (["--watchdog-timeout", "soon", __file__], 2, 'watchdog_timeout must be a positive number of seconds, "auto"'),
        (["--max-attempts", "2.5", __file__], 2, "max_attempts must be an integer"),
        (["-m", "missing.train"], 2, "no module named 'missing.train'"),
        (["--on-error", "ignore", __file__], 2, 'on_error must be "raise"'),
        (["--hedge", __file__], 2, "needs concurrency"),
        (["--max-samples", "9", __file__], 2, "needs --check"),
        (["--check", "--max-samples", "0", __file__], 2, "--max-samples must be an integer of at least 1"),
        (["-m", "email"], 2, "no module named 'email.__main__'"),
    ],
)
def test_command_explains_its_use(monkeypatch, capsys, args, code, text):
    monkeypatch.setattr(sys, "argv", ["__main__.py", *args])
    with pytest.raises(SystemExit) as caught:
        __main__.main()
    uninstall()
    assert caught.value.code == code
    assert text in "".join(capsys.readouterr())
