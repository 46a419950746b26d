"""Gather the evidence in the process that fetches, and act on what `safety` makes of it."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from resilient_loader.compat import linux
from resilient_loader.errors import ReplayError, ResourceError
from resilient_loader.resources.effects import abandoned, connections, unseen_writes
from resilient_loader.resources.effects.channels import ChannelUse, follow_channels
from resilient_loader.resources.effects.files import FileWrites, Stamp, has_unseen_end, without_markers
from resilient_loader.resources.effects.opened import OpenedFiles
from resilient_loader.resources.effects.requests import SEND_EVENT, RequestLog, follow_clients
from resilient_loader.resources.effects.safety import Recovery, Safety, explain, hazard, judge
from resilient_loader.resources.manager import ResourceManager, waits_on_processes
from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.retry.policy import Fatal
from resilient_loader.transport.effects import Effect, EffectKind
from resilient_loader.transport.status import IS_POLLING, POSITION, TASK, StatusPage, thread_row


class NeedsNewWorker(BaseException):
    """Only a new process can go on after `error`. Not an Exception, so that no handler keeps it back."""

    def __init__(
        self, error: BaseException, reason: str, stamp: Stamp, *, gave_up: bool, stays_at_one: bool = False
    ) -> None:
        self.error, self.reason, self.stamp = error, reason, stamp
        self.gave_up, self.stays_at_one = gave_up, stays_at_one


class _Current(threading.local):
    tracker: EffectTracker | None = None


_current = _Current()


class EffectTracker:
    """Knows what the work of one fetcher has touched. All of that fetcher's threads share it.

    In a worker it follows every thread. In the main process, where other threads are the training loop's, it follows a
    thread only between `enter` and `leave`. `inherited` are a dead predecessor's effects, to be checked afterwards.
    """

    def __init__(
        self,
        resources: ResourceManager,
        status: StatusPage,
        num_workers: int,
        *,
        is_stream: bool,
        may_lose_items: bool = False,
        inherited: Sequence[Effect] = (),
    ) -> None:
        self._resources, self._first_row = resources, status.status_rows[0]
        self._in_worker, self._is_stream = num_workers > 0, is_stream
        self._table = status.effects
        self.connects = 0  # how often Python code has begun to connect to a server
        self._judge = functools.partial(judge, may_lose_items=may_lose_items)
        self._header = status.header
        self.requests = RequestLog()
        self.files = FileWrites(status.effects, self.requests.on_side_effect)
        self._unseen_writes: dict[tuple[Effect, tuple[int, ...]], BaseException] = {}
        self.channels = ChannelUse(status.effects, self.stamp, among_workers=num_workers > 1 and linux.AVAILABLE)
        self.channels.channels = follow_channels(resources.first_graph, _current_channel_use)
        self.opened = OpenedFiles(status.effects, [it for it in inherited if it.kind is EffectKind.OPENED_FILE])
        self._inherited = self._watch([it for it in inherited if it.kind is not EffectKind.OPENED_FILE], None)
        _add_audit_hook()
        follow_clients()
        if self._in_worker:
            _Current.tracker = _current.tracker = self

    def enter(self) -> EffectTracker | None:
        """Follow this thread. Returns what to pass to `leave`: a dataset may iterate a loader of its own."""
        outer, _current.tracker = _current.tracker, self
        return outer

    def leave(self, outer: EffectTracker | None) -> None:
        _current.tracker = outer

    def stamp(self) -> Stamp:
        row = thread_row() or self._first_row
        return row[TASK], row[POSITION]

    def on_open(self, frame: FrameType, path: Any, mode: str | None, flags: int) -> None:
        stamp = self.stamp()
        # A stream may read ahead, so the file that it opens need not be that of the sample which fails.
        if not (flags & (os.O_WRONLY | os.O_CREAT) or self._is_stream):
            self.opened.on_open(path, frame, stamp)
        self.files.on_open(path, mode, flags, frame, stamp)

    def on_http_send(self, data: object) -> None:
        self.requests.on_send(data, self.stamp())
        self._header[IS_POLLING] = self.requests.is_polling

    def ask(self, recovery: Recovery, error: BaseException) -> list[Effect]:
        """Before this thread goes on after `error`, and after any renewal of clients. Returns the files to `check`.

        Raises `Fatal` if it must not go on, and `NeedsNewWorker` if only another process may.
        """
        self.requests.is_replaying = self._is_stream
        graph = functools.cache(self._resources.graph)

        def is_held(obj: object) -> bool:
            return graph().path_of(obj) is not None

        files = self.files.unfinished(error, is_held, transient=recovery is Recovery.RETRY)
        for file in unseen_writes.cut_short(error, self.stamp(), known=files, in_worker=self._in_worker):
            # If a retry has found the file and come to write it again, the dataset does not take it for whole.
            first_error = self._unseen_writes.setdefault((file, unseen_writes.lines_of(error)), error)
            if first_error is error or recovery is Recovery.RETRY:
                files.append(file)
        effects = [effect for effect in (*files, *self.channels.effects(is_held)) if self._is_redone(effect)]
        owing = {}
        if self.files.has_started_programs or connections.may_owe_answers(error):
            for node in connections.owing_answers(self._resources.graph(error), error):
                owing[Effect(EffectKind.OWN_QUESTION, *self.stamp(), graph().path_of(node.obj) or node.path)] = node
        safety, decisive = self._judge(recovery, [*effects, *owing])
        if safety is Safety.UNSAFE:
            raise Fatal(self._refusal(decisive[0], error))
        for effect in decisive if safety is Safety.NEEDS_NEW_CONNECTION else ():
            held = is_held(owing[effect].obj)
            if held and self._in_worker:
                raise NeedsNewWorker(error, hazard(effect), self.stamp(), gave_up=recovery is Recovery.SKIP)
            if not self._resources.cut_connections.cut(owing[effect], explain(effect)) and held:
                raise Fatal(self._refusal(effect, error))
        return self._watch(self._judge(recovery, effects).effects, error)

    def allows_restart(self, error: BaseException, graph: ObjectGraph) -> bool:
        """Whether this worker may leave after `error`, with nothing for its replacement to check or to refuse."""
        if not self._in_worker or self._inherited or self.channels.channels or waits_on_processes(graph.handles):
            return False
        if self.requests.is_polling:  # The batch's earlier samples may have taken items from a server.
            return False
        files = self.files.unfinished(error, lambda obj: graph.path_of(obj) is not None, transient=True)
        files += unseen_writes.cut_short(error, self.stamp(), known=files, in_worker=True)
        return judge(Recovery.RESTART, without_markers([*files, *self._table.effects()])).safety is Safety.SAFE

    def on_connect(self) -> None:
        self.connects += 1
        follow_clients()  # The dataset may have imported its client only now.

    def check(self, files: Sequence[Effect], error: BaseException | None, *, redone: bool = True) -> None:
        """After the work was done again, or given up. Raises `Fatal` if a file that it left unfinished may do harm."""
        if harmful := [file for file in files if not self.files.is_harmless(file, redone=redone)]:
            raise Fatal(self._refusal(harmful[0], error))

    def end_task(self, task: int) -> None:
        """Raises if this task was a predecessor's, and a file that it left unfinished may have reached the batch."""
        self.files.end_task(task, keep_open_files=self._is_stream)
        self._unseen_writes.clear()
        self.channels.end_task(task)
        self.opened.end_task(task)
        self.requests.is_replaying = False
        self.requests.raise_if_hidden(task)
        if read := self.files.abandoned_and_read:
            self.files.abandoned_and_read = []
            raise self._refusal(read[0], None)
        if self._inherited:
            due = [file for file in self._inherited if file.task <= task]
            self._inherited = [file for file in self._inherited if file.task > task]
            try:
                self.check(due, None)
            except Fatal as failure:
                raise failure.error from None

    def _watch(self, effects: Sequence[Effect], error: BaseException | None) -> list[Effect]:
        """A pipe is checked now, since the next read would take its leftovers. The files are returned, for later."""
        files = [effect for effect in effects if effect.kind is EffectKind.UNFINISHED_FILE and effect.task >= 0]
        for effect in effects:
            if effect.kind is EffectKind.UNFINISHED_FILE and effect.task == abandoned.EARLIER_ITERATOR:
                self.files.abandoned[effect.name] = effect
            elif effect in files:
                self.files.suspect(effect)
            elif not self.channels.has_no_leftovers(effect):
                raise Fatal(self._refusal(effect, error))
        return files

    def _is_redone(self, effect: Effect) -> bool:
        """Whether an effect belongs to the work that this thread is about to do again, or to give up."""
        task, position = self.stamp()
        if effect.kind is EffectKind.SHARED_QUESTION or has_unseen_end(effect):  # These end with their sample.
            return (effect.task, effect.position) == (task, position)
        return self._is_stream or (effect.task == task and (position < 0 or effect.position == position))

    def _refusal(self, effect: Effect, cause: BaseException | None) -> RuntimeError:
        error = (ReplayError if self._is_stream else ResourceError)(explain(effect))
        error.__cause__ = cause
        if effect.kind is EffectKind.UNFINISHED_FILE and (file := abandoned.attach(error, effect)):
            self.files.abandoned[file.name] = file
        return error


