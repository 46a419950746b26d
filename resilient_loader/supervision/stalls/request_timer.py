"""Decide, under "auto", when to end an HTTP request that gets no answer. No I/O, and no clock.

A request is ended by shutting its socket down, and the sample is then retried as after any lost connection. That
happens once, when the sample has waited for the limit, or for twice that if a retry would repeat a side effect. At four
times the limit the sample is given up, and each further request is ended as soon as it falls silent. A
dataset that goes on asking even so has stalled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from resilient_loader.supervision.stalls.condition import Condition
from resilient_loader.supervision.stalls.watchdog import LONGEST_TICK, Alarm
from resilient_loader.transport.status import Awaited, RequestOrder, ThreadState

# As shares of the watchdog's limit. Shorter silences are ordinary latency, and a sample may have any number of them.
_COUNTED_SILENCE, _ENDED_SILENCE, _LAST_SILENCE = 1 / 6, 1 / 2, 1 / 30
_PATIENCE = {Awaited.RESPONSE: 1, Awaited.RESPONSE_AFTER_SIDE_EFFECT: 2}
_GIVE_UP, _STALLED = 4, 5


class Timeout(NamedTuple):
    alarm: Alarm
    is_news: bool  # If not, the sample has been given up already.


@dataclass
class _Sample:
    first_beats: int  # A retry moves these on.
    waited: float = 0.0
    ordered: RequestOrder = RequestOrder.NONE
    has_stalled: bool = False


class RequestTimer:
    """Watches the threads of one process, through the retries of their samples."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._silences: dict[int, tuple[ThreadState, float]] = {}  # by row
        self._samples: dict[tuple[int, int], _Sample] = {}

    def tick(
        self, elapsed: float, thread_states: Sequence[ThreadState], awaited: Callable[[int], Awaited]
    ) -> Timeout | None:
        for row, thread_state in enumerate(thread_states):
            silent, (earlier, seconds) = awaited(row).is_response, self._silences.get(row, (thread_state, 0.0))
            if silent and earlier == thread_state:
                self._silences[row] = thread_state, seconds + min(elapsed, LONGEST_TICK)
            else:
                self._end_silence(row)
        if self._samples:
            tasks = {thread_state.task for thread_state in thread_states}
            self._samples = {key: sample for key, sample in self._samples.items() if key[0] in tasks}
        return next(filter(None, (self._judge(row, awaited(row)) for row in list(self._silences))), None)

    def _sample(self, thread_state: ThreadState) -> _Sample:
        return self._samples.setdefault((thread_state.task, thread_state.position), _Sample(thread_state.beats))

    def _end_silence(self, row: int) -> None:
        if row in self._silences:
            thread_state, seconds = self._silences.pop(row)
            sample = self._sample(thread_state)
            if sample.ordered is RequestOrder.GIVE_UP or seconds >= _COUNTED_SILENCE * self._limit:
                sample.waited += seconds

    def _judge(self, row: int, awaited: Awaited) -> Timeout | None:
        thread_state, seconds = self._silences[row]
        sample = self._sample(thread_state)
        silence, waited = seconds / self._limit, (sample.waited + seconds) / self._limit
        has_failed = sample.ordered is not RequestOrder.NONE or thread_state.beats != sample.first_beats
        alarm = Alarm(row, thread_state, waited * self._limit, True, Condition.AWAITS_RESPONSE)
        if waited >= _STALLED and has_failed and not sample.has_stalled:
            sample.has_stalled = True
            return Timeout(alarm, True)
        if has_failed and waited >= _GIVE_UP and silence >= _LAST_SILENCE:
            order = RequestOrder.GIVE_UP
        elif (
            sample.ordered is RequestOrder.NONE
            and silence >= _ENDED_SILENCE
            and waited >= _PATIENCE.get(awaited, _GIVE_UP)
        ):
            order = RequestOrder.END_REQUEST
        else:
            return None
        is_news, sample.ordered = sample.ordered is not order, order
        self._end_silence(row)
        return Timeout(alarm._replace(order=order), is_news)
