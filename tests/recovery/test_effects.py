"""A recovery goes ahead only where what the failed work has touched allows it. Otherwise an error names the cause."""

import contextlib
import gzip
import itertools
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
import urllib.request
import uuid
from pathlib import Path

import numpy as np
import psutil
import pytest
from torch.utils.data import IterableDataset

from resilient_loader import DataLoader, options, per_worker
from resilient_loader.compat.linux import anonymous_file
from resilient_loader.errors import ReplayError, ResourceError
from resilient_loader.testing import FaultProxy
from resilient_loader.transport.channel import Channel
from resilient_loader.transport.messages import TaskResult
from tests.support.faults import Faults, Indexed, corrupt, kill, reset, segfault, stall, wait_for
from tests.support.peers import AnswerServer, helper_program

TENFOLD = [10 * index for index in range(16)]
retry_or_restart = pytest.mark.parametrize(("workers", "fault"), [(0, reset), (1, reset), (1, kill)])


def samples(fetch, workers, length=16, kind=Indexed, **args):
    loader = DataLoader(kind(length, fetch), 4, num_workers=workers, collate_fn=list, **args)
    return [sample for batch in loader for sample in batch]


class Streamed(Indexed, IterableDataset):
    def __iter__(self):
        return map(self.fetch, range(self.length))


# Connections of the dataset's own.


def asker(server, between=lambda index: None):
    held = []

    def fetch(index):
        held[:] = held or [socket.create_connection(server.address, timeout=0.3)]
        held[0].sendall(b"%d\n" % index)
        between(index)
        answer = b""
        while len(answer) < 8:
            answer += held[0].recv(8 - len(answer))
        return int(answer)

    return fetch


@pytest.mark.parametrize("sent_in_time", [0, 4])
@pytest.mark.parametrize("kind", [Indexed, Streamed])
def test_a_late_answer_is_left_to_a_dead_worker(kind, sent_in_time):
    with AnswerServer(late={5: sent_in_time}) as server:
        assert samples(asker(server), 1, kind=kind) == TENFOLD


def test_a_late_answer_without_workers_raises_and_names_the_socket():
    with AnswerServer(late={5: 0}) as server, pytest.raises(ResourceError, match=r"<held>\[0\] has not.*per_worker"):
        samples(asker(server), 0)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_per_worker_socket_needs_no_new_worker(workers):
    def fetch(index):
        connection.sendall(b"%d\n" % index)
        return int(connection.recv(8))

    events = []
    with AnswerServer(late={5: 0}) as server:
        connection = per_worker(lambda: socket.create_connection(server.address, timeout=0.3))
        assert samples(fetch, workers, on_event=events.append) == TENFOLD
    assert {event.kind for event in events} == {"retry"}


@pytest.mark.parametrize("late", [{}, {5: 0}], ids=["answered", "unanswered"])
def test_another_error_between_question_and_answer(late, tmp_path):
    with AnswerServer(late=late) as server:
        assert samples(asker(server, between=Faults(tmp_path, {5: reset})), 1) == TENFOLD


def test_skipping_a_sample_leaves_no_answer_for_the_next():
    with AnswerServer() as server:
        between = Faults(None, {5: corrupt}, times=None)
        loader = DataLoader(Indexed(16, asker(server, between=between)), 4, num_workers=1, on_error="skip")
        assert [value for batch in loader for value in batch.tolist()] == TENFOLD[:5] + TENFOLD[6:]
    assert [(failure.index, type(failure.error)) for failure in loader.stats.failures] == [(5, ValueError)]


@pytest.mark.slow
def test_a_sample_that_always_times_out_raises_its_own_error():
    with AnswerServer(late={5: 0}, times=99) as server, pytest.raises(TimeoutError):
        samples(asker(server), 1, max_attempts=3)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("error", [ConnectionResetError, TimeoutError])
