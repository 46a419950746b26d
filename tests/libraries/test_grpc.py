"""gRPC's error keeps its status in an object that also holds a lock."""

import subprocess
import sys

import grpc
import pytest

from resilient_loader import DataLoader
from tests.support.faults import Indexed

SERVER = """
import concurrent.futures, grpc, sys
server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
get = grpc.unary_unary_rpc_method_handler(lambda key, context: context.abort(grpc.StatusCode.NOT_FOUND, "no such row"))
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Rows", {"Get": get})])
port = server.add_insecure_port("127.0.0.1:0")
server.start()
print(port, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def address():
    with subprocess.Popen([sys.executable, "-c", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield f"127.0.0.1:{int(server.stdout.readline())}"
        server.kill()


@pytest.mark.parametrize("kind", ["unary_unary", "unary_stream"])
def test_an_rpc_error_arrives_with_its_code_and_its_text(address, kind, capfd):
    def fetch(index):
        with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
            return list(getattr(channel, kind)("/Rows/Get")(b"1", timeout=30))

    with pytest.raises(grpc.RpcError) as caught:
        list(DataLoader(Indexed(1, fetch), num_workers=1))
    assert (caught.value.code(), caught.value.details()) == (grpc.StatusCode.NOT_FOUND, "no such row")
    assert "no such row" in str(caught.value) and "NOT_FOUND" in repr(caught.value)
    assert "Traceback" not in capfd.readouterr().err
