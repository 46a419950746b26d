"""Whether work that has failed may be done again, given what it has touched. No I/O."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from resilient_loader.transport.effects import Effect, EffectKind


class Recovery(enum.Enum):
    RETRY = enum.auto()  # Do the work again in the same process.
    SKIP = enum.auto()  # Go on without it in the same process, as `on_error` asks.
    RESTART = enum.auto()  # Do it again in a new worker. A stalled worker is killed only if this is possible.


class Safety(enum.IntEnum):
    """From the least demanding to the most."""

    SAFE = enum.auto()
    CHECK_AFTERWARDS = enum.auto()  # Go ahead, and deliver the result only if the leftovers are shown to be harmless.
    NEEDS_NEW_CONNECTION = enum.auto()
    UNSAFE = enum.auto()


_SAFE, _CHECK, _NEW_CONNECTION, _UNSAFE = Safety

_RULES = {  # for RETRY, SKIP and RESTART
    EffectKind.UNFINISHED_FILE: (_CHECK, _CHECK, _CHECK),
    EffectKind.OWN_QUESTION: (_NEW_CONNECTION, _NEW_CONNECTION, _SAFE),
    EffectKind.SHARED_QUESTION: (_UNSAFE, _UNSAFE, _UNSAFE),
    EffectKind.SHARED_ANSWER: (_CHECK, _CHECK, _CHECK),
    EffectKind.ITEM_TAKEN: (_UNSAFE, _SAFE, _UNSAFE),
    EffectKind.STATE_CHANGED: (_UNSAFE, _SAFE, _CHECK),
    EffectKind.OPENED_FILE: (_SAFE, _SAFE, _SAFE),
}

_OWN_CLIENT = "Wrap it in resilient_loader.per_worker(lambda: ...), so that each retry and each worker gets a new one"
_LATE_ANSWER = "{name} has not answered its last question, so the next sample would read that answer", _OWN_CLIENT
_EXPLANATIONS = {
    EffectKind.UNFINISHED_FILE: (
        "{name} was being written when the work failed, and the dataset would take the half-written file for whole",
        "Delete it. Have the dataset write to a temporary name, and rename the file once it is complete",
    ),
    EffectKind.OWN_QUESTION: _LATE_ANSWER,
    EffectKind.SHARED_QUESTION: _LATE_ANSWER,
    EffectKind.SHARED_ANSWER: ("{name} has the rest of an answer, which the next sample would read", _OWN_CLIENT),
    EffectKind.ITEM_TAKEN: (
        "{name} is a queue or a pipe, and what was taken from it cannot be taken again",
        "Read by index from a source that can be read twice, or handle the failure inside the dataset",
    ),
    EffectKind.STATE_CHANGED: (
        "the failed attempt had changed {name}, on which the sample depends, so an item is lost or counted twice",
        "Change it only after the step that can fail, read by index, or handle the failure inside the dataset",
    ),
}


class Judgement(NamedTuple):
    safety: Safety
    effects: list[Effect]  # those that call for it


def judge(recovery: Recovery, effects: Iterable[Effect], *, may_lose_items: bool = False) -> Judgement:
    """What the most demanding of the effects calls for."""
    column = list(Recovery).index(recovery)
    counted = (effect for effect in effects if not (may_lose_items and effect.kind is EffectKind.ITEM_TAKEN))
    rated = [(_RULES[effect.kind][column], effect) for effect in counted]
    worst = max((safety for safety, _ in rated), default=Safety.SAFE)
    return Judgement(worst, [effect for safety, effect in rated if safety is worst and safety is not Safety.SAFE])


def hazard(effect: Effect) -> str:
    return _EXPLANATIONS[effect.kind][0].format(name=effect.name)


def explain(effect: Effect) -> str:
    """The hazard and its remedy, for an error."""
    return f"going on could give wrong data: {hazard(effect)}. {_EXPLANATIONS[effect.kind][1]}"
