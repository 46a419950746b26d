"""Decide what becomes of a worker that the watchdog has raised an alarm for. No I/O, and no clock."""

from __future__ import annotations

import enum
from collections.abc import Callable

from resilient_loader.recovery.ladder import Finding
from resilient_loader.supervision.restart_policy import RestartPolicy
from resilient_loader.supervision.stalls.condition import Condition
from resilient_loader.supervision.stalls.watchdog import Alarm
from resilient_loader.transport.status import BOOT, IDLE


class StallVerdict(enum.Enum):
    WAIT = enum.auto()  # It is only slow so far.
    KILL = enum.auto()
    TRY_ANOTHER = enum.auto()  # It is stopped meanwhile, and goes on if the new one does no better.
    KEEP_AWAITS_PROGRAM = enum.auto()  # A replacement could lose what that program is about to hand over.
    KEEP_MAY_HOLD_LOCK = enum.auto()  # Killing it could leave a lock taken that other processes need.
    KEEP_UNSAFE = enum.auto()  # Its work has had an effect that a replacement could not repeat.
    KEEP_UNREPEATABLE = enum.auto()  # Trying a new worker could repeat an effect, or would take long.
    FAIL_ABANDONED_LOCK = enum.auto()  # It probably waits for a lock that a dead worker will never release.
    FAIL_LATE_START = enum.auto()  # It is a replacement, and waits for something that only the first workers get.


FAILURES = (StallVerdict.FAIL_ABANDONED_LOCK, StallVerdict.FAIL_LATE_START)


def judge_alarm(
    alarm: Alarm,
    policy: RestartPolicy,
    obstacle: tuple[Finding, str] | None,
    limit: float | None,
    *,
    is_starting: bool,
    can_be_tried: Callable[[], bool],
) -> StallVerdict:
    """A number for `watchdog_timeout` is the user's leave to kill. Under "auto", healthy work must come to no harm.

    Args:
        obstacle: An effect of the work that a replacement could not get past.
        limit: That of "auto", in seconds. None if the user has given a number.
        is_starting: The worker is a replacement, and has yet to finish its first sample.
        can_be_tried: Whether a new worker can do the same work, and leave no trace if it does no better.
    """
    condition, facts = alarm.condition, policy.facts
    if limit is None or condition is Condition.DEADLOCKED or alarm.thread_state.position in (IDLE, BOOT):
        return StallVerdict.KILL if alarm.stalled else StallVerdict.WAIT
    if condition in (Condition.AWAITS_PROGRAM, Condition.IDLE, Condition.ALONE) and alarm.seconds >= limit:
        if facts.shares_locks and facts.lost_a_worker:
            return StallVerdict.FAIL_ABANDONED_LOCK
        is_late = facts.start_seconds is not None and alarm.seconds > 2 * facts.start_seconds
        if is_starting and is_late and facts.lost_a_worker and not policy.stalls_at(alarm.thread_state):
            return StallVerdict.FAIL_LATE_START
    if obstacle is not None and condition is not Condition.STOPPED:  # Killing a stopped one ends in an error.
        verdict = StallVerdict.KEEP_UNSAFE
    elif facts.shares_locks:
        verdict = StallVerdict.KEEP_MAY_HOLD_LOCK
    elif condition is Condition.AWAITS_PROGRAM:
        verdict = StallVerdict.KEEP_AWAITS_PROGRAM
    elif alarm.stalled or condition is Condition.STOPPED:
        return StallVerdict.KILL if alarm.stalled else StallVerdict.WAIT
    elif not can_be_tried():
        verdict = StallVerdict.KEEP_UNREPEATABLE
    else:  # Each trial in vain doubles the wait for the next, so a job whose samples are all slow pays for a few.
        is_due = not facts.failed_trials or alarm.seconds >= limit * 2**facts.failed_trials
        return StallVerdict.TRY_ANOTHER if is_due else StallVerdict.WAIT
    return StallVerdict.WAIT if condition is Condition.WORKING or alarm.seconds < limit else verdict
