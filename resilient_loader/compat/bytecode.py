"""Read from a function's bytecode what it does with an attribute or a global, without running it."""

from __future__ import annotations

import dis
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

STORE_ATTR, STORE_GLOBAL = dis.opmap["STORE_ATTR"], dis.opmap["STORE_GLOBAL"]
_ARITHMETIC = ("BINARY_OP", "BINARY_ADD", "BINARY_SUBTRACT", "INPLACE_")  # Python 3.10 has an opcode for each operator.
_LOADS = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CONST")  # A constant may be the name in a call of `getattr`.
_STORES, _ITEM_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"), ("STORE_SUBSCR", "STORE_SLICE")
_FILLERS = ("append", "extend", "add", "setdefault", "update")
_TESTS = ("COMPARE_OP", "CONTAINS_OP", "POP_JUMP", "JUMP_IF", "UNARY_NOT")


class Usage(NamedTuple):
    """What some code does with one name."""

    is_advanced: bool  # It is assigned a value that is computed from its old one, as in `self.step += 1`.
    is_read: bool  # Its value is used for something else than that.
    is_tested: bool  # It is part of a condition.
    beside_items: bool  # A function that advances it also assigns to an item, as in `self.cache[index] = ...`.


class Line(NamedTuple):
    """The attributes, methods, globals and nonlocals that one line of source uses."""

    loaded: tuple[str, ...]
    stored: frozenset[str]
    is_in_place: bool = False  # It assigns to an item, or has an operator such as `+=`.


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from nested(constant)


def stored_names(code: CodeType, opcode: int) -> set[str]:
    """The names that `STORE_ATTR` or `STORE_GLOBAL` assigns. Each new worker asks this, and `dis` is too slow."""
    names, high_bits = set(), 0
    raw = code.co_code
    if opcode in raw[::2]:
        for operation, argument in zip(raw[::2], raw[1::2], strict=True):
            if operation == opcode:
                names.add(code.co_names[high_bits | argument])
            high_bits = (high_bits | argument) << 8 if operation == dis.EXTENDED_ARG else 0
    return names


def stored_cells(code: CodeType) -> set[str]:
    """The variables of an enclosing function that it assigns, as `nonlocal` allows."""
    if not code.co_freevars or dis.opmap["STORE_DEREF"] not in code.co_code[::2]:
        return set()
    return _operands(list(dis.get_instructions(code)), ("STORE_DEREF",)) & {*code.co_freevars}


def guards_at(code: CodeType, offset: int) -> dict[str, bool]:
    """The names that a condition tests, and that its block has assigned by the time that it gets to `offset`.

        if self.shard != shard:
            self.shard = shard
            self.rows = download(shard)  # Here it gives {"shard": True}.

    Each comes with whether the block has more to assign. A block that only goes on to `raise` has no such names.
    """
    lines, guards = list(_lines(code)), {}
    instructions = [instruction for line in lines for instruction in line]
    for line in lines:
        for start, end in _blocks_of(line, instructions):
            if not start < offset < end:
                continue
            done = [other for other in lines if start < other[0].offset and other[-1].offset < offset]
            assigned = [_operands(other, _LOADS if _has(other, _ITEM_STORES) else _STORES) for other in done]
            rest = [instruction for instruction in instructions if offset <= instruction.offset < end]
            has_more = _has(rest, (*_STORES, *_ITEM_STORES))
            if has_more or not _has(rest[:1], ("RAISE_VARARGS",)):
                guards.update(dict.fromkeys(_operands(line, _LOADS) & set().union(*assigned), has_more))
    return guards


def lines_of(code: CodeType, start: int = -1, end: float = math.inf) -> list[Line]:
    """The lines of the code between two offsets. A comprehension counts as part of its line."""
    lines = ([it for it in line if start < it.offset < end] for line in _lines(code))
    return [Line(tuple(_loaded_by(it)), frozenset(_operands(it, _STORES)), _is_in_place(it)) for it in lines if it]


def blocks_that_test(name: str, code: CodeType) -> Iterator[list[Line]]:
    """The blocks that run, or do not, by a condition on `name`."""
    lines = list(_lines(code)) if name in _names(code) else []
    instructions = [instruction for line in lines for instruction in line]
    for line in lines:
        if name in _operands(line, _LOADS):
            yield from (lines_of(code, start, end) for start, end in _blocks_of(line, instructions))


def _is_in_place(line: list[dis.Instruction]) -> bool:
    has_operator = any(it.opname == "BINARY_OP" and it.argrepr.endswith("=") for it in line)
    return has_operator or _has(line, ("INPLACE_", "DELETE_SUBSCR", *_ITEM_STORES))


