"""The default watchdog at its real limits, on a simulated clock: the real slot, policies and timers, and no process."""

import math
import pickle
from collections import Counter, deque
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from resilient_loader.compat.thread_waits import ThreadFacts, Wait
from resilient_loader.options import Options
from resilient_loader.supervision import slot as slot_module
from resilient_loader.supervision.outputs import ReceivedResult
from resilient_loader.supervision.restart_policy import PoolFacts
from resilient_loader.supervision.slot import WorkerSlot
from resilient_loader.supervision.slot_context import SlotContext
from resilient_loader.supervision.stalls.condition import Activity
from resilient_loader.supervision.stalls.watchdog import LONGEST_TICK
from resilient_loader.transport.batches import pack, unpack
from resilient_loader.transport.channel import frame
from resilient_loader.transport.messages import Payload, Task, TaskResult
from resilient_loader.transport.status import IDLE, Awaited, RequestOrder
from resilient_loader.transport.worker_state import WorkerState
from tests.supervision.test_simulation import SEEDED
from tests.support.simulated import SimulatedWorker

SAMPLES = 4
OWN_WAIT = {
    "computes": Wait.NONE,
    "sleeps": Wait.TIMER,
    "deadlocks": Wait.LOCK,
    "blocks beside a heartbeat": Wait.LOCK,
    "waits for a downloading thread": Wait.LOCK,
    "requests": Wait.PEER,
    "takes an item": Wait.PEER,
}


class Sample(NamedTuple):
    does: str
    seconds: float  # that it takes in any process, unless it hangs
    hangs: float = 0  # on this many tries


class TimedWorker(SimulatedWorker):
    """Its samples take time, and show the watchdog what they are doing."""

    def __init__(self, job):
        self.job, self.sample, self.spent, self.ordered = job, None, 0.0, RequestOrder.NONE
        self.cpu = self.moved = 0.0
        self.header = Counter()
        super().__init__(None, {})

    def _live(self):
        self.is_backup = self.inbox.popleft().is_backup
        while True:
            while not self.inbox:
                yield
            task = self.inbox.popleft()
            result = TaskResult(task.number, {}, error=b"given up") if task.failed else None
            for position, index in enumerate(() if task.failed else unpack(task.indices)[0]):
                self._move(task.number, position, None)
                if not (yield from self._fetch(index)):
                    result = TaskResult(task.number, {}, error=b"given up")
                    break
            self.wire += frame(result or TaskResult(task.number, {}, Payload(pickle.dumps(None))))
            self._move(task.number, IDLE, None)

    def _fetch(self, index):
        while True:
            sample, self.spent, self.ordered = self.job.samples[index], 0.0, RequestOrder.NONE
            self.sample, hangs = sample, self.job.tries[index] < sample.hangs
            self.job.tries[index] += 1
            self.job.runs[index] += not self.is_backup
            while (hangs or self.spent < sample.seconds) and not self.ordered:
                yield
                self.spent += LONGEST_TICK
                self.cpu += LONGEST_TICK * (sample.does == "computes")
                self.moved += {"waits for a downloading thread": 1e5, "blocks beside a heartbeat": 5}.get(
                    sample.does, 0
                )
            self.sample = None
            if self.ordered is not RequestOrder.END_REQUEST:
                return self.ordered is RequestOrder.NONE
            self._thread_state = self._thread_state._replace(beats=self._thread_state.beats + 1)
            yield

    def activity(self):
        wait = OWN_WAIT[self.sample.does] if self.sample else Wait.PEER
        return Activity(self.cpu, self.moved, threads={0: ThreadFacts(wait, self.cpu)})

    def deadlock_signature(self):
        return self.sample and self.sample.does == "deadlocks"

    def awaited(self, row):
        is_silent = self.sample and self.sample.does == "requests" and self.spent >= 1
        return Awaited.RESPONSE if is_silent else Awaited.UNKNOWN

    def order(self, row, order):
        self.ordered = order

    def flush(self):
        pass

    def waits_on_lock(self):
        return False


class Job:
    """One batch on one worker."""

    def __init__(self, samples):
        self.samples, self.tries, self.runs = samples, Counter(), Counter()
        self.seconds, self.lines, self.result, self._processes = 0.0, deque(), None, []
        config = SimpleNamespace(options=Options(), is_stream=False, batched=True, num_threads=1, for_comparison=False)
        reporter = SimpleNamespace(record=self._log)
        context = SlotContext(config, None, reporter, PoolFacts(), self._hear, self._end, self._end)
        slot = WorkerSlot(0, WorkerState(), context)
        slot.submit(Task(0, 0, None, pack((list(range(len(samples))), ()))))
        with mock.patch.multiple(slot_module, WorkerProcess=self._launch, log=self._log):
            while self.result is None and self.seconds < 3000:
                slot.launch_if_needed()
                for process in self._processes:
                    process.step()
                slot.read()
                slot.check_health(LONGEST_TICK)
                self.seconds += LONGEST_TICK

    def _launch(self, *args):
        self._processes.append(TimedWorker(self))
        return self._processes[-1]

    def _end(self, process):
        self._processes.remove(process)

    def _log(self, line):
        self.lines.append((self.seconds, line))

    def _hear(self, output):
        self.result = output.result if isinstance(output, ReceivedResult) else self.result


def lasting(does, longest):
    return st.builds(Sample, st.just(does), st.floats(0, longest), st.just(0))


QUICK = Sample("computes", 0)
HEALTHY = st.one_of(
    lasting("computes", 400),
    lasting("waits for a downloading thread", 400),
    lasting("takes an item", 400),
    lasting("sleeps", 115),
    lasting("requests", 58),
)


@settings(SEEDED, phases=[Phase.generate], max_examples=60)
@given(st.lists(HEALTHY, min_size=1, max_size=SAMPLES))
def test_slow_healthy_samples_run_once_at_their_own_pace_and_unremarked_for_a_minute(samples):
    job = Job(samples)
    assert job.result.batch and set(job.runs.values()) == {1}
    assert job.seconds <= sum(sample.seconds for sample in samples) + 2 * SAMPLES * LONGEST_TICK
    assert not job.lines or (job.lines[0][0] >= 60 and max(sample.seconds for sample in samples) >= 59)


COST = {"deadlocks": 3, "requests": 5, "blocks beside a heartbeat": 65, "sleeps": 65, "computes": 65}


@settings(SEEDED, phases=[Phase.generate], max_examples=40)
@given(st.sampled_from(sorted(COST)), st.integers(1, SAMPLES))
def test_a_hang_that_strikes_once_costs_no_more_than_its_due(does, position):
    job = Job([*[QUICK] * position, Sample(does, 0, hangs=1), QUICK])
    assert job.result.batch and job.seconds <= COST[does] and job.lines


@settings(SEEDED, phases=[Phase.generate], max_examples=30)
@given(st.sampled_from(sorted(COST.keys() - {"computes"})), st.integers(0, SAMPLES))
def test_a_sample_that_always_hangs_is_given_up_within_half_of_nccls_timeout(does, position):
    job = Job([*[QUICK] * position, Sample(does, 0, hangs=math.inf), QUICK])
    assert job.result.error and job.seconds <= 310