def test_a_socket_in_step_is_left_alone(workers, error, tmp_path):
    def fail():
        raise error

    faults, events = Faults(tmp_path, {5: fail}), []
    with AnswerServer() as server:
        ask = asker(server)
        assert samples(lambda index: (ask(index), faults(index))[0], workers, on_event=events.append) == TENFOLD
        assert (server.connections, [event.kind for event in events]) == (1 + workers, ["retry"])  # One has confirmed.


# Helper programs.


def helper_asker(helper, between=lambda index: None, after=lambda index: None, lock=None):
    def fetch(index):
        with lock or contextlib.nullcontext():
            helper.stdin.write(b"%d\n" % index)
            helper.stdin.flush()
            between(index)
            answer = int(helper.stdout.readline())
        return after(index) or answer

    return fetch


@retry_or_restart
def test_a_question_without_its_answer_raises_and_names_the_helper(workers, fault, tmp_path):
    with helper_program() as helper, pytest.raises(ResourceError, match=r"<helper> has not answered.*per_worker"):
        samples(helper_asker(helper, between=Faults(tmp_path, {5: fault})), workers)


@retry_or_restart
def test_a_fault_after_the_answer_is_recovered(workers, fault, tmp_path):
    with helper_program() as helper:
        assert samples(helper_asker(helper, after=Faults(tmp_path, {5: fault})), workers) == TENFOLD


@retry_or_restart
def test_half_an_answer_raises(workers, fault, tmp_path):
    faults = Faults(tmp_path, {5: fault})

    def fetch(index):
        helper.stdin.write(b"%d\n" % index)
        return int(helper.stdout.read(4) + (faults(index) or helper.stdout.read(5)))

    with helper_program(bufsize=0) as helper, pytest.raises(ResourceError, match="rest of an answer"):
        samples(fetch, workers)


@pytest.mark.parametrize("fault", [reset, kill])
def test_a_workers_own_helper_is_replaced_with_it(fault, tmp_path):
    faults, helpers = Faults(tmp_path, {5: fault}), []

    def fetch(index):
        helpers[:] = helpers or [helper_program()]
        return helper_asker(helpers[0], between=faults)(index)

    assert samples(fetch, 1) == TENFOLD


@pytest.mark.parametrize("failing_try", [None, 3])
def test_a_helper_that_only_a_check_of_the_retry_has_started_is_ended(failing_try):
    class Asking(Indexed):
        helper = None

        def __getitem__(self, index):
            self.helper = self.helper or helper_program(bufsize=0)
            answer = helper_asker(self.helper)(index)
            return reset() if os.write(tries, b"1") and os.fstat(tries).st_size in (1, failing_try) else answer

    earlier, tries = set(psutil.Process().children()), anonymous_file(0)
    dataset = Asking(16, None)
    assert list(DataLoader(dataset, None)) == TENFOLD
    with dataset.helper:
        assert [child.pid for child in set(psutil.Process().children()) - earlier] == [dataset.helper.pid]
    os.close(tries)


def test_a_hook_that_restarts_the_helper_is_a_cure(tmp_path):
    faults = Faults(tmp_path, {5: reset})
    with helper_program() as first, helper_program() as second:
        helpers = [first]
        del first
        fetch = lambda index: helper_asker(helpers[0], between=faults)(index)  # noqa: E731
        assert samples(fetch, 0, reinit_fn=lambda dataset: helpers.__setitem__(0, second)) == TENFOLD


def test_workers_that_share_a_helper_without_a_lock_raise_before_any_wrong_answer():
    seen = []
    with helper_program() as helper, pytest.raises(ResourceError, match=r"two workers use .*<helper> at once"):
        fetch = helper_asker(helper, between=lambda index: time.sleep(0.002))
        seen.extend(DataLoader(Indexed(2000, fetch), None, num_workers=3, on_error="skip"))
    assert seen == [10 * index for index in range(len(seen))]