def _loaded_by(line: list[dis.Instruction]) -> Iterator[str]:
    for instruction in line:
        if type(instruction.argval) is CodeType:
            yield from (name for code in nested(instruction.argval) for name in code.co_names)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF"):
            yield instruction.argval


def _blocks_of(line: list[dis.Instruction], instructions: list[dis.Instruction]) -> Iterator[tuple[int, int]]:
    """The ranges of offsets that a line's conditions decide about. After an early return, that is all the rest."""
    for jump in line:
        if jump.opname.startswith("POP_JUMP") and jump.argval > jump.offset:
            yield jump.offset, jump.argval
            if _has([it for it in instructions if it.offset < jump.argval][-1:], ("RETURN_",)):
                yield jump.argval - 1, instructions[-1].offset + 1


def usage_of(name: str, codes: Iterable[CodeType]) -> Usage:
    usages = [_usage_in(code, name) for code in codes if name in _names(code)]
    return Usage._make(any(usage[field] for usage in usages) for field in range(len(Usage._fields)))


def names_in_call(frame: FrameType) -> set[str]:
    """The variables and attributes that the line of a waiting frame has named so far. `with` names `__enter__`."""
    at = frame.f_lasti
    line_at = {offset: line for start, end, line in frame.f_code.co_lines() for offset in range(start, end, 2)}
    done = [step for step in dis.get_instructions(frame.f_code) if step.offset <= at]
    line = [step for step in done if line_at.get(step.offset) == line_at.get(at)]
    if _has(line[-1:], ("BEFORE_WITH", "SETUP_WITH")) or _has(line[-2:], ("LOAD_SPECIAL",)):
        return {"__enter__"}
    return _operands(line, ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_FAST"))


def is_only_added_to(name: str, codes: Iterable[CodeType]) -> bool:
    """Whether each line that loads a list appends to it, as to a log."""
    lines = (line for code in codes if name in _names(code) for line in _lines(code))
    loads = ([it.argval for it in line if it.opname.startswith((*_LOADS, "LOAD_METHOD"))] for line in lines)
    uses = (after for names in loads for loaded, after in itertools.pairwise([*names, None]) if loaded == name)
    return all(after in ("append", "extend") for after in uses)


def filled_names(code: CodeType) -> set[str]:
    """The attributes to which it adds items, as in `self.cache[index] = sample` or `self.seen.add(index)`."""
    names = set()
    for line in _lines(code):
        steps = [step for step in line if step.opname.startswith(("LOAD_ATTR", "LOAD_METHOD", *_ITEM_STORES))]
        for step, after in itertools.pairwise(steps):
            if step.opname == "LOAD_ATTR" and (after.opname in _ITEM_STORES or after.argval in _FILLERS):
                names.add(step.argval)
    return names


def ignores_argument(code: CodeType, position: int) -> bool:
    if position >= code.co_argcount or (name := code.co_varnames[position]) in code.co_cellvars:
        return False
    return name not in _operands(list(dis.get_instructions(code)), ("LOAD_FAST", "STORE_FAST_LOAD_FAST"))


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *code.co_freevars, *(constant for constant in code.co_consts if type(constant) is str)]


@functools.lru_cache(maxsize=1024)
def _usage_in(code: CodeType, name: str) -> Usage:
    is_advanced = is_read = is_tested = stores_items = False
    aliases: set[object] = set()  # The local variables that were computed from it.
    for line in _lines(code):
        stores_items |= _has(line, _ITEM_STORES)
        loads = name in _operands(line, _LOADS)
        if not loads and aliases.isdisjoint(_operands(line, ("LOAD_FAST",))):
            continue
        aliases.update(_operands(line, ("STORE_FAST",)))
        is_tested |= _has(line, _TESTS)
        if name in _operands(line, _STORES) and _has(line, _ARITHMETIC):
            is_advanced = True
        else:
            is_read = True
    return Usage(is_advanced, is_read, is_tested, is_advanced and stores_items)


def _lines(code: CodeType) -> Iterator[list[dis.Instruction]]:
    line_at = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    for _, line in itertools.groupby(dis.get_instructions(code), lambda instruction: line_at.get(instruction.offset)):
        yield list(line)


def _has(line: list[dis.Instruction], operations: tuple[str, ...]) -> bool:
    return any(instruction.opname.startswith(operations) for instruction in line)


def _operands(line: list[dis.Instruction], operations: tuple[str, ...]) -> set[str]:
    """Since Python 3.13, one instruction may name two local variables."""
    values = [instruction.argval for instruction in line if instruction.opname.startswith(operations)]
    return {name for value in values for name in (value if type(value) is tuple else [value]) if type(name) is str}
