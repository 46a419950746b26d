"""The thread that talks to the workers. The training loop leaves all bookkeeping to it, so Ctrl-C loses nothing."""

from __future__ import annotations

import contextlib
import functools
import math
import queue
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from resilient_loader.compat.torch_internals import Pinner
from resilient_loader.errors import annotate
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.reporting import Reporter
from resilient_loader.supervision import descendants
from resilient_loader.supervision.launchers import Launcher
from resilient_loader.supervision.memory_guard import MemoryGuard
from resilient_loader.supervision.outputs import LauncherRequest, Output, ReceivedResult, SlotOutput
from resilient_loader.supervision.process_handles import wait_until
from resilient_loader.supervision.restart_policy import PoolFacts
from resilient_loader.supervision.signals import defer_interrupt
from resilient_loader.supervision.slot import WorkerSlot
from resilient_loader.supervision.slot_context import SlotContext
from resilient_loader.supervision.slot_state import SlotState
from resilient_loader.supervision.stalls.watchdog import TICK
from resilient_loader.supervision.worker_process import WorkerProcess
from resilient_loader.transport.batches import unpack
from resilient_loader.transport.buffers import BufferMap
from resilient_loader.transport.channel import socket_pair
from resilient_loader.transport.exceptions import pack_error
from resilient_loader.transport.messages import Task
from resilient_loader.transport.worker_state import WorkerState

_EXIT_SECONDS = 5.0  # at shutdown, for each worker in turn as under torch, and then for SIGTERM to take effect
_TICKS_PER_MEMORY_CHECK = 5
_IDLE_SECONDS = 1.0  # without a new task in mid-epoch, after which the workers free their memory


