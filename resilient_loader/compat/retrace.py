"""Follow a retry through the user's code, and tell when it passes the place where an earlier attempt failed.

What the retry has changed by then, the failed attempt had changed too. So nothing has to be noted before a sample.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
IsFollowed = Callable[[FrameType], bool]

_MAX_STEPS = 200_000  # instructions, which take about 0.1 s to follow
_MAX_PASSES = 32
_TAKES = frozenset({"next", "__next__", "send", "islice", "readline"})
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
_BEFORE_HANDLER = ("PUSH_EXC_INFO", "POP_BLOCK")  # The second is Python 3.10's.


class _Call(NamedTuple):
    code: CodeType
    offset: int
    values: dict[str, int | str]  # of its local variables, which tell one turn of a loop from another


class FailurePoint:
    """Where an error struck.

    `handled` has the names that `except` and `finally` blocks used on its way up, and `appended_later` those of the
    lists that the functions would have gone on to append to, as to a pool.
    """

    def __init__(self, error: BaseException | None, is_followed: IsFollowed) -> None:
        links = [link for link in _links_to_origin(error) if is_followed(link.tb_frame)]
        self.calls = [_Call(it.tb_frame.f_code, _offset_of(it), _plain_locals(it.tb_frame)) for it in links]
        self.handled = {name for link in links for name in _names_in_handler(link)}
        self.appended_later = {name for link in links for name in _appended_after(link)}


@dataclass
class _Visit:
    """A frame of the retry that stands for `calls[depth]`."""

    frame: FrameType
    depth: int
    offset: int = -1
    has_passed_below: bool = False


class Passage:
    """Calls `on_pass` each time that the retry passes a point, until it does so with the failed attempt's variables."""

    def __init__(self, point: FailurePoint, on_pass: Callable[[], None]) -> None:
        self._calls, self._on_pass = point.calls, on_pass
        self._visits: list[_Visit] = []
        self._passes = 0
        self.has_passed = self.is_certain = False

    def see(self, frame: FrameType, event: str) -> None:
        top = self._visits[-1] if self._visits else None
        if event == "call":
            depth = len(self._visits)
            is_on_the_way = top is None or top.offset == self._calls[top.depth].offset
            if is_on_the_way and depth < len(self._calls) and frame.f_code is self._calls[depth].code:
                self._visits.append(_Visit(frame, depth))
        elif top is not None and top.frame is frame and not self.is_certain:
            offset = sys.maxsize if event == "return" else frame.f_lasti
            if top.offset <= self._calls[top.depth].offset < offset:
                self._pass(top)
            top.offset = offset
            if event == "return":
                self._visits.pop()

    def _pass(self, top: _Visit) -> None:
        if not top.has_passed_below:
            self._passes += 1
            self.is_certain = all(
                self._calls[visit.depth].values.items() <= _plain_locals(visit.frame).items() for visit in self._visits
            )
            self.has_passed = self.is_certain or self._passes <= _MAX_PASSES
            if self.has_passed:
                self._on_pass()
        for visit in self._visits:
            visit.has_passed_below = visit is not top


def follow(
    work: Callable[[], T], passages: list[Passage], is_followed: IsFollowed, on_take: Callable[[FrameType, str], None]
) -> T:
    """Trace `work`. `on_take` gets each name that is loaded on a line that may advance an iterator.

    Another tracer is taken off and put back in this one frame, because coverage's must see a return for each call.
    """
    steps = itertools.count()

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        if not is_followed(frame):
            return None
        takes = _loads_beside_takes(frame.f_code)

        def on_step(frame: FrameType, event: str, _: Any) -> Any:
            if next(steps) > _MAX_STEPS:
                sys.settrace(None)
                for passage in passages:
                    passage.has_passed = passage.is_certain
            elif event != "exception":
                for passage in passages:
                    passage.see(frame, event)
                for name in takes.get(frame.f_lasti, ()):
                    on_take(frame, name)
            return on_step

        frame.f_trace = on_step  # Python 3.13 needs it before the flags.
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return on_step(frame, event, None)

    outer = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports instructions only if a frame has asked beforehand.
    sys.settrace(on_call)
    try:
        return work()
    finally:
        sys.settrace(outer)


def _links_to_origin(error: BaseException | None) -> list[TracebackType]:
    """After `raise ... from`, the traceback goes on with that of the error which was being handled."""
    links: list[TracebackType] = []
    while error is not None and (link := error.__traceback__) is not None:
        frames = [it.tb_frame for it in links]
        if links and (link.tb_frame not in frames or link in links):
            break
        del links[frames.index(link.tb_frame) if links else 0 :]
        while link is not None:
            links.append(link)
            link = link.tb_next
        error = error.__context__ if error.__suppress_context__ else None
    return links


def _offset_of(link: TracebackType) -> int:
    """Python 3.11 may report an instruction's cache, or the `PRECALL` before a call."""
    steps = _instructions(link.tb_frame.f_code)
    at = max(sum(step.offset <= link.tb_lasti for step in steps) - 1, 0)
    return steps[at + (steps[at].opname == "PRECALL")].offset


def _plain_locals(frame: FrameType) -> dict[str, int | str]:
    return {name: value for name, value in frame.f_locals.items() if type(value) is int or type(value) is str}


def _names_in_handler(link: TracebackType) -> Iterator[str]:
    frame = link.tb_frame
    run = [step for step in _instructions(frame.f_code) if link.tb_lasti < step.offset <= frame.f_lasti]
    for step in itertools.takewhile(lambda step: step.opname not in _BEFORE_HANDLER, reversed(run)):
        yield from _loaded(step)


def _appended_after(link: TracebackType) -> Iterator[str]:
    rest = (step for step in _instructions(link.tb_frame.f_code) if step.offset > link.tb_lasti)
    for step, after in itertools.pairwise(rest):
        if _loaded(after) in (["append"], ["appendleft"]):
            yield from _loaded(step)


@functools.lru_cache(maxsize=256)
def _loads_beside_takes(code: CodeType) -> dict[int, list[str]]:
    line_at = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    takes = (step for step in _instructions(code) if step.opname == "GET_ITER" or _TAKES.intersection(_loaded(step)))
    lines = {line_at.get(step.offset) for step in takes}
    return {step.offset: _loaded(step) for step in _instructions(code) if line_at.get(step.offset) in lines}


def _loaded(step: dis.Instruction) -> list[str]:
    """Since Python 3.13, one instruction may name two local variables."""
    if not step.opname.startswith(_LOADS):
        return []
    return list(step.argval) if type(step.argval) is tuple else [step.argval]


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))
