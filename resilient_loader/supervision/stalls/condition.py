"""Tell from two looks at a process what a thread that makes no progress is doing. No I/O.

It is the thread with the sample that is judged. Other threads and child processes count when they do real work, or
wait for something on its behalf. A client's heartbeat does neither.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple

from resilient_loader.compat.thread_waits import ThreadFacts, Wait
from resilient_loader.transport.status import Awaited

# Less than this is a polling loop or a heartbeat: a share of one core, and bytes in a second.
_OWN_CPU, _OTHERS_CPU, _TRICKLE = 0.5, 0.05, 4096
_CPU_RESOLUTION = 0.025  # seconds


class Condition(enum.Enum):
    WORKING = enum.auto()  # It computes or moves data, or something does so for it.
    AWAITS_PROGRAM = enum.auto()  # It waits for another program, which may be healthy however long it takes.
    IDLE = enum.auto()  # It sleeps, polls, or waits for a disk or for an idle child.
    BLOCKED = enum.auto()  # It waits on a lock, and the other threads do next to nothing.
    ALONE = enum.auto()  # It waits on a lock, with a timeout, and no other thread is there to release it.
    STOPPED = enum.auto()  # by a signal
    DEADLOCKED = enum.auto()  # Every thread waits for another, so none will ever wake.


class Activity(NamedTuple):
    """One look at a process. The totals include its descendants, and leave out the loader's own threads."""

    cpu_seconds: float = 0.0  # with the time spent waiting for a core, so that a busy machine hides no work
    bytes_moved: int = 0
    tcp_bytes: int = 0
    threads: Mapping[int, ThreadFacts] = {}
    has_children: bool = False
    awaits_answer: bool = False  # A connection has had no answer for a while, or the kernel does not tell.
    stopped: bool = False


def diagnose(before: Activity, now: Activity, seconds: float, thread: int, awaited: Awaited) -> Condition:
    """The condition of `thread`, which its own process says is waiting for `awaited`."""
    unknown = ThreadFacts(Wait.UNKNOWN, 0.0)
    was, own = before.threads.get(thread, unknown), now.threads.get(thread, unknown)
    own_cpu = own.cpu_seconds + own.queued_seconds - was.cpu_seconds - was.queued_seconds
    others_cpu = abs(now.cpu_seconds - before.cpu_seconds - own_cpu)
    talked = abs(now.tcp_bytes - before.tcp_bytes)
    moved = talked + abs(now.bytes_moved - before.bytes_moved)
    if now.stopped and before.stopped and own_cpu < _CPU_RESOLUTION:
        return Condition.STOPPED
    if (
        own_cpu > _OWN_CPU * seconds
        or others_cpu > _CPU_RESOLUTION + _OTHERS_CPU * seconds
        or moved > (_TRICKLE * seconds if own.wait in (Wait.LOCK, Wait.TIMED_LOCK, Wait.TIMER, Wait.NONE) else 0)
        or (talked and own.wait is not Wait.LOCK)  # It may be asking a server for the next item.
    ):
        return Condition.WORKING
    on_child = now.has_children and (own.wait is Wait.PIPE or awaited is Awaited.SUBPROCESS)
    if not on_child and (
        awaited is Awaited.PROGRAM
        or now.awaits_answer
        or own.wait in (Wait.PEER, Wait.PIPE, Wait.POLL)
        or (own.wait is Wait.LOCK and talked)  # Another thread may be receiving its samples.
        or _another_listens(before, now)
    ):
        return Condition.AWAITS_PROGRAM
    if own.wait is was.wait is Wait.TIMED_LOCK and len(now.threads) == 1 and not now.has_children:
        return Condition.ALONE
    return Condition.BLOCKED if own.wait is was.wait is Wait.LOCK else Condition.IDLE


def _another_listens(before: Activity, now: Activity) -> bool:
    """A thread may be receiving the samples for this one."""
    listening = (Wait.PEER, Wait.PIPE, Wait.POLL)
    return any(
        facts.wait in listening and thread in before.threads and before.threads[thread].wait in listening
        for thread, facts in now.threads.items()
    )
