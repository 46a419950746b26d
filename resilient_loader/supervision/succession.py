"""What a slot's next worker must do to take over: its trial, and the files that it has to judge. No I/O."""

from __future__ import annotations

from resilient_loader.fetch.config import FetchConfig
from resilient_loader.recovery import check
from resilient_loader.recovery.ladder import TrialPlan
from resilient_loader.transport.effects import Effect, Writes
from resilient_loader.transport.messages import Task, TaskResult, WorkerInit
from resilient_loader.transport.trials import Mismatch, Way
from resilient_loader.transport.worker_state import WorkerState

_REPLAY_SECONDS, _REPLAY_TASKS = 60.0, 50_000  # at most


class Succession:
    """It hears of each result, and of each worker's end. A plan lasts until the next result."""

    def __init__(self, config: FetchConfig, state: WorkerState) -> None:
        self._config, self._is_resume = config, state != WorkerState()
        # All the tasks so far, while fetching them again would be quick. A resumed job does not have the first ones.
        self._share: list[Task] | None = None if self._is_resume or config.is_stream else []
        self._share_seconds = self._epoch_seconds = 0.0
        self._epoch = self._epoch_batches = 0
        self._plan: TrialPlan | None = None
        self._writes: list[Writes] = []
        self._is_interrupted = self._doubts_values = False

    def add_result(self, task: Task, result: TaskResult) -> None:
        self._plan, self._is_resume, self._is_interrupted = None, False, False
        self._doubts_values = False
        if self._writes:
            self._writes = [left for left in self._writes if left.task > task.number]
        if task.epoch != self._epoch:
            self._epoch, self._epoch_batches, self._epoch_seconds = task.epoch, 0, 0.0
        self._epoch_batches += 1
        self._epoch_seconds += result.seconds
        if self._share is not None:
            self._share.append(task)
            self._share_seconds += result.seconds
            if self._share_seconds > _REPLAY_SECONDS or len(self._share) > _REPLAY_TASKS:
                self._share = None

    def can_be_tried(self, state: WorkerState) -> bool:
        """Whether a new worker would soon be in a healthy one's place, and lose nothing on the way."""
        if not self._config.options.max_restarts or self._config.for_comparison or state.state_dict_error:
            return False
        if not self._config.is_stream:
            return True
        replayed = state.progress.batches if state.progress and state.latest is None else 0
        seconds = self._epoch_seconds * replayed / max(self._epoch_batches, 1)  # A resumed job has timed only some.
        return self._config.options.stream_recovery == "exact" and seconds < _REPLAY_SECONDS

    def add_end(self, writes: list[Writes], *, has_fetched: bool) -> None:
        """A worker has gone. `has_fetched` says whether it had got past its start-up."""
        self._writes += writes
        self._is_interrupted |= has_fetched

    def doubt_values(self) -> None:
        """What is carried may be the cause of the failures, as a flag on a dead client or a count of calls is."""
        self._plan, self._doubts_values = None, True

    def add_mismatch(self, mismatch: Mismatch, state: WorkerState, task: int) -> bool:
        """Returns whether there is another trial to make."""
        if mismatch.has_judged_files:
            self._writes = [left for left in self._writes if left.task > task]
        return self._plan_from(state).after(mismatch) is not None

    def unjudged_files(self) -> list[Effect]:
        return [effect for left in self._writes for effect in left.files]

    def brief(self, init: WorkerInit, pending: list[Task]) -> WorkerInit:
        """A sample that has been given up gets no second try, by which to judge how much it wrote."""
        if init.state == WorkerState() and not self._is_interrupted:
            return init
        given_up = {(task.number, position) for task in pending for position, _ in task.failed}
        writes = tuple(it.by_name_alone() if (it.task, it.position) in given_up else it for it in self._writes)
        trial = self._plan_from(init.state).trial
        share = tuple(self._share or ()) if trial.way is Way.REPLAY else ()
        return init._replace(trial=trial, share=share, is_interrupted=self._is_interrupted, writes=writes)

    def _plan_from(self, state: WorkerState) -> TrialPlan:
        if self._plan is None:
            options = self._config.options
            if self._config.is_stream:
                ways = check.ways_for_stream(state, options)
            else:
                ways = check.ways_for_batches(state, options, can_replay=self._share is not None)
                if self._doubts_values and state.carried.values and Way.UNCHECKED not in ways:
                    ways.insert(0, Way.NO_VALUES)
            self._plan = TrialPlan(ways, state.noise, is_resume=self._is_resume)
        return self._plan
