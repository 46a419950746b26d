"""The one check: work is done again from a known state, and its data is compared with what was delivered."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from resilient_loader.checksum import Checksums, differences
from resilient_loader.errors import ReplayError, WorkerError, describe
from resilient_loader.options import Options
from resilient_loader.recovery.change_kinds import How, uncarried
from resilient_loader.recovery.in_place import Surroundings
from resilient_loader.recovery.ladder import TrialPlan
from resilient_loader.recovery.out_of_reach import OutOfReach
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.recovery.values import OtherIterator
from resilient_loader.transport.exceptions import unpack_error
from resilient_loader.transport.trials import Mismatch, Trial, Way
from resilient_loader.transport.worker_state import WorkerState

LOOK_BACK = 4000  # samples of a stream, since a source that is seldom drawn from may hide a buffer

_INEXACT = 'If samples may be lost or repeated, pass stream_recovery="approximate", or "restart" for an endless stream'
_NAMED = 4  # attributes in a message


class Mismatched(BaseException):
    """Ends a trial. It is not an Exception, so that no handler keeps it back."""

    def __init__(self, mismatch: Mismatch) -> None:
        self.mismatch = mismatch


def compare(trial: Trial, expected: Checksums | None, found: Mismatch, is_repeatable: Callable[[], bool]) -> Trial:
    """Returns `trial` with the noise that has been found, or raises `Mismatched`.

    Args:
        expected: None if nothing has been delivered yet. Then two trials must agree.
        found: What the trial has given.
        is_repeatable: Whether it has used only what can be read twice. If not, noise may be an item from a queue.
    """
    assert found.checksums is not None
    control = trial.control.checksums if trial.control and trial.control.stage == found.stage else None
    if (expected := control if expected is None else expected) is None:
        raise Mismatched(found._replace(noise=trial.noise))
    noise, differing = trial.noise, differences(expected, found.checksums)
    if not differing <= noise and control is not None and (unsteady := differences(control, found.checksums) - noise):
        if not is_repeatable():
            raise Mismatched(found._replace(is_unrepeatable=True))
        noise |= unsteady
    if not differing <= noise:
        raise Mismatched(found._replace(noise=noise))
    return trial._replace(noise=noise)


@contextlib.contextmanager
def watch_control(
    trial: Trial, around: Surroundings, *, is_thrown_away: bool, always: bool = False
) -> Iterator[Callable[[], bool]]:
    """Around the work of a trial. It gives the `is_repeatable` that `compare` needs for a control, or `always`.

    Unless the process of the trial before `is_thrown_away`, all that it has changed must have been undone too.
    """
    if trial.control is None and not always:
        yield lambda: False
        return
    holdings = around.holdings
    rest = None if is_thrown_away else OutOfReach(holdings.walk(), Snapshot(holdings.all_places()))
    shared, places = holdings.shared_checksum(), holdings.view.places.all

    def is_repeatable() -> bool:
        is_undone = rest is None or not (
            rest.opaque or rest.changed() or any(type(it) is OtherIterator for it in places)
        )
        return tried.is_repeatable and is_undone and not holdings.view.shares and shared == holdings.shared_checksum()

    with around.effects.watch(all_threads=True) as tried:
        yield is_repeatable


def in_this_process(plan: TrialPlan, attempt: Callable[[Trial], Any], undo: Callable[[], Any]) -> Mismatch | None:
    """Make the trials where no process can be thrown away. Returns the last mismatch, if none passes."""
    while True:
        try:
            attempt(plan.trial)
            return None
        except Mismatched as ended:
            undo()
            if plan.after(ended.mismatch) is None:
                return ended.mismatch


def ways_for_batches(state: WorkerState, options: Options, *, can_replay: bool = False) -> list[Way]:
    """A number may stand for data that was not carried, so all values come first only where there is no such data."""
    if not (options.verify and state.last and state.last.checksums):
        return [Way.UNCHECKED]
    carried, replay = state.carried, [Way.REPLAY] * can_replay
    has_repeated = any(how & (How.REPEATEDLY | How.USED_UP) for how in carried.changed.values())
    is_all_carried = carried.is_whole and not uncarried(carried, How.REPEATEDLY)
    if is_all_carried or (state.last.first_changed and not has_repeated):
        return [Way.VALUES, Way.COUNTERS, *replay]
    return [Way.COUNTERS, *replay, Way.VALUES]


def ways_for_stream(state: WorkerState, options: Options) -> list[Way]:
    if options.stream_recovery != "exact" or not options.verify:
        return [Way.UNCHECKED]
    start, latest = state.epoch_start, state.latest
    if start is None or start.point.saved is None:
        fewer = [Way.FEWER_VALUES] if start and uncarried(start.point.carried, How.REPEATEDLY, How.ALTERED) else []
        return [Way.SAVED, Way.START, *fewer] if state.previous else [Way.START, *fewer]
    from_start = [Way.START] if start.samples else [Way.START, Way.OTHER_START]
    if latest is None or state.previous is None:
        return from_start
    return [Way.SAVED, *from_start] if latest.samples > LOOK_BACK else [*from_start, Way.SAVED]


def refusal(
    state: WorkerState, mismatch: Mismatch, *, is_stream: bool, cause: BaseException | None = None
) -> Exception:
    """The error for a process that has not found its place."""
    raised = unpack_error(mismatch.error) if mismatch.error else None
    error: Exception
    if is_stream:
        after = f" after {describe(cause)}" if cause else ""
        remedy = stream_remedy(has_state=bool(state.latest or (state.epoch_start and state.epoch_start.point.saved)))
        kept = ", ".join(uncarried(state.carried, How.REPEATEDLY, How.ALTERED)[:_NAMED])
        earlier = f", and not from what earlier epochs have left in {kept}" if kept else ""
        error = ReplayError(
            f"the stream cannot go on where it was{after}, because it did not give the same samples again. "
            f"Make its order and content follow from the seed{earlier}. {remedy}"
        )
    else:
        error = WorkerError(
            "a new worker or a resumed job would give other samples than the job has so far, because "
            f"{_reason(state, mismatch, raised)}. If a sample can safely be fetched again, pass verify=False"
        )
    error.__cause__ = cause or raised
    return error


def stream_remedy(*, has_state: bool) -> str:
    state = "Have its saved state cover its buffers too" if has_state else "Give it state_dict() and load_state_dict()"
    return f"{state}. {_INEXACT}"


def _reason(state: WorkerState, mismatch: Mismatch, raised: BaseException | None) -> str:
    if mismatch.is_unrepeatable:
        return (
            "the dataset gives other data each time, and may take items from a queue. "
            "Read by index from a source that can be read twice, and seed every augmentation"
        )
    if raised is not None:
        return f"fetching the last batch again raised {describe(raised)}"
    changed = uncarried(state.carried, How.REPEATEDLY, How.ALTERED) or list(state.carried.changed)
    what = ", ".join(changed[:_NAMED]) or "something that the loader cannot see"
    return f"fetching changes {what}, which cannot be carried over. Give the dataset state_dict() and load_state_dict()"
