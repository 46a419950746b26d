"""Find, after an error, the dataset's own sockets and helper programs that still owe an answer.

A pool drops such a connection by itself. A bare one gives the late answer to the next question, and every sample after
that is off by one. The kernel knows enough to tell, so nothing has to be followed while all is well.
"""

from __future__ import annotations

import contextlib
import socket
import stat
import subprocess
import traceback
from typing import Any

from resilient_loader.compat import linux, tcp
from resilient_loader.recovery.effects.channels import is_followed
from resilient_loader.recovery.effects.files import raw_file
from resilient_loader.resources.isolation import connection_of
from resilient_loader.resources.object_graph import Node, ObjectGraph
from resilient_loader.retry.causes import causes
from resilient_loader.transport.channel import own_descriptors


def may_owe_answers(error: BaseException) -> bool:
    """A cheap test that spares most failures a walk over the dataset."""
    if any(map(_is_timeout, causes(error))) or not linux.AVAILABLE:
        return True
    ours = own_descriptors()
    ends = (fd for fd, info in linux.open_descriptors() if stat.S_ISSOCK(info.st_mode) or stat.S_ISFIFO(info.st_mode))
    return any(fd > 2 and fd not in ours and _is_out_of_step(fd) for fd in ends)


def owing_answers(graph: ObjectGraph, error: BaseException) -> list[Node]:
    timed_out = _near_timeout(error)
    owing = []
    for node in graph.handles:
        if not node.in_handle and (fd := connection_of(node)) >= 0:
            is_socket = isinstance(node.obj, socket.socket)
            if _is_out_of_step(fd) or (is_socket and timed_out.path_of(node.obj) and _has_timed_out(node.obj)):
                owing.append(node)
    for node in graph.instances(subprocess.Popen):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it lacks a pipe, or one is closed
            if _helper_owes_an_answer(node.obj, timed_out=bool(timed_out.path_of(node.obj))):
                owing.append(node)
    return owing


def _is_out_of_step(fd: int) -> bool:
    """Where the kernel does not tell who spoke last, any connection may be."""
    if not linux.AVAILABLE or linux.unread_bytes(fd):
        return True
    return facts.spoke_last if (facts := tcp.facts_of(fd)) else tcp.is_connection(fd)


def _has_timed_out(connection: socket.socket) -> bool:
    """It may have stopped in the middle of an answer. One that has just been heard from is not the one that failed."""
    timeout, facts = connection.gettimeout(), tcp.facts_of(connection.fileno())
    return facts is None or facts.seconds_silent >= 0.9 * (timeout or 0.1)


def _helper_owes_an_answer(program: Any, *, timed_out: bool) -> bool:
    pipes = [program.stdin.fileno(), program.stdout.fileno()]
    if program.returncode is not None or is_followed(raw_file(program.stdout)):
        return False
    # In this order, because an answer moves from the first pipe through the program into the second.
    return bool(
        timed_out or linux.unread_bytes(pipes[0]) or linux.may_be_working(program.pid) or linux.unread_bytes(pipes[1])
    )


def _is_timeout(error: BaseException) -> bool:
    return isinstance(error, BlockingIOError) or any("Timeout" in cls.__name__ for cls in type(error).__mro__)


def _near_timeout(error: BaseException) -> ObjectGraph:
    """What the call that timed out could reach."""
    stacks = [list(traceback.walk_tb(link.__traceback__)) for link in causes(error) if _is_timeout(link)]
    return ObjectGraph({f"frame{depth}": stack[-1][0] for depth, stack in enumerate(stacks) if stack})
