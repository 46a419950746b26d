"""Follow the use of the queues and pipes that the dataset holds when fetching begins.

These outlive a worker, and no retry renews them. Each gets a wrapper around the few methods that move data, which tells
the `ChannelUse` of whoever is fetching on the calling thread, and otherwise does nothing.
"""

from __future__ import annotations

import io
import multiprocessing.connection
import multiprocessing.managers
import multiprocessing.queues
import os
import stat
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from resilient_loader.compat import linux
from resilient_loader.errors import ResourceError
from resilient_loader.resources.object_graph import Node, ObjectGraph
from resilient_loader.retry.policy import Fatal
from resilient_loader.transport.effects import Effect, EffectKind, EffectTable, Stamp

_QUEUES = (multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue)
_PROXY_TAKES = {"pop", "popitem", "popleft", "__next__", "recv"}
_QUEUE_TAKES, _QUEUE_RETURNS = {"get", "get_nowait"}, {"put", "put_nowait"}
# The bytes of a pipe that workers lock: while one awaits an answer, while one reads, and once one is seen only to send.
_AWAITING, _READING, _ONLY_SENDS = range(3)
_OVERLAP_SECONDS = 1.0
_LEFTOVER_SECONDS = 0.2

Call = Callable[[], Any]


@dataclass(eq=False)
class SharedChannel:
    """A queue, a pipe, or the pair of pipes to a helper program."""

    name: str
    readers: list[int] = field(default_factory=list)
    writer: int = -1
    ends: list[Callable[[], object]] = field(default_factory=list)  # weak references


@dataclass
class _Use:
    entry: int | None
    effect: Effect | None = None
    asked: bool = False  # If it has ever been asked, what is read from it are answers, and not items.
    taken: dict[Stamp, int] = field(default_factory=dict)  # less those that were put back, as into a pool
    may_overlap: bool = True
    has_read: bool = False
    only_sends: bool = False


class ChannelUse:
    """What one fetcher has done with each channel. With `among_workers`, it refuses questions that overlap."""

    def __init__(self, table: EffectTable, stamp: Callable[[], Stamp], *, among_workers: bool) -> None:
        self._table, self._stamp, self._among_workers = table, stamp, among_workers
        self._uses: dict[SharedChannel, _Use] = {}
        self.channels: list[SharedChannel] = []

    def effects(self, is_held: Callable[[object], bool]) -> list[Effect]:
        """The items taken, and the open questions on the pipes that the dataset still holds after its hooks."""
        effects = []
        for channel, use in list(self._uses.items()):
            effects += [Effect(EffectKind.ITEM_TAKEN, *stamp, channel.name) for stamp in list(use.taken)]
            if use.effect and any(is_held(end()) for end in channel.ends):
                effects.append(use.effect)
        return effects

    def has_taken(self) -> bool:
        return any(use.taken for use in list(self._uses.values()))

    def end_task(self, task: int) -> None:
        """Forget the items taken up to this task, except the latest, which shows that a stream takes some."""
        for use in list(self._uses.values()):
            for stamp in sorted(use.taken)[:-1]:
                if stamp[0] <= task:
                    use.taken.pop(stamp, None)

    def has_no_leftovers(self, effect: Effect) -> bool:
        """Whether the pipe is empty, or soon becomes so: other workers may be reading their own answers."""
        readers = [channel.readers[0] for channel in self.channels if channel.name == effect.name and channel.readers]
        deadline = time.monotonic() + _LEFTOVER_SECONDS
        while any(map(linux.unread_bytes, readers)):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True

    def take(self, channel: SharedChannel, call: Call) -> Any:
        self._count_taken(channel, 1)  # before the call: a Manager hands the item over even if this process has died
        try:
            return call()
        except Exception:
            self._count_taken(channel, -1)
            raise

    def put_back(self, channel: SharedChannel, call: Call) -> Any:
        result = call()
        self._count_taken(channel, -1)
        return result

    def ask(self, channel: SharedChannel, call: Call) -> Any:
        """What is sent in one sample after another, and never answered, is a report and no question."""
        use = self._use(channel)
        if use.effect and not use.has_read and use.effect.stamp != self._stamp():
            self._table.set(use.entry, None)
            use.effect, use.only_sends = None, True
            if self._among_workers:
                linux.lock_byte(channel.writer, _ONLY_SENDS)
        use.asked = True
        if not use.only_sends:
            if self._among_workers and use.may_overlap:
                self._claim(channel, use)
            self._note(channel, use, EffectKind.SHARED_QUESTION)
        return call()

    def read(self, channel: SharedChannel, call: Call) -> Any:
        use = self._use(channel)
        if not use.asked:
            return self.take(channel, call)
        if use.only_sends and self._among_workers:
            linux.unlock_byte(channel.writer, _ONLY_SENDS)
        use.has_read, use.only_sends = True, False
        if not (self._among_workers and use.may_overlap):
            result = call()
        elif linux.lock_byte(channel.writer, _READING):
            try:
                result = call()
                linux.unlock_byte(channel.writer, _AWAITING)
            finally:
                linux.unlock_byte(channel.writer, _READING)
        else:
            raise _overlap(channel)
        self._note(channel, use, EffectKind.SHARED_ANSWER)
        return result

    def _claim(self, channel: SharedChannel, use: _Use) -> None:
        """Under a lock of the dataset's own, no other worker does anything with the channel while this one asks."""
        if linux.lock_byte(channel.writer, _AWAITING):
            return
        deadline = time.monotonic() + _OVERLAP_SECONDS
        while time.monotonic() < deadline and not linux.is_byte_locked(channel.writer, _ONLY_SENDS):
            is_answered = linux.unread_bytes(channel.readers[0]) or linux.is_byte_locked(channel.writer, _READING)
            if is_answered or linux.lock_byte(channel.writer, _AWAITING):
                raise _overlap(channel)
            time.sleep(0.001)
        use.may_overlap = False  # The other worker sent a command that has no answer, or reads with `os.read`.

    def _use(self, channel: SharedChannel) -> _Use:
        return self._uses.get(channel) or self._uses.setdefault(channel, _Use(self._table.reserve(channel.name)))

    def _note(self, channel: SharedChannel, use: _Use, kind: EffectKind) -> None:
        use.effect = Effect(kind, *self._stamp(), channel.name)
        self._table.set(use.entry, kind, use.effect.task, use.effect.position)

    def _count_taken(self, channel: SharedChannel, change: int) -> None:
        use, stamp = self._use(channel), self._stamp()
        if (count := use.taken.pop(stamp, 0) + change) > 0:
            use.taken[stamp] = count
        latest = max(list(use.taken), default=None)
        self._table.set(use.entry, EffectKind.ITEM_TAKEN if latest else None, *(latest or (0, 0)))


