"""A worker without a process, which a simulation moves one step at a time. It stands in for `WorkerProcess`."""

import pickle
import zlib
from collections import deque

from resilient_loader.supervision.stacks import StackDump
from resilient_loader.supervision.stalls.condition import Activity
from resilient_loader.supervision.worker_process import WorkerProcess
from resilient_loader.transport.batches import unpack
from resilient_loader.transport.buffers import BufferMap
from resilient_loader.transport.channel import Deframer, frame
from resilient_loader.transport.effects import EffectTable
from resilient_loader.transport.messages import Payload, TaskResult
from resilient_loader.transport.status import BOOT, COLLATE, IDLE, SETUP, Awaited, ThreadState

START_UP = "start-up"


def advance(state, indices):
    """Like a generator's state, it depends on every sample that the worker has fetched, and on their order."""
    return zlib.crc32((state or b"") + repr(indices).encode()).to_bytes(4, "big")


class SimulatedWorker:
    """It is its own channel, process and status page. `poison` maps an index to "kills" or "hangs"."""

    size, exitcode, boot_seconds = 1, -9, 0.0
    suspects = WorkerProcess.suspects
    effects = EffectTable(None)

    def __init__(self, launcher, poison):
        self.launcher, self.buffers, self._poison = launcher, BufferMap(), poison
        self.channel = self.process = self.status = self
        self.alive, self.hung, self.closed = True, False, False
        self.hides_its_end = False  # a child of its own holds the socket open
        self.read_size = 1 << 20
        self.still_for = 0.0
        self.doing = START_UP  # or (task, position), or None between tasks
        self.inbox, self.wire, self._deframer = deque(), bytearray(), Deframer()
        self._thread_state = ThreadState(0, BOOT, 0)
        self._life = self._live()

    def step(self):
        if self.alive and not self.hung:
            before = self._thread_state
            next(self._life)
            self.still_for *= self._thread_state == before

    def _live(self):
        state = self.inbox.popleft().state.saved
        yield self._move(0, SETUP, START_UP)
        yield self._move(0, IDLE, None)
        while True:
            while not self.inbox:
                yield
            task = self.inbox.popleft()
            failed, fetched = dict(task.failed), []
            for position, index in enumerate(unpack(task.indices)[0]):
                if position not in failed and COLLATE not in failed:
                    self.alive, self.hung = self._poison.get(index) != "kills", self._poison.get(index) == "hangs"
                    yield self._move(task.number, position, (task.number, position))
                    fetched.append(index)
            result = TaskResult(task.number, {}, error=b"failed")
            if COLLATE not in failed:
                yield self._move(task.number, COLLATE, (task.number, COLLATE))
                state = advance(state, fetched)
                result = TaskResult(task.number, {"saved": state}, Payload(pickle.dumps((fetched, state))))
            data = frame(result)
            cut = 1 + task.number * 37 % (len(data) - 1)
            self.wire += data[:cut]
            yield self._move(task.number, IDLE, None)
            self.wire += data[cut:]
            yield

    def _move(self, task, position, doing):
        self._thread_state, self.doing = ThreadState(task, position, 0), doing

    def post(self, message):
        self.inbox.append(message)

    def poll(self):
        assert not self.closed
        data, self.wire = self.wire[: self.read_size], self.wire[self.read_size :]
        if not data and not self.alive and not self.hides_its_end:
            raise EOFError
        return self._deframer.feed(data) if data else None

    def thread_states(self):
        return [self._thread_state]

    def is_alive(self):
        return self.alive

    def close(self):
        self.closed = True

    def activity(self):
        return Activity(0, 0)

    def try_kill(self):
        return True

    def note_final_counters(self):
        pass

    def has_met_oom_killer(self):
        return False

    def has_fetched(self):
        return True

    def writes(self, is_stream):
        return []

    def dump_stack(self):
        return StackDump()

    def crash_stack(self):
        return ""

    def is_stopped(self):
        return False

    def is_at_start(self, is_stream=False):
        return False

    def thread_id(self, row):
        return 0

    def awaited(self, row):
        return Awaited.UNKNOWN
