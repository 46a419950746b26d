"""The real scheduler, slots, restart policies and watchdogs, driven by Hypothesis. No process runs."""

import pickle
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from resilient_loader.options import Options
from resilient_loader.supervision import slot as slot_module
from resilient_loader.supervision.outputs import ReceivedResult
from resilient_loader.supervision.restart_policy import PoolFacts, RestartPolicy, RestartVerdict, WorkUnit
from resilient_loader.supervision.scheduler import Scheduler
from resilient_loader.supervision.slot import WorkerSlot
from resilient_loader.supervision.slot_context import SlotContext
from resilient_loader.supervision.stalls.condition import Activity
from resilient_loader.supervision.stalls.watchdog import LONGEST_TICK, TICK, Watchdog
from resilient_loader.transport.batches import pack
from resilient_loader.transport.messages import Task
from resilient_loader.transport.status import COLLATE, IDLE, Awaited, ThreadState
from resilient_loader.transport.worker_state import WorkerState
from tests.support.simulated import START_UP, SimulatedWorker, advance

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
BATCHES, BATCH_SIZE, LIMIT = 7, 2, 1.0
any_worker = st.integers(0, 5)


def indices_of(batch):
    return list(range(batch * BATCH_SIZE, (batch + 1) * BATCH_SIZE))


class Job(RuleBasedStateMachine):
    """A training loop and its workers. What is due is worked out from the faults dealt, never from the policy."""

    @initialize(
        workers=st.integers(1, 3),
        depth=st.integers(1, 3),
        in_order=st.booleans(),
        max_restarts=st.integers(0, 2),
        poison=st.dictionaries(st.integers(0, BATCHES * BATCH_SIZE), st.sampled_from(["kills", "hangs"]), max_size=2),
    )
    def begin(self, workers, depth, in_order, max_restarts, poison):
        self.workers, self.depth, self.in_order, self.max_restarts = workers, depth, in_order, max_restarts
        self.poison, self.epoch, self.taken = poison, 0, []
        self.start_workers([WorkerState()] * workers)

    def start_workers(self, states):
        options = Options(max_restarts=self.max_restarts, watchdog_timeout=LIMIT)
        config = SimpleNamespace(options=options, is_stream=False, batched=True, num_threads=1, for_comparison=False)
        context = SlotContext(
            config,
            None,
            SimpleNamespace(record=lambda event, backoff=0: event),
            PoolFacts(),
            self.hear,
            self.see_end,
            None,
        )
        self.slots = [WorkerSlot(worker, state, context) for worker, state in enumerate(states)]
        self.states, self.truth = list(states), [state.saved for state in states]
        self.tasks, self.unanswered, self.outbox = {}, [[] for _ in states], []
        self.ends, self.failed_in = Counter(), {}
        self.deal_epoch(first=0)

    def deal_epoch(self, first):
        self.undealt = [batch for batch in range(BATCHES) if batch not in self.taken]
        first_worker = len(self.taken) % self.workers
        self.scheduler = Scheduler(
            self.workers, self.depth, in_order=self.in_order, first=first, first_worker=first_worker
        )
        self.assign()

    def assign(self):
        while self.scheduler.has_room and self.undealt:
            number, worker = self.scheduler.assign()
            assert number not in self.tasks
            self.tasks[number] = batch = self.undealt.pop(0)
            assert worker == batch % self.workers or not self.in_order
            self.unanswered[worker].append(number)
            self.slots[worker].submit(Task(number, self.epoch, None, pack((indices_of(batch), ()))))

    def see_end(self, child):
        worker = child.id
        assert not child.wire, "finished work was thrown away"
        if child.alive:
            assert self.unanswered[worker] and child.still_for >= LIMIT - 1e-9, "a healthy worker was replaced"
        if child.doing == START_UP or not self.unanswered[worker]:
            unit = worker, START_UP
        else:
            unit = child.doing or (self.unanswered[worker][0], IDLE)
        self.ends[unit] += 1
        assert self.ends[unit] <= self.max_restarts + 1, "work was tried more often than max_restarts allows"
        if unit[1] == START_UP and self.is_used_up(unit):
            self.failed_in[worker] = self.epoch

    def is_used_up(self, unit):
        return self.ends[unit] > self.max_restarts

    def hear(self, output):
        if not isinstance(output, ReceivedResult):
            return
        worker, number = output.worker, output.result.number
        assert number == self.unanswered[worker].pop(0), "a task was answered twice, or out of turn"
        self.ends[worker, START_UP] = 0
        doomed = worker in self.failed_in or self.is_used_up((number, IDLE)) or self.is_used_up((number, COLLATE))
        assert (output.result.batch is None) == doomed
        if output.result.batch:
            indices = indices_of(self.tasks[number])
            kept = [index for position, index in enumerate(indices) if not self.is_used_up((number, position))]
            self.truth[worker] = advance(self.truth[worker], kept)
            assert pickle.loads(output.result.batch.data) == (kept, self.truth[worker])
        assert output.state.saved == self.truth[worker]
        self.outbox.append(output)

    def child(self, worker):
        slot = self.slots[worker % self.workers]
        if slot.worker is None:
            with mock.patch.object(
                slot_module, "WorkerProcess", lambda launcher, *_: SimulatedWorker(launcher, self.poison)
            ):
                slot.launch_if_needed()
            if slot.worker:
                slot.worker.id = slot.id
        return slot.worker

    @rule(worker=any_worker, steps=st.integers(1, 12))
    def work(self, worker, steps):
        for _ in range(steps if (child := self.child(worker)) else 0):
            child.step()

    @rule(worker=any_worker, steps=st.integers(0, 8), fault=st.sampled_from(["dies", "dies unseen", "hangs"]))
    def inject_fault(self, worker, steps, fault):
        self.work(worker, steps)
        if child := self.child(worker):
            child.alive &= fault == "hangs"
            child.hung, child.hides_its_end = True, fault == "dies unseen"

    @rule(worker=any_worker, size=st.sampled_from([1, 9, 100, 1 << 20]))
    def read(self, worker, size):
        """A message may come late, or in part."""
        if child := self.child(worker):
            child.read_size = size
            self.slots[child.id].read()

    @rule(ticks=st.integers(1, 8), elapsed=st.sampled_from([TICK, LONGEST_TICK, 3600]))
    def pass_time(self, ticks, elapsed):
        for slot in self.slots * ticks:
            if child := self.child(slot.id):
                child.still_for += min(elapsed, LONGEST_TICK)  # in a longer one, the whole job was suspended
                slot.check_health(elapsed)

    @rule()
    def take(self):
        while self.outbox:
            received = self.outbox.pop(0)
            self.scheduler.add_result(received.result.number, received)
        if received := self.scheduler.take():
            batch = self.tasks[received.result.number]
            assert received.result.number >= self.scheduler.first, "a batch of an earlier epoch"
            assert batch == len(self.taken) if self.in_order else batch not in self.taken
            self.taken.append(batch)
            self.states[received.worker] = received.state
            self.assign()

    @precondition(lambda self: self.taken)
    @rule()
    def break_and_begin_the_next_epoch(self):
        for worker in self.failed_in:
            self.ends[worker, START_UP] = 0
        self.epoch, self.taken, self.failed_in = self.epoch + 1, [], {}
        self.deal_epoch(first=self.scheduler.next_number)

    @precondition(lambda self: self.taken)
    @rule()
    def resume_from_a_checkpoint(self):
        self.start_workers(self.states)

    @invariant()
    def prefetch_stays_within_its_budget(self):
        assert BATCHES - len(self.undealt) - len(self.taken) <= self.workers * self.depth

    def teardown(self):
        """Once the faults stop, the epoch finishes."""
        for _ in range(2000 if hasattr(self, "scheduler") else 0):
            if self.scheduler.is_empty:
                break
            for worker in range(self.workers):
                self.work(worker, 5)
                self.read(worker, 1 << 20)
            self.pass_time(1, LONGEST_TICK)
            self.take()
        assert not hasattr(self, "scheduler") or sorted(self.taken) == list(range(BATCHES))


