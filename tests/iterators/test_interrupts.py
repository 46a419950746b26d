"""After Ctrl-C, going on gives the right data or says that it cannot."""

import _thread
import collections
import contextlib
import gc
import os
import random
import signal
import sys
import time

import pytest
import torch
from torch.utils.data import IterableDataset

from resilient_loader import DataLoader
from resilient_loader.transport.channel import EarlyWrite
from tests.support.census import left_behind, session_members, take_census
from tests.support.faults import Indexed, share, wait_for
from tests.support.stage import Stage

LENGTH = 24


@pytest.fixture(scope="module")
def stage():
    stage = Stage(__name__)
    yield stage
    stage.close()


def image(index):
    return torch.full((5_000,), index)


class Stream(IterableDataset):
    def __iter__(self):
        for index in share(LENGTH):
            yield image(index)


def read(batch):
    return batch.min(1).values.tolist(), batch.max(1).values.tolist()


def interrupt_the_loader(number, frame):
    """Only inside the loader: an interrupt in the caller's own code may lose a batch that was handed over."""
    while frame is not None:
        if frame.f_code.co_name in ("__next__", "__iter__") and "self" in frame.f_code.co_varnames:
            raise KeyboardInterrupt
        frame = frame.f_back


@contextlib.contextmanager
def interrupt_after(seconds):
    signal.signal(signal.SIGINT, interrupt_the_loader)
    signal.signal(signal.SIGALRM, lambda *_: _thread.interrupt_main())  # as when another thread takes the signal
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def interrupt_next(is_stream, args):
    dataset = Stream() if is_stream else Indexed(LENGTH, image)
    workers = args.get("num_workers", 0)
    torch.set_num_threads(1)
    expected = list(map(read, torch.utils.data.DataLoader(dataset, 2, num_workers=workers)))
    loader, dice, outcomes = DataLoader(dataset, 2, **args), random.Random(0), collections.Counter()
    sys.unraisablehook = lambda unraisable: outcomes.update([f"swallowed by {unraisable.object}"])
    while outcomes["interrupts"] < (50 if args == {"num_workers": 2} else 250):
        batches, seen = iter(loader), []
        while True:
            time.sleep(dice.choice([0, 0.002]) if workers else 0)  # so that the batch is sometimes there already
            try:
                with interrupt_after(10 ** dice.uniform(-5, -3)):
                    batch = next(batches)
                seen.append(read(batch))
            except KeyboardInterrupt:
                outcomes["interrupts"] += 1
            except StopIteration:
                assert seen == expected
                break
            except RuntimeError as error:
                assert "interrupted" in str(error) and seen == expected[: len(seen)]
                outcomes["refusals"] += 1
                break
    assert list(map(read, loader)) == expected
    assert outcomes["refusals"] < outcomes["interrupts"] or not workers  # one that only waited goes on
    print(dict(outcomes))


@pytest.mark.slow
@pytest.mark.parametrize("is_stream", [False, True], ids=["map", "stream"])
@pytest.mark.parametrize(
    "args",
    [{"num_workers": 2, "persistent_workers": True}, {"num_workers": 2}, {}],
    ids=["persistent", "workers", "no workers"],
)
def test_an_interrupted_next_never_gives_wrong_data_in_silence(is_stream, args, stage, tmp_path):
    output, errors = stage.run(tmp_path, interrupt_next, is_stream, args)
    assert "interrupts" in output and errors == ""
    assert "_Loan" not in output, "an interrupt was swallowed as a batch's buffer was given back"


def test_an_interrupt_among_threads_never_gives_wrong_data_in_silence(stage, tmp_path):
    output, errors = stage.run(tmp_path, interrupt_next, False, {"concurrency": 3})
    assert "interrupts" in output and errors == ""


def interrupt_iter(persistent):
    def make_loader():
        return DataLoader(Indexed(LENGTH, image), 2, num_workers=2, persistent_workers=persistent)

    expected, dice = list(map(read, make_loader())), random.Random(0)
    sys.unraisablehook = lambda unraisable: None  # Python drops an interrupt that lands in a finalizer
    before, loader, interrupts, seconds = take_census(), make_loader(), 0, 0.001
    while interrupts < 40:
        began = time.perf_counter()
        try:
            with interrupt_after(dice.uniform(1e-5, 1.2 * seconds)):
                batches = iter(loader)
            seconds = time.perf_counter() - began
            assert list(map(read, batches)) == expected
        except KeyboardInterrupt:
            interrupts += 1
    assert list(map(read, loader)) == expected
    loader = batches = None
    gc.collect()
    print(left_behind(before, 2))


