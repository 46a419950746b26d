"""Find a file that C code was writing when an error struck. No audit event tells of those, but the error's frames do.

    if not path.exists():                       # The file was missing,
        with h5py.File(path, "w") as file:      # a handle on it was open,
            file["x"][:] = download()           # and the error has ended the block.

Both facts are needed. A file's times would not do: another worker may just have finished it, or this sample before it
failed at something else. Only the source is read, after an error, and none of the user's code is run.

The main process does not follow a library's own thread either, such as fsspec's. For a file that Python's `open` began
there the second fact is enough, because a retry that reads it is seen.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PosixPath, WindowsPath
from types import FrameType

import psutil

from resilient_loader.compat import cpython
from resilient_loader.resources.edges import attributes_of, is_user_module
from resilient_loader.resources.effects.files import IS_LOOKED_FOR, MAY_BE_A_LOG
from resilient_loader.retry.causes import causes
from resilient_loader.transport.effects import Effect, EffectKind

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_ASKS_IF_PRESENT = re.compile("exist|is_?file|access|cached|downloaded", re.IGNORECASE)  # in the name of a function
_WRITES = re.compile("writ|create|new_|output|connect", re.IGNORECASE)  # likewise
_WRITE_MODE = re.compile(r"[wxa][bts+-]*|r[bt]?\+b?")
_NEW_FILE = re.compile(r"open\([\w.]+, (mode=)?'[wx]b?'.*")


def cut_short(
    error: BaseException, stamp: tuple[int, int], known: Iterable[Effect], *, in_worker: bool
) -> list[Effect]:
    """Such files, apart from the `known` ones."""
    frames = [place for link in causes(error) for place in traceback.walk_tb(link.__traceback__)]
    places = [_Place(frame, line) for frame, line in frames if _may_name_a_file(frame)]
    missing = {path for place in places for path in place.found_missing()}
    sites = {path: site + MAY_BE_A_LOG for it in places if not in_worker for path, site in it.closed_by_error()}
    sites |= {path: site + IS_LOOKED_FOR for place in places for path, site in place.handles(missing)}
    names = {effect.name for effect in known}
    return [Effect(EffectKind.UNFINISHED_FILE, *stamp, path, site) for path, site in sites.items() if path not in names]


def lines_of(error: BaseException) -> tuple[int, ...]:
    """Where it struck in the user's code."""
    frames = traceback.walk_tb(error.__traceback__)
    return tuple(line for frame, line in frames if is_user_module(frame.f_globals.get("__name__")))


