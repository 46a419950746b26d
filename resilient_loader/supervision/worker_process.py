"""One worker process, as the supervisor sees it."""

from __future__ import annotations

import contextlib
import os
import signal
import time

import psutil

from resilient_loader.compat import linux, memory, thread_waits, torch_internals
from resilient_loader.compat.writes import Counters, counters_of
from resilient_loader.recovery.effects.files import METADATA_BYTES
from resilient_loader.supervision import descendants
from resilient_loader.supervision.launchers import Launcher, TemplateLauncher
from resilient_loader.supervision.process_handles import ForkedProcess, process_tree
from resilient_loader.supervision.stacks import StackDump, format_dump
from resilient_loader.supervision.stalls.condition import Activity
from resilient_loader.transport.buffers import BufferMap
from resilient_loader.transport.channel import Channel, socket_pair
from resilient_loader.transport.effects import EffectKind, Writes
from resilient_loader.transport.endpoints import WorkerEndpoints
from resilient_loader.transport.status import (
    ALL_WAIT_FOR_LOCKS,
    AWAITS_ANSWER,
    BOOT,
    FINAL_TIME,
    FINISHED_A_SAMPLE,
    FINISHED_A_TASK,
    HAS_ALARM,
    HAS_WRITTEN,
    HIDES_WAITS,
    HTTP_PORT,
    IDLE,
    MAY_TAKE_ITEMS,
    MONITOR_THREAD,
    MUST_STAND_BY,
    PID,
    POSITION,
    READER_THREAD,
    SETUP,
    STARTED,
    TASK,
    TCP_BYTES,
    THREAD,
    VERDICT,
    WHOLE_BATCH,
    WRITTEN_AT_START,
    Awaited,
    StatusPage,
    ThreadState,
    Verdict,
    counters_in,
    has_read_a_file,
    has_used_network,
    note_final_counters,
)

_DEATH_SECONDS = 1.5  # for SIGKILL to take effect, after which the process is abandoned
_TEMPLATE_SECONDS = 5.5  # This is long, because a new template would see a dataset that may have changed.


