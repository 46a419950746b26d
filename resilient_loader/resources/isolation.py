"""Give each forked worker its own file offsets and connections.

Forks share every open file's offset and every socket, and mostly nothing is raised: a worker just reads the bytes
that another one asked for. Working on descriptors covers every library, C code included.

    read-only file                           reopened, at the parent's offset
    writable or locked file that is held     shared until the worker first reads or seeks, then reopened
    TCP connection, or a held Unix one       replaced by a dead socket, so that pools connect anew
    everything else                          left shared: pipes, listeners, logs, the standard streams

A handle is "held" if the dataset's object graph has it. To "cut" a connection is to put the dead socket in its place.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import signal
import socket
import stat
from collections.abc import Callable, Collection, Iterable
from typing import Any

from resilient_loader.compat import cpython, linux, torch_internals
from resilient_loader.resources.object_graph import Node, ObjectGraph

_Identity = tuple[int, int, int]  # descriptor, device and inode: another thread may close one and reuse its number
Warn = Callable[[str, str], None]


class Isolation:
    """Plans and applies the isolation of descriptors, in three processes one after another.

        isolation = Isolation(graph, keep_shared)  # main process, just before the fork: note the offsets
        isolation.apply_to_template()              # the process that workers are forked from: cut connections
        isolation.apply_to_worker(warn)            # each worker: reopen files

    The descriptors of `keep_shared`, and those in `spared`, stay shared. `cut` has the descriptors that were cut.
    """

    def __init__(self, graph: ObjectGraph, keep_shared: Collection[Any], spared: Collection[int] = ()) -> None:
        self.cut: set[int] = set()
        self._shared_fds = {0, 1, 2, *spared, *descriptors_of([*keep_shared, *_logging_sockets()])}
        self._shared_peers = {peer for item in keep_shared if isinstance(item, tuple) for peer in _resolve(*item)}
        self._shared_ports = _store_ports(graph)
        self._held_files = {fd: node for node in graph.instances(io.FileIO) for fd in descriptors_of([node.obj])}
        self._held_connections = [(connection_of(node), node) for node in graph.handles]
        self._offsets = {_identity(fd, info): _offset(fd) for fd, info in linux.open_descriptors() if _is_file(info)}
        self._locked = set(filter(linux.holds_lock, self._held_files))
        self._files_to_reopen: dict[int, int] = {}

    def apply_to_template(self) -> None:
        """Cut the connections, and list the files. No other thread runs here, so this sees all that was inherited."""
        for fd, info in linux.open_descriptors():
            if fd in self._shared_fds:
                continue
            if stat.S_ISSOCK(info.st_mode) and self._should_cut(fd):
                self.cut.add(fd)
            elif _is_file(info) and (offset := self._offsets.get(_identity(fd, info), _offset(fd))) is not None:
                self._files_to_reopen[fd] = offset
        if not self.cut:
            return
        replace_with_dead_socket(self.cut)
        if signal.getsignal(signal.SIGPIPE) == signal.SIG_DFL:
            signal.signal(signal.SIGPIPE, lambda *_: None)  # unlike SIG_IGN, not inherited by programs that we start

    def apply_to_worker(self, warn: Warn) -> None:
        """Reopen the read-only files now, and a writable or locked one when this worker first reads it."""
        for fd, offset in self._files_to_reopen.items():
            if linux.is_read_only(fd) and not linux.holds_lock(fd):
                _reopen(fd, offset, warn)
            elif fd in self._held_files and self._held_files[fd].obj.readable():
                _reopen_when_read(self._held_files[fd], offset, fd in self._locked, warn)

    @property
    def bare_connections(self) -> list[Node]:
        """The connections that were cut, and that belong to no pool which would replace them."""
        return [node for fd, node in self._held_connections if fd in self.cut and not node.in_handle]

    def _should_cut(self, fd: int) -> bool:
        try:
            with linux.borrowed_socket(fd) as candidate:
                if candidate.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) != socket.SOCK_STREAM:
                    return False
            family, peer = linux.peer_of(fd)
        except OSError:
            return False  # a listener, or not connected
        if family == socket.AF_UNIX:
            # A socket pair has no name, and is meant to be shared.
            return bool(peer) and any(fd == held for held, _ in self._held_connections)
        internet = family in (socket.AF_INET, socket.AF_INET6)
        return internet and peer[:2] not in self._shared_peers and peer[1] not in self._shared_ports


def replace_with_dead_socket(descriptors: Iterable[int]) -> None:
    # This socket was never connected, so reading it fails. One with a closed peer would look like the end of the data.
    with socket.socket() as dead:
        for fd in descriptors:
            _replace_descriptor(dead.fileno(), fd)


def connection_of(node: Node) -> int:
    """The descriptor of a connection that cannot reconnect by itself, or -1."""
    try:
        return node.adapter.connection(node.obj) if node.adapter and node.adapter.connection else -1
    except Exception:
        return -1


def _reopen(fd: int, offset: int, warn: Warn) -> None:
    try:
        new_fd = linux.reopen(fd)
        try:
            os.lseek(new_fd, offset, os.SEEK_SET)
            _replace_descriptor(new_fd, fd)
        finally:
            os.close(new_fd)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        name = os.readlink(f"/proc/self/fd/{fd}")
        if not name.startswith("/proc/"):  # a monitor on another thread was reading about a process that has ended
            warn(name, f"workers share one offset in {name}, because it cannot be opened again ({error.strerror})")


def _reopen_when_read(node: Node, offset: int, parent_locked: bool, warn: Warn) -> None:
    """Reopen a file at its first read or seek.

    A log or a lock file must stay shared, and a data file must not. Only how the worker uses it tells them apart.
    """
    file = node.obj
    readers = ("read", "readall", "readinto", "seek")

    def write(data: Any) -> Any:
        del file.write
        advice = "other workers may overwrite it or miss it. Give each worker a file of its own with per_worker()"
        warn(node.path, f"a worker wrote to {node.path}, which workers also read: {advice}")
        return file.write(data)

    def hook(name: str) -> Callable[..., Any]:
        def first_call(*args: Any) -> Any:
            still_hooked = name in vars(file)
            is_tell = (name, args) == ("seek", (0, os.SEEK_CUR))  # every flush does this, and it moves nothing
            if still_hooked and not is_tell and not linux.excludes_others(file.fileno()):
                if not parent_locked:
                    linux.unlock(file.fileno())  # a worker's flock on the shared file would never be released
                for reader in readers:
                    delattr(file, reader)
                file.write = write
                _reopen(file.fileno(), offset, warn)
            return getattr(type(file), name)(file, *args)

        return first_call

    vars(file).update({name: hook(name) for name in readers})


def _replace_descriptor(new: int, fd: int) -> None:
    os.dup2(new, fd, inheritable=os.get_inheritable(fd))  # close() would free a number that its owner still uses


def _is_file(info: os.stat_result) -> bool:
    return stat.S_ISREG(info.st_mode) or stat.S_ISBLK(info.st_mode)


def _identity(fd: int, info: os.stat_result) -> _Identity:
    return fd, info.st_dev, info.st_ino


def _offset(fd: int) -> int | None:
    try:
        return os.lseek(fd, 0, os.SEEK_CUR)
    except OSError:
        return None


def descriptors_of(objects: Iterable[Any]) -> Iterable[int]:
    for item in objects:
        with contextlib.suppress(Exception):  # an address, or closed
            yield item.fileno()


def _resolve(host: str, port: int) -> set[tuple[Any, ...]]:
    try:
        return {address[:2] for *_, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)}
    except OSError as error:
        raise ValueError(f"keep_shared names {host!r}, which cannot be resolved: {error}") from error


def _logging_sockets() -> list[socket.socket]:
    """The sockets of logging handlers. They stay shared: a handler loses a record when its connection is cut."""
    held = [value for handler in cpython.logging_handlers() for value in list(vars(handler).values())]
    return [value for value in held if isinstance(value, socket.socket)]


def _store_ports(graph: ObjectGraph) -> set[int | None]:
    """The ports of torch.distributed's stores. Connections to them stay shared, because a store cannot reconnect."""
    return {torch_internals.store_port(), *(node.obj.port for node in graph.instances(torch_internals.TCP_STORE))}
