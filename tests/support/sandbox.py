"""Hide from this process and its forks what gVisor does not report. Under gVisor itself this changes nothing."""

import errno
import os
import re
import resource
import socket

import psutil

from resilient_loader.compat import file_locks, linux, thread_waits

IS_GVISOR = not os.path.exists("/proc/self/wchan") and os.path.exists("/proc/sentry-meminfo")

_RLIMIT_LOCKS = 10
_CACHED = (file_locks._are_listed, linux._marking_limit)

_EDITS = {
    "fdinfo/.*": lambda text: re.sub(rb"lock:.*\n", b"", text),
    "statm": lambda text: b" ".join(text.split()[:2]) + b" 0 0 0 0 0\n",
    "io": lambda text: text.replace(b"rchar", b"char"),
}


def hide_waits_of_children(patch):
    """As Yama's `ptrace_scope` 2 does."""
    read_proc = thread_waits.read_proc

    def is_hidden(path):
        return path.endswith("/syscall") and not path.startswith(("self", "thread-self", f"{os.getpid()}/"))

    patch.setattr(thread_waits, "read_proc", lambda path: b"" if is_hidden(path) else read_proc(path))


def hide_facts(patch):
    read_proc, getsockopt, prlimit = linux.read_proc, socket.socket.getsockopt, resource.prlimit
    memory_full_info = psutil.Process.memory_full_info

    def read_in_sandbox(path):
        if re.fullmatch(".*/(wchan|syscall|schedstat)", path):
            return b""
        edits = (edit for name, edit in _EDITS.items() if re.fullmatch(f".*/{name}", path))
        return next(edits, bytes)(read_proc(path))

    def blank_tcp_info(self, *args):
        value = getsockopt(self, *args)
        return bytes(len(value)) if args[:2] == (socket.SOL_TCP, socket.TCP_INFO) else value

    def set_few_limits(pid, limit, *value):
        if value and limit == _RLIMIT_LOCKS:
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return prlimit(pid, limit, *value)

    patch.setattr(linux, "read_proc", read_in_sandbox)
    patch.setattr(thread_waits, "read_proc", read_in_sandbox)
    patch.setattr(socket.socket, "getsockopt", blank_tcp_info)
    patch.setattr(resource, "prlimit", set_few_limits)
    patch.setattr(psutil.Process, "memory_full_info", lambda self: (m := memory_full_info(self))._replace(uss=m.rss))
    forget_probes()


def forget_probes():
    for probe in _CACHED:
        probe.cache_clear()
