"""An HTTP server that can be slow, or silent, on the requests that a test names."""

import collections
import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.store import payload

NEVER, NEVER_FINISHES, TRICKLES = "never", "never finishes", "trickles"
TRICKLE_SECONDS = 5


class SlowServer(ThreadingHTTPServer):
    """`/7` gives `payload(7)`, and `/next` the next number. `plan` has, for a number, what its requests meet in turn:
    `NEVER`, `NEVER_FINISHES`, `TRICKLES`, or the seconds of a pause."""

    def __init__(self, plan=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.plan = {number: iter(delays) for number, delays in dict(plan).items()}
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}", collections.Counter()
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        name = self.path.rpartition("/")[2]
        number = self.server.requests[name] if name == "next" else int(name)
        self.server.requests[name] += 1
        delay, body = next(self.server.plan.get(number, iter(())), 0), payload(number)
        self.server.closing.wait({NEVER: None, NEVER_FINISHES: 0, TRICKLES: 0}.get(delay, delay))
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        for byte in body[:100] if delay == TRICKLES else ():
            self.wfile.write(bytes([byte]))
            self.server.closing.wait(TRICKLE_SECONDS / 100)
        self.wfile.write(b"" if delay == TRICKLES else body[:100])
        self.server.closing.wait(None if delay == NEVER_FINISHES else 0)
        self.wfile.write(body[100:])

    do_GET = do_POST = answer

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def log_message(self, *args):
        pass
