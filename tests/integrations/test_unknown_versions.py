"""When a private thing that a patch relies on is gone, the job goes on, and one warning says what is unprotected."""

import multiprocessing
import ssl
import sys

import pytest
from accelerate import data_loader
from lightning.pytorch.loops import fit_loop
from torch.utils import data

from resilient_loader import DataLoader, StatefulDataLoader, install, uninstall
from resilient_loader.compat import openssl
from resilient_loader.reporting import Reporter
from tests.support.faults import Augmented, run_script
from tests.support.fitting import Model, fit

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    monkeypatch.setattr("resilient_loader.integrations.patching._reporter", Reporter())
    yield
    uninstall()


def warnings_of(caplog):
    return [record.message for record in caplog.records if record.name == "resilient_loader"]


def test_torch_without_its_iterator_factory(monkeypatch, caplog):
    monkeypatch.delattr(data.DataLoader, "_get_iterator")
    install()
    DataLoader(range(4))
    (warning,) = warnings_of(caplog)
    assert "no loader is protected" in warning


def test_python_without_the_settings_that_children_inherit(monkeypatch, caplog):
    monkeypatch.delattr(multiprocessing.current_process(), "_config")
    install()
    install()
    (warning,) = warnings_of(caplog)
    assert "Call install() in each child" in warning


def test_accelerate_that_copies_a_loader_in_another_way(caplog):
    namespace = dict(vars(data_loader))
    exec("def copy(loader): return DataLoader(loader.dataset, collate_fn=vars(loader)['collate_fn'])", namespace)
    data_loader.prepare_data_loader(DataLoader(range(4)))
    assert warnings_of(caplog) == []
    assert [len(list(namespace["copy"](DataLoader(range(4))))) for _ in range(2)] == [4, 4]
    (warning,) = warnings_of(caplog)
    assert "copies a loader in an unknown way" in warning


@pytest.mark.parametrize("change", ["none", "a moved module", "a renamed counter"])
def test_lightning_with_another_fit_loop(change, monkeypatch, caplog, tmp_path):
    if change == "a moved module":
        monkeypatch.setattr(fit_loop, "__name__", "lightning.pytorch.loops.training")
    if change == "a renamed counter":
        from resilient_loader.integrations import lightning

        monkeypatch.setattr(lightning, "_LOOP_ATTRIBUTES", (*lightning._LOOP_ATTRIBUTES, "epoch_progress.gone"))
    fit(model := Model(tmp_path, [("batch", 0, 1), ("batch", 0, 2)]), StatefulDataLoader(Augmented(length=9), 3))
    assert len(model.saved) == 2
    assert ["cannot follow this version of Lightning" in text for text in warnings_of(caplog)] == [True] * (
        change != "none"
    )


@pytest.mark.slow
def test_lightning_that_relaunches_with_another_command(tmp_path):
    source = f"""
        import os, subprocess
        from resilient_loader.integrations.relaunch import protect_relaunches

        protect_relaunches([__file__], [])
        launch = "subprocess.Popen([{sys.executable!r}, '-c', ''], env={{**os.environ, 'LOCAL_RANK': '1'}}).wait()"
        for module in ("users_hook", "lightning.fabric.launchers", "lightning.fabric.launchers"):
            exec(launch, {{**globals(), "__name__": module}})
    """
    assert run_script(tmp_path, source)[1].count("a command of an unknown form") == 1


def test_a_pointer_that_is_not_openssls_is_never_handed_to_it(monkeypatch):
    context = ssl.create_default_context()
    assert not openssl.has_certificate(context)
    monkeypatch.setattr(openssl, "_POINTER_OFFSET", 0)  # the reference count
    with pytest.raises(openssl.UnknownLayoutError):
        openssl.has_certificate(context)


def test_an_argument_of_a_newer_torch_is_passed_on_or_refused_by_name(monkeypatch, caplog):
    def newer_init(self, *args, worker_method="process", original=data.DataLoader.__init__, **kwargs):
        original(self, *args, **kwargs)
        self.worker_method, self.original = worker_method, original

    monkeypatch.setattr(data.DataLoader, "__init__", newer_init)
    install()
    assert "resilient_loader" in type(iter(data.DataLoader(range(4)))).__module__ and not warnings_of(caplog)
    assert type(iter(data.DataLoader(range(4), worker_method="thread"))).__module__.startswith("torch.")
    (warning,) = warnings_of(caplog)
    assert "worker_method" in warning
    install(stateful=True)
    for cls in data.DataLoader, DataLoader:
        with pytest.raises(TypeError, match="worker_method"):
            iter(cls(range(4), worker_method="thread"))
