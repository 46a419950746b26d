"""Tell from its source whether a `__getitems__` only loops over its indices. Threads may then share a batch."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
import tokenize
import warnings
from types import CodeType, MethodType
from typing import Any

from torch.utils.data import Subset

from resilient_loader.compat import bytecode, cpython


def only_loops(dataset: Any) -> bool:
    """Whether `__getitems__([a, b])` is sure to give `__getitems__([a]) + __getitems__([b])`."""
    method = getattr(dataset, "__getitems__", None)
    function = method.__func__ if isinstance(method, MethodType) else None
    if function is Subset.__getitems__:
        return only_loops(dataset.dataset)
    return inspect.isfunction(function) and _is_plain_loop(function.__code__)


@functools.lru_cache
def _is_plain_loop(code: CodeType) -> bool:
    try:
        (function,) = cpython.parse(textwrap.dedent(inspect.getsource(code))).body
        return isinstance(function, ast.FunctionDef) and _reads_as_plain_loop(function) and _is_as_imported(code)
    except (OSError, SyntaxError, ValueError, tokenize.TokenError):
        return False


def _reads_as_plain_loop(function: ast.FunctionDef) -> bool:
    if len(function.args.args) != 2:
        return False
    indices, body = function.args.args[1].arg, function.body[ast.get_docstring(function) is not None :]
    names = [node.id for node in ast.walk(function) if isinstance(node, ast.Name)]
    if names.count(indices) != 1 or any(isinstance(node, ast.NamedExpr) for node in ast.walk(function)):
        return False
    match body:
        case [ast.Return(ast.ListComp(generators=[ast.comprehension(iter=ast.Name(source), ifs=[])]))]:
            return source == indices
        case [
            ast.Assign([ast.Name(samples)], ast.List([])),
            ast.For(_, ast.Name(source), [*steps, ast.Expr(ast.Call(ast.Attribute(ast.Name(filled), "append")))], []),
            ast.Return(ast.Name(returned)),
        ]:
            # Without a branch, no step can see what an earlier round has left in a variable.
            is_straight = all(isinstance(step, ast.Assign) for step in steps)
            return is_straight and source == indices and samples == filled == returned and names.count(samples) == 3
    return False


def _is_as_imported(code: CodeType) -> bool:
    """The file may have been edited since."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The import has given them already.
        module = compile("".join(inspect.findsource(code)[0]), code.co_filename, "exec", dont_inherit=True)
    return code in bytecode.nested(module)
