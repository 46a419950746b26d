"""An error whose fields do not pickle still arrives usable, and quietly."""

import socket
import threading
from types import SimpleNamespace

import pytest

from resilient_loader import DataLoader
from resilient_loader.transport.exceptions import pack_error, unpack_error
from tests.support.faults import Indexed


class CallError(Exception):
    def __init__(self, state):
        self.state = state

    def __str__(self):
        with self.state.condition:
            return f"status {self.state.code}"


class LazyError(Exception):
    def __init__(self):
        self.lines = (line for line in ())

    def __str__(self):
        return f"stopped in {self.lines.gi_code.co_name}"


def raised_by_a_worker(make_error):
    def fetch(index):
        raise make_error()

    with pytest.raises(Exception) as caught:
        list(DataLoader(Indexed(1, fetch), num_workers=1))
    return caught.value


def test_a_field_that_holds_a_lock_keeps_its_other_attributes():
    error = raised_by_a_worker(lambda: CallError(SimpleNamespace(condition=threading.Condition(), code=5)))
    assert (type(error), error.state.code, str(error)) == (CallError, 5, "status 5")


def test_an_error_keeps_its_text_when_what_made_it_cannot_be_sent():
    error = raised_by_a_worker(LazyError)
    assert isinstance(error, LazyError) and str(error) == "stopped in <genexpr>"


@pytest.mark.slow
def test_an_error_that_holds_a_socket_prints_nothing(capfd):
    def make_error():
        error = ValueError("bad answer")
        error.peer, error.code = socket.socket(), 7
        return error

    error = raised_by_a_worker(make_error)
    assert (str(error), error.code, error.peer) == ("bad answer", 7, None)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("added", [("shard.tar", "a stream"), ()])
@pytest.mark.parametrize("args", [("broke off",), (2, "missing", "a.jpg"), ("one", "two", "three")])
def test_an_os_error_arrives_as_it_was_although_a_library_has_added_to_its_args(args, added):
    error = OSError(*args)
    error.args += added  # as webdataset does
    arrived = unpack_error(pack_error(error))
    assert (str(arrived), arrived.args, arrived.errno) == (str(error), error.args, error.errno)
