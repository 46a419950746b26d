"""Follow what the fetching threads do outside their process, and act on what the ladder makes of it."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from resilient_loader.compat import linux
from resilient_loader.downloads.requests import RequestLog
from resilient_loader.downloads.seams import SEAMS
from resilient_loader.errors import ReplayError, ResourceError
from resilient_loader.recovery import ladder
from resilient_loader.recovery.effects import abandoned, connections
from resilient_loader.recovery.effects.calls import PATCHES, Listener, current
from resilient_loader.recovery.effects.channels import ChannelUse, follow_channels
from resilient_loader.recovery.effects.files import FileLog, signature_of
from resilient_loader.recovery.effects.leftovers import Leftovers
from resilient_loader.recovery.effects.opened import OpenedFiles
from resilient_loader.recovery.effects.second_try import Look, SecondTry
from resilient_loader.recovery.ladder import Finding, Step
from resilient_loader.resources.manager import ResourceManager
from resilient_loader.retry.policy import Fatal
from resilient_loader.transport.effects import Effect, EffectKind, Stamp, Writes
from resilient_loader.transport.status import (
    HAS_WRITTEN,
    HTTP_PORT,
    IN_A_FILE,
    MAY_TAKE_ITEMS,
    ON_NETWORK,
    POSITION,
    TASK,
    StatusPage,
    thread_row,
)


class NeedsNewWorker(BaseException):
    """Only a new process can go on after `error`. Not an Exception, so that no handler keeps it back."""

    def __init__(self, error: BaseException, finding: Finding, name: str, stamp: Stamp) -> None:
        self.error, self.finding, self.name, self.stamp = error, finding, name, stamp
        self.gave_up = False  # The work is not to be done again.
        self.writes: Sequence[Writes] = ()  # that have yet to be judged


class EffectTracker:
    """Knows what the work of one fetcher has touched. All of that fetcher's threads share it.

    In a worker it follows every thread. In the main process, where other threads are the training loop's, it follows a
    thread only between `enter` and `leave`. `inherited` and `writes` are what earlier workers have left.
    """

    def __init__(
        self,
        resources: ResourceManager,
        status: StatusPage,
        num_workers: int,
        requests: RequestLog,
        *,
        is_stream: bool,
        may_lose_items: bool,
        inherited: Sequence[Effect] = (),
        writes: Sequence[Writes] = (),
    ) -> None:
        self._resources, self._header, self.row, self.stamp = resources, status.header, status.row, status.stamp
        self._in_worker, self._is_stream, self._may_lose_items = num_workers > 0, is_stream, may_lose_items
        self.connects = 0  # how often Python code has begun to connect to a server
        self.writes = 0  # how often it has written, renamed or removed a file
        self.has_used_network = self.holds_shared_memory = False
        self.requests, requests.on_change = (
            requests,
            functools.partial(_show_requests, status.header, weakref.ref(requests)),
        )
        is_alone = self._in_worker and len(status.status_rows) == 1
        self.files = FileLog(status.effects, is_stream=is_stream, is_alone=is_alone)
        self.channels = ChannelUse(status.effects, self.stamp, among_workers=num_workers > 1 and linux.AVAILABLE)
        self.channels.channels = follow_channels(resources.first_graph, _current_channel_use)
        self.opened = OpenedFiles(status.effects, [it for it in inherited if it.kind is EffectKind.OPENED_FILE])
        self._abandoned = {it.name: it.detail for it in inherited if it.kind is EffectKind.BROKEN_FILE}
        self._abandoned_and_read: list[str] = []
        self._inherited, self._inherited_watch = list(map(Leftovers, writes)), contextlib.ExitStack()
        self._is_watching_inherited = self._has_read = False
        for effect in inherited:
            if effect.kind is EffectKind.SHARED_ANSWER and not self.channels.has_no_leftovers(effect):
                raise Fatal(self.refusal(Finding.SHARED_ANSWER, effect.name, None))
        PATCHES.apply()
        self._is_open = True
        if self._in_worker:
            type(current).tracker = current.tracker = self

    def close(self) -> None:
        was_open, self._is_open = self._is_open, False
        if was_open and not self._in_worker:
            PATCHES.remove()

    def enter(self) -> Listener | None:
        """Follow this thread. Returns what to pass to `leave`: a dataset may iterate a loader of its own."""
        outer, current.tracker = current.tracker, self
        if self._inherited and not self._is_watching_inherited:
            self._is_watching_inherited = True
            self._inherited_watch.enter_context(self.watch(self._inherited, all_threads=True))
        return outer

    def leave(self, outer: Listener | None) -> None:
        current.tracker = outer

    @property
    def has_inherited_writes(self) -> bool:
        return bool(self._inherited)

    def begin_sample(self, status_row: memoryview, position: int) -> None:
        """Raises `Fatal` if the sample before was a dead worker's, and has used a file that it left."""
        if self._inherited and self.files.is_alone:
            task = status_row[TASK]
            self._judge_inherited(lambda left: left.task == task and 0 <= left.position < position, has_finished=True)
        self.files.mark(status_row)
        status_row[POSITION] = position

    @contextlib.contextmanager
    def watch(self, leftovers: Sequence[Leftovers] = (), *, all_threads: bool = False) -> Iterator[SecondTry]:
        """Watch this thread's next try, and what it does with these leftovers."""
        own_row = thread_row()

        def is_own() -> bool:
            return current.tracker is self and (all_threads or (row := thread_row()) is None or row is own_row)

        def on_look(path: str, look: Look) -> None:
            for each in leftovers:
                with contextlib.suppress(OSError):  # There is no such file.
                    each.on_look(path, look, self.row()[POSITION])

        with contextlib.ExitStack() as stack:
            for each in leftovers:
                each.begin()
                stack.callback(each.end)
            yield stack.enter_context(SecondTry(is_own, on_look))

    def ask(self, error: BaseException, *, is_retry: bool, can_replace: Callable[[], bool]) -> None:
        """Call this before the thread goes on after `error`, and after any renewal of clients.

        Raises `Fatal` if a queue or a connection forbids that, and `NeedsNewWorker` if only another process may.
        """
        self.requests.forget_gets()
        graph = functools.cache(self._resources.graph)

        def is_held(obj: object) -> bool:
            return graph().path_of(obj) is not None

        effects = list(filter(self._is_redone, self.channels.effects(is_held)))
        if obstacle := ladder.obstacle_among(effects, may_lose_items=self._may_lose_items or not is_retry):
            raise Fatal(self.refusal(*obstacle, error))
        for effect in effects:
            if effect.kind is EffectKind.SHARED_ANSWER and not self.channels.has_no_leftovers(effect):
                raise Fatal(self.refusal(Finding.SHARED_ANSWER, effect.name, error))
        if not (self.files.has_run_programs or connections.may_owe_answers(error)):
            return
        for node in connections.owing_answers(self._resources.graph(error), error):
            name, held = graph().path_of(node.obj) or node.path, is_held(node.obj)
            if ladder.step_for(Finding.OWN_QUESTION, can_replace=held and can_replace()) is Step.NEW_WORKER:
                need = NeedsNewWorker(error, Finding.OWN_QUESTION, name, self.stamp())
                need.gave_up = not is_retry
                raise need
            if not self._resources.cut_connections.cut(node, ladder.explain(Finding.OWN_QUESTION, name)) and held:
                raise Fatal(self.refusal(Finding.OWN_QUESTION, name, error))

    def end_task(self, task: int, *, has_finished: bool) -> None:
        """Raises if a file that earlier work has left unfinished may have reached the batch."""
        self.channels.end_task(task)
        self.opened.end_task(task)
        if read := self._abandoned_and_read:
            self._abandoned_and_read = []
            raise self.refusal(Finding.LEFTOVER_USED, read[0], None)
        if self._inherited:
            try:
                self._judge_inherited(lambda left: left.task <= task, has_finished=has_finished)
            except Fatal as failure:
                raise failure.error from None

    def refusal(self, finding: Finding, name: str, cause: BaseException | None) -> RuntimeError:
        error = (ReplayError if self._is_stream else ResourceError)(ladder.explain(finding, name))
        error.__cause__ = cause
        if finding is Finding.LEFTOVER_USED and (file := abandoned.attach(error, name)):
            self._abandoned[name] = file.detail
            self.files.on_refusal(self.row(), name)
        return error

    def _judge_inherited(self, is_due: Callable[[Writes], bool], *, has_finished: bool) -> None:
        """The second try's writes count from the start of this process, which may have met the same file earlier."""
        due = [each for each in self._inherited if is_due(each.writes)]
        self._inherited[:] = [each for each in self._inherited if each not in due]
        if not self._inherited:
            self._inherited_watch.close()
        second = self.files.unnamed_bytes() if has_finished else None
        if verdict := next(filter(None, [each.verdict(second) for each in due]), None):
            raise Fatal(self.refusal(*verdict, None))
        has_done_more = any(it.writes.has_used_network or (it.writes.has_read and not self._has_read) for it in due)
        if has_finished and has_done_more and self.holds_shared_memory and not self.has_used_network:
            raise Fatal(self.refusal(Finding.SKIPPED_FOR_SHARED, "", None))

    def _is_redone(self, effect: Effect) -> bool:
        """Whether an effect belongs to the work that this thread is about to do again, or to give up."""
        task, position = self.stamp()
        if effect.kind is EffectKind.SHARED_QUESTION:  # This ends with its sample.
            return effect.stamp == (task, position)
        return self._is_stream or (effect.task == task and (position < 0 or effect.position == position))

    def before_read(self) -> None:
        row, self._has_read = self.row(), self._is_watching_inherited
        row[IN_A_FILE] = row[POSITION]

    def on_read(self, target: Any) -> None:
        """The dataset has opened a file for reading."""
        if not self._is_stream:  # That may read ahead, so its file need not be that of the sample which fails.
            self.opened.on_open(target, sys._getframe(1), self.stamp())
        self.files.on_read(self.row(), target)
        path = os.path.abspath(os.fsdecode(target)) if self._abandoned else ""
        if path in self._abandoned and self._abandoned[path] == signature_of(path):
            self._abandoned_and_read.append(path)

    def on_write(self) -> None:
        self._header[HAS_WRITTEN], self.writes = 1, self.writes + 1
        self.requests.on_side_effect(self.stamp())

    def on_connect(self) -> None:
        self.connects += 1
        self.on_request("")
        SEAMS.catch_up()  # The dataset may have imported its client only now.

    def on_request(self, method: str) -> None:
        row, self.has_used_network = self.row(), True
        row[ON_NETWORK] = row[POSITION]


def _show_requests(header: memoryview, log: weakref.ref[RequestLog]) -> None:
    if requests := log():
        header[MAY_TAKE_ITEMS], header[HTTP_PORT] = requests.may_take_items, requests.port


def _current_channel_use() -> ChannelUse | None:
    return current.tracker.channels if current.tracker else None
