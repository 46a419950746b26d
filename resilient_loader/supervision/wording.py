"""The sentences that tell the user what happened to a worker. Nothing is decided here."""

from __future__ import annotations

import signal
from typing import Any, NamedTuple

from resilient_loader.errors import describe, name_index
from resilient_loader.fetch.batch import BatchRequest, list_indices
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.recovery.ladder import Finding, explain, hazard
from resilient_loader.supervision.process_handles import UNKNOWN_EXIT
from resilient_loader.supervision.restart_policy import START_UP, RestartPolicy, WorkUnit
from resilient_loader.supervision.stalls.condition import Condition
from resilient_loader.supervision.stalls.policy import StallVerdict
from resilient_loader.supervision.stalls.watchdog import Alarm
from resilient_loader.transport.batches import unpack
from resilient_loader.transport.status import COLLATE, IDLE

_SET_A_NUMBER = "If that is not healthy, give the call a timeout, or set watchdog_timeout to a number of seconds"
_FAILURES = {
    StallVerdict.FAIL_ABANDONED_LOCK: (
        "A worker that died earlier may have held one of the dataset's multiprocessing locks or queues"
    ),
    StallVerdict.FAIL_LATE_START: (
        "It replaces a worker that was lost, and seems to wait for something that the first workers have got past, "
        "such as a barrier among them. Find what ended that worker, and start the job again from a checkpoint"
    ),
}
_REASONS_TO_KEEP = {
    StallVerdict.KEEP_AWAITS_PROGRAM: "it waits for another program, and a new worker could lose what that hands over",
    StallVerdict.KEEP_MAY_HOLD_LOCK: "the dataset holds a multiprocessing lock or queue that it may have taken",
    StallVerdict.KEEP_UNREPEATABLE: "a new worker could repeat a write or a request, or need a long replay",
}


class Incident(NamedTuple):
    """Something that happened to a worker. Each method words one outcome of it."""

    summary: str  # such as "worker 1 was killed by SIGSEGV on index 17"
    sample: Any  # the index, if one sample was involved
    stack: str

    def with_stack(self, text: str | None = None) -> str:
        return (text or f"{self.summary}.") + (f" It was here:\n{self.stack}" if self.stack else "")

    def stalled(self, verdict: StallVerdict, obstacle: tuple[Finding, str] | None) -> str:
        if verdict is StallVerdict.KILL:
            return self.with_stack()
        return self.summary if verdict in _FAILURES else self._kept(verdict, obstacle)

    def slow(self, objection: str | None) -> str:
        return self.with_stack(f"{self.summary}. {objection or _SET_A_NUMBER}.")

    def tried(self) -> str:
        return self.with_stack(f"{self.summary}. It is stopped for a moment, to see whether a new worker does better.")

    def overtaken(self) -> str:
        return f"{self.summary}, and a new worker has got past that."

    def backed_off(self, attempt: int, limit: int, seconds: float) -> str:
        again = f"(attempt {attempt} of {limit}), trying again in {seconds:.2f} s"
        return f"{self.summary}, as after an I/O error under a mapped file {again}."

    def _kept(self, verdict: StallVerdict, obstacle: tuple[Finding, str] | None) -> str:
        reason = hazard(*obstacle) if obstacle and verdict is StallVerdict.KEEP_UNSAFE else _REASONS_TO_KEEP[verdict]
        return self.with_stack(f"{self.summary}. It is not replaced, because {reason}. {_SET_A_NUMBER}.")

    def cannot_be_ended(self) -> str:
        remedy = "If that is not healthy, give the call a timeout, or use workers, which can be replaced"
        return self.with_stack(f"{self.summary}, and without workers it can only wait. {remedy}.")

    def cannot_restart(self, obstacle: tuple[Finding, str]) -> str:
        return self.with_stack(f"DataLoader {self.summary}, and {explain(*obstacle)}.")

    def failed(self, verdict: StallVerdict) -> str:
        return self.with_stack(f"DataLoader {self.summary}. {_FAILURES[verdict]}.")

    def retried(self, restarts: int, max_restarts: int, *, show_stack: bool) -> str:
        count = f"{restarts} of {max_restarts}" if restarts else "to fetch one sample at a time"
        text = f"{self.summary}; replacing it ({count})."
        return self.with_stack(text) if show_stack else text

    def given_up(self) -> str:
        return f"{self.summary}; giving that up, and replacing the worker for the rest."

    def out_of_restarts(self, restarts: int, *, in_stream: bool, while_spawning: bool, objection: str | None) -> str:
        text = f"DataLoader {self.summary}, and {restarts} restart{'s' * (restarts != 1)} did not help."
        if objection:
            text += f" The dataset may use a library that cannot be forked. {objection}."
        if in_stream:
            text += " A stream cannot pass over a sample."
        if while_spawning:
            text += ' Under spawn and forkserver, a script needs an `if __name__ == "__main__":` guard.'
        return self.with_stack(text)


def locate(unit: WorkUnit, policy: RestartPolicy, config: FetchConfig) -> tuple[str, Any]:
    """Words for a unit of work, and its index if it is one sample."""
    task = policy.task(unit.task)
    if task is None:
        return "while starting" if unit == START_UP and policy.pending else "while idle", None
    if config.is_stream and unit.position < 0:
        return "in its stream", None
    if config.is_stream:
        return f"on {name_index(unit.position)} of its stream", unit.position
    item, spares = unpack(task.indices)
    request = BatchRequest(task.number, item, list_indices(item, config.batched), spares, dataset=policy.facts.outline)
    label = request.label(unit.position)
    doing = {COLLATE: "while collating", IDLE: "before delivering"}.get(unit.position, "on")
    return f"{doing} {label.name}", label.index


def over_memory_limit(worker: int, size: int) -> str:
    return f"worker {worker} has {size >> 20} MB of its own, past max_worker_memory; replacing it"


def memory_is_short(worker: int, size: int) -> str:
    return f"memory is nearly gone, so worker {worker}, which had grown by {size >> 20} MB, has been replaced"


# The functions below say what a worker did. Their words follow "worker 1" in an incident's summary.


def alarmed(alarm: Alarm, *, stopped: bool = False) -> str:
    seconds = f"{alarm.seconds:.3g} s"
    if alarm.condition is Condition.DEADLOCKED:
        return f"is deadlocked, and made no progress for {seconds}"
    if alarm.condition is Condition.WORKING and not alarm.stalled:
        return f"has been busy for {seconds}"
    return f"{'was stopped by a signal and ' if stopped else ''}made no progress for {seconds}"


def asked_to_leave(reason: str) -> str:
    return f"is being replaced, because {reason}. It had failed"


def could_not_start(error: BaseException) -> str:
    return f"could not start ({describe(error)})"


def could_not_be_read(error: BaseException) -> str:
    return f"could not be heard ({describe(error)})"


def exited(code: int | None, size: int, *, is_out_of_memory: bool) -> str:
    if code is None or code == UNKNOWN_EXIT:
        return "died"
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    if name != "SIGKILL" or not is_out_of_memory:
        return f"was killed by {name}"
    return "was killed by SIGKILL, when the kernel was out of memory" + (
        f" (last known size {size >> 20} MB)" if size else ""
    )