def _current_channel_use() -> ChannelUse | None:
    return _current.tracker.channels if _current.tracker else None


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": EffectTracker.on_open,
    "subprocess.Popen": lambda tracker, frame, _, args, cwd, env: tracker.files.on_program(
        args, cwd, frame, tracker.stamp()
    ),
    "os.mkdir": lambda tracker, frame, path, *_: tracker.files.on_new_folder(path, frame, tracker.stamp()),
    "os.listdir": lambda tracker, frame, path: tracker.files.on_use(path),
    "os.scandir": lambda tracker, frame, path: tracker.files.on_use(path),
    "mmap.__new__": lambda tracker, frame, fd, _, access, offset: tracker.files.on_map(
        fd, access, frame, tracker.stamp()
    ),
    "http.client.send": lambda tracker, frame, connection, data: tracker.on_http_send(data),
    SEND_EVENT: lambda tracker, frame, data: tracker.on_http_send(data),
    "socket.connect": lambda tracker, *_: tracker.on_connect(),
    "socket.getaddrinfo": lambda tracker, *_: tracker.on_connect(),
    "tempfile.mkstemp": lambda tracker, frame, path: tracker.files.on_temporary_name(path),
    "tempfile.mkdtemp": lambda tracker, frame, path: tracker.files.on_temporary_name(path),
}


def _audit(event: str, args: tuple[Any, ...]) -> None:
    """Python calls this for each audited event in the process, so the first test has to be quick."""
    if event in _HANDLERS and (tracker := _current.tracker) is not None:
        _current.tracker = None
        try:
            _HANDLERS[event](tracker, sys._getframe(1), *args)
        except (OSError, TypeError, ValueError):
            pass  # The call has bad arguments, and is about to say so itself.
        finally:
            _current.tracker = tracker


@functools.cache
def _add_audit_hook() -> None:
    sys.addaudithook(_audit)


def _stop_following() -> None:
    """A fork shares its parent's status page, and must not write to it."""
    _Current.tracker = _current.tracker = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_following)