TestEachBatchComesOnceInOrderWithinTheBudgets = Job.TestCase
TestEachBatchComesOnceInOrderWithinTheBudgets.settings = settings(SEEDED, max_examples=300, stateful_step_count=40)


class Watched(RuleBasedStateMachine):
    """One process and its watchdog, beside plain clocks of how long each thread has stood still."""

    @initialize(threads=st.integers(1, 3), patient=st.booleans(), earlier=st.integers(0, 1))
    def begin(self, threads, patient, earlier):
        self.patient, self.earlier, self.limit = patient, earlier, 3.0 * 2**earlier
        observer = SimpleNamespace(
            activity=lambda: self.activity,
            deadlock_signature=lambda: None,
            thread_id=lambda row: 0,
            awaited=lambda row: Awaited.UNKNOWN,
        )
        self.watchdog = Watchdog(3.0, observer, patient=patient)
        self.idle_limit = 3.0 if patient else self.limit
        self.thread_states, self.still = [ThreadState(0, IDLE, 0)] * threads, [0.0] * threads
        self.activity, self.has_work = Activity(0, 0), True
        self.inactive = self.active = 0.0
        self.told = set()  # the rows

    @rule(thread=st.integers(0, 2), position=st.sampled_from([IDLE, 0, 1]))
    def move_or_beat(self, thread, position):
        thread %= len(self.thread_states)
        self.thread_states = [*self.thread_states]
        self.thread_states[thread] = ThreadState(0, position, self.thread_states[thread].beats + 1)
        self.still[thread], self.told = 0.0, self.told - {thread} if self.patient else set()

    @rule()
    def gain_or_lose_work(self):
        self.has_work = not self.has_work

    @rule(
        ticks=st.integers(1, 40),
        elapsed=st.sampled_from([TICK, LONGEST_TICK, 3600]),
        doing=st.sampled_from(["nothing", "polling", "computing", "downloading"]),
    )
    def pass_time(self, ticks, elapsed, doing):
        seconds, busy = min(elapsed, LONGEST_TICK), doing in ("computing", "downloading")
        cpu = {"computing": 0.5, "polling": 0.002}.get(doing, 0) * seconds
        for _ in range(ticks):
            self.activity = Activity(self.activity[0] + cpu, self.activity[1] + (doing == "downloading"))
            self.still = [(still + seconds) * self.has_work for still in self.still]
            self.inactive, self.active = (self.inactive + seconds) * (not busy), (self.active + seconds) * busy
            self.told = self.told if self.has_work else set()
            alarm = self.watchdog.tick(
                elapsed,
                self.thread_states,
                has_work=self.has_work,
                earlier_stalls=lambda thread_state: [3.0] * self.earlier,
            )
            self.judge(alarm)

    def judge(self, alarm):
        slack = 4 * LONGEST_TICK  # activity is measured now and then
        in_user_code = [
            still
            for still, thread_state in zip(self.still, self.thread_states, strict=True)
            if thread_state.position != IDLE
        ]
        if alarm:
            due = self.idle_limit if alarm.stalled and in_user_code else 3.0 if self.patient else self.limit
            assert self.still[alarm.row] >= due - 1e-9 and alarm.thread_state == self.thread_states[alarm.row]
            assert alarm.thread_state.position != IDLE or not in_user_code
        if alarm and alarm.stalled:
            assert self.active < slack or (in_user_code and not self.patient), "a busy worker was called stalled"
            assert not (self.patient and in_user_code), "a call that may be healthy was called stalled"
        if alarm and (alarm.stalled or (self.patient and in_user_code)):
            self.told.add(alarm.row)
        overdue = min(*self.still, self.inactive) > (self.idle_limit if in_user_code else self.limit) + slack
        overdue |= not self.patient and max(in_user_code, default=0) > self.limit + slack and min(self.still) > slack
        assert self.told or not overdue, "a stall went unnoticed"


