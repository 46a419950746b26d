"""The states of a worker slot, and the moves between them. No I/O.

A slot is one worker id. It holds at most one process at a time, and outlives each of them. All slots share the
supervisor's thread, so none may wait: whatever takes time is a state, which the supervisor polls until it is over.

A healthy slot goes from EMPTY to RUNNING and stays there. A process leaves it in one of three ways:

    it dies                      RUNNING -> EXITING       -> KILLING -> EMPTY
    it passes its memory limit   RUNNING -> RETIRING      -> KILLING -> EMPTY
    it stalls                    RUNNING -> DUMPING_STACK -> KILLING -> EMPTY

Every way passes through KILLING, which is over at once if the process is dead already. Only an EMPTY slot launches, so
a replacement never runs beside its predecessor. The one exception is a process that SIGKILL does not end, such as one
stuck in a disk read: it runs no more of the user's code, and is abandoned.

A worker that has retried, is slow or has grown may stand by instead, doing nothing, and the slot is EMPTY at once.
If the next one fails, that one is killed, and the first is RUNNING again.

An EMPTY slot that cannot launch yet goes to BACKING_OFF or AWAITING_LAUNCHER, and comes back.
"""

from __future__ import annotations

import enum


class SlotState(enum.Enum):
    EMPTY = enum.auto()  # There is no process. One is launched as soon as there is a task.
    RUNNING = enum.auto()
    DUMPING_STACK = enum.auto()  # The watchdog has raised an alarm, and the process is writing its stack.
    EXITING = enum.auto()  # The process has closed its channel, and its exit code is awaited.
    RETIRING = enum.auto()  # The process is leaving of its own accord, and may be running the user's finalizers.
    KILLING = enum.auto()  # The process has been sent SIGKILL, and its death is awaited.
    BACKING_OFF = enum.auto()  # The main process was short of something, such as descriptors, and pauses.
    AWAITING_LAUNCHER = enum.auto()  # The training loop's thread has been asked for another launcher.
    CLOSED = enum.auto()  # The pool has shut down.

    __hash__ = object.__hash__  # Enum's own is written in Python, and the sets below are consulted for every message.


_ENDINGS = {SlotState.EXITING, SlotState.RETIRING, SlotState.KILLING}

TRANSITIONS: dict[SlotState, set[SlotState]] = {
    SlotState.EMPTY: {SlotState.RUNNING, SlotState.BACKING_OFF, SlotState.AWAITING_LAUNCHER, SlotState.CLOSED},
    SlotState.RUNNING: {SlotState.EMPTY, SlotState.DUMPING_STACK, *_ENDINGS, SlotState.CLOSED},
    SlotState.DUMPING_STACK: {SlotState.EMPTY, SlotState.RUNNING, *_ENDINGS, SlotState.CLOSED},
    SlotState.EXITING: {SlotState.KILLING, SlotState.CLOSED},
    SlotState.RETIRING: {SlotState.KILLING, SlotState.CLOSED},
    SlotState.KILLING: {SlotState.EMPTY, SlotState.CLOSED},
    SlotState.BACKING_OFF: {SlotState.EMPTY, SlotState.CLOSED},
    SlotState.AWAITING_LAUNCHER: {SlotState.EMPTY, SlotState.CLOSED},
    SlotState.CLOSED: set(),
}

# In these states, the supervisor reads and writes the process's channel.
CONNECTED = {SlotState.RUNNING, SlotState.DUMPING_STACK}

# No descriptor signals the end of these states, so the supervisor polls often while they last.
POLLED = {SlotState.DUMPING_STACK, *_ENDINGS}


def check_transition(old: SlotState, new: SlotState) -> None:
    if new not in TRANSITIONS[old]:
        raise RuntimeError(f"a worker slot cannot go from {old.name} to {new.name}")
