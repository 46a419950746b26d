"""`install()` and `python -m resilient_loader` protect loaders that the user's code does not build."""

import functools
import json
import os
import subprocess
import sys
import textwrap

import pytest
import torchdata.stateful_dataloader
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

import resilient_loader
from resilient_loader import __main__, install, total_stats, uninstall
from resilient_loader.reporting import Reporter
from tests.support.faults import Augmented, AugmentedStream, Faults, corrupt, kill, reset, run, run_script


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    monkeypatch.setattr("resilient_loader.integrations.patching._reporter", Reporter())
    uninstall()
    yield
    uninstall()


@pytest.mark.parametrize("dataset", [Augmented, AugmentedStream])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_stock_loader_gives_its_faultless_batches_through_faults(tmp_path, dataset, options):
    options = {"batch_size": 4, "shuffle": dataset is Augmented, **options}
    expected = run(DataLoader(dataset(), **options), epochs=2)
    plan = {7: reset, 30: kill} if "num_workers" in options else {7: reset}
    built_before = DataLoader(dataset(Faults(tmp_path, plan)), **options)
    events, before = [], total_stats()
    install(on_event=events.append)
    assert run(built_before, epochs=2) == expected
    assert len(events) == len(plan)
    assert total_stats().retries == before.retries + 1


def test_second_install_replaces_the_first_and_our_loaders_keep_their_own_options(tmp_path):
    faults = Faults(tmp_path, {7: corrupt})
    install(retry_on=ValueError)
    assert run(DataLoader(Augmented(faults))) == run(DataLoader(Augmented()))
    faults.rearm()
    with pytest.raises(ValueError, match="corrupt"):
        run(resilient_loader.DataLoader(Augmented(faults)))
    faults.rearm()
    install()
    with pytest.raises(ValueError, match="corrupt"):
        run(DataLoader(Augmented(faults)))


def test_uninstall_restores_torchs_class_and_leaves_running_iterators_protected(tmp_path):
    stock, faults = dict(vars(DataLoader)), Faults(tmp_path, {7: reset}, times=1)
    install()
    install()
    assert vars(DataLoader).keys() == stock.keys()  # no state_dict, above all: Lightning would call it
    running = iter(DataLoader(Augmented(faults)))
    uninstall()
    assert dict(vars(DataLoader)) == stock
    assert len(list(running)) == 60
    faults.rearm()
    with pytest.raises(ConnectionResetError):
        list(DataLoader(Augmented(faults)))


def test_uninstall_keeps_a_wrapper_that_another_library_added_later(tmp_path, monkeypatch):
    install()
    ours, calls = DataLoader._get_iterator, []
    with monkeypatch.context() as patch:
        patch.setattr(DataLoader, "_get_iterator", functools.wraps(ours)(lambda self: calls.append(1) or ours(self)))
        uninstall()
        with pytest.raises(ConnectionResetError):
            list(DataLoader(Augmented(Faults(tmp_path, {7: reset}))))
    assert calls == [1]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("reinit_fn", print, TypeError),
        ("on_error", "skip", TypeError),
        ("concurrency", 4, TypeError),
        ("num_workers", 2, TypeError),
        ("max_attempts", 0, ValueError),
    ],
)
def test_unsuitable_keyword_is_named_and_nothing_is_installed(name, value, error):
    stock = dict(vars(DataLoader))
    with pytest.raises(error, match=name):
        install(**{name: value})
    assert dict(vars(DataLoader)) == stock


class OwnConstructor(DataLoader):
    def __init__(self, dataset):
        super().__init__(dataset, collate_fn=list)


class WrapsIterator(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class WrapsFactory(DataLoader):
    def _get_iterator(self):
        return super()._get_iterator()


class KeepsIterator(DataLoader):
    def __init__(self, dataset):
        super().__init__(dataset)
        self.iterator = super().__iter__()

    def __iter__(self):
        return self.iterator


class OwnIter(DataLoader):
    def __iter__(self):
        return _SingleProcessDataLoaderIter(self)


class OwnFactory(DataLoader):
    def _get_iterator(self):
        return _SingleProcessDataLoaderIter(self)


@pytest.mark.parametrize(
    "cls", [OwnConstructor, WrapsIterator, WrapsFactory, KeepsIterator, resilient_loader.StatefulDataLoader]
)
def test_subclass_on_torchs_iterator_is_protected_without_a_word(tmp_path, caplog, cls):
    install()
    assert len(list(cls(Augmented(Faults(tmp_path, {7: reset}))))) == 60
    assert "not protected" not in caplog.text


@pytest.mark.parametrize("cls", [OwnIter, OwnFactory, torchdata.stateful_dataloader.StatefulDataLoader])
def test_subclass_with_its_own_iterator_is_left_alone_and_named_once(tmp_path, caplog, cls):
    expected = run(cls(Augmented()))
    install()
    assert run(cls(Augmented())) == expected
    with pytest.raises(ConnectionResetError):
        run(cls(Augmented(Faults(tmp_path, {7: reset}))))
    (record,) = caplog.records
    assert f"{cls.__name__} has an iterator of its own" in record.message


CHILDREN = """
    import sys
    import torch
    from torch.utils.data import DataLoader
    from tests.support.faults import Augmented, Faults, corrupt

    def train(rank):
        print(len(list(DataLoader(Augmented(Faults(".", {7: corrupt}))))))

    if __name__ == "__main__":
        stock = dict(vars(DataLoader)), dict(vars(torch.utils.data.dataloader._BaseDataLoaderIter))
        import resilient_loader
        assert stock == (dict(vars(DataLoader)), dict(vars(torch.utils.data.dataloader._BaseDataLoaderIter)))
        resilient_loader.install(retry_on=ValueError, on_event=lambda event: None)
        torch.multiprocessing.spawn(train)
"""


def test_import_patches_nothing_and_spawned_child_inherits_what_can_be_sent(tmp_path):
    output, errors = run_script(tmp_path, CHILDREN)
    assert output == "60\n"
    assert errors.count("could not be sent") == errors.count("install()'s on_event could not be sent") == 1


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
    (folder / "code").mkdir()
    (folder / "code/beside.py").write_text(textwrap.dedent(FLAKY))
    (folder / "code/train.py").write_text(textwrap.dedent(script))
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", *command]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=110)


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


def test_command_shows_a_scripts_exception_and_fails(tmp_path):
    result = launch(tmp_path, "raise KeyError('mine')", "resilient_loader", "code/train.py")
    assert result.returncode == 1
    assert result.stderr.endswith("    raise KeyError('mine')\nKeyError: 'mine'\n")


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
        (["--watchdog-timeout", "soon", __file__], 2, 'expected seconds, "auto" or "none"'),
    ],
)
def test_command_explains_its_use(monkeypatch, capsys, args, code, text):
    monkeypatch.setattr(sys, "argv", ["__main__.py", *args])
    with pytest.raises(SystemExit) as caught:
        __main__.main()
    assert caught.value.code == code
    assert text in "".join(capsys.readouterr())
