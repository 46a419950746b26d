"""Servers that give `payload(index)`. Each runs as a program, so that no worker is forked beside its threads."""

import contextlib
import io
import socket
import socketserver
import struct
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support.store import payload


@contextlib.contextmanager
def running(name):
    """Gives the server's port on 127.0.0.1."""
    with subprocess.Popen([sys.executable, "-m", __name__, name], stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


def serve_grpc():
    """A request is an index, and then perhaps the status that its first two calls get."""
    import grpc

    calls = Counter()

    def get(request, context):
        index, _, status = request.decode().partition(" ")
        calls[request] += 1
        if status and calls[request] <= 2:
            context.abort(grpc.StatusCode[status], "no")
        return payload(int(index))

    handler = grpc.method_handlers_generic_handler("Store", {"Get": grpc.unary_unary_rpc_method_handler(get)})
    server = grpc.server(ThreadPoolExecutor(4), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    server.wait_for_termination()


def serve_mongo():
    """Enough of the wire protocol for `find_one({"index": ..., "code": ...})`, whose first two calls get that code."""
    import bson

    calls, query_opcode = Counter(), 2004

    def answer(command):
        if "find" not in command:
            return {"ok": 1, "ismaster": True, "minWireVersion": 0, "maxWireVersion": 21}
        index, code = question = command["filter"]["index"], command["filter"]["code"]
        calls[question] += 1
        if code and calls[question] <= 2:
            return {"ok": 0, "code": code, "errmsg": "no"}
        return {"ok": 1, "cursor": {"id": 0, "ns": "data.samples", "firstBatch": [{"content": payload(index)}]}}

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while header := self.rfile.read(16):
                size, number, _, opcode = struct.unpack("<4i", header)
                body = self.rfile.read(size - 16)
                if opcode == query_opcode:  # Only the handshake may use the old form.
                    opcode, reply = 1, struct.pack("<iqii", 0, 0, 0, 1) + bson.encode(answer({}))
                else:
                    reply = bytes(5) + bson.encode(answer(bson.decode(body[5:])))
                self.wfile.write(struct.pack("<4i", 16 + len(reply), 0, number, opcode) + reply)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        print(server.server_address[1], flush=True)
        server.serve_forever()


def serve_sftp():
    import paramiko

    class Anyone(paramiko.ServerInterface):
        def check_auth_password(self, username, password):
            return paramiko.AUTH_SUCCESSFUL

        def check_channel_request(self, kind, chanid):
            return paramiko.OPEN_SUCCEEDED

    class Files(paramiko.SFTPServerInterface):
        def open(self, path, flags, attr):
            if not path.isdigit():
                return paramiko.SFTP_NO_SUCH_FILE
            handle = paramiko.SFTPHandle()
            handle.readfile = io.BytesIO(payload(int(path)))
            return handle

    key = paramiko.ECDSAKey.generate()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        while True:
            transport = paramiko.Transport(listener.accept()[0])
            transport.add_server_key(key)
            transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Files)
            with contextlib.suppress(OSError, EOFError, paramiko.SSHException):
                transport.start_server(server=Anyone())


if __name__ == "__main__":
    {"grpc": serve_grpc, "mongo": serve_mongo, "sftp": serve_sftp}[sys.argv[1]]()
