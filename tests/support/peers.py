"""A server and a program that answer each number with ten times that, in eight digits. Neither has a request id."""

import contextlib
import socket
import subprocess
import sys
import threading

_HELPER = "import os, sys\nfor line in sys.stdin.buffer: os.write(1, b'%08d\\n' % (10 * int(line)))"


def helper_program(**options):
    command = [sys.executable, "-I", "-S", "-c", _HELPER]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **options
    )


def is_helper_program(process):
    return _HELPER in process.cmdline()


class AnswerServer:
    """`late` maps a number to how many bytes of its answer come in time. The rest comes with the next answer."""

    def __init__(self, late=(), times=1):
        self._late, self._times = dict(late), dict.fromkeys(late, times)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address, self.connections, self.late_answers = self._listener.getsockname(), 0, 0

    def __enter__(self):
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._answer, args=(connection,), daemon=True).start()

    def _answer(self, connection):
        owed = b""
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as questions:
            for number in map(int, questions):
                answer, in_time = b"%08d" % (10 * number), 8
                if self._times.get(number):
                    self._times[number] -= 1
                    self.late_answers += 1
                    in_time = self._late[number]
                connection.sendall(owed + answer[:in_time])
                owed = answer[in_time:]