class _Place:
    """The statement of a function at which an error struck."""

    def __init__(self, frame: FrameType, line: int) -> None:
        self._frame, self._line = frame, line
        tree = _parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
        functions = [node for node in tree if self._is_in([node])]
        nodes = ast.walk(functions[-1]) if functions else ()
        self._begun = [node for node in nodes if isinstance(node, ast.stmt) and node.lineno <= line]
        self._assignments = [node for node in self._begun if isinstance(node, ast.Assign) and not self._is_in([node])]

    def found_missing(self) -> Iterator[str]:
        """The files that exist now, although the way here was taken for the lack of them."""
        for node in self._begun:
            if isinstance(node, ast.Try) and self._is_in(node.handlers):
                yield from self._files_in(node.body)
            elif isinstance(node, ast.If) and self._is_in(node.body):
                yield from self._files_in(self._false_calls(node.test, outcome=True))
            elif isinstance(node, ast.If) and (self._is_in(node.orelse) or isinstance(node.body[-1], ast.Return)):
                yield from self._files_in(self._false_calls(node.test, outcome=False))

    def handles(self, paths: set[str]) -> Iterator[tuple[str, str]]:
        """Those of `paths` that were given to a call whose result was still open to write it."""
        calls = self._calls()
        # A transaction in a handler adds a key that was missing, and leaves the rest whole.
        in_handler = any(isinstance(node, ast.Try) and self._is_in(node.handlers) for node in self._begun)
        in_transaction = not in_handler and any(was_open and _begins_to_write(call) for call, was_open in calls)
        for call, was_open in calls:
            for path in paths.intersection(self._files_given_to(call)):
                if (was_open and (in_transaction or _writes(call))) or _is_open_for_writing(path):
                    yield path, self._site_of(call)

    def closed_by_error(self) -> Iterator[tuple[str, str]]:
        """The files that Python's `open` had begun anew."""
        for call, was_open in self._calls():
            if was_open and isinstance(call, ast.Call) and _NEW_FILE.fullmatch(ast.unparse(call)):
                yield from ((path, self._site_of(call)) for path in self._files_given_to(call))

    def _calls(self) -> list[tuple[ast.expr, bool]]:
        """What has been entered or assigned so far, each with whether the error has closed its result."""
        blocks = [node for node in self._begun if self._is_in(getattr(node, "body", []))]
        entered = [item.context_expr for node in blocks if isinstance(node, ast.With) for item in node.items]
        cleanup = [part for node in blocks if isinstance(node, ast.Try) for part in (*node.handlers, *node.finalbody)]
        closed_by_error = _names_in([*entered, *cleanup])
        assigned = [(node.value, not closed_by_error.isdisjoint(_names_in(node.targets))) for node in self._assignments]
        return [*((call, True) for call in entered), *assigned]

    def _site_of(self, call: ast.expr) -> str:
        return f"{self._frame.f_code.co_filename}:{call.lineno}"

    def _false_calls(self, test: ast.expr, *, outcome: bool) -> Iterator[ast.Call]:
        """The calls in a condition that may have given it this outcome by finding no file."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            yield from self._false_calls(test.operand, outcome=not outcome)
        elif isinstance(test, ast.BoolOp):
            for value in test.values:
                yield from self._false_calls(value, outcome=outcome)
        elif isinstance(test, ast.Name):
            for node in self._assignments:
                if node.value.lineno < test.lineno and test.id in _names_in(node.targets):
                    yield from self._false_calls(node.value, outcome=outcome)
        elif isinstance(test, ast.Call) and not outcome and _ASKS_IF_PRESENT.search(_name_of(test)):
            yield test

    def _files_given_to(self, call: ast.expr) -> Iterator[str]:
        """Also through other calls, as in `str(path)`. A name that is made from the path is another file's."""
        if isinstance(call, ast.Call):
            for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
                if path := _file_at(self._value_of(argument)):
                    yield path
                yield from self._files_given_to(argument)

    def _files_in(self, nodes: Iterable[ast.AST]) -> Iterator[str]:
        return filter(None, (_file_at(self._value_of(part)) for node in nodes for part in ast.walk(node)))

    def _value_of(self, node: ast.AST) -> object:
        if isinstance(node, ast.Name):
            return self._frame.f_locals.get(node.id, self._frame.f_globals.get(node.id))
        if isinstance(node, ast.Attribute):
            return attributes_of(self._value_of(node.value)).get(node.attr)
        return node.value if isinstance(node, ast.Constant) else None

    def _is_in(self, block: Sequence[ast.stmt | ast.ExceptHandler]) -> bool:
        return bool(block) and block[0].lineno <= self._line <= (block[-1].end_lineno or 0)


def _may_name_a_file(frame: FrameType) -> bool:
    """A library's source is parsed only with a reason."""
    module = frame.f_globals.get("__name__")
    if str(module).partition(".")[0] in ("resilient_loader", *sys.stdlib_module_names):
        return False
    return is_user_module(module) or any(map(_file_at, list(frame.f_locals.values())))


@functools.lru_cache(maxsize=16)
def _parse(source: str) -> list[ast.stmt]:
    """Its functions, the outer ones first."""
    try:
        return [node for node in ast.walk(cpython.parse(source)) if isinstance(node, _FUNCTIONS)]
    except (SyntaxError, ValueError, RecursionError):  # The file has been edited since its import.
        return []


def _name_of(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _writes(call: ast.expr) -> bool:
    parts = list(ast.walk(call))
    has_mode = any(isinstance(it, ast.Constant) and _WRITE_MODE.fullmatch(str(it.value)) for it in parts)
    return has_mode or any(isinstance(it, ast.Call) and _WRITES.search(_name_of(it)) for it in parts)


def _begins_to_write(call: ast.expr) -> bool:
    """A transaction, as lmdb's `begin(write=True)`."""
    return isinstance(call, ast.Call) and "write=True" in map(ast.unparse, call.keywords)


def _names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}


def _file_at(value: object) -> str | None:
    """An lmdb database goes by the name of its folder."""
    if type(value) not in (str, PosixPath, WindowsPath) or not value:
        return None
    paths = (str(value), os.path.join(str(value), "data.mdb"))
    return next((os.path.abspath(path) for path in paths if os.path.isfile(path)), None)


def _is_open_for_writing(path: str) -> bool:
    """Only Linux tells the mode."""
    with contextlib.suppress(OSError, psutil.Error):
        real = os.path.realpath(path)
        return any(file.path == real and getattr(file, "mode", "w") != "r" for file in psutil.Process().open_files())
    return False