TestAStallIsNoticedAndNothingElseIs = Watched.TestCase
TestAStallIsNoticedAndNothingElseIs.settings = settings(SEEDED, max_examples=200, stateful_step_count=20)


@SEEDED
@given(shares=st.lists(st.integers(0, 5), min_size=1, max_size=4), depth=st.integers(1, 3), rngs=st.randoms())
def test_uneven_streams_take_turns_whenever_their_answers_come(shares, depth, rngs):
    scheduler, asked, in_flight, seen = Scheduler(len(shares), depth, in_order=True), Counter(), [], []
    while scheduler.has_room or not scheduler.is_empty:
        while scheduler.has_room:
            number, worker = scheduler.assign()
            in_flight.append((number, (asked[worker], worker)))
            asked[worker] += 1
        if (received := scheduler.take()) is None:
            scheduler.add_result(*in_flight.pop(rngs.randrange(len(in_flight))))
        elif received[0] < shares[received[1]]:
            seen.append(received)
        else:
            scheduler.remove_worker(received[1])
    assert seen == sorted((batch, worker) for worker, share in enumerate(shares) for batch in range(share))


def policy_with_tasks(tasks, **settings):
    policy = RestartPolicy(WorkerState(), **settings)
    for number in range(tasks):
        policy.add_task(Task(number, 0, None, pack(())))
    return policy


thread_states = st.builds(ThreadState, st.integers(0, 2), st.integers(0, 3), st.just(0))


@SEEDED
@given(
    guilty=thread_states,
    others=st.lists(st.lists(thread_states, max_size=3), min_size=9),
    max_restarts=st.integers(0, 3),
)
def test_of_the_samples_in_flight_only_the_guilty_one_fails(guilty, others, max_restarts):
    policy, verdict, deaths = (
        policy_with_tasks(3, max_restarts=max_restarts, is_stream=False, tolerates_losses=True),
        None,
        0,
    )
    while verdict in (None, RestartVerdict.RETRY):
        beside = [] if policy.task(guilty.task).one_at_a_time else others[deaths]
        unit, verdict = policy.judge_failure([*beside, guilty])
        deaths += 1
    assert (unit, verdict) == (WorkUnit(guilty.task, guilty.position), RestartVerdict.FAIL_UNIT)
    assert max_restarts < deaths <= max_restarts + 2


@SEEDED
@given(positions=st.lists(st.integers(0, 10**6), min_size=4), max_restarts=st.integers(0, 3))
def test_a_replay_that_dies_somewhere_else_each_time_is_given_up(positions, max_restarts):
    policy = policy_with_tasks(2, max_restarts=max_restarts, is_stream=True, tolerates_losses=False)
    verdicts = [policy.judge_failure([ThreadState(0, position, 0)])[1] for position in positions[: max_restarts + 1]]
    assert verdicts == [*[RestartVerdict.RETRY] * max_restarts, RestartVerdict.FAIL_EPOCH]
