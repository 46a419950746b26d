"""Give each forked worker its own file offsets and connections.

Forks share every open file's offset and every socket, and mostly nothing is raised: a worker just reads the bytes
that another one asked for. Working on descriptors covers every library, C code included.

    read-only file                           reopened, at the parent's offset
    read-write or locked file                reopened if it is data: see `file_offsets`
    TCP connection, or a held Unix one       replaced by a dead socket, so that pools connect anew
    everything else                          left shared: pipes, listeners, logs, standard output

A handle is "held" if the dataset's object graph has it. To "cut" a connection is to put the dead socket in its place.
"""

from __future__ import annotations

import contextlib
import io
import os
import signal
import socket
import stat
from collections.abc import Callable, Collection, Iterable
from typing import Any

from resilient_loader.compat import cpython, linux, torch_internals
from resilient_loader.resources.edges import attributes_of
from resilient_loader.resources.file_offsets import Warn, plan_offset, replace_descriptor
from resilient_loader.resources.held_files import HeldFiles
from resilient_loader.resources.named_code import is_followed
from resilient_loader.resources.object_graph import Node, ObjectGraph

_PLAIN_FILES = (io.FileIO, io.BufferedReader, io.TextIOWrapper)
_Identity = tuple[int, int, int]  # descriptor, device and inode: another thread may close one and reuse its number


class Isolation:
    """Plans and applies the isolation of descriptors, in three processes one after another.

        isolation = Isolation(graph, keep_shared)  # main process, just before the fork: note the offsets
        isolation.apply_to_template()              # the process that workers are forked from: cut connections
        isolation.apply_to_worker(warn)            # each worker: reopen files

    The descriptors of `keep_shared`, and those in `spared`, stay shared. `cut` has the descriptors that were cut.
    """

    def __init__(self, graph: ObjectGraph, keep_shared: Collection[Any], spared: Collection[int] = ()) -> None:
        self.cut: set[int] = set()
        self._shared_fds = {*spared, *descriptors_of([*keep_shared, *_logging_sockets()])}
        self._shared_peers = {peer for item in keep_shared if isinstance(item, tuple) for peer in _resolve(*item)}
        self._shared_ports = _store_ports(graph)
        self._held_files = {fd: node for node in graph.instances(io.FileIO) for fd in descriptors_of([node.obj])}
        self._held_connections = [(connection_of(node), node) for node in graph.handles]
        self._offsets = {_identity(fd, info): _offset(fd) for fd, info in linux.open_descriptors() if _is_file(info)}
        self.held_files = HeldFiles(fd for fd, _, _ in self._offsets)
        self._own_files = _own_files(graph, {fd for fd, _, _ in self._offsets})
        self._file_plans: list[Callable[[Warn], None] | None] = []

    def apply_to_template(self) -> None:
        """Cut the connections, and list the files. No other thread runs here, so this sees all that was inherited."""
        descriptors = dict(linux.open_descriptors())
        outputs = [descriptors[fd] for fd in (1, 2) if fd in descriptors]
        for fd, info in descriptors.items():
            is_output = _is_file(info) and any(os.path.samestat(info, output) for output in outputs)
            if fd in self._shared_fds or (is_output and not linux.is_read_only(fd)):
                continue
            if stat.S_ISSOCK(info.st_mode) and fd > 2 and self._should_cut(fd):
                self.cut.add(fd)
            elif _is_file(info) and (offset := self._offsets.get(_identity(fd, info), _offset(fd))) is not None:
                self._file_plans.append(plan_offset(fd, offset, self._held_files.get(fd)))
        if not self.cut:
            return
        replace_with_dead_socket(self.cut)
        if signal.getsignal(signal.SIGPIPE) == signal.SIG_DFL:
            signal.signal(signal.SIGPIPE, lambda *_: None)  # unlike SIG_IGN, not inherited by programs that we start

    def apply_to_worker(self, warn: Warn) -> None:
        """Give this worker its own offsets in the data files."""
        for plan in filter(None, self._file_plans):
            plan(warn)

    def take_offsets_of(self, pid: int) -> None:
        """In the main process: move the files that the dataset reads itself to where a worker has got in them.

        One inside an archive or a decoder stays, because what holds it keeps a place of its own.
        """
        for fd, file in self._own_files.items():
            with contextlib.suppress(OSError, ValueError):  # It has been closed, here or there.
                info, there = os.fstat(fd), linux.offset_in(pid, fd)
                is_unmoved = self._offsets.get(_identity(fd, info)) == _offset(fd) != there
                if is_unmoved and linux.is_read_only(fd) and os.path.samestat(info, os.stat(f"/proc/{pid}/fd/{fd}")):
                    file.seek(there) if file else os.lseek(fd, there, os.SEEK_SET)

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
            replace_descriptor(dead.fileno(), fd)


def connection_of(node: Node) -> int:
    """The descriptor of a connection that cannot reconnect by itself, or -1."""
    try:
        return node.adapter.connection(node.obj) if node.adapter and node.adapter.connection else -1
    except Exception:
        return -1


def _own_files(graph: ObjectGraph, files: Collection[int]) -> dict[int, Any]:
    """Each descriptor that followed code holds: with its file object, or with None if an attribute has its number."""
    found: dict[int, Any] = {}
    for node in graph.nodes if files else ():
        if is_followed(type(node.obj).__module__) and not node.in_handle:
            found |= {it: None for it in attributes_of(node.obj).values() if type(it) is int and it > 2 and it in files}
    for node in graph.handles:
        holder = node.parent.obj if node.parent else None
        if type(node.obj) in _PLAIN_FILES and not node.in_handle and not isinstance(holder, io.IOBase):
            found |= dict.fromkeys(descriptors_of([node.obj]), node.obj)
    return found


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
