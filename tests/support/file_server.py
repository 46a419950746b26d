"""A web server for files, with ETags and ranges, whose answers a test can spoil."""

import collections
import contextlib
import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FileServer(ThreadingHTTPServer):
    """`plan[name]` has a function for each of the next GETs of that file. It is given the request, and answers it."""

    request_queue_size = 128

    def __init__(self, files, plan=(), *, validators=True, ranges=True, chunked=False, headers=()):
        super().__init__(("127.0.0.1", 0), Request)
        self.files, self.plan = files, {name: iter(answers) for name, answers in dict(plan).items()}
        self.validators, self.ranges, self.chunked, self.headers = validators, ranges, chunked, dict(headers)
        self.url, self.closing = f"http://127.0.0.1:{self.server_port}", threading.Event()
        self.requests, self.bytes_sent = collections.Counter(), 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *args):
        pass


class Request(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.name = self.path.rpartition("/")[2].partition("?")[0]
        plan = self.server.plan.get(self.name, iter(())) if self.command != "HEAD" else iter(())
        self.server.requests[self.name] += self.command != "HEAD"
        next(plan, Request.send_file)(self)

    do_HEAD = do_POST = do_GET

    def send_file(self, until=None, then=None):
        server, status = self.server, 200
        if (body := server.files.get(self.name)) is None:
            return self.send(404)
        headers = {"ETag": f'"{hashlib.md5(body).hexdigest()}"'} if server.validators else {}
        if server.ranges and (wanted := self.headers["Range"]):
            first, last = wanted.removeprefix("bytes=").split("-")
            first, last = int(first), min(int(last or len(body)), len(body) - 1)
            status, headers["Content-Range"] = 206, f"bytes {first}-{last}/{len(body)}"
            body = body[first : last + 1]
        return self.send(status, body, {**headers, **server.headers}, until, then)

    def send(self, status, body=b"", headers=(), until=None, then=None):
        is_chunked = self.server.chunked and status == 200 and self.command != "HEAD"
        self.send_response(status)
        framing = {"Transfer-Encoding": "chunked"} if is_chunked else {"Content-Length": len(body)}
        for name, value in {**framing, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if is_chunked:  # Each response is cut into other chunks.
            size = 700 + 100 * self.server.requests[self.name]
            pieces = [body[at : at + size] for at in range(0, len(body), size)]
            body = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in [*pieces, b""])
        if self.command != "HEAD":
            self.server.bytes_sent += len(body[:until])
            self.wfile.write(body[:until])
        if then:
            then(self)

    def log_message(self, *args):
        pass


def hang_up(request):
    request.close_connection = True
    with contextlib.suppress(OSError):
        request.connection.shutdown(socket.SHUT_RDWR)


def stay_silent(request):
    request.server.closing.wait()


def cut(at):
    return lambda request: request.send_file(at, hang_up)


def silent_after(at):
    return lambda request: request.send_file(at, stay_silent)


def status(code, **headers):
    return lambda request: request.send(code, headers={name.replace("_", "-"): it for name, it in headers.items()})
