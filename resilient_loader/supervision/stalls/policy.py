"""Decide what becomes of a worker that the watchdog has raised an alarm for. No I/O, and no clock."""

from __future__ import annotations

import enum
import os
from collections.abc import Sequence

from resilient_loader.recovery.ladder import Finding
from resilient_loader.supervision.restart_policy import PoolFacts, RestartPolicy
from resilient_loader.supervision.stalls.condition import Condition
from resilient_loader.supervision.stalls.watchdog import Alarm
from resilient_loader.transport.effects import Effect, EffectKind
from resilient_loader.transport.status import BOOT, IDLE


class StallVerdict(enum.Enum):
    WAIT = enum.auto()  # It is only slow so far.
    KILL = enum.auto()
    KEEP_AWAITS_PROGRAM = enum.auto()  # A replacement could lose what that program is about to hand over.
    KEEP_MAY_HOLD_LOCK = enum.auto()  # Killing it could leave a lock taken that other processes need.
    KEEP_UNSAFE = enum.auto()  # Its work has had an effect that a replacement could not repeat.
    KEEP_UNREPEATABLE = enum.auto()  # A replacement might not find the same samples in the stream.
    FAIL_ABANDONED_LOCK = enum.auto()  # It probably waits for a lock that a dead worker will never release.
    FAIL_LATE_START = enum.auto()  # It is a replacement, and waits for something that only the first workers get.


FAILURES = (StallVerdict.FAIL_ABANDONED_LOCK, StallVerdict.FAIL_LATE_START)


def judge_alarm(
    alarm: Alarm, policy: RestartPolicy, obstacle: tuple[Finding, str] | None, *, auto: bool, is_starting: bool
) -> StallVerdict:
    """A number for `watchdog_timeout` is the user's leave to kill. Under "auto", healthy work must come to no harm.

    Args:
        obstacle: An effect of the work that a replacement could not get past.
        is_starting: The worker is a replacement, and has yet to finish its first sample.
    """
    condition, facts = alarm.condition, policy.facts
    if not auto or alarm.overtaken or condition is Condition.DEADLOCKED or alarm.thread_state.position in (IDLE, BOOT):
        return StallVerdict.KILL if alarm.stalled else StallVerdict.WAIT
    if condition is Condition.WORKING:
        return StallVerdict.WAIT
    if condition not in (Condition.STOPPED, Condition.BLOCKED):
        if facts.shares_locks and facts.lost_a_worker:
            return StallVerdict.FAIL_ABANDONED_LOCK
        is_late = facts.start_seconds is not None and alarm.seconds > 2 * facts.start_seconds
        if is_starting and is_late and not policy.stalls_at(alarm.thread_state):
            return StallVerdict.FAIL_LATE_START
    if obstacle is not None and condition is not Condition.STOPPED:  # Killing a stopped one ends in an error.
        return StallVerdict.KEEP_UNSAFE
    if facts.shares_locks and condition is not Condition.BLOCKED:
        return StallVerdict.KEEP_MAY_HOLD_LOCK
    if condition is Condition.AWAITS_PROGRAM:
        return StallVerdict.KEEP_AWAITS_PROGRAM
    if condition is Condition.IDLE and not policy.is_repeatable:  # It may be looking out for new files.
        return StallVerdict.KEEP_UNREPEATABLE
    return StallVerdict.KILL if alarm.stalled else StallVerdict.WAIT


def allows_backup(facts: PoolFacts, effects: Sequence[Effect], *, is_polling: bool) -> bool:
    """A backup is killed wherever it is. It must not meet anything that the worker has half done, or take an item."""
    return not (facts.shares_locks or is_polling or any(map(_is_half_done, effects)))


def _is_half_done(effect: Effect) -> bool:
    """An empty file is a marker, or has nothing in it to be misread."""
    if effect.kind is EffectKind.OPEN_FILE:
        return bool(os.path.isfile(effect.name) and os.path.getsize(effect.name))
    return effect.kind in (
        EffectKind.BROKEN_FILE,
        EffectKind.SHARED_QUESTION,
        EffectKind.SHARED_ANSWER,
        EffectKind.ITEM_TAKEN,
    )