@pytest.mark.parametrize("persistent", [False, True])
def test_an_interrupted_start_leaves_a_usable_loader_and_nothing_else(persistent, stage, tmp_path):
    assert stage.run(tmp_path, interrupt_iter, persistent) == ("{}\n", "")


def interrupt_unmapping():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    kept = list(DataLoader([torch.ones(2_000_000)] * 24, 4, num_workers=2))
    assert all(batch.all() for batch in kept)  # mapped pages take milliseconds to unmap
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        del kept
        time.sleep(5)


@pytest.mark.slow
def test_an_interrupt_is_not_lost_while_batches_are_freed(stage, tmp_path):
    assert stage.run(tmp_path, interrupt_unmapping) == ("", "")


DATASET_CELL = """
import os, time, warnings, torch
from resilient_loader import DataLoader

warnings.filterwarnings("ignore", "This DataLoader will create")

class Squares:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        while index == 5 and not os.path.exists("go"):
            open("stuck", "w").close()
            time.sleep(0.05)
        return index**2
"""
LOOP_CELL = """
seen = []
for batch in loader:
    seen += batch.tolist()
    if len(seen) == 4:
        open("both_delivered", "w").close()
print(seen)
"""


class Notebook:
    def __init__(self, client):
        self.client = client

    def run(self, cell):
        self.start(cell)
        return self.outcome()

    def start(self, cell):
        self.client.execute(cell, stop_on_error=False)  # or the kernel drops a cell sent just after an error

    def outcome(self):
        """What the cell printed, and the name of its error."""
        shown, began = "", False
        while True:
            content = self.client.get_iopub_msg(timeout=60)["content"]
            shown += content.get("text", "") + content.get("ename", "")
            began = began or "code" in content
            if began and content.get("execution_state") == "idle":
                return shown


@pytest.mark.slow
def test_a_notebook_cell_can_be_interrupted_and_run_again(tmp_path):
    jupyter = pytest.importorskip("jupyter_client.manager")
    pytest.importorskip("ipykernel")
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    manager = jupyter.KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    with contextlib.ExitStack() as stack:
        manager.start_kernel(cwd=tmp_path, env=environment)
        stack.callback(manager.shutdown_kernel, now=True)
        notebook, kernel = Notebook(manager.client()), manager.provisioner.pid
        notebook.client.start_channels()
        stack.callback(notebook.client.stop_channels)
        notebook.client.wait_for_ready(60)
        assert notebook.run(DATASET_CELL) == ""

        for persistent in (False, True):
            args = f"num_workers=2, multiprocessing_context='fork', persistent_workers={persistent}"
            assert notebook.run(f"loader = DataLoader(Squares(), 2, {args})") == ""
            for name in ("go", "stuck", "both_delivered"):
                (tmp_path / name).unlink(missing_ok=True)
            notebook.start(LOOP_CELL)
            wait_for(lambda: (tmp_path / "stuck").exists() and (tmp_path / "both_delivered").exists())
            during = session_members(kernel)
            manager.interrupt_kernel()
            assert notebook.outcome() == "KeyboardInterrupt"
            staying = during if persistent else [process for process in during if process.pid == kernel]
            wait_for(lambda: session_members(kernel) == staying, 2)  # noqa: B023
            (tmp_path / "go").touch()
            assert notebook.run(LOOP_CELL) == f"{[index**2 for index in range(8)]}\n"
            assert notebook.run("print(loader.stats.restarts)") == "0\n"
        assert len(during) == 4 and notebook.run("del loader") == ""
        wait_for(lambda: len(session_members(kernel)) == 1, 2)


@pytest.mark.parametrize("after_writing", [False, True])
def test_ctrl_c_while_a_task_is_written_leaves_persistent_workers_in_step(after_writing, monkeypatch):
    attempt = EarlyWrite.attempt

    def interrupted(early):
        if after_writing:
            attempt(early)
        raise KeyboardInterrupt

    loader = DataLoader(range(200), batch_size=None, num_workers=2, persistent_workers=True)
    batches = iter(loader)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(EarlyWrite, "attempt", interrupted)
        list(batches)
    assert list(loader) == list(range(200))
    assert loader.stats.restarts == 0
