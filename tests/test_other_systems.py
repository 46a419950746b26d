"""The paths that Windows and macOS take, as far as Linux can show them."""

import socket

import pytest

from resilient_loader.compat import linux
from resilient_loader.transport.channel import socket_pair
from tests.support.faults import run_script

JOB = """
    import logging, sys, threading, torch
    import tests.support.windows
    from resilient_loader import DataLoader
    from tests.support.faults import Augmented, Faults, reset, run

    def the_stuck_call():
        threading.Event().wait()

    class Leaking(Augmented):
        def __getitem__(self, index):
            self.leak = b"x" * 600_000_000 if index == 11 else None
            return super().__getitem__(index)

    if __name__ == "__main__":
        logging.basicConfig()
        dataset = Leaking(Faults(sys.argv[1], {2: reset, 5: the_stuck_call}), 12)
        options = {"max_worker_memory": 550e6, "watchdog_timeout": 4}
        loader = DataLoader(dataset, 4, num_workers=1, multiprocessing_context="spawn", **options)
        assert run(loader) == run(torch.utils.data.DataLoader(Augmented(length=12), 4, num_workers=1))
"""


@pytest.mark.slow
def test_a_retry_a_stall_with_its_stack_and_a_memory_limit_need_no_call_of_linuxs(tmp_path):
    _, errors = run_script(tmp_path, JOB, tmp_path)
    assert "ConnectionResetError" in errors and "in the_stuck_call" in errors and "max_worker_memory" in errors
    assert "Traceback" not in errors


def test_a_small_socket_buffer_is_raised(monkeypatch):
    def as_on_macos(make=socket.socketpair):
        ends = make()
        for end in ends:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
        return ends

    monkeypatch.setattr(linux, "AVAILABLE", False)
    monkeypatch.setattr(socket, "socketpair", as_on_macos)
    ours, theirs = socket_pair()
    with ours, theirs:
        assert theirs.send(bytes(1 << 20), socket.MSG_DONTWAIT) > 200_000