def _overlap(channel: SharedChannel) -> Fatal:
    return Fatal(
        ResourceError(
            f"two workers use {channel.name} at once, and would read each other's answers. Start one for each worker, "
            "with resilient_loader.per_worker(lambda: ...), or hold a multiprocessing lock from question to answer"
        )
    )


def follow_channels(graph: ObjectGraph, current: Callable[[], ChannelUse | None]) -> list[SharedChannel]:
    """Wrap the channels in `graph`. Returns the pipes."""
    for node in graph.instances(_QUEUES):
        queue = SharedChannel(node.path)
        _wrap(node.obj, "get", queue, current, lambda _: ChannelUse.take)
        _wrap(node.obj, "put", queue, current, lambda _: ChannelUse.put_back)
    for node in graph.instances(multiprocessing.managers.BaseProxy):
        is_queue = hasattr(type(node.obj), "put_nowait")
        _wrap(node.obj, "_callmethod", SharedChannel(node.path), current, _queue_action if is_queue else _proxy_action)

    pipes: dict[Node, SharedChannel] = {}
    ends = [(node, _methods(node.obj)) for node in graph.instances((io.FileIO, multiprocessing.connection.Connection))]
    ends = [(node, methods) for node, methods in ends if methods != ((), ())]
    for node, (reads, writes) in ends:
        owner = node if reads and writes else _owner(node)
        channel = pipes.setdefault(owner, SharedChannel(node.path if owner.parent is None else owner.path))
        channel.ends.append(weakref.ref(node.obj))
        channel.readers += [node.obj.fileno()] if reads else []
        channel.writer = node.obj.fileno() if writes else channel.writer
    for node, (reads, writes) in ends:
        channel = pipes[node if reads and writes else _owner(node)]
        for name in reads:
            _wrap(node.obj, name, channel, current, lambda _: ChannelUse.read)
        for name in writes if channel.readers else ():  # nothing is asked of a pipe that only takes a log
            _wrap(node.obj, name, channel, current, lambda _: ChannelUse.ask)
    return list(pipes.values())


def is_followed(end: object) -> bool:
    return any(isinstance(value, _Wrapper) for value in getattr(end, "__dict__", {}).values())


def _methods(end: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The methods through which all reads and all writes of a pipe's end go."""
    if end.closed or end.fileno() in (1, 2):
        return (), ()
    if not isinstance(end, io.FileIO):
        return ("_recv_bytes",) * end.readable, ("_send_bytes",) * end.writable
    try:
        is_pipe = stat.S_ISFIFO(os.fstat(end.fileno()).st_mode)
    except OSError:  # closed behind the object's back
        return (), ()
    return ("read", "readall", "readinto") * (is_pipe and end.readable()), ("write",) * (is_pipe and end.writable())


def _owner(node: Node) -> Node:
    """The object that holds a pipe's end, such as a `Popen`, past the buffers around that end."""
    while node.parent is not None and (node.adapter is not None or isinstance(node.obj, io.IOBase)):
        node = node.parent
    return node


def _queue_action(args: tuple[Any, ...]) -> Any:
    return ChannelUse.take if args[0] in _QUEUE_TAKES else ChannelUse.put_back if args[0] in _QUEUE_RETURNS else None


def _proxy_action(args: tuple[Any, ...]) -> Any:
    pops_by_key = args[0] == "pop" and any(len(given) > 0 and given[0] not in (0, -1) for given in args[1:2])
    return ChannelUse.take if args[0] in _PROXY_TAKES and not pops_by_key else None


@dataclass
class _Wrapper:
    target: Callable[[], Any]  # a weak reference: a cycle would delay the closing of a pipe
    name: str
    channel: SharedChannel
    current: Callable[[], ChannelUse | None]
    action_for: Callable[[tuple[Any, ...]], Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = getattr(type(target := self.target()), self.name)
        use = self.current()
        if use is None or (action := self.action_for(args)) is None:
            return method(target, *args, **kwargs)
        return action(use, self.channel, lambda: method(target, *args, **kwargs))


def _wrap(
    target: Any,
    name: str,
    channel: SharedChannel,
    current: Callable[[], ChannelUse | None],
    action_for: Callable[[tuple[Any, ...]], Any],
) -> None:
    if isinstance(vars(target).get(name, _wrap), _Wrapper) or name not in vars(target):
        vars(target)[name] = _Wrapper(weakref.ref(target), name, channel, current, action_for)
