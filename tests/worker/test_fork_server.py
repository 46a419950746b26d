"""A fork server imports modules once for all its workers: `__main__` on newer Pythons, and any named for preloading."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.support.faults import CHECKOUT
from tests.support.store import payload

COUNT, SIZE = 60, 100

PROGRAM = """
import multiprocessing, sys

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["resilient_loader", *sys.argv[1:]])
    import held
    from resilient_loader import DataLoader
    args = {"num_workers": 3, "multiprocessing_context": "forkserver", **getattr(held, "OPTIONS", {})}
    samples = list(DataLoader(held.Rows(), None, **args))
    print(sum(sample == held.expected(index) for index, sample in enumerate(samples)), "right")
"""

MODULE = f"""
import os, time
from tests.support.store import payload

def expected(index):
    return payload(index, {SIZE})

def read(file, index):
    file.seek(index * {SIZE})
    time.sleep(0.002)  # room for another worker to move a shared offset
    return file.read({SIZE})

class Rows:
    def __len__(self):
        return {COUNT}

    def __getitem__(self, index):
        return fetch(index)
"""

HOLDERS = {
    "files": """
        FILES = [open("rows", mode, buffering=0) for mode in ("rb", "r+b")]
        fetch = lambda index: read(FILES[index // 3 % 2], index)
    """,
    "a file read while unpickling": f"""
        FILE = open("rows", "rb", buffering=0)
        Rows.__reduce__ = lambda self: (Rows, (), "state")
        Rows.__setstate__ = lambda self, _: setattr(self, "rows", [read(FILE, index) for index in range({COUNT})])
        Rows.__getitem__ = lambda self, index: self.rows[index]
    """,
    "a session": """
        import requests
        SESSION = requests.Session()
        fetch = lambda index: SESSION.get(f"{os.environ['STORE']}/data/{index}", timeout=5).content
        fetch(0)
        expected, OPTIONS = payload, {"max_attempts": 1}
    """,
    "a thread pool": """
        from concurrent.futures import ThreadPoolExecutor
        POOL = ThreadPoolExecutor(1)
        fetch = lambda index: POOL.submit(expected, index).result(5)
        fetch(0)
        OPTIONS = {"max_attempts": 1}
    """,
}

CONNECTION = """
    import socket
    ADDRESS = ("127.0.0.1", int(os.environ["STORE"].rpartition(":")[2]))
    CONNECTION = socket.create_connection(ADDRESS)
    fetch = lambda index: CONNECTION.sendall(b"x") or expected(index)
"""


@pytest.fixture
def run(tmp_path, store):
    def run(source, preload=("held",)):
        (tmp_path / "rows").write_bytes(b"".join(payload(index, SIZE) for index in range(COUNT)))
        (tmp_path / "held.py").write_text(MODULE + textwrap.dedent(source))
        (tmp_path / "program.py").write_text(PROGRAM)
        environment = {
            **os.environ,
            "STORE": store.url(),
            "PYTHONPATH": os.pathsep.join(map(str, [tmp_path, CHECKOUT])),
        }
        command = [sys.executable, "program.py", *preload]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=100)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("holder", HOLDERS)
def test_what_the_server_opened_is_not_shared(run, holder):
    result = run(HOLDERS[holder])
    assert result.stdout == f"{COUNT} right\n", result.stderr


@pytest.mark.slow
def test_the_servers_bare_connection_points_to_per_worker(run):
    result = run(CONNECTION)
    assert "ResourceError" in result.stderr and "per_worker" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("options", ['{"keep_shared": [CONNECTION]}', '{"isolate": False}'])
def test_the_servers_connection_can_stay_shared(run, options):
    result = run(f"{CONNECTION}    OPTIONS = {options}")
    assert result.stdout == f"{COUNT} right\n", result.stderr


@pytest.mark.slow
def test_what_a_worker_opened_for_itself_is_left_alone(run):
    holds_a_lock = """
    import threading
    LOCK = threading.Lock()
    LOCK.acquire()
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    send = fetch
    fetch = lambda index: LOCK.locked() and send(index)
    """
    result = run(CONNECTION + holds_a_lock, preload=())
    assert result.stdout == f"{COUNT} right\n", result.stderr