class WorkerProcess:
    """Launches one process, and holds the main process's ends of its channel, status page and shared buffers.

    It belongs to a `WorkerSlot` and is used on that slot's thread, so no method waits for the process.
    """

    def __init__(self, launcher: Launcher, worker: int, status_rows: int) -> None:
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            ours, theirs = socket_pair()
            on_failure.enter_context(ours)
            always.enter_context(theirs)
            self._lifeline, their_lifeline = socket_pair()
            on_failure.enter_context(self._lifeline)
            always.enter_context(their_lifeline)
            self.status, key = StatusPage.create(status_rows)
            on_failure.callback(self.status.detach)
            if isinstance(key, int):
                always.callback(os.close, key)
            self.marks = [linux.mark_for(their_lifeline, int(key))] if linux.AVAILABLE else []
            self.process = launcher.launch(worker, WorkerEndpoints(theirs, their_lifeline, key), self.status)
            if linux.AVAILABLE and not isinstance(launcher, TemplateLauncher) and self.process.pid:
                # The worker does this too, but only after it has imported torch, which takes seconds.
                linux.die_with_peer(their_lifeline, self.process.pid)
                linux.set_mark(self.marks[0], self.process.pid)
            on_failure.pop_all()
        self.launcher = launcher
        self.channel = Channel(ours, blocking=False)
        self.buffers = BufferMap()
        self.size = 0  # resident bytes, when last measured
        self.size_as_replacement = 0  # private bytes, if it has replaced a worker that had grown
        self._own_at_start = 0  # private bytes after its first batch, unless it is a fork
        self._oom_kills = memory.oom_kills()
        self._died_at: float | None = None
        self._kill_began: float | None = None
        self._killed_at: float | None = None  # when SIGKILL was sent

    @property
    def pid(self) -> int:
        """0 until the worker has started."""
        return self.status.header[PID]

    @property
    def boot_seconds(self) -> float:
        """How long it may neither compute nor read while it starts."""
        return 3.0 if isinstance(self.launcher, TemplateLauncher) else 15.0

    def suspects(self) -> list[ThreadState]:
        """The threads that were in the user's code, or else the first thread."""
        thread_states = self.status.thread_states()
        return [thread_state for thread_state in thread_states if thread_state.position != IDLE] or thread_states[:1]

    def has_fetched(self) -> bool:
        return bool(self.status.header[FINISHED_A_TASK]) or self.status.thread_states()[0].position not in (BOOT, SETUP)

    def note_final_counters(self) -> None:
        """The template does this for its workers. Here it works only until the process is reaped."""
        if not isinstance(self.process, ForkedProcess) and self.pid:
            note_final_counters(self.status.header, self.pid)

    def writes(self, *, is_stream: bool) -> list[Writes]:
        """Once it is dead: what its threads' unfinished work has written. Its counters are those of all threads."""
        header, effects, rows = self.status.header, self.status.effects.effects(), self.status.status_rows
        final = Counters(*header[FINAL_TIME:VERDICT]) if header[FINAL_TIME] and len(rows) == 1 else None
        has_dumped_core = (self.process.exitcode or 0) < 0 and self.process.exitcode != -getattr(signal, "SIGKILL", 9)
        found = []
        for row in rows:
            left = Writes.of((row[TASK], row[POSITION]), effects, counters_in(row), final, is_stream=is_stream)
            left = left._replace(has_used_network=has_used_network(row) and not (left.has_finished_a_file or is_stream))
            left = left._replace(has_read=has_read_a_file(row) and not is_stream)
            if row[POSITION] >= 0 or row[POSITION] == WHOLE_BATCH:
                found.append(left._replace(ended=final._replace(dirtied=0)) if final and has_dumped_core else left)
            elif left.files:
                found.append(left.by_name_alone())
        return found

    def give_verdict(self, verdict: Verdict) -> None:
        self.status.header[VERDICT] = verdict

    def activity(self) -> Activity:
        # Until the template has forked it, the template's activity counts: copying a large process takes time.
        pid = self._known_pid() or (self.launcher.pid if isinstance(self.launcher, TemplateLauncher) else 0)
        header, processes = self.status.header, process_tree(pid) if pid else []
        cpu, moved = 0.0, 0
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError, AttributeError, ValueError):
                cpu += sum(process.cpu_times()[:4])
                moved += linux.bytes_moved(process.pid) if linux.AVAILABLE else process.io_counters().read_bytes
        if linux.AVAILABLE:
            moved = max(moved - self.status.dumped_bytes, 0)  # Writing its stack for the watchdog is no sign of life.
        threads = thread_waits.threads_of(pid)
        cpu -= sum(threads.pop(thread).cpu_seconds for thread in self._own_threads() & threads.keys())
        cpu += sum(facts.queued_seconds for facts in threads.values())
        cpu += sum(linux.seconds_queued(str(child.pid)) for child in processes[1:])
        awaits_answer = bool(header[AWAITS_ANSWER])
        header[HIDES_WAITS] = not thread_waits.are_reported(pid)
        if header[HIDES_WAITS] and not (awaits_answer or header[ALL_WAIT_FOR_LOCKS]):
            awaits_answer = any(map(_remote_ports, processes))  # A download that holds the GIL mutes the monitor.
        return Activity(cpu, moved, header[TCP_BYTES], threads, len(processes) > 1, awaits_answer, self.is_stopped())

    def deadlock_signature(self) -> object:
        if self.status.header[HAS_ALARM]:
            return None
        return thread_waits.deadlock_signature(self._known_pid(), self._own_threads())

    def thread_id(self, row: int) -> int:
        return self.status.status_rows[row][THREAD] or self.pid

    def awaited(self, row: int) -> Awaited:
        return self.status.awaited(row)

    def _own_threads(self) -> set[int]:
        return {self.status.header[MONITOR_THREAD], self.status.header[READER_THREAD]}

    def measure_size(self) -> None:
        with contextlib.suppress(psutil.Error, OSError):
            if self.pid and not self.size and not isinstance(self.launcher, TemplateLauncher):
                self._own_at_start = memory.private_bytes(self.pid)
            if self.pid:
                self.size = psutil.Process(self.pid).memory_info().rss or self.size

    def grown_bytes(self) -> int:
        return max(memory.private_bytes(self.pid) - self._own_at_start, 0)

    def has_met_oom_killer(self) -> bool:
        return memory.oom_kills() > self._oom_kills

    @property
    def must_stand_by(self) -> bool:
        return bool(self.status.header[MUST_STAND_BY])

    @must_stand_by.setter
    def must_stand_by(self, value: bool) -> None:
        self.status.header[MUST_STAND_BY] = value

    @property
    def has_had_an_effect(self) -> bool:
        """One that Python has seen."""
        return bool(self.status.header[MAY_TAKE_ITEMS] or self.status.header[HAS_WRITTEN])

    def has_left_traces(self, *, may_print: bool) -> bool:
        """False only if all that it has done could be done again: it has read files, and downloaded stored objects."""
        header, effects, counters = self.status.header, self.status.effects.effects(), counters_of(self.pid)
        processes = process_tree(self.pid)
        if counters is None or len(processes) != 1 or self.has_had_an_effect or memory.uses_shared_memory(self.pid):
            return True
        if _remote_ports(processes[0]) - {header[HTTP_PORT], torch_internals.store_port()}:
            return True
        if (
            any(not it.is_a_write and it.kind is not EffectKind.OPENED_FILE for it in effects)
            or self._holds_a_file_lock()
        ):
            return True
        markers = sum(it.is_a_write for it in effects)  # Creating an empty file dirties some pages too.
        if counters.dirtied > METADATA_BYTES * (markers + may_print):
            return True
        # This sees C code too, but cannot tell a file from the standard output, or from TLS.
        threads = (counters_of(f"{self.pid}/task/{self.thread_id(row)}") for row in range(len(self.status.status_rows)))
        written = (
            max((it.written for it in threads if it), default=0) - self.status.dumped_bytes - header[WRITTEN_AT_START]
        )
        return written > 0 and not (may_print or header[HTTP_PORT])

    def _holds_a_file_lock(self) -> bool:
        return f" {self.pid} ".encode() in linux.read_proc("locks")

    def set_stopped(self, is_stopped: bool) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGSTOP if is_stopped else signal.SIGCONT)

    def is_stopped(self) -> bool:
        return linux.is_stopped(self._known_pid())

    def is_at_start(self, *, is_stream: bool = False) -> bool:
        """Whether it has yet to finish its first sample. In a stream, which may begin anywhere, its first batch."""
        header, first = self.status.header, self.status.thread_states()[0]
        return not (header[FINISHED_A_TASK] or header[FINISHED_A_SAMPLE]) and (is_stream or first.position <= 0)

    def waits_on_lock(self) -> bool:
        main = thread_waits.threads_of(self.pid).get(self.pid)
        return main is not None and main.wait is thread_waits.Wait.LOCK

    def dump_stack(self) -> StackDump:
        can_answer = self.status.header[STARTED] and not self.is_stopped()
        return StackDump(self.status, self._ask_faulthandler) if can_answer else StackDump()

    def _ask_faulthandler(self) -> None:
        if linux.STACK_SIGNAL is not None and self.process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, linux.STACK_SIGNAL)

    def crash_stack(self) -> str:
        """The stack that faulthandler wrote if the worker crashed."""
        return format_dump(self.status.take_dump().partition("Fatal Python error")[2])

    def try_kill(self) -> bool:
        """Kill it and its descendants, without waiting. Call this until it says that there is no more to wait for."""
        now = time.monotonic()
        if not self.process.is_alive():
            self._died_at = self._died_at or now
            # The template bears a worker's mark while it forks that worker.
            spared = [self.launcher.pid] if isinstance(self.launcher, TemplateLauncher) else []
            return not descendants.kill(self.marks, spared) or now - self._died_at >= _DEATH_SECONDS
        self._kill_began = self._kill_began or now
        if self._killed_at is None and self._known_pid():
            self._killed_at = now
            self._kill_tree()
        if isinstance(self.process, ForkedProcess) and not self.process.is_running():
            # The template has yet to fork it, or to reap it. A template that does neither for long is stuck.
            if now - self._kill_began >= _TEMPLATE_SECONDS and isinstance(self.launcher, TemplateLauncher):
                self.launcher.kill()
            return now - self._kill_began >= _TEMPLATE_SECONDS + _DEATH_SECONDS
        return self._killed_at is not None and now - self._killed_at >= _DEATH_SECONDS

    def _kill_tree(self) -> None:
        marks_work = self.marks and linux.set_mark(None, self.pid) in self.marks
        unmarked = process_tree(self.pid)[1:] if self.pid and not marks_work else []
        if isinstance(self.process, ForkedProcess):
            self.process.send_signal(signal.SIGKILL)
        else:
            # By its id, because the processes of joblib's "loky" context have no `kill`. Windows has only SIGTERM.
            with contextlib.suppress(OSError):
                os.kill(self._known_pid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        for descendant in unmarked:
            with contextlib.suppress(psutil.Error):
                descendant.kill()

    def _known_pid(self) -> int:
        """0 until the template has forked it. Any other launcher knows the pid before the worker has written it."""
        return self.pid or (0 if isinstance(self.process, ForkedProcess) else self.process.pid or 0)

    def close(self) -> None:
        """Release its descriptors and buffers, after `try_kill`."""
        self.channel.close()
        self._lifeline.close()
        self.status.detach()
        self.buffers = BufferMap()


def _remote_ports(process: psutil.Process) -> set[int | None]:
    """Of its TCP connections. It has -1 if they cannot be seen."""
    try:
        connections = getattr(process, "net_connections", None) or process.connections  # as before psutil 6
        return {connection.raddr.port for connection in connections("tcp") if connection.raddr}
    except (psutil.Error, OSError) as error:
        return set() if isinstance(error, psutil.NoSuchProcess) else {-1}