class Supervisor:
    """Owns the thread that drives all worker slots: it reads their channels, checks their health and refills them.

    The public methods are for the training loop's thread, which takes all that comes back from `outbox`.
    The rest runs on the supervisor's thread. That thread waits only in `select`, and at shutdown.
    """

    def __init__(
        self,
        config: FetchConfig,
        launcher: Launcher,
        reporter: Reporter,
        states: Sequence[WorkerState],
        pinner: Pinner | None = None,
        *,
        facts: PoolFacts | None = None,
        after_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.outbox: queue.SimpleQueue[Output] = queue.SimpleQueue()
        self._discarded: dict[WorkerProcess, float] = {}  # those that stood by, with the time at which each is killed
        self._memory = MemoryGuard(reporter) if config.options.max_worker_memory == "auto" else None
        self.context = SlotContext(
            config, launcher, reporter, facts or PoolFacts(), self._emit, self._unwatch_channel, self._discard
        )
        self.slots = [WorkerSlot(worker_id, state, self.context) for worker_id, state in enumerate(states)]
        self._after_stop = after_stop
        self._pinner = pinner
        self._inbox: deque[Callable[[], None]] = deque()
        self._written_early = 0  # how many of those are for tasks that `submit` has written in full
        self._awake = threading.Lock()  # The thread holds this, except while it waits in `select`.
        self._stopping = False
        self._idle_at = math.inf  # when the workers count as idle
        # Whoever takes this lock stops the workers. That is the supervisor's thread, unless it never ran.
        self._shutdown_claim = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="resilient_loader.supervisor", daemon=True)
        self._watched: dict[WorkerProcess, int] = {}
        self._marks: set[int] = set()  # of every worker so far
        self._resources = contextlib.ExitStack()

    @defer_interrupt()
    def start(self) -> None:
        try:
            self._selector = self._resources.enter_context(selectors.DefaultSelector())
            self._wakeup_reader, self._wakeup_writer = map(self._resources.enter_context, socket_pair())
            self._wakeup_writer.setblocking(False)
            self._selector.register(self._wakeup_reader, selectors.EVENT_READ)
            for slot in self.slots:
                slot.launch()
            self._flush_channels()
            if self._pinner:
                self._pinner.note_current_device()
            self._thread.start()
        except BaseException:
            self.stop()
            raise

    def submit(self, worker: int, task: Task) -> None:
        """Waking the thread costs as much as a small batch does. So while it sleeps, the task is written from here."""
        slot, self._idle_at = self.slots[worker], time.monotonic() + _IDLE_SECONDS
        if not self._awake.locked():
            with self._awake:
                is_next = len(self._inbox) == self._written_early and not self._stopping
                if is_next and (early := slot.early_write(task)):
                    # The command comes first: if Ctrl-C ends this, the supervisor's thread sends what is missing.
                    self._inbox.append(functools.partial(slot.submit, task, early))
                    if early.attempt():
                        self._written_early += 1
                    else:
                        self._wake()
                    return
        self._post(functools.partial(slot.submit, task))

    def return_buffers(self) -> None:
        """Let the workers know now of large batches that the loop has dropped, so that they make no new buffers."""
        for slot in self.slots:
            if (worker := slot.worker) and worker.buffers.has_released_much:
                self._post(slot.return_buffers)

    def end_epoch(self) -> None:
        """Have the workers free their memory, unless another epoch follows at once."""
        self._idle_at = time.monotonic() + TICK

    def set_launcher(self, request: LauncherRequest, launcher: Launcher | BaseException) -> None:
        self._post(functools.partial(self.slots[request.worker].set_launcher, launcher, request.problem))

    def stop(self) -> None:
        self._stopping = True
        if self._shutdown_claim.acquire(blocking=False):
            self._stop_workers()
        elif self._thread.is_alive() and self._thread is not threading.current_thread():
            # The garbage collector may call this on the supervisor's own thread, which cannot join itself.
            self._post(lambda: None)
            self._thread.join((len(self.slots) + 4) * _EXIT_SECONDS)

    def _post(self, command: Callable[[], None]) -> None:
        self._inbox.append(command)
        self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # The socket is full of wakeups already, or the thread has stopped.
            self._wakeup_writer.send(b"!")

    def _run(self) -> None:
        if not self._shutdown_claim.acquire(blocking=False):
            return
        try:
            if self._pinner:
                self._pinner.adopt_thread()
            self._supervise()
            self._finish_stack_dumps()
        except Exception as error:
            annotate(error, "Raised in the loader's supervisor thread.")
            self.outbox.put(error)
        finally:
            self._stopping = True
            self._stop_workers()

    def _supervise(self) -> None:
        last_tick, ticks, timeout = time.monotonic(), 0, 0.0
        while not self._stopping:
            ready = self._selector.select(timeout)
            with self._awake:
                self._run_commands()  # These come first, because a result may be that of a task written early.
                self._read_channels(ready)
                if (elapsed := time.monotonic() - last_tick) >= TICK:
                    last_tick, ticks = last_tick + elapsed, ticks + 1
                    self._check_health(elapsed, measure_memory=ticks % _TICKS_PER_MEMORY_CHECK == 0)
                    self._free_memory_if_idle()
                timeout = self._advance_slots()
                self._flush_channels()

    def _finish_stack_dumps(self) -> None:
        """At shutdown, report the alarms that still wait for a stack. The slow sample may have been the last one."""
        for slot in self.slots:
            while slot.state is SlotState.DUMPING_STACK:
                time.sleep(slot.poll_timeout)
                slot.poll()

    def _read_channels(self, ready: list[tuple[selectors.SelectorKey, int]]) -> None:
        for key, events in ready:
            if key.data is None:
                self._wakeup_reader.recv(4096)
            elif events & selectors.EVENT_READ:
                key.data.read()
        self._run_commands()  # The wakeup of one that has come meanwhile may just have been read.

    def _run_commands(self) -> None:
        self._written_early = 0
        while self._inbox:
            self._inbox.popleft()()

    def _check_health(self, elapsed: float, *, measure_memory: bool) -> None:
        for slot in self.slots:
            slot.check_health(elapsed)
            if measure_memory and (worker := slot.connected_worker):
                worker.measure_size()
        if measure_memory and self._memory and not self._discarded:
            self._memory.check(self.slots)

    def _free_memory_if_idle(self) -> None:
        for slot in self.slots if time.monotonic() >= self._idle_at else ():
            slot.free_memory()

    def _advance_slots(self) -> float:
        """Move on the slots that are not running. Returns the longest that this thread may then sleep."""
        timeout, running = TICK, SlotState.RUNNING
        slots = [slot for slot in self.slots if slot.state is not running]
        for slot in slots:
            slot.poll()
        if self._discarded:
            self._reap_discarded()
        for slot in slots:
            if not self._stopping:
                slot.launch_if_needed()
            timeout = min(timeout, slot.poll_timeout)
        return timeout

    def _discard(self, worker: WorkerProcess, seconds: float) -> None:
        if seconds:
            worker.channel.hang_up()
        self._discarded[worker] = time.monotonic() + seconds
        self._reap_discarded()

    def _reap_discarded(self) -> bool:
        """Returns whether all are gone."""
        for worker, deadline in list(self._discarded.items()):
            if (time.monotonic() >= deadline or not worker.process.is_alive()) and worker.try_kill():
                del self._discarded[worker]
                worker.close()
        return not self._discarded

    def _flush_channels(self) -> None:
        """Send what fits. Watch every channel for messages, and for room only where something is left to send."""
        for slot in self.slots:
            if worker := slot.connected_worker:
                events = selectors.EVENT_READ | (0 if worker.channel.flush() else selectors.EVENT_WRITE)
                if self._watched.get(worker) != events:
                    watch = self._selector.modify if worker in self._watched else self._selector.register
                    watch(worker.channel.socket, events, slot)
                    self._watched[worker] = events

    def _unwatch_channel(self, worker: WorkerProcess) -> None:
        self._marks.update(worker.marks)
        if self._watched.pop(worker, None):
            self._selector.unregister(worker.channel.socket)

    def _emit(self, output: SlotOutput) -> None:
        if self._pinner and isinstance(output, ReceivedResult) and output.result.batch:
            output = self._pin(output, self._pinner)
        self.outbox.put(output)

    @staticmethod
    def _pin(received: ReceivedResult, pinner: Pinner) -> ReceivedResult:
        assert received.result.batch is not None
        try:
            batch: Any = pinner(unpack(received.result.batch, received.storages))
        except Exception as error:
            result = received.result._replace(batch=None, error=pack_error(error, "while pinning memory"))
            return received._replace(result=result, storages=[])
        return received._replace(pinned=[batch], storages=[])

    def _stop_workers(self) -> None:
        workers = [slot.worker for slot in self.slots if slot.worker]
        for worker in workers:
            worker.buffers = BufferMap()  # Whoever unmaps a buffer last frees it, and workers do that side by side.
            worker.channel.hang_up()
        _wait_for_exits(workers)
        for worker in workers:
            if worker.process.is_alive():
                wait_until(worker.try_kill, None)
        self._watched.clear()
        for slot in self.slots:
            slot.close()
        wait_until(self._reap_discarded, None)
        self._resources.close()
        self._after_stop()
        descendants.end_gently(self._marks)


def _wait_for_exits(workers: list[WorkerProcess]) -> None:
    """Give workers that have been told to stop the time to finish a sample, which may be writing a cache."""

    def cannot_run(worker: WorkerProcess) -> bool:
        return not worker.process.is_alive() or worker.is_stopped()

    for worker in workers:
        wait_until(functools.partial(cannot_run, worker), _EXIT_SECONDS)
    late = [worker for worker in workers if not cannot_run(worker)]
    for worker in late:
        worker.process.terminate()
    # One that the template has not forked yet has had no signal.
    wait_until(lambda: all(cannot_run(worker) or not worker.pid for worker in late), _EXIT_SECONDS)