def test_workers_share_a_helper_under_a_lock():
    with helper_program() as helper:
        assert samples(helper_asker(helper, lock=multiprocessing.Lock()), 3, 200) == list(range(0, 2000, 10))


# Queues.


@pytest.fixture(params=["Queue", "Manager"])
def items(request):
    with contextlib.ExitStack() as stack:
        source = multiprocessing if request.param == "Queue" else stack.enter_context(multiprocessing.Manager())
        yield source.Queue()


@retry_or_restart
def test_an_item_that_failed_work_has_taken_is_not_lost_in_silence(workers, fault, items, tmp_path):
    faults = Faults(tmp_path, {5: fault})
    for item in range(20):
        items.put(item)
    with pytest.raises(ResourceError, match="<items> is a queue"):
        samples(lambda index: (items.get(), faults(index))[0], workers)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_fault_before_any_item_is_taken_is_recovered(workers, items, tmp_path):
    faults = Faults(tmp_path, {5: reset})
    for item in range(16):
        items.put(item)
    assert samples(lambda index: faults(index) or items.get(), workers) == list(range(16))


def test_a_managers_cache_and_pool_do_not_stop_a_restart(tmp_path):
    faults = Faults(tmp_path, {5: kill})
    with multiprocessing.Manager() as manager:
        cache, pool = manager.dict(), manager.Queue()
        pool.put("token")

        def fetch(index):
            pool.put(pool.get())
            return faults(index) or cache.get(index) or cache.setdefault(index, 10 * index)

        assert samples(fetch, 1) == TENFOLD


def test_a_worker_that_waits_on_a_managers_queue_is_not_killed(monkeypatch):
    monkeypatch.setattr(options, "AUTO_SECONDS", 0.5)
    with multiprocessing.Manager() as manager:
        items = manager.Queue()
        produce = lambda event: [items.put(item) for item in range(16)]  # noqa: E731
        loader = DataLoader(Indexed(16, lambda index: items.get()), None, num_workers=1, on_event=produce)
        assert (list(loader), loader.stats.restarts) == (list(range(16)), 0)


# Download caches.


def in_place(opener):
    def download(path, midway):
        with opener(path) as file:
            file.write(bytes(10_000))
            midway()
            file.write(bytes(10_000))

    return download


def never_closed(path, midway):
    file = open(path, "wb", 8192)  # noqa: SIM115
    file.write(bytes(10_000))
    midway()
    file.write(bytes(10_000))
    file.close()


WRITERS = {  # With Python 3.14's larger buffer, half of the file would not have reached the disk.
    "open": in_place(lambda path: open(path, "wb", 8192)),  # noqa: SIM115
    "pathlib": in_place(lambda path: path.open("wb", buffering=0)),
    "fdopen": in_place(lambda path: os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT), "wb", 8192)),
    "without with": never_closed,
}


def renamed(temporary_name):
    def download(path, midway):
        WRITERS["open"](temporary := temporary_name(path), midway)
        os.rename(temporary, path)

    return download


def removed_on_error(path, midway):
    try:
        WRITERS["open"](path, midway)
    except OSError:
        path.unlink()
        raise


def complete_before_the_fault(path, midway):
    with open(path, "wb") as file:
        file.write(bytes(20_000))
    midway()


def beside_a_log(path, midway):
    with open(path.with_name("log"), "a") as log, open(path.with_name(f"{os.getpid()}.lock"), "w"):
        log.write("downloading\n")
        SAFE_WRITERS["a fixed name"](path, midway)


SAFE_WRITERS = {
    "a fixed name": renamed(lambda path: f"{path}.part"),
    "a new name": renamed(lambda path: f"{path}.{uuid.uuid4()}"),
    "tempfile": renamed(lambda path: Path(tempfile.mkdtemp(dir=path.parent), "part")),
    "complete": complete_before_the_fault,
    "a log and a lock": beside_a_log,
}


