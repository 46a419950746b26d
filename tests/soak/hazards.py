"""Ways to read a sample that a careless retry or restart would turn into wrong data."""

import os
import socket

from resilient_loader import per_worker
from tests.support.peers import helper_program
from tests.support.store import payload

_ANSWER_SECONDS = 0.3


class Hazard:
    """`read` gives a sample's bytes, and `truth` says what they must be."""

    name_in_error = None  # If the loader may refuse to go on, its error has to name this.
    outlives_workers = False  # Then a worker that is killed as its loader is dropped may spoil it for the next.

    def __init__(self, traps, address):
        self.traps, self.address = traps, address

    @staticmethod
    def truth(index):
        return b"%08d" % (10 * index)

    def close(self):
        pass


class OwnSocket(Hazard):
    """Connects once in each process, and never again."""

    name_in_error = "hazard.connection"
    connection = None

    def read(self, index):
        if self.connection is None:
            self.connection = self.connect()
        self.connection.sendall(b"%d\n" % index)
        self.traps.spring("in mid-question", index)
        answer = b""
        while len(answer) < 8:
            if not (part := self.connection.recv(8 - len(answer))):
                raise ConnectionResetError("the server has hung up")
            answer += part
        return answer

    def connect(self):
        return socket.create_connection(self.address, timeout=_ANSWER_SECONDS)

    def close(self):
        if type(self.connection) is socket.socket:
            self.connection.close()


class PerWorkerSocket(OwnSocket):
    name_in_error = None

    def __init__(self, traps, address):
        super().__init__(traps, address)
        self.connection = per_worker(self.connect)


class OwnHelper(Hazard):
    """Starts a helper program once in each process."""

    name_in_error = "hazard.program"
    program = None

    def read(self, index):
        if self.program is None:
            self.program = helper_program(bufsize=0)
        self.program.stdin.write(b"%d\n" % index)
        self.traps.spring("in mid-question", index)
        return self.program.stdout.read(9)[:8]

    def close(self):
        if self.program is not None:
            with self.program:
                self.program.kill()


class InheritedHelper(OwnHelper):
    outlives_workers = True

    def __init__(self, traps, address):
        super().__init__(traps, address)
        self.program = helper_program(bufsize=0)


class Cache(Hazard):
    """Downloads straight to the name that it looks for."""

    name_in_error = ".cached"
    outlives_workers = True
    truth = staticmethod(payload)

    def read(self, index):
        path = os.path.join(self.traps.folder, f"{index}.cached")
        if not os.path.exists(path):
            self.download(index, path)
        with open(path, "rb") as file:
            return file.read()

    def download(self, index, path):
        with open(path, "wb", buffering=0) as file:
            file.write(payload(index)[:1000])
            self.traps.spring("in mid-write", index)
            file.write(payload(index)[1000:])


class RenamingCache(Cache):
    name_in_error = None
    outlives_workers = False

    def download(self, index, path):
        super().download(index, f"{path}.{os.getpid()}")
        os.replace(f"{path}.{os.getpid()}", path)


HAZARDS = {
    "own socket": OwnSocket,
    "per_worker socket": PerWorkerSocket,
    "own helper": OwnHelper,
    "inherited helper": InheritedHelper,
    "cache": Cache,
    "renaming cache": RenamingCache,
}
