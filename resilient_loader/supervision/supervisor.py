"""The thread that talks to the workers. The training loop talks only to its two queues, so Ctrl-C can tear nothing."""

from __future__ import annotations

import contextlib
import functools
import queue
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from resilient_loader.compat.torch_internals import Pinner
from resilient_loader.errors import annotate
from resilient_loader.events import Event
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.reporting import Reporter
from resilient_loader.supervision.launchers import Launcher
from resilient_loader.supervision.process_handles import wait_until
from resilient_loader.supervision.signals import interrupt_put_off
from resilient_loader.supervision.slot import ReceivedResult, Request, Shared, WorkerSlot
from resilient_loader.supervision.watchdog import TICK
from resilient_loader.supervision.worker_process import WorkerProcess
from resilient_loader.transport.batches import unpack
from resilient_loader.transport.channel import socket_pair
from resilient_loader.transport.exceptions import pack_error
from resilient_loader.transport.messages import Task, WorkerState
from resilient_loader.transport.status import LEAVING

Output = ReceivedResult | Event | Request | Exception

_GRACE = 1.0  # seconds for a worker to finish its batch, once it is told to stop
_CLEAN_UP = 5.0  # seconds for one that has left its loop and is running the user's finalizers
_TICKS_PER_SIZE = 5


class Supervisor:
    def __init__(
        self,
        config: FetchConfig,
        launcher: Launcher,
        reporter: Reporter,
        states: Sequence[WorkerState],
        pinner: Pinner | None = None,
        *,
        can_cure: bool = False,
        risky_to_kill: bool = False,
        stateful: bool = False,
        after_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.outbox: queue.SimpleQueue[Output] = queue.SimpleQueue()
        self.shared = Shared(config, launcher, reporter, self._emit, self._vacate, can_cure, risky_to_kill, stateful)
        self.slots = [WorkerSlot(worker, state, self.shared) for worker, state in enumerate(states)]
        self._after_stop = after_stop
        self._pinner = pinner
        self._inbox: deque[Callable[[], None]] = deque()
        self._stopping = False
        self._duty = threading.Lock()  # whoever takes it stops the workers: the thread, unless it never ran
        self._thread = threading.Thread(target=self._run, name="resilient_loader.supervisor", daemon=True)
        self._watched: dict[WorkerProcess, int] = {}
        self._resources = contextlib.ExitStack()

    @interrupt_put_off()
    def start(self) -> None:
        try:
            self._selector = self._resources.enter_context(selectors.DefaultSelector())
            self._wakeup_reader, self._wakeup_writer = map(self._resources.enter_context, socket_pair())
            self._wakeup_writer.setblocking(False)
            self._selector.register(self._wakeup_reader, selectors.EVENT_READ)
            for slot in self.slots:
                slot.fill(eagerly=True)
            self._watch_channels()
            self._thread.start()
        except BaseException:
            self.stop()
            raise

    def submit(self, worker: int, task: Task) -> None:
        self._post(functools.partial(self.slots[worker].issue, task))

    def supply(self, request: Request, launcher: Launcher | BaseException) -> None:
        self._post(functools.partial(self.slots[request.worker].supply, launcher, request.need))

    def stop(self) -> None:
        self._stopping = True
        if self._duty.acquire(blocking=False):
            self._stop_workers()
        elif self._thread.is_alive() and self._thread is not threading.current_thread():  # the collector may run there
            self._post(lambda: None)
            self._thread.join(4 * _CLEAN_UP)

    def _post(self, command: Callable[[], None]) -> None:
        self._inbox.append(command)
        with contextlib.suppress(OSError):  # it has been rung enough, or has stopped
            self._wakeup_writer.send(b"!")

    def _run(self) -> None:
        if not self._duty.acquire(blocking=False):
            return
        try:
            if self._pinner:
                self._pinner.adopt_thread()
            self._supervise()
        except Exception as error:
            annotate(error, "Raised in the loader's supervisor thread.")
            self.outbox.put(error)
        finally:
            self._stop_workers()

    def _supervise(self) -> None:
        last_tick, ticks = time.monotonic(), 0
        while not self._stopping:
            self._read_channels()
            self._run_commands()
            if (elapsed := time.monotonic() - last_tick) >= TICK:
                last_tick, ticks = last_tick + elapsed, ticks + 1
                self._inspect_workers(elapsed, measure=ticks % _TICKS_PER_SIZE == 0)
            self._fill_slots()
            self._watch_channels()

    def _read_channels(self) -> None:
        for key, events in self._selector.select(TICK):
            if key.data is None:
                self._wakeup_reader.recv(4096)
            elif events & selectors.EVENT_READ and key.data.child is not None:
                key.data.read()

    def _run_commands(self) -> None:
        while self._inbox:
            self._inbox.popleft()()

    def _inspect_workers(self, elapsed: float, *, measure: bool) -> None:
        for slot in self.slots:
            slot.inspect(elapsed)
            if measure and slot.child:
                slot.child.measure_size()

    def _fill_slots(self) -> None:
        for slot in self.slots:
            if slot.child is None and not self._stopping:
                slot.fill()

    def _watch_channels(self) -> None:
        """Send what fits, and wait for room only where some is left over."""
        for slot in self.slots:
            if child := slot.child:
                events = selectors.EVENT_READ | (0 if child.channel.flush() else selectors.EVENT_WRITE)
                if self._watched.get(child) != events:
                    watch = self._selector.modify if child in self._watched else self._selector.register
                    watch(child.channel.socket, events, slot)
                    self._watched[child] = events

    def _vacate(self, child: WorkerProcess) -> None:
        if self._watched.pop(child, None):
            self._selector.unregister(child.channel.socket)

    def _emit(self, output: ReceivedResult | Event | Request) -> None:
        if self._pinner and isinstance(output, ReceivedResult) and output.result.batch:
            output = self._pin(output, self._pinner)
        self.outbox.put(output)

    @staticmethod
    def _pin(add_result: ReceivedResult, pinner: Pinner) -> ReceivedResult:
        assert add_result.result.batch is not None
        try:
            batch: Any = pinner(unpack(add_result.result.batch, add_result.storages))
        except Exception as error:
            result = add_result.result._replace(batch=None, error=pack_error(error, "while pinning memory"))
            return add_result._replace(result=result, storages=[])
        return add_result._replace(pinned=[batch], storages=[])

    def _stop_workers(self) -> None:
        children = [slot.child for slot in self.slots if slot.child]
        for child in children:
            child.channel.hang_up()

        def gone(child: WorkerProcess) -> bool:
            return not child.process.is_alive()

        def may_be_killed(child: WorkerProcess) -> bool:
            return gone(child) or not child.status.header[LEAVING] or child.is_stopped()

        if not wait_until(lambda: all(map(gone, children)), _GRACE):
            wait_until(lambda: all(map(may_be_killed, children)), _CLEAN_UP)
        for child in children:
            child.close()
        for slot in self.slots:
            slot.child = None
        self._watched.clear()
        self._resources.close()
        self._after_stop()