def cached(folder, download, faults):
    def fetch(index):
        if not (path := folder / f"{index}.bin").exists():
            download(path, lambda: faults(index))
        return os.path.getsize(path)  # as C code would, it reads the file unseen

    return fetch


@retry_or_restart
@pytest.mark.parametrize("download", WRITERS.values(), ids=WRITERS)
def test_a_half_written_file_is_named_and_neither_served_nor_deleted(workers, fault, download, tmp_path):
    with pytest.raises(ResourceError, match=r"5\.bin was being written.*temporary name"):
        samples(cached(tmp_path, download, Faults(tmp_path, {5: fault})), workers, on_error="skip")
    assert (tmp_path / "5.bin").exists()


@pytest.mark.parametrize("fault", [reset, kill])
@pytest.mark.parametrize(
    ("args", "error"),
    [({"concurrency": 4}, ResourceError), ({"kind": Streamed}, ReplayError)],
    ids=["threads", "stream"],
)
def test_nor_is_it_served_by_threads_or_a_stream(fault, args, error, tmp_path):
    with pytest.raises(error, match=r"\.bin was being written"):
        samples(cached(tmp_path, WRITERS["open"], Faults(tmp_path, {5: fault})), 1, **args)


@pytest.mark.parametrize(("workers", "fault"), [(0, reset), (1, reset), (1, segfault)])
@pytest.mark.parametrize("at", [0, 5])
@pytest.mark.parametrize("download", SAFE_WRITERS.values(), ids=SAFE_WRITERS)
def test_a_cache_that_is_written_safely_recovers(workers, fault, at, download, tmp_path):
    faults = Faults(tmp_path, {at: fault}, times=2)
    assert samples(cached(tmp_path, download, faults), workers, backoff=0) == [20_000] * 16
    assert faults.struck()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_that_is_removed_or_written_anew_recovers(workers, tmp_path):
    faults = Faults(tmp_path, {5: reset, 20: reset})
    assert samples(cached(tmp_path, removed_on_error, faults), workers) == [20_000] * 16
    path = tmp_path / "scratch"
    assert samples(lambda i: WRITERS["open"](path, lambda: faults(16 + i)) or len(path.read_bytes()), workers) == (
        [20_000] * 16
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_that_a_shutdown_has_cut_short_is_not_served_by_a_later_loader(workers, tmp_path, caplog):
    def die_at_the_shutdown():
        threading.Thread(target=lambda: wait_for((tmp_path / "stopping").exists) and kill()).start()
        stall()

    def fetch(index):
        cached(tmp_path, WRITERS["open"], faults)(index)
        return len((tmp_path / f"{index}.bin").read_bytes())

    faults = Faults(tmp_path, {5: die_at_the_shutdown})
    batches = iter(DataLoader(Indexed(16, fetch), 4, num_workers=1))
    wait_for(faults.struck)
    threading.Timer(0.5, (tmp_path / "stopping").touch).start()
    del batches
    assert "5.bin. Delete that file" in caplog.text
    with pytest.raises(ResourceError, match=r"5\.bin was being written"):
        samples(fetch, workers)
    (tmp_path / "5.bin").unlink()
    assert samples(fetch, workers) == [20_000] * 16


@pytest.mark.parametrize("at", [0, 2])
def test_a_temporary_file_is_harmless_also_if_a_later_worker_died_after_finishing_the_download(at, tmp_path):
    faults = Faults(tmp_path, {at: kill, "collate": kill})
    fetch = cached(tmp_path, renamed(lambda path: f"{path}.{os.getpid()}"), faults)
    loader = DataLoader(Indexed(4, fetch), 4, num_workers=1, collate_fn=lambda batch: faults("collate") or batch)
    assert list(loader) == [[20_000] * 4]


def through_a_descriptor(path, midway):
    fd = os.open(path, os.O_WRONLY | os.O_CREAT)
    try:
        os.write(fd, b"a")
        os.write(fd, midway() or b"b")
    finally:
        os.close(fd)


def through_a_map(path, midway):
    array = np.memmap(path, mode="w+", shape=2)
    array[0] = ord("a")
    array[1] = midway() or ord("b")


def piece_by_piece(path, midway):
    for piece in (lambda: b"", lambda: b"a", lambda: midway() or b"b"):
        data = piece()
        with open(path, "ab") as file:
            file.write(data)


def as_a_folder(path, midway):
    path.mkdir()
    (path / "0").write_bytes(b"a")
    (path / "1").write_bytes(midway() or b"b")


def read_all(path):
    return b"".join(map(read_all, sorted(path.iterdir()))) if path.is_dir() else path.read_bytes()


@retry_or_restart
@pytest.mark.parametrize("download", [through_a_descriptor, through_a_map, piece_by_piece, as_a_folder])
class TestCachesWhoseEndIsNotSeen:
    def test_half_of_one_is_not_served(self, workers, fault, download, tmp_path):
        fill = cached(tmp_path, download, Faults(tmp_path, {5: fault}))
        with pytest.raises(ResourceError, match=r"5\.bin\S* was being written"):
            samples(lambda index: (fill(index), read_all(tmp_path / f"{index}.bin"))[1], workers)

    def test_one_is_whole_once_its_sample_has_ended(self, workers, fault, download, tmp_path):
        faults = Faults(tmp_path, {5: fault})

        def fetch(index):
            if not (path := tmp_path / f"{index // 4}.bin").exists():
                download(path, lambda: None)
            return read_all(path), faults(index)

        assert samples(fetch, workers) == [(b"ab", None)] * 16


@retry_or_restart
def test_a_cache_that_gives_each_download_a_new_name_recovers(workers, fault, tmp_path):
    """This is how diskcache works: its index gets the name once the file is whole."""
    faults = Faults(tmp_path, {5: fault})

    def fetch(index):
        in_place(lambda path: path.open("xb"))(path := tmp_path / uuid.uuid4().hex, lambda: faults(index))
        return len(path.read_bytes())

    assert samples(fetch, workers) == [20_000] * 16


@pytest.mark.parametrize(("workers", "fault", "persistent"), [(0, reset, False), (1, kill, False), (2, reset, True)])
def test_a_file_that_an_error_has_named_is_not_served_later(workers, fault, persistent, tmp_path):
    dataset = Indexed(8, cached(tmp_path, WRITERS["open"], Faults(tmp_path, {5: fault})))
    loader = DataLoader(dataset, None, num_workers=workers, persistent_workers=persistent)
    for _ in range(2):
        with pytest.raises(ResourceError, match=r"5\.bin was being written"):
            list(loader)
    with pytest.raises(ResourceError, match=r"5\.bin was being written"):
        samples(lambda index: (tmp_path / "5.bin").read_bytes(), workers)
    (tmp_path / "5.bin").unlink()
    assert list(loader) == [20_000] * 8


@pytest.mark.parametrize("fault", [reset, corrupt])
def test_a_half_written_file_is_not_forgotten_if_its_worker_dies_before_it_can_report(fault, tmp_path, monkeypatch):
    faults, send = Faults(tmp_path, {5: fault, "report": kill}), Channel.send

    def die_before_an_error_is_sent(channel, message, *args):
        faults("report" if isinstance(message, TaskResult) and message.error else None)
        return send(channel, message, *args)

    monkeypatch.setattr(Channel, "send", die_before_an_error_is_sent)
    with pytest.raises(ResourceError, match=r"5\.bin was being written"):
        samples(cached(tmp_path, WRITERS["open"], faults), 1)


@pytest.mark.slow
def test_a_worker_that_is_stopped_with_a_question_open_is_an_error_and_no_hang(tmp_path, monkeypatch):
    def ask(index):
        helper.stdin.write(b"%d\n" % index)
        index == 5 and os.kill(os.getpid(), signal.SIGSTOP)
        return int(helper.stdout.read(9))

    monkeypatch.setattr(options, "AUTO_SECONDS", 1.0)
    with helper_program(bufsize=0) as helper:
        try:
            with pytest.raises(ResourceError, match="has not answered"):
                samples(ask, 1, timeout=15)
        finally:
            helper.kill()


def test_a_skipped_sample_does_not_leave_half_a_file_for_the_next_epoch(tmp_path):
    with pytest.raises(ResourceError, match=r"5\.bin was being written"):
        samples(cached(tmp_path, WRITERS["open"], Faults(tmp_path, {5: corrupt})), 1, on_error="skip")


def copy_url(url, path):
    with urllib.request.urlopen(url) as response, gzip.open(path, "wb") as file:
        shutil.copyfileobj(response, file)


def curl(url, path):
    subprocess.run(["curl", "--silent", "--output", path, url], check=True)


@pytest.mark.parametrize(
    ("download", "fault"), [(urllib.request.urlretrieve, "cut"), (copy_url, "reset"), (curl, "cut")]
)
def test_real_downloads_that_break_off_and_are_not_mended(download, fault, store, tmp_path):
    """A hook turns the mending off."""

    def fetch(index):
        if not (path := tmp_path / f"{index}.bin").exists():
            download(f"http://127.0.0.1:{proxy.port}/data/{index}", path)
        return path.read_bytes()

    with FaultProxy(store.port) as proxy, pytest.raises(ResourceError, match=r"0\.bin was being written"):
        proxy.fail_next(fault, at="body")
        samples(fetch, 1, retry_on=subprocess.CalledProcessError, reinit_fn=len)


def test_the_training_loops_own_files_are_not_followed(tmp_path):
    faults, written = Faults(tmp_path, {5: reset}), itertools.count()
    for _ in DataLoader(Indexed(8, lambda index: faults(index) or index), 2):
        with contextlib.suppress(ValueError), open(tmp_path / f"{next(written)}.ckpt", "w") as file:
            assert "close" not in vars(file.buffer.raw)
            corrupt()
    assert faults.struck() == 1


def test_a_worker_that_dies_in_its_retry_leaves_word_of_the_half_written_file(tmp_path):
    (cache := tmp_path / "cache").mkdir()
    writing, reading = Faults(tmp_path, {5: reset}), Faults(cache, {5: kill})

    def fetch(index):
        if not (path := cache / f"{index}.bin").exists():
            with path.open("wb", buffering=0) as file:
                file.write(b"half")
                writing(index)
                file.write(b" and half")
        return (path.read_bytes(), reading(index))[0]

    with pytest.raises(ResourceError, match=r"5\.bin was being written"):
        list(DataLoader(Indexed(8, fetch), None, num_workers=1, backoff=0))


def test_an_empty_file_is_named_although_the_worker_died_before_it_could_note_that(tmp_path):
    def fetch(index):
        if not (path := tmp_path / f"{index}.cached").exists():
            os.mknod(path)
            faults(index)
            path.write_text(str(index))
        return int(path.read_text())

    faults = Faults(tmp_path, {5: kill})
    with pytest.raises(ResourceError, match=r"5\.cached was being written"):
        list(DataLoader(Indexed(8, fetch), 2, num_workers=1))


@pytest.mark.parametrize("at", [1, 9], ids=["in the first batch", "later"])
def test_an_empty_file_that_a_dead_worker_has_left_is_named_if_the_dataset_fails_on_it(at, tmp_path):
    class Cached(IterableDataset):
        def __iter__(self):
            for index in range(16):
                if not (path := tmp_path / f"{index}.cached").exists():
                    with open(path, "w") as file:
                        file.write(str(index))
                        faults(index)
                yield int(path.read_text())

    faults = Faults(tmp_path, {at: kill})
    with pytest.raises(ReplayError, match=f"{at}.cached was being written"):
        list(DataLoader(Cached(), 8, num_workers=1))
