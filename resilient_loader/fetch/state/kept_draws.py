"""Find the variables that say "this has been drawn", in code that keeps a draw for later samples.

    if self.order is None:
        self.order = self.rng.permutation(len(self))

Putting the generator back is then not enough. A retry would skip the block, and take its numbers for the next draw. A
new worker would run it with a generator that has moved on.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator, Sequence
from types import CodeType

from resilient_loader.compat import bytecode

_DRAW = re.compile(
    r"rand(n|int|perm|range|bytes)?(_like)?|random_sample|getrandbits|integers|choices?|shuffle|permut(ation|ed)|spawn"
    r"|(uniform|normal|bernoulli)_?|standard_normal|gauss|multinomial"
)
_CHANGES = re.compile(r"shuffle|append|extend|insert|add|update|remove|pop\w*|next|read\w*|[a-z]\w*_")
_SEEDING = frozenset({"Generator", "Random", "RandomState", "default_rng", "manual_seed", "seed"})


class KeptDraw(enum.Enum):
    NONE = enum.auto()
    REPEATABLE = enum.auto()  # With the variable and the generators put back, the block gives the same again.
    ONLY_ONCE = enum.auto()  # The block may change something that was there before.


def guarded_by(name: str, codes: Sequence[CodeType]) -> KeptDraw:
    """What the blocks draw that run for want of `name` and then set it, with the functions that they call."""
    found = KeptDraw.NONE
    for block in _blocks(name, codes):
        lines = list(_with_callees(block, codes))
        stored = {it for line in lines for it in line.stored}
        if name in stored and _draws({it for line in lines for it in line.loaded}):
            if not _is_repeatable(lines, name):
                return KeptDraw.ONLY_ONCE
            found = KeptDraw.REPEATABLE
    return found


def _blocks(name: str, codes: Sequence[CodeType]) -> Iterator[list[bytecode.Line]]:
    for code in codes:
        yield from bytecode.blocks_that_test(name, code)
        if code.co_name == name:  # a `cached_property`
            yield [*bytecode.lines_of(code), bytecode.Line((), frozenset({name}))]


def _with_callees(block: list[bytecode.Line], codes: Sequence[CodeType]) -> Iterator[bytecode.Line]:
    """Functions are matched by their names alone."""
    lines, seen = list(block), set[str]()
    for line in lines:
        names = set(line.loaded) - seen
        seen |= names
        lines += (it for code in codes if code.co_name in names for it in bytecode.lines_of(code))
        yield line


def _draws(names: set[str]) -> bool:
    """`random` is also the module through which a generator is built or seeded."""
    return any(map(_DRAW.fullmatch, names)) or ("random" in names and names.isdisjoint(_SEEDING))


def _is_repeatable(lines: list[bytecode.Line], guard: str) -> bool:
    """Only if it changes nothing in place, and reads nothing that it has yet to assign."""
    unassigned = {name for line in lines for name in line.stored} - {guard}
    for line in lines:
        if line.is_in_place or any(_CHANGES.fullmatch(name) or name in unassigned for name in line.loaded):
            return False
        unassigned -= line.stored
    return True
