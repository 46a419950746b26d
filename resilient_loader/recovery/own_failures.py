"""Recognise a dataset that counts its own failures, which is how most people first try the loader.

    if index == 13 and self.failures < 2:
        self.failures += 1
        raise ConnectionResetError

After every undo it fails again, at the same sample and line, with nothing from outside to cause that. So the plain
retry is its faultless run.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from resilient_loader import random_state
from resilient_loader.random_state import GlobalRngState
from resilient_loader.recovery.effects.second_try import SecondTry
from resilient_loader.recovery.places import Change
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.recovery.values import RandomGenerator, Shared
from resilient_loader.retry.transient import is_file_system_fault, may_come_from_native_code

T = TypeVar("T")

_TRIED_UNDONE = 8  # changes


def may_count_failures(error: BaseException, tried: SecondTry, before: Snapshot, changes: list[Change]) -> bool:
    """Whether only the dataset's own state can have made a try fail, although that state had been put back."""
    if tried.has_used_network or tried.may_vary or may_come_from_native_code(error):
        return False
    if (is_file_system_fault(error) and tried.has_read) or any(type(it.place) is Shared for it in changes):
        return False
    return bool(changes or (before.rng and random_state.moved_since(before.rng)))


class PlainRetry:
    """Retries that go on from what the failures have left. `changes` are those of `failed`, which began at `before`."""

    def __init__(
        self, before: Snapshot, changes: list[Change], failed: SecondTry, is_retryable: Callable[[Exception], bool]
    ) -> None:
        self._before, self._paths, self._is_retryable = before, failed.paths, is_retryable
        self.draws_fail = all(type(change.place) is RandomGenerator for change in changes)
        self._kept: list[Change] = []
        self._rng = before.rng

    @property
    def is_needed(self) -> bool:
        """False if the fault has come from outside after all, and has passed."""
        return bool(self._kept) or self.draws_fail

    def prepare(self) -> None:
        """Call this before each. The generators are put back, unless nothing else has changed."""
        if not self.draws_fail:
            self._before.undo(change for change in self._before.changes() if type(change.place) is RandomGenerator)
            random_state.rewind(self._before.rng or random_state.save())
        self._kept, self._rng = self._before.changes(), random_state.save()

    def has_done_the_same(self, tried: SecondTry) -> bool:
        """False if it has gone round a file that the failure depends on."""
        return tried.paths >= self._paths

    def with_fewest_changes(self, work: Callable[[], T], result: T, *, leaves_an_iterator: bool) -> T:
        """Undo all that the work succeeds without: the fault may have come from outside, or after an edit.

        If the work `leaves_an_iterator`, which no snapshot has, its last run must be one that succeeds.
        """
        assert self._rng is not None
        if results := self._try_with([], self._before.rng or self._rng, work):
            self.draws_fail = False
            return results[0]
        for change in self._kept[:_TRIED_UNDONE] if len(self._kept) > 1 and not self.draws_fail else ():
            results = self._try_with([it for it in self._kept if it is not change], self._rng, work)
            result = results[0] if results else result
        if leaves_an_iterator and not results:
            self._before.go_to(self._kept, self._rng)
            return work()
        return result

    def _try_with(self, fewer: list[Change], rng: GlobalRngState, work: Callable[[], T]) -> list[T]:
        """The result, if there is one. Otherwise the dataset is put back as it was."""
        state, drawn = self._before.changes(), random_state.save()
        self._before.go_to(fewer, rng, sparing=state)
        try:
            result = work()
        except Exception as error:
            if not fewer and not self._is_retryable(error):  # That is no count of failures. The undo was partial.
                raise
            self._before.go_to(state, drawn)
            return []
        self._kept = fewer
        return [result]
