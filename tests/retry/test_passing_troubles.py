"""The machine is short of something, or a mount or a token has gone, and the job goes on."""

import errno
import fcntl
import multiprocessing
import os
import resource
import signal
import threading
import time

import boto3
import pytest

from resilient_loader import DataLoader
from resilient_loader.errors import WorkerError
from tests.support.faults import Faults, Indexed, reset, run_script
from tests.support.file_server import FileServer


def bus_error():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), signal.SIGBUS)


@pytest.mark.slow
def test_bus_errors_are_waited_out_and_use_up_no_restart(tmp_path):
    faults = Faults(tmp_path, {5: bus_error}, times=6)
    assert list(DataLoader(Indexed(8, lambda it: faults(it) or it), None, num_workers=1, backoff=0.001)) == [*range(8)]


@pytest.mark.slow
def test_a_bus_error_for_good_is_given_up_after_max_attempts(tmp_path):
    faults = Faults(tmp_path, {5: bus_error}, times=99)
    with pytest.raises(WorkerError, match="SIGBUS on index 5"):
        list(DataLoader(Indexed(8, faults), None, num_workers=1, backoff=0.001, max_attempts=7))
    assert faults.struck() == 7


def test_a_file_that_the_sample_has_read_back_is_whole(tmp_path):
    def fetch(index):
        if not (path := tmp_path / f"{index}.txt").exists():
            path.write_text(str(index))
        return [path.read_text(), faults(index)][0]

    faults = Faults(tmp_path, {2: reset})
    assert list(DataLoader(Indexed(4, fetch), None, num_workers=1)) == list("0123")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_held_file_is_opened_again_if_it_is_the_same(is_replaced, workers, tmp_path, monkeypatch):
    """A descriptor with O_NONBLOCK stands for one whose mount has gone."""

    def pread(fd, *args, real=os.pread):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_NONBLOCK:
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(fd, *args)

    def remount():
        os.set_blocking(file.fileno(), False)
        is_replaced and os.utime(path, (1, 1))

    monkeypatch.setattr(os, "pread", pread)
    (path := tmp_path / "data").write_bytes(bytes(range(8)))
    with open(path, "rb", buffering=0) as file:
        faults = Faults(tmp_path, {4: remount}, times=9)
        dataset = Indexed(
            8, lambda it: (it == 4 and not faults.struck() and faults(it)) or os.pread(file.fileno(), 1, it)[0]
        )
        loader = DataLoader(dataset, None, num_workers=workers, backoff=0, max_attempts=3, max_restarts=0)
        if is_replaced:
            with pytest.raises(OSError, match="Stale"):
                list(loader)
        else:
            assert list(loader) == list(range(8))


@pytest.mark.slow
def test_a_worker_that_has_run_out_of_descriptors_is_replaced(tmp_path):
    source = """
        import resource
        from resilient_loader import DataLoader
        from tests.support.faults import Indexed

        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        files = {}
        loader = DataLoader(Indexed(300, lambda it: files.setdefault(it, open(__file__)) and it), None, num_workers=1)
        print(list(loader) == list(range(300)), loader.stats.restarts > 1)
    """
    assert run_script(tmp_path, source)[0] == "True True\n"


def test_a_refused_fork_is_tried_again(tmp_path, monkeypatch):
    def refuse():
        raise OSError(errno.EAGAIN, "Resource temporarily unavailable")

    main, fork, faults = os.getpid(), os.fork, Faults(tmp_path, {True: refuse, False: refuse}, times=2)
    monkeypatch.setattr(os, "fork", lambda: faults(os.getpid() == main) or fork())
    loader = DataLoader(range(4), None, num_workers=1, multiprocessing_context="fork")
    assert (list(loader), faults.struck(), loader.stats.restarts) == ([0, 1, 2, 3], 4, 0)


def test_workers_may_send_progress_on_one_pipe(caplog):
    ours, theirs = multiprocessing.Pipe()
    threading.Thread(target=lambda: [ours.recv() for _ in range(40)], daemon=True).start()
    dataset = Indexed(40, lambda index: time.sleep(0.002) or theirs.send(index) or index)
    assert list(DataLoader(dataset, None, num_workers=3)) == list(range(40)) and not caplog.text


@pytest.mark.parametrize(("method", "workers"), [("get_object", 1), ("head_object", 0)])
def test_a_rotated_credentials_file_is_read_again(method, workers, tmp_path, monkeypatch):
    def write(token):
        keys = "aws_access_key_id={0}\naws_secret_access_key=test\naws_session_token={0}\n".format
        path.write_text(f"[other]\n{keys('other')}[mine]\n{keys(token)}")

    def answer(request):
        request.name = request.path[-1]
        request.name == "2" and write("new")
        if request.name < "2" or request.headers["X-Amz-Security-Token"] == "new":
            return request.send_file()
        return request.send(400, b"<Error><Code>ExpiredToken</Code></Error>")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path := tmp_path / "credentials"))
    for name in ("do_GET", "do_HEAD"):
        monkeypatch.setattr(f"tests.support.file_server.Request.{name}", answer)
    write("old")
    with FileServer({str(it): bytes(it + 1) for it in range(4)}) as server:
        session = boto3.Session(profile_name="mine")
        ask = getattr(session.client("s3", endpoint_url=server.url), method)
        dataset = Indexed(4, lambda it: ask(Bucket="bucket", Key=str(it))["ContentLength"])
        dataset.session = session
        assert list(DataLoader(dataset, None, num_workers=workers)) == [1, 2, 3, 4]
