"""When retries should go on in a new worker, and the count of attempts that goes along.

A client that the dataset has built for itself may stay dead after a fault, and no adapter knows how to renew it. A new
worker builds it again. But that worker also fetches the batch again and has lost its caches, so an outage is waited out
where it is. A live client connects anew or gets an answer, and a dead one does neither.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from resilient_loader.compat.torch_internals import writes_to
from resilient_loader.fetch.state.attribute_state import AttributeState, leaves_out_counters
from resilient_loader.fetch.state.variables import Variable
from resilient_loader.resources.effects.files import Stamp
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.retry.transient import failed_to_connect, shows_a_live_client
from resilient_loader.transport.exceptions import pack_error
from resilient_loader.transport.messages import Attempts, WorkerState
from resilient_loader.transport.status import WHOLE_BATCH

_UNANSWERED_RETRIES = 3  # in a row; on the defaults, the new worker comes after 0.75 s
_UNCLEAR_RETRIES = 6  # in a row, after 6 s: what connects may be another client than the one that fails
_PARTS_READ = 8  # of a sample that is a tuple, a list or a dict


class ClientEvidence:
    """What the failures of one piece of work in this process say about its client. No I/O.

    `connects` is the number of connections that the process has begun so far.
    """

    def __init__(self) -> None:
        self._latest: BaseException | None = None
        self._connects = self._retries = self._unanswered = self._unclear = 0
        self._is_outage = False

    def add(self, error: BaseException, connects: int) -> None:
        if self._latest is not None:
            self._retries += 1
            self._unanswered = self._unanswered + 1 if self._is_unanswered(error, connects) else 0
            self._unclear = 0 if shows_a_live_client(error) or failed_to_connect(error) else self._unclear + 1
            self._is_outage = not self._unclear and connects != self._connects
        self._latest, self._connects = error, connects

    def calls_for_new_worker(self, *, is_last_attempt: bool) -> bool:
        """Even an answer may come from a cache, so only one on a new connection keeps the last attempt here."""
        seems_dead = self._unanswered >= _UNANSWERED_RETRIES or self._unclear >= _UNCLEAR_RETRIES
        return seems_dead or (is_last_attempt and self._retries > 0 and not self._is_outage)

    def is_from_a_dead_client(self, error: BaseException, connects: int) -> bool:
        """Whether an error that would end the retries may come from a client that an earlier fault has left dead."""
        was_live = self._latest is None or shows_a_live_client(self._latest)
        return not was_live and self._is_unanswered(error, connects)

    def _is_unanswered(self, error: BaseException, connects: int) -> bool:
        is_remembered = error is self._latest
        return is_remembered or (connects == self._connects and not shows_a_live_client(error))


class UncarriedState:
    """What a map-style dataset keeps from one sample to the next, and a new worker would lack.

    That is an array or an image that fetching changes, as mixup keeps the last sample, or the position in a file.
    """

    def __init__(self, attributes: AttributeState) -> None:
        self._attributes = attributes
        members = (node.obj for node in attributes.variables.members())
        self._writes = [(weakref.ref(it), writes_to(it)) for it in members if type(it) is torch.Tensor]

    def may_decide_samples(self) -> bool:
        return self._changes_an_array() or self._reads_on()

    def _changes_an_array(self) -> bool:
        if any((tensor := held()) is not None and writes_to(tensor) != writes for held, writes in self._writes):
            return True
        return any(
            _holds_an_array(it.get()) and self._changes(it) for it in self._attributes.variables.by_path.values()
        )

    def _reads_on(self) -> bool:
        """Whether it holds a file in which its code never seeks."""
        variables = self._attributes.variables
        held = [*(node.obj for node in variables.members()), *(it.get() for it in variables.by_path.values())]
        return any(map(_has_a_read_position, held)) and not variables.mentions("seek")

    def _changes(self, variable: Variable) -> bool:
        """One change may be a load on first use, which a new worker repeats."""
        return variable.changes > 1 or self._attributes.variables.is_updated(variable)


def _has_a_read_position(value: Any) -> bool:
    with contextlib.suppress(OSError, ValueError):  # It is closed, or detached from its buffer.
        return issubclass(type(value), io.IOBase) and value.readable() and value.seekable()
    return False


def _holds_an_array(value: object) -> bool:
    parts = value.values() if type(value) is dict else value if type(value) is tuple or type(value) is list else [value]
    types = {type(part) for part in itertools.islice(parts, _PARTS_READ)}
    return any(hasattr(cls, "__array__") or hasattr(cls, "__array_interface__") for cls in types)


def carries_over(state: WorkerState, graph: ObjectGraph, *, is_stream: bool) -> bool:
    """Whether a worker that starts from `state` would lack nothing that is known to decide the samples."""
    if state.state_dict_error is not None:
        return False
    if is_stream:  # Its replay is checked.
        return state.latest is not None or not (state.progress and state.progress.counts_epochs)
    if state.saved is not None or state.rng is None:
        return True
    others = (node for node in graph.instances(object) if node.adapter is None and not node.in_handle)
    holds_an_iterator = any("__next__" in vars(base) for node in others for base in type(node.obj).__mro__)
    return not (holds_an_iterator or leaves_out_counters(state.attributes))


class AttemptLog:
    """The failures of the work in hand, so that `max_attempts` holds across workers. All threads share one."""

    def __init__(self, inherited: Iterable[Attempts], *, is_stream: bool) -> None:
        self._is_stream = is_stream
        self._entries = {(work.task, work.position): work for work in inherited}
        self._inherited = dict(self._entries)

    def take_inherited(self, stamp: Stamp) -> int:
        """How often earlier workers have failed at this work."""
        work = self._inherited.pop(self._key(stamp), None)
        return work.failures if work else 0

    def note(self, stamp: Stamp, failures: int) -> None:
        key = self._key(stamp)
        self._entries[key] = Attempts(*key, failures)

    def give_up(self, stamp: Stamp, error: BaseException) -> None:
        """A replacement must not try this sample again, which could leave its client dead too."""
        task, position = self._key(stamp)
        if position >= 0:
            with contextlib.suppress(Exception):  # If the error cannot be sent, the count still holds.
                self._entries[task, position] = Attempts(task, position, 0, pack_error(error))

    def forget_before(self, task: int) -> None:
        if self._entries:
            for key in [key for key in list(self._entries) if key[0] < task]:
                del self._entries[key]

    def to_carry(self) -> tuple[Attempts, ...]:
        return tuple(self._entries.copy().values())

    def _key(self, stamp: Stamp) -> Stamp:
        """A stream counts by the batch, because a replay may fail at an earlier sample."""
        return (stamp[0], WHOLE_BATCH) if self._is_stream else stamp
