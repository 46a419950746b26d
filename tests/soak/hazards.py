"""Ways to read a sample that a careless retry or restart would turn into wrong data."""

import os
import socket
import sqlite3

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


class ShardNote(Hazard):
    """Notes which shard it has, and only then loads it."""

    shard = None

    def read(self, index):
        if self.shard != index // 4:
            self.shard, self.rows = index // 4, []
            for row in range(4 * self.shard, 4 * self.shard + 4):
                self.traps.spring("in mid-question", row)
                self.rows.append(self.truth(row))
        return self.rows[index % 4]


class HalfFilledCache(Hazard):
    """Makes a cache's entry, and then fills it."""

    def __init__(self, traps, address):
        super().__init__(traps, address)
        self.entries = {}

    def read(self, index):
        if index not in self.entries:
            self.entries[index] = parts = [self.truth(index)[:4]]
            self.traps.spring("in mid-question", index)
            parts.append(self.truth(index)[4:])
        return b"".join(self.entries[index])


class EditedRecords(Hazard):
    """Edits a record where it lies, and takes that back at the end."""

    name_in_error = "hazard.records"  # Without workers, there may be too many of them to be put back.

    def __init__(self, traps, address):
        super().__init__(traps, address)
        self.records = [{"number": index} for index in range(300)]

    def read(self, index):
        record = self.records[index]
        record["number"] *= 10
        self.traps.spring("in mid-question", index)
        body, record["number"] = b"%08d" % record["number"], index
        return body


class SqliteCache(Hazard):
    """Commits a sample's rows once they are all there."""

    name_in_error = "going on could give wrong data"  # A C library's file has no name to give.
    database = None

    def read(self, index):
        if self.database is None:
            self.database = sqlite3.connect(os.path.join(self.traps.folder, f"{os.getpid()}.db"))
            self.database.execute("pragma synchronous = off")
            self.database.execute("create table if not exists parts (key, part)")
        query = "select part from parts where key = ?", (index,)
        if not self.database.execute(*query).fetchone():
            self.database.execute("insert into parts values (?, ?)", (index, self.truth(index)[:4]))
            self.traps.spring("in mid-write", index)
            self.database.execute("insert into parts values (?, ?)", (index, self.truth(index)[4:]))
            self.database.commit()
        return b"".join(part for (part,) in self.database.execute(*query))

    def close(self):
        if self.database is not None:
            self.database.close()


HAZARDS = {
    "own socket": OwnSocket,
    "per_worker socket": PerWorkerSocket,
    "own helper": OwnHelper,
    "inherited helper": InheritedHelper,
    "cache": Cache,
    "renaming cache": RenamingCache,
    "shard note": ShardNote,
    "half-filled entry": HalfFilledCache,
    "edited records": EditedRecords,
    "sqlite cache": SqliteCache,
}
