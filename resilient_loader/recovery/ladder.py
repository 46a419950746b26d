"""The ladder of recoveries: what follows from each finding, and how a new process takes over. No I/O.

The user's code is done again only from a state that is known, and as little of it as possible:

    rung 2   the sample, in place       The snapshot undoes the failed attempt. This waits the fault out.
    rung 3   the batch, in a new worker Nothing that the failure has left in memory can matter. It is checked.
    rung 4   the same, in a fresh interpreter, if every fork hangs or crashes
    rung 5   `on_error`, or the error

No walk sees all that a failed attempt may leave behind, so a retry in place counts only once a new worker has confirmed
it. Where there is no new worker to be had, it counts if nothing below has been found.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from resilient_loader.transport.effects import Effect, EffectKind
from resilient_loader.transport.trials import Mismatch, Trial, Way


class Step(enum.IntEnum):
    """From the least demanding to the most."""

    GO_ON = enum.auto()
    CONFIRM = enum.auto()  # A new worker fetches the batch again. If it cannot, this one's batch stands.
    RECONNECT = enum.auto()  # The connection is cut, and the dataset has to open another.
    NEW_WORKER = enum.auto()
    RAISE = enum.auto()


class Finding(enum.Enum):
    # After an attempt has failed, or a worker has died.
    ITEM_TAKEN = enum.auto()
    SHARED_QUESTION = enum.auto()
    SHARED_ANSWER = enum.auto()
    OWN_QUESTION = enum.auto()
    DEAD_CLIENT = enum.auto()
    SHARED_HANDLE = enum.auto()
    UNNAMED_FILE = enum.auto()
    READ_FAILED = enum.auto()
    CANNOT_UNDO = enum.auto()
    STREAM_ENDED = enum.auto()
    # After the second try.
    LEFTOVER_USED = enum.auto()
    WROTE_LESS = enum.auto()
    SKIPPED_NETWORK = enum.auto()
    SKIPPED_FOR_SHARED = enum.auto()
    KEEPS_CHANGING = enum.auto()
    OTHER_SAMPLE = enum.auto()
    COUNTS_ITS_FAILURES = enum.auto()
    NOTHING = enum.auto()


class Rule(NamedTuple):
    with_new_worker: Step
    in_place: Step  # without workers, and where no other can be had
    hazard: str = ""
    remedy: str = ""


_GO_ON, _CONFIRM, _RECONNECT, _NEW_WORKER, _RAISE = Step
_OWN_CLIENT = "Wrap it in resilient_loader.per_worker(lambda: ...), so that each retry and each worker gets a new one"
_LATE_ANSWER = "{} has not answered its last question, so the next sample would read that answer", _OWN_CLIENT
_VOUCH = "If a sample can safely be fetched again, pass verify=False"
_RENAME = f"Have the dataset write to a temporary name, and rename the file once it is complete. {_VOUCH}"
_USE_WORKERS = f"Use workers, or change it only after the step that can fail. {_VOUCH}"

LADDER: dict[Finding, Rule] = {
    Finding.ITEM_TAKEN: Rule(
        _RAISE,
        _RAISE,
        "{} is a queue or a pipe, and what was taken from it cannot be taken again",
        "Read by index from a source that can be read twice, or handle the failure inside the dataset",
    ),
    Finding.SHARED_QUESTION: Rule(_RAISE, _RAISE, *_LATE_ANSWER),
    Finding.SHARED_ANSWER: Rule(
        _RAISE, _RAISE, "{} has the rest of an answer, which the next sample would read", _OWN_CLIENT
    ),
    Finding.OWN_QUESTION: Rule(_NEW_WORKER, _RECONNECT, *_LATE_ANSWER),
    Finding.DEAD_CLIENT: Rule(_NEW_WORKER, _GO_ON, "{}"),
    Finding.SHARED_HANDLE: Rule(
        _NEW_WORKER, _RAISE, "its threads may have shared something that the dataset has just changed"
    ),
    # A retry in place could commit what the failed attempt has left in a transaction.
    Finding.UNNAMED_FILE: Rule(_NEW_WORKER, _GO_ON, "the failed attempt has written a file"),
    Finding.READ_FAILED: Rule(
        _NEW_WORKER,
        _RAISE,
        "a read has failed, after which {} may serve a buffer that it has not filled",
        f"Use workers, or open it with resilient_loader.per_worker(lambda: ...). {_VOUCH}",
    ),
    Finding.CANNOT_UNDO: Rule(_NEW_WORKER, _RAISE, "the failed attempt has changed {} for good", _USE_WORKERS),
    Finding.STREAM_ENDED: Rule(_NEW_WORKER, _GO_ON, "its stream has to be opened again"),
    Finding.LEFTOVER_USED: Rule(
        _RAISE,
        _RAISE,
        "{} was being written when the work failed, and the dataset would take the half-written file for whole",
        f"Delete it. {_RENAME}",
    ),
    Finding.WROTE_LESS: Rule(
        _RAISE,
        _RAISE,
        "the work was writing a file when it failed, and the second try wrote less, so it has used what was left",
        f"Delete that file. {_RENAME}",
    ),
    Finding.SKIPPED_NETWORK: Rule(
        _NEW_WORKER,
        _RAISE,
        "the failed attempt used the network and the retry did not, so it has used something that was half loaded",
        _USE_WORKERS,
    ),
    Finding.SKIPPED_FOR_SHARED: Rule(
        _RAISE,
        _RAISE,
        "the second try did less than the failed one, so it may have used shared memory that was half filled",
        f"Mark an entry as loaded only once it is. {_VOUCH}",
    ),
    Finding.KEEPS_CHANGING: Rule(
        _NEW_WORKER, _RAISE, "each attempt changes {}, which is too large or too far away to be put back", _USE_WORKERS
    ),
    Finding.OTHER_SAMPLE: Rule(
        _NEW_WORKER,
        _RAISE,
        "fetching the sample once more gives another, so each attempt may use up an item of {}",
        f"Read by index from a source that can be read twice, and seed every augmentation. {_VOUCH}",
    ),
    # It fails again after every undo, with nothing from outside to cause that. So would a new worker.
    Finding.COUNTS_ITS_FAILURES: Rule(_GO_ON, _GO_ON),
    Finding.NOTHING: Rule(_CONFIRM, _GO_ON),
}


def step_for(finding: Finding, *, can_replace: bool) -> Step:
    rule = LADDER[finding]
    return rule.with_new_worker if can_replace else rule.in_place


def hazard(finding: Finding, name: str = "") -> str:
    return LADDER[finding].hazard.format(name)


def explain(finding: Finding, name: str = "") -> str:
    """The hazard and its remedy, for an error."""
    return f"going on could give wrong data: {hazard(finding, name)}. {LADDER[finding].remedy}"


def obstacle_among(effects: Iterable[Effect], *, may_lose_items: bool) -> tuple[Finding, str] | None:
    """The first effect on a queue or a pipe that no second try can get past, with its name."""
    findings = {EffectKind.SHARED_QUESTION: Finding.SHARED_QUESTION}
    findings |= {} if may_lose_items else {EffectKind.ITEM_TAKEN: Finding.ITEM_TAKEN}
    return next(((findings[effect.kind], effect.name) for effect in effects if effect.kind in findings), None)


class TrialPlan:
    """The trials by which a new process finds its place. Each is made in a process of its own, until one passes.

    A way whose data differs is tried a second time, as a control: a field on which the two disagree is noise.
    """

    def __init__(self, ways: Sequence[Way], noise: Iterable[str] = (), *, is_resume: bool = False) -> None:
        self.trial, self._later = Trial(ways[0], frozenset(noise), can_replay=Way.REPLAY in ways), list(ways[1:])
        self._is_resume = is_resume

    def after(self, mismatch: Mismatch) -> Trial | None:
        """The next trial, or None if the data cannot be shown to be right."""
        control = self.trial.control
        if mismatch.is_unrepeatable:
            return None
        if mismatch.checksums is not None and (control is None or control.stage != mismatch.stage):
            self.trial = self.trial._replace(noise=mismatch.noise, control=mismatch)
        elif mismatch.is_stateless and (self._is_resume or mismatch.has_other_shared_memory):
            # The same indices give other data than they did, and no state of the dataset's is the cause.
            self.trial, self._later = Trial(Way.UNCHECKED, mismatch.noise, mismatch), []
        else:
            if mismatch.needs_replay or mismatch.counts_misses:
                self._later = [way for way in self._later if way not in (Way.VALUES, Way.NO_VALUES)]
            if not self._later:
                return None
            self.trial = Trial(self._later.pop(0), mismatch.noise)
        return self.trial


class Trust:
    """Counts how often two ways of fetching have agreed after one kind of error. A single disagreement is for good."""

    _AGREEMENTS = 2

    def __init__(self) -> None:
        self._counts: dict[int, float] = {}

    def add(self, signature: int | None, *, agreed: bool) -> None:
        if signature is not None:
            self._counts[signature] = self._counts.get(signature, 0) + (1 if agreed else float("-inf"))

    def __contains__(self, signature: int | None) -> bool:
        return signature is not None and self._counts.get(signature, 0) >= self._AGREEMENTS
